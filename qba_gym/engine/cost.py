"""The cost w + α w² of waiting, accrued as time passes from a count and a summed wait per true class."""

from qba_gym._compile import inlined
from qba_gym.engine.state import LONG, SHORT, Record


@inlined
def accrue(state: Record) -> None:
    """Bring `state.cost` up to the clock."""
    elapsed = state.clock - state.cost_clock
    state.cost_clock = state.clock
    for true_class in (SHORT, LONG):
        added_wait = state.stalled[true_class] * elapsed
        added_square = (2 * state.stalled_wait[true_class] + added_wait) * elapsed
        state.cost += added_wait + state.tail_weight[true_class] * added_square
        state.stalled_wait[true_class] += added_wait


@inlined
def begin_stall(state: Record, true_class: int, waited: float) -> None:
    """From now on, charge for a request that has already waited this long."""
    accrue(state)
    state.stalled[true_class] += 1
    state.stalled_wait[true_class] += waited


@inlined
def end_stall(state: Record, true_class: int, waited: float) -> None:
    accrue(state)
    state.stalled[true_class] -= 1
    remaining = max(state.stalled_wait[true_class] - waited, 0.0)
    state.stalled_wait[true_class] = remaining if state.stalled[true_class] else 0.0  # sheds rounding error


@inlined
def cost_of(state: Record, true_class: int, waited: float) -> float:
    return waited + state.tail_weight[true_class] * waited * waited
