"""How far a capacity could be off, in a form that can be paired with another's on the same workloads.

All shifts are logarithms of a ratio of rates. Each is a change in attainment over the curve's slope.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qba_gym.evaluation.comparison import interval
from qba_gym.evaluation.load_curve import LoadCurve

FIT_SAMPLES = 10  # enough for a ratio of two capacities on the same workloads
_SLOPE_STEPS = (1.1, 1.5, 4.0)  # the first over which attainment falls is used


class Doubt(NamedTuple):
    by_sample: np.ndarray  # if all traffic were like each sample
    by_alternative: np.ndarray  # under each of the calibration's alternatives

    def against(self, other: "Doubt") -> "Doubt":
        """Of the ratio of two capacities, in which the luck that they share cancels."""
        return Doubt(self.by_sample - other.by_sample, self.by_alternative - other.by_alternative)

    @property
    def covers(self) -> tuple[str, ...]:
        return ("traffic",) * (len(self.by_sample) > 1) + ("calibration",) * (len(self.by_alternative) > 0)

    def around(self, value: float) -> tuple[float, float]:
        """The 95% interval, or NaN if nothing is known."""
        traffic = interval(self.by_sample)[1:] if len(self.by_sample) > 1 else ()
        return widened(value, [*traffic, *self.by_alternative])


def at_target(curve: LoadCurve, rate: float) -> Doubt:
    """For the rate at which the curve crosses its target."""
    falls = (
        (curve.attainment(rate / step) - curve.attainment(rate * step)) / (2 * math.log(step))
        for step in _SLOPE_STEPS
    )
    fall = next((fall for fall in falls if fall > 0), math.nan)
    others = np.array([other.attainment(rate) for other in curve.alternatives(FIT_SAMPLES)])
    return Doubt((curve.attainments(rate) - curve.attainment(rate)) / fall, (others[1:] - others[:1]) / fall)


def at_saturation(curve: LoadCurve) -> Doubt:
    """For a rate that is a share of the saturation rate."""
    others = np.log([other.saturation for other in curve.alternatives(FIT_SAMPLES)])
    return Doubt(1 - curve.spans / curve.spans.mean(), others[1:] - others[:1])


def widened(value: float, shifts: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """Independent doubts add by their squares."""
    shifts = np.asarray(shifts)
    if len(shifts) == 0 or np.isnan(shifts).any():
        return math.nan, math.nan
    down, up = (math.hypot(*side) for side in (shifts[shifts < 0], shifts[shifts > 0]))
    with np.errstate(over="ignore"):
        return value * math.exp(-down), value * float(np.exp(up))
