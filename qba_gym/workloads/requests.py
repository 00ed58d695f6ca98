"""One episode's requests, and the seeds that choose them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qba_gym._checks import whole_number
from qba_gym.workloads.prefixes import NO_PREFIXES, Prefixes

REPORTING_SEEDS = range(42, 142)
VALIDATION_SEEDS = range(1000, 1100)
TRAINING_SEEDS = range(2**31, 2**32)
MAX_TOKENS = 10**9
_ODD = 0x9E3779B97F4A7C15


class Requests(NamedTuple):
    """Columns in arrival order."""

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


def check_seed(seed: Any) -> int:
    return whole_number("a workload seed", seed, 0, 2**32 - 1)


def side_stream(seed: int, purpose: str) -> np.random.RandomState:
    """Random numbers apart from the paper's stream, so that an extension leaves its draws unchanged."""
    return np.random.RandomState([seed, *purpose.encode()])


def draw_setting(value: float | tuple[float, float], seed: int, name: str) -> float:
    """A setting's value in this episode."""
    return side_stream(seed, name).uniform(*value) if isinstance(value, tuple) else value
