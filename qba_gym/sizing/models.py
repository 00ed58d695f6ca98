"""A model's shape, from its config: its matrices, what its layers cache, and its context."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from qba_gym._checks import InputError, real_number
from qba_gym.sizing.checkpoints import Config, read_checkpoint
from qba_gym.sizing.formats import PLAIN, Format, quantisation_of

# Decoders with gated MLPs, each with what transformers assumes of a missing key.
_QWEN = {"num_key_value_heads": 32, "use_sliding_window": False}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "num_key_value_heads": 4, "sliding_window": 4096}
_HYBRID = {"head_dim": 256, "full_attention_interval": 4}
_DENSE: dict[str, dict[str, Any]] = {
    "llama": {},
    "granite": {},
    "phi3": {},
    "olmo2": {},
    "glm4": {"num_key_value_heads": 2, "head_dim": 128},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "ministral3": {"num_key_value_heads": 8, "head_dim": 128},
    "qwen2": _QWEN,
    "qwen2_5_vl": _QWEN | {"num_key_value_heads": 8},
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_vl": _QWEN | {"head_dim": 128},
    "qwen3_5": _HYBRID | {"num_key_value_heads": 4},
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3": _GEMMA
    | {"sliding_window_pattern": 6, "num_attention_heads": 8}
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072},
}
_MIXTURES: dict[str, dict[str, Any]] = {
    "mixtral": {"num_key_value_heads": 8},
    "qwen2_moe": _QWEN | {"num_key_value_heads": 16},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4},
    "qwen3_vl_moe": _QWEN | {"num_key_value_heads": 16},
    "qwen3_next": _HYBRID | {"num_key_value_heads": 2},
    "qwen3_5_moe": _HYBRID | {"num_key_value_heads": 2},
    "gpt_oss": {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2},
    "llama4": {"num_key_value_heads": 8, "head_dim": 128, "attention_chunk_size": 8192},
    "glm4_moe": {"num_key_value_heads": 8, "first_k_dense_replace": 1},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "minimax_m2": {"num_key_value_heads": 8, "head_dim": 128},
    "deepseek_v2": {},
    "deepseek_v3": {"first_k_dense_replace": 3},
    "kimi_k2": {},
}
MODEL_TYPES = _DENSE | _MIXTURES
_MLP_NAMES = {"mixtral": "block_sparse_moe", "minimax_m2": "block_sparse_moe", "llama4": "feed_forward"}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "linear_attention")
_SHORT_WINDOW = 1024
_SCALED_ROPES = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


class Matrix(NamedTuple):
    """Weights that tokens are multiplied by."""

    name: str
    size: int
    most_parts: float = math.inf  # into which it is split; further GPUs hold copies
    is_routed: bool = False  # it is all of a layer's experts
    format: Format = PLAIN


class Attention(NamedTuple):
    """A layer with a window of up to 1,024 tokens holds a fixed amount a request, as a linear one does."""

    heads: int
    kv_heads: int
    is_latent: bool  # then it has one KV head, which every GPU holds
    kv_values: int  # that a token has in one KV head of a layer
    pair_flops: int  # for two tokens in a layer
    full_layers: int  # whose cache grows with a request
    window: int  # 0 if no layer has one
    window_layers: int  # those with a short one
    linear_layers: int
    state_bytes: int  # of a request in a linear layer


class Model(NamedTuple):
    layers: int
    hidden: int
    intermediate: int  # the widest MLP that a token passes
    vocabulary: int
    matrices: tuple[Matrix, ...]
    idle_weights: int  # that a batch of text does not read: untied embeddings and a vision tower
    attention: Attention
    expert_share: float | None
    split_sizes: Mapping[str, int]  # which the number of GPUs must divide
    context: int | None
    has_fp8_cache: bool
    name: str | None

    @property
    def weights(self) -> int:
        return sum(each.size for each in self.matrices) + self.idle_weights


def model_of(given: Any) -> Model:
    checkpoint = read_checkpoint(given)
    kind, config = _language_model(checkpoint.config)
    quantisation, types = quantisation_of(checkpoint.quantisation), _layer_types(config)
    hidden, vocabulary = config.size("hidden_size"), config.size("vocab_size")
    experts = config.size(*_EXPERTS) if kind in _MIXTURES else 0
    share = config.size("num_experts_per_tok", high=experts) / experts if experts else None

    matrices, widest = [Matrix("lm_head", vocabulary * hidden)], 0.0
    for index, layer_type in enumerate(types):
        mlp = list(_mlp(kind, config, experts if experts and _has_experts(config, index) else 0))
        widest = max(widest, sum(each.size * (share if each.is_routed and share else 1) for each in mlp))
        for each in (*_mixer(kind, config, layer_type), *mlp):
            name, is_router = f"layers.{index}.{each.name}", each.name.endswith(".gate")
            matrices.append(
                each._replace(name=name, format=PLAIN if is_router else quantisation.format_of(name))
            )

    embeddings = 0 if config.get("tie_word_embeddings") is True else vocabulary * hidden
    return Model(
        layers=len(types),
        hidden=hidden,
        intermediate=int(widest / 3 / hidden),
        vocabulary=vocabulary,
        matrices=tuple(matrices),
        idle_weights=embeddings + _tower_weights(checkpoint.config.table("vision_config")),
        attention=_attention(config, types),
        expert_share=share if any(each.is_routed for each in matrices) else None,
        split_sizes=_split_sizes(config, matrices, quantisation.block),
        context=_context(kind, config),
        has_fp8_cache=quantisation.has_fp8_cache,
        name=checkpoint.name,
    )


def _language_model(whole: Config) -> tuple[str, Config]:
    """Its kind, and its config with that kind's defaults."""
    outer = {key: whole.get(key) for key in ("model_type", "tie_word_embeddings") if key in whole.values}
    text = whole.table("text_config").values
    config = Config({**outer, **text}, whole.where) if text else whole
    named = config.get("model_type") or str(next(iter(config.entries("architectures")), "")).lower()
    kind = str(named).removesuffix("forcausallm").removesuffix("_text")
    if config.get("index_topk"):
        config.refuse(f"a {kind:.80} model with sparse attention")
    if kind not in MODEL_TYPES:
        if "mamba" in kind or any(str(key).startswith(("mamba_", "ssm_")) for key in config.values):
            config.refuse(f"a {kind:.80} model with Mamba layers")
        config.refuse(f"the model_type {kind!r:.80} (the known ones are {', '.join(MODEL_TYPES)})")
    if kind in _DENSE and config.get(*_EXPERTS, "kv_lora_rank"):
        config.refuse(f"a {kind} model with experts or latent attention")
    return kind, Config({**MODEL_TYPES[kind], **config.values}, config.where)


