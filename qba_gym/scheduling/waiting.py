"""Requests that have not started: a linked list for each predicted class, oldest first."""

import numpy as np

from qba_gym._compile import Array, Record, inlined
from qba_gym.scheduling.rules import LONG, SHORT
from qba_gym.scheduling.state import NOBODY, Queue, count_waiting


@inlined
def link(queue: Queue, handle: int) -> None:
    state, entry = queue.state, queue.entries[handle]
    kind = entry.predicted_class
    entry.older, entry.younger = state.youngest[kind], NOBODY
    queue.entries[entry.older].younger = handle
    oldest = state.oldest[kind]
    state.oldest[kind] = handle if oldest == NOBODY else oldest
    state.youngest[kind] = handle
    _tally(state, entry, 1)


@inlined
def unlink(queue: Queue, handle: int) -> None:
    state, entry = queue.state, queue.entries[handle]
    kind, older, younger = entry.predicted_class, entry.older, entry.younger
    queue.entries[older].younger, queue.entries[younger].older = younger, older
    oldest, youngest = state.oldest[kind], state.youngest[kind]
    state.oldest[kind] = younger if older == NOBODY else oldest
    state.youngest[kind] = older if younger == NOBODY else youngest
    _tally(state, entry, -1)


@inlined
def relink(queue: Queue, handle: int) -> None:
    """Put a request back in its place by age, which is quickest for the oldest."""
    state, entry = queue.state, queue.entries[handle]
    kind = entry.predicted_class
    older, younger = np.uint32(NOBODY), state.oldest[kind]
    while queue.entries[younger].id < entry.id:
        older, younger = younger, queue.entries[younger].younger
    entry.older, entry.younger = older, younger
    queue.entries[older].younger = queue.entries[younger].older = handle
    state.oldest[kind] = handle if older == NOBODY else state.oldest[kind]
    state.youngest[kind] = handle if younger == NOBODY else state.youngest[kind]
    _tally(state, entry, 1)


@inlined
def older_of(entries: Array, one: int, other: int) -> int:
    """Either may be NOBODY."""
    return one if entries[one].id < entries[other].id else other


@inlined
def oldest_waiting(queue: Queue) -> int:
    return older_of(queue.entries, queue.state.oldest[SHORT], queue.state.oldest[LONG])


@inlined
def list_waiting(queue: Queue, ids: Array) -> None:
    """Fill `ids` with those of all waiting requests, oldest first."""
    short, long = queue.state.oldest[SHORT], queue.state.oldest[LONG]
    for position in range(count_waiting(queue.state)):
        handle = older_of(queue.entries, short, long)
        entry = queue.entries[handle]
        ids[position] = entry.id
        short, long = (entry.younger, long) if handle == short else (short, entry.younger)


@inlined
def _tally(state: Record, entry: Record, change: int) -> None:
    state.waiting[entry.predicted_class] += change
    state.arrival_sum[entry.predicted_class] += change * entry.arrival
    state.prompt_sum[entry.predicted_class] += change * entry.prompt
