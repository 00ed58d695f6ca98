"""Checks against live programs, all of which listen on the loopback address.

Usage: python benchmarks/live.py order MODEL POLICY [-- further flags of vllm serve]
       python benchmarks/live.py operations MODEL [-- further flags of vllm serve]
       python benchmarks/live.py routers PYTHON [--record FOLDER]

Run the first two where vLLM and qba-gym are both installed, with a chat MODEL that is already on the disk.
PYTHON is the interpreter of an environment of its own, made with
    pip install --only-binary :all: vllm-router==0.1.17 ai-dynamo==1.6.0 aiohttp msgpack pyzmq
"""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from common import run
from router_replay import Replay

import qba_gym
from qba_gym.baselines.names import parse_baseline
from qba_gym.scenario import Engine
from qba_gym.sizing.commands import commands_for
from qba_gym.vllm.plan import plan_from

HOST, REQUESTS, PROMPT, RESPONSE, TICK = "127.0.0.1", 40, 60, 5, 0.001
ENGINE = {"server": "vllm", "max_running": 1, "async_scheduling": False, "kv_capacity": 100_000}
# Without these, vLLM reports usage and probes an outside address.
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": HOST, "HF_HUB_OFFLINE": "1"}
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
ServeFlags = Annotated[list[str] | None, typer.Argument()]

CHATS, MEAN_GAP = 360, 0.35
APPS = ["Answer with yes or no, and nothing else. " * 3, "You name colours. Give just one word. " * 3]

REPLICAS = 4
RECORDED_ROUTERS = {
    "cache-aware": "cache-aware",
    "cache-aware-tight": "cache-aware:cache_threshold=0.6,balance_abs_threshold=2",
    "lmetric": "lmetric",
    "kv-cost": "kv-cost",
}
OTHER_ROUTERS = ("round-robin", "least-loaded", "power-of-two")


@contextlib.contextmanager
def serving(model, flags, further):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", HOST, "--port", str(port)]
    with subprocess.Popen([*VLLM, "serve", model, *address, *flags, *(further or ())]) as server:
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    sys.exit("the server did not start; see its log above")
                time.sleep(1)
            yield address
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


