"""Logs with a JSON object for each session: WEKA's, which AgentX replays, and LLMServingSim's.

A prompt shares its longest common prefix with any earlier turn, by `hash_ids` (blocks of `block_size`, within
the session unless `hash_id_scope` is "global") or by `input_tok_ids`. If it has every full block of the
prompt that it follows, it is taken to go on with that turn's response too, unless `output_tok_ids` show
otherwise. Without ids, a prompt that is at least as long as the last is taken to extend it.

A sub-agent starts as long after its parent's last turn as it did in the recording, and the parent's first
turn that was sent after it ended waits for it. Its `t` may count from its own start or from the session's.
Its entry's `t` is its start, or its end if that lies `duration_ms` after the parent's answer, to within 2 s,
as in WEKA's files. A first turn's think time is not used, and in AIPerf's files (`session_tables.py`) a later
turn with a `timestamp` and no `delay` is sent at that time.

A missing think time is 0, a length of 0 becomes 1, a session without turns is left out, and a repeated name
gets a number, each with a warning. A negative delay, a missing length or an unknown type of entry is refused.
A session belongs to the model that had most of its turns. WEKA's are made to be replayed on one server, so
their models bring no warning.
"""

import array
import contextlib
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from qba_gym.engine.requests import MAX_TOKENS
from qba_gym.traffic.traces.cells import PER_SECOND
from qba_gym.traffic.traces.collecting import LONGEST_GAP, Trace
from qba_gym.traffic.traces.errors import TraceError
from qba_gym.traffic.traces.formats import WEKA, plain
from qba_gym.traffic.traces.json_tables import records_in
from qba_gym.traffic.traces.sessions import NO_THINK, Ids, Sessions, Turn

_USUAL_BLOCK = 64
_ROUNDING = 2.0  # seconds by which WEKA's times of one moment may differ
_DEEPEST = 50  # sub-agents inside each other
_NO_TIME = "entries without the t that says when a sub-agent starts and which turn waits for it"


class _Entry:
    """A JSON object, whose values are checked as they are read."""

    def __init__(self, record: Any, where: str) -> None:
        if not isinstance(record, dict):
            raise TraceError(f"{where} is not a JSON object; correct or remove it")
        self._values, self.where = {plain(key): value for key, value in record.items()}, where

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(plain(key))
        return default if value is None else value

    @property
    def model(self) -> str:
        return str(self.get("model", self.get("model_name", ""))).strip()

    def wrong(self, key: str, expected: str) -> TraceError:
        found = "missing" if self.get(key) is None else f"{self.get(key)!r:.60}"
        return TraceError(f"{self.where}: {key} is {found}, but should be {expected}; correct it")

    def number(self, key: str, least: float, most: float, expected: str) -> Any:
        """None if it is missing. Whole numbers stay exact."""
        if (value := self.get(key)) is None:
            return None
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = int(value) if value.isdigit() else float(value)
        if type(value) not in (int, float) or not least <= value <= most:
            raise self.wrong(key, expected)
        return value

    def moment(self, key: str) -> Any:
        return self.number(key, -1e30, 1e30, "a time")

    def seconds(self, key: str, unit: str = "s") -> float | None:
        value = self.number(key, 0, LONGEST_GAP * PER_SECOND[unit], f"from 0 to a year, in {unit}")
        return None if value is None else value / PER_SECOND[unit]

    def tokens(self, key: str, least: int = 0) -> int:
        expected = f"a whole number of tokens, from {least} to {MAX_TOKENS:,}"
        if (value := self.number(key, least, MAX_TOKENS, expected)) is None or value % 1:
            raise self.wrong(key, expected)
        return int(value)

    def ids(self, key: str) -> np.ndarray:
        """Empty if they are missing. An id of 2^63 or more is kept as the signed one with the same bits."""
        if isinstance(listed := self.get(key, []), list):
            with contextlib.suppress(OverflowError, TypeError):
                return np.array(array.array("q", listed), np.int64)
            with contextlib.suppress(OverflowError, TypeError):
                return np.array(array.array("Q", listed), np.uint64).view(np.int64)
            with contextlib.suppress(OverflowError, pa.ArrowException):  # written as 7.0 or "7"
                return pa.array(listed).cast(pa.int64()).to_numpy()
        raise self.wrong(key, "a list of 64-bit whole numbers")

    def entries(self, key: str) -> list["_Entry"]:
        if not isinstance(listed := self.get(key), list):
            raise self.wrong(key, "a list of turns")
        return [_Entry(each, f"{self.where}, {key}[{place}]") for place, each in enumerate(listed)]


