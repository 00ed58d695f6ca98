"""The clients, from which all requests come, to a lone server and to a fleet alike.

A workload is a list of *turns*, which are requests that have yet to be sent. Those whose time is known lie in
a heap. A turn becomes a request, and gets its id, when it is released from there, so ids rise with arrival.
Turns form *sessions*, in which each waits for earlier ones. Without links, each is a session of its own.
"""

from typing import NamedTuple

import numpy as np

from qba_gym._compile import Array, Record, inlined, rarely_called, record, spliced
from qba_gym.engine.requests import Requests
from qba_gym.scenario import Workload

PENDING, FINISHED, TIMED_OUT, REJECTED = range(4)
OUTCOMES = {FINISHED: "finished", TIMED_OUT: "timed_out", REJECTED: "rejected"}
# A request's role in its session. A lost one waited for a turn that did not finish, and is never sent.
OPENS, FOLLOWS, LOST = range(3)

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
_NO_TURN = 0  # the first one waits for none
LINK = record(
    think="f8",
    follower="i4",  # the first turn that is sent its think time after this one ends
    sibling="i4",  # the next that waits for the same as this one
    joins="i4",  # a turn that also waits for this one, with no think time
    awaited="i4",  # the events that this one waits for
    runs="i4",
    # Of its session.
    session="i4",
    opener="i4",
    size="i4",
    last_turns="i4",  # for which no other waits
)
# The array's far end holds the turns, and as ~opener the sessions, that still wait for `missing` events.
DUE = record(time="f8", turn="i4", missing="i4", is_lost="?")
STATE = record(
    row="i4",  # of `turns` and `links`, which a fork shares with its origin
    length="i4",
    due="i4",  # the size of the heap
    parked="i4",
    unscheduled="i4",  # the first session's opener that has not been in it
    slots="i4",  # for sessions in flight, or 0 for no limit
    ended="i4",
    is_closed_loop="?",
    is_capped="?",  # a session that is due may have to wait for a slot
    shift="f8",  # on every arrival, in an imagined future
)


class Clients(NamedTuple):
    state: Record
    heap: Array
    ends: Array  # a ring of the times at which sessions ended, in a closed loop with a cap
    turns: Array
    links: Array


def allocate(rows: int, length: int, workload: Workload, cap: float = np.inf) -> Clients:
    """With a length of 0 they send nothing, as for a replica, whose requests come from its router."""
    states, clients = np.zeros(rows, STATE), min(workload.concurrency or np.inf, length + 1)
    is_capped, linked = cap < clients, length * workload.sessions
    slots = int(min(cap, clients, length)) if workload.concurrency or is_capped else 0
    states["row"], states["slots"] = np.arange(rows) if length else 0, slots
    states["is_closed_loop"], states["is_capped"] = bool(workload.concurrency), is_capped
    return Clients(
        states,
        np.zeros((rows, linked or min(slots or 1, length)), DUE),
        np.zeros((rows, int(clients) + 1 if workload.concurrency and is_capped else 0)),
        np.zeros((rows, length), TURN),
        np.zeros((rows, linked), LINK),
    )


def sharing_turns(clients: Clients, origin: Clients) -> Clients:
    return clients._replace(turns=origin.turns, links=origin.links)


def write_turns(clients: Clients, row: int, requests: Requests) -> None:
    clients.state["length"][row] = length = len(requests.arrival)
    for name in TURN.names or ():
        column, unset = getattr(requests, name), np.nan if name == "predicted_tokens" else 0
        clients.turns[name][row, :length] = unset if column is None else column
    if clients.links.size:
        clients.links[row, :length] = _links_of(requests)


