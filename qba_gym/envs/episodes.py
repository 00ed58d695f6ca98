"""Episodes of one env id, side by side. The single env and both vector envs are thin shells around this."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding

from qba_gym._checks import unknown, whole_number
from qba_gym._errors import InputError
from qba_gym.engine import candidates, observe, steps
from qba_gym.engine.advance import OVER, UNFINISHED
from qba_gym.engine.simulator import MAX_SLOTS, Setting, Simulator
from qba_gym.engine.state import PICKED, SETTING
from qba_gym.envs.controls import Controls
from qba_gym.scenario import KEYWORDS, SECTIONS, resolve
from qba_gym.workloads.requests import TRAINING_SEEDS, Requests, check_seed
from qba_gym.workloads.source import Source

SERVING, ADMISSION = "QBAServing-v0", "QBAAdmission-v0"
_INDEX = np.dtype(np.int64)
_GRID_OPTIONS = ("controls", "fixed", "k_values", "gamma_values")
OPTIONS = {SERVING: (*_GRID_OPTIONS, "step_on", "hold"), ADMISSION: ()}


def check_env_id(env_id: Any) -> str:
    plain = str(env_id).removeprefix("qba_gym:")
    if plain not in OPTIONS:
        raise InputError(unknown("env id", env_id, OPTIONS))
    return plain


class Episodes:
    def __init__(
        self, env_id: str, count: int, keywords: Mapping[str, Any], source: Source | None = None
    ) -> None:
        """A given `source` replaces the scenario keywords."""
        self.env_id = check_env_id(env_id)
        self.count = whole_number("the number of envs", count, 1, MAX_SLOTS)
        self.options = {key: value for key, value in keywords.items() if key in OPTIONS[self.env_id]}
        rest = {key: value for key, value in keywords.items() if key not in self.options}
        for key in rest:
            if key not in KEYWORDS and not any(key in section.model_fields for section in SECTIONS.values()):
                raise InputError(unknown(f"{self.env_id} keyword", key, (*OPTIONS[self.env_id], *KEYWORDS)))

        picks = self.env_id == ADMISSION
        self.controls = (
            None if picks else Controls(**{k: v for k, v in self.options.items() if k in _GRID_OPTIONS})
        )
        self.hold = _hold_of(self.options)
        self.observation_names = candidates.NAMES if picks else tuple(observe.SCALES)
        self.action_sizes = np.array(self.controls.sizes if self.controls else [candidates.COUNT], np.int64)
        self.source = source or Source(resolve(**rest))
        setting = self.controls.initial if self.controls else Setting(PICKED)
        self.simulator = Simulator(
            self.source.scenario, self.source.episode_length, setting, count, observed=True
        )
        self.candidates = np.full((count, candidates.COUNT if picks else 0), -1, np.int64)
        self.streams: list[Any] = [None] * count
        self.is_loaded = np.zeros(count, bool)
        self._pack()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("packed", "_statuses")}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, candidates=np.array(stored["candidates"]))
        self._pack()

    def _pack(self) -> None:
        settings = np.array(self.controls.settings() if self.controls else [], SETTING)
        self._statuses = np.zeros(self.count, np.int8)
        self._action_shape = (self.count, len(self.action_sizes))
        self.packed = (self.simulator.slots, settings, self.hold, self.candidates)

    def observation_space(self) -> spaces.Box:
        return spaces.Box(0.0, 1.0, (len(self.observation_names),), np.float32)

    def action_space(self) -> spaces.Space[Any]:
        sizes = self.action_sizes
        return spaces.Discrete(int(sizes[0])) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)

    def empty_observations(self) -> np.ndarray:
        return np.empty((self.count, len(self.observation_names)), np.float32)

    def seed(self, slot: int, seed: int) -> None:
        self.streams[slot], _ = seeding.np_random(whole_number("seed", seed, 0, 2**128))

    def reset(self, slot: int, observation: np.ndarray, workload_seed: int | None = None) -> Requests:
        """Begin an episode and observe it."""
        if workload_seed is None:
            if self.streams[slot] is None:
                self.streams[slot] = np.random.default_rng()
            workload_seed = int(self.streams[slot].integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop))
        requests = self.source.draw(workload_seed)
        self.simulator.load(slot, requests)
        self.is_loaded[slot] = True
        # The admission env runs on to its first pick, which takes no time.
        steps.step_one.call(
            self.packed, slot, steps.OBSERVE if self.controls else steps.CARRY_ON, observation
        )
        return requests

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, Sequence[int]]:
        """Step all. Returns observations, rewards, times taken, and the slots whose episodes are over."""
        count, statuses = self.count, self._statuses
        observations, rewards, elapsed = self.empty_observations(), np.empty(count), np.empty(count)
        unusual = steps.step_all.call(
            self.packed,
            self._as_indices(actions),
            self.action_sizes,
            observations,
            rewards,
            elapsed,
            statuses,
        )
        if unusual == 0:
            return observations, rewards, elapsed, ()
        if unusual == steps.INVALID:
            raise self.invalid_action(actions)
        for slot in np.flatnonzero(statuses == UNFINISHED).tolist():
            statuses[slot], rewards[slot], elapsed[slot] = self.finish_step(slot, observations[slot])
        return observations, rewards, elapsed, np.flatnonzero(statuses == OVER).tolist()

    def finish_step(self, slot: int, observation: np.ndarray) -> tuple[int, float, float]:
        while (result := steps.step_one.call(self.packed, slot, steps.CARRY_ON, observation))[
            0
        ] == UNFINISHED:
            pass
        return result

    def action_masks(self) -> np.ndarray:
        if self.controls:
            raise AttributeError(f"every action of {self.env_id} is valid, so it has no action masks")
        masks = self.candidates >= 0
        masks[:, 0] |= ~masks.any(axis=1)  # a masked softmax needs an action, even once the episode is over
        return masks

    def require_loaded(self, slot: int) -> None:
        if not self.is_loaded[slot]:
            raise ResetNeeded("the env has no episode yet; call reset() first")

    def invalid_action(self, action: Any) -> InputError:
        names = self.controls.names if self.controls else ("candidate",)
        ranges = ", ".join(
            f"{name} from 0 to {size - 1}" for name, size in zip(names, self.action_sizes, strict=True)
        )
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
            array.dtype.kind != "f" or not np.isin(array, range(max(self.action_sizes))).all()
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


def _hold_of(options: Mapping[str, Any]) -> int:
    step_on = options.get("step_on", "batch")
    if step_on not in ("batch", "choice"):
        raise InputError(unknown("step_on", step_on, ["batch", "choice"]))
    hold = whole_number("hold", options.get("hold", 4), 1, 10**9)
    return hold if step_on == "choice" else 0
