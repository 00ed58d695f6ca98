"""A fleet's replicas are lone servers, and its router knows only the past."""

import numpy as np
import pandas as pd
import pytest
from scenarios import ONE_AT_A_TIME, random_fleet, trace_of

import qba_gym
from qba_gym.baselines import FCFS, HRRN, QBA, Priority
from qba_gym.baselines.names import ROUTERS
from qba_gym.baselines.running import fleet_for, pair_of, run_baseline
from qba_gym.engine.clients import FINISHED, PENDING, REJECTED
from qba_gym.engine.requests import rows_of
from qba_gym.routers import CacheAware, LeastLoaded, LMetric, RoundRobin, Score
from qba_gym.scenario import Fleet, resolve
from qba_gym.sizing.capacity import searches
from qba_gym.traffic.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RESULTS = [
    "arrival",
    "start",
    "first_token",
    "finish",
    "delay",
    "cached_tokens",
    "outcome",
    "predicted_class",
]
RESULTS += ["predicted_tokens", "promoted"]


def run_of(seed, **changes):
    scenario = resolve(resolve(**random_fleet(seed)), **changes)
    requests, (router, scheduler) = Source(scenario).draw(seed), pair_of(None, scenario)
    return run_baseline(router, scenario, requests), scenario, requests, scheduler


def assert_same(ours, theirs, seed):
    for field in RESULTS:
        np.testing.assert_array_equal(ours[field], theirs[field], f"{field} of seed {seed}")


def test_a_fleet_of_one_is_a_lone_server():
    for seed in range(250):
        fleet, scenario, requests, scheduler = run_of(seed, fleet={"replicas": 1})
        lone = run_baseline(scheduler, scenario, requests)
        assert type(lone) is not type(fleet)
        assert_same(fleet.requests(0), lone.requests(0), seed)
        assert fleet.metrics(0) == lone.metrics(0)
        logged = lone.history(0).preemptions.tolist()  # a small fleet has room for more of them
        assert fleet.history(0).preemptions[: len(logged)].tolist() == logged


def test_each_replica_is_a_lone_server_with_the_requests_that_it_was_sent():
    preemptions = hits = 0
    for seed in range(250):
        fleet, scenario, requests, scheduler = run_of(seed)
        done = fleet.requests(0)
        if scenario.workload.concurrency and scenario.workload.timeout and scenario.predictor.learned:
            continue  # a replay would send a client's next request before learning from its time-out
        requests = requests._replace(arrival=done["arrival"])  # which a closed loop has worked out
        alone = resolve(scenario, fleet={"replicas": 1}, workload={"concurrency": None, "warmup": 0})
        for replica in np.unique(done["replica"][done["outcome"] != REJECTED]):
            own = done["replica"] == replica
            assert_same(done[own], run_baseline(scheduler, alone, rows_of(requests, own)).requests(0), seed)
        preemptions, hits = preemptions + fleet.metrics(0)["preemptions"], hits + done["cached_tokens"].any()
    assert min(preemptions, hits) > 30


def test_requests_blocks_and_the_routers_counts_are_conserved():
    for seed in range(250, 400):
        fleet, scenario, _, _ = run_of(seed)
        done, sims, loads = fleet.requests(0), fleet.fleets.sims, fleet.loads(0)
        assert (done["outcome"] != PENDING).all()
        assert sorted(fleet.finished(0, 0)) == list(range(len(done)))
        assert (np.bincount(done["replica"], minlength=fleet.replicas) == sims.traffic["finished"]).all()
        assert set(loads[["in_flight", "prefill", "held"]].tolist()) == {(0, 0, 0)}
        if scenario.engine.server == "vllm":
            assert (sims.server.state["free_blocks"] == sims.server.limits["usable_blocks"]).all()
        if clients := scenario.workload.concurrency:
            served = done[done["outcome"] == FINISHED]
            arrived = served["arrival"][:, None] >= served["arrival"]
            assert (arrived & (served["arrival"][:, None] < served["finish"])).sum(1).max(
                initial=0
            ) <= clients


def knowledge_at(cut, router, scheduler, scenario, requests):
    """All that the router holds at each arrival up to this one, with its choice."""
    fleet, seen = fleet_for(router, scheduler, scenario, len(requests.arrival), requests.prefixes), []
    fleet.load(0, requests)
    for _ in range(cut + 1):
        seen.append((fleet.progress["advice"].item(0), fleet.loads(0).tolist()))
        fleet.send(0, [seen[-1][0]])
    return seen


