"""A simulation's memory: plain arrays, so that it pickles and copies at any point."""

from typing import Any, NamedTuple

import numpy as np

from qba_gym._checks import MAX_TIERS
from qba_gym._compile import Array, Record, by_reference, inlined, record, row_of, spliced
from qba_gym.engine.clients import Clients, clients_row
from qba_gym.scenario.timing import COEFFICIENTS
from qba_gym.scheduling.state import Queue, queue_row

NEVER = 2**62
NO_REQUEST = -1

WAIT, TTFT, LATENCY, SLO = range(4)
MEASURES = {"wait": WAIT, "ttft": TTFT, "latency": LATENCY, "slo": SLO}

TIMING = (*COEFFICIENTS, "concurrency_slowdown", "jitter")

# What all the simulations of a scenario share.
CONFIG = record(
    **dict.fromkeys(TIMING, "f8"),
    is_roofline="?",
    tail_weight=("f8", 2),
    tail_power="i8",
    measure="i8",
    # The objective's tiers, after one for all other priorities.
    tiers="i8",
    priority=("i8", MAX_TIERS + 1),
    weight=("f8", MAX_TIERS + 1),
    slo=("f8", (MAX_TIERS + 1, 4)),  # limits on the TTFT, the TPOT, the latency and the wait
    warmup="i8",
    timeout="f8",
    longest_request="i8",  # in prompt and response tokens; longer ones are rejected
    max_tokens="i8",  # at which clients cut a response short
    tokens_per_prefix="f8",
    is_observed="?",  # by an env, which needs the cost as it accrues
    reveals_lengths="?",  # to the queue, as predictions: for oracles alone
)

# The progress of the requests that come to one server, and their cost.
TRAFFIC = record(
    next_arrival="f8",  # at the scheduler, which is `request_overhead` after it was sent
    next_timeout="f8",
    length="i4",
    arrived="i4",
    started="i4",
    first_tokens="i4",
    finished="i4",  # by any outcome
    warmup="i4",  # the first request that is measured
    expiring="i4",  # the request to which `next_timeout` belongs
    # Where the current env step began.
    step_started="i4",
    step_finished="i4",
    step_clock="f8",
    # The cost since then, and by true class the requests that are adding to it.
    cost="f8",
    cost_clock="f8",
    delayed=("i4", 2),
    delayed_weight=("f8", 2),
    delay_sums=("f8", (3, 2)),
    waiting_work=("f8", 2),  # by predicted class
    resumptions="i8",
    logged="i8",  # of those, the ones that `preemptions` had room for
    rejections="i8",
    highest_cost="f8",
)

# The server itself, whatever its kind: its clock and its batches.
REPLICA = record(
    clock="f8",
    busy_until="f8",  # the end of the last batch that was chosen, if that can be ahead of the clock
    batches="i8",
    unfinished="i4",  # of the requests that it has started
    pick="i4",  # the request to try next after a pause for one, and otherwise NO_REQUEST
    forming="?",  # a batch is open
    jitter_seed="u8",
    batch_kv="i8",  # in use during the last batch, before any of its requests left
    # Totals since the warm-up ended.
    charged_tokens="i8",
    kv_peak="i8",
    overflows="i8",
    promotions="i8",
    preemptions="i8",
    warmup_batches="i8",
)

REQUEST = record(
    arrival="f8",
    start="f8",
    first_token="f8",
    finish="f8",
    delay="f8",  # the wait, plus any time spent preempted; for a time-out, what it is charged for
    predicted_tokens="f8",
    prompt="i4",
    response="i4",
    handle="u4",  # in the queue, from arrival to finish
    first_prefix="u4",  # the names of its first `prefix_tokens` begin here in `prefixes`
    prefix_tokens="i4",
    runs="i4",  # how many, if they differ in length
    cached_tokens="i4",  # at its first admission
    priority="i4",
    id="u4",  # its index among all of a fleet's requests
    turn="u4",  # and among the workload's turns
    replica="u1",
    tier="u1",  # its place among the objective's
    outcome="u1",
    role="u1",
    true_class="u1",
    predicted_class="u1",
    flips="u1",  # as in a workload's `Requests`
    promoted="?",
)

# The requests in the order in which they started, and in which they finished.
ORDER = record(started="u4", finished="u4")
PREEMPTION = record(request="i8", preempted_at="f8", resumed_at="f8")


class Stop(NamedTuple):
    """Where the engine's loop returns, if the episode is not over first."""

    batches: int  # UNFINISHED once this many have run in all
    started: int  # PAUSED at a boundary, once this many requests have started in all
    at_choice: bool  # and then only where the rule matters
    for_picks: bool  # PAUSED inside a batch before each new request, for the caller to set `replica.pick`


class Sim(NamedTuple):
    """One simulation. Python holds the same fields with a leading axis, a row for each simulation."""

    config: Record  # the first three are shared by all rows
    prefixes: Array
    run_ends: Array
    clients: Clients
    traffic: Record
    requests: Array
    order: Array
    preemptions: Array  # in the order in which they ended
    # The last three are one server's.
    replica: Record
    queue: Queue
    server: Any  # a named tuple, whose class chooses the functions of `server.py`


@spliced
def sim_in(sims: Sim, row: int) -> Sim:
    return by_reference(sim_row(sims, row))


@spliced
def sim_row(sims: Sim, row: int) -> Sim:
    config, prefixes, ends, clients, traffic, requests, order, preemptions, replicas, queues, servers = sims
    own = clients_row(clients, row), traffic[row], requests[row], order[row], preemptions[row], replicas[row]
    return Sim(config[0], prefixes, ends, *own, queue_row(queues, row), row_of(servers, row))


@inlined
def run_with(sim: Sim, request: Record, token: int) -> tuple[int, int]:
    """Which of a request's named runs holds this token, and where that run ends."""
    if request.runs:
        low, high = 0, request.runs - 1
        while low < high:
            middle = (low + high) >> 1
            is_later = sim.run_ends[request.first_prefix + middle] <= token
            low, high = (middle + 1, high) if is_later else (low, middle)
        return low, min(sim.run_ends[request.first_prefix + low], request.prefix_tokens)
    per_name = sim.config.tokens_per_prefix
    run = int(token / per_name)
    # Run r begins at token ⌈r × per_name⌉, which the division can miss by rounding.
    run = run + (np.ceil((run + 1) * per_name) <= token) - (np.ceil(run * per_name) > token)
    return run, int(min(np.ceil((run + 1) * per_name), request.prefix_tokens))


@inlined
def is_over(traffic: Record) -> bool:
    return traffic.finished == traffic.length


@inlined
def work_of(prompt: int, response: int) -> float:
    """KV held × tokens decoded: the share of a memory-bound server that a request takes."""
    return response * (prompt + response / 2)
