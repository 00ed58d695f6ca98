"""AA or QBA as an adviser: it keeps its own quota and threshold while someone else picks the requests."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.scheduling import aging, paper_rules
from qba_gym.scheduling.state import LONG, Queue


@inlined
def advised_class(queue: Queue, rule: int, k: int, gamma: float) -> int:
    """The class whose oldest request this rule would start. It follows the queue from its first question."""
    state, adviser, setting = queue.state, queue.state.adviser, queue.state.adviser.setting
    if not (state.has_adviser and setting.rule == rule and setting.k == k and setting.gamma == gamma):
        state.has_adviser, setting.rule, setting.k, setting.gamma = True, rule, k, gamma
        begin_batch(queue)
    head = queue.entries[state.oldest[LONG]]
    is_due = state.waiting[LONG] > 0 and paper_rules.is_promoted(adviser, head, state.now)
    return LONG if is_due else queue.entries[paper_rules.psf(queue)].predicted_class


@rarely_called
def begin_batch(queue: Queue) -> None:
    adviser = queue.state.adviser
    paper_rules.incur_debt(adviser)
    threshold = aging.quantile_of_waits(queue, adviser.setting.gamma, queue.state.now)
    adviser.promotes_above = threshold if paper_rules.promotes(adviser) else np.inf


@rarely_called
def note_start(state: Record, entry: Record) -> None:
    if paper_rules.is_promoted(state.adviser, entry, state.now):
        paper_rules.pay_debt(state.adviser)
