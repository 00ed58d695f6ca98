"""Training ends with a comparison on the test seeds, and the line that serves the agent."""

import json
import shlex

import pytest

import qba_gym
from qba_gym._display import change, number
from qba_gym.agents.training.recipe import read_recipe
from qba_gym.agents.training.report import print_report
from qba_gym.baselines import QBA
from qba_gym.baselines.rules import K_VALUES
from qba_gym.traffic.source import Source
from qba_gym.vllm.plan import plan_from

KS, SMALL = [1, 2], {"workload": {"requests": 300, "rate": 60}}
QUICK = "steps = 1\nvalidations = 1\nvalidation_episodes = 3\n"
PPO = "[ppo]\nenvs = 2\nrollout_steps = 8\nbatch_size = 16\n"


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(f'{QUICK}{PPO}[env]\ncontrols = ["k"]\nk_values = {KS}\n')
    return path


def best_k(**keywords):
    return qba_gym.tune(
        QBA, {"k": sorted({*KS, *K_VALUES})}, seeds=range(1000, 1003), jobs=1, **SMALL, **keywords
    )


def row_of(printed, name):
    [row] = (" ".join(line.split()) for line in printed.splitlines() if line.split()[:1] == [name])
    return row


def test_it_compares_with_the_reference_and_the_best_fixed_k(recipe, tmp_path, capsys):
    agent = qba_gym.agents.train(recipe, out=tmp_path / "run", **SMALL)
    printed, best = capsys.readouterr().out, best_k().best
    assert best.k not in KS, "so the search must go beyond the agent's own values"
    rules = {"QBA": QBA(), f"QBA(k={best.k})": best}
    table = qba_gym.evaluate({**rules, "agent": agent}, range(42, 45), **SMALL)
    for name in rules:
        own = table[table["policy"] == name]
        paired = qba_gym.compare(table, name).query("policy == 'agent' and metric == 'cost'").iloc[0]
        against = change(paired["change"], paired["change_low"], paired["change_high"])
        expected = [name, number(own["cost"].mean()), number(own["max_wait"].max()), against]
        assert row_of(printed, name) == " ".join(expected)
    assert "--max-num" not in printed, "the paper's server has no limits that vLLM should take"


def test_the_fixed_k_is_chosen_under_the_same_limits(recipe, tmp_path, capsys):
    qba_gym.agents.train(recipe, out=tmp_path / "run", metric="mean_wait", **SMALL)
    settings, scenario = read_recipe(recipe, {"metric": "mean_wait"}, SMALL)
    free = best_k(metric="mean_wait")
    limit, k = free.table.sort_values("max_wait")[["max_wait", "k"]].iloc[0]
    assert k != free.best.k
    for limits, words in [
        ({"max_wait": limit}, "had the best mean_wait with"),
        ({"max_wait": 0}, "came closest"),
    ]:
        capsys.readouterr()
        print_report(tmp_path / "run", settings, Source(scenario), QBA(), limits)
        assert f"values of k, {k:g} {words}" in " ".join(capsys.readouterr().out.split())


def test_the_last_line_serves_the_agent_and_json_stays_alone(recipe, cli, tmp_path):
    server = ["--engine", "server=vllm,token_budget=512", "--requests", 100]
    words = shlex.split(cli("train", recipe, "--out", "my run", *server).stdout.splitlines()[-1])
    assert words[:3] == ["vllm", "serve", "MODEL"]
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    assert (flags["--max-num-batched-tokens"], flags["--scheduler-cls"]) == ("512", "qba_gym.vllm.Scheduler")
    assert plan_from(json.loads(flags["--additional-config"])).options.policy == str(tmp_path / "my run")

    again = cli("train", "--out", "my run", "--resume", "--json")
    assert json.loads(again.stdout)["folder"] == "my run"
    assert "vllm serve" in again.stderr


def test_a_router_has_no_fixed_k_and_no_line(recipe, tmp_path, capsys):
    recipe.write_text(f'env_id = "QBARouting-v0"\n{QUICK}{PPO}')
    qba_gym.agents.train(recipe, out=tmp_path / "run", fleet={"replicas": 2}, workload={"requests": 60})
    printed = capsys.readouterr().out
    assert "%" in row_of(printed, "LeastDelay")
    assert "QBA" not in printed
    assert "vllm serve" not in printed
