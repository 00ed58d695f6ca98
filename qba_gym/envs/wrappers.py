"""Other action spaces, for learners that need them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from qba_gym._checks import InputError


class GridAction(gym.ActionWrapper[np.ndarray, Any, Any], RecordConstructorArgs):
    def __init__(self, env: gym.Env[np.ndarray, Any]) -> None:
        RecordConstructorArgs.__init__(self)
        gym.ActionWrapper.__init__(self, env)
        space = env.action_space
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            raise InputError(f"{type(self).__name__} needs an env with discrete actions, not {space}")
        self._sizes = np.array([space.n]) if isinstance(space, spaces.Discrete) else space.nvec

    def reverse_action(self, action: Any) -> np.ndarray:
        """So that a baseline can act through this wrapper."""
        raise NotImplementedError

    def _inner(self, indices: Any) -> Any:
        return np.reshape(indices, self.env.action_space.shape or ())


class FlatAction(GridAction):
    """One `Discrete` action for every combination of the controls, in row-major order. For DQN."""

    def __init__(self, env: gym.Env[np.ndarray, Any]) -> None:
        super().__init__(env)
        self._count = int(self._sizes.prod())
        self.action_space = spaces.Discrete(self._count)

    def action(self, action: Any) -> Any:
        value = np.asarray(action)
        if value.size != 1 or value.dtype.kind not in "iuf" or value.item() not in range(self._count):
            raise InputError(f"invalid action {action!r}: give a whole number from 0 to {self._count - 1}")
        return self._inner(np.unravel_index(int(value.item()), self._sizes))

    def reverse_action(self, action: Any) -> np.ndarray:
        return np.asarray(np.ravel_multi_index(tuple(np.atleast_1d(action)), self._sizes))


class BoxAction(GridAction):
    """A `Box` in [−1, 1] per control, cut into equal bins, one for each of its values. For SAC and TD3."""

    def __init__(self, env: gym.Env[np.ndarray, Any]) -> None:
        super().__init__(env)
        self.action_space = spaces.Box(-1.0, 1.0, self._sizes.shape, np.float32)

    def action(self, action: Any) -> Any:
        value = np.asarray(action)
        is_numbers = value.shape == self._sizes.shape and value.dtype.kind in "iuf"
        if not (is_numbers and (np.abs(value) <= 1).all()):
            raise InputError(f"invalid action {action!r}: give {len(self._sizes)} number(s) from -1 to 1")
        return self._inner(np.minimum(((value + 1) / 2 * self._sizes).astype(np.int64), self._sizes - 1))

    def reverse_action(self, action: Any) -> np.ndarray:
        return ((np.atleast_1d(action) + 0.5) / self._sizes * 2 - 1).astype(np.float32)
