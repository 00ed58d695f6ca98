"""The house style for figures, and the mean-against-tail plot."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from qba_gym._errors import InputError
from qba_gym._files import PathLike, check_new, replacing
from qba_gym.evaluation.tables import display_names

AXIS_LABELS = {
    "mean_wait": "Mean wait (s)",
    "p99_wait": "P99 wait (s)",
    "short_p99_wait": "True-short P99 wait (s)",
    "long_p99_wait": "True-long P99 wait (s)",
}
_FORMATS = (".png", ".pdf", ".svg")


class Style(NamedTuple):
    color: str
    marker: str
    linestyle: Any = "-"


# Okabe and Ito's colours, with markers and dashes that also work in grey.
STYLES = {
    "FCFS": Style("#000000", "s", (0, (1, 1))),
    "PSF": Style("#E69F00", "^", (0, (4, 1.5))),
    "AA": Style("#009E73", "D", (0, (4, 1.5, 1, 1.5))),
    "QBA": Style("#0072B2", "o"),
    "HRRN": Style("#777777", "v", (0, (2, 2))),
}
_OTHER_COLOURS, _OTHER_MARKERS = ("#D55E00", "#CC79A7", "#56B4E9"), "*PXph<>"


def styles_for(names: Iterable[str]) -> dict[str, Style]:
    """A rule keeps its colour in every figure, whatever its settings."""
    colours, markers = itertools.cycle(_OTHER_COLOURS), itertools.cycle(_OTHER_MARKERS)
    styles: dict[str, Style] = {}
    for name in dict.fromkeys(names):
        family = next((rule for rule in STYLES if name.upper().replace("(", " ").split()[:1] == [rule]), None)
        style = STYLES[family] if family else Style(next(colours), next(markers))
        styles[name] = style._replace(marker=next(markers)) if style in styles.values() else style
    return styles


def new_figure(
    columns: int = 1, rows: int = 1, width: float = 3.6, height: float = 3.1
) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25, linewidth=0.6)
        axis.set_axisbelow(True)
    return figure, axes


def literal(text: str) -> str:
    """Text that Matplotlib neither typesets as mathematics nor hides from a legend."""
    return ("\u200a" if text.startswith("_") else "") + text.replace("$", r"\$")


def check_plot_path(path: PathLike, overwrite: bool) -> Path:
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"cannot tell the format of {path}; end its name in {', '.join(_FORMATS)}")
    return check_new(path, overwrite)


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(scratch, dpi=200, metadata={"CreationDate": None} if path.suffix == ".pdf" else None)


def trade_off_figure(summary: pd.DataFrame) -> Figure:
    """Each policy of a `compare` table on the plane of mean wait against true-long P99."""
    figure, [axis] = new_figure(width=7, height=4.2)
    summary = summary.assign(policy=display_names(summary)).set_index(["policy", "metric"])
    for name, style in styles_for(summary.index.get_level_values("policy")).items():
        x, y = summary.loc[name, "mean_wait"], summary.loc[name, "long_p99_wait"]
        errors = {"xerr": x["high"] - x["mean"], "yerr": y["high"] - y["mean"]}
        axis.errorbar(x["mean"], y["mean"], **errors, color=style.color, linewidth=0.7, alpha=0.5)
        axis.plot(x["mean"], y["mean"], style.marker, color=style.color, markersize=9, label=literal(name))
    axis.set(xlabel=AXIS_LABELS["mean_wait"], ylabel=AXIS_LABELS["long_p99_wait"], xlim=0, ylim=0)
    axis.set_title("Lower left is better; bars are 95% intervals", fontsize=10)
    figure.legend(loc="outside right center", frameon=False)
    return figure
