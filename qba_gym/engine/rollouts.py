"""What each of a few picks would cost, if a fixed rule took over after it, averaged over imagined futures.

A future has a stretch of the episode's later arrivals, from a random place. In it, each request that is
present has the response of another one that looked alike, and has lasted as long.
"""

from typing import NamedTuple

import numba
import numpy as np

from qba_gym._compile import Array, array_type, inlined, kernel, rarely_called, scrambled
from qba_gym.engine import server
from qba_gym.engine.advance import advance
from qba_gym.engine.clients import PENDING, skip_turns, waits_for_ends
from qba_gym.engine.cost import cost_at_first_token, cost_in_fork
from qba_gym.engine.fork import fork
from qba_gym.engine.lifecycle import expect_next_arrival
from qba_gym.engine.state import NEVER, NO_REQUEST, TTFT, WAIT, Sim, Stop, is_over, sim_in
from qba_gym.scheduling import queue, tiers
from qba_gym.scheduling.rules import LONG, SHORT
from qba_gym.scheduling.state import NOBODY

_NEIGHBOURS, _TRIES, _SOON = 10, 6, 200
_PER_WAITING = 3  # more arrivals, or the queue would drain so soon that putting a request off looked cheap
_SETTLED = 3  # a response with fewer tokens to come may be ending in the batches under way


class Arrays(NamedTuple):
    sims: Sim
    futures: Sim  # one
    forks: Sim  # one
    setting: Array
    # For each simulation, its turns in the order of what predicts their responses, and each one's place.
    alike: Array
    places: Array
    arrivals: int
    holds: bool  # whether a pick that does not fit stands until another request arrives


@kernel(numba.int64, array_type("u4"), numba.int64, numba.uint64, array_type("f8"))
def mean_costs(arrays: Arrays, row: int, handles: Array, futures: int, seed: int, costs: Array) -> None:
    """For a simulation that has paused for a pick. Every candidate meets the same futures."""
    sim = sim_in(arrays.sims, row)
    more = arrays.arrivals + _PER_WAITING * (
        sim.traffic.arrived - sim.traffic.finished - sim.replica.unfinished
    )
    length = min(sim.traffic.arrived + more, sim.traffic.length)
    for number in range(futures):
        _fork(arrays.sims, row, arrays.futures, arrays.setting, length)
        future = sim_in(arrays.futures, 0)  # only now does it have this row's turns
        bits = scrambled(np.uint64(seed) + np.uint64(number << 40))
        _imagine_arrivals(sim, future, bits)
        _imagine_responses(sim, future, arrays.alike[row], arrays.places[row], bits)
        for place in range(len(handles)):
            _fork(arrays.futures, 0, arrays.forks, arrays.setting, length)
            pick = sim.queue.entries[handles[place]].id
            costs[place] += _cost_after(sim_in(arrays.forks, 0), pick, arrays.holds) / futures


@rarely_called
def _fork(sims: Sim, row: int, copies: Sim, setting: Array, length: int) -> None:
    fork(sims, row, copies, 0, setting[0], length)
    copy = sim_in(copies, 0)
    queue.begin_batch(copy.queue, copy.replica.clock, True)


@inlined
def _imagine_arrivals(sim: Sim, future: Sim, bits: np.uint64) -> None:
    skipped = _below(bits, min(_SOON, sim.traffic.length - future.traffic.length) + 1)
    has_own_times = not (sim.clients.state.is_closed_loop or waits_for_ends(sim.clients))
    if future.traffic.arrived == future.traffic.length or skipped == 0 or not has_own_times:
        return
    skip_turns(future.clients, skipped, sim.replica.clock - sim.config.request_overhead)
    expect_next_arrival(future)


@inlined
def _imagine_responses(sim: Sim, future: Sim, alike: Array, places: Array, bits: np.uint64) -> None:
    for position in range(future.replica.unfinished):
        index, left = server.started_request(future, position)
        if left >= _SETTLED:
            least = sim.requests[index].response - left + _SETTLED
            server.change_response(future, position, _like(sim, index, least, alike, places, bits))
    for place in range(len(future.queue.matches)):
        for kind in (SHORT, LONG):
            handle = tiers.oldest_in(future.queue, place, kind)
            while handle != NOBODY:
                index, handle = future.queue.entries[handle].id, future.queue.entries[handle].younger
                future.requests[index].response = _like(sim, index, 1, alike, places, bits)


@rarely_called
def _like(sim: Sim, index: int, least: int, alike: Array, places: Array, bits: np.uint64) -> int:
    """A neighbour's response of at least so many tokens, or failing that the request's own."""
    request = sim.requests[index]
    for attempt in range(_TRIES):
        step = (
            _below(scrambled(bits + np.uint64(index * _TRIES + attempt + 1)), 2 * _NEIGHBOURS + 1)
            - _NEIGHBOURS
        )
        neighbour = alike[min(max(places[request.turn] + step, 0), sim.traffic.length - 1)]
        response = sim.clients.turns[neighbour].response_tokens
        if least <= response <= sim.config.longest_request - request.prompt:
            return response
    return request.response


@rarely_called
def _cost_after(sim: Sim, pick: int, holds: bool) -> float:
    """Of the requests that have yet to finish. Where a first token settles that, it stops at the last one."""
    traffic, request = sim.traffic, sim.requests[pick]
    arrived, finished = traffic.arrived, traffic.finished
    stands, ends_early = True, sim.config.measure in (WAIT, TTFT) and sim.config.timeout == np.inf
    while not is_over(traffic) and not (
        ends_early and traffic.first_tokens + traffic.rejections == traffic.length
    ):
        sim.replica.pick = pick if stands else NO_REQUEST
        started = 0 if stands else traffic.length - traffic.rejections if ends_early else NEVER
        advance(sim, Stop(NEVER, started, False, False))
        stands = (
            stands
            and holds
            and traffic.arrived == arrived
            and np.isnan(request.start)
            and request.outcome == PENDING
        )
    cost = 0.0
    for rank in range(finished, traffic.finished):
        cost += cost_in_fork(sim.config, sim.requests[sim.order[rank].finished])
    for position in range(sim.replica.unfinished):
        cost += cost_at_first_token(sim.config, sim.requests[server.started_request(sim, position)[0]])
    return cost


@inlined
def _below(bits: np.uint64, count: int) -> int:
    return int(np.int64(bits % np.uint64(count)))
