"""Which of a log's spans are requests, whichever of agent, client, gateway and server wrote them.

A request is a span with token counts that has no such span below it. Those above only repeat or sum it.
An agent's, tool's or workflow's span is never one, and what a tool asks of a model is no part of the chat
that called it.

Where no parent links a client's span to a gateway's or a server's, they are one call if they share a
response id. So they are if they overlap in time, with the same prompt length in one trace, or with both
lengths the same in different traces. Each client is matched once. Samples that only their client logged are
read as one response, and those that share neither a trace nor an id with their client count beside it.
"""

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from qba_gym.traffic.traces.cells import as_names, as_text, filled, is_empty, matches
from qba_gym.traffic.traces.corrections import UNIQUE_ID
from qba_gym.traffic.traces.formats import CORE
from qba_gym.traffic.traces.tables import Chunk

# A client's spans lack the server's timings, so a file may have any of these.
SPAN_TIMINGS = ("ttft", "latency", "finish")
_SUMMARY = "agent|tool|workflow"
_FAILED = r"^2(\.0)?$|error$"  # OpenTelemetry's status code, as a number or a name
_INBOUND = r"^2([.,]0)?$|server$"  # the kind of span that a gateway or server writes, likewise
_ZERO = r"^0+([.,]0*)?$"
_SEVERAL = r"^([2-9]|[1-9]\d+)([.,]0*)?$"
# To a response's id, vLLM may add the number of the sample before, and that of a completion's prompt after.
_NUMBERED_ID = r"^\d+_(?=(?:chat)?cmpl-)|(?<=cmpl-[0-9a-f]{16})-\d+$|(?<=cmpl-[0-9a-f]{32})-\d+$"
_NEIGHBOURS = 8  # by start, among which a span's copy is looked for

Pairs = Iterator[tuple[Any, Any]]  # the inner and outer spans of one call


class Requests(NamedTuple):
    """Of the rows that `Spans.calls_in` returned."""

    is_request: np.ndarray
    models: np.ndarray
    failed: int  # calls that failed or have no token counts
    link_files: bool  # some span's parent or copy is in another file


class Spans:
    """A span's parent may come anywhere in any file, so none is judged until all have been read."""

    def __init__(self) -> None:
        self._parts: list[pd.DataFrame] = []

    @property
    def have_ids(self) -> bool:
        return any((part["span"] != "").any() for part in self._parts)

    def calls_in(self, chunk: Chunk, has_failed: np.ndarray, models: pd.Categorical, file: int) -> Chunk:
        """The spans that could be requests."""
        columns, blank = chunk.columns, pa.nulls(len(chunk.places))
        for role, other in zip(CORE[1:], ("input_tokens", "output_tokens"), strict=True):
            if other in columns:
                columns[role] = filled(as_text(columns[role]), as_text(columns.pop(other)))
        has_prompt, responses = ~is_empty(columns["prompt_tokens"]), columns["response_tokens"]
        operations = columns.pop("operation", blank)
        spans = pd.DataFrame(
            {role: _ids(columns.pop(role, blank)) for role in ("trace", "span", "parent")}
            | {role: as_names(columns.pop(role, blank)) for role in ("id", "server_id")}
            | {
                "file": file,
                "model": np.asarray(models),
                "has_usage": has_prompt & ~is_empty(responses) & ~matches(responses, _ZERO),
                "is_summary": matches(operations, _SUMMARY),
                "is_inbound": matches(columns.pop("kind", blank), _INBOUND),
                "is_tool": matches(operations, "tool"),
                "names_operation": ~is_empty(operations),
                "sums_samples": matches(columns.pop("samples", blank), _SEVERAL),
                "is_call": has_prompt | ~is_empty(operations) | (models != ""),
                "has_failed": has_failed | matches(columns.pop("span_status", blank), _FAILED),
            }
        )
        spans["is_server"] = (server_ids := spans.pop("server_id").astype(str)) != ""
        spans["id"] = spans["id"].mask(spans["is_server"], server_ids)
        if (is_nameless := (spans["span"] == "") & (spans["id"] != "")).any():
            own = spans["id"] + " " + as_names(columns["arrival"]) + " " + as_names(responses)
            spans["span"] = spans["span"].mask(is_nameless, own)
        spans["id"] = spans["id"].astype(str).str.replace(_NUMBERED_ID, "", regex=True)
        spans["is_read"] = spans["has_usage"] & ~spans["is_summary"] & ~spans["has_failed"]
        self._parts.append(spans)
        for role in SPAN_TIMINGS:
            columns.setdefault(role, blank)
        return chunk.keep(spans["is_read"].to_numpy())

    def requests(self, columns: Mapping[str, np.ndarray], notes: list[str]) -> Requests:
        spans = pd.concat(self._parts, ignore_index=True)
        read = spans[spans["is_read"]].assign(**{role: columns[role] for role in (*CORE, "finish")})
        own, parents = _links(spans)
        is_resent = read.assign(own=own[read.index]).duplicated(["own", "prompt_tokens"]).to_numpy()
        distinct = read[~is_resent].set_axis(own[read.index[~is_resent]])
        is_outer = _link_copies(spans, distinct[~distinct.index.duplicated()], parents)
        is_request = ~is_outer[own[read.index]] & ~is_resent

        is_first, is_call = own == np.arange(len(own)), spans["is_call"].to_numpy()
        is_counted = np.isin(np.arange(len(own)), read.index[is_request])
        # Below a request, a span without counts is that request again, unless it is an attempt that failed.
        is_lost = spans["has_failed"] | ~is_counted[_nearest(is_counted, parents)]
        is_lost &= is_call & is_first & ~spans["is_read"] & ~spans["is_summary"] & ~_above(is_call, parents)
        if sums := np.count_nonzero(spans["has_usage"] & is_first & (is_outer | spans["is_summary"])):
            notes.append(f"left out {sums:,} spans that only sum other calls or repeat them")
        if summed := np.count_nonzero(is_request & read["sums_samples"] & ~read["is_server"]):
            notes.append(
                f"{summed:,} calls asked for several samples, and each is read as one response of all their "
                "tokens; add the server's spans, which have one for each"
            )
        if is_resent.any():
            notes.append(f"skipped {is_resent.sum():,} spans that were sent twice")
        models, files = spans["model"].to_numpy(), spans["file"].to_numpy()
        models = models[_nearest(models != "", parents)]  # vLLM's spans name none, but their clients' do
        link_files = ((files[own] != files) | ((parents >= 0) & (files[parents] != files))).any()
        return Requests(is_request, models[read.index], int(is_lost.sum()), bool(link_files))


