"""The native Gymnasium vector env: one compiled call steps every episode."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from qba_gym._checks import unknown
from qba_gym._errors import InputError
from qba_gym.engine.events import Events
from qba_gym.engine.view import View, view_of
from qba_gym.envs.episodes import Episodes
from qba_gym.envs.kinds import ADMISSION, SERVING, TUNE_K
from qba_gym.envs.render import RENDER_MODES, check_render_mode, render
from qba_gym.workloads.requests import Requests


class SchedulingVectorEnv(VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
    """Env i of `reset(seed=s)` runs the episodes of a single env after `reset(seed=s + i)`."""

    def __init__(
        self,
        env_id: str,
        num_envs: int = 1,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **keywords: Any,
    ) -> None:
        modes = [mode.value for mode in AutoresetMode]
        if getattr(autoreset_mode, "value", autoreset_mode) not in modes:
            raise InputError(unknown("autoreset_mode", autoreset_mode, modes))
        self._autoreset = AutoresetMode(autoreset_mode)
        self.metadata = {
            "render_modes": list(RENDER_MODES),
            "render_fps": 30,
            "autoreset_mode": self._autoreset,
        }
        self.render_mode = check_render_mode(render_mode)
        self._episodes = episodes = Episodes(env_id, num_envs, keywords)
        self.num_envs = episodes.count
        self.scenario, self.observation_names = episodes.source.scenario, episodes.kind.observation_names
        self.single_observation_space = episodes.kind.observation_space()
        self.single_action_space = episodes.kind.action_space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._everyone, self._nobody = np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool)
        self._awaiting_reset: set[int] = set()
        self._can_step = False

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", self._everyone), bool)
        starts = self._episodes.starts(options, self.num_envs)
        if isinstance(seed, Sequence):
            seeds = seed
        else:
            super().reset(seed=seed)
            seeds = [None if seed is None else seed + row for row in range(self.num_envs)]
        if len(seeds) != self.num_envs or mask.shape != (self.num_envs,):
            raise InputError(
                f"a list of seeds, and reset_mask, need one entry for each of the {self.num_envs} envs"
            )

        episodes, infos = self._episodes, dict[str, Any]()
        observations, self._can_step = episodes.empty_observations(), False
        for row, row_seed in enumerate(seeds):
            if not mask[row]:
                episodes.require_loaded(row)
                episodes.observe(row, observations[row])
                continue
            if row_seed is not None:
                episodes.seed(row, row_seed)
            self._begun(row, episodes.reset(row, observations[row], starts[row]), infos)
        self._can_step = self._autoreset != AutoresetMode.DISABLED or not self._awaiting_reset
        return observations, infos

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self._can_step:
            raise ResetNeeded("an env has no running episode; call reset() before the next step")
        observations, rewards, elapsed, over = self._episodes.step(actions)
        terminated = self._nobody.copy()
        infos = {"elapsed": elapsed, "_elapsed": self._everyone.copy()}
        for row in over:
            if row in self._awaiting_reset:
                self._begun(row, self._episodes.reset(row, observations[row]), infos)
                continue
            terminated[row] = True
            ending = {"metrics": self._episodes.simulator.metrics(row)}
            if self._autoreset == AutoresetMode.SAME_STEP:
                self._add_info(infos, {"final_obs": observations[row].copy(), "final_info": ending}, row)
                self._begun(row, self._episodes.reset_within_step(row, observations[row]), infos)
            else:
                self._add_info(infos, ending, row)
                self._awaiting_reset.add(row)
                self._can_step = self._autoreset == AutoresetMode.NEXT_STEP
        return observations, rewards, terminated, self._nobody.copy(), infos

    @property
    def views(self) -> tuple[View, ...]:
        """Each env's `view`."""
        self._episodes.require_loaded()
        return tuple(view_of(self._episodes.simulator, row) for row in range(self.num_envs))

    @property
    def events(self) -> Events:
        """The requests that started and that finished in the last step, for all envs at once."""
        return self._episodes.events()

    def action_masks(self) -> np.ndarray:
        return self._episodes.action_masks()

    def render(self) -> Any:
        frames = tuple(render(self._episodes, row, self.render_mode) for row in range(self.num_envs))
        return frames if self.render_mode else None

    def _begun(self, row: int, requests: Requests, infos: dict[str, Any]) -> None:
        self._add_info(infos, {"workload_seed": requests.seed}, row)
        self._awaiting_reset.discard(row)


make_serving = functools.partial(SchedulingVectorEnv, SERVING)
make_admission = functools.partial(SchedulingVectorEnv, ADMISSION)
make_tunek = functools.partial(SchedulingVectorEnv, TUNE_K)
