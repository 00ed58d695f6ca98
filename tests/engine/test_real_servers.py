"""The hard KV limit, calibration and capacity."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scenarios import trace_of

import qba_gym
from qba_gym.baselines import FCFS, QBA
from qba_gym.sizing import fitting

TINY_CACHE = {"server": "paper", "kv_capacity": 100, "kv_safety": 1.0, "decode_block": 1}
LIMITS = {"token_budget": 512, "max_running": 24, "kv_capacity": 9000}
KNOWN = {"base_time": 0.011, "time_per_token": 1.3e-4, "time_per_kv_token": 6e-7}
KNOWN["time_per_pair"] = KNOWN["time_per_token"] / 25_000
SERVER = TINY_CACHE | LIMITS | KNOWN | {"timing": "roofline"}


@pytest.mark.parametrize("lengths", [(101, 1), (60, 41)], ids=["prompt", "prompt and response"])
def test_a_request_larger_than_the_cache_is_refused_before_the_run(lengths):
    with pytest.raises(ValueError, match=r"request 1 .* can never fit"):
        qba_gym.simulate(FCFS(), workload=trace_of((0, 5, 5), (0, *lengths)), engine=TINY_CACHE)


def test_requests_that_each_need_the_whole_cache_take_turns():
    run = qba_gym.simulate(FCFS(), workload=trace_of(*[(0, 10, 90)] * 8), engine=TINY_CACHE)
    assert run.requests["finish"].is_monotonic_increasing
    assert run.metrics["batches"] <= 8 * 90
    assert run.metrics["kv_peak"] == 100


def test_a_victim_stands_still_keeps_its_first_token_and_is_charged():
    # Both hold 50 tokens after 10 batches. The second then waits out the first's 20, and has 20 to go.
    run = qba_gym.simulate(
        FCFS(),
        workload=trace_of((0, 40, 30), (0, 40, 30)),
        engine=TINY_CACHE | {"time_per_token": 0, "base_time": 1},
    )
    assert run.requests[["start", "first_token", "finish", "time_evicted"]].to_numpy().tolist() == [
        [0, 1, 30, 0],
        [0, 1, 50, 20],
    ]
    assert (run.metrics["preemptions"], run.metrics["max_wait"], run.metrics["throughput"]) == (
        1,
        0,
        140 / 50,
    )
    assert run.metrics["cost"] == (20 + 0.5 * 20**2) / 2


def test_packing_changes_what_fits_but_not_the_caches_size():
    workload = trace_of((0, 40, 30), (0, 40, 30))
    metrics = qba_gym.simulate(FCFS(), workload=workload, engine=TINY_CACHE | {"kv_packing": 1.4}).metrics
    assert (metrics["preemptions"], metrics["kv_peak"]) == (0, 100)


@pytest.mark.filterwarnings("ignore:this log cannot determine")
@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("rtx4090_llama31_8b", {"max_running": 256, "kv_capacity": 41408}),
        ("rtxpro6000x2_qwen3_32b", {"max_running": 128}),
    ],
)
@pytest.mark.filterwarnings("ignore:this server's KV cache was not recorded")
@pytest.mark.release
def test_calibration_predicts_the_left_out_half_of_real_runs(shared, name, limits):
    path = shared / f"vllm-runs/{name}.jsonl"
    fit = qba_gym.calibrate(path, token_budget=2048, **limits)
    log = [json.loads(line) for line in path.read_text().splitlines()][150:]
    measured = [
        [row[key] for row in log] for key in ("queued_ts", "first_token_ts", "last_token_ts", "output_toks")
    ]

    def figures(arrival, first, last, tokens):
        times = {"ttft": first - arrival, "tpot": (last - first) / (tokens - 1), "latency": last - arrival}
        return {
            f"{kind}_{time}": np.mean(x) if kind == "mean" else np.quantile(x, 0.99)
            for time, x in times.items()
            for kind in ("mean", "p99")
        }

    def errors_of(scenario):
        requests = qba_gym.simulate(FCFS(), scenario=scenario, workload={"trace": path}).requests[150:]
        simulated = figures(*requests[["arrival", "first_token", "finish", "response_tokens"]].to_numpy().T)
        return {key: simulated[key] / value - 1 for key, value in figures(*np.array(measured)).items()}

    assert fit.errors == pytest.approx(errors_of(fit.scenario), abs=1e-6)
    for scenario in (fit.scenario, "vllm-" + name.replace("_", "-")):
        assert max(map(abs, errors_of(scenario).values())) < 0.05


@pytest.fixture
def simulated_log(monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_EVALUATIONS", 20_000)
    workload = {"requests": 120, "rate": 1.2, "arrival_cv2": 4}
    return qba_gym.simulate(FCFS(), workload=workload, engine=SERVER).requests


@pytest.mark.filterwarnings("error")
def test_calibration_recovers_known_coefficients_from_a_vllm_benchmark_file(simulated_log, tmp_path):
    log = simulated_log
    gaps = (log["finish"] - log["first_token"]) / (log["response_tokens"] - 1)
    result = {
        "start_times": (log["arrival"] + 4000).tolist(),
        "input_lens": log["prompt_tokens"].tolist(),
        "output_lens": log["response_tokens"].tolist(),
        "ttfts": (log["first_token"] - log["arrival"]).tolist(),
        "itls": [[gap] * (tokens - 1) for gap, tokens in zip(gaps, log["response_tokens"], strict=True)],
    }
    (tmp_path / "result.json").write_text(json.dumps(result))
    fit = qba_gym.calibrate(tmp_path / "result.json", **LIMITS)
    assert {name: getattr(fit.engine, name) for name in KNOWN} == pytest.approx(KNOWN, rel=0.05)
    assert fit.engine.kv_packing == 1


@pytest.mark.filterwarnings("ignore:.* cannot determine")
def test_left_out_requests_do_not_reach_the_fit_and_a_poor_fit_warns(simulated_log, monkeypatch, tmp_path):
    monkeypatch.setattr(fitting, "_MAX_EVALUATIONS", 3000)
    slower = simulated_log.assign(finish=simulated_log["finish"] + 30 * (simulated_log.index >= 60))
    with pytest.warns(UserWarning, match="fit is poor"):
        poor = qba_gym.calibrate(slower, **LIMITS)
    good = qba_gym.calibrate(simulated_log, **LIMITS)
    assert poor.engine.model_dump(exclude={"fit"}) == good.engine.model_dump(exclude={"fit"})
    assert not good.engine.fit.is_poor
    poor.scenario.save(tmp_path / "poor.toml")
    with pytest.warns(UserWarning, match="fitted its logs poorly"):
        qba_gym.simulate(FCFS(), scenario=tmp_path / "poor.toml", workload={"trace": simulated_log})


@pytest.mark.filterwarnings("ignore:.* cannot determine")
def test_each_file_of_a_folder_is_a_log_of_its_own(simulated_log, monkeypatch, tmp_path):
    monkeypatch.setattr(fitting, "_MAX_EVALUATIONS", 1000)
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path in paths:
        simulated_log.to_csv(path, index=False)
    assert qba_gym.calibrate(tmp_path, **LIMITS).engine == qba_gym.calibrate(paths, **LIMITS).engine


@pytest.mark.filterwarnings("ignore:.* cannot determine")
def test_a_log_may_give_its_moments_as_dates_and_a_known_base_time_is_kept(simulated_log, monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_EVALUATIONS", 3000)
    moments = ("arrival", "first_token", "finish")
    log = simulated_log.assign(
        **{name: pd.to_datetime(simulated_log[name] + 1e6, unit="s") for name in moments}
    )
    fit = qba_gym.calibrate(log, **LIMITS, base_time=0.011, holdout=0)
    assert fit.engine.base_time == 0.011
    assert fit.measured["mean_latency"] == pytest.approx(
        (simulated_log["finish"] - simulated_log["arrival"]).mean()
    )


def test_identical_lone_requests_determine_nothing(monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_EVALUATIONS", 3000)
    log = qba_gym.simulate(
        FCFS(),
        workload=trace_of(*[(10 * index, 50, 20) for index in range(30)]),
        engine=SERVER,
    )
    with pytest.warns(UserWarning, match="cannot determine.*time_per_token"):
        qba_gym.calibrate(log.requests, **LIMITS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda log: log.drop(columns="finish"), "needs each request's finish"),
        (lambda log: log[:12], "at least 10"),
        (lambda log: log.assign(arrival=log["arrival"] + 1e9), "one clock"),
    ],
)
def test_an_unusable_log_is_refused(simulated_log, change, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.calibrate(change(simulated_log), **LIMITS)


def test_capacity_is_where_attainment_crosses_the_target():
    seeds, objective = range(10), {"slo": {"ttft": 0.5}}
    found = qba_gym.capacity(QBA(), 0.9, seeds, objective=objective, workload={"requests": 1000})
    below, above = (
        qba_gym.evaluate(
            QBA(), seeds, objective=objective, workload={"requests": 1000, "rate": found.rate * factor}
        )["slo_attainment"].mean()
        for factor in (1, 1.05)
    )
    assert below >= 0.9 > above
    assert found.low < found.rate < found.high < found.saturation * 1.1
    assert "95% interval" in str(found)


@pytest.mark.parametrize(
    ("limit", "rate", "statement"), [(0.001, None, "No rate attains"), (1000, math.inf, "Every rate attains")]
)
def test_capacity_says_when_there_is_no_such_rate(limit, rate, statement):
    found = qba_gym.capacity(
        QBA(), seeds=range(3), objective={"slo": {"ttft": limit}}, workload={"requests": 100}
    )
    assert found.rate == rate
    assert str(found).startswith(statement)


def test_calibration_names_what_its_engine_got_wrong(simulated_log):
    busy = simulated_log.assign(arrival=0.0)
    with pytest.raises(ValueError, match="nothing to fit"):
        qba_gym.calibrate(busy, **LIMITS, engine=KNOWN | {"request_overhead": 0}, concurrency=0)
    with pytest.raises(ValueError, match="give the max_model_len"):
        qba_gym.calibrate(simulated_log, **LIMITS, engine={"max_model_len": 20})
