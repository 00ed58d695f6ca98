"""A sweep that release 0.1.0 began must resume under every later one, and no other sweep may resume it."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

import qba_gym
from qba_gym.baselines import QBA, Priority
from qba_gym.baselines.names import BASELINES
from qba_gym.envs import BoxAction, FlatAction
from qba_gym.experiments.journal import fingerprint_of
from qba_gym.scenario import Engine
from qba_gym.scenario.resolving import as_released
from qba_gym.stored.sweeps import as_it_was, replaced_agents
from qba_gym.traffic.source import Source

# Recorded with release 0.1.0. Never record them again.
RELEASED = {
    "fcfs": "b9eae38907b7466c663ebe8642c7ab82e1a4833cbad00afeb53aec034f4106a5",
    "psf": "8b139c5abd2aa544cf939462ac9ccdd6cb4c18c7b14b5bc91964854f7651753b",
    "aa": "3ef05584463df3bb9e6ca39bb2f231f96c782fb2477fbf1105fc329341ff5205",
    "qba": "548c351eda746821a6ac92c3c9b955d922315cb4ed9f02e919cf83b635849f76",
    "hrrn": "8f24cc06342116a81536bd0848f893d632f8799443002617bfc5a18a3136d332",
    "shortest-prompt": "d0071e52c4fd0f81c2ec14c494586f198a69aea3d6e188756802a86e4d17cb12",
    "shortest-predicted": "5c936661b874655ec1749a73a43462cc82b56decd6fd0dc3f5c57b1d0894e3dc",
    "oracle-sjf": "5177b27d2ef6a15bfeda0ace6ccf30afe42e427e82482ce3d41dcdb394fd9935",
    "qba:k=3": "10f9d3e09899760e6d7cfba1ef6da86d669c18f3a2625ae8d0d35eb28113a716",
    "priority": "7751425dd495e0a96540fe4ef339394486b77c5c81b1a984f757041aa76b6f70",
    "ppo-k": "db6326514a02772289000d90552de0c310ee3709d6203deb8355466f62650e91",
    "ppo-admit": "3104cdeaafec2519a04da2edb9d994125c4b7bc88a4c8cd99d1abd3747c89f36",
    "flat": "72b7a250be13a990894a60895051291ce16902fdf56af1263f0455acb598bb73",
    "box": "dbf2cd27e2a1e20c645f797a070d02fe2bf1a4dc4e45211272e8993330d8179b",
    "preset": "5178289fd25fabf5cd79c6a9d4e1ad8a8a25335d9d34d50b4a4b389ffb608691",
    "trace": "4a9f4ae2d0ff359e559134dde921cbb87b083e9f247afaef228f8b536325598b",
}


def version_1(value):
    return fingerprint_of(value, as_it_was)


class FirstPpoK:
    """An array counts by its checksum, so the checksums stand for that agent's old weights."""

    def __init__(self):
        self.weights = dict(dict(replaced_agents()["ppo-k"][1])["policy"])

    def __call__(self, observation):
        return 0


def cases():
    trace = pd.DataFrame(
        {
            "arrival": [0.0, 0.5, 2.0],
            "prompt_tokens": [10, 20, 30],
            "response_tokens": [5, 50, 7],
            "true_long": [False, True, False],
            "predicted_long": [True, True, False],
            "predicted_tokens": [40.0, 45.0, 6.0],
        }
    )
    options = {"controls": ["k"], "step_on": "choice"}
    return {
        **{name: (baseline, {}) for name, baseline in BASELINES.items()},
        "qba:k=3": (QBA(3, 0.5), {}),
        "priority": (Priority(np.add, oracle=True), {}),
        "ppo-k": (qba_gym.agents.load("ppo-k"), {}),
        "ppo-admit": (qba_gym.agents.load("ppo-admit"), {}),
        "flat": (qba_gym.Agent(FirstPpoK(), env_kwargs=options, wrappers=[FlatAction]), {}),
        "box": (qba_gym.Agent(FirstPpoK(), env_kwargs=options, wrappers=[BoxAction]), {}),
        "preset": (QBA(), {"scenario": "randomized", "objective": {"slo": {"ttft": 2}}}),
        "trace": (QBA(), {"workload": {"trace": trace}}),
    }


@pytest.mark.parametrize("name", RELEASED)
def test_fingerprints_are_the_released_ones(name):
    policy, scenario = cases()[name]
    assert version_1([policy, Source(as_released("0.2", **scenario))]) == RELEASED[name]


@pytest.mark.parametrize("default", [{"default": ()}, {"default_factory": tuple}])
def test_a_later_baseline_field_counts_only_away_from_its_default(default):
    later = dataclasses.make_dataclass(
        "QBA", [("window", tuple, dataclasses.field(**default))], bases=(QBA,), frozen=True
    )
    assert version_1(later()) != version_1(QBA())  # a user's own fields always count
    later.__module__ = QBA.__module__
    assert version_1(later()) == version_1(QBA()) != version_1(later(window=(9,)))


@pytest.mark.parametrize("of", [version_1, fingerprint_of])
def test_a_later_agent_argument_counts_only_away_from_its_default(monkeypatch, of):
    released, construct = of(qba_gym.Agent(abs)), qba_gym.Agent.__init__

    def later(self, policy, offset=None, env_id="QBAServing-v0", wrappers=(), normalizer=None, batched=False):
        construct(self, policy)
        self.offset, self._cache = offset, {}

    monkeypatch.setattr(qba_gym.Agent, "__init__", later)
    assert of(qba_gym.Agent(abs)) == released
    assert len({released, *(of(qba_gym.Agent(abs, np.full(3, mean))) for mean in (0, 1))}) == 3


def test_a_later_trace_column_counts_only_under_a_later_setting():
    class LaterEngine(Engine):
        later_setting: bool = False

    def of(hash_ids, **settings):
        source = Source(as_released("0.2", **cases()["trace"][1]))
        engine = LaterEngine(kv_overflow="count", **settings)
        source.scenario = source.scenario.model_copy(update={"engine": engine})
        source.windows.trace.columns["hash_ids"] = np.array(hash_ids)
        return version_1([QBA(), source])

    assert of([1, 2, 3]) == RELEASED["trace"]
    assert of([1, 2, 3], later_setting=True) != of([1, 1, 1], later_setting=True)


@pytest.mark.filterwarnings("ignore::qba_gym.engine.metrics.OutsideFitWarning", "ignore:this server's KV")
def test_a_sweep_of_the_second_release_resumes_on_its_presets_old_timing(tmp_path):
    """The journal holds the first of two tasks, and the table is that release's whole sweep."""
    stored, out = ROOT / "tests/fixtures/v2/gb10-sweep.csv", tmp_path / "gb10-sweep.csv"
    shutil.copy(f"{stored}.unfinished", tmp_path)
    settings = {"scenario": "vllm-gb10", "workload": {"requests": 50}}
    qba_gym.sweep(QBA(), {"workload.rate": [0.5, 1]}, [42], out=out, jobs=1, **settings)
    expected = pd.read_csv(stored)
    pd.testing.assert_frame_equal(pd.read_csv(out)[expected.columns], expected)
    assert not (tmp_path / f"{out.name}.unfinished").exists()
