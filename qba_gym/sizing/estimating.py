"""A server that nobody has measured, from its GPU's figures and its model's shape."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from qba_gym._checks import InputError
from qba_gym._files import PathLike
from qba_gym.scenario import Scenario, resolve
from qba_gym.scenario.timing import Fit, Rival
from qba_gym.sizing.formats import PLAIN
from qba_gym.sizing.gpus import default_limits
from qba_gym.sizing.machines import Machine, machine_of
from qba_gym.sizing.memory import BLOCK, GIB, cache_in, free_bytes, free_range
from qba_gym.sizing.models import Matrix


class Efficiency(NamedTuple):
    """The shares of its peaks that a GPU reaches, and the times that no peak explains."""

    # From `python benchmarks/calibration.py step-times`.
    weights: float = 0.84
    compute: float = 0.73
    kv: float = 0.85
    attention: float = 0.64
    pcie: float = 0.21
    b200: float = 0.82  # of `compute`, since that GPU falls further short of its peak
    layer_time: float = 44e-6  # for launching a layer's kernels
    # From the servers of `python benchmarks/models.py latencies`.
    nvlink: float = 0.45  # the step tables alone, which have no CPU time, give 0.63
    narrow_compute: float = 0.57  # in 8 or 4 bits
    quantised_experts: float = 0.17
    sync_time: float = 17e-6  # for a layer's all-reduces, with each doubling of the GPUs


_REQUEST_OVERHEAD = 0.5e-3  # a layer, since measured servers of deeper models take longer to begin
# Factors by which the times that memory bounds, and those that computing bounds, may each be off.
_MEMORY_DOUBT, _COMPUTE_DOUBT = 1.3, 1.45
_SMALLEST_CACHE, _LARGEST_BLOCK = 2048, 4096
_MEASURED_WINDOW = 128
_FASTEST_PCIE = 128  # GB/s


def estimate(
    gpu: str | Mapping[str, float],
    model: PathLike | Mapping[str, Any],
    gpus: int = 1,
    kv_dtype: str = "auto",
) -> Scenario:
    """A vLLM server with its default limits, for a model that so many GPUs share by tensor parallelism.

    `gpu` is a name such as "h100", or a dict of its `tflops`, its `bandwidth` in GB/s, its `memory` in GiB,
    its compute `capability` and, for several, their `link` in GB/s. `model` is the model's config.json, its
    folder or its contents. `kv_dtype` is "fp8", or "auto" for what the model asks. A warning says what is
    assumed of a kind of server that was never measured.

    As in vLLM, an `hf_quant_config.json` beside the config is read too. Modules that a checkpoint leaves out
    keep 16 bits, and so does the arithmetic where only weights are quantised or the GPU lacks their format. A
    vision tower only takes memory. PCIe and NVL cards are taken to have no NVLink bridge.

    The KV cache gets what vLLM 0.35 leaves it: all the memory, less the weights, the activations and a
    margin. Its range reaches down to the 90% that older releases took. It counts tokens in the layers whose
    cache grows with a request. States and short windows are not simulated, so `max_running` is at most the
    short requests that fit with them. `max_model_len` is the model's context, with its RoPE scaling, if even
    the low end of the range holds that.

    Where no server was measured, it is assumed that:

    - a hybrid's linear layers cost only their weights;
    - attention in windows of up to 1,024 tokens takes no time, and longer windows attend to every token;
    - FP8 or NVFP4 on a GPU that lacks it computes as fast as 16 bits do;
    - a dense model in INT8 or INT4 is as efficient as one in FP8 or in 16 bits;
    - experts in FP8 or in 16 bits are as efficient as 4-bit experts or a dense model;
    - a mixture routes tokens to all experts alike.
    """
    machine = machine_of(gpu, model, gpus, kv_dtype)
    server = estimated_server(machine)
    for assumption in assumptions_of(machine):
        warnings.warn(assumption, stacklevel=2)
    return server


def estimated_server(machine: Machine) -> Scenario:
    cache, (budget, running) = cache_in(machine, free_bytes(machine)), default_limits(machine.gpu)
    smallest = max(_SMALLEST_CACHE, 2 * cache.block)
    if cache.tokens - cache.fixed < smallest:
        raise InputError(
            f"this model's {machine.weight_bytes * machine.gpus / GIB:,.1f} GiB of weights leave no room for "
            f"a KV cache on {machine.gpus} GPU(s) of {machine.gpu.memory:g} GiB; raise gpus"
        )
    running = min(running, cache.most_running)
    least, most = (cache_in(machine, free).tokens for free in free_range(machine))
    # The simulator leaves out the requests' fixed amounts, so the low end is less by them, or by half.
    least = max(least - max(min(running * cache.fixed, least // 2), cache.fixed), smallest)
    others = tuple(
        Rival(**_scaled_timing(machine, memory, compute), kv_capacity=least if memory > 1 else most)
        for memory in (_MEMORY_DOUBT, 1 / _MEMORY_DOUBT)
        for compute in (_COMPUTE_DOUBT, 1 / _COMPUTE_DOUBT)
    )
    limits = {"token_budget": budget, "max_running": running, "kv_capacity": cache.tokens}
    if cache.block != BLOCK:
        limits["block_size"] = min(cache.block, _LARGEST_BLOCK)
    context = machine.model.context
    if context and context <= least - 2 * cache.block:
        limits["max_model_len"] = context
    about = {"fit": Fit(token_budget=budget, is_estimate=True, rivals=others), "hardware": machine.hardware}
    return resolve(engine={"server": "vllm", **limits, **_scaled_timing(machine, 1, 1), **about})


def timing_of(machine: Machine, efficiency: Efficiency = Efficiency()) -> dict[str, float]:  # noqa: B008
    def reached(matrix: Matrix) -> float:
        if matrix.is_routed and matrix.format != PLAIN:
            return efficiency.quantised_experts
        is_narrow = matrix.format.speedup_on(machine.gpu.capability) > 1
        return efficiency.narrow_compute if is_narrow else efficiency.compute

    floors, model = machine.floors, machine.model
    layer_time = efficiency.layer_time + efficiency.sync_time * math.log2(machine.gpus)
    computing = sum(machine.token_time(each) / reached(each) for each in model.matrices)
    computing /= efficiency.b200 if machine.gpu.capability == 10 else 1
    link = efficiency.nvlink if machine.gpu.link > _FASTEST_PCIE else efficiency.pcie
    timing = {
        "base_time": floors["base_time"] / efficiency.weights + layer_time * model.layers,
        "time_per_token": computing + machine.link_time / link,
        "time_per_kv_token": floors["time_per_kv_token"] / efficiency.kv,
        "time_per_pair": floors["time_per_pair"] / efficiency.attention,
    }
    if machine.expert_share:
        timing["expert_time"] = floors["expert_time"] / efficiency.weights
        timing["expert_share"] = machine.expert_share
    return timing


def assumptions_of(machine: Machine) -> list[str]:
    """What an estimate takes for granted where no such server was measured."""
    attention, capability, said = machine.model.attention, machine.gpu.capability, []
    if attention.linear_layers:
        said.append(
            "no hybrid model was timed on vLLM. Its linear layers are assumed to cost only their weights, "
            "and max_running is at most the short requests whose states fit in the cache"
        )
    if attention.window_layers and attention.window > _MEASURED_WINDOW:
        said.append(
            f"no model with windows of {attention.window:,} tokens was timed. Attention within them is "
            "assumed to take no time, and max_running is at most the requests whose windows fit in the cache"
        )
    elif _MEASURED_WINDOW < attention.window < (machine.model.context or math.inf):
        said.append(
            f"no model with windows of {attention.window:,} tokens was timed. Its layers are assumed to "
            "attend to every token, which overstates the time and memory of longer requests"
        )
    formats = {each.format for each in machine.model.matrices}
    # MXFP4 was measured on a GPU that widens it.
    widened = {each.name for each in formats if each.speedup_on(capability) < each.speedup} - {"MXFP4"}
    if names := " and ".join(sorted(widened)):
        said.append(
            f"this GPU has no fast {names} kernels, so vLLM is assumed to compute in 16 bits"
            if capability
            else f"this GPU is assumed to lack {names} arithmetic; give its capability, as in capability=8.9"
        )
    return said


def _scaled_timing(machine: Machine, memory: float, compute: float) -> dict[str, Any]:
    factors = dict.fromkeys(("base_time", "expert_time", "time_per_kv_token"), memory)
    scaled = {
        name: value if name == "expert_share" else float(f"{value * factors.get(name, compute):.4g}")
        for name, value in timing_of(machine).items()
    }
    overhead = round(_REQUEST_OVERHEAD * machine.model.layers, 4)
    return {"timing": "roofline", **scaled, "request_overhead": overhead}
