"""The native SB3 `VecEnv`: one compiled call steps every episode."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from qba_gym._checks import InputError
from qba_gym.engine.requests import Requests
from qba_gym.envs.render import render
from qba_gym.envs.vector import NativeVector


class SchedulingVecEnv(NativeVector, VecEnv):
    """Resets within the step that ends an episode, and reports it as `Monitor` would."""

    def __init__(self, env_id: str, count: int, keywords: Mapping[str, Any]) -> None:
        NativeVector.__init__(self, env_id, count, keywords)
        kind = self._episodes.kind
        VecEnv.__init__(self, self._episodes.count, kind.observation_space(), kind.action_space())
        self.metadata = dict(self._common["metadata"])
        self._returns = np.zeros(count)
        self._created = time.time()

    def reset(self) -> np.ndarray:
        episodes = self._episodes
        observations = episodes.empty_observations()
        starts = [episodes.starts(options, 1)[0] for options in self._options]
        if len(starts) != self.num_envs:
            raise InputError(f"give set_options one dict, or one for each of the {self.num_envs} envs")
        self._reset_rows(dict(enumerate(zip(self._seeds, starts, strict=True))), observations)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        self._episodes.require_loaded()
        try:
            observations, rewards, columns, stopped = self._episodes.step(self._actions)
            self._returns += rewards
            dones = np.zeros(self.num_envs, bool)
            infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
            for key, column in columns.items():
                for info, value in zip(infos, column.tolist(), strict=True):
                    info[key] = value
            for row in stopped:
                dones[row] = True
                infos[row] |= self._ending(row, observations[row])
                self.on_reset(row, self._episodes.reset_within_step(row, observations[row]))
        except BaseException as error:
            self._episodes.abandon_after(error)
            raise
        return observations, rewards, dones, infos

    def close(self) -> None:
        """There is nothing to release."""

    def get_images(self) -> list[np.ndarray]:
        return [render(self._episodes, row, "rgb_array") for row in range(self.num_envs)]

    def render(self, mode: str | None = None) -> Any:
        if self.render_mode == "ansi":
            return "\n".join(map(self._frame, range(self.num_envs)))
        return super().render(mode)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        rows = self._rows(indices)
        try:
            return [self._attribute(row, attr_name) for row in rows]
        except AttributeError:
            if attr_name != "events" and attr_name not in vars(self):
                raise
        return [getattr(self, attr_name)] * len(rows)  # the vector's own data stands for each env's

    def has_attr(self, attr_name: str) -> bool:
        # These two cannot be read before the first reset.
        return attr_name in ("view", "events") or super().has_attr(attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._set_each(attr_name, dict.fromkeys(self._rows(indices), value))

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._call_each(self._rows(indices), method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        imitated = (Monitor, TimeLimit) if self._episodes.step_limit else (Monitor,)
        return [wrapper_class in imitated for _ in self._rows(indices)]

    def _rows(self, indices: VecEnvIndices) -> Sequence[int]:
        """Kernels do not check bounds, and do not count from the end."""
        rows = range(self.num_envs)
        return rows if indices is None else [rows[index] for index in self._get_indices(indices)]

    def _ending(self, row: int, observation: np.ndarray) -> dict[str, Any]:
        episodes, seconds = self._episodes, time.time() - self._created
        return {
            "terminal_observation": observation.copy(),
            "episode": {"r": self._returns.item(row), "l": episodes.length(row), "t": seconds},
            **(episodes.outcome(row) or {"TimeLimit.truncated": True}),
        }

    def on_reset(self, row: int, requests: Requests) -> None:
        self.reset_infos[row] = {"workload_seed": requests.seed}
        self._returns[row] = 0
