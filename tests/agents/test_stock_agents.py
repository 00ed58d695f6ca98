"""Stock models, exported to our format and watched while they learn."""

import json
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qba_gym
from qba_gym import agents
from qba_gym.agents import make_vec_env, store
from qba_gym.baselines import HRRN, QBA
from qba_gym.envs import FlatAction
from qba_gym.experiments.journal import fingerprint_of
from qba_gym.vllm.plan import plan_from

SERVING, ADMISSION = "QBAServing-v0", "QBAAdmission-v0"
SMALL = {"workload": {"requests": 80, "rate": 100}}
QUICK = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}
K = {"controls": ["k"], "step_on": "choice"}
V2 = ROOT / "tests/fixtures/v2/stock-agent"


def costs(policy, seeds=(1, 2)):
    return qba_gym.evaluate(policy, seeds=seeds, **SMALL)["cost"].tolist()


def ppo(env=None, policy="MlpPolicy", **network):
    return PPO(policy, env or gym.make(SERVING, **K, **SMALL), policy_kwargs=network, **QUICK)


def dqn(**network):
    return DQN("MlpPolicy", gym.make(SERVING, **K, **SMALL), buffer_size=1, policy_kwargs=network)


def described(folder):
    return json.loads((folder / "agent.json").read_text())


@pytest.mark.parametrize(
    ("algorithm", "env_id", "options", "normalised", "network"),
    [
        (PPO, SERVING, K, False, {}),
        (
            PPO,
            SERVING,
            {"k_values": range(2, 6)},
            True,
            {"activation_fn": torch.nn.ReLU, "net_arch": [9, 7, 5]},
        ),
        (PPO, SERVING, {**K, "k_values": np.arange(1, 4)}, True, {"net_arch": []}),
        (
            PPO,
            ADMISSION,
            {},
            False,
            {"net_arch": {"pi": [8], "vf": [4, 4]}, "share_features_extractor": False},
        ),
        (MaskablePPO, ADMISSION, {}, True, {"activation_fn": torch.nn.ReLU}),
        (MaskablePPO, ADMISSION, {}, False, {"net_arch": [8]}),
        (MaskablePPO, SERVING, {"step_on": "choice"}, False, {}),
    ],
)
def test_an_export_acts_as_its_model_does(tmp_path, algorithm, env_id, options, normalised, network):
    plain = make_vec_env(env_id, 4, **options, **SMALL)
    venv = VecNormalize(plain, clip_obs=1.5) if normalised else plain
    model = algorithm("MlpPolicy", venv, policy_kwargs=network, **QUICK)
    model.learn(128, **{"use_masking": env_id == ADMISSION} if algorithm is MaskablePPO else {})
    agents.save(model, tmp_path / "mine")
    agent, observations, taken = agents.load(tmp_path / "mine"), plain.reset(), set()
    for _ in range(60):
        masks = (
            {"action_masks": plain.action_masks()} if (algorithm, env_id) == (MaskablePPO, ADMISSION) else {}
        )
        seen = venv.normalize_obs(observations) if normalised else observations
        actions = model.predict(seen, deterministic=True, **masks)[0]
        assert agent.predict(observations)[0].tolist() == actions.tolist()
        assert agent.predict(observations[0])[0].tolist() == actions[0].tolist()
        taken |= set(actions.ravel().tolist())
        observations = plain.step(actions)[0]
    assert len(taken) > 1
    assert costs(agent) == costs(model)


@pytest.mark.parametrize(
    ("env_id", "normalised", "network"),
    [
        ("QBATuneK-v0", False, {}),
        ("QBATuneK-v0", True, {"activation_fn": torch.nn.Tanh, "net_arch": [9]}),
        (ADMISSION, True, {"net_arch": []}),
    ],
)
def test_an_exported_dqn_takes_its_greedy_actions(tmp_path, env_id, normalised, network):
    plain = make_vec_env(env_id, 4, **SMALL)
    venv = VecNormalize(plain, clip_obs=1.5) if normalised else plain
    quick = {"buffer_size": 500, "learning_starts": 16, "learning_rate": 0.01, "seed": 0}
    model = DQN("MlpPolicy", venv, policy_kwargs=network, **quick).learn(128)  # the target network lags
    agent, observations, taken = agents.save(model, tmp_path / "mine"), plain.reset(), set()
    for _ in range(60):
        seen = venv.normalize_obs(observations) if normalised else observations
        actions = model.predict(seen, deterministic=True)[0]
        assert agent.predict(observations)[0].tolist() == actions.tolist()
        taken |= set(actions.tolist())
        observations = plain.step(actions)[0]
    assert len(taken) > 1
    assert costs(agent) == costs(model)
    served = plan_from({"qba_gym": {"policy": str(tmp_path / "mine")}}).policy
    assert fingerprint_of(served) == fingerprint_of(agent)

    model.save(tmp_path / "model")
    loaded = DQN.load(tmp_path / "model")
    with pytest.raises(ValueError, match="normalizer=False if not"):
        agents.save(loaded, tmp_path / "again", env_id=env_id)
    again = agents.save(loaded, tmp_path / "again", env_id=env_id, normalizer=normalised and venv)
    assert costs(again) == costs(model)


