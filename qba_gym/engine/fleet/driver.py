"""The order of events in a fleet.

A replica may choose a batch only when every request that arrived before it has been routed, and the router
hears of an event only when the arrivals have reached its time. Between those bounds a replica lags for as
long as it has nothing to tell, so a request costs little more in a large fleet than on a lone server.
"""

import numpy as np

from qba_gym._compile import Array, Record, by_value, inlined, rarely_called, repoint, row_of
from qba_gym.engine import clients, server
from qba_gym.engine.advance import (
    BATCHES_PER_CALL,
    OVER,
    PAUSED,
    UNFINISHED,
    deliver_event,
    next_interruption,
    run_batches,
)
from qba_gym.engine.clients import FINISHED, LOST, REJECTED
from qba_gym.engine.cost import cost_at_first_token, final_cost, rejection_cost
from qba_gym.engine.fleet.pages import is_full
from qba_gym.engine.fleet.state import Fleet, make_room, prompt_of, turn_to
from qba_gym.engine.lifecycle import expect_next_arrival
from qba_gym.engine.state import NEVER, Stop, is_over
from qba_gym.scheduling import ledger
from qba_gym.scheduling.ledger import Prompt
from qba_gym.scheduling.routing_rules import choose
from qba_gym.scheduling.state import count_waiting


@inlined
def to_next_arrival(fleet: Fleet, most_work: int) -> int:
    """PAUSED once the router has considered it."""
    state = fleet.state
    while not state.is_choosing:
        if state.work >= most_work:
            return UNFINISHED
        report = _next_report(fleet)
        report_time = report * fleet.router.state.routing.interval
        until = min(state.next_arrival, report_time if state.routed < state.length else np.inf)
        if (_waits_for_ends(fleet) and _run_earliest(fleet, until)) or not _run_due(fleet, until):
            continue
        if state.routed == state.length:
            return OVER
        if report_time <= state.next_arrival:
            _take_reports(fleet, report, report_time)
        else:
            _consider(fleet)
    return PAUSED


@inlined
def dispatch(fleet: Fleet, replica: int) -> None:
    turn_to(fleet, replica)
    if is_full(fleet.sim):
        make_room(fleet, replica)
    state, sim, traffic = fleet.state, fleet.sim, fleet.sim.traffic
    request, ticket = fleet.requests[state.routed], fleet.tickets[state.routed]
    prompt = prompt_of(fleet, request)
    ticket.uncached = ledger.dispatch(fleet.router, replica, prompt)
    if len(fleet.sieve):
        note(fleet.sieve, replica, prompt)
    ticket.charged, ticket.is_prefilling, ticket.has_left, request.replica = 0.0, True, False, replica
    if state.routed >= sim.config.warmup:
        traffic.warmup = min(traffic.warmup, traffic.length)
    sim.requests[traffic.length] = request
    traffic.length += 1
    expect_next_arrival(sim)
    fleet.due[replica] = min(fleet.due[replica], max(traffic.next_arrival, sim.replica.clock))
    _expect_next(fleet)


@inlined
def _expect_next(fleet: Fleet) -> None:
    state = fleet.state
    state.routed, state.is_choosing = state.routed + 1, False
    state.next_arrival = clients.next_due(fleet.clients) if state.routed < state.length else np.inf


@inlined
def _waits_for_ends(fleet: Fleet) -> bool:
    return fleet.state.routed < fleet.state.length and clients.waits_for_ends(fleet.clients)


@inlined
def _run_due(fleet: Fleet, until: float) -> bool:
    """Returns whether the router has now heard all that happened by then."""
    is_done = True
    for replica in range(len(fleet.due)):
        if fleet.due[replica] <= until and fleet.due[replica] < np.inf:
            is_done &= _catch_up(fleet, replica, until)
    return is_done


@inlined
def _run_earliest(fleet: Fleet, until: float) -> bool:
    """In a closed loop any end brings an arrival, so a replica may run only until another could have one."""
    earliest, second = 0, np.inf
    for replica in range(1, len(fleet.due)):
        second = min(second, max(fleet.due[replica], fleet.due[earliest]))
        earliest = replica if fleet.due[replica] < fleet.due[earliest] else earliest
    if fleet.due[earliest] >= until:
        return False
    _catch_up(fleet, earliest, min(until, second))
    return True


