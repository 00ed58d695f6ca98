"""The best fixed settings of a baseline."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from qba_gym._checks import InputError, unknown
from qba_gym.baselines import LeastWork
from qba_gym.baselines.base import Baseline, labels_of
from qba_gym.baselines.names import settings_of, with_settings
from qba_gym.baselines.paper_rules import QBA
from qba_gym.baselines.running import needs_classes
from qba_gym.engine.metrics import ALL_METRICS, HIGHER_IS_BETTER, check_metric, untiered
from qba_gym.envs.controls import GAMMA_VALUES, K_VALUES
from qba_gym.evaluation.choosing import check_seeds
from qba_gym.evaluation.comparison import is_shown_at_worst
from qba_gym.evaluation.own_metrics import OwnMetrics, named_metrics
from qba_gym.evaluation.playing import warn_if_nothing_to_route
from qba_gym.scenario import Predictor, Scenario, resolve
from qba_gym.scenario.sections import ranks_requests
from qba_gym.supply.holdout import for_tuning, remembering, seen_in
from qba_gym.supply.source import Source
from qba_gym.sweeps.grid import sweep
from qba_gym.sweeps.plan import check_axes, grid_points
from qba_gym.workloads.requests import REPORTING_SEEDS, VALIDATION_SEEDS

_GRIDS = {
    "k": K_VALUES,
    "gamma": GAMMA_VALUES,
    "exponent": (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0),
    "long_weight": (0.1, 0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0),
    "share": (0.25, 0.5, 0.7, 0.85, 1.0, 1.25),
    "urgency": (1.0, 2.0, 4.0),
    "cache_threshold": (0.05, 0.15, 0.3, 0.5, 0.8),
    "balance_abs_threshold": (1, 2, 4, 8, 16, 64),
    "balance_rel_threshold": (1.1, 1.5, 2.5),
    "overlap_score_credit": (1.0, 2.0, 4.0),
    "prefill_load_scale": (0.25, 1.0, 4.0, 16.0, 64.0),
    "decode_active_request_weight": (0.0, 16.0, 256.0),
    "queue_weight": (0.5, 2.0, 8.0),
    "kv_weight": (0.5, 2.0, 8.0, 32.0),
    "prefix_weight": (1.0, 3.0, 10.0),
    "decode_weight": (0.0, 0.1, 0.3, 1.0),
    "others_weight": (0.0, 0.03, 0.1, 0.3, 1.0),
    "overfill_weight": (0.0, 1.0, 4.0),
}
_SHARE, _SHARES = "long_share", (0.05, 0.15, 0.3, 0.45, 0.6, 0.75)
# With so many settings, it can afford only a few values of the main four.
_LEAST_WORK_GRID = {
    "work_exponent": (0.0, 0.25, 0.5, 0.75),
    "exponent": (0.0, 0.25, 0.75),
    "long_weight": (0.6, 1.0, 1.6),
    "head_start": (0.0, 0.5, 4.0),
}


def default_grid(baseline: Baseline, predictor: Predictor) -> dict[str, Any]:
    if isinstance(baseline, LeastWork):
        return _LEAST_WORK_GRID
    has_free_share = (
        needs_classes(baseline)
        and ranks_requests(predictor)
        and predictor.long_share is None
        and not labels_of(baseline)
    )
    grid = {key: _GRIDS[key] for key in settings_of(baseline) if key in _GRIDS}
    return grid | ({_SHARE: _SHARES} if has_free_share else {})


@dataclass(frozen=True)
class Tuned:
    best: Baseline
    """With all that was tuned. It remembers its requests of a trace, which `evaluate` then leaves out."""
    score: float
    """The best setting's mean of the metric, on the tuning seeds."""
    table: pd.DataFrame = field(repr=False)
    """A row for each setting, best first, with the mean of every metric, but the worst `max_wait`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The best value of each key of the grid."""
    scenario: Scenario | None = field(default=None, repr=False, compare=False)
    """The one that was given, with the best `long_share` for other policies too."""


