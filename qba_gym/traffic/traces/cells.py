"""Numbers, flags and times in cells, however they are spelled."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qba_gym.engine.requests import MAX_TOKENS
from qba_gym.traffic.traces.errors import BadCell, OptionNeededError, TraceError
from qba_gym.traffic.traces.formats import Format

_SPACERS = " \xa0\u202f\u2009'\u2019_"
EMPTY = r"^(|none|null|nan|n/?a|-|\\n|<na>|[(\[]null[)\]])$"
# As databases export them (Access has -1, and MySQL bits), and as spreadsheets do in their users' languages.
TRUE = (
    r"^(-?1([.,]0+)?|t|true|y|yes|on|checked|x|✓|\x01|b'1'?|0x01|ja|oui|s[iíì]|sim|wahr|vrai|verdadero|"
    r"verdadeiro|vero|waar|sant|sand|sann|tosi|prawda|pravda|igaz|doğru|истина)$"
)
FALSE = (
    r"^(0([.,]0+)?|f|false|n|no|off|unchecked|\x00|b'0'?|0x00|nein|nee|non|não|falsch|faux|falso|onwaar|"
    r"falskt?|usann|epätosi|fałsz|nepravda|hamis|yanl.ş|ложь)$"
)


def as_text(cells: Any) -> Any:
    """Trimmed text, with "" for a missing value. A spreadsheet's ="..." and leading ' are dropped."""
    text = pc.utf8_trim_whitespace(pc.fill_null(cells.cast(pa.string()), ""))
    return pc.replace_substring_regex(text, r"""^(?:="(.*)"|'(.*?)'?)$""", r"\1\2")


def is_numeric(cells: Any) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)


def as_numpy(cells: Any) -> np.ndarray:
    return cells.to_numpy(zero_copy_only=False)


def _is_text(cells: Any) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def is_empty(cells: Any) -> np.ndarray:
    if not _is_text(cells):
        return as_numpy(cells.is_null(nan_is_null=True))
    return matches(cells, EMPTY)


def as_names(cells: Any) -> np.ndarray:
    """With "" for every spelling of a missing value."""
    text = as_text(cells)
    return np.where(matches(text, EMPTY), "", as_numpy(text))


def _has(text: Any, pattern: str) -> np.ndarray:
    return as_numpy(pc.match_substring_regex(text, pattern))


def matches(cells: Any, pattern: str) -> np.ndarray:
    return as_numpy(pc.match_substring_regex(as_text(cells), pattern, ignore_case=True))


def filled(cells: Any, filler: Any) -> Any:
    if filler is None or not (empty := is_empty(cells)).any():
        return cells
    if empty.all():
        return pa.repeat(filler, len(cells)) if isinstance(filler, pa.Scalar) else filler
    return pc.if_else(empty, filler.cast(cells.type) if _is_text(cells) else filler, cells)


def require(is_good: np.ndarray, reason: str, reported_as: type[TraceError] = TraceError) -> None:
    if not is_good.all():
        raise BadCell(int(is_good.argmin()), reason, reported_as)


def flags(cells: Any) -> np.ndarray:
    is_true = matches(cells, TRUE)
    require(is_true | matches(cells, FALSE), "should be true or false (or 1 or 0)")
    return is_true


def _pattern(decimal: str) -> str:
    groups = _SPACERS + ("," if decimal == "." else ".")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{groups}]\d{{3}})+|[1-9]\d?([{groups}]\d\d)+[{groups}]\d{{3}})"
    return rf"^[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d{{1,3}})?$"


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
        is_integer = _has(text, r"^-?(\d{1,18}|[1-8]\d{18})$")
        if is_integer.all():
            return as_numpy(text.cast(pa.int64()))
        marks = self._given or ".,"
        readings = {mark: _read(text, mark, whole) for mark in marks}
        is_guessed = whole and not self._given
        if is_guessed and (self._delimiter == "," or (readings[","][is_integer] >= 1000).any()):
            # Here 12.345 is a fraction, not twelve thousand.
            readings[","] = np.where(_has(text, r"^[^,]*\.[^,]*$"), np.nan, readings[","])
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
        is_comma_unclear = _has(text, ",").any() and not (whole and self._delimiter == ",")
        if self._seen is None and (self._delimiter == ";" or is_comma_unclear):
            remedy = "say which with decimal='.' or decimal=','"
            require(agree, f"could have a decimal mark or a thousands separator; {remedy}", OptionNeededError)
        return readings[self._seen or "."]


def _read(text: Any, decimal: str, whole: bool) -> np.ndarray:
    """NaN wherever the text is no such number."""
    valid = pc.if_else(pc.match_substring_regex(text, _pattern(decimal)), text, "nan")
    bare = pc.replace_substring_regex(valid, f"^[+]|[{_SPACERS}{',' if decimal == '.' else '.'}]", "")
    values = as_numpy(pc.replace_substring(bare, ",", ".").cast(pa.float64()))
    return np.where(values == np.floor(values), values, np.nan) if whole else values


PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
YEARS = (1900, 2200)  # that a date in text may have
EPOCH_TIMES = 1e9  # numbers from here on are taken for Unix times

_DAY_AND_MONTH = r"^(\d{1,2})[/.-] ?(\d{1,2})[/.-] ?(\d{4}|\d\d)\b,?"
_MONTH = r"[A-Za-z]{3,9}\.?"
_HAS_DATE = rf"^\d{{4}}[/.-]\d\d?[/.-]\d\d?|^\d{{8}}T|{_MONTH}[ -]\d\d?\b.*\d{{4}}|\d[ -]{_MONTH},?[ -]\d\d"
_OFFSET = r"\d:?\d\d(?:\.\d+)?(?: ?[AaPp][Mm])? ?(?:Z|[+-]\d\d(?::?\d\d)?)$"
_TIDYING = (
    (r"[\s\xa0\u202f]+", " "),
    (r"(:\d\d),(\d)", r"\1.\2"),
    # Left to the parser, GMT+1 would be read the POSIX way, with the opposite sign.
    (r" ?(?:UTC|GMT) ?([+-])(\d)(:\d\d)?$", r" \g<1>0\2\3"),
    (r" ?(?:UTC|GMT) ?([+-]\d\d(?::?\d\d)?)$", r" \1"),
    (r" ([+-]\d\d)$", r" \1:00"),
    (r" ?(?:UTC|GMT)$", "Z"),
)
_NOT_A_DATE = "should be a date with a time, such as 2024-05-12 09:30:00.25"
# Unix times of this century, in seconds and in milliseconds, that a unit would make absurd.
_SUSPECT_STARTS = {"s": [(1e11, np.inf)], "ms": [(1.2e9, 2.5e9), (1e14, np.inf)]}
_FLOOD_GAP_MS = 10


class Times:
    """Collects the time column chunk by chunk, keeping both orders of day and month until one fails."""

    def __init__(self, numerals: Numerals, day_first: bool | None) -> None:
        self._numerals = numerals
        self._readings: dict[bool, list[np.ndarray]] = {
            order: [] for order in (False, True) if day_first in (None, order)
        }
        self._zone: str | None = None
        self.are_dates: bool | None = None

    def add(self, cells: Any) -> None:
        if pa.types.is_timestamp(cells.type) or pa.types.is_duration(cells.type):
            if cells.null_count:
                require(as_numpy(cells.is_valid()), _NOT_A_DATE)
            zone = getattr(cells.type, "tz", None)
            self._check_alike(True, np.array(["offset" if zone else ""]))
            in_nanoseconds = (
                pa.timestamp("ns", zone) if pa.types.is_timestamp(cells.type) else pa.duration("ns")
            )
            readings = dict.fromkeys(self._readings, as_numpy(cells.cast(in_nanoseconds).cast(pa.int64())))
        elif is_numeric(cells) or _has(as_text(cells), f"{_pattern('.')}|{_pattern(',')}").mean() >= 0.5:
            self._check_alike(False, np.array([""]))
            readings = dict.fromkeys(self._readings, self._numerals.reals(cells))
        else:
            readings = self._dates(as_text(cells).to_pandas())
        self._readings = {order: self._readings[order] for order in readings}
        for order, values in readings.items():
            self._readings[order].append(values)

    def collected(self) -> np.ndarray:
        """Nanoseconds for dates; otherwise the numbers as written."""
        first, *others = self._readings.values()
        self._readings = {}
        for other in others:
            shift = other[0][0] - first[0][0]
            if any(
                (a is not b or shift) and (b - a != shift).any() for a, b in zip(first, other, strict=True)
            ):
                raise OptionNeededError(
                    "its dates could be day/month or month/day; say which with day_first=True or "
                    "day_first=False"
                )
        return np.concatenate(first)

    def _check_alike(self, are_dates: bool, zones: np.ndarray) -> None:
        if self.are_dates is None:
            self.are_dates, self._zone = are_dates, zones[0]
        if are_dates != self.are_dates:
            raise BadCell(0, "mixes dates and numbers with the rows above; use one kind")
        require(
            zones == self._zone,
            "gives its time zone differently from the first row; give all rows an offset such as "
            "+01:00, or none",
        )

    def _dates(self, text: pd.Series) -> dict[bool, np.ndarray]:
        for pattern, replacement in _TIDYING:
            text = text.str.replace(pattern, replacement, regex=True)
        # A zone's name cancels out if it is the same throughout.
        named_zone = text.str.extract(r"[\dM] ([A-Z]{3,5})$", expand=False).fillna("")
        text = text.str.replace(r"([\dM]) [A-Z]{3,5}$", r"\1", regex=True)
        has_order = text.str.match(_DAY_AND_MONTH)
        orders = list(self._readings)
        if len(orders) == 2 and text.str.match(r"\d\d?\. ?\d\d?\.").all():  # dotted dates put the day first
            orders = [True]
        readings = {
            order: _parse(_year_first(text, order)) for order in (orders if has_order.any() else orders[:1])
        }
        viable = {order: times for order, times in readings.items() if times.notna().all()}
        if not viable:
            require(max((times.notna().to_numpy() for times in readings.values()), key=np.sum), _NOT_A_DATE)
        if len(self._readings) == 2 and text.str.match(r"\d\d[/.-]\d\d[/.-]\d\d\b").all():
            _refuse_if_year_first(_parse("20" + text), viable.values())
        has_offset = text.str.contains(_OFFSET) & text.str.contains(r":|\dT\d")
        self._check_alike(True, np.where(has_offset, "offset", named_zone.to_numpy(str)))
        values = {order: times.astype("int64").to_numpy() for order, times in viable.items()}
        return values if has_order.any() else dict.fromkeys(orders, values[orders[0]])


def unit_of(format: Format, numbers: np.ndarray) -> str:
    """The unit that the format gives these times, unless they cast doubt on it."""
    remedy = "say which with time_unit='s', 'ms', 'us' or 'ns'"
    if format.unit is None:
        raise OptionNeededError(f"its times are numbers in an unknown unit; {remedy} (or save them as dates)")
    is_suspect = any(low <= numbers.min() <= high for low, high in _SUSPECT_STARTS.get(format.unit, ()))
    # vLLM's timed traces have Mooncake's names, in seconds. Taken for milliseconds, they are a flood.
    is_flood = format.unit == "ms" and numbers[-1] - numbers[0] < _FLOOD_GAP_MS * (len(numbers) - 1)
    if is_suspect or ((format.whole_times or is_flood) and (numbers % 1).any()):
        raise OptionNeededError(
            f"{format.name} times are in {format.unit}, but these look like another unit; {remedy}"
        )
    return format.unit


def doubts(times: np.ndarray, are_dates: bool, assumed_unit: str | None) -> list[str]:
    """What the user should know about these ordered times."""
    ties, first = np.count_nonzero(times[1:] == times[:-1]), float(times[0])
    if are_dates and ties > len(times) / 2:
        return [
            f"{ties:,} of {len(times):,} times repeat the one before: if they were rounded, "
            "these bursts are false"
        ]
    is_epoch = not are_dates and first >= EPOCH_TIMES
    if is_epoch and ties and all(float(f"{time:.5e}") == time for time in np.unique(times)):
        return [
            f"its times have six digits at most, as in {first:.2E}, so {ties:,} of {len(times):,} "
            "repeat the one before: a spreadsheet has probably rounded them; "
            "export them again with every digit"
        ]
    if assumed_unit == "ms" and len(times) >= 100 and 0 < times[-1] - first < len(times):
        return ["read as ms, its times give over 1,000 requests a second; settle the unit with time_unit="]
    return []


def _refuse_if_year_first(year_first: pd.Series, others: Iterable[pd.Series]) -> None:
    """23-11-16 may be the year 2023, which is suspect if the log then spans less time."""
    if year_first.notna().all() and all(
        year_first.max() - year_first.min() < times.max() - times.min() for times in others
    ):
        raise OptionNeededError(
            "its dates could begin with a two-digit year; write years in full, or say "
            "day_first=True or day_first=False"
        )


def _year_first(text: pd.Series, day_first: bool) -> pd.Series:
    text = text.str.replace(_DAY_AND_MONTH, r"\3-\2-\1" if day_first else r"\3-\1-\2", regex=True)
    return text.str.replace(r"^(\d\d-\d\d?-\d\d?\b)", r"20\1", regex=True)


def _parse(text: pd.Series) -> pd.Series:
    """NaT wherever the text is no whole date. Left alone, the parser would fill gaps from today's."""
    text = text.where(text.str.contains(_HAS_DATE) & ~text.str.match(r"\d{4}-(?:1[3-9]|[2-9]\d)-"))
    with warnings.catch_warnings(action="ignore"):
        times = _in_nanoseconds(pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce"))
        if (rest := times.isna() & text.notna()).any():
            times[rest] = _in_nanoseconds(
                pd.to_datetime(text[rest], format="mixed", utc=True, errors="coerce")
            )
    return times


def _in_nanoseconds(times: pd.Series) -> pd.Series:
    return times.where(times.dt.year.between(*YEARS)).dt.as_unit("ns")