def _ids(cells: Any) -> pd.Series:
    """Hexadecimal, however it was written."""
    ids = pd.Series(as_names(cells), dtype=str).str.lower()
    return ids.str.replace(r"^(?:0x)?0*(.+?)(?:[.,]0)?$", r"\1", regex=True)


def _links(spans: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """For each span, the row that stands for all with its id, and its parent's row or -1."""
    keys = spans["trace"] + " " + spans["span"]
    best_first = spans[spans["span"] != ""].sort_values("is_read", ascending=False, kind="stable").index
    named = keys[best_first].drop_duplicates()
    rows = np.append(named.index, -1)
    own, parents = (
        rows[pd.Index(named).get_indexer(each)] for each in (keys, spans["trace"] + " " + spans["parent"])
    )
    return np.where(own < 0, np.arange(len(own)), own), np.where(parents == own, -1, parents)


def _above(is_meant: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """Which spans have one of these below them, at any depth."""
    is_above, level = np.zeros(len(parents), bool), parents[is_meant]
    while len(level := level[(level >= 0) & ~is_above[level]]):
        is_above[level] = True
        level = parents[level]
    return is_above


def _nearest(is_meant: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """For each span, itself or the nearest above it that is one of these, or else its root."""
    found = np.where(is_meant | (parents < 0), np.arange(len(parents)), parents)
    for _ in range(len(parents).bit_length()):  # each round doubles the reach
        found = found[found]
    return found


def _link_copies(spans: pd.DataFrame, read: pd.DataFrame, parents: np.ndarray) -> np.ndarray:
    """Which spans only sum or repeat others. Where two writers logged one call, `parents` gains the link."""
    has_usage, is_tool = spans["has_usage"].to_numpy(), spans["is_tool"].to_numpy()
    is_orphan = (parents < 0) & ~spans["parent"].isin(["", "0"]).to_numpy()
    is_broken = read["trace"].isin(spans["trace"][is_orphan])
    # What a tool asks of a model is no part of the chat that called the tool.
    is_chat = (spans["names_operation"] & spans["is_read"]).to_numpy()
    is_above_own = _above(has_usage, np.where(is_tool, -1, parents))
    is_outer = np.where(is_chat, is_above_own, _above(has_usage, parents))

    is_gateway = (spans["is_inbound"] & spans["is_read"] & ~spans["is_server"]).to_numpy()
    # The surest evidence goes first, and each step sees the links of the last.
    for key, pairs_in in (
        ("id", _of_one_response),
        ("trace", _at_gateways),
        ("trace", _wrapped),
        ("trace", _at_servers),
        ("response_tokens", _at_gateways),
        ("response_tokens", _at_servers),
    ):
        nearest, roots = _nearest(has_usage, parents)[parents], _nearest(parents < 0, parents)
        caller = np.where((parents >= 0) & has_usage[nearest], nearest, -1)
        known = {
            "is_outer": is_outer,
            "is_gateway": is_gateway,
            "is_past_gateway": is_gateway[_nearest(is_gateway, parents)],
            "lost_parent": spans["parent"].to_numpy()[roots],
            "caller": caller,
            # Its caller's span may be anywhere in its trace, or in another if the caller passed on none.
            "is_adrift": (caller < 0) & (is_orphan[roots] | (key == "response_tokens")),
        }
        now = read.assign(**{name: values[read.index] for name, values in known.items()})
        for group in _alike(now, [key, "prompt_tokens"]):
            for inner, outer in pairs_in(group):
                if inner.Index not in _lineage(outer.Index, parents):
                    is_outer[outer.Index], parents[inner.Index] = True, outer.Index
    is_outer[_unlinked_sums(read[is_broken & ~is_outer[read.index]])] = True
    return is_outer


def _lineage(span: int, parents: np.ndarray) -> set[int]:
    found = set[int]()
    while span >= 0 and span not in found:
        found.add(span)
        span = parents[span]
    return found


def _alike(spans: pd.DataFrame, keys: list[str]) -> Iterator[list[Any]]:
    """The groups that share these, each in order of start."""
    alike = spans[(spans[keys[0]] != "") & spans.duplicated(keys, keep=False)]
    in_order = alike.sort_values([*keys, "arrival"], kind="stable").itertuples()
    return (list(group) for _, group in itertools.groupby(in_order, operator.attrgetter(*keys)))


def _overlap(inner: Any, outer: Any) -> bool:
    return bool(inner.arrival <= outer.finish and outer.arrival <= inner.finish)


def _of_one_response(group: list[Any]) -> Pairs:
    for place, inner in enumerate(group):
        # A server's clock may be ahead of its client's, or behind it.
        later = group[place + 1 : place + _NEIGHBOURS] if inner.is_server else []
        for outer in [*reversed(group[max(place - _NEIGHBOURS, 0) : place]), *later]:
            # Of several samples, a server logs each and a client their sum.
            is_alike = inner.is_server or inner.response_tokens == outer.response_tokens
            if is_alike and not outer.is_server and (len(inner.id) >= UNIQUE_ID or _overlap(inner, outer)):
                yield inner, outer
                break


def _wrapped(group: list[Any]) -> Pairs:
    """A gateway's or library's span, whose parent is missing, inside another with the same tokens."""
    for place, inner in enumerate(group):
        if inner.is_server or not inner.is_adrift:
            continue
        for outer in reversed(group[max(place - _NEIGHBOURS, 0) : place]):
            is_other_call = (
                outer.is_server or inner.lost_parent == outer.lost_parent or (inner.id and outer.id)
            )
            is_alike = inner.response_tokens == outer.response_tokens and inner.finish < outer.finish
            if is_alike and not is_other_call:
                yield inner, outer
                break


def _at_gateways(group: list[Any]) -> Pairs:
    clients = (span for span in group if not span.is_past_gateway)
    return _one_client_each((span for span in group if span.is_gateway), clients)


def _at_servers(group: list[Any]) -> Pairs:
    return _one_client_each((span for span in group if span.is_server), group)


def _one_client_each(servers: Iterable[Any], clients: Iterable[Any]) -> Pairs:
    """Like calls may run side by side, so only the samples of one call share a client."""
    free = deque(span for span in clients if not span.is_server and not span.is_outer)
    taken: dict[Any, Any] = {}
    for server in servers:
        while free and free[0].finish < server.arrival:
            free.popleft()
        if (call := server.id or server.Index) not in taken or not _overlap(server, taken[call]):
            if not (
                near := [each for each in itertools.islice(free, _NEIGHBOURS) if _could_call(each, server)]
            ):
                continue
            taken[call] = min(near, key=lambda each: each.response_tokens != server.response_tokens)
            free.remove(taken[call])
        yield server, taken[call]


def _could_call(client: Any, server: Any) -> bool:
    is_beside = server.trace == client.trace and server.caller == client.caller
    return _overlap(server, client) and (server.is_adrift or is_beside)


def _unlinked_sums(spans: pd.DataFrame) -> np.ndarray:
    """The rows that last through several others of their trace, and have exactly their tokens."""
    traces, lengths = spans.groupby("trace"), [*CORE[1:]]
    is_sum = (traces[lengths].transform("sum") == 2 * spans[lengths]).all(axis=1)
    is_sum &= traces["arrival"].transform("min") == spans["arrival"]
    is_sum &= traces["finish"].transform("max") == spans["finish"]
    return spans.index[is_sum & (traces["trace"].transform("size") > 2)].to_numpy()
