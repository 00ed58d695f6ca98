"""The trainer's twin reward, which takes the luck of the arrivals out of the learning signal.

A fixed reference rule runs on each episode's arrivals first. Its cost is subtracted from the reward (Mao et
al., 2019, "Variance Reduction for Reinforcement Learning in Input-Driven Environments"), its state and the
true outstanding work are shown to the critic, and its coming cost sets the unit of values. None of this
depends on the agent's actions, and the actor sees none of it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from qba_gym.baselines.base import Baseline
from qba_gym.baselines.running import loaded
from qba_gym.engine import hindsight
from qba_gym.engine.hindsight import COST, FACTS, FAR_COST, FIRST_FACT, NEAR_COST, WORK_FACTS
from qba_gym.engine.requests import Requests
from qba_gym.engine.state import work_of
from qba_gym.envs.sb3_vector import SchedulingVecEnv
from qba_gym.envs.server_episodes import ServerEpisodes
from qba_gym.envs.shell import episodes_of

_HIDDEN = 3 * FACTS + 3
_VALUE_SHARE = 0.2  # values are about this share of the reference's coming cost
_IDLE_WAIT_BATCHES = 30  # keeps the unit of values above zero when nothing queues


class HindsightVecEnv(SchedulingVecEnv):
    """Observations are the env's own followed by hidden facts. Costs are counted in `cost_unit`s."""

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
        episodes = episodes_of(self)
        assert isinstance(episodes, ServerEpisodes)
        self._simulator = episodes.simulator
        self.visible = len(self.observation_names)
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.visible + _HIDDEN,), np.float32)
        self._reference, self._cost_unit = reference, cost_unit
        self._horizon = episodes.kind.starts_per_step / (1 - discount)  # in requests
        self._recordings = np.zeros(
            (count, hindsight.rows_needed(episodes.source.episode_length), FIRST_FACT + FACTS)
        )
        self._entries, self._cursors = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._fact_units = np.ones((count, FACTS))
        self._reference_cost = np.zeros(count)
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
        twin, recording = (
            loaded(self._reference, self.scenario, requests, observed=True),
            self._recordings[row],
        )
        is_over, entries = False, 0
        while not is_over:
            is_over, entries = twin.call(hindsight.record, recording, entries)
        hindsight.look_ahead.call(recording[:entries], NEAR_COST, self._horizon / 8)
        hindsight.look_ahead.call(recording[:entries], FAR_COST, self._horizon)
        self._entries[row], self._cursors[row] = entries, 0
        work = work_of.py_func(requests.prompt_tokens, requests.response_tokens)  # type: ignore[attr-defined]
        self._fact_units[row, WORK_FACTS] = work.mean()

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


class ScaledRolloutBuffer(RolloutBuffer):
    """Values and advantages in the env's `value_unit`, so that overloaded moments do not drown the rest."""

    def __init__(self, *args: Any, envs: Sequence[HindsightVecEnv], emphasis: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._envs, self._emphasis = envs, emphasis

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: np.ndarray) -> None:
        value_unit = self._envs[0].value_unit
        units = value_unit(self.observations)
        last_units = torch.as_tensor(np.concatenate([value_unit(env.latest) for env in self._envs]))
        self.values *= units
        super().compute_returns_and_advantage(last_values.flatten() * last_units, dones)
        self.values /= units
        self.returns /= units
        self.advantages /= units ** (1 - self._emphasis)
