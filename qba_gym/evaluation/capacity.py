"""The highest request rate at which a policy attains an SLO."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qba_gym._checks import InputError, real_number
from qba_gym.evaluation import doubt
from qba_gym.evaluation.comparison import interval
from qba_gym.evaluation.load_curve import HIGHEST, LOWEST, LoadCurve, highest
from qba_gym.evaluation.playing import check_runnable
from qba_gym.evaluation.saturation import flooded_source
from qba_gym.evaluation.simulation import check_seeds
from qba_gym.policies.agent import Policy, as_policy
from qba_gym.scenario import Scenario, given_settings, resolve
from qba_gym.workloads.requests import REPORTING_SEEDS

_PRECISION = 1.002
_LASTING = 0.95  # of the saturation rate, at which a queue still empties
LIMITS = {
    "ttft": "the time to first token",
    "tpot": "the time per token",
    "latency": "the latency",
    "timeout": "the clients' time-out",
    "max_model_len": "the length of a request",
    "throughput": "the server's throughput",
}


@dataclass(frozen=True)
class Capacity:
    """In requests a second. `rate` is None if no rate attains the SLO, and infinite if every rate does.

    `low` and `high` are its 95% interval, which covers the doubts that `interval_covers` names: the luck of
    the "traffic" if there are several workloads, and the "calibration" of a fitted engine. Else they are NaN.
    `saturation` is the rate at which the server finishes requests when all of them are waiting.

    The next fields hold at `rate`, or on an almost idle server if there is none: the `attainment`, the
    `binding` limit that most requests miss, the tails of the time to first token, the share `timed_out`, and
    `missed_prompt`, the median prompt of the requests that miss as a multiple of that of all.
    `gain` is the rate over another policy's, less 1, with the paired interval `gain_low` to `gain_high`.
    """

    rate: float | None
    low: float
    high: float
    saturation: float
    target: float
    interval_covers: tuple[str, ...] = ()
    attainment: float = math.nan
    binding: str | None = None
    p99_ttft: float = math.nan
    max_ttft: float = math.nan
    timed_out: float = math.nan
    missed_prompt: float = math.nan
    gain: float = math.nan
    gain_low: float = math.nan
    gain_high: float = math.nan

    def __str__(self) -> str:
        goal = f"the SLO for {self.target * 100:g}% of requests"
        binding = f" The binding limit is {LIMITS[self.binding]}." if self.binding else ""
        if self.rate is None:
            best = "" if math.isnan(self.attainment) else f" The best within reach is {self.attainment:.1%}."
            return (
                f"No rate attains {goal}, not even on an almost idle server; relax its limits.{best}{binding}"
            )
        ceiling = f"the server finishes only about {self.saturation:.3g} requests/s"
        if math.isinf(self.rate):
            return (
                f"Every rate attains {goal} in an episode this short, but {ceiling}; tighten the SLO, "
                "or use more requests."
            )
        spread = (
            "one workload, so no interval"
            if math.isnan(self.low)
            else f"95% interval {self.low:.3g} to {self.high:.3g}"
        )
        if "calibration" in self.interval_covers:
            spread += f", for the {' and the '.join(self.interval_covers)}"
        caveat = f" That cannot last: {ceiling}, so use more requests." if self.rate > self.saturation else ""
        return f"{self.rate:.3g} requests/s ({spread}) attains {goal}.{binding}{caveat}"


def capacity(
    policy: Any,
    target: float = 0.9,
    seeds: Iterable[int] = REPORTING_SEEDS,
    *,
    against: Any = None,
    **scenario: Any,
) -> Capacity:
    """The highest rate at which mean `slo_attainment` is at least `target`. The SLO is `objective.slo`.

    With another policy as `against`, the result has the gain over that one on the same workloads.
    """
    policies = [as_policy(policy), *([] if against is None else [as_policy(against)])]
    own, *other = searches(policies, target, seeds, scenario)
    return own.result(*other)


def searches(
    policies: Sequence[Policy], target: float, seeds: Iterable[int], keywords: dict[str, Any]
) -> list["Search"]:
    """Checks everything, and runs nothing yet."""
    seeds, target, base = check_seeds(seeds), check_target(target), with_slo(resolve(**keywords))
    flooded = flooded_source(base)
    warn_if_rate_given(keywords, "capacity")
    check_runnable(policies, flooded, seeds)
    flooded.warn_of_repeats(seeds)
    return [Search(LoadCurve(policy, base, seeds), target) for policy in policies]


def check_target(target: Any) -> float:
    return real_number("target", target, 1e-6, 1)


def with_slo(scenario: Scenario) -> Scenario:
    if scenario.objective.slo is None:
        raise InputError(
            "capacity needs an SLO; set objective.slo, such as {'ttft': 2.0, 'tpot': 0.05}, or --slo ttft=2"
        )
    return scenario


def warn_if_rate_given(keywords: dict[str, Any], caller: str) -> None:
    if given_settings("workload", keywords.get("workload")).get("rate") not in (None, "none"):
        warnings.warn(f"workload.rate has no effect, since {caller} searches over rates", stacklevel=4)


class Search:
    """One policy's capacity, worked out as far as it is asked for."""

    def __init__(self, curve: LoadCurve, target: float) -> None:
        self.curve, self.target = curve, target

    @functools.cached_property
    def rate(self) -> float:
        """0 if no rate attains the target."""
        return self._highest(self.curve)

    @functools.cached_property
    def doubt(self) -> doubt.Doubt:
        return doubt.at_target(self.curve, self.rate)

    def result(self, against: "Search | None" = None) -> Capacity:
        curve, rate, is_finite = self.curve, self.rate, 0 < self.rate < math.inf
        low, high, covers = self._interval() if is_finite else (math.nan, math.nan, ())
        found = Capacity(rate or None, low, high, curve.saturation, self.target, covers)
        if rate < math.inf:
            shown = rate or curve.saturation * LOWEST
            found = dataclasses.replace(
                found, attainment=curve.attainment(shown), **curve.tails(shown)._asdict()
            )
        if against is None or against is self or not (is_finite and 0 < against.rate < math.inf):
            return found
        low, high = self.doubt.against(against.doubt).around(ratio := rate / against.rate)
        return dataclasses.replace(found, gain=ratio - 1, gain_low=low - 1, gain_high=high - 1)

    def _highest(self, curve: LoadCurve, bound: int = 0) -> float:
        """By the mean attainment, or with `bound` 1 or 2 by the low or high end of its interval."""
        low, high = self.curve.saturation * LOWEST, self.curve.saturation * HIGHEST
        rate = highest(
            lambda rate: interval(curve.attainments(rate))[bound] >= self.target, low, high, _PRECISION
        )
        return math.inf if rate == high else rate

    def _interval(self) -> tuple[float, float, tuple[str, ...]]:
        curve, rate, ratios = self.curve, self.rate, {}
        if len(curve.distinct_seeds) > 1:
            ratios["traffic"] = [
                min(self._highest(curve, 1) / rate, 1),
                max(self._highest(curve, 2) / rate, 1),
            ]
        if rates := [self._highest(other) for other in curve.alternatives(doubt.FIT_SAMPLES)]:
            ratios["calibration"] = [other / rates[0] for other in rates[1:] if 0 < rates[0] < math.inf]
        with np.errstate(divide="ignore"):
            shifts = np.log([ratio for listed in ratios.values() for ratio in listed])
        return *doubt.widened(rate, shifts), tuple(ratios)


