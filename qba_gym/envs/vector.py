"""The native Gymnasium vector env: one compiled call steps every episode."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from qba_gym._checks import InputError, unknown
from qba_gym.envs.episodes import InvalidActionError
from qba_gym.envs.kinds import ADMISSION, ROUTING, SERVING, TUNE_K
from qba_gym.envs.native import NativeVector
from qba_gym.envs.shell import PlainSpec
from qba_gym.workloads.requests import Requests

_Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class SchedulingVectorEnv(NativeVector, PlainSpec, VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
    """Env i of `reset(seed=s)` runs the episodes of a single env after `reset(seed=s + i)`."""

    def __init__(
        self,
        env_id: str,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **keywords: Any,
    ) -> None:
        modes = [mode.value for mode in AutoresetMode]
        if getattr(autoreset_mode, "value", autoreset_mode) not in modes:
            raise InputError(unknown("autoreset_mode", autoreset_mode, modes))
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self._open(env_id, num_envs, keywords)
        episodes = self._episodes
        self.metadata = {**self._common["metadata"], "autoreset_mode": self.autoreset_mode}
        self.render_mode, self.num_envs = self._render_mode, episodes.count
        self.single_observation_space = episodes.kind.observation_space()
        self.single_action_space = episodes.kind.action_space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._everyone, self._nobody = np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool)
        self._awaiting_reset: set[int] = set()

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        episodes, mask = self._episodes, self._everyone
        if isinstance(options, dict) and "reset_mask" in options:
            options = dict(options)
            mask = np.asarray(options.pop("reset_mask"), bool)
        starts = episodes.starts(options, self.num_envs)
        if isinstance(seed, Sequence | np.ndarray):
            seeds = seed
        else:
            super().reset(seed=seed)
            seeds = [None if seed is None else seed + row for row in range(self.num_envs)]
        if len(seeds) != self.num_envs or mask.shape != (self.num_envs,):
            raise InputError(
                f"a list of seeds, and reset_mask, need one entry for each of the {self.num_envs} envs"
            )

        observations, infos = episodes.empty_observations(), dict[str, Any]()
        for row in np.flatnonzero(~mask).tolist():
            episodes.require_loaded(row)
            episodes.observe(row, observations[row])
        chosen = {row: (seeds[row], starts[row]) for row in np.flatnonzero(mask).tolist()}
        for row, info in zip(chosen, self._reset_rows(chosen, observations), strict=True):
            self._add_info(infos, info, row)
        return observations, infos

    def step(self, actions: Any) -> _Step:
        episodes = self._episodes
        if episodes.unready or (self._awaiting_reset and self.autoreset_mode == AutoresetMode.DISABLED):
            episodes.require_loaded()
            raise ResetNeeded("an env has no running episode; call reset() before the next step")
        try:
            observations, rewards, elapsed, stopped = episodes.step(actions)
            infos = {"elapsed": elapsed, "_elapsed": self._everyone.copy()}
            result = observations, rewards, self._nobody.copy(), self._nobody.copy(), infos
            for row in stopped:
                self._end_or_restart(row, result)
        except InvalidActionError:
            raise
        except BaseException:
            episodes.abandon()
            raise
        return result

    @property
    def views(self) -> tuple[Any, ...]:
        """Each env's `view`."""
        return tuple(map(self._view, range(self.num_envs)))

    def render(self) -> Any:
        frames = tuple(map(self._frame, range(self.num_envs)))
        return frames if self.render_mode else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute, or what it returns if it is a method."""
        return tuple(self._call_each(range(self.num_envs), name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has a value for each env, and anything else is for all."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InputError(
                f"give one value, or one for each of the {self.num_envs} envs, not {len(values)}"
            )
        self._set_each(name, dict(enumerate(values)))

    def _end_or_restart(self, row: int, result: _Step) -> None:
        observations, rewards, terminated, truncated, infos = result
        episodes = self._episodes
        if row in self._awaiting_reset:
            rewards[row] = 0  # a truncated episode has run on
            requests = episodes.reset(row, observations[row])
        else:
            terminated[row], truncated[row] = episodes.simulator.is_over(row), episodes.is_truncated(row)
            ending: dict[str, Any] = {"metrics": episodes.simulator.metrics(row)} if terminated[row] else {}
            if self.autoreset_mode != AutoresetMode.SAME_STEP:
                self._add_info(infos, ending, row)
                self._awaiting_reset.add(row)
                return
            ending["elapsed"] = infos["elapsed"].item(row)
            self._add_info(infos, {"final_obs": observations[row].copy(), "final_info": ending}, row)
            requests = episodes.reset_within_step(row, observations[row])
        infos["elapsed"][row], infos["_elapsed"][row] = 0, False
        self._add_info(infos, {"workload_seed": requests.seed}, row)
        self.on_reset(row, requests)

    def on_reset(self, row: int, requests: Requests) -> None:
        self._awaiting_reset.discard(row)


make_serving = functools.partial(SchedulingVectorEnv, SERVING)
make_admission = functools.partial(SchedulingVectorEnv, ADMISSION)
make_routing = functools.partial(SchedulingVectorEnv, ROUTING)
make_tunek = functools.partial(SchedulingVectorEnv, TUNE_K)
