"""The benchmark's tasks, each with its bar: the fixed rule that does best on its validation part."""

from qba_gym.baselines.base import Baseline
from qba_gym.baselines.routers import KvCost
from qba_gym.baselines.rules import Deadline, LeastWork
from qba_gym.scenario import Scenario, resolve

BAR = "bar"
# From `python benchmarks/tasks.py bars TASK`.
BARS: dict[str, Baseline] = {
    "paper-hard": LeastWork(
        work_exponent=0.25, exponent=0.625, long_weight=0.8, head_start=0.5, fit_weight=6
    ),
    "chat-v2": LeastWork(
        work_exponent=0.75, exponent=0.875, long_weight=0.8, head_start=0.5, fill_weight=0.5
    ),
    "code-v2": Deadline(share=0.95, urgency=2.5),
    "long-context-v2": LeastWork(work_exponent=0, exponent=2.5, long_weight=1, head_start=4, cache_weight=1),
    "tiers-v2": LeastWork(work_exponent=0.5, exponent=0.5, long_weight=1, head_start=2, fit_weight=1.5),
    "fleet-v2": KvCost(overlap_score_credit=1.5, prefill_load_scale=64),
}
EDITION = "v2"  # as a task's name, all of them


def frozen_bar(scenario: Scenario) -> Baseline | None:
    """If the scenario is a task."""
    is_comparable = isinstance(scenario.workload.trace, str | None)
    return next((bar for task, bar in BARS.items() if is_comparable and scenario == resolve(task)), None)
