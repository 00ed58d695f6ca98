"""What the two native vector envs share: resetting, and standing in for the single envs that they lack."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from qba_gym.engine.events import Events
from qba_gym.envs.episodes import Start, check_stream_seed
from qba_gym.envs.kinds import is_keyword
from qba_gym.envs.render import RENDER_MODES, check_render_mode, render
from qba_gym.envs.shell import Shell, open_episodes, plain_spec
from qba_gym.workloads.requests import Requests


class NativeVector(Shell):
    def _open(self, env_id: str, count: int, keywords: Mapping[str, Any]) -> None:
        """The keywords are those of `gym.make`."""
        given = dict(keywords)
        limit = given.pop("max_episode_steps", None)
        self._render_mode = check_render_mode(given.get("render_mode"))
        options = {key: value for key, value in given.items() if key != "render_mode"}
        self._episodes = episodes = open_episodes(env_id, count, options, limit)
        kind = episodes.kind
        kind.warn_of_unused_options()
        self.scenario, self.observation_names = episodes.source.scenario, kind.observation_names
        spec = dataclasses.replace(gym.spec(kind.env_id), kwargs=given, max_episode_steps=episodes.step_limit)
        self._common: dict[str, Any] = {
            "spec": plain_spec(spec),
            "metadata": {"render_modes": list(RENDER_MODES), "render_fps": 30},
            "render_mode": self._render_mode,
            "observation_space": kind.observation_space(),
            "action_space": kind.action_space(),
            "observation_names": self.observation_names,
            "scenario": self.scenario,
        }
        self._users_attributes: dict[tuple[int, str], Any] = {}

    @property
    def events(self) -> Events:
        """The requests that started and that finished in the last step, for all envs at once."""
        return self._episodes.events()

    def action_masks(self) -> np.ndarray:
        return self._episodes.action_masks()

    def on_reset(self, row: int, requests: Requests) -> None:
        """An env has been reset."""

    def _reset_rows(
        self, starts: Mapping[int, tuple[int | None, Start]], observations: np.ndarray
    ) -> list[dict[str, Any]]:
        """Reset some envs, each with a seed for its stream or None. Returns their infos."""
        episodes, infos = self._episodes, []
        seeds = {row: check_stream_seed(seed) for row, (seed, _) in starts.items() if seed is not None}
        try:
            for row, (_, start) in starts.items():
                if row in seeds:
                    episodes.seed(row, seeds[row])
                requests = episodes.reset(row, observations[row], start)
                self.on_reset(row, requests)
                infos.append({"workload_seed": requests.seed})
        except BaseException:
            episodes.abandon(starts)
            raise
        return infos

    def _reset_one(
        self, row: int, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        observations, [start] = self._episodes.empty_observations(), self._episodes.starts(options, 1)
        [info] = self._reset_rows({row: (seed, start)}, observations)
        return observations[row].copy(), info

    def _view(self, row: int) -> Any:
        self._episodes.require_loaded(row)
        return self._episodes.view(row)

    def _frame(self, row: int) -> Any:
        return render(self._episodes, row, self._render_mode)

    def _mask(self, row: int) -> np.ndarray:
        return np.array(self.action_masks()[row])

    def _attribute(self, row: int, name: str) -> Any:
        """What a single env would have under this name."""
        episodes = self._episodes
        if name in self._common:
            return self._common[name]
        if (row, name) in self._users_attributes:
            return self._users_attributes[row, name]
        if name == "view":
            return self._view(row)
        if name in ("np_random", "np_random_seed"):
            stream = episodes.stream(row)
            return stream if name == "np_random" else episodes.stream_seeds[row]
        if name == "close":
            return lambda: None
        methods: dict[str, Any] = {"reset": self._reset_one, "render": self._frame}
        if episodes.kind.has_candidates:
            methods["action_masks"] = self._mask
        if name in methods:
            return functools.partial(methods[name], row)
        raise AttributeError(
            f"the envs in a native vector of {episodes.kind.env_id} have no {name!r}; for wrappers, or to "
            "step one alone, use SB3's make_vec_env or gym.make_vec(..., vectorization_mode='sync')"
        )

    def _call_each(self, rows: Iterable[int], name: str, args: Any, kwargs: Any) -> list[Any]:
        if name == "action_masks" and not args and not kwargs:  # asked for at every step, so all at once
            return list(self.action_masks()[list(rows)])
        found = [self._attribute(row, name) for row in rows]
        return [value(*args, **kwargs) if callable(value) else value for value in found]

    def _set_each(self, name: str, values: Mapping[int, Any]) -> None:
        """Only names of the user's own can be set, since the envs would ignore any other."""
        own = ("view", "np_random", "np_random_seed", "reset", "step", "render", "close", "action_masks")
        if name in (*own, *self._common, "max_episode_steps") or is_keyword(self._episodes.kind.env_id, name):
            raise AttributeError(
                f"cannot set {name!r}: these envs share fixed settings; make a new vector env, or give "
                "reset a seed or a rate"
            )
        self._users_attributes |= {(row, name): value for row, value in values.items()}