def tune(
    baseline: Any = QBA,
    grid: Mapping[str, Iterable[Any]] | None = None,
    *,
    metric: Any = "cost",
    seeds: Iterable[int] | None = None,
    jobs: int | None = None,
    progress: bool = True,
    **scenario: Any,
) -> Tuned:
    """Search a baseline's settings for the best mean of `metric` on the validation seeds.

    By default its main settings are searched. With a `grid` such as `{"k": range(1, 15)}`, the others keep
    their values in `baseline`. Throughput, utilization, SLO attainment and goodput are maximised, and
    any other `metric` is minimised. It may be a function of the requests' table, as in `evaluate`.
    The default grid has `long_share` where that applies and is not set. A trace without `parts` is tuned on
    its first half.

    `baseline` may instead be a function that makes one, such as `lambda a, b: Priority(...)`. It is called
    with each point of the grid as keywords.
    """
    resolved = resolve(**scenario)
    with warnings.catch_warnings(action="ignore"):  # the sweep gives them
        source = for_tuning(Source(resolved))
    tuned = tune_on(source, baseline, grid, metric, seeds, jobs, progress)
    return dataclasses.replace(tuned, scenario=resolve(resolved, predictor=labels_of(tuned.best)))


def tune_on(
    source: Source,
    baseline: Any,
    grid: Mapping[str, Iterable[Any]] | None,
    metric: Any = "cost",
    seeds: Iterable[int] | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> Tuned:
    """On a source that has been cut already."""
    baseline = baseline() if isinstance(baseline, type) and issubclass(baseline, Baseline) else baseline
    is_factory = callable(baseline) and not isinstance(baseline, Baseline)
    resolved = source.scenario
    if not (is_factory or (grid and settings_of(baseline)) or default_grid(baseline, resolved.predictor)):
        raise InputError(
            f"{baseline!r:.80} has no settings to tune by default; give a rule such as QBA(), HRRN() or "
            "KvCost(), or a function such as lambda a: Priority(...) with a grid"
        )
    metric, own = goal_of(metric, resolved)
    if not isinstance(grid, Mapping | None):
        raise InputError(f"grid must be a dict such as {{'k': [2, 5, 8]}}, not {grid!r:.80}")
    grid = _factory_grid(baseline, grid) if is_factory else _baseline_grid(baseline, grid, resolved.predictor)
    seeds = check_seeds(seeds) or source.one_per_episode(VALIDATION_SEEDS)
    axes = check_axes(grid, len(seeds))
    if set(seeds) & set(REPORTING_SEEDS):
        warnings.warn(
            "tuning on seeds 42–141 flatters any result reported on them; use 1000–1099", stacklevel=2
        )

    make = baseline if is_factory else lambda **settings: with_settings(baseline, settings)
    points = grid_points(axes)
    candidates = [remembering(_made_by(make, point), ()) for point in points]
    warn_if_nothing_to_route(candidates, resolved)
    named = {str(index): each for index, each in enumerate(candidates)}
    episodes = sweep(named, None, seeds, jobs=jobs, progress=progress, metrics=dict(own), scenario=resolved)
    place = episodes["policy"].astype(int)
    metrics = [name for name in episodes if untiered(name) in (*ALL_METRICS, *dict(own))]
    how = {name: "max" if is_shown_at_worst(name) else "mean" for name in metrics}
    by_sample = episodes.groupby([place, "window" if "window" in episodes else "seed"]).agg(how)
    table = pd.DataFrame(points).join(by_sample.groupby(level=0).agg(how))
    if metric not in table:
        raise InputError(unknown("metric", metric, metrics))
    table = table.sort_values(metric, ascending=untiered(metric) not in HIGHER_IS_BETTER, kind="stable")
    if table[metric].isna().all():
        raise InputError(f"{metric} is undefined in this scenario; choose another metric")
    best, score = table.index[0], float(table[metric].iloc[0])
    winner = remembering(candidates[best], seen_in(source))
    return Tuned(winner, score, table.reset_index(drop=True), points[best], resolved)


def goal_of(metric: Any, scenario: Scenario) -> tuple[str, OwnMetrics]:
    """The name of the metric to optimise, and the metric itself if it is the user's own."""
    if isinstance(metric, str):
        check_metric(metric, scenario)
        return metric, ()
    if len(own := named_metrics(metric)) != 1:
        raise InputError(
            f"metric must be one metric's name, or one function of the requests, not {metric!r:.80}"
        )
    return own[0][0], own


def _baseline_grid(
    baseline: Baseline, grid: Mapping[str, Any] | None, predictor: Predictor
) -> Mapping[str, Any]:
    grid, known = grid or default_grid(baseline, predictor), [*settings_of(baseline)]
    for key in grid:
        if key not in known:
            raise InputError(unknown(f"{type(baseline).__name__} setting", key, known))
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
