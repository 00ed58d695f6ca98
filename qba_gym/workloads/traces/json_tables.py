"""JSON Lines, and JSON documents: a list of requests, or an object of parallel arrays."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from qba_gym.workloads.traces import streams
from qba_gym.workloads.traces.errors import TraceError
from qba_gym.workloads.traces.formats import find_layout, plain
from qba_gym.workloads.traces.tables import CHUNK_ROWS, Chunk, Table, as_arrow, from_columns, layout_of

COMMENTS = ("#", "//", "```")
_KEYS_WITHIN = 1000  # records
_plain = functools.lru_cache(1024)(plain)


def from_json(path: Path, columns: Mapping[str, str]) -> Table:
    streams.check_limits(path, max_line_bytes=streams.MAX_DOCUMENT_BYTES)
    first, *second = (line.strip() for _, line in itertools.islice(_content_lines(path), 2))
    if second and first.startswith("{") and (first.endswith("}") or second[0].startswith("{")):
        streams.check_limits(path)
        return _from_records(
            lambda: ((number, _parse(line, number)) for number, line in _content_lines(path)), "line", columns
        )

    streams.check_limits(path, streams.MAX_DOCUMENT_BYTES, streams.MAX_DOCUMENT_BYTES)
    with streams.open_text(path) as file:
        document = _parse("".join("\n" if line.lstrip().startswith(COMMENTS) else line for line in file), 1)
    if isinstance(document, dict):
        # pandas writes each column as an object keyed by row.
        arrays = {
            key: list(value.values()) if isinstance(value, dict) else value for key, value in document.items()
        }
        arrays = {key: value for key, value in arrays.items() if isinstance(value, list)}
        if find_layout(list(arrays), columns):
            return _from_arrays(arrays, columns)
        lists = [value for value in arrays.values() if value and isinstance(value[0], dict)]
        document = lists[0] if len(lists) == 1 and not find_layout(list(document), columns) else [document]
    return _from_records(lambda: enumerate(document, 1), "request", columns)


def _content_lines(path: Path) -> Iterator[tuple[int, str]]:
    lines = ((number, line.lstrip("\ufeff")) for number, line in streams.numbered_lines(path))
    return (
        (number, line) for number, line in lines if line.strip() and not line.lstrip().startswith(COMMENTS)
    )


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise TraceError(
            f"line {first_line + error.lineno - 1:,} is not valid JSON ({error.msg}, at character "
            f"{error.colno}); correct or remove it"
        ) from None
    except (RecursionError, ValueError):
        raise TraceError(
            f"line {first_line:,} is nested too deeply, or holds too long a number; remove it"
        ) from None


def _from_arrays(arrays: dict[str, list[Any]], columns: Mapping[str, str]) -> Table:
    header, values = list(arrays), list(arrays.values())
    positions = layout_of(header, columns).positions
    rows = len(values[positions["prompt_tokens"]])

    def column_at(position: int) -> list[Any]:
        if len(values[position]) != rows:
            raise TraceError(
                f"{header[position]} has {len(values[position]):,} entries for {rows:,} requests; "
                "save the result again"
            )
        if position == positions.get("decode_time"):  # a list of gaps for each request
            return [
                sum(gaps)
                if isinstance(gaps, list) and all(isinstance(gap, int | float) for gap in gaps)
                else gaps
                for gaps in values[position]
            ]
        return values[position]

    return from_columns(header, column_at, rows, columns)._replace(place="request")


def _from_records(numbered: Any, place: str, columns: Mapping[str, str]) -> Table:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in numbered():
            if not isinstance(record, dict):
                raise TraceError(f"{place} {number:,} is not a JSON object; each request must be one")
            yield number, record

    spellings = {
        _plain(key): key for _, record in itertools.islice(records(), _KEYS_WITHIN) for key in record
    }
    if not spellings:
        raise TraceError("it holds no requests")
    header = list(spellings.values())
    layout = layout_of(header, columns)

    def chunks(roles: Iterable[str]) -> Iterator[Chunk]:
        keys = {role: _plain(header[layout.positions[role]]) for role in roles}
        by_key = (
            (number, {_plain(key): value for key, value in record.items()}) for number, record in records()
        )
        rows = ((number, *map(record.get, keys.values())) for number, record in by_key)
        while batch := list(itertools.islice(rows, CHUNK_ROWS)):
            numbers, *cells = zip(*batch, strict=True)
            yield Chunk(
                {role: as_arrow(column, role) for role, column in zip(keys, cells, strict=True)}, numbers
            )

    return Table(header, layout, chunks, place)
