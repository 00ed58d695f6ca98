"""CPU time for each of Mooncake's requests under each router, from 1 replica to 256 at the same load.

Usage: python benchmarks/fleet_scaling.py
"""

import time
import warnings

import qba_gym
from qba_gym.baselines.names import ROUTERS

SIZES, REPEATS = (1, 8, 64, 256), 7


def microseconds(router, replicas):
    workload = {"trace": "mooncake-conversation", "rate": 1.2 * replicas}
    began = time.process_time()
    run = qba_gym.simulate(router, scenario="vllm-gb10", workload=workload, fleet={"replicas": replicas})
    return (time.process_time() - began) * 1e6 / len(run.requests)


warnings.simplefilter("ignore")  # the server's cache is assumed, and it was measured on shorter prompts
for name, router in ROUTERS.items():
    times = [[microseconds(router, size) for size in SIZES] for _ in range(REPEATS)]
    best = dict(zip(SIZES, map(min, zip(*times, strict=True)), strict=True))
    listed = ", ".join(f"{each:.1f} µs at {size}" for size, each in best.items())
    print(f"{name}: {listed}; {best[64] / best[1]:.1f} times as much at 64 as at 1", flush=True)
