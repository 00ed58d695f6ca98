import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from conftest import ROOT

import qba_gym
from qba_gym.baselines import FCFS, QBA
from qba_gym.baselines.names import NAMED, label_of

QUICK = ["--requests", "200", "--seeds", "1-4"]


def test_evaluate_prints_saves_and_keeps_existing_files(cli, tmp_path):
    scenario = [
        "--scenario",
        "paper-hard",
        "--rate",
        "60",
        "--predictor",
        "long_to_short=.2,short_to_long=0.1",
        "--objective",
        "slo.ttft=1",
        *QUICK,
    ]
    done = cli(
        "evaluate", "qba:k=3", "oracle-sjf", "ppo-k", *scenario, "--csv", "t.csv", "--plot", "p.png", "--json"
    )
    keywords = {
        "workload": {"requests": 200, "rate": 60},
        "predictor": {"long_to_short": 0.2, "short_to_long": 0.1},
    }
    expected = qba_gym.evaluate(QBA(k=3), range(1, 5), **keywords)["cost"]
    assert json.loads(done.stdout)[0]["mean"] == pytest.approx(expected.mean())
    assert pd.read_csv("t.csv").query("policy == 'QBA(k=3)'")["cost"].tolist() == pytest.approx(
        expected.tolist()
    )
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

    saved = (tmp_path / "t.csv").read_bytes()
    assert "already exists" in cli("evaluate", *QUICK, "--csv", "t.csv").stderr
    assert (tmp_path / "t.csv").read_bytes() == saved
    assert cli("evaluate", *QUICK, "--csv", "t.csv", "--overwrite").stdout.count("% [") == 3


def test_help_lists_the_commands_without_loading_them():
    command = [sys.executable, "-X", "importtime", "-m", "qba_gym", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Compare policies on the same workloads." in done.stdout
    assert not {"numba", "pandas", "matplotlib"} & {*done.stderr.split()}


def test_an_unknown_policy_lists_every_name_as_the_help_says(cli):
    assert "An unknown name lists all" in " ".join(cli("evaluate", "--help").stdout.split())
    assert ", ".join(NAMED) in cli("evaluate", "nobody").stderr


def three_runs(folder):
    for name in ("ppo-k", "ppo-k-gamma", "ppo-full"):
        shutil.copytree(ROOT / "qba_gym/agents/shipped" / name, folder / name)
    return folder


def test_a_users_name_stays_text(cli, tmp_path):
    name = r"_[bold]$\frac$"
    three_runs(tmp_path / name)
    done = cli("evaluate", "qba", name, *QUICK, "--plot", "p.svg", "--csv", "t.csv")
    assert name in done.stdout
    assert "[bold]" in (tmp_path / "p.svg").read_text()
    assert set(pd.read_csv("t.csv")["run"]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate qbaa", "Did you mean 'qba'"),
        ("evaluate qba:kk=1", "Did you mean 'k'"),
        ("evaluate qba:k=x", "write it like"),
        ("evaluate --against nobody", "--against"),
        ("evaluate --seeds 9-1", "cannot read the seeds"),
        ("evaluate --engine jitter", "KEY=VALUE"),
        ("evaluate --rate nan", "workload.rate"),
        ("evaluate --trace missing.csv", "no such file"),
        ("evaluate --plot p.txt", ".png"),
        ("evaluate --plot p.png --plot-metrics cost,max_wiat", "Did you mean 'max_wait'"),
        ("evaluate --plot p.png --plot-metrics cost,goodput", "needs an SLO"),
        ("evaluate --plot p.png --plot-metrics cost,prefix_hit_rate", "needs prefix caching"),
        ("evaluate --plot p.png --plot-metrics cost", "two metrics"),
        ("evaluate --plot-metrics cost,max_wait", "--plot plot.png"),
        ("timeline --out t.txt", ".png"),
        ("timeline --span 9,1", "a later end"),
        ("timeline --span soon", "a later end"),
        ("timeline --seed -1", "seed"),
        ("evaluate --csv /dev/null/t.csv", "not a writable folder"),
        ("tune fcfs", "no settings"),
        ("train missing.toml", "cannot read"),
        ("train --resume", "--out"),
        ("sweep --grid workload.rate=40:26", "rising"),
        ("capacity", "needs an SLO"),
        ("trace .", "folder"),
        (r'sweep --grid scenario="a\u0000.toml"', "null byte"),
        (r'evaluate --workload trace="~\u0000"', "no such file"),
        pytest.param(f"evaluate --engine jitter={'9' * 5000}", "engine.jitter", id="5000 digits"),
        ("sweep --cluster tcp://127.0.0.1:port", "cannot read the address"),
        ("trace ~$log.csv", "no such file"),
    ],
)
def test_bad_input_gets_one_line(cli, tmp_path, arguments, message):
    done = cli(*arguments.split())
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith("error: ")
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_whose_name_is_not_utf8_is_shown_escaped(cli, tmp_path):
    shutil.copytree(ROOT / "qba_gym/agents/shipped/ppo-k", tmp_path / "x\udcff")
    assert r"x\udcff" in cli("evaluate", "x\udcff", *QUICK, "--csv", "t.csv").stdout


