"""What a real scheduler knows about the queues and the server, as a vector in [0, 1]."""

import numpy as np

from qba_gym._compile import Array, inlined
from qba_gym.scheduling.aging import aging_threshold
from qba_gym.scheduling.state import LONG, RECENT_ARRIVALS, SHORT, SLOW_ARRIVALS, Queue
from qba_gym.scheduling.status import Status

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
NAMES = tuple(SCALES)
_LENGTH = len(NAMES)
_SCALES = np.array(list(SCALES.values()), np.float32)


@inlined
def observe(queue: Queue, status: Status, now: float, out: Array) -> None:
    """Write the values of SCALES, in its order."""
    state, entries = queue.state, queue.entries
    short, long = _class_values(queue, SHORT, now), _class_values(queue, LONG, now)
    threshold, capacity = aging_threshold(queue, now), status.kv_capacity
    out[0], out[1], out[2], out[3], out[4] = short
    out[5], out[6], out[7], out[8], out[9] = long
    out[10] = entries[entries[state.oldest[LONG]].younger].prompt * (state.waiting[LONG] > 1)
    out[11], out[12] = status.kv_used / capacity, status.running / status.running_limit
    out[13], out[14] = state.decoding_long, state.decoding_prompt_sum / capacity
    out[15], out[16] = status.prefill_left, status.evicted
    out[17], out[18] = state.quota, state.debt
    out[19], out[20] = threshold, long[1] > threshold
    out[21] = min(RECENT_ARRIVALS, state.arrived - 1) / max(now - state.recent_since, 1e-6)
    out[22] = min(SLOW_ARRIVALS, state.arrived - 1) / max(now - state.slow_since, 1e-6)
    out[23] = state.arrived_long / max(state.arrived, 1)
    for column in range(min(_LENGTH, len(out))):  # a length unknown to the compiler makes it vectorise
        out[column] /= out[column] + _SCALES[column]


@inlined
def _class_values(queue: Queue, kind: int, now: float) -> tuple[float, float, float, float, float]:
    """All are 0 for an empty class, without a branch."""
    state = queue.state
    count, head = state.waiting[kind], queue.entries[state.oldest[kind]]
    any_waits, share = count > 0, 1 / max(count, 1)
    return (
        float(count),
        (now - head.arrival) * any_waits,
        max(now - state.arrival_sum[kind] * share, 0.0) * any_waits,
        float(head.prompt),
        state.prompt_sum[kind] * share,
    )
