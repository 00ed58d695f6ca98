"""A replica's room grows with its own requests, and moving to more of it changes nothing."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from scenarios import random_fleet

from qba_gym._compile import map_arrays
from qba_gym.baselines.running import fleet_for, pair_of, run_baseline
from qba_gym.engine.fleet.pages import PAGE, pages_for
from qba_gym.engine.requests import rows_of
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RESULTS = ["start", "first_token", "finish", "delay", "cached_tokens", "outcome", "promoted"]
AGING = [{}, {"aging_window": 40}, {"aging_window": 300}, {"aging_reference": "queue"}]


def long_fleet(seed):
    scenario = random_fleet(seed, 1500)
    scenario["engine"] |= {"aging_window": None, "aging_reference": "history", "max_model_len": None}
    scenario["engine"] |= AGING[seed % 4]
    scenario["workload"] |= {"concurrency": None, "warmup": 0}
    scenario["fleet"]["replicas"] = 2
    return scenario


def tiered(replicas, requests):
    return {
        "workload": {
            "requests": requests,
            "rate": 20 * replicas,
            "priorities": dict.fromkeys(range(16), 1 / 16),
        },
        "engine": {
            "server": "vllm",
            "base_time": 0.003,
            "kv_capacity": 400_000,
            "scheduling_policy": "priority",
        },
        "fleet": {"replicas": replicas, "scheduler": "hrrn"},
    }


def test_a_replica_that_has_moved_is_still_a_lone_server():
    moved = 0
    for seed in range(80):
        scenario = resolve(**long_fleet(seed))
        requests, (router, scheduler) = Source(scenario).draw(seed), pair_of(None, scenario)
        fleet, alone = run_baseline(router, scenario, requests), resolve(scenario, fleet={"replicas": 1})
        done, history = fleet.requests(0), fleet.history(0)
        for replica in np.unique(done["replica"]):
            own = np.flatnonzero(done["replica"] == replica)
            lone = run_baseline(scheduler, alone, rows_of(requests, own))
            for field in RESULTS:
                np.testing.assert_array_equal(done[field][own], lone.requests(0)[field], f"{field}, {seed}")
            if history.has_every_preemption and (expected := lone.history(0)).has_every_preemption:
                logged = history.preemptions["request"]
                assert logged[np.isin(logged, own)].tolist() == own[expected.preemptions["request"]].tolist()
        moved += np.count_nonzero(fleet.fleets.spans["pages"] > 2)
    assert moved > 15


def test_a_fork_and_a_copy_go_on_alike_across_a_move():
    for seed in range(40):
        env = gym.make("QBARouting-v0", reference=None, **long_fleet(seed))
        episodes, router = env._episodes, pair_of(None, env.scenario)[0]
        env.reset(options={"workload_seed": seed})
        for _ in range(min(episodes.source.episode_length - 1, PAGE + seed * 8 - 20)):
            env.step(0)
        own, fork = (episodes.fleets_under(router, 1) for _ in range(2))
        own.follow(episodes.simulator, 0)
        fork.fork(own, 0, 0, 2000)
        before, copied = own.progress["cost"][0], copy.deepcopy(own)
        for each in (own, fork, copied):
            each.run(0)
        assert copied.metrics(0) == own.metrics(0)
        assert fork.progress["cost"][0] == pytest.approx(own.progress["cost"][0] - before, abs=1e-6), seed


@pytest.mark.parametrize("busy", [1, 9, 250])
def test_memory_follows_the_requests_however_they_are_routed(busy):
    """Nine replicas each get just over the requests that eight pages hold, which wastes the most."""
    scenario = resolve(**tiered(250, 20_000))
    requests = Source(scenario).draw(0)
    fleet = fleet_for(*pair_of(None, scenario), scenario, 20_000, requests.prefixes)
    fleet.load(0, requests)
    fleet.run(0, lambda: fleet.routed(0) % busy)
    assert fleet.is_over(0)
    assert fleet.progress["pages_used"][0] <= pages_for(250, 20_000)
    sizes = []
    map_arrays(lambda array: sizes.append(array.nbytes), fleet.fleets)
    assert sum(sizes) < 600e6


@pytest.mark.parametrize(("replicas", "requests"), [(40, 5000), (250, 20_000)])
def test_a_pickled_routing_env_is_small(replicas, requests):
    env = gym.make("QBARouting-v0", reference=None, **tiered(replicas, requests))
    env.reset(seed=0)
    for step in range(requests - 1):
        env.step(step % replicas)
    assert len(pickle.dumps(env)) < 20e6
