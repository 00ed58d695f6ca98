"""Episodes cut from a trace, and the paper's rescaling of them."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from qba_gym._checks import MAX_TIERS, InputError
from qba_gym.engine.requests import (
    MAX_HASH_IDS,
    MAX_TOKENS,
    REPORTING_SEEDS,
    TRAINING_SEEDS,
    Prefixes,
    check_fit,
    named_runs,
)
from qba_gym.scenario import MAX_REQUESTS, Engine, Workload
from qba_gym.traffic.generator import MIN_PROMPT
from qba_gym.traffic.labels import are_labels
from qba_gym.traffic.traces.collecting import Trace, identity_of
from qba_gym.traffic.traces.formats import FORMATS
from qba_gym.traffic.traces.hashes import has_too_many
from qba_gym.traffic.traces.reading import at_rate
from qba_gym.traffic.traces.shared import LARGE_BYTES, content_digest, open_trace

_GOLDEN_SECTION = 0.381966
_CHECKED_AT_ONCE = 1 << 20
_HASHED_FORMATS = [format.name for format in FORMATS if format.hash_tokens]


class Part(NamedTuple):
    """The rows from which one range of seeds takes its episodes."""

    first: int
    rows: int
    windows: int
    stride: int


class Windows:
    """The split's consecutive runs of `episode_length` requests."""

    def __init__(self, trace: Trace, workload: Workload, caches_prefixes: bool | None) -> None:
        """`caches_prefixes` is None on a server that cannot."""
        self._workload = workload
        self._kept: dict[int, dict[str, np.ndarray]] = {}
        self.trace = trace._replace(hashes=None)
        self.names = [*trace.columns]
        self._find_prefixes(trace, caches_prefixes)
        self._cut(workload)
        if self.episode_length > MAX_REQUESTS:
            raise InputError(f"an episode holds at most {MAX_REQUESTS:,} requests; set workload.requests")
        notes = [*self.trace.notes, *self._clipping_notes()]
        if workload.long_tokens is not None and "true_long" in self.trace.columns:
            notes.append("its own true_long column is used, not workload.long_tokens")
        predicted = self.trace.columns.get("predicted_tokens")
        if predicted is not None and are_labels(predicted, self.trace.columns["response_tokens"]):
            notes.append("its predicted_tokens are all from 0 to 1; put labels in predicted_long instead")
        if caches_prefixes is None and trace.format in _HASHED_FORMATS:
            notes.append('its hash_ids are used only by engine.server = "vllm" with prefix caching')
        if notes:
            warnings.warn(f"{self.trace.name}: {'; '.join(notes)}", stacklevel=2)

    def _find_prefixes(self, trace: Trace, caches_prefixes: bool | None) -> None:
        self.prefixes = _prefixes_of(trace, self._workload)
        self._first_prefix = trace.hashes.offsets if trace.hashes and self.prefixes else None

    def _cut(self, workload: Workload) -> None:
        rows = len(self.trace.columns["arrival"])
        self._first, end = (round(share * rows) for share in workload.split)
        self._rows = end - self._first
        bounds = self._part_bounds()
        fewest = min(end - first for first, end in bounds)
        self.episode_length: int = workload.requests or fewest
        if not 0 < self.episode_length <= fewest:
            where = f"{'the smallest of the parts of ' if workload.parts else ''}split {workload.split}"
            raise InputError(
                f"the trace has {fewest:,} requests in {where}, too few for an episode of "
                f"{max(self.episode_length, 1):,}; lower workload.requests or widen workload.split"
            )
        self._training, self._validation, self._test = (_part(*ends, self.episode_length) for ends in bounds)

    def _part_bounds(self) -> list[tuple[int, int]]:
        """For training, validation and testing. Without shares, each has every row."""
        first, rows, shares = self._first, self._rows, self._workload.parts
        if shares is None:
            return [(first, first + rows)] * 3
        ends = (round(share * rows) for share in (0, shares[0], shares[0] + shares[1], 1))
        return list(itertools.pairwise(first + end for end in ends))

    @functools.cached_property
    def digest(self) -> str:
        return content_digest(self.trace)

    @functools.cached_property
    def identity(self) -> str:
        return identity_of(self.trace.columns)

    @property
    def rows(self) -> range:
        return range(self._first, self._first + self._rows)

    @property
    def test_rows(self) -> range:
        return range(self._test.first, self._test.first + self._test.rows)

    def __getstate__(self) -> dict[str, Any]:
        is_large = sum(column.nbytes for column in self.trace.columns.values()) >= LARGE_BYTES
        return {**vars(self), "trace": None, "digest": self.digest} if is_large else vars(self)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, trace=stored["trace"] or open_trace(stored["_workload"]))
        if stored["trace"] is None and content_digest(self.trace) != self.digest:
            raise InputError(
                f"{self.trace.name} has changed since this env read it; restore it, or make a new env"
            )

    def __deepcopy__(self, _: Any) -> "Windows":
        return self.under(self._workload)  # nothing writes to the columns, so a copy shares them

    def under(self, workload: Workload) -> "Windows":
        """The same windows, for a workload that differs in neither its split nor its length."""
        other = object.__new__(type(self))  # a copy would go through `__getstate__`, and open the trace again
        vars(other).update(vars(self), _workload=workload)
        return other

    def narrowed_to(self, seeds: Iterable[int], workload: Workload) -> "Windows":
        narrow = self.under(workload)
        narrow._kept = {self.first_row(seed): self._window(seed) for seed in seeds}
        narrow.trace = self.trace._replace(columns={})
        return narrow

    def first_row(self, seed: int) -> int:
        if seed in TRAINING_SEEDS:  # any offset, so that a short trace still gives varied episodes
            return self._training.first + seed % (self._training.rows - self.episode_length + 1)
        part = self._test if seed in REPORTING_SEEDS else self._validation
        return part.first + seed * part.stride % part.windows * self.episode_length

    def rows_of(self, seed: int) -> slice:
        return slice(first := self.first_row(seed), first + self.episode_length)

    def index(self, seed: int) -> int:
        """Which of the non-overlapping windows this seed's episode starts in."""
        return (self.first_row(seed) - self._first) // self.episode_length

    def _window(self, seed: int) -> dict[str, np.ndarray]:
        rows = self.rows_of(seed)
        if rows.start in self._kept:
            return dict(self._kept[rows.start])
        return {name: column[rows] for name, column in self.trace.columns.items()}

    def take(self, seed: int, rate: float | None) -> dict[str, np.ndarray]:
        workload, columns = self._workload, self._window(seed)
        arrival = columns["arrival"] - columns["arrival"][0]
        columns["arrival"] = at_rate(arrival, rate) if rate else arrival
        columns["prompt_tokens"], columns["response_tokens"] = self._lengths(columns)
        if "predicted_tokens" in columns:
            columns["predicted_tokens"] = columns["predicted_tokens"] * workload.token_scale
        return columns

    def prefixes_in(self, seed: int, columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The columns of `Requests` that name the tokens of what `take` gave, if there are `prefixes`."""
        assert self._first_prefix is not None and self.prefixes  # noqa: PT018
        offsets = self._first_prefix[self.first_row(seed) :][: self.episode_length + 1]
        named = np.floor(np.diff(offsets) * self.prefixes.tokens_per_name)
        return {"first_prefix": offsets[:-1], "prefix_tokens": np.minimum(columns["prompt_tokens"], named)}

    def priorities(self) -> set[int]:
        """The trace's own, for a scenario that needs them, so this refuses those that it cannot use."""
        name, column = self.trace.name, self.trace.columns.get("priority", ())
        if self.trace.bad_priority:
            raise InputError(
                f"{name}: {self.trace.bad_priority}; write each priority as a number, the lowest for the "
                "first"
            )
        if len(found := np.unique(column)) > MAX_TIERS:
            raise InputError(
                f"{name} has {len(found):,} priorities, and the limit is {MAX_TIERS}; group them into fewer"
            )
        if len(found) and self._workload.priorities:
            warnings.warn(f"{name}: its own priority column is used, not workload.priorities", stacklevel=4)
        return set(found.tolist())

    def check_window(self, engine: Engine, seed: int) -> None:
        self._check_rows(engine, self.first_row(seed), self._window(seed))

    def check_split(self, engine: Engine) -> None:
        end = self._first + self._rows
        for first in range(self._first, end, _CHECKED_AT_ONCE):
            rows = slice(first, min(first + _CHECKED_AT_ONCE, end))
            self._check_rows(
                engine, first, {name: self.trace.columns[name][rows] for name in self._shortest()}
            )

    def _check_rows(self, engine: Engine, first: int, columns: dict[str, np.ndarray]) -> None:
        prompt, response = self._lengths(columns)
        where = f"{self.trace.name}, counting from 0 as load_trace does"
        check_fit(engine, prompt, response, lambda index: f"{where}: request {first + index}")

    def _lengths(self, columns: dict[str, np.ndarray]) -> list[np.ndarray]:
        scale, longest = self._workload.token_scale, self._workload.max_tokens or MAX_TOKENS
        return [
            np.clip(columns[name] * scale, shortest, longest).astype(np.int64)
            for name, shortest in self._shortest().items()
        ]

    def _shortest(self) -> dict[str, int]:
        return {"prompt_tokens": 1 if self._workload.token_scale == 1 else MIN_PROMPT, "response_tokens": 1}

    def _clipping_notes(self) -> list[str]:
        scale, longest = self._workload.token_scale, self._workload.max_tokens or MAX_TOKENS
        too_long = too_short = np.zeros(self._rows, bool)
        for name, shortest in self._shortest().items():
            lengths = self.trace.columns[name][self._first : self._first + self._rows]
            too_long = too_long | (lengths >= (longest + 1) / scale)
            too_short = too_short | (lengths < shortest / scale)
        notes = {
            f"clipped to workload.max_tokens = {longest:,} (None turns this off)": too_long,
            f"raised to {MIN_PROMPT} prompt tokens or 1 response token after scaling": too_short,
        }
        return [
            f"{rows.sum():,} of {self._rows:,} requests {note}" for note, rows in notes.items() if rows.any()
        ]


def _part(first: int, end: int, episode_length: int) -> Part:
    windows = (end - first) // episode_length
    return Part(first, end - first, windows, stride_for(windows))


def stride_for(windows: int) -> int:
    """One that shares no factor with the count visits every window once, spread over the trace."""
    stride = max(1, round(windows * _GOLDEN_SECTION))
    while math.gcd(stride, windows) != 1:
        stride += 1
    return stride


def _prefixes_of(trace: Trace, workload: Workload) -> Prefixes | None:
    if trace.hashes is None or len(trace.hashes.ids) == 0:
        if workload.hash_tokens:
            warnings.warn(f"{trace.name}: no hash_ids are in use, so hash_tokens has no effect", stacklevel=4)
        return None
    tokens = workload.hash_tokens or trace.hashes.tokens
    if tokens is None:
        raise InputError(
            f"{trace.name}: set workload.hash_tokens to the prompt tokens that each hash id stands for"
        )
    if has_too_many(np.diff(trace.hashes.offsets), trace.columns["prompt_tokens"], tokens):
        warnings.warn(
            f"{trace.name}: its prompts have too many hash ids for blocks of {tokens:,} tokens, so cache "
            "hits will be overstated; correct workload.hash_tokens",
            stacklevel=4,
        )
    if len(trace.hashes.ids) > MAX_HASH_IDS:
        raise InputError(f"{trace.name}: it has over {MAX_HASH_IDS:,} hash ids, the limit; split it")
    return Prefixes(named_runs(trace.hashes.offsets, trace.hashes.ids), tokens * workload.token_scale)
