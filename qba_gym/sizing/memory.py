"""What a GPU's memory leaves for the KV cache, and how many tokens and requests that holds."""

import math
from typing import NamedTuple

from qba_gym.scenario import MAX_CACHED_BLOCKS
from qba_gym.sizing.gpus import default_limits
from qba_gym.sizing.machines import Machine

GIB, BLOCK = 2**30, 16
# From vLLM's start-up logs. Each pair is for one GPU and for several.
_TAKEN_AT_START, _BESIDE_TORCH = (0.5 * GIB, 1.55 * GIB), (0.25 * GIB, 2.1 * GIB)
_CUDA_GRAPHS = 0.9 * GIB
_SAMPLER_BYTES = 14.8  # for each running request and token of the vocabulary
# Beyond the activations, vLLM keeps the larger of these free: so many bytes, or this share of them.
_LEAST_MARGIN, _MARGIN_SHARE = GIB, 0.75
_OLDER_SHARE = 0.9  # the least that a vLLM has taken by default


class Cache(NamedTuple):
    """A KV cache as the simulator counts it, in tokens of the layers whose cache grows with a request."""

    tokens: int
    block: int
    fixed: int  # what a request holds besides in the other layers, which the simulator does not count
    most_running: int  # with those amounts, if the requests are short


def free_bytes(machine: Machine, share: float | None = None) -> float:
    """For the cache on each GPU. Given no `share` of the memory, vLLM takes all of it less its margins."""
    model, is_split, (budget, running) = machine.model, machine.gpus > 1, default_limits(machine.gpu)
    batch = 2 * budget * (4 * model.hidden + 3 * model.intermediate / machine.gpus)
    activations = max(batch, _SAMPLER_BYTES * running * model.vocabulary)
    used = machine.weight_bytes + _BESIDE_TORCH[is_split] + activations
    if share is not None:
        return share * machine.gpu.memory * GIB - used
    margin = max(_LEAST_MARGIN, _MARGIN_SHARE * activations)
    return machine.gpu.memory * GIB - _TAKEN_AT_START[is_split] - _CUDA_GRAPHS - used - margin


def free_range(machine: Machine) -> tuple[float, float]:
    """The least and the most bytes that the cache may get, in older releases of vLLM too."""
    usual = free_bytes(machine)
    return min(free_bytes(machine, _OLDER_SHARE) - _CUDA_GRAPHS, usual - GIB), usual + GIB


def cache_in(machine: Machine, free: float, prefix_caching: bool = True) -> Cache:
    attention, block = machine.model.attention, BLOCK
    if attention.linear_layers:  # a block grows until it can hold a linear layer's state
        block *= math.ceil(attention.state_bytes / machine.gpus / machine.layer_kv_bytes / BLOCK)
    states = math.ceil(attention.linear_layers / attention.full_layers) * (2 if prefix_caching else 1)
    fixed = states * block + attention.window * attention.window_layers // attention.full_layers
    tokens = min(int(max(free, 0) / machine.kv_bytes / block), MAX_CACHED_BLOCKS) * block
    shortest = attention.window if attention.window_layers else block
    return Cache(tokens, block, fixed, tokens // (fixed + shortest))
