"""Progress bars on standard error. Without a terminal, only the messages appear."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn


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
