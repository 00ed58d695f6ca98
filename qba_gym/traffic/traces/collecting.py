"""From the chunks of one or more tables to checked columns in arrival order."""

import contextlib
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import union_categoricals

from qba_gym.scenario.sections import MAX_PRIORITY
from qba_gym.traffic.traces import cells, corrections, files, formats, layouts, models
from qba_gym.traffic.traces.cells import PER_SECOND, filled, is_empty
from qba_gym.traffic.traces.errors import BadCell, HasSessions, OptionNeededError, TraceError
from qba_gym.traffic.traces.formats import (
    CACHED,
    CORE,
    DURATIONS,
    LABELS,
    MODELS,
    OF_SPANS,
    RECORDING,
    TIMINGS,
    USUAL,
)
from qba_gym.traffic.traces.hashes import Hashes, gather, id_lists, tokens_per_id
from qba_gym.traffic.traces.marks import NOT_REQUESTS, pop_failures
from qba_gym.traffic.traces.models import Origin
from qba_gym.traffic.traces.spans import SPAN_TIMINGS, Spans
from qba_gym.traffic.traces.tables import Chunk, Table

_MOMENTS = ("arrival", "first_token", "finish")
_TIME_LIKE = re.compile(r"time|date|arriv|created|start|sent|_at$|(^|_)ts?$", re.IGNORECASE)
_IN_SOME_FILES = ("error", "waits", "priority", "phase", "served_from_cache", *USUAL, *CACHED, *MODELS)
_IN_SOME_SPANS = (*OF_SPANS, *SPAN_TIMINGS, "input_tokens", "output_tokens")
LONGEST_GAP = 365 * 86_400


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
    sessions: list[str] | None = None  # their names, if its rows are turns that wait for each other
    models: Mapping[str, int] = {}  # the requests of each, unless the user said that one server ran them all
    has_linked_files: bool = False  # their spans refer to each other, so none can be read alone
    origin: Origin | None = None


def identity_of(columns: Mapping[str, np.ndarray]) -> str:
    """The same for the same requests, however they were saved or read."""
    lengths = (np.ascontiguousarray(columns[name], np.int64) for name in CORE[1:])
    return hashlib.sha256(b"".join(hashlib.sha256(column.data).digest() for column in lengths)).hexdigest()


