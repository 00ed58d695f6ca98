"""The kernels behind `FleetSimulator`. Only `run` holds the engine, so that a fleet compiles it once."""

import numba
import numpy as np

from qba_gym._compile import Array, array_type, kernel
from qba_gym.engine import clients, loading
from qba_gym.engine.advance import BATCHES_PER_CALL, PAUSED
from qba_gym.engine.fleet.driver import dispatch, to_next_arrival
from qba_gym.engine.fleet.state import Fleets, fleet_in, prompt_of, turn_to
from qba_gym.engine.fork import copy_requests, copy_states
from qba_gym.scheduling import ledger, routing_rules

NO_CHOICE = -1
_UNKNOWN = 2**31 - 1


@kernel(numba.int64, numba.uint64)
def begin(fleets: Fleets, row: int, seed: int) -> None:
    fleet = fleet_in(fleets, row)
    state, config = fleet.state, fleet.sim.config
    clients.open_clients(fleet.clients)
    state.length, state.next_arrival = fleet.clients.state.length, clients.next_due(fleet.clients)
    ledger.open_router(fleet.router, seed)
    for replica in range(len(fleet.due)):
        turn_to(fleet, replica)
        loading.open_simulation(fleet.sim, seed, 0, _UNKNOWN if config.warmup else 0)
        fleet.due[replica] = np.inf


@kernel(numba.int64, array_type("i8"), numba.boolean, array_type("i1"))
def run(fleets: Fleets, first_row: int, choices: Array, plays_on: bool, statuses: Array) -> int:
    """Send each fleet's request where `choices` says, and go on to its next, or by its rule to the end.

    Returns how many of the fleets did not just pause.
    """
    unusual = 0
    for offset in range(len(choices)):
        fleet, choice = fleet_in(fleets, first_row + offset), choices[offset]
        most_work = fleet.state.work + BATCHES_PER_CALL
        while True:
            if choice != NO_CHOICE and fleet.state.is_choosing:
                dispatch(fleet, choice)
            statuses[offset] = to_next_arrival(fleet, most_work)
            if statuses[offset] != PAUSED or not plays_on:
                break
            choice = fleet.state.advice
        unusual += statuses[offset] != PAUSED
    return unusual


@kernel(numba.int64, array_type("f4", 2))
def observe(fleets: Fleets, first_row: int, observations: Array) -> None:
    """Once an episode is over, the request is its last one."""
    for offset in range(len(observations)):
        fleet = fleet_in(fleets, first_row + offset)
        request = fleet.requests[min(fleet.state.routed, fleet.state.length - 1)]
        routing_rules.observe(fleet.router, prompt_of(fleet, request), observations[offset])


@kernel(numba.int64, numba.int64, numba.int64)
def copy_fleet(fleets: Fleets, copies: Fleets, row: int, to: int, arrivals: int) -> None:
    """A fork, to which only so many more requests come. Its cost begins at 0."""
    copies.clients.state[to] = fleets.clients.state[row]
    fleet, copy = fleet_in(fleets, row), fleet_in(copies, to)
    clients.copy_heap(fleet.clients, copy.clients)
    copies.state[to], copies.router.state[to] = fleets.state[row], fleets.router.state[row]
    state = copy.state
    state.length = min(state.routed + arrivals, state.length)
    state.cost, state.rejections = 0.0, 0
    for index in range(state.oldest, state.routed):
        copy.tickets[index] = fleet.tickets[index]
    if state.is_choosing:
        copy.requests[state.routed] = fleet.requests[state.routed]
    for index in range(fleet.router.state.issued + 1):
        copy.router.nodes[index] = fleet.router.nodes[index]
    for bucket in range(len(fleet.router.buckets)):
        copy.router.buckets[bucket] = fleet.router.buckets[bucket]
    for slot in range(len(fleet.sieve)):
        copy.sieve[slot] = fleet.sieve[slot]
    for replica in range(len(fleet.due)):
        copy.heard[replica], copy.due[replica] = fleet.heard[replica], fleet.due[replica]
        copy.router.loads[replica], copy.spans[replica] = fleet.router.loads[replica], fleet.spans[replica]
        copy_states(fleets.sims, fleet.first_row + replica, copies.sims, copy.first_row + replica)
        turn_to(fleet, replica)
        turn_to(copy, replica)
        sim = fleet.sim
        copy_requests(sim, copy.sim, sim.queue.state.setting, sim.traffic.length, arrivals)
        for rank in range(fleet.heard[replica].finished, sim.traffic.finished):
            index = copy.sim.order[rank].finished = sim.order[rank].finished
            copy.sim.requests[index] = sim.requests[index]
