"""Waiting requests in a kinetic tournament, which finds the best of them without a scan.

Each match knows its winner and the earliest time at which that could change, so scores that grow with the
wait need replaying only where they cross. The leaves form a lane for each predicted class, in arrival order.
When a lane runs out, the tournament is drawn again, at a width that suits the queue.
"""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.scheduling.rules import LONG, SHORT, contest, rank_key
from qba_gym.scheduling.state import NOBODY, Queue

_ROOT, _FIRST_LANE = 1, 2
_NARROWEST = 8


@inlined
def enter(queue: Queue, handle: int) -> None:
    """For a request that has just joined its class's list."""
    state, entry = queue.state, queue.entries[handle]
    if state.lane_used[entry.predicted_class] == state.lane_width:
        redraw(queue)
    else:
        _take_leaf(queue, handle)
        _replay_above(queue, entry.leaf)


@inlined
def withdraw(queue: Queue, handle: int) -> None:
    leaf = queue.entries[handle].leaf
    queue.matches[queue.state.tier, leaf].winner = NOBODY
    _replay_above(queue, leaf)


@inlined
def reenter(queue: Queue, handle: int) -> None:
    """For one that has been withdrawn since the last arrival."""
    leaf = queue.entries[handle].leaf
    queue.matches[queue.state.tier, leaf].winner = handle
    _replay_above(queue, leaf)


@rarely_called
def redraw(queue: Queue) -> None:
    state, matches = queue.state, queue.matches[queue.state.tier]
    width = _NARROWEST
    while width < 2 * max(state.waiting[SHORT], state.waiting[LONG]):
        width *= 2
    state.lane_width = width = min(width, len(matches) // 4)
    for leaf in range(2 * width, 4 * width):
        matches[leaf].winner, matches[leaf].expiry = NOBODY, np.inf
    for kind in (SHORT, LONG):
        state.lane_used[kind], handle = 0, state.oldest[kind]
        while handle != NOBODY:
            _take_leaf(queue, handle)
            handle = queue.entries[handle].younger
    for node in range(2 * width - 1, 0, -1):
        _replay(queue, node)


@inlined
def best_ranked(queue: Queue) -> int:
    matches, now = queue.matches[queue.state.tier], queue.state.now
    node = _ROOT
    while matches[_ROOT].expiry < now:
        if matches[2 * node].expiry < now:
            node = 2 * node
        elif matches[2 * node + 1].expiry < now:
            node = 2 * node + 1
        else:
            _replay(queue, node)
            node >>= 1
    return matches[_ROOT].winner


@inlined
def best_in_class(queue: Queue, predicted_class: int) -> int:
    """After `best_ranked`. It is NOBODY if the class is empty."""
    return queue.matches[queue.state.tier, _FIRST_LANE + predicted_class].winner


@inlined
def is_ahead(state: Record, one: Record, other: Record) -> bool:
    return contest(state, other, one)[0] if other.id < one.id else not contest(state, one, other)[0]


@inlined
def lowest_key(queue: Queue, predicted_class: int) -> float:
    """In a class that has waiting requests, under a rule that serves the lowest key."""
    return queue.entries[best_in_class(queue, predicted_class)].rank_key


@inlined
def next_below(queue: Queue, after: int, key: float) -> int:
    """The oldest request under this key that is younger than `after`. Its class must hold one."""
    node = queue.entries[after].leaf
    while node & 1 or not _holds_below(queue, node + 1, key):
        node >>= 1
    node += 1
    while node < 2 * queue.state.lane_width:
        node = 2 * node if _holds_below(queue, 2 * node, key) else 2 * node + 1
    return queue.matches[queue.state.tier, node].winner


@inlined
def _holds_below(queue: Queue, node: int, key: float) -> bool:
    winner = queue.matches[queue.state.tier, node].winner
    return winner != NOBODY and queue.entries[winner].rank_key < key


@inlined
def _take_leaf(queue: Queue, handle: int) -> None:
    state, entry = queue.state, queue.entries[handle]
    kind = entry.predicted_class
    entry.rank_key = rank_key(state, entry)
    entry.leaf = (_FIRST_LANE + kind) * state.lane_width + state.lane_used[kind]
    state.lane_used[kind] += 1
    queue.matches[queue.state.tier, entry.leaf].winner = handle


@rarely_called
def _replay_above(queue: Queue, node: int) -> None:
    while node > _ROOT:
        node >>= 1
        match = queue.matches[queue.state.tier, node]
        winner, expiry = match.winner, match.expiry
        _replay(queue, node)
        if match.winner == winner and match.expiry == expiry:
            break


@inlined
def _replay(queue: Queue, node: int) -> None:
    matches = queue.matches[queue.state.tier]
    left, right, match = matches[2 * node], matches[2 * node + 1], matches[node]
    first, second, expiry = left.winner, right.winner, min(left.expiry, right.expiry)
    if first == NOBODY or second == NOBODY:
        match.winner, match.expiry = max(first, second), expiry
        return
    if node == _ROOT and queue.entries[second].id < queue.entries[first].id:  # where the two lanes meet
        first, second = second, first
    second_is_ahead, until = contest(queue.state, queue.entries[first], queue.entries[second])
    match.winner, match.expiry = second if second_is_ahead else first, min(expiry, until)
