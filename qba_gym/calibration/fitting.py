"""The search for the coefficients under which a simulation replays the measured logs."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from qba_gym.calibration.logs import Log
from qba_gym.calibration.problem import Problem
from qba_gym.scenario import Engine

# The search is bounded by work, not by the clock, so that it gives the same answer on every machine.
_WORK, _MAX_EVALUATIONS, _POPULATION = 1.2e10, 18_000, 6
_QUARTERS = 4
_STEP_WIDTHS = (0.03, 0.01, 1e-3, 1e-4, 1e-7)
# Where logs leave a choice, the plainer server wins: at the top of its range, each of these raises the error
# by this share, and so does an overhead of 0.1 s.
_PENALTIES = {"lone_token_time": 0.2, "time_per_kv_token": 0.3, "time_per_token": 0.5}
_OVERHEAD_PENALTY = 0.1
_MARGIN = 1.2  # by which synchronous scheduling, or a shared prefix, must cut the error
_OUTLIER = 0.2  # a residual beyond this counts in proportion, and not by its square


class Solution(NamedTuple):
    problem: Problem
    point: np.ndarray
    logs: Sequence[Log]  # without their cold starts
    error: float
    promising: Sequence[int]  # the quarters in which the global search did best

    @property
    def engine(self) -> Engine:
        return self.problem.engine.model_copy(update=self.problem.coefficients(self.point))


def solve(engine: Engine, logs: Sequence[Log], known: Collection[str]) -> Solution:
    """Logs say neither whether scheduling was async nor whether prompts began alike, so both are tried."""
    best = _solve_one(engine, logs, known, 0, range(_QUARTERS))
    quarters = best.promising
    if "async_scheduling" not in known:
        synchronous = engine.model_copy(update={"async_scheduling": False})
        best = _clearly_better(_solve_one(synchronous, logs, known, 0, quarters), best)
    # Which requests are evicted turns on the last few blocks, and a shared first block frees one for each.
    if engine.prefix_caching and any(replay.totals.preemptions for replay in best.problem.replays):
        sharing = _solve_one(best.problem.engine, logs, known, engine.block_size or 0, quarters)
        best = _clearly_better(sharing, best)
    return best


def _clearly_better(rival: Solution, usual: Solution) -> Solution:
    return rival if rival.error * _MARGIN < usual.error else usual


def _solve_one(
    engine: Engine, logs: Sequence[Log], known: Collection[str], shared_prefix: int, quarters: Sequence[int]
) -> Solution:
    """Scheduling makes the error jump about, so a global search comes first, and then a polish."""
    problem = Problem(engine, logs, known, shared_prefix)
    evaluations = int(min(_WORK / problem.work(), _MAX_EVALUATIONS)) // 3
    searches = {part: _evolve(problem, _box(problem, part), evaluations // 6, "halton") for part in quarters}
    promising = sorted(searches, key=lambda part: searches[part].fun)[:2]
    rough = searches[promising[0]]
    coefficients = problem.coefficients(rough.x)
    logs = [log.warmed(replay.times(coefficients)) for log, replay in zip(logs, problem.replays, strict=True)]

    problem = Problem(engine, logs, known, shared_prefix)
    start = _evolve(problem, [(0, 1)] * len(problem.names), evaluations // 4, rough.population).x
    steps = max(evaluations // 12 // (len(start) + 2), 4 * len(_STEP_WIDTHS))
    visited = _refine(problem.residuals, start, steps)
    errors = [_error(problem, point) for point in visited]
    return Solution(problem, visited[np.argmin(errors)], logs, min(errors), promising)


def _box(problem: Problem, quarter: int) -> list[tuple[float, float]]:
    """A full cache trades `base_time` for `time_per_kv_token`, with false optima along the way.

    So each quarter of that range is searched apart.
    """
    ends = quarter / _QUARTERS, (quarter + 1) / _QUARTERS
    return [ends if name == "time_per_kv_token" else (0, 1) for name in problem.names]


def _evolve(
    problem: Problem, box: Sequence[tuple[float, float]], evaluations: int, start: str | np.ndarray
) -> optimize.OptimizeResult:
    return optimize.differential_evolution(
        lambda point: _error(problem, point),
        box,
        maxiter=max(evaluations // (_POPULATION * len(problem.names)), 2),
        popsize=_POPULATION,
        init=start,
        recombination=0.9,
        tol=1e-3,
        seed=0,
        polish=False,
    )


def _error(problem: Problem, point: np.ndarray) -> float:
    losses = 2 * _OUTLIER**2 * (np.hypot(1, problem.residuals(point) / _OUTLIER) - 1)
    penalty = sum(
        _PENALTIES.get(name, 0) * share**2 for name, share in zip(problem.names, point, strict=True)
    )
    penalty += _OVERHEAD_PENALTY * (problem.coefficients(point).get("request_overhead", 0) / 0.1) ** 2
    return math.sqrt(losses.mean()) * (1 + penalty)


def _refine(residuals: Callable[[np.ndarray], np.ndarray], point: np.ndarray, steps: int) -> list[np.ndarray]:
    """Gauss–Newton steps in the unit box that discount requests scheduled differently. Returns every point.

    SciPy's solvers stop at the first step that makes the error jump, which here is almost any.
    """
    visited = [point]
    for step in range(steps):
        here, width = residuals(point), _STEP_WIDTHS[step * len(_STEP_WIDTHS) // steps]
        nudges = np.diag(np.where(point < 0.5, width, -width))
        slopes = np.column_stack([(residuals(point + nudge) - here) / nudge.sum() for nudge in nudges])
        typical = np.median(np.abs(here)) + 1e-15
        size = np.abs(slopes).max(axis=1)
        weights = 1 / np.hypot(1, here / typical) / np.hypot(1, size / (3 * np.median(size) + 1e-15))
        change = np.linalg.lstsq(slopes * weights[:, None], -here * weights, rcond=1e-6)[0]
        point = np.clip(point + change.clip(-0.1, 0.1), 0, 1)
        visited.append(point)
    return visited
