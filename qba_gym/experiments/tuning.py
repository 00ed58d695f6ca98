"""The best fixed settings of a baseline, and a scenario's bar, which is its best tuned rule."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from qba_gym._checks import InputError, unknown
from qba_gym._files import PathLike
from qba_gym.baselines import QBA, Deadline, LeastWork
from qba_gym.baselines.base import Baseline, knobs_of, labels_of
from qba_gym.baselines.names import BASELINES, ROUTERS, frozen_bar, settings_of, with_settings
from qba_gym.baselines.routers import LeastDelay
from qba_gym.baselines.rules import K_BY_CACHE
from qba_gym.baselines.running import check_lengths, check_scenario, needs_classes
from qba_gym.engine.metrics import ALL_METRICS, HIGHER_IS_BETTER, check_metric, untiered
from qba_gym.engine.requests import REPORTING_SEEDS, VALIDATION_SEEDS
from qba_gym.experiments.comparison import is_shown_at_worst
from qba_gym.experiments.evaluation import check_seeds
from qba_gym.experiments.grid import check_axes, grid_points
from qba_gym.experiments.limits import check_limits, closest, meets, unmet
from qba_gym.experiments.playing import OwnMetrics, mean_metrics, named_metrics, warn_if_nothing_to_route
from qba_gym.experiments.sweeps import sweep
from qba_gym.scenario import Predictor, Scenario, resolve
from qba_gym.scenario.sections import has_classes, ranks_requests
from qba_gym.traffic.holdout import for_tuning, remembering, seen_in
from qba_gym.traffic.source import Source

_SHARE, _SHARES = "long_share", (0.05, 0.15, 0.3, 0.45, 0.6, 0.75)
_BY_CACHE = {"k": K_BY_CACHE, "cache_weight": (1.0,)}


def default_grid(baseline: Baseline, predictor: Predictor) -> dict[str, Any]:
    has_free_share = (
        needs_classes(baseline)
        and ranks_requests(predictor)
        and predictor.long_share is None
        and not labels_of(baseline)
    )
    grid = {key: about["grid"] for key, about in knobs_of(baseline).items() if about["grid"]}
    if predictor.long_by == "cache":
        grid |= {key: values for key, values in _BY_CACHE.items() if key in knobs_of(baseline)}
    return grid | ({_SHARE: _SHARES} if has_free_share else {})


@dataclass(frozen=True)
class Tuned:
    best: Baseline
    """With all that was tuned. It remembers its requests of a trace, which `evaluate` then leaves out."""
    score: float
    """The best setting's mean of the metric, on the tuning seeds."""
    table: pd.DataFrame = field(repr=False)
    """A row for each setting, best first, with the mean of every metric, but the worst `max_wait`.

    Under `subject_to`, the column `meets_limits` says which settings do, and those come first.
    """
    settings: dict[str, Any] = field(default_factory=dict)
    """The best value of each key of the grid."""
    scenario: Scenario | None = field(default=None, repr=False, compare=False)
    """The one that was given, with the best `long_share` for other policies too."""


def tune(
    baseline: Any = QBA,
    grid: Mapping[str, Iterable[Any]] | None = None,
    *,
    metric: Any = "cost",
    subject_to: Mapping[str, float] | None = None,
    seeds: Iterable[int] | None = None,
    jobs: int | None = None,
    progress: bool = True,
    **scenario: Any,
) -> Tuned:
    """Search a baseline's settings for the best mean of `metric` on the validation seeds.

    By default its main settings are searched. With a `grid` such as `{"k": range(1, 15)}`, the others keep
    their values in `baseline`. Throughput, utilization, SLO attainment and goodput are maximised, and
    any other `metric` is minimised. It may be a function of the requests' table, as in `evaluate`.
    The default grid has `long_share` where that applies and is not set, and under classes by cache it
    reaches a `k` of 1,000. A trace without `parts` is tuned on its first half.

    `subject_to` limits metrics, as in `{"max_wait": 30}`, and the best setting is the best that meets every
    limit. A limit is a ceiling, or a floor where more is better. It holds on the mean over the episodes, but
    on the worst episode for `max_wait` and `max_ttft`. It is an error if no setting meets them all.

    `baseline` may instead be a function that makes one, such as `lambda a, b: Priority(...)`. It is called
    with each point of the grid as keywords.
    """
    resolved = resolve(**scenario)
    with warnings.catch_warnings(action="ignore"):  # the sweep gives them
        source = for_tuning(Source(resolved))
    tuned = tune_on(source, baseline, grid, metric, seeds, jobs, progress, subject_to)
    return dataclasses.replace(tuned, scenario=resolve(resolved, predictor=labels_of(tuned.best)))


