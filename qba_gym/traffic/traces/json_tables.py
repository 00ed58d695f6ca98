"""JSON Lines and JSON documents: a list of requests, an object of parallel arrays, or a benchmark's runs."""

import functools
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from qba_gym.traffic.traces import files
from qba_gym.traffic.traces.errors import HasSessions, NoRequestsError, SeveralRunsError, TraceError
from qba_gym.traffic.traces.formats import RECORDING, SERVING_SIM, SPANS, plain
from qba_gym.traffic.traces.layouts import Layout, could_matter, find_layout, unrecognised
from qba_gym.traffic.traces.tables import Chunk, Positions, Table, chunks_of, from_columns, layout_of

Records = Callable[[], Iterable[tuple[int, Any]]]  # each with its line or number, from the start each time

_WHOLE = "document"  # as a place: its requests are counted, since they share one
_SAMPLE = 1000  # records, in which every key is noted and lists are looked for
_DEPTH, _MOST_LISTS = 4, 8
_SCOPE = "hash_id_scope"
COMMENTS = ("#", "//", "```")
_BY_STATUS = ("requestssuccessful", "requestserrored", "requestsincomplete")
_ARROW_BLOCK = 1 << 17  # bytes, unless a line is longer. Arrow is slower with its own, larger default


def from_json(path: Path, columns: Mapping[str, str], run: int | None) -> Table:
    files.check_limits(path, max_line_bytes=files.MAX_DOCUMENT_BYTES)
    (number, first), *second = ((at, line.strip()) for at, line in itertools.islice(_content_lines(path), 2))
    is_lines = second and first.startswith("{") and (first.endswith("}") or second[0][1].startswith("{"))

    notes: list[str] = []
    lines = functools.partial(_parsed_lines, path, notes)

    if is_lines and not _is_run(_parse(first, number)):
        is_small = files.check_limits(path) <= files.MAX_DOCUMENT_BYTES
        table = _from_number_lines(path, columns) if is_small else None
        return (table or _from_records(lines, "line", columns, str(path)))._replace(notes=notes)

    files.check_limits(path, files.MAX_DOCUMENT_BYTES, files.MAX_DOCUMENT_BYTES)
    document = [record for _, record in lines()] if is_lines else _document(path)
    runs = _flat(document, 0).get("benchmarks") if isinstance(document, dict) else document
    if not (isinstance(runs, list) and runs and all(map(_is_run, runs))):
        runs = [document]
    if len(runs) == 1:
        run = 1
    elif run is None:
        sizes = ", ".join(f"{_size(each):,}" for each in runs[:20])
        several = SeveralRunsError(
            f"it holds {len(runs):,} runs (of {sizes} requests); choose one by adding its number to "
            f"the path, as in {path.name}#{len(runs)}"
        )
        several.runs = len(runs)
        raise several
    if not 1 <= run <= len(runs):
        raise TraceError(f"it has no run {run}; choose from 1 to {len(runs):,}")
    document = runs[run - 1]
    return _from_document(document, columns, str(path))._replace(
        settings=_flat(document) if _is_run(document) else {}, is_one_of_runs=len(runs) > 1
    )


def _parsed_lines(path: Path, notes: list[str]) -> Iterator[tuple[int, Any]]:
    """A recording may be copied, or its server killed, in the middle of a line."""
    record = None
    for number, line in _content_lines(path):
        try:
            record = _parse(line, number)
        except TraceError:
            if line.endswith(("\n", "\r")) or not (isinstance(record, dict) and RECORDING.marker in record):
                raise
            notes[:] = [f"line {number:,} is cut short, so it is left out"]
        else:
            yield number, record


