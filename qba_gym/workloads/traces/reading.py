"""From a file or DataFrame to checked columns in arrival order."""

import contextlib
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qba_gym._files import as_path, encoding_of
from qba_gym.workloads.traces import numerals, public, streams
from qba_gym.workloads.traces.delimited import from_delimited
from qba_gym.workloads.traces.errors import BadCell, TraceError
from qba_gym.workloads.traces.formats import CORE, LABELS, TIMINGS, check_columns
from qba_gym.workloads.traces.hashes import Hashes, gather, id_lists
from qba_gym.workloads.traces.json_tables import COMMENTS, from_json
from qba_gym.workloads.traces.tables import Chunk, Table, from_frame, from_parquet
from qba_gym.workloads.traces.times import PER_SECOND, Times, unit_of

_MOMENTS = ("arrival", "first_token", "finish")
_NO_ERROR = ("", "0", "0.0", "false", "no", "none", "null", "nan", "n/a", "na", "ok", "-")
_TIME_LIKE = re.compile(r"time|date|arriv|created|start|sent|_at$|(^|_)ts?$", re.IGNORECASE)
_LONGEST_GAP = 365 * 86_400
_OTHER_KINDS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"BZh": "bzip2-compressed",
    b"\xfd7zXZ": "xz-compressed",
    b"\x28\xb5\x2f\xfd": "zstd-compressed",
}


class Options(NamedTuple):
    columns: Mapping[str, str] | None = None
    time_unit: str | None = None
    day_first: bool | None = None
    decimal: str | None = None


class Trace(NamedTuple):
    name: str
    format: str
    unit: str | None  # None if it has no times
    columns: dict[str, np.ndarray]
    notes: list[str]  # what the user must be told
    hashes: Hashes | None = None  # only if they were asked for, and the log has them


