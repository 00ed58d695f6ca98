"""A measured run: what paced its requests, and when each was sent, first answered and finished."""

import heapq
import re

import numpy as np

from qba_gym.traffic.traces.collecting import Trace
from qba_gym.traffic.traces.errors import TraceError
from qba_gym.traffic.traces.formats import CORE, NO_START_TIMES, plain
from qba_gym.traffic.traces.tables import Table

# No server is this fast to a first token, or this slow for each later one. Seconds.
_FASTEST_TTFT, _SLOWEST_TOKEN = 1e-4, 5.0
_FASTEST_TOKEN = 1e-4  # seconds. Tokens that seem to come faster were sent all at once
# So were those that seem to come faster than this, in less than this share of the request's time.
_FAST_TOKEN, _LAST_MOMENT = 1e-3, 0.01
_ROUNDING = 1.5e-3  # seconds by which two records of one moment may differ
_NO_WAIT = 0.01  # seconds that a client may take to send a request that nothing holds back
_UNPACED = ("synchronous", "concurrent", "throughput")  # GuideLLM's strategies without a schedule


def with_pacing(trace: Trace, table: Table) -> Trace:
    """With the clients of a closed loop, and whether every request was due at the start."""
    format, settings, columns = table.layout.format, table.settings, trace.columns
    limit, rate = settings.get(plain(format.clients)), settings.get(plain(format.rate))
    whole = re.fullmatch(r"(\d{1,9})(\.0*)?", str(limit))
    clients = int(whole[1]) if whole else 0
    at_once = rate in ("inf", np.inf)
    waited = "client_wait" in columns and columns["client_wait"].max() > _NO_WAIT
    is_limited = 0 < clients < len(columns["prompt_tokens"])
    if not (is_limited and (waited or at_once or rate in _UNPACED)):
        return trace._replace(at_once=at_once)
    if "arrival" in columns and "ttft" in table.layout.positions:
        effect = (
            "its arrivals are when requests were due, before their queue_times"
            if waited
            else "the server's own speed set its arrivals"
        )
        trace.notes.append(f"it is a closed loop, with at most {clients} in flight: {effect}")
    return trace._replace(clients=clients, at_once=at_once)


def as_measured(trace: Trace) -> Trace:
    """The columns CORE, `first_token` and `finish`, with arrivals as the server saw them. A `row` is kept.

    A request that was not streamed still loaded the server, so it stays, with NaN for its first token.
    """
    columns, notes = dict(trace.columns), list(trace.notes)
    columns["response_tokens"] = columns.pop("served_tokens", columns["response_tokens"])
    if trace.format == NO_START_TIMES and {"ttft", "decode_time"} <= set(columns):
        if not trace.at_once:
            raise TraceError(
                f"{trace.name}: it is detailed, but has no start times, which SGLang and older vLLM do not "
                "save; measure again with a newer `vllm bench serve`, or with --request-rate inf"
            )
        columns["arrival"] = _sent_in_turn(columns["ttft"] + columns["decode_time"], trace.clients)
        notes.append("it has no start times, so each request is taken to start as soon as a client was free")
    if "arrival" in columns:
        columns["arrival"] = columns["arrival"] + columns.get("client_wait", 0)
        if "ttft" in columns:
            columns.setdefault("first_token", columns["arrival"] + columns["ttft"])
        if "latency" in columns:
            columns.setdefault("finish", columns["arrival"] + columns["latency"])
        if {"first_token", "decode_time"} <= set(columns):
            has_first = columns["first_token"] != columns["arrival"]
            columns.setdefault("finish", columns["first_token"] + columns["decode_time"] * has_first)
    if missing := [name for name in ("arrival", "first_token", "finish") if name not in columns]:
        raise TraceError(
            f"{trace.name}: calibration needs each request's {' and '.join(missing)} time. Give the columns "
            "arrival, first_token and finish (or ttft and latency), from a run that streamed its responses"
        )

    sent, first, finish = columns["arrival"], columns["first_token"], columns["finish"]
    tokens = columns["response_tokens"]
    is_timed = (finish != sent) & (tokens > 0)
    if (is_wrong := is_timed & ((first < sent) | (finish < first - _ROUNDING))).any():
        raise TraceError(
            f"{trace.name}: request {is_wrong.argmax() + 1} (in arrival order) has its first token "
            "before its arrival or after its finish; all times must be on one clock, and a duration in "
            "another unit needs a name such as ttft_ms"
        )
    first = np.minimum(first, finish)
    has_first = is_timed & (first != sent)
    fastest = np.where(finish - first < _LAST_MOMENT * (finish - sent), _FAST_TOKEN, _FASTEST_TOKEN)
    is_streamed = has_first & (finish - first >= fastest * (tokens - 1))
    if (sample := is_streamed if is_streamed.any() else has_first).any():
        _check_units(trace.name, (first - sent)[sample], (finish - first)[sample] / tokens[sample])
    if not is_streamed.any():
        raise TraceError(
            f"{trace.name}: no request has a first-token time before its end; measure again with streaming on"
        )
    rows, columns["first_token"] = np.flatnonzero(is_timed), np.where(is_streamed, first, np.nan)
    if unstreamed := len(rows) - np.count_nonzero(is_streamed):
        notes.append(
            f"{unstreamed:,} of {len(rows):,} requests were not streamed, so they count as load and for "
            "latency, but not for TTFT or the time per token"
        )
    if len(rows) < len(sent):
        notes.append(f"dropped {len(sent) - len(rows):,} of {len(sent):,} requests that have no timings")
    rows = rows[sent[rows].argsort(kind="stable")]
    measured = {name: columns[name][rows] for name in (*CORE[1:], "row") if name in columns}
    measured |= {name: columns[name][rows] - sent[rows[0]] for name in ("arrival", "first_token", "finish")}
    return trace._replace(columns=measured, notes=notes, hashes=None)


def _check_units(name: str, ttfts: np.ndarray, per_tokens: np.ndarray) -> None:
    ttft, per_token = np.median(ttfts), np.median(per_tokens)
    if ttft < _FASTEST_TTFT or per_token > _SLOWEST_TOKEN:
        raise TraceError(
            f"{name}: it gives {ttft:.2g} s to a first token and {per_token:.2g} s for each later "
            "one, so a unit is wrong; check time_unit, and end each duration's name with its unit, "
            "as in ttft_ms"
        )


def _sent_in_turn(latencies: np.ndarray, clients: int | None) -> np.ndarray:
    free = [0.0] * (clients or len(latencies))
    return np.array([heapq.heapreplace(free, free[0] + latency) for latency in latencies.tolist()])
