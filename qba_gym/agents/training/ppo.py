"""Learning by SB3's PPO, over the envs of all of a recipe's scenarios."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from qba_gym.agents.training.learner import Learner
from qba_gym.agents.training.paired import HindsightVecEnv, ScaledRolloutBuffer, SessionsVecEnv
from qba_gym.agents.training.policy import Networks
from qba_gym.agents.training.recipe import PPO, Recipe
from qba_gym.agents.training.steering import Steered, reweighted
from qba_gym.envs.sb3_vector import SchedulingVecEnv
from qba_gym.traffic.source import Source

_SAMPLE_EPISODES = 4  # for each env, since each costs a whole run even if it has few steps
_SAMPLE_STEPS = 256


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


class _Policy(ActorCriticPolicy):
    """Our networks in the place of SB3's."""

    def __init__(self, *args: Any, networks: Callable[[int], Networks], **kwargs: Any) -> None:
        self._networks_for = networks
        super().__init__(*args, **kwargs)

    def _build(self, lr_schedule: Any) -> None:
        self.mlp_extractor = self._networks_for(self.features_dim)  # type: ignore[assignment]
        self.action_net = self.value_net = torch.nn.Identity()  # type: ignore[assignment]
        self.optimizer = torch.optim.Adam(self.parameters(), lr_schedule(1), eps=1e-5, fused=True)


class PpoLearner(Learner, BaseCallback):
    def __init__(self, recipe: Recipe, given: Sequence[Source], folder: Path) -> None:
        BaseCallback.__init__(self)
        super().__init__(recipe, given, folder)
        ppo, kind, sources, rules = recipe.ppo, self.kind, self.sources, self.rules
        buffer, count = dict[str, Any](), ppo.envs // len(sources)
        groups: list[SchedulingVecEnv]
        if recipe.reward == "twin":
            has_sessions = any(source.scenario.workload.sessions for source in sources)
            groups = [
                (SessionsVecEnv if has_sessions else HindsightVecEnv)(
                    recipe.env_id,
                    count,
                    {**recipe.env, "reference": None, "scenario": source},
                    rule,
                    ppo.discount,
                    unit,
                )
                for source, rule, unit in zip(sources, rules, self.validator.cost_units, strict=True)
            ]
            buffer["rollout_buffer_class"] = ScaledRolloutBuffer
            buffer["rollout_buffer_kwargs"] = {"envs": groups, "emphasis": ppo.emphasis}
        else:
            if ppo.emphasis != PPO().emphasis:
                warnings.warn("ppo.emphasis has no effect with the fork reward; remove it", stacklevel=2)
            groups = [
                SchedulingVecEnv(recipe.env_id, count, {**recipe.env, "reference": rule, "scenario": source})
                for source, rule in zip(sources, rules, strict=True)
            ]
        self._steered = [Steered(group, [*self.limits]) for group in groups if self.limits]
        envs: Sequence[VecEnv] = self._steered or groups
        self.env = MixedVecEnv(envs) if len(envs) > 1 else envs[0]
        self._share_left = 1.0
        self.ppo = stable_baselines3.PPO(
            _Policy,
            self.env,
            learning_rate=lambda _: ppo.learning_rate * self._share_left,
            n_steps=ppo.rollout_steps,
            batch_size=ppo.batch_size,
            n_epochs=ppo.epochs,
            gamma=ppo.discount,
            gae_lambda=ppo.gae_lambda,
            clip_range=ppo.clip_range,
            ent_coef=ppo.entropy_weight,
            policy_kwargs={"networks": lambda n: Networks(n, kind, ppo.actor_layers, ppo.critic_layers)},
            seed=recipe.seed,
            device="cpu",
            **buffer,
        )
        self.ppo.set_logger(Logger(None, []))
        self.networks = cast(Networks, self.ppo.policy.mlp_extractor)
        self.networks.fix_units(self.first_policy.fixed_units)
        self.trained = self.ppo.policy

    def seed(self, seed: int) -> None:
        self.ppo.set_random_seed(seed)

    def sample_observations(self) -> np.ndarray:
        observations: list[Any] = [self.env.reset()]
        episodes = 0
        while len(observations) <= _SAMPLE_STEPS and episodes < _SAMPLE_EPISODES * self.env.num_envs:
            seen, _, dones, _ = self.env.step(self.ppo.predict(observations[-1])[0])
            observations.append(seen)
            episodes += dones.sum()
        return np.concatenate(observations)

    def learn(self) -> None:
        self.ppo.learn(2**62, self)

    def steer(self, excesses: Mapping[str, float]) -> None:
        self.progress.weights = reweighted(self.progress.weights, excesses)

    def _on_rollout_start(self) -> None:
        self.keep_up(self.ppo.logger.name_to_value)
        for env in self._steered:
            env.weights = self.progress.weights
        self._share_left = 1 - self.share_done  # before these steps, or the last update would be 0
        self.ppo.ent_coef = self.recipe.ppo.entropy_weight * self._share_left
        self._rollout_began = time.monotonic()

    def _on_rollout_end(self) -> None:
        self.progress.steps += self.env.num_envs * self.recipe.ppo.rollout_steps
        self.progress.env_seconds += time.monotonic() - self._rollout_began

    def _on_step(self) -> bool:
        return not self.is_done
