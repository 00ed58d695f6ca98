"""Compiles one server's kernels into the cache, so that the tests' workers need not each do it."""

import sys

import gymnasium as gym
import numpy as np

import qba_gym
from qba_gym.baselines import QBA
from qba_gym.baselines.running import loaded
from qba_gym.engine import hindsight
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

scenario = {"engine": {"server": sys.argv[1]}, "workload": {"requests": 20}}
qba_gym.simulate(QBA(), **scenario)
fleets = gym.make_vec("QBARouting-v0", 1, **scenario, fleet={"replicas": 2})
fleets.reset(seed=0)
for replica in (0, 0):
    fleets.step([replica])
for env_id in ("QBAServing-v0", "QBAAdmission-v0"):
    for options in ({"observation": "bounded"}, {"observation": "scale_free", "reference": "qba"}):
        envs = gym.make_vec(env_id, 1, **scenario, **options)
        envs.reset(seed=0)
        envs.step(envs.action_space.sample())
        print(envs.views, envs.events)
source = Source(resolve(**scenario))
recording = np.zeros((hindsight.rows_needed(20), hindsight.FIRST_FACT + hindsight.FACTS))
loaded(QBA(), source.scenario, source.draw(0), observed=True).call(hindsight.record, recording, 0)
