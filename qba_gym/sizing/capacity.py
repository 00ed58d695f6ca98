"""The highest request rate at which a policy attains an SLO, and how far that could be off."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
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
from qba_gym.sizing.load_curve import LoadCurve, unpaced_source
from qba_gym.traffic.holdout import unseen_by
from qba_gym.traffic.source import Source
from qba_gym.traffic.traces.shared import open_trace

LOWEST, _HIGHEST = 2.0**-12, 2.0**4  # the rates that are searched, as multiples of the saturation rate
LASTING = 0.95  # of the saturation rate, at which a queue still empties
LIMITS = {
    "ttft": "the time to first token",
    "tpot": "the time per token",
    "latency": "the latency",
    "wait": "the wait for admission",
    "timeout": "the clients' time-out",
    "max_model_len": "the length of a request",
    "throughput": "the server's throughput",
}
_PRECISION, ROUGH = 1.002, 1.02  # of a rate, as ratios
# A GPU's times rise in steps, and a budget that was not measured may lie anywhere on its step. In the ten
# step tables, 95% of batches with a prompt are this near to the roofline.
_UNMEASURED_ERROR = 0.1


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
        spread = f"95% interval {self.low:.3g} to {self.high:.3g}"
        if math.isnan(self.low):
            spread = "one workload, so no interval"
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
    With `objective.tiers`, every tier whose weight is not 0 must attain the target. Of a trace, it leaves
    out the requests that either policy learned from.

    It stretches the whole trace to each rate, after spreading out arrivals that a coarse clock has tied. A
    rate lasts if it is under 95% of saturation, the limit called "throughput", and meets the SLO in long runs
    too. If clients time out, it can exceed saturation. The interval covers the luck of the traffic, every
    timing in `fit.rivals`, and at a token budget that was not measured, times that are off by 10%.
    """
    policies = [as_policy(policy), *([] if against is None else [as_policy(against)])]
    own, *other = searches(policies, target, seeds, scenario)
    return own.result(*other)


def searches(
    policies: Sequence[Policy], target: float, seeds: Iterable[int] | None, keywords: dict[str, Any]
) -> list["Search"]:
    """Checks everything, and runs nothing yet."""
    given, target = check_seeds(seeds), check_target(target)
    source = unseen_by(policies, searchable_source(resolve(**with_own_scenario(policies, keywords))))
    _warn_if_rate_given(keywords)
    check_runnable(policies, source, chosen := seeds_for(source, given))
    curves = (LoadCurve(policy, source.scenario, chosen) for policy in policies)
    return [Search(curve, target, is_strict=False) for curve in curves]


def searchable_source(scenario: Scenario) -> Source:
    if has_sessions(scenario):
        raise InputError(
            "capacity searches over rates of requests, and these turns wait for one another; use recommend, "
            "which finds how many sessions in flight a server carries"
        )
    return unpaced_source(with_slo(scenario))


def has_sessions(scenario: Scenario) -> bool:
    """That is known only once its trace has been read."""
    paced = resolve(scenario, workload={"rate": 1, "concurrency": None}).workload
    hashes = bool(scenario.engine.prefix_caching)  # as a source will ask, so that a file is read once
    return paced.trace is not None and open_trace(paced, hashes=hashes).sessions is not None


def check_target(target: Any) -> float:
    return real_number("target", target, 1e-6, 1)


def with_slo(scenario: Scenario) -> Scenario:
    if not has_slo(scenario.objective):
        raise InputError(
            "sizing needs an SLO; set objective.slo, such as {'ttft': 2.0, 'tpot': 0.05}, or --slo ttft=2"
        )
    return scenario


def _warn_if_rate_given(keywords: dict[str, Any]) -> None:
    for key in ("rate", "load"):
        if given_settings("workload", keywords.get("workload")).get(key) not in (None, "none"):
            warnings.warn(f"workload.{key} has no effect, since capacity searches over rates", stacklevel=4)


class Doubt(NamedTuple):
    """How far a capacity could be off, as logarithms of ratios of rates that can be paired with another's."""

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
            steps = [-_UNMEASURED_ERROR, _UNMEASURED_ERROR] * len(self.unmeasured_budgets)
            others = np.array([others.min(), others.max(), *steps])
        shifts = np.array([*(interval(self.by_sample)[1:] if len(self.by_sample) > 1 else ()), *others])
        if len(shifts) == 0 or np.isnan(shifts).any():
            return math.nan, math.nan
        down, up = (math.hypot(*side) for side in (shifts[shifts < 0], shifts[shifts > 0]))
        with np.errstate(over="ignore"):
            return value * math.exp(-down), value * float(np.exp(up))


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
        if not self._is_strict and curve.attainment(curve.saturation * _HIGHEST) >= self.target:
            return math.inf
        if not (most := self._in_episodes):
            return 0.0
        least = curve.saturation * LOWEST
        lasting = _highest_rate(curve.lasting_attainment, self.target, least, most, self._precision, most)
        if lasting or self._is_strict:
            return lasting
        self._need_not_last = True
        rate = self._in_episodes = self._highest(curve, self._precision, most)
        warnings.warn(
            f"{rate:.3g} requests/s attains the SLO only in episodes this short. In long runs no rate does, "
            f"and this one attains {curve.lasting_attainment(rate):.0%}; use more requests, or limit their "
            "lengths",
            stacklevel=2,
        )
        return rate

    def beats(self, rate: float) -> bool:
        """One run settles that for most others."""
        wanted = rate * self._precision
        return (rate == 0 or self.curve.attainment(wanted) >= self.target) and self.rate > wanted

    @functools.cached_property
    def doubt(self) -> Doubt:
        curve, rate = self.curve, self._in_episodes
        luck = 1 - curve.saturation / curve.saturations if rate == self._ceiling(curve) else curve.luck(rate)
        guess = rate / curve.saturation
        rates = [self._highest(other, ROUGH, guess * other.saturation) for other in curve.alternatives()]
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
        found = replace(found, attainment=curve.attainment(shown), **curve.tails(shown))
        if rate == 0:
            return found
        binding = "throughput" if rate == self._ceiling(curve) else found.binding or "throughput"
        found = replace(found, binding=binding, interval_covers=self.doubt.covers)
        (low, high), (gain, gain_low, gain_high) = self.doubt.around(rate), self.gain_over(against)
        return replace(found, low=low, high=high, gain=gain, gain_low=gain_low, gain_high=gain_high)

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
        return _highest_rate(curve.attainment, self.target, *ends, precision, guess)

    def _ceiling(self, curve: LoadCurve) -> float:
        return curve.saturation * (_HIGHEST if self._need_not_last else LASTING)


def _highest_rate(
    attainment: Callable[[float], float],
    target: float,
    low: float,
    high: float,
    precision: float,
    guess: float,
) -> float:
    """The highest rate that attains, or 0. It walks down to one, as an idle server may be the slower one."""
    steps = itertools.chain((1.06, 1.12, 1.25), [1.5] * 8, itertools.repeat(4.0))
    rate = min(max(guess, low), high)
    rises = attainment(rate) >= target
    while True:
        if rate == (high if rises else low):
            return high if rises else 0.0
        last, rate = rate, min(rate * next(steps), high) if rises else max(rate / next(steps), low)
        if (attainment(rate) >= target) != rises:
            break
    low, high = sorted((last, rate))
    while high / low > precision:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if attainment(middle) >= target else (low, middle)
    return low
