"""The flags of `vllm serve` that run a policy as it was simulated."""

import json
from collections.abc import Mapping
from typing import Any

from qba_gym.scenario import Engine, limits_of
from qba_gym.scenario.engine import Hardware

SECTION = "qba_gym"  # of --additional-config, which the plug-in reads


def limit_flags(engine: Engine) -> list[str]:
    """Every limit, since vLLM's defaults depend on the GPU, and each other setting that is not usual."""
    hardware = engine.hardware or Hardware()
    # vLLM refuses a context that the cache or the model cannot hold, and "auto" takes the lesser.
    context = engine.max_model_len and min(engine.max_model_len, hardware.context or engine.max_model_len)
    values = {
        "--tensor-parallel-size": hardware.gpus > 1 and hardware.gpus,
        "--kv-cache-dtype": hardware.kv_dtype != "auto" and hardware.kv_dtype,
        "--block-size": engine.block_size != Engine(server="vllm").block_size and engine.block_size,
        "--max-num-seqs": min(limits_of(engine).running, engine.token_budget),
        "--max-model-len": context or "auto",
        "--watermark": engine.watermark,
        "--long-prefill-token-threshold": engine.long_prefill_tokens,
        "--max-num-batched-tokens": engine.token_budget,
    }
    switches = {
        "--no-enable-prefix-caching": engine.prefix_caching,
        "--no-async-scheduling": engine.async_scheduling,
    }
    words = [word for flag, value in values.items() if value for word in (flag, str(value))]
    return words + [flag for flag, is_on in switches.items() if is_on is False]


def order_flags(engine: Engine, options: Mapping[str, Any] | None) -> list[str]:
    """`options` are the plug-in's, or None for vLLM's own scheduler."""
    words = ["--scheduling-policy", "priority"] * (engine.scheduling_policy == "priority")
    if options is not None:
        words += ["--scheduler-cls", "qba_gym.vllm.Scheduler"]
        words += ["--additional-config", json.dumps({SECTION: options})]
    return words


def model_word(engine: Engine) -> str:
    """The model as `vllm serve` takes it, or a placeholder. It is not yet quoted for a shell."""
    return (engine.hardware and engine.hardware.model) or "MODEL"
