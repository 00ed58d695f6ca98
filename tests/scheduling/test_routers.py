"""Each router's rule, against a plain statement of it and against the real programs."""

import json
from collections import OrderedDict

import numpy as np
import pytest
from conftest import ROOT
from router_replay import Replay
from scenarios import random_vllm_scenario

from qba_gym.baselines.names import parse_baseline
from qba_gym.routers import CacheAware, KvCost, LeastDelay, LeastLoaded, PowerOfTwo, VllmBalancer, Weighted

RECORDED = sorted((ROOT / "tests/fixtures/routers").glob("*.json"))


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_the_real_routers_recorded_choices_are_ours(path):
    """`benchmarks/live.py routers` recorded them. Dynamo breaks ties at random."""
    recording = json.loads(path.read_text())
    replay = Replay(parse_baseline(recording["router"]), recording["replicas"])
    choices = list(replay.play(recording["events"]))
    assert len(choices) >= 500
    assert all(real in ours for real, ours in choices)
    assert np.mean([len(ours) == 1 for _, ours in choices]) > 0.9


def test_three_real_rules_are_recorded():
    rules = {json.loads(path.read_text())["router"].partition(":")[0] for path in RECORDED}
    assert {"cache-aware", "lmetric", "kv-cost"} <= rules


def with_loads(router, **columns):
    replay = Replay(router, len(next(iter(columns.values()))))
    for name, values in columns.items():
        replay.loads[name] = values
    return replay


def test_least_loaded_takes_the_first_of_the_fewest():
    assert with_loads(LeastLoaded(), in_flight=[3, 1, 2, 1]).best([1]) == {1}


def test_power_of_two_takes_the_idler_of_two_distinct_replicas():
    replay = with_loads(PowerOfTwo(), in_flight=[0, 1, 2, 3])
    shares = np.bincount([replay.choice([1], seed=seed) for seed in range(3000)], minlength=4) / 3000
    assert shares.tolist() == pytest.approx([3 / 6, 2 / 6, 1 / 6, 0], abs=0.03)


@pytest.mark.parametrize(
    ("columns", "best"),
    [
        ({"in_flight": [4, 3], "running": [4, 5]}, 0),  # a report can only raise its own count
        ({"in_flight": [4, 5], "running": [4, 0], "sent_since": [2, 0]}, 1),
        ({"in_flight": [4, 6], "waiting": [1, 0], "kv_share": [0.8, 1]}, 0),  # 4 + 1.8
        ({"in_flight": [4, 6], "waiting": [1, 0], "kv_share": [0.9, 1]}, 1),  # 4 + 2.4
    ],
)
def test_vllms_balancer(columns, best):
    assert with_loads(VllmBalancer(), **columns).best([1]) == {best}


def test_vllms_balancer_breaks_ties_in_turn():
    replay, choices = Replay(VllmBalancer(), 3), []
    for request in range(4):
        choices.append(replay.choice([request]))
        replay.send(request, [request], choices[-1])
        replay.loads["in_flight"] = replay.loads["sent_since"] = 0
    assert choices == [0, 1, 2, 0]


def test_llm_ds_weighted_sum():
    replay = Replay(Weighted(), 3)
    replay.send(0, [1, 2], 2)
    replay.loads["waiting"], replay.loads["kv_share"] = [0, 2, 4], [0.9, 0.2, 0.5]
    assert replay.best([1, 2, 3, 4]) == {1}  # 2 + 0.2, 1 + 1.6, and 0 + 1 + 1.5
    assert replay.best([1, 2, 3]) == {2}
    assert with_loads(Weighted(), waiting=[5, 5, 5], kv_share=[0.5, 0.7, 0.5]).best([1]) == {0, 2}


@pytest.mark.parametrize(
    ("router", "columns", "best"),
    [
        (LeastDelay(), {"prefill": [1000, 0], "in_flight": [1, 5]}, 1),  # 1,000 + 2 × 160 against 6 × 160
        (LeastDelay(), {"prefill": [1000, 0], "in_flight": [1, 9]}, 0),
        (LeastDelay(others_weight=0), {"prefill": [1000, 0], "in_flight": [1, 9]}, 1),
        (LeastDelay(), {"prefill": [100, 0], "held": [0, 2000]}, 0),
        (LeastDelay(decode_weight=0), {"prefill": [100, 0], "held": [0, 2000]}, 1),
        (LeastDelay(decode_weight=0), {"prefill": [100, 0], "held": [0, 2 * 10**6]}, 0),
    ],
)
def test_least_delay(router, columns, best):
    assert with_loads(router, **columns).best(range(10)) == {best}


def prompts_of(seed):
    """Long lists of ids, many of which begin alike."""
    for part in range(seed, seed + 400, 10):
        yield from random_vllm_scenario(part)["workload"]["trace"].get("hash_ids", ())


def test_a_record_of_dispatches_forgets_the_least_recently_used_runs():
    replay, rng = Replay(Weighted(), 2, kv_capacity=16 * 150), np.random.default_rng(0)
    records, hits = [OrderedDict(), OrderedDict()], 0
    for request, blocks in enumerate(prompts_of(0)):
        replay.choice(blocks)
        runs = [tuple(blocks[: end + 1]) for end in range(len(blocks))]
        expected = [16 * sum(run in record for run in runs) for record in records]
        assert replay.loads["cached"].tolist() == expected
        replica = int(rng.integers(2))
        replay.send(request, blocks, replica)
        for run in reversed(runs):
            records[replica][run] = records[replica].pop(run, None)
        while len(records[replica]) > 150:
            records[replica].popitem(last=False)
        hits += any(expected)
    assert 100 < hits < request


def test_shared_runs_in_flight_count_once():
    replay, rng, in_flight = Replay(KvCost(), 2), np.random.default_rng(0), {}
    for request, blocks in enumerate(prompts_of(1)):
        in_flight[request] = int(rng.integers(2)), {tuple(blocks[: end + 1]) for end in range(len(blocks))}
        replay.send(request, blocks, in_flight[request][0])
        for gone in [each for each in in_flight if rng.random() < 0.1]:
            replay.end(gone)
            del in_flight[gone]
        held = [
            set().union(*(runs for at, runs in in_flight.values() if at == replica)) for replica in (0, 1)
        ]
        assert replay.loads["held"].tolist() == [16 * len(runs) for runs in held]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: CacheAware(cache_threshold=2), "cache_threshold must be a number from 0 to 1"),
        (lambda: CacheAware(balance_abs_threshold=1.5), "must be a whole number"),
        (lambda: Weighted(interval=0), "interval must be a number from 0.001"),
        (lambda: KvCost(prefill_load_scale=float("nan")), "prefill_load_scale"),
    ],
)
def test_a_bad_setting_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()
