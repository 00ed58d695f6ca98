"""A server that nobody has measured, from its specification."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from qba_gym._checks import InputError
from qba_gym._files import PathLike
from qba_gym.calibration.hardware import BYTES, GPUS, Machine, machine_of
from qba_gym.scenario import MAX_CACHED_BLOCKS, Scenario, resolve
from qba_gym.scenario.fit import Fit, Rival


class Efficiency(NamedTuple):
    """The shares of its peaks that a GPU reaches, from `python benchmarks/step_tables.py fit`."""

    weights: float = 0.84
    compute: float = 0.73
    kv: float = 0.85
    attention: float = 0.64
    link: float = 0.29
    layer_time: float = 44e-6  # for launching a layer's kernels


_REQUEST_OVERHEAD = 0.01
# Factors by which the times that memory bounds, and those that computing bounds, may each be off.
_MEMORY_DOUBT, _COMPUTE_DOUBT = 1.3, 1.45
# vLLM's share of a GPU's memory: its old default, its present one, and about the most that it can find.
_LEAST_SHARE, _SHARE, _MOST_SHARE = 0.9, 0.92, 0.98
_RESERVED = 1.4 * 2**30  # beside the activations, on the two servers whose caches were recorded
_BLOCK, _SMALLEST_CACHE = 16, 2048


def estimate(gpu: str | Mapping[str, float], model: PathLike | Mapping[str, Any], gpus: int = 1) -> Scenario:
    """A vLLM server with its default limits, for a dense model in 16 bits on so many GPUs.

    `gpu` is a name such as "h100", or a dict of its `tflops`, its `bandwidth` in GB/s, its `memory` in GiB
    and, for several, their `link` in GB/s. `model` is the model's config.json, its folder or its contents.
    """
    machine = machine_of(gpu, model, gpus)
    budget, running = _default_limits(machine)
    least, usual, most = (
        kv_capacity_of(machine, budget, share) for share in (_LEAST_SHARE, _SHARE, _MOST_SHARE)
    )
    if usual < _SMALLEST_CACHE:
        raise InputError(
            f"this model's {machine.model.weights * BYTES / 2**30:,.1f} GiB of weights leave no room for a "
            f"KV cache on {gpus} GPU(s) of {machine.gpu.memory:g} GiB; raise gpus"
        )
    least, timing, context = max(least, _SMALLEST_CACHE), timing_of(machine), machine.model.context
    rivals = [
        Rival(
            timing="roofline", **_scaled(timing, memory, compute), kv_capacity=least if memory > 1 else most
        )
        for memory in (_MEMORY_DOUBT, 1 / _MEMORY_DOUBT)
        for compute in (_COMPUTE_DOUBT, 1 / _COMPUTE_DOUBT)
    ]
    engine = {
        **{"server": "vllm", "token_budget": budget, "max_running": running, "kv_capacity": usual},
        **{"max_model_len": context if context and context <= least - _BLOCK else None, "timing": "roofline"},
        **_scaled(timing, 1, 1),
        "fit": Fit(token_budget=budget, is_estimate=True, rivals=tuple(rivals)),
    }
    return resolve(engine={key: value for key, value in engine.items() if value is not None})


def timing_of(machine: Machine, efficiency: Efficiency = Efficiency()) -> dict[str, float]:  # noqa: B008
    floors = machine.floors
    return {
        "base_time": floors["base_time"] / efficiency.weights + efficiency.layer_time * machine.model.layers,
        "time_per_token": floors["time_per_token"] / efficiency.compute + machine.link_time / efficiency.link,
        "time_per_kv_token": floors["time_per_kv_token"] / efficiency.kv,
        "time_per_pair": floors["time_per_pair"] / efficiency.attention,
    }


def kv_capacity_of(machine: Machine, token_budget: int, share: float = _SHARE) -> int:
    """vLLM's cache has what the weights and a full batch's activations leave of its share of the memory."""
    model = machine.model
    activations = BYTES * token_budget * (4 * model.hidden + 3 * model.intermediate / machine.gpus)
    free = share * machine.gpu.memory * 2**30 - BYTES * model.weights / machine.gpus - activations - _RESERVED
    return min(int(free / machine.kv_bytes / _BLOCK), MAX_CACHED_BLOCKS) * _BLOCK


def _default_limits(machine: Machine) -> tuple[int, int]:
    """The token budget and the most running requests of `vllm serve`."""
    if machine.gpu.memory >= 160:
        return 16_384, 1024
    return (8192, 1024) if machine.gpu.memory >= 70 and machine.gpu is not GPUS["a100"] else (2048, 256)


def _scaled(timing: Mapping[str, float], memory: float, compute: float) -> dict[str, float]:
    factors = {"base_time": memory, "time_per_kv_token": memory}
    scaled = {name: float(f"{time * factors.get(name, compute):.4g}") for name, time in timing.items()}
    return scaled | {"request_overhead": _REQUEST_OVERHEAD}
