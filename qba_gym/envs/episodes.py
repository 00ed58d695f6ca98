"""Episodes of one env id, side by side. The single env and both vector envs are thin shells around this."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding

from qba_gym._checks import unknown, whole_number
from qba_gym._compile import map_arrays
from qba_gym._errors import InputError
from qba_gym.engine.advance import OVER, UNFINISHED
from qba_gym.engine.simulator import MAX_SIMULATIONS, Simulator
from qba_gym.envs import steps
from qba_gym.envs.kinds import kind_of
from qba_gym.scenario import resolve
from qba_gym.scheduling.state import NOBODY
from qba_gym.workloads.requests import TRAINING_SEEDS, Requests, check_seed
from qba_gym.workloads.source import Source

_INDEX = np.dtype(np.int64)


class Episodes:
    def __init__(
        self, env_id: str, count: int, keywords: Mapping[str, Any], source: Source | None = None
    ) -> None:
        """A given `source` replaces the scenario keywords."""
        self.kind = kind = kind_of(env_id, keywords)
        self.count = whole_number("the number of envs", count, 1, MAX_SIMULATIONS)
        scenario = {key: value for key, value in keywords.items() if key not in kind.options}
        self.source = source = source or Source(resolve(**scenario))
        self.simulator = Simulator(source.scenario, source.episode_length, kind.initial, count, observed=True)
        self.streams: list[Any] = [None] * count
        self.is_loaded = np.zeros(count, bool)
        self.packed = steps.Envs(self.simulator.sims, kind.actions(count))
        self._choices = np.array(kind.action_sizes, np.int64)
        self._action_shape = (count, len(kind.action_sizes))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("step_one", "_step_all")}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)
        self.packed = steps.Envs(self.simulator.sims, map_arrays(np.array, self.packed.actions))

    @functools.cached_property
    def step_one(self) -> Callable[..., tuple[int, float, float]]:
        return steps.step_one.taking(numba.typeof(self.packed))

    @functools.cached_property
    def _step_all(self) -> Callable[..., tuple[bool, int]]:
        return steps.step_all.taking(numba.typeof(self.packed))

    def empty_observations(self) -> np.ndarray:
        return np.empty((self.count, len(self.kind.observation_names)), np.float32)

    def seed(self, row: int, seed: int) -> None:
        self.streams[row], _ = seeding.np_random(whole_number("seed", seed, 0, 2**128))

    def reset(self, row: int, observation: np.ndarray, workload_seed: int | None = None) -> Requests:
        """Begin an episode and observe it."""
        if workload_seed is None:
            if self.streams[row] is None:
                self.streams[row] = np.random.default_rng()
            workload_seed = int(self.streams[row].integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop))
        requests = self.source.draw(workload_seed)
        self.simulator.load(row, requests)
        self.is_loaded[row] = True
        if self.kind.picks:  # run on to the first pick, which takes no time
            self.finish_step(row, observation)
        else:
            self.observe(row, observation)
        return requests

    def observe(self, row: int, observation: np.ndarray) -> None:
        self.step_one(self.packed, row, steps.LOOK, 0, observation)

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, Sequence[int]]:
        """Step all. Returns observations, rewards, times taken, and the rows whose episodes are over."""
        count, indices = self.count, self._as_indices(actions)
        observations, rewards, elapsed = self.empty_observations(), np.empty(count), np.empty(count)
        statuses = np.empty(count, np.int8)
        are_valid, unusual = self._step_all(
            self.packed, indices, self._choices, observations, rewards, elapsed, statuses
        )
        if not are_valid:
            raise self.invalid_action(actions)
        if unusual == 0:
            return observations, rewards, elapsed, ()
        for row in np.flatnonzero(statuses == UNFINISHED).tolist():
            statuses[row], rewards[row], elapsed[row] = self.finish_step(row, observations[row])
        return observations, rewards, elapsed, np.flatnonzero(statuses == OVER).tolist()

    def finish_step(self, row: int, observation: np.ndarray) -> tuple[int, float, float]:
        while (result := self.step_one(self.packed, row, steps.CARRY_ON, 0, observation))[0] == UNFINISHED:
            pass
        return result

    def action_masks(self) -> np.ndarray:
        if not isinstance(self.packed.actions, steps.Picks):
            raise AttributeError(f"every action of {self.kind.env_id} is valid, so it has no action masks")
        masks = self.packed.actions.candidates != NOBODY
        masks[:, 0] |= ~masks.any(axis=1)  # a masked softmax needs an action, even once the episode is over
        return masks

    def require_loaded(self, row: int) -> None:
        if not self.is_loaded[row]:
            raise ResetNeeded("the env has no episode yet; call reset() first")

    def invalid_action(self, action: Any) -> InputError:
        names, sizes = self.kind.action_names, self.kind.action_sizes
        ranges = ", ".join(f"{name} from 0 to {size - 1}" for name, size in zip(names, sizes, strict=True))
        each = f" for each of the {self.count} envs" if self.count > 1 else ""
        return InputError(f"invalid action {action!r:.200}: give whole-number indices ({ranges}){each}")

    def _as_indices(self, actions: Any) -> np.ndarray:
        shape = self._action_shape
        if type(actions) is np.ndarray and actions.dtype is _INDEX and actions.shape == shape:
            return np.ascontiguousarray(actions)
        try:
            array = np.asarray(actions)
        except ValueError:
            raise self.invalid_action(actions) from None
        if array.shape != shape:
            if array.shape != shape[:1] or shape[1] > 1:
                raise self.invalid_action(actions)
            array = array.reshape(shape)
        if array.dtype.kind not in "iu" and (
            array.dtype.kind != "f" or not np.isin(array, range(max(self._choices))).all()
        ):
            raise self.invalid_action(actions)
        return np.ascontiguousarray(array, np.int64)


def workload_seeds(options: Mapping[str, Any] | None, count: int) -> list[int | None]:
    """The workload that `reset`'s options choose for each env, if any."""
    for key in options or ():
        if key != "workload_seed":
            raise InputError(unknown("reset option", key, ["workload_seed"]))
    seeds = (options or {}).get("workload_seed")
    if not isinstance(seeds, list | tuple | range | np.ndarray):
        return [None if seeds is None else check_seed(seeds)] * count
    if len(seeds) != count:
        raise InputError(
            f"workload_seed must be one seed, or one for each of the {count} envs, not {len(seeds)}"
        )
    return [check_seed(seed) for seed in seeds]
