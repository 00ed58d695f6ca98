"""Learning by SB3's PPO, with a reward that takes the luck of the arrivals out of the learning signal.

Under `reward = "twin"`, a fixed reference rule runs on each episode's arrivals first. Its cost is subtracted
from the reward (Mao et al., 2019, "Variance Reduction for Reinforcement Learning in Input-Driven
Environments"), its state and the true outstanding work are shown to the critic, and its coming cost sets the
unit of values. None of this depends on the agent's actions, and the actor sees none of it.
"""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from scipy.ndimage import uniform_filter1d
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from qba_gym.agents.training.learner import Learner
from qba_gym.agents.training.policy import Networks
from qba_gym.agents.training.recipe import PPO, Recipe
from qba_gym.agents.training.steering import Steered, reweighted
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.running import loaded
from qba_gym.engine import blame, hindsight
from qba_gym.engine.hindsight import COST, FACTS, FAR_COST, FIRST_FACT, NEAR_COST, WORK_FACTS
from qba_gym.engine.requests import Requests
from qba_gym.engine.simulator import Simulator
from qba_gym.engine.state import work_of
from qba_gym.envs.sb3_vector import SchedulingVecEnv
from qba_gym.envs.server_episodes import ServerEpisodes
from qba_gym.traffic.source import Source

_VALUE_SHARE = 0.2  # values are about this share of the reference's coming cost
_IDLE_WAIT_BATCHES = 30  # keeps the unit of values above zero when nothing queues
_SAMPLE_EPISODES = 4  # for each env, since each costs a whole run even if it has few steps
_SAMPLE_STEPS = 256
_NEIGHBOURS = 101


class HindsightVecEnv(SchedulingVecEnv):
    """Observations are the env's own followed by hidden facts. Costs are counted in `cost_unit`s."""

    _hidden = 3 * FACTS + 3

    def __init__(
        self,
        env_id: str,
        count: int,
        keywords: Mapping[str, Any],
        reference: Baseline,
        discount: float,
        cost_unit: float = 1.0,
    ) -> None:
        super().__init__(env_id, count, keywords)
        episodes = self._episodes
        assert isinstance(episodes, ServerEpisodes)
        self._simulator = episodes.simulator
        self.visible = len(self.observation_names)
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.visible + self._hidden,), np.float32)
        self._reference, self._cost_unit = reference, cost_unit
        self._horizon = episodes.kind.starts_per_step / (1 - discount)  # in requests
        rows = hindsight.rows_needed(episodes.source.episode_length)
        self._recordings = np.zeros((count, rows, FIRST_FACT + FACTS))
        self._entries, self._cursors = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._fact_units = np.ones((count, FACTS))
        self._reference_cost = np.zeros(count)
        self.step_lengths = np.ones(count, np.intp)
        """Of the last step, in the units by which the future is discounted."""
        self._idle_cost = _IDLE_WAIT_BATCHES * self.scenario.engine.base_time

    def reset(self) -> np.ndarray:
        return self._with_hidden_facts(super().reset())

    def step_wait(self) -> VecEnvStepReturn:
        paid = self._reference_cost
        totals = self._recordings[np.arange(self.num_envs), self._entries - 1, COST]
        visible, rewards, dones, infos = super().step_wait()
        observations = self._with_hidden_facts(visible)
        rewards = rewards + np.where(dones, totals, self._reference_cost) - paid
        return observations, rewards / self._cost_unit, dones, infos

    def value_unit(self, observations: np.ndarray) -> np.ndarray:
        return np.exp(observations[..., -1]) * self._horizon * _VALUE_SHARE

    def on_reset(self, row: int, requests: Requests) -> None:
        super().on_reset(row, requests)
        self._record(row, loaded(self._reference, self.scenario, requests, observed=True))
        work = work_of.py_func(requests.prompt_tokens, requests.response_tokens)  # type: ignore[attr-defined]
        self._fact_units[row, WORK_FACTS] = work.mean()

    def _record(self, row: int, reference: Simulator) -> None:
        recording = self._recordings[row]
        is_over, entries = False, 0
        while not is_over:
            is_over, entries = reference.call(hindsight.record, recording, entries)
        hindsight.look_ahead.call(recording[:entries], NEAR_COST, self._horizon / 8)
        hindsight.look_ahead.call(recording[:entries], FAR_COST, self._horizon)
        self._entries[row], self._cursors[row] = entries, 0

    def _with_hidden_facts(self, visible: Any) -> np.ndarray:
        simulator = self._simulator
        facts, recorded = np.empty((self.num_envs, FACTS)), np.empty((self.num_envs, FIRST_FACT + FACTS))
        simulator.call(hindsight.compare_now, self._recordings, self._entries, self._cursors, facts, recorded)
        self._reference_cost = recorded[:, COST]
        own = (facts / self._fact_units).astype(np.float32)
        reference = (recorded[:, FIRST_FACT:] / self._fact_units).astype(np.float32)
        to_come = np.minimum(simulator.yet_to_arrive() / (2 * self._horizon), 1)
        coming_costs = recorded[:, NEAR_COST : FAR_COST + 1] + self._idle_cost
        columns = [
            visible,
            np.log(own + 1),
            np.log(reference + 1),
            (own - reference) / (own + reference + 10),
            to_come[:, None],
            np.log(coming_costs / self._cost_unit),  # `value_unit` reads the last
        ]
        self.latest = np.concatenate(columns, axis=1, dtype=np.float32)
        return self.latest


