"""The known trace formats, recognised by their column names. A new one is one more row of FORMATS."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

CORE = ("arrival", "prompt_tokens", "response_tokens")
LABELS = ("true_long", "predicted_long", "predicted_tokens")
# What a measured run adds: moments on the arrival's clock, or durations.
DURATIONS = ("ttft", "latency", "decode_time")
TIMINGS = ("first_token", "finish", *DURATIONS)
OPTIONAL = (*LABELS, *TIMINGS, "error", "hash_ids", "priority")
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
MEANINGS = (
    *("session", "waits", "client_wait", "phase", "served_from_cache", "gave_up", *SERVER),
    *("input_tokens", "output_tokens"),  # a second spelling of the lengths, which other rows may use
)
# Any log may have these, under the usual names. The first name that a log has is taken.
USUAL = {
    "id": ("genairesponseid", "messageid", "requestid", "genairequestid", "spanid"),
    "status": ("status", "statuscode", "responsecode", "httpstatus", "httpresponsestatuscode"),
}
# So may any log of spans. Only a server's have its own id for the request.
OF_SPANS = {
    "trace": ("traceid", "contexttraceid"),
    "span": ("spanid", "contextspanid"),
    "parent": ("parentspanid", "parentid"),
    "id": ("genairesponseid", "attributesgenairesponseid"),
    "server_id": ("genairequestid", "attributesgenairequestid"),
    "operation": ("genaioperationname", "attributesgenaioperationname"),
    "kind": ("kind", "spankind"),
    "samples": ("genairequestchoicecount", "attributesgenairequestchoicecount"),
    "span_status": ("statuscode", "statusstatuscode", "otelstatuscode"),
    "finish": ("endtimeunixnano", "endtime"),
}
# The first pattern that a column matches is taken. LiteLLM's model_id is only a hash.
MODELS = {
    "model": (
        r".*(response|served|upstream)(body)?model(name)?",
        r"model(name)?",
        r".*(message|metadata|attributes|llm|ai|backend|target)model(name)?",
        r"modelid",
    ),
    "asked_model": (r".*(request(ed)?|body|params)model(name)?", r"modelgroup"),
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
ALWAYS_READ = (*CORE, *LABELS, *MEANINGS, *CACHED, *USUAL, *MODELS, "error", "priority")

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
_GEN_AI = ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens")
SPANS = Format(
    "OpenTelemetry spans",
    "startTimeUnixNano",
    "gen_ai.usage.prompt_tokens",
    "gen_ai.usage.completion_tokens",
    "ns",
    others=_SPAN_TIMINGS | {"error": "error.type", "input_tokens": _GEN_AI[0], "output_tokens": _GEN_AI[1]},
    duration_unit="s",
    has_other_calls=True,
)
_CACHE_HIT = {"served_from_cache": "cache_hit"}
# Dynamo takes Mooncake's columns under other names too. Without hash_ids, those are other formats' names.
_DYNAMO = [
    Format("Dynamo's Mooncake", *names, "ms", "hash_ids", _TURNS, whole_times=True, hash_tokens=512)
    for names in itertools.product(
        ("timestamp", "created_time"), ("input_length", "input_tokens"), ("output_length", "output_tokens")
    )
    if names != _MOONCAKE
]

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
    *_DYNAMO,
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
    SPANS,
    SPANS._replace(prompt_tokens=_GEN_AI[0], response_tokens=_GEN_AI[1]),
    Format("gateway access log", "start_time", *_GEN_AI, None, others=_CACHE_HIT, has_other_calls=True),
    Format(
        "LiteLLM spend logs",
        "startTime",
        "prompt_tokens",
        "completion_tokens",
        None,
        others={"first_token": "completionStartTime", "finish": "endTime"} | _CACHE_HIT,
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
        "OpenAI batch output",
        "response.body.created",
        "response.body.usage.prompt_tokens",
        "response.body.usage.completion_tokens",
        "s",
        has_other_calls=True,
    ),
    Format(
        "OpenAI Responses API",
        "created_at",
        "usage.input_tokens",
        "usage.output_tokens",
        "s",
        marker="created_at",
        others={"id": "id"},
        has_other_calls=True,
    ),
    Format(
        "Anthropic transcript", "timestamp", "message.usage.input_tokens", "message.usage.output_tokens", None
    ),
)
UNIT_WORDS = {"s": "s", "ms": "ms", "us": "us", "ns": "ns", "sec": "s", "seconds": "s", "milliseconds": "ms"}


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
    return UNIT_WORDS.get(words[-1])
