"""One episode's requests, the seeds that choose them, and which of them a server can ever run."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from qba_gym._checks import InputError, whole_number
from qba_gym._compile import Array, array_type, kernel, scrambled
from qba_gym.scenario import Engine, limits_of

MAX_HASH_IDS = 200_000_000


class Prefixes(NamedTuple):
    """A prompt's first tokens fall into runs. Two runs have one name if all tokens up to their ends agree."""

    names: np.ndarray  # for all the prompts of a source, one after another
    tokens_per_name: float
    ends: np.ndarray = np.empty(0, np.int32)  # of each name's run, if runs differ in length


NO_PREFIXES = Prefixes(np.empty(0, np.uint64), 1.0)
ONE_SHARED_PREFIX = Prefixes(np.array([2**62], np.uint64), np.inf)


def named_runs(offsets: np.ndarray, hash_ids: np.ndarray) -> np.ndarray:
    """An id names only its own run, so each is mixed with those before it."""
    names = np.empty(len(hash_ids), np.uint64)
    _chain.call(np.array(offsets, np.int64), np.array(hash_ids, np.int64), names)
    return names


@kernel(array_type("i8"), array_type("i8"), numba.uint64[::1])
def _chain(offsets: Array, hash_ids: Array, names: Array) -> None:
    for request in range(len(offsets) - 1):
        name = np.uint64(0)
        for position in range(offsets[request], offsets[request + 1]):
            names[position] = name = scrambled(scrambled(name + np.uint64(1)) + np.uint64(hash_ids[position]))


REPORTING_SEEDS = range(42, 142)
VALIDATION_SEEDS = range(1000, 1100)
TRAINING_SEEDS = range(2**31, 2**32)
MAX_TOKENS = 10**9
_ODD = 0x9E3779B97F4A7C15


class Requests(NamedTuple):
    """Columns in arrival order. The turns of a session are adjacent, and all have the time of its start."""

    seed: int
    arrival: np.ndarray
    prompt_tokens: np.ndarray
    response_tokens: np.ndarray
    true_long: np.ndarray
    predicted_long: np.ndarray
    predicted_tokens: np.ndarray | None
    # Where the names of each prompt's first `prefix_tokens` begin among `prefixes`.
    first_prefix: np.ndarray | None = None
    prefix_tokens: np.ndarray | None = None
    # Errors in a class that the scheduler works out itself: bit 0 flips a short one, and bit 1 a long one.
    flips: np.ndarray | None = None
    priority: np.ndarray | None = None
    # Only in sessions, as in a trace's table but with the number of `runs` among `prefixes`.
    session: np.ndarray | None = None
    turn: np.ndarray | None = None
    after: np.ndarray | None = None
    think: np.ndarray | None = None
    joins: np.ndarray | None = None
    runs: np.ndarray | None = None
    prefixes: Prefixes = NO_PREFIXES


def end_to_end(parts: Sequence[Requests], most: int, laps: int = 1) -> Requests:
    """The first `most` requests of so many laps of the parts, each of which begins when the last has arrived.

    Prompts share prefixes within a lap as they did, but none with another lap, unless all have just one.
    """
    listed = [*parts] * laps
    begins = np.cumsum([0, *(part.arrival[-1] for part in listed[:-1])])
    listed = [part._replace(arrival=part.arrival + begin) for part, begin in zip(listed, begins, strict=True)]
    prefixes = parts[0].prefixes
    if parts[0].first_prefix is not None:
        names, used = [], 0
        for index, part in enumerate(listed):
            assert part.first_prefix is not None
            assert part.prefix_tokens is not None
            ends = part.first_prefix + np.ceil(part.prefix_tokens / prefixes.tokens_per_name)
            lap = np.uint64(index // len(parts) * _ODD % 2**64)
            names.append(prefixes.names[part.first_prefix[0] : int(ends.max()) + 1] ^ lap)
            listed[index] = part._replace(first_prefix=part.first_prefix - part.first_prefix[0] + used)
            used += len(names[-1])
        prefixes = prefixes._replace(names=np.concatenate([*names, np.zeros(1, np.uint64)]))
    columns: list[Any] = [
        None if each[0] is None else np.concatenate(each)[:most]
        for each in zip(*(part[1:-1] for part in listed), strict=True)
    ]
    return Requests(parts[0].seed, *columns)._replace(prefixes=prefixes)


def rows_of(requests: Requests, rows: slice | np.ndarray) -> Requests:
    columns: list[Any] = [None if column is None else column[rows] for column in requests[1:-1]]
    return Requests(requests.seed, *columns)._replace(prefixes=requests.prefixes)


def count_starts(requests: Requests) -> int:
    """What a rate counts: its sessions, or else its requests."""
    return len(requests.arrival) if requests.turn is None else int(np.count_nonzero(requests.turn == 0))


def check_seed(seed: Any) -> int:
    return whole_number("a workload seed", seed, 0, 2**32 - 1)


def side_stream(seed: int, purpose: str) -> np.random.RandomState:
    """Random numbers apart from the paper's stream, so that an extension leaves its draws unchanged."""
    return np.random.RandomState([seed, *purpose.encode()])


def draw_setting(value: float | tuple[float, float], seed: int, name: str) -> float:
    """A setting's value in this episode."""
    return side_stream(seed, name).uniform(*value) if isinstance(value, tuple) else value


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


def quantiles(values: np.ndarray, levels: Iterable[float]) -> list[float]:
    """Linearly interpolated, as by the far slower `np.quantile`. Sorts `values` in place."""
    values.sort()
    found, last = [], len(values) - 1
    for level in levels:
        rank = int(last * level)
        low, high = values.item(rank), values.item(min(rank + 1, last))
        found.append(low + (high - low) * (last * level - rank))
    return found
