"""Which prompts begin alike, in the form that a prefix cache needs."""

from typing import NamedTuple

import numba
import numpy as np

from qba_gym._compile import Array, array_type, kernel, scrambled

MAX_HASH_IDS = 200_000_000


class Prefixes(NamedTuple):
    """A prompt's first tokens fall into runs. Two runs have one name if all tokens up to their ends agree."""

    names: np.ndarray  # for all the prompts of a source, one after another
    tokens_per_name: float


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
