"""What is known of a request's length and class: from its client's hints, or else from the fallback."""

import math
import numbers
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qba_gym.baselines import ShortestPredicted
from qba_gym.baselines.running import needs_classes
from qba_gym.envs.agent import Agent
from qba_gym.envs.kinds import kind_of
from qba_gym.scheduling.online import OnlineQueue
from qba_gym.vllm.plan import Plan, log

_MOST_TOKENS = 1_000_000
_REVIEWED = 100  # requests at a time
SOURCES = {
    "hints": "predictions come from its vllm_xargs",
    "learned": "it has no hints, so its length is predicted from the requests that have finished",
    "max_tokens": "it has no hints, so its max_tokens stands for its length",
    "none": "it has no hints, and goes without a prediction",
}

# How many tokens are read: for the start, for the first turn if it ends or else, and for the last turns.
_START, _LONGEST_OPENING, _OPENING, _TAIL = 12, 2048, 48, 4096
_AFTER_LAST_TURN = 32  # a chat's template only opens the answer there
_REMEMBERED = 16_384  # hashes


class Hints(NamedTuple):
    tokens: float | None
    is_long: bool | None


class Prediction(NamedTuple):
    is_long: bool
    tokens: float  # or NaN
    cues: int
    source: str
    hints: Hints
    beginnings: tuple[int, int]  # the hashes of its first turn and of its start


@dataclass(slots=True)
class Passage:
    """One request's way through the server."""

    handle: int
    prediction: Prediction
    priority: int
    queued: float  # on the queue's clock, where the others are on the machine's
    start: float | None = None
    first_token: float | None = None
    cached_tokens: int = 0


class Predictions:
    def __init__(self, plan: Plan, queue: OnlineQueue) -> None:
        policy, options = plan
        self._options, self._queue = options, queue
        self._openings, self._starts = _Familiar(), _Familiar()
        sets_rule = (
            isinstance(policy, Agent) and not kind_of(policy.env_id, policy.env_options()).has_candidates
        )
        reads_classes = (needs_classes(policy) or sets_rule) and options.long_by == "response"
        needs_lengths = reads_classes or isinstance(policy, ShortestPredicted)
        self._may_warn = needs_lengths and options.fallback != "learned"
        self._guesses = Counter[float | None]()  # of the latest requests without hints
        self._by_source, self.ignored = Counter[str](), 0

    def predict(
        self,
        prompt: int,
        hints: Any,
        max_tokens: int | None,
        ids: Sequence[int] = (),
        turn_ends: Sequence[Any] = (),
    ) -> Prediction:
        """`max_tokens` is None if the client set no limit. The ids in `turn_ends` may end a turn."""
        fallback, queue = self._options.fallback, self._queue
        opening = start = cues = 0
        if fallback == "learned" and len(ids):
            opening, start, *sizes = turns_of(ids, turn_ends)
            cues = queue.cues_of(self._openings.cue(opening), self._starts.cue(start), *sizes)
        tokens, is_long = given = self._read(hints)
        source = "hints" if tokens is not None or is_long is not None else fallback
        if is_learned := tokens is None and fallback == "learned":
            tokens = min(queue.predict(prompt, cues), max_tokens or math.inf)
        elif source == "max_tokens":
            tokens, source = max_tokens, "none" if max_tokens is None else source
        self._count(source, tokens)

        length = math.nan if tokens is None else float(tokens)
        has_typical = tokens is None and queue.state["predictions"]  # or it would count as the shortest
        filled = math.expm1(queue.state["log_prediction"]) if has_typical else length
        # Learned lengths are medians, which might never pass a cutoff.
        if self._options.long_by == "cache":  # which the follower looks up
            looks_long = False
        elif self._options.has_cutoff and not is_learned:
            looks_long = length > self._options.long_tokens
        else:
            looks_long = queue.classify(prompt, filled if self._options.long_by == "size" else length)
        is_long = bool(looks_long if is_long is None else is_long)
        return Prediction(is_long, filled, cues, source, given, (opening, start))

    def cut_short(self, prediction: Prediction) -> None:
        """A flood of such requests must not push out the beginnings that lengths were learned by."""
        opening, start = prediction.beginnings
        self._openings.forget_first(opening)
        self._starts.forget_first(start)

    def _read(self, hints: Any) -> Hints:
        hints = hints if isinstance(hints, Mapping) else {}
        tokens, is_long = hints.get("predicted_tokens"), hints.get("predicted_long")
        if tokens is not None and not _is_length(tokens):
            tokens = self._ignore("predicted_tokens", f"a number from 0 to {_MOST_TOKENS:,}")
        if is_long is not None and not _is_label(is_long):
            is_long = self._ignore("predicted_long", "0 or 1")
        return Hints(None if tokens is None else float(tokens), None if is_long is None else bool(is_long))

    def _ignore(self, name: str, allowed: str) -> Any:
        """The value is a client's, so it stays out of the log, which hears only of 1, 10, 100, ..."""
        self.ignored += 1
        if math.log10(self.ignored).is_integer():
            log.warning("qba-gym: %d hint(s) ignored so far; %s must be %s", self.ignored, name, allowed)
        return None

    def _count(self, source: str, tokens: float | None) -> None:
        """One `max_tokens` that nearly all clients send says no more than none does."""
        self._by_source[source] += 1
        if self._by_source[source] == 1:
            log.info("qba-gym: first request of its kind: %s", SOURCES[source])
        if not self._may_warn:
            return
        self._guesses[tokens] += source in ("max_tokens", "none")
        if self._by_source.total() % _REVIEWED == 0:
            if self._guesses[None] > _REVIEWED / 2 or max(self._guesses.values()) > 0.9 * _REVIEWED:
                self._may_warn = False
                log.warning(
                    "qba-gym: %s needs predictions, but most requests have no hint and no max_tokens of "
                    'their own, so the order is nearly FCFS; remove "fallback"',
                    self._options.policy,
                )
            self._guesses.clear()