def name_of(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the DataFrame"


def locate(source: Any) -> Path:
    with _named(source):
        if not isinstance(source, str | os.PathLike):
            raise TraceError(
                f"a trace must be a path, a public trace's name or a DataFrame, not {source!r:.80}"
            )
        path = public.fetch(source) if source in public.PUBLIC else as_path(source)
        if not path.exists():
            raise TraceError(
                f"there is no such file; give a file's path, or one of {', '.join(public.PUBLIC)}"
            )
        if not path.is_file():
            raise TraceError("it is a folder or a pipe; give a regular file")
        return path


def read_trace(source: Any, options: Options, *, timings: bool = False, hashes: bool = False) -> Trace:
    """`timings` also reads what a measured run recorded, in seconds on the arrivals' clock.

    `hashes` also reads the ids of each prompt's blocks.
    """
    choices = {"time_unit": (*PER_SECOND,), "day_first": (True, False), "decimal": (".", ",")}
    for option, allowed in choices.items():
        if getattr(options, option) not in (None, *allowed):
            raise TraceError(f"{option} must be one of {allowed}, not {getattr(options, option)!r}")
    named = check_columns(options.columns)
    path = None if isinstance(source, pd.DataFrame) else locate(source)
    with _named(source):
        table = from_frame(source, named) if path is None else _open(path, named)
        wanted = (*CORE, *LABELS, "error", *(TIMINGS if timings else ()), *(["hash_ids"] if hashes else ()))
        collector = _Collector(table, options)
        for chunk in table.chunks([role for role in wanted if role in table.layout.positions]):
            collector.add(chunk)
        return collector.finish(name_of(source))


@contextlib.contextmanager
def _named(source: Any) -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        raise type(error)(f"{name_of(source)}: {error}") from None
    except MemoryError:
        raise TraceError(f"{name_of(source)}: it does not fit in memory; split it") from None
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise TraceError(
            f"{name_of(source)}: it is damaged or cannot be read ({error}); check the file"
        ) from None


def _open(path: Path, columns: Mapping[str, str]) -> Table:
    head = streams.head_of(path)
    if head.startswith(b"PAR1"):
        with path.open("rb") as file:
            if file.read(4) != b"PAR1":
                raise TraceError("it is gzipped Parquet; unpack it")
        return from_parquet(path, columns)
    for magic, kind in _OTHER_KINDS.items():
        if head.startswith(magic):
            raise TraceError(f"it is {kind}; save it as CSV, JSON Lines or Parquet, plain or with gzip")
    text = head.decode(encoding_of(head), "replace")
    if "\0" in text[:1024]:
        raise TraceError("it is not text, or is UTF-16 without a byte-order mark; save it as UTF-8 CSV")
    lines = (line.strip() for line in text.splitlines())
    first = next((line for line in lines if line and not line.startswith(COMMENTS)), "")
    is_json = first.startswith("{") or (first.startswith("[") and first[1:].lstrip()[:1] in "{[]")
    return from_json(path, columns) if is_json else from_delimited(path, columns)


class _Collector:
    def __init__(self, table: Table, options: Options) -> None:
        self._table, self._options = table, options
        self._numerals = numerals.Numerals(table.delimiter, options.decimal)
        self._times = {role: Times(self._numerals, options.day_first) for role in _MOMENTS}
        self._parts: dict[str, list[np.ndarray]] = {}
        self._places: list[Any] = []
        self._id_lists: list[Any] = []
        self._failed = 0

    def add(self, chunk: Chunk) -> None:
        rows = len(chunk.places)
        if "error" in chunk.columns:
            errors = pc.utf8_lower(numerals.as_text(chunk.columns.pop("error")))
            chunk = _keep(chunk, numerals.as_numpy(pc.is_in(errors, pa.array(_NO_ERROR))))
        if len(chunk.places):
            # Lengths go first: being whole, they can reveal the file's decimal mark.
            for role, cells in sorted(chunk.columns.items(), key=lambda item: item[0] in _MOMENTS):
                try:
                    self._add_column(role, cells)
                except BadCell as bad:
                    value = cells[bad.row].as_py()
                    shown = "an empty cell" if value is None or value == "" else f"{value!r:.60}"
                    raise bad.reported_as(
                        f"{self._where(chunk.places[bad.row], role)}: {shown} {bad.reason}"
                    ) from None
            self._places.append(
                chunk.places if isinstance(chunk.places, range) else np.array(chunk.places, np.int32)
            )
        self._failed += rows - len(chunk.places)

    def finish(self, name: str) -> Trace:
        if not self._parts:
            raise TraceError("all of its requests failed" if self._failed else "it holds no requests")
        columns = {}
        for role in list(self._parts):
            parts = self._parts.pop(role)
            columns[role] = np.concatenate(parts, dtype=np.int64) if role in CORE else np.concatenate(parts)
        moments = {
            role: times.collected() for role, times in self._times.items() if times.are_dates is not None
        }
        columns = moments | columns

        rows: Any = slice(None)
        total = len(columns["prompt_tokens"]) + self._failed
        if min(columns["prompt_tokens"].min(), columns["response_tokens"].min()) == 0:
            rows = np.flatnonzero((columns["prompt_tokens"] > 0) & (columns["response_tokens"] > 0))
            if len(rows) == 0:
                raise TraceError(
                    "every request has 0 prompt or response tokens; check which columns hold the lengths"
                )
        if "arrival" in columns and ((times := columns["arrival"][rows])[1:] < times[:-1]).any():
            rows = np.arange(len(columns["arrival"]))[rows][times.argsort(kind="stable")]
        for role in columns:
            columns[role] = columns[role][rows]
        dropped = total - len(columns["prompt_tokens"])
        notes = [f"dropped {dropped:,} of {total:,} requests that failed or have 0 tokens"] if dropped else []
        unit = self._to_seconds(columns, rows, notes) if "arrival" in columns else None
        if unit is None and (unread := [name for name in self._table.header if _TIME_LIKE.search(str(name))]):
            notes.append(
                f"its column {unread[0]!r} is not read; if it holds the arrivals, name it with columns="
            )
        format, hashes = self._table.layout.format, None
        if self._id_lists:
            hashes = gather(self._id_lists, np.arange(total - self._failed)[rows], format.hash_tokens)
        return Trace(name, format.name, unit, columns, notes, hashes)

    def _add_column(self, role: str, cells: Any) -> None:
        if role in _MOMENTS:
            return self._times[role].add(cells)
        if role == "hash_ids":
            return self._id_lists.append(id_lists(cells))
        if role in CORE:
            values = self._numerals.lengths(cells)
        elif role in ("true_long", "predicted_long"):
            values = numerals.flags(cells)
        else:
            values = self._numerals.reals(cells).astype(float)
            if role == "predicted_tokens":
                numerals.require(values >= 0, "should not be negative")
        self._parts.setdefault(role, []).append(values)

    def _to_seconds(self, columns: dict[str, np.ndarray], rows: Any, notes: list[str]) -> str:
        times, are_dates = columns["arrival"], self._times["arrival"].are_dates
        unit = "ns" if are_dates else self._options.time_unit or unit_of(self._table.layout.format, times)
        origin, per_second = times[0], PER_SECOND[unit]
        if (float(times[-1]) - float(origin)) / per_second > _LONGEST_GAP:
            gaps = np.diff(times.astype(float) / per_second)
            if gaps.max() > _LONGEST_GAP:
                odd_one = gaps.argmax() + (gaps.argmax() + 1 >= len(times) / 2)
                raise TraceError(
                    f"{self._where(np.concatenate(self._places)[rows][odd_one], 'arrival')}: this "
                    "time is over a year from its neighbour; do not mix epoch and relative "
                    "times, and check time_unit"
                )
        times -= origin
        columns["arrival"] = times / per_second
        for role in set(TIMINGS) & set(columns):
            if role not in _MOMENTS:
                columns[role] = (
                    columns[role] / PER_SECOND[self._options.time_unit or "s" if are_dates else unit]
                )
            elif self._times[role].are_dates == are_dates:
                columns[role] = (columns[role] - origin) / per_second
            else:
                raise TraceError(f"its arrival and {role} times should be both dates or both numbers")
        if are_dates and (ties := np.count_nonzero(times[1:] == times[:-1])) > len(times) / 2:
            notes.append(
                f"{ties:,} of {len(times):,} times repeat the one before: if they were rounded, "
                "these bursts are false"
            )
        return "dates" if are_dates else unit

    def _where(self, place: int, role: str) -> str:
        return (
            f"{self._table.place} {place}, column "
            f"{str(self._table.header[self._table.layout.positions[role]]).strip()!r}"
        )


def _keep(chunk: Chunk, mask: np.ndarray) -> Chunk:
    return Chunk(
        {role: cells.filter(pa.array(mask, pa.bool_())) for role, cells in chunk.columns.items()},
        np.asarray(chunk.places)[mask],
    )
