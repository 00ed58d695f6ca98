"""Serve `vllm bench serve` through the plug-in on a live server, and check the order of admission.

Usage: python benchmarks/live_vllm.py MODEL POLICY [further flags of vllm serve]

Run it where vLLM and qba-gym are both installed, with a MODEL that is already on the disk. The server listens
on the loopback address, with the flags that `qba-gym recommend POLICY` prints. It runs one request at a time,
so the client's own times show the order. That is compared with `simulate` on the same times.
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
from pathlib import Path

import numpy as np
import pandas as pd

import qba_gym
from qba_gym.vllm.plan import plan_from

HOST, REQUESTS, PROMPT, RESPONSE, TICK = "127.0.0.1", 40, 60, 5, 0.001
ENGINE = {"server": "vllm", "max_running": 1, "async_scheduling": False, "kv_capacity": 100_000}
# Without these, vLLM reports usage and probes an outside address.
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": HOST, "HF_HUB_OFFLINE": "1"}
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]


def recommended_flags(policy, folder):
    random = np.random.default_rng(0)
    prompt, response = (random.integers(1, 2 * mean, 2000) for mean in (PROMPT, RESPONSE))
    arrival = random.exponential(1, 2000).cumsum()
    trace = pd.DataFrame({"arrival": arrival, "prompt_tokens": prompt, "response_tokens": response})
    trace.to_csv(folder / "traffic.csv", index=False)
    engine = ",".join(f"{key}={value}" for key, value in (ENGINE | {"base_time": 0.1}).items())
    command = [sys.executable, "-m", "qba_gym", "recommend", policy, "--trace", folder / "traffic.csv"]
    command += ["--engine", engine, "--predictor", "log_error=0", "--slo", "latency=3"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    [line] = (line for line in printed.splitlines() if "--scheduler-cls" in line)
    print(line, flush=True)
    return shlex.split(line)[3:]


def with_max_tokens_as_hints(flags):
    """The benchmark's client sends no hints, but each response is as long as its max_tokens."""
    at = flags.index("--additional-config") + 1
    options = json.loads(flags[at])["qba_gym"] | {"fallback": "max_tokens"}
    return [*flags[:at], json.dumps({"qba_gym": options}), *flags[at + 1 :]]


@contextlib.contextmanager
def serving(model, flags):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", HOST, "--port", str(port)]
    with subprocess.Popen([*VLLM, "serve", model, *address, *flags]) as server:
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
    run = qba_gym.simulate(policy, engine=ENGINE | engine, workload=workload, predictor=predictor)
    return run.requests["start"].argsort().to_numpy()


def main(model, policy, *further):
    os.environ.update(QUIET)
    with tempfile.TemporaryDirectory() as name:
        flags = with_max_tokens_as_hints(recommended_flags(policy, Path(name)))
        with serving(model, [*flags, *further]) as address:
            log = measured(model, address, Path(name))
    live, expected = log["finish"].argsort().to_numpy(), simulated_order(log, flags)
    print(f"live:      {live.tolist()}\nsimulated: {expected.tolist()}")
    same, as_fcfs = (live == expected).sum(), (live == np.arange(len(live))).sum()
    print(f"{same} of {len(live)} places are as simulated, and {as_fcfs} as under FCFS")
    sys.exit(int(same < len(live)))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
