"""The scheduling rules: which waiting request goes next."""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.aging import aging_threshold
from qba_gym.engine.queues import oldest_waiting
from qba_gym.engine.ranking import best_ranked
from qba_gym.engine.state import AA, FCFS, LONG, QBA, SHORT, Record, Sim


@inlined
def set_rule(state: Record, rule: int, k: int, gamma: float) -> None:
    state.threshold_known &= gamma == state.gamma
    state.rule, state.k, state.gamma = rule, k, gamma


@inlined
def promotion_threshold(sim: Sim) -> float:
    """The wait above which a long request is promoted in this batch; infinite if none can be."""
    state = sim.state
    if state.waiting[LONG] and (state.rule == AA or (state.rule == QBA and state.debt)):
        return aging_threshold(sim)
    return np.inf


@inlined
def next_request(sim: Sim, threshold: float) -> tuple[int, bool]:
    """The rule's pick from a queue that is not empty, and whether that is a promotion."""
    state = sim.state
    if state.rule > QBA:
        return best_ranked(sim), False
    if state.rule == FCFS:
        return oldest_waiting(state), False
    if state.waiting[LONG] and state.clock - sim.requests[state.head[LONG]].arrival > threshold:
        return state.head[LONG], True
    return state.head[SHORT if state.waiting[SHORT] else LONG], False
