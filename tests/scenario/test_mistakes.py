"""A setting in the wrong unit is refused, and one without effect gets a warning."""

import json
import shutil

import pytest
from conftest import ROOT

import qba_gym
from qba_gym.baselines import FCFS
from qba_gym.routers import LeastLoaded
from qba_gym.scenario import resolve

FEW = {"requests": 100}
BY_PRIORITY = {"server": "vllm", "base_time": 0.003, "scheduling_policy": "priority"}


@pytest.mark.parametrize(
    ("policy", "settings", "words"),
    [
        (LeastLoaded(), {}, "a router has no effect with one replica"),
        (FCFS(), {"fleet": {"router": "least-loaded"}}, "a router has no effect with one replica"),
        (FCFS(), {"engine": BY_PRIORITY}, "scheduling_policy has no effect, since all requests have one"),
        (FCFS(), {"workload": FEW | {"load_every": 50}}, "load_every has no effect without workload.load"),
        (FCFS(), {"workload": FEW | {"rate": 5, "load_at": {"token_budget": 64}}}, "load_at has no effect"),
    ],
)
def test_a_setting_without_effect_is_named(policy, settings, words):
    with pytest.warns(UserWarning, match=words):
        qba_gym.simulate(policy, **{"workload": FEW} | settings)
    with pytest.warns(UserWarning, match=words):
        qba_gym.evaluate(policy, [0], **{"workload": FEW} | settings)


def test_a_rate_replaces_a_load_together_with_its_settings():
    levelled = resolve(workload=FEW | {"load": 0.9, "load_every": 50})
    run, plain = (
        qba_gym.simulate(FCFS(), scenario=each, workload=FEW | {"rate": 5}) for each in (levelled, None)
    )
    assert run.metrics == plain.metrics


@pytest.mark.parametrize("load", [95, 10, (0.8, 95)])
def test_a_load_in_percent_is_refused(load):
    with pytest.raises(ValueError, match=r"load.* is a share of what the server can sustain.*% is 0\."):
        resolve(workload={"load": load})


@pytest.mark.parametrize("load", [12, [12, 12]])
def test_an_old_agent_keeps_such_a_load(tmp_path, load):
    folder = shutil.copytree(ROOT / "tests/fixtures/v3/picking-run", tmp_path / "run")
    description = json.loads((folder / "agent.json").read_text())
    description["scenario"]["workload"] |= {"rate": "none", "load": load}
    (folder / "agent.json").write_text(json.dumps(description))
    agent = qba_gym.agents.load(folder)
    own = qba_gym.simulate(agent).requests["arrival"]
    usual = qba_gym.simulate(agent, workload={"load": 1, "schedule": None}).requests["arrival"]
    assert own.tolist() == pytest.approx((usual / 12).tolist())
