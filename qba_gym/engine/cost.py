"""What requests cost.

Under a measure of time, a delay w costs w + α w^p. That accrues as time passes, from each true class's sums
of 1, w, w² and w³.
"""

import numpy as np

from qba_gym._compile import Array, Record, inlined
from qba_gym.engine.state import LATENCY, REJECTED, SLO, TIMED_OUT, TTFT, Sim
from qba_gym.scheduling.state import LONG, SHORT

_DELAYS, _SQUARES, _CUBES = range(3)


def time_per_output_token(first_token: Array, finish: Array, response_tokens: Array) -> Array:
    """N tokens have N − 1 gaps. A single token has none, which gives 0 and meets any limit."""
    return (finish - first_token) / np.maximum(response_tokens - 1, 1)


compiled_tpot = inlined(time_per_output_token)


@inlined
def final_cost(config: Record, request: Record) -> float:
    """A rejected request is left to `rejection_cost`."""
    if request.outcome == REJECTED:
        return 0.0
    if request.outcome == TIMED_OUT:
        return 1.0 if config.measure == SLO else cost_of(config, request.true_class, request.delay)
    if config.measure == SLO:
        return 0.0 if meets_slo(config, request) else 1.0
    if config.measure == TTFT:
        return cost_of(config, request.true_class, request.first_token - request.arrival)
    if config.measure == LATENCY:
        return cost_of(config, request.true_class, request.finish - request.arrival)
    return cost_of(config, request.true_class, request.delay)


@inlined
def rejection_cost(config: Record, highest_cost: float) -> float:
    """A rejected request has no times, so it costs as much as the episode's costliest other one."""
    return 1.0 if config.measure == SLO else highest_cost


@inlined
def meets_ttft(config: Record, request: Record) -> bool:
    return request.first_token - request.arrival <= config.slo[0]


@inlined
def meets_slo(config: Record, request: Record) -> bool:
    return (  # the missing times of a dropped request are NaN, which meets no limit
        meets_ttft(config, request)
        and compiled_tpot(request.first_token, request.finish, request.response) <= config.slo[1]
        and request.finish - request.arrival <= config.slo[2]
    )


@inlined
def cost_of(config: Record, true_class: int, delay: float) -> float:
    tail = delay * delay
    for _ in range(2, config.tail_power):
        tail *= delay
    return delay + config.tail_weight[true_class] * tail


@inlined
def accrue(sim: Sim) -> None:
    """Bring `traffic.cost` up to the clock."""
    config, traffic = sim.config, sim.traffic
    step, sums = sim.replica.clock - traffic.cost_clock, traffic.delay_sums
    traffic.cost_clock = sim.replica.clock
    for true_class in (SHORT, LONG):
        count, delays = traffic.delayed[true_class], sums[_DELAYS, true_class]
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
def begin_delay(sim: Sim, true_class: int, delay: float) -> None:
    """Charge from now on for a request that has been delayed this long."""
    _count_delayed(sim, true_class, delay, 1)


@inlined
def end_delay(sim: Sim, true_class: int, delay: float) -> None:
    _count_delayed(sim, true_class, delay, -1)


@inlined
def _count_delayed(sim: Sim, true_class: int, delay: float, change: int) -> None:
    accrue(sim)
    traffic = sim.traffic
    traffic.delayed[true_class] += change
    sums, term = traffic.delay_sums, change * delay
    any_left = traffic.delayed[true_class] > 0  # an empty class sheds its rounding errors
    for power in range(sim.config.tail_power - 1):
        sums[power, true_class] = max(sums[power, true_class] + term, 0.0) * any_left
        term *= delay
