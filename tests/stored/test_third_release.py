"""What the third release computed and stored, which every later one must repeat and open."""

import shutil

import pytest
from conftest import ROOT

import qba_gym
from qba_gym.baselines import QBA

V3 = ROOT / "tests/fixtures/v3"


@pytest.mark.parametrize(
    ("name", "costs"),
    [
        ("picking", [0.7617223221369549, 0.8464953989815308]),
        ("routing", [0.009584292431657326, 0.007980454811553865]),
    ],
)
def test_an_agent_and_a_rule_give_the_same_costs_on_its_stored_scenario(name, costs):
    table = qba_gym.evaluate({"agent": qba_gym.agents.load(V3 / f"{name}-run"), "qba": QBA()}, [42])
    assert table["cost"].tolist() == pytest.approx(costs)


@pytest.mark.parametrize(
    ("name", "timing", "cost"),
    [("picking", {}, 0.8464953989815308), ("routing", {"base_time": 0.003}, 0.007980454811553865)],
)
def test_a_scenario_gives_the_same_cost(name, timing, cost):
    """The routing file names no timing, and then had the paper's."""
    run = qba_gym.simulate(QBA(), scenario=V3 / f"{name}.toml", engine=timing)
    assert run.metrics["cost"] == pytest.approx(cost)


@pytest.mark.release
@pytest.mark.parametrize("name", ["picking", "routing"])
def test_a_run_of_imitation_resumes(tmp_path, name):
    folder = shutil.copytree(V3 / f"{name}-run", tmp_path / "run")
    before = (folder / "checkpoint.safetensors").read_bytes()
    qba_gym.agents.train(V3 / f"{name}-recipe.toml", out=folder, resume=True, scenario=V3 / f"{name}.toml")
    assert (folder / "checkpoint.safetensors").read_bytes() != before


def test_a_recording_opens():
    trace = qba_gym.load_trace(V3 / "recording.jsonl", hash_ids=True)
    assert (len(trace), trace["prompt_tokens"].sum(), trace["response_tokens"].sum()) == (12, 702, 75)
    assert trace["hash_ids"].map(len).sum() == 37
