"""The manual's first step on a live server: record, read /metrics, then calibrate and recommend on the file.

Usage: python benchmarks/live_operations.py MODEL [further flags of vllm serve]

Run it where vLLM, the OpenAI client and qba-gym are installed, with a chat MODEL that is already on the disk.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
from live_vllm import QUIET, serving

REQUESTS, MEAN_GAP = 360, 0.35
APPS = ["Answer with yes or no, and nothing else. " * 3, "You name colours. Give just one word. " * 3]


def send(model, address):
    client, random = openai.OpenAI(base_url=f"{address}/v1", api_key="none"), np.random.default_rng(0)
    with ThreadPoolExecutor(REQUESTS) as pool:
        answers = []
        for number in range(REQUESTS):
            texts = {"system": APPS[number % 2], "user": f"Is {number} red?" * int(random.integers(1, 4))}
            messages = [{"role": role, "content": text} for role, text in texts.items()]
            limit = int(random.integers(2, 6))
            answers.append(
                pool.submit(client.chat.completions.create, model=model, messages=messages, max_tokens=limit)
            )
            time.sleep(random.exponential(MEAN_GAP))
    print(f"{sum(answer.result().usage.completion_tokens for answer in answers)} tokens were answered")


def main(model, *further):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(QUIET)
        trace, server = Path(folder, "traffic.jsonl"), Path(folder, "server.toml")
        options = json.dumps({"qba_gym": {"policy": "fcfs", "record": str(trace)}})
        flags = ["--scheduler-cls", "qba_gym.vllm.Scheduler", "--additional-config", options, *further]
        with serving(model, flags) as (_, host, _, port):
            send(model, f"http://{host}:{port}")
            with urllib.request.urlopen(f"http://{host}:{port}/metrics") as page:
                lines = page.read().decode().splitlines()
        print(*(line for line in lines if line.startswith("qba_gym_") and "_bucket" not in line), sep="\n")
        print(trace.read_text().splitlines()[-1], flush=True)
        for command in (
            ["trace", trace],
            ["calibrate", trace, "--out", server],
            ["recommend", "--scenario", server, "--trace", trace, "--slo", "ttft=10"],
        ):
            subprocess.run([sys.executable, "-m", "qba_gym", *command], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
