"""Any container of requests as a header and chunks of Arrow columns."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from qba_gym.traffic.traces.errors import TraceError
from qba_gym.traffic.traces.files import check_rows
from qba_gym.traffic.traces.formats import Layout, find_layout, unrecognised

_Run = TypeVar("_Run")

CHUNK_ROWS = 1 << 17
# Benchmarks save the gaps between a request's tokens, or each token's time.
_OF_TOKENS: dict[str, Callable[[Iterable[float]], float]] = {"decode_time": sum, "first_token": min}


class Chunk(NamedTuple):
    columns: dict[str, Any]  # an Arrow array for each role
    places: Sequence[int]  # each row's line or row number


class Table(NamedTuple):
    header: Sequence[Any]
    layout: Layout
    chunks: Callable[[Iterable[str]], Iterable[Chunk]]  # for these roles
    place: str = "row"
    delimiter: str = ","
    settings: Mapping[str, Any] = {}  # of a benchmark's run, by dotted path


def layout_of(header: Sequence[Any], columns: Mapping[str, str]) -> Layout:
    layout = find_layout(header, columns)
    if layout is None:
        raise unrecognised(header, columns)
    return layout


def only_run(runs: Sequence[_Run], number: int | None) -> _Run:
    if number is not None and not 1 <= number <= len(runs):
        raise TraceError(f"it has no run {number}; choose from 1 to {len(runs):,}")
    return runs[(number or 1) - 1]


def as_arrow(values: Any, role: str) -> Any:
    """Values of one type keep it. A mixture becomes text, which the cell parsers sort out."""
    try:
        array = _id_lists(values) if role == "hash_ids" else pa.array(values, from_pandas=True)
        if pa.types.is_list(array.type) and role in _OF_TOKENS:
            return pa.array(
                [_OF_TOKENS[role](map(float, times)) if times else None for times in array.to_pylist()],
                pa.float64(),
            )
        if role == "hash_ids" or not pa.types.is_nested(array.type):
            return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError):
        if role == "hash_ids":
            raise TraceError(
                "its hash_ids should all be lists of 64-bit whole numbers; correct them"
            ) from None
    return pa.array(
        [None if value is None else str(value)[:200].encode(errors="replace") for value in values],
        pa.string(),
    )


def _id_lists(values: Any) -> Any:
    """An id of 2^63 or more is kept as the signed one with the same bits."""
    with contextlib.suppress(OverflowError, pa.ArrowInvalid):
        return pa.array(values, from_pandas=True)

    def signed(ids: Any) -> list[Any]:
        return [each - 2**64 if isinstance(each, int) and 2**63 <= each < 2**64 else each for each in ids]

    return pa.array([signed(ids) if isinstance(ids, list) else ids for ids in values], from_pandas=True)


def from_columns(
    header: Sequence[Any], column_at: Callable[[int], Any], rows: int, columns: Mapping[str, str]
) -> Table:
    """A table that is already in memory."""
    check_rows(rows)
    layout = layout_of(header, columns)

    def chunks(roles: Iterable[str]) -> Iterable[Chunk]:
        yield Chunk(
            {role: as_arrow(column_at(layout.positions[role]), role) for role in roles}, range(1, rows + 1)
        )

    return Table(header, layout, chunks)


def from_frame(frame: Any, columns: Mapping[str, str]) -> Table:
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    table = from_columns(list(frame.columns), lambda position: frame.iloc[:, position], len(frame), columns)
    if not frame.iloc[:, table.layout.positions["prompt_tokens"]].hasnans:
        return table
    # A spreadsheet's empty rows arrive as rows of NaN.
    filled = frame.notna().any(axis=1).to_numpy()
    kept = from_columns(table.header, lambda position: frame.iloc[filled, position], len(frame), columns)
    places = (filled.nonzero()[0] + 1).tolist()
    return kept._replace(chunks=lambda roles: (chunk._replace(places=places) for chunk in kept.chunks(roles)))


def from_parquet(source: Any, columns: Mapping[str, str]) -> Table:
    file = pq.ParquetFile(source)
    check_rows(file.metadata.num_rows)
    header = _flattened(file.schema_arrow.empty_table()).column_names
    layout = layout_of(header, columns)

    def chunks(roles: Iterable[str]) -> Iterable[Chunk]:
        names, first = {role: header[layout.positions[role]] for role in roles}, 1
        with file:
            for batch in file.iter_batches(CHUNK_ROWS, columns=list(set(names.values()))):
                check_rows(first + len(batch) - 1)
                leaves = _flattened(pa.table(batch))
                yield Chunk(
                    {role: as_arrow(leaves[name].combine_chunks(), role) for role, name in names.items()},
                    range(first, first + len(batch)),
                )
                first += len(batch)

    return Table(header, layout, chunks)


def _flattened(table: Any) -> Any:
    """With each field of a struct as a column, named by its dotted path."""
    return _flattened(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table
