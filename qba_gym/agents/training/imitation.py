"""Learning to rank candidates as rollouts do.

The policy plays, and at some of its choices a teacher costs the few candidates that it likes best. Each pair
of those is a logistic example, weighted by the difference in cost, so luck averages out over many choices.
"""

import time
from collections.abc import Sequence
from pathlib import Path

import numba
import numpy as np
import torch

from qba_gym._checks import InputError
from qba_gym.agents.actors import DIRECT_GAIN, Actor
from qba_gym.agents.training.learner import Learner
from qba_gym.agents.training.policy import SHARPNESS, Networks
from qba_gym.agents.training.recipe import Recipe, Rollouts
from qba_gym.baselines.base import Baseline, setting_of
from qba_gym.baselines.routers import Router
from qba_gym.baselines.running import forks_of
from qba_gym.engine import rollouts
from qba_gym.engine.requests import Requests
from qba_gym.engine.steps import Picks
from qba_gym.envs.fleet_episodes import FleetEpisodes, Shadow
from qba_gym.envs.server_episodes import ServerEpisodes
from qba_gym.envs.shell import open_episodes
from qba_gym.scheduling.rules import SETTING
from qba_gym.traffic.source import Source

_ROUND, _KEPT = 1000, 200_000  # choices that are costed between fits, and that are kept
_ASKED = 0.25  # of the real choices, since neighbours teach much the same
_EXPLORATION = 0.3  # the noise on the scores by which candidates are chosen for costing
_CLIPPED = 0.95  # the quantile of the differences in cost, since a few lucky futures would outweigh the rest
_SAMPLE_STEPS, _IDLE_STEPS = 256, 20_000


class PickTeacher:
    def __init__(self, episodes: ServerEpisodes, rule: Baseline, settings: Rollouts) -> None:
        simulator, actions = episodes.simulator, episodes.actions
        assert isinstance(actions, Picks)
        self._episodes, self._handles, self._futures = episodes, actions.candidates, settings.futures
        forks = (forks_of(simulator, rule) for _ in range(2))
        self._arrays = rollouts.Arrays(
            simulator.sims,
            next(forks).sims,
            next(forks).sims,
            np.array([setting_of(rule)], SETTING),
            np.zeros((episodes.count, simulator.length), np.int64),
            np.zeros((episodes.count, simulator.length), np.int64),
            settings.arrivals,
            actions.hold,
        )
        self._mean_costs = rollouts.mean_costs.taking(numba.typeof(self._arrays))
        self._fits = episodes.kind.feature_names.index("fits")

    def begin(self, row: int, requests: Requests) -> None:
        telling = requests.prompt_tokens if requests.predicted_tokens is None else requests.predicted_tokens
        alike = self._arrays.alike[row, : len(telling)] = np.argsort(telling, kind="stable")
        self._arrays.places[row, alike] = np.arange(len(telling))

    def acts_at_once(self, slots: np.ndarray) -> np.ndarray:
        """Picks that do not fit all hold the queue up alike, so one of them is enough to ask about."""
        return slots[..., self._fits] > 0

    def has_future(self) -> np.ndarray:
        """Near an episode's end a rule would meet fewer arrivals than a real server does."""
        return self._episodes.simulator.yet_to_arrive() > self._arrays.arrivals

    def costs(self, row: int, actions: np.ndarray, seed: int) -> np.ndarray:
        costs = np.zeros(len(actions))
        self._mean_costs(self._arrays, row, self._handles[row, actions], self._futures, seed, costs)
        return costs


class RouteTeacher:
    """It has only the true future, since a request that is moved changes every later choice in any case."""

    def __init__(self, episodes: FleetEpisodes, rule: Router, settings: Rollouts) -> None:
        self._fleets, self._arrivals = episodes.simulator, settings.arrivals
        self._shadow = Shadow(rule, episodes, settings.candidates)

    def begin(self, row: int, requests: Requests) -> None:
        """Its copy of the fleets follows the env by itself."""

    def acts_at_once(self, slots: np.ndarray) -> np.ndarray:
        return slots[..., 0] > 0

    def has_future(self) -> np.ndarray:
        return self._fleets.progress["length"] - self._fleets.progress["routed"] > self._arrivals

    def costs(self, row: int, actions: np.ndarray, seed: int) -> np.ndarray:
        return self._shadow.costs(self._fleets, row, actions, self._arrivals)


