"""The candidate that a ranked rule would start, in a queue that is ranked for picking."""

from qba_gym._compile import Array, Record, inlined
from qba_gym.scheduling.fitting import favours_fit, score_with_fit
from qba_gym.scheduling.rules import contest, rank_key
from qba_gym.scheduling.state import NOBODY, Queue
from qba_gym.scheduling.status import Status, as_if_none_ends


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
    return contest(state, other, one)[0] if other.id < one.id else not contest(state, one, other)[0]
