"""Stands for `vllm serve`: an API process that loads vLLM's plug-ins, and starts engines as vLLM does.

Usage: served.py POLICY ENGINES API_SERVERS. For each line that it reads, it prints /metrics as JSON.
"""

import json
import multiprocessing
import os
import sys

from prometheus_client import generate_latest
from real_scheduler import RealServer, base_config
from scenarios import trace_of
from vllm.plugins import load_general_plugins
from vllm.v1.metrics import prometheus

from qba_gym.scenario import resolve

ENGINE = {"server": "vllm", "max_running": 1, "kv_capacity": 1024, "base_time": 0.01, "time_per_token": 0}


def engine(policy, index, pipe):
    load_general_plugins()
    base_config().parallel_config.data_parallel_index = index
    workload = trace_of(*[(0, 20, 3)] * (5 + index))
    (real := RealServer(resolve(engine=ENGINE, workload=workload), {"policy": policy})).run()
    pipe.send(os.getpid())
    pipe.recv()
    real.scheduler.shutdown()


def main(policy, engines, api_servers):
    load_general_plugins()
    if int(api_servers) > 1:
        prometheus.setup_multiprocess_prometheus()
    context, started = multiprocessing.get_context("fork"), []
    for index in range(int(engines)):
        ours, theirs = context.Pipe()
        (process := context.Process(target=engine, args=(policy, index, theirs), daemon=True)).start()
        theirs.close()
        started.append((process, ours, ours.recv()))
    registry, pids = prometheus.get_prometheus_registry(), [pid for *_, pid in started]
    for _ in sys.stdin:
        print(json.dumps({"page": generate_latest(registry).decode(), "engines": pids}), flush=True)
    for process, pipe, _ in started:
        if process.is_alive():
            pipe.send(None)
        process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
