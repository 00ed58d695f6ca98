"""Quantiles by selection. Sorting, or NumPy's own quantile, would take a third of an episode's time."""

from typing import Any

import numba
import numpy as np

from qba_gym._compile import inlined, kernel


def quantiles(values: np.ndarray, levels: np.ndarray) -> list[float]:
    """Linearly interpolated, at rising `levels`. Reorders `values`, a contiguous float array."""
    found = np.empty(len(levels))
    _quantiles.call(values, levels, found)
    return found.tolist()


@kernel(*[numba.float64[::1]] * 3)
def _quantiles(values: Any, levels: Any, found: Any) -> None:
    placed = 0
    for index in range(len(levels)):
        position = (len(values) - 1) * levels[index]
        rank = int(position)
        above = _place(values, placed, rank)
        placed = rank
        found[index] = values[rank] + (above - values[rank]) * (position - rank)


@inlined
def _place(values: Any, low: int, rank: int) -> float:
    """Quickselect: put the value of this rank in its sorted place. Returns the next one, or it if last."""
    high, above, draw = len(values), np.inf, 1
    while True:
        draw = draw * 48271 % 2147483647
        pivot = values[low + draw % (high - low)]
        smaller = _partition(values, low, high, pivot)
        if rank < smaller:
            high, above = smaller, pivot
        elif smaller > low and high - smaller > 1:
            low = smaller
        else:  # nothing was left of the pivot, so split off its equals
            low = _partition(values, smaller, high, np.nextafter(pivot, np.inf))
            if rank + 1 == low and low < len(values):
                for index in range(low, high):
                    above = min(above, values[index])
                return above
            if rank < low or low == smaller:
                return pivot


@inlined
def _partition(values: Any, low: int, high: int, pivot: float) -> int:
    """Move the smaller values to the front, without a branch to mispredict."""
    border = np.uint64(low)
    for index in range(np.uint64(low), np.uint64(high)):
        value = values[index]
        values[index] = values[border]
        values[border] = value
        border += np.uint64(value < pivot)
    return int(np.int64(border))