@rarely_called
def _catch_up(fleet: Fleet, replica: int, until: float) -> bool:
    """Run the batches that begin before this time. Returns False if they are too many for one call."""
    turn_to(fleet, replica)
    sim, batches = fleet.sim, fleet.sim.replica.batches
    stop = Stop(batches + BATCHES_PER_CALL, NEVER, False, False)
    while sim.replica.clock <= until:
        if has_news(fleet, replica):
            hear_news(fleet, replica)
            until = min(until, fleet.state.next_arrival)
        if (sim.replica.clock >= until and not _may_deliver(fleet)) or sim.replica.batches >= stop.batches:
            break
        if not deliver_event(sim):
            if is_over(sim.traffic):
                break
            run_batches(sim, stop, min(until, next_interruption(sim)))
    fleet.state.work += sim.replica.batches - batches
    fleet.due[replica] = _due(fleet, replica)
    return sim.replica.batches < stop.batches


@inlined
def _due(fleet: Fleet, replica: int) -> float:
    sim, traffic = fleet.sim, fleet.sim.traffic
    if has_news(fleet, replica) or min(traffic.next_arrival, traffic.next_timeout) <= sim.replica.clock:
        return sim.replica.clock
    due = traffic.next_arrival
    if traffic.finished < traffic.arrived:
        due = min(due, traffic.next_timeout, server.quiet_until(sim))
    return max(due, _just_after(sim.replica.clock))


@inlined
def _may_deliver(fleet: Fleet) -> bool:
    """A rejection or a time-out is news of this moment too. As on a lone server, arrivals come first."""
    traffic, clock = fleet.sim.traffic, fleet.sim.replica.clock
    return traffic.next_arrival <= clock or traffic.next_timeout <= clock < fleet.state.next_arrival


@inlined
def _just_after(time: float) -> float:
    """So that news of this very moment is heard before any replica runs on from it."""
    return np.nextafter(time, np.inf)


@inlined
def _bring_up(fleet: Fleet, replica: int, now: float) -> None:
    """Turn to a replica whose state the router is to read."""
    while not _catch_up(fleet, replica, now):
        pass


@inlined
def _next_report(fleet: Fleet) -> int:
    """Its number. Only the last one before an arrival matters, if the arrival's time is known."""
    state, interval = fleet.state, fleet.router.state.routing.interval
    last = int(state.next_arrival / interval) if state.next_arrival < np.inf else 0
    return max(last - (last * interval > state.next_arrival), state.reports + 1)


@inlined
def _take_reports(fleet: Fleet, number: int, now: float) -> None:
    for replica in range(len(fleet.due)):
        _bring_up(fleet, replica, now)
        hear_report(fleet, replica)
    fleet.state.reports = number
    fleet.state.work += len(fleet.due)


@inlined
def _consider(fleet: Fleet) -> None:
    state, router = fleet.state, fleet.router
    state.now, state.is_choosing = state.next_arrival, True
    clients.release(fleet.clients, fleet.sim.config, fleet.requests[state.routed], state.routed)
    if fleet.requests[state.routed].role == LOST:
        _lose(fleet)
        return
    prompt = prompt_of(fleet, fleet.requests[state.routed])
    ledger.consider(router, prompt)
    if router.state.hears_caches and len(fleet.sim.prefixes):
        _look_in_caches(fleet, prompt)
    state.advice = choose(router, prompt)
    state.work += 1


@rarely_called
def _lose(fleet: Fleet) -> None:
    """The turn that has just been released is never sent, so the router does not hear of it."""
    request = fleet.requests[fleet.state.routed]
    request.outcome, fleet.tickets[request.id].charged = REJECTED, 0.0
    _expect_next(fleet)
    _settle(fleet, request, fleet.state.now)


@inlined
def _look_in_caches(fleet: Fleet, prompt: Prompt) -> None:
    """Turning to each replica would take longer than the search, so only the server is swapped."""
    sim, state = fleet.sim, fleet.state
    spare = _lend_request(fleet, 0)
    for replica in range(len(fleet.due)):
        if len(fleet.sieve):  # the search ends with the prompt, so that is cut short
            tokens = ledger.tokens_in(fleet.router, prompt, most_runs(fleet.sieve, replica, prompt))
            sim.requests[spare].prompt = min(tokens + 1, prompt.tokens)
        repoint(sim.server, row_of(by_value(fleet.sims.server), fleet.first_row + replica))
        cached, in_use = server.find_cached(sim, spare)
        if cached > in_use and fleet.due[replica] < np.inf:
            _bring_up(fleet, replica, state.now)  # while it lagged, its decoding may have erased some
            spare = _lend_request(fleet, replica)
            cached = server.find_cached(sim, spare)[0]
        fleet.router.loads[replica].cached = cached


