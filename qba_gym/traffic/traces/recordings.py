"""The plug-in's recording as traffic: its clients' hints, and the lengths of responses that were given up."""

import numpy as np

from qba_gym.engine.requests import side_stream
from qba_gym.stored.recordings import hints_in_version_1
from qba_gym.traffic.traces.errors import TraceError
from qba_gym.traffic.traces.formats import RECORDING_VERSION, SERVER

_HINTS = ("predicted_tokens", "predicted_long")


def settle(columns: dict[str, np.ndarray], notes: list[str]) -> dict[str, int]:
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


def complete_responses(columns: dict[str, np.ndarray], notes: list[str]) -> None:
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
