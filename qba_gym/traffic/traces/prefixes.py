"""A radix tree of prompts' ids, which keeps a prefix once however many prompts begin with it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(slots=True, eq=False)
class Prefix:
    """`length` ids, of which the last are `tail` and the others are its parent's. By default, a root."""

    length: int = 0
    tail: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    parent: "Prefix | None" = None
    children: dict[int, "Prefix"] = field(default_factory=dict)  # by the first id of their tails
    owner: Any = None

    def add(self, ids: np.ndarray) -> "Prefix":
        """The node of these ids, which begin with this prefix."""
        node = self
        while len(rest := ids[node.length :]):
            first = int(rest[0])
            if (child := node.children.get(first)) is None:
                child = Prefix(len(ids), rest.copy(), node)
            elif (common := common_length(child.tail, rest)) < len(child.tail):
                fork = Prefix(node.length + common, child.tail[:common], node)
                child.tail, child.parent = child.tail[common:], fork
                fork.children[int(child.tail[0])] = child
                child = fork
            node.children[first] = child
            node = child
        return node

    def claim(self, owner: Any) -> "Prefix":
        """Returns the longest part that was claimed before, or the root. Add every prompt first."""
        node = self
        while node.parent and node.owner is None:
            node.owner, node = owner, node.parent
        return node
