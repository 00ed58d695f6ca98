"""The queue's time, which never runs backwards, and the server's speed as it runs."""

import statistics
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_ROUND = 2.0**16  # a multiple of this can be subtracted exactly
_REMEMBERED, _FEWEST = 64, 3  # steps with prompts; a median of three ignores one that stalled
_DECODES_REMEMBERED, _MOST_IN_FLIGHT = 5, 64
_WORTH_TELLING = 0.02  # of the last figure, since a new one ranks the whole queue again


class SteadyClock:
    """The machine's clock, shifted whenever that steps back."""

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


class _Step(NamedTuple):
    name: int
    scheduled_at: float
    tokens: int
    prompt_tokens: int


class Speedometer:
    """Measures the time per prompt token in a full batch. Its times come from a `SteadyClock`.

    A step that computed prompts is scaled up to a full batch, in which only the time beyond a decoding step's
    grows. The speed is the median of the last 64, weighted by their prompt tokens, so that idle time or a
    stall does not move it. It is 0 until three have run, and the queue is ranked again when it moves by 2%.
    """

    def __init__(self, token_budget: int) -> None:
        self._budget, self._free_since, self._told = token_budget, 0.0, 0.0
        self._in_flight = deque[_Step](maxlen=_MOST_IN_FLIGHT)
        self._decode_times = deque[float](maxlen=_DECODES_REMEMBERED)
        self._samples = deque[tuple[float, int]](maxlen=_REMEMBERED)  # each with its prompt tokens

    def scheduled(self, name: int, now: float, tokens: int, prompt_tokens: int) -> None:
        if tokens:
            self._in_flight.append(_Step(name, now, tokens, prompt_tokens))

    def completed(self, name: int, now: float) -> float | None:
        """Returns the time per prompt token, if that is news."""
        if (step := next((each for each in reversed(self._in_flight) if each.name == name), None)) is None:
            return None
        self._in_flight.remove(step)
        # Under async scheduling a step begins only when the one before it ends.
        seconds, self._free_since = now - max(step.scheduled_at, self._free_since), now
        if seconds <= 0:  # the machine's clock has stepped back
            return None
        if not step.prompt_tokens:
            self._decode_times.append(seconds)
            return None
        self._samples.append((self._time_if_full(step, seconds) / self._budget, step.prompt_tokens))
        if len(self._samples) < _FEWEST:
            return None
        if abs((latest := self._median()) - self._told) <= _WORTH_TELLING * self._told:
            return None
        self._told = latest
        return latest

    def _time_if_full(self, step: _Step, seconds: float) -> float:
        """More tokens would add only to the time that the step took beyond decoding."""
        decoding = statistics.median(self._decode_times or [0.0])
        return seconds + max(seconds - decoding, 0.0) * (self._budget - step.tokens) / step.prompt_tokens

    def _median(self) -> float:
        """Over tokens, since a short prompt says little of a full batch."""
        left = sum(tokens for _, tokens in self._samples) / 2
        for seconds, tokens in sorted(self._samples):
            if (left := left - tokens) <= 0:
                return seconds
        raise AssertionError
