"""A request's life, on any server. Each event updates the truth and the cost, and tells the queue."""

import numpy as np

from qba_gym._compile import Record, generic, inlined, rarely_called, spliced
from qba_gym.engine import server
from qba_gym.engine.cost import (
    begin_delay,
    charge_so_far,
    cost_of,
    end_delay,
    final_cost,
    meets_slo,
    meets_ttft,
    rejection_cost,
)
from qba_gym.engine.state import (
    FINISHED,
    LATENCY,
    NEVER,
    REJECTED,
    SLO,
    TIMED_OUT,
    TTFT,
    WAIT,
    PlainClients,
    RealClients,
    Sim,
    work_of,
)
from qba_gym.scheduling import queue


@spliced
def arrive(sim: Sim, index: int) -> None:
    request = sim.requests[index]
    predicted = request.response if sim.config.reveals_lengths else request.predicted_tokens
    is_long = request.predicted_class != 0
    cached = server.cached_tokens(sim, index) if len(sim.prefixes) else 0
    request.handle = queue.arrive(
        sim.queue, index, request.arrival, request.prompt, is_long, predicted, cached
    )
    if sim.config.is_observed:
        _count_work(sim.episode, request, 1)
        if sim.config.measure != SLO:
            waited = sim.episode.clock - request.arrival
            begin_delay(sim.config, sim.episode, request.true_class, waited)
            charge_so_far(sim.config, sim.episode, request.true_class, waited)


@inlined
def begin_batch(sim: Sim, may_admit: bool) -> None:
    queue.begin_batch(sim.queue, sim.episode.clock, may_admit)


@spliced
def start(sim: Sim, index: int) -> None:
    episode, request = sim.episode, sim.requests[index]
    request.promoted = queue.start(sim.queue, request.handle)
    episode.promotions += request.promoted
    request.start = max(episode.clock, episode.busy_until)
    _stop_waiting(sim, request, request.start)
    sim.order[episode.started].started = index
    episode.started += 1
    episode.unfinished += 1


@inlined
def prompt_done(sim: Sim, index: int) -> None:
    queue.prompt_done(sim.queue, sim.requests[index].handle)


@inlined
def first_token(sim: Sim, index: int) -> None:
    request = sim.requests[index]
    if np.isnan(request.first_token):  # a resumed request has had it
        request.first_token = sim.episode.clock
        if _accrues(sim, TTFT):
            end_delay(sim.config, sim.episode, request.true_class, request.first_token - request.arrival)
        elif _accrues(sim, SLO):  # a miss is charged as soon as it shows
            sim.episode.cost += not meets_ttft(sim.config, request)


@inlined
def evict(sim: Sim, index: int) -> None:
    request = sim.requests[index]
    queue.evict(sim.queue, request.handle)
    sim.episode.preemptions += 1
    if _accrues(sim, WAIT):
        begin_delay(sim.config, sim.episode, request.true_class, request.delay)


@inlined
def resume(sim: Sim, index: int, evicted_at: float) -> None:
    request = sim.requests[index]
    request.delay += sim.episode.clock - evicted_at
    if sim.episode.resumptions < len(sim.evictions):
        eviction = sim.evictions[sim.episode.resumptions]
        eviction.request, eviction.evicted_at, eviction.resumed_at = index, evicted_at, sim.episode.clock
    sim.episode.resumptions += 1
    if _accrues(sim, WAIT):
        end_delay(sim.config, sim.episode, request.true_class, request.delay)


@inlined
def finish(sim: Sim, index: int) -> None:
    episode, request = sim.episode, sim.requests[index]
    queue.remove(sim.queue, request.handle)
    request.finish, request.outcome = episode.clock, FINISHED
    episode.unfinished -= 1
    _end_latency(sim, request)
    _leave(sim, index)


@rarely_called
def time_out(sim: Sim, index: int) -> None:
    """For a request that the server does not hold, or no longer. What it has accrued ends here."""
    episode, request = sim.episode, sim.requests[index]
    if np.isnan(request.start):
        _stop_waiting(sim, request, episode.clock)
    else:
        episode.unfinished -= 1
    first_token(sim, index)
    queue.remove(sim.queue, request.handle)
    request.finish, request.outcome = episode.clock, FINISHED
    _end_latency(sim, request)
    _charge_for_giving_up(sim, request)
    _leave(sim, index)


@inlined
def reject(sim: Sim, index: int) -> None:
    sim.requests[index].outcome = REJECTED
    sim.episode.rejections += 1
    _leave(sim, index)


@inlined
def expect_next_arrival(sim: Sim) -> None:
    episode = sim.episode
    has_more = episode.arrived < episode.length
    sent = sim.requests[episode.arrived].arrival if has_more else np.inf
    episode.next_arrival = sent + sim.config.request_overhead


@inlined
def _stop_waiting(sim: Sim, request: Record, at: float) -> None:
    """`at` is ahead of the clock if the batch begins only when another ends."""
    config, episode = sim.config, sim.episode
    request.delay = at - request.arrival
    if _accrues(sim, WAIT):
        so_far, kind = episode.clock - request.arrival, request.true_class
        end_delay(config, episode, kind, so_far)
        episode.cost += cost_of(config, kind, request.delay) - cost_of(config, kind, so_far)
    if config.is_observed:
        _count_work(episode, request, -1)


@inlined
def _end_latency(sim: Sim, request: Record) -> None:
    if _accrues(sim, LATENCY):
        end_delay(sim.config, sim.episode, request.true_class, request.finish - request.arrival)
    elif _accrues(sim, SLO):
        sim.episode.cost += meets_ttft(sim.config, request) and not meets_slo(sim.config, request)


@rarely_called
def _charge_for_giving_up(sim: Sim, request: Record) -> None:
    """It costs as if it had waited out the time-out twice, which is more than any served request can."""
    config, episode = sim.config, sim.episode
    accrued = final_cost(config, request)
    request.outcome, request.finish = TIMED_OUT, np.nan
    request.delay = max(2 * config.timeout, episode.clock - request.arrival)
    if request.first_token >= request.arrival + config.timeout:
        request.first_token = np.nan
    episode.cost += final_cost(config, request) - accrued


@inlined
def _leave(sim: Sim, index: int) -> None:
    episode = sim.episode
    sim.order[episode.finished].finished = index
    episode.finished += 1
    _tell_client(sim, index)


@generic("clients")
def _tell_client(sim: Sim, index: int) -> None:
    """A request has left, with any outcome."""


@_tell_client.register(PlainClients)
def _tell_nobody(sim: Sim, index: int) -> None:
    pass


@_tell_client.register(RealClients)
def _tell_real_client(sim: Sim, index: int) -> None:
    episode, request = sim.episode, sim.requests[index]
    if request.finish > request.arrival + sim.config.timeout:  # it left during the last batch
        _charge_for_giving_up(sim, request)
    if episode.sent < episode.length:  # its client sends the next one
        sim.requests[episode.sent].arrival = episode.clock
        episode.sent += 1
        expect_next_arrival(sim)
    if sim.config.is_observed and sim.config.longest_request < NEVER:
        episode.highest_cost = max(episode.highest_cost, final_cost(sim.config, request))
        if episode.finished == episode.length:
            episode.cost += episode.rejections * rejection_cost(sim.config, episode.highest_cost)


@spliced
def _accrues(sim: Sim, measure: int) -> bool:
    return sim.config.is_observed and sim.config.measure == measure


@inlined
def _count_work(episode: Record, request: Record, change: int) -> None:
    episode.waiting_work[request.predicted_class] += change * work_of(request.prompt, request.response)
