"""The engine against the authors' simulator and the paper's printed figures."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scenarios import play

import qba_gym
from qba_gym.baselines import AA, FCFS, PSF, QBA

CASES = ["default", "noisy", "queue_reference", "wide", "azure_conv", "azure_code"]
TIMES = ["start", "first_token", "finish"]


@pytest.mark.parametrize("driver", ["simulate", "env"])
@pytest.mark.parametrize("rule", ["fcfs", "psf", "aa", "qba"])
@pytest.mark.parametrize("case", CASES)
def test_every_request_matches_the_authors_simulator(shared, case, rule, driver):
    engine = json.loads((shared / "reference/cases.json").read_text())[case]
    counts, k, gamma = engine.pop("policies")[rule], engine.pop("k"), engine.pop("gamma")
    path = shared / f"reference/{case}.csv"
    policy = {"fcfs": FCFS(), "psf": PSF(), "aa": AA(gamma), "qba": QBA(k, gamma)}[rule]
    scenario = {"scenario": "paper", "workload": {"trace": path}, "engine": engine}
    if driver == "simulate":
        run = qba_gym.simulate(policy, **scenario)
        metrics, requests = run.metrics, run.requests
    else:
        env = gym.make("QBAServing-v0", **scenario)
        bound = policy.bind(env)
        _, metrics, requests = play(env, lambda observation: bound.predict(observation)[0])

    reference = pd.read_csv(path)
    expected = reference[[f"{rule}_{time}" for time in TIMES]] - reference["arrival"][0]
    np.testing.assert_allclose(requests[TIMES], expected, rtol=0, atol=1e-6)
    assert metrics["batches"] == counts["batches"]
    assert metrics["kv_peak"] == counts["kv_peak"]
    assert round(metrics["kv_overflow_rate"] * metrics["batches"]) == counts["batches_kv_at_or_over_capacity"]
    assert metrics["promotions"] == counts.get("promotions", metrics["promotions"])


def test_the_generated_workload_is_the_authors(shared):
    reference = pd.read_csv(shared / "reference/default.csv", dtype=str).astype(float)
    requests = qba_gym.simulate(QBA(), seed=42, scenario="paper", workload={"requests": 1200}).requests
    assert (requests.iloc[:, :5] == reference.iloc[:, :5]).all().all()


def test_the_papers_rescaling_gives_the_authors_window(shared, azure):
    reference = pd.read_csv(shared / "reference/azure_conv.csv")
    reference["arrival"] -= reference["arrival"][0]
    workload = {"trace": qba_gym.load_trace(azure).head(1000), "rate": 32, "token_scale": 0.44}
    with pytest.warns(UserWarning, match="raised to 5 prompt tokens"):
        requests = qba_gym.simulate(QBA(), scenario="paper", workload=workload).requests
    np.testing.assert_allclose(requests.iloc[:, :5].astype(float), reference.iloc[:, :5], atol=1e-6)


@pytest.mark.parametrize("seed", [0, 7, 141, 2**32 - 1])
def test_the_generator_follows_numpys_legacy_stream(seed):
    stream, rows = np.random.RandomState(seed), []
    for _ in range(2000):
        gap = stream.exponential(1 / 30)
        prompt = stream.normal(100, 30) if stream.uniform() < 0.7 else (stream.pareto(1.4) + 1) * 40
        prompt = np.clip(int(prompt), 5, 4096)
        rows.append((gap, prompt, np.clip(int(stream.lognormal(3 + 0.75 * np.log1p(prompt), 0.3)), 1, 4096)))
    gaps, prompts, responses = map(np.array, zip(*rows, strict=True))
    is_long, draws = responses > np.quantile(responses, 0.85), stream.uniform(size=2000)

    errors = {"short_to_long": 0.1, "long_to_short": 0.3}
    requests = qba_gym.simulate(
        FCFS(), seed, scenario="paper", workload={"rate": 30, "requests": 2000}, predictor=errors
    ).requests
    expected = [np.cumsum(gaps), prompts, responses, is_long, np.where(is_long, draws < 0.7, draws >= 0.9)]
    for column, values in zip(requests, expected, strict=False):
        np.testing.assert_array_equal(requests[column], values)


# Mean, P99, true-short P99 and true-long P99 of the wait. The paper prints the two-decimal ones.
@pytest.mark.parametrize(
    ("short_to_long", "long_to_short", "policy", "published"),
    [
        (0, 0, FCFS(), "1.964 4.863 4.865 4.823"),
        (0, 0, PSF(), "0.83 9.531 1.24 11.10"),
        (0, 0, AA(), "1.768 5.770 5.808 3.785"),
        (0, 0, QBA(), "1.42 6.716 3.44 7.64"),
        (0.05, 0, PSF(), "0.956 9.353 7.025 10.520"),  # the paper has "approximately 7.03"
        (0.10, 0, QBA(), "1.13 8.675 7.59 9.45"),
        (0, 0.40, PSF(), "0.91 13.995 1.598 17.29"),
        (0, 0.40, QBA(), "1.92 5.246 5.23 5.27"),
    ],
)
def test_published_figures_to_their_last_digit(short_to_long, long_to_short, policy, published):
    table = qba_gym.evaluate(
        policy, scenario="paper", predictor={"short_to_long": short_to_long, "long_to_short": long_to_short}
    )
    means = table[["mean_wait", "p99_wait", "short_p99_wait", "long_p99_wait"]].mean()
    digits = [len(figure.partition(".")[2]) for figure in published.split()]
    assert " ".join(f"{mean:.{places}f}" for mean, places in zip(means, digits, strict=True)) == published
