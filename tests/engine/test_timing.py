"""Batch times that a GPU can do."""

from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenarios import trace_of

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


@pytest.mark.parametrize("form", ["knee", "roofline"])
@pytest.mark.parametrize("prompt", [1, 63, 777])
def test_the_engine_and_plain_python_give_a_batch_the_very_same_time(form, prompt):
    times = {"timing": form, "base_time": 0.0123, "time_per_pair": 3e-9, "lone_token_time": 0.004}
    engine = resolve(engine=ROOFLINE | times).engine
    assert prefill_time(prompt, **times) == step_time(engine, prompt, 0, prompt**2 / 2)


def test_an_edit_to_the_timing_compiles_the_engine_again():
    assert Path(timing.__file__) in compiled_sources()
