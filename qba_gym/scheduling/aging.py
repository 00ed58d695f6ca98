"""The aging threshold: the γ quantile of a sample of waits. The queue's kind of aging says which waits."""

import numpy as np

from qba_gym._compile import generic, inlined
from qba_gym.scheduling import sample
from qba_gym.scheduling.state import CurrentWaits, PastWaits, Queue, RecentWaits

_by_aging = generic("aging")


@inlined
def aging_threshold(queue: Queue, now: float) -> float:
    state = queue.state
    if not state.threshold_known:
        _update_threshold(queue, now)
    return state.threshold


@_by_aging
def note_start(queue: Queue, wait: float) -> None:
    """A request starts after this wait."""


@_by_aging
def note_queued(queue: Queue, arrival: float, is_queued: bool) -> None:
    """A request is queued from its arrival until its prompt is done, and again after an eviction."""


@_by_aging
def copy_sample(queue: Queue, copy: Queue, starts: int) -> None:
    """Copy as much of the sample as the copy's threshold can reach within this many starts."""


@_by_aging
def _update_threshold(queue: Queue, now: float) -> None:
    """Set `threshold`, and `threshold_known` if it holds until the sample or γ changes."""


@note_start.register(PastWaits)
def _remember(queue: Queue, wait: float) -> None:
    if len(queue.nodes):
        sample.insert(queue.state.sample, queue.nodes, wait)
        queue.state.threshold_known = False


@note_start.register(RecentWaits)
def _remember_in_place_of_the_oldest(queue: Queue, wait: float) -> None:
    state, ring = queue.state, queue.recent_waits
    if state.sample.count == len(ring):
        sample.remove(state.sample, queue.nodes, ring[state.next_wait])
    sample.insert(state.sample, queue.nodes, wait)
    ring[state.next_wait] = wait
    state.next_wait = (state.next_wait + 1) % len(ring)
    state.threshold_known = False


@note_start.register(CurrentWaits)
def _ignore_start(queue: Queue, wait: float) -> None:
    pass


@note_queued.register(PastWaits, RecentWaits)
def _ignore_queued(queue: Queue, arrival: float, is_queued: bool) -> None:
    pass


@note_queued.register(CurrentWaits)
def _keep_arrival(queue: Queue, arrival: float, is_queued: bool) -> None:
    """Negated arrivals sort like waits, and do not change with time."""
    if is_queued:
        sample.insert(queue.state.sample, queue.nodes, -arrival)
    else:
        sample.remove(queue.state.sample, queue.nodes, -arrival)


@_update_threshold.register(PastWaits, RecentWaits)
def _of_waits(queue: Queue, now: float) -> None:
    queue.state.threshold, queue.state.threshold_known = _quantile(queue, 0.0), True


@_update_threshold.register(CurrentWaits)
def _of_arrivals(queue: Queue, now: float) -> None:
    queue.state.threshold = _quantile(queue, now)


@copy_sample.register(PastWaits)
def _copy_around_the_quantile(queue: Queue, copy: Queue, starts: int) -> None:
    """Each start moves the quantile by at most one rank among the waits that are there now."""
    if len(copy.nodes):
        rank = int((queue.state.sample.count - 1) * copy.state.setting.gamma)
        low, high = rank - starts - 1, rank + starts + 2
        sample.copy_ranks(queue.state.sample, queue.nodes, copy.state.sample, copy.nodes, low, high)


@copy_sample.register(RecentWaits, CurrentWaits)
def _copy_all(queue: Queue, copy: Queue, starts: int) -> None:
    tree, ring = queue.state.sample, queue.recent_waits
    sample.copy_ranks(tree, queue.nodes, copy.state.sample, copy.nodes, 0, tree.count)
    for later in range(min(starts, len(ring))):
        position = (queue.state.next_wait + later) % len(ring)
        copy.recent_waits[position] = ring[position]


@inlined
def _quantile(queue: Queue, offset: float) -> float:
    tree = queue.state.sample
    if tree.count == 0:
        return 0.0
    position = (tree.count - 1) * queue.state.setting.gamma
    rank = int(position)
    low, high = sample.values_from(tree, queue.nodes, rank)
    high = high if rank + 1 < tree.count else low
    if high == np.inf:
        high = sample.values_from(tree, queue.nodes, rank + 1)[0]
    return (offset + low) + ((offset + high) - (offset + low)) * (position - rank)
