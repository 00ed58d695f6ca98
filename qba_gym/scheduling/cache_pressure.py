"""What the choice of k depends on under classes by cache: the harm of a promotion, against that of a wait.

Values are centred, with a spread near 1. Amounts are shares of the KV cache, and times are in seconds, as a
cost's tail and the cache's protection are. The server first looks up the oldest long request, and
the `ages_overwritten`.
"""

import numpy as np

from qba_gym._compile import Array, inlined
from qba_gym.scheduling.aging import aging_threshold
from qba_gym.scheduling.rules import LONG, SHORT
from qba_gym.scheduling.scale_free import clip, mean_gap, recent_rate
from qba_gym.scheduling.state import Queue
from qba_gym.scheduling.status import Status

NAMES = (
    *("short_waiting", "short_head_wait", "long_waiting", "long_head_wait", "long_mean_wait", "long_prompts"),
    *("long_head_uncached", "age_overwritten", "long_head_fits", "long_head_aged", "quota", "debt"),
    *("kv_share", "oldest_block_age", "running", "prefill_left", "typical_prompt", "mean_gap", "recent_rate"),
    "long_lately",
)


@inlined
def observe(queue: Queue, status: Status, now: float, out: Array) -> None:
    """Write the values of NAMES, in its order."""
    state, capacity = queue.state, status.kv_capacity
    shorts, longs, head = state.waiting[SHORT], state.waiting[LONG], queue.entries[state.oldest[LONG]]
    wait, uncached = (now - head.arrival, head.prompt - head.cached_tokens) if longs else (0.0, 0)
    free, gap = capacity - status.kv_planned, mean_gap(state, now)
    out[0] = np.log1p(shorts) * 2 - 2
    out[1] = _seconds(now - queue.entries[state.oldest[SHORT]].arrival if shorts else 0.0) + 2
    out[2] = np.log1p(longs) * 1.5 - 2
    out[3] = _seconds(wait)
    out[4] = _seconds(max(now - state.arrival_sum[LONG] / longs, 0.0) if longs else 0.0)
    out[5] = np.log(state.prompt_sum[LONG] / capacity + 0.02) + 1.2
    out[6] = np.log(uncached / capacity + 0.01) * 2 + 4.5
    out[7] = (_seconds(state.ages_overwritten[1]) + 0.3) * 2 if longs else 0.0
    out[8] = 1.0 if uncached <= free else -1.0
    out[9] = 1.0 if wait > aging_threshold(queue, now) else -1.0
    out[10] = np.log1p(state.quota) - 1.5
    out[11] = 1.0 if state.debt else -1.0
    out[12] = (status.kv_used / capacity - 0.4) * 4
    out[13] = _seconds(state.ages_overwritten[0]) * 2 if longs else 0.0
    out[14] = np.log1p(status.running) * 2 - 3
    out[15] = np.log1p(20 * status.prefill_left / capacity) * 2
    out[16] = (state.log_prompt - np.log(capacity) + 2.5) * 2
    out[17] = np.log(gap) - 1.5
    out[18] = recent_rate(state, now, gap)
    out[19] = np.log(state.long_lately + 0.03) * 1.5 + 2.5
    clip(out)


@inlined
def _seconds(seconds: float) -> float:
    return np.log1p(seconds / 5) - 2.5
