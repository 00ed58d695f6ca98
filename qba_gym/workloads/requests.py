"""One episode's requests, and the seeds that choose them."""

from typing import Any, NamedTuple

import numpy as np

from qba_gym._checks import whole_number
from qba_gym.workloads.prefixes import NO_PREFIXES, Prefixes

REPORTING_SEEDS = range(42, 142)
VALIDATION_SEEDS = range(1000, 1100)
TRAINING_SEEDS = range(2**31, 2**32)
MAX_TOKENS = 10**9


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
    prefixes: Prefixes = NO_PREFIXES


def check_seed(seed: Any) -> int:
    return whole_number("a workload seed", seed, 0, 2**32 - 1)


def side_stream(seed: int, purpose: str) -> np.random.RandomState:
    """Random numbers apart from the paper's stream, so that an extension leaves its draws unchanged."""
    return np.random.RandomState([seed, *purpose.encode()])


def draw_setting(value: float | tuple[float, float], seed: int, name: str) -> float:
    """A setting's value in this episode."""
    return side_stream(seed, name).uniform(*value) if isinstance(value, tuple) else value