def test_nothing_after_an_arrival_changes_its_route():
    """Later requests change, and so does every response that has yet to end."""
    changed = 0
    for seed in range(200):
        # With async scheduling vLLM itself skips a request whose last token is on its way.
        settings = random_fleet(seed)
        sync = {"async_scheduling": False} if settings["engine"].get("server") == "vllm" else {}
        fleet, scenario, requests, scheduler = run_of(seed, workload={"concurrency": None}, engine=sync)
        if scenario.engine.server != "vllm":  # whose batches are sized for the responses that end in them
            continue
        done, rng = fleet.requests(0), np.random.default_rng(seed)
        cut = int(rng.integers(len(done)))
        later, room = np.arange(len(done)) > cut, fleet.fleets.sims.config["longest_request"][0]
        is_open = (done["finish"] > requests.arrival[cut]) | later
        longer = is_open & (requests.prompt_tokens + requests.response_tokens + 3 <= room)
        other = requests._replace(
            arrival=requests.arrival + later * rng.choice([0, 0.003, 1]),
            response_tokens=requests.response_tokens + 3 * longer,
        )
        changed += (longer & ~later).sum()
        router = pair_of(None, scenario)[0]
        before, after = (knowledge_at(cut, router, scheduler, scenario, each) for each in (requests, other))
        assert before == after, seed
    assert changed > 300


def seen_by_a_router(rows, interval=0.05, **scenario):
    seen = []

    def first(replicas, request):
        seen.append(replicas[0].copy())
        return [1, 0]

    engine = ONE_AT_A_TIME | scenario.pop("engine", {})
    workload = trace_of(*rows) | scenario.pop("workload", {})
    qba_gym.simulate(Score(first, interval=interval), workload=workload, engine=engine, fleet={"replicas": 2})
    return pd.DataFrame(np.array(seen))


def test_a_router_hears_of_a_batch_only_when_it_ends():
    """The first request has its first token at 0.1 s and its last at 1 s."""
    seen = seen_by_a_router([(0, 40, 10), (0.05, 7, 1), (0.15, 5, 1), (0.95, 3, 1), (1.05, 2, 1)])
    assert seen["in_flight"].tolist() == [0, 1, 2, 3, 3]
    assert seen["prefill_tokens"].tolist() == [0, 40, 7, 12, 15]
    assert seen["held_tokens"].tolist() == [0, 40, 47, 52, 15]


def test_reports_are_as_stale_as_their_interval():
    rows = [(0, 40, 10), (0.01, 7, 1), (0.4, 7, 1), (0.6, 7, 1), (0.99, 7, 1), (9, 7, 1)]
    seen = seen_by_a_router(rows, interval=0.5)
    assert seen["running"].tolist() == [0, 0, 0, 1, 1, 0]
    assert seen["waiting"].tolist() == [0, 0, 0, 2, 2, 0]
    assert (seen["kv_share"] * (8192 - 16)).round().tolist() == [0, 0, 0, 48, 48, 0]


def test_a_router_that_hears_caches_sees_blocks_that_decoding_has_erased():
    """A pool of 10 blocks caches 4 of the first prompt, and the second request then grows into them."""
    trace = trace_of((0, 64, 1), (1, 16, 140), (2, 65, 1), (14.9, 65, 1))["trace"]
    workload = {"trace": trace.assign(hash_ids=[[1], [2], [1, 3], [1, 4]]), "hash_tokens": 64}
    seen = []
    router = Score(lambda replicas, request: seen.append(replicas.cached_tokens[0]) or [request.id < 2, 0.5])
    qba_gym.simulate(
        router, workload=workload, engine=ONE_AT_A_TIME | {"kv_capacity": 176}, fleet={"replicas": 2}
    )
    assert seen == [0, 0, 64, 0]


def test_a_large_fleets_sieve_changes_no_route(monkeypatch):
    def routes():
        fleet = {"replicas": 70, "router": "kv-cost:overlap_score_credit=4"}
        return [run_of(seed, fleet=fleet)[0].requests(0)["replica"].tolist() for seed in range(40)]

    sieved = routes()
    monkeypatch.setattr("qba_gym.engine.fleet.driver._FEW_REPLICAS", 256)
    assert routes() == sieved


