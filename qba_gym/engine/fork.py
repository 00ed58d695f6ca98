"""Copies of a running simulation, in time that follows the requests in the system and not the episode."""

import numpy as np

from qba_gym._compile import Record, inlined
from qba_gym.engine import server
from qba_gym.engine.clients import copy_heap
from qba_gym.engine.lifecycle import expect_next_arrival
from qba_gym.engine.state import Sim, sim_in
from qba_gym.scheduling import aging, queue, tiers
from qba_gym.scheduling.rules import LONG, SHORT
from qba_gym.scheduling.state import NOBODY


@inlined
def fork(sims: Sim, row: int, copies: Sim, to: int, setting: Record, length: int) -> None:
    """Make row `to` of `copies` carry on from here under `setting`, with only the first `length` requests.

    Requests keep their indices and handles, and those that have finished are left out. So the copy gives
    costs and times, but neither metrics nor observations.
    """
    copy_states(sims, row, copies, to)
    copy_requests(sim_in(sims, row), sim_in(copies, to), setting, length, 0)


@inlined
def copy_states(sims: Sim, row: int, copies: Sim, to: int) -> None:
    copies.clients.state[to] = sims.clients.state[row]
    copies.traffic[to], copies.replica[to] = sims.traffic[row], sims.replica[row]
    copies.queue.state[to] = sims.queue.state[row]
    server.copy_server(sims, row, copies, to)


@inlined
def copy_requests(sim: Sim, copy: Sim, setting: Record, length: int, more: int) -> None:
    """After `copy_states`. A router may yet send the copy `more` requests."""
    copy_heap(sim.clients, copy.clients)
    traffic, state = copy.traffic, copy.queue.state
    traffic.length = max(length, traffic.arrived)

    if traffic.next_timeout < np.inf:  # the time-outs look at every recent request, finished or not
        for index in range(traffic.expiring, traffic.arrived):
            copy.requests[index] = sim.requests[index]
    for position in range(sim.replica.unfinished):
        copy.server.active[position] = sim.server.active[position]
        _copy_request(sim, copy, server.started_request(sim, position)[0])
    if len(sim.queue.extras):
        copy.queue.extras[0] = sim.queue.extras[0]
    for place in range(len(sim.queue.matches)):  # one for each tier, or just one
        for kind in (SHORT, LONG):
            handle = tiers.oldest_in(sim.queue, place, kind)
            while handle != NOBODY:
                _copy_request(sim, copy, sim.queue.entries[handle].id)
                handle = sim.queue.entries[handle].younger
    for index in range(traffic.arrived, 0 if len(sim.clients.turns) else traffic.length):  # a router's
        copy.requests[index] = sim.requests[index]
    expect_next_arrival(copy)

    copy.queue.entries[NOBODY] = sim.queue.entries[NOBODY]
    state.free = NOBODY  # the chain runs through entries that were not copied
    state.advisers = 0  # the sample is copied only around the rule's own quantile
    queue.change_rule(copy.queue, setting)
    aging.copy_sample(sim.queue, copy.queue, traffic.length + more - traffic.started)


@inlined
def _copy_request(sim: Sim, copy: Sim, index: int) -> None:
    handle = sim.requests[index].handle
    copy.requests[index], copy.queue.entries[handle] = sim.requests[index], sim.queue.entries[handle]
    if copy.config.reveals_lengths:
        copy.queue.entries[handle].predicted_tokens = sim.requests[index].response
