"""Several scenarios as one vector env, for the trainer alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn


class MixedVecEnv(VecEnv):
    """The groups are vector envs of one kind and size. Their rows follow each other."""

    def __init__(self, groups: Sequence[VecEnv]) -> None:
        self._groups, self._size = groups, groups[0].num_envs
        super().__init__(len(groups) * self._size, groups[0].observation_space, groups[0].action_space)

    def seed(self, seed: int | None = None) -> list[int | None]:
        firsts = (None if seed is None else seed + first for first in range(0, self.num_envs, self._size))
        return [each for group, first in zip(self._groups, firsts, strict=True) for each in group.seed(first)]

    def reset(self) -> np.ndarray:
        return np.concatenate([group.reset() for group in self._groups])

    def step_async(self, actions: np.ndarray) -> None:
        for index, group in enumerate(self._groups):
            group.step_async(actions[index * self._size : (index + 1) * self._size])

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = zip(*(group.step_wait() for group in self._groups), strict=True)
        every_info = [info for part in infos for info in part]
        return np.concatenate(observations), np.concatenate(rewards), np.concatenate(dones), every_info

    def close(self) -> None:
        """There is nothing to release."""

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        values = [value for group in self._groups for value in group.get_attr(attr_name)]
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("the trainer only resets and steps its envs")

    env_method = env_is_wrapped = set_attr