@inlined
def _lend_request(fleet: Fleet, replica: int) -> int:
    """Put the request that is being routed in a replica's spare record, whose index this returns."""
    turn_to(fleet, replica)
    spare = len(fleet.sim.requests) - 1
    fleet.sim.requests[spare] = fleet.requests[fleet.state.routed]
    return spare


@inlined
def has_news(fleet: Fleet, replica: int) -> bool:
    """All of it happened at that replica's clock, since it does not run on until the router has heard."""
    heard, traffic = fleet.heard[replica], fleet.sim.traffic
    return heard.finished < traffic.finished or heard.first_tokens < traffic.first_tokens


@rarely_called
def hear_news(fleet: Fleet, replica: int) -> None:
    sim, heard = fleet.sim, fleet.heard[replica]
    for rank in range(heard.finished, sim.traffic.finished):
        _hear_end(fleet, replica, sim.requests[sim.order[rank].finished])
    heard.finished, position = sim.traffic.finished, sim.replica.unfinished
    while heard.first_tokens < sim.traffic.first_tokens:  # which are those of the latest to start, mostly
        position -= 1
        request = sim.requests[server.started_request(sim, position)[0]]
        if not np.isnan(request.first_token) and _end_prefill(fleet, replica, request):
            _charge(fleet, request, cost_at_first_token(sim.config, request))


@inlined
def hear_report(fleet: Fleet, replica: int) -> None:
    """Its state during the batch that is under way, which does not show who will finish in it."""
    sim = fleet.sim
    started = sim.replica.unfinished + sim.traffic.finished - fleet.heard[replica].finished
    preempted = server.status(sim).preempted
    waiting = count_waiting(sim.queue.state) + sim.queue.state.waiting_elsewhere + preempted
    ledger.report(fleet.router, replica, waiting, started - preempted, sim.replica.batch_kv if started else 0)


@inlined
def _hear_end(fleet: Fleet, replica: int, request: Record) -> None:
    _end_prefill(fleet, replica, request)
    response = request.response if request.outcome == FINISHED else 0
    ledger.leave(fleet.router, replica, prompt_of(fleet, request), response)
    fleet.requests[request.id] = request
    _settle(fleet, request, fleet.sim.replica.clock)


@rarely_called
def _settle(fleet: Fleet, request: Record, now: float) -> None:
    state, config = fleet.state, fleet.sim.config
    fleet.tickets[request.id].has_left, fleet.tickets[state.finished].finished = True, request.id
    state.finished += 1
    state.now = max(state.now, now)
    while state.oldest < state.routed and fleet.tickets[state.oldest].has_left:
        state.oldest += 1

    cost = final_cost(config, request)
    _charge(fleet, request, cost)
    state.highest_cost = max(state.highest_cost, cost)
    state.rejections += request.outcome == REJECTED
    if state.finished == state.length:
        state.cost += state.rejections * rejection_cost(config, state.highest_cost)

    if _waits_for_ends(fleet):
        clients.note_end(fleet.clients, request, state.now)
        state.next_arrival = min(state.next_arrival, clients.next_due(fleet.clients))


@inlined
def _end_prefill(fleet: Fleet, replica: int, request: Record) -> bool:
    """Returns whether the router had yet to hear that."""
    ticket = fleet.tickets[request.id]
    if not ticket.is_prefilling:
        return False
    ticket.is_prefilling = False
    ledger.first_token(fleet.router, replica, ticket.uncached)
    fleet.heard[replica].first_tokens += request.outcome != REJECTED
    return True


@inlined
def _charge(fleet: Fleet, request: Record, so_far: float) -> None:
    ticket = fleet.tickets[request.id]
    fleet.state.cost += so_far - ticket.charged
    ticket.charged = so_far


# Which replicas may have been sent a run of tokens. It spares most searches of a large fleet's caches.
#
# Each slot serves many names, and each of its bits every 64th replica, so it errs only towards "may".

_SLOTS, _FEW_REPLICAS = 2**16, 8


def slots_for(replicas: int, names: int) -> int:
    return _SLOTS if replicas > _FEW_REPLICAS and names > 1 else 0


@inlined
def note(sieve: Array, replica: int, prompt: Prompt) -> None:
    for name in prompt.names:
        sieve[name % np.uint64(_SLOTS)] |= np.uint64(1) << np.uint64(replica % 64)


@inlined
def most_runs(sieve: Array, replica: int, prompt: Prompt) -> int:
    """Of the prompt's first runs, which that replica could hold."""
    count, bit = 0, np.uint64(1) << np.uint64(replica % 64)
    while count < len(prompt.names) and sieve[prompt.names[count] % np.uint64(_SLOTS)] & bit:
        count += 1
    return count
