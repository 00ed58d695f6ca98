"""`numpy.random.RandomState(seed).random_sample(count)`, vectorised: NumPy's takes a tenth of an episode."""

from typing import Any

import numba
import numpy as np

from qba_gym._compile import inlined, kernel

# The constants are MT19937's own (Matsumoto and Nishimura, 1998).
_STATE_WORDS, _MIDDLE = 624, 397


def uniforms(seed: int, count: int) -> np.ndarray:
    samples = np.empty(count)
    _fill.call(seed, np.empty(_STATE_WORDS + 2 * count, np.uint32), samples)
    return samples


@kernel(numba.uint32, numba.uint32[::1], numba.float64[::1])
def _fill(seed: int, words: Any, samples: Any) -> None:
    words[0] = seed
    for index in range(1, _STATE_WORDS):
        words[index] = 1812433253 * (words[index - 1] ^ (words[index - 1] >> 30)) + index
    for index in range(2 * len(samples)):
        joined = np.uint32((words[index] & 0x80000000) | (words[index + 1] & 0x7FFFFFFF))
        words[index + _STATE_WORDS] = words[index + _MIDDLE] ^ (joined >> 1) ^ (joined & 1) * 0x9908B0DF
    outputs = words[_STATE_WORDS:]
    for index in range(len(outputs)):
        outputs[index] = _temper(outputs[index])
    for index in range(len(samples)):
        samples[index] = ((outputs[2 * index] >> 5) * 2.0**26 + (outputs[2 * index + 1] >> 6)) * 2.0**-53


@inlined
def _temper(word: Any) -> Any:
    word = np.uint32(word ^ (word >> 11))
    word = np.uint32(word ^ ((word << 7) & 0x9D2C5680))
    word = np.uint32(word ^ ((word << 15) & 0xEFC60000))
    return np.uint32(word ^ (word >> 18))
