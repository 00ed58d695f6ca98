"""The routing rules, and what a router's agent observes. Most rules give each replica a cost."""

import numpy as np

from qba_gym._compile import Array, Record, inlined, rarely_called, scrambled
from qba_gym.scheduling.ledger import (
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


LIMIT = 5.0
CONTEXT = ("prompt", "predicted_tokens", "mean_in_flight", "mean_prefill", "mean_kv", "prefill_over_decode")
# Those between the first and `overfill` are against the mean of all replicas.
FEATURES = ("present", "in_flight", "prefill", "uncached", "held", "waiting", "kv_share", "overfill", "late")
_FIRST_COLUMN, _FEATURE_COUNT = len(CONTEXT), len(FEATURES)
_OVERFILL = FEATURES.index("overfill")


@inlined
def observe(router: Router, prompt: Prompt, out: Array) -> None:
    """Write the values of CONTEXT, and then those of FEATURES for each replica."""
    state, terms, count = router.state, router.state.terms, len(router.loads)
    typical = np.exp(state.log_prompt)
    in_flight = prefill = held = 0.0
    for replica in range(count):
        load, own = router.loads[replica], out[_FIRST_COLUMN + replica * _FEATURE_COUNT :]
        ahead = load.prefill + prompt.tokens - load.cached
        own[0] = 1.0
        own[1] = np.log1p(load.in_flight) * 3
        own[2] = np.log(ahead / typical + 0.1) * 1.5
        own[3] = np.log((prompt.tokens - load.cached) / typical + 0.1) * 1.5
        own[4] = np.log(held_with(load, prompt) / typical + 0.1) * 2
        own[5] = np.log1p(load.waiting + load.sent_since) * 1.5
        own[6] = load.kv_share * 5
        own[7] = max(np.log(kv_share_with(state, load, prompt)) * 3 + 1, -1.0)
        own[8] = np.tanh(2 * np.log(ahead * terms.time_per_prompt_token / terms.ttft_limit + 1e-9)) + 1
        in_flight, prefill, held = in_flight + load.in_flight, prefill + load.prefill, held + load.held
    for feature in range(1, _OVERFILL):
        mean = 0.0
        for replica in range(count):
            mean += out[_FIRST_COLUMN + replica * _FEATURE_COUNT + feature] / count
        for replica in range(count):
            out[_FIRST_COLUMN + replica * _FEATURE_COUNT + feature] -= mean

    predicted = prompt.predicted_response
    decoding = state.response * terms.time_per_kv_token * (held / count + typical)
    out[0] = np.log(prompt.tokens / typical)
    out[1] = 0.0 if np.isnan(predicted) else np.log((predicted + 1) / (state.response + 1))
    out[2] = np.log1p(in_flight / count) - 2
    out[3] = np.log(prefill / count / typical + 0.3)
    out[4] = np.log(held / count / terms.kv_capacity + 0.05) + 1
    out[5] = np.log((typical * terms.time_per_prompt_token + 1e-6) / (decoding + 1e-6)) / 2
    for column in range(len(out)):
        out[column] = min(max(out[column], -LIMIT), LIMIT)
