"""The search for engine coefficients under which a simulation replays a measured run."""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np
from scipy import optimize

from qba_gym.baselines import FCFS
from qba_gym.engine.cost import time_per_output_token
from qba_gym.scenario import Engine, Scenario
from qba_gym.workloads.requests import Requests

COEFFICIENTS = ("base_time", "time_per_token", "time_per_kv_token", "knee_tokens", "kv_packing")
TIMES = ("ttft", "tpot", "latency")

_MAX_KNEE = 512
_PACKING = (0.98, 1.02)
_WORTH_PACKING = 0.8  # packing must cut the error to this share, or it stays at 1
# The search is bounded by work, not by the clock, so that it gives the same answer on every machine.
_WORK, _MAX_EVALUATIONS, _POPULATION, _GENERATIONS = 3e9, 54_000, 15, 120
_REFINEMENTS, _STEP_WIDTHS = 150, (0.03, 0.01, 1e-3, 1e-4, 1e-7)
_NOISE_FLOOR = 0.001

Bounds = dict[str, tuple[float, float]]


def times_of(requests: Requests, first_token: np.ndarray, finish: np.ndarray) -> np.ndarray:
    """A row for each of TIMES. A one-token response has 0 for its time per output token."""
    tpot = time_per_output_token(first_token, finish, requests.response_tokens)
    return np.array([first_token - requests.arrival, tpot, finish - requests.arrival])


def replay(engine: Engine, requests: Requests) -> tuple[np.ndarray, np.ndarray]:
    """The times under FCFS, and the engine's final state."""
    sims = FCFS()._run(_SCENARIO.model_copy(update={"engine": engine}), requests).sims
    return times_of(requests, sims.requests["first_token"][0], sims.requests["finish"][0]), sims.episode[0]


_SCENARIO = Scenario()


class Problem:
    """Least squares on the times of the first requests, `measured`. Later ones are only load.

    The `known` coefficients keep their values in `engine`.
    """

    def __init__(
        self, engine: Engine, requests: Requests, measured: np.ndarray, known: Collection[str]
    ) -> None:
        self._engine, self._requests, self._measured = engine, requests, measured
        self._scale = np.maximum(measured.mean(axis=1, keepdims=True), 1e-9)
        self._bounds = {
            name: bounds for name, bounds in self._plausible_bounds().items() if name not in known
        }

    def solve(self) -> Engine:
        middle = self._with({name: (low + high) / 2 for name, (low, high) in self._bounds.items()})
        state = replay(middle, self._requests)[1]
        work = state["batches"] + 80 * state["length"] + 40_000
        evaluations = int(min(_WORK / work, _MAX_EVALUATIONS))
        best = self._search(self._bounds, evaluations // 4)
        # Which requests get evicted turns on the last few hundred tokens of the cache.
        state = replay(best, self._requests)[1]
        largest = (self._requests.prompt_tokens + self._requests.response_tokens).max()
        if (
            state["kv_peak"] > _PACKING[0] * best.kv_capacity > largest + 1
            and self._error(best) > _NOISE_FLOOR
        ):
            packed = self._search(self._bounds | {"kv_packing": _PACKING}, evaluations * 3 // 4)
            if self._error(packed) < _WORTH_PACKING * self._error(best):
                return packed
        return best

    def undetermined(self, engine: Engine) -> list[str]:
        """The coefficients that could be off by half, with the others making up for it, and fit as well."""
        base, effects = self._residuals(engine), {}
        for name, (low, high) in self._bounds.items():
            change = max(getattr(engine, name) / 2, (high - low) / 50)
            nudge = 1e-9  # too small to alter the schedule
            nudged = engine.model_copy(update={name: getattr(engine, name) + change * nudge})
            effects[name] = (self._residuals(nudged) - base) / nudge
        loose = []
        for name, effect in effects.items():
            others = np.column_stack([values for other, values in effects.items() if other != name])
            unexplained = effect - others @ np.linalg.lstsq(others, effect, rcond=1e-4)[0]
            if _rms(unexplained) < max(_rms(base) / 2, _NOISE_FLOOR):
                loose.append(name)
        return loose

    def _plausible_bounds(self) -> Bounds:
        """Upper limits that follow from the log itself, so that nothing is specific to one GPU."""
        count = self._measured.shape[1]
        prompt, response = self._requests.prompt_tokens[:count], self._requests.response_tokens[:count]
        ttft, tpot, latency = self._measured
        step = float(np.median(tpot[response > 1])) if (response > 1).any() else float(ttft.min())
        long_prompts = prompt >= np.median(prompt)
        held = (prompt + response / 2) * (latency - ttft)
        kv_in_use = max(held.sum() / (self._requests.arrival[:count] + latency).max(), np.median(prompt))
        return {
            "base_time": (step / 100, 1.3 * step),
            "time_per_token": (0, 3 * float(np.quantile((ttft / prompt)[long_prompts], 0.02))),
            "time_per_kv_token": (0, 1.1 * step / min(kv_in_use, self._engine.kv_capacity)),
            "knee_tokens": (0, min(_MAX_KNEE, self._engine.token_budget / 2)),
        }

    def _search(self, bounds: Bounds, evaluations: int) -> Engine:
        """Scheduling makes the error jump about, so this restarts a global search, then polishes the best."""
        low, high = np.array(list(bounds.values()), float).T

        def engine_at(point: np.ndarray) -> Engine:
            return self._with(dict(zip(bounds, (low + point * (high - low)).tolist(), strict=True)))

        def error_at(point: np.ndarray) -> float:
            return self._error(engine_at(point))

        box, per_generation = [(0, 1)] * len(bounds), _POPULATION * len(bounds)
        generations = max(1, min(_GENERATIONS, evaluations // per_generation))
        restarts = math.ceil(evaluations / (per_generation * _GENERATIONS))
        runs = [
            optimize.differential_evolution(
                error_at, box, maxiter=generations, popsize=_POPULATION, tol=1e-3, seed=seed, polish=False
            )
            for seed in range(restarts)
        ]
        start = min(runs, key=lambda run: run.fun).x
        visited = _refine(
            lambda point: self._residuals(engine_at(point)), start, min(evaluations // 30, _REFINEMENTS)
        )
        return engine_at(min(visited, key=error_at))

    def _with(self, coefficients: Mapping[str, float]) -> Engine:
        return self._engine.model_copy(update=coefficients)

    def _residuals(self, engine: Engine) -> np.ndarray:
        simulated = replay(engine, self._requests)[0][:, : self._measured.shape[1]]
        return ((simulated - self._measured) / self._scale).ravel()

    def _error(self, engine: Engine) -> float:
        return _rms(self._residuals(engine))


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


def _rms(values: np.ndarray) -> float:
    return math.sqrt(values @ values / len(values))
