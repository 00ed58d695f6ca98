"""From the chunks of one or more tables to checked columns in arrival order."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from qba_gym.scenario.sections import MAX_PRIORITY
from qba_gym.traffic.traces import files, recordings, sifting
from qba_gym.traffic.traces.cells import (
    PER_SECOND,
    Numerals,
    Times,
    as_numpy,
    as_text,
    doubts,
    flags,
    require,
    unit_of,
)
from qba_gym.traffic.traces.errors import BadCell, TraceError
from qba_gym.traffic.traces.formats import (
    CACHED,
    CORE,
    DURATIONS,
    LABELS,
    NO_START_TIMES,
    RECORDING,
    TIMINGS,
    USUAL,
    WAITING_TURNS,
    duration_unit,
)
from qba_gym.traffic.traces.hashes import Hashes, gather, id_lists, tokens_per_id
from qba_gym.traffic.traces.senders import join_turns, pacing
from qba_gym.traffic.traces.sifting import filled, is_empty
from qba_gym.traffic.traces.tables import Chunk, Table

_MOMENTS = ("arrival", "first_token", "finish")
_TIME_LIKE = re.compile(r"time|date|arriv|created|start|sent|_at$|(^|_)ts?$", re.IGNORECASE)
_IN_SOME_FILES = ("error", "waits", "priority", "phase", "operation", "served_from_cache", *USUAL, *CACHED)
_LONGEST_GAP, _EPOCH_TIMES = 365 * 86_400, 1e9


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
    clients: int | None = None  # if the log says that it is a closed loop
    at_once: bool = False  # the log says that all its requests were due at the start
    bad_priority: str | None = None  # why its priority column was not read, which matters only to tiers
    server: dict[str, int] | None = None  # the settings that a recording began under


class Collector:
    def __init__(self, table: Table, options: Options, wanted: Sequence[str]) -> None:
        self._table, self._options, self._wanted = table, options, wanted
        self._files: list[tuple[int, str]] = []  # each one's first row, and its name
        self._numerals = Numerals(table.delimiter, options.decimal)
        self._times = {role: Times(self._numerals, options.day_first) for role in _MOMENTS}
        self._parts: dict[str, list[np.ndarray]] = {}
        self._places: list[Any] = []
        self._id_lists: list[Any] = []
        self._rows = self._failed = 0
        self._left_out = Counter[str]()
        self._bad_priority: str | None = None
        self._has_cached = False

    def read(self, table: Table, name: str) -> None:
        if self._kind(table) != self._kind(self._table):
            raise TraceError(
                f"its format or columns differ from those of {self._files[0][1]}so they are not one trace; "
                "give a glob of the files that belong together"
            )
        self._table = table
        if not self._has_cached and not table.layout.positions.keys().isdisjoint(CACHED):
            self._has_cached = True
            self._parts |= {role: [np.zeros(self._rows, np.int32)] for role in CACHED}
        self._files.append((self._rows, name))
        for chunk in table.chunks([role for role in self._wanted if role in table.layout.positions]):
            self._add(chunk)

    def _kind(self, table: Table) -> tuple[Any, ...]:
        positions = table.layout.positions
        roles = [role for role in self._wanted if role in positions and role not in _IN_SOME_FILES]
        units = [duration_unit(table.header[positions[role]]) for role in roles if role in DURATIONS]
        return table.layout.format.name, table.delimiter, roles, units

    def _add(self, chunk: Chunk) -> None:
        files.check_rows(self._rows + self._failed + len(chunk.places))
        chunk = sifting.requests_in(chunk, self._left_out)
        rows = len(chunk.places)
        chunk = sifting.successes_in(chunk)
        if "waits" in chunk.columns and (waits := ~is_empty(chunk.columns.pop("waits"))).any():
            lacking = [is_empty(chunk.columns[role]) if role in chunk.columns else waits for role in CORE]
            if (waits := waits & np.any(lacking, axis=0)).any():
                raise TraceError(f"{self._where(chunk.places[waits.argmax()], 'waits')}: {WAITING_TURNS}")
        chunk = sifting.with_lengths_in(chunk, self._table.layout.format.has_other_calls)
        if len(chunk.places):
            for role in CACHED if self._has_cached else ():
                chunk.columns[role] = filled(
                    chunk.columns.get(role, pa.nulls(len(chunk.places))), pa.scalar(0)
                )
            for role in set(TIMINGS) & set(chunk.columns):  # an untimed request takes no time
                instant = chunk.columns.get("arrival") if role in _MOMENTS else pa.scalar(0)
                chunk.columns[role] = filled(chunk.columns[role], instant)
            # Lengths go first: being whole, they can reveal the file's decimal mark.
            for role, cells in sorted(chunk.columns.items(), key=lambda item: item[0] in _MOMENTS):
                try:
                    self._add_column(role, cells)
                except BadCell as bad:
                    value = cells[bad.row].as_py()
                    shown = "an empty cell" if value is None or value == "" else f"{value!r:.60}"
                    message = f"{self._where(chunk.places[bad.row], role)}: {shown} {bad.reason}"
                    if role != "priority":
                        raise bad.reported_as(message) from None
                    self._bad_priority = self._bad_priority or message
            self._places.append(
                chunk.places if isinstance(chunk.places, range) else np.array(chunk.places, np.int32)
            )
        self._rows += len(chunk.places)
        self._failed += rows - len(chunk.places)

    def finish(self, name: str) -> Trace:
        if self._rows == 0:
            failed = (
                "all of its requests failed, by its error column, or have no lengths; check which columns "
                "hold those, and rename an error column that means something else"
            )
            raise TraceError(failed if self._failed else "it holds no requests")
        columns = {}
        for role in list(self._parts):
            parts = self._parts.pop(role)
            columns[role] = np.concatenate(parts, dtype=np.int64) if role in CORE else np.concatenate(parts)
        if len(columns.get("priority", ())) not in (0, self._rows):
            self._bad_priority = self._bad_priority or "only some of its files have a priority column"
            del columns["priority"]
        moments = {
            role: times.collected() for role, times in self._times.items() if times.are_dates is not None
        }
        columns = moments | columns
        notes = [f"left out {count:,} requests {kind}" for kind, count in self._left_out.items() if count]
        server = recordings.settle(columns, notes) if self._table.layout.format is RECORDING else None
        sifting.add_cached(self._table, columns, notes)
        is_copy = sifting.copied_files(columns, self._files, notes)
        if len(self._files) > 1 and "arrival" in columns:
            if self._times["arrival"].are_dates or columns["arrival"].min() >= _EPOCH_TIMES:
                is_copy |= sifting.exported_twice(columns, self._files, is_copy, notes)
            else:
                notes += self._overlap(columns, is_copy)
        is_repeat = sifting.repeated_rows(columns, self._files, is_copy)
        if is_repeat.any():
            notes.append(f"merged {is_repeat.sum():,} rows into earlier ones with the same id and prompt")
        is_own = ~(is_copy | is_repeat)
        own_prompts = columns["prompt_tokens"].copy() if self._id_lists else is_own[:0]
        if "session" in columns:  # a copy's turns are not later ones
            columns["session"] = np.where(is_own, columns["session"], "")
        openers = join_turns(columns, notes) if "session" in columns else None
        if "client_wait" in columns and "arrival" in columns:
            columns["arrival"] = columns["arrival"] - columns["client_wait"]
        if server:
            recordings.complete_responses(columns, notes)

        rows: Any = slice(None)
        total = np.count_nonzero(is_own) + self._failed
        if min(columns["prompt_tokens"].min(), columns["response_tokens"].min()) == 0 or not is_own.all():
            rows = np.flatnonzero(is_own & (columns["prompt_tokens"] > 0) & (columns["response_tokens"] > 0))
            if len(rows) == 0:
                raise TraceError(
                    "every request has 0 prompt or response tokens; check which columns hold the lengths"
                )
        if "arrival" in columns and ((times := columns["arrival"][rows])[1:] < times[:-1]).any():
            rows = np.arange(len(columns["arrival"]))[rows][times.argsort(kind="stable")]
        for role in columns:
            columns[role] = columns[role][rows]
        dropped = total - len(columns["prompt_tokens"])
        if dropped:
            notes.insert(0, f"dropped {dropped:,} of {total:,} requests that failed or have 0 tokens")
        if self._bad_priority:
            notes.append(f"its priorities are not used ({self._bad_priority})")
        unit = self._to_seconds(columns, rows, notes) if "arrival" in columns else None
        format, hashes = self._table.layout.format, None
        unread = [name for name in self._table.header if _TIME_LIKE.search(str(name))]
        if unit is None and unread and format.name != NO_START_TIMES:
            notes.append(
                f"its column {unread[0]!r} is not read; if it holds the arrivals, name it with columns="
            )
        if self._id_lists:
            # A later turn's own ids do not begin its prompt; those of its session's first turn do.
            holders = np.arange(self._rows) if openers is None else openers
            is_native = unit in (None, "dates", format.unit)  # vLLM borrows Mooncake's names, not its blocks
            usual = format.hash_tokens if is_native else None
            tokens = server.get("block_size") if server else tokens_per_id(self._id_lists, own_prompts, usual)
            hashes = gather(self._id_lists, holders[rows], tokens)
        clients, at_once = pacing(self._table, columns, notes)
        return Trace(
            name, format.name, unit, columns, notes, hashes, clients, at_once, self._bad_priority, server
        )

    def _overlap(self, columns: dict[str, np.ndarray], is_copy: np.ndarray) -> list[str]:
        starts = sorted({row for row, _ in self._files if row < self._rows})
        if len(starts) < 2:
            return []
        firsts, lasts = (
            end.reduceat(columns["arrival"], starts)[~is_copy[starts]] for end in (np.minimum, np.maximum)
        )
        order = np.lexsort((lasts, firsts))
        if (firsts[order][1:] >= lasts[order][:-1]).all():
            return []
        return ["its files overlap in time, and are merged; if each has its own clock, read them one by one"]

    def _add_column(self, role: str, cells: Any) -> None:
        if role in _MOMENTS:
            return self._times[role].add(cells)
        if role == "hash_ids":
            return self._id_lists.append(id_lists(cells))
        if role in (*CORE, *CACHED):
            values = self._numerals.lengths(cells)
        elif role in ("session", "id"):
            values = as_numpy(as_text(cells))
            values = np.where(is_empty(cells), "", values) if role == "id" else values
        elif role == "priority":  # a request that names none has vLLM's default
            values = self._numerals.reals(filled(cells, pa.scalar(0)))
            require(
                (values % 1 == 0) & (abs(values) <= MAX_PRIORITY),
                "should be a whole number of up to 9 digits",
            )
            values = values.astype(np.int64)
        elif role == "gave_up":
            values = as_numpy(as_text(cells)) == "aborted"
        elif role in LABELS[1:] and self._table.layout.format is RECORDING:
            values = as_numpy(cells.cast(pa.float64()).fill_null(np.nan))
        elif role in ("true_long", "predicted_long", "async_scheduling", "is_fcfs"):
            values = flags(cells)
        else:
            values = self._numerals.reals(cells).astype(float)
            if role == "predicted_tokens":
                require(values >= 0, "should not be negative")
        self._parts.setdefault(role, []).append(values)

    def _to_seconds(self, columns: dict[str, np.ndarray], rows: Any, notes: list[str]) -> str:
        times, are_dates = columns["arrival"], self._times["arrival"].are_dates
        unit = "ns" if are_dates else self._options.time_unit or unit_of(self._table.layout.format, times)
        origin, per_second = times[0], PER_SECOND[unit]
        if (float(times[-1]) - float(origin)) / per_second > _LONGEST_GAP:
            gaps = np.diff(times.astype(float) / per_second)
            if gaps.max() > _LONGEST_GAP:
                odd_one = gaps.argmax() + (gaps.argmax() + 1 >= len(times) / 2)
                row = np.arange(self._rows)[rows][odd_one]
                file = next(name for first, name in reversed(self._files) if first <= row)
                raise TraceError(
                    f"{file}{self._where(np.concatenate(self._places)[row], 'arrival')}: this "
                    "time is over a year from its neighbour; do not mix epoch and relative "
                    "times, and check time_unit"
                )
        notes += doubts(times, bool(are_dates), None if self._options.time_unit else unit)
        times -= origin
        columns["arrival"] = times / per_second
        for role in set(TIMINGS) & set(columns):
            if role not in _MOMENTS:
                stated = duration_unit(self._table.header[self._table.layout.positions[role]])
                usual = self._options.time_unit or "s" if are_dates else unit
                columns[role] = columns[role] / PER_SECOND[stated or usual]
            elif self._times[role].are_dates == are_dates:
                columns[role] = (columns[role] - origin) / per_second
            else:
                raise TraceError(f"its arrival and {role} times should be both dates or both numbers")
        return "dates" if are_dates else unit

    def _where(self, place: int, role: str) -> str:
        return (
            f"{self._table.place} {place}, column "
            f"{str(self._table.header[self._table.layout.positions[role]]).strip()!r}"
        )
