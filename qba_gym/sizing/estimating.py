"""A server that nobody has measured, from its GPU's figures and its model's shape."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from qba_gym._checks import InputError, Positive, Settings, unknown, whole_number
from qba_gym._files import PathLike, as_path, read_json
from qba_gym.scenario import MAX_CACHED_BLOCKS, Scenario, resolve
from qba_gym.scenario.timing import Fit, Rival

_BYTES = 2  # of a weight, a key or a value


class GPU(Settings):
    tflops: Positive  # dense, in BF16
    bandwidth: Positive  # of its memory, in GB/s
    memory: Positive  # in GiB
    link: Positive = 32  # to another GPU, one way, in GB/s; by default that of PCIe 4


# NVIDIA's figures. The A100 and H100 are the SXM cards of 80 GB, and the RTX PRO 6000 is the Server Edition.
GPUS = {
    "rtx4090": GPU(tflops=165.2, bandwidth=1008, memory=24),
    "l40s": GPU(tflops=362.05, bandwidth=864, memory=45),
    "rtxpro6000": GPU(tflops=467.8, bandwidth=1597, memory=96, link=64),
    "a100": GPU(tflops=312, bandwidth=2039, memory=80, link=300),
    "h100": GPU(tflops=989, bandwidth=3350, memory=80, link=450),
    "h200": GPU(tflops=989, bandwidth=4800, memory=140, link=450),
    "b200": GPU(tflops=2250, bandwidth=7700, memory=180, link=900),
}
# Dense decoders with gated MLPs and full attention, each with what transformers assumes of a missing key.
MODEL_TYPES: dict[str, dict[str, Any]] = {
    "llama": {},
    "granite": {},
    "phi3": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "use_sliding_window": False},
    "qwen3": {"num_key_value_heads": 32, "use_sliding_window": False, "head_dim": 128},
}


class Model(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    ties_embeddings: bool = False
    context: int | None = None

    @property
    def body(self) -> int:
        """The weights that every token is multiplied by."""
        attention = 2 * self.head_size * (self.heads + self.kv_heads)
        return self.layers * self.hidden * (attention + 3 * self.intermediate)

    @property
    def weights(self) -> int:
        return self.body + self.vocabulary * self.hidden * (1 if self.ties_embeddings else 2)


class Machine(NamedTuple):
    """A model that is split over `gpus` by tensor parallelism."""

    gpu: GPU
    model: Model
    gpus: int = 1

    @property
    def kv_bytes(self) -> float:
        """Of one token on each GPU. With more GPUs than KV heads, each still holds a whole head."""
        model = self.model
        return 2 * _BYTES * model.layers * model.head_size * max(model.kv_heads / self.gpus, 1)

    @property
    def floors(self) -> dict[str, float]:
        """The coefficients of a server that ran at its GPUs' peak figures."""
        model, flops, bandwidth = self.model, self.gpus * self.gpu.tflops * 1e12, self.gpu.bandwidth * 1e9
        return {
            "base_time": _BYTES * (model.body + model.vocabulary * model.hidden) / self.gpus / bandwidth,
            "time_per_token": 2 * model.body / flops,
            "time_per_kv_token": self.kv_bytes / bandwidth,
            "time_per_pair": 4 * model.layers * model.heads * model.head_size / flops,
        }

    @property
    def link_time(self) -> float:
        """For a token's two all-reduces in each layer, at the link's peak."""
        sent = 4 * _BYTES * self.model.layers * self.model.hidden * (self.gpus - 1) / self.gpus
        return sent / (self.gpu.link * 1e9)


def machine_of(gpu: Any, model: Any, gpus: Any) -> Machine:
    if gpu is None or model is None:
        raise InputError("give both the gpu and the model, whose config.json has its shape")
    machine = Machine(_gpu_of(gpu), _model_of(model), whole_number("gpus", gpus, 1, 1024))
    heads, kv_heads = machine.model.heads, machine.model.kv_heads
    if heads % gpus or max(kv_heads, gpus) % min(kv_heads, gpus):
        raise InputError(
            f"vLLM cannot split {heads} heads and {kv_heads} KV heads evenly over {gpus} GPUs; change gpus"
        )
    return machine


def _gpu_of(given: Any) -> GPU:
    figures = "its tflops, bandwidth in GB/s and memory in GiB"
    if isinstance(given, list | tuple) and len(given) in (3, 4):
        given = dict(zip(GPU.model_fields, given, strict=False))
    if isinstance(given, Mapping):
        return GPU(**{str(key): value for key, value in given.items()})
    name = re.sub(r"[\s_-]|nvidia|geforce", "", str(given).lower())
    if name not in GPUS:
        raise InputError(f"{unknown('GPU', given, GPUS)}, or give {figures}")
    return GPUS[name]


