"""The few waiting requests that are worth choosing between.

Each predicted class offers its oldest request, then the next oldest with a strictly shorter prompt, and so
on. Any other request is both younger and no shorter than one of these. The queue's rule must be
SHORTEST_PROMPT.
"""

import numpy as np

from qba_gym._compile import Array, Record, inlined
from qba_gym.scheduling.fitting import favours_fit, score_with_fit
from qba_gym.scheduling.rules import LONG, SHORT, rank_key
from qba_gym.scheduling.state import NOBODY, Queue
from qba_gym.scheduling.status import Status, as_if_none_ends, would_fit
from qba_gym.scheduling.tournament import best_ranked, is_ahead, lowest_key, next_below
from qba_gym.scheduling.waiting import oldest_waiting

PER_CLASS = 8
COUNT = 2 * PER_CLASS


@inlined
def offer(queue: Queue, candidates: Array) -> None:
    """Fill `candidates` with handles, and NOBODY in empty slots."""
    for kind in (SHORT, LONG):
        _list_shorter(queue, kind, candidates[kind * PER_CLASS :])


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
def _list_shorter(queue: Queue, kind: int, slots: Array) -> None:
    for step in range(PER_CLASS):
        slots[step] = NOBODY
    if queue.state.waiting[kind] == 0:
        return
    slots[0] = queue.state.oldest[kind]
    shortest = lowest_key(queue, kind)
    # A list that does not fit is taken again in strides, evenly spaced in log length, to its end.
    for thinned in (False, True):
        for step in range(1, PER_CLASS):
            previous = slots[step - 1]
            slots[step] = NOBODY
            if previous != NOBODY and queue.entries[previous].prompt > shortest:
                bound = float(queue.entries[previous].prompt)
                if thinned:
                    bound = min(bound, bound * (shortest / bound) ** (1 / (PER_CLASS - step)) + 0.5)
                slots[step] = next_below(queue, previous, bound)
        last = slots[PER_CLASS - 1]
        if last == NOBODY or queue.entries[last].prompt == shortest:
            return


_SCANNED = 64  # at each end of a class, so that a pick takes the same time in a queue of any length
_HEAD_START = 0.1  # of the oldest request's wait


@inlined
def widen(queue: Queue, now: float, candidates: Array) -> None:
    """Call this after `offer`."""
    for kind in (SHORT, LONG):
        _fill(queue, now, kind, candidates[kind * PER_CLASS : (kind + 1) * PER_CLASS])


@inlined
def _fill(queue: Queue, now: float, kind: int, slots: Array) -> None:
    state, taken = queue.state, 0
    while taken < PER_CLASS and slots[taken] != NOBODY:
        taken += 1
    old, young = state.oldest[kind], state.youngest[kind]
    head_start = _HEAD_START * (now - queue.entries[old].arrival) + 1e-9
    for turn in range(min(state.waiting[kind], 2 * _SCANNED) if taken < PER_CLASS else 0):
        if turn & 1:
            handle, young = young, queue.entries[young].older
        else:
            handle, old = old, queue.entries[old].younger
        is_offered = False
        for slot in range(taken):
            is_offered |= slots[slot] == handle
        promise, slot = _promise(state, queue.entries[handle], now, head_start), PER_CLASS
        while not is_offered and slot > taken:  # an insertion sort, which drops the last
            other = slots[slot - 1]
            if other != NOBODY and _promise(state, queue.entries[other], now, head_start) >= promise:
                break
            if slot < PER_CLASS:
                slots[slot] = other
            slot -= 1
            slots[slot] = handle


@inlined
def _promise(state: Record, entry: Record, now: float, head_start: float) -> float:
    """The wait over the size. Under a limit it is the smallest that is still in time, as for Deadline."""
    to_compute, wait = float(entry.prompt - entry.cached_tokens), now - entry.arrival
    if state.terms.ttft_limit < np.inf:
        is_in_time = wait + to_compute * state.terms.time_per_prompt_token <= entry.ttft_limit
        return 1 / to_compute if is_in_time else -to_compute
    response = entry.predicted_tokens if entry.predicted_tokens > 1 else 1.0
    return (wait + head_start) ** 4 / (response**2 * to_compute**3)


@inlined
def best_slot(queue: Queue, status: Status, candidates: Array, settings: Array) -> int:
    """The first setting is the rule's. The second keeps the queue's own while it ranks by that."""
    state, entries, status, best = queue.state, queue.entries, as_if_none_ends(status), 0
    settings[1] = state.setting
    _rank_by(queue, candidates, settings[0])
    for slot in range(1, len(candidates)):
        if candidates[slot] == NOBODY:
            continue
        if candidates[best] == NOBODY or _is_ahead(
            state, status, entries[candidates[slot]], entries[candidates[best]]
        ):
            best = slot
    _rank_by(queue, candidates, settings[1])
    return best


@inlined
def _rank_by(queue: Queue, candidates: Array, setting: Record) -> None:
    queue.state.setting = setting
    for handle in candidates:
        queue.entries[handle].rank_key = rank_key(queue.state, queue.entries[handle])


@inlined
def _is_ahead(state: Record, status: Status, one: Record, other: Record) -> bool:
    if favours_fit(state):
        own, others = score_with_fit(state, status, one), score_with_fit(state, status, other)
        return own > others or (own == others and one.id < other.id)
    return is_ahead(state, one, other)
