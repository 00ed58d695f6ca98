"""A GPU's figures and a model's shape, and the least time that a batch can take on them."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from qba_gym._checks import InputError, Positive, Settings, unknown, whole_number
from qba_gym._files import as_path, read_json

BYTES = 2  # of a weight, a key or a value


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
        return (
            self.layers
            * self.hidden
            * (2 * self.head_size * (self.heads + self.kv_heads) + 3 * self.intermediate)
        )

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
        return 2 * BYTES * model.layers * model.head_size * max(model.kv_heads / self.gpus, 1)

    @property
    def floors(self) -> dict[str, float]:
        """The coefficients of a server that ran at its GPUs' peak figures."""
        model, flops, bandwidth = self.model, self.gpus * self.gpu.tflops * 1e12, self.gpu.bandwidth * 1e9
        return {
            "base_time": BYTES * (model.body + model.vocabulary * model.hidden) / self.gpus / bandwidth,
            "time_per_token": 2 * model.body / flops,
            "time_per_kv_token": self.kv_bytes / bandwidth,
            "time_per_pair": 4 * model.layers * model.heads * model.head_size / flops,
        }

    @property
    def link_time(self) -> float:
        """For a token's two all-reduces in each layer, at the link's peak."""
        sent = 4 * BYTES * self.model.layers * self.model.hidden * (self.gpus - 1) / self.gpus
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
        *(
            size("num_hidden_layers"),
            hidden,
            size("intermediate_size"),
            heads,
            size("num_key_value_heads", heads),
        ),
        *(size("head_dim", hidden // heads), size("vocab_size"), config.get("tie_word_embeddings") is True),
        size("max_position_embeddings") if config.get("max_position_embeddings") else None,
    )


def _unusual(kind: str, config: Mapping[str, Any]) -> str | None:
    if kind not in MODEL_TYPES:
        return f"the model_type {kind!r:.80} (the known ones are {', '.join(MODEL_TYPES)})"
    if config.get("quantization_config") or config.get("compression_config"):
        return f"a quantised {kind} model"
    if any(
        config.get(key) for key in ("num_local_experts", "num_experts", "n_routed_experts", "kv_lora_rank")
    ):
        return f"a {kind} model with experts or latent attention"
    window, context = config.get("sliding_window"), config.get("max_position_embeddings")
    is_whole = isinstance(window, int) and isinstance(context, int) and window >= context
    if window and config.get("use_sliding_window", True) and not is_whole:
        return f"a {kind} model with sliding-window attention"
    return None
