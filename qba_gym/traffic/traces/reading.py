"""Opening a trace's files or DataFrame, and reading them as one."""

import contextlib
import hashlib
import os
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from qba_gym.engine.requests import side_stream
from qba_gym.traffic.traces.cells import PER_SECOND
from qba_gym.traffic.traces.collecting import Collector, Options, Trace
from qba_gym.traffic.traces.errors import (
    HasSessions,
    NoRequestsError,
    OptionNeededError,
    TraceError,
    UntimedSessionsError,
)
from qba_gym.traffic.traces.files import (
    DATA_FRAME,
    Files,
    files_of,
    head_of,
    open_bytes,
    open_text,
    run_and_models,
)
from qba_gym.traffic.traces.formats import (
    AIPERF,
    ALWAYS_READ,
    NO_START_TIMES,
    SERVING_SIM,
    SESSION_TABLE,
    TIMINGS,
    WEKA,
)
from qba_gym.traffic.traces.generated import GENERATED_SESSIONS, generated_sessions
from qba_gym.traffic.traces.json_tables import COMMENTS, from_json
from qba_gym.traffic.traces.layouts import check_columns
from qba_gym.traffic.traces.session_logs import SessionLogs
from qba_gym.traffic.traces.session_tables import AiperfRows, SessionTable, format_of
from qba_gym.traffic.traces.tables import Table, from_delimited, from_frame, from_parquet
from qba_gym.traffic.traces.timings import with_pacing

_JSON_LINE = re.compile(r'^\{"[^"]', re.MULTILINE)  # a CSV cell would double its quotes
# A list of turns, and a key of theirs. Such logs are too large to be searched for columns first.
_SESSION_KEYS = {
    WEKA: (r'"requests"\s*:\s*\[', r'"(in|out)"\s*:\s*"?\d', r'"(t|type|think_time|hash_ids)"\s*:'),
    SERVING_SIM: (r'"sub_requests"\s*:\s*\[', r'"(in|out)put_toks"\s*:'),
}
_OTHER_KINDS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"BZh": "bzip2-compressed",
    b"\xfd7zXZ": "xz-compressed",
    b"\x28\xb5\x2f\xfd": "zstd-compressed",
}


def load_trace(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    rate: float | None = None,
    day_first: bool | None = None,
    decimal: str | None = None,
    hash_ids: bool = False,
) -> pd.DataFrame:
    """Read a request log: a file, a folder, a glob, a DataFrame, or "azure2023-conv" or "azure2023-code".

    Returns `arrival` (seconds, from 0, in order), `prompt_tokens` and `response_tokens`, and `true_long`,
    `predicted_long`, `predicted_tokens` and `priority` if the log has them. Failed requests are dropped, with
    a warning. A path such as "log.json#name" keeps only the requests of that model.

    `columns` maps those names to the log's own. `time_unit` ("s", "ms", "us" or "ns"), `day_first` and
    `decimal` ("." or ",") settle what the format does not. `rate`, in requests a second, stretches or
    compresses the times, or gives Poisson arrivals to a log without any. `hash_ids=True` adds that column,
    with an array of block ids for each request, if the log has it. Raises `TraceError`.

    Sessions, whose turns wait for each other, give a row for each turn, with `session`, `turn`, `think` and
    the links between turns. Their `arrival` is the session's start, if known, and `rate` counts sessions.
    """
    if rate is not None and (isinstance(rate, bool | str) or not 1e-6 <= rate <= 1e9):
        raise TraceError(f"rate must be a positive number of requests a second, not {rate!r}")
    trace = read_trace(source, Options(columns, time_unit, day_first, decimal), hashes=hash_ids)
    if rate is not None or trace.sessions is None:
        trace = with_arrivals(trace, rate is not None)
    if rate is not None and trace.sessions is None:
        trace.columns["arrival"] = at_rate(trace.columns["arrival"], rate)
    elif rate is not None:
        starts = trace.columns["arrival"][trace.columns["turn"] == 0]
        trace.columns["arrival"] = at_rate(starts, rate, "sessions")[trace.columns["session"]]
    if trace.notes:
        warnings.warn(f"{trace.name}: {'; '.join(trace.notes)}", stacklevel=2)
    frame = pd.DataFrame(trace.columns, copy=False)
    if trace.sessions is not None:
        frame["session"] = np.array(trace.sessions, object)[trace.columns["session"]]
    if trace.hashes is not None:
        frame["hash_ids"] = trace.hashes.as_lists().to_pandas()
    return frame


