"""How long a batch takes."""

import numpy as np

from qba_gym._compile import Record, inlined, scrambled

_MIN_JITTER_FACTOR = 0.7


@inlined
def batch_time(config: Record, tokens: int, decoding: int, kv: int, seed: np.uint64, batch: int) -> float:
    time = config.base_time + config.time_per_token * max(0.0, tokens - config.knee_tokens)
    if tokens == 1:  # some GPUs run a lone token through slower kernels
        time += config.lone_token_time
    time = (time + config.time_per_kv_token * kv) * (1 + config.concurrency_slowdown * decoding)
    if config.jitter > 0:
        time *= max(_MIN_JITTER_FACTOR, 1 + config.jitter * _normal(seed, batch))
    return time


@inlined
def is_time_variable(config: Record) -> bool:
    """Whether batches of the same tokens and requests can differ in time."""
    return config.jitter > 0 or config.time_per_kv_token > 0


@inlined
def _normal(seed: np.uint64, batch: int) -> float:
    radius = np.sqrt(-2 * np.log(1 - _uniform(seed, 2 * batch)))
    return radius * np.cos(2 * np.pi * _uniform(seed, 2 * batch + 1))


@inlined
def _uniform(seed: np.uint64, counter: int) -> float:
    """SplitMix64. A stream without config is the same for every policy, and needs no pickling."""
    bits = (seed << np.uint64(32)) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    return float(scrambled(bits) >> np.uint64(11)) * 2.0**-53
