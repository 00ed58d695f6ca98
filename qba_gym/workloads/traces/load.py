"""`load_trace`."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from qba_gym.workloads.requests import side_stream
from qba_gym.workloads.traces.collecting import Options, Trace
from qba_gym.workloads.traces.errors import OptionNeededError, TraceError
from qba_gym.workloads.traces.formats import NO_START_TIMES
from qba_gym.workloads.traces.reading import read_trace


def load_trace(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    rate: float | None = None,
    day_first: bool | None = None,
    decimal: str | None = None,
    hash_ids: bool = False,
) -> pd.DataFrame:
    """Read a request log: a file, a folder, a glob, a DataFrame, or "azure2023-conv" or "azure2023-code".

    Returns `arrival` (seconds, from 0, in order), `prompt_tokens` and `response_tokens`, and `true_long`,
    `predicted_long`, `predicted_tokens` and `priority` if the log has them. Failed requests are dropped, with
    a warning.

    `columns` maps those names to the log's own. `time_unit` ("s", "ms", "us" or "ns"), `day_first` and
    `decimal` ("." or ",") settle what the format does not. `rate`, in requests a second, stretches or
    compresses the times, or gives Poisson arrivals to a log without any. `hash_ids=True` adds that column,
    with an array of block ids for each request, if the log has it. Raises `TraceError`.
    """
    if rate is not None and (isinstance(rate, bool | str) or not 1e-6 <= rate <= 1e9):
        raise TraceError(f"rate must be a positive number of requests a second, not {rate!r}")
    trace = with_arrivals(
        read_trace(source, Options(columns, time_unit, day_first, decimal), hashes=hash_ids), rate is not None
    )
    if rate is not None:
        trace.columns["arrival"] = at_rate(trace.columns["arrival"], rate)
    if trace.notes:
        warnings.warn(f"{trace.name}: {'; '.join(trace.notes)}", stacklevel=2)
    frame = pd.DataFrame(trace.columns, copy=False)
    if trace.hashes is not None:
        frame["hash_ids"] = trace.hashes.as_lists().to_pandas()
    return frame


def with_arrivals(trace: Trace, has_rate: bool) -> Trace:
    """A log of lengths alone gets Poisson arrivals, the same each time, for the rate to stretch."""
    if "arrival" in trace.columns:
        return trace
    if not has_rate:
        if trace.format == NO_START_TIMES:
            raise TraceError(
                f"{trace.name}: it is detailed, but has no start times; give a rate in requests a second"
            )
        raise OptionNeededError(
            f"{trace.name}: it has lengths but no known time column; give a rate in requests a "
            "second, or name "
            "the column with columns={'arrival': ...}"
        )
    arrival = np.cumsum(side_stream(0, "arrivals").exponential(size=len(trace.columns["prompt_tokens"])))
    return trace._replace(columns={"arrival": arrival - arrival[0], **trace.columns})


def at_rate(arrival: np.ndarray, rate: float) -> np.ndarray:
    """Times from 0, stretched or compressed so that requests / span is `rate`."""
    if len(arrival) == 1:
        return arrival
    if arrival[-1] == 0:
        raise TraceError(
            f"these {len(arrival):,} requests all arrive at once, so no stretch gives them a rate; remove "
            "the rate, or take more requests"
        )
    return arrival * (len(arrival) / rate / arrival[-1])
