"""The second edition's settings, and what researchers bring: their own rules, references and metrics."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from scenarios import ONE_AT_A_TIME, random_vllm_scenario, trace_of

import qba_gym
from qba_gym.baselines import FCFS, HRRN, QBA, LeastWork, Priority
from qba_gym.baselines.names import BARS
from qba_gym.routers import LMetric
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source


def test_a_priority_that_sees_the_server_can_be_the_rule_that_fills_its_cache():
    def filling(waiting, now, server):
        scores = (waiting.wait + 0.5) / waiting.prompt_tokens
        fits = waiting.prompt_tokens + 1 <= server.kv_room
        fill = np.exp(2 * np.minimum(waiting.prompt_tokens / max(server.kv_room, 1), 1))
        return np.where(fits, scores * fill, (scores == scores.max()) * scores / 3)

    changed = 0
    for seed in range(40):
        scenario = random_vllm_scenario(seed)
        plain, rule = (LeastWork(0, 1, 1, 0.5, fit_weight=3, fill_weight=weight) for weight in (0, 2))
        own, compiled, other = (
            qba_gym.simulate(each, **scenario).metrics for each in (Priority(filling), rule, plain)
        )
        assert own == compiled
        changed += compiled != other
    assert changed > 5


def test_a_function_with_a_default_for_a_third_argument_keeps_it():
    seen = []
    qba_gym.simulate(
        Priority(lambda waiting, now, own=7: seen.append(own) or waiting.wait), workload={"requests": 5}
    )
    assert set(seen) == {7}


def test_the_bar_is_a_reference_where_it_is_known():
    env = gym.make("QBAAdmission-v0", scenario="paper-hard", workload={"requests": 50}, reference="bar")
    assert env._episodes.reference.baseline == BARS["paper-hard"]
    assert json.loads(env.spec.to_json())["kwargs"]["reference"] == "bar"
    with pytest.raises(ValueError, match=r"reference=qba_gym\.bar"):
        gym.make("QBAAdmission-v0", scenario="paper", reference="bar")


def slowest(requests):
    return (requests["start"] - requests["arrival"]).max()


def test_evaluate_and_sweep_take_a_metric_of_the_requests_after_the_warm_up(tmp_path):
    scenario = {"workload": {"requests": 200, "warmup": 150}, "seeds": [1, 2]}
    policies = {"qba": QBA(), "agent": qba_gym.agents.load("ppo-k")}
    table = qba_gym.evaluate(policies, metrics={"mine": slowest, "count": len}, **scenario)
    assert table["mine"].equals(table["max_wait"].rename("mine"))
    assert set(table["count"]) == {50}
    assert "mine" in set(qba_gym.compare(table, "qba")["metric"])
    swept = qba_gym.sweep(
        policies, metrics=slowest, out=tmp_path / "t.csv", jobs=1, progress=False, **scenario
    )
    assert swept["slowest"].tolist() == table["mine"].tolist()


def test_tune_minimises_a_metric_of_the_users_own():
    settings = {
        "grid": {"k": [1, 14]},
        "seeds": [1, 2],
        "jobs": 1,
        "progress": False,
        "workload": {"requests": 600},
    }

    def waited(requests):
        return (requests["start"] - requests["arrival"]).mean()

    own, known = (qba_gym.tune(QBA(), metric=metric, **settings) for metric in (waited, "mean_wait"))
    assert (own.best, own.score) == (known.best, pytest.approx(known.score, rel=1e-12))
    assert qba_gym.tune(QBA(), metric=lambda requests: -waited(requests), **settings).best != own.best


@pytest.mark.release
def test_score_tunes_the_bar_for_a_metric_of_the_users_own(tmp_path):
    workload = trace_of(*((at / 50, 20 + at % 7 * 40, 5) for at in range(100)))
    workload["trace"].to_csv(tmp_path / "log.csv")
    workload |= {"trace": tmp_path / "log.csv", "parts": (0.2, 0.4, 0.4), "requests": 20}
    resolve(workload=workload, engine=ONE_AT_A_TIME, predictor={"enabled": False}).save(
        tmp_path / "task.toml"
    )
    table = qba_gym.score({"hrrn": HRRN()}, tmp_path / "task.toml", metric=slowest, progress=False).set_index(
        "policy"
    )
    longest = qba_gym.evaluate(HRRN(), scenario=tmp_path / "task.toml")["max_wait"]
    assert table.loc["hrrn", ["cost", "max_wait"]].tolist() == pytest.approx([longest.mean(), longest.max()])
    assert table["cost"]["bar"] == table["cost"]["FCFS"] < table["cost"]["hrrn"]


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ({"cost": len}, "cannot be called 'cost'"),
        ([lambda _: 1, lambda _: 2], "cannot be called 'own_metric'"),
        ("max_wait", "a function of the requests' table"),
        (lambda requests: requests["start"], "must return one number for an episode, not Series"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(metrics, words):
    with pytest.raises(ValueError, match=words):
        qba_gym.evaluate(FCFS(), [1], metrics=metrics, workload={"requests": 5})


def test_score_warns_of_an_agent_from_another_scenario_and_leaves_out_a_router():
    policies = {"mine": qba_gym.agents.load(ROOT / "tests/fixtures/v2/run"), "router": LMetric()}
    with pytest.warns(UserWarning, match="mine|router") as caught:
        table = qba_gym.score(policies, "paper-hard", seeds=[42, 43], progress=False)
    assert "mine, on paper-hard, was trained on another scenario: workload.rate was (50, 70)" in str(
        caught[0].message
    )
    assert "router is left out of paper-hard" in str(caught[1].message)
    assert "router" not in set(table["policy"])


DRIFTING = trace_of(*((at, 50 if at < 300 else 400, 30) for at in range(600)))


def test_each_stretch_is_levelled_to_its_own_saturation():
    engine = {"server": "vllm"}
    arrival = (
        Source(resolve(workload=DRIFTING | {"load": 0.8, "load_every": 300}, engine=engine)).draw(1).arrival
    )
    for half, split in enumerate([(0, 0.5), (0.5, 1)]):
        alone = Source(resolve(workload=DRIFTING | {"split": split}, engine=engine))
        assert 1 / np.diff(arrival)[150 + 300 * half] == pytest.approx(0.8 * alone.saturation(1), rel=0.005)


def test_load_at_keeps_the_traffic_while_the_knobs_change():
    def span(budget, **workload):
        engine = {"server": "vllm", "token_budget": budget}
        return (
            Source(resolve(workload=DRIFTING | {"load": 0.8} | workload, engine=engine)).draw(1).arrival[-1]
        )

    assert span(256, load_at={"token_budget": 2048}) == span(2048) != span(256)


def test_a_command_shows_a_tasks_windows(cli, downloaded):
    windows = json.loads(cli("task", "code-v2", "--json").stdout)
    assert [sum(each["part"] == part for each in windows) for part in ("validation", "test")] == [4, 11]
    assert all(0.48 < each["load"] < 0.52 for each in windows)
    assert sum(each["share"] for each in windows) == pytest.approx(2)


def test_a_lower_value_of_a_negative_metric_is_a_negative_change():
    table = pd.DataFrame({"policy": [*"aaabbb"], "seed": [0, 1, 2] * 2, "mine": [-2, -2, -2, -3, -2.9, -3.1]})
    change = qba_gym.compare(table, "a").iloc[1]
    assert change["change_low"] < change["change"] == pytest.approx(-0.5)
