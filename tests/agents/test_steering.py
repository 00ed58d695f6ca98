"""Training under limits, and on sessions."""

import contextlib
import json

import numpy as np
import pytest
import safetensors.numpy
from scenarios import random_sessions
from test_training import TINY, progress_of

import qba_gym
from qba_gym._checks import InputError
from qba_gym.agents.training.paired import SessionsVecEnv
from qba_gym.agents.training.steering import Steered, _charges_for, reweighted
from qba_gym.agents.training.validation import Validator
from qba_gym.agents.training.variants import variants_of
from qba_gym.baselines import QBA
from qba_gym.engine.metrics import ALL_METRICS, TIER_METRICS
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

ENGINE = {
    "server": "vllm",
    "base_time": 0.01,
    "time_per_token": 2e-4,
    "kv_capacity": 4096,
    "protect_cache": 1.5,
}
SESSIONS = {"engine": ENGINE, "workload": {"trace": random_sessions(1, 40), "concurrency": 7}}


def charged(name, **keywords):
    """The sum of a metric's charges over an episode under default QBA, and that episode."""
    envs = qba_gym.envs.vector.SchedulingVectorEnv("QBATuneK-v0", 1, k_values=[5], reference=None, **keywords)
    envs.reset(options={"workload_seed": 42})
    charge, total, terminated = _charges_for(name, envs._episodes.simulator), 0, False
    while not terminated:
        [terminated] = envs.step([0])[2]
        total += charge().item()
    return total, qba_gym.simulate(QBA(), **keywords)


def test_each_charge_adds_up_to_its_quantity():
    keywords = SESSIONS | {"objective": {"measure": "latency", "slo": {"ttft": 0.5}}}
    keywords["workload"] = keywords["workload"] | {"priorities": {0: 0.5, 7: 0.5}}
    run = qba_gym.simulate(QBA(), **keywords)
    turns, metrics = run.requests, run.metrics
    waits = turns["start"] - turns["arrival"]
    expected = {
        "max_wait": (waits**4).sum(),
        "long_p99_wait": (waits[turns["true_long"]] ** 4).sum(),
        "tier_7_mean_ttft": waits[turns["priority"] == 7].sum(),
        "mean_latency": metrics["mean_latency"] * len(turns),
        "cost": metrics["cost"] * len(turns),
        "slo_attainment": (1 - metrics["slo_attainment"]) * len(turns),
        "prefix_hit_rate": (turns["prompt_tokens"] - turns["cached_tokens"]).sum(),
        "promotions": metrics["promotions"],
        "turns_per_hour": turns["finish"].max(),
    }
    assert all(expected.values())
    assert {name: charged(name, **keywords)[0] for name in expected} == pytest.approx(expected)


def test_every_metric_of_one_server_can_steer():
    venv = qba_gym.agents.make_vec_env("QBATuneK-v0", 2, seed=0, **SESSIONS)
    names = [*(set(ALL_METRICS) - {"imbalance"}), *(f"tier_0_{name}" for name in TIER_METRICS)]
    plain, steered = qba_gym.agents.make_vec_env("QBATuneK-v0", 2, seed=0, **SESSIONS), Steered(venv, names)
    steered.weights = dict.fromkeys(names, 1.0)
    plain.reset(), steered.reset()
    charges = np.array([plain.step([0, 8])[1] - steered.step([0, 8])[1] for _ in range(60)])
    assert charges.min() >= 0 < charges.mean() < np.inf


def test_a_weight_rises_while_its_limit_is_broken_and_falls_while_it_is_met():
    assert reweighted({}, {"max_wait": -0.1}) == {}
    weights = reweighted({}, {"max_wait": 0.1})
    assert reweighted(weights, {"max_wait": np.inf})["max_wait"] > weights["max_wait"] > 0
    assert 0 < reweighted(weights, {"max_wait": -0.5})["max_wait"] < weights["max_wait"]


def train(folder, **keywords):
    (recipe := folder.with_suffix(".toml")).write_text(TINY)
    with contextlib.suppress(InputError):
        qba_gym.agents.train(recipe, out=folder, **keywords)
    return safetensors.numpy.load_file(folder / "checkpoint.safetensors")[
        "network.mlp_extractor.actor.weight0"
    ]


