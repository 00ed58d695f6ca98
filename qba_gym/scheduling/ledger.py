"""The online router: its memory, and everything that it is told, as it happens."""

import math
from typing import NamedTuple

import numpy as np

from qba_gym._compile import Array, Record, inlined, rarely_called, record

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
    runs_vary: bool = False


class Prompt(NamedTuple):
    """Its first `named_tokens` fall into runs, each with a name that stands for all tokens up to its end."""

    tokens: int
    named_tokens: int
    names: Array
    predicted_response: float  # NaN without a hint
    ends: Array  # of the runs; empty if each has `tokens_per_name`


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


# A router's own record of the runs of tokens that it has sent to each replica.
#
# It is a hash table of nodes, in which node 0 is none. Those that nobody holds form a ring for each replica,
# which begins at node 1 + its index with the least recently used.

_NONE = 0


@inlined
def clear(router: Router) -> None:
    for head in range(1, len(router.loads) + 1):
        router.nodes[head].before = router.nodes[head].after = head
    for bucket in range(len(router.buckets)):
        router.buckets[bucket] = _NONE
    router.state.issued = len(router.loads)


@inlined
def matched_tokens(router: Router, replica: int, prompt: Prompt) -> int:
    count = 0
    while count < len(prompt.names) and _find(router, replica, prompt.names[count]) != _NONE:
        count += 1
    return tokens_in(router, prompt, count)


@rarely_called
def hold(router: Router, replica: int, prompt: Prompt) -> int:
    """Returns the tokens that the record has gained."""
    gained = 0
    for position in range(len(prompt.names)):
        index = _find(router, replica, prompt.names[position])
        if index == _NONE:
            index = _insert(router, replica, prompt.names[position])
            tokens = tokens_in(router, prompt, position + 1) - tokens_in(router, prompt, position)
            router.nodes[index].tokens = tokens
            gained += tokens
        elif router.nodes[index].users == 0:
            _leave_ring(router, index)
        router.nodes[index].users += 1
    return gained


@rarely_called
def release(router: Router, replica: int, prompt: Prompt) -> int:
    """The last run first, so that a prefix outlives what follows it. Returns the tokens that were lost."""
    nodes, head, lost = router.nodes, replica + 1, 0
    for position in range(len(prompt.names) - 1, -1, -1):
        index = _find(router, replica, prompt.names[position])
        node = nodes[index]
        node.users -= 1
        if node.users == 0:
            node.before, node.after = nodes[head].before, head
            nodes[node.before].after = nodes[head].before = index
            router.loads[replica].runs += _weight_of(router, node)
    while router.loads[replica].runs > router.state.runs_kept:
        oldest = nodes[head].after
        lost += nodes[oldest].tokens
        _leave_ring(router, oldest)
        _remove(router, oldest)
    return lost


@inlined
def tokens_in(router: Router, prompt: Prompt, runs: int) -> int:
    if runs == 0:
        return 0
    end = prompt.ends[runs - 1] if len(prompt.ends) else np.ceil(runs * router.state.terms.tokens_per_name)
    return int(min(end, prompt.named_tokens))


@inlined
def _bucket(router: Router, replica: int, name: np.uint64) -> np.uint64:
    return (name + np.uint64(replica)) & np.uint64(len(router.buckets) - 1)


@inlined
def _find(router: Router, replica: int, name: np.uint64) -> int:
    index = router.buckets[_bucket(router, replica, name)]
    while index != _NONE and (router.nodes[index].name != name or router.nodes[index].replica != replica):
        index = router.nodes[index].chain
    return index


@inlined
def _insert(router: Router, replica: int, name: np.uint64) -> int:
    state, index, bucket = router.state, router.state.spare, _bucket(router, replica, name)
    if index == _NONE:
        state.issued += 1
        index = state.issued
    else:
        state.spare = router.nodes[index].chain
    node = router.nodes[index]
    node.name, node.replica, node.users, node.chain = name, replica, 0, router.buckets[bucket]
    router.buckets[bucket] = index
    return index


@inlined
def _remove(router: Router, index: int) -> None:
    node = router.nodes[index]
    bucket = _bucket(router, node.replica, node.name)
    earlier = router.buckets[bucket]
    if earlier == index:
        router.buckets[bucket] = node.chain
    else:
        while router.nodes[earlier].chain != index:
            earlier = router.nodes[earlier].chain
        router.nodes[earlier].chain = node.chain
    node.chain, router.state.spare = router.state.spare, index


@inlined
def _leave_ring(router: Router, index: int) -> None:
    node = router.nodes[index]
    router.nodes[node.before].after, router.nodes[node.after].before = node.after, node.before
    router.loads[node.replica].runs -= _weight_of(router, node)


@inlined
def _weight_of(router: Router, node: Record) -> int:
    """A run of many blocks takes as much of the record as they would."""
    return (
        max(int(node.tokens / router.state.terms.tokens_per_name), 1) if router.state.terms.runs_vary else 1
    )


# The online router: everything that it is told, as it happens.
#
#     consider → (choose →) dispatch → first_token → leave
#
# Between the first two, a router that hears its replicas' caches is given each one's `cached` tokens.

_MEMORY = 256  # requests
_FIRST_GUESS = 128.0  # of a response's tokens


@inlined
def open_router(router: Router, seed: int) -> None:
    """For one whose loads are all 0."""
    router.state.seed, router.state.response = seed, _FIRST_GUESS
    clear(router)


@inlined
def consider(router: Router, prompt: Prompt) -> None:
    state = router.state
    state.log_prompt += (np.log(prompt.tokens) - state.log_prompt) / min(state.dispatched + 1, _MEMORY)
    for replica in range(len(router.loads) if len(router.buckets) else 0):
        if state.counts_held:
            router.loads[replica].already_held = matched_tokens(router, replica, prompt)
        else:
            router.loads[replica].cached = matched_tokens(router, replica, prompt)


@inlined
def dispatch(router: Router, replica: int, prompt: Prompt) -> int:
    """Returns the tokens that it takes to be uncached there, which `first_token` is to be given."""
    load = router.loads[replica]
    router.state.dispatched += 1
    load.in_flight += 1
    load.sent_since += 1
    load.prefill += prompt.tokens - load.cached
    gained = hold(router, replica, prompt) if len(router.buckets) else 0
    if router.state.counts_held:
        load.held += gained + prompt.tokens - prompt.named_tokens
    elif len(router.buckets):
        release(router, replica, prompt)
    return prompt.tokens - load.cached


@inlined
def first_token(router: Router, replica: int, uncached: int) -> None:
    """Also for a request that leaves without one."""
    router.loads[replica].prefill -= uncached


@inlined
def leave(router: Router, replica: int, prompt: Prompt, response_tokens: int) -> None:
    """A request that was given up has 0 tokens of response."""
    state, load = router.state, router.loads[replica]
    load.in_flight -= 1
    if state.counts_held:
        lost = release(router, replica, prompt) if len(router.buckets) else 0
        load.held -= lost + prompt.tokens - prompt.named_tokens
    if response_tokens:
        state.answered += 1
        state.response += (response_tokens - state.response) / min(state.answered + 1, _MEMORY)


@inlined
def report(router: Router, replica: int, waiting: int, running: int, kv_tokens: int) -> None:
    load = router.loads[replica]
    load.waiting, load.running, load.sent_since = waiting, running, 0
    load.kv_share = kv_tokens / router.state.terms.kv_capacity
