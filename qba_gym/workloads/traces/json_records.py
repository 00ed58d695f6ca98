"""JSON objects as rows: their values by dotted path, and the requests that lie in lists inside them."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from qba_gym.workloads.traces.errors import NoRequestsError, TraceError
from qba_gym.workloads.traces.formats import could_matter, find_layout, plain, unrecognised
from qba_gym.workloads.traces.tables import CHUNK_ROWS, Chunk, Table, as_arrow

Records = Callable[[], Iterable[tuple[int, Any]]]  # each with its line or number, from the start each time

WHOLE = "document"  # as a place: its requests are counted, since they share one
_SAMPLE = 1000  # records, in which every key is noted and lists are looked for
_DEPTH, _MOST_LISTS = 4, 8
_SCOPE = "hash_id_scope"
_SPAN_FAILED = (2, "STATUS_CODE_ERROR")


def from_records(numbered: Records, place: str, columns: Mapping[str, str], origin: str) -> Table:
    """The records themselves are the requests, or else the first lists inside them that could be.

    `origin` tells this file from others.
    """
    headers: list[list[str]] = []
    routes: list[tuple[str, ...]] = [()]
    for route in routes:  # which grows

        def records(route: tuple[str, ...] = route) -> Iterator[tuple[int, dict[str, Any]]]:
            for number, record in numbered():
                if not isinstance(record, dict):
                    raise TraceError(f"{place} {number:,} is not a JSON object; each request must be one")
                inside = _along(record, route, f"{origin} {number if route else 0}", columns.get("arrival"))
                for count, each in enumerate(inside, 1):
                    yield count if place == WHOLE else number, each

        headers.append(_header_of(records(), columns))
        sample = [record for _, record in itertools.islice(records(), _SAMPLE)]
        inner = dict.fromkeys(key for record in sample for key in _lists_in(record))
        layout = find_layout(headers[-1], columns)
        if layout and not any(_has_timed_requests(sample, key, columns) for key in inner):
            return Table(
                headers[-1],
                layout,
                _chunker(records, headers[-1], layout.positions),
                place.replace(WHOLE, "request"),
            )
        if "subrequests" in map(plain, headers[-1]):  # which wait for each other
            raise unrecognised(headers[-1], columns)
        if layout:  # these records are totals
            inner = {key: None for key in inner if _has_timed_requests(sample, key, columns)}
        routes += [(*route, key) for key in inner][: _MOST_LISTS - len(routes)]
    if not headers[0]:
        raise NoRequestsError("it holds no requests")
    raise unrecognised(max(headers, key=len), columns)


def _has_timed_requests(records: Iterable[dict[str, Any]], key: str, columns: Mapping[str, str]) -> bool:
    inside = (each for record in records for each in _along(record, (key,), "", None))
    layout = find_layout(_header_of(itertools.islice(enumerate(inside), _SAMPLE), columns), columns)
    return layout is not None and "arrival" in layout.positions


def flat(record: dict[str, Any], depth: int = _DEPTH) -> dict[str, Any]:
    return {plain(key): value for key, value in (_paths(record, "", depth) if depth else record.items())}


def _paths(record: dict[str, Any], prefix: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """Every value by its dotted path. Outer ones come last, so that they win where two spell alike."""
    for key, value in record.items():
        if depth and isinstance(value, dict):
            yield from _paths(value, f"{prefix}{key}.", depth - 1)
    yield from ((prefix + key, value) for key, value in record.items())


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _lists_in(record: dict[str, Any]) -> list[str]:
    return [key for key, value in _paths(record) if _are_objects(value)]


def _along(
    record: dict[str, Any], route: tuple[str, ...], origin: str, time: str | None
) -> Iterator[dict[str, Any]]:
    """`origin` names the record, or a request's conversation. Those inside inherit its scope and `time`."""
    if not route:
        yield _with_attributes(_with_own_ids(record, origin) if record.get(_SCOPE) == "local" else record)
        return
    inner, inherited = (
        dict(_paths(record)).get(route[0]),
        {key: record[key] for key in (_SCOPE, time) if key in record},
    )
    for place, each in enumerate(inner if isinstance(inner, list) else ()):
        if isinstance(each, dict):
            yield from _along(inherited | each, route[1:], f"{origin} {place}" if route[1:] else origin, time)


def _with_own_ids(request: dict[str, Any], origin: str) -> dict[str, Any]:
    """Each conversation has numbered its blocks from the start."""
    ids, salt = request.get("hash_ids"), zlib.crc32(origin.encode(errors="replace")) << 31
    if not isinstance(ids, list):
        return request
    return request | {"hash_ids": [each ^ salt if isinstance(each, int) else each for each in ids]}


def _with_attributes(record: dict[str, Any]) -> dict[str, Any]:
    """OpenTelemetry's list of keys and typed values becomes the record's own keys."""
    listed: Any = record.get("attributes") or record.get("tags")
    if not _are_objects(listed):
        return record
    pairs = ((each.get("key"), each.get("value")) for each in listed if isinstance(each, dict))
    own = {
        str(key): next(iter(value.values()), None) if isinstance(value, dict) else value
        for key, value in pairs
    }
    for new, old in (("input", "prompt"), ("output", "completion")):  # one file may have both spellings
        if f"gen_ai.usage.{new}_tokens" in own:
            own.setdefault(f"gen_ai.usage.{old}_tokens", own[f"gen_ai.usage.{new}_tokens"])
    if isinstance(status := record.get("status"), dict) and status.get("code") in _SPAN_FAILED:
        own.setdefault("error.type", "failed")
    return own | record | {"attributes": own}


def _header_of(records: Iterable[tuple[int, dict[str, Any]]], columns: Mapping[str, str]) -> list[str]:
    """A key may first appear anywhere. Keys may also be data, so after the sample only known ones count."""
    spellings: dict[str, str] = {}
    for count, (_, record) in enumerate(records):
        for key, _ in _paths(record):
            if plain(key) not in spellings and (count < _SAMPLE or could_matter(key, columns)):
                spellings[plain(key)] = key
    return list(spellings.values())


def _chunker(
    records: Records, header: list[str], positions: Mapping[str, int]
) -> Callable[[Iterable[str]], Iterator[Chunk]]:
    depth = max(header[position].count(".") for position in positions.values())

    def chunks(roles: Iterable[str]) -> Iterator[Chunk]:
        keys = {role: plain(header[positions[role]]) for role in roles}
        by_key = ((number, flat(record, depth)) for number, record in records())
        rows = ((number, *map(record.get, keys.values())) for number, record in by_key)
        while batch := list(itertools.islice(rows, CHUNK_ROWS)):
            numbers, *cells = zip(*batch, strict=True)
            yield Chunk(
                {role: as_arrow(column, role) for role, column in zip(keys, cells, strict=True)}, numbers
            )

    return chunks