class _Familiar:
    """A beginning that no earlier prompt had says nothing of an application, and so is no cue."""

    def __init__(self) -> None:
        self._seen = OrderedDict[int, bool]()  # whether it has come again

    def cue(self, beginning: int) -> int:
        if beginning in self._seen:
            self._seen[beginning] = True
            self._seen.move_to_end(beginning)
            return beginning
        self._seen[beginning] = False
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        return 0

    def forget_first(self, beginning: int) -> None:
        """When room is needed, unless it has come again."""
        if self._seen.get(beginning) is False:
            self._seen.move_to_end(beginning, last=False)


def turns_of(ids: Sequence[int], turn_ends: Sequence[int]) -> tuple[int, int, int, int]:
    """The arguments of the predictor's `cues_of`."""
    head, backwards = tuple(ids[:_LONGEST_OPENING]), tuple(ids[: -_TAIL - 1 : -1])
    end = next((token for token in backwards[:_AFTER_LAST_TURN] if token in turn_ends), None)
    if end is None or backwards[:2] == (end, end):  # which is padding, and no turn
        return hash(head[:_OPENING]), hash(head[:_START]), 0, 0
    last = backwards.index(end)
    question = _find(backwards, end, last + 1)
    answer = _find(backwards, end, question + 1)
    first = _find(head, end, 0)
    opening = head[: first if first < len(head) else _OPENING]
    # A turn that reaches back to the prompt's start is the system prompt, and no answer.
    return hash(opening), hash(head[:_START]), question - last, (answer - question) * (answer < len(ids))


def _find(ids: tuple[int, ...], token: int, start: int) -> int:
    try:
        return ids.index(token, start)
    except ValueError:
        return len(ids)


def _is_length(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and bool(0 <= value <= _MOST_TOKENS)


def _is_label(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and value in (0, 1)
