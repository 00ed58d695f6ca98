"""The waits of all started requests, in a counted B+ tree: insertion and rank lookup in O(log n).

In a leaf, `key` holds sorted values. In an inner node, `key[j]` separates child j from child j + 1, and
`upto[j]` counts the values under children 0 to j. Padding (infinite keys, repeated totals) lets every
search take the same steps, without branches.
"""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.state import FAN_OUT, Array, Record

_HALF = FAN_OUT // 2
_GROUP = 4


def nodes_needed(values: int) -> int:
    return values // (_HALF - 1) + 8


@inlined
def clear_history(state: Record, nodes: Array) -> None:
    state.history_nodes = 0
    state.history_height = 0
    state.history_root = _new_node(state, nodes)


@inlined
def add_to_history(state: Record, nodes: Array, value: float) -> None:
    """Insert a value, before `state.started` counts it."""
    if nodes[state.history_root].used == FAN_OUT:
        _grow(state, nodes)
    node = nodes[state.history_root]
    for level in range(state.history_height, 0, -1):
        slot = _count_up_to(node.key, value)
        if nodes[node.child[slot]].used == FAN_OUT:
            _split(state, nodes, node, slot, level == 1)
            slot += value >= node.key[slot]
        for j in range(np.uint64(slot), np.uint64(FAN_OUT)):
            node.upto[j] += 1
        node = nodes[node.child[slot]]
    below = -np.inf
    for j in range(FAN_OUT):
        here = node.key[j]
        node.key[j] = min(here, max(below, value))
        below = here
    node.used += 1


@inlined
def history_at(state: Record, nodes: Array, rank: int) -> tuple[float, float]:
    """The value at this rank (0 is the smallest), and the next one in its leaf, or infinity."""
    node = nodes[state.history_root]
    for _ in range(state.history_height):
        slot = _count_up_to(node.upto, np.int32(rank))
        if slot > 0:
            rank -= node.upto[slot - 1]
        node = nodes[node.child[slot]]
    return node.key[rank], node.key[rank + 1] if rank + 1 < FAN_OUT else np.inf


@inlined
def _count_up_to(values: Array, bound: float | np.int32) -> int:
    """For sorted values whose last is above the bound. Two rounds of independent tests beat bisection."""
    first = 0
    for j in range(_GROUP - 1, FAN_OUT - 1, _GROUP):
        first += _GROUP * (values[j] <= bound)
    count = first
    for j in range(_GROUP - 1):
        count += values[first + j] <= bound
    return count


@inlined
def _new_node(state: Record, nodes: Array) -> int:
    node = nodes[state.history_nodes]
    node.used = 0
    for j in range(FAN_OUT):
        node.key[j] = np.inf
    state.history_nodes += 1
    return state.history_nodes - 1


@inlined
def _grow(state: Record, nodes: Array) -> None:
    index = _new_node(state, nodes)
    root = nodes[index]
    root.used = 1
    root.child[0] = state.history_root
    for j in range(FAN_OUT):
        root.upto[j] = state.started
    state.history_root = index
    state.history_height += 1


@inlined
def _split(state: Record, nodes: Array, parent: Record, slot: int, is_leaf: bool) -> None:
    index = _new_node(state, nodes)
    left, right = nodes[parent.child[slot]], nodes[index]
    kept = _HALF if is_leaf else left.upto[_HALF - 1]
    moved = _HALF if is_leaf else left.upto[FAN_OUT - 1] - kept
    separator = left.key[_HALF - 1]
    for j in range(_HALF):
        right.key[j] = left.key[_HALF + j]
        left.key[_HALF + j] = np.inf
    if not is_leaf:
        left.key[_HALF - 1] = np.inf
        for j in range(_HALF):
            right.child[j] = left.child[_HALF + j]
            right.upto[j] = left.upto[_HALF + j] - kept
            right.upto[_HALF + j] = moved
            left.upto[_HALF + j] = kept
    left.used = right.used = _HALF

    for j in range(FAN_OUT - 1, slot, -1):
        parent.key[j] = parent.key[j - 1]
        parent.upto[j] = parent.upto[j - 1]
        parent.child[j] = parent.child[j - 1]
    parent.key[slot] = separator
    parent.upto[slot] -= moved
    parent.child[slot + 1] = index
    parent.used += 1
