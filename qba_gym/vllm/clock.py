"""The queue's time, which never runs backwards although the machine's clock may."""

from collections.abc import Callable

_ROUND = 2.0**16  # a multiple of this can be subtracted exactly


class SteadyClock:
    def __init__(self, read: Callable[[], float]) -> None:
        self._read, self._latest, self._latest_arrival = read, 0.0, 0.0
        self._shift: float | None = None

    def now(self) -> float:
        reading = float(self._read())
        if self._shift is None:  # sums of times since 1970 would lose their milliseconds
            self._shift = -(reading // _ROUND) * _ROUND
        if reading + self._shift < self._latest:
            self._shift = self._latest - reading
        self._latest = max(reading + self._shift, self._latest)
        return self._latest

    def arrival(self, stamp: float) -> float:
        """Another process made the stamp. It is moved to between the arrival before it and now."""
        now = self.now()
        self._latest_arrival = min(now, max(self._latest_arrival, stamp + (self._shift or 0.0)))
        return self._latest_arrival
