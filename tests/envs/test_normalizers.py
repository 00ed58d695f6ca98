"""A model is scored under the normaliser that it was trained with, or not at all."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import qba_gym
from qba_gym import Agent
from qba_gym.agents import make_vec_env
from qba_gym.envs import FlatAction
from qba_gym.envs.agent import portable
from qba_gym.experiments.journal import fingerprint_of

SMALL = {"workload": {"requests": 80, "rate": 100}}
QUICK = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}
K = {"controls": ["k"], "step_on": "choice"}


def costs(policy):
    return qba_gym.evaluate(policy, seeds=[1, 2, 3], **SMALL)["cost"].tolist()


def by_hand(model, venv, **keywords):
    return Agent(lambda obs: model.predict(venv.normalize_obs(obs), deterministic=True)[0], **keywords)


def trained(env=None, **normalising):
    return PPO(
        "MlpPolicy", VecNormalize(env or make_vec_env(n_envs=2, **K, **SMALL), **normalising), **QUICK
    ).learn(64)


def reloaded(model, folder, **keywords):
    model.save(folder / "model")
    return type(model).load(folder / "model", **keywords)


@pytest.fixture(scope="module")
def model():
    return trained(clip_obs=2.0)


def test_an_attached_normaliser_is_used_and_left_unchanged(model):
    venv = model.get_env()
    count, expected = venv.obs_rms.count, costs(by_hand(model, venv, env_kwargs=K))
    assert costs(model) == costs(Agent(model)) == costs(Agent(model, env_kwargs=K)) == expected
    assert costs(Agent(model, normalizer=False)) != expected
    assert venv.obs_rms.count == count


@pytest.mark.parametrize("attach", [False, True])
def test_a_reloaded_model_is_refused_with_a_remedy_that_works(model, tmp_path, attach):
    loaded = reloaded(model, tmp_path, env=make_vec_env(**K) if attach else None)
    # Given a new env, it cannot be told from a model that scaled only rewards, which must keep working.
    check, kind = (pytest.warns, UserWarning) if attach else (pytest.raises, ValueError)
    with check(kind, match=r"normalizer=VecNormalize\.load"):
        Agent(loaded, env_kwargs=K)
    model.get_env().save(tmp_path / "statistics")
    venv = VecNormalize.load(tmp_path / "statistics", make_vec_env("QBAServing-v0", **K))
    assert costs(Agent(loaded, normalizer=venv)) == costs(model)
    assert costs(Agent(loaded, env_kwargs=K, normalizer=venv.normalize_obs)) == costs(model)


def test_a_reloaded_model_that_scaled_only_rewards_needs_no_normaliser(tmp_path):
    model = trained(norm_obs=False)
    assert costs(Agent(reloaded(model, tmp_path), env_kwargs=K)) == costs(model)


def test_an_off_policy_model_is_refused_only_if_it_was_normalised(tmp_path):
    def learn(wrap):
        venv = wrap(DummyVecEnv([lambda: FlatAction(gym.make("QBAServing-v0", **SMALL))]))
        return DQN("MlpPolicy", venv, buffer_size=100, seed=0).learn(40)

    Agent(reloaded(learn(lambda venv: venv), tmp_path), wrappers=[FlatAction])
    model = learn(VecNormalize)
    assert costs(model) == costs(by_hand(model, model.get_env(), wrappers=[FlatAction]))
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        Agent(reloaded(model, tmp_path), wrappers=[FlatAction])


def test_wrappers_that_may_normalise_are_not_normalised_again(model):
    def normalise(env):
        return gym.wrappers.TransformObservation(env, model.get_env().normalize_obs, None)

    with pytest.warns(UserWarning, match="normalizer=False"):
        assert costs(Agent(model, env_kwargs=K, wrappers=[normalise])) == costs(model)


def test_a_wrong_normaliser_is_refused(model):
    other = VecNormalize(make_vec_env("QBAAdmission-v0"))
    with pytest.raises(ValueError, match="seen no observations"):
        Agent(model, normalizer=other)
    other.reset()
    with pytest.raises(ValueError, match="observations of shape"):
        costs(Agent(model, normalizer=other))
    with pytest.raises(ValueError, match=r"VecNormalize\.load.*not a str"):
        Agent(model, normalizer="statistics.pkl")


def test_an_agent_keeps_up_with_a_model_that_goes_on_learning():
    model = trained()
    agent = Agent(model)
    model.learn(64)
    assert fingerprint_of(portable(agent)) == fingerprint_of(portable(Agent(model)))


def test_a_normaliser_counts_in_a_fingerprint_and_reaches_workers(model):
    normalizers = (None, False, trained(clip_obs=3.0).get_env())
    assert len({fingerprint_of(portable(Agent(model, normalizer=given))) for given in normalizers}) == 3
    table = qba_gym.sweep(model, {"workload.rate": [100, 90]}, [1, 2, 3], jobs=2, progress=False, **SMALL)
    assert table["cost"][:3].tolist() == costs(model)


@pytest.mark.parametrize("wrappers", [[], [FlatAction]])
def test_a_batched_function_plays_every_seed_at_once(wrappers):
    shapes = set()

    def choose(observations):
        shapes.add(observations.shape[:-1])
        return (observations.sum(axis=-1) * 100).astype(int) % 10

    batched = Agent(choose, env_kwargs=K, wrappers=wrappers, batched=True)
    together = costs(batched)
    assert np.shape(batched.predict(batched.make_env().reset(seed=0)[0])[0]) == ()
    assert shapes == {(3,), (1,)}
    assert together == costs(Agent(choose, env_kwargs=K, wrappers=wrappers))
    with pytest.raises(ValueError, match="an action for each of its 3"):
        costs(Agent(lambda _: 0, env_kwargs=K, wrappers=wrappers, batched=True))
