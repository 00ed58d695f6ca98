"""Tiers of priority, of which one at a time has the turn.

A queue's state holds the lists of the tier in turn, so rules, the guard and observations need know of no
other. Those of the rest lie among its extras, where a place serves one priority for as long as any waits.
"""

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.scheduling import tournament
from qba_gym.scheduling.rules import LONG, SHORT, is_ranked
from qba_gym.scheduling.state import NOBODY, Queue, count_waiting
from qba_gym.scheduling.waiting import older_of


@rarely_called
def place_for(queue: Queue, priority: int) -> int:
    """If every place is taken, the request shares that of the nearest priority."""
    tiers, free, nearest = queue.extras[0].tiers, -1, 0
    for place in range(len(queue.matches)):
        if _count_in(queue, place) == 0:
            free = place
        elif tiers[place].priority == priority:
            return place
        if abs(tiers[place].priority - priority) < abs(tiers[nearest].priority - priority):
            nearest = place
    if free < 0:
        return nearest
    tiers[free].priority = priority
    return free


@rarely_called
def focus(queue: Queue, place: int) -> None:
    """Bring a tier's lists into the state."""
    state = queue.state
    if place != state.tier:
        state.waiting_elsewhere += count_waiting(state) - _count_in(queue, place)
        _copy_lists(state, queue.extras[0].tiers[state.tier])
        _copy_lists(queue.extras[0].tiers[place], state)
        state.tier = place
        if state.lane_width == 0 and is_ranked(state.setting.rule):
            tournament.redraw(queue)


@rarely_called
def give_turn(queue: Queue) -> None:
    """To the best tier that waits or, once its quota is full, to the worse one that has waited longest."""
    tiers, best = queue.extras[0].tiers, -1
    for place in range(len(queue.matches)):
        if _count_in(queue, place) and (best < 0 or tiers[place].priority < tiers[best].priority):
            best = place
    if best >= 0:
        worse = _longest_waiting(queue, best)
        focus(
            queue, worse if worse >= 0 and queue.state.passed_over >= queue.state.terms.tier_quota else best
        )


@rarely_called
def note_start(queue: Queue, place: int) -> None:
    better, worse = _count_around(queue, place)
    queue.state.passed_over = queue.state.passed_over + 1 if worse and not better else 0


@inlined
def priority_in_turn(queue: Queue) -> int:
    return queue.extras[0].tiers[queue.state.tier].priority


@inlined
def oldest_in(queue: Queue, place: int, kind: int) -> int:
    return (
        queue.state.oldest[kind] if place == queue.state.tier else queue.extras[0].tiers[place].oldest[kind]
    )


@inlined
def standing(queue: Queue, now: float) -> tuple[float, float, float, float]:
    """The priority in turn, the requests in better and in worse tiers, and the longest wait in any other."""
    if not (queue.state.terms.has_tiers and count_waiting(queue.state)):
        return 0.0, 0.0, 0.0, 0.0
    other, (better, worse) = _longest_waiting(queue, queue.state.tier), _count_around(queue, queue.state.tier)
    wait = now - queue.entries[_oldest(queue, other)].arrival if other >= 0 else 0.0
    return float(priority_in_turn(queue)), float(better), float(worse), wait


@rarely_called
def _count_in(queue: Queue, place: int) -> int:
    return (
        count_waiting(queue.state)
        if place == queue.state.tier
        else count_waiting(queue.extras[0].tiers[place])
    )


@inlined
def _count_around(queue: Queue, own: int) -> tuple[int, int]:
    """The requests that wait in better tiers, and in worse ones."""
    tiers, better, worse = queue.extras[0].tiers, 0, 0
    for place in range(len(queue.matches)):
        better += _count_in(queue, place) * (tiers[place].priority < tiers[own].priority)
        worse += _count_in(queue, place) * (tiers[place].priority > tiers[own].priority)
    return better, worse


@inlined
def _oldest(queue: Queue, place: int) -> int:
    return older_of(queue.entries, oldest_in(queue, place, SHORT), oldest_in(queue, place, LONG))


@inlined
def _longest_waiting(queue: Queue, apart_from: int) -> int:
    """A tier's place, or −1 if none waits."""
    found, first = -1, queue.entries[NOBODY].id
    for place in range(len(queue.matches)):
        id = queue.entries[_oldest(queue, place)].id
        if place != apart_from and id < first:
            found, first = place, id
    return found


@inlined
def _copy_lists(source: Record, to: Record) -> None:
    to.lane_width = source.lane_width
    for kind in range(2):
        to.waiting[kind], to.lane_used[kind] = source.waiting[kind], source.lane_used[kind]
        to.oldest[kind], to.youngest[kind] = source.oldest[kind], source.youngest[kind]
        to.arrival_sum[kind], to.prompt_sum[kind] = source.arrival_sum[kind], source.prompt_sum[kind]
