"""The Gymnasium shell that all env ids share."""

import itertools
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded

from qba_gym.engine.advance import OVER, PAUSED, UNFINISHED
from qba_gym.engine.steps import ACT, CARRY_ON
from qba_gym.envs.render import RENDER_MODES, check_render_mode, render
from qba_gym.envs.shell import PlainSpec, Shell, open_episodes
from qba_gym.scenario import Scenario


class SchedulingEnv(Shell, PlainSpec, gym.Env[np.ndarray, Any]):
    metadata: dict[str, Any] = {"render_modes": list(RENDER_MODES), "render_fps": 30}  # noqa: RUF012
    _env_id: ClassVar[str]

    def __init__(self, render_mode: str | None = None, **keywords: Any) -> None:
        self.render_mode = check_render_mode(render_mode)
        self._episodes = episodes = open_episodes(self._env_id, 1, keywords)
        episodes.kind.warn_of_unused_options()
        self.observation_space = episodes.kind.observation_space()
        self.action_space = episodes.kind.action_space()
        self.observation_names: tuple[str, ...] = episodes.kind.observation_names
        self.scenario: Scenario = episodes.source.scenario
        self._observation_size = len(self.observation_names)
        # One lookup both validates an action and flattens it. It is empty while no episode runs.
        self._valid_actions: dict[Any, int] = {}
        self._all_actions: dict[Any, int] = {}
        for flat, parts in enumerate(itertools.product(*map(range, episodes.kind.action_sizes))):
            self._all_actions[parts] = flat
            if len(parts) == 1:
                self._all_actions[flat] = flat

    @property
    def view(self) -> Any:
        """A read-only picture of this moment, for your own rewards and features."""
        self._episodes.require_loaded(0)
        return self._episodes.view(0)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        [start] = self._episodes.starts(options, 1)
        super().reset(seed=seed)
        self._episodes.streams[0] = self.np_random
        observation = np.empty(self._observation_size, np.float32)
        self._valid_actions = {}
        workload_seed = self._episodes.reset(0, observation, start).seed
        self._valid_actions = self._all_actions
        return observation, {"workload_seed": workload_seed}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        try:
            key = action.tolist() if type(action) is np.ndarray else action
            flat = self._valid_actions[tuple(key) if type(key) is list else key]
        except (KeyError, TypeError):
            raise self._refusal(action) from None
        observation = np.empty(self._observation_size, np.float32)
        episodes: Any = self._episodes  # only those on lone servers can be plain or unfinished
        try:
            if episodes.is_plain:
                status, reward, elapsed = episodes.step_one(episodes.packed, 0, ACT, flat, observation)
            else:
                status, reward, elapsed = episodes.step_row(0, flat, observation)
            if status == PAUSED:
                return observation, reward, False, False, {"elapsed": elapsed}
            if status == UNFINISHED:
                status, reward, elapsed = episodes.run(0, CARRY_ON, 0, observation)
            info: dict[str, Any] = {"elapsed": elapsed}
            if status == OVER:
                self._valid_actions = {}
                info["metrics"] = episodes.simulator.metrics(0)
        except BaseException:
            self._valid_actions = {}
            episodes.abandon()
            raise
        return observation, reward, status == OVER, False, info

    def render(self) -> Any:
        return render(self._episodes, 0, self.render_mode)

    def _refusal(self, action: Any) -> Exception:
        self._episodes.require_loaded(0)
        if not self._valid_actions:
            return ResetNeeded("the episode has ended; call reset() before the next step")
        return self._episodes.invalid_action(action)
