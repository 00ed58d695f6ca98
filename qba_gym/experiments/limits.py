"""`subject_to`: the limits that a tuned setting or a trained checkpoint must meet.

A limit is a ceiling, or a floor where more is better. It holds on a metric's mean over the validation
episodes, but on the worst episode for those that are shown at their worst, such as `max_wait`.
"""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from qba_gym._checks import InputError, unknown
from qba_gym.engine.metrics import ALL_METRICS, HIGHER_IS_BETTER, metrics_of, missing_metric, untiered
from qba_gym.scenario import Scenario
from qba_gym.scenario.resolving import has_tiers

_SHARES = ("slo_attainment", "prefix_hit_rate", "kv_overflow_rate")


def check_limits(given: Any, scenario: Scenario, own_names: Collection[str] = ()) -> dict[str, float]:
    """`own_names` are metrics of the user's own, which may be limited too."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(f"subject_to must be a dict such as {{'max_wait': 30}}, not {given!r:.80}")
    for name, limit in given.items():
        metric = untiered(name) if has_tiers(scenario) else name
        if name not in own_names and metric not in ALL_METRICS:
            raise InputError(unknown("metric to limit", name, [*metrics_of(scenario), *own_names]))
        if name not in own_names and metric not in metrics_of(scenario):
            raise missing_metric(metric)
        if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not -1e300 < limit < 1e300:  # type: ignore[operator]
            raise InputError(f"the limit on {name} must be a finite number, not {limit!r:.80}")
        if metric in _SHARES and not 0 <= float(limit) <= 1:
            raise InputError(f"{name} is a share, so its limit must be from 0 to 1, not {limit!r}")
        if name not in own_names and float(limit) < 0:
            raise InputError(f"{name} is never negative, so its limit must be 0 or more, not {limit!r}")
    return {name: float(limit) for name, limit in given.items()}


def excess(limits: Mapping[str, float], metrics: Mapping[str, float]) -> dict[str, float]:
    """By what share of itself each limit is broken, which is 0 or less if it is met.

    A limit of 0 has no shares, so it is broken by the metric's own value. An undefined metric breaks its
    limit infinitely.
    """
    shares = {}
    for name, limit in limits.items():
        over = (metrics.get(name, math.nan) - limit) / (abs(limit) or 1)
        shares[name] = math.inf if math.isnan(over) else float(-over if _is_floor(name) else over)
    return shares


def worst_excess(limits: Mapping[str, float], metrics: Mapping[str, float]) -> float:
    """0 if every limit is met."""
    return max([0.0, *excess(limits, metrics).values()])


def meets(limits: Mapping[str, float], metrics: Mapping[str, float]) -> bool:
    return worst_excess(limits, metrics) == 0


def closest(limits: Mapping[str, float], candidates: Sequence[Mapping[Any, float]]) -> int:
    """The place of the first that meets every limit, or else of the one whose worst excess is least."""
    worst = [worst_excess(limits, metrics) for metrics in candidates]
    return worst.index(min(worst))


def limits_in_words(limits: Mapping[str, float]) -> str:
    return " and ".join(f"{name} at {_bound(name)} {limit:g}" for name, limit in limits.items())


def unmet(limits: Mapping[str, float], closest_metrics: Mapping[str, float], what: str) -> InputError:
    """`what` is one of the things that were tried, such as "setting" or "checkpoint"."""
    broken = {name: share for name, share in excess(limits, closest_metrics).items() if share > 0}
    reached = " and ".join(
        f"{name} undefined" if math.isinf(share) else f"{name} {closest_metrics[name]:.6g}"
        for name, share in broken.items()
    )
    return InputError(
        f"no {what} has {limits_in_words(limits)} on the validation episodes; the closest has {reached}. "
        f"Loosen the limit on {' and '.join(broken)}, or lighten the load"
    )


def _is_floor(name: str) -> bool:
    return untiered(name) in HIGHER_IS_BETTER


def _bound(name: str) -> str:
    return "least" if _is_floor(name) else "most"
