"""Stock SB3 code, as users write it."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

import qba_gym
from qba_gym.baselines import PSF, QBA
from qba_gym.envs import BoxAction, FlatAction

SMALL = {"workload": {"requests": 80, "rate": 100}}
QUICK = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}


def step_by_step(model, **keywords):
    return qba_gym.Agent(lambda observation: model.predict(observation, deterministic=True)[0], **keywords)


def test_ppo_on_the_default_env_and_the_bare_model_in_evaluate():
    model = PPO("MlpPolicy", gym.make("QBAServing-v0"), **QUICK).learn(64)
    table = qba_gym.evaluate({"bare": model, "slow": step_by_step(model)}, seeds=[1, 2], **SMALL)
    assert table["cost"][:2].tolist() == table["cost"][2:].tolist()


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_subprocess_envs(start_method):
    venv = make_vec_env(
        "qba_gym:QBAServing-v0",
        2,
        env_kwargs={"controls": ["k"], **SMALL},
        vec_env_cls=SubprocVecEnv,
        vec_env_kwargs={"start_method": start_method},
    )
    model = PPO("MlpPolicy", venv, **QUICK).learn(64)
    expected = qba_gym.simulate(step_by_step(model, env_kwargs={"controls": ["k"]}), **SMALL).metrics
    assert qba_gym.simulate(model, **SMALL).metrics == expected
    assert QBA(k=3).bind(venv).predict(venv.reset())[0].tolist() == [2, 2]
    venv.close()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env_id", ["QBAServing-v0", "QBAAdmission-v0"])
@pytest.mark.parametrize("native", [False, True])
def test_evaluate_policy_with_a_bound_baseline(env_id, native):
    trace = {"trace": qba_gym.simulate(PSF(), **SMALL).requests}
    env = (
        qba_gym.agents.make_vec_env(env_id, 2, workload=trace)
        if native
        else Monitor(gym.make(env_id, workload=trace))
    )
    mean, _ = evaluate_policy(PSF().bind(env), env, n_eval_episodes=2)
    assert mean == pytest.approx(-80 * qba_gym.simulate(PSF(), workload=trace).metrics["cost"])


@pytest.mark.parametrize(("algorithm", "wrapper"), [(SAC, BoxAction), (DQN, FlatAction)])
def test_off_policy_learners_through_the_wrappers(algorithm, wrapper):
    env = wrapper(gym.make("QBAServing-v0", step_on="choice", **SMALL))
    model = algorithm("MlpPolicy", env, buffer_size=500, learning_starts=20, batch_size=16, seed=0).learn(60)
    explicit = step_by_step(model, env_kwargs={"step_on": "choice"}, wrappers=[wrapper])
    assert qba_gym.simulate(model, **SMALL).metrics == qba_gym.simulate(explicit, **SMALL).metrics


def test_the_native_vec_env_never_reuses_an_observation_buffer():
    venv = qba_gym.agents.make_vec_env("QBAServing-v0", 4, seed=0, controls=["k"], step_on="choice")
    first = venv.reset()
    kept = first.copy()
    second = venv.step(np.zeros(4, int))[0]
    assert (first == kept).all()
    assert (second != first).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VecNormalize(VecNormalize(qba_gym.agents.make_vec_env())), "inside another"),
        (lambda: VecFrameStack(qba_gym.agents.make_vec_env("QBAServing-v0", 2), 2), "VecFrameStack"),
        (lambda: gym.wrappers.NormalizeObservation(gym.make("QBAServing-v0")), "NormalizeObservation"),
        (lambda: gym.make("CartPole-v1"), "qba-gym id"),
    ],
)
def test_a_bare_model_is_refused_when_its_env_cannot_be_read_off(make, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.simulate(PPO("MlpPolicy", make(), **QUICK))


def test_a_loaded_model_needs_its_env_named(tmp_path):
    venv = VecNormalize(qba_gym.agents.make_vec_env("QBAServing-v0", 2, controls=["k"]), norm_obs=False)
    model = PPO("MlpPolicy", venv, **QUICK)
    model.save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model")
    with pytest.raises(ValueError, match=r"no env attached.*qba_gym\.Agent"):
        qba_gym.simulate(loaded)
    with pytest.raises(ValueError, match="action_space"):
        qba_gym.simulate(qba_gym.Agent(loaded))
    named = qba_gym.Agent(loaded, env_kwargs={"controls": ["k"]})
    assert qba_gym.simulate(named, **SMALL).metrics == qba_gym.simulate(model, **SMALL).metrics


def test_an_agent_takes_the_env_that_its_policy_knows():
    venv = qba_gym.agents.make_vec_env("QBAServing-v0", 2, step_on="choice")
    agent = qba_gym.Agent(PPO("MlpPolicy", venv, **QUICK))
    assert agent.env_kwargs == {"step_on": "choice", "observation": "bounded"}
    bound = QBA().bind(FlatAction(gym.make("QBAServing-v0", k_values=range(5, 15))))
    assert qba_gym.simulate(qba_gym.Agent(bound), **SMALL).metrics == qba_gym.simulate(QBA(), **SMALL).metrics