class _Games:
    """The policy's episodes in one scenario, and their teacher."""

    def __init__(
        self, recipe: Recipe, settings: Rollouts, source: Source, rule: Baseline, count: int
    ) -> None:
        keywords = {**recipe.env, "reference": None, "scenario": source}
        self.episodes = open_episodes(recipe.env_id, count, keywords)
        self.observations, self._settings = self.episodes.empty_observations(), settings
        self.teacher: PickTeacher | RouteTeacher
        if isinstance(self.episodes, FleetEpisodes) and isinstance(rule, Router):
            self.teacher = RouteTeacher(self.episodes, rule, settings)
        else:
            assert isinstance(self.episodes, ServerEpisodes)
            self.teacher = PickTeacher(self.episodes, rule, settings)

    def seed(self, seed: int) -> None:
        for row in range(self.episodes.count):
            self.episodes.seed(row, seed + row)
            self.teacher.begin(row, self.episodes.reset(row, self.observations[row]))

    def step(self, scores: np.ndarray) -> None:
        self.observations, _, _, over = self.episodes.step(scores.argmax(1))
        for row in over:
            self.teacher.begin(row, self.episodes.reset(row, self.observations[row]))

    def lessons(self, scores: np.ndarray, random: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
        """For some of the present choices, an observation of only the costed candidates, and their costs."""
        kind, most, lessons = self.episodes.kind, self._settings.candidates, []
        contexts = self.observations[:, : kind.context_length]
        slots = self.observations[:, kind.context_length :].reshape(*scores.shape, -1)
        is_present, is_prompt = slots[..., 0] > 0, self.teacher.acts_at_once(slots)
        is_real = (is_present.sum(1) > 1) & is_prompt.any(1) & self.teacher.has_future()
        for row in np.flatnonzero(is_real & (random.random(len(scores)) < _ASKED)).tolist():
            noisy = scores[row] + _EXPLORATION * random.gumbel(size=scores.shape[1])
            noisy[scores[row].argmax()] = np.inf
            ranked = np.argsort(-noisy)[: is_present[row].sum()]
            actions = ranked[is_prompt[row, ranked] | ((~is_prompt[row, ranked]).cumsum() == 1)][:most]
            shown, costs = np.zeros((most, slots.shape[2]), np.float32), np.full(most, np.nan)
            shown[: len(actions)] = slots[row, actions]
            costs[: len(actions)] = self.teacher.costs(row, actions, int(random.integers(2**40)))
            lessons.append((np.append(contexts[row], shown), costs))
        return lessons


class Imitation(Learner):
    """A resumed run keeps its weights, and gathers its lessons anew."""

    def __init__(self, recipe: Recipe, given: Sequence[Source], folder: Path) -> None:
        super().__init__(recipe, given, folder)
        assert recipe.rollouts
        slots = (len(self.kind.observation_names) - self.kind.context_length) // len(self.kind.feature_names)
        settings = recipe.rollouts.model_copy(update={"candidates": min(recipe.rollouts.candidates, slots)})
        self._settings = settings
        count = settings.envs // len(self.sources)
        self._games = [
            _Games(recipe, settings, *pair, count) for pair in zip(self.sources, self.rules, strict=True)
        ]
        torch.manual_seed(recipe.seed)
        self.trained = self.networks = Networks(
            len(self.kind.observation_names), self.kind, settings.actor_layers, ()
        )
        direct = self.networks.actor["direct_weight"]
        groups = [[each for each in self.networks.actor.values() if each is not direct], [direct]]
        self.trained.optimizer = torch.optim.AdamW(
            [{"params": each} for each in groups], weight_decay=settings.weight_decay, fused=True
        )
        width = self.kind.context_length + settings.candidates * len(self.kind.feature_names)
        self._observations = np.zeros((_KEPT, width), np.float32)
        self._costs, self._gathered = np.zeros((_KEPT, settings.candidates), np.float32), 0

    def seed(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        for number, games in enumerate(self._games):
            games.seed(seed + number * self._settings.envs)

    def sample_observations(self) -> np.ndarray:
        actor, observations = self.networks.export(), []
        for games in self._games:
            for _ in range(_SAMPLE_STEPS):
                observations.append(games.observations)
                games.step(actor.scores(games.observations))
        return np.concatenate(observations)

    @torch.no_grad()
    def initialise(self) -> None:
        super().initialise()
        is_copy = self.recipe.first_rule or not self.recipe.start_from
        if is_copy:  # costs are noisy, so the odds between candidates are far from a rule's
            for name in ("direct_weight", f"weight{len(self._settings.actor_layers)}"):
                self.networks.actor[name] /= SHARPNESS

    def learn(self) -> None:
        self.keep_up({})
        while not self.is_done:
            began = time.monotonic()
            new = self._gather(self.networks.export())
            self.progress.env_seconds += time.monotonic() - began
            loss = self._fit(new)
            self.progress.steps += new
            self.keep_up({"train/loss": loss})

    def _gather(self, actor: Actor) -> int:
        first, wanted = self._gathered, min(_ROUND, self.recipe.steps // self.recipe.validations + 1)
        for _ in range(_IDLE_STEPS):
            for games, unit in zip(self._games, self.validator.cost_units, strict=True):
                scores = actor.scores(games.observations)
                for observation, costs in games.lessons(scores, self._random):
                    usual = np.nanmean(costs) / unit
                    weight = (usual + 1) ** (self._settings.emphasis - 1) / unit
                    self._observations[self._gathered % _KEPT] = observation
                    self._costs[self._gathered % _KEPT] = (costs - np.nanmin(costs)) * weight
                    self._gathered += 1
                games.step(scores)
            if self._gathered >= first + wanted:
                break
        if self._gathered == first:
            raise InputError(
                "the policy never had a choice, since requests hardly queue or an episode has too few; raise "
                "workload.load or workload.requests"
            )
        return self._gathered - first

    def _fit(self, new: int) -> float:
        settings, optimizer, losses = self._settings, self.trained.optimizer, []
        for group, gain in zip(optimizer.param_groups, (1, DIRECT_GAIN), strict=True):
            group["lr"] = settings.learning_rate * (1 - self.share_done) / gain
        known = self._costs[: self._gathered]
        most = float(np.quantile(known[known > 0], _CLIPPED)) if (known > 0).any() else 0.0
        for _ in range(max(settings.reuse * new // settings.batch_size, 1)):
            rows = self._random.integers(min(self._gathered, _KEPT), size=settings.batch_size)
            scores = self.networks.forward_actor(torch.as_tensor(self._observations[rows]))
            costs = torch.as_tensor(self._costs[rows])
            savings = (costs[:, None, :] - costs[:, :, None]).nan_to_num().clamp(0, most)
            loss = (savings * torch.nn.functional.softplus(scores[:, None, :] - scores[:, :, None])).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item() / max(savings.mean().item(), 1e-12))
        return float(np.mean(losses))
