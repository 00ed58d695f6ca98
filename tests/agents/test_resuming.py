"""Work is resumed, and an env is copied, only with the inputs that it began with."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import types

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from conftest import ROOT

import qba_gym
from qba_gym.baselines import Priority
from qba_gym.experiments.journal import Journal, code_fingerprint
from qba_gym.traffic import windows

FIXTURES = ROOT / "tests/fixtures"
MODULE = """
import dataclasses, functools, logging
import numpy as np

POWER = 1.0
WEIGHTS = np.array([2.0])
NAMES = {"a", "b", "c", "d"}
LOG = logging.getLogger(__name__)
UNUSED = 3.0

@dataclasses.dataclass
class Limits:
    floor: float = 4.0

    @property
    def ceiling(self):
        return 5.0

@functools.cache
def offset(by=6.0):
    return by + Limits().floor + Limits().ceiling + len(NAMES)

def score(waiting, now):
    LOG.debug("scoring")
    return sum(weight * (offset() + waiting.wait) for weight in WEIGHTS) / waiting.prompt_tokens**POWER
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The policy of a module with this text, as a new process would import it."""

    def run(text):
        path, module = tmp_path / "mine.py", types.ModuleType("mine")
        path.write_text(text)
        module.__file__ = str(path)
        monkeypatch.setitem(sys.modules, "mine", module)
        exec(compile(text, path, "exec"), vars(module))
        return Priority(module.score)

    return run


def log(rows, response=9):
    return pd.DataFrame({"arrival": np.arange(rows) * 0.01, "prompt_tokens": 10, "response_tokens": response})


@pytest.mark.parametrize("constant", ["1.0", "2.0", "3.0", "4.0", "5.0", "6.0"])
def test_whatever_a_function_reads_counts_and_nothing_else(load, constant):
    before, after = (code_fingerprint([load(text)]) for text in (MODULE, MODULE.replace(constant, "9.0")))
    assert (before == after) == (constant == "3.0")


def test_another_process_finds_the_same_code(load, tmp_path):
    code = (
        "import mine, qba_gym.baselines as b, qba_gym.experiments.journal as u; "
        "print(u.code_fingerprint([b.Priority(mine.score)]))"
    )
    here, path = code_fingerprint([load(MODULE)]), os.pathsep.join([str(tmp_path), str(ROOT)])
    there = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path})
    assert there.decode().strip() == here


def test_a_sweep_resumes_only_while_its_functions_constants_are_the_same(load, tmp_path, monkeypatch):
    def sweep(text, out=tmp_path / "t.csv"):
        grid = {"workload.rate": [40, 80]}
        return qba_gym.sweep(load(text), grid, [1], out=out, jobs=1, workload={"requests": 20})

    def add(self, task, results, add=Journal.add):
        add(self, task, results)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", add)
        with pytest.raises(KeyboardInterrupt):
            sweep(MODULE)
    with pytest.raises(ValueError, match="other code"):
        sweep(MODULE.replace("POWER = 1.0", "POWER = 2.0"))

    header, *entries = (tmp_path / "t.csv.unfinished").read_text().splitlines(keepends=True)
    released = {key: json.loads(header)[key] for key in ("format_version", "settings")}
    (tmp_path / "old.csv.unfinished").write_text("".join([json.dumps(released), "\n", *entries]))
    with pytest.warns(UserWarning, match="did not record"):
        pd.testing.assert_frame_equal(sweep(MODULE, tmp_path / "old.csv"), sweep(MODULE))


@pytest.mark.filterwarnings("ignore:the SLO is reported but not optimised")
@pytest.mark.filterwarnings("ignore:the queue is nearly empty")
def test_training_resumes_only_on_the_same_requests(tmp_path):
    trace, run = tmp_path / "log.csv", tmp_path / "run"
    log(60).to_csv(trace, index=False)
    workload = {"trace": trace, "requests": 20, "arrival_cv2": 1}
    qba_gym.agents.train(FIXTURES / "v1/recipe.toml", out=run, steps=1, workload=workload)
    log(60, response=8).to_csv(trace, index=False)
    with pytest.raises(ValueError, match=r"log\.csv has changed"):
        qba_gym.agents.train(out=run, resume=True)
    log(60).to_csv(trace, index=False, sep=";")
    agent = qba_gym.agents.train(out=run, resume=True)

    moved = trace.rename(tmp_path / "moved.csv")
    with pytest.raises(ValueError, match=r"trained on, and .*log\.csv has gone"):
        qba_gym.simulate(agent)
    assert len(qba_gym.simulate(agent, workload={"trace": moved}).requests) > 0


@pytest.mark.filterwarnings("ignore:the SLO is reported but not optimised")
def test_a_version_2_run_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "v2/run", tmp_path / "run")
    before = (folder / "checkpoint.safetensors").read_bytes()
    qba_gym.agents.train(out=folder, resume=True)
    assert (folder / "checkpoint.safetensors").read_bytes() != before


@pytest.mark.parametrize("part", ["network.", "optimizer.", "progress"])
@pytest.mark.filterwarnings("ignore:the SLO is reported but not optimised")
def test_a_checkpoint_that_was_altered_is_refused(tmp_path, part):
    path = shutil.copytree(FIXTURES / "v2/run", tmp_path / "run") / "checkpoint.safetensors"
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()["run"]
    tensors = safetensors.numpy.load(path.read_bytes())
    if part == "progress":
        metadata = metadata.replace('"steps": ', '"steps": 1')
    else:
        name = min(name for name in tensors if name.startswith(part) and tensors[name].any())
        tensors[name] = np.zeros_like(tensors[name])
    safetensors.numpy.save_file(tensors, path, {"run": metadata})
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        qba_gym.agents.train(out=path.parent, resume=True)


@pytest.mark.filterwarnings("ignore:the SLO is reported but not optimised")
@pytest.mark.filterwarnings("ignore:the queue is nearly empty")
def test_training_does_not_resume_on_other_prefixes(tmp_path):
    def save(hash_ids):
        rows = {"timestamp": range(60), "input_length": 40, "output_length": 9, "hash_ids": hash_ids}
        pd.DataFrame(rows).to_json(tmp_path / "log.jsonl", orient="records", lines=True)

    save([[1]] * 60)
    workload = {"trace": tmp_path / "log.jsonl", "requests": 20, "arrival_cv2": 1}
    settings = {"workload": workload, "engine": {"server": "vllm"}}
    qba_gym.agents.train(FIXTURES / "v1/recipe.toml", out=tmp_path / "run", steps=1, **settings)
    save([[row] for row in range(60)])
    with pytest.raises(ValueError, match=r"log\.jsonl has changed"):
        qba_gym.agents.train(out=tmp_path / "run", resume=True)


def test_a_copy_of_an_env_has_the_same_requests_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "LARGE_BYTES", 0)
    log(60).to_csv(tmp_path / "log.csv", index=False)
    env = gym.make("QBAServing-v0", workload={"trace": tmp_path / "log.csv", "requests": 20})
    sent = pickle.dumps(env)
    log(60, response=500).to_csv(tmp_path / "log.csv", index=False)
    assert set(copy.deepcopy(env)._episodes.source.draw(1).response_tokens) == {9}
    for stored in (sent, pickle.dumps(env)):
        with pytest.raises(ValueError, match=r"log\.csv has changed"):
            pickle.loads(stored)
