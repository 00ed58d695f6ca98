"""The engine's one loop, which every driver calls with its own reason to stop."""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.batch import (
    admit,
    has_room,
    open_batch,
    prefill_budget,
    run_batch,
)
from qba_gym.engine.coasting import admission_possible, coast
from qba_gym.engine.queues import take_arrivals
from qba_gym.engine.ranking import best_ranked
from qba_gym.engine.rules import next_request, promotion_threshold
from qba_gym.engine.state import (
    LONG,
    NOBODY,
    PICKED,
    QBA,
    SHORT,
    Record,
    Sim,
    count_interrupted,
    count_waiting,
    is_over,
)

# Why the loop returned. After UNFINISHED, calling again carries on; Python hears Ctrl-C in between.
PAUSED, OVER, UNFINISHED = range(3)
BATCHES_PER_CALL = 1_000_000


@inlined
def advance(sim: Sim, pick: int, batch_limit: int, started_target: int, needs_choice: bool) -> int:
    """Run until `batch_limit` batches have run in all, or `started_target` requests have started.

    With `needs_choice`, that target also needs a boundary at which the rule matters. Under the rule
    PICKED, the loop pauses inside a batch whenever it needs a `pick`.
    """
    state = sim.state
    while True:
        if state.forming or not coast(sim, batch_limit, state.started < started_target):
            if (state.forming or open_batch(sim)) and _fill_batch(sim, pick):
                return PAUSED
            pick = NOBODY
            run_batch(sim)
        take_arrivals(sim)
        if is_over(state):
            return OVER
        if state.started >= started_target and (not needs_choice or _at_choice(state)):
            return PAUSED
        if state.batches >= batch_limit:
            return UNFINISHED


@inlined
def _fill_batch(sim: Sim, pick: int) -> bool:
    """Admit until the budget ends or a request does not fit. Returns whether it stopped for a pick."""
    state = sim.state
    threshold = promotion_threshold(sim)
    while has_room(state):
        is_promotion = False
        if count_interrupted(state):
            index = sim.active[state.running].request
        elif count_waiting(state) == 0:
            break
        elif state.rule != PICKED:
            index, is_promotion = next_request(sim, threshold)
        elif pick != NOBODY:
            index, pick = pick, NOBODY
        else:
            return _some_pick_might_fit(sim)

        if not admit(sim, index):
            break
        state.promotions += is_promotion
        if is_promotion and state.rule == QBA:
            state.quota, state.debt, threshold = 0, False, np.inf
    return False


@inlined
def _some_pick_might_fit(sim: Sim) -> bool:
    state = sim.state
    shortest = sim.requests[best_ranked(sim)].prompt
    least = shortest if state.preempts else min(shortest, prefill_budget(state))
    return state.kv_committed + least <= state.kv_safe


@inlined
def _at_choice(state: Record) -> bool:
    return state.waiting[SHORT] > 0 and state.waiting[LONG] > 0 and admission_possible(state)