def _layer_types(config: Config) -> list[str]:
    layers = config.size("num_hidden_layers", high=1000)
    if listed := config.entries("layer_types"):
        if unknown := [each for each in listed if each not in _LAYER_TYPES]:
            config.refuse(f"a model with {unknown[0]!r:.80} layers")
        if len(listed) != layers:
            raise InputError(
                f"{config.where} has {len(listed)} layer_types for {layers} layers; list each once"
            )
        return listed
    every = config.size("full_attention_interval", "sliding_window_pattern", default=1)
    other = "linear_attention" if config.get("full_attention_interval") else "sliding_attention"
    return [other if (index + 1) % every else "full_attention" for index in range(layers)]


def _heads(config: Config) -> tuple[int, int, int]:
    """The heads, the KV heads, and the size of each."""
    heads = config.size("num_attention_heads")
    size = config.size("head_dim", default=config.size("hidden_size") // heads)
    return heads, config.size("num_key_value_heads", default=heads), size


def _latent_sizes(config: Config) -> tuple[int, ...]:
    return tuple(map(config.size, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")))


def _linear_widths(config: Config) -> tuple[int, ...]:
    """Of all its keys, and of all its values."""
    return tuple(
        config.size(f"linear_num_{part}_heads") * config.size(f"linear_{part}_head_dim")
        for part in ("key", "value")
    )


def _mixer(kind: str, config: Config, layer_type: str) -> Iterator[Matrix]:
    """The matrices of a layer's attention."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if layer_type == "linear_attention":
        keys, values = _linear_widths(config)
        inputs = 2 * (keys + values + config.size("linear_num_value_heads"))
        yield Matrix(f"linear_attn.in_proj_{'qkvz' if kind == 'qwen3_next' else 'qkv'}", hidden * inputs)
        yield Matrix("linear_attn.out_proj", values * hidden)
    elif config.get("kv_lora_rank"):
        rank, plain, rotated, value = _latent_sizes(config)
        if query_rank := config.size("q_lora_rank", default=0, low=0):
            yield Matrix("self_attn.q_a_proj", hidden * query_rank, most_parts=1)
        queries = (query_rank or hidden) * heads * (plain + rotated)
        yield Matrix("self_attn.q_b_proj" if query_rank else "self_attn.q_proj", queries)
        yield Matrix("self_attn.kv_a_proj_with_mqa", hidden * (rank + rotated), most_parts=1)
        yield Matrix("self_attn.kv_b_proj", rank * heads * (plain + value))
        yield Matrix("self_attn.o_proj", heads * value * hidden)
    else:
        _, kv_heads, size = _heads(config)
        has_gate = "full_attention_interval" in MODEL_TYPES[kind]
        yield Matrix("self_attn.q_proj", hidden * heads * size * (2 if has_gate else 1))
        yield Matrix("self_attn.k_proj", 2 * hidden * kv_heads * size, most_parts=kv_heads)  # with v_proj
        yield Matrix("self_attn.o_proj", heads * size * hidden)


def _has_experts(config: Config, layer: int) -> bool:
    return (
        layer >= config.size("first_k_dense_replace", default=0, low=0)
        and layer % config.size("moe_layer_freq", default=1) == 0
        and (layer + 1) % config.size("decoder_sparse_step", "interleave_moe_layer_step", default=1) == 0
        and layer not in config.entries("mlp_only_layers")
    )


def _mlp(kind: str, config: Config, experts: int) -> Iterator[Matrix]:
    """An MLP's three matrices go by the name of its last."""
    hidden, mlp = config.size("hidden_size"), _MLP_NAMES.get(kind, "mlp")
    if not experts:
        yield Matrix(
            f"{mlp}.down_proj", 3 * hidden * config.size("intermediate_size_mlp", "intermediate_size")
        )
        return
    width = config.size("moe_intermediate_size", "intermediate_size")
    last = "w2" if mlp == "block_sparse_moe" else "down_proj"
    yield Matrix(f"{mlp}.gate", hidden * experts, most_parts=1)
    yield Matrix(f"{mlp}.experts.0.{last}", 3 * hidden * width * experts, is_routed=True)
    if count := config.size("n_shared_experts", default=0, low=0):
        yield Matrix(f"{mlp}.shared_experts.down_proj", 3 * hidden * width * count)
    if shared := config.size("shared_expert_intermediate_size", default=width * (kind == "llama4"), low=0):
        yield Matrix(f"{mlp}.shared_expert.down_proj", 3 * hidden * shared)


def _split_sizes(config: Config, matrices: list[Matrix], block: int | None) -> dict[str, int]:
    keys = ("linear_num_key_heads", "intermediate_size", "moe_intermediate_size")
    sizes = {key: config.size(key) for key in keys if config.get(key)}
    mlps = [each for each in matrices if each.name.endswith("down_proj") and not each.is_routed]
    widths = {each.size // 3 // config.size("hidden_size") for each in mlps if each.format != PLAIN}
    if block and widths:  # vLLM cuts a block of weights only in routed experts
        sizes["blocks of FP8 weights in an MLP"] = math.gcd(*(math.ceil(each / block) for each in widths))
    return sizes


def _tower_weights(tower: Config) -> int:
    """Roughly, as plain transformer layers in 16 bits."""
    layers, hidden, intermediate = (
        tower.size(*keys, f"vt_{keys[-1]}", default=0, low=0)
        for keys in (("depth", "num_hidden_layers"), ("hidden_size",), ("intermediate_size",))
    )
    return layers * hidden * (4 * hidden + 2 * intermediate)


def _attention(config: Config, types: list[str]) -> Attention:
    if config.get("kv_lora_rank"):
        rank, plain, rotated, value = _latent_sizes(config)
        heads, kv_heads = config.size("num_attention_heads"), 1
        kv_values, pair_values = rank + rotated, plain + rotated + value
    else:
        heads, kv_heads, size = _heads(config)
        kv_values = pair_values = 2 * size
    has_window = config.get("use_sliding_window") is not False
    window = config.size("sliding_window", "attention_chunk_size", default=0, low=0) if has_window else 0
    linear, full = types.count("linear_attention"), types.count("full_attention")
    if linear and not full:
        config.refuse("a model with no layer of full attention")
    short = len(types) - linear - full if full and 0 < window <= _SHORT_WINDOW else 0
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        is_latent=bool(config.get("kv_lora_rank")),
        kv_values=kv_values,
        pair_flops=2 * heads * pair_values,
        full_layers=len(types) - linear - short,
        window=window,
        window_layers=short,
        linear_layers=linear,
        state_bytes=_state_bytes(config) if linear else 0,
    )


def _state_bytes(config: Config) -> int:
    """A gated delta net keeps its convolution's last inputs, and a matrix for each value head."""
    keys, values = _linear_widths(config)
    inputs = (2 * keys + values) * (config.size("linear_conv_kernel_dim") - 1)
    value_bytes = 4 if config.get("mamba_ssm_dtype") == "float32" else 2
    return 2 * inputs + value_bytes * values * config.size("linear_key_head_dim")


def _context(kind: str, config: Config) -> int | None:
    """vLLM's default max_model_len."""
    if not config.get("model_max_length", "max_position_embeddings"):
        return None
    length, factor = config.size("model_max_length", "max_position_embeddings"), 1.0
    given = config.table("rope_scaling", "rope_parameters")
    by_layer_type = [given.table(key) for key in given.values if key in _LAYER_TYPES]
    for rope in by_layer_type or [given]:
        rope_type = rope.get("rope_type", "type")
        if rope_type in ("longrope", "su"):
            return config.size("original_max_position_embeddings", default=length)
        if rope_type not in _SCALED_ROPES and rope.get("factor") is not None and kind != "gemma3":
            factor = real_number(f"the RoPE factor in {config.where}", rope.get("factor"), 0.01, 10**6)
    return min(max(int(length * factor), 1), 10**9)
