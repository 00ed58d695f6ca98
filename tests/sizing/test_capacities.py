"""Capacities that last, and workloads that are paced by them."""

import numpy as np
import pandas as pd
import pytest
from scenarios import ONE_AT_A_TIME, trace_of

import qba_gym
from qba_gym.baselines import FCFS, HRRN, Deadline
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_saturation_leaves_out_the_time_in_which_the_last_response_drains():
    lengths = pd.DataFrame({"prompt_tokens": 5, "response_tokens": [10] * 99 + [2010]})
    engine, workload = ONE_AT_A_TIME | {"max_running": 8}, {"trace": lengths, "rate": 1, "max_tokens": None}
    assert Source(resolve(engine=engine, workload=workload)).saturation(0) == pytest.approx(8 / 3, rel=0.1)


def test_a_longer_log_of_the_same_traffic_has_the_same_capacity_and_it_lasts(shared):
    rows = pd.read_csv(shared / "traces/azure2023_conv.csv").iloc[:, 1:].sample(frac=1, random_state=0)
    settings = {
        "scenario": "vllm-gb10",
        "objective": {"slo": {"ttft": 5, "tpot": 0.1}},
        "engine": {"fit": None},
    }
    short, long = (
        qba_gym.capacity(FCFS(), seeds=[42], workload={"trace": rows[:count], "rate": 1}, **settings)
        for count in (1000, 10_000)
    )
    assert short.rate == pytest.approx(long.rate, rel=0.15)
    run = qba_gym.simulate(FCFS(), workload={"trace": rows[:10_000], "rate": short.rate}, **settings)
    assert run.metrics["slo_attainment"] >= 0.9


def test_a_capacity_is_found_where_an_idle_server_is_the_slower_one():
    """Unclipped generated lengths also have a tail that no server outlasts."""
    settings = {"scenario": "vllm-gb10", "objective": {"slo": {"tpot": 0.006}}, "engine": {"fit": None}}
    with pytest.warns(UserWarning, match="only in episodes this short"):
        found = qba_gym.capacity(FCFS(), workload={"requests": 300}, **settings).rate
    idle, at, above = (
        qba_gym.evaluate(FCFS(), workload={"requests": 300, "rate": rate}, **settings)[
            "slo_attainment"
        ].mean()
        for rate in (0.01, found, 1.02 * found)
    )
    assert idle < above < 0.9 <= at


@pytest.mark.parametrize("policy", [FCFS(), HRRN()])
def test_load_paces_each_window_by_what_fcfs_can_sustain_on_it(policy):
    responses = np.repeat([10, 40], 100)
    trace = pd.DataFrame({"arrival": np.arange(200.0), "prompt_tokens": 5, "response_tokens": responses})
    for split, rate in (((0, 0.5), 0.8), ((0.5, 1), 0.2)):
        workload = {"trace": trace, "split": split, "load": 0.8}
        arrival = qba_gym.simulate(policy, engine=ONE_AT_A_TIME, workload=workload).requests["arrival"]
        assert 1 / arrival.diff().mean() == pytest.approx(rate, rel=0.02)


def test_load_and_rate_replace_each_other_but_cannot_be_given_together():
    loaded = resolve("paper-hard", workload={"load": 0.9})
    assert (loaded.workload.rate, resolve(loaded, workload={"rate": 3}).workload.load) == (None, None)
    with pytest.raises(ValueError, match="load and rate"):
        resolve(workload={"load": 0.9, "rate": 3})


def test_recommend_finds_the_threshold_that_lets_short_prompts_past_huge_ones(shared):
    engine = {"server": "vllm", "kv_capacity": 400_000, "token_budget": 4096}
    advice = qba_gym.recommend(
        "fcfs",
        engine=engine | {"base_time": 0.02, "time_per_token": 3e-4},
        workload={"trace": shared / "faults/second/rare_huge_prompts.csv", "max_tokens": None},
        objective={"slo": {"ttft": 3}},
    )
    assert advice.best.capacity.rate >= 0.7
    assert "--long-prefill-token-threshold" in advice.flags
    assert {option.token_budget for option in advice.options} == {4096}, "a budget that is given is kept"


def test_deadline_can_count_only_the_tokens_that_are_not_cached():
    cold = [(5 + index / 10, 2000, 2) for index in range(40)]
    trace = trace_of((0, 6144, 2), *cold, (6.05, 6244, 2))["trace"]
    ids = [range(12), *(range(100 * row, 100 * row + 4) for row in range(1, 41)), range(13)]
    settings = {
        "engine": {"server": "vllm", "kv_capacity": 200_000, "time_per_token": 1e-4, "token_budget": 2048},
        "workload": {
            "trace": trace.assign(hash_ids=[*map(list, ids)]),
            "max_tokens": None,
            "hash_tokens": 512,
        },
        "objective": {"slo": {"ttft": 2}},
    }
    runs = (qba_gym.simulate(Deadline(cache_weight=weight), **settings).requests for weight in (0, 1))
    whole, uncached = (
        run.query("prompt_tokens == 6244").eval("first_token - arrival").item() for run in runs
    )
    assert uncached < 0.7 < 2 < whole
