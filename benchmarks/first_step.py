"""Seconds from launching Python to the first step, with nothing compiled yet.

Usage: python benchmarks/first_step.py [OTHER CHECKOUT ...], which take turns with this one.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEP = "import gymnasium as gym; env = gym.make('qba_gym:QBAServing-v0'); env.reset(); env.step([3, 4, 3])"

for checkout in [Path(__file__).parent.parent, *map(Path, sys.argv[1:])] * 3:
    with tempfile.TemporaryDirectory() as cache:
        began, settings = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
        subprocess.run(
            [sys.executable, "-c", STEP], cwd=checkout, env=settings, check=True, capture_output=True
        )
    print(f"{checkout}: {time.perf_counter() - began:.1f} s", flush=True)