class SessionLogs:
    def __init__(self, format: str) -> None:
        self._format, self._sessions = format, Sessions()

    def read(self, path: Path, file: str) -> None:
        """`file` begins the places in notes. Errors get it from the caller."""
        self._file = file
        key, read = ("id", self._weka) if self._format == WEKA else ("session_id", self._serving_sim)
        for place, record in records_in(path):
            session = _Entry(record, place)
            name = str(session.get(key, f"{path.name} {place}")).encode(errors="replace").decode()
            session.where += f", session {name!r:.60}" if session.get(key) is not None else ""
            self._model = session.model
            read(session, name)

    def finish(self, name: str, models: str | None) -> Trace:
        return self._sessions.finish(name, self._format, "ns", PER_SECOND["ns"], models)

    def _turn(self, entry: _Entry, keys: tuple[str, str], after: Turn | None, think: float | None) -> Turn:
        where = self._file + entry.where
        prompt, response = (self._sessions.length(entry.tokens(key), where) for key in keys)
        if think is None and after:
            self._sessions.note(NO_THINK, where)
        return Turn(prompt, response, after, think or 0.0, model=sys.intern(entry.model or self._model))

    def _serving_sim(self, session: _Entry, name: str) -> None:
        is_plain = not session.get("sub_requests") and session.get("input_toks") is not None
        is_plain |= session.get("sub_requests") is None
        turns: list[Turn] = []
        think = None
        for entry in [session] if is_plain else session.entries("sub_requests"):
            turn = self._turn(entry, ("input_toks", "output_toks"), turns[-1] if turns else None, think)
            prompt, response = entry.ids("input_tok_ids")[: turn.prompt], entry.ids("output_tok_ids")
            if len(prompt) == turn.prompt and len(response):
                turn.ids = Ids(np.concatenate([prompt, response[: turn.response]]), has_response=True)
            elif len(prompt):
                turn.ids = Ids(prompt)
            turns.append(turn)
            think = entry.seconds("tool_duration_ns", "ns")  # the tool runs after its turn
        start = session.moment("arrival_time_ns")
        self._sessions.add(name, self._file + session.where, start, turns, is_local=False)

    def _weka(self, session: _Entry, name: str) -> None:
        if (scope := session.get("hash_id_scope", "local")) not in ("local", "global"):
            raise session.wrong("hash_id_scope", "'local' or 'global'")
        has_block = session.get("block_size") is not None
        self._block = session.tokens("block_size", least=1) if has_block else _USUAL_BLOCK
        self._turns: list[Turn] = []
        self._agent(session, after=None, since=None, origin=0.0, depth=0)
        self._sessions.add(name, self._file + session.where, None, self._turns, scope == "local")

    def _agent(
        self, agent: _Entry, after: Turn | None, since: float | None, origin: float, depth: int
    ) -> tuple[list[Turn], float]:
        """Adds the turns of a session or sub-agent, whose `t` counts from `origin`.

        It follows the turn `after`, which ended at `since`. Returns the last turns that nothing waits for
        yet, its own and its sub-agents', and when they had all ended.
        """
        if depth > _DEEPEST:
            raise TraceError(f"{agent.where:.200}: its sub-agents are nested too deeply; remove it")
        last = None
        running: list[tuple[list[Turn], float]] = []
        entries = agent.entries("requests")
        needs_times = depth or any(entry.get("type") == "subagent" for entry in entries)
        for entry in entries:
            kind, time = entry.get("type", "n"), entry.moment("t")
            if time is None and needs_times:
                self._sessions.note(_NO_TIME, self._file + entry.where)
            sent = None if time is None else origin + time
            if since is None:  # the session starts with its first entry
                since = sent
            if kind == "subagent":
                running.append(self._sub_agent(entry, last or after, since, sent, depth))
                continue
            if kind not in ("n", "s"):
                raise entry.wrong("type", "'n', 's' or 'subagent'")
            think = entry.seconds("think_time")
            if depth and not last and sent is not None and since is not None:
                think = min(max(sent - since, 0.0), LONGEST_GAP)  # its own counts from the marker
            last = self._call(entry, last or after, think)
            since = None if sent is None else sent + (entry.seconds("api_time") or 0.0)
            for ends, ended in running:
                for end in ends if sent is None or ended <= sent else ():
                    end.joins = last
            running = [(ends, ended) for ends, ended in running if sent is not None and ended > sent]
        if last:
            running.append(([last], -math.inf if since is None else since))
        ended = max((ended for _, ended in running), default=-math.inf)
        return [end for ends, _ in running for end in ends], ended

    def _sub_agent(
        self, marker: _Entry, after: Turn | None, since: float | None, marked: float | None, depth: int
    ) -> tuple[list[Turn], float]:
        if not (entries := marker.entries("requests")):
            self._sessions.note("sub-agents without turns left out", self._file + marker.where)
            return [], -math.inf
        first = next((time for entry in entries if (time := entry.moment("t")) is not None), 0.0)
        duration = marker.seconds("duration_ms", "ms") or 0.0
        if marked is None:  # nothing places it, so it starts at once and the next turn waits
            return self._agent(marker, after, None, 0.0, depth + 1)[0], -math.inf
        is_relative = first < marked - _ROUNDING or first < marked / 2
        # WEKA's own files write the marker when the sub-agent returns, its duration after the parent's turn.
        gap = math.inf if since is None else marked - since
        if is_relative and abs(gap - duration) < min(_ROUNDING, gap):
            return self._agent(marker, after, since, marked - duration, depth + 1)[0], -math.inf
        ends, ended = self._agent(marker, after, since, marked if is_relative else 0.0, depth + 1)
        return ends, max(ended, marked + duration)

    def _call(self, entry: _Entry, after: Turn | None, think: float | None) -> Turn:
        turn = self._turn(entry, ("in", "out"), after, think)
        ids, full_blocks = entry.ids("hash_ids"), turn.prompt // self._block
        if len(ids) > 2 * (full_blocks + 1):
            raise TraceError(
                f"{entry.where}: {len(ids):,} hash_ids are too many for {turn.prompt:,} tokens in blocks of "
                f"{self._block}; correct the session's block_size"
            )
        if len(ids) or not full_blocks:
            turn.ids, turn.block = Ids(ids[:full_blocks]), self._block
        self._turns.append(turn)
        return turn
