"""The aging threshold: the γ quantile of a sample of waits. The queue's kind of aging says which waits."""

import numpy as np

from qba_gym._compile import inlined, rarely_called
from qba_gym.scheduling import sample
from qba_gym.scheduling.state import CURRENT_WAITS, PAST_WAITS, RECENT_WAITS, Queue


@inlined
def aging_threshold(queue: Queue, now: float) -> float:
    state = queue.state
    if not state.threshold_known:
        state.threshold = quantile_of_waits(queue, state.setting.gamma, now)
        state.threshold_known = state.aging != CURRENT_WAITS  # until the sample or γ changes
    return state.threshold


@inlined
def note_start(queue: Queue, wait: float) -> None:
    state, ring = queue.state, queue.recent_waits
    if state.aging == CURRENT_WAITS or len(queue.nodes) == 0:
        return
    if state.aging == RECENT_WAITS:
        if state.sample.count == len(ring):
            sample.remove(state.sample, queue.nodes, ring[state.next_wait])
        ring[state.next_wait] = wait
        state.next_wait = (state.next_wait + 1) % len(ring)
    sample.insert(state.sample, queue.nodes, wait)
    state.threshold_known = False


@inlined
def note_queued(queue: Queue, arrival: float, is_queued: bool) -> None:
    """A request is queued from its arrival until its prompt is done, and again after a preemption."""
    if queue.state.aging == CURRENT_WAITS:
        _keep_arrival(queue, arrival, is_queued)


@rarely_called
def _keep_arrival(queue: Queue, arrival: float, is_queued: bool) -> None:
    """Negated arrivals sort like waits, and do not change with time."""
    if is_queued:
        sample.insert(queue.state.sample, queue.nodes, -arrival)
    else:
        sample.remove(queue.state.sample, queue.nodes, -arrival)


@inlined
def copy_sample(queue: Queue, copy: Queue, starts: int) -> None:
    """Copy as much of the sample as the copy's threshold can reach within this many starts."""
    tree, ring = queue.state.sample, queue.recent_waits
    low, high = 0, int(tree.count)
    if queue.state.aging == PAST_WAITS:  # each start moves the quantile by at most one rank among these
        rank = int((tree.count - 1) * copy.state.setting.gamma)
        low, high = rank - starts - 1, rank + starts + 2
    if len(copy.nodes):
        sample.copy_ranks(tree, queue.nodes, copy.state.sample, copy.nodes, low, high)
    for later in range(min(starts, len(ring))):
        position = (queue.state.next_wait + later) % len(ring)
        copy.recent_waits[position] = ring[position]


@inlined
def quantile_of_waits(queue: Queue, gamma: float, now: float) -> float:
    tree, offset = queue.state.sample, now if queue.state.aging == CURRENT_WAITS else 0.0
    if tree.count == 0:
        return 0.0
    position = (tree.count - 1) * gamma
    rank = int(position)
    low, high = sample.values_from(tree, queue.nodes, rank)
    high = high if rank + 1 < tree.count else low
    if high == np.inf:
        high = sample.values_from(tree, queue.nodes, rank + 1)[0]
    return (offset + low) + ((offset + high) - (offset + low)) * (position - rank)
