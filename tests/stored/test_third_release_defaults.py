"""Files that the third release wrote under its own defaults, presets and shipped agents.

Each goes on with the settings that it began with, whatever those defaults are today.
"""

import json
import shutil

import pandas as pd
import pytest
from conftest import ROOT

import qba_gym
from qba_gym.agents.store import trained_on
from qba_gym.baselines import FCFS, QBA

V3 = ROOT / "tests/fixtures/v3"
pytestmark = pytest.mark.filterwarnings(
    "ignore::qba_gym.engine.metrics.OutsideFitWarning", "ignore:azure2023-conv.* requests clipped"
)

FINISHES = {
    # qba-gym estimate --gpu h100 --model config.json --out estimated.toml, for a model shaped like Llama 8B
    "estimated": [9.861566, 11.751939, 9.683341],
    # qba-gym calibrate log.csv --token-budget 2048 --kv-capacity 200000 --out calibrated.toml,
    # on a simulated log of 200 requests
    "calibrated": [30.197194, 33.566643, 29.664463],
}

# Each agent's cost on the scenario that it stored, and on the paper's. The runs' calls are in their tests.
COSTS = {
    # train(out=..., steps=163_840)
    "k-agent": [11.695321560597774, 11.695321560597774],
    # train("bounded-picking-recipe.toml", out=...)
    "bounded-picking-agent": [1.259457696740255, 6.170800010562676],
    # save(PPO("MlpPolicy", env, n_steps=128, seed=0, policy_kwargs={"net_arch": [4]}).learn(256), ...), in
    # gym.make("QBAServing-v0", scenario="vllm-rtx4090-llama31-8b", workload={"requests": 200})
    "stock-serving-agent": [132.7240246703798, 21.531343783083713],
    # The same, in gym.make("QBAAdmission-v0")
    "stock-picking-agent": [12.41008466641751, 12.41008466641751],
    "command-run": [12.965345461891262, 12.965345461891262],
    "trace-run": [2.400873761271103, 14.04706954777345],
    "chat-run": [0.3289402505570532, 12.751702222413623],
}

# The arguments of `qba-gym sweep`. Each journal holds the first of two tasks.
SWEEPS = {
    "rules": "--requests 200 --grid workload.rate=32,40 --seeds 42",
    "chat": "fcfs qba --scenario chat --requests 100 --grid workload.rate=6,8 --seeds 42-43",
    "other-trace": (
        "fcfs qba --scenario chat-v2 --trace azure2023-code --grid engine.token_budget=384,512 --seeds 42-43"
    ),
    "tuned": "qba:tuned --requests 200 --rate 40 --grid engine.token_budget=512,1024 --seeds 42-43",
}
SWEEPS_OF_REPLACED_AGENTS = {
    "ppo-k": "ppo-k qba --requests 200 --grid workload.rate=32,40 --seeds 42-43",
    "ppo-robust": "ppo-robust --requests 200 --grid workload.rate=32,40 --seeds 42-43",
    "rollout-vllm": "rollout-vllm --requests 200 --grid workload.rate=32,40 --seeds 42-43",
}


@pytest.mark.filterwarnings("ignore:this server is an estimate")
@pytest.mark.parametrize("name", FINISHES)
def test_a_saved_server_gives_the_same_times(name):
    trace = pd.DataFrame(
        {"arrival": [0, 0.1, 0.2], "prompt_tokens": [130_000, 50, 2000], "response_tokens": [20, 300, 5]}
    )
    run = qba_gym.simulate(FCFS(), scenario=V3 / f"{name}.toml", workload={"trace": trace})
    assert run.requests["finish"].tolist() == pytest.approx(FINISHES[name])


@pytest.mark.parametrize("name", COSTS)
def test_an_agent_gives_the_same_costs(name, request):
    if name in ("trace-run", "chat-run"):
        request.getfixturevalue("downloaded")
    agent, own = qba_gym.agents.load(V3 / name), trained_on(V3 / name)
    assert own is not None
    costs = [qba_gym.simulate(agent, scenario=scenario).metrics["cost"] for scenario in (own, "paper")]
    assert costs == pytest.approx(COSTS[name])


def assert_went_on(folder):
    began = V3 / folder.name
    assert (folder / "checkpoint.safetensors").read_bytes() != (began / "checkpoint.safetensors").read_bytes()
    assert trained_on(folder) == trained_on(began) is not None


@pytest.mark.release
@pytest.mark.parametrize("original", [["--steps", 32_768], []], ids=["as begun", "by its folder"])
def test_a_run_of_the_commands_default_recipe_resumes(cli, tmp_path, original):
    """It was stopped after its first checkpoint."""
    folder = shutil.copytree(V3 / "command-run", tmp_path / "command-run")
    result = cli("train", *original, "--out", folder, "--resume")
    assert result.returncode == 0, result.stderr
    assert_went_on(folder)


