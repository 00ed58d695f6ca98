"""Python's handle on a set of simulations: it allocates them, loads workloads and runs them."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from qba_gym._compile import Array, Kernel, array_type, kernel, map_arrays
from qba_gym._errors import InputError
from qba_gym.engine import metrics, paper, server, vllm
from qba_gym.engine.advance import (
    BATCHES_PER_CALL,
    OVER,
    UNFINISHED,
    advance,
)
from qba_gym.engine.clients import deliver_events
from qba_gym.engine.lifecycle import expect_next_arrival
from qba_gym.engine.reach import warn_if_outside
from qba_gym.engine.state import (
    CONFIG,
    EPISODE,
    EVICTION,
    MEASURES,
    NEVER,
    NO_REQUEST,
    ORDER,
    PENDING,
    REQUEST,
    TIMING,
    PlainClients,
    RealClients,
    Sim,
    Stop,
    sim_in,
)
from qba_gym.scenario import Engine, Scenario
from qba_gym.scheduling import state as queues
from qba_gym.scheduling.queue import open_queue
from qba_gym.scheduling.state import Setting
from qba_gym.scheduling.status import Status
from qba_gym.scheduling.waiting import list_waiting
from qba_gym.workloads.prefixes import NO_PREFIXES, Prefixes
from qba_gym.workloads.requests import Requests
from qba_gym.workloads.servable import check_servable

MAX_SIMULATIONS = 16_384
MAX_TOTAL_REQUESTS = 50_000_000

_COLUMN_TYPES = ("f8", "i8", "i8", "?", "?", "f8", "i8", "i8")
_SERVERS = {"paper": paper.allocate, "vllm": vllm.allocate}
_SIMS_TYPES: dict[tuple[type, ...], Any] = {}


class Simulator:
    """`count` simulations of `length` requests each, which begin under `setting`.

    Unless they are `observed`, they keep only what that one rule needs. With `reveals_lengths`, the queue
    is given true response lengths as its predictions.
    """

    def __init__(
        self,
        scenario: Scenario,
        length: int,
        setting: Setting,
        count: int = 1,
        *,
        prefixes: Prefixes = NO_PREFIXES,
        observed: bool = False,
        reveals_lengths: bool = False,
    ) -> None:
        if count * length > MAX_TOTAL_REQUESTS:
            raise InputError(
                f"{count:,} envs of {length:,} requests exceed the limit of {MAX_TOTAL_REQUESTS:,} requests "
                "in memory; use fewer envs or lower workload.requests"
            )
        self.scenario, self.length, self.prefixes = scenario, length, prefixes
        engine = scenario.engine
        allocate = np.zeros if observed else np.empty  # envs get pickled, so they hold no stray memory
        self.sims = sims = Sim(
            _config_of(scenario, prefixes, observed, reveals_lengths),
            RealClients() if scenario._has_real_clients else PlainClients(),
            prefixes.names,
            np.zeros(count, EPISODE),
            allocate((count, length), REQUEST),
            allocate((count, length), ORDER),
            np.zeros((count, length if engine.kv_overflow == "preempt" else 0), EVICTION),
            queues.allocate(
                count, setting, _aging_of(engine, length), length, _terms_of(scenario), observed=observed
            ),
            _SERVERS[engine.server](engine, count, length),
        )
        self._blanks = [
            states[:1].tobytes() for states in (sims.episode, sims.queue.state, sims.server.state)
        ]

    def __setstate__(self, stored: dict[str, Any]) -> None:
        # Kernels write in place, and an unpickled array may be a read-only or shared buffer.
        vars(self).update(stored, sims=map_arrays(np.array, stored["sims"]))

    @property
    def sims_type(self) -> Any:
        """Numba's type for `sims`. Kernels are compiled for each server, aging and kind of client apart."""
        kind = type(self.sims.server), type(self.sims.queue.aging), type(self.sims.clients)
        if kind not in _SIMS_TYPES:
            _SIMS_TYPES[kind] = numba.typeof(self.sims)
        return _SIMS_TYPES[kind]

    @property
    def nbytes(self) -> int:
        """Allocated, of which the queue pages in only what it uses."""
        sizes: list[int] = []
        map_arrays(lambda array: sizes.append(array.nbytes), self.sims)
        return sum(sizes)

    def call(self, function: Kernel, *arguments: Any) -> Any:
        """Call a kernel whose first argument is the simulations."""
        return function.taking(self.sims_type)(self.sims, *arguments)

    def load(self, row: int, requests: Requests) -> None:
        """Begin an episode."""
        check_servable(self.scenario.engine, requests)
        columns = tuple(
            np.ascontiguousarray(() if values is None else values, kind)
            for values, kind in zip(requests[1:-1], _COLUMN_TYPES, strict=True)
        )
        assert {len(values) for values in columns} - {0} == {self.length}, "kernels do not check bounds"
        sims = self.sims
        for states, blank in zip(
            (sims.episode, sims.queue.state, sims.server.state), self._blanks, strict=True
        ):
            states[row : row + 1].view(np.uint8).data[:] = blank
        self.call(_begin, row, requests.seed, self.scenario.workload.concurrency or self.length, columns)

    def run(self, row: int, choose: Callable[[], int] | None = None) -> None:
        """Run to the end. `choose`, if given, names each waiting request to try next, in the rule's place."""
        run, pick = _run.taking(self.sims_type), NO_REQUEST
        while (status := run(self.sims, row, choose is not None, pick)) != OVER:
            pick = choose() if choose and status != UNFINISHED else NO_REQUEST

    def is_over(self, row: int) -> bool:
        return bool(self.sims.episode["finished"][row] == self.length)

    def clock(self, row: int) -> float:
        return self.sims.episode["clock"].item(row)

    def metrics(self, row: int) -> dict[str, float]:
        sims = self.sims
        warn_if_outside(self.scenario.engine, sims.episode[row], sims.requests[row])
        return metrics.measure(sims.config, sims.episode[row], sims.requests[row], self.scenario)

    def evictions(self, row: int) -> np.ndarray:
        """Those that have ended, up to as many as the episode has requests."""
        return self.sims.evictions[row, : self.sims.episode["resumptions"][row]]

    def status(self, row: int) -> Status:
        return self.call(_status, row)

    def waiting(self, row: int) -> np.ndarray:
        """The indices of the requests that have arrived and not started, oldest first."""
        indices = np.empty(sum(self.sims.queue.state["waiting"][row].tolist()), np.int64)
        self.call(_list_waiting, row, indices)
        return indices

    def cached_tokens(self, row: int, indices: np.ndarray) -> np.ndarray:
        """How much of these waiting requests' prompts is in the prefix cache."""
        tokens = np.zeros(len(indices), np.int64)
        if len(self.prefixes.names):
            self.call(_list_cached, row, indices, tokens)
        return tokens

    def unfinished(self, row: int) -> np.ndarray:
        """The indices of the requests that have started and not finished, in their order of admission."""
        episode = self.sims.episode[row]
        indices = np.empty(episode["unfinished"], np.int64)
        self.call(_list_unfinished, row, indices)
        return indices


