"""The timings that explain the logs about as well as the best one, however far from it they lie.

They form a long, thin region, which a population explores by steps along the differences between its members.
Curves with a knee take part too, since a real GPU's curve may bend more or less sharply than the roofline.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qba_gym.calibration.fitting import Solution, evaluations_for, refine
from qba_gym.calibration.problem import Problem
from qba_gym.scenario import step_time
from qba_gym.scenario.fit import COEFFICIENTS, Rival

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
