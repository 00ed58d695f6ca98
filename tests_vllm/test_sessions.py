"""Sessions in a closed loop through vLLM's own scheduler, against the simulator."""

import os
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from real_scheduler import RealServer, scheduler_for
from scenarios import random_sessions, random_vllm_scenario
from test_real_scheduler import snapshot

import qba_gym
from qba_gym.baselines import FCFS
from qba_gym.scenario import Engine, resolve
from qba_gym.vllm.follower import HOLD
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


def random_case(seed):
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
    return resolve(engine=engine, workload={"trace": trace, "concurrency": concurrency})


@pytest.mark.parametrize("seed", range(CASES))
def test_fcfs_equals_stock_vllm_step_for_step(seed):
    scenario = random_case(seed)
    real = Clients(scenario)
    env = gym.make("QBAServing-v0", controls=["k"], fixed={"rule": "FCFS"}, scenario=scenario)
    env.reset(seed=0)
    simulator, terminated = env._episodes.simulator, False
    while not terminated:
        terminated = env.step(0)[2]
        real.step()
        assert terminated == real.is_over
        assert simulator.clock(0) == pytest.approx(real.clock, abs=1e-9)
        assert snapshot(simulator) == real.snapshot()
    times = qba_gym.simulate(FCFS(), scenario=scenario).requests[["start", "first_token", "finish"]]
    np.testing.assert_allclose(times, real.times, atol=1e-9)


@pytest.mark.parametrize(
    ("policy", "seeds"),
    [
        *(("qba", range(half, CASES, 2)) for half in (0, 1)),
        *(
            (policy, range(12))
            for policy in ("qba:k=1,gamma=0.3", "least-work:cache_weight=1", "pinning", "psf")
        ),
    ],
)
def test_the_plug_in_by_cache_equals_simulate(policy, seeds):
    events = Counter()

    def count_events(scheduler):
        choose, note_cached = scheduler._follower.choose, scheduler._follower._queue.note_cached

        def counted(function, name, result):
            return lambda *given: (found := function(*given), events.update([name] * (found is result)))[0]

        scheduler._follower.choose = counted(choose, "holds", HOLD)
        scheduler._follower._queue.note_cached = counted(note_cached, "changes of class", True)

    for seed in seeds:
        scenario = random_case(seed)
        options = {"policy": policy, "long_by": "cache", "protect_cache": scenario.engine.protect_cache}
        real, run = (
            Clients(scenario, options, count_events),
            qba_gym.simulate(policy_named(policy), scenario=scenario),
        )
        times = run.requests[["start", "first_token", "finish"]]
        np.testing.assert_allclose(times, real.run(), atol=1e-9, err_msg=f"seed {seed}")
        assert not real.scheduler._follower.has_failed
        events.update(preemptions=real.preemptions, is_async=scenario.engine.async_scheduling)
        events.update({"promotions": run.metrics["promotions"]} if policy.startswith("qba") else {})
    assert len(events) == 4 + policy.startswith("qba")
    assert min(events.values()) > 0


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
