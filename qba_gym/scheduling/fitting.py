"""LeastWork's favour for requests that fit the KV cache now, and among those for the ones that fill it."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.scheduling.queue import is_overdue
from qba_gym.scheduling.rules import LONG, SHORT, reads_fit
from qba_gym.scheduling.state import Queue
from qba_gym.scheduling.status import Status, as_if_none_ends, would_fit

_SCANNED = 128  # the oldest of each class, so that a choice takes the same time in a queue of any length
_reads_fit = inlined(reads_fit)


@inlined
def favours_fit(state: Record) -> bool:
    return _reads_fit(state.setting)


@rarely_called
def best_with_fit(queue: Queue, status: Status, leader: int) -> int:
    """`leader` is the handle that `peek` gave."""
    state, status, best = queue.state, as_if_none_ends(status), leader
    first = queue.entries[leader]
    fits = would_fit(status, first.prompt, status.first_tokens)
    if is_overdue(state, first) or (fits and state.setting.fill_weight == 0):
        return leader
    to_beat = score_with_fit(state, status, first)
    for kind in (SHORT, LONG):
        handle = state.oldest[kind]
        for _ in range(min(state.waiting[kind], _SCANNED)):
            entry = queue.entries[handle]
            if would_fit(status, entry.prompt, status.first_tokens):
                score = score_with_fit(state, status, entry)
                best, to_beat = (handle, score) if score > to_beat else (best, to_beat)
            handle = entry.younger
    return best


@inlined
def score_with_fit(state: Record, status: Status, entry: Record) -> float:
    setting = state.setting
    score = (state.now - entry.arrival + setting.head_start) / entry.rank_key
    if not would_fit(status, entry.prompt, status.first_tokens):
        return score / setting.fit_weight
    if setting.fill_weight == 0:
        return score
    return score * np.exp(setting.fill_weight * min(entry.prompt / (status.kv_safe - status.kv_planned), 1.0))
