"""How far a capacity could be off, in a form that can be paired with another's on the same workloads.

All shifts are logarithms of a ratio of rates.
"""

import math
from typing import NamedTuple

import numpy as np

from qba_gym.evaluation.comparison import interval
from qba_gym.evaluation.load_curve import LoadCurve
from qba_gym.scenario.fit import Fit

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
