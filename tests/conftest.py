import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_sessionstart(session):
    if getattr(session.config.option, "numprocesses", None):  # the workers' own is None
        commands = ([sys.executable, ROOT / "tests/warm_up.py", server] for server in ("paper", "vllm"))
        for process in [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]:
            process.wait()


@pytest.fixture(scope="session")
def shared():
    """Reference output, public traces and measured runs, which are not ours to redistribute."""
    folder = Path(os.environ.get("QBA_GYM_TEST_DATA", ROOT.parent / "shared"))
    if not (folder / "reference").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the test data is not in {folder}")
    return folder


@pytest.fixture(scope="session")
def azure(shared):
    return shared / "traces" / "azure2023_conv.csv"


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("QBA_GYM_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr("qba_gym.traffic.traces.files.BASE_URL", "offline://")  # no test may download
    monkeypatch.setattr("qba_gym.traffic.traces.files._RETRIES", 0)


@pytest.fixture
def downloaded(shared, _private_cache):
    """The public traces are in the cache already, so that nothing is fetched."""
    from qba_gym.traffic.traces import files

    for name, published in files.PUBLIC.items():
        [copy] = shared.glob(f"traces/{name.replace('-', '_')}.*")
        shutil.copy(copy, files.cache_folder() / published.file)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs `qba-gym` in this process and in a scratch folder. Returns what `subprocess.run` would.

    Its warnings are part of its output.
    """
    from qba_gym.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["qba-gym", *map(str, arguments)])
        with (
            pytest.raises(SystemExit) as stop,
            warnings.catch_warnings(action="always", category=UserWarning),
        ):
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        return subprocess.CompletedProcess(
            arguments, *((1, out, err + code) if isinstance(code, str) else (code, out, err))
        )

    return run
