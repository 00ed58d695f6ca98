"""The highest request rate at which a policy attains an SLO, and how far that could be off."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qba_gym._checks import InputError, real_number
from qba_gym.envs.agent import Policy, as_policy
from qba_gym.experiments.comparison import interval
from qba_gym.experiments.evaluation import check_seeds, seeds_for, with_own_scenario
from qba_gym.experiments.playing import check_runnable
from qba_gym.scenario import Scenario, given_settings, resolve
from qba_gym.scenario.sections import has_slo
from qba_gym.scenario.timing import Fit
from qba_gym.sizing.load_curve import HIGHEST, LOWEST, LoadCurve, highest
from qba_gym.traffic.holdout import unseen_by
from qba_gym.traffic.source import Source

# How far a capacity could be off, in a form that can be paired with another's on the same workloads.
#
# All shifts are logarithms of a ratio of rates.

_SLOPE_STEPS = (1.1, 1.5, 4.0)  # the first over which attainment falls is used
# Step times are a staircase, and a budget that was not measured may lie anywhere on its step. In the ten step
# tables, 95% of batches with a prompt are this near to the roofline.
_STAIRCASE = 0.1


class Doubt(NamedTuple):
    by_sample: np.ndarray  # if all traffic were like each sample
    by_alternative: np.ndarray  # under each other timing that the fit allows; −∞ if no rate would do
    fit: Fit | None
    unmeasured_budgets: frozenset[int]

    def against(self, other: "Doubt") -> "Doubt":
        """Of the ratio of two capacities, in which the luck that they share cancels."""
        are_equal = self.by_alternative == other.by_alternative
        shifts = np.subtract(self.by_alternative, other.by_alternative, where=~are_equal, out=0.0 * are_equal)
        budgets = self.unmeasured_budgets ^ other.unmeasured_budgets
        return Doubt(self.by_sample - other.by_sample, shifts, self.fit, budgets)

    @property
    def covers(self) -> tuple[str, ...]:
        cause = "estimate" if self.fit and self.fit.is_estimate else "calibration"
        return ("traffic",) * (len(self.by_sample) > 1) + (cause,) * (len(self.by_alternative) > 0)

    def around(self, value: float) -> tuple[float, float]:
        """The 95% interval, or NaN if nothing is known. Independent doubts add by their squares."""
        others = self.by_alternative
        if len(others):  # whole fits, of which only one can hold
            others = np.array(
                [others.min(), others.max(), *[-_STAIRCASE, _STAIRCASE] * len(self.unmeasured_budgets)]
            )
        shifts = np.array([*(interval(self.by_sample)[1:] if len(self.by_sample) > 1 else ()), *others])
        if len(shifts) == 0 or np.isnan(shifts).any():
            return math.nan, math.nan
        down, up = (math.hypot(*side) for side in (shifts[shifts < 0], shifts[shifts > 0]))
        with np.errstate(over="ignore"):
            return value * math.exp(-down), value * float(np.exp(up))


def luck_at_target(curve: LoadCurve, rate: float) -> np.ndarray:
    """For the rate at which the curve crosses its target: each sample's attainment over the curve's slope."""
    falls = (
        (curve.attainment(rate / step) - curve.attainment(rate * step)) / (2 * math.log(step))
        for step in _SLOPE_STEPS
    )
    return (curve.attainments(rate) - curve.attainment(rate)) / next(
        (fall for fall in falls if fall > 0), math.nan
    )


def luck_at_saturation(curve: LoadCurve) -> np.ndarray:
    """For a rate that is a share of the saturation rate."""
    return 1 - curve.saturation / curve.saturations


_PRECISION, _ROUGH = 1.002, 1.02
LASTING = 0.95  # of the saturation rate, at which a queue still empties
LIMITS = {
    "ttft": "the time to first token",
    "tpot": "the time per token",
    "latency": "the latency",
    "timeout": "the clients' time-out",
    "max_model_len": "the length of a request",
    "throughput": "the server's throughput",
}


class Gain(NamedTuple):
    """One rate over another, less 1, with its paired 95% interval."""

    gain: float = math.nan
    low: float = math.nan
    high: float = math.nan


@dataclass(frozen=True)
class Capacity:
    """In requests a second. `rate` is None if no rate attains the SLO, and infinite if every rate does.

    `low` and `high` are its 95% interval, which covers the doubts that `interval_covers` names: the luck of
    the "traffic" if there are several workloads, and an engine's "calibration" or "estimate". Else they are
    NaN. `saturation` is the rate that the server can sustain under FCFS while requests are always waiting.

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
        if math.isinf(self.rate):
            return (
                f"Every rate attains {goal} in an episode this short, but the server finishes only about "
                f"{self.saturation:.3g} requests/s; tighten the SLO, or use more requests."
            )
        spread = (
            "one workload, so no interval"
            if math.isnan(self.low)
            else f"95% interval {self.low:.3g} to {self.high:.3g}"
        )
        if {"calibration", "estimate"} & {*self.interval_covers}:
            spread += f", for the {' and the '.join(self.interval_covers)}"
        return f"{self.rate:.3g} requests/s ({spread}) attains {goal}.{binding}"


def capacity(
    policy: Any,
    target: float = 0.9,
    seeds: Iterable[int] | None = None,
    *,
    against: Any = None,
    **scenario: Any,
) -> Capacity:
    """The highest lasting rate at which mean `slo_attainment` under `objective.slo` is at least `target`.

    With another policy as `against`, the result has the gain over that one on the same workloads.
    With `objective.tiers`, every tier whose weight is not 0 must attain the target.
    """
    policies = [as_policy(policy), *([] if against is None else [as_policy(against)])]
    own, *other = searches(policies, target, seeds, scenario)
    return own.result(*other)


