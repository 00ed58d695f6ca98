"""The models that a log names, and choosing among them with a path such as log.json#name."""

from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from qba_gym.traffic.traces.cells import as_names
from qba_gym.traffic.traces.errors import OtherModelsError
from qba_gym.traffic.traces.files import DATA_FRAME, run_and_models

_LISTED = 12


class Origin(NamedTuple):
    """Where a trace lies in a log of several models, so that other choices from that log can be compared."""

    shares: list[str]  # for each of its models, a name that no other log or model has
    start: float  # seconds after the log's first request


def pop_models(columns: dict[str, Any], rows: int, otherwise: str = "") -> pd.Categorical:
    """The model that answered each row, or else the one that it asked for."""
    names, codes = [otherwise], np.zeros(rows, np.int8)
    for role in ("asked_model", "model"):
        if role in columns:
            own_codes, spellings = pd.factorize(columns.pop(role).cast(pa.string()).fill_null("").to_pandas())
            own = as_names(pa.array(spellings, pa.string()))
            codes = np.where((own != "")[own_codes], own_codes + len(names), codes)
            names += own.tolist()
    merged = pd.Categorical(names, categories=pd.Index(sorted({*names}), object))
    return merged[codes]


def usual_model(models: Iterable[str]) -> str:
    """A session is kept whole, so it belongs to the model that had most of its turns."""
    return max(counts := Counter(filter(None, models)), key=counts.__getitem__, default="")


def choose(models: Any, choice: str | None, log: str, notes: list[str]) -> tuple[np.ndarray, dict[str, int]]:
    """Which of these are of the chosen models, and how many each has.

    Whoever chooses several says that one server ran them all, so then none is counted.
    """
    models = pd.Categorical(models)
    counts = {str(name): int(count) for name, count in models.value_counts().items() if count}
    unnamed = counts.pop("", 0)
    run, rest = run_and_models(choice)
    if run == 1 and choice not in counts:  # any file is its own first run
        choice = rest
    if choice is None:
        if len(counts) > 1:
            notes.append(f"it mixes {listed(counts)}, which are taken as one server's; {remedy(log, counts)}")
        return np.ones(len(models), bool), counts
    if choice == "*":
        return np.ones(len(models), bool), {}
    chosen = set[str]()
    # The choice was part of a path, whose slashes may have been tidied.
    names = {name: str(PurePath(name)) for name in counts}
    for wanted in [choice] if choice in counts else map(str.strip, choice.split(",")):
        pattern = str(PurePath(wanted)).replace("[", "[[]")
        if not (found := {name for name, tidied in names.items() if fnmatchcase(tidied, pattern)}):
            no_run = f"has no run {run}, and " * (run not in (None, 1))
            raise OtherModelsError(
                f"it {no_run}has no model {wanted!r:.80}; choose from {listed(counts)}"
                if counts
                else f"it {no_run}names no model; remove #{choice:.80}, or give columns={{'model': ...}}"
            )
        chosen |= found
    if unnamed:
        notes.append(f"left out {unnamed:,} that name no model")
    return models.isin(chosen), {name: counts[name] for name in chosen if len(chosen) == 1}


def listed(counts: Mapping[str, int]) -> str:
    names = [f"{name:.100} ({count:,})" for name, count in Counter(counts).most_common(_LISTED)]
    more = f" and {len(counts) - _LISTED:,} more" * (len(counts) > _LISTED)
    return f"the model{'s' * (len(counts) > 1)} {', '.join(names)}{more}"


def remedy(log: str, counts: Mapping[str, int]) -> str:
    if log == DATA_FRAME:
        return "keep one model's rows, or drop that column if one server ran them all"
    example = f"{log}#{max(counts, key=counts.__getitem__):.100}"
    return f"choose one by adding it to the path, as in {example}, or add #* if one server ran them all"
