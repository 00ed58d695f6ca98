"""The engine's one loop. It delivers events to the server, and stops where its caller asks."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.engine import clients, lifecycle, server
from qba_gym.engine.clients import LOST, PENDING
from qba_gym.engine.state import NO_REQUEST, Sim, Stop, is_over
from qba_gym.scheduling.caching import goes_by_cache, has_choice
from qba_gym.scheduling.queue import is_overdue
from qba_gym.scheduling.state import NOBODY, count_waiting

# Why the loop returned. After UNFINISHED, calling again carries on; Python hears Ctrl-C in between.
PAUSED, OVER, UNFINISHED = range(3)
BATCHES_PER_CALL = 1_000_000


@inlined
def advance(sim: Sim, stop: Stop) -> int:
    traffic, replica = sim.traffic, sim.replica
    while True:
        # An episode begins with its first arrival.
        if traffic.arrived > 0 and not run_batches(sim, stop, next_interruption(sim)):
            return PAUSED
        while deliver_event(sim):
            pass
        if is_over(traffic):
            return OVER
        if traffic.started >= stop.started and (not stop.at_choice or _at_choice(sim)):
            return PAUSED
        if replica.batches >= stop.batches:
            return UNFINISHED


@inlined
def run_batches(sim: Sim, stop: Stop, until: float) -> bool:
    """One, or several in which nothing is decided. Returns False if it stopped inside one, for a pick."""
    replica = sim.replica
    if not replica.forming and server.skip_batches(sim, stop, until):
        lifecycle.begin_batch(sim, False)
        return True
    may_admit, replica.forming = replica.forming or server.open_batch(sim), True
    if may_admit and _fill_batch(sim, stop.for_picks):
        return False
    server.run_batch(sim)
    replica.forming = False
    return True


@inlined
def _fill_batch(sim: Sim, for_picks: bool) -> bool:
    """Admit until the budget ends or a request does not fit. Returns whether it stopped for a pick."""
    while server.has_room(sim):
        index = server.next_interrupted(sim)
        if index == NO_REQUEST:
            if count_waiting(sim.queue.state) == 0:
                break
            index, sim.replica.pick = sim.replica.pick, NO_REQUEST
        if index == NO_REQUEST:
            handle = server.next_waiting(sim)
            if handle == NOBODY:
                break
            entry = sim.queue.entries[handle]
            if for_picks and not is_overdue(sim.queue.state, entry):
                return server.might_admit(sim, entry.prompt)  # the queue then ranks by prompt
            index = entry.id
        if not server.admit(sim, index):
            break
    return False


@inlined
def _at_choice(sim: Sim) -> bool:
    return has_choice(sim.queue.state) and server.admission_possible(sim)


@inlined
def deliver_event(sim: Sim) -> bool:
    """Returns whether the clock had reached one. An idle server first waits for the next request."""
    traffic, replica = sim.traffic, sim.replica
    if traffic.arrived == traffic.finished and replica.clock < traffic.next_arrival < np.inf:
        replica.clock = max(traffic.next_arrival, replica.busy_until)
    elif traffic.next_arrival <= replica.clock:
        _send_next(sim)
    elif traffic.next_timeout <= replica.clock:
        _expire_oldest(sim)
    else:
        return False
    return True


@inlined
def next_interruption(sim: Sim) -> float:
    """When even a full server must stop: at a time-out, or at an arrival whose moment matters.

    One ends the warm-up, and a rule may ask what the cache holds as each arrives.
    """
    traffic = sim.traffic
    reads_cache = sim.queue.state.setting.cache_weight > 0 or goes_by_cache(sim.queue.state)
    matters = traffic.arrived <= traffic.warmup or reads_cache
    return min(traffic.next_timeout, traffic.next_arrival if matters else np.inf)


@inlined
def _send_next(sim: Sim) -> None:
    traffic, index = sim.traffic, int(sim.traffic.arrived)
    if index == traffic.warmup:
        _restart_totals(sim.replica)
    request = sim.requests[index]
    if len(sim.clients.turns):  # or else a router has put it there
        clients.release(sim.clients, sim.config, request, index)
    traffic.arrived += 1
    lifecycle.expect_next_arrival(sim)
    if traffic.expiring == index:
        traffic.next_timeout = request.arrival + sim.config.timeout
    if request.role == LOST or request.prompt + request.response > sim.config.longest_request:
        lifecycle.reject(sim, index)
    else:
        lifecycle.arrive(sim, index)


@rarely_called
def _expire_oldest(sim: Sim) -> None:
    """All clients are equally patient, so requests time out in the order of their ids, with no heap."""
    traffic, index = sim.traffic, int(sim.traffic.expiring)
    if sim.requests[index].outcome == PENDING:
        request = sim.requests[index]
        lifecycle.time_out(
            sim, index, 0 if np.isnan(request.start) else request.response - server.abort(sim, index)
        )
    traffic.expiring += 1
    has_next = traffic.expiring < traffic.arrived
    traffic.next_timeout = sim.requests[traffic.expiring].arrival + sim.config.timeout if has_next else np.inf


@inlined
def _restart_totals(replica: Record) -> None:
    replica.warmup_batches = replica.batches
    replica.charged_tokens = replica.kv_peak = replica.overflows = 0
    replica.promotions = replica.preemptions = 0
