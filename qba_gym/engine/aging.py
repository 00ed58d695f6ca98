"""The aging threshold: a quantile of past waits, or of the waits of everything queued."""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.history import history_at
from qba_gym.engine.state import Array, Sim, count_interrupted, count_waiting


@inlined
def aging_threshold(sim: Sim) -> float:
    state = sim.state
    if state.ages_by_queue or not state.threshold_known:
        state.threshold = _quantile(sim)
        state.threshold_known = True
    return state.threshold


@inlined
def mark_queued(sim: Sim, index: int, change: int) -> None:
    """Count a request into (+1) or out of (−1) the queue's Fenwick tree."""
    if sim.state.ages_by_queue:
        position = index + 1
        while position < len(sim.queue_counts):
            sim.queue_counts[position] += change
            position += position & -position


@inlined
def _quantile(sim: Sim) -> float:
    state = sim.state
    size = count_waiting(state) + count_interrupted(state) if state.ages_by_queue else state.started
    if size == 0:
        return 0.0
    position = (size - 1) * state.gamma
    rank = int(position)
    low, high = _waits_from(sim, rank, size)
    if high == np.inf:
        high = _waits_from(sim, min(rank + 1, size - 1), size)[0]
    return low + (high - low) * (position - rank)


@inlined
def _waits_from(sim: Sim, rank: int, size: int) -> tuple[float, float]:
    """The wait at this rank, and the next one if that comes for free (else infinity)."""
    if sim.state.ages_by_queue:
        return sim.state.clock - sim.requests[_nth_oldest(sim.queue_counts, size - 1 - rank)].arrival, np.inf
    return history_at(sim.state, sim.history, rank)


@inlined
def _nth_oldest(counts: Array, rank: int) -> int:
    position = 0
    stride = len(counts) >> 1  # the length is a power of two
    while stride > 0:
        count = counts[position + stride]
        passed = count <= rank
        rank -= count * passed
        position += stride * passed
        stride >>= 1
    return position
