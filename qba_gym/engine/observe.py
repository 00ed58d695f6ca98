"""What a real scheduler knows about the queues and the server, as a vector in [0, 1]."""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.engine.aging import aging_threshold
from qba_gym.engine.running import prefill_left
from qba_gym.engine.state import LONG, SHORT, Array, Sim, count_interrupted

# Each entry is x / (x + scale): bounded for any load, and 0.5 where x equals the scale.
SCALES = {
    "short_waiting": 20,
    "short_head_wait": 2,
    "short_mean_wait": 2,
    "short_head_prompt": 100,
    "short_mean_prompt": 100,
    "long_waiting": 20,
    "long_head_wait": 4,
    "long_mean_wait": 4,
    "long_head_prompt": 200,
    "long_mean_prompt": 200,
    "long_next_prompt": 200,
    "kv_share": 0.7,
    "running_share": 0.7,
    "running_long": 2,
    "running_prompt_share": 0.15,
    "prefill_left": 100,
    "evicted": 2,
    "quota": 5,
    "debt": 1,
    "aging_threshold": 4,
    "long_head_aged": 1,
    "recent_rate": 32,
    "slow_rate": 32,
    "long_share": 0.2,
}
SIZE = len(SCALES)
_SCALES = np.array(list(SCALES.values()), np.float32)
_RECENT_ARRIVALS, _SLOW_ARRIVALS = 32, 512


@inlined
def observe(sim: Sim, out: Array) -> None:
    values = _raw_values(sim)
    for column in range(SIZE):
        out[column] = values[column]
    for column in range(min(SIZE, len(out))):  # a length unknown to the compiler makes it vectorise
        out[column] /= out[column] + _SCALES[column]


@inlined
def _raw_values(sim: Sim) -> tuple[float, ...]:
    """The values of SCALES, in its order."""
    state = sim.state
    short, long = _queue_values(sim, SHORT), _queue_values(sim, LONG)
    threshold = aging_threshold(sim)
    continues = state.prefilled > 0
    next_long = sim.requests[sim.requests[state.head[LONG]].younger].prompt if state.waiting[LONG] > 1 else 0
    return short + long + (
        float(next_long),
        state.kv / state.kv_capacity,
        state.running / state.running_limit,
        float(state.running_long),
        state.running_prompt_sum / state.kv_capacity,
        float(prefill_left(sim) if continues else 0),
        float(count_interrupted(state) - continues),
        float(state.quota),
        1.0 if state.debt else 0.0,
        threshold,
        1.0 if long[1] > threshold else 0.0,
        _arrival_rate(sim, _RECENT_ARRIVALS),
        _arrival_rate(sim, _SLOW_ARRIVALS),
        state.arrived_long / state.arrived,
    )  # fmt: skip


@inlined
def _queue_values(sim: Sim, queue: int) -> tuple[float, float, float, float, float]:
    state = sim.state
    count = state.waiting[queue]
    if count == 0:
        return 0.0, 0.0, 0.0, 0.0, 0.0
    head, share = sim.requests[state.head[queue]], 1 / count
    mean_wait = max(state.clock - state.waiting_arrival_sum[queue] * share, 0.0)
    mean_prompt = state.waiting_prompt_sum[queue] * share
    return float(count), state.clock - head.arrival, mean_wait, float(head.prompt), mean_prompt


@inlined
def _arrival_rate(sim: Sim, window: int) -> float:
    state = sim.state
    gaps = min(window, state.arrived - 1)
    return gaps / max(state.clock - sim.requests[state.arrived - 1 - gaps].arrival, 1e-6)
