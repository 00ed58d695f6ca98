"""The native SB3 `VecEnv`: one compiled call steps every episode."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from qba_gym.engine.events import Events
from qba_gym.engine.view import view_of
from qba_gym.envs.episodes import Episodes
from qba_gym.envs.render import RENDER_MODES, check_render_mode, render
from qba_gym.workloads.requests import Requests
from qba_gym.workloads.source import Source


class SchedulingVecEnv(VecEnv):
    """Resets within the step that ends an episode, and reports it as `Monitor` would."""

    def __init__(
        self, env_id: str, count: int, keywords: Mapping[str, Any], source: Source | None = None
    ) -> None:
        keywords = dict(keywords)
        self.render_mode = check_render_mode(keywords.pop("render_mode", None))
        self._episodes = episodes = Episodes(env_id, count, keywords, source)
        self.num_envs = episodes.count
        self.scenario, self.observation_names = episodes.source.scenario, episodes.kind.observation_names
        super().__init__(episodes.count, episodes.kind.observation_space(), episodes.kind.action_space())
        self.metadata = {"render_modes": list(RENDER_MODES)}
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)
        self._created = time.time()

    def reset(self) -> np.ndarray:
        observations = self._episodes.empty_observations()
        for row, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True)):
            if seed is not None:
                self._episodes.seed(row, seed)
            [start] = self._episodes.starts(options, 1)
            self._begun(row, self._episodes.reset(row, observations[row], start))
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        self._episodes.require_loaded()
        observations, rewards, elapsed, over = self._episodes.step(self._actions)
        self._returns += rewards
        self._lengths += 1
        dones = np.zeros(self.num_envs, bool)
        infos: list[dict[str, Any]] = [{"elapsed": seconds} for seconds in elapsed.tolist()]
        for row in over:
            dones[row] = True
            infos[row] |= {
                "metrics": self._episodes.simulator.metrics(row),
                "terminal_observation": observations[row].copy(),
                "TimeLimit.truncated": False,
                "episode": {
                    "r": self._returns.item(row),
                    "l": self._lengths.item(row),
                    "t": time.time() - self._created,
                },
            }
            self._begun(row, self._episodes.reset_within_step(row, observations[row]))
        return observations, rewards, dones, infos

    def close(self) -> None:
        """There is nothing to release."""

    def get_images(self) -> list[np.ndarray]:
        return [render(self._episodes, row, "rgb_array") for row in range(self.num_envs)]

    def render(self, mode: str | None = None) -> Any:
        if self.render_mode == "ansi":
            return "\n".join(render(self._episodes, row, "ansi") for row in range(self.num_envs))
        return super().render(mode)

    @property
    def events(self) -> Events:
        """The requests that started and that finished in the last step, for all envs at once."""
        return self._episodes.events()

    def action_masks(self) -> np.ndarray:
        return self._episodes.action_masks()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "view":
            self._episodes.require_loaded()
            return [view_of(self._episodes.simulator, row) for row in self._get_indices(indices)]
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"cannot set {attr_name!r}: these envs share fixed settings; make a new VecEnv")

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        if method_name != "action_masks":
            raise AttributeError(
                f"the native VecEnv has no per-env {method_name!r}; use SB3's make_vec_env for that"
            )
        return list(self.action_masks()[list(self._get_indices(indices))])

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _begun(self, row: int, requests: Requests) -> None:
        self.reset_infos[row] = {"workload_seed": requests.seed}
        self._returns[row] = self._lengths[row] = 0
