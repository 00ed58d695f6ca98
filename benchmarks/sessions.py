"""Sessions of coding agents on two servers.

TRACE is a file of sessions, such as those of callanjfox/kv-cache-tester.
"""

import time
from pathlib import Path

import numpy as np
from common import run

import qba_gym
from qba_gym.baselines import FCFS, QBA, LeastWork, Pinning, SessionCap

ENGINE = {"token_budget": 2048, "max_running": 128, "fit": None}
SERVERS = {
    "small": {"scenario": "vllm-rtxpro6000x2-qwen3-32b", "engine": ENGINE | {"kv_capacity": 400_000}},
    "large": {"scenario": "vllm-gb10", "engine": ENGINE | {"kv_capacity": 1_500_000}},
}
IN_FLIGHT = (2, 3, 4, 5, 6, 7, 8, 12, 16, 20, 24, 28, 32, 40, 48, 64)
LONGEST, MAX_THINK, ORDERS = 131_072, 600, 5
OTHERS = {
    "LeastWork": [LeastWork(cache_weight=1, exponent=exponent) for exponent in (0.25, 1, 2)],
    "Pinning": [Pinning(seconds) for seconds in (10, 30, 100, 300, 1000)],
    "SessionCap": [SessionCap(cap) for cap in IN_FLIGHT],
}


def halves_of(trace):
    """Alternate sessions, of those that fit the models' context."""
    turns = qba_gym.load_trace(trace).drop(columns="arrival", errors="ignore")
    longest = (turns["prompt_tokens"] + turns["response_tokens"]).groupby(turns["session"], sort=False).max()
    names = longest.index[longest <= LONGEST]
    return [turns[turns["session"].isin(names[half::2])] for half in (0, 1)]


def shuffled(turns, seed, laps):
    """Each lap has every session under a name of its own, so no two share a token."""
    rows = list(turns.reset_index(drop=True).groupby("session", sort=False).indices.values())
    order = np.random.default_rng(seed).permutation(np.arange(laps * len(rows)) % len(rows))
    names = np.repeat(np.arange(len(order)), [len(rows[each]) for each in order])
    return turns.iloc[np.concatenate([rows[each] for each in order])].assign(session=names)


def play(policy, server, traces, in_flight):
    """Turns an hour and the worst TTFT, for each order of the sessions."""
    workloads = ({"trace": trace, "concurrency": in_flight, "max_think": MAX_THINK} for trace in traces)
    runs = [qba_gym.simulate(policy, **server, workload=workload).metrics for workload in workloads]
    return np.array([[metrics["turns_per_hour"], metrics["max_ttft"]] for metrics in runs]).T


def cliff(trace: Path, laps: int = 4):
    """Each rule below FCFS's best number in flight, at it and at twice it. Half of the sessions tune."""
    tuning, testing = halves_of(trace)
    print(f"{tuning['session'].nunique()} sessions tune, and {testing['session'].nunique()} test")
    tuning, testing = [shuffled(tuning, 0, laps)], [shuffled(testing, seed, laps) for seed in range(ORDERS)]
    for name, server in SERVERS.items():
        best = max(IN_FLIGHT, key=lambda count: play(FCFS(), server, testing[:2], count)[0].mean())
        tuned = [
            max(rules, key=lambda rule: play(rule, server, tuning, 2 * best)[0].item())
            for rules in OTHERS.values()
        ]
        for count in (best * 3 // 4, best, 2 * best):
            fcfs = play(FCFS(), server, testing, count)[0]
            for policy in (FCFS(), QBA(1), QBA(), QBA(20), *tuned):
                rates, worst = play(policy, server, testing, count)
                ratios = rates / fcfs
                print(
                    f"{name}, {count} in flight, {policy}: {rates.mean():,.0f} turns an hour, "
                    f"{ratios.min():.3f} to {ratios.max():.3f} times FCFS's; worst TTFT {worst.max():,.0f} s"
                )


def speed(trace: Path):
    """Turns simulated in a CPU-second, once the trace has been read."""
    for name, counts in (("small", (4, 8, 16)), ("large", (24, 48))):
        for count in counts:
            workload = {"trace": trace, "concurrency": count, "max_think": MAX_THINK}
            for policy in (FCFS(), QBA()):
                seconds = []
                for _ in range(5):
                    began = time.process_time()
                    played = qba_gym.simulate(policy, **SERVERS[name], workload=workload)
                    seconds.append(time.process_time() - began)
                print(
                    f"{name}, {count} in flight, {policy}: {len(played.requests) / np.median(seconds):,.0f}"
                )


if __name__ == "__main__":
    run(__doc__, cliff, speed)
