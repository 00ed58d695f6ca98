"""A user's own scheduler, written in NumPy."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines.base import Baseline
from qba_gym.scheduling.state import SHORTEST_PROMPT


@dataclass(frozen=True)
class Priority(Baseline):
    """Before each admission, `fn(waiting, now)` scores the queue. The oldest of the highest goes next.

    `waiting` is a read-only record array, oldest first, with `id`, `arrival`, `wait`, `prompt_tokens`,
    `priority`, `predicted_long`, `predicted_tokens` and, with prefix caching, `cached_tokens`. `oracle=True`
    adds `response_tokens` and `true_long`, and marks the policy as an oracle in tables. On a server that
    schedules by priority, it holds only the tier in turn.
    """

    fn: Callable[[Any, float], Any]
    _: KW_ONLY
    oracle: bool = False
    _rule = SHORTEST_PROMPT  # by which the engine tells whether any pick could fit

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise InputError(f"Priority needs a function fn(waiting, now), not {self.fn!r:.80}")

    def __repr__(self) -> str:
        """Without the function's address, since this names the policy in tables."""
        return f"Priority({getattr(self.fn, '__name__', type(self.fn).__name__)})"


def raw_scores_of(priority: Priority, waiting: np.recarray, now: float) -> np.ndarray:
    try:
        scores = np.asarray(priority.fn(waiting, now))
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


def scores_of(priority: Priority, waiting: np.recarray, now: float) -> np.ndarray:
    scores = raw_scores_of(priority, waiting, now)
    if np.isnan(scores).any():
        raise InputError(
            f"Priority's function gave request {waiting['id'][np.isnan(scores)][0]} a NaN score at "
            f"t = {now:g} s. Look for 0 / 0, or for predicted_tokens without a numeric predictor"
        )
    return scores
