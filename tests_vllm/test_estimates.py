"""What `estimate` assumes of models and of vLLM, against transformers and vLLM themselves."""

import types

from real_scheduler import vllm  # first, since it keeps the others offline

# isort: split
import pytest
import torch
import transformers
from scenarios import LLAMA_8B
from vllm.engine import arg_utils
from vllm.usage.usage_lib import UsageContext

import qba_gym
from qba_gym.sizing.estimating import GPUS, MODEL_TYPES, machine_of


@pytest.mark.parametrize("kind", MODEL_TYPES)
@pytest.mark.parametrize("extra", [{}, {"num_key_value_heads": 4, "tie_word_embeddings": True}])
def test_a_models_weights_are_those_that_transformers_builds(kind, extra):
    shape = {
        "num_hidden_layers": 2,
        "hidden_size": 1024,
        "intermediate_size": 3000,
        "num_attention_heads": 32,
    }
    shape |= {"vocab_size": 33_000, "sliding_window": None, **extra}
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **shape)
        )
    matrices = sum(each.numel() for each in built.parameters() if each.dim() == 2)
    assert machine_of("h100", {"model_type": kind, **shape}, 1).model.weights == matrices


@pytest.mark.parametrize("name", GPUS)
def test_an_estimate_has_the_limits_that_vllm_serve_chooses(name, monkeypatch):
    platform = types.SimpleNamespace(
        get_device_total_memory=lambda: GPUS[name].memory * 2**30,
        get_device_name=lambda: f"NVIDIA {name.upper()}",
        is_device_capability=lambda _: False,
        is_tpu=lambda: False,
        is_cpu=lambda: False,
    )
    monkeypatch.setattr(arg_utils, "current_platform", platform)
    limits = [each[UsageContext.OPENAI_API_SERVER] for each in vllm.EngineArgs.get_batch_defaults(1)]
    engine = qba_gym.estimate(name, LLAMA_8B).engine
    assert [engine.token_budget, engine.max_running] == limits
