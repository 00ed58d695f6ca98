"""The known trace formats, recognised by their column names."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qba_gym._checks import unknown
from qba_gym.workloads.traces.errors import OptionNeededError, TraceError

CORE = ("arrival", "prompt_tokens", "response_tokens")
LABELS = ("true_long", "predicted_long", "predicted_tokens")
# What a measured run adds: moments on the arrival's clock, or durations.
TIMINGS = ("first_token", "finish", "ttft", "latency", "decode_time")
_OPTIONAL = (*LABELS, *TIMINGS, "error", "hash_ids")


class Format(NamedTuple):
    name: str
    arrival: str
    prompt_tokens: str
    response_tokens: str
    unit: str | None  # of times that are numbers; None if the format has only dates
    marker: str = ""  # a column that tells it from a later format with the same names
    others: Mapping[str, str] = {}
    whole_times: bool = False  # the names are so common that fractional times put the unit in doubt
    hash_tokens: int | None = None  # prompt tokens for each of its hash_ids


_MOONCAKE = ("timestamp", "input_length", "output_length")
_AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_BURSTGPT = ("Timestamp", "Request tokens", "Response tokens")
_VLLM_LOG = {"first_token": "first_token_ts", "finish": "last_token_ts"}
_VLLM_BENCHMARK = {"error": "errors", "ttft": "ttfts", "decode_time": "itls"}

FORMATS = (
    Format("qba-gym", "arrival", "prompt_tokens", "response_tokens", "s"),
    Format("Azure LMM", *_AZURE, None, marker="NumImages"),
    Format("Azure", *_AZURE, None),
    Format("BurstGPT v2", *_BURSTGPT, "s", marker="Session ID"),
    Format("BurstGPT v1", *_BURSTGPT, "s"),
    Format("Qwen-Bailian", *_MOONCAKE, "s", marker="chat_id", hash_tokens=16),
    Format("Mooncake or AIPerf", *_MOONCAKE, "ms", marker="hash_ids", hash_tokens=512),
    Format("AIPerf", *_MOONCAKE, "ms", whole_times=True),
    Format("Vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens", "s"),
    Format("SplitwiseSim", "arrival_timestamp", "prompt_size", "token_size", "s"),
    Format(
        "vLLM request log",
        "queued_ts",
        "input_toks",
        "output_toks",
        "s",
        marker="queued_ts",
        others=_VLLM_LOG,
    ),
    Format("LLMServingSim", "arrival_time_ns", "input_toks", "output_toks", "ns"),
    Format("ServeGen", "timestamp", "input_tokens", "output_tokens", "s"),
    Format("vLLM benchmark", "start_times", "input_lens", "output_lens", "s", others=_VLLM_BENCHMARK),
)
_CUSTOM = Format("custom columns", "", "", "", None)


class Layout(NamedTuple):
    format: Format
    positions: dict[str, int]  # of each role that the file has, in its header


def plain(name: object) -> str:
    """A column name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def check_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    """The user's `columns`, as our role → their name."""
    roles = (*CORE, *_OPTIONAL)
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
    layouts = []
    for format in (*FORMATS, _CUSTOM):
        wanted = {role: role for role in _OPTIONAL} | dict(format.others)
        wanted |= {role: getattr(format, role) for role in CORE} | dict(columns)
        positions = {
            role: names.index(plain(name))
            for role, name in wanted.items()
            if name != "" and plain(name) in names
        }
        if {*CORE[1:]} <= set(positions) and (not format.marker or plain(format.marker) in names):
            # A format says nothing about the unit of a time column that is not its own.
            is_own = all(
                plain(columns[role]) == plain(getattr(format, role)) for role in CORE if role in columns
            )
            layouts.append(Layout(format if is_own else _CUSTOM, positions))
    layouts.sort(key=lambda layout: ("arrival" not in layout.positions, layout.format is _CUSTOM))
    for position in layouts[0].positions.values() if layouts else ():
        if names.count(names[position]) > 1:
            raise TraceError(f"it has two columns named {header[position]!r}; remove or rename one")
    return layouts[0] if layouts else None


def unrecognised(header: Sequence[object], columns: Mapping[str, str]) -> TraceError:
    names = [plain(name) for name in header]
    found = f"{', '.join(map(repr, header[:20])):.300}"
    if missing := [name for name in columns.values() if plain(name) not in names]:
        return TraceError(f"it has no column {missing[0]!r}; its columns are {found}")
    for format in FORMATS:
        lengths = {plain(name) in names: name for name in (format.prompt_tokens, format.response_tokens)}
        if len(lengths) == 2:
            return OptionNeededError(
                f"it has {lengths[True]} but no {lengths[False]}, and a simulation needs both "
                "lengths; add that column, or name another with columns="
            )
    if sum(name.isdigit() for name in names) > len(names) / 2:
        return TraceError(
            f"it has no header row (it begins {found}); add one that names the columns. If this "
            "is a ServeGen chunk-N-trace.csv, it is a rate table and holds no requests"
        )
    return OptionNeededError(
        f"its columns ({found}) match no known format; name them with "
        "columns={'arrival': ..., 'prompt_tokens': ..., 'response_tokens': ...}"
    )
