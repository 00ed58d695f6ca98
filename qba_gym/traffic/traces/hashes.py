"""The ids of each prompt's blocks, which show the prefixes that requests share."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from qba_gym.traffic.traces.errors import BadCell

_LISTS = pa.large_list(pa.int64())
_SAMPLE, _NEARLY_ALL, _MANY = 100_000, 0.95, 0.5
_FOLLOWS, _ABOUT = 0.98, 1.3  # a correlation, and a ratio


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


def gather(lists: Any, rows: np.ndarray, tokens: int | None) -> Hashes:
    is_in_order = np.array_equal(rows, np.arange(len(lists)))
    return Hashes.of(lists if is_in_order else lists.take(rows), tokens)


def tokens_per_id(lists: Any, prompts: np.ndarray, usual: int | None) -> int | None:
    """The format's usual size of a block, unless the number of ids in each prompt shows another."""
    counts = lists.value_lengths().to_numpy()
    prompts, counts = prompts[counts > 0][:_SAMPLE], counts[counts > 0][:_SAMPLE]

    def explains(size: int) -> bool:
        return bool((abs(counts - prompts / size) < 1).sum() >= _NEARLY_ALL * len(counts))

    if usual and explains(usual):
        return usual
    sizes = [size for size in (2**power for power in range(17)) if explains(size)]
    is_too_fine = usual is not None and has_too_many(counts, prompts, usual)
    # Few ids may also name only the start of each prompt, but then their number does not follow its length.
    if len(sizes) == 1 and (is_too_fine or len(np.unique(counts)) > 2):
        return sizes[0]
    follows_length = len(np.unique(counts)) > 2 and pd.Series(counts).corr(pd.Series(prompts)) > _FOLLOWS
    is_other = follows_length and usual and not 1 / _ABOUT < prompts.sum() / counts.sum() / usual < _ABOUT
    return None if is_too_fine or is_other else usual


def has_too_many(counts: np.ndarray, prompts: np.ndarray, size: int) -> bool:
    """Whether most prompts have twice as many ids as blocks. A few more may be those of a response."""
    return bool((counts >= 2 * np.ceil(prompts / size)).mean() > _MANY)


def _cast(cells: Any) -> Any:
    if cells.null_count == len(cells):
        cells = pa.nulls(len(cells), _LISTS)
    lists = pa.chunked_array(cells if isinstance(cells, pa.ChunkedArray) else [cells])
    try:
        lists = lists.cast(_LISTS)
    except pa.ArrowException:
        try:  # an id of 2^63 or more is kept as the signed one with the same bits
            lists = lists.cast(pa.large_list(pa.uint64())).cast(_LISTS, safe=False)
        except pa.ArrowException:
            return None
    lists = lists.combine_chunks().fill_null(pa.scalar([], _LISTS))
    return None if lists.flatten().null_count else lists