class Collector:
    def __init__(self, table: Table, options: Options, wanted: Sequence[str]) -> None:
        self.table, self._options, self._wanted = table, options, wanted
        self._format = table.layout.format
        self._names: list[str] = []  # of the files
        self._starts: list[int] = []  # the first row of each
        self._numerals = cells.Numerals(table.delimiter, options.decimal)
        self._times = {role: cells.Times(self._numerals, options.day_first) for role in _MOMENTS}
        self._parts: dict[str, list[np.ndarray]] = {}
        self._places: list[Any] = []
        self._id_lists: list[Any] = []
        self._rows = self._failed = 0
        self._left_out = Counter[str]()
        self._notes: list[str] = []
        self._bad_priority: str | None = None
        self._has_cached = self._has_linked_files = False
        self._column_names: dict[str, Any] = {}  # of each role, in the last file that had it
        self._models: list[pd.Categorical] = []
        self._spans = Spans() if table.layout.has_spans else None

    def read(self, table: Table, name: str) -> None:
        if self._kind(table) != self._kind(self.table):
            raise TraceError(
                f"its format or columns differ from those of {self._names[0]}so they are not one trace; "
                "give a glob of the files that belong together"
            )
        self.table, self._format = table, table.layout.format
        if not self._has_cached and not table.layout.positions.keys().isdisjoint(CACHED):
            self._has_cached = True
            self._parts |= {role: [np.zeros(self._rows, np.int32)] for role in CACHED}
        self._names.append(name)
        self._notes += [name + note for note in table.notes]
        self._starts.append(self._rows)
        positions = table.layout.positions
        self._column_names |= {role: table.name_of(role) for role in positions}
        wanted = (*self._wanted, *(OF_SPANS if self._spans else ()))
        for chunk in table.chunks({role: positions[role] for role in wanted if role in positions}):
            self._add(chunk)

    def _kind(self, table: Table) -> tuple[Any, ...]:
        positions = table.layout.positions
        optional = (*_IN_SOME_FILES, *(_IN_SOME_SPANS if table.layout.has_spans else ()))
        roles = [role for role in self._wanted if role in positions and role not in optional]
        units = [formats.duration_unit(table.name_of(role)) for role in roles if role in DURATIONS]
        return table.layout.format.name, table.layout.has_spans, table.delimiter, roles, units

    def _add(self, chunk: Chunk) -> None:
        files.check_rows(self._rows + self._failed + len(chunk.places))
        for role, (marks, kind) in NOT_REQUESTS.items():
            if role in chunk.columns:
                with self._naming_bad_cell(chunk, role):
                    is_marked = marks(chunk.columns[role])
                del chunk.columns[role]
                self._left_out[kind] += int(is_marked.sum())
                chunk = chunk.keep(~is_marked)
        if self._spans:
            names = models.pop_models(chunk.columns, len(chunk.places))
            chunk = self._spans.calls_in(chunk, pop_failures(chunk), names, len(self._names))
        else:
            self._failed += len(chunk.places)
            chunk = self._successes_in(chunk)
            self._failed -= len(chunk.places)
            self._models.append(models.pop_models(chunk.columns, len(chunk.places), self.table.model))
        columns, places = chunk
        self._rows += len(places)
        if len(places) == 0:
            return
        for role in CACHED if self._has_cached else ():
            columns[role] = filled(columns.get(role, pa.nulls(len(places))), pa.scalar(0))
        for role in set(TIMINGS) & set(columns):  # an untimed request takes no time
            instant = columns.get("arrival") if role in _MOMENTS else pa.scalar(0)
            columns[role] = filled(columns[role], instant)
        # Lengths go first: being whole, they can reveal the file's decimal mark.
        for role, column in sorted(columns.items(), key=lambda item: item[0] in _MOMENTS):
            try:
                with self._naming_bad_cell(chunk, role):
                    self._add_column(role, column)
            except TraceError as error:
                if role != "priority":
                    raise
                self._bad_priority = self._bad_priority or str(error)
        self._places.append(places if isinstance(places, range) else np.array(places, np.int32))

    @contextlib.contextmanager
    def _naming_bad_cell(self, chunk: Chunk, role: str) -> Iterator[None]:
        try:
            yield
        except BadCell as bad:
            value = chunk.columns[role][bad.row].as_py()
            shown = "an empty cell" if value is None or value == "" else f"{value!r:.60}"
            raise bad.reported_as(
                f"{self._where(chunk.places[bad.row], role)}: {shown} {bad.reason}"
            ) from None

    def _successes_in(self, chunk: Chunk) -> Chunk:
        if (has_failed := pop_failures(chunk)).any():
            chunk = chunk.keep(~has_failed)
        if "waits" in chunk.columns or "session" in chunk.columns:
            self._check_none_waits(chunk)
        # In a log of requests alone, a row with just one length stays, so that it is refused as damaged.
        lengths = [chunk.columns[role] for role in CORE[2 if self._format.has_other_calls else 1 :]]
        if all(column.null_count or not pa.types.is_integer(column.type) for column in lengths):
            return chunk.keep(~np.all([*map(is_empty, lengths)], axis=0))
        return chunk

    def _check_none_waits(self, chunk: Chunk) -> None:
        blank = pa.nulls(len(chunk.places))
        waits = ~is_empty(chunk.columns.pop("waits", blank))
        if self._format.name == formats.SERVING_SIM:
            if (waits & is_empty(chunk.columns["prompt_tokens"])).any():
                raise layouts.unrecognised(self.table.header, {})
        elif (is_untimed := is_empty(chunk.columns.get("arrival", blank))).any():
            names = cells.as_text(chunk.columns.get("session", blank)).to_pandas()
            if (is_untimed & (waits | (names.duplicated(keep=False) & (names != "")))).any():
                raise HasSessions(formats.AIPERF)

    def _add_column(self, role: str, column: Any) -> None:
        if role in _MOMENTS:
            return self._times[role].add(column)
        if role == "hash_ids":
            return self._id_lists.append(id_lists(column))
        if role in (*CORE, *CACHED):
            values = self._numerals.lengths(column)
        elif role == "session":
            values = cells.as_numpy(cells.as_text(column))
        elif role == "id":
            values = cells.as_names(column)
        elif role == "priority":  # a request that names none has vLLM's default
            values = self._numerals.reals(filled(column, pa.scalar(0)))
            cells.require(
                (values % 1 == 0) & (abs(values) <= MAX_PRIORITY),
                "should be a whole number of up to 9 digits",
            )
            values = values.astype(np.int64)
        elif role == "gave_up":
            values = cells.as_numpy(cells.as_text(column)) == "aborted"
        elif role in LABELS[1:] and self._format is RECORDING:
            values = cells.as_numpy(column.cast(pa.float64()).fill_null(np.nan))
        elif role in ("true_long", "predicted_long", "async_scheduling", "is_fcfs"):
            values = cells.flags(column)
        else:
            values = self._numerals.reals(column).astype(float)
            if role == "predicted_tokens":
                cells.require(values >= 0, "should not be negative")
        self._parts.setdefault(role, []).append(values)

    def finish(self, name: str, chosen_models: str | None) -> Trace:
        columns = self._joined()
        notes = [f"left out {count:,} requests {kind}" for kind, count in self._left_out.items() if count]
        notes += self._notes
        server = corrections.settle_recording(columns, notes) if self._format is RECORDING else None
        corrections.add_cached(self.table, columns, notes)
        is_own, row_models = self._requests_in(columns, notes)
        own_prompts = columns["prompt_tokens"].copy() if self._id_lists else is_own[:0]
        openers = corrections.join_turns(columns, is_own, notes) if "session" in columns else None
        if "client_wait" in columns and "arrival" in columns:
            columns["arrival"] = columns["arrival"] - columns["client_wait"]
        if server:
            corrections.complete_responses(columns, notes)

        rows, total = _usable_in_order(columns, is_own), np.count_nonzero(is_own) + self._failed
        if dropped := total - len(row_models := row_models[rows]):
            notes.insert(0, f"dropped {dropped:,} of {total:,} requests that failed or have 0 tokens")
        is_chosen, counts = models.choose(row_models, chosen_models, name, notes)
        origin = _origin_of(columns, rows, row_models, is_chosen)
        if not is_chosen.all():
            rows = np.arange(self._rows)[rows][is_chosen]
        for role in columns:
            columns[role] = columns[role][rows]
        has_cache_hit = "cachehit" in map(formats.plain, self.table.header)
        if has_cache_hit and "served_from_cache" not in self._column_names:
            notes.append(
                "its cache_hit is not read; if it marks answers that no server gave, say so with "
                "columns={'served_from_cache': 'cache_hit'}"
            )
        if self._bad_priority:
            notes.append(f"its priorities are not used ({self._bad_priority})")
        unit = self._to_seconds(columns, rows, notes) if "arrival" in columns else None
        if self._spans and {"latency", "finish"} <= set(columns):  # a span ends a little after its request
            latency = columns.pop("latency")
            columns["finish"] = np.where(latency > 0, columns["arrival"] + latency, columns["finish"])
        unread = [name for name in self.table.header if _TIME_LIKE.search(str(name))]
        if unit is None and unread and self._format.name != formats.NO_START_TIMES:
            notes.append(
                f"its column {unread[0]!r} is not read; if it holds the arrivals, name it with columns="
            )
        trace = Trace(
            name, self._format.name, unit, columns, notes, bad_priority=self._bad_priority, server=server
        )
        trace = trace._replace(models=counts, has_linked_files=self._has_linked_files)
        if origin and unit:
            trace = trace._replace(
                origin=origin._replace(start=origin.start / PER_SECOND["ns" if unit == "dates" else unit])
            )
        if not self._id_lists:
            return trace
        lists = pa.concat_arrays(self._id_lists)
        # vLLM's timed traces borrow Mooncake's names, but neither its unit nor its blocks.
        is_native = unit in (None, "dates", self._format.unit)
        usual = self._format.hash_tokens if is_native else None
        tokens = server.get("block_size") if server else tokens_per_id(lists, own_prompts, usual)
        # A later turn's own ids do not begin its prompt; those of its session's first turn do.
        holders = np.arange(self._rows) if openers is None else openers
        return trace._replace(hashes=gather(lists, holders[rows], tokens))

    def _requests_in(self, columns: dict[str, np.ndarray], notes: list[str]) -> tuple[np.ndarray, Any]:
        """Which rows are a request of their own, and each row's model."""
        if self._spans:
            is_own, row_models, self._failed, self._has_linked_files = self._spans.requests(columns, notes)
            for role in DURATIONS:
                if role in columns and not columns[role].any():
                    del columns[role]
            if "finish" not in self._wanted:
                del columns["finish"]
            if self._spans.have_ids:
                return is_own, row_models
        else:
            is_own, row_models = np.ones(self._rows, bool), union_categoricals(self._models)
        are_dates = bool(self._times["arrival"].are_dates)
        return is_own & ~corrections.repeats(columns, self._starts, self._names, are_dates, notes), row_models

    def _joined(self) -> dict[str, np.ndarray]:
        if self._rows == 0 and self._spans:
            raise OptionNeededError(
                "none of its spans is a call that succeeded and has token counts (an agent's or tool's span "
                "only sums calls); if those are not under gen_ai.usage, name them with "
                "columns={'prompt_tokens': ..., 'response_tokens': ...}"
            )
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
        return moments | columns

    def _to_seconds(self, columns: dict[str, np.ndarray], rows: Any, notes: list[str]) -> str:
        times, are_dates = columns["arrival"], self._times["arrival"].are_dates
        unit = "ns" if are_dates else self._options.time_unit or cells.unit_of(self._format, times)
        origin, per_second = times[0], PER_SECOND[unit]
        if (float(times[-1]) - float(origin)) / per_second > LONGEST_GAP:
            gaps = np.diff(times.astype(float) / per_second)
            if gaps.max() > LONGEST_GAP:
                odd_one = gaps.argmax() + (gaps.argmax() + 1 >= len(times) / 2)
                row = np.arange(self._rows)[rows][odd_one]
                file = self._names[np.searchsorted(self._starts, row, "right") - 1]
                raise TraceError(
                    f"{file}{self._where(np.concatenate(self._places)[row], 'arrival')}: this "
                    "time is over a year from its neighbour; do not mix epoch and relative "
                    "times, and check time_unit"
                )
        notes += cells.doubts(times, bool(are_dates), None if self._options.time_unit else unit)
        times -= origin
        columns["arrival"] = times / per_second
        for role in set(TIMINGS) & set(columns):
            if role not in _MOMENTS:
                stated = formats.duration_unit(self._column_names[role])
                usual = self._options.time_unit or "s" if are_dates else unit
                columns[role] = columns[role] / PER_SECOND[stated or usual]
            elif self._times[role].are_dates == are_dates:
                columns[role] = (columns[role] - origin) / per_second
            else:
                raise TraceError(f"its arrival and {role} times should be both dates or both numbers")
        return "dates" if are_dates else unit

    def _where(self, place: int, role: str) -> str:
        return f"{self.table.place} {place}, column {str(self._column_names[role]).strip()!r}"


def _origin_of(
    columns: dict[str, np.ndarray], rows: Any, row_models: Any, is_chosen: np.ndarray
) -> Origin | None:
    """With its start in the log's own unit."""
    if "arrival" not in columns or len(pd.unique(row_models)) < 2:
        return None
    log, times = identity_of({role: columns[role][rows] for role in CORE[1:]}), columns["arrival"][rows]
    shares = [f"{log}#{model}" for model in sorted(pd.unique(row_models[is_chosen]))]
    return Origin(shares, float(times[is_chosen.argmax()] - times[0]))


def _usable_in_order(columns: dict[str, np.ndarray], is_own: np.ndarray) -> Any:
    """The rows to keep, by arrival. A slice if they need no change, so that a large log is not copied."""
    is_usable = is_own & (columns["prompt_tokens"] > 0) & (columns["response_tokens"] > 0)
    if not is_usable.any():
        raise TraceError(
            "every request has 0 prompt or response tokens; check which columns hold the lengths"
        )
    rows = slice(None) if is_usable.all() else np.flatnonzero(is_usable)
    if "arrival" in columns and ((times := columns["arrival"][rows])[1:] < times[:-1]).any():
        return np.arange(len(is_own))[rows][times.argsort(kind="stable")]
    return rows
