"""Priorities: who starts, what each tier costs, and where they come from."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scenarios import ONE_AT_A_TIME, play, random_vllm_scenario, trace_of, with_priorities

import qba_gym
from qba_gym.baselines import FCFS, HRRN, QBA, Deadline, Priority
from qba_gym.scenario import resolve

BY_PRIORITY = ONE_AT_A_TIME | {"scheduling_policy": "priority"}
TWO_TIERS = {"requests": 300, "rate": 30, "priorities": {0: 0.7, 10: 0.3}}
SERVER = {"server": "vllm", "base_time": 0.003, "kv_capacity": 20_000, "scheduling_policy": "priority"}


def workload_of(priorities, gap=0.0, prompts=None):
    rows = [(gap * row, prompts[row] if prompts else 5, 1) for row in range(len(priorities))]
    return {"trace": trace_of(*rows)["trace"].assign(priority=priorities)}


def started(policy, workload, **engine):
    return qba_gym.simulate(policy, engine=BY_PRIORITY | engine, workload=workload).requests.sort_values(
        "start"
    )


@pytest.mark.parametrize(
    ("engine", "order"),
    [
        ({"scheduling_policy": "fcfs"}, "95550000000"),
        ({}, "00000005559"),
        ({"tier_quota": 2}, "00900500505"),
    ],
)
def test_the_longest_waiting_worse_tier_gets_one_start_in_each_quota(engine, order):
    requests = started(FCFS(), workload_of([9, 5, 5, 5, *[0] * 7]), **engine)
    assert "".join(map(str, requests["priority"])) == order


def test_a_flood_that_never_queues_up_cannot_starve_the_lower_tier_either():
    workload = workload_of([0, 1, *[0] * 40])
    workload["trace"]["arrival"] = [0, 0, *(0.1 * np.arange(40) + 0.05)]
    assert [
        started(FCFS(), workload, **engine)["priority"].argmax() for engine in ({}, {"tier_quota": 3})
    ] == [41, 3]


def test_a_policy_and_the_guard_order_only_within_a_tier():
    workload = workload_of([1, 1, 0, 0], prompts=[9, 1, 8, 2])
    shortest = Priority(lambda waiting, now: -waiting.prompt_tokens * (len({*waiting.priority}) == 1))
    assert [*started(shortest, workload).index] == [3, 2, 1, 0]
    assert [*started(shortest, workload, max_wait=0.05).index] == [3, 2, 0, 1]
    ignored = started(Priority(lambda waiting, now: -waiting.priority), workload, scheduling_policy="fcfs")
    assert [*ignored.index] == [2, 3, 0, 1]


def test_each_tier_has_its_own_slo_and_weight():
    objective = {
        "measure": "slo",
        "slo": {"ttft": 0.15},
        "tiers": {10: {"slo": {"ttft": 0.35}, "weight": 0.2}},
    }
    run = qba_gym.simulate(
        FCFS(), engine=BY_PRIORITY, workload=workload_of([10, 10, 0, 0]), objective=objective
    )
    columns = ["requests", "mean_ttft", "slo_attainment", "cost"]
    np.testing.assert_allclose(run.by_tier.loc[[0, 10], columns], [[2, 0.15, 0.5, 0.5], [2, 0.35, 0.5, 0.1]])
    assert (run.metrics["cost"], run.metrics["tier_10_mean_ttft"]) == pytest.approx((0.3, 0.35))


@pytest.mark.filterwarnings("ignore:objective.tiers has priority", "ignore:engine.tier_quota has no effect")
@pytest.mark.parametrize("measure", ["wait", "ttft", "latency", "slo"])
def test_rewards_add_up_to_the_weighted_cost_and_a_fork_keeps_every_tier(measure):
    tiers = {0: {"weight": 3}, 1: {"weight": 0, "slo": {"latency": 1}}, -3: {"weight": 0.3}}
    for seed in range(10):
        scenario = with_priorities(random_vllm_scenario(seed), seed)
        scenario["engine"]["tier_quota"] = [None, 2][seed % 2]
        scenario["objective"] = {"measure": measure, "slo": {"ttft": 0.3}, "tiers": tiers}
        cost = qba_gym.simulate(QBA(), **scenario).metrics["cost"]
        for reference, expected in ((None, -cost * len(scenario["workload"]["trace"])), ("qba", 0)):
            env = gym.make("QBATuneK-v0", reference=reference, **scenario)
            rule = QBA().bind(env)
            total, metrics, _ = play(env, lambda observation, rule=rule: rule.predict(observation)[0])
            assert (total, metrics["cost"]) == pytest.approx((expected, cost))


def test_a_view_shows_every_tier_and_the_observation_what_waits_in_the_others():
    scenario = {"engine": BY_PRIORITY, "workload": workload_of([7, 7, 7, 2, 2])}
    tiers, plain = (
        gym.make("QBAServing-v0", observation=name, **scenario) for name in ("tiers", "scale_free")
    )
    observation, rest = ((env.reset(seed=0), env.step([0, 0, 0]))[1][0] for env in (tiers, plain))
    assert [*tiers.unwrapped.view.waiting.priority] == [7, 7, 7, 2]
    assert np.expm1(2 * observation[:4]) == pytest.approx([2, 0, 3, 0.1], abs=1e-5)
    assert (observation[4:] == rest).all()
    assert observation in tiers.observation_space


def test_capacity_holds_for_the_worst_tier_that_counts():
    def capacity(**tier):
        objective = {"slo": {"ttft": 0.1}, "tiers": {10: tier}}
        workload = TWO_TIERS | {"requests": 5000, "rate": None, "priorities": {0: 0.95, 10: 0.05}}
        rate = qba_gym.capacity(
            FCFS(), seeds=[42], engine=SERVER, workload=workload, objective=objective
        ).rate
        run = qba_gym.simulate(FCFS(), engine=SERVER, workload=workload | {"rate": rate}, objective=objective)
        return rate, run.by_tier["slo_attainment"]

    tight = {"slo": {"ttft": 0.012}}
    (strict, attained), (exempt, _) = capacity(**tight), capacity(**tight, weight=0)
    assert attained[0] > attained[10] >= 0.9
    assert exempt > 1.05 * strict


def test_recommend_keeps_the_priorities():
    settings = {"engine": SERVER | {"tier_quota": 8, "token_budget": 512}, "objective": {"slo": {"ttft": 1}}}
    flags = qba_gym.recommend("fcfs", workload=TWO_TIERS | {"requests": 2000, "rate": None}, **settings).flags
    assert "--scheduling-policy priority" in flags
    assert '"tier_quota": 8' in flags


def test_tiers_survive_a_file_and_the_command_prints_each(cli, tmp_path):
    scenario = resolve(
        engine=SERVER, workload=TWO_TIERS, objective={"tiers": {10: {"slo": {"ttft": 60}, "weight": 0.2}}}
    )
    scenario.save(tmp_path / "tiers.toml")
    assert resolve("tiers.toml") == scenario
    table = qba_gym.evaluate({"hrrn": HRRN()}, [42, 43], scenario=scenario)
    flags = [
        "--engine",
        "server=vllm,base_time=0.003,kv_capacity=20000,scheduling_policy=priority",
        "--seeds",
        "42-43",
    ]
    flags += ["--workload", "requests=300,rate=30,priorities.0=0.7,priorities.10=0.3"]
    done = cli(
        "evaluate",
        "hrrn",
        *flags,
        "--objective",
        "tiers.10.slo.ttft=60,tiers.10.weight=0.2",
        "--csv",
        "out.csv",
    )
    assert "Each tier's own means" in done.stdout
    assert [*pd.read_csv("out.csv")["tier_10_cost"]] == pytest.approx([*table["tier_10_cost"]])


def test_a_tiers_settings_are_laid_over_those_below():
    below = resolve(objective={"tiers": {10: {"slo": {"ttft": 60}, "weight": 0.2}, 5: {"weight": 3}}})
    above = resolve(below, objective={"tiers": {"10": {"slo": {"tpot": 1}}, 0: {"weight": 2}}})
    tiers = {10: {"slo": {"ttft": 60, "tpot": 1}, "weight": 0.2}, 5: {"weight": 3}, 0: {"weight": 2}}
    assert above == resolve(objective={"tiers": tiers})


def test_a_tier_or_a_quota_that_no_request_can_meet_brings_a_warning():
    with pytest.warns(UserWarning, match=r"priority 1, but requests have only \[0, 10\]"):
        qba_gym.simulate(FCFS(), engine=SERVER, workload=TWO_TIERS, objective={"tiers": {1: {"weight": 2}}})
    with pytest.warns(UserWarning, match="tier_quota has no effect"):
        qba_gym.simulate(FCFS(), engine=SERVER | {"tier_quota": 2}, workload={"requests": 9})


def test_a_tiers_metric_can_be_tuned_and_plotted(cli, tmp_path):
    scenario = resolve(engine=SERVER, workload=TWO_TIERS, objective={"measure": "slo", "slo": {"ttft": 0.05}})
    tuned = qba_gym.tune(
        HRRN, {"exponent": [0, 1]}, metric="tier_0_slo_attainment", seeds=[1000], jobs=1, scenario=scenario
    )
    assert (
        tuned.score == tuned.table["tier_0_slo_attainment"].max() > tuned.table["tier_0_slo_attainment"].min()
    )
    scenario.save(tmp_path / "tiers.toml")
    flags = [
        "--scenario",
        "tiers.toml",
        "--seeds",
        "42-43",
        "--plot",
        "p.png",
        "--plot-metrics",
        "tier_0_cost,tier_10_cost",
    ]
    assert cli("evaluate", "fcfs", "hrrn", *flags).returncode == 0


@pytest.mark.filterwarnings("ignore:.*priorities are not used")
def test_a_priority_column_of_words_stops_only_those_who_need_it(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "arrival,prompt_tokens,response_tokens,Priority\n0,5,5,\n1,5,5,high\n"
    )
    with pytest.warns(UserWarning, match="its priorities are not used"):
        assert "priority" not in qba_gym.simulate(FCFS(), workload={"trace": path}).requests
    with pytest.raises(
        ValueError, match=r"line 3, column 'Priority': 'high'.*write each priority as a number"
    ):
        qba_gym.simulate(FCFS(), engine=SERVER, workload={"trace": path})
    path.write_text(path.read_text().replace("high", "-2"))
    assert [*qba_gym.load_trace(path)["priority"]] == [0, -2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": SERVER, "workload": workload_of(range(17))}, "17 priorities, and the limit is 16"),
        ({"workload": {"priorities": dict.fromkeys(range(20), 0.05)}}, "at most 16"),
        ({"workload": {"priorities": {0: 0.5}}}, "must add up to 1"),
        ({"workload": {"priorities": {"gold": 1}}}, "integer"),
        ({"engine": {"scheduling_policy": "priority"}}, 'a setting of server = "vllm"'),
        ({"engine": {"server": "vllm", "tier_quota": 3}}, "needs scheduling_policy"),
    ],
)
def test_bad_tiers_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.simulate(FCFS(), **settings)


@pytest.mark.parametrize(
    ("objective", "order"),
    [
        ({"slo": {"ttft": 10}}, [0, 1, 2]),
        ({"slo": {"ttft": 10}, "tiers": {5: {"slo": {"ttft": 0.01}}}}, [0, 2, 1]),  # it is late at once
        ({"slo": {"ttft": 0.01}, "tiers": {9: {"slo": {"ttft": 10}}}}, [0, 2, 1]),  # only the other is not
        ({"slo": {"ttft": 0.01}, "tiers": {9: {"slo": {"tpot": 1}}}}, [0, 2, 1]),  # which cannot be
        ({"tiers": {5: {"slo": {"ttft": 0.01}}}}, [0, 2, 1]),
    ],
)
def test_deadline_goes_by_each_requests_own_limit(objective, order):
    workload = workload_of([0, 5, 9], gap=0.001, prompts=[5, 5, 8])
    run = qba_gym.simulate(Deadline(), engine=ONE_AT_A_TIME, workload=workload, objective=objective)
    assert run.requests["start"].argsort().tolist() == order
