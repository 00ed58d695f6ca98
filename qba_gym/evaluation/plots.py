"""The house style for figures, and their files."""

import io
import itertools
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from qba_gym._checks import InputError
from qba_gym._files import PathLike, check_new, replacing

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
_OTHER_COLOURS, _OTHER_MARKERS = ("#D55E00", "#CC79A7", "#56B4E9", "#882255", "#999933"), "*PXph<>"


def styles_for(names: Iterable[str]) -> dict[str, Style]:
    """A rule keeps its colour in every figure, whatever its settings."""
    colours, markers = itertools.cycle(_OTHER_COLOURS), itertools.cycle(_OTHER_MARKERS)
    styles: dict[str, Style] = {}
    for name in dict.fromkeys(names):
        family = next((rule for rule in STYLES if name.upper().replace("(", " ").split()[:1] == [rule]), None)
        style = STYLES[family] if family else Style(next(colours), next(markers))
        styles[name] = style._replace(marker=next(markers)) if style in styles.values() else style
    return styles


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain figure only once pyplot has been used."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new_figure(
    columns: int = 1, rows: int = 1, width: float = 3.6, height: float = 3.1
) -> tuple[Figure, list[Any]]:
    figure = _Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25, linewidth=0.6)
        axis.set_axisbelow(True)
    return figure, axes


def literal(text: str) -> str:
    """Text that Matplotlib neither typesets as mathematics nor hides from a legend."""
    return ("\u200a" if text.startswith("_") else "") + text.replace("$", r"\$")


def wrapped(text: str, width: int = 26) -> str:
    """Literal text in short lines, so that a long name leaves room for the picture."""
    return literal(textwrap.fill(text, width, max_lines=4, placeholder="…")) or " "


def check_plot_path(path: PathLike, overwrite: bool) -> Path:
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"cannot tell the format of {path}; end its name in {', '.join(_FORMATS)}")
    return check_new(path, overwrite)


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(scratch, dpi=200, metadata={"CreationDate": None} if path.suffix == ".pdf" else None)
