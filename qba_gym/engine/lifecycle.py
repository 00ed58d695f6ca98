"""A request's life, on any server. Each event updates the truth and the cost, and tells the queue."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called
from qba_gym.engine import clients, server
from qba_gym.engine.clients import FINISHED, REJECTED, TIMED_OUT
from qba_gym.engine.cost import (
    begin_delay,
    begins_in_time,
    cost_of,
    end_delay,
    final_cost,
    meets_slo,
    meets_wait,
    rejection_cost,
    weight_of,
)
from qba_gym.engine.state import LATENCY, NEVER, SLO, TTFT, WAIT, Sim, work_of
from qba_gym.scheduling import caching, predictor, queue
from qba_gym.scheduling.fitting import best_with_fit, favours_fit


@inlined
def arrive(sim: Sim, index: int) -> None:
    request, state = sim.requests[index], sim.queue.state
    predicts = state.terms.long_share >= 0 or state.terms.learns_lengths
    cues = _predict(sim, request) if predicts else predictor.NO_CUES
    predicted = request.response if sim.config.reveals_lengths else request.predicted_tokens
    cached = server.find_cached(sim, index)[0] if len(sim.prefixes) else 0
    if caching.goes_by_cache(state):
        request.predicted_class = caching.is_long(state, request.prompt, cached)
    is_long = request.predicted_class != 0
    tier = request.priority, sim.config.slo[request.tier, 0]
    request.handle = queue.arrive(
        sim.queue, index, request.arrival, request.prompt, is_long, predicted, cached, cues, *tier
    )
    if sim.config.is_observed:
        _count_work(sim.traffic, request, 1)
        if sim.config.measure != SLO:
            waited = sim.replica.clock - request.arrival
            begin_delay(sim, request, waited)
            sim.traffic.cost += cost_of(sim.config, request, waited)


@inlined
def begin_batch(sim: Sim, may_admit: bool) -> None:
    queue.begin_batch(sim.queue, sim.replica.clock, may_admit)


@inlined
def next_by_rule(sim: Sim) -> int:
    """A handle."""
    leader = queue.peek(sim.queue)
    return best_with_fit(sim.queue, server.status(sim), leader) if favours_fit(sim.queue.state) else leader


@inlined
def change_class(sim: Sim, index: int, predicted_class: int) -> None:
    """The queue has put a waiting request in this one."""
    request = sim.requests[index]
    _count_work(sim.traffic, request, -1)
    request.predicted_class = predicted_class
    _count_work(sim.traffic, request, 1)


@inlined
def start(sim: Sim, index: int) -> None:
    traffic, replica, request = sim.traffic, sim.replica, sim.requests[index]
    request.promoted = queue.start(sim.queue, request.handle)
    replica.promotions += request.promoted
    request.start = max(replica.clock, replica.busy_until)
    _stop_waiting(sim, request, request.start)
    sim.order[traffic.started].started = index
    traffic.started += 1
    replica.unfinished += 1


@inlined
def prompt_done(sim: Sim, index: int) -> None:
    queue.prompt_done(sim.queue, sim.requests[index].handle)


@inlined
def first_token(sim: Sim, index: int) -> None:
    request = sim.requests[index]
    if np.isnan(request.first_token):  # a resumed request has had it
        request.first_token = sim.replica.clock
        sim.traffic.first_tokens += 1
        if _accrues(sim, TTFT):
            end_delay(sim, request, request.first_token - request.arrival)
        elif _accrues(sim, SLO):
            misses_now = meets_wait(sim.config, request) and not begins_in_time(sim.config, request)
            sim.traffic.cost += weight_of(sim.config, request) * misses_now


@inlined
def preempt(sim: Sim, index: int) -> None:
    request = sim.requests[index]
    queue.preempt(sim.queue, request.handle)
    sim.replica.preemptions += 1
    if _accrues(sim, WAIT):
        begin_delay(sim, request, request.delay)


@inlined
def resume(sim: Sim, index: int, preempted_at: float) -> None:
    request = sim.requests[index]
    request.delay += sim.replica.clock - preempted_at
    if sim.traffic.logged < len(sim.preemptions):
        preemption = sim.preemptions[sim.traffic.logged]
        sim.traffic.logged += 1
        preemption.request, preemption.preempted_at, preemption.resumed_at = (
            index,
            preempted_at,
            sim.replica.clock,
        )
    sim.traffic.resumptions += 1
    if _accrues(sim, WAIT):
        end_delay(sim, request, request.delay)


@inlined
def finish(sim: Sim, index: int) -> None:
    replica, request = sim.replica, sim.requests[index]
    queue.finish(sim.queue, request.handle, request.response, request.response >= sim.config.max_tokens)
    request.finish, request.outcome = replica.clock, FINISHED
    replica.unfinished -= 1
    _end_latency(sim, request)
    _leave(sim, index)


@rarely_called
def time_out(sim: Sim, index: int, generated: int) -> None:
    """For a request that the server does not hold, or no longer. What it has accrued ends here."""
    replica, request = sim.replica, sim.requests[index]
    if np.isnan(request.start):
        _stop_waiting(sim, request, replica.clock)
    else:
        replica.unfinished -= 1
    first_token(sim, index)
    queue.abort(sim.queue, request.handle, generated)
    request.finish, request.outcome = replica.clock, FINISHED
    _end_latency(sim, request)
    _charge_for_giving_up(sim, request)
    _leave(sim, index)


@rarely_called
def reject(sim: Sim, index: int) -> None:
    sim.requests[index].outcome = REJECTED
    sim.traffic.rejections += 1
    sim.traffic.cost += final_cost(sim.config, sim.requests[index])
    _leave(sim, index)


@inlined
def expect_next_arrival(sim: Sim) -> None:
    traffic, sent = sim.traffic, np.inf
    if traffic.arrived < traffic.length:
        sent = (
            clients.next_due(sim.clients) if len(sim.clients.turns) else sim.requests[traffic.arrived].arrival
        )
    traffic.next_arrival = sent + sim.config.request_overhead


@rarely_called
def _predict(sim: Sim, request: Record) -> np.uint64:
    """The scheduler predicts the length if it learns, and the class if it ranks. Returns the cues."""
    cues = predictor.NO_CUES
    if sim.queue.state.terms.learns_lengths:
        if request.prefix_tokens:  # a trace knows how a prompt begins only by its first hash ids
            first_run = sim.run_ends[request.first_prefix] if request.runs else sim.config.tokens_per_prefix
            second = request.first_prefix + (min(request.prefix_tokens, request.prompt) > first_run)
            cues = predictor.cues_of(sim.prefixes[second], sim.prefixes[request.first_prefix], 0, 0)
        request.predicted_tokens = predictor.predict(sim.queue, request.prompt, cues)
        if request.predicted_tokens > sim.config.max_tokens:
            request.predicted_tokens = sim.config.max_tokens
    if sim.queue.state.terms.long_share >= 0:
        is_long = predictor.classify(sim.queue, request.prompt, request.predicted_tokens)
        request.predicted_class = is_long != request.flips >> is_long & 1
    return cues


@inlined
def _stop_waiting(sim: Sim, request: Record, at: float) -> None:
    """`at` is ahead of the clock if the batch begins only when another ends."""
    config, traffic, replica = sim.config, sim.traffic, sim.replica
    request.delay = at - request.arrival
    if _accrues(sim, WAIT):
        so_far = replica.clock - request.arrival
        end_delay(sim, request, so_far)
        traffic.cost += cost_of(config, request, request.delay) - cost_of(config, request, so_far)
    elif _accrues(sim, SLO):  # a miss is charged where it first shows: here, at the first token or the end
        traffic.cost += weight_of(config, request) * (not meets_wait(config, request))
    if config.is_observed:
        _count_work(traffic, request, -1)


@inlined
def _end_latency(sim: Sim, request: Record) -> None:
    if _accrues(sim, LATENCY):
        end_delay(sim, request, request.finish - request.arrival)
    elif _accrues(sim, SLO):
        misses_now = begins_in_time(sim.config, request) and not meets_slo(sim.config, request)
        sim.traffic.cost += weight_of(sim.config, request) * misses_now


@rarely_called
def _charge_for_giving_up(sim: Sim, request: Record) -> None:
    """It costs as if it had waited out the time-out twice, which is more than any served request can."""
    config, traffic, replica = sim.config, sim.traffic, sim.replica
    accrued = final_cost(config, request)
    request.outcome, request.finish = TIMED_OUT, np.nan
    request.delay = max(2 * config.timeout, replica.clock - request.arrival)
    if request.first_token >= request.arrival + config.timeout:
        request.first_token = np.nan
    traffic.cost += final_cost(config, request) - accrued


@inlined
def _leave(sim: Sim, index: int) -> None:
    """With any outcome."""
    traffic, request = sim.traffic, sim.requests[index]
    sim.order[traffic.finished].finished = index
    traffic.finished += 1
    if request.finish > request.arrival + sim.config.timeout:  # it left during the last batch
        _charge_for_giving_up(sim, request)
    if clients.waits_for_ends(sim.clients):
        clients.note_end(sim.clients, request, sim.replica.clock)
        expect_next_arrival(sim)
    if sim.config.is_observed and (sim.config.longest_request < NEVER or len(sim.clients.links)):
        traffic.highest_cost = max(traffic.highest_cost, final_cost(sim.config, request))
        if traffic.finished == traffic.length:
            traffic.cost += traffic.rejections * rejection_cost(sim.config, traffic.highest_cost)


@inlined
def _accrues(sim: Sim, measure: int) -> bool:
    return sim.config.is_observed and sim.config.measure == measure


@inlined
def _count_work(traffic: Record, request: Record, change: int) -> None:
    traffic.waiting_work[request.predicted_class] += change * work_of(request.prompt, request.response)