def test_results_name_each_requests_replica_and_the_imbalance():
    scenario = {"workload": trace_of((0, 10, 10), (0, 30, 10), (0, 10, 10)), "engine": ONE_AT_A_TIME}
    run = qba_gym.simulate(RoundRobin(), **scenario, fleet={"replicas": 4})
    assert run.requests["replica"].tolist() == [0, 1, 2]
    assert (run.metrics["imbalance"], run.metrics["batches"], run.metrics["max_wait"]) == (1.0, 30, 0)
    assert "replica" not in qba_gym.simulate(FCFS(), **scenario).requests


def test_the_policy_replaces_the_router_or_the_scheduler():
    fleet, workload = (
        {"replicas": 3, "router": "least-loaded", "scheduler": "hrrn"},
        {"requests": 400, "rate": 120},
    )

    def metrics(policy, **changes):
        return qba_gym.simulate(policy, workload=workload, fleet=fleet | changes).metrics

    assert metrics(LeastLoaded()) == metrics(HRRN()) == metrics(HRRN(), scheduler="qba")
    assert metrics(LMetric()) == metrics(HRRN(), router=LMetric()) != metrics(HRRN())
    assert metrics(QBA(k=2)) == metrics(LeastLoaded(), scheduler=QBA(k=2)) != metrics(HRRN())


def test_load_is_a_share_of_what_all_replicas_sustain():
    spans = [
        Source(resolve(workload={"load": 0.9, "requests": 200}, fleet={"replicas": count}))
        .draw(1)
        .arrival[-1]
        for count in (1, 4)
    ]
    assert spans[0] == pytest.approx(4 * spans[1])


def test_a_fleet_is_saved_with_its_scenario_and_a_lone_server_leaves_it_out(tmp_path):
    scenario = resolve(fleet={"replicas": 3, "router": CacheAware(0.5)})
    scenario.save(tmp_path / "fleet.toml")
    resolve().save(tmp_path / "lone.toml")
    assert resolve(tmp_path / "fleet.toml").fleet == Fleet(
        replicas=3, router="cache-aware:cache_threshold=0.5"
    )
    assert "fleet" not in (tmp_path / "lone.toml").read_text()


def test_sweeps_tuning_and_capacity_take_fleets():
    scenario = {"workload": {"requests": 200}, "progress": False, "jobs": 1}
    grid = {"fleet.replicas": [1, 2], "fleet.scheduler": ["fcfs", HRRN()], "policy.cache_threshold": [0.5]}
    table = qba_gym.sweep(CacheAware(), grid, [1], **scenario)
    assert table["imbalance"].isna().tolist() == [True, True, False, False]
    assert table["cost"].is_unique
    tuned = qba_gym.tune(ROUTERS["least-delay"], seeds=[1], fleet={"replicas": 2}, **scenario)
    assert tuned.score == tuned.table["cost"].min() < tuned.table["cost"].max()

    slo = {"objective": {"slo": {"ttft": 1}}, "workload": {"requests": 1000}, "seeds": [1]}
    one, four = (qba_gym.capacity(LeastLoaded(), fleet={"replicas": count}, **slo) for count in (1, 4))
    assert four.saturation == pytest.approx(4 * one.saturation)
    assert 3.9 * one.rate < four.rate < four.saturation


def test_a_fleets_saturation_counts_the_hits_that_its_router_brings():
    """Twelve conversations fit four caches, but not one."""
    talks = np.random.default_rng(0).integers(12, size=600)
    trace = trace_of(*((index, 513, 2) for index in range(600)))["trace"]
    scenario = {
        "workload": {"trace": trace.assign(hash_ids=[[each, 100 + at] for at, each in enumerate(talks)])},
        "engine": {"server": "vllm", "kv_capacity": 3000, "time_per_token": 1e-4},
        "objective": {"slo": {"ttft": 0.2}},
        "fleet": {"replicas": 4},
    }
    scenario["workload"]["hash_tokens"] = 512
    blind, aware = (
        qba_gym.capacity(router, seeds=[1], **scenario) for router in (RoundRobin(), CacheAware())
    )
    assert aware.rate > 1.5 * blind.saturation


