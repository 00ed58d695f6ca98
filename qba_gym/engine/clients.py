"""The events that clients cause: sending requests, and giving up on them."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.engine import lifecycle, server
from qba_gym.engine.state import PENDING, Sim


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
    matters = traffic.arrived <= traffic.warmup or sim.queue.state.setting.cache_weight > 0
    return min(traffic.next_timeout, traffic.next_arrival if matters else np.inf)


@inlined
def _send_next(sim: Sim) -> None:
    traffic, index = sim.traffic, int(sim.traffic.arrived)
    if index == traffic.warmup:
        _restart_totals(sim.replica)
    traffic.arrived += 1
    lifecycle.expect_next_arrival(sim)
    request = sim.requests[index]
    if traffic.expiring == index:
        traffic.next_timeout = request.arrival + sim.config.timeout
    if request.prompt + request.response > sim.config.longest_request:
        lifecycle.reject(sim, index)
    else:
        lifecycle.arrive(sim, index)


@rarely_called
def _expire_oldest(sim: Sim) -> None:
    """All clients are equally patient, so requests time out in the order of their arrival."""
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
