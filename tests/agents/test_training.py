import json
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import safetensors.numpy
import stable_baselines3
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qba_gym
from qba_gym.agents.training import ppo
from qba_gym.agents.training.paired import HindsightVecEnv
from qba_gym.agents.training.policy import Networks
from qba_gym.agents.training.recipe import read_recipe
from qba_gym.agents.training.variants import _server_like
from qba_gym.baselines import QBA
from qba_gym.scenario import resolve

TINY = """
steps = 2048
validations = 4
validation_episodes = 4
[workload]
requests = 150
rate = 60
[ppo]
envs = 8
rollout_steps = 16
batch_size = 64
"""
SMALL = {"workload": {"requests": 150, "rate": 60}}
# The command, which waits at a checkpoint to be told which signal to take.
PAUSED_AT_A_CHECKPOINT = """
import signal
from qba_gym.agents.training import learner
from qba_gym.cli import main

def write_checkpoint(folder, policy, progress, write=learner.write_checkpoint):
    write(folder, policy, progress)
    if progress.steps >= 8192:
        signal.raise_signal(int(input("paused\\n")))

learner.write_checkpoint = write_checkpoint
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY)
    return tmp_path / "tiny.toml"


def progress_of(folder):
    with safetensors.safe_open(folder / "checkpoint.safetensors", "np") as file:
        return json.loads(file.metadata()["run"])["progress"]


@pytest.mark.parametrize("reward", ["twin", "fork"])
@pytest.mark.parametrize("env_id", ["QBAServing-v0", "QBAAdmission-v0"])
def test_training_keeps_the_best_validated_checkpoint_and_logs_it(recipe, tmp_path, env_id, reward):
    recipe.write_text(f'env_id = "{env_id}"\nreward = "{reward}"\n{TINY}')
    agent = qba_gym.agents.train(recipe, out=tmp_path / "run", seed=3)
    saved = json.loads((tmp_path / "run/agent.json").read_text())
    assert (saved["format_version"], saved["env_id"], saved["seed"]) == (4, env_id, 3)
    assert saved["scenario"]["workload"]["rate"] == 60
    assert saved["versions"]["torch"] == torch.__version__

    logs = {
        name: EventAccumulator(str(tmp_path / "run/tensorboard" / name)).Reload() for name in ("agent", "QBA")
    }
    costs = {name: [event.value for event in log.Scalars("validation/cost")] for name, log in logs.items()}
    table = qba_gym.evaluate({"agent": agent, "QBA": QBA()}, range(1000, 1004), **SMALL)
    assert len(costs["agent"]) == 5
    assert table.groupby("policy")["cost"].mean().to_dict() == pytest.approx(
        {name: min(values) for name, values in costs.items()}
    )
    assert logs["agent"].Tags()["histograms"] == ["chosen/k" if env_id == "QBAServing-v0" else "chosen/slot"]


def test_checkpoints_are_chosen_by_any_metric_and_an_unused_slo_is_pointed_out(recipe, tmp_path):
    objective = {"slo": {"ttft": 1.0}}
    with pytest.warns(UserWarning, match="reported but not optimised"):
        qba_gym.agents.train(recipe, out=tmp_path / "waits", objective=objective, steps=1)
    agent = qba_gym.agents.train(recipe, out=tmp_path / "run", objective=objective, metric="slo_attainment")
    log = EventAccumulator(str(tmp_path / "run/tensorboard/agent")).Reload()
    attained = [event.value for event in log.Scalars("validation/slo_attainment")]
    table = qba_gym.evaluate(agent, range(1000, 1004), objective=objective, **SMALL)
    assert min(attained) < max(attained) == pytest.approx(table["slo_attainment"].mean())
    with pytest.raises(ValueError, match="needs an SLO"):
        qba_gym.agents.train(recipe, out=tmp_path / "other", metric="goodput")


@pytest.mark.release
def test_a_seed_repeats_a_run_and_training_beats_the_reference(recipe, tmp_path):
    recipe.write_text(
        TINY.replace("envs = 8", "envs = 64")
        .replace("batch_size = 64", "batch_size = 256")
        .replace("rate = 60", "rate = 40")
    )
    keywords = {"steps": 150_000, "workload": {"requests": 600, "rate": 40}}
    agent = qba_gym.agents.train(recipe, out=tmp_path / "run", **keywords)
    summary = qba_gym.compare(
        qba_gym.evaluate({"ppo": agent, "qba": QBA()}, workload=keywords["workload"]), "qba"
    )
    assert summary.iloc[0]["difference_high"] < 0
    repeats = [qba_gym.agents.train(recipe, out=tmp_path / name, steps=2048).policy.weights for name in "ab"]
    np.testing.assert_equal(*repeats)


@pytest.mark.parametrize("picks", [False, True])
def test_actions_do_not_depend_on_hidden_facts(picks):
    env = HindsightVecEnv("QBAAdmission-v0" if picks else "QBAServing-v0", 32, SMALL, QBA(), discount=0.98)
    env.seed(0)
    observations = env.reset()
    for _ in range(40):
        observations = env.step(np.zeros((32, *env.action_space.shape), int))[0]
    torch.manual_seed(0)
    networks = Networks(observations.shape[1], env._episodes.kind, [16, 16], [16])
    networks.standardise_inputs(observations)
    scrambled = observations.copy()
    scrambled[:, env.visible :] = np.random.default_rng(0).normal(size=scrambled[:, env.visible :].shape)
    (logits, values), (other_logits, other_values) = (
        networks(torch.as_tensor(batch)) for batch in (observations, scrambled)
    )
    assert torch.equal(logits, other_logits)
    assert (values != other_values).all()

    actions, _ = networks.export().predict(observations[:, : env.visible])
    expected = [part.argmax(1) for part in logits.split(networks.kind.action_sizes, 1)]
    assert actions.reshape(32, -1).T.tolist() == [part.tolist() for part in expected]


def test_the_trainers_return_is_the_saving_over_the_reference():
    env = HindsightVecEnv(
        "QBAServing-v0", 1, {"controls": ["k"], "step_on": "choice", **SMALL}, QBA(), discount=0.98
    )
    env.set_options({"workload_seed": 42})
    env.reset()
    total, done = 0.0, False
    while not done:
        _, [reward], [done], _ = env.step(np.array([0]))
        total += reward
    costs = [qba_gym.simulate(QBA(k), **SMALL).metrics["cost"] for k in (5, 1)]
    assert total == pytest.approx(150 * (costs[0] - costs[1]))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.release
def test_stopped_training_resumes_from_its_checkpoint(cli, recipe, tmp_path, stop):
    recipe.write_text(
        TINY.replace("steps = 2048", "steps = 40960").replace("validations = 4", "validations = 40")
    )
    folder = tmp_path / "run"
    arguments = ["train", recipe, "--out", folder]
    with subprocess.Popen(
        [sys.executable, "-c", PAUSED_AT_A_CHECKPOINT, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline() == "paused\n", process.stderr.read()
        with pytest.raises(ValueError, match="another process"):
            qba_gym.agents.train(out=folder, resume=True)
        errors = process.communicate(f"{stop.value}\n")[1]
    assert "Traceback" not in errors
    assert ("--resume" in errors) == (stop == signal.SIGINT)

    stopped = progress_of(folder)
    assert stopped["steps"] < 40960
    qba_gym.agents.load(folder)
    with pytest.raises(ValueError, match="other settings"):
        qba_gym.agents.train(recipe, out=folder, resume=True, seed=9)
    resumed = cli(*arguments, "--resume")
    assert resumed.returncode == 0
    assert int(resumed.stderr.split(" steps")[0].split()[-1].replace(",", "")) > stopped["steps"]
    assert progress_of(folder)["steps"] == 40960
    assert progress_of(folder)["best_cost"] <= stopped["best_cost"]
    tensors = safetensors.numpy.load_file(folder / "checkpoint.safetensors")
    assert {tensor.item() for name, tensor in tensors.items() if name.endswith(".step")} == {40960 / 64 * 2}


def test_an_existing_run_is_never_overwritten_and_a_bad_recipe_writes_nothing(recipe, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="already exists"):
        qba_gym.agents.train(recipe, out=tmp_path / "run")
    with pytest.raises(ValueError, match="no training run"):
        qba_gym.agents.train(out=tmp_path / "run", resume=True)
    for addition, message in [
        ("epoch = 3", "Did you mean 'epochs'"),
        ("[env]\ncontrol = ['k']", "Did you mean 'controls'"),
        ("[engine]\nkv_capacity = 9", "never fit"),
    ]:
        recipe.write_text(TINY + addition)
        with pytest.raises(ValueError, match=message):
            qba_gym.agents.train(recipe, out=tmp_path / "new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["notes.txt", "run", "tiny.toml"]


def test_training_without_the_extra_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs torch.*\[train\]"):
        qba_gym.agents.train(out=tmp_path)


MIXED = """
env_id = "QBAAdmission-v0"
steps = 256
validations = 1
validation_episodes = 2
reference = "best"
loads = [0.8, 1.2]
variants = 2
mix = [{ workload = { requests = 60, rate = 90 }, engine = { server = "vllm" } }]
env = { observation = "scale_free", candidates = "wide" }
workload = { requests = 80, rate = 40 }
engine = { server = "vllm", kv_capacity = 5000 }
ppo = { envs = 12, rollout_steps = 16, batch_size = 64, actor_layers = [8, 4] }
"""


def test_a_mix_trains_on_every_scenario_and_its_variants_and_another_run_can_start_from_it(
    tmp_path, monkeypatch
):
    envs = []
    monkeypatch.setattr(
        ppo,
        "MixedVecEnv",
        lambda groups, mixed=ppo.MixedVecEnv: mixed(envs.extend(groups) or groups),
    )
    (tmp_path / "mixed.toml").write_text(MIXED + "start_from_reference = true")
    first = qba_gym.agents.train(tmp_path / "mixed.toml", out=tmp_path / "first")
    scenarios = [env.scenario for env in envs]
    assert [scenario.workload.requests for scenario in scenarios] == [80] * 3 + [60] * 3
    assert [scenarios[index].workload.rate for index in (0, 3)] == [(32, 48), (72, 108)]
    assert len({scenario.engine.base_time for scenario in scenarios}) == 5
    assert len({int(env._episodes.streams[row].integers(2**62)) for env in envs for row in (0, 1)}) == 12

    (tmp_path / "next.toml").write_text(MIXED + 'start_from = "first"')
    monkeypatch.setattr(ppo.stable_baselines3.PPO, "train", lambda _: None)
    second = qba_gym.agents.train(tmp_path / "next.toml", out=tmp_path / "second", seed=1)
    np.testing.assert_equal(second.policy.weights, first.policy.weights)
    (tmp_path / "next.toml").write_text(MIXED + 'start_from = "ppo-admit"')
    with pytest.raises(ValueError, match="start_from needs an agent"):
        qba_gym.agents.train(tmp_path / "next.toml", out=tmp_path / "third")


def test_a_k_agent_can_start_as_its_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(ppo.stable_baselines3.PPO, "train", lambda _: None)
    recipe = 'steps = 1\nstart_from_reference = true\nreference = "qba:k={}"\n[ppo]\nenvs = 32'
    (tmp_path / "recipe.toml").write_text(recipe.format(3))
    agent = qba_gym.agents.train(tmp_path / "recipe.toml", out=tmp_path / "run", workload={"requests": 200})
    runs = [
        qba_gym.simulate(policy, workload={"requests": 500}) for policy in (agent, qba_gym.baselines.QBA(3))
    ]
    assert runs[0].metrics == runs[1].metrics
    (tmp_path / "recipe.toml").write_text(recipe.format(7))
    with pytest.raises(ValueError, match="cannot set k = 7"):
        qba_gym.agents.train(tmp_path / "recipe.toml", out=tmp_path / "other")


def test_a_learner_that_starts_from_deadline_is_about_as_good_at_once(tmp_path, downloaded, monkeypatch):
    monkeypatch.setattr(ppo.stable_baselines3.PPO, "train", lambda _: None)
    general = [line for line in MIXED.splitlines() if not line.startswith(("loads", "variants", "mix"))]
    (tmp_path / "recipe.toml").write_text("\n".join([*general, "start_from_reference = true"]))
    agent = qba_gym.agents.train(tmp_path / "recipe.toml", out=tmp_path / "run", scenario="code-v2")
    rules = {
        "agent": agent,
        "deadline": qba_gym.baselines.Deadline(),
        "shortest": qba_gym.baselines.ShortestPrompt(),
    }
    cost = qba_gym.evaluate(rules, range(1000, 1004), scenario="code-v2").groupby("policy")["cost"].mean()
    assert cost["agent"] < 1.05 * cost["deadline"] < cost["shortest"]


def test_a_copy_of_least_work_has_its_head_start_and_training_leaves_that_alone(tmp_path):
    general = [line for line in MIXED.splitlines() if not line.startswith(("loads", "variants", "mix"))]
    rule = qba_gym.baselines.LeastWork(head_start=8)
    (tmp_path / "recipe.toml").write_text("\n".join([*general, 'start_from = "least-work:head_start=8"']))
    settings = {"scenario": "paper", "workload": {"requests": 500, "rate": 45}}
    agent = qba_gym.agents.train(tmp_path / "recipe.toml", out=tmp_path / "run", **settings)
    rules = {"agent": agent, "rule": rule, "without": qba_gym.baselines.LeastWork(head_start=0)}
    wait = qba_gym.evaluate(rules, range(1000, 1010), **settings).groupby("policy")["mean_wait"].mean()
    assert abs(wait["agent"] - wait["rule"]) < abs(wait["without"] - wait["rule"]) / 4

    trained = safetensors.numpy.load_file(tmp_path / "run/checkpoint.safetensors")
    [biases] = (
        values for name, values in trained.items() if name.endswith("actor.bias1") and "network" in name
    )
    assert biases[0] == 0 != biases[1]


def test_the_trainer_warns_when_the_queue_is_nearly_empty(recipe, tmp_path):
    with pytest.warns(UserWarning, match="nearly empty"):
        qba_gym.agents.train(recipe, out=tmp_path / "idle", steps=128, workload={"rate": 3})
    with warnings.catch_warnings(action="error"):
        qba_gym.agents.train(recipe, out=tmp_path / "busy", steps=128)


@pytest.mark.release
def test_without_a_recipe_the_function_and_the_command_take_tune_k(cli, tmp_path):
    plain = qba_gym.agents.train(out=tmp_path / "plain", steps=1, **SMALL)
    options = ["--steps", 1, "--requests", 150, "--rate", 60]
    assert cli("train", "--out", "command", *options).returncode == 0
    named = qba_gym.agents.train("tune-k", out=tmp_path / "named", steps=1, **SMALL)
    assert named.env_kwargs == plain.env_kwargs == qba_gym.agents.load("command").env_kwargs
    assert named.env_kwargs["observation"] == "scale_free"
    for out in ("plain", "command"):
        assert cli("train", "--out", out, "--resume", *options).returncode == 0


@pytest.mark.parametrize("caching", [False, True])
def test_variants_of_the_largest_cache_stay_within_the_limit(caching):
    largest = 16 * 10**7 if caching else 10**12
    engine = {"server": "vllm", "kv_capacity": largest, "prefix_caching": caching}
    random = np.random.default_rng(0)
    sizes = [_server_like(resolve(engine=engine).engine, random)["kv_capacity"] for _ in range(8)]
    assert min(sizes) < max(sizes) == largest


@pytest.mark.parametrize("name", ["specialist", "slo-specialist", "rollouts", "router"])
def test_a_built_in_recipe_goes_by_its_name(name):
    assert read_recipe(name, {}, {})[0].reference == "best"
    with pytest.raises(ValueError, match="or one of rollouts, router, slo-specialist, specialist, tune-k"):
        read_recipe(f"agents/{name}.toml", {}, {})


def test_every_update_has_a_learning_rate(recipe, tmp_path, monkeypatch):
    rates, train = [], stable_baselines3.PPO.train

    def noting(model):
        train(model)
        rates.append(model.policy.optimizer.param_groups[0]["lr"])

    monkeypatch.setattr(stable_baselines3.PPO, "train", noting)
    qba_gym.agents.train(recipe, out=tmp_path / "run")
    assert rates == pytest.approx([2e-3 * left / 16 for left in range(16, 0, -1)])


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_was_killed_in_its_first_write_starts_either_way(recipe, tmp_path, resume):
    (folder := tmp_path / "run").mkdir()
    for name in (".lock", ".partial-0a1b2c3d.json"):
        (folder / name).touch()
    qba_gym.agents.train(recipe, out=folder, resume=resume)
    assert progress_of(folder)["steps"] == 2048
    assert not list(folder.glob(".partial*"))
