"""The table of scores, as Markdown, LaTeX or CSV."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from qba_gym._files import write_file
from qba_gym.baselines.bars import BAR
from qba_gym.evaluation.tables import write_table
from qba_gym.evaluation.wording import change, figure

SUFFIXES = (".md", ".csv", ".tex")
AGGREGATE = "all"
BESIDE_COST = {
    "p99_ttft": "mean P99 TTFT",
    "max_wait": "longest wait",
    "preemptions": "preemptions",
    "timeouts": "time-outs",
}
HEADER = ("task", "policy", "cost", "against the bar", *BESIDE_COST.values())

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "−": "$-$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
}


def write(table: pd.DataFrame, path: Path) -> None:
    if path.suffix.lower() == ".csv":
        write_table(table, path)
    else:
        write_file(path, markdown(table) if path.suffix.lower() == ".md" else _latex(table))


def cells(table: pd.DataFrame) -> list[list[str]]:
    """The text under HEADER."""
    return [
        [
            *(" ".join(row[name].split()) for name in ("task", "policy")),
            figure(row["cost"]),
            "" if row["policy"] == BAR else change(row["change"], row["low"], row["high"]).replace("-", "−"),
            *(figure(row[name]) for name in BESIDE_COST),
        ]
        for row in table.to_dict("records")
        if (row["task"], row["policy"]) != (AGGREGATE, BAR)
    ]


def bars_note(table: pd.DataFrame) -> str:
    bars = table[table["rule"] != ""]
    notes = [f"The bar of {task} is {rule}." for task, rule in zip(bars["task"], bars["rule"], strict=True)]
    return " ".join([*notes, table.attrs.get("caveat", "")]).strip()


def markdown(table: pd.DataFrame) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*<>|&$~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]", r"\\\g<0>", cell)

    def line(row: Sequence[str]) -> str:
        return f"| {' | '.join(map(text, row))} |\n"

    rule = "|---|---|" + "--:|" * (len(HEADER) - 2) + "\n"
    return line(HEADER) + rule + "".join(map(line, cells(table))) + f"\n{text(bars_note(table))}\n"


def _latex(table: pd.DataFrame) -> str:
    def line(row: Sequence[str]) -> str:
        return " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\"

    lines = [
        f"% {' '.join(bars_note(table).split())}",
        *(rf"\begin{{tabular}}{{ll{'r' * (len(HEADER) - 2)}}}", r"\hline", line(HEADER), r"\hline"),
        *map(line, cells(table)),
        *(r"\hline", r"\end{tabular}"),
    ]
    return "\n".join(lines) + "\n"
