"""Correcting a log's columns for what it counts twice, counts apart or leaves unfinished."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from qba_gym.engine.requests import side_stream
from qba_gym.stored.recordings import hints_in_version_1
from qba_gym.traffic.traces.cells import EPOCH_TIMES
from qba_gym.traffic.traces.errors import TraceError
from qba_gym.traffic.traces.formats import CACHED, CORE, RECORDING_VERSION, SERVER, plain
from qba_gym.traffic.traces.tables import Table

Columns = dict[str, np.ndarray]

_HINTS = ("predicted_tokens", "predicted_long")
UNIQUE_ID = 16  # characters, from which an id is taken to be the same request's in any file
_COUNTED_APART = re.compile(r"\w*inputtoken(s|count) .*cache(read|write|creation\w*)inputtoken.*")


def repeats(
    columns: Columns, starts: Sequence[int], names: Sequence[str], are_dates: bool, notes: list[str]
) -> np.ndarray:
    """Which rows are another row's request again. `starts` has the first row of each named file."""
    is_copy = _copied_files(columns, starts, names, notes)
    if len(starts) > 1 and "arrival" in columns:
        filled = sorted({first for first in starts if first < len(is_copy)})
        if are_dates or columns["arrival"].min() >= EPOCH_TIMES:
            is_copy |= _exported_twice(columns, filled, is_copy, notes)
        elif _overlap(columns["arrival"], filled, is_copy):
            notes.append(
                "its files overlap in time, and are merged; if each has its own clock, read them one by one"
            )
    is_repeat = _repeated_ids(columns, starts, is_copy)
    if is_repeat.any():
        notes.append(f"merged {is_repeat.sum():,} rows into earlier ones with the same id and prompt")
    return is_copy | is_repeat


def _copied_files(
    columns: Columns, starts: Sequence[int], names: Sequence[str], notes: list[str]
) -> np.ndarray:
    """Which rows are in a file that holds just the requests of an earlier one."""
    is_copy, first_with = np.zeros(len(columns["prompt_tokens"]), bool), dict[bytes, str]()
    ends, copies = [*starts[1:], len(is_copy)], []
    for name, first, end in zip(names, starts, ends, strict=True) if len(names) > 1 else ():
        content = b"".join(
            hashlib.sha256(columns[role][first:end].data).digest() for role in CORE if role in columns
        )
        if end > first and first_with.setdefault(content, name) != name:
            is_copy[first:end] = True
            copies.append(f"{name}which repeats {first_with[content].removesuffix(', ')}")
    if copies:
        notes.append(
            f"skipped {copies[0]}" + f", and {len(copies) - 1:,} more such files" * (len(copies) > 1)
        )
    return is_copy


def _exported_twice(columns: Columns, starts: list[int], is_copy: np.ndarray, notes: list[str]) -> np.ndarray:
    """Which rows an earlier file has too, as when exports of one log overlap. Times must be absolute."""
    arrival = columns["arrival"]
    rows = pd.DataFrame({role: columns[role] for role in CORE}, copy=False)

    def repeats_among(some: np.ndarray) -> np.ndarray:
        own, file = rows[some], np.searchsorted(starts, np.flatnonzero(some), "right")
        return own.assign(count=own.groupby([*CORE, file]).cumcount()).duplicated().to_numpy()

    beginnings = np.minimum.reduceat(arrival, starts)
    is_repeat = np.zeros_like(is_copy)
    if repeats_among(np.isin(arrival, beginnings) & ~is_copy).any():  # which is quick, and seldom so
        is_repeat[~is_copy] = repeats_among(~is_copy)
        notes.append(f"skipped {is_repeat.sum():,} rows that another of its files has too")
    return is_repeat


def _overlap(arrival: np.ndarray, starts: list[int], is_copy: np.ndarray) -> bool:
    firsts, lasts = (end.reduceat(arrival, starts)[~is_copy[starts]] for end in (np.minimum, np.maximum))
    order = np.lexsort((lasts, firsts))
    return bool((firsts[order][1:] < lasts[order][:-1]).any())


def _repeated_ids(columns: Columns, starts: Sequence[int], is_copy: np.ndarray) -> np.ndarray:
    """Which rows have an earlier one's id and prompt. That gets the first time and the whole response."""
    given = columns.pop("id", ())
    if len(given) != len(is_copy) or (ids := pd.Series(given, dtype=str)).is_unique:
        return np.zeros_like(is_copy)
    file = np.searchsorted(starts, np.arange(len(ids)), "right")
    # A short id may be used again, so it joins only neighbours.
    stretch = (ids != ids.shift()).cumsum() + file
    alone = np.where((ids == "") | is_copy, -1 - np.arange(len(ids)), stretch * (ids.str.len() < UNIQUE_ID))
    merged = {"response_tokens": "max", **({"arrival": "min"} if "arrival" in columns else {})}
    groups = pd.DataFrame({role: columns[role] for role in merged}).groupby(
        [ids, alone, columns["prompt_tokens"]]
    )
    for role, how in merged.items():
        columns[role] = groups[role].transform(how).to_numpy().copy()
    return groups.cumcount().to_numpy() > 0


