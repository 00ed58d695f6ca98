"""A write that is killed leaves nothing in the way of the next."""

import subprocess
import sys

from qba_gym._files import names_in, replacing, write_file

KILLED = """
import os, sys
from pathlib import Path
from qba_gym._files import replacing

with replacing(Path(sys.argv[1])) as scratch:
    scratch.write_text("half")
    os._exit(9)
"""


def test_the_next_write_removes_what_a_killed_one_left(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "table.csv"]).returncode == 9
    assert list(tmp_path.glob(".partial-*.csv"))
    assert not names_in(tmp_path)
    (tmp_path / ".partial-results.csv").write_text("a user's own")
    write_file(tmp_path / "plot.svg", "whole")
    assert {path.name for path in tmp_path.iterdir()} == {"plot.svg", ".partial-results.csv"}


def test_a_write_spares_one_that_is_under_way(tmp_path):
    with replacing(tmp_path / "slow.csv") as scratch:
        scratch.write_text("slow")
        write_file(tmp_path / "quick.csv", "quick")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "slow.csv": "slow",
        "quick.csv": "quick",
    }
