"""Logs with a row for each turn that waits: AIPerf's, and the table that `load_trace` returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qba_gym.traffic.traces import cells
from qba_gym.traffic.traces.cells import PER_SECOND, as_numpy, filled, is_empty
from qba_gym.traffic.traces.collecting import LONGEST_GAP, Options, Trace
from qba_gym.traffic.traces.errors import BadCell, TraceError
from qba_gym.traffic.traces.files import check_rows
from qba_gym.traffic.traces.formats import AIPERF, CORE, LABELS, MODELS, SESSION_TABLE, plain
from qba_gym.traffic.traces.hashes import Hashes, id_lists, tokens_per_id
from qba_gym.traffic.traces.models import choose, pop_models, usual_model
from qba_gym.traffic.traces.sessions import COLUMNS, NO_THINK, NO_TOKENS, Ids, Sessions, Turn
from qba_gym.traffic.traces.tables import Table

_AIPERF_BLOCK = 512


def format_of(table: Table) -> str:
    """Its format's name, if it were to hold sessions."""
    format = table.layout.format
    if format.name == "qba-gym" and len({"session", "think", "after"} & set(map(plain, table.header))) > 1:
        return SESSION_TABLE
    return AIPERF if format.others.get("waits") == "delay" else format.name


class _Rows:
    """The rows of one or more tables, with NaN in a cell that is empty or that a file lacks."""

    unit: str

    def __init__(self, options: Options) -> None:
        self._options, self._unit = options, options.time_unit or self.unit
        self._parts: list[pd.DataFrame] = []
        self._id_lists: list[Any] = []
        self._unread: set[str] = set()
        self._count = 0

    def _positions(self, table: Table) -> Mapping[str, int]:
        raise NotImplementedError

    def read(self, table: Table, file: str) -> None:
        positions, numerals = self._positions(table), cells.Numerals(table.delimiter, self._options.decimal)
        self._unread |= {*LABELS, "priority", "error", "status"} & set(table.layout.positions)
        of_models = {role: at for role, at in table.layout.positions.items() if role in MODELS}
        for chunk in table.chunks({**positions, **of_models}):
            if not len(chunk.places):
                continue
            self._count += len(chunk.places)
            check_rows(self._count)
            names = chunk.columns.pop("session", pa.nulls(len(chunk.places))).cast(pa.string())
            names = as_numpy(pc.utf8_trim_whitespace(names.fill_null("")))
            part = {"file": file + table.place, "place": chunk.places, "name": names}
            part["model"] = np.asarray(pop_models(chunk.columns, len(names)))
            try:
                role = "hash_ids"
                self._id_lists.append(id_lists(chunk.columns.pop(role, pa.nulls(len(names)))))
                # Lengths go first: being whole, they can reveal the file's decimal mark.
                for role in sorted(chunk.columns, key=lambda role: role not in CORE[1:]):
                    part[role] = _numbers(chunk.columns[role], role, numerals)
            except BadCell as bad:
                where = _where(table.place, chunk.places[bad.row], names[bad.row])
                raise bad.reported_as(f"{where}: {table.header[positions[role]]} {bad.reason}") from None
            self._parts.append(pd.DataFrame(part))

    def _joined(self) -> pd.DataFrame:
        if not self._parts:
            raise TraceError("it holds no requests")
        return pd.concat(self._parts, ignore_index=True)

    def _unread_notes(self) -> list[str]:
        return [f"its {role} column is not read for sessions" for role in sorted(self._unread)]


def _numbers(column: Any, role: str, numerals: cells.Numerals) -> np.ndarray:
    if role in CORE[1:]:
        return numerals.lengths(column)
    empty = is_empty(column)
    return np.where(empty, np.nan, numerals.reals(filled(column, pa.scalar(0))))


def _where(file: str, place: int, name: str) -> str:
    return f"{file} {place:,}" + (f", session {name!r:.60}" if name else "")


def _place_of(rows: pd.DataFrame, is_meant: Any) -> str:
    return _where(*rows[["file", "place", "name"]].iloc[int(np.argmax(is_meant))])


