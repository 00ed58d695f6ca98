"""The few waiting requests that are worth choosing between, and how an agent sees them.

Each predicted class offers a staircase: its oldest request, then the next oldest with a strictly
shorter prompt, and so on. Any other request is both younger and no shorter than one of these.
The queue's rule must be SHORTEST_PROMPT.
"""

import numpy as np

from qba_gym._compile import Array, inlined
from qba_gym.scheduling import observation
from qba_gym.scheduling.state import LONG, NOBODY, SHORT, Queue
from qba_gym.scheduling.status import Status, budget_left, would_fit
from qba_gym.scheduling.tournament import best_ranked, lowest_key, next_below
from qba_gym.scheduling.waiting import oldest_waiting

PER_CLASS = 8
COUNT = 2 * PER_CLASS
CONTEXT = (*observation.NAMES, "prefill_budget", "kv_room", "long_is_oldest")
FEATURES = ("present", "predicted_long", "wait", "prompt", "predicted_tokens", "fits")

_BATCH_COLUMN, _FIRST_SLOT_COLUMN, _FEATURE_COUNT = len(observation.NAMES), len(CONTEXT), len(FEATURES)
# On log scales, rules such as wait / prompt are linear.
_WAIT_UNIT, LOG_MAX_WAIT, LOG_MAX_TOKENS = 0.01, np.log1p(1e5), np.log1p(2.0**20)


@inlined
def offer(queue: Queue, candidates: Array) -> None:
    """Fill `candidates` with handles, and NOBODY in empty slots."""
    for kind in (SHORT, LONG):
        _climb(queue, kind, candidates[kind * PER_CLASS :])


@inlined
def chosen(queue: Queue, candidates: Array, slot: int) -> int:
    """An empty slot means the oldest request."""
    return oldest_waiting(queue) if candidates[slot] == NOBODY else candidates[slot]


@inlined
def may_stand(queue: Queue, status: Status) -> bool:
    """Whether a pick may be kept for later batches: only if the shortest prompt would fit as it is made.

    Otherwise it was asked for in the hope of cache hits, and says little about who should wait for room.
    """
    return would_fit(status, queue.entries[best_ranked(queue)].prompt, status.first_tokens)


@inlined
def observe_candidates(queue: Queue, status: Status, now: float, candidates: Array, out: Array) -> None:
    observation.observe(queue, status, now, out)
    out[_BATCH_COLUMN] = budget_left(status) / status.token_budget
    out[_BATCH_COLUMN + 1] = max(status.kv_safe - status.kv_planned, 0.0) / status.kv_safe
    out[_BATCH_COLUMN + 2] = queue.state.waiting[LONG] and oldest_waiting(queue) == queue.state.oldest[LONG]
    for slot in range(COUNT):
        first = _FIRST_SLOT_COLUMN + slot * _FEATURE_COUNT
        for column, value in enumerate(_features(queue, status, now, candidates[slot])):
            out[first + column] = value


@inlined
def _climb(queue: Queue, kind: int, stairs: Array) -> None:
    for step in range(PER_CLASS):
        stairs[step] = NOBODY
    if queue.state.waiting[kind] == 0:
        return
    stairs[0] = queue.state.oldest[kind]
    shortest = lowest_key(queue, kind)
    # A staircase that does not fit is taken again in strides, evenly spaced in log length, to its end.
    for thinned in (False, True):
        for step in range(1, PER_CLASS):
            previous = stairs[step - 1]
            stairs[step] = NOBODY
            if previous != NOBODY and queue.entries[previous].prompt > shortest:
                bound = float(queue.entries[previous].prompt)
                if thinned:
                    bound = min(bound, bound * (shortest / bound) ** (1 / (PER_CLASS - step)) + 0.5)
                stairs[step] = next_below(queue, previous, bound)
        last = stairs[PER_CLASS - 1]
        if last == NOBODY or queue.entries[last].prompt == shortest:
            return


@inlined
def _features(queue: Queue, status: Status, now: float, handle: int) -> tuple[float, ...]:
    """The values of FEATURES, in its order."""
    if handle == NOBODY:
        return 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    entry = queue.entries[handle]
    return (
        1.0,
        float(entry.predicted_class),
        min(np.log1p((now - entry.arrival) / _WAIT_UNIT) / LOG_MAX_WAIT, 1.0),
        _log_tokens(entry.prompt),
        0.0 if np.isnan(entry.predicted_tokens) else _log_tokens(entry.predicted_tokens),
        # A whole block of first tokens is assumed: the true number would reveal a short response.
        1.0 if would_fit(status, entry.prompt, status.first_tokens) else 0.0,
    )


@inlined
def _log_tokens(tokens: float) -> float:
    return min(np.log(1.0 + tokens) / LOG_MAX_TOKENS, 1.0)


def waits_from(features: np.ndarray) -> np.ndarray:
    return np.expm1(features * LOG_MAX_WAIT) * _WAIT_UNIT


def prompts_from(features: np.ndarray) -> np.ndarray:
    return np.maximum(np.expm1(features * LOG_MAX_TOKENS).round(), 1)
