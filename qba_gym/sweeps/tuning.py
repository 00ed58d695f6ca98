"""The best fixed settings of a baseline."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from qba_gym._checks import InputError, unknown
from qba_gym.baselines import LeastWork
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import settings_of, with_settings
from qba_gym.baselines.paper_rules import QBA
from qba_gym.engine.metrics import ALL_METRICS, HIGHER_IS_BETTER, check_metric
from qba_gym.envs.controls import GAMMA_VALUES, K_VALUES
from qba_gym.evaluation.simulation import check_seeds
from qba_gym.scenario import resolve
from qba_gym.sweeps.grid import check_axes, grid_points, sweep
from qba_gym.workloads.requests import REPORTING_SEEDS, VALIDATION_SEEDS

_GRIDS = {
    "k": K_VALUES,
    "gamma": GAMMA_VALUES,
    "exponent": (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0),
    "long_weight": (0.1, 0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0),
    "share": (0.25, 0.5, 0.7, 0.85, 1.0, 1.25),
    "urgency": (1.0, 2.0, 4.0),
}
# With so many settings, it can afford only a few values of the main four.
_LEAST_WORK_GRID = {
    "work_exponent": (0.0, 0.25, 0.5, 0.75),
    "exponent": (0.0, 0.25, 0.75),
    "long_weight": (0.6, 1.0, 1.6),
    "head_start": (0.0, 0.5, 4.0),
}


def default_grid(baseline: Baseline) -> dict[str, Any]:
    return (
        _LEAST_WORK_GRID
        if isinstance(baseline, LeastWork)
        else {key: _GRIDS[key] for key in settings_of(baseline) if key in _GRIDS}
    )


@dataclass(frozen=True)
class Tuned:
    best: Baseline
    score: float
    """The best setting's mean of the metric, on the tuning seeds."""
    table: pd.DataFrame = field(repr=False)
    """A row for each setting, best first, with the mean of every metric."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The best value of each key of the grid."""


def tune(
    baseline: Any = QBA,
    grid: Mapping[str, Iterable[Any]] | None = None,
    *,
    metric: str = "cost",
    seeds: Iterable[int] = VALIDATION_SEEDS,
    jobs: int | None = None,
    progress: bool = True,
    **scenario: Any,
) -> Tuned:
    """Search a baseline's settings for the best mean of `metric` on the validation seeds.

    By default its main settings are searched. With a `grid` such as `{"k": range(1, 15)}`, the others keep
    their values in `baseline`. Throughput, utilization, SLO attainment and goodput are maximised.

    `baseline` may instead be a function that makes one, such as `lambda a, b: Priority(...)`. It is called
    with each point of the grid as keywords.
    """
    baseline = baseline() if isinstance(baseline, type) and issubclass(baseline, Baseline) else baseline
    is_factory = callable(baseline) and not isinstance(baseline, Baseline)
    if not is_factory and not settings_of(baseline):
        raise InputError(
            f"{baseline!r:.80} has no settings to tune; give QBA(), AA(), HRRN(), or a function such as "
            "lambda a: Priority(...) with a grid"
        )
    check_metric(metric, resolve(**scenario))
    if not isinstance(grid, Mapping | None):
        raise InputError(f"grid must be a dict such as {{'k': [2, 5, 8]}}, not {grid!r:.80}")
    grid = _factory_grid(baseline, grid) if is_factory else _baseline_grid(baseline, grid)
    seeds = check_seeds(seeds)
    axes = check_axes(grid, len(seeds))
    if set(seeds) & set(REPORTING_SEEDS):
        warnings.warn(
            "tuning on seeds 42–141 flatters any result reported on them; use 1000–1099", stacklevel=2
        )

    points = grid_points(axes)
    make = baseline if is_factory else lambda **settings: with_settings(baseline, settings)
    candidates = {str(index): _made_by(make, point) for index, point in enumerate(points)}
    episodes = sweep(candidates, None, seeds, jobs=jobs, progress=progress, **scenario)
    metrics = [name for name in ALL_METRICS if name in episodes]
    sample = "window" if "window" in episodes else "seed"
    by_sample = episodes.groupby([episodes["policy"].astype(int), sample])[metrics].mean()
    table = pd.DataFrame(points).join(by_sample.groupby("policy").mean())
    table = table.sort_values(metric, ascending=metric not in HIGHER_IS_BETTER, kind="stable")
    if table[metric].isna().all():
        raise InputError(f"{metric} is undefined in this scenario; choose another metric")
    best = table.index[0]
    return Tuned(
        candidates[str(best)], float(table[metric].iloc[0]), table.reset_index(drop=True), points[best]
    )


def _baseline_grid(baseline: Baseline, grid: Mapping[str, Any] | None) -> Mapping[str, Any]:
    grid = grid or default_grid(baseline)
    for key in grid:
        if key not in settings_of(baseline):
            raise InputError(unknown(f"{type(baseline).__name__} setting", key, settings_of(baseline)))
    return grid


def _factory_grid(factory: Callable[..., Any], grid: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not grid:
        raise InputError("tuning a function needs a grid of its arguments, such as {'a': [0.5, 1, 2]}")
    try:
        inspect.signature(factory).bind(**grid)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the grid's keys must be the function's arguments, but: {error}. Write it like "
            "tune(lambda a: Priority(...), {'a': [1, 2]})"
        ) from None
    for key in grid:
        if key in ALL_METRICS:
            raise InputError(f"{key} is also a metric's column in the table; rename that argument")
    return grid


def _made_by(factory: Callable[..., Any], point: Mapping[str, Any]) -> Baseline:
    made = factory(**point)
    if not isinstance(made, Baseline):
        raise InputError(
            f"the function must return a baseline such as Priority(fn), but for {point} it gave {made!r:.80}"
        )
    return made
