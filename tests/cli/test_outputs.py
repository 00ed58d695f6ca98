"""No run replaces another's result, and a path that cannot be written is refused before the work."""

import os

import pandas as pd
import pytest

from qba_gym import _files
from qba_gym.experiments import evaluation
from qba_gym.scenario import Scenario, resolve

QUICK = ["--requests", "50", "--seeds", "1,2"]


@pytest.fixture
def other_process(monkeypatch, tmp_path):
    """Another process, which takes a name while the first episode runs."""
    from qba_gym.traffic.source import Source

    def take(name):
        def draw(self, seed, draw=Source.draw):
            (tmp_path / name).write_text("the faster")
            return draw(self, seed)

        monkeypatch.setattr(Source, "draw", draw)

    return take


@pytest.mark.parametrize(
    "command",
    [
        "evaluate --seeds 1,2 --csv same.csv",
        "evaluate --seeds 1,2 --plot same.svg",
        "tune --seeds 1,2 --jobs 1 --grid k=1,2 --csv same.parquet",
        "sweep --seeds 1,2 --jobs 1 --out same.csv",
        "timeline qba --out same.svg",
    ],
)
def test_of_two_runs_at_once_the_slower_is_refused_and_both_results_are_kept(
    cli, tmp_path, other_process, command
):
    name = command.split()[-1]
    other_process(name)
    done, kept = cli(*command.split(), "--requests", "20"), name.replace(".", "-2.")
    assert done.returncode == 1
    assert done.stderr.endswith(f"result is in {kept}")
    assert (tmp_path / name).read_text() == "the faster"
    assert (tmp_path / kept).stat().st_size > 100


def test_one_refused_output_loses_no_other(cli, tmp_path, other_process):
    other_process("same.csv")
    assert cli("evaluate", *QUICK, "--csv", "same.csv", "--plot", "p.svg").returncode == 1
    assert len(pd.read_csv("same-2.csv")) == 8
    assert sorted(os.listdir(tmp_path)) == ["p.svg", "same-2.csv", "same.csv"]  # noqa: PTH208


@pytest.mark.parametrize("has_links", [True, False])
def test_a_checked_name_is_never_taken_from_another_file(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    first, second, third = (_files.check_new(tmp_path / "s.toml") for _ in range(3))
    _files.write_file(first, "first")
    with pytest.raises(ValueError, match=r"s-2\.toml"):
        _files.write_file(second, "second")
    with pytest.raises(ValueError, match=r"s-3\.toml"):
        Scenario().save(third)
    assert [(tmp_path / name).read_text() for name in ("s.toml", "s-2.toml")] == ["first", "second"]
    assert resolve(tmp_path / "s-3.toml") == Scenario()


@pytest.mark.parametrize(
    "command", ["evaluate --csv link/t.csv", "paper --trace none --out link", "train --out link/run"]
)
def test_a_dangling_link_is_refused_before_the_work(cli, tmp_path, monkeypatch, command):
    (tmp_path / "link").symlink_to(tmp_path / "gone")
    monkeypatch.setattr(evaluation.Source, "draw", None)
    assert "is a link to nothing" in cli(*command.split()).stderr
