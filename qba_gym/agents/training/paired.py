"""A reward for PPO that takes the luck of the arrivals out of the learning signal.

Under `reward = "twin"`, a fixed reference rule runs on each episode's arrivals first. Its cost is subtracted
from the reward (Mao et al., 2019, "Variance Reduction for Reinforcement Learning in Input-Driven
Environments"), its state and the true outstanding work are shown to the critic, and its coming cost sets the
unit of values. None of this depends on the agent's actions, and the actor sees none of it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from scipy.ndimage import uniform_filter1d
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from qba_gym.baselines.base import Baseline
from qba_gym.baselines.running import loaded
from qba_gym.engine import blame, hindsight
from qba_gym.engine.hindsight import COST, FACTS, FAR_COST, FIRST_FACT, NEAR_COST, WORK_FACTS
from qba_gym.engine.requests import Requests
from qba_gym.engine.simulator import Simulator
from qba_gym.engine.state import work_of
from qba_gym.envs.sb3_vector import SchedulingVecEnv
from qba_gym.envs.server_episodes import ServerEpisodes

_VALUE_SHARE = 0.2  # values are about this share of the reference's coming cost
_IDLE_WAIT_BATCHES = 30  # keeps the unit of values above zero when nothing queues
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
        rows, turns = finished["env"], self._simulator.turns_of(finished["env"], finished["id"])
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
