"""The highest request rate at which a policy attains an SLO."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from qba_gym._checks import real_number
from qba_gym._errors import InputError
from qba_gym.engine.reach import OutsideFitWarning
from qba_gym.evaluation.comparison import interval
from qba_gym.evaluation.measuring import measure
from qba_gym.evaluation.preflight import check_runnable
from qba_gym.evaluation.repeats import one_seed_per_sample, samples_of, warn_of_repeats
from qba_gym.evaluation.saturation import saturation_rate
from qba_gym.evaluation.simulation import check_seeds
from qba_gym.policies.agent import Policy, as_policy
from qba_gym.scenario import Scenario, given_settings, resolve
from qba_gym.workloads.requests import REPORTING_SEEDS
from qba_gym.workloads.source import Source

_FLOOD_RATE = 1e6
_LOWEST, _HIGHEST = 2.0**-12, 2.0**4  # of the saturation rate
_PRECISION = 1.002
_FIT_SAMPLES = 10  # enough for a ratio of two capacities on the same workloads


@dataclass(frozen=True)
class Capacity:
    """In requests a second. `rate` is None if no rate attains the SLO, and infinite if every rate does.

    `low` and `high` are its 95% interval, which covers the doubts that `interval_covers` names: the luck of
    the "traffic" if there are several workloads, and the "calibration" of a fitted engine. Else they are NaN.
    `saturation` is the rate at which the server finishes requests when all of them are waiting.
    """

    rate: float | None
    low: float
    high: float
    saturation: float
    target: float
    interval_covers: tuple[str, ...] = ()

    def __str__(self) -> str:
        goal = f"the SLO for {self.target * 100:g}% of requests"
        if self.rate is None:
            return f"No rate attains {goal}, not even on an almost idle server; relax its limits."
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
        return f"{self.rate:.3g} requests/s ({spread}) attains {goal}.{caveat}"


def capacity(
    policy: Any, target: float = 0.9, seeds: Iterable[int] = REPORTING_SEEDS, **scenario: Any
) -> Capacity:
    """The highest rate at which mean `slo_attainment` is at least `target`. The SLO is `objective.slo`."""
    policy, seeds, target = as_policy(policy), check_seeds(seeds), real_number("target", target, 1e-6, 1)
    base = resolve(**scenario)
    flooded = flooded_source(base)
    if given_settings("workload", scenario.get("workload")).get("rate") not in (None, "none"):
        warnings.warn("workload.rate has no effect, since capacity searches over rates", stacklevel=2)
    check_runnable([policy], flooded, seeds)
    warn_of_repeats(flooded, seeds)
    with warnings.catch_warnings(action="ignore", category=OutsideFitWarning):  # most rates tried are absurd
        found = _search(policy, flooded, base, seeds, target)
    if base.engine.fit and 0 < (found.rate or 0) < math.inf:
        _attainment(policy, base, seeds[:_FIT_SAMPLES])(found.rate)  # warns if the calibration falls short
    return found


def _search(policy: Policy, flooded: Source, base: Scenario, seeds: Sequence[int], target: float) -> Capacity:
    saturation, attainment = saturation_rate(policy, flooded, seeds), _attainment(policy, base, seeds)
    rate = _highest(lambda rate: attainment(rate)[0] >= target, saturation)
    distinct, doubts = one_seed_per_sample(flooded, seeds), {}
    if 0 < rate < math.inf and len(distinct) > 1:
        low = _highest(lambda rate: attainment(rate)[1] >= target, saturation)
        high = _highest(lambda rate: attainment(rate)[2] >= target, saturation)
        doubts["traffic"] = [min(low, rate) / rate, max(high, rate) / rate]
    if 0 < rate < math.inf and base.engine.fit and base.engine.fit.alternatives:
        doubts["calibration"] = _under_alternatives(policy, base, distinct[:_FIT_SAMPLES], target, saturation)
    if not doubts:
        return Capacity(rate or None, math.nan, math.nan, saturation, target)
    with np.errstate(divide="ignore"):  # independent doubts add by their squares, on a log scale
        shifts = np.log(np.concatenate(list(doubts.values())))
    down, up = (math.hypot(*side) for side in (shifts[shifts < 0], shifts[shifts > 0]))
    return Capacity(rate, rate * math.exp(-down), rate * math.exp(up), saturation, target, tuple(doubts))


def _under_alternatives(
    policy: Policy, base: Scenario, seeds: Sequence[int], target: float, saturation: float
) -> list[float]:
    """The capacity with each of the fit's alternative sets of coefficients, over that with its own."""

    def rate_with(coefficients: dict[str, float]) -> float:
        attainment = _attainment(policy, resolve(base, engine=coefficients), seeds)
        return _highest(lambda rate: attainment(rate)[0] >= target, saturation)

    assert base.engine.fit
    own = np.clip(rate_with({}), saturation * _LOWEST, saturation * _HIGHEST)
    return [rate_with(coefficients) / own for coefficients in base.engine.fit._alternative_sets()]


def _attainment(
    policy: Policy, base: Scenario, seeds: Sequence[int]
) -> Callable[[Any], tuple[float, float, float]]:
    """For a rate, the mean attainment and its interval."""

    @functools.cache
    def at(rate: float) -> tuple[float, float, float]:
        with warnings.catch_warnings(action="ignore"):  # the trace's warnings have been given
            source = Source(resolve(base, workload={"rate": max(rate, 1e-6)}))
        shares = pd.Series([metrics["slo_attainment"] for metrics in measure(policy, source, seeds)])
        return interval(shares.groupby(samples_of(source, seeds)).mean().to_numpy())

    return at


def flooded_source(scenario: Scenario) -> Source:
    """Where the search begins: the scenario's requests, all at once."""
    if scenario.objective.slo is None:
        raise InputError("capacity needs an SLO; set objective.slo, such as {'ttft': 2.0, 'tpot': 0.05}")
    return Source(
        resolve(scenario, workload={"rate": _FLOOD_RATE, "timeout": None})
    )  # none may leave unserved


def _highest(attains: Callable[[float], bool], saturation: float) -> float:
    """Bisection on a log scale, which takes attainment to fall as the rate rises. 0 if no rate attains."""
    low, high = saturation * _LOWEST, saturation * _HIGHEST
    if attains(high):
        return math.inf
    if not attains(low):
        return 0.0
    while high / low > _PRECISION:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if attains(middle) else (low, middle)
    return low
