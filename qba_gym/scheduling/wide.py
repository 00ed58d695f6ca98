"""Wide candidates: the slots that the staircases leave empty go to other promising requests.

A staircase knows only age and prompt length. These are chosen by a rough index that also knows the predicted
response, the prefix cache and the limit on the time to first token. The agent still makes the choice.
"""

import numpy as np

from qba_gym._compile import Array, Record, inlined
from qba_gym.scheduling.candidates import PER_CLASS
from qba_gym.scheduling.state import LONG, NOBODY, SHORT, Queue

_SCANNED = 64  # at each end of a class, so that a pick takes the same time in a queue of any length
_HEAD_START = 0.1  # of the oldest request's wait


@inlined
def widen(queue: Queue, now: float, candidates: Array) -> None:
    """Call this after `offer`."""
    for kind in (SHORT, LONG):
        _fill(queue, now, kind, candidates[kind * PER_CLASS : (kind + 1) * PER_CLASS])


@inlined
def _fill(queue: Queue, now: float, kind: int, slots: Array) -> None:
    state, stairs = queue.state, 0
    while stairs < PER_CLASS and slots[stairs] != NOBODY:
        stairs += 1
    old, young = state.oldest[kind], state.youngest[kind]
    head_start = _HEAD_START * (now - queue.entries[old].arrival) + 1e-9
    for turn in range(min(state.waiting[kind], 2 * _SCANNED) if stairs < PER_CLASS else 0):
        if turn & 1:
            handle, young = young, queue.entries[young].older
        else:
            handle, old = old, queue.entries[old].younger
        is_offered = False
        for slot in range(stairs):
            is_offered |= slots[slot] == handle
        promise, slot = _promise(state, queue.entries[handle], now, head_start), PER_CLASS
        while not is_offered and slot > stairs:  # an insertion sort, which drops the last
            rival = slots[slot - 1]
            if rival != NOBODY and _promise(state, queue.entries[rival], now, head_start) >= promise:
                break
            if slot < PER_CLASS:
                slots[slot] = rival
            slot -= 1
            slots[slot] = handle


@inlined
def _promise(state: Record, entry: Record, now: float, head_start: float) -> float:
    """The wait over the size. Under a limit it is the smallest that is still in time, as for Deadline."""
    to_compute, wait = float(entry.prompt - entry.cached_tokens), now - entry.arrival
    if state.terms.ttft_limit < np.inf:
        is_in_time = wait + to_compute * state.terms.time_per_prompt_token <= state.terms.ttft_limit
        return 1 / to_compute if is_in_time else -to_compute
    response = entry.predicted_tokens if entry.predicted_tokens > 1 else 1.0
    return (wait + head_start) ** 4 / (response**2 * to_compute**3)
