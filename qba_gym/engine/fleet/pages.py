"""Room for a replica's requests, which grows with those that it is sent and not with the fleet's.

A replica is allocated as a simulation of one page of requests. When that is full, it moves to twice as many
consecutive pages of its fleet's pool. Arrays for n pages, end to end, are enough for n times the requests.
"""

from typing import NamedTuple

import numpy as np

from qba_gym._compile import Array, Record, inlined, rebind, record, spliced
from qba_gym.engine.state import Sim

PAGE = 256  # requests
SPAN = record(first="i8", pages="i8")  # of the pool; a replica that has none is still in its own arrays


class Pool(NamedTuple):
    """For each array of a simulation that grows with its requests, many pages of it."""

    requests: Array
    order: Array
    preemptions: Array
    active: Array
    entries: Array
    nodes: Array
    recent_waits: Array
    matches: Array


def pages_for(replicas: int, length: int) -> int:
    """A replica has moved through fewer than four times the pages that it fills, however they are routed."""
    return 4 * (length + replicas) // PAGE


def allocate(sims: Sim, count: int, pages: int) -> Pool:
    queue, rows = sims.queue, len(sims.traffic)
    own = [sims.requests, sims.order, sims.preemptions, sims.server.active]
    own += [queue.entries, queue.nodes, queue.recent_waits, queue.matches]
    return Pool(*(np.zeros((count, pages * array.size // rows), array.dtype) for array in own))


@inlined
def point_at(sim: Sim, own: Sim, pool: Pool, span: Record, aging_window: int) -> None:
    """Give `sim` the arrays that a replica now uses. `own` is the replica as it was allocated."""
    rebind(sim, "requests", _in_use(own.requests, pool.requests, span))
    rebind(sim, "order", _in_use(own.order, pool.order, span))
    rebind(sim, "preemptions", _in_use(own.preemptions, pool.preemptions, span))
    rebind(sim.server, "active", _in_use(own.server.active, pool.active, span))
    queue, matches = own.queue, own.queue.matches
    rebind(sim.queue, "entries", _in_use(queue.entries, pool.entries, span))
    rebind(sim.queue, "nodes", _in_use(queue.nodes, pool.nodes, span))
    rebind(sim.queue, "recent_waits", _in_use(queue.recent_waits, pool.recent_waits, span)[:aging_window])
    if span.pages and matches.size:
        matches = _pages_of(pool.matches, matches.size, span).reshape(len(matches), -1)
    rebind(sim.queue, "matches", matches)


@spliced
def _in_use(own: Array, pool: Array, span: Record) -> Array:
    return _pages_of(pool, len(own), span) if span.pages else own


@spliced
def _pages_of(pool: Array, per_page: int, span: Record) -> Array:
    return pool[span.first * per_page : (span.first + span.pages) * per_page]


@inlined
def is_full(sim: Sim) -> bool:
    """The last record is kept spare, for a request that the router is only asking about."""
    return sim.traffic.length + 1 == len(sim.requests)


@inlined
def move_in(sim: Sim, old: Sim) -> None:
    """Fill a replica's new arrays from those that it had."""
    _copy(old.requests, sim.requests)
    _copy(old.order, sim.order)
    _copy(old.preemptions, sim.preemptions)
    _copy(old.server.active, sim.server.active)
    queue, state = sim.queue, sim.queue.state
    _copy(old.queue.entries[: state.issued + 1], queue.entries)
    _copy(old.queue.nodes[: state.sample.issued], queue.nodes)
    _copy(old.queue.recent_waits, queue.recent_waits)
    for place in range(len(queue.matches)):
        width = state.lane_width if place == state.tier else queue.extras[0].tiers[place].lane_width
        _copy(old.queue.matches[place, : 4 * width], queue.matches[place])


@inlined
def _copy(source: Array, to: Array) -> None:
    for index in range(len(source)):
        to[index] = source[index]
