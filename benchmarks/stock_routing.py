"""SB3's PPO with every default in QBARouting-v0, on Mooncake's conversations, against the routers.

Usage: python benchmarks/stock_routing.py [SEED] [STEPS]

It trains on the first part of the trace with 8 replicas. The saved agent is scored on the last part, also
with 4 and 16, against round robin and against the router that does best on the validation part.
"""

import sys
import tempfile
import time
import warnings

import gymnasium as gym
import torch
from stable_baselines3 import PPO

import qba_gym
from qba_gym._display import change
from qba_gym.routers import LMetric, RoundRobin

SCENARIO = {
    "scenario": "vllm-rtxpro6000x2-qwen3-32b",
    "workload": {"trace": "mooncake-conversation", "parts": (0.3, 0.2, 0.5), "requests": 600, "load": 0.7},
    "objective": {"measure": "ttft"},
}


def main(seed=0, steps=200_000):
    warnings.simplefilter("ignore")  # the server's cache is assumed, and it was measured on shorter prompts
    torch.set_num_threads(1)
    began = time.process_time()
    env = gym.make("QBARouting-v0", **SCENARIO, fleet={"replicas": 8})
    model = PPO("MlpPolicy", env, seed=seed).learn(steps)
    print(f"seed {seed}: {steps:,} steps in {time.process_time() - began:.0f} CPU-seconds")
    with tempfile.TemporaryDirectory() as folder:
        agent = qba_gym.agents.save(model, folder)
    for replicas in (8, 4, 16):
        scenario = SCENARIO | {"fleet": {"replicas": replicas}}
        best = qba_gym.bar(**scenario)
        policies = {"round robin": RoundRobin(), "lmetric": LMetric(), "best": best, "ppo": agent}
        table = qba_gym.evaluate(policies, **scenario)
        print(f"{replicas} replicas, where the best router is {best}")
        print(table.groupby("policy")[["cost", "mean_ttft", "p99_ttft", "mean_latency"]].mean().round(2))
        for other in ("round robin", "lmetric", "best"):
            [row] = qba_gym.compare(table, other).query("metric == 'cost' and policy == 'ppo'").itertuples()
            print(f"  PPO's cost against {other}: {change(row.change, row.change_low, row.change_high)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
