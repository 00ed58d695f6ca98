"""Requests that have arrived and not started: one linked list per predicted class."""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.aging import mark_queued
from qba_gym.engine.cost import cost_of, count_stalled
from qba_gym.engine.history import add_to_history
from qba_gym.engine.ranking import set_leaf
from qba_gym.engine.state import LONG, NOBODY, SHORT, Record, Sim, work_of


@inlined
def link_classes(sim: Sim) -> None:
    """Chain the whole workload up front. `state.size` ends a list; arrival only moves a counter."""
    state, requests = sim.state, sim.requests
    state.head[SHORT] = state.head[LONG] = state.size
    for index in range(state.size - 1, -1, -1):
        request = requests[index]
        request.older, request.younger = NOBODY, state.head[request.predicted_class]
        if request.younger < state.size:
            requests[request.younger].older = index
        state.head[request.predicted_class] = index
        state.first_long_leaf += request.predicted_class == SHORT


@inlined
def take_arrivals(sim: Sim) -> None:
    """Queue everything that has arrived. An idle server first waits for the next request."""
    state = sim.state
    if state.arrived == state.finished and state.arrived < state.size:
        state.clock = max(state.clock, state.next_arrival)
    while state.next_arrival <= state.clock:
        if state.arrived == state.warmup:
            _restart_totals(state)
        _enqueue(sim, state.arrived)
        state.arrived += 1
        state.next_arrival = sim.requests[state.arrived].arrival if state.arrived < state.size else np.inf


@inlined
def start_request(sim: Sim, index: int) -> None:
    """Move a request from its queue to the end of the active list."""
    state, request = sim.state, sim.requests[index]
    _unlink(sim, request)
    request.start = state.clock
    request.stalled = state.clock - request.arrival
    count_stalled(state, request.true_class, request.stalled, -1)
    if state.keeps_history:
        add_to_history(state, sim.history, request.stalled)
        state.threshold_known = False
    entry = sim.active[state.started - state.finished]
    entry.request, entry.generated, entry.evicted_at = index, 0, np.nan
    sim.order[state.started].started = index
    state.started += 1


@inlined
def oldest_waiting(state: Record) -> int:
    return min(state.head[SHORT], state.head[LONG])


@inlined
def _enqueue(sim: Sim, index: int) -> None:
    state, request = sim.state, sim.requests[index]
    _tally(state, request, 1)
    if state.is_observed:
        waited = state.clock - request.arrival
        count_stalled(state, request.true_class, waited, 1)
        state.cost += cost_of(state, request.true_class, waited)
    mark_queued(sim, index, 1)
    if len(sim.matches):
        is_long = request.predicted_class == LONG
        request.leaf = state.first_long_leaf + state.arrived_long if is_long else index - state.arrived_long
        set_leaf(sim, request.leaf, index)
    state.arrived_long += request.predicted_class


@inlined
def _unlink(sim: Sim, request: Record) -> None:
    state = sim.state
    if request.older == NOBODY:
        state.head[request.predicted_class] = request.younger
    else:
        sim.requests[request.older].younger = request.younger
    if request.younger < state.size:
        sim.requests[request.younger].older = request.older
    _tally(state, request, -1)
    if len(sim.matches):
        set_leaf(sim, request.leaf, NOBODY)


@inlined
def _tally(state: Record, request: Record, change: int) -> None:
    queue = request.predicted_class
    state.waiting[queue] += change
    if state.is_observed:
        state.waiting_arrival_sum[queue] += change * request.arrival
        state.waiting_prompt_sum[queue] += change * request.prompt
        state.waiting_work[queue] += change * work_of(request.prompt, request.response)


@inlined
def _restart_totals(state: Record) -> None:
    state.warmup_batches = state.batches
    state.charged_tokens = state.kv_peak = state.overflows = state.promotions = state.preemptions = 0