def read_trace(source: Any, options: Options, *, timings: bool = False, hashes: bool = False) -> Trace:
    """`timings` also reads what a measured run recorded, in seconds on the arrivals' clock.

    `hashes` also reads the ids of each prompt's blocks.
    """
    choices = {"time_unit": (*PER_SECOND,), "day_first": (True, False), "decimal": (".", ",")}
    for option, allowed in choices.items():
        if getattr(options, option) not in (None, *allowed):
            raise TraceError(f"{option} must be one of {allowed}, not {getattr(options, option)!r}")
    named = check_columns(options.columns)
    wanted = (*ALWAYS_READ, *(TIMINGS if timings else ()), *(["hash_ids"] if hashes else ()))
    if isinstance(source, str) and source == GENERATED_SESSIONS:
        if timings:
            raise _untimed(source)
        return generated_sessions()
    files = None if isinstance(source, pd.DataFrame) else locate(source)
    try:
        trace = _read_requests(source, files, named, options, wanted)
    except HasSessions as found:
        format = found.format
    else:
        if not timings:
            trace.columns.pop("client_wait", None)
        return trace
    if timings:
        raise _untimed(source)
    return _read_sessions(source, files, named, options, format)


def holds_spans(path: Path, options: Options) -> bool:
    with contextlib.suppress(TraceError, HasSessions), _named(path):
        return _open(path, check_columns(options.columns), options.decimal).layout.has_spans
    return False


def _untimed(source: Any) -> UntimedSessionsError:
    return UntimedSessionsError(
        f"{_name_of(source)}: it holds sessions, whose turns wait for each other, and no timings of a "
        "server; calibrate on a benchmark's output or on the plug-in's recording"
    )


def _read_requests(
    source: Any, files: Files | None, named: Mapping[str, str], options: Options, wanted: Sequence[str]
) -> Trace:
    collector, skipped = None, list[NoRequestsError]()
    is_one_of_many, choice = files and len(files.paths) > 1, files.choice if files else None
    run, models = (None, choice) if is_one_of_many else run_and_models(choice)
    for path in files.paths if files else [source]:
        try:
            with _named(path if is_one_of_many else source):
                table = _open(path, named, options.decimal, run) if files else from_frame(source, named)
                if format_of(table) == SESSION_TABLE:
                    raise HasSessions(SESSION_TABLE)
                collector = collector or Collector(table, options, wanted)
                collector.read(table, f"{path}, " if is_one_of_many else "")
        except NoRequestsError as error:
            skipped.append(error)
    if not collector:
        raise skipped[0]
    with _named(source):
        trace = collector.finish(_name_of(source), models if collector.table.is_one_of_runs else choice)
        trace = with_pacing(trace, collector.table)
    return _with_skipped(trace, skipped)


def _read_sessions(
    source: Any, files: Files | None, named: Mapping[str, str], options: Options, format: str
) -> Trace:
    of_rows = {AIPERF: AiperfRows, SESSION_TABLE: SessionTable}.get(format)
    reader: Any = of_rows(options) if of_rows else SessionLogs(format)
    is_one_of_many = files and len(files.paths) > 1
    paths = _without_copies(files.paths) if files and is_one_of_many else files.paths if files else [source]
    skipped = list[NoRequestsError]()
    for path in paths:
        try:
            with _named(path if is_one_of_many else source):
                try:
                    table = _open(path, named, options.decimal) if files else from_frame(source, named)
                    own = format_of(table)
                except HasSessions as found:
                    own = found.format
                if own != format:
                    raise TraceError(
                        f"its format is {own}, but other files hold sessions as {format}; give a glob of the "
                        "files that belong together"
                    )
                reader.read(table if of_rows else path, f"{path}, " if is_one_of_many else "")
        except NoRequestsError as error:
            skipped.append(error)
    with _named(source):
        trace = reader.finish(_name_of(source), files.choice if files else None)
    if files and (copies := set(files.paths) - set(paths)):
        trace.notes.append(f"skipped {len(copies):,} of its files, which copy others, such as {min(copies)}")
    return _with_skipped(trace, skipped)