def _require(rows: pd.DataFrame, is_good: Any, reason: str) -> None:
    if not np.all(is_good):
        raise TraceError(f"{_place_of(rows, ~np.asarray(is_good))}: {reason}")


class AiperfRows(_Rows):
    unit = "ms"

    def _positions(self, table: Table) -> Mapping[str, int]:
        roles = (*CORE, "session", "waits", "hash_ids")
        return {role: at for role, at in table.layout.positions.items() if role in roles}

    def finish(self, name: str, models: str | None) -> Trace:
        rows = self._joined().reindex(columns=["file", "place", "name", "model", *CORE, "waits"])
        per_second, sessions = PER_SECOND[self._unit], Sessions()
        rows["waits"] /= per_second
        is_fine = rows["waits"].fillna(0).between(0, LONGEST_GAP)
        _require(rows, is_fine, f"delay should be from 0 to a year, in {self._unit}; correct it")
        has_session = (rows["name"] != "") | ~(rows["waits"] > 0)
        _require(rows, has_session, "it has a delay, but no session_id to say which turn it follows; add one")
        lists = pa.concat_arrays(self._id_lists)
        hashes = Hashes.of(lists, tokens_per_id(lists, rows["prompt_tokens"].to_numpy(), _AIPERF_BLOCK))

        by_session: dict[Any, list[Any]] = {}
        for row in rows.itertuples():
            by_session.setdefault(row.name or row.Index, []).append(row)
        for own in by_session.values():
            first, turns = own[0], list[Turn]()
            for row in own:
                turns.append(_aiperf_turn(sessions, row, turns, (row.arrival - first.arrival) / per_second))
            where = _where(first.file, first.place, first.name)
            ids = hashes.ids[hashes.offsets[first.Index] : hashes.offsets[first.Index + 1]]
            if len(ids) and hashes.tokens:  # a later turn's own ids do not begin its prompt
                turns[0].ids, turns[0].block = Ids(ids), hashes.tokens
            elif len(ids):
                sessions.note("prompts whose hash_ids are not used, since they fit no size of block", where)
            start = None if np.isnan(first.arrival) else first.arrival
            sessions.add(first.name or where, where, start, turns, is_local=False)
        trace = sessions.finish(name, AIPERF, self._unit, per_second, models)
        return trace._replace(notes=trace.notes + self._unread_notes())


def _aiperf_turn(sessions: Sessions, row: Any, earlier: list[Turn], since_start: float) -> Turn:
    where, last = _where(row.file, row.place, row.name), earlier[-1] if earlier else None
    prompt = row.prompt_tokens + (last.prompt + last.response if last else 0)
    turn = Turn(sessions.length(prompt, where), sessions.length(row.response_tokens, where), last)
    turn.model = row.model
    if not last:
        return turn
    turn.extend(last)
    if not np.isnan(row.waits):
        turn.think = row.waits
    elif np.isnan(row.arrival):
        sessions.note(NO_THINK, where)
    elif 0 <= since_start <= LONGEST_GAP:  # it is sent at its own time
        turn.after, turn.think = None, since_start
    else:
        raise TraceError(f"{where}: its timestamp should be within a year after its first turn's; correct it")
    return turn