class LastingSearch(Search):
    """Stops short of the saturation rate. Above it a queue grows for ever, whatever an episode shows."""

    def __init__(self, curve: LoadCurve, target: float, precision: float = _PRECISION) -> None:
        super().__init__(curve, target)
        self._precision = precision

    def beats(self, rate: float) -> bool:
        """In two runs, which spares the search for most rivals."""
        wanted = rate * self._precision
        return self.rate > 0 if rate == 0 else self._attains(wanted) and wanted < self._ceiling

    @functools.cached_property
    def rate(self) -> float:
        return highest(self._attains, self.curve.saturation * LOWEST, self._ceiling, self._precision)

    @functools.cached_property
    def doubt(self) -> doubt.Doubt:
        is_capped = self.rate == self._ceiling
        return doubt.at_saturation(self.curve) if is_capped else doubt.at_target(self.curve, self.rate)

    def result(self, against: Search | None = None) -> Capacity:
        found = super().result(against)
        return dataclasses.replace(found, binding="throughput") if self.rate == self._ceiling else found

    @property
    def _ceiling(self) -> float:
        return _LASTING * self.curve.saturation

    def _attains(self, rate: float) -> bool:
        return self.curve.attainment(rate) >= self.target

    def _interval(self) -> tuple[float, float, tuple[str, ...]]:
        return *self.doubt.around(self.rate), self.doubt.covers