@pytest.mark.parametrize("bug", [ValueError, ModuleNotFoundError])
def test_a_bug_is_not_passed_off_as_the_users_mistake(cli, monkeypatch, bug):
    def fail(*_):
        raise bug("oops")

    monkeypatch.setattr("qba_gym.experiments.evaluation.tabulate", fail)
    with pytest.raises(bug, match="oops"):
        cli("evaluate")


@pytest.mark.parametrize(
    ("module", "arguments"), [("torch", "train"), ("distributed", "sweep --cluster tcp://127.0.0.1:1")]
)
def test_a_missing_extra_gets_one_line(cli, monkeypatch, module, arguments):
    monkeypatch.setitem(sys.modules, module, None)
    assert "pip install" in cli(*arguments.split()).stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("content", "needs_an_option"),
    [
        ("a,b,c\n1,2,3\n", True),
        ("prompt_tokens,response_tokens\n2,3\n", True),
        ("arrival;prompt_tokens;response_tokens\n1,000;2;3\n", True),
        ("arrival,prompt_tokens,response_tokens\n01/02/2024 10:00,2,3\n02/02/2024 10:00,2,3\n", True),
        ("arrival,prompt_tokens,response_tokens\n0,columns=,3\n", False),
    ],
)
def test_reading_options_are_spelled_out_only_when_one_is_the_remedy(cli, tmp_path, content, needs_an_option):
    (tmp_path / "log.csv").write_text(content)
    done = cli("evaluate", "--trace", "log.csv")
    assert done.returncode == 1
    assert ("On the command line" in done.stderr) == needs_an_option


@pytest.mark.release
def test_evaluate_and_train_on_a_real_trace(cli, azure):
    scenario = ["--trace", azure, "--rate", "32", "--requests", "500", "--workload", "token_scale=0.44"]
    trained = cli("train", "--steps", "1", "--out", "run", *scenario, "--workload", "split=(0,0.7)")
    assert "validation cost" in trained.stdout
    done = cli("evaluate", "qba", "run", *scenario, "--workload", "split=0.7,1", "--seeds", "42-141")
    assert "Means over 11 workloads" in done.stdout
    assert done.stderr.count("repeat the same 11 window") == 1


