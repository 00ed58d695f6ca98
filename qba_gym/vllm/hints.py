"""What is known of a response's length, from a client's hints or else from its `max_tokens`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from qba_gym.vllm.plan import Options, log

_MOST_TOKENS = 1_000_000
_SOURCES = {
    "hints": "predictions come from its vllm_xargs",
    "max_tokens": "it has no hints, so its max_tokens stands for its length",
    "none": "it has no hints, and goes without a prediction",
}


class Predictor:
    def __init__(self, options: Options) -> None:
        self._cutoff, self._uses_max_tokens = options.long_tokens, options.fallback == "max_tokens"
        self._logged: set[str] = set()
        self.ignored = 0

    def predict(self, hints: Any, max_tokens: int | None) -> tuple[bool, float]:
        """Whether it is long, and its length or NaN. `max_tokens` is None if the client set no limit."""
        hints = hints if isinstance(hints, Mapping) else {}
        tokens, is_long = hints.get("predicted_tokens"), hints.get("predicted_long")
        if tokens is not None and not _is_length(tokens):
            tokens = self._ignore("predicted_tokens", f"a number from 0 to {_MOST_TOKENS:,}")
        if is_long is not None and not _is_label(is_long):
            is_long = self._ignore("predicted_long", "0 or 1")

        source = "hints"
        if tokens is None and is_long is None:
            tokens = max_tokens if self._uses_max_tokens else None
            source = "none" if tokens is None else "max_tokens"
        if source not in self._logged:
            self._logged.add(source)
            log.info("qba-gym: first request of its kind: %s", _SOURCES[source])
        length = math.nan if tokens is None else float(tokens)
        return bool(length > self._cutoff if is_long is None else is_long), length

    def _ignore(self, name: str, allowed: str) -> Any:
        """The value is a client's, so it stays out of the log, which hears only of 1, 10, 100, ..."""
        self.ignored += 1
        if math.log10(self.ignored).is_integer():
            log.warning("qba-gym: %d hint(s) ignored so far; %s must be %s", self.ignored, name, allowed)
        return None


def _is_length(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and bool(0 <= value <= _MOST_TOKENS)


def _is_label(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and value in (0, 1)
