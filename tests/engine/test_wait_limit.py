"""An SLO's limit on the wait: what it counts, and when a miss is charged."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Oracle
from scenarios import ONE_AT_A_TIME, play, scenarios, trace_of

import qba_gym
from qba_gym.baselines import FCFS, Deadline
from qba_gym.scenario import Engine

# They start at 0, 1 and 2 s, have their first tokens 0.1 s later, and take 1 s each.
IN_TURN = {"scenario": "paper", "engine": ONE_AT_A_TIME, "workload": trace_of(*[(0, 10, 10)] * 3)}


def missing(**limits):
    return {"measure": "slo", "slo": limits}


@pytest.mark.filterwarnings("ignore:objective.tail_power has no effect")
@settings(max_examples=150)
@given(scenarios(), st.sampled_from([0.004, 0.03]), st.sampled_from([None, 0.05, 0.3]))
def test_misses_follow_the_oracle_and_each_is_charged_once(scenario, wait, timeout):
    scenario["engine"]["aging_reference"] = "history"
    scenario["workload"]["timeout"] = timeout
    scenario["objective"] |= missing(wait=wait, ttft=0.02, latency=0.2)
    oracle = Oracle(scenario["workload"]["trace"], Engine(**scenario["engine"]), timeout=timeout or np.inf)
    times = [(r.arrival, r.start, r.first_token, r.finish) for r in oracle.run("QBA", 2).requests]
    times = np.array(times, float)
    attained = (times[:, 1:] - times[:, :1] <= [wait, 0.02, min(0.2, timeout or np.inf)]).all(axis=1)
    total, metrics, _ = play(gym.make("QBAServing-v0", controls=["k"], **scenario), lambda _: 1)
    assert (metrics["slo_attainment"], metrics["cost"]) == pytest.approx(
        (attained.mean(), 1 - attained.mean())
    )
    assert total == -np.sum(~attained)


@pytest.mark.parametrize(
    ("limits", "attained"), [({"wait": 1.05}, 2), ({"ttft": 1.05}, 1), ({"wait": 0.5}, 1)]
)
def test_the_wait_ends_at_admission(limits, attained):
    metrics = qba_gym.simulate(FCFS(), objective={"slo": limits}, **IN_TURN).metrics
    assert (metrics["slo_attainment"], metrics["goodput"]) == pytest.approx((attained / 3, attained / 3))


def test_time_spent_preempted_is_no_part_of_it():
    """Both start at once, and then outgrow the cache."""
    engine = ONE_AT_A_TIME | {"max_running": 2, "kv_capacity": 96}
    scenario = {"scenario": "paper", "engine": engine, "workload": trace_of(*[(0, 10, 60)] * 2)}
    metrics = qba_gym.simulate(FCFS(), objective={"slo": {"wait": 0.01}}, **scenario).metrics
    assert metrics["cost"] > 1, "the measure does count that time"
    assert (metrics["preemptions"], metrics["max_wait"], metrics["slo_attainment"]) == (1, 0, 1)


def test_a_miss_is_charged_at_admission_before_the_first_token():
    """The second prompt takes three batches, from 1 s on."""
    scenario = IN_TURN | {"workload": trace_of((0, 10, 10), (0, 40, 10))}
    scenario["engine"] = ONE_AT_A_TIME | {"token_budget": 16}
    charged = {}
    for limit in ("wait", "ttft"):
        env = gym.make("QBAServing-v0", objective=missing(**{limit: 0.5}), **scenario)
        env.reset()
        while not env.step(env.action_space.sample())[1]:
            pass
        charged[limit] = env.unwrapped.view.time
    assert charged["ttft"] - charged["wait"] > 0.15


def test_a_tier_has_its_own_limit():
    workload = {"trace": IN_TURN["workload"]["trace"].assign(priority=[0, 0, 10])}
    objective = missing(wait=0.5) | {"tiers": {10: {"slo": {"wait": 2.05}}}}
    run = qba_gym.simulate(FCFS(), objective=objective, **IN_TURN | {"workload": workload})
    assert run.by_tier["slo_attainment"].to_dict() == {0: 0.5, 10: 1}


@pytest.mark.parametrize(("routes", "misses"), [((0, 0, 0), 2), ((0, 1, 0), 1)])
def test_a_router_is_charged_for_each_request_that_it_makes_wait(routes, misses):
    keywords = {"reference": None, "fleet": {"replicas": 2}, "objective": missing(wait=0.5)}
    env, actions = gym.make("QBARouting-v0", **keywords, **IN_TURN), iter(routes)
    total, metrics, _ = play(env, lambda _: next(actions))
    assert (-total, 3 * metrics["cost"]) == pytest.approx((misses, misses))


def test_deadline_still_needs_a_limit_on_the_first_token():
    with pytest.raises(ValueError, match=r"set objective\.slo\.ttft"):
        qba_gym.simulate(Deadline(), objective=missing(wait=1))


def test_the_command_finds_a_capacity_under_it(cli):
    printed = cli("capacity", "fcfs", "--slo", "wait=0.5", "--requests", "200", "--seeds", "1-4").stdout
    assert "The binding limit is the wait for admission." in " ".join(printed.split())
