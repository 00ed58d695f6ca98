"""From sessions of turns that wait to the columns of a trace. docs/traces.md explains each column."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qba_gym.engine.requests import MAX_TOKENS
from qba_gym.traffic.traces.collecting import LONGEST_GAP, Trace
from qba_gym.traffic.traces.errors import TraceError
from qba_gym.traffic.traces.files import check_rows
from qba_gym.traffic.traces.formats import WEKA
from qba_gym.traffic.traces.models import choose, usual_model
from qba_gym.traffic.traces.prefixes import Prefix, common_length

COLUMNS = {
    "arrival": "f8",
    "prompt_tokens": "i8",
    "response_tokens": "i8",
    "session": "i4",
    "turn": "i4",
    "after": "i4",
    "think": "f8",
    "joins": "i4",
    "shares_with": "i4",
    "shared_tokens": "i8",
}
NO_TOKENS = "lengths of 0 tokens raised to 1"
NO_THINK = "missing think times taken as 0"
_NO_IDS = "prompts without ids taken to extend the turn before, since they are at least as long"


@dataclass(slots=True, eq=False)
class Turn:
    prompt: int
    response: int
    after: "Turn | None" = None
    think: float = 0.0
    joins: "Turn | None" = None
    shares_with: "Turn | None" = None
    shared: int = 0
    ids: "Ids | None" = None  # only until its session has been read
    prefix: Prefix | None = None  # where its ids end
    block: int = 1  # tokens for each id
    row: int = 0
    model: str = ""

    def share(self, earlier: "Turn", tokens: int) -> None:
        """Keeps the longest offer, and the first of equals."""
        if (tokens := min(tokens, self.prompt, earlier.prompt + earlier.response)) > self.shared:
            self.shares_with, self.shared = earlier, tokens

    def extend(self, earlier: "Turn") -> None:
        self.share(earlier, self.prompt)


class Ids(NamedTuple):
    values: np.ndarray
    has_response: bool = False  # they go on past the prompt


class _Session(NamedTuple):
    name: str
    where: str
    start: float | None
    turns: list[Turn]


class Sessions:
    """Takes one session at a time, and keeps of its ids only what later sessions could share."""

    def __init__(self) -> None:
        self._sessions: list[_Session] = []
        self._trees = defaultdict[int, Prefix](Prefix)  # by the size of a block
        self._counts = Counter[str]()
        self._first_places: dict[str, str] = {}
        self._rows = 0

    def note(self, what: str, where: str) -> None:
        self._counts[what] += 1
        self._first_places.setdefault(what, where)

    def length(self, tokens: int, where: str) -> int:
        if tokens > MAX_TOKENS:
            raise TraceError(f"{where}: it has over {MAX_TOKENS:,} tokens; check its lengths")
        if tokens == 0:
            self.note(NO_TOKENS, where)
        return max(tokens, 1)

    def add(self, name: str, where: str, start: float | None, turns: list[Turn], is_local: bool) -> None:
        """`start` is in the file's unit. If `is_local`, the ids mean nothing in other sessions."""
        if not turns:
            return self.note("sessions without turns left out", where)
        self._rows += len(turns)
        check_rows(self._rows)
        turns[0].think = 0.0
        trees = defaultdict[int, Prefix](Prefix) if is_local else self._trees
        for turn in turns:
            self._compare_with_last(turn, trees[turn.block], where)
        for turn in turns:
            turn.ids = None
        if is_local:
            _share_prefixes(turns)
        self._sessions.append(_Session(name, where, start, turns))

    def _compare_with_last(self, turn: Turn, tree: Prefix, where: str) -> None:
        last = turn.after
        if last and turn.ids and last.ids and last.prefix:
            common = common_length(turn.ids.values, last.ids.values)
            turn.share(last, common * turn.block)
            if common >= last.prompt // turn.block and not last.ids.has_response:
                turn.extend(last)
            if common == last.prefix.length:  # so a long session need not walk down from the root
                tree = last.prefix
        elif last and not turn.shares_with and turn.prompt >= last.prompt:
            turn.extend(last)
            self.note(_NO_IDS, where)
        if turn.ids:
            turn.prefix = tree.add(turn.ids.values)

    def finish(self, name: str, format: str, unit: str, per_second: float, models: str | None) -> Trace:
        notes: list[str] = []
        # WEKA's sessions are made to be replayed on one server, whatever models they name.
        if self._sessions and (models or format != WEKA):
            own = [usual_model(turn.model for turn in session.turns) for session in self._sessions]
            self._sessions = list(itertools.compress(self._sessions, choose(own, models, name, notes)[0]))
        sessions, starts = self._in_order(per_second)
        names = self._unique_names(sessions)
        turns = [turn for session in sessions for turn in session.turns]
        _share_prefixes(turns)
        for row, turn in enumerate(turns):
            turn.row = row
        sizes = [len(session.turns) for session in sessions]
        values = {
            "prompt_tokens": [turn.prompt for turn in turns],
            "response_tokens": [turn.response for turn in turns],
            "session": np.repeat(np.arange(len(sizes)), sizes),
            "turn": [place for size in sizes for place in range(size)],
            "after": [turn.row - (turn.after or turn).row for turn in turns],
            "think": [turn.think for turn in turns],
            "joins": [(turn.joins or turn).row - turn.row for turn in turns],
            "shares_with": [turn.row - (turn.shares_with or turn).row for turn in turns],
            "shared_tokens": [turn.shared for turn in turns],
        } | ({"arrival": np.repeat(starts, sizes)} if starts else {})
        columns = {role: np.asarray(values[role], kind) for role, kind in COLUMNS.items() if role in values}
        notes += [
            f"{what}: {count:,}, the first at {self._first_places[what]}"
            for what, count in self._counts.items()
        ]
        return Trace(name, format, unit if starts else None, columns, notes, sessions=names)

    def _in_order(self, per_second: float) -> tuple[list[_Session], list[float]]:
        """With their starts in seconds from 0, if they have any."""
        if not self._sessions:
            raise TraceError("none of its sessions has a turn")
        untimed = [session for session in self._sessions if session.start is None]
        if len(untimed) == len(self._sessions):
            return untimed, []
        if untimed:
            raise TraceError(f"{untimed[0].where}: it has no start time; give all sessions one, or none")
        timed = sorted(((each.start or 0, each) for each in self._sessions), key=lambda pair: pair[0])
        starts = [(start - timed[0][0]) / per_second for start, _ in timed]
        if (is_far := np.diff(starts) > LONGEST_GAP).any():
            raise TraceError(
                f"{timed[is_far.argmax() + 1][1].where}: it starts over a year after the session before; do "
                "not mix epoch and relative times"
            )
        return [session for _, session in timed], starts

    def _unique_names(self, sessions: list[_Session]) -> list[str]:
        taken, uses, names = {session.name for session in sessions}, Counter[str](), []
        for session in sessions:
            name = session.name
            uses[name] += 1
            if uses[name] > 1:
                while (name := f"{session.name}#{uses[session.name]}") in taken:
                    uses[session.name] += 1
                taken.add(name)
                self.note("sessions numbered because an earlier one has their name", session.where)
            names.append(name)
        return names


def _share_prefixes(turns: Iterable[Turn]) -> None:
    """Offers each turn the longest prefix that one before it has."""
    for turn in turns:
        if turn.prefix:
            known, turn.prefix = turn.prefix.claim(turn), None
            if known.owner:
                # AIPerf's last block may be partial, and tokens' own ids may go on into the response.
                most = known.length if turn.block == 1 else known.owner.prompt
                turn.share(known.owner, min(known.length * turn.block, most))
