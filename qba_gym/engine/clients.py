"""The clients, from which all requests come, to a lone server and to a fleet alike.

A workload is a list of *turns*, which are requests that have yet to be sent. Those whose time is known lie in
a heap. A turn becomes a request, and gets its id, when it is released from there, so ids rise with arrival.
"""

from typing import NamedTuple

import numpy as np

from qba_gym._compile import Array, Record, inlined, record, spliced
from qba_gym.engine.requests import Requests

PENDING, FINISHED, TIMED_OUT, REJECTED = range(4)
OUTCOMES = {FINISHED: "finished", TIMED_OUT: "timed_out", REJECTED: "rejected"}

# The fields are the columns of `Requests`.
TURN = record(
    arrival="f8",
    predicted_tokens="f8",
    prompt_tokens="i4",
    response_tokens="i4",
    first_prefix="u4",
    prefix_tokens="i4",
    priority="i4",
    true_long="u1",
    predicted_long="u1",
    flips="u1",
)
DUE = record(time="f8", turn="i8")
STATE = record(
    row="i4",  # of `turns`, which a fork shares with its origin
    due="i4",  # the size of the heap
    unscheduled="i4",  # the first turn that has not been in it
    is_closed_loop="?",
    shift="f8",  # on every arrival, in an imagined future
)


class Clients(NamedTuple):
    state: Record
    heap: Array
    turns: Array


def allocate(rows: int, length: int, concurrency: int | None) -> Clients:
    """With a length of 0 they send nothing, as for a replica, whose requests come from its router."""
    states = np.zeros(rows, STATE)
    states["row"], states["is_closed_loop"] = np.arange(rows), bool(concurrency)
    heaps = np.zeros((rows, min(concurrency or 1, length)), DUE)
    return Clients(states, heaps, np.zeros((rows, length), TURN))


def write_turns(clients: Clients, row: int, requests: Requests) -> None:
    for name in TURN.names or ():
        column = getattr(requests, name)
        clients.turns[name][row] = (np.nan if name == "predicted_tokens" else 0) if column is None else column


@spliced
def clients_row(clients: Clients, row: int) -> Clients:
    states, heaps, turns = clients
    return Clients(states[row], heaps[row], turns[states[row].row])


@inlined
def open_clients(clients: Clients) -> None:
    """A closed loop begins with a request from each client."""
    state = clients.state
    state.due, state.unscheduled, state.shift = 0, 0, 0.0
    for _ in range(len(clients.heap)):
        _schedule_next(clients, 0.0)


@inlined
def next_due(clients: Clients) -> float:
    return clients.heap[0].time if clients.state.due else np.inf


@inlined
def waits_for_ends(clients: Clients) -> bool:
    """Whether a request that ends may yet bring another."""
    return clients.state.is_closed_loop and clients.state.unscheduled < len(clients.turns)


@inlined
def release(clients: Clients, config: Record, request: Record, id: int) -> None:
    """Fill in a request from the earliest turn."""
    request.arrival, request.turn, request.id = clients.heap[0].time, clients.heap[0].turn, id
    _pop(clients)
    if not clients.state.is_closed_loop:
        _schedule_next(clients, 0.0)
    turn = clients.turns[request.turn]
    request.prompt, request.response, request.priority = (
        turn.prompt_tokens,
        turn.response_tokens,
        turn.priority,
    )
    request.true_class, request.predicted_class, request.flips = (
        turn.true_long,
        turn.predicted_long,
        turn.flips,
    )
    request.predicted_tokens = turn.predicted_tokens
    request.first_prefix, request.prefix_tokens = turn.first_prefix, turn.prefix_tokens
    request.start = request.first_token = request.finish = np.nan
    request.outcome, request.cached_tokens, request.delay, request.promoted = PENDING, 0, 0.0, False
    request.replica = request.tier = 0
    for tier in range(1, config.tiers + 1):
        request.tier = tier if config.priority[tier] == request.priority else request.tier


@inlined
def note_end(clients: Clients, now: float) -> None:
    """A request has left, with any outcome. In a closed loop its client sends the next one."""
    if clients.state.is_closed_loop:
        _schedule_next(clients, now)


@inlined
def skip_turns(clients: Clients, count: int, now: float) -> None:
    """In an open loop, go on as if the last of the next `count` turns had just been sent."""
    state = clients.state
    state.unscheduled, state.due = clients.heap[0].turn + count, 0
    state.shift = now - clients.turns[state.unscheduled - 1].arrival
    _schedule_next(clients, now)


@inlined
def copy_heap(clients: Clients, copy: Clients) -> None:
    for place in range(clients.state.due):
        copy.heap[place] = clients.heap[place]


@inlined
def _schedule_next(clients: Clients, now: float) -> None:
    state, turn = clients.state, clients.state.unscheduled
    if turn < len(clients.turns):
        state.unscheduled += 1
        _push(clients, now if state.is_closed_loop else clients.turns[turn].arrival + state.shift, turn)


@inlined
def _push(clients: Clients, time: float, turn: int) -> None:
    heap, place = clients.heap, clients.state.due
    clients.state.due += 1
    while place and _is_before(time, turn, heap[(place - 1) // 2]):
        heap[place], place = heap[(place - 1) // 2], (place - 1) // 2
    heap[place].time, heap[place].turn = time, turn


@inlined
def _pop(clients: Clients) -> None:
    clients.state.due -= 1
    heap, size, place, child = clients.heap, clients.state.due, 0, 1
    time, turn = heap[size].time, heap[size].turn
    while child < size:
        child += child + 1 < size and _is_before(heap[child + 1].time, heap[child + 1].turn, heap[child])
        if _is_before(time, turn, heap[child]):
            break
        heap[place], place, child = heap[child], child, 2 * child + 1
    heap[place].time, heap[place].turn = time, turn


@inlined
def _is_before(time: float, turn: int, other: Record) -> bool:
    return time < other.time or (time == other.time and turn < other.turn)