class SessionTable(_Rows):
    """Compiled code follows these links unchecked, so every one is checked here."""

    unit = "s"

    def _positions(self, table: Table) -> Mapping[str, int]:
        names = [plain(name) for name in table.header]
        if missing := [role for role in ("session", "think") if role not in names]:
            raise TraceError(f"its turns wait for each other, but it has no {missing[0]} column; add one")
        if twice := [role for role in COLUMNS if names.count(plain(role)) > 1]:
            raise TraceError(f"it has two columns named {twice[0]!r}; remove or rename one")
        return {role: names.index(plain(role)) for role in COLUMNS if plain(role) in names}

    def finish(self, name: str, models: str | None) -> Trace:
        rows, notes = self._joined(), self._unread_notes()
        if models or (rows["model"] != "").any():
            own = rows.groupby("name")["model"].agg(usual_model)
            rows = rows[rows["name"].isin(own.index[choose(own, models, name, notes)[0]])].copy()
        rows = self._in_order(rows)
        for what, is_meant in (
            (NO_TOKENS, (rows[[*CORE[1:]]] == 0).any(axis=1)),
            (NO_THINK, rows["think"].isna() & (rows["turn"] > 0)),
        ):
            if is_meant.any():
                notes.append(f"{what}: {is_meant.sum():,}, the first at {_place_of(rows, is_meant)}")
        rows[[*CORE[1:]]] = rows[[*CORE[1:]]].clip(lower=1).astype(np.int64)
        rows["think"] = rows["think"].fillna(0) / PER_SECOND[self._unit]
        _require(rows, rows["think"].between(0, LONGEST_GAP), "think should be from 0 to a year; correct it")
        _require(
            rows,
            (rows["turn"] > 0) | (rows["think"] == 0),
            "think is the wait before a turn, so it should be 0 for a session's first; correct it",
        )
        _complete_links(rows)
        columns = {role: np.array(rows[role], kind) for role, kind in COLUMNS.items() if role in rows}
        names = rows["name"][rows["turn"] == 0].tolist()
        unit = self._unit if "arrival" in rows else None
        return Trace(name, SESSION_TABLE, unit, columns, notes, sessions=names)

    def _in_order(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Sorted by start, session and turn, with all three filled in. The index is each row's old place."""
        _require(rows, rows["name"] != "", "session is empty; name each turn's session")
        rows["session"] = pd.factorize(rows["name"])[0]
        rows = rows.sort_values(["session", *(["turn"] if "turn" in rows else [])], kind="stable")
        places = rows.groupby("session").cumcount()
        in_turn = rows.get("turn", places) == places
        _require(rows, in_turn, "turn should count from 0 in each session, with none missing or repeated")
        rows["turn"] = places
        if "arrival" not in rows:
            return rows
        starts = rows["arrival"].to_numpy()[np.arange(len(rows)) - places]
        is_start = (rows["arrival"] == starts) | (rows["arrival"].isna() & (places > 0))
        _require(rows, is_start, "arrival should be the session's start, the same on all of its rows")
        rows["arrival"] = (starts - starts.min()) / PER_SECOND[self._unit]
        rows = rows.sort_values("arrival", kind="stable")
        rows["session"] = pd.factorize(rows["name"])[0]
        is_near = rows["arrival"].diff().fillna(0) <= LONGEST_GAP
        _require(rows, is_near, "it starts over a year after the session before; check time_unit")
        return rows


def _complete_links(rows: pd.DataFrame) -> None:
    """Checks the columns that point to other rows. Those that are missing make a plain chain."""
    row, turn = np.arange(len(rows)), rows["turn"].to_numpy()

    def link(role: str, default: Any, most: Any, meaning: str) -> np.ndarray:
        values = np.asarray(rows.get(role, default))
        is_good = (values >= 0) & (values <= most) & (values == np.floor(values))
        _require(rows, is_good, f"{role} should be 0, or {meaning}; correct it")
        rows[role] = values = values.astype(np.int64)
        return values

    later = rows.groupby("session").cumcount(ascending=False).to_numpy()
    after = link("after", np.minimum(turn, 1), turn, "a number of rows back within the session")
    link("joins", 0 * row, later, "a number of rows forward within the session")
    back = after * (np.asarray(rows.get("shared_tokens", 1)) != 0)
    back = link("shares_with", back, row, "a number of rows back within the table")
    has_moved = rows.index[row - back] != rows.index - back
    _require(
        rows,
        (back <= turn) | ~has_moved,
        "shares_with leads to another session, so the rows must be in order of arrival, session and turn",
    )
    prompt = rows["prompt_tokens"].to_numpy()
    most = np.minimum(prompt, (prompt + rows["response_tokens"].to_numpy())[row - back]) * (back > 0)
    meaning = "at most this prompt, and the prompt and response of the turn that shares_with leads to"
    rows["shares_with"] = back * (link("shared_tokens", most, most, meaning) > 0)
