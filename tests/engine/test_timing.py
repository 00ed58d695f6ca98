"""Batch times that a GPU can do, and servers that are estimated from a specification."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenarios import LLAMA_8B, trace_of

import qba_gym
from qba_gym._compile.kernels import compiled_sources
from qba_gym.baselines import FCFS
from qba_gym.scenario import resolve, step_time, timing

pytestmark = pytest.mark.filterwarnings("ignore::qba_gym.engine.metrics.OutsideFitWarning")

ROOFLINE = {"server": "vllm", "timing": "roofline", "max_running": 1, "kv_capacity": 20_000}


def prefill_time(prompt, **engine):
    run = qba_gym.simulate(FCFS(), engine=ROOFLINE | engine, workload=trace_of((0, prompt, 1)))
    return run.requests["first_token"][0]


def test_a_chunk_pays_for_its_tokens_its_context_and_their_pairs():
    times = {"base_time": 0.04, "time_per_token": 1e-4, "time_per_kv_token": 1e-6, "time_per_pair": 1e-8}
    first = (0.04**1.5 + 0.09**1.5) ** (2 / 3) + 1e-8 * 900 * 450
    second = (0.04**1.5 + 0.01**1.5) ** (2 / 3) + 1e-6 * 900 + 1e-8 * 100 * 950
    assert prefill_time(1000, token_budget=900, **times) == pytest.approx(first + second)
    engine = resolve(engine=ROOFLINE | times).engine
    assert step_time(engine, 100, 900, 100 * 950) == pytest.approx(second)


@given(
    st.lists(st.integers(1, 8192), min_size=2, max_size=2).map(sorted),
    st.integers(2, 16_000),
    st.tuples(st.floats(1e-4, 0.1), st.floats(0, 1e-3), st.floats(0, 1e-6), st.floats(0, 1e-8)),
)
def test_a_smaller_budget_never_prefills_faster(budgets, prompt, times):
    """In tokens a second of full batches, and for a prompt that both budgets divide into whole chunks."""
    small, large = budgets
    timing = dict(
        zip(("base_time", "time_per_token", "time_per_kv_token", "time_per_pair"), times, strict=True)
    )
    engine = resolve(engine=ROOFLINE | timing).engine
    assert small / step_time(engine, small) <= large / step_time(engine, large) * (1 + 1e-12)
    slow, fast = (
        prefill_time(prompt, token_budget=budget, **timing) for budget in (small, small * (large // small))
    )
    assert slow >= fast * (1 - 1e-9)


@pytest.mark.parametrize("budget", [256, 512, 2048])
def test_the_4090_prefills_about_as_fast_as_its_measured_steps(shared, budget):
    table = pd.read_csv(shared / "vllm-runs/steps/rtx4090-llama31-8b.csv")
    alone = table[(table["decodes"] == 0) & (table["prefill_context"] == 0)].set_index("prefill_tokens")
    engine = resolve("vllm-rtx4090-llama31-8b").engine
    assert alone["seconds"][budget] / step_time(engine, budget, 0, budget**2 / 2) == pytest.approx(
        1, abs=0.25
    )


def test_an_estimate_is_near_the_measured_steps_and_cache(shared):
    table = pd.read_csv(shared / "vllm-runs/steps/h100-llama31-8b.csv")
    chunk, context = table["prefill_tokens"], table["prefill_context"]
    batches = table["decodes"] + chunk, table["decode_kv_tokens"] + context, chunk * (context + chunk / 2)
    times = step_time(qba_gym.estimate("h100", LLAMA_8B).engine, *batches)
    assert np.median(abs(times / table["seconds"] - 1)) < 0.12
    rivals = qba_gym.estimate("rtx4090", LLAMA_8B).engine.fit.rivals
    assert min(each.kv_capacity for each in rivals) < 41_408 < max(each.kv_capacity for each in rivals)


@pytest.mark.parametrize(
    ("gpu", "limits"),
    [("RTX 4090", (2048, 256)), ("a100", (2048, 256)), ("H100", (8192, 1024)), ("b200", (16_384, 1024))],
)
def test_an_estimate_has_vllms_defaults_for_its_gpu(gpu, limits):
    engine = qba_gym.estimate(gpu, LLAMA_8B).engine
    assert (engine.token_budget, engine.max_running) == limits


def test_more_gpus_hold_more_and_three_figures_stand_for_a_name():
    one, two = (qba_gym.estimate("h100", LLAMA_8B, gpus).engine for gpus in (1, 2))
    assert two.kv_capacity > 2 * one.kv_capacity
    assert one.base_time / 2 < two.base_time < one.base_time
    assert qba_gym.estimate({"tflops": 989, "bandwidth": 3350, "memory": 80}, LLAMA_8B).engine == one


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": LLAMA_8B | {"model_type": "mixtral"}}, "model_type 'mixtral'"),
        ({"model": LLAMA_8B | {"quantization_config": {"bits": 4}}}, "quantised llama"),
        ({"model": LLAMA_8B | {"model_type": "mistral"}}, "sliding-window"),
        ({"model": LLAMA_8B | {"hidden_size": "wide"}}, "hidden_size"),
        ({"model": LLAMA_8B | {"num_hidden_layers": 320}}, "no room for a KV cache"),
        ({"model": "meta-llama/Llama-3.1-8B"}, "download the model's config.json"),
        ({"gpu": "h1000"}, "h100"),
        ({"gpu": {"tflops": 100}}, "bandwidth"),
        ({"gpus": 3}, "evenly over 3 GPUs"),
    ],
)
def test_what_cannot_be_estimated_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.estimate(**{"gpu": "h100", "model": LLAMA_8B} | change)


def test_the_command_saves_an_estimate_whose_doubt_reaches_a_capacity(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B), encoding="utf-8-sig")
    assert "an estimate" in cli("estimate", "--gpu", "l40s", "--model", ".", "--out", "server.toml").stdout
    assert resolve("server.toml") == qba_gym.estimate("l40s", LLAMA_8B)
    settings = {"workload": {"requests": 300}, "objective": {"slo": {"ttft": 1}}}
    with pytest.warns(UserWarning, match="estimate"):
        found = qba_gym.capacity(FCFS(), seeds=range(3), scenario="server.toml", **settings)
    assert found.interval_covers == ("traffic", "estimate")
    assert found.low * 1.25 < found.rate < found.high / 1.25


@pytest.mark.parametrize("form", ["knee", "roofline"])
@pytest.mark.parametrize("prompt", [1, 63, 777])
def test_the_engine_and_plain_python_give_a_batch_the_very_same_time(form, prompt):
    times = {"timing": form, "base_time": 0.0123, "time_per_pair": 3e-9, "lone_token_time": 0.004}
    engine = resolve(engine=ROOFLINE | times).engine
    assert prefill_time(prompt, **times) == step_time(engine, prompt, 0, prompt**2 / 2)


def test_an_edit_to_the_timing_compiles_the_engine_again():
    assert Path(timing.__file__) in compiled_sources()
