"""The best fixed settings of a baseline."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from qba_gym._checks import unknown
from qba_gym._errors import InputError
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import settings_of, with_settings
from qba_gym.baselines.paper_rules import QBA
from qba_gym.engine.metrics import HIGHER_IS_BETTER, METRICS, SLO_METRICS
from qba_gym.envs.controls import GAMMA_VALUES, K_VALUES
from qba_gym.evaluation.simulation import check_seeds
from qba_gym.scenario import resolve
from qba_gym.sweeps.grid import sweep
from qba_gym.workloads.requests import REPORTING_SEEDS, VALIDATION_SEEDS

DEFAULT_GRID = {
    "k": K_VALUES,
    "gamma": GAMMA_VALUES,
    "exponent": (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0),
    "long_weight": (0.1, 0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0),
}


@dataclass(frozen=True)
class Tuned:
    best: Baseline
    score: float
    """The best setting's mean of the metric, on the tuning seeds."""
    table: pd.DataFrame = field(repr=False)
    """A row for each setting, best first, with the mean of every metric."""


def tune(
    baseline: Any = QBA,
    grid: Mapping[str, Iterable[float]] | None = None,
    *,
    metric: str = "cost",
    seeds: Iterable[int] = VALIDATION_SEEDS,
    jobs: int | None = None,
    progress: bool = True,
    **scenario: Any,
) -> Tuned:
    """Search a baseline's settings for the best mean of `metric` on the validation seeds.

    By default every setting is searched. With a `grid` such as `{"k": range(1, 15)}`, the others keep
    their values in `baseline`. Throughput, utilization, SLO attainment and goodput are maximised.
    """
    baseline = baseline() if isinstance(baseline, type) and issubclass(baseline, Baseline) else baseline
    if not settings_of(baseline):
        raise InputError(f"{baseline!r:.80} has no settings to tune; give QBA(), AA() or HRRN()")
    if metric not in METRICS + SLO_METRICS:
        raise InputError(unknown("metric", metric, METRICS + SLO_METRICS))
    if metric in SLO_METRICS and resolve(**scenario).objective.slo is None:
        raise InputError(f"{metric} needs an SLO; set objective.slo, such as {{'ttft': 2.0}}")
    if not isinstance(grid, Mapping | None):
        raise InputError(f"grid must be a dict such as {{'k': [2, 5, 8]}}, not {grid!r:.80}")
    grid = grid or {key: DEFAULT_GRID[key] for key in settings_of(baseline)}
    for key in grid:
        if key not in settings_of(baseline):
            raise InputError(unknown(f"{type(baseline).__name__} setting", key, settings_of(baseline)))
    seeds = check_seeds(seeds)
    if set(seeds) & set(REPORTING_SEEDS):
        warnings.warn(
            "tuning on seeds 42–141 flatters any result reported on them; use 1000–1099", stacklevel=2
        )

    axes = {f"policy.{key}": values for key, values in grid.items()}
    episodes = sweep(baseline, axes, seeds, jobs=jobs, progress=progress, **scenario)
    metrics = [name for name in METRICS + SLO_METRICS if name in episodes]
    by_sample = episodes.groupby([*axes, "window" if "window" in episodes else "seed"], sort=False)[
        metrics
    ].mean()
    table = by_sample.groupby(list(axes), sort=False).mean().reset_index().set_axis([*grid, *metrics], axis=1)
    table = table.sort_values(
        metric, ascending=metric not in HIGHER_IS_BETTER, kind="stable", ignore_index=True
    )
    if table[metric].isna().all():
        raise InputError(f"{metric} is undefined in this scenario; choose another metric")
    best = with_settings(baseline, {key: table[key].iloc[0].item() for key in grid})
    return Tuned(best, float(table[metric].iloc[0]), table)
