"""A fork carries on as the simulation that it was copied from would."""

import copy

import gymnasium as gym
import numba
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import scenarios

from qba_gym._compile import array_type, kernel
from qba_gym.engine.fork import fork
from qba_gym.engine.simulator import Simulator
from qba_gym.scheduling import rules
from qba_gym.scheduling.rules import SETTING, Setting

TIMES = ["start", "first_token", "finish", "delay"]


def fork_first(sims, copies, setting, length):
    fork(sims, 0, copies, 0, setting[0], length)


FORK = kernel(array_type(SETTING), numba.int64)(fork_first)


def finish_fork(simulator, setting, length):
    copies = Simulator(
        simulator.scenario, simulator.length, setting, prefixes=simulator.prefixes, observed=True
    )
    copies.share_turns(simulator)
    FORK.taking(*[simulator.sims_type] * 2)(simulator.sims, copies.sims, np.array([setting], SETTING), length)
    copies.run(0)
    return copies.sims.requests[0]


@settings(max_examples=60)
@given(scenarios(most_requests=2500), st.floats(0, 1), st.integers(0, 80), st.sampled_from([0.0, 0.5, 1.0]))
def test_a_fork_is_the_simulation_with_fewer_arrivals(scenario, moment, horizon, gamma):
    env = gym.make("QBAServing-v0", controls=["k"], fixed={"rule": "AA", "gamma": gamma}, **scenario)
    env.reset(seed=0)
    simulator = env._episodes.simulator
    traffic = simulator.sims.traffic[0]
    while traffic["finished"] < int(moment * (simulator.length - 1)):
        env.step(0)
    length = min(traffic["arrived"] + horizon, simulator.length)
    is_to_come = np.arange(length) >= traffic["arrived"]
    unfinished = np.flatnonzero(np.isnan(simulator.sims.requests["finish"][0, :length]) | is_to_come)
    if len(unfinished) == 0:
        return
    untouched = copy.deepcopy(simulator)
    forked = finish_fork(simulator, Setting(rules.AA, 1, gamma), length)
    for time in TIMES:
        np.testing.assert_array_equal(simulator.sims.requests[time], untouched.sims.requests[time])

    untouched.sims.traffic["length"] = length
    untouched.sims.traffic["next_arrival"][untouched.sims.traffic["arrived"] == length] = np.inf
    untouched.run(0)
    assert forked[TIMES][unfinished].tolist() == untouched.sims.requests[0][TIMES][unfinished].tolist()
    assert not forked["finish"][np.setdiff1d(np.arange(len(forked)), unfinished)].any(), "copied too much"
