"""Whether each task on a trace is well posed, judged by its bar.

Usage: python benchmarks/well_posed.py [TASK...]

It prints the bar's cost on each part, how that changes when windows are four times as long, the largest
share of one test window in it, and how half and twice the token budget change it on the validation part.
"""

import sys
import warnings

from qba_gym.baselines.names import BARS
from qba_gym.engine.requests import REPORTING_SEEDS, TRAINING_SEEDS, VALIDATION_SEEDS
from qba_gym.experiments.playing import mean_metrics
from qba_gym.experiments.scoring import windows_of
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

PARTS = {"training": TRAINING_SEEDS[::21_474_837], "validation": VALIDATION_SEEDS, "test": REPORTING_SEEDS}


def describe(task):
    bar, scenario = BARS[task], resolve(task)

    def cost(seeds, **sections):
        return mean_metrics(bar, Source(resolve(scenario, **sections)), seeds)["cost"]

    costs, longer = (
        {part: cost(seeds) for part, seeds in PARTS.items()},
        {"requests": 4 * scenario.workload.requests},
    )
    for part, seeds in PARTS.items():
        yield f"{part} {costs[part]:.3g} (×{cost(seeds[:24], workload=longer) / costs[part]:.2f} if longer)"
    shares = windows_of(Source(scenario), bar).query("part == 'test'")["share"]
    yield f"largest test window {shares.max():.0%}"
    for factor in (0.5, 0.75, 1.5, 2):
        budget = round(factor * scenario.engine.token_budget)
        engine = {"token_budget": budget, "max_running": min(scenario.engine.max_running, budget)}
        yield f"budget {budget}: {cost(VALIDATION_SEEDS, engine=engine) / costs['validation'] - 1:+.1%}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or list(BARS)[1:]:
        print(f"{name}: {'; '.join(describe(name))}", flush=True)
