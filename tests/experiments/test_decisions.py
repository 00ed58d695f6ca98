"""`run.decisions` is what the agent did, and its plot shows that over the load and the queue."""

import itertools
import pickle

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import qba_gym
from qba_gym import Agent
from qba_gym.baselines import QBA
from qba_gym.envs import BoxAction, FlatAction

SMALL = {"workload": {"requests": 300, "rate": 60}}
KS = [1, 5, 1000]


def cycling(actions, *arguments, **keywords):
    turns = itertools.cycle(actions)
    return Agent(lambda _: next(turns), *arguments, **keywords)


def tuning_k():
    return cycling([0, 1, 2], "QBATuneK-v0", {"k_values": KS})


def test_a_row_has_the_moment_before_a_step_and_its_values():
    run = qba_gym.simulate(tuning_k(), **SMALL)
    env, rows = gym.make("QBATuneK-v0", k_values=KS, **SMALL), []
    env.reset(options={"workload_seed": 42})
    for action in itertools.cycle([0, 1, 2]):
        view = env.unwrapped.view
        rows.append({"time": view.time, "k": KS[action], "waiting": len(view.waiting)})
        if env.step(action)[2]:
            break
    assert len(rows) > 20
    pd.testing.assert_frame_equal(run.decisions, pd.DataFrame(rows))
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(run)).decisions, run.decisions)


@pytest.mark.parametrize(
    ("name", "chosen"), [("ppo-full", ["rule", "k", "gamma"]), ("ppo-admit", ["candidate"])]
)
def test_native_and_wrapped_agents_agree(name, chosen):
    agent = qba_gym.agents.load(name)
    wrapped = Agent(agent.policy, agent.env_id, agent.env_options(), [gym.Wrapper])
    native, other = (qba_gym.simulate(each, scenario="paper-hard", **SMALL) for each in (agent, wrapped))
    assert list(native.decisions) == ["time", *chosen, "waiting"]
    pd.testing.assert_frame_equal(native.decisions, other.decisions)
    assert len(native.plot_decisions().axes) == len(chosen) + 2


@pytest.mark.parametrize("wrapper", [FlatAction, BoxAction])
def test_values_are_those_beneath_an_action_wrapper(wrapper):
    bound = QBA(k=3, gamma=0.9).bind(wrapper(gym.make("QBAServing-v0")))
    decisions = qba_gym.simulate(Agent(bound), **SMALL).decisions
    assert decisions[["rule", "k", "gamma"]].drop_duplicates().to_numpy().tolist() == [["QBA", 3, 0.9]]


def test_steps_of_an_abandoned_episode_are_left_out():
    class FalseStart(gym.Wrapper):
        def reset(self, **keywords):
            self.env.reset(**keywords)
            self.env.step(1)
            return self.env.reset(**keywords)

    agent = cycling([0], "QBATuneK-v0", {"k_values": KS}, [FalseStart])
    assert set(qba_gym.simulate(agent, **SMALL).decisions["k"]) == {1}


def test_a_router_decides_at_each_arrival():
    run = qba_gym.simulate(cycling([0, 1, 1], "QBARouting-v0"), fleet={"replicas": 2}, **SMALL)
    assert run.decisions["replica"].tolist() == run.requests["replica"].tolist()
    np.testing.assert_allclose(run.decisions["time"], run.requests["arrival"])
    assert run.decisions["waiting"].max() > 0
    assert run.plot_decisions().axes[0].get_ylabel() == "Replica"


def test_a_rule_has_no_decisions():
    run = qba_gym.simulate(QBA(), **SMALL)
    for read in (lambda: run.decisions, run.plot_decisions):
        with pytest.raises(ValueError, match="only an agent has decisions"):
            read()


def area(axis):
    values, edges, _ = axis.patches[0].get_data()
    return (values * np.diff(edges)).sum()


def test_the_plot_shows_k_the_arrivals_and_the_queue():
    run = qba_gym.simulate(tuning_k(), **SMALL)
    k, load, queue = run.plot_decisions().axes
    assert k.get_yscale() == "log"
    np.testing.assert_allclose(k.lines[0].get_xydata(), run.decisions[["time", "k"]])
    assert area(load) == pytest.approx(300)
    assert area(queue) == pytest.approx((run.requests["start"] - run.requests["arrival"]).sum())
    assert {axis.get_xlim() for axis in run.plot_decisions(span=(1, 2)).axes} == {(1, 2)}
    assert run.plot_decisions(span=(-1, 1e-9))._repr_png_()
    for span, message in [((2, 1), "span must be"), ((1e5, 1e6), "nothing happens")]:
        with pytest.raises(ValueError, match=message):
            run.plot_decisions(span=span)


def test_many_steps_are_drawn_as_shares_and_their_mean():
    agent = cycling([0, 1], "QBAServing-v0", {"controls": ["k"], "k_values": [2, 4]})
    k = qba_gym.simulate(agent, **SMALL).plot_decisions().axes[0]
    assert (k.get_yscale(), set(k.collections[0].get_offsets()[:, 1])) == ("linear", {2, 4})
    assert k.lines[0].get_ydata().mean() == pytest.approx(3, abs=0.1)


def test_on_sessions_the_load_is_those_in_flight():
    turns = {"session": [1, 1, 2, 2], "arrival": [0, None, 1, None], "think": [None, 3, None, 5]}
    trace = pd.DataFrame({**turns, "prompt_tokens": [900, 1200] * 2, "response_tokens": 20})
    run = qba_gym.simulate(tuning_k(), workload={"trace": trace})
    load = run.plot_decisions().axes[1]
    assert load.get_ylabel() == "Sessions in flight"
    assert area(load) == pytest.approx((run.sessions["finish"] - run.sessions["arrival"]).sum())