def _aging_of(engine: Engine, length: int) -> queues.Aging:
    if engine.aging_reference == "queue":
        return queues.CurrentWaits()
    return queues.RecentWaits(min(engine.aging_window, length)) if engine.aging_window else queues.PastWaits()


def _terms_of(scenario: Scenario) -> queues.Terms:
    engine, slo = scenario.engine, scenario.objective.slo
    ttft_limit = (slo and slo.ttft) or np.inf
    return queues.Terms(engine.max_wait or np.inf, ttft_limit, engine._time_per_prompt_token)


def _config_of(scenario: Scenario, prefixes: Prefixes, observed: bool, reveals_lengths: bool) -> np.ndarray:
    engine, objective = scenario.engine, scenario.objective
    values = {name: getattr(engine, name) for name in TIMING} | {
        "tail_weight": (objective.short_tail_weight, objective.long_tail_weight),
        "tail_power": objective.tail_power,
        "measure": MEASURES[objective.measure],
        "slo": [getattr(objective.slo, time, None) or np.inf for time in ("ttft", "tpot", "latency")],
        "warmup": scenario.workload.warmup,
        "timeout": scenario.workload.timeout or np.inf,
        "longest_request": engine._longest_request or NEVER,
        "tokens_per_prefix": prefixes.tokens_per_name,
        "is_observed": observed,
        "reveals_lengths": reveals_lengths,
    }
    config = np.zeros(1, CONFIG)
    config[0] = tuple(values[name] for name in CONFIG.names or ())
    return config


@kernel(
    numba.int64, numba.uint64, numba.int64, numba.types.Tuple([array_type(kind) for kind in _COLUMN_TYPES])
)
def _begin(sims: Sim, row: int, seed: int, clients: int, columns: tuple[Array, ...]) -> None:
    sim = sim_in(sims, row)
    arrival, prompt, response, true_long, predicted_long, predicted_tokens, first_prefix, prefix_tokens = (
        columns
    )
    for index in range(len(sim.requests)):
        request = sim.requests[index]
        request.arrival, request.prompt, request.response = arrival[index], prompt[index], response[index]
        request.true_class, request.predicted_class = true_long[index], predicted_long[index]
        request.predicted_tokens = predicted_tokens[index] if len(predicted_tokens) else np.nan
        request.start = request.first_token = request.finish = np.nan
        request.outcome, request.cached_tokens, request.delay, request.promoted = PENDING, 0, 0.0, False
        request.first_prefix = first_prefix[index] if len(first_prefix) else 0
        request.prefix_tokens = prefix_tokens[index] if len(prefix_tokens) else 0
        if index >= clients:
            request.arrival = np.inf
    sim.episode.sent, sim.episode.next_timeout = min(clients, len(sim.requests)), np.inf
    sim.episode.length, sim.episode.jitter_seed, sim.episode.pick = len(sim.requests), seed, NO_REQUEST
    open_queue(sim.queue)
    server.open_server(sim)
    expect_next_arrival(sim)
    deliver_events(sim)
    sim.episode.step_clock = sim.episode.clock


@kernel(numba.int64, numba.boolean, numba.int64)
def _run(sims: Sim, row: int, for_picks: bool, pick: int) -> int:
    sim = sim_in(sims, row)
    sim.episode.pick = pick
    return advance(sim, Stop(sim.episode.batches + BATCHES_PER_CALL, NEVER, False, for_picks))


@kernel(numba.int64)
def _status(sims: Sim, row: int) -> Status:
    return server.status(sim_in(sims, row))


@kernel(numba.int64, array_type("i8"))
def _list_waiting(sims: Sim, row: int, indices: Array) -> None:
    list_waiting(sim_in(sims, row).queue, indices)


@kernel(numba.int64, array_type("i8"))
def _list_unfinished(sims: Sim, row: int, indices: Array) -> None:
    sim = sim_in(sims, row)
    for position in range(len(indices)):
        indices[position] = server.started_request(sim, position)[0]


@kernel(numba.int64, array_type("i8"), array_type("i8"))
def _list_cached(sims: Sim, row: int, indices: Array, tokens: Array) -> None:
    for position, index in enumerate(indices):
        tokens[position] = server.cached_tokens(sim_in(sims, row), index)