def _links_of(requests: Requests) -> np.ndarray:
    turn, after, joins = requests.turn, requests.after, requests.joins
    assert turn is not None and after is not None and joins is not None  # noqa: PT018
    count = len(turn)
    links, rows, session = np.zeros(count, LINK), np.arange(count), np.cumsum(turn == 0) - 1
    links["think"], links["runs"] = requests.think, 0 if requests.runs is None else requests.runs
    links["session"], links["opener"], links["size"] = session, rows - turn, np.bincount(session)[session]

    waits_for = np.where(after > 0, rows - after, count + session)  # a turn, or its session's start
    order = np.argsort(waits_for, kind="stable")
    is_like_next = np.diff(waits_for[order]) == 0
    links["sibling"][order[:-1]] = np.where(is_like_next, order[1:], _NO_TURN)
    eldest = order[np.append(True, ~is_like_next) & (after[order] > 0)]
    links["follower"][waits_for[eldest]] = eldest
    links["joins"] = np.where(joins > 0, rows + joins, _NO_TURN)
    links["awaited"] = 1 + np.bincount(links["joins"][joins > 0], minlength=count)
    is_last = (links["follower"] == _NO_TURN) & (joins == 0)
    links["last_turns"] = np.bincount(session, is_last)[session]
    return links


@spliced
def clients_row(clients: Clients, row: int) -> Clients:
    states, heaps, ends, turns, links = clients
    return Clients(states[row], heaps[row], ends[row], turns[states[row].row], links[states[row].row])


@inlined
def open_clients(clients: Clients) -> None:
    """A closed loop begins with a session from each client."""
    state = clients.state
    state.due = state.parked = state.unscheduled = state.ended = 0
    state.shift = 0.0
    for _ in range(max(state.slots, 1)):
        _schedule_session(clients, 0.0)


@inlined
def next_due(clients: Clients) -> float:
    return clients.heap[0].time if clients.state.due else np.inf


@inlined
def waits_for_ends(clients: Clients) -> bool:
    """Whether a request that ends may yet bring another."""
    state = clients.state
    return len(clients.links) > 0 or (state.slots > 0 and state.unscheduled < state.length)


@inlined
def release(clients: Clients, config: Record, request: Record, id: int) -> None:
    """Fill in a request from the earliest turn."""
    request.arrival, request.turn, request.id = clients.heap[0].time, clients.heap[0].turn, id
    request.role = LOST if clients.heap[0].is_lost else OPENS
    _pop(clients)
    if len(clients.links):
        _release_linked(clients, request)
    if request.role == OPENS and clients.state.slots == 0:
        _schedule_session(clients, 0.0)
    turn = clients.turns[request.turn]
    name_prompt(clients, request.turn, request)
    request.response = turn.response_tokens
    request.true_class, request.predicted_class = turn.true_long, turn.predicted_long
    request.predicted_tokens, request.flips, request.priority = (
        turn.predicted_tokens,
        turn.flips,
        turn.priority,
    )
    request.start = request.first_token = request.finish = np.nan
    request.outcome, request.cached_tokens, request.delay, request.promoted = PENDING, 0, 0.0, False
    request.replica = request.tier = 0
    for tier in range(1, config.tiers + 1):
        request.tier = tier if config.priority[tier] == request.priority else request.tier


@inlined
def name_prompt(clients: Clients, index: int, request: Record) -> None:
    """Fill in what the prefix cache reads of a request, from this turn."""
    turn = clients.turns[index]
    request.prompt, request.first_prefix, request.prefix_tokens = (
        turn.prompt_tokens,
        turn.first_prefix,
        turn.prefix_tokens,
    )
    request.runs = clients.links[index].runs if len(clients.links) else 0


@inlined
def note_end(clients: Clients, request: Record, now: float) -> None:
    """It has left, with any outcome. If that ends its session, the slot goes to the next."""
    if len(clients.links) == 0 or _end_linked(clients, request, now):
        if len(clients.ends):
            clients.ends[clients.state.ended % len(clients.ends)] = now
            clients.state.ended += 1
        if clients.state.slots:
            _schedule_session(clients, now)


@inlined
def skip_turns(clients: Clients, count: int, now: float) -> None:
    """If none waits for ends, go on as if the last of the next `count` turns had just been sent."""
    state = clients.state
    state.unscheduled, state.due = clients.heap[0].turn + count, 0
    state.shift = now - clients.turns[state.unscheduled - 1].arrival
    _schedule_session(clients, now)


@inlined
def copy_heap(clients: Clients, copy: Clients) -> None:
    for place in range(clients.state.due):
        copy.heap[place] = clients.heap[place]
    for place in range(len(clients.heap) - clients.state.parked, len(clients.heap)):
        copy.heap[place] = clients.heap[place]


