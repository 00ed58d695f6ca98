"""What `recommend` tells a serving engineer about a fleet."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

import qba_gym
from qba_gym.agents.store import SHIPPED
from qba_gym.baselines import FCFS, names
from qba_gym.baselines.routers import KvCost
from qba_gym.scenario import resolve
from qba_gym.sizing.commands import commands_for
from qba_gym.sizing.fleets import at_own_pace, size_fleet
from qba_gym.sizing.load_curve import unpaced_source
from qba_gym.sizing.setups import as_served, limits_to_try, named_policies, orders_to_try
from qba_gym.traffic.source import Source
from qba_gym.vllm.plan import plan_from

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ENGINE = {"server": "vllm", "kv_capacity": 100_000, "base_time": 0.02, "time_per_token": 1e-4}
SLO = {"slo": {"ttft": 2, "tpot": 0.05}}
DEADLINE = "deadline:urgency=2,cache_weight=1"
PINNED = {"token_budget": 2048, "long_prefill_tokens": 0}


def words_of(advice):
    return " ".join(str(advice).split())


def steady(count=1000):
    arrival = np.random.default_rng(0).exponential(1, count).cumsum()
    return pd.DataFrame({"arrival": arrival, "prompt_tokens": 1000, "response_tokens": 20})


@pytest.fixture(scope="module")
def qwen(shared):
    """Qwen3 32B on two H100s, with its estimated timing taken as sure."""
    server = qba_gym.estimate("h100", shared / "models/models/qwen3-32b", 2)
    return resolve(server, engine={"fit": None})


@pytest.fixture(scope="module")
def on_code(qwen, shared):
    settings = {
        "scenario": qwen,
        "workload": {"trace": shared / "traces/azure2023_code.csv"},
        "objective": SLO,
    }
    return qba_gym.recommend(DEADLINE, **settings), settings


def run_as(commands, replicas, router, settings):
    """The fleet that these commands start."""
    words = shlex.split(commands[0])
    flags = {flag: words[at + 1] for at, flag in enumerate(words[:-1]) if flag.startswith("--")}
    engine = {
        "token_budget": int(flags["--max-num-batched-tokens"]),
        "max_running": int(flags["--max-num-seqs"]),
        "long_prefill_tokens": int(flags.get("--long-prefill-token-threshold", 0)),
    }
    policy = FCFS()
    if "--additional-config" in flags:
        policy, options = plan_from(json.loads(flags["--additional-config"]))
        engine["max_wait"] = options.max_wait
    return qba_gym.simulate(policy, engine=engine, fleet={"replicas": replicas, "router": router}, **settings)


def test_the_best_without_the_plug_in_stands_beside_the_best_with_it(on_code):
    advice, settings = on_code
    assert advice.replicas < advice.fcfs_replicas < advice.current_replicas
    assert ["--scheduler-cls" in each[0] for each in (advice.commands, advice.fcfs_commands)] == [True, False]
    assert f"Without the plug-in, it needs {advice.fcfs_replicas} replicas" in words_of(advice)
    assert advice.fcfs_commands[0] in str(advice)
    bare = [advice.commands[0].partition(" --scheduler-cls")[0]]
    left = run_as(bare, advice.replicas, advice.router, settings).metrics["slo_attainment"]
    assert left < 0.9
    assert f"Removing the plug-in from this fleet leaves {left:.1%}" in words_of(advice)


def test_it_names_the_metric_to_watch_and_the_figure_to_expect(on_code):
    advice, settings = on_code
    requests = run_as(advice.commands, advice.replicas, advice.router, settings).requests
    expected = requests.eval("(finish - first_token) / (response_tokens - 1)").quantile(0.9)
    assert (
        "Watch the time per token, which is vllm:request_time_per_output_token_seconds. Expect 90% of "
        f"requests to be within {expected:#.3g} s"
    ) in words_of(advice)


def test_no_change_is_advised_where_one_replica_already_suffices(qwen, azure):
    workload = {"trace": azure, "split": (0, 0.25), "rate": 3}
    advice = qba_gym.recommend(DEADLINE, scenario=qwen, workload=workload, objective=SLO)
    assert advice.options[-1].capacity.gain_low > 0.03, "it would carry more"
    assert (advice.best, advice.current_replicas, advice.replicas) == (advice.current, 1, 1)
    assert "nothing that was tried saves a replica" in words_of(advice)
    assert "--scheduler-cls" not in advice.commands[0] + str(advice)


@pytest.mark.parametrize("trace", [steady(), steady().drop(columns="arrival")], ids=["times", "lengths"])
def test_a_fleet_is_sized_for_the_rate_that_is_given(trace, recwarn):
    workload = {"trace": trace, "rate": 100}
    settings = {"engine": ENGINE | PINNED, "workload": workload, "objective": SLO}
    advice = qba_gym.recommend([], **settings)
    assert not [each for each in recwarn if "no effect" in str(each.message)]
    assert "at 100 a second" in words_of(advice)
    enough, too_few = (
        qba_gym.simulate(FCFS(), fleet={"replicas": advice.current_replicas - less}, **settings)
        for less in (0, 1)
    )
    assert too_few.metrics["slo_attainment"] < 0.9 <= enough.metrics["slo_attainment"]


def test_generated_traffic_at_a_given_rate_gets_a_fleet_that_lasts():
    settings = {"engine": ENGINE | PINNED, "workload": {"rate": 100, "requests": 2000}, "objective": SLO}
    replicas = qba_gym.recommend([], **settings).current_replicas
    source = Source(resolve(**settings))
    each, rate = 0.95 * source.saturation(42), 2000 / source.draw(42).arrival[-1]
    assert 0 < (replicas - 1) * each < rate <= replicas * each


def test_the_busiest_stretch_of_a_long_trace_keeps_its_share_of_the_rate(monkeypatch):
    monkeypatch.setattr("qba_gym.sizing.fleets._LONGEST_SIZED", 300)
    gaps = np.where((np.arange(1000) > 500) & (np.arange(1000) <= 800), 0.1, 1)
    given = resolve(engine=ENGINE, workload={"trace": steady().assign(arrival=gaps.cumsum())})
    twice = 2 * 1000 / gaps[1:].sum()
    assert Source(at_own_pace(given, (0, 1), rate=twice)).draw(42).arrival[-1] == pytest.approx(29.9 / 2)


def test_times_in_whole_seconds_are_not_one_burst_at_every_rate(shared):
    settings = {
        "scenario": "vllm-rtx4090-llama31-8b",
        "workload": {"trace": shared / "faults/third/whole_seconds.csv"},
        "objective": {"slo": {"ttft": 1, "tpot": 0.1}},
    }
    advice = qba_gym.recommend("fcfs", engine=PINNED, **settings)
    assert advice.best.capacity.rate > 0.5
    assert 1 < advice.replicas <= advice.current_replicas <= 12
    assert run_as(advice.commands, advice.replicas, advice.router, settings).metrics["slo_attainment"] >= 0.9


def test_requests_that_a_fine_clock_ties_stay_together():
    arrival = np.repeat(steady(250)["arrival"].to_numpy(), 4)
    fine, coarse = (
        unpaced_source(resolve(engine=ENGINE, workload={"trace": steady().assign(arrival=times)})).draw(42)
        for times in (arrival, arrival.round())
    )
    assert (len({*fine.arrival}), len({*coarse.arrival})) == (250, 1000)
    assert coarse.arrival[-1] == pytest.approx(1000)


def test_mooncake_gets_a_fleet_and_a_count_of_what_no_fleet_can_serve(qwen, downloaded):
    settings = {"scenario": qwen, "workload": {"trace": "mooncake-conversation"}, "objective": SLO}
    advice = qba_gym.recommend([], engine=PINNED, **settings)
    metrics = run_as(advice.commands, advice.replicas, advice.router, settings).metrics
    assert metrics["slo_attainment"] >= 0.9
    assert metrics["rejections"] > 500
    assert f"No fleet can serve {metrics['rejections']:.0f} of the requests" in words_of(advice)


@pytest.mark.parametrize("share", [None, 0.25])
def test_an_agent_has_the_classes_that_the_plug_in_would_give_it(share, tmp_path):
    folder = shutil.copytree(SHIPPED / "ppo-k-size", tmp_path / "agent")
    if share:
        stored = json.loads((folder / "agent.json").read_text())
        stored["terms"]["long_share"] = stored["scenario"]["predictor"]["long_share"] = share
        (folder / "agent.json").write_text(json.dumps(stored))
    source = as_served(resolve(engine=ENGINE, workload={"trace": steady()}))
    [setup] = orders_to_try(named_policies(folder, []), source)
    served = plan_from({"qba_gym": {"policy": str(folder)}}).options
    assert (served.long_by, served.long_share or 0.6) == ("size", share or 0.6)
    assert dict(setup.scenario(source.scenario).predictor) == dict(served.predictor)


def test_on_an_old_calibration_only_budgets_near_the_measured_one_are_tried():
    server = resolve(engine=ENGINE | {"timing": "knee", "token_budget": 2048, "fit": {"token_budget": 2048}})
    with pytest.warns(UserWarning, match="holds only near the token budgets that were measured"):
        advice = qba_gym.recommend(
            "hrrn", scenario=server, workload={"trace": steady(), "rate": 30}, objective=SLO
        )
    assert {(each.token_budget, each.long_prefill_tokens) for each in advice.options} == {(2048, 0)}
    assert "--max-num-batched-tokens 2048" in advice.commands[0]
    assert len(limits_to_try(resolve(server, engine={"timing": "roofline"}).engine, ())[0]) == 7


@pytest.mark.parametrize(("expert_time", "is_data_parallel"), [(0, True), (0.001, False)])
def test_a_mixture_of_experts_gets_separate_servers_and_a_router(expert_time, is_data_parallel):
    engine, workload = ENGINE | {"expert_time": expert_time}, {"trace": steady(), "rate": 15}
    paced = resolve(engine=engine, workload=workload, objective=SLO, fleet={"router": "vllm-balancer"})
    commands = size_fleet(paced, [], [], 0.9).best.commands
    assert ("--data-parallel-size" in commands[0], len(commands)) == (is_data_parallel, 2 - is_data_parallel)


def test_dynamo_needs_no_etcd_and_hears_no_events_that_nobody_sends():
    for caches in (True, False):
        commands = commands_for(KvCost(), 2, "-x", resolve(engine=ENGINE | {"prefix_caching": caches}).engine)
        assert all("--discovery-backend file" in command for command in commands)
        assert ("--kv-events-config" in commands[0], "--no-router-kv-events" in commands[1]) == (
            caches,
            not caches,
        )


@pytest.mark.parametrize("router", ["round-robin", "vllm-balancer", "lmetric", "kv-cost"])
def test_every_command_names_the_servers_model(router):
    engine = resolve(engine=ENGINE | {"hardware": {"model": "my models/it's"}}).engine
    commands = commands_for(names.parse_baseline(router), 2, "-x", engine)
    assert "my models/it's" in shlex.split(commands[0])
    assert "MODEL" not in "".join(commands)
