"""The paper's four rules. Each names the next request of a queue in which some are waiting."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.scheduling import aging
from qba_gym.scheduling.rules import AA, LONG, QBA, SHORT
from qba_gym.scheduling.state import Queue
from qba_gym.scheduling.waiting import oldest_waiting


@inlined
def fcfs(queue: Queue) -> int:
    return oldest_waiting(queue)


@inlined
def psf(queue: Queue) -> int:
    return queue.state.oldest[SHORT if queue.state.waiting[SHORT] else LONG]


@inlined
def aged_first(queue: Queue) -> int:
    """AA and QBA: PSF, unless the oldest long request is promoted. They differ in when they promote."""
    state = queue.state
    if state.waiting[LONG] and is_promoted(state, queue.entries[state.oldest[LONG]], state.now):
        return state.oldest[LONG]
    return psf(queue)


# From here on, `state` is a queue's or its adviser's.


@inlined
def is_promoted(state: Record, entry: Record, now: float) -> bool:
    return entry.predicted_class == LONG and now - entry.arrival > state.promotes_above


@inlined
def promotes(state: Record) -> bool:
    """Whether aged requests go first in this batch: always under AA, and under QBA while it is in debt."""
    return state.setting.rule == AA or (state.setting.rule == QBA and state.debt)


@inlined
def count_towards_quota(state: Record, entry: Record) -> None:
    """A short request counts once, when its prompt is done, unless a promotion is already owed.

    The quota is kept under every rule, because an agent may switch to QBA at any time.
    """
    state.quota += entry.predicted_class == SHORT and not entry.has_output and not state.debt


@inlined
def incur_debt(state: Record) -> None:
    """A batch that begins with the quota full owes a promotion, even if k rises later."""
    state.debt |= state.quota >= state.setting.k


@inlined
def pay_debt(state: Record) -> None:
    """Under QBA a promotion clears both, and is the batch's last."""
    if state.setting.rule == QBA:
        state.quota, state.debt, state.promotes_above = 0, False, np.inf


@inlined
def advised_class(queue: Queue, rule: int, k: int, gamma: float) -> int:
    """The class whose oldest request this rule would start, or −1 if the queue has no room to follow it."""
    state, head = queue.state, queue.entries[queue.state.oldest[LONG]]
    for place, adviser in enumerate(queue.advisers):
        setting = adviser.setting
        if place == state.advisers:  # it follows the queue from its first question on
            setting.rule, setting.k, setting.gamma, adviser.quota, adviser.debt = rule, k, gamma, 0, False
            state.advisers += 1
            _begin_batch(queue, adviser)
        if setting.rule == rule and setting.k == k and setting.gamma == gamma:
            is_due = state.waiting[LONG] > 0 and is_promoted(adviser, head, state.now)
            return LONG if is_due else queue.entries[psf(queue)].predicted_class
    return -1


@rarely_called
def begin_batch(queue: Queue) -> None:
    for place in range(queue.state.advisers):
        _begin_batch(queue, queue.advisers[place])


@rarely_called
def note_start(queue: Queue, entry: Record) -> None:
    for place in range(queue.state.advisers):
        if is_promoted(queue.advisers[place], entry, queue.state.now):
            pay_debt(queue.advisers[place])


@rarely_called
def note_prompt_done(queue: Queue, entry: Record) -> None:
    for place in range(queue.state.advisers):
        count_towards_quota(queue.advisers[place], entry)


@inlined
def _begin_batch(queue: Queue, adviser: Record) -> None:
    incur_debt(adviser)
    threshold = aging.quantile_of_waits(queue, adviser.setting.gamma, queue.state.now)
    adviser.promotes_above = threshold if promotes(adviser) else np.inf
