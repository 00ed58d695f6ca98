"""Fitting the engine to a measured vLLM run."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from qba_gym._checks import real_number
from qba_gym._errors import InputError
from qba_gym.calibration.fitting import TIMES, Problem, replay, times_of
from qba_gym.evaluation.plots import STYLES, new_figure
from qba_gym.scenario import Engine, Scenario, resolve
from qba_gym.workloads.requests import Requests
from qba_gym.workloads.traces.reading import Options, Trace, read_trace
from qba_gym.workloads.traces.timings import as_measured

_MIN_FITTED, _MAX_FITTED = 10, 1000
_UNLIMITED_KV = 10**12
_POOR_FIT = 0.05
_LABELS = {"ttft": "Time to first token (s)", "tpot": "Time per output token (s)", "latency": "Latency (s)"}


@dataclass(frozen=True)
class Calibration:
    """`measured` and `simulated` hold the mean and P99 of TTFT, TPOT and latency, as `p99_ttft`, for the
    requests left out of the fit. `errors` is simulated / measured − 1."""

    engine: Engine
    errors: dict[str, float]
    measured: dict[str, float]
    simulated: dict[str, float]
    _times: tuple[np.ndarray, np.ndarray] = field(repr=False, compare=False)
    _first_held_out: int = field(repr=False)

    @property
    def scenario(self) -> Scenario:
        """The fitted engine, with no clipping of lengths. `.save(path)` writes it."""
        return resolve(engine=dict(self.engine), workload={"max_tokens": None})

    def plot(self) -> Figure:
        """Measured against simulated times, request by request."""
        figure, axes = new_figure(3)
        for axis, name, measured, simulated in zip(axes, TIMES, *self._times, strict=True):
            axis.plot(
                measured,
                "o",
                color=STYLES["FCFS"].color,
                markersize=3,
                fillstyle="none",
                markeredgewidth=0.5,
                label="measured",
            )
            axis.plot(simulated, ".", color=STYLES["PSF"].color, markersize=2.5, label="simulated")
            if self._first_held_out:
                axis.axvspan(
                    self._first_held_out,
                    len(measured),
                    color="0.5",
                    alpha=0.13,
                    linewidth=0,
                    label="left out of the fit",
                )
            axis.set(xlabel="Request, in arrival order", ylabel=_LABELS[name], ylim=0)
        figure.legend(
            *axes[0].get_legend_handles_labels(),
            loc="outside upper center",
            ncols=3,
            frameon=False,
            markerscale=2,
        )
        return figure


def calibrate(
    log: Any,
    *,
    token_budget: int,
    max_running: int,
    kv_capacity: int | None = None,
    base_time: float | None = None,
    holdout: float = 0.5,
    columns: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    day_first: bool | None = None,
    decimal: str | None = None,
) -> Calibration:
    """Fit the batch-time model to a log (a file or DataFrame) of a vLLM server that ran FCFS from idle.

    The limits are the server's own; without `kv_capacity`, memory never binds. `base_time`, if you have
    measured it as a lone request's time per output token, is not fitted. The last `holdout` share of the
    requests is left out of the fit, and gives the errors; with 0, they are errors on the fitted requests.
    """
    real_number("holdout", holdout, 0, 0.95)
    known: dict[str, Any] = {} if base_time is None else {"base_time": base_time}
    limits: dict[str, Any] = {
        "token_budget": token_budget,
        "max_running": max_running,
        "kv_capacity": _UNLIMITED_KV if kv_capacity is None else kv_capacity,
    }
    engine = Engine(**limits, **known, decode_block=1, kv_safety=1.0, kv_overflow="preempt")
    trace = as_measured(read_trace(log, Options(columns, time_unit, day_first, decimal), timings=True))
    requests, measured = _measurements(trace)
    if trace.notes:
        warnings.warn(f"{trace.name}: {'; '.join(trace.notes)}", stacklevel=2)
    count = len(requests.arrival)
    split = count - round(count * holdout)
    if split < _MIN_FITTED:
        raise InputError(
            f"{trace.name} leaves {split} requests to fit, and at least {_MIN_FITTED} are needed; "
            "use a longer log or a lower holdout"
        )
    replay(engine, requests)  # refuses limits that some request cannot fit in

    fitted = min(split, _MAX_FITTED)
    overlapping = np.searchsorted(requests.arrival, (requests.arrival + measured[-1])[:fitted].max(), "right")
    problem = Problem(
        engine, _first(requests, min(int(overlapping), 3 * fitted)), measured[:, :fitted], known
    )
    engine = Engine(**dict(problem.solve()))
    simulated, first_held_out = replay(engine, requests)[0], split % count
    figures = [
        _figures(times[:, first_held_out:], requests.response_tokens[first_held_out:])
        for times in (measured, simulated)
    ]
    errors = {name: figures[1][name] / value - 1 for name, value in figures[0].items() if value > 0}

    if loose := problem.undetermined(engine):
        warnings.warn(
            f"this log cannot determine {', '.join(loose)}, so trust the fit only near the logged "
            "load; a log with both light and heavy load, and varied lengths, would pin it down, "
            "and so would a measured base_time",
            stacklevel=2,
        )
    if abs(errors[worst := max(errors, key=lambda name: abs(errors[name]))]) > _POOR_FIT:
        warnings.warn(
            f"the fit is poor: {worst} is off by {errors[worst]:+.0%}. Check token_budget, max_running and "
            "kv_capacity, and that the log holds all the requests of one replica",
            stacklevel=2,
        )
    return Calibration(engine, errors, figures[0], figures[1], (measured, simulated), first_held_out)


def _measurements(trace: Trace) -> tuple[Requests, np.ndarray]:
    columns = trace.columns
    nobody = np.zeros(len(columns["arrival"]), bool)
    requests = Requests(
        0, columns["arrival"], columns["prompt_tokens"], columns["response_tokens"], nobody, nobody, None
    )
    return requests, times_of(requests, columns["first_token"], columns["finish"])


def _first(requests: Requests, count: int) -> Requests:
    columns: list[Any] = [requests.seed, *(column[:count] for column in requests[1:6]), None]
    return Requests(*columns)


def _figures(times: np.ndarray, response_tokens: np.ndarray) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name, values in zip(TIMES, times, strict=True):
        if len(values := values[response_tokens > 1] if name == "tpot" else values):
            figures |= {f"mean_{name}": float(values.mean()), f"p99_{name}": float(np.quantile(values, 0.99))}
    return figures
