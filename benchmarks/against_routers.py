"""Our compiled routers' choices against those of the real vllm-router and Dynamo.

Usage: python benchmarks/against_routers.py PYTHON [FOLDER]

PYTHON is the interpreter of an environment of its own, made with
    pip install --only-binary :all: vllm-router==0.1.17 ai-dynamo==1.6.0 aiohttp msgpack pyzmq

vllm-router is started with the flags that `recommend` prints. A FOLDER gets the recordings that tests replay.
"""

import json
import subprocess
import sys
from pathlib import Path

from qba_gym.baselines.names import parse_baseline
from qba_gym.scenario import Engine
from qba_gym.sizing.fleets import commands_for

sys.path.append(str(Path(__file__).parent.with_name("tests")))
from router_replay import Replay

REPLICAS = 4
RECORDED = {
    "cache-aware": "cache-aware",
    "cache-aware-tight": "cache-aware:cache_threshold=0.6,balance_abs_threshold=2",
    "lmetric": "lmetric",
    "kv-cost": "kv-cost",
}
OTHERS = ("round-robin", "least-loaded", "power-of-two")


def main(python, folder=None):
    for name, text in (RECORDED | {name: name for name in OTHERS}).items():
        router = parse_baseline(text)
        command = (
            "dynamo" if name == "kv-cost" else commands_for(router, REPLICAS, "", Engine(server="vllm"))[1]
        )
        driver = [
            python,
            Path(__file__).with_name("real_routers.py"),
            command,
            "600" if name in RECORDED else "200",
        ]
        events = json.loads(subprocess.check_output(driver, text=True).splitlines()[-1])
        choices = list(Replay(router, REPLICAS).play(events))
        agreed, sure = sum(real in ours for real, ours in choices), sum(len(ours) == 1 for _, ours in choices)
        print(
            f"{text}: {agreed} of {len(choices)} choices agree, and chance had no part in {sure}", flush=True
        )
        if folder and name in RECORDED:
            program = "Dynamo 1.6.0" if name == "kv-cost" else "vllm-router 0.1.17"
            recording = {"program": program, "router": text, "replicas": REPLICAS, "events": events}
            with Path(folder, f"{name}.json").open("x") as file:
                print(json.dumps(recording, separators=(",", ":")), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
