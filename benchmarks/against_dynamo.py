"""Requests simulated per CPU-second, against NVIDIA Dynamo's offline replay, in one run.

PYTHON is the interpreter of an environment of its own, made with
    pip install --only-binary :all: ai-dynamo==1.6.0 aisimulate==0.13.0.dev202610270000000085

Both read the same file, and neither's imports or compiling count. Their batch-time models differ.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import qba_gym
from qba_gym.baselines import FCFS
from qba_gym.routers import KvCost, RoundRobin

OFFLINE = {"DYN_LOG": "error", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
REPLAY = """
import json, sys, time
from dynamo.mocker.config import normalize_mocker_config
from dynamo.replay import run_trace_replay

path, blocks, caching = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
limits = {"block_size": 16, "num_gpu_blocks": blocks, "max_num_seqs": 256, "max_num_batched_tokens": 2048}
engine = normalize_mocker_config({"engine": {"backend": "vllm", "enable_prefix_caching": caching, **limits}})
fleet = {"num_workers": int(sys.argv[4]), "router_mode": sys.argv[5]}
began = time.process_time()
result = run_trace_replay(
    path, extra_engine_args=engine, replay_mode="offline", trace_block_size=512, **fleet
)
print(json.dumps({"seconds": time.process_time() - began, **result.summary}))
"""


def as_mooncake(trace, path):
    """Dynamo reads only this format. No prompt shares an id with another."""
    first_id = 0
    with path.open("w") as file:
        for row in trace.itertuples():
            ids = range(first_id, first_id := first_id - (-row.prompt_tokens // 512))
            lengths = {"input_length": row.prompt_tokens, "output_length": row.response_tokens}
            print(
                json.dumps({"timestamp": round(row.arrival * 1000), **lengths, "hash_ids": [*ids]}), file=file
            )
    return path


def ours(policy, path, kv_capacity, caching, replicas, folder):
    """CPU-seconds with the file read anew, and with it already open; and the metrics."""
    engine = {"server": "vllm", "kv_capacity": kv_capacity, "prefix_caching": caching, "fit": None}
    scenario = {"scenario": "vllm-rtx4090-llama31-8b", "engine": engine, "fleet": {"replicas": replicas}}

    def timed(trace):
        began = time.process_time()
        run = qba_gym.simulate(policy, **scenario, workload={"trace": trace, "shared_prefix": 0})
        return time.process_time() - began, run.metrics

    _, metrics = timed(path)
    copies = (shutil.copy(path, tempfile.mkdtemp(dir=folder)) for _ in range(5))
    fresh = statistics.median(timed(copy)[0] for copy in copies)
    return fresh, statistics.median(timed(path)[0] for _ in range(5)), metrics


def main(python, azure, mooncake, one_server):
    with tempfile.TemporaryDirectory() as name:
        folder, mooncake = Path(name), Path(mooncake).absolute()
        conversations = as_mooncake(qba_gym.load_trace(azure, rate=2), folder / "azure.jsonl")
        for label, policy, path, kv_capacity, replicas in (
            ("Azure, no caching", FCFS(), conversations, 41_408, 1),
            ("Mooncake, one server", FCFS(), mooncake, 409_600, 1),
            ("Mooncake, 8 behind round robin", RoundRobin(), mooncake, 409_600, 8),
            ("Mooncake, 8 behind the KV router", KvCost(), mooncake, 409_600, 8),
        ):
            if one_server and replicas > 1:
                continue
            caching, mode = path == mooncake, "kv_router" if policy == KvCost() else "round_robin"
            command = [python, "-c", REPLAY, path, str(kv_capacity // 16), str(caching), str(replicas), mode]
            output = subprocess.check_output(command, cwd=folder, env=os.environ | OFFLINE, text=True)
            theirs = json.loads(output.splitlines()[-1])
            fresh, reopened, metrics = ours(policy, path, kv_capacity, caching, replicas, folder)
            count = theirs["completed_requests"]
            print(f"{label}: {count:,} requests. Dynamo: {count / theirs['seconds']:,.0f} a CPU-second")
            for how, seconds in (("with reading", fresh), ("already read", reopened)):
                print(f"  qba-gym, {how}: {count / seconds:,.0f}, or {theirs['seconds'] / seconds:.0f}×")
            if caching:
                reused = {key: round(value, 4) for key, value in theirs.items() if "reuse" in key}
                print(f"  hit rate: {metrics['prefix_hit_rate']:.4f} against {reused}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("azure", metavar="AZURE_CONVERSATIONS.csv")
    parser.add_argument("mooncake", metavar="MOONCAKE_CONVERSATIONS.jsonl")
    parser.add_argument("--one-server", action="store_true", help="leave out the fleets")
    main(**vars(parser.parse_args()))
