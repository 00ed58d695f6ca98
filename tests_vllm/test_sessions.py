"""Sessions in a closed loop through vLLM's own scheduler, against the simulator."""

import json
import os
import shutil
from collections import Counter
from unittest.mock import MagicMock

import numpy as np
import pytest
from real_scheduler import (
    ModelRunnerOutput,
    RealServer,
    Request,
    RequestStatus,
    SamplingParams,
    hasher_for,
    scheduler_for,
)
from scenarios import PICKER, random_sessions, random_vllm_scenario
from test_plug_in_features import Mixed, features_of
from test_real_scheduler import assert_every_step_matches
from vllm.v1.metrics.stats import PrefixCacheStats

import qba_gym
from qba_gym.agents import store
from qba_gym.agents.actors import GreedyActor
from qba_gym.scenario import Engine, resolve
from qba_gym.scheduling.cache_pressure import NAMES
from qba_gym.vllm.plan import plan_from, policy_named

CASES = int(os.environ.get("VLLM_CASES", 120))


class Clients(RealServer):
    """They work out when each turn is due from the answers that vLLM gives, and number turns as they send."""

    def __init__(self, scenario, plug_in=None, change=None):
        self.turns = list(scenario.workload.trace.itertuples())
        self.tokens = []  # of each prompt and response
        for turn in self.turns:
            kept = (
                self.tokens[turn.Index - turn.shares_with][: turn.shared_tokens] if turn.shares_with else []
            )
            self.tokens.append(kept + [turn.Index] * (turn.prompt_tokens + turn.response_tokens - len(kept)))
        self.unstarted = [turn for turn in self.turns if turn.turn == 0]
        self.due, self.sent, self.finishes = [], [], {}
        self.slots = scenario.workload.concurrency
        for turn in [self.unstarted.pop(0) for _ in self.unstarted[: self.slots]]:
            self.due.append((0.0 if self.slots else turn.arrival, turn.Index))
        super().__init__(scenario, plug_in, change=change)

    @property
    def is_over(self):
        return len(self.finishes) == len(self.turns)

    def deliver(self):
        while self.due:
            time, row = min(self.due)
            if not self.scheduler.has_unfinished_requests():
                while self.flight and time + self.engine.request_overhead > self.clock:
                    self.complete()
                self.clock = max(self.clock, time + self.engine.request_overhead)
            if time + self.engine.request_overhead > self.clock:
                return
            self.due.remove((time, row))
            self.send(Sent(self.turns[row], len(self.sent), time, self.tokens[row]))
            self.sent.append(self.turns[row])

    def next_token(self, index):
        return self.sent[index].Index

    def complete(self):
        super().complete()
        for turn, finish in zip(self.sent, self.times[:, 2], strict=False):
            if not np.isnan(finish) and turn.Index not in self.finishes:
                self.finishes[turn.Index] = finish
                self.after(turn, finish)

    def after(self, ended, now):
        own = [turn for turn in self.turns if turn.session == ended.session]
        for turn in own[1:]:
            awaited = {turn.Index - turn.after: turn.think}
            for other in (each for each in own if each.joins and each.Index + each.joins == turn.Index):
                awaited.setdefault(other.Index, 0)
            if ended.Index in awaited and awaited.keys() <= self.finishes.keys():
                self.due.append((max(self.finishes[row] + wait for row, wait in awaited.items()), turn.Index))
        if self.unstarted and all(turn.Index in self.finishes for turn in own):
            self.due.append((now, self.unstarted.pop(0).Index))


class Sent:
    def __init__(self, turn, index, arrival, tokens):
        self.Index, self.arrival, self.token_ids = index, arrival, tokens[: turn.prompt_tokens]
        self.prompt_tokens, self.response_tokens = turn.prompt_tokens, turn.response_tokens


