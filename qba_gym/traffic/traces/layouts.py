"""Matching a log's header against the known formats, to find the column for each role."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qba_gym._checks import unknown
from qba_gym.traffic.traces.errors import NoRequestsError, OptionNeededError, TraceError
from qba_gym.traffic.traces.formats import (
    CACHED,
    CORE,
    DURATIONS,
    FORMATS,
    MEANINGS,
    MODELS,
    OF_SPANS,
    OPTIONAL,
    SPANS,
    UNIT_WORDS,
    USUAL,
    Format,
    plain,
)

_TOTALS = {"nummodelrequests", "nrequests", "apirequests"}
_CUSTOM = Format("custom columns", "", "", "", None, has_other_calls=True)


class Layout(NamedTuple):
    format: Format
    positions: dict[str, int]  # of each role that the file has, in its header
    has_spans: bool = False


def check_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    """The user's `columns`, as our role → their name."""
    roles = (*CORE, *OPTIONAL, "model", "served_from_cache")
    if columns is None:
        return {}
    if not isinstance(columns, Mapping):
        raise TraceError(f"columns must be a dict such as {{'arrival': 'time'}}, not {columns!r:.80}")
    if not set(columns) <= set(roles) and set(map(str, columns.values())) <= set(roles):
        columns = {role: name for name, role in columns.items()}  # written as for DataFrame.rename
    for role in columns:
        if role not in roles:
            raise TraceError(unknown("key of columns", role, roles))
    return dict(columns)


def find_layout(header: Sequence[object], columns: Mapping[str, str]) -> Layout | None:
    """The first format that has the lengths and times, or else the first that has the lengths."""
    names = [plain(name) for name in header]
    if any(plain(name) not in names for name in columns.values()):
        return None
    layouts = [layout for format in (*FORMATS, _CUSTOM) if (layout := _layout_as(format, names, columns))]
    if not layouts:
        return None
    if totals := _TOTALS.intersection(names):
        raise TraceError(
            f"each row sums many requests, as {header[names.index(totals.pop())]} says; give a log with "
            "a row for each request"
        )
    best = min(layouts, key=lambda layout: ("arrival" not in layout.positions, layout.format is _CUSTOM))
    for position in best.positions.values():
        if names.count(names[position]) > 1:
            raise TraceError(f"it has two columns named {header[position]!r}; remove or rename one")
    return best


def _layout_as(format: Format, names: Sequence[str], columns: Mapping[str, str]) -> Layout | None:
    """None unless the header has the format's marker and both lengths."""
    lengths = [columns.get(role, getattr(format, role)) for role in CORE[1:]]
    if any(name == "" or plain(name) not in names for name in lengths) or not _is_marked(format, names):
        return None
    # A format says nothing about the unit or meaning of columns that are not its own.
    is_own = all(plain(columns[role]) == plain(getattr(format, role)) for role in CORE if role in columns)
    wanted = [
        *((role, role + unit) for role in DURATIONS for unit in UNIT_WORDS),
        *((role, name) for role, name in format.others.items() if is_own or role not in MEANINGS),
        *((role, role) for role in OPTIONAL),
        *((role, getattr(format, role)) for role in CORE),
        *columns.items(),
    ]
    positions = {
        role: names.index(plain(name)) for role, name in wanted if name != "" and plain(name) in names
    }
    usual = _usual_positions(names, names[positions["prompt_tokens"]])
    of_spans = _first_of(OF_SPANS, names)
    has_spans = "arrival" in positions and (
        plain(SPANS.arrival) in names or {"span", "parent"} <= set(of_spans)
    )
    if has_spans:
        usual.pop("id", None)
        positions = of_spans | positions
    return Layout(format if is_own else _CUSTOM, model_positions(names) | positions | usual, has_spans)


def _first_of(usual: Mapping[str, Sequence[str]], names: Sequence[str]) -> dict[str, int]:
    return {
        role: names.index(name)
        for role, spellings in usual.items()
        for name in reversed(spellings)
        if names.count(name) == 1
    }


def model_positions(names: Sequence[str]) -> dict[str, int]:
    """Among these plain names."""
    likely = [name for name in names if "model" in name]
    return _first_of(
        {
            role: [name for pattern in patterns for name in likely if re.fullmatch(pattern, name)]
            for role, patterns in MODELS.items()
        },
        names,
    )


def _is_marked(format: Format, names: Sequence[str]) -> bool:
    return not format.marker or plain(format.marker) in names


def _usual_positions(names: Sequence[str], prompt: str) -> dict[str, int]:
    """Of the USUAL columns, and of the counts of cached tokens that stand beside the prompt's."""
    found = _first_of(USUAL, names)
    for (role, pattern), (position, name) in itertools.product(CACHED.items(), enumerate(names)):
        is_counted = role.startswith("cache_write_") and "cache_write" in found
        cached = pattern.fullmatch(name)
        if cached and name != prompt and prompt.startswith(cached[1]) and not is_counted:
            found[role] = position
    return found


def could_matter(name: object, columns: Mapping[str, str]) -> bool:
    """Whether a column of this name could be read."""
    name = plain(name)
    return (
        name in _known_names()
        or name in map(plain, columns.values())
        or ("cache" in name and any(pattern.fullmatch(name) for pattern in CACHED.values()))
        or ("model" in name and bool(model_positions([name])))
    )


@functools.cache
def _known_names() -> set[str]:
    own = ([format.marker, *format[1:4], *format.others.values()] for format in FORMATS)
    durations = (role + unit for role in DURATIONS for unit in UNIT_WORDS)
    usual = (*USUAL.values(), *OF_SPANS.values())
    return {plain(name) for name in itertools.chain(*own, durations, OPTIONAL, *usual)} - {""}


def unrecognised(header: Sequence[object], columns: Mapping[str, str]) -> TraceError:
    names = [plain(name) for name in header]
    found = f"{', '.join(map(repr, header[:20])):.300}"
    if "subrequests" in names:
        return TraceError("it has sub_requests, which are read only from JSON; save it as JSON Lines")
    if {"completed", "requestrate"} <= set(names) and "inputlens" not in names:
        return TraceError(
            "it is a benchmark's summary, without each request's lengths; run it again with "
            "--save-detailed (vLLM) or --output-details (SGLang)"
        )
    if missing := [name for name in columns.values() if plain(name) not in names]:
        has_no_lengths = all(columns.get(role) in missing for role in CORE[1:])
        error = NoRequestsError if has_no_lengths else TraceError
        return error(f"it has no column {missing[0]!r}; its columns are {found}")
    for format in FORMATS:
        lengths = {plain(name) in names: name for name in (format.prompt_tokens, format.response_tokens)}
        if len(lengths) == 2 and _is_marked(format, names):
            return OptionNeededError(
                f"it has {lengths[True]} but no {lengths[False]}, and a simulation needs both "
                "lengths; add that column, or name another with columns="
            )
    if sum(name.isdigit() for name in names) > len(names) / 2:
        return TraceError(
            f"it has no header row (it begins {found}); add one that names the columns. If this "
            "is a ServeGen chunk-N-trace.csv, it is a rate table and holds no requests"
        )
    return NoRequestsError(
        f"its columns ({found}) match no known format; name them with "
        "columns={'arrival': ..., 'prompt_tokens': ..., 'response_tokens': ...}"
    )
