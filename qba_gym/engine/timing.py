"""How long a batch takes in a simulation: the scenario's timing, compiled, with its slowdown and jitter."""

import numpy as np

from qba_gym._compile import Record, inlined, rarely_called, scrambled
from qba_gym.engine.state import Sim
from qba_gym.scenario import timing

_MIN_JITTER_FACTOR = 0.7

time_for_tokens = inlined(timing.time_for_tokens)
_time_for_attention = inlined(timing.time_for_attention)


@inlined
def batch_time(sim: Sim, for_tokens: float, decoding: int, kv: int, pairs: float, batch: int) -> float:
    """`kv` counts the tokens that the batch attends to, and `pairs` sums `pairs_in` over its prompts."""
    config = sim.config
    attention = _time_for_attention(config, kv, pairs)
    time = (for_tokens + attention) * (1 + config.concurrency_slowdown * decoding)
    if config.jitter > 0:
        time *= max(_MIN_JITTER_FACTOR, 1 + config.jitter * _normal(sim.replica.jitter_seed, batch))
    return time


@inlined
def least_batch_time(config: Record, decoding: int, kv: int) -> float:
    """Of one in which so many requests decode, and attend to at least `kv` tokens."""
    time = time_for_tokens(config, decoding) + _time_for_attention(config, kv, 0.0)
    return time * _MIN_JITTER_FACTOR if config.jitter > 0 else time


@inlined
def pairs_in(chunk: int, context: int) -> float:
    """Of a chunk of a prompt, which follows this many of its tokens."""
    return chunk * (context + chunk / 2)


@inlined
def is_time_variable(config: Record) -> bool:
    """Whether batches of the same tokens and requests can differ in time."""
    return config.jitter > 0 or _time_for_attention(config, 1, 1.0) > 0


@rarely_called
def _normal(seed: np.uint64, batch: int) -> float:
    radius = np.sqrt(-2 * np.log(1 - _uniform(seed, 2 * batch)))
    return radius * np.cos(2 * np.pi * _uniform(seed, 2 * batch + 1))


@inlined
def _uniform(seed: np.uint64, counter: int) -> float:
    """SplitMix64. A stream without state is the same for every policy, and needs no pickling."""
    bits = (seed << np.uint64(32)) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    return float(scrambled(bits) >> np.uint64(11)) * 2.0**-53
