"""Stock SB3 PPO that learns to set the rule, k and γ. Copy it and change it."""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

import qba_gym
from qba_gym.baselines import AA, QBA

STEPS = 3_000_000
DISCOUNT = 0.995
# A step per batch would bury each decision among nine that change nothing.
OPTIONS = {"step_on": "choice"}

torch.set_num_threads(1)
venv = VecNormalize(qba_gym.agents.make_vec_env("QBAServing-v0", n_envs=256, **OPTIONS), gamma=DISCOUNT)
model = PPO(
    "MlpPolicy",
    venv,
    n_steps=64,
    batch_size=2048,
    n_epochs=2,
    learning_rate=lambda remaining: 1e-3 * remaining,
    gamma=DISCOUNT,
    gae_lambda=0.8,
    ent_coef=0.01,
    seed=0,
)
model.learn(STEPS)


def act(observation):
    return model.predict(venv.normalize_obs(observation), deterministic=True)[0]


policies = {"qba": QBA(), "tuned aa": AA(0.99), "ppo": qba_gym.Agent(act, env_kwargs=OPTIONS)}
summary = qba_gym.compare(qba_gym.evaluate(policies, seeds=range(42, 142)), against="qba")
print(summary[summary["metric"].isin(["cost", "mean_wait", "long_p99_wait", "max_wait"])].to_string())
