"""Which requests a server can ever run."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qba_gym._checks import InputError
from qba_gym.scenario import Engine, limits_of
from qba_gym.workloads.requests import MAX_TOKENS, Requests

MAX_BATCHES = 10**10


class _Room(NamedTuple):
    """In KV tokens."""

    to_start: float  # for a prompt and its first block
    to_finish: float  # for a prompt and its whole response


def _room_of(engine: Engine) -> _Room:
    limits = limits_of(engine)
    return _Room(limits.kv_safe, limits.kv if engine.kv_overflow == "preempt" else math.inf)


def check_fit(engine: Engine, prompt: np.ndarray, response: np.ndarray, name: Callable[[int], str]) -> None:
    """Refuse a request that could never finish. `name` says which request an index is."""
    needs = [prompt + np.minimum(response, engine.decode_block), prompt + response]
    if longest := limits_of(engine).longest_request:  # the longer ones are rejected as they arrive
        needs = [tokens * (needs[1] <= longest) for tokens in needs]
    for tokens, limit, setting in zip(
        needs, _room_of(engine), ("kv_safety × kv_capacity", "kv_capacity"), strict=True
    ):
        worst = int(tokens.argmax())
        if tokens[worst] > limit:
            raise InputError(
                f"{name(worst)} (prompt {prompt[worst]:,}, response {response[worst]:,} tokens) can never "
                f"fit: it needs {tokens[worst]:,} KV tokens and {setting} is {limit:,.10g}. Raise "
                "engine.kv_capacity, or shorten requests with workload.max_tokens or workload.token_scale"
            )


def check_servable(engine: Engine, requests: Requests) -> None:
    """Refuse a workload that would never finish, or not in any reasonable time."""
    prompt, response = requests.prompt_tokens, requests.response_tokens
    check_fit(engine, prompt, response, lambda index: f"seed {requests.seed}: request {index}")
    if (longest := limits_of(engine).longest_request) and (prompt + response).min() > longest:
        raise InputError(
            f"every request has over {longest:,} tokens, so all would be rejected; raise "
            "engine.max_model_len and engine.kv_capacity"
        )
    batches = int(prompt.sum()) // engine.token_budget + int(response.sum()) // engine.decode_block
    if batches > MAX_BATCHES:
        raise InputError(
            f"this workload could take {batches:,} batches, over the limit of {MAX_BATCHES:,}; lower "
            "workload.requests or workload.max_tokens"
        )


def longest_servable(engine: Engine) -> tuple[int, int]:
    """Limits on a prompt and on a response, within which every request fits."""
    room = _room_of(engine)
    prompt = int(min(int(room.to_start) - engine.decode_block, room.to_finish / 2))
    return min(max(prompt, 1), MAX_TOKENS), int(min(room.to_finish - prompt, MAX_TOKENS))


def largest_scale(engine: Engine, prompt: np.ndarray, response: np.ndarray, max_tokens: float) -> float:
    """The largest factor on these lengths at which all fit, once they are clipped to `max_tokens`."""
    room, scale = _room_of(engine), math.inf
    if max_tokens > (longest_prompt := room.to_start - engine.decode_block):
        scale = longest_prompt / prompt.max()
    if 2 * max_tokens > room.to_finish:
        scale = min(scale, room.to_finish / (prompt + response).max())
    return scale
