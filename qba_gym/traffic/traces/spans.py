"""Which of a log's spans are requests, whichever of agent, client, gateway and server wrote them.

A request is a span with token counts that has no such span below it. Those above only repeat or sum it.
"""

import itertools
from collections.abc import Callable, Mapping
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
_ZERO = r"^0+([.,]0*)?$"
_NEIGHBOURS = 8  # by start, among which a span's copy is looked for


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
                "is_call": has_prompt | ~is_empty(operations) | (models != ""),
                "has_failed": has_failed | matches(columns.pop("span_status", blank), _FAILED),
            }
        )
        spans["id"] = spans["server_id"].where(spans["server_id"] != "", spans["id"])
        if (is_nameless := (spans["span"] == "") & (spans["id"] != "")).any():
            own = spans["id"] + " " + as_names(columns["arrival"]) + " " + as_names(responses)
            spans["span"] = spans["span"].mask(is_nameless, own)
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
        is_orphan = (parents < 0) & ~spans["parent"].isin(["", "0"]).to_numpy()
        copies = _unlinked_copies(read.assign(is_orphan=is_orphan[read.index])[~is_resent])
        is_outer = _above(spans["has_usage"].to_numpy(), parents)
        for inner, outer in copies:
            is_outer[own[outer]] = True
            parents[inner] = outer
        innermost = read[~is_outer[own[read.index]] & ~is_resent]
        is_broken = innermost["trace"].isin(spans["trace"][is_orphan])
        is_outer[own[_unlinked_sums(innermost[is_broken])]] = True
        is_request = ~is_outer[own[read.index]] & ~is_resent

        is_first, is_call = own == np.arange(len(own)), spans["is_call"].to_numpy()
        is_counted = np.isin(np.arange(len(own)), read.index[is_request])
        # Below a request, a span without counts is that request again, unless it is an attempt that failed.
        is_lost = spans["has_failed"] | ~is_counted[_nearest(is_counted, parents)]
        is_lost &= is_call & is_first & ~spans["is_read"] & ~spans["is_summary"] & ~_above(is_call, parents)
        if sums := np.count_nonzero(spans["has_usage"] & is_first & (is_outer | spans["is_summary"])):
            notes.append(f"left out {sums:,} spans that only sum other calls or repeat them")
        if is_resent.any():
            notes.append(f"skipped {is_resent.sum():,} spans that were sent twice")
        models, files = spans["model"].to_numpy(), spans["file"].to_numpy()
        models = models[_nearest(models != "", parents)]  # vLLM's spans name none, but their clients' do
        link_files = ((files[own] != files) | ((parents >= 0) & (files[parents] != files))).any()
        return Requests(is_request, models[read.index], int(is_lost.sum()), bool(link_files))


def _ids(cells: Any) -> pd.Series:
    """Hexadecimal, however it was written."""
    return pd.Series(as_names(cells), dtype=str).str.lower().str.replace(r"^(?:0x)?0*(.)", r"\1", regex=True)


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


def _unlinked_copies(spans: pd.DataFrame) -> list[tuple[int, int]]:
    """The inner and outer rows of each call that two writers logged, where no chain of parents joins them."""

    def overlap(inner: Any, outer: Any) -> bool:
        return bool(inner.arrival <= outer.finish and outer.arrival <= inner.finish)

    def by_id(inner: Any, outer: Any) -> bool:
        # Of several samples, a server logs each and a client their sum.
        is_alike = inner.server_id or inner.response_tokens == outer.response_tokens
        return bool(is_alike) and (len(inner.id) >= UNIQUE_ID or overlap(inner, outer))

    def by_trace(inner: Any, outer: Any) -> bool:
        is_inside = overlap(inner, outer) if inner.server_id else inner.finish < outer.finish
        is_alike = inner.server_id or inner.response_tokens == outer.response_tokens
        is_other_call = inner.parent == outer.parent or (inner.id and outer.id and not inner.server_id)
        return bool(inner.is_orphan and is_inside and is_alike and not is_other_call)

    return _pairs(spans, "id", by_id) + _pairs(spans, "trace", by_trace)


def _unlinked_sums(spans: pd.DataFrame) -> np.ndarray:
    """The rows that last through several others of their trace, and have exactly their tokens."""
    traces, lengths = spans.groupby("trace"), [*CORE[1:]]
    is_sum = (traces[lengths].transform("sum") == 2 * spans[lengths]).all(axis=1)
    is_sum &= traces["arrival"].transform("min") == spans["arrival"]
    is_sum &= traces["finish"].transform("max") == spans["finish"]
    return spans.index[is_sum & (traces["trace"].transform("size") > 2)].to_numpy()


def _pairs(spans: pd.DataFrame, key: str, is_copy: Callable[[Any, Any], bool]) -> list[tuple[int, int]]:
    """Among spans that share this key and a prompt's length. A server's span is never the outer one."""
    keys = [key, "prompt_tokens"]
    alike = spans[(spans[key] != "") & spans.duplicated(keys, keep=False)]
    in_order = alike.sort_values([*keys, "arrival"], kind="stable").itertuples()
    pairs = []
    for _, rows in itertools.groupby(in_order, lambda span: (getattr(span, key), span.prompt_tokens)):
        group = list(rows)
        for place, inner in enumerate(group):
            # A server's clock may be ahead of its client's, or behind it.
            later = group[place + 1 : place + _NEIGHBOURS] if inner.server_id else []
            near = [*reversed(group[max(place - _NEIGHBOURS, 0) : place]), *later]
            outers = (outer for outer in near if not outer.server_id and is_copy(inner, outer))
            pairs += [(inner.Index, outer.Index) for outer in itertools.islice(outers, 1)]
    return pairs
