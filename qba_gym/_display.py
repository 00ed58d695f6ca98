"""How progress, numbers and names are shown to people."""

import contextlib
import math
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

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
