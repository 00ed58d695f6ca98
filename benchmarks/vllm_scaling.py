"""Time per request as episodes grow on vLLM's server, and a vector env's memory."""

import resource
import time

import gymnasium as gym

import qba_gym
from qba_gym.baselines import FCFS, HRRN, QBA

SERVER = {"scenario": "vllm-rtx4090-llama31-8b", "engine": {"fit": None}}


def microseconds(rule, requests, rate):
    times = []
    for _ in range(3):
        began = time.process_time()
        qba_gym.simulate(rule, workload={"requests": requests, "rate": rate, "shared_prefix": 48}, **SERVER)
        times.append(time.process_time() - began)
    return min(times) / requests * 1e6


def main():
    envs = gym.make_vec(
        "QBAServing-v0", 256, step_on="choice", workload={"requests": 1000, "rate": 3}, **SERVER
    )
    envs.reset(seed=0)
    for _ in range(300):
        envs.step(envs.action_space.sample())
    print(f"256 envs of 1,000 requests: the process peaks at {resource.getrusage(0).ru_maxrss // 1024} MB")
    for rule in (FCFS(), QBA(), HRRN()):
        for rate in (1, 6):  # light, and overloaded
            small, large = (microseconds(rule, requests, rate) for requests in (1000, 100_000))
            print(f"{rule}, rate {rate}: {small:.1f} µs a request at 1,000, {large:.1f} at 100,000")


if __name__ == "__main__":
    main()
