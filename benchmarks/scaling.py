"""Time and memory per request as episodes grow. Usage: python benchmarks/scaling.py"""

import itertools
import time
import tracemalloc

import gymnasium as gym

import qba_gym
from qba_gym.baselines import AA, FCFS, HRRN, PSF, QBA, OracleSJF, ShortestPredicted, ShortestPrompt

SIZES = (5_000, 50_000, 500_000)
RULES = (FCFS(), PSF(), AA(), QBA(), HRRN(), ShortestPrompt(), ShortestPredicted(), OracleSJF())


def simulating(rule):
    return lambda **scenario: qba_gym.simulate(rule, **scenario)


def stepping(env_id, **options):
    def play(**scenario):
        env = gym.make(env_id, **options, **scenario)
        env.reset(seed=0)
        for action in itertools.cycle([env.action_space.sample() for _ in range(100)]):
            if env.step(action)[2]:
                return

    return play


def measure(run, size, rate, reference):
    """Nanoseconds (the best of a few runs) and peak bytes, per request."""
    scenario = {
        "workload": {"requests": size, "rate": rate},
        "engine": {"aging_reference": reference},
        "predictor": {"log_error": 0.2},
    }
    times = []
    for _ in range(2 + 50_000 // size):
        began = time.process_time()
        run(**scenario)
        times.append(time.process_time() - began)
    tracemalloc.start()
    run(**scenario)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times) / size * 1e9, peak / size


def main():
    runs = {type(rule).__name__: simulating(rule) for rule in RULES}
    runs |= {
        "QBAServing-v0": stepping("QBAServing-v0", step_on="choice"),
        "QBAAdmission-v0": stepping("QBAAdmission-v0"),
    }
    print(f"{'':36} ns a request at {SIZES}, growth, peak bytes a request")
    # At 100 a second, 50,000 requests are waiting within the first 75,000.
    for (name, run), rate, reference in itertools.product(runs.items(), (26, 100), ("history", "queue")):
        times, memory = zip(*(measure(run, size, rate, reference) for size in SIZES), strict=True)
        cells = [
            *(f"{value:6.0f}" for value in times),
            f"{max(times) / times[0]:5.2f}×",
            *(f"{value:4.0f}" for value in memory),
        ]
        print(f"{name:18} λ={rate:<4} {reference:8}", *cells, flush=True)


if __name__ == "__main__":
    main()
