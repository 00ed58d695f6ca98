"""How well the logs determine each coefficient.

The slopes of the residuals are regressed on a cloud of points as wide as the uncertainty itself, because at
a small scale they show only the luck of the schedule. The noise is read from how far the fit would move
without each stretch of a log.
"""

import numpy as np
from scipy import optimize, stats

from qba_gym.calibration.problem import Problem

_ROUNDS, _CLOUD, _FIRST_WIDTH = 5, 80, 0.03
_CLEAR = 2.0  # standard errors
_LUCK = 1.3  # a margin for the luck of a closed loop's schedule, which the jackknife sees only in part
_PRIOR_WIDTH = 0.4  # of a coefficient's plausible range
_NOISE_FLOOR = 0.002
_MAX_FREEDOM = 9  # a coefficient may rest on the stretches of one log
_NEGLIGIBLE = 0.1  # of a coefficient's plausible range


class Uncertainty:
    """All at 95%, around `point`.

    A search on closed loops can stop at a lucky schedule. If the slopes then point clearly elsewhere, `point`
    follows them. Any step that they still suggest counts as doubt.
    """

    def __init__(self, problem: Problem, point: np.ndarray, may_move: bool) -> None:
        random, covariance = np.random.default_rng(0), np.eye(len(point)) * _FIRST_WIDTH**2
        for rounds_left in reversed(range(_ROUNDS)):
            steps = random.standard_normal((_CLOUD, len(point))) @ np.linalg.cholesky(covariance).T
            cloud = np.clip(point + 2 * steps, 0, 1)
            offsets = np.column_stack([cloud - point, np.ones(_CLOUD)])
            plane = np.linalg.lstsq(offsets, [problem.residuals(member) for member in cloud])[0]
            slopes, smoothed = plane[:-1].T, plane[-1]
            covariance = _covariance(slopes, problem.residuals(point), problem.stretches)
            step = _step(slopes, smoothed, point) * may_move
            if 0 < rounds_left < _ROUNDS - 1 and (np.abs(step) > _CLEAR * np.sqrt(np.diag(covariance))).any():
                point = point + step
        self._problem, self.point = problem, point
        covariance = covariance * (_LUCK**2 if may_move else 1) + np.outer(step, step)
        freedom = np.clip(len(set(problem.stretches)) - 1, 2, _MAX_FREEDOM)
        self._covariance = covariance * stats.t.ppf(0.975, freedom) ** 2
        self._reach = np.sqrt(np.diag(self._covariance))

    def intervals(self) -> dict[str, tuple[float, float]]:
        low, high = (
            self._problem.coefficients(np.clip(self.point + sign * self._reach, 0, 1)) for sign in (-1, 1)
        )
        return {name: (low[name], high[name]) for name in low}

    def undetermined(self) -> list[str]:
        """The coefficients that could be off by half, or lie beyond the range that was searched."""
        is_loose = (self._reach > np.maximum(self.point / 2, _NEGLIGIBLE)) | (self.point + self._reach >= 1)
        return [name for name, loose in zip(self._problem.names, is_loose, strict=True) if loose]

    def alternatives(self) -> dict[str, list[float]]:
        """Both ends of each independent direction, stopped where a coefficient leaves its range.

        A direction moves no coefficient that led an earlier one, so those at a limit lead first.
        """
        point = self.point
        order = np.argsort(np.minimum(point, 1 - point) / self._reach)
        directions = np.linalg.cholesky(self._covariance[np.ix_(order, order)]).T[:, order.argsort()]
        ends = []
        for direction in (*directions, *-directions):
            room = np.where(direction > 0, 1 - point, point) / (np.abs(direction) + 1e-300)
            blocks = np.abs(direction) > 0.3 * self._reach  # the others are merely clipped
            length = min(1, room[blocks].min(initial=1))
            ends.append(self._problem.coefficients(np.clip(point + length * direction, 0, 1)))
        return {name: [end[name] for end in ends] for name in self._problem.names}


def _step(slopes: np.ndarray, residuals: np.ndarray, point: np.ndarray) -> np.ndarray:
    """To the least squares of the regression, within the coefficients' ranges."""
    prior = np.eye(len(point)) * np.sqrt(_ridge(residuals))
    targets = np.concatenate([-residuals, np.zeros(len(point))])
    return optimize.lsq_linear(np.vstack([slopes, prior]), targets, (-point, 1 - point)).x


def _ridge(residuals: np.ndarray) -> float:
    return max(np.mean(residuals**2), _NOISE_FLOOR**2) / _PRIOR_WIDTH**2


def _covariance(slopes: np.ndarray, residuals: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    """A jackknife over the stretches. Where the logs say nothing, it leaves the prior's width."""
    identity = np.eye(slopes.shape[1])
    ridge = _ridge(residuals)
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
