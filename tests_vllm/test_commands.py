"""Every `vllm serve` line that we print, through vLLM's own parser of the engine's arguments."""

import shlex
from unittest import mock

from real_scheduler import vllm  # first, since it keeps the others offline

# isort: split
import numpy as np
import pandas as pd
import pytest
from scenarios import LLAMA_8B, random_sessions
from vllm.utils.argparse_utils import FlexibleArgumentParser

import qba_gym
from qba_gym.scenario import limits_of, resolve
from qba_gym.sizing.machines import machine_of
from qba_gym.vllm.plan import plan_from

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LONG = LLAMA_8B | {"max_position_embeddings": 131_072}
LARGE = LONG | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_attention_heads": 64,
}
SLO = {"slo": {"ttft": 1.0, "tpot": 0.1}}


@pytest.fixture(scope="module")
def parse():
    with mock.patch("vllm.platforms.current_platform.device_type", "cpu"):  # its defaults need some device
        parser = vllm.AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("model_tag")

    def lines_in(text):
        lines = [line.strip() for line in text.replace("\\\n", " ").splitlines() if "vllm serve" in line]
        lines = [line[line.index("vllm serve") :] for line in lines]
        assert lines
        return [parser.parse_args(shlex.split(line, comments=True)[2:]) for line in lines]

    return lines_in


def traffic(rate):
    random = np.random.default_rng(0)
    lengths = {
        "prompt_tokens": random.lognormal(7, 1, 900).clip(1, 20_000),
        "response_tokens": random.integers(1, 60, 900),
    }
    table = pd.DataFrame({"arrival": random.exponential(1, 900).cumsum(), **lengths})
    return {"trace": table.astype({"prompt_tokens": int}), "rate": rate}


def assert_starts(arguments, engine, model):
    context = arguments.max_model_len or model["max_position_embeddings"]
    assert context == -1 or context <= min(
        limits_of(engine).kv, model["max_position_embeddings"]
    )  # −1 is auto
    machine = machine_of(engine.hardware.gpu, model, arguments.tensor_parallel_size)
    assert 2 * machine.model.weights / arguments.tensor_parallel_size < machine.gpu.memory * 2**30
    assert arguments.max_num_seqs <= arguments.max_num_batched_tokens
    assert arguments.data_parallel_size == 1 or not engine.expert_time
    if arguments.scheduler_cls:
        plan_from(arguments.additional_config)


@pytest.mark.parametrize(("gpu", "model", "gpus"), [("rtx4090", LONG, 1), ("a100", LARGE, 4)])
def test_the_commands_of_recommend_start(parse, gpu, model, gpus):
    unusual = {"block_size": 64, "prefix_caching": False, "async_scheduling": False, "token_budget": 1024}
    server = resolve(qba_gym.estimate(gpu, model, gpus, kv_dtype="fp8"), engine=unusual)
    advice = qba_gym.recommend(
        "deadline", scenario=server, workload=traffic(12), objective=SLO, progress=False
    )
    options = "\n".join(f"vllm serve MODEL {option.flags}" for option in advice.options)
    for arguments in parse(f"{advice}\n{options}"):
        assert_starts(arguments, server.engine, model)
        assert (arguments.tensor_parallel_size, arguments.kv_cache_dtype, arguments.block_size) == (
            gpus,
            "fp8",
            64,
        )
        assert (arguments.enable_prefix_caching, arguments.async_scheduling) == (False, False)


def test_the_command_for_sessions_starts(parse):
    server = qba_gym.estimate("rtx4090", LONG)
    advice = qba_gym.recommend(scenario=server, workload={"trace": random_sessions(0, 120)}, progress=False)
    for arguments in parse("\n".join(f"vllm serve MODEL {option.flags}" for option in advice.options)):
        assert_starts(arguments, server.engine, LONG)


def test_the_commands_of_a_plan_start(parse):
    plan = qba_gym.plan(LARGE, prices={"h100": 3.0}, workload=traffic(12), objective=SLO, progress=False)
    for arguments in parse("\n".join(plan.commands)):
        assert_starts(arguments, plan.scenario.engine, LARGE)
        assert arguments.tensor_parallel_size == plan.table["gpus"].iloc[0]