def random_case(seed, **settings):
    rng, engine = np.random.default_rng([seed, 5]), random_vllm_scenario(seed)["engine"]
    trace = random_sessions(seed, int(rng.integers(4, 14)) if seed % 10 else 30)
    trace["response_tokens"] = trace["response_tokens"].clip(upper=rng.choice([8, 30, 90]))
    totals = (trace["prompt_tokens"] + trace["response_tokens"]).to_numpy()
    trace["shared_tokens"] = np.minimum(trace["shared_tokens"], totals[trace.index - trace["shares_with"]])
    block = int(rng.choice([4, 16, 32]))
    engine |= {
        "block_size": block,
        "prefix_caching": True,
        "token_budget": int(rng.choice([256, 2048])),
        "long_prefill_tokens": int(rng.choice([0, 0, 200])),
        "kv_capacity": int((totals.max() // block + 2) * rng.choice([1, 1.3, 2, 3])) * block,
        "protect_cache": float(rng.choice([0, 0.31, 1.7, 100])),
    }
    concurrency = (int(rng.integers(2, 9)) if seed % 10 else 25) if rng.random() < 0.8 else None
    return resolve(engine=engine | settings, workload={"trace": trace, "concurrency": concurrency})


@pytest.mark.parametrize("seed", range(CASES))
def test_fcfs_equals_stock_vllm_step_for_step(seed):
    scenario = random_case(seed)
    assert_every_step_matches(scenario, Clients(scenario))


def compare(policy, seeds, options=None, **engine):
    """Asserts that the plug-in equals the simulator, and counts what happened in the plug-in."""
    events = Counter()

    def count_events(scheduler):
        queue = scheduler._follower._queue
        note_cached, spare_recent, start = queue.note_cached, queue.spare_recent, queue.start

        def noted(found):
            events["changes of class"] += (has_moved := note_cached(found))
            return has_moved

        def spared(leader, tokens):
            chosen = spare_recent(leader, tokens)
            events["holds" if chosen is None else "passed over"] += chosen != leader
            return chosen

        def started(handle):
            events["promotions"] += (is_promotion := start(handle))
            return is_promotion

        queue.note_cached, queue.spare_recent, queue.start = noted, spared, started

    for seed in seeds:
        scenario = random_case(seed, **engine)
        usual = {"long_by": "cache", "protect_cache": scenario.engine.protect_cache}
        real = Clients(scenario, {"policy": policy, **(usual if options is None else options)}, count_events)
        run = qba_gym.simulate(policy_named(policy), scenario=scenario)
        times = run.requests[["start", "first_token", "finish"]]
        np.testing.assert_allclose(times, real.run(), atol=1e-9, err_msg=f"seed {seed}")
        assert real.preemptions == run.metrics["preemptions"]
        assert not real.scheduler._follower.has_failed
        events["preemptions"] += real.preemptions
        events["async" if scenario.engine.async_scheduling else "sync"] += 1
        events["sub-agents"] += bool(scenario.workload.trace["joins"].any())
    return set(+events)


USUAL = {"preemptions", "async", "sync", "sub-agents", "changes of class", "holds"}


def test_qba_by_cache_equals_simulate():
    assert compare("qba", range(CASES)) == USUAL | {"promotions", "passed over"}


@pytest.mark.parametrize("policy", ["qba:k=1,gamma=0.3", "least-work:cache_weight=1", "pinning", "psf"])
def test_other_rules_by_cache_equal_simulate(policy):
    assert compare(policy, range(12)) >= USUAL


def test_an_agent_brings_its_classes_by_cache_and_their_protection(tmp_path):
    folder = shutil.copytree(store.SHIPPED / "ppo-k", tmp_path / "agent")
    trained = resolve(engine={"server": "vllm", "protect_cache": 1.7}, predictor={"long_by": "cache"})
    description = store.description_of(folder) | {"terms": store.terms_of(trained)}
    (folder / "agent.json").write_text(json.dumps(description))
    assert compare(str(folder), range(1, 9), {}, protect_cache=1.7) >= USUAL


def test_the_agent_for_sessions_sees_and_does_what_it_does_in_simulate(monkeypatch):
    seen, predict = [], GreedyActor.predict

    def noting(self, observation, **keywords):
        seen.append(np.ravel(observation))
        return predict(self, observation)

    monkeypatch.setattr(GreedyActor, "predict", noting)
    ages, ks = [], set()
    for seed in range(CASES // 3):
        scenario = random_case(seed)
        times = Clients(
            scenario, {"policy": "ppo-k-sessions", "protect_cache": scenario.engine.protect_cache}
        ).run()
        real, seen[:] = [*seen], []
        run = qba_gym.simulate(policy_named("ppo-k-sessions"), scenario=scenario)
        np.testing.assert_allclose(run.requests[["start", "first_token", "finish"]], times, atol=1e-9)
        np.testing.assert_allclose(seen, real, atol=1e-4, err_msg=f"seed {seed}")
        ages += [each[NAMES.index("age_overwritten")] for each in real]
        ks, seen[:] = ks | set(run.decisions["k"]), []
    assert len(ks) > 1
    assert len(set(ages)) > 20


def test_an_agent_of_other_classes_leaves_its_guard_behind(tmp_path):
    folder = shutil.copytree(store.SHIPPED / "ppo-k", tmp_path / "agent")
    terms = {"max_wait": 60, "long_by": "size", "long_share": 0.6}
    (folder / "agent.json").write_text(json.dumps(store.description_of(folder) | {"terms": terms}))
    own, by_cache = (
        plan_from({"qba_gym": {"policy": str(folder), **each}}).options for each in ({}, {"long_by": "cache"})
    )
    assert (own.max_wait, by_cache.max_wait, by_cache.long_share) == (60, None, None)


@pytest.mark.parametrize("policy", ["qba:k=1", "least-work:cache_weight=1", "pinning", PICKER])
def test_beside_vllms_other_features_no_request_is_lost(policy):
    """Among them are some for which vLLM sets requests aside."""
    for seed in range(8):
        ours = Mixed(seed, features_of(seed), {"policy": policy, "long_by": "cache"})
        for _ in range(120):
            ours.step()
        ours.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        follower = ours.scheduler._follower
        assert (follower.has_failed, follower._passages, follower._queue.peek()) == (False, {}, None)
        assert follower._by_cache._hits == {}


class Small:
    """A first request has just left 40 of its 63 blocks cached. One with over 63 new tokens is long."""

    ENGINE = Engine(server="vllm", kv_capacity=1024, block_size=16, async_scheduling=False)

    def __init__(self, policy="psf"):
        self.scheduler, self.now = scheduler_for(self.ENGINE, {"policy": policy, "long_by": "cache"}), 0.0
        self.scheduler.clock = lambda: self.now
        self.send("first", [1] * 640)
        self.step()

    def send(self, name, tokens, response=1, hints=None):
        sampling, hasher = SamplingParams(max_tokens=response, extra_args=hints), hasher_for(self.ENGINE)
        request = Request(name, tokens, sampling, None, arrival_time=self.now, block_hasher=hasher)
        self.scheduler.add_request(request)

    def step(self):
        names = list((output := self.scheduler.schedule()).num_scheduled_tokens)
        result = ModelRunnerOutput(req_ids=names, sampled_token_ids=[[7] for _ in names])
        self.scheduler.update_from_output(output, result)
        return names

    def hold(self):
        self.send("running", [2] * 16, response=5)
        self.send("cold", [3] * 480, hints={"predicted_long": 0})
        assert self.step() == ["running"]


def test_a_hold_ignores_hints_leaves_the_statistics_alone_and_ends_when_nothing_runs():
    (small := Small()).hold()
    scheduler = small.scheduler
    scheduler.collect_stats = scheduler.kv_cache_manager.collect_stats = True
    scheduler.kv_cache_manager.prefix_cache_stats = PrefixCacheStats()
    output = scheduler.schedule()
    stats, scheduler.collect_stats = scheduler.make_stats(), False
    assert list(output.num_scheduled_tokens) == ["running"]
    assert (stats.num_waiting_reqs, stats.num_skipped_waiting_reqs) == (1, 0)
    assert stats.prefix_cache_stats == PrefixCacheStats()
    assert scheduler.waiting
    scheduler.update_from_output(output, ModelRunnerOutput(req_ids=["running"], sampled_token_ids=[[7]]))
    assert [small.step() for _ in range(4)] == [["running"]] * 3 + [["cold"]]
    assert scheduler.kv_cache_manager.prefix_cache_stats.queries == 480


def test_a_hold_ends_when_the_blocks_grow_old():
    (small := Small()).hold()
    small.now = 100.0
    assert small.step() == ["running"]
    small.now = 100.1
    assert small.step() == ["running", "cold"]


def test_a_hold_ends_when_the_policy_fails():
    (small := Small()).hold()
    small.scheduler._follower._by_cache.look_up = lambda: 1 / 0
    assert small.step() == ["running", "cold"]


def test_a_cache_that_was_reset_has_nothing_to_protect():
    small = Small()
    assert small.scheduler.reset_prefix_cache()
    small.send("running", [2] * 16, response=5)
    small.send("cold", [3] * 480)
    assert small.step() == ["running", "cold"]


def test_the_metrics_follow_a_change_of_class():
    small = Small()
    for name in ("one", "other"):
        small.send(name, [2] * 160)
    monitor = small.scheduler._follower._monitor
    assert +monitor._waiting == {("long", "0"): 2}
    monitor._board.observe = observe = MagicMock()
    assert small.step() == ["one", "other"]
    assert [call.args[2] for call in observe.call_args_list] == ["long", "short"]
    assert not any(monitor._waiting.values())


def test_fcfs_looks_nothing_up_after_arrival():
    small = Small("fcfs")
    small.send("running", [2] * 16, response=5)
    small.send("cold", [3] * 480)
    small.scheduler._follower.cache.hit_of = hit_of = MagicMock()
    assert (small.step(), hit_of.called) == (["running", "cold"], False)


@pytest.mark.parametrize("policy", ["qba", "least-work", "psf", "pinning"])
def test_classes_by_cache_have_no_guard_and_learn_no_lengths(policy):
    options = plan_from({"qba_gym": {"policy": policy, "long_by": "cache"}}).options
    assert (options.max_wait, options.fallback, options.protect_cache) == (None, "none", 100)


@pytest.mark.parametrize(
    ("options", "caches", "remedy"),
    [
        ({"policy": "pinning"}, False, "need prefix caching"),
        ({"policy": "qba", "protect_cache": 30}, True, "need classes by cache"),
        ({"policy": "qba:long_share=0.3", "long_by": "cache"}, True, "no share"),
        ({"policy": "session-cap"}, True, "needs to know sessions"),
    ],
)
def test_what_cannot_go_by_cache_stops_the_server_at_its_start(options, caches, remedy):
    with pytest.raises(ValueError, match=remedy):
        scheduler_for(Engine(server="vllm", prefix_caching=caches), options)


def test_a_policy_that_fails_holds_nothing_back():
    def break_look_ups(scheduler):
        scheduler._follower._by_cache.look_up = lambda: 1 / 0

    scenario = random_case(1)
    failed = Clients(scenario, {"policy": "qba", "long_by": "cache"}, break_look_ups)
    np.testing.assert_allclose(failed.run(), Clients(scenario).run(), atol=1e-9)
    assert failed.scheduler._follower.has_failed
