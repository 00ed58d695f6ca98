"""Episodes on fleets, in which a step routes one request."""

from collections.abc import Sequence

import numpy as np

from qba_gym.baselines.base import labels_of
from qba_gym.baselines.routers import Router
from qba_gym.baselines.running import advice_of, check_requests, check_scenario, fleet_for, pair_of
from qba_gym.engine.fleet.simulator import FleetSimulator
from qba_gym.engine.fleet.view import FleetView, events_of, view_of
from qba_gym.engine.requests import Requests
from qba_gym.envs.episodes import Episodes, Step
from qba_gym.envs.kinds import Routing
from qba_gym.scheduling import ledger as rules
from qba_gym.traffic.source import Source

_KNOWS_ALL = rules.Routing(rules.CALLER, rules.SCRAPE_INTERVAL)
_ARRIVALS_PER_REPLICA, _MOST_ARRIVALS = 2, 32  # in a fork
_SCALE, _MOST_SAVED = 0.1, 2.0


class FleetEpisodes(Episodes):
    simulator: FleetSimulator
    reference: "Shadow | None"

    def __init__(self, kind: Routing, source: Source, count: int, step_limit: int | None) -> None:
        self._scheduler = pair_of(None, source.scenario)[1]
        super().__init__(kind, source.labelled(**labels_of(self._scheduler)), count, step_limit)
        check_scenario(self._scheduler, source.scenario)
        self.simulator = self.fleets_under(_KNOWS_ALL, count)
        self.reference = Shadow(kind.reference, self) if isinstance(kind.reference, Router) else None
        self._before = self.simulator.progress.copy()  # each row's last step

    def fleets_under(self, router: Router | rules.Routing, count: int) -> FleetSimulator:
        source = self.source
        return fleet_for(
            router, self._scheduler, source.scenario, source.episode_length, source.prefixes, count
        )

    def begin(self, row: int, requests: Requests, observation: np.ndarray) -> None:
        check_requests(self._scheduler, self.source.scenario, requests)
        self.simulator.load(row, requests)
        self._before[row] = self.simulator.progress[row]
        self.observe(row, observation)

    def observe(self, row: int, observation: np.ndarray) -> None:
        self.simulator.observe(row, observation[None])

    def step_row(self, row: int, action: int, observation: np.ndarray) -> Step:
        saving = self.reference.saving(self.simulator, row, action) if self.reference else None
        [status], [reward], [elapsed] = self._send(row, [action], observation[None])
        return int(status), float(reward if saving is None else saving), float(elapsed), -float(reward)

    def step_together(
        self,
        indices: np.ndarray,
        observations: np.ndarray,
        rewards: np.ndarray,
        elapsed: np.ndarray,
        statuses: np.ndarray,
    ) -> tuple[bool, int]:
        if not self.are_valid(indices):
            return False, 0
        statuses[:], rewards[:], elapsed[:] = self._send(0, indices[:, 0], observations)
        return True, int(np.count_nonzero(statuses))

    def _send(
        self, first: int, choices: list[int] | np.ndarray, observations: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        rows = slice(first, first + len(choices))
        before, after = self._before[rows], self.simulator.progress[rows]
        before.view(np.uint8)[:] = after.view(np.uint8)  # which is far quicker than field by field
        statuses = self.simulator.send(first, choices)
        self.simulator.observe(first, observations)
        return statuses, before["cost"] - after["cost"], after["now"] - before["now"]

    def action_masks(self) -> np.ndarray:
        return np.ones((self.count, self.simulator.replicas), bool)

    def view(self, row: int) -> FleetView:
        return view_of(self.simulator, row, self._before["finished"][row])

    def events_in(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        return events_of(self.simulator, rows, self._before)


class Shadow:
    """A router's own copy of an env's fleets, which is sent the same requests but keeps its own knowledge."""

    def __init__(self, router: Router, episodes: FleetEpisodes, forks: int = 2) -> None:
        self._router = router
        self._fleets, self._forks = (
            episodes.fleets_under(router, count) for count in (episodes.count, forks)
        )

    def advice(self, leader: FleetSimulator, row: int) -> int:
        self._fleets.follow(leader, row)
        return advice_of(self._router, self._fleets, row)

    def costs(
        self, leader: FleetSimulator, row: int, replicas: Sequence[int] | np.ndarray, arrivals: int
    ) -> np.ndarray:
        """What is yet to be paid after each of these choices, if the router sends so many more requests."""
        self._fleets.follow(leader, row)
        for fork in range(len(replicas)):
            self._forks.fork(self._fleets, row, fork, 1 + arrivals)
        self._forks.send(0, replicas, plays_on=True)
        return self._forks.progress["cost"][: len(replicas)].copy()

    def saving(self, leader: FleetSimulator, row: int, replica: int) -> float:
        """What this choice saves against the router's own, if the router then sends the next few requests."""
        advice, forks = self.advice(leader, row), self._forks
        if replica == advice or leader.is_over(row):
            return 0.0
        arrivals = min(_ARRIVALS_PER_REPLICA * leader.replicas, _MOST_ARRIVALS)
        advised, chosen = self.costs(leader, row, [advice, replica], arrivals).tolist()
        requests = forks.progress["length"].item(0) - leader.progress["finished"].item(row)
        usual = (advised + chosen) / (2 * requests)
        return (
            _MOST_SAVED * float(np.tanh(_SCALE * (advised - chosen) / usual / _MOST_SAVED)) if usual else 0.0
        )
