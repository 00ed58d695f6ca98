"""The kernels behind `Simulator`."""

import numba
import numpy as np

from qba_gym._compile import Array, array_type, kernel
from qba_gym.engine import server
from qba_gym.engine.advance import BATCHES_PER_CALL, advance
from qba_gym.engine.lifecycle import expect_next_arrival
from qba_gym.engine.state import NEVER, NO_REQUEST, PENDING, Sim, Stop, sim_in
from qba_gym.scheduling import adviser, waiting
from qba_gym.scheduling.queue import open_queue
from qba_gym.scheduling.status import Status

COLUMN_TYPES = ("f8", "i8", "i8", "?", "?", "f8", "i8", "i8", "u1", "i8")


@kernel(
    numba.int64, numba.uint64, numba.int64, numba.types.Tuple([array_type(kind) for kind in COLUMN_TYPES])
)
def begin(sims: Sim, row: int, seed: int, clients: int, columns: tuple[Array, ...]) -> None:
    sim = sim_in(sims, row)
    (
        arrival,
        prompt,
        response,
        true_long,
        predicted_long,
        predicted_tokens,
        first_prefix,
        prefix_tokens,
        flips,
        priority,
    ) = columns
    for index in range(len(sim.requests)):
        request = sim.requests[index]
        request.arrival, request.prompt, request.response = arrival[index], prompt[index], response[index]
        request.true_class, request.predicted_class = true_long[index], predicted_long[index]
        request.predicted_tokens = predicted_tokens[index] if len(predicted_tokens) else np.nan
        request.start = request.first_token = request.finish = np.nan
        request.outcome, request.cached_tokens, request.delay, request.promoted = PENDING, 0, 0.0, False
        request.first_prefix = first_prefix[index] if len(first_prefix) else 0
        request.prefix_tokens = prefix_tokens[index] if len(prefix_tokens) else 0
        request.flips = flips[index] if len(flips) else 0
        request.priority, request.tier = priority[index] if len(priority) else 0, 0
        for tier in range(1, sim.config.tiers + 1):
            request.tier = tier if sim.config.priority[tier] == request.priority else request.tier
        if index >= clients:
            request.arrival = np.inf
    sim.traffic.sent, sim.traffic.next_timeout = min(clients, len(sim.requests)), np.inf
    sim.traffic.length, sim.replica.jitter_seed, sim.replica.pick = len(sim.requests), seed, NO_REQUEST
    open_queue(sim.queue)
    server.open_server(sim)
    expect_next_arrival(sim)


@kernel(numba.int64, numba.boolean, numba.int64)
def run(sims: Sim, row: int, for_picks: bool, pick: int) -> int:
    sim = sim_in(sims, row)
    sim.replica.pick = pick
    return advance(sim, Stop(sim.replica.batches + BATCHES_PER_CALL, NEVER, False, for_picks))


@kernel(numba.int64)
def status(sims: Sim, row: int) -> Status:
    return server.status(sim_in(sims, row))


@kernel(numba.int64, array_type("i8"))
def list_waiting(sims: Sim, row: int, indices: Array) -> None:
    waiting.list_waiting(sim_in(sims, row).queue, indices)


@kernel(numba.int64, array_type("i8"))
def list_unfinished(sims: Sim, row: int, indices: Array) -> None:
    sim = sim_in(sims, row)
    for position in range(len(indices)):
        indices[position] = server.started_request(sim, position)[0]


@kernel(numba.int64, array_type("i8"), array_type("i8"))
def list_cached(sims: Sim, row: int, indices: Array, tokens: Array) -> None:
    for position, index in enumerate(indices):
        tokens[position] = server.cached_tokens(sim_in(sims, row), index)


@kernel(numba.int64, numba.int64, numba.int64, numba.float64)
def advised_class(sims: Sim, row: int, rule: int, k: int, gamma: float) -> int:
    return adviser.advised_class(sim_in(sims, row).queue, rule, k, gamma)