def test_a_router_that_uses_one_replica_has_one_servers_capacity():
    scenario = {"objective": {"slo": {"ttft": 120}}, "workload": {"requests": 500}, "seeds": [1]}
    first = Score(lambda replicas, request: 0 * replicas.in_flight)
    [search] = searches([first], 0.9, scenario.pop("seeds"), scenario | {"fleet": {"replicas": 4}})
    assert search.curve.saturation == pytest.approx(Source(resolve(**scenario)).saturation(1))


def test_a_router_before_oracles_is_marked_and_one_replica_brings_a_warning():
    routers, workload = {"a": RoundRobin(), "b": LMetric()}, {"requests": 20}
    with pytest.warns(UserWarning, match="a router has no effect with one replica"):
        table = qba_gym.evaluate(routers, [1], workload=workload, fleet={"scheduler": "oracle-sjf"})
    assert table["oracle"].all()


@pytest.mark.parametrize(
    ("policy", "fleet", "words"),
    [
        (Priority(lambda waiting, now: waiting.wait), {}, "Priority schedules one server"),
        ("ppo-k", {}, "an agent in QBAServing-v0 schedules one server"),
        (FCFS(), {"replicas": 257}, "fleet.replicas = 257"),
        (FCFS(), {"router": "lmetrik"}, "fleet.router: unknown router 'lmetrik'. Did you mean 'lmetric'"),
        (FCFS(), {"router": "hrrn"}, "hrrn is a scheduler; set fleet.scheduler"),
        (FCFS(), {"scheduler": "lmetric"}, "lmetric is a router; set fleet.router"),
        (FCFS(), {"router": "kv-cost:scale=2"}, "fleet.router: unknown KvCost setting 'scale'"),
        (FCFS(), {"router": Score(max)}, "must be the policy under test"),
        (LMetric(), {"scheduler": "ppo-k"}, "An agent can only be the policy under test"),
        (LMetric(), {"scheduler": "deadline"}, "Deadline needs a limit"),
        (Score(lambda replicas, request: 1), {}, r"one number per replica, shape \(2,\)"),
        (Score(lambda replicas, request: replicas.in_flight * request.predicted_tokens), {}, "NaN score"),
    ],
)
def test_what_a_fleet_cannot_do_is_refused_by_name(policy, fleet, words):
    policy = qba_gym.agents.load(policy) if isinstance(policy, str) else policy
    with pytest.raises(ValueError, match=words):
        qba_gym.simulate(policy, workload={"requests": 10}, fleet={"replicas": 2} | fleet)


def test_a_fleet_too_large_for_memory_is_refused_at_once():
    with pytest.raises(ValueError, match="256 replicas need room for 80,066,560 requests"):
        qba_gym.simulate(FCFS(), workload={"requests": 20_000_000}, fleet={"replicas": 256})


def test_the_picture_shows_each_replicas_mean_load():
    workload = trace_of((0, 10, 10), (0, 10, 5), (0, 10, 10))
    run = qba_gym.simulate(RoundRobin(), workload=workload, engine=ONE_AT_A_TIME, fleet={"replicas": 2})
    in_flight, tokenless = (axis.images[0].get_array() for axis in run.plot_replicas().axes[:2])
    np.testing.assert_allclose(in_flight[:, [30, 90, 200]], [[2, 2, 1], [1, 0, 0]], atol=1e-9)
    np.testing.assert_allclose(tokenless[:, [5, 90, 200]], [[2, 1, 0], [1, 0, 0]], atol=1e-9)


def test_the_command_line_takes_a_fleet(cli, tmp_path):
    scenario = ["--fleet", "replicas=3,router=cache-aware:balance_abs_threshold=2", "--requests", 100]
    done = cli("evaluate", "lmetric", "kv-cost:prefill_load_scale=4", "hrrn", "--seeds", "1-2", *scenario)
    assert "fleet: replicas=3, router=cache-aware:balance_abs_threshold=2" in done.stderr
    assert "balance" in done.stdout
    assert cli("timeline", "round-robin", "lmetric", "--by-replica", *scenario).returncode == 0
    assert (tmp_path / "timeline.png").is_file()
    two = "replicas=2,router=cache-aware:cache_threshold=0.5,balance_abs_threshold=2,scheduler=qba:k=3"
    done = cli("evaluate", "fcfs", "--seeds", 1, "--requests", 20, "--fleet", two)
    assert "balance_abs_threshold=2, scheduler=qba:k=3" in done.stderr
