"""Stock SB3 PPO that learns to tune QBA's k. Copy it and change it."""

import gymnasium as gym
from stable_baselines3 import PPO

import qba_gym
from qba_gym.baselines import QBA

model = PPO("MlpPolicy", gym.make("QBATuneK-v0"), seed=0).learn(100_000)

table = qba_gym.evaluate({"best fixed k": qba_gym.tune(QBA, {"k": range(1, 15)}).best, "ppo": model})
summary = qba_gym.compare(table, against="best fixed k")
print(summary.query("metric in ['cost', 'mean_wait', 'long_p99_wait', 'max_wait']"))
