"""A simulation's memory: plain arrays, so that it pickles and copies at any point."""

from typing import Any, NamedTuple

from qba_gym._compile import Array, Record, inlined, record, row_of, spliced
from qba_gym.scheduling.state import Queue, queue_in

NEVER = 2**62
NO_REQUEST = -1

WAIT, TTFT, LATENCY, SLO = range(4)
MEASURES = {"wait": WAIT, "ttft": TTFT, "latency": LATENCY, "slo": SLO}

TIMING = ("base_time", "time_per_token", "knee_tokens", "time_per_kv_token", "concurrency_slowdown", "jitter")

# What all the simulations of a scenario share.
CONFIG = record(
    **dict.fromkeys(TIMING, "f8"),
    tail_weight=("f8", 2),
    tail_power="i8",
    measure="i8",
    slo=("f8", 3),  # limits on the time to first token, the time per output token and the latency
    warmup="i8",
    is_observed="?",  # by an env, which needs the cost as it accrues
    reveals_lengths="?",  # to the queue, as predictions: for oracles alone
)

EPISODE = record(
    # Progress, in seconds and in requests.
    clock="f8",
    next_arrival="f8",
    length="i4",
    arrived="i4",
    started="i4",
    finished="i4",
    batches="i8",
    forming="?",  # a batch is open
    pick="i4",  # the request to try next after a pause for one, and otherwise NO_REQUEST
    # Where the current env step began.
    step_started="i4",
    step_finished="i4",
    step_clock="f8",
    # The cost since then, and by true class the requests that are adding to it.
    cost="f8",
    cost_clock="f8",
    delayed=("i4", 2),
    delay_sums=("f8", (3, 2)),
    # Totals since the warm-up ended.
    charged_tokens="i8",
    kv_peak="i8",
    overflows="i8",
    promotions="i8",
    preemptions="i8",
    warmup_batches="i8",
    waiting_work=("f8", 2),  # by predicted class
    jitter_seed="u8",
    resumptions="i8",
)

REQUEST = record(
    arrival="f8",
    start="f8",
    first_token="f8",
    finish="f8",
    delay="f8",  # the wait, plus any time spent evicted
    predicted_tokens="f8",
    prompt="i4",
    response="i4",
    handle="u4",  # in the queue, from arrival to finish
    true_class="u1",
    predicted_class="u1",
    promoted="?",
)

# The requests in the order in which they started, and in which they finished.
ORDER = record(started="u4", finished="u4")
EVICTION = record(request="i8", evicted_at="f8", resumed_at="f8")


class Sim(NamedTuple):
    """One simulation. Python holds the same fields with a leading axis, a row for each simulation."""

    config: Record
    episode: Record
    requests: Array
    order: Array
    evictions: Array  # the first ones, in the order in which they ended
    queue: Queue
    server: Any  # a named tuple, whose class chooses the functions of `server.py`


@spliced
def sim_in(sims: Sim, row: int) -> Sim:
    config, episodes, requests, order, evictions, queues, servers = sims
    return Sim(
        config[0],
        episodes[row],
        requests[row],
        order[row],
        evictions[row],
        queue_in(queues, row),
        row_of(servers, row),
    )


@inlined
def is_over(episode: Record) -> bool:
    return episode.finished == episode.length


@inlined
def work_of(prompt: int, response: int) -> float:
    """KV held × tokens decoded: the share of a memory-bound server that a request takes."""
    return response * (prompt + response / 2)
