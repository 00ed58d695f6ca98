"""Tables for people, and JSON for programs."""

import contextlib
import json
import math
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qba_gym.evaluation.wording import figure

_SHARES = ("prefix_hit_rate", "kv_overflow_rate", "slo_attainment", "timed_out")
_NARROWEST = 80
_LABEL: dict[str, Any] = {"max_width": 44, "overflow": "fold"}
_FIGURE: dict[str, Any] = {"justify": "right", "no_wrap": True}


def print_json(value: Any) -> None:
    print(json.dumps(_plain(value), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return _plain(value.to_dict("records"))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], note: str = "", labels: int = 1
) -> None:
    """Columns that do not fit the terminal go on in another table, which repeats the first `labels`."""
    rows, width, blocks = list(rows), max(Console().width, _NARROWEST), [list(range(labels))]

    def table_of(columns: Sequence[int]) -> Table:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for column in columns:
            table.add_column(Text(header[column]), **(_LABEL if column < labels else _FIGURE))
        for row in rows:
            table.add_row(*(Text(row[column]) for column in columns))
        return table

    def needs(columns: Sequence[int]) -> int:
        return Console(width=10_000).measure(table_of(columns)).maximum

    for column in range(labels, len(header)):
        if len(blocks[-1]) > labels and needs([*blocks[-1], column]) > width:
            blocks.append(list(range(labels)))
        blocks[-1].append(column)
    for index, columns in enumerate(blocks):
        print(end="\n" * bool(index))
        Console(width=max(width, needs(columns))).print(table_of(columns))  # no figure is ever cut short
    if note:
        print(f"\n{textwrap.fill(note, _NARROWEST, break_long_words=False, break_on_hyphens=False)}")


def print_statements(rows: Iterable[tuple[str, str]]) -> None:
    """Each sentence is wrapped beside its name."""
    table = Table.grid(padding=(0, 2))
    table.add_column(**_LABEL)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=max(Console().width, _NARROWEST)).print(table)


@contextlib.contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Warnings are shown as usual, and also listed, for a program that reads only the JSON."""
    noted, show = list[str](), warnings.showwarning

    def note(message: Warning | str, *others: Any, **named: Any) -> None:
        if str(message) not in noted:
            noted.append(str(message))
        show(message, *others, **named)

    with warnings.catch_warnings():
        warnings.showwarning = note
        yield noted


def say_saved(path: Path) -> None:
    print(f"saved {path}", file=sys.stderr)


def number(value: float, metric: str = "") -> str:
    if math.isnan(value):
        return "–"
    return f"{value:.1%}" if metric in _SHARES else figure(value)
