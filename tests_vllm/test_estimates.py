"""What `estimate` assumes of models and of vLLM, against transformers and vLLM themselves."""

import json
import types

from real_scheduler import NoWeights, vllm  # first, since it keeps the others offline

# isort: split
import pytest
import torch
import transformers
from scenarios import LLAMA_8B
from vllm.config import ModelConfig
from vllm.engine import arg_utils
from vllm.usage.usage_lib import UsageContext

import qba_gym
from qba_gym.sizing.gpus import FULL_NAMES, GPUS
from qba_gym.sizing.models import MODEL_TYPES, model_of

SHAPE = {"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 3000, "num_attention_heads": 32}
SHAPE |= {"vocab_size": 33_000, "pad_token_id": 0}


def weights_built(config):
    with torch.device("meta"):
        built = transformers.MODEL_MAPPING[type(config)](config)
    matrices = (each for name, each in built.named_parameters() if each.dim() > 1 and "bias" not in name)
    is_tied = getattr(config, "tie_word_embeddings", False)
    return sum(each.numel() for each in matrices) + (0 if is_tied else config.vocab_size * config.hidden_size)


def config_of(kind, **shape):
    has_tower = f"{kind}_text" in transformers.CONFIG_MAPPING
    return transformers.AutoConfig.for_model(f"{kind}_text" if has_tower else kind, **shape)


@pytest.mark.parametrize("kind", sorted({*MODEL_TYPES} - {"kimi_k2"}))  # which is DeepSeek V3 by another name
@pytest.mark.parametrize("extra", [{}, {"num_key_value_heads": 4, "tie_word_embeddings": True}])
def test_a_models_weights_are_those_that_transformers_builds(kind, extra):
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2} if kind == "deepseek_v2" else {}
    config = config_of(kind, **SHAPE | extra | experts)
    # We leave out a linear layer's convolution and a shared expert's gate.
    assert model_of(config.to_dict()).weights == pytest.approx(weights_built(config), rel=1e-3)


@pytest.mark.parametrize("kind", sorted({*MODEL_TYPES} - {"kimi_k2"}))
def test_a_missing_key_is_what_transformers_assumes(kind):
    config = config_of(kind, **SHAPE)
    assumed = {key: value for key, value in MODEL_TYPES[kind].items() if hasattr(config, key)}
    assert {key: SHAPE.get(key, value) for key, value in assumed.items()} == {
        key: getattr(config, key) for key in assumed
    }


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"model_max_length": 5000},
        {"rope_scaling": {"type": "dynamic", "factor": 8.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 1e4}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}},
        {
            "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 1024}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
        {
            "model_type": "phi3",
            "original_max_position_embeddings": 2048,
            "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 64, "long_factor": [1.0] * 64},
        },
    ],
)
def test_a_models_context_is_the_one_that_vllm_derives(rope, tmp_path):
    vllm.ModelRegistry.register_model("NoWeightsForCausalLM", NoWeights)
    config = LLAMA_8B | {"architectures": ["NoWeightsForCausalLM"], "max_position_embeddings": 8192} | rope
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert model_of(tmp_path).context == ModelConfig(str(tmp_path), skip_tokenizer_init=True).max_model_len


@pytest.mark.parametrize("name", GPUS)
def test_an_estimate_has_the_limits_that_vllm_serve_chooses(name, monkeypatch):
    platform = types.SimpleNamespace(
        get_device_total_memory=lambda: GPUS[name].memory * 2**30,
        get_device_name=lambda: FULL_NAMES[name],
        is_device_capability=lambda _: False,
        is_tpu=lambda: False,
        is_cpu=lambda: False,
    )
    monkeypatch.setattr(arg_utils, "current_platform", platform)
    limits = [each[UsageContext.OPENAI_API_SERVER] for each in vllm.EngineArgs.get_batch_defaults(1)]
    engine = qba_gym.estimate(name, LLAMA_8B).engine
    assert [engine.token_budget, engine.max_running] == limits