@pytest.mark.release
def test_a_run_that_started_from_a_withdrawn_agent_resumes(tmp_path):
    folder = shutil.copytree(V3 / "command-run", tmp_path / "command-run")
    settings = json.loads((folder / "run.json").read_text())
    settings["recipe"] |= {"start_from": "ppo-k-vllm", "start_from_reference": False}
    (folder / "run.json").write_text(json.dumps(settings))
    qba_gym.agents.train(out=folder, resume=True)
    assert_went_on(folder)


@pytest.mark.release
@pytest.mark.parametrize("as_begun", [True, False], ids=["as begun", "by its folder"])
@pytest.mark.parametrize(
    ("name", "original"),
    [
        # No recipe, server or parts. It was stopped after its first checkpoint.
        (
            "trace-run",
            {"steps": 32_768, "workload": {"trace": "azure2023-conv", "requests": 100, "rate": 40}},
        ),
        # The recipe names the preset `chat`. It was stopped after 1,536 of 2,048 steps.
        ("chat-run", {"recipe": V3 / "chat-recipe.toml"}),
    ],
    ids=["trace-run", "chat-run"],
)
def test_a_run_on_a_trace_resumes(downloaded, tmp_path, name, original, as_begun):
    folder = shutil.copytree(V3 / name, tmp_path / name)
    qba_gym.agents.train(out=folder, resume=True, **original if as_begun else {})
    assert_went_on(folder)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.release] * (name == "tuned")) for name in SWEEPS]
)
def test_a_sweep_of_the_command_resumes(cli, tmp_path, name, request):
    if "--scenario chat" in SWEEPS[name]:
        request.getfixturevalue("downloaded")
    out = f"{name}-sweep.csv"
    shutil.copy(V3 / f"{out}.unfinished", tmp_path)
    result = cli("sweep", *SWEEPS[name].split(), "--jobs", 1, "--out", out)
    assert result.returncode == 0, result.stderr
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / out), pd.read_csv(V3 / out))
    assert not (tmp_path / f"{out}.unfinished").exists()


@pytest.mark.parametrize("name", SWEEPS_OF_REPLACED_AGENTS)
def test_a_sweep_of_a_replaced_agent_says_so_and_gives_its_finished_rows(cli, tmp_path, name):
    out, kept = f"{name}-sweep.csv", tmp_path / f"{name}-sweep-finished.csv"
    journal = shutil.copy(V3 / f"{out}.unfinished", tmp_path / f"{out}.unfinished")
    arguments = ("sweep", *SWEEPS_OF_REPLACED_AGENTS[name].split(), "--jobs", 1, "--out", out)
    result = cli(*arguments)
    assert result.returncode == 1
    assert f"began with {name} of an earlier release, which this one has changed" in result.stderr
    assert f"Its finished rows are in {kept.name}" in result.stderr
    pd.testing.assert_frame_equal(pd.read_csv(kept), pd.read_csv(V3 / out).query("`workload.rate` == 32"))
    assert journal.read_bytes() == (V3 / journal.name).read_bytes()
    assert not (tmp_path / out).exists()

    kept.write_text("mine")
    assert f"{kept.name}, which exists already" in cli(*arguments).stderr
    assert kept.read_text() == "mine"


def test_a_sweep_of_a_trace_with_no_server_resumes(downloaded, tmp_path):
    """The journal holds the first of eight tasks."""
    out, workload = tmp_path / "trace-sweep.parquet", {"trace": "azure2023-conv", "requests": 50}
    shutil.copy(V3 / f"{out.name}.unfinished", tmp_path)
    table = qba_gym.sweep(QBA(), {"workload.rate": [5, 8]}, out=out, jobs=1, workload=workload)
    assert table.pop("oracle").all()  # it ran on the true classes
    pd.testing.assert_frame_equal(table, pd.read_parquet(V3 / out.name))
    assert not (tmp_path / f"{out.name}.unfinished").exists()


def test_a_recording_of_clients_that_gave_up_opens():
    """The plug-in wrote it in vLLM's scheduler under {"policy": "qba"}, for clients that gave no hints.

    Of 20 requests, 8 finished, 4 gave up after their first token, and the last 8 before it.
    """
    with pytest.warns(UserWarning, match="12 of 20 requests were given up"):
        trace = qba_gym.load_trace(V3 / "gave-up.jsonl")
    assert (len(trace), trace["prompt_tokens"].sum()) == (20, 1310)
    assert trace["response_tokens"][:8].tolist() == [3, 8, 13, 4, 9, 14, 5, 10]
    assert trace["response_tokens"].min() > 0
