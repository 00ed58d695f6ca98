"""What the plug-in adds to vLLM's own scheduler. Run it with the Python of `make test-vllm`.

Usage: python benchmarks/plug_in.py time|sync|prefix|memory|predictor

Metrics, a recording and the learned predictor are on. `sync` is `time` with async scheduling off. In
`prefix`, 70 requests wait behind a shared prefix of 30,000 tokens and a full cache. `predictor` times one
request's prediction and what is learned from it.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests_vllm"))
from real_scheduler import ModelRunnerOutput, Request, SamplingParams, hasher_for, scheduler_for

from qba_gym.scenario import Engine

POLICIES = ["qba", "hrrn", "deadline", "ppo-k-size", "rollout-vllm"]
ROUNDS, STEPS = 100, 30
FOLDER = tempfile.TemporaryDirectory()


class BusyServer:
    """A new request arrives for each that finishes, so that `running` run and the others wait."""

    def __init__(self, policy, running, longest_prompt, longest_response, waiting=1000, shared=0, **settings):
        engine = Engine(server="vllm", max_running=running, **{"kv_capacity": 200_000} | settings)
        options = {"policy": policy, "ttft": 5, "max_wait": 1e6, "fallback": "learned"}
        self.scheduler = scheduler_for(engine, policy and options | {"record": f"{FOLDER.name}/trace.jsonl"})
        self.scheduler.clock = lambda: self.now
        self.random, self.now, self.sent = np.random.default_rng(0), 0.0, 0
        self.hasher, self.longest = hasher_for(engine), (longest_prompt, longest_response)
        self.writing = 0.0
        self.present, self.shared = running + waiting, [0] * shared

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
        prompt, response, hint = self.random.integers(1, [*self.longest, 500], endpoint=True).tolist()
        sampling = SamplingParams(max_tokens=response, extra_args={"predicted_tokens": hint})
        tokens = self.shared + [self.sent] * (prompt // 4 + 3 * self.longest[0] // 4)
        return Request(
            str(self.sent), tokens, sampling, None, arrival_time=self.now, block_hasher=self.hasher
        )


def least_to_compute(waiting, now):
    return waiting.cached_tokens - waiting.prompt_tokens


def behind_a_prefix():
    settings = {"waiting": 59, "shared": 30_000, "kv_capacity": 32_000}
    step_time(
        ["qba", "least-work:cache_weight=1,fit_weight=2", "rollout-vllm", "__main__:least_to_compute"],
        30,
        **settings,
    )


def step_time(policies=POLICIES, count=ROUNDS, **settings):
    """The servers take turns, so that each sees the same machine."""
    servers = {policy: BusyServer(policy, 16, 400, 300, **settings) for policy in [None, *policies]}
    rounds = [[server.round() for server in servers.values()] for _ in range(count)]
    (own, *others), (_, *writing) = np.transpose(rounds[10:])
    print(f"{'vLLM alone':12} {1e3 * np.median(own):.3f} ms a step")
    for policy, times, apart in zip(policies, others, writing, strict=True):
        added = np.median(times / own) - 1
        print(f"{policy:12} {added:+.1%}, and {apart.sum() / own.sum():+.1%} in the recording's thread")


def predictor():
    engine = Engine(server="vllm", kv_capacity=200_000, prefix_caching=False)
    options = {"policy": "qba"}
    follower, random = scheduler_for(engine, options)._follower, np.random.default_rng(0)
    sampling = SamplingParams(max_tokens=500)
    sampling.update_from_generation_config({}, 2)
    for length in (200, 4096, 128_000):
        seconds = []
        for _ in range(200):
            ids = [
                *random.integers(3, 10**5, length - 3).tolist(),
                2,
                1,
                1,
            ]  # one turn is the slowest to read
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


def memory():
    server, process = BusyServer("qba", 256, 4, 1), psutil.Process()
    for goal in range(100_000, 1_000_001, 100_000):
        while server.sent < goal:
            server.step()
        print(f"{goal:>9,} requests: {process.memory_info().rss / 1e6:.1f} MB", flush=True)
    assert not server.scheduler._follower.has_failed


if __name__ == "__main__":
    tasks = {
        "time": step_time,
        "sync": lambda: step_time(async_scheduling=False),
        "prefix": behind_a_prefix,
        "memory": memory,
        "predictor": predictor,
    }
    tasks.get(sys.argv[-1], lambda: sys.exit(__doc__))()
