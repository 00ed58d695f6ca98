"""The errors that reading a trace raises."""

from qba_gym._checks import InputError


class TraceError(InputError):
    """A trace cannot be read. The message names the place, the cause and the remedy."""


class OptionNeededError(TraceError):
    """The remedy is a reading option. The message spells it as a Python keyword, such as `time_unit=`."""


class NoRequestsError(OptionNeededError):
    """A file is empty or has no column of lengths, so among other files it is skipped."""


class SeveralRunsError(TraceError):
    """A file holds so many `runs` of a benchmark, which would not make one trace."""

    runs = 0


class OtherModelsError(TraceError):
    """A log has no requests of the model that was chosen."""


class UntimedSessionsError(TraceError):
    """Timings were asked of sessions, which have none."""


class HasSessions(Exception):
    """Turns wait for earlier ones, so the trace must be read as sessions of this `format`."""

    def __init__(self, format: str) -> None:
        self.format = format


class BadCell(Exception):
    """A value that cannot be read, by its row within a chunk. The loader adds the file, line and column."""

    def __init__(self, row: int, reason: str, reported_as: type[TraceError] = TraceError) -> None:
        self.row, self.reason, self.reported_as = int(row), reason, reported_as
