"""What the plug-in adds to vLLM's own scheduler. Run it with the Python of `make test-vllm`.

Usage: python benchmarks/plug_in.py step|prefix|sessions [--rounds N]
       python benchmarks/plug_in.py predictor|contexts

Metrics, a recording and the learned predictor are on.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from common import run
from real_scheduler import ModelRunnerOutput, Request, SamplingParams, hasher_for, scheduler_for
from scenarios import PICKER

from qba_gym.scenario import Engine

RUNNING, LONGEST_PROMPT, LONGEST_RESPONSE = 16, 400, 300
STEPS, WARM_UP = 30, 10  # steps in a round, and rounds that do not count
FOLDER = tempfile.TemporaryDirectory()


class BusyServer:
    """A new request arrives for each that finishes, so that as many always wait."""

    def __init__(self, policy, waiting=1000, shared=0, kv_capacity=200_000, **options):
        engine = Engine(server="vllm", max_running=RUNNING, kv_capacity=kv_capacity)
        options |= {"policy": policy, "ttft": 5, "max_wait": 1e6, "fallback": "learned"}
        self.scheduler = scheduler_for(engine, policy and options | {"record": f"{FOLDER.name}/trace.jsonl"})
        self.scheduler.clock = lambda: self.now
        self.random, self.now, self.sent = np.random.default_rng(0), 0.0, 0
        self.hasher, self.writing = hasher_for(engine), 0.0
        self.present, self.shared = RUNNING + waiting, [0] * shared

    def step(self):
        """Returns the seconds spent in the scheduler."""
        scheduler, self.now = self.scheduler, self.now + 0.02
        requests = [self.request() for _ in range(self.present - len(scheduler.requests))]
        began = time.thread_time()
        for request in requests:
            scheduler.add_request(request)
        output = scheduler.schedule()
        paused = time.thread_time()
        names = list(output.num_scheduled_tokens)
        sampled = [[] if scheduler.requests[name].is_prefill_chunk else [1] for name in names]
        result, resumed = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled), time.thread_time()
        scheduler.update_from_output(output, result)
        return time.thread_time() - resumed + paused - began

    def round(self):
        """The processor time for each step: the scheduler's own, and that of the recording's thread."""
        seconds, follower = sum(self.step() for _ in range(STEPS)), getattr(self.scheduler, "_follower", None)
        before = self.writing
        if follower:
            self.writing = time.clock_gettime(time.pthread_getcpuclockid(follower.recording._thread.ident))
        return seconds / STEPS, (self.writing - before) / STEPS

    def request(self):
        """Its hint says nothing, so that every policy serves responses of the same lengths."""
        self.sent += 1
        longest = [LONGEST_PROMPT, LONGEST_RESPONSE, 500]
        prompt, response, hint = self.random.integers(1, longest, endpoint=True).tolist()
        sampling = SamplingParams(max_tokens=response, extra_args={"predicted_tokens": hint})
        tokens = self.shared + [self.sent] * (prompt // 4 + 3 * LONGEST_PROMPT // 4)
        return Request(
            str(self.sent), tokens, sampling, None, arrival_time=self.now, block_hasher=self.hasher
        )


class FullServer(BusyServer):
    """Its first requests decode throughout, and leave a slot and some blocks, but too few for any other."""

    def request(self):
        self.sent += 1
        tokens, sampling = (
            [self.sent] * (3600 if self.sent < RUNNING else 10_500),
            SamplingParams(max_tokens=999),
        )
        return Request(
            str(self.sent), tokens, sampling, None, arrival_time=self.now, block_hasher=self.hasher
        )


def least_to_compute(waiting, now):
    return waiting.cached_tokens - waiting.prompt_tokens


def step(rounds: int = 90):
    """The time of a step while 1,000 requests wait."""
    compare_steps(["qba", "hrrn", "deadline", "ppo-k-size", PICKER], rounds)


def prefix(rounds: int = 20):
    """The same while about 70 wait behind a shared prefix of 30,000 tokens and a full cache."""
    policies = ["qba", "least-work:cache_weight=1,fit_weight=2", PICKER, "__main__:least_to_compute"]
    compare_steps(policies, rounds, waiting=59, shared=30_000, kv_capacity=32_000)


def sessions(rounds: int = 90):
    """The same as `step` under classes by cache, and then while all 1,000 are held back in every step."""
    policies = ["qba", "least-work:cache_weight=1"]
    compare_steps(policies, rounds, long_by="cache")
    compare_steps(policies, 10, FullServer, kv_capacity=64_000, long_by="cache")


def contexts():
    """The time to start and finish a turn whose 100,000 tokens are cached, under classes by cache."""
    engine, sampling = Engine(server="vllm", kv_capacity=200_000), SamplingParams(max_tokens=1)
    schedulers = [scheduler_for(engine, each) for each in (None, {"policy": "qba", "long_by": "cache"})]

    def turn(scheduler, name):
        request = Request(name, [0] * 100_000, sampling, None, block_hasher=hasher_for(engine))
        began = time.thread_time()
        scheduler.add_request(request)
        while not request.is_finished():
            output, sampled = scheduler.schedule(), [] if request.is_prefill_chunk else [1]
            scheduler.update_from_output(
                output, ModelRunnerOutput(req_ids=[name], sampled_token_ids=[sampled])
            )
        return time.thread_time() - began

    own, ours = np.transpose([[turn(each, str(n)) for each in schedulers] for n in range(WARM_UP + 30)])
    print(f"vLLM alone {1e3 * np.median(own[WARM_UP:]):.1f} ms a turn")
    print(f"qba        {np.median((ours / own)[WARM_UP:]) - 1:+.1%}")


def compare_steps(policies, count, kind=BusyServer, **settings):
    """The servers take turns, so that each sees the same machine."""
    servers = {policy: kind(policy, **settings) for policy in [None, *policies]}
    rounds = [[server.round() for server in servers.values()] for _ in range(WARM_UP + count)]
    (own, *others), (_, *writing) = np.transpose(rounds[WARM_UP:])
    print(f"{'vLLM alone':14} {1e3 * np.median(own):.3f} ms a step")
    for policy, times, apart in zip(policies, others, writing, strict=True):
        name, added = Path(policy).name, np.median(times / own) - 1
        print(f"{name:14} {added:+.1%}, and {apart.sum() / own.sum():+.1%} in the recording's thread")


def predictor():
    """The time to predict one request's length and to learn from it."""
    engine = Engine(server="vllm", kv_capacity=200_000, prefix_caching=False)
    options = {"policy": "qba"}
    follower, random = scheduler_for(engine, options)._follower, np.random.default_rng(0)
    sampling = SamplingParams(max_tokens=500)
    sampling.update_from_generation_config({}, 2)
    for length in (200, 4096, 128_000):
        seconds = []
        for _ in range(200):
            # One turn is the slowest to read.
            ids = [*random.integers(3, 10**5, length - 3).tolist(), 2, 1, 1]
            request = Request("", ids, sampling, None)
            request.append_output_token_ids([5] * 50)
            began = time.perf_counter()
            follower.arrive(request)
            follower._prefills(request, 0, 0)
            follower.leave(request)
            seconds.append(time.perf_counter() - began)
        print(
            f"a prompt of {length:>7,} tokens: {1e3 * np.median(seconds):.3f} ms, with the queue's own work"
        )
    assert not follower.has_failed


if __name__ == "__main__":
    run(__doc__, step, prefix, sessions, contexts, predictor)
