"""A router's memory: plain arrays, so that it pickles and copies at any point."""

import math
from typing import NamedTuple

import numpy as np

from qba_gym._compile import Array, Record, inlined, record

ROUND_ROBIN, LEAST_LOADED, POWER_OF_TWO, VLLM_BALANCER, CACHE_AWARE = range(5)
KV_COST, WEIGHTED, LMETRIC, LEAST_DELAY, CALLER = range(5, 10)
# These hear what each replica stores in its cache and erases. The last two go by what they have sent there.
_HEAR_CACHES, _COUNT_HELD = (KV_COST, LMETRIC, LEAST_DELAY, CALLER), (KV_COST, LEAST_DELAY, CALLER)
_REMEMBER = (CACHE_AWARE, WEIGHTED)
_TREE_TOKENS = 2**22  # vllm-router keeps 2^25 characters for each replica, at 8 a token
_MOST_BUCKETS = 2**20
SCRAPE_INTERVAL = 0.05


class Routing(NamedTuple):
    """A rule and its numbers. Each rule reads only its own."""

    rule: int
    interval: float = np.inf  # between the replicas' reports
    cache_threshold: float = 0.0
    balance_abs_threshold: float = 0.0
    balance_rel_threshold: float = 0.0
    overlap_score_credit: float = 0.0
    prefill_load_scale: float = 0.0
    decode_active_request_weight: float = 0.0
    queue_weight: float = 0.0
    kv_weight: float = 0.0
    prefix_weight: float = 0.0
    decode_weight: float = 0.0
    others_weight: float = 0.0
    overfill_weight: float = 0.0


class Terms(NamedTuple):
    """What a router is told of its replicas, which are all alike. Times are in s."""

    kv_capacity: float
    base_time: float
    time_per_prompt_token: float  # in a full batch
    time_per_kv_token: float
    ttft_limit: float
    tokens_per_name: float


class Prompt(NamedTuple):
    """Its first `named_tokens` fall into runs, each with a name that stands for all tokens up to its end."""

    tokens: int
    named_tokens: int
    names: Array
    predicted_response: float  # NaN without a hint


STATE = record(
    routing=record(rule="i8", **dict.fromkeys(Routing._fields[1:], "f8")),
    terms=record(**dict.fromkeys(Terms._fields, "f8")),
    hears_caches="?",
    counts_held="?",
    runs_kept="i8",  # for each replica, of those that no request in flight holds
    seed="u8",
    dispatched="i8",
    answered="i8",
    # Moving means over recent requests.
    log_prompt="f8",
    response="f8",
    # Nodes: the first of a chain of released ones, and the highest that has been in use.
    spare="u4",
    issued="u4",
)

# What the router knows of one replica. Amounts are in tokens.
LOAD = record(
    # Its own counts, which are never stale.
    in_flight="i8",
    prefill="i8",  # uncached, of the prompts whose first token has not come back
    held="i8",  # of the prompts in flight, in which a shared run counts once
    runs="i8",
    # The replica's last report, and what has been sent there since.
    waiting="i8",
    running="i8",
    kv_share="f8",
    sent_since="i8",
    # Of the prompt that is being routed.
    cached="i8",
    already_held="i8",
)

NODE = record(name="u8", replica="i4", tokens="i4", users="i4", chain="u4", before="u4", after="u4")


class Router(NamedTuple):
    """One router. Python holds the same fields with a leading axis, for many routers."""

    state: Record
    loads: Array
    nodes: Array  # see `runs.py`
    buckets: Array


def allocate(rows: int, routing: Routing, terms: Terms, replicas: int, names: int) -> Router:
    """For prompts with so many `names` in all. There are no nodes for them until `with_room`."""
    states, remembers = np.zeros(rows, STATE), routing.rule in _REMEMBER
    tokens = _TREE_TOKENS if routing.rule == CACHE_AWARE else terms.kv_capacity
    runs = max(math.ceil(tokens / terms.tokens_per_name), 1)
    states["routing"], states["terms"], states["runs_kept"] = routing, terms, runs * remembers
    states["hears_caches"], states["counts_held"] = routing.rule in _HEAR_CACHES, routing.rule in _COUNT_HELD
    likely = min(max(names, replicas), 2 * replicas * runs, _MOST_BUCKETS)
    buckets = 1 << (likely - 1).bit_length() if names and (remembers or routing.rule in _COUNT_HELD) else 0
    return Router(
        states,
        np.zeros((rows, replicas), LOAD),
        np.zeros((rows, replicas + 1), NODE),
        np.zeros((rows, buckets), np.uint32),
    )


def with_room(routers: Router, names: int) -> Router:
    """The same routers, each able to hold this many names."""
    (rows, size), needed = routers.nodes.shape, routers.loads.shape[1] + 1 + names
    if needed <= size or routers.buckets.size == 0:
        return routers
    nodes = np.zeros((rows, needed + needed // 2), NODE)
    used = int(routers.state["issued"].max()) + 1
    nodes[:, :used] = routers.nodes[:, :used]
    return routers._replace(nodes=nodes)


@inlined
def held_with(load: Record, prompt: Prompt) -> int:
    return load.held + prompt.tokens - load.already_held


@inlined
def kv_share_with(state: Record, load: Record, prompt: Prompt) -> float:
    """If each request in flight, and this one, were half-way through a usual response."""
    return (held_with(load, prompt) + (load.in_flight + 1) * state.response / 2) / state.terms.kv_capacity
