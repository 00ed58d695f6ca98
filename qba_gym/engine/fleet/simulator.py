"""Python's handle on a set of fleets, as `Simulator` is on lone servers."""

import pickle
import zlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from qba_gym._checks import InputError
from qba_gym._compile import Kernel, map_arrays
from qba_gym.engine import clients, metrics
from qba_gym.engine.advance import OVER, UNFINISHED
from qba_gym.engine.fleet import driver, kernels, pages
from qba_gym.engine.fleet.kernels import NO_CHOICE
from qba_gym.engine.fleet.state import HEARD, STATE, TICKET, Fleets
from qba_gym.engine.loading import (
    MAX_SIMULATIONS,
    MAX_TOTAL_REQUESTS,
    allocate,
    blanks_of,
    load_turns,
    make_blank,
)
from qba_gym.engine.metrics import warn_if_outside
from qba_gym.engine.requests import Prefixes, Requests
from qba_gym.engine.simulator import History
from qba_gym.engine.state import REQUEST
from qba_gym.engine.vllm_server.state import MAX_TOTAL_BLOCKS
from qba_gym.scenario import Scenario, limits_of
from qba_gym.scheduling import ledger as routers
from qba_gym.scheduling.ledger import Routing
from qba_gym.scheduling.rules import Setting

_TOTALS = ("batches", "warmup_batches", "charged_tokens", "overflows", "promotions", "preemptions")
_FLEETS_TYPES: dict[type, Any] = {}


def _blocks_of(scenario: Scenario) -> int:
    engine = scenario.engine
    return engine.kv_capacity // (engine.block_size or 1) if engine.prefix_caching else 1


