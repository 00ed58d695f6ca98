"""A measured run as calibration needs it: its requests, their times, and how they were sent."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qba_gym._checks import InputError, whole_number
from qba_gym.engine.cost import time_per_output_token
from qba_gym.engine.requests import Prefixes, Requests, named_runs
from qba_gym.scenario import MAX_KV_TOKENS
from qba_gym.traffic.traces.collecting import Options, Trace
from qba_gym.traffic.traces.errors import OtherModelsError, SeveralRunsError, TraceError
from qba_gym.traffic.traces.files import Files, files_of
from qba_gym.traffic.traces.formats import CORE
from qba_gym.traffic.traces.models import listed, remedy
from qba_gym.traffic.traces.reading import holds_spans, read_trace
from qba_gym.traffic.traces.timings import as_measured

_MAX_LOGS = 40
TIMES = ("ttft", "tpot", "latency")
TTFT, TPOT, LATENCY = range(3)

# In a closed loop, this share of the requests follow a finish within this many seconds, or 1% of a latency.
_MOST, _AT_ONCE = 0.9, 0.01
_OPENING = 4  # requests after the first round
_COLD = 2.0  # times as slow to its first token as the log's other requests would suggest


class Log(NamedTuple):
    name: str
    requests: Requests
    times: np.ndarray  # a row for each of TIMES. Later requests than it has columns for are only load
    clients: int | None  # of a closed loop
    cold: int = 0  # the first requests, which met a cold server
    limits: Mapping[str, int] = {}  # settings of the engine, which may differ from run to run
    models: Mapping[str, int] = {}  # the requests of each that it names

    @property
    def is_streamed(self) -> np.ndarray:
        """The other requests have NaN for their TTFT and TPOT."""
        return ~np.isnan(self.times[TTFT])

    @property
    def length(self) -> int:
        return self.times.shape[1]

    @property
    def duration(self) -> float:
        return (self.requests.arrival[: self.length] + self.times[LATENCY]).max()

    def first(self, count: int) -> "Log":
        """The first requests, and as load those that arrived before they had finished."""
        arrival, times = self.requests.arrival, self.times[:, :count]
        overlapping = int(np.searchsorted(arrival, (arrival[:count] + times[LATENCY]).max(), "right"))
        rows, fields = slice(min(overlapping, 3 * count)), self.requests._asdict().items()
        columns: dict[str, Any] = {name: each[rows] for name, each in fields if isinstance(each, np.ndarray)}
        return self._replace(requests=self.requests._replace(**columns), times=times)

    def warmed(self, simulated: np.ndarray) -> "Log":
        """Without a cold start, which shows as a first answer far later than `simulated` has it."""
        sent, ttft = self.requests.arrival[: self.length], self.times[TTFT]
        expected = simulated[TTFT, : self.length]
        due = (sent + expected).min()
        if not self.is_streamed[sent < due].all():  # the first answer may have gone unseen
            return self
        ready = (sent + ttft)[sent < due].min()
        cold = int(np.searchsorted(sent, ready))
        is_whole_log = cold > self.length / 2
        later = (ttft / expected)[cold:][self.is_streamed[cold:]]
        usual = 1.0 if is_whole_log or not len(later) else max(float(np.median(later)), 1.0)
        if ready < _COLD * usual * due:
            return self
        if not is_whole_log:
            return self._replace(cold=cold)
        stalled = np.clip(ready - due - sent, 0, np.fmax(ttft - due, 0))
        return self._replace(times=self.times - stalled * np.array([[1], [0], [1]]))


def read_logs(source: Any, options: Options) -> list[Log]:
    """The files of a folder or glob, and the runs in a file, are separate logs, unless spans link them."""
    files = Files([])
    with contextlib.suppress(TraceError):  # a DataFrame, or a fault that reading names in full
        files = files_of(source)
    choice = f"#{files.choice}" if files.choice else ""
    if len(files.paths) > 1:
        if holds_spans(files.paths[0], options):
            whole = read_trace(source, options, timings=True)
            if whole.has_linked_files:
                return [_log_of(whole)]
        check_count(len(files.paths))
        return _of_chosen_models([f"{path}{choice}" for path in files.paths], options)
    try:
        return [read_log(source, options)]
    except SeveralRunsError as several:
        check_count(several.runs, f"the {several.runs:,} runs of {files.paths[0]}")
        return _of_chosen_models(
            [f"{files.paths[0]}#{run + 1}{choice}" for run in range(several.runs)], options
        )


def _of_chosen_models(sources: Sequence[str], options: Options) -> list[Log]:
    logs, others = [], []
    for source in sources:
        try:
            logs += read_logs(source, options)
        except OtherModelsError as error:
            others.append(error)
    if not logs:
        raise others[0]
    return logs


def check_one_model(logs: Sequence[Log]) -> None:
    counts = sum((Counter(log.models) for log in logs), Counter[str]())
    if len(counts) > 1:
        raise InputError(
            f"these logs are of {listed(counts)}, and a fit is of one; give only one model's logs, or add #* "
            "to each path if one server ran them all"
        )


def check_count(logs: int, described: str = "") -> None:
    if not 0 < logs <= _MAX_LOGS:
        raise InputError(f"give from 1 to {_MAX_LOGS} logs, not {described or f'{logs:,}'}") from None


def read_log(source: Any, options: Options) -> Log:
    try:
        trace = read_trace(source, options, timings=True, hashes=True)
    except TraceError:  # only a recording's hash_ids are used, so another log's may be unreadable
        if (trace := read_trace(source, options, timings=True)).server:
            raise
    return _log_of(trace)


def _log_of(trace: Trace) -> Log:
    if len(trace.models) > 1:
        raise TraceError(
            f"{trace.name}: it mixes {listed(trace.models)}, and a fit is of one; "
            + remedy(trace.name, trace.models)
        )
    server, hashes = dict(trace.server or {}), trace.hashes
    if not server.pop("is_fcfs", True):
        trace.notes.append(
            'it was not recorded under plain FCFS, which calibration replays; record with "policy": "fcfs"'
        )
    trace.columns["row"] = np.arange(len(trace.columns["prompt_tokens"]))
    trace = as_measured(trace)
    columns = trace.columns
    nobody = np.zeros(len(columns["arrival"]), bool)
    sent, prompts, responses = (columns[name] for name in CORE)
    requests = Requests(0, sent, prompts, responses, nobody, nobody, None)
    if trace.server and hashes and hashes.tokens and len(hashes.ids):  # the prefixes that requests shared
        first, counts = hashes.offsets[columns["row"]], np.diff(hashes.offsets)[columns["row"]]
        prefixes = Prefixes(named_runs(hashes.offsets, hashes.ids), hashes.tokens)
        requests = requests._replace(
            first_prefix=first, prefix_tokens=counts * hashes.tokens, prefixes=prefixes
        )
    # How a closed loop's arrivals came about matters only to those who replay them as they are.
    if notes := [note for note in trace.notes if not note.startswith("it is a closed loop")]:
        warnings.warn(f"{trace.name}: {'; '.join(notes)}", stacklevel=4)
    times = times_of(sent, columns["first_token"], columns["finish"], responses)
    return Log(trace.name, requests, times, _clients_of(trace), limits=server, models=trace.models)


def with_settings(groups: Sequence[Sequence[Log]], settings: Mapping[str, Any]) -> list[Log]:
    """A setting is one value for all, or a list with one for each log, or for each file or folder of them."""
    logs = [log for group in groups for log in group]
    for name, given in settings.items():
        values = list(given) if isinstance(given, list | tuple | np.ndarray) else [given] * len(logs)
        if len(values) == len(groups):
            values = [value for value, group in zip(values, groups, strict=True) for _ in group]
        if len(values) != len(logs):
            raise InputError(f"{name} has {len(values)} values for {len(logs)} log(s); give one for each")
        logs = [
            log if value is None else _with(log, name, value) for log, value in zip(logs, values, strict=True)
        ]
    return logs


def _with(log: Log, name: str, value: Any) -> Log:
    if name != "concurrency":
        return log._replace(limits={**log.limits, name: whole_number(name, value, 1, MAX_KV_TOKENS)})
    clients = whole_number(name, value, 0, 10**9)
    if log.clients and clients and clients != log.clients:
        warnings.warn(
            f"{log.name} shows {log.clients} client(s), but concurrency gives it {clients}; check the order "
            "of the values, or leave them out",
            stacklevel=2,
        )
    return log._replace(clients=clients or None)


def times_of(sent: np.ndarray, first_token: np.ndarray, finish: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """A row for each of TIMES. A one-token response has 0 for its time per output token."""
    return np.array([first_token - sent, time_per_output_token(first_token, finish, tokens), finish - sent])


def _clients_of(trace: Trace) -> int | None:
    """As the log states them, or else as its times show: each request is sent when another finishes."""
    if trace.clients and trace.at_once:
        return trace.clients
    sent, finished = trace.columns["arrival"], np.sort(trace.columns["finish"])
    # A finish may be stamped a little after the request that it set off.
    clients = max(int(np.searchsorted(sent, finished[0] - min(_AT_ONCE, finished[0] / 2))), 1)
    pauses = sent[clients:] - finished[: len(sent) - clients]
    slack = max(_AT_ONCE, 0.01 * float(np.median(trace.columns["finish"] - sent)))
    follows = np.abs(pauses) < slack
    # Some logs keep only a sample of their requests, and then only the opening shows the loop.
    opens_as_one = sent[clients - 1] < slack and follows[:_OPENING].sum() == _OPENING
    return clients if opens_as_one or (len(pauses) > 1 and follows.mean() >= _MOST) else None
