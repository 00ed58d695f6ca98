"""Each router's capacity with 8 replicas on three traces, under FCFS and the best order inside replicas.

Usage: python benchmarks/fleet_capacity.py

The token budget is chosen for round robin with FCFS, and the order for each router, on the validation part.
The figures are for the test part. A cell has the requests a second, and in brackets the mean TTFT at that
rate of the 2% of requests with the longest prompts.
"""

import warnings

import pandas as pd

import qba_gym
from qba_gym._display import change, figure
from qba_gym.baselines.names import ROUTERS
from qba_gym.engine.requests import REPORTING_SEEDS, VALIDATION_SEEDS
from qba_gym.routers import RoundRobin
from qba_gym.scenario import resolve
from qba_gym.sizing.capacity import searches
from qba_gym.traffic.source import Source

ORDERS = ("shortest-prompt", "hrrn", "least-work:cache_weight=1", "deadline:urgency=2,cache_weight=1")
BUDGETS = (256, 512, 1024, 2048, 4096)
TRAFFIC = {
    "azure2023-conv": ("vllm-rtx4090-llama31-8b", 1900),
    "azure2023-code": ("vllm-rtxpro6000x2-qwen3-32b", 880),
    "mooncake-conversation": ("vllm-gb10", 2000),
}


def scenario_of(trace, budget, order):
    server, requests = TRAFFIC[trace]
    return resolve(
        server,
        workload={"trace": trace, "parts": (0.3, 0.2, 0.5), "requests": requests},
        engine={"token_budget": budget, "max_wait": 60},  # the guard is the plug-in's
        objective={"slo": {"ttft": 5, "tpot": 0.1}},
        fleet={"replicas": 8, "scheduler": order},
    )


def search(router, trace, budget, order, seeds):
    scenario = scenario_of(trace, budget, order)
    return searches([router], 0.9, Source(scenario).one_per_sample(seeds), {"scenario": scenario})[0]


def cell(found):
    curve, paced = found.curve, {"scenario": found.curve.scenario, "workload": {"rate": found.rate}}
    requests = pd.concat(qba_gym.simulate(curve.policy, seed, **paced).requests for seed in curve.seeds)
    largest = requests.nlargest(len(requests) // 50, "prompt_tokens")
    return f"{figure(found.rate)} ({(largest.first_token - largest.arrival).mean():.1f} s)"


def main():
    warnings.simplefilter("ignore")  # two of the servers have assumed caches
    for trace in TRAFFIC:
        budget = max(
            BUDGETS, key=lambda budget: search(RoundRobin(), trace, budget, "fcfs", VALIDATION_SEEDS).rate
        )
        plain = search(RoundRobin(), trace, budget, "fcfs", REPORTING_SEEDS)
        print(f"{trace}: a budget of {budget}; round robin saturates at {figure(plain.curve.saturation)}")
        for name, router in ROUTERS.items():
            order = max(ORDERS, key=lambda order: search(router, trace, budget, order, VALIDATION_SEEDS).rate)
            for each in ("fcfs", order):
                found = search(router, trace, budget, each, REPORTING_SEEDS)
                print(
                    f"{trace} | {name} | {each} | {cell(found)} | {change(*found.gain_over(plain))}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