def recommended_flags(policy, folder):
    random = np.random.default_rng(0)
    prompt, response = (random.integers(1, 2 * mean, 2000) for mean in (PROMPT, RESPONSE))
    arrival = random.exponential(1, 2000).cumsum()
    trace = pd.DataFrame({"arrival": arrival, "prompt_tokens": prompt, "response_tokens": response})
    trace.to_csv(folder / "traffic.csv", index=False)
    engine = ",".join(f"{key}={value}" for key, value in (ENGINE | {"base_time": 0.1}).items())
    command = [sys.executable, "-m", "qba_gym", "recommend", policy, "--trace", folder / "traffic.csv"]
    command += ["--engine", engine, "--predictor", "log_error=0", "--slo", "latency=3", "--json"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    flags = json.loads(printed)["options"][-1]["flags"]
    print(f"vllm serve MODEL {flags}")
    return shlex.split(flags)


def with_max_tokens_as_hints(flags):
    """The benchmark's client sends no hints, but each response is as long as its max_tokens."""
    at = flags.index("--additional-config") + 1
    options = json.loads(flags[at])["qba_gym"] | {"fallback": "max_tokens"}
    return [*flags[:at], json.dumps({"qba_gym": options}), *flags[at + 1 :]]


def measured(model, address, folder):
    """The requests come faster than one at a time can be served, on a GPU too."""
    options = f"""--dataset-name random --random-input-len {PROMPT} --random-output-len {RESPONSE}
        --random-range-ratio 0.8 --ignore-eos --num-prompts {REQUESTS} --request-rate 40 --burstiness 100
        --ready-check-timeout-sec 0 --save-result --save-detailed --result-filename log.json --result-dir"""
    subprocess.run(
        [*VLLM, "bench", "serve", "--model", model, *address, *options.split(), folder], check=True
    )
    log = json.loads((folder / "log.json").read_text())
    arrival = np.array(log["start_times"]) - min(log["start_times"])
    columns = {"arrival": arrival, "prompt_tokens": log["input_lens"], "predicted_tokens": log["output_lens"]}
    return pd.DataFrame(columns).assign(finish=arrival + log["ttfts"] + [sum(gaps) for gaps in log["itls"]])


def simulated_order(log, flags):
    """Each request takes as many ticks as it took on the server."""
    policy, options = plan_from(json.loads(flags[flags.index("--additional-config") + 1]))
    served = log.sort_values("finish")
    began = np.maximum(served["finish"].shift(fill_value=0), served["arrival"])
    trace = log.drop(columns="finish").assign(response_tokens=((served["finish"] - began) / TICK).round())
    engine = {
        "base_time": TICK,
        "time_per_token": 0,
        "token_budget": int(flags[flags.index("--max-num-batched-tokens") + 1]),
        "max_wait": options.max_wait,
    }
    workload = {"trace": trace, "max_tokens": None, "long_tokens": options.long_tokens}
    predictor = {"long_by": options.long_by, "long_share": options.long_share}
    episode = qba_gym.simulate(policy, engine=ENGINE | engine, workload=workload, predictor=predictor)
    return episode.requests["start"].argsort().to_numpy()


def order(model: str, policy: str, further: ServeFlags = None):
    """Serve `vllm bench serve` through the plug-in, and compare the order of admission with `simulate`.

    The server has the flags that `qba-gym recommend POLICY` prints. It runs one request at a time, so the
    client's own times show the order.
    """
    with tempfile.TemporaryDirectory() as name:
        flags = with_max_tokens_as_hints(recommended_flags(policy, Path(name)))
        with serving(model, flags, further) as address:
            log = measured(model, address, Path(name))
    live, expected = log["finish"].argsort().to_numpy(), simulated_order(log, flags)
    print(f"live:      {live.tolist()}\nsimulated: {expected.tolist()}")
    same, as_fcfs = (live == expected).sum(), (live == np.arange(len(live))).sum()
    print(f"{same} of {len(live)} places are as simulated, and {as_fcfs} as under FCFS")
    sys.exit(int(same < len(live)))


def send(model, address):
    import openai  # which comes with vLLM

    client, random = openai.OpenAI(base_url=f"{address}/v1", api_key="none"), np.random.default_rng(0)
    with ThreadPoolExecutor(CHATS) as pool:
        answers = []
        for number in range(CHATS):
            texts = {"system": APPS[number % 2], "user": f"Is {number} red?" * int(random.integers(1, 4))}
            messages = [{"role": role, "content": text} for role, text in texts.items()]
            limit = int(random.integers(2, 6))
            answers.append(
                pool.submit(client.chat.completions.create, model=model, messages=messages, max_tokens=limit)
            )
            time.sleep(random.exponential(MEAN_GAP))
    print(f"{sum(answer.result().usage.completion_tokens for answer in answers)} tokens were answered")


def operations(model: str, further: ServeFlags = None):
    """The manual's first step: record, read /metrics, then calibrate and recommend on the file."""
    with tempfile.TemporaryDirectory() as folder:
        trace, server = Path(folder, "traffic.jsonl"), Path(folder, "server.toml")
        options = json.dumps({"qba_gym": {"policy": "fcfs", "record": str(trace)}})
        flags = ["--scheduler-cls", "qba_gym.vllm.Scheduler", "--additional-config", options]
        with serving(model, flags, further) as (_, host, _, port):
            send(model, f"http://{host}:{port}")
            with urllib.request.urlopen(f"http://{host}:{port}/metrics") as page:
                lines = page.read().decode().splitlines()
        print(*(line for line in lines if line.startswith("qba_gym_") and "_bucket" not in line), sep="\n")
        print(trace.read_text().splitlines()[-1])
        for command in (
            ["trace", trace],
            ["calibrate", trace, "--out", server],
            ["recommend", "--scenario", server, "--trace", trace, "--slo", "ttft=10"],
        ):
            subprocess.run([sys.executable, "-m", "qba_gym", *command], check=True)


def routers(python: Path, record: Path | None = None):
    """Our routers' choices against those of vllm-router, with the flags that `recommend` prints, and Dynamo.

    The folder `record` gets the recordings that the tests replay.
    """
    for name, text in (RECORDED_ROUTERS | {name: name for name in OTHER_ROUTERS}).items():
        router = parse_baseline(text)
        command = (
            "dynamo" if name == "kv-cost" else commands_for(router, REPLICAS, "", Engine(server="vllm"))[1]
        )
        driver = [
            python,
            Path(__file__).with_name("router_driver.py"),
            command,
            "600" if name in RECORDED_ROUTERS else "200",
        ]
        events = json.loads(subprocess.check_output(driver, text=True).splitlines()[-1])
        choices = list(Replay(router, REPLICAS).play(events))
        agreed, sure = sum(real in ours for real, ours in choices), sum(len(ours) == 1 for _, ours in choices)
        print(f"{text}: {agreed} of {len(choices)} choices agree, and chance had no part in {sure}")
        if record and name in RECORDED_ROUTERS:
            program = "Dynamo 1.6.0" if name == "kv-cost" else "vllm-router 0.1.17"
            recording = {"program": program, "router": text, "replicas": REPLICAS, "events": events}
            with (record / f"{name}.json").open("x") as file:
                print(json.dumps(recording, separators=(",", ":")), file=file)


if __name__ == "__main__":
    os.environ.update(QUIET)
    run(__doc__, order, operations, routers)
