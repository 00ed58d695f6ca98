"""Calibration on logs that differ in their limits, share a prefix, hold several runs or have long prompts."""

import json
from unittest import mock

import pandas as pd
import pytest
from scenarios import LLAMA_8B, trace_of

import qba_gym
from qba_gym.baselines import FCFS
from qba_gym.scenario import resolve
from qba_gym.sizing import fitting
from qba_gym.sizing.logs import read_log, read_trace
from qba_gym.traffic.traces.collecting import Options

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def faults(shared, monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_EVALUATIONS", 3000)
    return shared / "faults/second"


def test_long_prompts_show_the_cost_of_attention(faults):
    fit = qba_gym.calibrate(faults / "long_prompts_one_client.csv", token_budget=8192, holdout=0)
    lone = trace_of((0, 8000, 1), (100, 30_000, 1), (200, 100_000, 1))
    requests = qba_gym.simulate(FCFS(), scenario=fit.scenario, workload=lone).requests
    assert [*requests["first_token"] - requests["arrival"]] == pytest.approx([0.216, 1.09, 6.82], rel=0.15)
    assert resolve(fit.scenario, engine={"kv_capacity": 200_000}).engine.prefix_caching


def test_a_shared_prefix_is_not_charged_to_the_tokens(faults):
    limits = {"token_budget": 4096, "max_running": 64, "kv_capacity": 200_000}
    fit = qba_gym.calibrate(faults / "system_prompt", shared_prefix=1024, **limits)
    assert fit.engine.time_per_token == pytest.approx(1e-4, rel=0.2)
    assert fit.scenario.workload.shared_prefix == 1024


def test_each_log_has_its_own_budget_and_a_fitted_log_is_no_check(faults, cli):
    logs = [faults / "two_budgets/b8192.csv", faults / "two_budgets/b256.csv"]
    budgets = [word for budget in (8192, 256, 256) for word in ("--token-budget", budget)]
    printed = json.loads(cli("calibrate", *logs, "--check", logs[1], *budgets, "--json").stdout)
    assert [abs(log["errors"]["mean_ttft"]) < 0.15 for log in printed["logs"]] == [True] * 3
    assert any("no check of the fit" in warning for warning in printed["warnings"])
    assert (printed["engine"]["fit"]["smaller_budgets"], printed["engine"]["token_budget"]) == ([256], 8192)


def test_each_run_in_a_file_is_a_log(faults):
    fit = qba_gym.calibrate(faults / "guidellm_sweep.json", token_budget=2048, max_running=64)
    assert fit.engine.time_per_token == pytest.approx(1e-4, rel=0.2)


def test_appended_runs_are_read_as_their_own_files_and_a_wrong_concurrency_warns(faults, shared, tmp_path):
    logs = [shared / f"vllm-runs/rtx5070ti/c{clients}.json" for clients in (1, 4)]
    (tmp_path / "both.json").write_text("\n".join(json.dumps(json.loads(log.read_text())) for log in logs))
    with pytest.warns(UserWarning, match="clients|client") as caught:
        appended = qba_gym.calibrate(tmp_path / "both.json", token_budget=2048, concurrency=[4, 1])
    assert sum("concurrency" in str(warning.message) for warning in caught) == 2
    assert appended.engine == qba_gym.calibrate(logs, token_budget=2048, concurrency=[4, 1]).engine


@pytest.mark.release
def test_no_fit_is_faster_than_its_gpu(faults, shared):
    log, limits = shared / "vllm-runs/rtx4090_llama31_8b.jsonl", {"token_budget": 2048, "kv_capacity": 41_408}
    engine = qba_gym.calibrate(log, gpu="rtx4090", model=LLAMA_8B, **limits).engine
    for timing in (engine, *engine.fit.rivals):
        assert 2 * 6.97e9 / timing.time_per_token <= 165.3e12, "the FLOPS for the model's layers"
        assert 15e9 / timing.base_time <= 1008e9, "the bytes a second for its weights"
    with pytest.raises(ValueError, match="faster than that GPU"):
        qba_gym.calibrate(log, gpu={"tflops": 10, "bandwidth": 100, "memory": 24}, model=LLAMA_8B, **limits)


def test_a_log_is_read_once_and_needs_no_readable_hash_ids(faults, tmp_path):
    path = faults / "long_prompts_one_client.csv"
    with mock.patch("qba_gym.sizing.logs.read_trace", wraps=read_trace) as read:
        plain = read_log(path, Options())
    assert read.call_count == 1
    pd.read_csv(path).assign(hash_ids="a b").to_csv(tmp_path / "log.csv", index=False)
    assert read_log(tmp_path / "log.csv", Options()).times == pytest.approx(plain.times)
