"""What logs count apart or twice: a prompt's cached tokens, one request's rows, and copies of a file."""

import hashlib
from collections.abc import Sequence

import numpy as np
import pandas as pd

from qba_gym.workloads.traces.formats import CACHED, CORE, plain
from qba_gym.workloads.traces.tables import Table

_UNIQUE_ID = 16  # characters, from which an id is taken to be the same request's in any file


def add_cached(table: Table, columns: dict[str, np.ndarray]) -> None:
    """Anthropic's input tokens leave out the cached ones. OpenAI's and OpenTelemetry's include them."""
    if parts := [columns.pop(role) for role in CACHED if role in columns]:
        name, cached = plain(table.header[table.layout.positions["prompt_tokens"]]), sum(parts)
        is_anthropics = name.endswith("inputtokens") and "genai" not in name and "total" not in name
        if is_anthropics or (cached > columns["prompt_tokens"]).any():
            columns["prompt_tokens"] += cached


def copied_files(
    columns: dict[str, np.ndarray], files: Sequence[tuple[int, str]], notes: list[str]
) -> np.ndarray:
    """Which rows are in a file that holds just the requests of an earlier one."""
    is_copy, first_with = np.zeros(len(columns["prompt_tokens"]), bool), dict[bytes, str]()
    ends, copies = [*(first for first, _ in files[1:]), len(is_copy)], []
    for (first, name), end in zip(files, ends, strict=True) if len(files) > 1 else ():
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


def repeated_rows(
    columns: dict[str, np.ndarray], files: Sequence[tuple[int, str]], is_copy: np.ndarray
) -> np.ndarray:
    """Which rows have an earlier one's id and prompt. That gets the first time and the whole response."""
    ids = pd.Series(columns.pop("id", ()), dtype=str)
    if len(ids) != len(is_copy) or ids.is_unique:
        return np.zeros_like(is_copy)
    file = np.searchsorted([first for first, _ in files], np.arange(len(ids)), "right")
    alone = np.where((ids == "") | is_copy, -1 - np.arange(len(ids)), file * (ids.str.len() < _UNIQUE_ID))
    merged = {"response_tokens": "max", **({"arrival": "min"} if "arrival" in columns else {})}
    groups = pd.DataFrame({role: columns[role] for role in merged}).groupby(
        [ids, alone, columns["prompt_tokens"]]
    )
    for role, how in merged.items():
        columns[role] = groups[role].transform(how).to_numpy().copy()
    return groups.cumcount().to_numpy() > 0
