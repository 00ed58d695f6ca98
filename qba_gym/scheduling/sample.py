"""A sample of numbers in a counted B+ tree: insertion, removal and lookup by rank in O(log n).

In a leaf, `key` holds sorted values. In an inner node, `key[j]` lies between the values under child j and
those under child j + 1, and `upto[j]` counts the values under children 0 to j. Padding (infinite keys,
repeated totals) lets every search take the same steps, without branches.
"""

import numpy as np

from qba_gym._compile import Array, Record, inlined, rarely_called, record

_FAN_OUT = 32
_HALF, _FEWEST = _FAN_OUT // 2, _FAN_OUT // 4
_GROUP = 4
_ABSENT = -1  # a child that a partial copy left out, or the end of the chain of free nodes

TREE = record(count="i4", root="i4", height="i4", issued="i4", free="i4")
NODE = record(used="i8", upto=("i4", _FAN_OUT), child=("i4", _FAN_OUT), key=("f8", _FAN_OUT))


def nodes_needed(values: int, removes: bool) -> int:
    return values // ((_FEWEST if removes else _HALF) - 1) + 16


@inlined
def clear(tree: Record, nodes: Array) -> None:
    tree.count = tree.height = tree.issued = 0
    tree.free = _ABSENT
    tree.root = _new_node(tree, nodes)


@inlined
def insert(tree: Record, nodes: Array, value: float) -> None:
    if nodes[tree.root].used == _FAN_OUT:
        _grow(tree, nodes)
    tree.count += 1
    node = nodes[tree.root]
    for level in range(tree.height, 0, -1):
        j = _count_up_to(node.key, value)
        if node.child[j] != _ABSENT and nodes[np.uint32(node.child[j])].used == _FAN_OUT:
            _split(tree, nodes, node, j, level == 1)
            j += value >= node.key[j]
        _count_under(node, j, 1)
        if node.child[j] == _ABSENT:
            return
        node = nodes[np.uint32(node.child[j])]
    below = -np.inf
    for j in range(_FAN_OUT):
        here = node.key[j]
        node.key[j] = min(here, max(below, value))
        below = here
    node.used += 1


@rarely_called
def remove(tree: Record, nodes: Array, value: float) -> None:
    """Remove one copy of a value that the sample holds."""
    rank = _count_below(tree, nodes, value)
    tree.count -= 1
    node = nodes[tree.root]
    for level in range(tree.height, 0, -1):
        j = _child_with(node, rank)
        if nodes[node.child[j]].used <= _FEWEST:
            _refill(tree, nodes, node, min(j, node.used - 2), level == 1)
            j = _child_with(node, rank)
        rank -= _counted_before(node, j)
        _count_under(node, j, -1)
        node = nodes[node.child[j]]
    _move(node, rank + 1, node, rank, node.used - rank - 1)
    node.used -= 1
    node.key[node.used] = np.inf
    if tree.height > 0 and nodes[tree.root].used == 1:
        only_child = nodes[tree.root].child[0]
        _free_node(tree, nodes, tree.root)
        tree.root, tree.height = only_child, tree.height - 1


@inlined
def values_from(tree: Record, nodes: Array, rank: int) -> tuple[float, float]:
    """The value at this rank (0 is the smallest), and the next one if it shares the leaf, or infinity."""
    node = nodes[np.uint32(tree.root)]
    for _ in range(tree.height):
        j = _child_with(node, rank)
        rank -= _counted_before(node, j)
        node = nodes[np.uint32(node.child[j])]
    following = node.key[np.uint64(min(rank + 1, _FAN_OUT - 1))]
    return node.key[np.uint64(rank)], following if rank + 1 < _FAN_OUT else np.inf


@inlined
def copy_ranks(tree: Record, nodes: Array, copy: Record, copies: Array, low: int, high: int) -> None:
    """Copy the nodes that hold the ranks `low` to `high`. Values outside them are only counted."""
    copies[0] = nodes[tree.root]
    copy.count, copy.root, copy.height, copy.issued, copy.free = tree.count, 0, tree.height, 1, _ABSENT
    first_node = first_rank = 0
    for _ in range(tree.height):
        level, rank = range(first_node, copy.issued), first_rank
        first_node = copy.issued
        for index in level:
            node = copies[index]
            for j in range(node.used):
                begins = rank + _counted_before(node, j)
                if begins > high or rank + node.upto[j] <= low:
                    node.child[j] = _ABSENT
                    continue
                if copy.issued == first_node:
                    first_rank = begins
                copies[copy.issued] = nodes[node.child[j]]
                node.child[j] = copy.issued
                copy.issued += 1
            rank += node.upto[_FAN_OUT - 1]


