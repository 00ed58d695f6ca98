"""QBA on the public traces at 90% load. Usage: python benchmarks/real_traffic.py rules|quality|ppo [REQUESTS]

No policy here sees a true length. REQUESTS is the length of a window. Results are on the test parts, paired.
"""

import sys
import warnings

import gymnasium as gym
import pandas as pd

import qba_gym
from qba_gym._display import change, figure
from qba_gym.baselines import FCFS, HRRN, QBA
from qba_gym.scenario import resolve

SERVERS = {
    "azure2023-conv": "vllm-rtx4090-llama31-8b",
    "azure2023-code": "vllm-rtxpro6000x2-qwen3-32b",
    "mooncake-conversation": "vllm-gb10",
}
BY_SIZE = {"enabled": False, "long_by": "size"}
METRICS = ("cost", "mean_ttft", "max_wait")


def scenario_of(trace, requests, predictor):
    workload = {"trace": trace, "parts": (0.3, 0.2, 0.5), "requests": requests, "load": 0.9}
    return resolve(SERVERS[trace], workload=workload, predictor=predictor)


def report(trace, entrants):
    """Each is a policy and its scenario. The others are set against the first."""
    tables = [
        qba_gym.evaluate({name: policy}, scenario=scenario) for name, (policy, scenario) in entrants.items()
    ]
    table, first = pd.concat(tables).fillna({"run": 0}), next(iter(entrants))
    summary = qba_gym.compare(table, first).set_index(["policy", "metric"])
    print(f"{trace}, {table['window'].nunique()} windows: {', '.join(METRICS)}")
    print(f"| {first} |", " | ".join(figure(summary.loc[(first, metric), "mean"]) for metric in METRICS))
    for name in list(entrants)[1:]:
        cells = (summary.loc[(name, metric), ["change", "change_low", "change_high"]] for metric in METRICS)
        print(f"| {name} |", " | ".join(change(*cell) for cell in cells), flush=True)


def rules(requests):
    entrants = {
        "FCFS": (FCFS(), {"enabled": False}),
        "QBA by response, learned": (QBA(), {"learned": True, "long_by": "response"}),
        "QBA by size": (QBA(), BY_SIZE),
        "QBA by size, learned": (QBA(), {}),
        "HRRN": (HRRN(), {"enabled": False}),
    }
    for trace in SERVERS:
        report(
            trace,
            {name: (rule, scenario_of(trace, requests, each)) for name, (rule, each) in entrants.items()},
        )


def quality(_):
    """On each whole trace, after 1,000 requests."""
    for trace, server in SERVERS.items():
        workload = {"trace": trace, "load": 0.9, "warmup": 1000}
        run = qba_gym.simulate(FCFS(), scenario=server, workload=workload)
        print(trace, {name: round(value, 2) for name, value in run.prediction_quality.items()})


def ppo(requests, trace="azure2023-conv"):
    """Stock PPO sets k at the default share, and at the share of the best fixed rule."""
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    usual = scenario_of(trace, requests, BY_SIZE)
    grid = {"k": [1, 2, 3, 5, 7, 10, 14, 30, 1000], "long_share": [0.05, 0.15, 0.3, 0.45, 0.6, 0.75]}
    tuned = qba_gym.tune(QBA, grid, scenario=usual, jobs=1, progress=False)
    entrants = {
        f"the best fixed {tuned.settings}": (tuned.best, tuned.scenario),
        "default QBA": (QBA(), usual),
    }
    for name, scenario in {"the best share": tuned.scenario, "the default share": usual}.items():
        models = [
            PPO("MlpPolicy", gym.make("QBATuneK-v0", scenario=scenario), seed=seed) for seed in range(3)
        ]
        entrants[f"PPO at {name}"] = [model.learn(100_000) for model in models], scenario
    report(trace, entrants)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"rules": rules, "quality": quality, "ppo": ppo}[sys.argv[1]](int(sys.argv[2]) if sys.argv[2:] else 500)
