"""Learning by SB3's PPO, with a reward that takes out the luck of the arrivals."""

import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import stable_baselines3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from qba_gym.agents.training.hindsight_env import HindsightVecEnv, ScaledRolloutBuffer
from qba_gym.agents.training.learner import Learner
from qba_gym.agents.training.mixed_env import MixedVecEnv
from qba_gym.agents.training.networks import Networks, Policy
from qba_gym.agents.training.recipe import PPO, Recipe
from qba_gym.envs.sb3_vector import SchedulingVecEnv
from qba_gym.supply.source import Source

_SAMPLE_STEPS = 256


class PpoLearner(Learner, BaseCallback):
    def __init__(self, recipe: Recipe, given: Sequence[Source], folder: Path) -> None:
        BaseCallback.__init__(self)
        super().__init__(recipe, given, folder)
        ppo, kind, sources, rules = recipe.ppo, self.kind, self.sources, self.rules
        buffer, count = dict[str, Any](), ppo.envs // len(sources)
        groups: list[SchedulingVecEnv]
        if recipe.reward == "twin":
            groups = [
                HindsightVecEnv(
                    recipe.env_id, count, {**recipe.env, "scenario": source}, rule, ppo.discount, unit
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
        self.env = MixedVecEnv(groups) if len(groups) > 1 else groups[0]
        self.ppo = stable_baselines3.PPO(
            Policy,
            self.env,
            learning_rate=lambda _: ppo.learning_rate * (1 - self.share_done),
            n_steps=ppo.rollout_steps,
            batch_size=ppo.batch_size,
            n_epochs=ppo.epochs,
            gamma=ppo.discount,
            gae_lambda=ppo.gae_lambda,
            clip_range=ppo.clip_range,
            ent_coef=ppo.entropy_weight,
            policy_kwargs={
                "kind": kind,
                "actor_layers": ppo.actor_layers,
                "critic_layers": ppo.critic_layers,
            },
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
        for _ in range(_SAMPLE_STEPS):
            observations.append(self.env.step(self.ppo.predict(observations[-1])[0])[0])
        return np.concatenate(observations)

    def learn(self) -> None:
        self.ppo.learn(2**62, self)

    def _on_rollout_start(self) -> None:
        self.keep_up(self.ppo.logger.name_to_value)
        self.ppo.ent_coef = self.recipe.ppo.entropy_weight * (1 - self.share_done)
        self._rollout_began = time.monotonic()

    def _on_rollout_end(self) -> None:
        self.progress.steps += self.env.num_envs * self.recipe.ppo.rollout_steps
        self.progress.env_seconds += time.monotonic() - self._rollout_began

    def _on_step(self) -> bool:
        return not self.is_done