def test_an_export_runs_without_torch_and_on_the_command_line(tmp_path, cli):
    model = ppo(VecNormalize(DummyVecEnv([lambda: gym.make(SERVING, **K, **SMALL)]))).learn(32)
    agents.save(model, tmp_path / "mine")
    saved = described(tmp_path / "mine")
    assert (saved["format_version"], saved["steps"]) == (4, 32)
    assert saved["env_kwargs"] == K | {"observation": "bounded"}
    assert saved["scenario"]["workload"]["requests"] == 80
    code = (
        "import sys, qba_gym; from qba_gym.agents import *; "
        f"print(qba_gym.simulate(load(sys.argv[1]), seed=1, **{SMALL}).metrics['cost']); "
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "mine"], text=True)
    assert float(printed) == costs(model)[0]
    assert cli("evaluate", str(tmp_path / "mine"), "--seeds", "1-2").returncode == 0


def test_a_reloaded_maskable_model_needs_its_normaliser_too(tmp_path):
    model = MaskablePPO("MlpPolicy", VecNormalize(make_vec_env(ADMISSION, **SMALL)), **QUICK)
    model.learn(32, callback=agents.validation_callback(episodes=1)).save(tmp_path / "model")
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        agents.save(MaskablePPO.load(tmp_path / "model"), tmp_path / "mine", env_id=ADMISSION)


def test_a_reloaded_model_is_exported_once_its_env_and_normaliser_are_given(tmp_path):
    model = ppo(VecNormalize(make_vec_env(**K, **SMALL))).learn(32)
    model.save(tmp_path / "model")
    loaded, venv = PPO.load(tmp_path / "model"), model.get_env()
    for keywords, message in [
        ({}, "no env attached.*env_id="),
        ({"env_id": SERVING}, "action_space"),
        ({"env_kwargs": K}, "trained under VecNormalize"),
        ({"env_kwargs": K, "normalizer": venv.normalize_obs}, "the VecNormalize itself"),
    ]:
        with pytest.raises(ValueError, match=message):
            agents.save(loaded, tmp_path / "mine", **keywords)
    assert costs(agents.save(loaded, tmp_path / "mine", env_kwargs=K, normalizer=venv)) == costs(model)
    assert "scenario" not in described(tmp_path / "mine")


