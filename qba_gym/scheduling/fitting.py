"""LeastWork's favour for requests that fit the KV cache now, while the best-ranked one does not."""

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.scheduling.queue import is_overdue
from qba_gym.scheduling.state import LONG, SHORT, Queue
from qba_gym.scheduling.status import Status, as_if_none_ends, would_fit

_SCANNED = 128  # the oldest of each class, so that a choice takes the same time in a queue of any length


@inlined
def favours_fit(state: Record) -> bool:
    return state.setting.fit_weight != 1


@rarely_called
def best_with_fit(queue: Queue, status: Status, leader: int) -> int:
    """`leader` is the handle that `peek` gave."""
    state, status, best = queue.state, as_if_none_ends(status), leader
    first = queue.entries[leader]
    if is_overdue(state, first) or would_fit(status, first.prompt, status.first_tokens):
        return leader
    to_beat = _score(state, first) / state.setting.fit_weight
    for kind in (SHORT, LONG):
        handle = state.oldest[kind]
        for _ in range(min(state.waiting[kind], _SCANNED)):
            entry = queue.entries[handle]
            if would_fit(status, entry.prompt, status.first_tokens) and _score(state, entry) > to_beat:
                best, to_beat = handle, _score(state, entry)
            handle = entry.younger
    return best


@inlined
def _score(state: Record, entry: Record) -> float:
    return (state.now - entry.arrival + state.setting.head_start) / entry.rank_key
