"""Which rows of a log are requests, and what it counts apart or twice."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qba_gym.traffic.traces.cells import as_numpy, as_text
from qba_gym.traffic.traces.formats import CACHED, CORE, plain
from qba_gym.traffic.traces.tables import Chunk, Table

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
        return as_numpy(cells.is_null(nan_is_null=True))
    return _matches(cells, _EMPTY)


def _matches(cells: Any, pattern: str) -> np.ndarray:
    return as_numpy(pc.match_substring_regex(as_text(cells), pattern, ignore_case=True))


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


_UNIQUE_ID = 16  # characters, from which an id is taken to be the same request's in any file
_COUNTED_APART = re.compile(r"\w*inputtoken(s|count) .*cache(read|write|creation\w*)inputtoken.*")


def add_cached(table: Table, columns: dict[str, np.ndarray], notes: list[str]) -> None:
    """Anthropic's and Bedrock's input tokens leave out the cached ones. Most others' include them."""
    if not (parts := [columns.pop(role) for role in CACHED if role in columns]):
        return
    positions = table.layout.positions
    names = " ".join(plain(table.header[positions[role]]) for role in (CORE[1], *CACHED) if role in positions)
    is_apart = _COUNTED_APART.fullmatch(names) and "genai" not in names and "total" not in names
    if not is_apart and (larger := np.count_nonzero(sum(parts) > columns["prompt_tokens"])):
        notes.append(
            f"added its cached tokens to the prompts, since they are more than the prompt in {larger:,} rows"
        )
    if is_apart or larger:
        columns["prompt_tokens"] += sum(parts)


def copied_files(
    columns: dict[str, np.ndarray], files: Sequence[tuple[int, str]], notes: list[str]
) -> np.ndarray:
    """Which rows are in a file that holds just the requests of an earlier one."""
    is_copy, first_with = np.zeros(len(columns["prompt_tokens"]), bool), dict[bytes, str]()
    ends, copies = [*(first for first, _ in files[1:]), len(is_copy)], []
    for (first, name), end in zip(files, ends, strict=True) if len(files) > 1 else ():
        content = b"".join(
            hashlib.sha256(columns[role][first:end].data).digest() for role in CORE if role in columns
        )
        if end > first and first_with.setdefault(content, name) != name:
            is_copy[first:end] = True
            copies.append(f"{name}which repeats {first_with[content].removesuffix(', ')}")
    if copies:
        notes.append(
            f"skipped {copies[0]}" + f", and {len(copies) - 1:,} more such files" * (len(copies) > 1)
        )
    return is_copy


def exported_twice(
    columns: dict[str, np.ndarray], files: Sequence[tuple[int, str]], is_copy: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Which rows an earlier file has too, as when exports of one log overlap. Times must be absolute."""
    arrival, starts = columns["arrival"], [first for first, _ in files]
    rows = pd.DataFrame({role: columns[role] for role in CORE}, copy=False)

    def repeats_among(some: np.ndarray) -> np.ndarray:
        own, file = rows[some], np.searchsorted(starts, np.flatnonzero(some), "right")
        return own.assign(count=own.groupby([*CORE, file]).cumcount()).duplicated().to_numpy()

    beginnings = np.minimum.reduceat(arrival, sorted({first for first in starts if first < len(arrival)}))
    is_repeat = np.zeros_like(is_copy)
    if repeats_among(np.isin(arrival, beginnings) & ~is_copy).any():  # which is quick, and seldom so
        is_repeat[~is_copy] = repeats_among(~is_copy)
        notes.append(f"skipped {is_repeat.sum():,} rows that another of its files has too")
    return is_repeat


def repeated_rows(
    columns: dict[str, np.ndarray], files: Sequence[tuple[int, str]], is_copy: np.ndarray
) -> np.ndarray:
    """Which rows have an earlier one's id and prompt. That gets the first time and the whole response."""
    ids = pd.Series(columns.pop("id", ()), dtype=str)
    if len(ids) != len(is_copy) or ids.is_unique:
        return np.zeros_like(is_copy)
    file = np.searchsorted([first for first, _ in files], np.arange(len(ids)), "right")
    stretch = (
        ids != ids.shift()
    ).cumsum() + file  # a short id may be used again, so it joins only neighbours
    alone = np.where((ids == "") | is_copy, -1 - np.arange(len(ids)), stretch * (ids.str.len() < _UNIQUE_ID))
    merged = {"response_tokens": "max", **({"arrival": "min"} if "arrival" in columns else {})}
    groups = pd.DataFrame({role: columns[role] for role in merged}).groupby(
        [ids, alone, columns["prompt_tokens"]]
    )
    for role, how in merged.items():
        columns[role] = groups[role].transform(how).to_numpy().copy()
    return groups.cumcount().to_numpy() > 0
