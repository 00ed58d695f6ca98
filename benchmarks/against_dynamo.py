"""Requests simulated per CPU-second, against NVIDIA Dynamo's offline replay, in one run.

Usage: python benchmarks/against_dynamo.py PYTHON AZURE_CONVERSATIONS.csv MOONCAKE_CONVERSATIONS.jsonl

PYTHON is the interpreter of an environment of its own, made with
    pip install --only-binary :all: ai-dynamo==1.6.0 aisimulate==0.13.0.dev202610270000000085

Both read the same file, and neither's imports or compiling count. Their batch-time models differ.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import qba_gym
from qba_gym.baselines import FCFS

REPLAY = """
import json, sys, time
from dynamo.mocker.config import normalize_mocker_config
from dynamo.replay import run_trace_replay

path, blocks, caching = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
limits = {"block_size": 16, "num_gpu_blocks": blocks, "max_num_seqs": 256, "max_num_batched_tokens": 2048}
engine = normalize_mocker_config({"engine": {"backend": "vllm", "enable_prefix_caching": caching, **limits}})
began = time.process_time()
result = run_trace_replay(path, extra_engine_args=engine, replay_mode="offline", trace_block_size=512)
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


def ours(path, kv_capacity, caching, folder):
    """CPU-seconds with the file read anew, and with it already open; and the metrics."""
    engine = {"server": "vllm", "kv_capacity": kv_capacity, "prefix_caching": caching}

    def timed(trace):
        began = time.process_time()
        run = qba_gym.simulate(
            FCFS(), scenario="rtx4090-llama31-8b", engine=engine, workload={"trace": trace}
        )
        return time.process_time() - began, run.metrics

    _, metrics = timed(path)
    fresh = min(timed(shutil.copy(path, folder / f"copy-{copy}.jsonl"))[0] for copy in range(3))
    return fresh, min(timed(path)[0] for _ in range(4)), metrics


def main(python, azure, mooncake):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        conversations = as_mooncake(qba_gym.load_trace(azure, rate=2), folder / "azure.jsonl")
        for label, path, kv_capacity, caching in (
            ("Azure, no caching", conversations, 41_408, False),
            ("Mooncake, caching", Path(mooncake).absolute(), 409_600, True),
        ):
            command = [python, "-c", REPLAY, path, str(kv_capacity // 16), str(caching)]
            theirs = json.loads(subprocess.check_output(command, cwd=folder, text=True).splitlines()[-1])
            fresh, reopened, metrics = ours(path, kv_capacity, caching, folder)
            count = theirs["completed_requests"]
            print(f"{label}: {count:,} requests. Dynamo: {count / theirs['seconds']:,.0f} a CPU-second")
            for how, seconds in (("with reading", fresh), ("already read", reopened)):
                print(f"  qba-gym, {how}: {count / seconds:,.0f}, or {theirs['seconds'] / seconds:.0f}×")
            if caching:
                reused = {key: round(value, 4) for key, value in theirs.items() if "reuse" in key}
                print(f"  hit rate: {metrics['prefix_hit_rate']:.4f} against {reused}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