def records_in(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line of JSON Lines, or each record of a document, with its place. Lines are read one by one."""
    files.check_limits(path, max_line_bytes=files.MAX_DOCUMENT_BYTES)
    first, *second = (line.strip() for _, line in itertools.islice(_content_lines(path), 2))
    if first.startswith("{") and (first.endswith("}") or (second and second[0].startswith("{"))):
        yield from ((f"line {number:,}", _parse(line, number)) for number, line in _content_lines(path))
        return
    files.check_limits(path, files.MAX_DOCUMENT_BYTES, files.MAX_DOCUMENT_BYTES)
    document = _document(path)
    for number, record in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"record {number:,}", record


def _document(path: Path) -> Any:
    with files.open_text(path) as file:
        return _parse("".join("\n" if line.lstrip().startswith(COMMENTS) else line for line in file), 1)


def _content_lines(path: Path) -> Iterator[tuple[int, str]]:
    with files.open_text(path) as file:
        for number, marked in enumerate(file, 1):
            line = marked.lstrip("\ufeff")  # each of several joined files may begin with one
            if line.strip() and not line.lstrip().startswith(COMMENTS):
                yield number, line


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and text[error.pos] == "{":
            raise TraceError(
                "it holds JSON objects one after another; put each on a line, as `jq -c .` does"
            ) from None
        raise TraceError(
            f"line {first_line + error.lineno - 1:,} is not valid JSON ({error.msg}, at character "
            f"{error.colno}); correct or remove it"
        ) from None
    except (RecursionError, ValueError):
        raise TraceError(
            f"line {first_line:,} is nested too deeply, or holds too long a number; remove it"
        ) from None


def _from_number_lines(path: Path, columns: Mapping[str, str]) -> Table | None:
    """Arrow is faster, and must agree where each line is one flat object with the same numeric keys."""
    with files.open_bytes(path) as file:
        data = file.read()
    codes = np.frombuffer(data, np.uint8)
    starts = np.append(0, np.flatnonzero(codes[:-1] == ord("\n")) + 1)
    is_flat = (codes[starts] == ord("{")).all() and np.count_nonzero(codes == ord("{")) == len(starts)
    if not is_flat or b"\r" in data:
        return None
    options = pa.json.ReadOptions(
        use_threads=False, block_size=max(_ARROW_BLOCK, np.diff(starts, append=len(data)).max())
    )
    try:
        table = pa.json.read_json(pa.BufferReader(data), options)
        header = table.column_names
    except (pa.ArrowException, UnicodeError):
        return None
    has_alike_keys = len(set(map(plain, header))) < len(header)
    if len(table) != len(starts) or has_alike_keys or not all(map(_is_exact, table)):
        return None
    layout, lines = layout_of(header, columns), range(1, len(table) + 1)
    return from_columns(header, layout, lambda at: table[at].combine_chunks(), lines, "line")


def _is_exact(column: Any) -> bool:
    """Arrow reads a whole number past 64 bits as a float."""
    if column.type == pa.float64():
        return not column.null_count and pc.all(pc.less(pc.abs(column), 2.0**53)).as_py()
    return not column.null_count and column.type in (pa.int64(), pa.list_(pa.int64()))


def _is_run(record: Any) -> bool:
    """One result of vLLM's or SGLang's benchmark, or of GuideLLM."""
    values = _flat(record, 1) if isinstance(record, dict) else {}
    has_requests = any(isinstance(values.get(key), list) for key in ("inputlens", _BY_STATUS[0]))
    return has_requests or {"completed", "requestrate"} <= set(values)


def _size(run: dict[str, Any]) -> int:
    values = _flat(run)
    return sum(len(values[key]) for key in ("inputlens", *_BY_STATUS) if isinstance(values.get(key), list))


def _from_document(document: Any, columns: Mapping[str, str], origin: str) -> Table:
    if isinstance(document, dict) and isinstance((values := _flat(document, 2)).get(_BY_STATUS[0]), list):
        total, document = values.get("metricsrequesttotalssuccessful"), values[_BY_STATUS[0]]
        if isinstance(total, int) and total > len(document):
            raise TraceError(
                f"it holds a sample of {len(document):,} of its {total:,} requests; run GuideLLM again "
                "without sampling them"
            )
        failed = [values[key] for key in _BY_STATUS[1:] if isinstance(values.get(key), list)]
        document = document + [{"error": "failed"}] * sum(map(len, failed))
    elif isinstance(document, dict):
        # pandas writes each column as an object keyed by row.
        arrays = {
            key: list(value.values()) if isinstance(value, dict) else value for key, value in document.items()
        }
        arrays = {key: value for key, value in arrays.items() if isinstance(value, list)}
        if layout := find_layout(list(arrays), columns):
            return _from_arrays(list(arrays), list(arrays.values()), layout)
        return _from_records(lambda: [(1, document)], _WHOLE, columns, origin)
    return _from_records(lambda: enumerate(document, 1), "request", columns, origin)


def _from_arrays(header: list[str], values: list[list[Any]], layout: Layout) -> Table:
    rows = len(values[layout.positions["prompt_tokens"]])

    def column_at(position: int) -> list[Any]:
        if len(values[position]) != rows:
            raise TraceError(
                f"{header[position]} has {len(values[position]):,} entries for {rows:,} requests; "
                "save the result again"
            )
        return values[position]

    return from_columns(header, layout, column_at, range(1, rows + 1), "request")


def _from_records(numbered: Records, place: str, columns: Mapping[str, str], origin: str) -> Table:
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
                    yield count if place == _WHOLE else number, each

        headers.append(_header_of(records(), columns))
        names = set(map(plain, headers[-1]))
        if "subrequests" in names and names & {"arrivaltimens", "inputtoks"}:
            raise HasSessions(SERVING_SIM)
        sample = [record for _, record in itertools.islice(records(), _SAMPLE)]
        inner = dict.fromkeys(key for record in sample for key in _lists_in(record))
        layout = find_layout(headers[-1], columns)
        if layout and not any(_has_timed_requests(sample, key, columns) for key in inner):
            chunks = functools.partial(_chunks, records, headers[-1], layout)
            return Table(headers[-1], layout, chunks, place.replace(_WHOLE, "request"))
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


def _flat(record: dict[str, Any], depth: int = _DEPTH) -> dict[str, Any]:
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
    is_span = SPANS.arrival in record or "start_time_unix_nano" in record
    if _are_objects(listed):
        pairs = ((each.get("key"), each.get("value")) for each in listed if isinstance(each, dict))
        own = {
            str(key): next(iter(value.values()), None) if isinstance(value, dict) else value
            for key, value in pairs
        }
    elif is_span:
        own = listed if isinstance(listed, dict) else {}
    else:
        return record
    # A file whose spans have no token counts may still link those of other files.
    implied: dict[str, Any] = dict.fromkeys(SPANS[2:4]) if is_span else {}
    if isinstance(references := record.get("references"), list):  # Jaeger's
        implied["parentSpanId"] = references[0].get("spanID") if _are_objects(references) else None
    for new, old in (("input", "prompt"), ("output", "completion")):
        if not is_span and f"gen_ai.usage.{old}_tokens" in own:  # other logs are known by the new spelling
            implied[f"gen_ai.usage.{new}_tokens"] = own[f"gen_ai.usage.{old}_tokens"]
    return implied | own | record | {"attributes": own}


def _header_of(records: Iterable[tuple[int, dict[str, Any]]], columns: Mapping[str, str]) -> list[str]:
    """A key may first appear anywhere. Keys may also be data, so after the sample only known ones count."""
    spellings: dict[str, str] = {}
    for count, (_, record) in enumerate(records):
        for key, _ in _paths(record):
            if plain(key) not in spellings and (count < _SAMPLE or could_matter(key, columns)):
                spellings[plain(key)] = key
    return list(spellings.values())


def _chunks(records: Records, header: list[str], layout: Layout, positions: Positions) -> Iterator[Chunk]:
    depth = max(header[at].count(".") for at in layout.positions.values())
    keys = [plain(header[at]) for at in positions.values()]
    rows = ((number, *map(_flat(record, depth).get, keys)) for number, record in records())
    return chunks_of(rows, positions)
