"""What an observed queue remembers of recent arrivals."""

import numpy as np

from qba_gym._compile import Record, inlined
from qba_gym.scheduling.state import LONG, RECENT_ARRIVALS, SLOW_ARRIVALS, Queue

_MEMORY = 128  # arrivals


@inlined
def note_arrival(queue: Queue, entry: Record) -> None:
    """Call this before the arrival is counted."""
    state, ring, kind = queue.state, queue.recent_arrivals, entry.predicted_class
    if state.arrived == 0:
        ring[0] = entry.arrival
    state.recent_since = ring[max(state.arrived - RECENT_ARRIVALS, 0) % SLOW_ARRIVALS]
    state.slow_since = ring[max(state.arrived - SLOW_ARRIVALS, 0) % SLOW_ARRIVALS]
    ring[state.arrived % SLOW_ARRIVALS] = entry.arrival

    log_prompt = np.log(entry.prompt)
    in_class = state.arrived_long if kind == LONG else state.arrived - state.arrived_long
    state.log_prompt = _moved(state.log_prompt, log_prompt, state.arrived)
    state.class_log_prompt[kind] = _moved(state.class_log_prompt[kind], log_prompt, in_class)
    if not np.isnan(entry.predicted_tokens):
        state.log_prediction = _moved(
            state.log_prediction, np.log1p(entry.predicted_tokens), state.predictions
        )
        state.predictions += 1


@inlined
def _moved(mean: float, value: float, earlier: int) -> float:
    """The plain mean of the first values, which then forgets the old ones."""
    return mean + (value - mean) / min(earlier + 1, _MEMORY)
