"""Quantiles of a sample."""

from collections.abc import Iterable

import numpy as np


def quantiles(values: np.ndarray, levels: Iterable[float]) -> list[float]:
    """Linearly interpolated, as by the far slower `np.quantile`. Sorts `values` in place."""
    values.sort()
    found, last = [], len(values) - 1
    for level in levels:
        rank = int(last * level)
        low, high = values.item(rank), values.item(min(rank + 1, last))
        found.append(low + (high - low) * (last * level - rank))
    return found
