"""How well the logs determine each coefficient.

The slopes of the residuals are regressed on a cloud of points as wide as the uncertainty itself, because at
a small scale they show only the luck of the schedule. The noise is read from how far the fit would move
without each stretch of a log.
"""

import numpy as np
from scipy import stats

from qba_gym.calibration.problem import Problem

_ROUNDS, _CLOUD, _FIRST_WIDTH = 5, 80, 0.03
_PRIOR_WIDTH = 0.4  # of a coefficient's plausible range
_NOISE_FLOOR = 0.002
_MAX_FREEDOM = 9  # a coefficient may rest on the stretches of one log
_NEGLIGIBLE = 0.1  # of a coefficient's plausible range


class Uncertainty:
    """All at 95%."""

    def __init__(self, problem: Problem, point: np.ndarray) -> None:
        self._problem, self._point = problem, point
        random, residuals = np.random.default_rng(0), problem.residuals(point)
        covariance = np.eye(len(point)) * _FIRST_WIDTH**2
        for _ in range(_ROUNDS):
            steps = random.standard_normal((_CLOUD, len(point))) @ np.linalg.cholesky(covariance).T
            cloud = np.clip(point + 2 * steps, 0, 1)
            offsets = np.column_stack([cloud - point, np.ones(_CLOUD)])
            slopes = np.linalg.lstsq(offsets, [problem.residuals(member) for member in cloud])[0][:-1].T
            covariance = _covariance(slopes, residuals, problem.stretches)
        freedom = np.clip(len(set(problem.stretches)) - 1, 2, _MAX_FREEDOM)
        self._covariance = covariance * stats.t.ppf(0.975, freedom) ** 2
        self._reach = np.sqrt(np.diag(self._covariance))

    def intervals(self) -> dict[str, tuple[float, float]]:
        low, high = (
            self._problem.coefficients(np.clip(self._point + sign * self._reach, 0, 1)) for sign in (-1, 1)
        )
        return {name: (low[name], high[name]) for name in low}

    def undetermined(self) -> list[str]:
        """The coefficients that could be off by half."""
        is_loose = self._reach > np.maximum(self._point / 2, _NEGLIGIBLE)
        return [name for name, loose in zip(self._problem.names, is_loose, strict=True) if loose]

    def alternatives(self) -> dict[str, list[float]]:
        """Both ends of each independent direction, stopped where a coefficient leaves its range.

        A direction moves no coefficient that led an earlier one, so those at a limit lead first.
        """
        point = self._point
        order = np.argsort(np.minimum(point, 1 - point) / self._reach)
        directions = np.linalg.cholesky(self._covariance[np.ix_(order, order)]).T[:, order.argsort()]
        ends = []
        for direction in (*directions, *-directions):
            room = np.where(direction > 0, 1 - point, point) / (np.abs(direction) + 1e-300)
            blocks = np.abs(direction) > 0.3 * self._reach  # the others are merely clipped
            length = min(1, room[blocks].min(initial=1))
            ends.append(self._problem.coefficients(np.clip(point + length * direction, 0, 1)))
        return {name: [end[name] for end in ends] for name in self._problem.names}


def _covariance(slopes: np.ndarray, residuals: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    """A jackknife over the stretches. Where the logs say nothing, it leaves the prior's width."""
    identity = np.eye(slopes.shape[1])
    ridge = max(np.mean(residuals**2), _NOISE_FLOOR**2) / _PRIOR_WIDTH**2
    information = slopes.T @ slopes + ridge * identity
    inverse = np.linalg.inv(information)
    covariance = (
        inverse @ ((ridge * _PRIOR_WIDTH) ** 2 * identity + _NOISE_FLOOR**2 * slopes.T @ slopes) @ inverse
    )
    for stretch in np.unique(stretches):
        own = slopes[stretches == stretch]
        shift = np.linalg.solve(information - own.T @ own, own.T @ residuals[stretches == stretch])
        covariance += np.outer(shift, shift)
    return covariance + 1e-14 * identity
