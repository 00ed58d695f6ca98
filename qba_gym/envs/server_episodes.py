"""Episodes on lone servers, whose steps are the kernels of `engine/steps.py`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from qba_gym._compile import Pinned, map_arrays
from qba_gym.baselines.base import Baseline, setting_of
from qba_gym.baselines.running import (
    check_labels,
    check_lone,
    check_requests,
    forks_of,
    warn_if_no_classes,
)
from qba_gym.engine import savings, steps
from qba_gym.engine.advance import UNFINISHED
from qba_gym.engine.requests import Requests
from qba_gym.engine.simulator import Simulator
from qba_gym.engine.view import View, events_of, view_of
from qba_gym.envs.episodes import Episodes, Step
from qba_gym.envs.kinds import Scheduling
from qba_gym.scheduling.rules import SETTING
from qba_gym.scheduling.state import NOBODY
from qba_gym.traffic.source import Source


class Reference:
    """For each step of a simulation, call `fork_before` and then `saving`, before any other one steps."""

    def __init__(self, baseline: Baseline, simulator: Simulator, picks: bool) -> None:
        check_labels(baseline, simulator.scenario)
        self.baseline, self._simulator, self._picks = baseline, simulator, picks
        self._forecasts = np.zeros(simulator.count, savings.FORECAST)
        self._bind()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("fork_before", "saving"))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, _forecasts=np.array(stored["_forecasts"]))
        self._bind()

    def begin(self, row: int, requests: Requests) -> None:
        check_requests(self.baseline, self._simulator.scenario, requests)
        self._forecasts[row] = np.nan, 0

    def _bind(self) -> None:
        simulator = self._simulator
        forks = forks_of(simulator, self.baseline)
        setting = np.array([setting_of(self.baseline)], SETTING)
        scale = savings.COUNTED if simulator.scenario.engine.kv_overflow == "count" else savings.PREEMPTED
        scale = savings.BY_CACHE if simulator.scenario.predictor.long_by == "cache" else scale
        arrays = savings.Arrays(simulator.sims, forks.sims, setting, self._forecasts, self._picks, scale)
        self.fork_before, self.saving = (
            functools.partial(function.taking(numba.typeof(arrays)), arrays)
            for function in (savings.fork_before, savings.saving)
        )


_UNOBSERVED = np.empty(0, np.float32)
_LONG_QUEUE = 1000
_OVERLOADED = (
    f"over {_LONG_QUEUE:,} requests are in the server, and each step's reward plays them all out, so steps "
    "slow down as the queue grows; lower workload.rate or set workload.load below 1, or use reference=None"
)


class ServerEpisodes(Episodes):
    kind: Scheduling
    simulator: Simulator
    reference: Reference | None

    def __init__(self, kind: Scheduling, source: Source, count: int, step_limit: int | None) -> None:
        super().__init__(kind, source, count, step_limit)
        check_lone(f"an agent in {kind.env_id}", source.scenario)
        if not kind.has_candidates:
            warn_if_no_classes(f"every action of {kind.env_id}", source.scenario)
        self.simulator = Simulator(
            source.scenario,
            source.episode_length,
            kind.initial,
            count,
            prefixes=source.prefixes,
            observed=True,
        )
        self._pin(kind.actions(count))
        self.reference = (
            Reference(kind.reference, self.simulator, kind.has_candidates) if kind.reference else None
        )
        self._has_warned = False
        self.is_plain = not (kind.is_scale_free or kind.reference)

    def __getstate__(self) -> dict[str, Any]:
        kernels = ("step_one", "_step_all", "_scale_free", "_best_slot", "_pinned", "address")
        return {name: value for name, value in vars(self).items() if name not in kernels}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)
        self._pin(map_arrays(np.array, self.actions))

    def _pin(self, actions: steps.Settings | steps.Picks) -> None:
        self.actions, self._pinned = actions, Pinned(steps.Envs(self.simulator.sims, actions))
        self.address = self._pinned.address

    @functools.cached_property
    def step_one(self) -> Callable[..., tuple[int, float, float]]:
        return steps.step_one.taking(self._pinned.type)

    @functools.cached_property
    def _step_all(self) -> Callable[..., tuple[bool, int]]:
        return steps.step_all.taking(self._pinned.type)

    @functools.cached_property
    def _scale_free(self) -> Callable[..., None]:
        return steps.observe_scale_free.taking(self._pinned.type)

    @functools.cached_property
    def _best_slot(self) -> Callable[..., int]:
        return steps.best_slot.taking(self._pinned.type)

    def best_slot(self, row: int, settings: np.ndarray) -> int:
        return self._best_slot(self.address, row, settings)

    def begin(self, row: int, requests: Requests, observation: np.ndarray) -> None:
        if self.reference:
            self.reference.begin(row, requests)
        self.simulator.load(row, requests)
        self.run(row, steps.RUN_IN, 0, observation)

    def observe(self, row: int, observation: np.ndarray) -> None:
        self.run(row, steps.LOOK, 0, observation)

    def run(self, row: int, command: int, action: int, observation: np.ndarray) -> tuple[int, float, float]:
        """Carry out a command to its end, and observe. Returns the status, the plain reward and the time."""
        bounded = _UNOBSERVED if self.kind.is_scale_free else observation
        while (result := self.step_one(self.address, row, command, action, bounded))[0] == UNFINISHED:
            command = steps.CARRY_ON if command == steps.ACT else command
        if self.kind.is_scale_free:
            self._scale_free(self.address, row, observation[None], self.kind.observation.kind)
        return result

    def step_row(self, row: int, action: int, observation: np.ndarray) -> Step:
        if self.reference and self.reference.fork_before(row) > _LONG_QUEUE and not self._has_warned:
            self._has_warned = True
            warnings.warn(_OVERLOADED, stacklevel=3)
        status, reward, elapsed = self.run(row, steps.ACT, action, observation)
        return status, self.reference.saving(row) if self.reference else reward, elapsed, -reward

    def step_together(
        self,
        indices: np.ndarray,
        observations: np.ndarray,
        rewards: np.ndarray,
        elapsed: np.ndarray,
        statuses: np.ndarray,
    ) -> tuple[bool, int]:
        bounded = observations if self.is_plain else np.empty((self.count, 0), np.float32)
        are_valid, unusual = self._step_all(
            self.address, indices, self._choices, bounded, rewards, elapsed, statuses
        )
        if are_valid and not self.is_plain:
            self._scale_free(self.address, 0, observations, self.kind.observation.kind)
        for row in np.flatnonzero(statuses == UNFINISHED).tolist() if unusual else ():
            statuses[row], rewards[row], elapsed[row] = self.run(row, steps.CARRY_ON, 0, observations[row])
        return are_valid, unusual

    def action_masks(self) -> np.ndarray:
        if not isinstance(self.actions, steps.Picks):
            raise AttributeError(f"every action of {self.kind.env_id} is valid, so it has no action masks")
        if self.unready and any(self.resets):  # the candidates may be stale
            self.require_loaded()
        masks = self.actions.candidates != NOBODY
        masks[:, 0] |= ~masks.any(axis=1)  # a masked softmax needs an action, even once the episode is over
        return masks

    def view(self, row: int) -> View:
        return view_of(self.simulator, row)

    def events_in(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        return events_of(self.simulator, rows)
