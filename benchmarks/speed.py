"""The times in docs/measurements.md that `qba-gym bench` does not give.

Usage: python benchmarks/speed.py first-step [OTHER_CHECKOUT ...]
       python benchmarks/speed.py fleet [--repeats N]
       python benchmarks/speed.py large-trace FILE.csv [--millions N]
       python benchmarks/speed.py large-sessions SESSIONS.jsonl.gz [--times N]
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import typer
from common import ROOT, TRUE_CLASSES, run

import qba_gym
from qba_gym.baselines.names import ROUTERS

STEP = "import gymnasium as gym; env = gym.make('qba_gym:QBAServing-v0'); env.reset(); env.step([3, 4, 3])"
FLEET_SIZES = (1, 8, 64, 256)
READERS = {
    "pyarrow": "from pyarrow.csv import read_csv as read",
    "load_trace": "from qba_gym import load_trace as read",
}
TIMED_READ = """
import sys, time
{}
began = time.perf_counter()
rows = len(read(sys.argv[1]))
print(rows, time.perf_counter() - began, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def first_step(others: Annotated[list[Path] | None, typer.Argument()] = None, repeats: int = 3):
    """Seconds from launching Python to the first step, with nothing compiled. Other checkouts take turns."""
    for checkout in [ROOT, *(others or ())] * repeats:
        with tempfile.TemporaryDirectory() as cache:
            began, settings = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
            subprocess.run(
                [sys.executable, "-c", STEP], cwd=checkout, env=settings, check=True, capture_output=True
            )
        print(f"{checkout}: {time.perf_counter() - began:.1f} s")


def fleet(repeats: int = 7):
    """CPU time for each of Mooncake's requests under each router, from 1 replica to 256 at the same load."""
    for name, router in ROUTERS.items():
        times = [[microseconds(router, size) for size in FLEET_SIZES] for _ in range(repeats)]
        best = dict(zip(FLEET_SIZES, np.min(times, axis=0), strict=True))
        listed = ", ".join(f"{each:.1f} µs at {size}" for size, each in best.items())
        print(f"{name}: {listed}; {best[64] / best[1]:.1f} times as much at 64 as at 1")


def microseconds(router, replicas):
    workload = {"trace": "mooncake-conversation", "rate": 1.2 * replicas}
    began = time.process_time()
    episode = qba_gym.simulate(
        router, scenario="vllm-gb10", workload=workload, predictor=TRUE_CLASSES, fleet={"replicas": replicas}
    )
    return (time.process_time() - began) * 1e6 / len(episode.requests)


def large_trace(path: Path, millions: int = 27):
    """Load a trace like Azure's of 2024, against pyarrow. A missing file is generated, with so many rows."""
    if not path.exists():
        generate(path, millions)
    for name, statement in [*READERS.items()] * 3:
        time_reading(name, statement, path)


def large_sessions(path: Path, times: int = 10):
    """Load a gzipped file of WEKA's sessions, and then one that holds it so many times over."""
    sessions = gzip.decompress(path.read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, times):
            (large := Path(folder, "sessions.jsonl.gz")).write_bytes(path.read_bytes() * copies)
            time_reading(f"{len(sessions) * copies / 1e6:,.0f} MB", READERS["load_trace"], large)


def time_reading(name, statement, path):
    printed = subprocess.check_output([sys.executable, "-Wignore", "-c", TIMED_READ.format(statement), path])
    rows, seconds, peak = printed.split()
    print(f"{name:10} {int(rows):,} rows  {float(seconds):.2f} s  peak {int(peak) / 1e6:.2f} GB")


def generate(path, millions):
    rng, now = np.random.default_rng(0), np.datetime64("2024-05-12", "us")
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("xb") as file:
        file.write(b"TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for _ in range(millions):
            times = now + np.cumsum(rng.exponential(22_400, 10**6)).astype("timedelta64[us]")
            now = times[-1]
            dates = pc.binary_join_element_wise(pa.array(times).cast(pa.string()), "+00:00", "")
            lengths = [rng.lognormal(mean, 0.9, 10**6).astype(int) + 1 for mean in (6.9, 4.3)]
            pyarrow.csv.write_csv(pa.table([dates, *lengths], names=["t", "p", "r"]), file, options)


if __name__ == "__main__":
    run(__doc__, first_step, fleet, large_trace, large_sessions)
