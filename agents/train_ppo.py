"""Stock SB3 PPO that learns to set QBA's k. Copy it and change it."""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

import qba_gym
from qba_gym.baselines import QBA

STEPS = 4_000_000

torch.set_num_threads(1)
# A step per batch would bury each decision among nine that change nothing.
venv = qba_gym.agents.make_vec_env("QBAServing-v0", n_envs=256, controls=["k"], step_on="choice")
model = PPO(
    "MlpPolicy",
    VecNormalize(venv, norm_obs=False, gamma=0.99),
    n_steps=64,
    batch_size=2048,
    n_epochs=3,
    learning_rate=lambda remaining: 3e-3 * remaining,
    gamma=0.99,
    gae_lambda=0.8,
    seed=0,
)
model.learn(STEPS)

table = qba_gym.evaluate({"qba": QBA(), "ppo": model}, seeds=range(42, 142))
summary = qba_gym.compare(table, against="qba")
print(summary[summary["metric"].isin(["cost", "mean_wait", "long_p99_wait", "max_wait"])].to_string())
