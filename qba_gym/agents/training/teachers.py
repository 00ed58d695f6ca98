"""Teachers: each says what a few of an env's actions would cost now, if a fixed rule took over after them."""

import numba
import numpy as np

from qba_gym.agents.training.recipe import Rollouts
from qba_gym.baselines.base import Baseline, setting_of
from qba_gym.baselines.routers import Router
from qba_gym.baselines.running import simulator_for
from qba_gym.engine import rollouts
from qba_gym.engine.steps import Picks
from qba_gym.envs.fleet_episodes import FleetEpisodes, Shadow
from qba_gym.envs.server_episodes import ServerEpisodes
from qba_gym.scheduling.state import SETTING
from qba_gym.workloads.requests import Requests


class PickTeacher:
    def __init__(self, episodes: ServerEpisodes, rule: Baseline, settings: Rollouts) -> None:
        simulator, actions = episodes.simulator, episodes.packed.actions
        assert isinstance(actions, Picks)
        self._episodes, self._handles, self._futures = episodes, actions.candidates, settings.futures
        forks = (
            simulator_for(rule, simulator.scenario, simulator.length, simulator.prefixes) for _ in range(2)
        )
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
        self._arrays.alike[row] = np.argsort(telling, kind="stable")
        self._arrays.places[row, self._arrays.alike[row]] = np.arange(len(telling))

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
        """Its shadow follows the env by itself."""

    def acts_at_once(self, slots: np.ndarray) -> np.ndarray:
        return slots[..., 0] > 0

    def has_future(self) -> np.ndarray:
        return self._fleets.length - self._fleets.progress["routed"] > self._arrivals

    def costs(self, row: int, actions: np.ndarray, seed: int) -> np.ndarray:
        return self._shadow.costs(self._fleets, row, actions, self._arrivals)