def test_typed_policies_keep_their_identity(cli, tmp_path):
    arguments = [
        "qba",
        "qba:k=5",
        "fcfs",
        "psf",
        three_runs(tmp_path / "ppo-k-runs"),
        "ppo-k",
        "--against",
        "fcfs",
    ]
    costs = pd.DataFrame(json.loads(cli("evaluate", *arguments, *QUICK, "--json").stdout)).query(
        "metric == 'cost'"
    )
    assert costs["runs"].tolist() == [1, 1, 1, 3, 1]
    assert costs.loc[costs["difference"] == 0, "policy"].tolist() == ["FCFS"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tuned_holds_given_settings_and_stays_out_of_the_scored_split(cli, azure):
    workload = {"trace": azure, "requests": 3000, "rate": 40, "token_scale": 0.44}
    grid = {"k": [1, 2, 3, 4, 5, 6, 8, 10, 12, 14]}
    before, scored = (
        qba_gym.tune(QBA(gamma=0.5), grid, workload=workload | {"split": split}).best
        for split in ((0, 0.5), (0.5, 1))
    )
    settings = [f"--workload={key}={value}" for key, value in workload.items()]
    printed = cli("evaluate", "qba:gamma=0.5:tuned", *settings, "--workload=split=0.5,1").stdout
    assert before != scored
    assert f"{label_of(before)} tuned" in printed


def test_trace_judges_the_load_of_unclipped_requests(cli, shared):
    path = shared / "traces/mooncake_conversation.jsonl"

    def load(*options):
        return json.loads(cli("trace", path, *options, "--json").stdout)["offered_load"]

    assert load("--scenario", "paper") is None
    assert load("--scenario", "paper", "--engine", "kv_capacity=200000") > 1.3
    assert load() > 10  # the measured server holds every request, and is far slower


def test_tune_sweep_and_capacity(cli):
    best = json.loads(cli("tune", "qba:gamma=0.5", "--rate", "60", "--jobs", "1", *QUICK, "--json").stdout)[
        "best"
    ]
    tuned = qba_gym.tune(
        QBA(gamma=0.5),
        {"k": [1, 2, 3, 4, 5, 6, 8, 10, 12, 14]},
        seeds=range(1, 5),
        workload={"requests": 200, "rate": 60},
    )
    assert QBA(**best) == tuned.best
    assert "Best cost of 8 settings" in cli("tune", "aa", *QUICK).stdout
    assert cli("sweep", "aa", "--grid", "policy.gamma=0.5:0.7:0.1", *QUICK, "--out", "s.csv").returncode == 0
    assert pd.read_csv("s.csv")["policy.gamma"].unique().tolist() == [0.5, 0.6, 0.7]
    printed = cli("capacity", "qba", "--slo", "ttft=0.2,latency=5", *QUICK).stdout
    assert str(
        qba_gym.capacity(
            QBA(),
            seeds=range(1, 5),
            workload={"requests": 200},
            objective={"slo": {"ttft": 0.2, "latency": 5}},
        )
    ) in " ".join(printed.split())


def test_paper_writes_every_figure_and_table(cli, azure, tmp_path):
    done = cli("paper", "--out", "paper", "--trace", azure, "--agent", "oracle-sjf", "--jobs", "1", *QUICK)
    assert done.returncode == 0
    assert len(list((tmp_path / "paper").glob("figure[2-5].p*"))) == 8
    curves = pd.read_csv("paper/curves.csv").set_index(["axis", "policy", "value", "metric"])
    expected = qba_gym.evaluate(QBA(k=8), range(1, 5), scenario="paper", workload={"requests": 200})[
        "p99_wait"
    ]
    assert curves.loc["policy.k", "QBA", 8, "p99_wait"]["mean"] == pytest.approx(expected.mean(), rel=1e-5)

    row = pd.read_csv("paper/table2.csv").set_index("policy").loc["QBA"]
    with pytest.warns(UserWarning, match="clipped|raised"):
        windows = qba_gym.evaluate(
            QBA(),
            range(1, 5),
            scenario="paper",
            workload={"trace": azure, "requests": 200, "rate": 32, "token_scale": 0.44},
        )
    assert (row["mean_wait"], row["p99_ttft"]) == pytest.approx(
        (windows["mean_wait"].mean(), windows["p99_ttft"].median()), rel=1e-5
    )
    assert (row["windows"], row["trace"]) == (4, azure.name)


@pytest.mark.filterwarnings("ignore:.*requests (clipped|raised)")
@pytest.mark.parametrize(
    "name", ["azure2023_conv.csv", "mooncake_conversation.jsonl", "vidur_arxiv_lengths_only.csv"]
)
def test_trace_suggests_a_load_that_suits_the_engine(cli, shared, name, tmp_path):
    path = shared / "traces" / name
    report = json.loads(cli("trace", path, "--json", "--plot", "t.png").stdout)
    assert f"--rate {report['suggested']['rate']:g} " in cli("trace", path).stdout
    assert (tmp_path / "t.png").exists()
    flooded = qba_gym.simulate(FCFS(), workload={"trace": path, **report["suggested"], "rate": 1e6}).requests
    assert report["suggested"]["rate"] * flooded["finish"].max() / len(flooded) == pytest.approx(
        0.9, abs=0.04
    )


@pytest.mark.release
def test_bench_reports_every_figure(cli):
    figures = json.loads(cli("bench", "--seconds", "0.01", "--json").stdout)
    assert figures["serving_steps_ratio"] == figures["serving_steps"] / figures["cartpole_steps"]
    assert 0 < figures["bytes_per_request"] < 280
