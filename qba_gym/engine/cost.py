"""The cost w + α w^p of waiting, accrued as time passes from each true class's sums of 1, w, w² and w³."""

from qba_gym._compile import inlined
from qba_gym.engine.state import LONG, SHORT, Record

WAITS, SQUARES, CUBES = range(3)


@inlined
def accrue(state: Record) -> None:
    """Bring `state.cost` up to the clock."""
    step = state.clock - state.cost_clock
    state.cost_clock = state.clock
    for true_class in (SHORT, LONG):
        count, waits = state.stalled[true_class], state.stalled_sums[WAITS, true_class]
        # Each is the growth of Σ w^p when every w grows by `step`: a binomial expansion.
        added_wait = count * step
        added_tail = added_square = (2 * waits + added_wait) * step
        if state.tail_power > 2:
            squares, cubes = state.stalled_sums[SQUARES, true_class], state.stalled_sums[CUBES, true_class]
            added_tail = added_cube = (3 * squares + (3 * waits + added_wait) * step) * step
            if state.tail_power > 3:
                added_tail = (4 * cubes + (6 * squares + (4 * waits + added_wait) * step) * step) * step
            state.stalled_sums[SQUARES, true_class] += added_square
            state.stalled_sums[CUBES, true_class] += added_cube
        state.cost += added_wait + state.tail_weight[true_class] * added_tail
        state.stalled_sums[WAITS, true_class] += added_wait


@inlined
def count_stalled(state: Record, true_class: int, waited: float, change: int) -> None:
    """Begin (+1) or stop (−1) charging for a request that has waited this long."""
    if state.is_observed:
        accrue(state)
        state.stalled[true_class] += change
        sums, term = state.stalled_sums, change * waited
        any_left = state.stalled[true_class] > 0  # an empty class sheds its rounding errors
        for power in range(state.tail_power - 1):
            sums[power, true_class] = max(sums[power, true_class] + term, 0.0) * any_left
            term *= waited


@inlined
def cost_of(state: Record, true_class: int, waited: float) -> float:
    tail = waited * waited
    for _ in range(2, state.tail_power):
        tail *= waited
    return waited + state.tail_weight[true_class] * tail
