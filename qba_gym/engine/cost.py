"""What requests cost.

Under a measure of time, a delay w costs w + α w^p, times its tier's weight. That accrues as time passes, from
each true class's sums of 1, w, w² and w³.
"""

import numpy as np

from qba_gym._compile import Array, Record, inlined
from qba_gym.engine.clients import LOST, REJECTED, TIMED_OUT
from qba_gym.engine.state import LATENCY, SLO, TTFT, WAIT, Sim
from qba_gym.scheduling.rules import LONG, SHORT

_DELAYS, _SQUARES, _CUBES = range(3)


def time_per_output_token(first_token: Array, finish: Array, response_tokens: Array) -> Array:
    """N tokens have N − 1 gaps. A single token has none, which gives 0 and meets any limit."""
    return (finish - first_token) / np.maximum(response_tokens - 1, 1)


compiled_tpot = inlined(time_per_output_token)


@inlined
def final_cost(config: Record, request: Record) -> float:
    """A rejected request is left to `rejection_cost`, but a lost turn misses the SLO at its tier's weight."""
    if request.outcome == REJECTED:
        return weight_of(config, request) - 1 if request.role == LOST and config.measure == SLO else 0.0
    if request.outcome == TIMED_OUT:
        return (
            weight_of(config, request) if config.measure == SLO else cost_of(config, request, request.delay)
        )
    if config.measure == SLO:
        return 0.0 if meets_slo(config, request) else weight_of(config, request)
    if config.measure == TTFT:
        return cost_of(config, request, request.first_token - request.arrival)
    if config.measure == LATENCY:
        return cost_of(config, request, request.finish - request.arrival)
    return cost_of(config, request, request.delay)


@inlined
def cost_in_fork(config: Record, request: Record) -> float:
    """A fork never meets the costliest request, so there a lost turn costs what a time-out does."""
    if request.role == LOST and config.timeout < np.inf:
        return (
            weight_of(config, request)
            if config.measure == SLO
            else cost_of(config, request, 2 * config.timeout)
        )
    return final_cost(config, request)


@inlined
def cost_at_first_token(config: Record, request: Record) -> float:
    """What is sure by then."""
    if config.measure == SLO:
        return 0.0 if begins_in_time(config, request) else weight_of(config, request)
    delay = request.delay if config.measure == WAIT else request.first_token - request.arrival
    return cost_of(config, request, delay)


@inlined
def rejection_cost(config: Record, highest_cost: float) -> float:
    """A rejected request has no times, so it costs as much as the costliest other one, or else 1."""
    return 1.0 if config.measure == SLO or highest_cost == 0 else highest_cost


@inlined
def meets_wait(config: Record, request: Record) -> bool:
    return request.start - request.arrival <= config.slo[request.tier, 3]


@inlined
def begins_in_time(config: Record, request: Record) -> bool:
    """Whether it meets the limits that its first token settles."""
    ttft = request.first_token - request.arrival
    return meets_wait(config, request) and ttft <= config.slo[request.tier, 0]


@inlined
def meets_slo(config: Record, request: Record) -> bool:
    return (  # the missing times of a dropped request are NaN, which meets no limit
        begins_in_time(config, request)
        and compiled_tpot(request.first_token, request.finish, request.response)
        <= config.slo[request.tier, 1]
        and request.finish - request.arrival <= config.slo[request.tier, 2]
    )


@inlined
def weight_of(config: Record, request: Record) -> float:
    return config.weight[request.tier]


@inlined
def cost_of(config: Record, request: Record, delay: float) -> float:
    tail = delay * delay
    for _ in range(2, config.tail_power):
        tail *= delay
    return weight_of(config, request) * (delay + config.tail_weight[request.true_class] * tail)


@inlined
def accrue(sim: Sim) -> None:
    """Bring `traffic.cost` up to the clock."""
    config, traffic = sim.config, sim.traffic
    step, sums = sim.replica.clock - traffic.cost_clock, traffic.delay_sums
    traffic.cost_clock = sim.replica.clock
    for true_class in (SHORT, LONG):
        count, delays = traffic.delayed_weight[true_class], sums[_DELAYS, true_class]
        # Each is the growth of Σ w^p when every w grows by `step`: a binomial expansion.
        added = count * step
        added_tail = added_square = (2 * delays + added) * step
        if config.tail_power > 2:
            squares, cubes = sums[_SQUARES, true_class], sums[_CUBES, true_class]
            added_tail = added_cube = (3 * squares + (3 * delays + added) * step) * step
            if config.tail_power > 3:
                added_tail = (4 * cubes + (6 * squares + (4 * delays + added) * step) * step) * step
            sums[_SQUARES, true_class] += added_square
            sums[_CUBES, true_class] += added_cube
        traffic.cost += added + config.tail_weight[true_class] * added_tail
        sums[_DELAYS, true_class] += added


@inlined
def begin_delay(sim: Sim, request: Record, delay: float) -> None:
    """Charge from now on for a request that has been delayed this long."""
    _count_delayed(sim, request, delay, 1)


@inlined
def end_delay(sim: Sim, request: Record, delay: float) -> None:
    _count_delayed(sim, request, delay, -1)


@inlined
def _count_delayed(sim: Sim, request: Record, delay: float, change: int) -> None:
    accrue(sim)
    traffic, true_class, weight = sim.traffic, request.true_class, change * weight_of(sim.config, request)
    traffic.delayed[true_class] += change
    sums, term = traffic.delay_sums, weight * delay
    any_left = traffic.delayed[true_class] > 0  # an empty class sheds its rounding errors
    traffic.delayed_weight[true_class] = (traffic.delayed_weight[true_class] + weight) * any_left
    for power in range(sim.config.tail_power - 1):
        sums[power, true_class] = max(sums[power, true_class] + term, 0.0) * any_left
        term *= delay
