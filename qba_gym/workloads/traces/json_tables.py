"""JSON Lines and JSON documents: a list of requests, an object of parallel arrays, or a benchmark's runs."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from qba_gym.workloads.traces import streams
from qba_gym.workloads.traces.errors import SeveralRunsError, TraceError
from qba_gym.workloads.traces.formats import find_layout, plain
from qba_gym.workloads.traces.json_records import WHOLE, flat, from_records
from qba_gym.workloads.traces.tables import (
    Table,
    from_columns,
    layout_of,
    only_run,
)

COMMENTS = ("#", "//", "```")
_BY_STATUS = ("requestssuccessful", "requestserrored", "requestsincomplete")


def from_json(path: Path, columns: Mapping[str, str], run: int | None) -> Table:
    streams.check_limits(path, max_line_bytes=streams.MAX_DOCUMENT_BYTES)
    (number, first), *second = ((at, line.strip()) for at, line in itertools.islice(_content_lines(path), 2))
    is_lines = second and first.startswith("{") and (first.endswith("}") or second[0][1].startswith("{"))

    def lines() -> Iterator[tuple[int, Any]]:
        return ((number, _parse(line, number)) for number, line in _content_lines(path))

    if is_lines and not _is_run(_parse(first, number)):
        streams.check_limits(path)
        return only_run(
            [_from_number_lines(path, columns) or from_records(lines, "line", columns, str(path))], run
        )

    streams.check_limits(path, streams.MAX_DOCUMENT_BYTES, streams.MAX_DOCUMENT_BYTES)
    if is_lines:
        document = [record for _, record in lines()]
    else:
        with streams.open_text(path) as file:
            document = _parse(
                "".join("\n" if line.lstrip().startswith(COMMENTS) else line for line in file), 1
            )
    runs = flat(document, 0).get("benchmarks") if isinstance(document, dict) else document
    if not (isinstance(runs, list) and runs and all(map(_is_run, runs))):
        runs = [document]
    if run is None and len(runs) > 1:
        sizes = ", ".join(f"{_size(each):,}" for each in runs[:20])
        several = SeveralRunsError(
            f"it holds {len(runs):,} runs (of {sizes} requests); choose one by adding its number to "
            f"the path, as in {path.name}#{len(runs)}"
        )
        several.runs = len(runs)
        raise several
    document = only_run(runs, run)
    return _from_document(document, columns, str(path))._replace(
        settings=flat(document) if _is_run(document) else {}
    )


def _from_number_lines(path: Path, columns: Mapping[str, str]) -> Table | None:
    """Arrow is faster, and must agree where each line is one flat object with the same numeric keys."""
    with streams.open_bytes(path) as file:
        data = file.read(streams.MAX_DOCUMENT_BYTES + 1)
    rows = data.count(b"\n") + (not data.endswith(b"\n"))
    is_flat = data.startswith(b"{") and data.count(b"{") == data.count(b"\n{") + 1 == rows
    if len(data) > streams.MAX_DOCUMENT_BYTES or not is_flat or b"\r" in data:
        return None
    try:
        table = pa.json.read_json(pa.BufferReader(data), pa.json.ReadOptions(use_threads=False))
        header = table.column_names
    except (pa.ArrowException, UnicodeError):
        return None
    if len(table) != rows or len(set(map(plain, header))) < len(header) or not all(map(_is_exact, table)):
        return None
    return from_columns(header, lambda at: table[at].combine_chunks(), rows, columns)._replace(place="line")


def _is_exact(column: Any) -> bool:
    """Arrow reads a whole number past 64 bits as a float."""
    if column.type == pa.float64():
        return not column.null_count and pc.all(pc.less(pc.abs(column), 2.0**53)).as_py()
    return not column.null_count and column.type in (pa.int64(), pa.list_(pa.int64()))


def _is_run(record: Any) -> bool:
    """One result of vLLM's or SGLang's benchmark, or of GuideLLM."""
    values = flat(record, 1) if isinstance(record, dict) else {}
    has_requests = any(isinstance(values.get(key), list) for key in ("inputlens", _BY_STATUS[0]))
    return has_requests or {"completed", "requestrate"} <= set(values)


def _size(run: dict[str, Any]) -> int:
    values = flat(run)
    return sum(len(values[key]) for key in ("inputlens", *_BY_STATUS) if isinstance(values.get(key), list))


def _from_document(document: Any, columns: Mapping[str, str], origin: str) -> Table:
    if isinstance(document, dict) and isinstance((values := flat(document, 2)).get(_BY_STATUS[0]), list):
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
        if find_layout(list(arrays), columns):
            return _from_arrays(arrays, columns)
        return from_records(lambda: [(1, document)], WHOLE, columns, origin)
    return from_records(lambda: enumerate(document, 1), "request", columns, origin)


def _content_lines(path: Path) -> Iterator[tuple[int, str]]:
    lines = ((number, line.lstrip("\ufeff")) for number, line in streams.numbered_lines(path))
    return (
        (number, line) for number, line in lines if line.strip() and not line.lstrip().startswith(COMMENTS)
    )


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
        return values[position]

    return from_columns(header, column_at, rows, columns)._replace(place="request")
