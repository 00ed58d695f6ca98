"""The wheel, the stored formats, and machines that misbehave."""

import os
import resource
import shutil
import subprocess
import sys
import zipfile

import pandas as pd
import pytest
from conftest import ROOT

import qba_gym
from qba_gym.baselines import AA, QBA

V1 = ROOT / "tests/fixtures/v1"


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


@pytest.mark.release
def test_the_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names} == {"qba_gym", f"qba_gym-{qba_gym.__version__}.dist-info"}
    assert {"py.typed", "__init__.pyi", "LICENSE"} <= {name.split("/")[-1] for name in names}
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target", site, wheel],
        check=True,
    )
    runs = [("ppo-k", "bursty"), ("ppo-k-sessions", "sessions")]
    code = f"""
import sys; sys.modules["torch"] = None; import qba_gym
print(qba_gym.__file__)
for name, task in {runs}:
    print(qba_gym.evaluate(qba_gym.agents.load(name), [42], scenario=task)["cost"].item())
"""
    printed = python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    costs = [
        qba_gym.simulate(qba_gym.agents.load(name), scenario=task).metrics["cost"] for name, task in runs
    ]
    assert printed.stdout.split() == [str(site / "qba_gym/__init__.py"), *map(str, costs)]
    assert printed.stderr.count("compiling the engine") == 1


def test_version_1_agents_and_scenarios_open():
    scenario = {"scenario": V1 / "scenario.toml"}
    costs = [
        qba_gym.simulate(qba_gym.agents.load(V1 / name), **scenario).metrics["cost"]
        for name in ("run", "admission-agent")
    ]
    assert costs == pytest.approx([0.63680861, 0.570386839])


@pytest.mark.filterwarnings("ignore:the SLO is reported but not optimised")
def test_a_version_1_recipe_and_run_resume(tmp_path):
    folder = shutil.copytree(V1 / "run", tmp_path / "run")
    before = (folder / "checkpoint.safetensors").read_bytes()
    qba_gym.agents.train(V1 / "recipe.toml", out=folder, resume=True)
    assert (folder / "checkpoint.safetensors").read_bytes() != before


def test_a_version_1_sweep_resumes_and_its_table_opens(tmp_path):
    shutil.copy(V1 / "sweep.parquet.unfinished", tmp_path)
    policies = {"qba": QBA(), "aa": AA(), "ppo": qba_gym.agents.load(V1 / "run")}
    table = qba_gym.sweep(
        policies,
        {"workload.rate": [40, 60]},
        range(2),
        out=tmp_path / "sweep.parquet",
        scenario=V1 / "scenario.toml",
    )
    stored = pd.read_parquet(V1 / "sweep.parquet")
    assert stored.attrs == {"format_version": 1}
    pd.testing.assert_frame_equal(
        qba_gym.compare(table[stored.columns], "qba"), qba_gym.compare(stored, "qba")
    )


@pytest.mark.parametrize(
    "option",
    [
        "evaluate --csv old.csv",
        "evaluate --csv old.parquet",
        "evaluate --plot old.png",
        "sweep --jobs 1 --out old.csv",
    ],
)
def test_a_full_disk_gives_an_error_and_keeps_the_earlier_result(tmp_path, option):
    earlier = tmp_path / option.split()[-1]
    earlier.write_text("earlier")
    command = [sys.executable, "-B", "-m", "qba_gym", *option.split(), "--overwrite", "--requests", "50"]
    done = subprocess.run(
        command,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
    )
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(f"error: could not write {earlier.name}")
    assert earlier.read_text() == "earlier"
    assert not list(tmp_path.glob(".partial*"))


@pytest.mark.parametrize("policy", ["qba", V1 / "run"], ids=["rule", "agent"])
def test_ctrl_c_stops_a_run_that_would_take_minutes(tmp_path, policy):
    for name, tokens in (("short.csv", 9), ("long.csv", 10**9)):
        (tmp_path / name).write_text("arrival,prompt_tokens,response_tokens\n" + f"0,1,{tokens}\n" * 9)
    settings = "--scenario paper --workload max_tokens=none --engine decode_block=1,max_running=1,jitter=0.1"
    # Both timers count CPU time, which a busy machine does not stretch.
    code = f"""
import contextlib, resource, signal, sys, time
from qba_gym.cli import main

sys.argv[1:] = ["evaluate", {str(policy)!r}, *"{settings} --seeds 1,2 --trace short.csv".split()]
with contextlib.suppress(SystemExit):
    main()  # so that the signal meets the engine, not the compiler or an import
sys.argv[-1] = "long.csv"
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
signal.setitimer(signal.ITIMER_VIRTUAL, 1)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
main()
"""
    done = python(code, cwd=tmp_path)
    assert "Traceback" not in done.stderr
    assert done.returncode == 130
