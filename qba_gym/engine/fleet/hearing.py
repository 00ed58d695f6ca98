"""What comes back from a replica to the router: first tokens, ends and reports."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.engine import server
from qba_gym.engine.cost import cost_at_first_token, final_cost, rejection_cost
from qba_gym.engine.fleet.state import Fleet, prompt_of
from qba_gym.engine.state import FINISHED, REJECTED
from qba_gym.routing import ledger
from qba_gym.scheduling.state import count_waiting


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
    evicted = server.status(sim).evicted
    waiting = count_waiting(sim.queue.state) + sim.queue.state.waiting_elsewhere + evicted
    ledger.report(fleet.router, replica, waiting, started - evicted, sim.replica.batch_kv if started else 0)


@inlined
def _hear_end(fleet: Fleet, replica: int, request: Record) -> None:
    state, config, now = fleet.state, fleet.sim.config, fleet.sim.replica.clock
    _end_prefill(fleet, replica, request)
    response = request.response if request.outcome == FINISHED else 0
    ledger.leave(fleet.router, replica, prompt_of(fleet, request), response)
    fleet.requests[request.id] = request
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

    if state.sent < state.length:  # its client sends the next one
        fleet.requests[state.sent].arrival = state.now
        state.next_arrival = min(state.next_arrival, state.now)
        state.sent += 1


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