def most_servers(scenario: Scenario) -> int:
    """That can be simulated at once."""
    return min(MAX_SIMULATIONS, MAX_TOTAL_BLOCKS // _blocks_of(scenario))


def room_for(replicas: int, length: int) -> int:
    """The requests that a fleet has records for."""
    return length if replicas == 1 else pages.PAGE * (replicas + pages.pages_for(replicas, length))


def check_size(scenario: Scenario, length: int, count: int = 1) -> None:
    replicas = scenario.fleet.replicas
    fewer = f"use fewer {'envs' if count > 1 else 'replicas'}"
    room = room_for(replicas, length)
    for each, limit, things, remedy in (
        (replicas, MAX_SIMULATIONS, "replicas", fewer),
        (room, MAX_TOTAL_REQUESTS, "requests", f"{fewer}, or " * (count > 1) + "lower workload.requests"),
        (
            replicas * _blocks_of(scenario),
            MAX_TOTAL_BLOCKS,
            "cached blocks",
            f"{fewer}, or lower engine.kv_capacity",
        ),
    ):
        if count * each > limit:
            fleets = f"{count:,} envs of " * (count > 1) + f"{replicas} replicas"
            raise InputError(
                f"{fleets} need room for {count * each:,} {things}, and the limit is {limit:,}; {remedy}"
            )


class FleetSimulator:
    """`count` fleets of up to `length` requests, whose routers go by `routing` and replicas by `setting`."""

    def __init__(
        self,
        scenario: Scenario,
        length: int,
        routing: Routing,
        setting: Setting,
        count: int = 1,
        *,
        prefixes: Prefixes,
        reveals_lengths: bool = False,
    ) -> None:
        check_size(scenario, length, count)
        self.scenario, self.length, self.count = scenario, length, count
        self.replicas = replicas = scenario.fleet.replicas
        self.loaded: list[Requests | None] = [None] * count
        rows = count * replicas
        router = routers.allocate(
            count, routing, _terms_of(scenario, prefixes), replicas, len(prefixes.names)
        )
        slots = driver.slots_for(replicas, len(prefixes.names)) if router.state["hears_caches"][0] else 0
        sims = allocate(
            scenario, rows, pages.PAGE, setting, prefixes, reveals_lengths=reveals_lengths, are_replicas=True
        )
        self.fleets = Fleets(
            np.zeros(count, STATE),
            clients.allocate(count, length, scenario.workload),
            np.zeros((count, length), REQUEST),
            np.zeros((count, length), TICKET),
            np.zeros((count, replicas), HEARD),
            np.zeros((count, replicas)),
            np.zeros((count, slots), np.uint64),
            router,
            np.zeros((count, replicas), pages.SPAN),
            pages.allocate(sims, count, pages.pages_for(replicas, length)),
            sims,
        )
        self._blanks, self._blank_router = blanks_of(self.fleets.sims), self.fleets.router.state[:1].copy()

    def __getstate__(self) -> dict[str, Any]:
        # Most of a fleet's room is unused, and so all zeros.
        return vars(self) | {"fleets": zlib.compress(pickle.dumps(self.fleets), level=1)}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        # Kernels write in place, and an unpickled array may be a read-only or shared buffer.
        fleets = pickle.loads(zlib.decompress(stored["fleets"]))
        vars(self).update(stored, fleets=map_arrays(np.array, fleets))

    def _call(self, function: Kernel, *arguments: Any) -> Any:
        return function.taking(self._type)(self.fleets, *arguments)

    @property
    def _type(self) -> Any:
        kind = type(self.fleets.sims.server)
        if kind not in _FLEETS_TYPES:
            _FLEETS_TYPES[kind] = numba.typeof(self.fleets)
        return _FLEETS_TYPES[kind]

    def load(self, row: int, requests: Requests) -> None:
        """Begin an episode, as far as its first arrival."""
        load_turns(self.fleets.clients, row, requests, self.scenario.engine)
        if requests.runs is not None:
            self._make_room(int(requests.runs.sum()))
        elif requests.prefix_tokens is not None:
            self._make_room(
                int(requests.prefix_tokens.sum() / requests.prefixes.tokens_per_name) + self.length
            )
        fleets = self.fleets
        make_blank(fleets.sims, self._blanks, row * self.replicas, self.replicas)
        for records in (fleets.state, fleets.heard, fleets.sieve, fleets.router.loads, fleets.spans):
            records[row : row + 1].view(np.uint8).fill(0)
        fleets.state["aging_window"][row] = self.scenario.engine.aging_window or 0
        fleets.router.state[row], self.loaded[row] = self._blank_router[0], requests
        self._call(kernels.begin, row, requests.seed)
        self.send(row, [NO_CHOICE])

    def _make_room(self, names: int) -> None:
        self.fleets = self.fleets._replace(router=routers.with_room(self.fleets.router, names))

    def send(self, first_row: int, choices: Any, *, plays_on: bool = False) -> np.ndarray:
        """Give some rows' requests to these replicas, which must exist. Returns each row's status.

        They run to their next arrivals, or with `plays_on` to the end, under the router's own rule.
        """
        choices = np.ascontiguousarray(choices, np.int64)
        statuses = np.empty(len(choices), np.int8)
        if self._call(kernels.run, first_row, choices, plays_on, statuses):
            for offset in np.flatnonzero(statuses == UNFINISHED).tolist():
                own = statuses[offset : offset + 1]
                while own[0] == UNFINISHED:
                    self._call(kernels.run, first_row + offset, np.array([NO_CHOICE]), plays_on, own)
        return statuses

    def run(self, row: int, choose: Callable[[], int] | None = None) -> None:
        """Run to the end. `choose`, if given, names each request's replica, in the rule's place."""
        while self.send(row, [choose() if choose else NO_CHOICE], plays_on=not choose)[0] != OVER:
            pass

    def follow(self, leader: "FleetSimulator", row: int) -> None:
        """Come to where another's row stands, by the same dispatches, with this router's knowledge."""
        requests = leader.loaded[row]
        assert requests is not None
        if self.loaded[row] is not requests or self.routed(row) > leader.routed(row):
            self.load(row, requests)
        sent = leader.requests(row)[self.routed(row) : leader.routed(row)]
        for replica in sent["replica"][sent["role"] != clients.LOST].tolist():
            self.send(row, [replica])

    def fork(self, source: "FleetSimulator", row: int, to: int, arrivals: int) -> None:
        """Make a row carry on from one of a like simulator, for so many more arrivals, to give a cost."""
        self._make_room(source.fleets.router.nodes.shape[1])
        shared = clients.sharing_turns(self.fleets.clients, source.fleets.clients)
        self.fleets = self.fleets._replace(clients=shared)
        kernels.copy_fleet.taking(self._type, self._type)(source.fleets, self.fleets, row, to, arrivals)

    def observe(self, first_row: int, observations: np.ndarray) -> None:
        self._call(kernels.observe, first_row, observations)

    @property
    def progress(self) -> np.ndarray:
        """The STATE records, which give each row's time, cost and rule's choice."""
        return self.fleets.state

    @property
    def sessions(self) -> list[Requests | None]:
        return self.loaded if self.scenario.workload.sessions else [None] * self.count

    def routed(self, row: int) -> int:
        return self.fleets.state["routed"].item(row)

    def is_over(self, row: int) -> bool:
        return bool(self.fleets.state["finished"][row] == self.fleets.state["length"][row])

    def loads(self, row: int) -> np.ndarray:
        """The router's LOAD records."""
        return self.fleets.router.loads[row]

    def requests(self, row: int) -> np.ndarray:
        """The REQUEST records, which have their times once the router has heard of their ends."""
        return self.fleets.requests[row, : self.fleets.clients.state["length"][row]]

    def finished(self, row: int, since: int) -> np.ndarray:
        """The indices of the requests that have left after the first so many."""
        return self.fleets.tickets["finished"][row, since : self.fleets.state["finished"][row]]

    def metrics(self, row: int) -> dict[str, float]:
        self.warn_if_outside_fit(row)
        totals = self._totals(row, only_measured=True)
        config, requests = self.fleets.sims.config, self.requests(row)
        return metrics.measure(config, totals, requests, self.scenario, self.sessions[row])

    def warn_if_outside_fit(self, row: int) -> None:
        warn_if_outside(self.scenario.engine, self._totals(row, only_measured=False), self.requests(row))

    def history(self, row: int) -> History:
        sims, pool, parts, is_whole = self.fleets.sims, self.fleets.pool, [], True
        for replica, span in enumerate(self.fleets.spans[row], row * self.replicas):
            requests, preemptions = sims.requests[replica], sims.preemptions[replica]
            if span["pages"]:
                requests = pool.requests[row, span["first"] * len(requests) :]
                preemptions = pool.preemptions[row, span["first"] * len(preemptions) :]
            own = preemptions[: sims.traffic["logged"][replica]].copy()
            own["request"] = requests["id"][own["request"]]
            parts.append(own)
            is_whole &= len(own) == sims.traffic["resumptions"][replica]
        timeout = self.scenario.workload.timeout
        return History(self.requests(row), np.concatenate(parts), is_whole, timeout, sims.config)

    def _totals(self, row: int, only_measured: bool) -> Any:
        """The replicas' REPLICA records as one. Those sent nothing after the warm-up are not measured."""
        own, sims = slice(row * self.replicas, (row + 1) * self.replicas), self.fleets.sims
        replicas = sims.replica[own]
        if only_measured:
            replicas = replicas[sims.traffic["warmup"][own] < sims.traffic["length"][own]]
        return {name: replicas[name].sum() for name in _TOTALS} | {"kv_peak": replicas["kv_peak"].max()}


def _terms_of(scenario: Scenario, prefixes: Prefixes) -> routers.Terms:
    engine, limits, slo = scenario.engine, limits_of(scenario.engine), scenario.objective.slo
    times = engine.base_time, limits.time_per_prompt_token, engine.time_per_kv_token
    runs = prefixes.tokens_per_name, len(prefixes.ends) > 0
    return routers.Terms(limits.kv, *times, (slo and slo.ttft) or np.inf, *runs)
