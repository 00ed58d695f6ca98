"""Calibration on loads that it was not fitted to, and what a fitted scenario remembers."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

import qba_gym
from qba_gym.baselines import FCFS, HRRN
from qba_gym.engine.metrics import OutsideFitWarning
from qba_gym.scenario import resolve
from qba_gym.sizing import fitting
from qba_gym.sizing.logs import read_logs, with_settings
from qba_gym.traffic.traces.collecting import Options

pytestmark = pytest.mark.filterwarnings("ignore:th.* cannot determine", "ignore:the fit is poor")

LIMITS = {"token_budget": 2048, "max_running": 256}
TRUTH = {"base_time": 0.012, "time_per_token": 8e-5, "time_per_kv_token": 2e-7, "timing": "roofline"}
SERVER = {"server": "vllm", "kv_capacity": 100_000, "request_overhead": 0.015, **LIMITS, **TRUTH}
AS_MADE = {"timing": "knee"}  # the simulated logs in faults/
PRESET = "vllm-rtx4090-llama31-8b"


@pytest.fixture
def short_search(monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_EVALUATIONS", 4000)


def log_of(count, **workload):
    random = np.random.default_rng(count)
    lengths = {
        "prompt_tokens": random.integers(50, 1500, count),
        "response_tokens": random.integers(5, 60, count),
    }
    trace = pd.DataFrame({"arrival": random.exponential(1, count).cumsum(), **lengths})
    return qba_gym.simulate(FCFS(), engine=SERVER, workload={"trace": trace, **workload}).requests


def clients_of(log, given=None):
    return with_settings([read_logs(log, Options(None, None, None, None))], {"concurrency": given})[0].clients


def assert_within(errors, ttft, tpot, latency):
    limits = {"mean_ttft": ttft, "mean_tpot": tpot, "mean_latency": latency}
    assert {name: errors[name] for name, limit in limits.items() if abs(errors[name]) > limit} == {}


@pytest.mark.release
def test_three_closed_loops_predict_two_others(shared):
    logs = {clients: shared / f"vllm-runs/rtx5070ti/c{clients}.json" for clients in (1, 2, 4, 8, 16)}
    fit = qba_gym.calibrate([logs[1], logs[4], logs[16]], **LIMITS)
    for clients in (2, 8):
        errors = fit.check(logs[clients])
        assert errors.keys() == fit.errors.keys()
        assert_within(errors, ttft=0.2, tpot=0.05, latency=0.05)


@pytest.mark.release
def test_closed_loops_that_do_not_say_so_predict_two_others(shared):
    folder = shared / "vllm-runs/gb10"
    fit = qba_gym.calibrate([*sorted(folder.glob("*_c1.csv")), *sorted(folder.glob("*_c16.csv"))], **LIMITS)
    for name in ("short_answers_c4.csv", "long_answers_c8.csv"):
        assert_within(fit.check(folder / name), ttft=0.1, tpot=0.1, latency=0.1)


def test_an_overhead_is_not_charged_to_the_tokens(shared):
    fit = qba_gym.calibrate(shared / "faults/open_loop_20ms_overhead.csv", engine=AS_MADE, **LIMITS)
    assert (fit.engine.time_per_kv_token, fit.engine.request_overhead) == pytest.approx(
        (2.4e-7, 0.02), rel=0.05
    )


def test_a_cold_first_request_is_left_out(shared):
    fit = qba_gym.calibrate(shared / "faults/open_loop_cold_first_request.csv", engine=AS_MADE, **LIMITS)
    assert max(map(abs, fit.errors.values())) < 0.05


@pytest.mark.parametrize(
    ("workload", "given", "clients"),
    [
        ({"concurrency": 1}, None, 1),
        ({"concurrency": 6}, None, 6),
        ({"rate": 0.2}, None, None),
        ({"rate": 40}, None, None),
        ({"concurrency": 6}, 0, None),
        ({"rate": 2}, 3, 3),
    ],
)
def test_a_closed_loop_is_read_from_the_times_unless_it_is_given(workload, given, clients):
    assert clients_of(log_of(60, **workload), given) == clients


@pytest.mark.parametrize("clients", [1, 6])
def test_a_closed_loop_is_recognised_when_finishes_are_stamped_late(clients):
    log = log_of(60, concurrency=clients)
    late = log.assign(finish=log["finish"] + 0.001)
    assert clients_of(late) == clients


def test_the_command_fits_several_logs_checks_another_and_saves_what_it_covered(cli, short_search):
    for clients, count in ((1, 20), (8, 60), (3, 30)):
        log_of(count, concurrency=clients).to_csv(f"c{clients}.csv", index=False)
    limits = ["--token-budget", 2048, "--max-running", 256, "--kv-capacity", 100_000]
    done = cli("calibrate", "c1.csv", "c8.csv", "--check", "c3.csv", *limits, "--out", "s.toml", "--json")
    printed = json.loads(done.stdout)
    assert [log["clients"] for log in printed["logs"]] == [1, 8, 3]
    assert_within(printed["logs"][2]["errors"], ttft=0.05, tpot=0.02, latency=0.02)
    saved = resolve("s.toml").engine
    assert json.loads(saved.model_dump_json()) == printed["engine"]
    assert (saved.fit.batch_size, saved.fit.token_budget) == ((1, 8), 2048)
    assert (
        "once for each of the 2"
        in cli("calibrate", "c1.csv", "c8.csv", *limits, *["--concurrency", 1] * 3).stderr
    )


@pytest.mark.parametrize(
    ("change", "covered"),
    [
        ({"engine": {"token_budget": 256}}, "a token_budget of 2,048"),
        ({"workload": {"rate": 0.01}}, "batches of"),
        ({"workload": {"token_scale": 12}}, "prompts of"),
    ],
)
def test_a_run_well_outside_the_fit_says_so(shared, change, covered):
    workload = {"trace": shared / "vllm-runs/rtx4090_llama31_8b.jsonl", "requests": 100}
    with warnings.catch_warnings(action="error"):
        qba_gym.simulate(FCFS(), scenario=PRESET, workload=workload)
    with pytest.warns(OutsideFitWarning) as caught:
        qba_gym.simulate(FCFS(), scenario=resolve(PRESET, workload=workload), **change)
    assert any(covered in str(warning.message) for warning in caught)


def test_a_fit_is_forgotten_once_its_coefficients_are_replaced():
    assert resolve(PRESET, engine={"max_running": 64}).engine.fit == resolve(PRESET).engine.fit is not None
    assert resolve(PRESET, engine={"base_time": 0.5}).engine.fit is None


@pytest.mark.filterwarnings("ignore::qba_gym.engine.metrics.OutsideFitWarning")
@pytest.mark.parametrize("name", ["vllm-gb10", "vllm-rtx5070ti-qwen25-05b", "vllm-rtxpro6000x2-qwen3-32b"])
def test_a_preset_says_that_its_cache_is_assumed_until_one_is_given(name):
    with pytest.warns(UserWarning, match="is assumed to hold"):
        qba_gym.simulate(FCFS(), scenario=name, workload={"requests": 5})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is assumed")
        qba_gym.simulate(FCFS(), scenario=name, workload={"requests": 5}, engine={"kv_capacity": 50_000})


@pytest.mark.filterwarnings("ignore::qba_gym.engine.metrics.OutsideFitWarning")
def test_a_capacity_carries_the_fits_uncertainty():
    def capacity(fit):
        settings = {
            "workload": {"requests": 1000, "max_tokens": 600},
            "objective": {"slo": {"ttft": 3}},
            "engine": {"fit": fit},
        }
        return qba_gym.capacity(FCFS(), seeds=range(4), scenario=PRESET, **settings)

    certain, doubtful = capacity(None), capacity(resolve(PRESET).engine.fit)
    assert doubtful.rate == certain.rate
    assert doubtful.low < 0.98 * certain.low < certain.high < doubtful.high / 1.02
    assert (certain.interval_covers, doubtful.interval_covers) == (("traffic",), ("traffic", "calibration"))


@pytest.mark.filterwarnings("ignore::qba_gym.engine.metrics.OutsideFitWarning")
def test_a_budget_that_was_not_measured_widens_the_interval_but_not_that_of_a_gain():
    def capacity(*measured):
        fit = {"token_budget": 8192, "smaller_budgets": measured, "rivals": [TRUTH | {"time_per_pair": 0}]}
        settings = {"workload": {"requests": 5000}, "objective": {"slo": {"ttft": 1}}}
        return qba_gym.capacity(
            HRRN(), seeds=range(3), against=FCFS(), engine=SERVER | {"fit": fit}, **settings
        )

    near, exact = capacity(256), capacity(256, 2048)
    assert near.low < 0.95 * exact.low < exact.high < near.high / 1.05
    assert (near.gain_low, near.gain_high) == (exact.gain_low, exact.gain_high)


@pytest.mark.parametrize("workload", [{"rate": 8}, {"concurrency": 8}])
def test_unstreamed_requests_load_the_fit_but_give_it_no_first_token(short_search, workload):
    log = log_of(150, **workload)[["arrival", "prompt_tokens", "response_tokens", "first_token", "finish"]]
    is_streamed = log.index % 3 > 0
    log["first_token"] = log["first_token"].where(is_streamed, log["finish"])
    with pytest.warns(UserWarning, match="50 of 150 requests were not streamed"):
        fit = qba_gym.calibrate(log, holdout=0, **LIMITS)
    assert fit.measured["mean_ttft"] == pytest.approx(
        (log["first_token"] - log["arrival"])[is_streamed].mean()
    )
    assert fit.engine.time_per_token == pytest.approx(TRUTH["time_per_token"], rel=0.1)
    assert_within(fit.errors, ttft=0.1, tpot=0.03, latency=0.03)
    with pytest.raises(ValueError, match="measure again with streaming on"):
        qba_gym.calibrate(log[~is_streamed], **LIMITS)
