"""Which rows of a log are requests that its server served, and which of their cells are empty."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qba_gym.workloads.traces import numerals
from qba_gym.workloads.traces.formats import (
    CORE,
)
from qba_gym.workloads.traces.tables import Chunk

_EMPTY = r"^(|none|null|nan|n/?a|-)$"
_NO_ERROR = (
    rf"{_EMPTY}|^(0|2\d\d)([.,]0+)?( ?ok)?$"
    r"|^(ok|false|no|\{\}|\[\]|success(ful)?|succeeded|completed?)$"
)
_FAILED_STATUS = r"^([45]\d\d([.,]0+)?( .*)?|fail(ed|ure)?|error(ed)?)$"
# Rows that never loaded the server that is being studied, by the column and the value that marks them.
_NOT_REQUESTS = {
    ("phase", "^warm.?up$"): "of a warm-up",
    ("operation", "agent|tool|workflow"): "that only sum other calls",
    ("served_from_cache", "^true$"): "that a gateway's cache answered",
}


def requests_in(chunk: Chunk, left_out: Counter[str]) -> Chunk:
    for (role, mark), kind in _NOT_REQUESTS.items():
        if role in chunk.columns:
            is_marked = _matches(chunk.columns.pop(role), mark)
            left_out[kind] += int(is_marked.sum())
            chunk = _keep(chunk, ~is_marked)
    return chunk


def successes_in(chunk: Chunk) -> Chunk:
    if "error" in chunk.columns and (errors := chunk.columns.pop("error")).null_count < len(errors):
        chunk = _keep(chunk, _matches(errors, _NO_ERROR))
    if "status" in chunk.columns:
        chunk = _keep(chunk, ~_matches(chunk.columns.pop("status"), _FAILED_STATUS))
    return chunk


def with_lengths_in(chunk: Chunk, has_other_calls: bool) -> Chunk:
    """In a log of requests alone, a row with just one length stays, so that it is refused as damaged."""
    lengths = [chunk.columns[role] for role in CORE[2 if has_other_calls else 1 :]]
    if all(cells.null_count or not pa.types.is_integer(cells.type) for cells in lengths):
        return _keep(chunk, ~np.all([*map(is_empty, lengths)], axis=0))
    return chunk


def _is_text(cells: Any) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def is_empty(cells: Any) -> np.ndarray:
    if not _is_text(cells):
        return numerals.as_numpy(cells.is_null(nan_is_null=True))
    return _matches(cells, _EMPTY)


def _matches(cells: Any, pattern: str) -> np.ndarray:
    return numerals.as_numpy(pc.match_substring_regex(numerals.as_text(cells), pattern, ignore_case=True))


def filled(cells: Any, filler: Any) -> Any:
    if filler is None or not (empty := is_empty(cells)).any():
        return cells
    if empty.all():
        return pa.repeat(filler, len(cells)) if isinstance(filler, pa.Scalar) else filler
    return pc.if_else(empty, filler.cast(cells.type) if _is_text(cells) else filler, cells)


def _keep(chunk: Chunk, mask: np.ndarray) -> Chunk:
    return Chunk(
        {role: cells.filter(pa.array(mask, pa.bool_())) for role, cells in chunk.columns.items()},
        np.asarray(chunk.places)[mask],
    )
