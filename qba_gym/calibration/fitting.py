"""The search for the coefficients under which a simulation replays the measured logs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from qba_gym.calibration.logs import Log
from qba_gym.calibration.problem import Premises, Problem
from qba_gym.scenario import Engine

# The search is bounded by work, not by the clock, so that it gives the same answer on every machine.
_WORK, _MAX_EVALUATIONS, _POPULATION = 1.2e10, 18_000, 6
_QUARTERS = 4
_STEP_WIDTHS = (0.03, 0.01, 1e-3, 1e-4, 1e-7)
# Where logs leave a choice, the plainer server wins: at the top of its range, each of these raises the error
# by this share, and so does an overhead of 0.1 s.
_PENALTIES = {"lone_token_time": 0.2, "time_per_kv_token": 0.3, "time_per_token": 0.5}
_OVERHEAD_PENALTY = 0.1
# On a known GPU, the server nearest to its peaks wins instead. The less a time varies between GPUs, the more
# it weighs.
_PEAK_PENALTIES = {"base_time": 1.8, "time_per_token": 0.7, "time_per_kv_token": 0.17}
_MARGIN = 1.2  # by which synchronous scheduling, or a shared prefix, must cut the error


class Solution(NamedTuple):
    problem: Problem
    point: np.ndarray
    logs: Sequence[Log]  # without their cold starts
    error: float
    by_quarter: Mapping[int, np.ndarray]  # what the global search found in each, the best first

    @property
    def engine(self) -> Engine:
        return self.problem.premises.engine.model_copy(update=self.problem.coefficients(self.point))


def solve(premises: Premises, logs: Sequence[Log]) -> Solution:
    """Logs say neither whether scheduling was async nor whether prompts began alike, so both are tried."""
    best, engine = _solve_one(premises, logs, range(_QUARTERS)), premises.engine
    found, quarters = best.by_quarter, [*best.by_quarter][:2]
    if "async_scheduling" not in premises.known:
        synchronous = premises._replace(engine=engine.model_copy(update={"async_scheduling": False}))
        best = _clearly_better(_solve_one(synchronous, logs, quarters), best)
    # Which requests are evicted turns on the last few blocks, and a shared first block frees one for each.
    is_evicting = any(replay.totals.preemptions for replay in best.problem.replays)
    if engine.prefix_caching and is_evicting and "shared_prefix" not in premises.known:
        sharing = best.problem.premises._replace(shared_prefix=engine.block_size or 0)
        best = _clearly_better(_solve_one(sharing, logs, quarters), best)
    return best._replace(by_quarter={**found, **best.by_quarter})


def evaluations_for(problem: Problem) -> int:
    """Those of one search."""
    return int(min(_WORK / problem.work(), _MAX_EVALUATIONS)) // 3


def _clearly_better(rival: Solution, usual: Solution) -> Solution:
    return rival if rival.error * _MARGIN < usual.error else usual


def _solve_one(premises: Premises, logs: Sequence[Log], quarters: Sequence[int]) -> Solution:
    """Scheduling makes the error jump about, so a global search comes first, and then a polish."""
    problem = Problem(premises, logs)
    evaluations = evaluations_for(problem)
    searches = {part: _evolve(problem, _box(problem, part), evaluations // 6, "halton") for part in quarters}
    found = {part: searches[part].x for part in sorted(searches, key=lambda part: searches[part].fun)}
    rough = searches[next(iter(found))]
    coefficients = problem.coefficients(rough.x)
    logs = [log.warmed(replay.times(coefficients)) for log, replay in zip(logs, problem.replays, strict=True)]

    problem = Problem(premises, logs)
    start = _evolve(problem, [(0, 1)] * len(problem.names), evaluations // 4, rough.population).x
    steps = max(evaluations // 12 // (len(start) + 2), 4 * len(_STEP_WIDTHS))
    visited = refine(problem.residuals, start, steps)
    errors = [_error(problem, point) for point in visited]
    return Solution(problem, visited[np.argmin(errors)], logs, min(errors), found)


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
    coefficients = problem.coefficients(point)
    penalties = {
        name: _PENALTIES.get(name, 0) * share**2 for name, share in zip(problem.names, point, strict=True)
    }
    for name in _PEAK_PENALTIES.keys() & penalties.keys() & problem.floors.keys():
        penalties[name] = _PEAK_PENALTIES[name] * math.log(coefficients[name] / problem.floors[name]) ** 2
    penalty = (
        sum(penalties.values()) + _OVERHEAD_PENALTY * (coefficients.get("request_overhead", 0) / 0.1) ** 2
    )
    return problem.misfit(point) * (1 + penalty)


def refine(residuals: Callable[[np.ndarray], np.ndarray], point: np.ndarray, steps: int) -> list[np.ndarray]:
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
