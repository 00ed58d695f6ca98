"""What a quota between tiers costs the top one. Usage: python benchmarks/tiers.py

Azure's conversations come at 1.5 times what an RTX 4090 can serve, four in five of them in the top tier, so
that tier alone floods it. Clients give up after a minute. The figures are means over the test part's windows.
"""

import warnings

import pandas as pd

import qba_gym
from qba_gym.baselines import FCFS

WORKLOAD = {"trace": "azure2023-conv", "parts": (0.3, 0.2, 0.5), "requests": 1000, "load": 1.5, "timeout": 60}
ENGINES = {
    "FCFS": {},
    "strict priority": {"scheduling_policy": "priority"},
    **{f"tier_quota={k}": {"scheduling_policy": "priority", "tier_quota": k} for k in (19, 9, 4)},
}
SEEDS = range(42, 51)  # one for each window


def figures(engine, seed):
    workload = WORKLOAD | {"priorities": {0: 0.8, 10: 0.2}}
    run = qba_gym.simulate(FCFS(), seed, scenario="vllm-rtx4090-llama31-8b", workload=workload, engine=engine)
    requests, tiers = run.requests, run.by_tier
    during = requests[requests["start"].between(*requests["arrival"].quantile([0.25, 1]))]
    gave_up = tiers["timeouts"] / tiers["requests"]
    return {
        "lower tier's share of starts": (during["priority"] == 10).mean(),
        **{f"tier {tier}: mean TTFT": tiers["mean_ttft"][tier] for tier in tiers.index},
        **{f"tier {tier}: gave up": gave_up[tier] for tier in tiers.index},
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = [
        {"policy": name, "seed": seed, **figures(engine, seed)}
        for name, engine in ENGINES.items()
        for seed in SEEDS
    ]
    summary = qba_gym.compare(pd.DataFrame(rows), "strict priority")
    print(summary[["policy", "metric", "mean", "difference_low", "difference_high"]].round(3).to_string())
