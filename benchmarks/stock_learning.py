"""What all-default SB3 learns in 100,000 steps. Usage: python benchmarks/stock_learning.py [TASK ...]

Each task's bar is tuned on the validation seeds, and everything is reported on seeds 42–141.
"""

import sys

import gymnasium as gym
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO

import qba_gym
from qba_gym.baselines import QBA

STEPS = 100_000
ADMISSION = {"reference": "hrrn"}


def trained(seed, **keywords):
    return PPO("MlpPolicy", gym.make("QBATuneK-v0", **keywords), seed=seed).learn(STEPS)


def report(policies, bar, **scenario):
    table = qba_gym.evaluate({"bar": bar, **policies}, **scenario)
    summary = qba_gym.compare(table, against="bar").query("metric in ['cost', 'max_wait']")
    print(f"The bar is {bar}.")
    print(summary[["policy", "metric", "mean", "change", "change_low", "change_high"]], flush=True)


def tuning_k(seeds, **scenario):
    models = {f"seed {seed}": trained(seed, **scenario) for seed in seeds}
    best = qba_gym.tune(QBA, {"k": range(1, 15)}, jobs=1, **scenario).best
    report({**models, "all seeds": list(models.values())}, best, **scenario)


def picking():
    model = MaskablePPO("MlpPolicy", gym.make("QBAAdmission-v0", **ADMISSION), seed=0).learn(STEPS)
    report({"MaskablePPO": model}, QBA())


TASKS = {
    "k": lambda: tuning_k(range(5)),
    "admission": picking,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for task in sys.argv[1:] or TASKS:
        print(f"\n{task}")
        TASKS[task]()
