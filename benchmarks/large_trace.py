"""Load a generated Azure-2024-sized trace, against pyarrow.

Usage: python benchmarks/large_trace.py FILE.csv
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

ROWS, BLOCK = 27_000_000, 1_000_000
READERS = {
    "pyarrow": "from pyarrow.csv import read_csv as read",
    "load_trace": "from qba_gym import load_trace as read",
}
TIMED = """
import sys, time
{}
began = time.perf_counter()
rows = len(read(sys.argv[1]))
print(rows, time.perf_counter() - began, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def generate(path):
    rng, now = np.random.default_rng(0), np.datetime64("2024-05-12", "us")
    with path.open("xb") as file:
        file.write(b"TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for _ in range(ROWS // BLOCK):
            times = now + np.cumsum(rng.exponential(22_400, BLOCK)).astype("timedelta64[us]")
            now = times[-1]
            dates = pc.binary_join_element_wise(pa.array(times).cast(pa.string()), "+00:00", "")
            lengths = [rng.lognormal(mean, 0.9, BLOCK).astype(int) + 1 for mean in (6.9, 4.3)]
            options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
            pyarrow.csv.write_csv(pa.table([dates, *lengths], names=["t", "p", "r"]), file, options)


def main(path):
    if not path.exists():
        generate(path)
    for name, statement in [*READERS.items()] * 3:
        rows, seconds, peak = subprocess.check_output(
            [sys.executable, "-c", TIMED.format(statement), path]
        ).split()
        print(f"{name:10} {int(rows):,} rows  {float(seconds):.2f} s  peak {int(peak) / 1e6:.2f} GB")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
