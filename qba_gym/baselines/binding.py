"""A baseline as the actions of one particular env."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from qba_gym._errors import InputError
from qba_gym.envs.episodes import Episodes
from qba_gym.envs.kinds import Serving
from qba_gym.envs.layers import episodes_of, layers_of
from qba_gym.envs.wrappers import BoxAction, FlatAction
from qba_gym.scheduling import candidates

_LONG_IS_OLDEST = candidates.NAMES.index("long_is_oldest")
_SHORT_PRESENT = candidates.NAMES.index("slot0_present")


class BoundBaseline:
    """Has SB3's `predict`, for `env.step` and `evaluate_policy`."""

    def __init__(self, env: Any, wanted: Mapping[str, Any]) -> None:
        episodes, self._action_wrappers, changes_observations = _look_inside(env)
        kind, self._rule = episodes.kind, wanted["rule"]
        self._acts_in = (
            kind.env_id,
            kind.options,
            [type(wrapper) for wrapper in reversed(self._action_wrappers)],
        )
        self._observation_rank = len(
            getattr(env, "single_observation_space", env.observation_space).shape or ()
        )
        self._constant = None
        if isinstance(kind, Serving):
            indices = kind.controls.action_for(wanted)
            self._constant = self._wrap(indices[0] if len(indices) == 1 else indices)
        elif self._rule not in ("FCFS", "PSF"):
            raise InputError(
                f"{kind.env_id} can express only FCFS and PSF; bind {self._rule} to QBAServing-v0"
            )
        elif changes_observations:
            raise InputError(
                f"{self._rule} reads {kind.env_id}'s own observation; remove the wrapper that changes it"
            )

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]:
        sample = np.asarray(
            next(iter(observation.values())) if isinstance(observation, dict) else observation
        )
        is_batch = sample.ndim > max(self._observation_rank, 1)
        if self._constant is not None:
            return (
                np.repeat(self._constant[None], len(sample), 0) if is_batch else self._constant.copy()
            ), state
        takes_long = (
            sample[..., _LONG_IS_OLDEST] > 0 if self._rule == "FCFS" else sample[..., _SHORT_PRESENT] == 0
        )
        slots = takes_long * candidates.PER_CLASS
        return (np.array([self._wrap(slot) for slot in slots]) if is_batch else self._wrap(slots)), state

    def _wrap(self, action: Any) -> np.ndarray:
        for wrapper in reversed(self._action_wrappers):
            action = wrapper.reverse_action(action)
        return np.asarray(action)


def _look_inside(env: Any) -> tuple[Episodes, list[FlatAction | BoxAction], bool]:
    """The core under all layers, our action wrappers among them, and whether any changes observations."""
    action_wrappers: list[FlatAction | BoxAction] = []
    changes_observations = False
    for layer in layers_of(env):
        if episodes := episodes_of(layer):
            return episodes, action_wrappers, changes_observations
        if isinstance(layer, FlatAction | BoxAction):
            action_wrappers.append(layer)
        elif isinstance(layer, gym.ActionWrapper | gym.vector.VectorActionWrapper):
            raise InputError(
                f"cannot tell what actions mean through {type(layer).__name__}; bind to the env inside it"
            )
        changes_observations |= isinstance(
            layer, gym.ObservationWrapper | gym.vector.VectorObservationWrapper
        )
        changes_observations |= bool(vars(layer).get("norm_obs")) or "stacked_obs" in vars(layer)
        env = layer
    raise InputError(f"bind needs a qba-gym env in this process, not {env!r:.80}; make one with gym.make")
