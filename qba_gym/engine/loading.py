"""Beginning an episode: its requests as the engine's records, and a server that is empty."""

import numba
import numpy as np

from qba_gym._compile import Array, Record, array_type, inlined
from qba_gym.engine import server
from qba_gym.engine.lifecycle import expect_next_arrival
from qba_gym.engine.state import NO_REQUEST, PENDING, Sim
from qba_gym.scenario import Scenario
from qba_gym.scheduling.queue import open_queue
from qba_gym.workloads.requests import Requests
from qba_gym.workloads.servable import check_servable

_COLUMN_TYPES = ("f8", "i8", "i8", "?", "?", "f8", "i8", "i8", "u1", "i8")
# The types of what `episode_of` returns.
EPISODE = numba.uint64, numba.int64, numba.types.Tuple([array_type(kind) for kind in _COLUMN_TYPES])


def episode_of(requests: Requests, scenario: Scenario, length: int) -> tuple[int, int, tuple[Array, ...]]:
    """Its seed, its clients and its columns, of which an absent one is empty."""
    check_servable(scenario.engine, requests)
    columns = tuple(
        np.ascontiguousarray(() if values is None else values, kind)
        for values, kind in zip(requests[1:-1], _COLUMN_TYPES, strict=True)
    )
    assert {len(values) for values in columns} - {0} == {length}, "kernels do not check bounds"
    return requests.seed, min(scenario.workload.concurrency or length, length), columns


@inlined
def fill_requests(config: Record, requests: Array, clients: int, columns: tuple[Array, ...]) -> None:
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
    for index in range(len(requests)):
        request = requests[index]
        request.arrival, request.prompt, request.response = arrival[index], prompt[index], response[index]
        request.true_class, request.predicted_class = true_long[index], predicted_long[index]
        request.predicted_tokens = predicted_tokens[index] if len(predicted_tokens) else np.nan
        request.start = request.first_token = request.finish = np.nan
        request.outcome, request.cached_tokens, request.delay, request.promoted = PENDING, 0, 0.0, False
        request.first_prefix = first_prefix[index] if len(first_prefix) else 0
        request.prefix_tokens = prefix_tokens[index] if len(prefix_tokens) else 0
        request.id, request.replica = index, 0
        request.flips = flips[index] if len(flips) else 0
        request.priority, request.tier = priority[index] if len(priority) else 0, 0
        for tier in range(1, config.tiers + 1):
            request.tier = tier if config.priority[tier] == request.priority else request.tier
        if index >= clients:
            request.arrival = np.inf


@inlined
def open_simulation(sim: Sim, seed: int, length: int, sent: int, warmup: int) -> None:
    """After its states have been made blank."""
    traffic = sim.traffic
    traffic.length, traffic.sent, traffic.warmup, traffic.next_timeout = length, sent, warmup, np.inf
    sim.replica.jitter_seed, sim.replica.pick = seed, NO_REQUEST
    open_queue(sim.queue)
    server.open_server(sim)
    expect_next_arrival(sim)
