"""How progress, numbers, names and tables are shown to people."""

import contextlib
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

_NARROWEST = 80
_LABEL: dict[str, Any] = {"max_width": 44, "overflow": "fold"}
_FIGURE: dict[str, Any] = {"justify": "right", "no_wrap": True}
_SHARES = ("prefix_hit_rate", "kv_overflow_rate", "slo_attainment", "timed_out")


class Bar:
    def __init__(self, progress: Progress, description: str, total: float) -> None:
        self._progress, self._task = progress, progress.add_task(description, total=total)

    def advance(self, amount: float = 1) -> None:
        self._progress.advance(self._task, amount)

    def show(self, completed: float) -> None:
        self._progress.update(self._task, completed=completed)

    def say(self, message: str) -> None:
        self._progress.console.print(message, markup=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def progress_bar(description: str, total: float, visible: bool = True) -> Iterator[Bar]:
    console = Console(stderr=True, force_jupyter=False)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    hidden = not (visible and console.is_terminal)
    with Progress(
        *columns, console=console, transient=True, disable=hidden, refresh_per_second=4
    ) as progress:
        yield Bar(progress, description, total)


def figure(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}"


def number(value: float, metric: str = "") -> str:
    """A `figure`, but a share is a percentage, and a missing value is a dash."""
    if math.isnan(value):
        return "–"
    return f"{value:.1%}" if metric in _SHARES else figure(value)


def change(middle: float, low: float, high: float) -> str:
    """A relative change with its interval."""
    interval = "" if math.isnan(low) else f" [{100 * low:+.1f}, {100 * high:+.1f}]"
    return "" if math.isnan(middle) else f"{middle:+.1%}{interval}"


def marked(name: str, is_oracle: bool) -> str:
    return f"{name} (oracle)" if is_oracle and "oracle" not in name.lower() else name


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
        # No figure is ever cut short. In a notebook it stays text, in its place among the other lines.
        Console(width=max(width, needs(columns)), force_jupyter=False).print(table_of(columns))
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
