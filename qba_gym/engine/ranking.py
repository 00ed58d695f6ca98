"""Waiting requests in a kinetic tournament, which finds the best of them without a scan.

Each match knows its winner and the earliest time at which that could change, so scores that grow
with the wait need replaying only where they cross. Leaves hold the predicted-short requests in
arrival order, then the predicted-long ones.
"""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.state import HIGHEST_WAIT_PER_SIZE, NOBODY, SHORT, Sim

_ROOT = 1
_EARLY = 1e-9  # replay a match just before its scores cross, so that rounding cannot hide the crossing


@inlined
def set_leaf(sim: Sim, leaf: int, index: int) -> None:
    """Enter a request at its leaf, or empty the leaf with NOBODY."""
    node = len(sim.matches) // 2 + leaf
    sim.matches[node].winner = index
    while node > _ROOT:
        node >>= 1
        match = sim.matches[node]
        winner, expiry = match.winner, match.expiry
        _replay(sim, node)
        if match.winner == winner and match.expiry == expiry:
            break


@inlined
def best_ranked(sim: Sim) -> int:
    matches, now = sim.matches, sim.state.clock
    node = _ROOT
    while matches[_ROOT].expiry < now:
        if matches[2 * node].expiry < now:
            node = 2 * node
        elif matches[2 * node + 1].expiry < now:
            node = 2 * node + 1
        else:
            _replay(sim, node)
            node >>= 1
    return matches[_ROOT].winner


@inlined
def next_smaller(sim: Sim, after: int, size: float) -> int:
    """The oldest request under this size that is younger than `after`. Its class must hold one."""
    matches = sim.matches
    first_leaf = len(matches) // 2
    node = first_leaf + sim.requests[after].leaf
    while node & 1 or not _holds_smaller(sim, node + 1, size):
        node >>= 1
    node += 1
    while node < first_leaf:
        node = 2 * node if _holds_smaller(sim, 2 * node, size) else 2 * node + 1
    return matches[node].winner


@inlined
def smallest_in_class(sim: Sim, predicted_class: int) -> int:
    state, first_leaf = sim.state, len(sim.matches) // 2
    low = first_leaf + (0 if predicted_class == SHORT else state.first_long_leaf)
    high = first_leaf + (state.first_long_leaf if predicted_class == SHORT else state.size)
    best = NOBODY
    while low < high:
        if low & 1:
            best = _winner(sim, best, sim.matches[low].winner)
        if high & 1:
            best = _winner(sim, best, sim.matches[high - 1].winner)
        low, high = (low + 1) >> 1, high >> 1
    return best


@inlined
def _holds_smaller(sim: Sim, node: int, size: float) -> bool:
    winner = sim.matches[node].winner
    return winner != NOBODY and sim.requests[winner].size < size


@inlined
def _winner(sim: Sim, one: int, other: int) -> int:
    """The higher score wins, and the older request at a tie."""
    first, second = min(one, other), max(one, other)
    if first == NOBODY:
        return second
    older, younger = sim.requests[first], sim.requests[second]
    if sim.state.rule == HIGHEST_WAIT_PER_SIZE:
        now = sim.state.clock
        overtaken = (now - younger.arrival) / younger.size > (now - older.arrival) / older.size
    else:
        overtaken = younger.size < older.size
    return second if overtaken else first


@inlined
def _replay(sim: Sim, node: int) -> None:
    left, right, match = sim.matches[2 * node], sim.matches[2 * node + 1], sim.matches[node]
    match.winner = _winner(sim, left.winner, right.winner)
    crossing = np.inf
    challenger = max(left.winner, right.winner)
    if sim.state.rule == HIGHEST_WAIT_PER_SIZE and challenger != match.winner:
        older, younger = sim.requests[match.winner], sim.requests[challenger]
        if younger.size < older.size:
            catch_up = (younger.arrival - older.arrival) * younger.size / (older.size - younger.size)
            crossing = max((younger.arrival + catch_up) * (1 - _EARLY), sim.state.clock)
    match.expiry = min(crossing, left.expiry, right.expiry)
