"""Derive a task's server knobs and its bar, on the validation seeds.

Usage: python benchmarks/bars.py knobs|rules SCENARIO...

`knobs` prints the best token budget and watermark for the best untuned rule. `rules` tunes every fixed rule
on the scenario as it stands.
"""

import sys
import warnings

import numpy as np

from qba_gym.baselines import HRRN, Deadline, LeastWork
from qba_gym.experiments.playing import mean_metrics
from qba_gym.experiments.tuning import tuned_rules
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

SEEDS = range(1000, 1028)
BUDGETS = [128, 192, 256, 320, 384, 512, 640, 768, 1024, 2048, 4096, 8192, 16384, 32768]
WATERMARKS = [0, 0.005, 0.01, 0.02, 0.05]


def knobs(scenario):
    rules = [HRRN(), LeastWork(), *([Deadline()] if scenario.objective.slo else [])]
    most_running = scenario.engine.max_running
    budgets = [{"token_budget": budget, "max_running": min(budget, most_running)} for budget in BUDGETS]
    for choices in (budgets, [{"watermark": watermark} for watermark in WATERMARKS]):
        sources = [Source(resolve(scenario, engine=choice)) for choice in choices]
        costs = [min(mean_metrics(rule, source, SEEDS)["cost"] for rule in rules) for source in sources]
        scenario = sources[np.argmin(costs)].scenario
        print(f"  {choices[np.argmin(costs)]}, of costs {np.round(costs, 3).tolist()}", flush=True)


def rules(scenario):
    for rule, cost in tuned_rules(Source(scenario)):
        print(f"  {cost:.4f}  {rule}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[2:]:
        print(name)
        {"knobs": knobs, "rules": rules}[sys.argv[1]](resolve(name))