def tune_on(
    source: Source,
    baseline: Any,
    grid: Mapping[str, Iterable[Any]] | None,
    metric: Any = "cost",
    seeds: Iterable[int] | None = None,
    jobs: int | None = None,
    progress: bool = True,
    subject_to: Mapping[str, float] | None = None,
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
    limits = check_limits(subject_to, resolved, dict(own))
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
    table = _within(limits, table) if limits else table
    best, score = table.index[0], float(table[metric].iloc[0])
    winner = remembering(candidates[best], seen_in(source))
    return Tuned(winner, score, table.reset_index(drop=True), points[best], resolved)


def _within(limits: Mapping[str, float], table: pd.DataFrame) -> pd.DataFrame:
    """With the settings that meet the limits first, and otherwise in the same order."""
    rows: list[Any] = table.to_dict("records")
    table = table.assign(meets_limits=[meets(limits, row) for row in rows])
    if not table["meets_limits"].any():
        raise unmet(limits, rows[closest(limits, rows)], "setting")
    return table.sort_values("meets_limits", ascending=False, kind="stable")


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


_GRID_SEEDS, _QUICK_SEEDS = 28, VALIDATION_SEEDS[:14]
_QUICK_REACH, _ANY_REACH = 2, 100


def bar(scenario: PathLike | Scenario | None = None, **sections: Any) -> Baseline:
    """The best fixed rule. A task's is known, and another scenario's takes a few minutes to tune."""
    source = for_tuning(Source(resolve(scenario, **sections)))
    return remembering(bar_of(source), seen_in(source))


def bar_of(source: Source, own: OwnMetrics = ()) -> Baseline:
    """For the cost, or for a metric of the user's own."""
    known = None if own else frozen_bar(source.scenario)
    return known or min(tuned_rules(source, VALIDATION_SEEDS, own), key=lambda tuned: tuned[1])[0]


def quick_bar_of(source: Source) -> Baseline:
    """For a learner to start from. It tries only the rules that are some task's bar, near their defaults."""
    by_class = QBA if source.scenario.predictor.long_by == "cache" else LeastWork
    rules = (rule for rule in _rules_for(source) if isinstance(rule, (by_class, Deadline, LeastDelay)))
    refined = (_refined(rule, source, _QUICK_SEEDS, _QUICK_REACH) for rule in rules)
    return frozen_bar(source.scenario) or min(refined, key=lambda tuned: tuned[1])[0]


def tuned_rules(source: Source, seeds: range, own: OwnMetrics = ()) -> Iterator[tuple[Baseline, float]]:
    """Each rule with its cost, tuned on its default grid and then on a finer one."""
    for rule in _rules_for(source):
        start, grid = rule, default_grid(rule, source.scenario.predictor)
        grid.pop(_SHARE, None)  # which is the scenario's to set
        if grid:
            with warnings.catch_warnings(action="ignore"):  # seeds may share windows, and differ in noise
                start = tune_on(
                    source, rule, grid, dict(own) or "cost", seeds[:_GRID_SEEDS], 1, progress=False
                ).best
        yield _refined(start, source, seeds, _ANY_REACH, own)


def _rules_for(source: Source) -> list[Baseline]:
    """All that the scenario can run, but for oracles and copies of FCFS. For a fleet, the routers."""
    if source.scenario.fleet.replicas > 1:
        return list(ROUTERS.values())
    rules = []
    for rule in BASELINES.values():
        with contextlib.suppress(InputError):
            check_scenario(rule, source.scenario)
            check_lengths(rule, source.has_lengths)
            if not rule.oracle and (has_classes(source.scenario.predictor) or not needs_classes(rule)):
                rules.append(rule)
    return rules


def _refined(
    rule: Baseline, source: Source, seeds: Sequence[int], reach: int, own: OwnMetrics = ()
) -> tuple[Baseline, float]:
    """Move one setting at a time, by up to `reach` values, for as long as that lowers the cost."""
    best, before = rule, None

    @functools.cache
    def cost(candidate: Baseline) -> float:
        return mean_metrics(candidate, source, seeds, own)[own[0][0] if own else "cost"]

    while best != before:
        before = best
        for key, value in settings_of(best).items():
            fine = knobs_of(best).get(key, {}).get("fine", ())
            below = [other for other in fine if other < value][-reach:]
            above = [other for other in fine if other > value][:reach]
            best = min([best, *(with_settings(best, {key: other}) for other in below + above)], key=cost)
    return best, cost(best)
