"""A baseline as the actions of one particular env."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from qba_gym._errors import InputError
from qba_gym._layers import episodes_of, layers_of

if TYPE_CHECKING:
    from qba_gym.envs.episodes import Episodes


class BoundBaseline:
    """Has SB3's `predict`, for `env.step` and `evaluate_policy`. Subclasses pick requests."""

    def __init__(self, env: Any, wanted: Mapping[str, Any]) -> None:
        episodes, self._action_wrappers, changes_observations = look_inside(env)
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
        if not kind.picks:
            indices = kind.action_for(wanted)
            self._constant = self._wrap(indices[0] if len(indices) == 1 else indices)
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
        actions = np.array([self._wrap(slot) for slot in self._slots(np.atleast_2d(sample))])
        return (actions if is_batch else np.asarray(actions[0])), state

    def _slots(self, observations: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _wrap(self, action: Any) -> np.ndarray:
        for wrapper in reversed(self._action_wrappers):
            action = wrapper.reverse_action(action)
        return np.asarray(action)


def look_inside(env: Any) -> tuple["Episodes", list[Any], bool]:
    """The core under all layers, our action wrappers among them, and whether any changes observations."""
    action_wrappers: list[Any] = []
    changes_observations = False
    for layer in layers_of(env):
        if episodes := episodes_of(layer):
            return episodes, action_wrappers, changes_observations
        if getattr(type(layer), "_is_reversible", False):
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
