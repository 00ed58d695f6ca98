"""What the scripts in this folder share."""

import sys
from pathlib import Path

import qba_gym
from qba_gym import _display
from qba_gym.experiments.comparison import shown_values

HERE = Path(__file__).parent


def runs(folder, recipe):
    """The agent of each run in <folder>/<recipe>/seed-<n>."""
    found = sorted(Path(folder, recipe).glob("seed-*"))
    if not found:
        sys.exit(f"{Path(folder, recipe)} has no runs; train one into its folder seed-0")
    return [qba_gym.agents.load(run) for run in found]


def summaries(table, against):
    """For each policy, its rows of `compare` by metric. `shown` is the figure for a table."""
    summary = qba_gym.compare(table, against)
    summary = summary.assign(shown=shown_values(summary)).set_index("metric")
    return dict(list(summary.groupby("policy", sort=False)))


def cost_change(summary):
    cost = summary.loc["cost"]
    change = _display.change(*cost[["change", "change_low", "change_high"]])
    return change.replace("-", "−") if cost["difference"] else ""


def markdown(rows, labels=1):
    """A table of dicts, whose first `labels` columns are text."""
    rule = ["---"] * labels + ["--:"] * (len(rows[0]) - labels)
    return "".join(f"| {' | '.join(line)} |\n" for line in (rows[0], rule, *(row.values() for row in rows)))
