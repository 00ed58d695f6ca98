"""What the second release stored, which every later one must open."""

import importlib
import json
import pickle
import shutil
import sys

import gymnasium as gym
import pandas as pd
import pytest
from conftest import ROOT
from gymnasium.envs.registration import EnvSpec

import qba_gym
from qba_gym.baselines import QBA, Deadline, LeastWork, Priority
from qba_gym.scenario import resolve

V2 = ROOT / "tests/fixtures/v2"
pytestmark = pytest.mark.filterwarnings("ignore::qba_gym.engine.metrics.OutsideFitWarning")


def test_a_calibrated_scenario_and_a_picking_agent_open():
    scenario = resolve(V2 / "calibrated.toml")
    costs = [
        qba_gym.simulate(policy, scenario=scenario).metrics["cost"]
        for policy in (qba_gym.agents.load(V2 / "picking-run"), QBA())
    ]
    assert costs == pytest.approx([23.352837376504816, 24.70844580931711])
    assert scenario.engine.fit.undetermined == ("knee_tokens",)
    assert len(scenario.engine.fit.rivals) == 12


@pytest.mark.filterwarnings("ignore:the SLO is reported but not optimised")
def test_a_recipe_of_several_scenarios_resumes_its_run(tmp_path):
    folder = shutil.copytree(V2 / "picking-run", tmp_path / "run")
    before = (folder / "checkpoint.safetensors").read_bytes()
    qba_gym.agents.train(V2 / "picking-recipe.toml", out=folder, resume=True)
    assert (folder / "checkpoint.safetensors").read_bytes() != before


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the journal holds a hash of 3.11's bytecode")
def test_a_sweep_of_a_users_own_rule_resumes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(V2)
    shutil.copy(V2 / "sweep.parquet.unfinished", tmp_path)
    policies = {
        "own": Priority(importlib.import_module("own_rule").score),
        "least-work": LeastWork(fit_weight=2),
        "deadline": Deadline(urgency=2),
        **{name: qba_gym.agents.load(V2 / name) for name in ("picking-run", "stock-agent")},
    }
    grid, out = {"workload.rate": [100, 150]}, tmp_path / "sweep.parquet"
    table = qba_gym.sweep(policies, grid, range(2), out=out, jobs=1, scenario=V2 / "calibrated.toml")
    pd.testing.assert_frame_equal(table, pd.read_parquet(V2 / "sweep.parquet"))


def test_a_pickled_summary_opens():
    episodes = pd.read_parquet(V2 / "sweep.parquet")[["policy", "seed", "workload.rate", "cost"]]
    stored = pickle.loads((V2 / "summary.pickle").read_bytes())
    pd.testing.assert_frame_equal(stored, qba_gym.compare(episodes, "own").drop(columns="worst"))


@pytest.mark.parametrize(("kind", "make"), [("single", gym.make), ("vector", gym.make_vec)])
def test_env_specs_open(kind, make):
    for stored in json.loads((V2 / "specs.json").read_text())[kind]:
        env = make(EnvSpec.from_json(json.dumps(stored)))
        env.reset(seed=0)
        assert env.unwrapped.scenario.workload.requests == 40
        assert json.loads(env.spec.to_json()) == stored
