"""AA or QBA as an adviser: it keeps its own quota and threshold while someone else picks the requests."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.scheduling import aging, paper_rules
from qba_gym.scheduling.state import LONG, Queue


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
            is_due = state.waiting[LONG] > 0 and paper_rules.is_promoted(adviser, head, state.now)
            return LONG if is_due else queue.entries[paper_rules.psf(queue)].predicted_class
    return -1


@rarely_called
def begin_batch(queue: Queue) -> None:
    for place in range(queue.state.advisers):
        _begin_batch(queue, queue.advisers[place])


@rarely_called
def note_start(queue: Queue, entry: Record) -> None:
    for place in range(queue.state.advisers):
        if paper_rules.is_promoted(queue.advisers[place], entry, queue.state.now):
            paper_rules.pay_debt(queue.advisers[place])


@rarely_called
def note_prompt_done(queue: Queue, entry: Record) -> None:
    for place in range(queue.state.advisers):
        paper_rules.count_towards_quota(queue.advisers[place], entry)


@inlined
def _begin_batch(queue: Queue, adviser: Record) -> None:
    paper_rules.incur_debt(adviser)
    threshold = aging.quantile_of_waits(queue, adviser.setting.gamma, queue.state.now)
    adviser.promotes_above = threshold if paper_rules.promotes(adviser) else np.inf