def test_a_limit_changes_what_is_learned_once_it_is_broken(tmp_path):
    free = train(tmp_path / "free")
    assert np.array_equal(train(tmp_path / "loose", subject_to={"max_wait": 1000}), free)
    assert not np.allclose(train(tmp_path / "tight", subject_to={"max_wait": 0.001}), free)
    assert progress_of(tmp_path / "tight")["weights"]["max_wait"] > 1


def test_the_cheapest_checkpoint_that_meets_the_limits_is_kept(tmp_path, monkeypatch):
    scores = iter([(5, 12), (6, 11), (9, 10), (8, 9), (1, 10.5)])
    monkeypatch.setattr(
        Validator, "validate", lambda *_: dict(zip(("cost", "max_wait"), next(scores), strict=True))
    )
    train(tmp_path / "run", subject_to={"max_wait": 10})
    kept = json.loads((tmp_path / "run/agent.json").read_text())
    assert (kept["validation_cost"], kept["validation_max_wait"], next(scores, None)) == (8, 9, None)


def test_an_impossible_limit_is_an_error_that_keeps_the_closest_agent(tmp_path, cli):
    (tmp_path / "tiny.toml").write_text(TINY)
    for arguments in (["tiny.toml", "--subject-to", "max_wait=0.001"], ["--resume"]):
        done = cli("train", *arguments, "--out", "run")
        assert done.returncode != 0
        assert "no checkpoint has max_wait at most 0.001" in " ".join(done.stderr.split())
    worst = qba_gym.evaluate(qba_gym.agents.load(tmp_path / "run"), range(1000, 1004))["max_wait"].max()
    assert json.loads((tmp_path / "run/agent.json").read_text())["validation_max_wait"] == worst


@pytest.mark.parametrize(
    ("recipe", "limits", "message"),
    [
        ("rollouts", {"max_wait": 9}, "cannot steer"),
        (None, {"wait": 9}, "unknown"),
        (None, 30, "must be a dict"),
    ],
)
def test_bad_limits_are_refused_before_anything_is_written(tmp_path, recipe, limits, message):
    with pytest.raises(ValueError, match=message):
        qba_gym.agents.train(recipe, out=tmp_path / "run", subject_to=limits)
    assert not (tmp_path / "run").exists()


def test_on_sessions_the_references_own_actions_earn_nothing_in_all():
    keywords = SESSIONS | {"objective": {"measure": "latency"}, "k_values": [5], "hold": 1, "reference": None}
    env = SessionsVecEnv("QBATuneK-v0", 1, keywords, QBA(), 0.99)
    env.reset()
    total = env._refunds.sum()
    run = qba_gym.simulate(QBA(), **SESSIONS, objective={"measure": "latency"})
    assert total == pytest.approx(run.metrics["cost"] * len(run.requests), rel=1e-6)
    steps = []
    while not (step := env.step(np.zeros(1, int)))[2]:
        steps.append((step[1].item(), env.step_lengths.item(), step[0][0, env.visible + 7]))
    rewards, lengths, lost = np.array(steps).T
    assert abs(rewards.sum()) < 0.1 * total
    assert 0.8 * len(run.requests) < lengths.sum() <= len(run.requests)
    assert lost.max() > 0.1, "the critic sees contexts that the cache has lost"


def test_the_default_recipe_follows_the_classes(tmp_path, capsys):
    random_sessions(0, 60).to_csv(tmp_path / "sessions.csv", index=False)
    workload = {"trace": tmp_path / "sessions.csv", "concurrency": 8}
    agent = qba_gym.agents.train(out=tmp_path / "run", steps=1, engine=ENGINE, workload=workload)
    assert (agent.env_kwargs["observation"], agent.env_kwargs["hold"]) == ("cache", 1)
    assert "vllm serve" in capsys.readouterr().out


@pytest.mark.parametrize("pace", [{}, {"concurrency": 20}])
def test_variants_of_sessions_load_other_caches_about_as_much(pace):
    source = Source(resolve("sessions", workload={"requests": 3000, "warmup": 0, **pace}))
    variants = [each.scenario for each in variants_of(source, 3, 0, needs_labels=True)]
    assert len({each.engine.kv_capacity for each in variants}) == 3
    assert len({each.workload.schedule for each in variants}) == (1 if pace else 3)
    for each in variants:
        growth = each.engine.kv_capacity / 800_000
        usual = each.workload.concurrency / 20 if pace else each.workload.rate / 0.0044
        assert 0.4 < usual / growth < 2
