"""The search for the timing that replays the logs best, and for others that do about as well."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from qba_gym.scenario import Engine, step_time
from qba_gym.scenario.timing import COEFFICIENTS, Rival
from qba_gym.sizing.logs import Log
from qba_gym.sizing.problem import Premises, Problem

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


# The timings that explain the logs about as well as the best one, however far from it they lie. They form a
# long, thin region, which a population explores by steps along the differences between its members. Curves
# with a knee take part too, since a real GPU's curve may bend more or less sharply than the roofline.

_FORM_ERROR = 0.02  # by which no smooth curve follows a GPU's staircase of step times
_BLOCKS = 6  # of a log's residuals: each half of each of its three times
_CHI_SQUARED = 12.6  # at 95%, for six coefficients
_NEGLIGIBLE = 0.1  # of a coefficient's plausible range
_REFINING_STEPS, _PROPOSALS = 5, 4


class Rivals(NamedTuple):
    extremes: tuple[Rival, ...]
    intervals: dict[str, tuple[float, float]]  # of the coefficients, in the best timing's form
    undetermined: tuple[
        str, ...
    ]  # those that could be off by half, or lie beyond the range that was searched


def rivals_of(best: Solution, kv_tokens: float) -> Rivals:
    """`kv_tokens` is about the most that batches attend to."""
    tolerance = _tolerance(best)
    regions = [_Region(problem, kv_tokens) for problem in _forms_of(best)]
    for region in regions:
        problem = region.problem
        starts = [
            problem.point_like(best.problem, point) for point in (best.point, *best.by_quarter.values())
        ]
        tried = [point for start in starts for point in refine(problem.residuals, start, _REFINING_STEPS)]
        region.explore([point for point in tried if problem.misfit(point) <= tolerance], tolerance)

    rivals = [region.rival(point) for region in regions for point in region.members]
    times = np.array([_probes(rival, kv_tokens) for rival in rivals])
    extremes = dict.fromkeys(
        _rounded(rivals[index]) for index in (*times.argmin(axis=0), *times.argmax(axis=0))
    )

    own = regions[0]
    values = {
        name: [getattr(rival, name) for rival in rivals[: len(own.members)]] for name in own.problem.names
    }
    shares = dict(zip(own.problem.names, np.array(own.members).T, strict=True))
    undetermined = tuple(
        name
        for name, share in zip(best.problem.names, best.point, strict=True)
        if _is_loose(values[name], getattr(best.engine, name))
        and np.abs(shares[name] - share).max() > _NEGLIGIBLE
    )
    return Rivals(
        tuple(extremes), {name: (min(each), max(each)) for name, each in values.items()}, undetermined
    )


def _tolerance(best: Solution) -> float:
    """The misfit that the logs cannot tell from the best one's. Errors that persist count as fewer errors."""
    residuals = best.problem.residuals(best.point)
    means = np.array(
        [block.mean() for block in np.array_split(residuals, min(_BLOCKS * len(best.logs), len(residuals)))]
    )
    independent = min(len(means) * np.mean(residuals**2) / (np.mean(means**2) + 1e-30), len(residuals))
    slack = math.sqrt(1 + _CHI_SQUARED / max(independent, 1))
    return math.hypot(slack * best.problem.misfit(best.point), _FORM_ERROR)


def _is_loose(values: list[float], fitted: float) -> bool:
    return max(max(values) - fitted, fitted - min(values)) > fitted / 2


def _forms_of(best: Solution) -> Iterator[Problem]:
    premises = best.problem.premises
    yield Problem(premises, best.logs, frees_pairs=True)
    if "timing" not in premises.known:
        with_knee = premises.engine.model_copy(update={"timing": "knee"})
        yield Problem(premises._replace(engine=with_knee), best.logs, frees_pairs=True)


def _probes(rival: Rival, kv: float) -> list[float]:
    """Times that between them decide most results: of small and large batches, and of a short request."""
    batches = [(32, kv, 0), (256, kv / 4, 2e5), (2048, kv / 4, 4e6), (2048, 32_768, 7e7)]
    return [
        *(step_time(rival, *batch) for batch in batches),
        rival.request_overhead + 10 * step_time(rival, 2),
    ]


def _rounded(rival: Rival) -> Rival:
    return rival.model_copy(update={name: float(f"{getattr(rival, name):.4g}") for name in COEFFICIENTS})


class _Region:
    def __init__(self, problem: Problem, kv_tokens: float) -> None:
        engine = problem.premises.engine
        self.problem, self._kv_tokens = problem, kv_tokens
        self._known = Rival(timing=engine.timing, **{name: getattr(engine, name) for name in COEFFICIENTS})
        self.members: list[np.ndarray] = []

    def rival(self, point: np.ndarray) -> Rival:
        return self._known.model_copy(update=self.problem.coefficients(point))

    def explore(self, starts: list[np.ndarray], tolerance: float) -> None:
        """Each trial tries to beat the member that reaches furthest in one direction."""
        random, members, reaches = np.random.default_rng(0), starts, [self._reach(point) for point in starts]
        for trial in range(evaluations_for(self.problem) // 4 if starts else 0):
            direction = trial % len(reaches[0])
            leader = members[np.argmax([reach[direction] for reach in reaches])]
            inner, ones, others = np.array(members)[random.integers(len(members), size=(3, _PROPOSALS))]
            sizes = random.random((3, _PROPOSALS, 1))
            noise = 10 ** (-3 + 2 * sizes[0]) * random.standard_normal(ones.shape)
            proposals = np.clip(
                leader + 0.3 * sizes[1] * (inner - leader) + sizes[2] * (ones - others) + noise, 0, 1
            )
            point = max(proposals, key=lambda each: self._reach(each)[direction])
            if self.problem.misfit(point) <= tolerance:
                members.append(point)
                reaches.append(self._reach(point))
        self.members = members

    def _reach(self, point: np.ndarray) -> list[float]:
        values = [*_probes(self.rival(point), self._kv_tokens), *point.tolist()]
        return values + [-value for value in values]
