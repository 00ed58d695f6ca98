"""The known trace formats, recognised by their column names. A new one is one more row of FORMATS."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qba_gym._checks import unknown
from qba_gym.traffic.traces.errors import NoRequestsError, OptionNeededError, TraceError

CORE = ("arrival", "prompt_tokens", "response_tokens")
LABELS = ("true_long", "predicted_long", "predicted_tokens")
# What a measured run adds: moments on the arrival's clock, or durations.
DURATIONS = ("ttft", "latency", "decode_time")
TIMINGS = ("first_token", "finish", *DURATIONS)
_OPTIONAL = (*LABELS, *TIMINGS, "error", "hash_ids", "priority")
# These change what a row means, or say how its server was set, so only a format can name them.
SERVER = (
    "token_budget",
    "max_running",
    "kv_capacity",
    "block_size",
    "async_scheduling",
    "long_prefill_tokens",
    "is_fcfs",
    "format_version",
)
MEANINGS = ("session", "waits", "client_wait", "phase", "operation", "served_from_cache", "gave_up", *SERVER)
# Any log may have these, under the usual names. The first name that a log has is taken.
USUAL = {
    "id": ("genairesponseid", "messageid", "requestid", "genairequestid", "spanid"),
    "status": ("status", "statuscode", "responsecode", "httpstatus", "httpresponsestatuscode"),
}
_TOKENS = "(?:input)?token(?:s|count)"
CACHED = {
    role: re.compile(f"(.*?)(?:input)?cache{ending}")
    for role, ending in {
        "cache_read": f"(?:read|(?:d|read){_TOKENS})",
        "cache_write": f"(?:write|(?:write|creation){_TOKENS})",
        **{f"cache_write_{life}": f"creation(?:ephemeral)?{life}{_TOKENS}" for life in ("5m", "1h")},
    }.items()
}
ALWAYS_READ = (*CORE, *LABELS, *MEANINGS, *CACHED, *USUAL, "error", "priority")
_TOTALS = {"nummodelrequests", "nrequests", "apirequests"}

RECORDING_VERSION = 2
NO_START_TIMES = "SGLang or older vLLM benchmark"
# The formats of sessions, whose turns wait for each other.
WEKA, AIPERF, SERVING_SIM, SESSION_TABLE = "WEKA or AgentX", "AIPerf", "LLMServingSim", "qba-gym sessions"


class Format(NamedTuple):
    name: str
    arrival: str
    prompt_tokens: str
    response_tokens: str
    unit: str | None  # of times that are numbers; None if the format has only dates
    marker: str = ""  # a column that tells it from a later format with the same names
    others: Mapping[str, str] = {}  # its names for the roles beyond CORE
    duration_unit: str | None = None  # of its DURATIONS, if their names do not end in one
    whole_times: bool = False  # the names are so common that fractional times put the unit in doubt
    hash_tokens: int | None = None  # prompt tokens for each of its hash_ids
    clients: str = ""  # the setting of a run that limits its requests in flight
    rate: str = ""  # the setting of a run that says how they are paced
    has_other_calls: bool = False  # such as embeddings, which have a prompt and no response


_MOONCAKE = ("timestamp", "input_length", "output_length")
_AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_BURSTGPT = ("Timestamp", "Request tokens", "Response tokens")
_TURNS = {"session": "session_id", "waits": "delay"}
_BENCHMARK = Format(
    "vLLM benchmark",
    "start_times",
    "input_lens",
    "output_lens",
    "s",
    marker="start_times",
    others={"error": "errors", "ttft": "ttfts", "decode_time": "itls", "client_wait": "queue_times"},
    clients="max_concurrency",
    rate="request_rate",
)
_SPAN_TIMINGS = {"ttft": "gen_ai.latency.time_to_first_token", "latency": "gen_ai.latency.e2e"}
_SPANS = Format(
    "OpenTelemetry spans",
    "startTimeUnixNano",
    "gen_ai.usage.prompt_tokens",
    "gen_ai.usage.completion_tokens",
    "ns",
    others=_SPAN_TIMINGS | {"error": "error.type", "operation": "gen_ai.operation.name"},
    duration_unit="s",
    has_other_calls=True,
)
_GEN_AI = ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens")

RECORDING = Format(
    "qba-gym recording",
    *CORE,
    "s",
    marker="is_fcfs",
    others={"gave_up": "outcome"} | {name: name for name in SERVER},
)

FORMATS = (
    RECORDING,
    Format("qba-gym", "arrival", "prompt_tokens", "response_tokens", "s"),
    Format("Azure LMM", *_AZURE, None, marker="NumImages"),
    Format("Azure", *_AZURE, None),
    Format("BurstGPT v2", *_BURSTGPT, "s", marker="Session ID"),
    Format("BurstGPT v1", *_BURSTGPT, "s"),
    Format("Qwen-Bailian", *_MOONCAKE, "s", marker="chat_id", hash_tokens=16),
    Format("Mooncake or AIPerf", *_MOONCAKE, "ms", marker="hash_ids", others=_TURNS, hash_tokens=512),
    Format(AIPERF, *_MOONCAKE, "ms", others=_TURNS, whole_times=True),
    Format("Vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens", "s"),
    Format("SplitwiseSim", "arrival_timestamp", "prompt_size", "token_size", "s"),
    Format(
        "LLMServingSim request log",
        "queued_ts",
        "input_toks",
        "output_toks",
        "s",
        marker="queued_ts",
        others={"first_token": "first_token_ts", "finish": "last_token_ts"},
    ),
    Format(
        SERVING_SIM,
        "arrival_time_ns",
        "input_toks",
        "output_toks",
        "ns",
        others={"waits": "sub_requests"},
    ),
    Format(
        "Anthropic usage",
        "timestamp",
        "input_tokens",
        "output_tokens",
        "s",
        marker="cache_read_input_tokens",
        has_other_calls=True,
    ),
    Format("ServeGen", "timestamp", "input_tokens", "output_tokens", "s", has_other_calls=True),
    _BENCHMARK,
    _BENCHMARK._replace(name=NO_START_TIMES, arrival="", marker=""),
    Format(
        "AIPerf export",
        "metadata.request_start_ns",
        "metrics.input_sequence_length.value",
        "metrics.output_sequence_length.value",
        "ns",
        others={
            "ttft": "metrics.time_to_first_token.value",
            "latency": "metrics.request_latency.value",
            "error": "error.message",
            "phase": "metadata.benchmark_phase",
        },
        duration_unit="ms",
    ),
    Format(
        "GuideLLM",
        "request_start_time",
        "prompt_tokens",
        "output_tokens",
        "s",
        marker="request_start_time",
        others={"ttft": "time_to_first_token_ms", "latency": "request_latency"},
        clients="config.strategy.max_concurrency",
        rate="config.strategy.type_",
    ),
    Format(
        "inference-perf",
        "start_time",
        "info.request_metrics.text.input_tokens",
        "info.response_metrics.output_tokens",
        "s",
        others={"first_token": "info.response_metrics.output_token_times", "finish": "end_time"},
    ),
    Format(
        "older inference-perf",
        "start_time",
        "info.input_tokens",
        "info.output_tokens",
        "s",
        others={"first_token": "info.output_token_times", "finish": "end_time"},
    ),
    _SPANS,
    _SPANS._replace(prompt_tokens=_GEN_AI[0], response_tokens=_GEN_AI[1]),
    Format("gateway access log", "start_time", *_GEN_AI, None, has_other_calls=True),
    Format(
        "LiteLLM spend logs",
        "startTime",
        "prompt_tokens",
        "completion_tokens",
        None,
        others={"first_token": "completionStartTime", "finish": "endTime", "served_from_cache": "cache_hit"},
        has_other_calls=True,
    ),
    Format("OpenAI usage", "timestamp", "prompt_tokens", "completion_tokens", None, has_other_calls=True),
    Format(
        "OpenAI responses",
        "created",
        "usage.prompt_tokens",
        "usage.completion_tokens",
        "s",
        others={"id": "id"},
        has_other_calls=True,
    ),
    Format(
        "Anthropic transcript", "timestamp", "message.usage.input_tokens", "message.usage.output_tokens", None
    ),
)
_CUSTOM = Format("custom columns", "", "", "", None, has_other_calls=True)
_UNIT_WORDS = {"s": "s", "ms": "ms", "us": "us", "ns": "ns", "sec": "s", "seconds": "s", "milliseconds": "ms"}


class Layout(NamedTuple):
    format: Format
    positions: dict[str, int]  # of each role that the file has, in its header


@functools.lru_cache(1024, typed=True)
def plain(name: object) -> str:
    """A column name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def duration_unit(name: object) -> str | None:
    """The unit that a duration's name states, as ttft_ms, ttftMs and TTFT (s) do."""
    for format in FORMATS:
        durations = (column for role, column in format.others.items() if role in DURATIONS)
        if format.duration_unit and plain(name) in map(plain, durations):
            return format.duration_unit
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", str(name)).casefold().split() or [""]
    return _UNIT_WORDS.get(words[-1])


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
        *((role, role + unit) for role in DURATIONS for unit in _UNIT_WORDS),
        *((role, name) for role, name in format.others.items() if is_own or role not in MEANINGS),
        *((role, role) for role in _OPTIONAL),
        *((role, getattr(format, role)) for role in CORE),
        *columns.items(),
    ]
    positions = {
        role: names.index(plain(name)) for role, name in wanted if name != "" and plain(name) in names
    }
    usual = _usual_positions(names, names[positions["prompt_tokens"]])
    return Layout(format if is_own else _CUSTOM, positions | usual)


def _is_marked(format: Format, names: Sequence[str]) -> bool:
    return not format.marker or plain(format.marker) in names


def _usual_positions(names: Sequence[str], prompt: str) -> dict[str, int]:
    """Of the USUAL columns, and of the counts of cached tokens that stand beside the prompt's."""
    found = {
        role: names.index(name)
        for role, usual in USUAL.items()
        for name in reversed(usual)
        if names.count(name) == 1
    }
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
    )


@functools.cache
def _known_names() -> set[str]:
    own = ([format.marker, *format[1:4], *format.others.values()] for format in FORMATS)
    durations = (role + unit for role in DURATIONS for unit in _UNIT_WORDS)
    return {plain(name) for name in itertools.chain(*own, durations, _OPTIONAL, *USUAL.values())} - {""}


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
