"""The shipped agents, and loading a saved one."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

import qba_gym
from qba_gym.agents.store import FORMAT_VERSION
from qba_gym.agents.training.recipe import read_recipe
from qba_gym.baselines import FCFS, QBA
from qba_gym.routers import RoundRobin
from qba_gym.scenario import resolve

CONTESTS = {
    "ppo-k-size": ("long-context-v2", FCFS(), 12),
    "ppo-k-sessions": ("sessions-shifting", QBA(), 15),
    "router-vllm": ("fleet-v2", RoundRobin(), 10),
}


@pytest.mark.parametrize("path", sorted((ROOT / "agents").glob("*.toml")), ids=lambda path: path.stem)
def test_each_shipped_agent_follows_its_recipe_and_beats_a_simple_rule(path, request):
    recipe, _ = read_recipe(path, {}, {})
    shipped = ROOT / "qba_gym/agents/shipped" / path.stem
    assert sum(file.stat().st_size for file in shipped.iterdir()) < 1e6
    agent = qba_gym.agents.load(path.stem)
    assert (agent.env_id, agent.env_kwargs) == (recipe.env_id, recipe.env)
    scenario, rule, episodes = CONTESTS.get(path.stem, ("paper-hard", QBA(), 20))
    if resolve(scenario).workload.trace:
        request.getfixturevalue("downloaded")
    table = qba_gym.evaluate({"agent": agent, "rule": rule}, range(42, 42 + episodes), scenario=scenario)
    assert qba_gym.compare(table, "rule").iloc[0]["difference_high"] < 0


def test_acting_needs_no_torch():
    code = (
        "import sys, qba_gym; qba_gym.simulate(qba_gym.agents.load('ppo-k')); assert 'torch' not in "
        "sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def edit_description(folder, **changes):
    (folder / "agent.json").write_text(json.dumps(json.loads((folder / "agent.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_description(folder, format_version=FORMAT_VERSION + 1), "upgrade qba-gym"),
        (lambda folder: edit_description(folder, env_kwargs={}), "do not fit"),
        (lambda folder: edit_description(folder, weights_sha256="../x"), "damaged"),
        (lambda folder: (folder / "agent.json").write_text('{"format_ver'), "damaged"),
        (lambda folder: (folder / "agent.json").write_text("{}"), "lacks 'weights_sha256'"),
        (lambda folder: (folder / "agent.json").unlink(), "has no agent.json"),
        (lambda folder: next(folder.glob("weights*")).write_bytes(b"\x80\x04N."), "checksum"),
        (lambda folder: next(folder.glob("weights*")).unlink(), "damaged"),
        (shutil.rmtree, "unknown agent"),
    ],
)
def test_a_damaged_or_newer_agent_is_refused(tmp_path, damage, message):
    folder = shutil.copytree(ROOT / "qba_gym/agents/shipped/ppo-k", tmp_path / "agent")
    damage(folder)
    with pytest.raises(ValueError, match=message):
        qba_gym.agents.load(folder)
