"""How the benchmark's tasks were set, and whether they are well posed.

Usage: python benchmarks/tasks.py knobs SCENARIO ...
       python benchmarks/tasks.py bars SCENARIO ...
       python benchmarks/tasks.py well-posed [TASK ...]
"""

from typing import Annotated

import numpy as np
import typer
from common import REPORTING_SEEDS, VALIDATION_SEEDS, run

import qba_gym
from qba_gym.baselines import HRRN, Deadline, LeastWork
from qba_gym.experiments.tuning import tuned_rules
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

TASKS_ON_TRACES = ["chat-v2", "code-v2", "long-context-v2", "tiers-v2", "fleet-v2"]
PARTS = {"training": range(2**31, 2**32, 21_474_837), "validation": VALIDATION_SEEDS, "test": REPORTING_SEEDS}
BUDGETS = [128, 192, 256, 320, 384, 512, 640, 768, 1024, 2048, 4096, 8192, 16384, 32768]
WATERMARKS = [0, 0.005, 0.01, 0.02, 0.05]


def episodes(rule, seeds, scenario, **sections):
    """Several seeds can give one episode of a trace, which counts once."""
    table = qba_gym.evaluate({"rule": rule}, seeds, scenario=scenario, **sections)
    return table.drop(columns="seed").drop_duplicates()


def cost(rule, seeds, scenario, **sections):
    return episodes(rule, seeds, scenario, **sections)["cost"].mean()


def with_budget(scenario, budget):
    return {"token_budget": budget, "max_running": min(budget, scenario.engine.max_running)}


def knobs(names: list[str], seeds: int = 28):
    """The best token budget and watermark for the best untuned rule, on so many validation seeds."""
    for name in names:
        print(name)
        scenario = resolve(name)
        rules = [HRRN(), LeastWork(), *([Deadline()] if scenario.objective.slo else [])]
        budgets = [with_budget(scenario, budget) for budget in BUDGETS]
        for engines in (budgets, [{"watermark": watermark} for watermark in WATERMARKS]):
            costs = [
                min(cost(rule, VALIDATION_SEEDS[:seeds], scenario, engine=engine) for rule in rules)
                for engine in engines
            ]
            best = engines[np.argmin(costs)]
            scenario = resolve(scenario, engine=best)
            print(f"  {best}, of costs {np.round(costs, 3).tolist()}")


def bars(names: list[str]):
    """Tune every fixed rule on the scenario as it stands. The cheapest is its bar."""
    for name in names:
        print(name)
        for rule, tuned_cost in tuned_rules(Source(resolve(name))):
            print(f"  {tuned_cost:.4f}  {rule}")


def well_posed(tasks: Annotated[list[str] | None, typer.Argument()] = None):
    """The bar's cost on each part, and how it changes with windows four times as long or another budget."""
    for task in tasks or TASKS_ON_TRACES:
        print(f"{task}: {'; '.join(findings(qba_gym.bar(task), resolve(task)))}")


def findings(bar, scenario):
    tables = {part: episodes(bar, seeds, scenario) for part, seeds in PARTS.items()}
    costs = {part: table["cost"].mean() for part, table in tables.items()}
    for part, seeds in PARTS.items():
        longer = cost(bar, seeds[:24], scenario, workload={"requests": 4 * scenario.workload.requests})
        yield f"{part} {costs[part]:.3g} (×{longer / costs[part]:.2f} if longer)"
    by_window = tables["test"].groupby("window")["cost"].mean()
    yield f"largest test window {by_window.max() / by_window.sum():.0%}"
    for factor in (0.5, 0.75, 1.5, 2):
        budget = round(factor * scenario.engine.token_budget)
        nearby = cost(bar, VALIDATION_SEEDS, scenario, engine=with_budget(scenario, budget))
        yield f"budget {budget}: {nearby / costs['validation'] - 1:+.1%}"


if __name__ == "__main__":
    run(__doc__, knobs, bars, well_posed)
