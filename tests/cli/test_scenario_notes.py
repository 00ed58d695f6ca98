"""Every command says what it ran."""

import json
import shutil

import pandas as pd
import pytest
from conftest import ROOT

from qba_gym import reproduction
from qba_gym.baselines import HRRN
from qba_gym.experiments.differences import describe
from qba_gym.scenario import Engine, resolve

QUICK = ["--requests", "20", "--seeds", "1"]


def test_the_description_names_the_server_the_traffic_and_the_predictor():
    assert describe([resolve()]).splitlines() == [
        "server: the paper's",
        "traffic: generated, rate=32, requests=5000",
        "predictor: the true classes",
    ]
    scenario = resolve(
        "vllm-rtx4090-llama31-8b",
        engine={"max_running": 64},
        workload={"trace": "azure2023-conv", "rate": 2},
        predictor={"log_error": 0.5},
        objective={"slo": {"ttft": 2}},
    )
    assert describe([scenario]).splitlines() == [
        "server: vllm-rtx4090-llama31-8b, max_running=64",
        "traffic: trace=azure2023-conv, rate=2, shared_prefix=16",
        "predictor: log_error=0.5, long_by=size",
        "objective: slo.ttft=2",
    ]


def test_a_server_is_not_named_after_a_preset_that_it_only_resembles():
    def server(*scenario, **engine):
        return describe([resolve(*scenario, engine=engine)]).splitlines()[0]

    assert server("chat-v2") == "server: chat-v2"
    assert server("vllm-gb10", max_wait=60) == "server: vllm-gb10, max_wait=60"
    assert server("chat-v2", max_wait=60).startswith("server: vllm-rtx4090-llama31-8b, ")  # its timing
    assert server("chat-v2", base_time=0.005).startswith("server: vLLM's, ")


def test_a_new_setting_is_described_too():
    class Later(Engine):
        lanes: int = 1

    assert "lanes=2" in describe([resolve().model_copy(update={"engine": Later(lanes=2)})])


@pytest.mark.parametrize(
    ("command", "rate"),
    [
        ("evaluate qba", "32"),
        ("tune --grid k=1,2 --jobs 1", "32"),
        ("sweep qba --grid workload.rate=20,30 --jobs 1", "varied"),
        ("capacity qba --slo ttft=1", "varied"),
    ],
)
def test_a_command_says_its_scenario_apart_from_its_json(cli, command, rate):
    done = cli(*command.split(), *QUICK, "--engine", "jitter=0.1", "--json")
    assert f"server: the paper's, jitter=0.1\ntraffic: generated, rate={rate}, requests=20\n" in done.stderr
    assert json.loads(done.stdout)


def write_log(rows):
    lengths = {"prompt_tokens": [10 + row % 7 for row in range(rows)], "response_tokens": 9}
    pd.DataFrame({"arrival": [row / 10 for row in range(rows)], **lengths}).to_csv("log.csv", index=False)


@pytest.mark.parametrize(
    ("arguments", "where"),
    [
        ("--trace log.csv", "one episode"),
        ("--trace log.csv --requests 20", "3 episodes, from seeds 1000-1099"),
        ("--requests 20", "seeds 1000-1099"),
    ],
)
def test_tune_says_how_many_episodes_it_ran(cli, arguments, where):
    write_log(120)
    printed = cli("tune", "--grid", "k=1,2", "--jobs", "1", *arguments.split()).stdout
    assert f"of 2 settings, on {where}: qba:" in " ".join(printed.split())


def test_score_says_how_it_cut_a_trace_and_what_the_longest_wait_is(cli, tmp_path, monkeypatch):
    write_log(120)
    resolve(workload={"trace": "log.csv"}).save("own.toml")
    monkeypatch.setattr("qba_gym.experiments.scoring.bar_of", lambda *_: HRRN())
    done = cli("score", "--task", "own.toml", "--seeds", "42", "--out", "s.md")
    assert "parts=(0.3, 0.2, 0.5)" in done.stderr
    for note in (" ".join(done.stdout.split()), (tmp_path / "s.md").read_text()):
        assert "The longest wait is the worst of all episodes." in note
        assert "own.toml is cut into 30% for training, 20% for validation and 50% for testing." in note


def test_a_resumed_run_says_the_scenario_that_it_began_with(cli, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/v2/run", tmp_path / "run")
    assert "traffic: generated, rate=(50, 70)" in cli("train", "--out", "run", "--resume").stderr


@pytest.mark.parametrize(
    ("command", "difference"),
    [
        ("evaluate fixed --rate 32 --objective slo.ttft=1", None),
        ("evaluate ranged --rate 60", None),
        ("evaluate ranged --rate 80", "workload.rate was (50, 70), and is 80"),
        ("evaluate fixed --engine kv_overflow=preempt", "engine.kv_overflow was count, and is preempt"),
        ("sweep fixed --jobs 1 --grid workload.rate=32,40", "workload.rate was 32, and is 40"),
    ],
)
def test_an_agent_that_is_scored_on_another_scenario_brings_a_warning(cli, command, difference):
    shutil.copytree(ROOT / "tests/fixtures/v3/k-agent", "fixed")
    shutil.copytree(ROOT / "tests/fixtures/v2/run", "ranged")
    warned = [line for line in cli(*command.split(), *QUICK).stderr.splitlines() if "trained on" in line]
    assert [line.split("scenario: ")[1] for line in warned] == ([difference] if difference else [])


def test_an_agent_with_a_rules_name_joins_the_papers_curves(cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "qba_gym/agents/shipped/ppo-k", tmp_path / "runs/PSF")
    monkeypatch.setattr(reproduction, "AXES", {"workload.rate": [32]})
    monkeypatch.setattr(reproduction, "formula_waits", lambda: pd.DataFrame({"rate": [32]}))
    monkeypatch.setattr(reproduction, "_figure_writes", lambda *_: ())
    done = cli(
        "paper",
        "--out",
        "p",
        "--trace",
        "none",
        "--agent",
        "runs/PSF",
        "--agent",
        "qba",
        "--jobs",
        "1",
        *QUICK,
    )
    assert "server: the paper's" in done.stderr
    assert pd.read_csv("p/curves.csv")["policy"].unique().tolist() == [
        "FCFS",
        "PSF",
        "AA",
        "QBA",
        "agent PSF",
    ]
