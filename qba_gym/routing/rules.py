"""The routing rules. Most give each replica a cost, and the lowest gets the request."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called, scrambled
from qba_gym.routing.state import (
    CACHE_AWARE,
    KV_COST,
    LEAST_DELAY,
    LMETRIC,
    POWER_OF_TWO,
    ROUND_ROBIN,
    VLLM_BALANCER,
    WEIGHTED,
    Prompt,
    Router,
    held_with,
    kv_share_with,
)

_DYNAMO_BLOCK = 16  # tokens; its weight on a request is in blocks


@rarely_called
def choose(router: Router, prompt: Prompt) -> int:
    """After `ledger.consider`. This commits nothing."""
    state, loads = router.state, router.loads
    rule, count = state.routing.rule, len(loads)
    if rule == ROUND_ROBIN or count == 1:
        return state.dispatched % count
    if rule == POWER_OF_TWO:
        return _power_of_two(router)
    if rule == CACHE_AWARE:
        return _cache_aware(router, prompt)
    fewest, most = _range_of_waiting(router) if rule == WEIGHTED else (0, 0)
    first = state.dispatched % count if rule == VLLM_BALANCER else 0
    has_random_ties = rule in (KV_COST, WEIGHTED)
    best, lowest, ties = 0, np.inf, 0
    for offset in range(count):
        replica = first + offset - count * (first + offset >= count)
        load = loads[replica]
        if rule == VLLM_BALANCER:
            cost = _vllm_balancer(load)
        elif rule == KV_COST:
            cost = _kv_cost(state.routing, load, prompt)
        elif rule == WEIGHTED:
            cost = -_weighted(state.routing, load, prompt, fewest, most)
        elif rule == LMETRIC:
            cost = (load.prefill + prompt.tokens - load.cached) * (load.in_flight + 1.0)
        elif rule == LEAST_DELAY:
            cost = _least_delay(state, load, prompt)
        else:
            cost = load.in_flight
        if cost < lowest:
            best, lowest, ties = replica, cost, 1
        elif cost == lowest and has_random_ties:
            ties += 1
            best = replica if _draw(state, replica, ties) == 0 else best
    return best


@inlined
def _power_of_two(router: Router) -> int:
    count = len(router.loads)
    one = _draw(router.state, 0, count)
    other = (one + 1 + _draw(router.state, 1, count - 1)) % count
    return one if router.loads[one].in_flight <= router.loads[other].in_flight else other


@inlined
def _cache_aware(router: Router, prompt: Prompt) -> int:
    routing, loads = router.state.routing, router.loads
    idlest = nearest = most = 0
    for replica in range(len(loads)):
        load, near = loads[replica], loads[nearest]
        most = max(most, load.in_flight)
        if load.in_flight < loads[idlest].in_flight:
            idlest = replica
        if load.cached > near.cached or (load.cached == near.cached and load.in_flight < near.in_flight):
            nearest = replica
    fewest = loads[idlest].in_flight
    if most - fewest > routing.balance_abs_threshold and most > fewest * routing.balance_rel_threshold:
        return idlest
    return nearest if loads[nearest].cached / prompt.tokens > routing.cache_threshold else idlest


@inlined
def _vllm_balancer(load: Record) -> float:
    waiting = load.waiting + load.sent_since
    return max(load.in_flight, waiting + load.running) + 6 * waiting * max(0.0, load.kv_share - 0.5)


@inlined
def _kv_cost(routing: Record, load: Record, prompt: Prompt) -> float:
    prefill = max(0.0, load.prefill + prompt.tokens - routing.overlap_score_credit * load.cached)
    requests = routing.decode_active_request_weight * _DYNAMO_BLOCK * load.in_flight
    return routing.prefill_load_scale * prefill + held_with(load, prompt) + requests


@inlined
def _weighted(routing: Record, load: Record, prompt: Prompt, fewest: int, most: int) -> float:
    queue = (most - load.waiting) / (most - fewest) if most > fewest else 1.0
    return (
        routing.queue_weight * queue
        + routing.kv_weight * (1 - load.kv_share)
        + routing.prefix_weight * load.cached / prompt.tokens
    )


@inlined
def _least_delay(state: Record, load: Record, prompt: Prompt) -> float:
    """In seconds: the request's own latency, what it adds to the others', and the wait for a full cache."""
    routing, terms, held = state.routing, state.terms, held_with(load, prompt)
    response = state.response if np.isnan(prompt.predicted_response) else prompt.predicted_response
    prefill = terms.time_per_prompt_token * (prompt.tokens - load.cached)
    per_kv_token = routing.decode_weight * terms.time_per_kv_token
    own = terms.time_per_prompt_token * load.prefill + prefill + per_kv_token * response * held
    caused = load.in_flight * (prefill + per_kv_token * min(response, state.response) * prompt.tokens)
    overfill = max(0.0, kv_share_with(state, load, prompt) - 1)
    turnover = state.response * (terms.base_time + terms.time_per_kv_token * terms.kv_capacity)
    return own + routing.others_weight * caused + routing.overfill_weight * overfill * turnover


@inlined
def _range_of_waiting(router: Router) -> tuple[int, int]:
    fewest = most = router.loads[0].waiting
    for load in router.loads:
        fewest, most = min(fewest, load.waiting), max(most, load.waiting)
    return fewest, most


@inlined
def _draw(state: Record, purpose: int, below: int) -> int:
    """A function of the seed and the request's number, so that asking twice gives the same."""
    bits = scrambled(scrambled(~state.seed) + np.uint64(state.dispatched << 16 | purpose))
    return int(np.int64(bits % np.uint64(below)))
