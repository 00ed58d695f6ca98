"""The flags of `vllm serve` that run a policy as it was simulated."""

import json
from collections.abc import Mapping
from typing import Any

from qba_gym.scenario import Engine, limits_of

SECTION = "qba_gym"  # of --additional-config, which the plug-in reads


def limit_flags(engine: Engine) -> list[str]:
    """Every limit that was simulated, since vLLM's defaults depend on the GPU."""
    limits = {
        "--max-num-seqs": min(limits_of(engine).running, engine.token_budget),
        "--max-model-len": engine.max_model_len,
        "--watermark": engine.watermark,
        "--long-prefill-token-threshold": engine.long_prefill_tokens,
        "--max-num-batched-tokens": engine.token_budget,
    }
    return [word for flag, value in limits.items() if value for word in (flag, str(value))]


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