class SessionsVecEnv(HindsightVecEnv):
    """The two runs send a turn at different times, so the reference's cost is subtracted as each turn ends.

    What a turn waited there is mostly luck, so it counts as the mean of its neighbours' waits. The future is
    discounted by turns, since steps are so unlike in length that the agent would learn to lengthen good ones.
    """

    _hidden = HindsightVecEnv._hidden + 2 * len(hindsight.HORIZONS)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._charges = [blame.Charges(self._simulator, part) for part in blame.PARTS_OF_COST]
        self._refunds = np.zeros((self.num_envs, self._simulator.length))

    def step_wait(self) -> VecEnvStepReturn:
        observations, _, dones, infos = super().step_wait()
        finished = np.asarray(self.events.finished)
        rows, turns = finished["env"], self._simulator.sims.requests["turn"][finished["env"], finished["id"]]
        self.step_lengths = np.bincount(rows, minlength=self.num_envs)
        going_on = ~dones[rows]  # the others have been reset
        refunds = np.bincount(rows[going_on], self._refunds[rows[going_on], turns[going_on]], self.num_envs)
        rewards = np.where(dones, 0, refunds - sum(charge() for charge in self._charges))
        return observations, rewards / self._cost_unit, dones, infos

    def _with_hidden_facts(self, visible: Any) -> np.ndarray:
        self._simulator.call(
            hindsight.foresee, facts := np.zeros((self.num_envs, len(hindsight.HORIZONS), 2))
        )
        return super()._with_hidden_facts(np.hstack([visible, facts.reshape(self.num_envs, -1)]))

    def _record(self, row: int, reference: Simulator) -> None:
        super()._record(row, reference)
        turns = reference.requests(0)["turn"]
        waiting, rest = costs = np.empty((2, len(turns)))
        for part, values in zip(blame.PARTS_OF_COST, costs, strict=True):
            reference.call(blame.list_values, part, values)
        self._refunds[row, turns] = rest + uniform_filter1d(waiting, _NEIGHBOURS)


class ScaledRolloutBuffer(RolloutBuffer):
    """Values and advantages in the env's `value_unit`, so that overloaded moments do not drown the rest."""

    def __init__(self, *args: Any, envs: Sequence[HindsightVecEnv], emphasis: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._envs, self._emphasis = envs, emphasis
        self._discounts = np.empty((self.buffer_size, self.n_envs))

    def add(self, *args: Any, **kwargs: Any) -> None:
        self._discounts[self.pos] = self.gamma ** np.concatenate([env.step_lengths for env in self._envs])
        super().add(*args, **kwargs)

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: np.ndarray) -> None:
        value_unit = self._envs[0].value_unit
        units = value_unit(self.observations)
        last = last_values.flatten().numpy() * np.concatenate([value_unit(env.latest) for env in self._envs])
        values = np.vstack([self.values * units, last])
        discounts = self._discounts * (1 - np.vstack([self.episode_starts[1:], dones]))
        advantages = self.rewards + discounts * values[1:] - values[:-1]
        for step in reversed(range(self.buffer_size - 1)):
            advantages[step] += discounts[step] * self.gae_lambda * advantages[step + 1]
        self.returns = ((advantages + values[:-1]) / units).astype(np.float32)
        self.advantages = (advantages / units ** (1 - self._emphasis)).astype(np.float32)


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
        self.ppo = stable_baselines3.PPO(
            _Policy,
            self.env,
            learning_rate=lambda _: ppo.learning_rate * (1 - self.share_done),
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
        self.ppo.ent_coef = self.recipe.ppo.entropy_weight * (1 - self.share_done)
        self._rollout_began = time.monotonic()

    def _on_rollout_end(self) -> None:
        self.progress.steps += self.env.num_envs * self.recipe.ppo.rollout_steps
        self.progress.env_seconds += time.monotonic() - self._rollout_began

    def _on_step(self) -> bool:
        return not self.is_done
