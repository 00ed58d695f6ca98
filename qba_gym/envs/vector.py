"""The native vector env, in which one compiled call steps every episode, and its base for SB3's."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from qba_gym._checks import InputError, unknown, whole_number
from qba_gym.engine.requests import Requests
from qba_gym.engine.view import Events
from qba_gym.envs.episodes import Start
from qba_gym.envs.kinds import ADMISSION, ROUTING, SERVING, TUNE_K, is_keyword
from qba_gym.envs.shell import Shell, plain_spec


class NativeVector(Shell):
    """Steps and resets its rows, and answers for each as if it were a single env."""

    def __init__(self, env_id: str, count: int, keywords: Mapping[str, Any]) -> None:
        """The keywords are those of `gym.make`."""
        given = dict(keywords)
        limit = given.pop("max_episode_steps", None)
        self._open(env_id, count, given, limit)
        kind, limit = self._episodes.kind, self._episodes.step_limit
        spec = dataclasses.replace(gym.spec(kind.env_id), kwargs=given, max_episode_steps=limit)
        self._common: dict[str, Any] = {
            "spec": plain_spec(spec),
            "metadata": dict(Shell.metadata),
            "render_mode": self.render_mode,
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
        given = ((row, seed) for row, (seed, _) in starts.items() if seed is not None)
        seeds = {row: whole_number("seed", seed, 0, 2**128) for row, seed in given}
        try:
            for row, (_, start) in starts.items():
                if row in seeds:
                    episodes.seed(row, seeds[row])
                requests = episodes.reset(row, observations[row], start)
                self.on_reset(row, requests)
                infos.append({"workload_seed": requests.seed})
        except BaseException as error:
            episodes.abandon_after(error, starts)
            raise
        return infos

    def _reset_one(
        self, row: int, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        observations, [start] = self._episodes.empty_observations(), self._episodes.starts(options, 1)
        [info] = self._reset_rows({row: (seed, start)}, observations)
        return observations[row].copy(), info

    def _attribute(self, row: int, name: str) -> Any:
        """What a single env would have under this name."""
        episodes = self._episodes
        if name in self._common:
            return self._common[name]
        if (row, name) in self._users_attributes:
            return self._users_attributes[row, name]
        match name:
            case "view":
                return self._view(row)
            case "np_random" | "np_random_seed":
                stream = episodes.stream(row)
                return stream if name == "np_random" else episodes.stream_seeds[row]
            case "reset":
                return functools.partial(self._reset_one, row)
            case "render":
                return functools.partial(self._frame, row)
            case "action_masks" if episodes.kind.has_candidates:
                return lambda: self.action_masks()[row]
            case "close":
                return lambda: None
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


_Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class SchedulingVectorEnv(NativeVector, VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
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
        super().__init__(env_id, num_envs, keywords)
        self.metadata = {**self.metadata, "autoreset_mode": self.autoreset_mode}
        self.num_envs = self._episodes.count
        self.single_observation_space = self._episodes.kind.observation_space()
        self.single_action_space = self._episodes.kind.action_space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._everyone, self._nobody = np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool)
        self._awaiting_reset: set[int] = set()
        self._masks = {key: f"_{key}" for key in ("elapsed", "cost", *self._episodes.kind.action_names)}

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
            observations, rewards, infos, stopped = episodes.step(actions)
            for mask in self._masks.values():
                infos[mask] = self._everyone.copy()
            result = observations, rewards, self._nobody.copy(), self._nobody.copy(), infos
            for row in stopped:
                self._end_or_restart(row, result)
        except BaseException as error:
            episodes.abandon_after(error)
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
            ending = episodes.outcome(row)
            if self.autoreset_mode != AutoresetMode.SAME_STEP:
                self._add_info(infos, ending, row)
                self._awaiting_reset.add(row)
                return
            ending |= {key: infos[key].item(row) for key in self._masks}
            self._add_info(infos, {"final_obs": observations[row].copy(), "final_info": ending}, row)
            requests = episodes.reset_within_step(row, observations[row])
        for key, mask in self._masks.items():
            infos[key][row], infos[mask][row] = None if key == "rule" else 0, False
        self._add_info(infos, {"workload_seed": requests.seed}, row)
        self.on_reset(row, requests)

    def on_reset(self, row: int, requests: Requests) -> None:
        self._awaiting_reset.discard(row)


make_serving = functools.partial(SchedulingVectorEnv, SERVING)
make_admission = functools.partial(SchedulingVectorEnv, ADMISSION)
make_routing = functools.partial(SchedulingVectorEnv, ROUTING)
make_tunek = functools.partial(SchedulingVectorEnv, TUNE_K)