@inlined
def _schedule_session(clients: Clients, now: float) -> None:
    state, turn = clients.state, clients.state.unscheduled
    if turn < state.length:
        state.unscheduled += clients.links[turn].size if len(clients.links) else 1
        due = clients.turns[turn].arrival + state.shift
        _push(clients, now if state.is_closed_loop or (state.is_capped and due < now) else due, turn, False)


@rarely_called
def _release_linked(clients: Clients, request: Record) -> None:
    state, link = clients.state, clients.links[request.turn]
    if request.turn != link.opener:
        request.role = max(request.role, FOLLOWS)
        return
    _offer_siblings(clients, link.sibling, request.arrival, False)
    if state.is_capped:  # its client has waited for the slot since it sent the request
        earlier = link.session - (len(clients.ends) - 1)
        if not state.is_closed_loop:
            request.arrival = clients.turns[request.turn].arrival
        else:
            request.arrival = clients.ends[earlier % len(clients.ends)] if earlier >= 0 else 0.0


@rarely_called
def _end_linked(clients: Clients, request: Record, now: float) -> bool:
    """Returns whether its session has ended."""
    link, is_lost = clients.links[request.turn], request.outcome != FINISHED
    _offer_siblings(clients, link.follower, now, is_lost)
    if link.joins != _NO_TURN:
        _offer(clients, link.joins, now, is_lost)
    is_last = link.follower == _NO_TURN and link.joins == _NO_TURN
    return is_last and _gather(clients, ~link.opener, link.last_turns, now, False)[0]


@rarely_called
def _offer_siblings(clients: Clients, turn: int, now: float, is_lost: bool) -> None:
    while turn != _NO_TURN:
        _offer(clients, turn, now if is_lost else now + clients.links[turn].think, is_lost)
        turn = clients.links[turn].sibling


@rarely_called
def _offer(clients: Clients, turn: int, time: float, is_lost: bool) -> None:
    is_ready, time, is_lost = _gather(clients, turn, clients.links[turn].awaited, time, is_lost)
    if is_ready:
        _push(clients, time, turn, is_lost)


@rarely_called
def _gather(clients: Clients, key: int, awaited: int, time: float, is_lost: bool) -> tuple[bool, float, bool]:
    """Count one of the awaited events. Returns whether it is the last, their latest time and any loss."""
    if awaited == 1:
        return True, time, is_lost
    heap, state = clients.heap, clients.state
    place = first = len(heap) - state.parked
    while place < len(heap) and heap[place].turn != key:
        place += 1
    if place == len(heap):
        place, state.parked = first - 1, state.parked + 1
        heap[place].turn, heap[place].missing, heap[place].time, heap[place].is_lost = (
            key,
            awaited,
            time,
            False,
        )
    entry = heap[place]
    time, is_lost, missing = max(entry.time, time), entry.is_lost or is_lost, entry.missing - 1
    entry.time, entry.is_lost, entry.missing = time, is_lost, missing
    if missing == 0:
        heap[place] = heap[first]
        state.parked -= 1
    return missing == 0, time, is_lost


@inlined
def _push(clients: Clients, time: float, turn: int, is_lost: bool) -> None:
    heap, place = clients.heap, clients.state.due
    clients.state.due += 1
    while place and _is_before(time, turn, heap[(place - 1) // 2]):
        heap[place], place = heap[(place - 1) // 2], (place - 1) // 2
    heap[place].time, heap[place].turn, heap[place].is_lost = time, turn, is_lost


@inlined
def _pop(clients: Clients) -> None:
    clients.state.due -= 1
    heap, size, place, child = clients.heap, clients.state.due, 0, 1
    while child < size:
        child += child + 1 < size and _is_before(heap[child + 1].time, heap[child + 1].turn, heap[child])
        if _is_before(heap[size].time, heap[size].turn, heap[child]):
            break
        heap[place], place, child = heap[child], child, 2 * child + 1
    heap[place] = heap[size]


@inlined
def _is_before(time: float, turn: int, other: Record) -> bool:
    return time < other.time or (time == other.time and turn < other.turn)
