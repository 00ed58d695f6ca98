"""The metrics of an engine process reach the /metrics of another, with nothing set."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from prometheus_client import REGISTRY, generate_latest
from real_scheduler import RealServer
from test_plug_in_operations import QUEUE

from qba_gym.vllm import metrics

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def serving(folder, *arguments):
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", str(ROOT))])
    with subprocess.Popen(
        [sys.executable, ROOT / "tests_vllm/served.py", *map(str, arguments)],
        env=os.environ | {"TMPDIR": str(folder), "PYTHONPATH": paths},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def scrape():
            print(file=server.stdin, flush=True)
            return json.loads(next(line for line in server.stdout if line.startswith("{"))).values()

        yield scrape
    assert server.returncode == 0


def ours_in(folder):
    return list(folder.rglob("*qba-gym*"))


def test_two_servers_each_show_their_own_engines_and_a_killed_one_leaves_nothing(tmp_path):
    with serving(tmp_path, "qba", 2, 1) as one, serving(tmp_path, "hrrn", 1, 1) as other:
        (page, _), (other_page, [engine]) = one(), other()
        assert 'qba_gym_predictions_total{engine="0",source="learned"} 5.0' in page
        assert 'qba_gym_wait_seconds_count{class="short",engine="1",tier="0"} 6.0' in page
        assert 'qba_gym_policy{engine="0",policy="hrrn"} 1.0' in other_page
        assert ("hrrn" in page, 'policy="qba"' in other_page) == (False, False)
        assert "process_resident_memory_bytes" in page
        assert ours_in(tmp_path) == []
        files = [each for each in Path(f"/proc/{engine}/fd").iterdir() if "qba-gym-" in str(each.readlink())]
        assert {each.stat().st_mode & 0o777 for each in files} == {0o600}

        process = psutil.Process(engine)
        os.kill(engine, signal.SIGKILL)
        while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            os.sched_yield()
        page, _ = other()
        assert ("qba_gym" in page, "process_resident_memory_bytes" in page) == (False, True)
    assert ours_in(tmp_path) == []


def test_with_several_api_servers_they_are_in_vllms_own_folder(tmp_path):
    with serving(tmp_path, "qba", 2, 2) as scrape:
        page, _ = scrape()
        for engine in (0, 1):
            assert f'qba_gym_predictions_total{{engine="{engine}",source="learned"}} {5.0 + engine}' in page
            assert f'qba_gym_fallen_back{{engine="{engine}"}} 0.0' in page
        assert {path.stat().st_mode & 0o777 for path in ours_in(tmp_path)} == {0o600}
    assert ours_in(tmp_path) == []


def test_the_entry_point_is_cheap_where_the_scheduler_is_not_used(tmp_path):
    code = """
import sys, importlib.metadata, prometheus_client
importlib.metadata.entry_points(group="vllm.general_plugins")["qba_gym"].load()()
assert b"qba_gym" not in prometheus_client.generate_latest()
print(*sorted(name for name in sys.modules if name.startswith(("qba_gym.", "numba", "pandas", "vllm"))))
"""
    ran = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    with_any_import = ["qba_gym.stored", "qba_gym.stored.modules"]  # the names of modules in old pickles
    assert (ran.stdout.split(), ran.stderr) == (
        [*with_any_import, "qba_gym.vllm", "qba_gym.vllm.metrics"],
        "",
    )
    assert list(tmp_path.iterdir()) == []


def test_without_a_temporary_folder_the_server_and_its_other_metrics_go_on(tmp_path, monkeypatch, logged):
    metrics.register()
    earlier = RealServer(QUEUE, {"policy": "qba"})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    real = RealServer(QUEUE, {"policy": "qba"})
    assert np.isfinite(real.run()).all()
    assert (real.scheduler._follower.has_failed, logged("serving without metrics")) == (False, 1)
    assert b"process_resident_memory_bytes" in generate_latest(REGISTRY)
    assert logged("missing from this scrape") == 1
    earlier.scheduler.shutdown()


@pytest.mark.parametrize(
    ("value", "counts"), [(0.5, [1, 1, 1]), (1, [1, 1, 1]), (2, [0, 1, 1]), (9, [0, 0, 1])]
)
def test_a_histogram_has_every_bucket_and_a_folder_is_left_empty(value, counts, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    board = metrics.Board(0)
    board.observe(metrics.Metric(metrics.HISTOGRAM, "x", "", buckets=(1, 2)), value)
    [family] = metrics.MultiProcessCollector(None).collect()
    assert [each.value for each in family.samples if each.name == "qba_gym_x_bucket"] == counts
    board.close()
    assert list(tmp_path.iterdir()) == []
