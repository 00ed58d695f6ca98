"""The one error that reading a trace raises."""

from qba_gym._errors import InputError


class TraceError(InputError):
    """A trace cannot be read. The message names the place, the cause and the remedy."""


class BadCell(Exception):
    """A value that cannot be read, by its row within a chunk. The loader adds the file, line and column."""

    def __init__(self, row: int, reason: str) -> None:
        self.row, self.reason = int(row), reason
