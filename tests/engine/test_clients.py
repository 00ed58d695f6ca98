"""Time-outs, closed loops and rejection, and the settings that bound what a scheduler does."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Oracle
from scenarios import play, scenarios, trace_of

import qba_gym
from qba_gym.baselines import FCFS, PSF, QBA, Deadline, Priority, ShortestPrompt
from qba_gym.scenario import Engine

SERVERS = [{}, {"server": "vllm"}]
TIMES = ["start", "first_token", "finish"]


@pytest.mark.filterwarnings("ignore:objective.tail_power has no effect")
@settings(max_examples=150)
@given(scenarios(), st.sampled_from([0.01, 0.05, 0.3]), st.sampled_from(["wait", "ttft", "latency", "slo"]))
def test_time_outs_follow_the_oracle_and_are_charged(scenario, timeout, measure):
    scenario["engine"]["aging_reference"] = "history"
    oracle = Oracle(scenario["workload"]["trace"], Engine(**scenario["engine"]), timeout=timeout).run(
        "QBA", 2
    )
    scenario["workload"]["timeout"] = timeout
    scenario["objective"] |= {"measure": measure, "slo": {"ttft": 0.02}}
    run = qba_gym.simulate(QBA(2), **scenario)
    finishes = [r.finish if (r.finish or np.inf) <= r.arrival + timeout else np.nan for r in oracle.requests]
    np.testing.assert_array_equal(run.requests["finish"], finishes)
    np.testing.assert_array_equal(run.requests["start"], np.array([r.start for r in oracle.requests], float))
    assert (run.requests["outcome"] == "timed_out").tolist() == np.isnan(finishes).tolist()
    assert run.metrics["timeouts"] == np.isnan(finishes).sum()
    total, metrics, _ = play(gym.make("QBAServing-v0", controls=["k"], **scenario), lambda _: 1)
    assert metrics == run.metrics
    assert total == pytest.approx(-metrics["cost"] * len(finishes), rel=1e-8, abs=1e-12)


@pytest.mark.parametrize("engine", SERVERS)
def test_a_dropped_request_costs_more_than_a_served_one_and_misses_the_slo(engine):
    workload = trace_of((0, 10, 4000), (0.25, 10, 5), (0.25, 5000, 5000)) | {
        "long_tokens": 10**4,
        "timeout": 1,
    }
    engine = engine | {"max_running": 1, "max_model_len": 5000, "token_budget": 8}
    run = qba_gym.simulate(
        FCFS(), scenario="paper", workload=workload, engine=engine, objective={"slo": {"latency": 99}}
    )
    assert run.requests["outcome"].tolist() == ["timed_out", "finished", "rejected"]
    counted = {name: run.metrics[name] for name in ("timeouts", "rejections", "slo_attainment")}
    assert counted == {"timeouts": 1, "rejections": 1, "slo_attainment": 1 / 3}
    wait = run.requests["start"][1] - 0.25
    assert wait == pytest.approx(0.75, abs=0.01), "the time-out makes room at once"
    assert run.metrics["cost"] == pytest.approx((2 * (2 + 0.5 * 2**2) + wait + 0.5 * wait**2) / 3)
    assert "dropped" in [text.get_text() for text in run.plot_timeline().legends[0].get_texts()]


@pytest.mark.parametrize("engine", SERVERS)
def test_each_client_of_a_closed_loop_sends_when_its_last_request_ends(engine):
    requests = qba_gym.simulate(QBA(), engine=engine, workload={"requests": 60, "concurrency": 7}).requests
    assert requests["arrival"].tolist() == [0] * 7 + sorted(requests["finish"])[:53]
    with pytest.raises(ValueError, match="sets its own rate"):
        qba_gym.simulate(QBA(), workload={"concurrency": 7, "rate": 3})


def test_tables_count_dropped_requests(cli):
    done = cli(
        "evaluate",
        "fcfs",
        "--seeds",
        "1,2",
        "--requests",
        200,
        "--workload",
        "timeout=1",
        "--engine",
        "max_model_len=900",
    )
    assert done.returncode == 0, done.stderr
    assert {"time-", "outs", "rejected"} <= set(done.stdout.split())


@settings(max_examples=60)
@given(scenarios(), st.sampled_from([0.005, 0.05]))
def test_max_wait_sends_overdue_requests_first_under_any_policy(scenario, max_wait):
    oracle = Oracle(scenario["workload"]["trace"], Engine(**scenario["engine"]))
    oracle.run(lambda request, now: 0 if now - request.arrival >= max_wait else -request.prompt)
    scenario["engine"] |= {"max_wait": max_wait, "aging_reference": "history"}
    for policy in (ShortestPrompt(), Priority(lambda waiting, now: -waiting.prompt_tokens)):
        assert qba_gym.simulate(policy, **scenario).requests["start"].tolist() == [
            r.start for r in oracle.requests
        ]


def test_a_window_bounds_the_history_of_waits():
    trace = qba_gym.simulate(QBA(), workload={"requests": 300, "rate": 45}).requests.iloc[:, :5]
    trace["arrival"] -= trace["arrival"][0]
    oracle = Oracle(trace, Engine(aging_window=20, kv_overflow="count")).run("QBA")
    windowed, whole = (
        qba_gym.simulate(QBA(), scenario="paper", workload={"trace": trace}, engine={"aging_window": window})
        .requests["start"]
        .tolist()
        for window in (20, None)
    )
    assert windowed == [request.start for request in oracle.requests] != whole


@pytest.mark.filterwarnings("ignore:PSF is the same as FCFS")
def test_without_a_predictor_every_request_looks_short():
    scenario = {"workload": {"requests": 200, "rate": 60}, "predictor": {"enabled": False}}
    psf, fcfs = (qba_gym.simulate(rule, **scenario).requests for rule in (PSF(), FCFS()))
    assert psf.equals(fcfs)
    assert psf["true_long"].any()
    assert not psf["predicted_long"].any()


def test_deadline_needs_a_limit_and_then_meets_it_more_often():
    with pytest.raises(ValueError, match=r"objective\.slo\.ttft"):
        qba_gym.simulate(Deadline())
    scenario = {"workload": {"requests": 1000, "rate": 45}, "objective": {"slo": {"ttft": 1}}}
    deadline, fcfs = (
        qba_gym.simulate(rule, **scenario).metrics["slo_attainment"] for rule in (Deadline(), FCFS())
    )
    assert deadline > 2 * fcfs


def test_time_outs_do_not_raise_the_rate_at_which_a_server_saturates():
    patient, impatient = (
        qba_gym.capacity(
            FCFS(), seeds=[1], workload={"requests": 200, "timeout": timeout}, objective={"slo": {"ttft": 1}}
        )
        for timeout in (None, 2)
    )
    assert impatient.saturation == patient.saturation