@inlined
def _count_up_to(values: Array, bound: float) -> int:
    """For sorted values whose last is above the bound. Two rounds of independent tests beat bisection."""
    first = 0
    for j in range(_GROUP - 1, _FAN_OUT - 1, _GROUP):
        first += _GROUP * (values[j] <= bound)
    count = first
    for j in range(_GROUP - 1):
        count += values[first + j] <= bound
    return count


@inlined
def _child_with(node: Record, rank: int) -> int:
    count = np.int32(0)
    for j in range(_FAN_OUT):
        count = np.int32(count + (node.upto[j] <= np.int32(rank)))
    return int(count)


@inlined
def _count_below(tree: Record, nodes: Array, value: float) -> int:
    node, count, bound = nodes[tree.root], 0, np.nextafter(value, -np.inf)
    for _ in range(tree.height):
        j = _count_up_to(node.key, bound)
        count += _counted_before(node, j)
        node = nodes[node.child[j]]
    return count + _count_up_to(node.key, bound) + (node.key[_FAN_OUT - 1] <= bound)


@inlined
def _counted_before(node: Record, j: int) -> int:
    return node.upto[np.uint64(max(j - 1, 0))] * (j > 0)


@inlined
def _count_under(node: Record, j: int, change: int) -> None:
    for later in range(_FAN_OUT):  # every entry, so that it compiles to vector instructions
        node.upto[later] += np.int32(change * (later >= j))


@inlined
def _new_node(tree: Record, nodes: Array) -> int:
    index = tree.free
    if index == _ABSENT:
        index = tree.issued
        tree.issued += 1
    else:
        tree.free = nodes[index].child[0]
    _seal(nodes[index], 0, True)
    return index


@inlined
def _free_node(tree: Record, nodes: Array, index: int) -> None:
    nodes[index].child[0], tree.free = tree.free, index


@rarely_called
def _grow(tree: Record, nodes: Array) -> None:
    index = _new_node(tree, nodes)
    nodes[index].child[0], nodes[index].upto[0] = tree.root, tree.count
    _seal(nodes[index], 1, False)
    tree.root, tree.height = index, tree.height + 1


@rarely_called
def _split(tree: Record, nodes: Array, parent: Record, j: int, is_leaf: bool) -> None:
    """Give child j an empty right neighbour, and half of its entries."""
    _move(parent, j, parent, j + 1, parent.used - j)
    parent.used += 1
    parent.child[j + 1] = _new_node(tree, nodes)
    _share(nodes, parent, j, _HALF, is_leaf)


@inlined
def _refill(tree: Record, nodes: Array, parent: Record, j: int, is_leaf: bool) -> None:
    """Merge children j and j + 1 if they fit in one node, or else even them out."""
    both = nodes[parent.child[j]].used + nodes[parent.child[j + 1]].used
    _share(nodes, parent, j, both if both <= _FAN_OUT else both // 2, is_leaf)
    if both <= _FAN_OUT:
        _free_node(tree, nodes, parent.child[j + 1])
        parent.child[j + 1] = parent.child[j]
        _move(parent, j + 1, parent, j, parent.used - j - 1)
        parent.used -= 1
        parent.key[parent.used] = np.inf


@rarely_called
def _share(nodes: Array, parent: Record, j: int, kept: int, is_leaf: bool) -> None:
    """Move entries between children j and j + 1, so that the first has `kept`."""
    left, right = nodes[parent.child[j]], nodes[parent.child[j + 1]]
    both, moved = left.used + right.used, left.used - kept
    if not is_leaf:
        for node in (left, right):
            for entry in range(node.used - 1, 0, -1):
                node.upto[entry] -= node.upto[entry - 1]
    _move(right, 0, left, left.used, -moved)  # a negative count moves nothing
    _move(right, max(-moved, 0), right, max(moved, 0), right.used + min(moved, 0))
    _move(left, kept, right, 0, moved)
    parent.key[j] = left.key[kept - 1]
    parent.upto[j] = _counted_before(parent, j) + _seal(left, kept, is_leaf)
    _seal(right, both - kept, is_leaf)


@rarely_called
def _move(source: Record, first: int, target: Record, to: int, count: int) -> None:
    j, step = (count - 1, -1) if to > first else (0, 1)  # the ranges may overlap
    while 0 <= j < count:
        target.key[to + j] = source.key[first + j]
        target.upto[to + j] = source.upto[first + j]
        target.child[to + j] = source.child[first + j]
        j += step


@rarely_called
def _seal(node: Record, used: int, is_leaf: bool) -> int:
    """Pad a node, and add up an inner one's counts by child. Returns the number of values under it."""
    node.used = used
    total = 0
    for j in range(_FAN_OUT):
        if j < used:
            total += 1 if is_leaf else node.upto[j]
        else:
            node.key[j] = np.inf
        node.upto[j] = total
    return total
