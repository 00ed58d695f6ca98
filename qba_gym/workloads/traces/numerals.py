"""Numbers and flags in cells, however they are spelled."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qba_gym.workloads.requests import MAX_TOKENS
from qba_gym.workloads.traces.errors import BadCell, OptionNeededError, TraceError

_SPACERS = " \xa0\u202f\u2009'\u2019_"
_TRUE, _FALSE = ("1", "1.0", "1,0", "true", "yes", "y", "t"), ("0", "0.0", "0,0", "false", "no", "n", "f")


def as_text(cells: Any) -> Any:
    """Trimmed text, with "" for a missing value. A spreadsheet's ="..." and leading ' are dropped."""
    text = pc.utf8_trim_whitespace(pc.fill_null(cells.cast(pa.string()), ""))
    return pc.replace_substring_regex(text, r"""^(?:="(.*)"|'(.*?)'?)$""", r"\1\2")


def is_numeric(cells: Any) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)


def as_numpy(cells: Any) -> np.ndarray:
    return cells.to_numpy(zero_copy_only=False)


def require(is_good: np.ndarray, reason: str, reported_as: type[TraceError] = TraceError) -> None:
    if not is_good.all():
        raise BadCell(int(is_good.argmin()), reason, reported_as)


def flags(cells: Any) -> np.ndarray:
    text = pc.utf8_lower(as_text(cells))
    require(as_numpy(pc.is_in(text, pa.array(_TRUE + _FALSE))), "should be true or false (or 1 or 0)")
    return as_numpy(pc.is_in(text, pa.array(_TRUE)))


def _pattern(decimal: str) -> str:
    groups = _SPACERS + ("," if decimal == "." else ".")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{groups}]\d{{3}})+|[1-9]\d?([{groups}]\d\d)+[{groups}]\d{{3}})"
    return rf"^[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d{{1,3}})?$"


def looks_numeric(text: Any) -> np.ndarray:
    return as_numpy(pc.match_substring_regex(text, f"{_pattern('.')}|{_pattern(',')}"))


class Numerals:
    """Reads one file's numbers, and learns from them whether its decimal mark is a point or a comma."""

    def __init__(self, delimiter: str, decimal: str | None) -> None:
        self._delimiter, self._given, self._seen = delimiter, decimal, decimal

    def reals(self, cells: Any) -> np.ndarray:
        """Finite numbers: int64 if all are written as integers, so that nanoseconds stay exact."""
        values = as_numpy(cells) if is_numeric(cells) else self._from_text(as_text(cells), whole=False)
        if values.dtype.kind == "i":
            return values.astype(np.int64, copy=False)
        require(np.isfinite(values), "should be a number")
        return values.astype(np.float64, copy=False)

    def lengths(self, cells: Any) -> np.ndarray:
        values = as_numpy(cells) if is_numeric(cells) else self._from_text(as_text(cells), whole=True)
        if values.dtype.kind == "f" or values.min() < 0 or values.max() > MAX_TOKENS:
            is_good = (values >= 0) & (values <= MAX_TOKENS) & (values == np.floor(values))
            require(is_good, f"should be a whole number of tokens, from 0 to {MAX_TOKENS:,}")
        return values.astype(np.int32, copy=False)

    def _from_text(self, text: Any, whole: bool) -> np.ndarray:
        is_integer = as_numpy(pc.match_substring_regex(text, r"^-?(\d{1,18}|[1-8]\d{18})$"))
        if is_integer.all():
            return as_numpy(text.cast(pa.int64()))
        marks = self._given or ".,"
        readings = {mark: _read(text, mark, whole) for mark in marks}
        if (
            whole
            and not self._given
            and (self._delimiter == "," or (readings[","][is_integer] >= 1000).any())
        ):
            # Here 12.345 is a fraction, not twelve thousand.
            readings[","] = np.where(
                as_numpy(pc.match_substring_regex(text, r"^[^,]*\.[^,]*$")), np.nan, readings[","]
            )
        viable = [mark for mark in marks if not np.isnan(readings[mark]).any()]
        if not viable:
            # The caller names the first NaN.
            return min(readings.values(), key=lambda values: np.isnan(values).sum())
        if len(viable) == 1:
            self._seen = viable[0]
            return readings[viable[0]]
        agree = readings["."] == readings[","]
        if agree.all():
            return readings["."]
        if whole and is_integer.any():  # 1,000 beside 374 is a thousand: decimals would be on both
            self._seen = max(readings, key=lambda mark: readings[mark].sum())
            return readings[self._seen]
        has_comma = pc.any(pc.match_substring(text, ",")).as_py()
        if self._seen is None and (
            self._delimiter == ";" or (has_comma and not (whole and self._delimiter == ","))
        ):
            require(
                agree,
                "could have a decimal mark or a thousands separator; say which with decimal='.' "
                "or decimal=','",
                OptionNeededError,
            )
        return readings[self._seen or "."]


def _read(text: Any, decimal: str, whole: bool) -> np.ndarray:
    """NaN wherever the text is no such number."""
    valid = pc.if_else(pc.match_substring_regex(text, _pattern(decimal)), text, "nan")
    bare = pc.replace_substring_regex(valid, f"^[+]|[{_SPACERS}{',' if decimal == '.' else '.'}]", "")
    values = as_numpy(pc.replace_substring(bare, ",", ".").cast(pa.float64()))
    return np.where(values == np.floor(values), values, np.nan) if whole else values