def _model_of(given: Any) -> Model:
    config, where = given, "the model's config"
    if isinstance(given, str | os.PathLike):
        path = as_path(given) / "config.json" if as_path(given).is_dir() else as_path(given)
        if not os.path.lexists(path):
            raise InputError(f"there is no {path}; download the model's config.json, and give its path")
        config, where = read_json(path), str(path)
    if not isinstance(config, Mapping):
        raise InputError(f"model must be the path of a config.json, or its contents, not {given!r:.80}")
    named = config.get("architectures")
    kind = str(config.get("model_type") or str(named[0] if named and isinstance(named, list) else "").lower())
    kind = kind.removesuffix("forcausallm")
    config = {**MODEL_TYPES.get(kind, {}), **config}
    if unusual := _unusual(kind, config):
        raise InputError(
            f"{where} is of {unusual}, whose arithmetic qba-gym does not know; measure the server, and "
            "calibrate without the gpu and model"
        )

    def size(key: str, default: int | None = None) -> int:
        value = config.get(key)
        return whole_number(f"{key} in {where}", default if value is None else value, 1, 10**9)

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    return Model(
        layers=size("num_hidden_layers"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_size=size("head_dim", hidden // heads),
        vocabulary=size("vocab_size"),
        ties_embeddings=config.get("tie_word_embeddings") is True,
        context=size("max_position_embeddings") if config.get("max_position_embeddings") else None,
    )


def _unusual(kind: str, config: Mapping[str, Any]) -> str | None:
    if kind not in MODEL_TYPES:
        return f"the model_type {kind!r:.80} (the known ones are {', '.join(MODEL_TYPES)})"
    if config.get("quantization_config") or config.get("compression_config"):
        return f"a quantised {kind} model"
    if any(map(config.get, ("num_local_experts", "num_experts", "n_routed_experts", "kv_lora_rank"))):
        return f"a {kind} model with experts or latent attention"
    window, context = config.get("sliding_window"), config.get("max_position_embeddings")
    is_whole = isinstance(window, int) and isinstance(context, int) and window >= context
    if window and config.get("use_sliding_window", True) and not is_whole:
        return f"a {kind} model with sliding-window attention"
    return None


class Efficiency(NamedTuple):
    """The shares of its peaks that a GPU reaches, from `python benchmarks/calibration.py step-times`."""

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
            f"this model's {machine.model.weights * _BYTES / 2**30:,.1f} GiB of weights leave no room for a "
            f"KV cache on {gpus} GPU(s) of {machine.gpu.memory:g} GiB; raise gpus"
        )
    least, context = max(least, _SMALLEST_CACHE), machine.model.context
    others = tuple(
        Rival(**_scaled_timing(machine, memory, compute), kv_capacity=least if memory > 1 else most)
        for memory in (_MEMORY_DOUBT, 1 / _MEMORY_DOUBT)
        for compute in (_COMPUTE_DOUBT, 1 / _COMPUTE_DOUBT)
    )
    limits = {"token_budget": budget, "max_running": running, "kv_capacity": usual}
    if context and context <= least - _BLOCK:
        limits["max_model_len"] = context
    fit = Fit(token_budget=budget, is_estimate=True, rivals=others)
    return resolve(engine={"server": "vllm", **limits, **_scaled_timing(machine, 1, 1), "fit": fit})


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
    activations = _BYTES * token_budget * (4 * model.hidden + 3 * model.intermediate / machine.gpus)
    free = (
        share * machine.gpu.memory * 2**30 - _BYTES * model.weights / machine.gpus - activations - _RESERVED
    )
    return min(int(free / machine.kv_bytes / _BLOCK), MAX_CACHED_BLOCKS) * _BLOCK


def _default_limits(machine: Machine) -> tuple[int, int]:
    """The token budget and the most running requests of `vllm serve`."""
    if machine.gpu.memory >= 160:
        return 16_384, 1024
    return (8192, 1024) if machine.gpu.memory >= 70 and machine.gpu is not GPUS["a100"] else (2048, 256)


def _scaled_timing(machine: Machine, memory: float, compute: float) -> dict[str, Any]:
    factors, usual = {"base_time": memory, "time_per_kv_token": memory}, timing_of(machine)
    scaled = {name: float(f"{time * factors.get(name, compute):.4g}") for name, time in usual.items()}
    return {"timing": "roofline", **scaled, "request_overhead": _REQUEST_OVERHEAD}
