"""How long a batch takes."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called, scrambled
from qba_gym.engine.state import Sim

_MIN_JITTER_FACTOR = 0.7


@inlined
def time_for_tokens(config: Record, tokens: int) -> float:
    """The part of a batch's time that follows from its size."""
    if config.is_roofline:
        # Reading the weights and computing overlap, though not perfectly.
        reading, computing = config.base_time, config.time_per_token * tokens
        time = (reading * np.sqrt(reading) + computing * np.sqrt(computing)) ** (2 / 3)
    else:
        time = config.base_time + config.time_per_token * max(0.0, tokens - config.knee_tokens)
    return time + config.lone_token_time if tokens == 1 else time  # some GPUs have slower kernels for it


@inlined
def batch_time(sim: Sim, for_tokens: float, decoding: int, kv: int, pairs: float, batch: int) -> float:
    """`kv` counts the tokens that the batch attends to, and `pairs` sums `pairs_in` over its prompts."""
    config = sim.config
    attention = config.time_per_kv_token * kv + config.time_per_pair * pairs
    time = (for_tokens + attention) * (1 + config.concurrency_slowdown * decoding)
    if config.jitter > 0:
        time *= max(_MIN_JITTER_FACTOR, 1 + config.jitter * _normal(sim.replica.jitter_seed, batch))
    return time


@inlined
def least_batch_time(config: Record, decoding: int, kv: int) -> float:
    """Of one in which so many requests decode, and attend to at least `kv` tokens."""
    time = time_for_tokens(config, decoding) + config.time_per_kv_token * kv
    return time * _MIN_JITTER_FACTOR if config.jitter > 0 else time


@inlined
def pairs_in(chunk: int, context: int) -> float:
    """Of a chunk of a prompt, which follows this many of its tokens."""
    return chunk * (context + chunk / 2)


@inlined
def is_time_variable(config: Record) -> bool:
    """Whether batches of the same tokens and requests can differ in time."""
    return config.jitter > 0 or config.time_per_kv_token > 0 or config.time_per_pair > 0


@rarely_called
def _normal(seed: np.uint64, batch: int) -> float:
    radius = np.sqrt(-2 * np.log(1 - _uniform(seed, 2 * batch)))
    return radius * np.cos(2 * np.pi * _uniform(seed, 2 * batch + 1))


@inlined
def _uniform(seed: np.uint64, counter: int) -> float:
    """SplitMix64. A stream without config is the same for every policy, and needs no pickling."""
    bits = (seed << np.uint64(32)) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    return float(scrambled(bits) >> np.uint64(11)) * 2.0**-53