def _without_copies(paths: list[Path]) -> list[Path]:
    by_content: dict[bytes, Path] = {}
    for path in paths:
        with _named(path), open_bytes(path) as file:
            by_content.setdefault(hashlib.file_digest(file, "sha256").digest(), path)  # type: ignore[call-overload]
    return list(by_content.values())


def _with_skipped(trace: Trace, skipped: list[NoRequestsError]) -> Trace:
    if skipped:
        trace.notes.append(
            f"skipped {len(skipped):,} of its files, which show no requests, such as {skipped[0]}"
        )
    return trace


def _name_of(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else DATA_FRAME


def locate(source: Any) -> Files:
    with _named(source):
        return files_of(source)


@contextlib.contextmanager
def _named(source: Any) -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        error.args = (f"{_name_of(source)}: {error}",)
        raise error from None
    except MemoryError:
        raise TraceError(f"{_name_of(source)}: it does not fit in memory; split it") from None
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise TraceError(
            f"{_name_of(source)}: it is damaged or cannot be read ({error}); check the file"
        ) from None


def _open(path: Path, columns: Mapping[str, str], decimal: str | None, run: int | None = None) -> Table:
    head = head_of(path)
    if head.startswith(b"PAR1"):
        with path.open("rb") as file:
            if file.read(4) != b"PAR1":
                raise TraceError("it is gzipped Parquet; unpack it")
        return from_parquet(path, columns)
    for magic, kind in _OTHER_KINDS.items():
        if head.startswith(magic):
            raise TraceError(f"it is {kind}; save it as CSV, JSON Lines or Parquet, plain or with gzip")
    with open_text(path) as decoded:
        text = decoded.read(len(head))
    if "\0" in text[:1024]:
        raise TraceError("it is not text, or is UTF-16 without a byte-order mark; save it as UTF-8 CSV")
    lines = map(str.strip, text.splitlines())
    first = next((line for line in lines if line and not line.startswith(COMMENTS)), "")
    is_json = first.startswith("{") or (first.startswith("[") and first[1:].lstrip()[:1] in "{[]")
    if is_json or _JSON_LINE.search(text):
        for format, keys in _SESSION_KEYS.items():
            # Whoever names WEKA's columns wants each turn at its recorded time.
            if not (columns and format == WEKA) and all(re.search(key, text) for key in keys):
                raise HasSessions(format)
        return from_json(path, columns, run)
    return from_delimited(path, columns, decimal)


def with_arrivals(trace: Trace, has_rate: bool) -> Trace:
    """A log of lengths alone gets Poisson arrivals, the same each time, for the rate to stretch."""
    if "arrival" in trace.columns:
        return trace
    if not has_rate:
        if trace.sessions is not None:
            raise TraceError(
                f"{trace.name}: its sessions have no start times; give workload.rate (sessions a second) or "
                "workload.concurrency (sessions in flight)"
            )
        if trace.format == NO_START_TIMES:
            raise TraceError(
                f"{trace.name}: it is detailed, but has no start times; give a rate in requests a second"
            )
        raise OptionNeededError(
            f"{trace.name}: it has lengths but no known time column; give a rate in requests a second, or "
            "name the column with columns={'arrival': ...}"
        )
    count = len(trace.sessions or trace.columns["prompt_tokens"])
    arrival = np.cumsum(side_stream(0, "arrivals").exponential(size=count))
    if trace.sessions is not None:
        arrival = arrival[trace.columns["session"]]
    return trace._replace(columns={"arrival": arrival - arrival[0], **trace.columns})


def at_rate(arrival: np.ndarray, rate: float, what: str = "requests") -> np.ndarray:
    """Times from 0, stretched or compressed so that requests / span is `rate`."""
    if len(arrival) == 1:
        return arrival
    if arrival[-1] == 0:
        raise TraceError(
            f"these {len(arrival):,} {what} all arrive at once, so no stretch gives them a rate; remove "
            f"the rate, or take more {what}"
        )
    return arrival * (len(arrival) / rate / arrival[-1])
