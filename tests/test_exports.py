"""What `import qba_gym` offers, and what it leaves unloaded."""

import subprocess
import sys

PUBLIC = [
    *("Agent", "TraceError", "agents", "bar", "baselines", "calibrate", "capacity", "compare", "envs"),
    *("estimate", "evaluate", "load_trace", "plan", "plot_comparison", "recommend", "routers", "scenario"),
    *("score", "simulate", "surrogate", "sweep", "tune"),
]


def printed_by(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_the_public_names_are_listed_and_no_submodule_shadows_one():
    code = """
import qba_gym, qba_gym.sizing.calibrating, qba_gym.sizing.capacity, qba_gym.experiments.tuning
from qba_gym import *
print(qba_gym.__all__, dir(qba_gym), [name for name in qba_gym.__all__ if not callable(globals()[name])])
"""
    assert (
        printed_by(code)
        == f"{PUBLIC} {PUBLIC} {['agents', 'baselines', 'envs', 'routers', 'scenario', 'surrogate']}\n"
    )


def test_envs_and_sweep_workers_load_neither_pandas_nor_torch():
    code = """
import sys, gymnasium, qba_gym.experiments.workers, qba_gym.experiments.playing
gymnasium.make("QBAServing-v0")
print({"pandas", "torch"} & set(sys.modules))
"""
    assert printed_by(code) == "set()\n"