def add_cached(table: Table, columns: Columns, notes: list[str]) -> None:
    """Anthropic's and Bedrock's input tokens leave out the cached ones. Most others' include them."""
    if not (parts := [columns.pop(role) for role in CACHED if role in columns]):
        return
    names = " ".join(
        plain(table.name_of(role)) for role in (CORE[1], *CACHED) if role in table.layout.positions
    )
    is_apart = _COUNTED_APART.fullmatch(names) and "genai" not in names and "total" not in names
    if not is_apart and (larger := np.count_nonzero(sum(parts) > columns["prompt_tokens"])):
        notes.append(
            f"added its cached tokens to the prompts, since they are more than the prompt in {larger:,} rows"
        )
    if is_apart or larger:
        columns["prompt_tokens"] += sum(parts)


def join_turns(columns: Columns, is_own: np.ndarray, notes: list[str]) -> np.ndarray:
    """Adds a session's earlier turns to each prompt, as AIPerf does. Returns each row's first turn."""
    sessions = np.where(is_own, columns.pop("session"), "")  # a copy's turns are not later ones
    rows = np.arange(len(sessions))
    groups = np.where(sessions == "", -1 - rows, pd.factorize(sessions)[0])
    tokens = columns["prompt_tokens"] + columns["response_tokens"]
    earlier = pd.Series(tokens).groupby(groups).cumsum().to_numpy() - tokens
    if earlier.any():
        columns["prompt_tokens"] += earlier
        notes.append(
            f"the prompts of {np.count_nonzero(earlier):,} later turns now include their session's "
            "earlier ones, as AIPerf sends them; if they already did, remove session_id"
        )
    return pd.Series(rows).groupby(groups).transform("first").to_numpy()


def settle_recording(columns: Columns, notes: list[str]) -> dict[str, int]:
    """Takes out the server's settings, and keeps a column of hints only if most requests had one."""
    prompts = columns["prompt_tokens"]
    versions = columns.pop("format_version", np.ones(len(prompts)))
    if versions.max() > RECORDING_VERSION:
        raise TraceError("a newer qba-gym recorded it; upgrade this one")
    tokens, is_long = (np.array(columns.pop(role, np.full(len(prompts), np.nan))) for role in _HINTS)
    if (old := versions == 1).any():
        tokens[old], is_long[old] = hints_in_version_1(tokens[old], is_long[old])
    if _are_usual(tokens, "predicted_tokens", notes):
        columns["predicted_tokens"] = np.nan_to_num(tokens, nan=np.expm1(np.nanmean(np.log1p(tokens))))
    if _are_usual(is_long, "predicted_long", notes):
        is_large = prompts > np.quantile(prompts, 1 - np.nanmean(is_long.clip(0, 1)))
        columns["predicted_long"] = np.where(np.isnan(is_long), is_large, is_long > 0)
    return {role: int(columns.pop(role)[0]) for role in SERVER if role in columns}


def _are_usual(hints: np.ndarray, role: str, notes: list[str]) -> bool:
    given = int(np.count_nonzero(~np.isnan(hints)))
    if 0 < given <= len(hints) / 2:
        notes.append(f"its {role} is not used, since only {given:,} of {len(hints):,} requests had that hint")
    return given > len(hints) / 2


def complete_responses(columns: Columns, notes: list[str]) -> None:
    """A client that gave up wanted more than it got. With timings, `served_tokens` keeps what it got."""
    prompts, served = columns["prompt_tokens"], columns["response_tokens"]
    gave_up = columns.pop("gave_up", np.zeros(len(served), bool))
    if not gave_up.any():
        return
    lengths = _drawn(served, gave_up, otherwise=np.maximum(served, 1))
    octaves = np.log2(prompts + 1).astype(int)
    for octave in np.unique(octaves[gave_up]):
        alike = octaves == octave
        lengths[alike] = _drawn(served[alike], gave_up[alike], otherwise=lengths[alike])
    room = np.maximum((prompts + served).max() - prompts, 1)  # the server is known to take this much
    columns["response_tokens"] = np.where(gave_up, np.minimum(lengths, room), served)
    if "first_token" in columns:
        columns["served_tokens"] = served
    notes.append(
        f"{gave_up.sum():,} of {len(served):,} requests were given up, so the lengths of their responses "
        "are drawn from the others'"
    )


def _drawn(served: np.ndarray, gave_up: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """Each that gave up takes the length of a random one that got further, as in Kaplan and Meier's estimate.

    Drawing only from whole responses would be too short, since long ones are given up more often.
    """
    order, lengths = served.argsort(kind="stable"), served.copy()
    further = np.searchsorted(served[order], served, "right")
    drawn = further + (side_stream(0, "given up").random(len(served)) * (len(served) - further)).astype(int)
    for row in order[gave_up[order]][::-1]:
        lengths[row] = lengths[order[drawn[row]]] if further[row] < len(served) else otherwise[row]
    return lengths
