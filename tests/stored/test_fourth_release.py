"""What release 0.4 stored, which every later one must open."""

import shutil

import pytest
from conftest import ROOT

import qba_gym
from qba_gym.baselines import QBA

V4 = ROOT / "tests/fixtures/v4"
QBA_COST = 7.503991955739911


def test_an_agent_and_a_scenario_of_sessions_give_the_same_costs():
    assert qba_gym.simulate(qba_gym.agents.load(V4 / "run")).metrics["cost"] == pytest.approx(
        7.603738806639828
    )
    assert qba_gym.simulate(QBA(), scenario=V4 / "sessions.toml").metrics["cost"] == pytest.approx(QBA_COST)


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:the queue is nearly empty")
def test_a_run_resumes(tmp_path):
    folder = shutil.copytree(V4 / "run", tmp_path / "run")
    before = (folder / "checkpoint.safetensors").read_bytes()
    qba_gym.agents.train(V4 / "recipe.toml", out=folder, resume=True, scenario=V4 / "sessions.toml")
    assert (folder / "checkpoint.safetensors").read_bytes() != before


def test_a_sweep_resumes(tmp_path):
    shutil.copy(V4 / "sweep.csv.unfinished", tmp_path)
    settings = {"out": tmp_path / "sweep.csv", "scenario": V4 / "sessions.toml", "jobs": 1}
    table = qba_gym.sweep({"qba": QBA()}, {"policy.k": [2, 5]}, [42], **settings)
    assert table["cost"].tolist() == pytest.approx([7.445001907493376, QBA_COST])
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.csv"]


def test_a_recording_opens():
    trace = qba_gym.load_trace(V4 / "recording.jsonl", hash_ids=True)
    assert (len(trace), trace["prompt_tokens"].sum(), trace["response_tokens"].sum()) == (8, 412, 44)
    assert trace["hash_ids"].map(len).sum() == 22
