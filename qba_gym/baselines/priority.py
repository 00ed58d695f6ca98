"""A user's own scheduler, written in NumPy."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines.base import Baseline
from qba_gym.scheduling.rules import SHORTEST_PROMPT
from qba_gym.scheduling.status import Status, as_if_none_ends

Scorer = Callable[[np.recarray, float], np.ndarray]


class Server(NamedTuple):
    """As the batch is being formed. Amounts are in tokens."""

    kv_capacity: int
    kv_used: int
    kv_room: float  # a prompt of less than this fits
    token_budget: int
    budget_left: int
    running: int
    running_limit: int
    evicted: int


def _server_of(status: Status) -> Server:
    known = as_if_none_ends.py_func(status)  # type: ignore[attr-defined]
    kv = known.kv_capacity, known.kv_used, max(known.kv_safe - known.kv_planned, 0.0)
    budget = known.token_budget, known.token_budget - known.decode_tokens - known.prefill_tokens
    return Server(*kv, *budget, known.running, known.running_limit, known.preempted)


@dataclass(frozen=True)
class Priority(Baseline, rule=SHORTEST_PROMPT):  # by which the engine tells whether any pick could fit
    """Before each admission, `fn(waiting, now)` scores the queue. The oldest of the highest goes next.

    `waiting` is a read-only record array, oldest first, with `id`, `arrival`, `wait`, `prompt_tokens`,
    `priority`, `predicted_long`, `predicted_tokens` and, with prefix caching, `cached_tokens`. `oracle=True`
    adds `response_tokens` and `true_long`, and marks the policy as an oracle in tables. On a server that
    schedules by priority, it holds only the tier in turn. A score of -inf only puts a request last, and
    cannot hold it back.

    A function that needs a third argument is given the `Server`, as in `fn(waiting, now, server)`.
    """

    fn: Callable[..., Any]
    _: KW_ONLY
    oracle: bool = False

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise InputError(f"Priority needs a function fn(waiting, now), not {self.fn!r:.80}")

    def __repr__(self) -> str:
        """Without the function's address, since this names the policy in tables."""
        return f"Priority({getattr(self.fn, '__name__', type(self.fn).__name__)})"


def takes(fn: Callable[..., Any], arguments: int) -> bool:
    with contextlib.suppress(ValueError):  # a built-in may have no signature
        try:
            inspect.signature(fn).bind(*[None] * arguments)
        except TypeError:
            return False
    return True


def scorer_of(priority: Priority, status: Callable[[], Status]) -> Scorer:
    """Its function of the queue and the time, with its results checked."""
    if takes(priority.fn, 2) or not takes(priority.fn, 3):
        return functools.partial(_scores, priority, priority.fn)
    return functools.partial(_scores, priority, lambda *given: priority.fn(*given, _server_of(status())))


def _scores(priority: Priority, fn: Scorer, waiting: np.recarray, now: float) -> np.ndarray:
    try:
        scores = np.asarray(fn(waiting, now))
    except (AttributeError, ValueError) as error:
        if not priority.oracle and any(name in str(error) for name in ("response_tokens", "true_long")):
            error.add_note("A real scheduler cannot know this. To use it, declare Priority(fn, oracle=True).")
        elif "recarray" in str(error) or "no field" in str(error):
            error.add_note(f"Here `waiting` has the fields {', '.join(waiting.dtype.names or ())}.")
        raise
    if scores.shape != waiting.shape or scores.dtype.kind not in "biuf":
        raise InputError(
            f"Priority's function must return one number per waiting request, shape {waiting.shape}, "
            f"but it returned {scores.dtype} values of shape {scores.shape}"
        )
    return scores


def scores_of(scorer: Scorer, waiting: np.recarray, now: float) -> np.ndarray:
    scores = scorer(waiting, now)
    if np.isnan(scores).any():
        raise InputError(
            f"Priority's function gave request {waiting['id'][np.isnan(scores)][0]} a NaN score at "
            f"t = {now:g} s. Look for 0 / 0, or for predicted_tokens without a numeric predictor"
        )
    return scores