def searches(
    policies: Sequence[Policy], target: float, seeds: Iterable[int] | None, keywords: dict[str, Any]
) -> list["Search"]:
    """Checks everything, and runs nothing yet."""
    given, target = check_seeds(seeds), check_target(target)
    source = unseen_by(policies, unpaced_source(with_slo(resolve(**with_own_scenario(policies, keywords)))))
    warn_if_rate_given(keywords, "capacity")
    check_runnable(policies, source, chosen := seeds_for(source, given))
    return [
        Search(LoadCurve(policy, source.scenario, chosen), target, is_strict=False) for policy in policies
    ]


def unpaced_source(scenario: Scenario) -> Source:
    """For checks before a search, which sets the rate itself."""
    return Source(resolve(scenario, workload={"rate": 1}))


def check_target(target: Any) -> float:
    return real_number("target", target, 1e-6, 1)


def with_slo(scenario: Scenario) -> Scenario:
    if not has_slo(scenario.objective):
        raise InputError(
            "capacity needs an SLO; set objective.slo, such as {'ttft': 2.0, 'tpot': 0.05}, or --slo ttft=2"
        )
    return scenario


def warn_if_rate_given(keywords: dict[str, Any], caller: str) -> None:
    for key in ("rate", "load"):
        if given_settings("workload", keywords.get("workload")).get(key) not in (None, "none"):
            warnings.warn(f"workload.{key} has no effect, since {caller} searches over rates", stacklevel=4)


class Search:
    """One policy's capacity, worked out as far as it is asked for.

    It stops short of the saturation rate, above which a queue grows for ever whatever an episode shows.
    Without `is_strict` it goes on where clients give up or no rate lasts, and finds an infinite rate if an
    episode attains at any.
    """

    def __init__(
        self, curve: LoadCurve, target: float, precision: float = _PRECISION, is_strict: bool = True
    ) -> None:
        self.curve, self.target, self._precision, self._is_strict = curve, target, precision, is_strict
        self._need_not_last = bool(curve.scenario.workload.timeout) and not is_strict

    @functools.cached_property
    def rate(self) -> float:
        """0 if no rate attains the target."""
        curve = self.curve
        if not self._is_strict and curve.attainment(curve.saturation * HIGHEST) >= self.target:
            return math.inf
        lasting = self._in_episodes and highest(
            lambda rate: curve.lasting_attainment(rate) >= self.target,
            *(curve.saturation * LOWEST, self._in_episodes, self._precision, self._in_episodes),
        )
        if lasting or self._is_strict or not self._in_episodes:
            return lasting
        self._need_not_last = True
        rate = self._in_episodes = self._highest(curve, self._precision, self._in_episodes)
        warnings.warn(
            f"{rate:.3g} requests/s attains the SLO only in episodes this short. In long runs no rate does, "
            f"and this one attains {curve.lasting_attainment(rate):.0%}; use more requests, or limit their "
            "lengths",
            stacklevel=2,
        )
        return rate

    def beats(self, rate: float) -> bool:
        """One run settles that for most rivals."""
        wanted = rate * self._precision
        return (rate == 0 or self.curve.attainment(wanted) >= self.target) and self.rate > wanted

    @functools.cached_property
    def doubt(self) -> Doubt:
        curve, rate = self.curve, self._in_episodes
        luck = luck_at_saturation(curve) if rate == self._ceiling(curve) else luck_at_target(curve, rate)
        guess, rates = rate / curve.saturation, list[float]()
        for other in curve.alternatives():
            rates.append(self._highest(other, _ROUGH, guess * other.saturation))
        # If no rate would do on these few samples alone, the fits are set against the whole result.
        with np.errstate(divide="ignore"):
            shifts = np.log(np.divide(rates[1:], rates[0] or rate if rates else 1))
        fit, budget = curve.scenario.engine.fit, curve.scenario.engine.token_budget
        measured = (fit.token_budget, *fit.smaller_budgets) if fit else ()
        return Doubt(luck, shifts, fit, frozenset({budget} - {*measured}))

    def result(self, against: "Search | None" = None) -> Capacity:
        curve, rate = self.curve, self.rate
        found = Capacity(rate or None, math.nan, math.nan, curve.saturation, self.target)
        if rate == math.inf:
            return found
        shown = rate or curve.saturation * LOWEST
        found = dataclasses.replace(found, attainment=curve.attainment(shown), **curve.tails(shown)._asdict())
        if rate == 0:
            return found
        (low, high), (gain, gain_low, gain_high) = self.doubt.around(rate), self.gain_over(against)
        binding = "throughput" if rate == self._ceiling(curve) else found.binding or "throughput"
        return dataclasses.replace(
            found,
            low=low,
            high=high,
            interval_covers=self.doubt.covers,
            binding=binding,
            gain=gain,
            gain_low=gain_low,
            gain_high=gain_high,
        )

    def gain_over(self, other: "Search | None") -> Gain:
        if other is None or other is self or not (0 < self.rate < math.inf and 0 < other.rate < math.inf):
            return Gain()
        low, high = self.doubt.against(other.doubt).around(ratio := self.rate / other.rate)
        return Gain(ratio - 1, low - 1, high - 1)

    @functools.cached_property
    def _in_episodes(self) -> float:
        """The highest rate at which episodes that begin on an idle server attain the target."""
        return self._highest(self.curve, self._precision, LASTING * self.curve.saturation)

    def _highest(self, curve: LoadCurve, precision: float, guess: float) -> float:
        ends = curve.saturation * LOWEST, self._ceiling(curve)
        return highest(lambda rate: curve.attainment(rate) >= self.target, *ends, precision, guess)

    def _ceiling(self, curve: LoadCurve) -> float:
        return curve.saturation * (HIGHEST if self._need_not_last else LASTING)
