"""The ids of each prompt's blocks, which show the prefixes that requests share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from qba_gym.workloads.traces.errors import BadCell

_LISTS = pa.large_list(pa.int64())


class Hashes(NamedTuple):
    """Request i has `ids[offsets[i] : offsets[i + 1]]`."""

    offsets: np.ndarray
    ids: np.ndarray
    tokens: int | None  # prompt tokens for each id; None if the format does not say

    @classmethod
    def of(cls, lists: Any, tokens: int | None) -> "Hashes":
        return cls(lists.offsets.to_numpy(), lists.values.to_numpy(), tokens)

    def as_lists(self) -> Any:
        return pa.LargeListArray.from_arrays(self.offsets, self.ids)


def id_lists(cells: Any) -> Any:
    """One list of int64 for each cell, empty where the cell is."""
    if (lists := _cast(cells)) is None:
        row = next((row for row in range(len(cells)) if _cast(cells[row : row + 1]) is None), 0)
        raise BadCell(row, "should be a list of 64-bit whole numbers, in JSON, Parquet or a DataFrame")
    return lists


def gather(parts: Sequence[Any], rows: np.ndarray, tokens: int | None) -> Hashes:
    lists = pa.chunked_array(parts, _LISTS)
    is_in_order = np.array_equal(rows, np.arange(len(lists)))
    return Hashes.of((lists if is_in_order else lists.take(rows)).combine_chunks(), tokens)


def _cast(cells: Any) -> Any:
    if cells.null_count == len(cells):
        cells = pa.nulls(len(cells), _LISTS)
    try:
        lists = pa.chunked_array(cells if isinstance(cells, pa.ChunkedArray) else [cells]).cast(_LISTS)
    except pa.ArrowException:
        return None
    lists = lists.combine_chunks().fill_null(pa.scalar([], _LISTS))
    return None if lists.flatten().null_count else lists