def test_a_scenario_that_cannot_be_saved_is_left_out(tmp_path):
    trace = qba_gym.simulate(QBA(), **SMALL).requests
    agents.save(ppo(gym.make(SERVING, workload={"trace": trace}, render_mode="ansi")), tmp_path)
    assert "scenario" not in described(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


class OwnExtractor(FlattenExtractor):
    pass


class OwnPolicy(ActorCriticPolicy):
    pass


def diverged():
    model = ppo()
    model.policy.action_net.bias.data[0] = np.nan
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A2C("MlpPolicy", gym.make(SERVING)), "not A2C.*qba_gym.Agent"),
        (QBA, "not QBA"),
        (lambda: ppo(policy=OwnPolicy), "policy OwnPolicy"),
        (lambda: ppo(features_extractor_class=OwnExtractor), "extractor OwnExtractor"),
        (lambda: ppo(activation_fn=torch.nn.GELU), "activation GELU"),
        (lambda: dqn(features_extractor_class=OwnExtractor), "extractor OwnExtractor"),
        (lambda: ppo(FlatAction(gym.make(SERVING))), "wrapper FlatAction"),
        (lambda: ppo(gym.wrappers.NormalizeObservation(gym.make(SERVING))), "wrapper NormalizeObservation"),
        (lambda: ppo(VecFrameStack(make_vec_env(), 2)), "VecFrameStack"),
        (lambda: ppo(gym.make("CartPole-v1")), "qba-gym id"),
        (diverged, "not finite"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        agents.save(make(), tmp_path / "mine")
    assert not list(tmp_path.iterdir())


def test_save_never_overwrites_or_half_writes(tmp_path, monkeypatch):
    model, write = ppo(), store.write_file
    (tmp_path / "notes").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes"):
        with pytest.raises(ValueError, match="already exists"):
            agents.save(model, taken)

    def fill_the_disk(path, content):
        if path.name == "agent.json":
            raise OSError("full")
        write(path, content)

    monkeypatch.setattr(store, "write_file", fill_the_disk)
    with pytest.raises(OSError, match="full"):
        agents.save(model, tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_a_version_2_agent_opens():
    assert costs(agents.load(V2)) == pytest.approx([0.811603296, 1.056050666])


def edited(folder, **changes):
    shutil.copytree(V2, folder, dirs_exist_ok=True)
    description = described(folder)
    description["stock_network"] |= changes
    (folder / "agent.json").write_text(json.dumps(description))
    return agents.load(folder)


def test_every_setting_of_an_export_counts_in_its_fingerprint(tmp_path):
    changes = [{}, {"activation": "tanh"}, {"masked": False}, {"normalizer": {"epsilon": 1e-8, "clip": 1}}]
    assert len({fingerprint_of(edited(tmp_path, **change)) for change in changes}) == 4


@pytest.mark.parametrize(
    "change",
    [
        {"activation": "gelu"},
        {"masked": "no"},
        {"normalizer": None},
        {"normalizer": {"epsilon": -9, "clip": 1}},
    ],
)
def test_a_damaged_export_is_refused(tmp_path, change):
    with pytest.raises(ValueError, match="damaged"):
        edited(tmp_path, **change)


def test_the_callback_logs_cost_against_the_baselines_and_leaves_training_alone(tmp_path):
    def learn(**keywords):
        venv = VecNormalize(make_vec_env(n_envs=2, **K, **SMALL))
        return PPO("MlpPolicy", venv, tensorboard_log=str(tmp_path), **QUICK).learn(128, **keywords)

    model = learn(callback=agents.validation_callback(50, episodes=2, baselines={"hrrn": HRRN()}))
    events = EventAccumulator(str(tmp_path / "PPO_1")).Reload()
    cost, bar = (np.mean(costs(policy, [1000, 1001])) for policy in (model, HRRN()))
    assert [event.step for event in events.Scalars("validation/cost")] == [0, 50, 100, 128]
    last = [
        events.Scalars(tag)[-1].value
        for tag in ("validation/cost", "baseline_cost/hrrn", "cost_against/hrrn")
    ]
    assert last == pytest.approx([cost, bar, cost / bar - 1], rel=1e-5)
    assert learn().policy.parameters_to_vector().tolist() == model.policy.parameters_to_vector().tolist()


def test_the_callback_fails_before_training_unless_it_is_told_how_the_model_acts():
    def stack(env):
        return gym.wrappers.FrameStackObservation(env, 2)

    model = ppo(stack(gym.make(SERVING, **K, **SMALL)))
    with pytest.raises(ValueError, match=r"FrameStackObservation.*as_agent"):
        model.learn(32, callback=agents.validation_callback())
    assert model.num_timesteps == 0
    told = agents.validation_callback(
        episodes=1, as_agent=lambda model: qba_gym.Agent(model, SERVING, K, [stack])
    )
    model.learn(32, callback=told)
    with pytest.raises(ValueError, match="every"):
        agents.validation_callback(0)


def test_the_plug_in_takes_an_agents_terms_even_if_its_scenario_cannot_be_saved(tmp_path):
    trace = pd.DataFrame({"arrival": range(20), "prompt_tokens": 9, "response_tokens": 9})
    engine, objective = {"max_wait": 10, "aging_window": 200}, {"slo": {"ttft": 2}}
    env = gym.make("QBATuneK-v0", workload={"trace": trace}, engine=engine, objective=objective)
    qba_gym.agents.save(PPO("MlpPolicy", env), tmp_path / "mine")
    options = plan_from({"qba_gym": {"policy": str(tmp_path / "mine")}}).options
    assert (options.ttft, options.max_wait, options.aging_window) == (2, 10, 200)
    assert options.time_per_prompt_token is None, "the server measures its own"
