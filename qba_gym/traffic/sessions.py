"""Episodes of whole sessions, cut from a trace whose turns wait, and the runs of tokens that turns share."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from qba_gym._checks import InputError
from qba_gym.engine.requests import MAX_HASH_IDS, REPORTING_SEEDS, TRAINING_SEEDS, Prefixes, named_runs
from qba_gym.scenario import Engine, Workload, limits_of
from qba_gym.traffic.traces.collecting import Trace
from qba_gym.traffic.traces.reading import at_rate
from qba_gym.traffic.windows import Part, Windows, stride_for

_ROUTERS_BLOCK = 64.0  # the tokens by which a router measures its record of prompts
_NAMED = 3  # sessions in a message


class SessionWindows(Windows):
    """An episode has as many consecutive sessions as fit in `episode_length` turns."""

    def _cut(self, workload: Workload) -> None:
        turn = self.trace.columns["turn"]
        self._openers = np.append(np.flatnonzero(turn == 0), len(turn))
        self._first, end = (self._opener_from(round(share * len(turn))) for share in workload.split)
        self._rows = end - self._first
        bounds = [tuple(map(self._opener_from, ends)) for ends in self._part_bounds()]
        if any(first == end for first, end in bounds):
            where = f"{'each part of ' * bool(workload.parts)}split {workload.split}"
            raise InputError(
                f"{self.trace.name} has too few sessions to put one in {where}; widen workload.split, or "
                "give a longer trace"
            )
        self.episode_length = min(workload.requests or len(turn), max(end - first for first, end in bounds))
        sizes = np.diff(self._openers)
        sizes[(self._openers[:-1] < self._first) | (self._openers[:-1] >= end)] = 0
        if sizes.max() > self.episode_length:
            raise InputError(
                f"{self.trace.name}: session {self._names()[sizes.argmax()]!r:.80} has {sizes.max():,} "
                "turns, and an episode takes whole sessions; raise workload.requests to at least that"
            )
        self._starts = [self._window_starts(*ends) for ends in bounds]
        self._training, self._validation, self._test = (
            Part(first, end - first, len(starts), stride_for(len(starts)))
            for (first, end), starts in zip(bounds, self._starts, strict=True)
        )

    def _names(self) -> list[str]:
        assert self.trace.sessions is not None
        return self.trace.sessions

    def _opener_from(self, row: int) -> int:
        return int(self._openers[np.searchsorted(self._openers, row)])

    def _window_starts(self, first: int, end: int) -> list[int]:
        starts = [first]
        while (following := self._end_of(starts[-1], end)) + self.episode_length <= end:
            starts.append(following)
        return starts

    def _end_of(self, first: int, end: int) -> int:
        last = min(first + self.episode_length, end)
        return int(self._openers[np.searchsorted(self._openers, last, "right") - 1])

    def _part_of(self, seed: int) -> tuple[Part, list[int]]:
        place = 0 if seed in TRAINING_SEEDS else 2 if seed in REPORTING_SEEDS else 1
        return (self._training, self._validation, self._test)[place], self._starts[place]

    def first_row(self, seed: int) -> int:
        part, starts = self._part_of(seed)
        if seed not in TRAINING_SEEDS:
            return starts[seed * part.stride % part.windows]
        latest = part.first + max(part.rows - self.episode_length, 0)
        low, high = np.searchsorted(self._openers, [part.first, latest + 1])
        return int(self._openers[low + seed % (high - low)])

    def rows_of(self, seed: int) -> slice:
        first, part = self.first_row(seed), self._part_of(seed)[0]
        return slice(first, self._end_of(first, part.first + part.rows))

    def index(self, seed: int) -> int:
        return bisect.bisect_right(sorted({*itertools.chain(*self._starts)}), self.first_row(seed)) - 1

    def take(self, seed: int, rate: float | None) -> dict[str, np.ndarray]:
        """The rate counts sessions."""
        columns = super().take(seed, None)
        opens, first = columns["turn"] == 0, columns["session"][0]
        places = columns["session"] - first
        if rate:
            columns["arrival"] = at_rate(columns["arrival"][opens], rate, "sessions")[places]
        if self._workload.max_think is not None:
            columns["think"] = np.minimum(columns["think"], self._workload.max_think)
        columns["session"] = np.array(self._names()[first : first + opens.sum()], object)[places]
        return columns

    def _find_prefixes(self, trace: Trace, caches_prefixes: bool | None) -> None:
        self.prefixes = None
        if caches_prefixes:
            scale, columns = self._workload.token_scale, self.trace.columns
            shared = columns["shares_with"], (columns["shared_tokens"] * scale).astype(np.int64)
            prompts, responses = self._lengths(columns)
            self.prefixes, *self._runs = _runs_of(prompts, responses, *shared, self._workload.shared_prefix)

    def prefixes_in(self, seed: int, columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """A response is named too, since a later prompt may go on with it."""
        first, runs = (each[self.rows_of(seed)] for each in self._runs)
        named = columns["prompt_tokens"] + columns["response_tokens"]
        return {"first_prefix": first, "runs": runs, "prefix_tokens": named}

    def too_long_for(self, engine: Engine) -> str | None:
        """What a user must be told of the sessions that this server would reject a turn of."""
        rows, longest = slice(self._first, self._first + self._rows), limits_of(engine).longest_request
        columns = {name: column[rows] for name, column in self.trace.columns.items()}
        found = np.unique(columns["session"][sum(self._lengths(columns)) > (longest or np.inf)])
        if len(found) == 0:
            return None
        named = ", ".join(f"{self._names()[session]!r:.80}" for session in found[:_NAMED])
        return (
            f"{self.trace.name}: {len(found):,} session(s), such as {named}, have a turn of over {longest:,} "
            "tokens, which the server rejects, so the turns that wait for it are lost and charged for; raise "
            "engine.max_model_len and engine.kv_capacity, or lower workload.token_scale"
        )


def _runs_of(
    prompts: np.ndarray, responses: np.ndarray, shares_with: np.ndarray, shared: np.ndarray, common: int
) -> tuple[Prefixes, np.ndarray, np.ndarray]:
    """The runs, where each turn's begin among them, and how many it has.

    A turn owns its tokens beyond those that it shares, and they are cut into runs where later turns branch
    off. Owner 0 has the `common` tokens with which all prompts begin, so turn t is owner t + 1.
    """
    begins, ends, sources = [0], [common, *(prompts + responses).tolist()], [0]
    cuts: dict[int, set[int]] = defaultdict(set)
    turns = zip(prompts.tolist(), shares_with.tolist(), shared.tolist(), strict=True)
    for owner, (prompt, back, tokens) in enumerate(turns, 1):
        source = owner - back if back else 0
        tokens = min(max(min(tokens, ends[source]), common), prompt)
        if tokens > ends[source] or tokens <= common:
            source = 0
        while source and tokens <= begins[source]:
            source = sources[source]
        begins.append(tokens)
        sources.append(source)
        cuts[source].add(tokens)

    ids: list[int] = []
    run_ends: list[int] = []
    firsts, counts = [0] * len(ends), [0] * len(ends)
    for owner, (source, begin, end) in enumerate(zip(sources, begins, ends, strict=True)):
        first = firsts[source]
        last = bisect.bisect_right(run_ends, begin, first, first + counts[source])
        if last < len(ids):  # or else it goes on with its source's list, as most turns do
            first, inherited = len(ids), slice(first, last)
            ids += ids[inherited]
            run_ends += run_ends[inherited]
        own = sorted(cut for cut in {*cuts.get(owner, ()), end} if cut > begin)
        ids += range(len(ids), len(ids) + len(own))
        run_ends += own
        firsts[owner], counts[owner] = first, len(ids) - first
        if len(ids) > MAX_HASH_IDS // 10:
            raise InputError("these sessions' prompts branch too often to be held in memory; split the trace")
    names = named_runs(np.arange(len(ids) + 1), np.array(ids))
    prefixes = Prefixes(names, _ROUTERS_BLOCK, np.array(run_ends, np.int32))
    return prefixes, np.array(firsts[1:]), np.array(counts[1:])
