"""A log beside its replay on the exact vLLM server: the errors, and the picture."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from qba_gym._checks import InputError
from qba_gym.baselines import FCFS
from qba_gym.baselines.running import loaded
from qba_gym.engine.requests import ONE_SHARED_PREFIX
from qba_gym.engine.simulator import Totals
from qba_gym.experiments.plots import STYLES, literal, new_figure
from qba_gym.scenario import Engine, Scenario, Workload, limits_of
from qba_gym.sizing.logs import TIMES, TPOT, Log, times_of

AMPLE_CACHE = 4_000_000  # tokens, for a server whose cache was not recorded
_LABELS = ("Time to first token (s)", "Time per output token (s)", "Latency (s)")  # of TIMES


def engine_of(engine: Engine, log: Log) -> Engine:
    """With the limits of that run."""
    settings: dict[str, Any] = {**dict(engine), **log.limits}
    return Engine(**settings | {"max_running": min(settings["max_running"], settings["token_budget"])})


class Replay:
    """One simulation's memory, which is run again for each set of coefficients."""

    def __init__(self, engine: Engine, log: Log, shared_prefix: int = 0) -> None:
        engine, requests = engine_of(engine, log), log.requests
        shared_prefix *= requests.prefix_tokens is None  # a recording knows better
        has_prefixes = shared_prefix or requests.prefix_tokens is not None
        if engine.kv_capacity >= AMPLE_CACHE and not has_prefixes:  # nothing could be found in it
            engine = engine.model_copy(update={"prefix_caching": False})
        longest = int((requests.prompt_tokens + requests.response_tokens).max())
        if (most := limits_of(engine).longest_request) and longest > most:
            limit = "max_model_len" if engine.max_model_len else "kv_capacity"
            raise InputError(
                f"{log.name} has a request of {longest:,} tokens, which can never fit in "
                f"{most:,}; give the {limit} that the server logged"
            )
        if log.clients:  # the engine sets the later ones as clients become free
            requests = requests._replace(arrival=np.zeros(len(requests.arrival)))
        if shared_prefix:
            tokens = np.minimum(requests.prompt_tokens, shared_prefix)
            requests = requests._replace(prefix_tokens=tokens, prefixes=ONE_SHARED_PREFIX)
        self._requests = requests
        scenario = Scenario(engine=engine, workload=Workload(concurrency=log.clients))
        self._simulator = loaded(FCFS(), scenario, requests)

    def times(self, coefficients: Mapping[str, float] = {}) -> np.ndarray:
        """A row for each of TIMES. The coefficients replace the engine's from now on."""
        self._simulator.retime(coefficients)
        self._simulator.load(0, self._requests)
        self._simulator.run(0)
        ran = self.requests
        return times_of(ran["arrival"], ran["first_token"], ran["finish"], ran["response"])

    @property
    def requests(self) -> np.ndarray:
        return self._simulator.requests(0)

    @property
    def totals(self) -> Totals:
        return self._simulator.totals(0)


class Replayed(NamedTuple):
    log: Log
    simulated: np.ndarray
    fitted: int  # its first requests

    @property
    def role(self) -> str:
        return {0: "unseen log", self.log.length: "fitted log"}.get(self.fitted, "left-out part")

    @property
    def first_scored(self) -> int:
        """Those left out of the fit are scored if there are any, and a cold start never is."""
        return max(self.fitted % self.log.length, self.log.cold)


class Scores(NamedTuple):
    errors: dict[str, float]
    measured: dict[str, float]
    simulated: dict[str, float]


def score(replays: Sequence[Replayed]) -> Scores:
    """The mean and P99 of each time, over the scored requests of all these logs."""
    measured = np.hstack([replay.log.times[:, replay.first_scored :] for replay in replays])
    simulated = np.hstack([replay.simulated[:, replay.first_scored :] for replay in replays])
    has_gaps = simulated[TPOT] > 0
    simulated = np.where(np.isnan(measured), np.nan, simulated)
    figures = _figures(measured, has_gaps), _figures(simulated, has_gaps)
    errors = {name: figures[1][name] / value - 1 for name, value in figures[0].items() if value > 0}
    return Scores(errors, *figures)


def _figures(times: np.ndarray, has_gaps: np.ndarray) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name, values in zip(TIMES, times, strict=True):
        if len(values := values[~np.isnan(values) & (has_gaps | (name != "tpot"))]):
            figures |= {f"mean_{name}": float(values.mean()), f"p99_{name}": float(np.quantile(values, 0.99))}
    return figures


def draw(replays: Sequence[Replayed]) -> Figure:
    """A row for each log. The scales are logarithmic, so that an error looks the same at any load."""
    figure, axes = new_figure(len(TIMES), len(replays), height=3.1 if len(replays) == 1 else 2.3)
    for row, replay in enumerate(replays):
        log, own_axes = replay.log, axes[row * len(TIMES) :]
        clients = f", {log.clients} client{'s' * (log.clients > 1)}" if log.clients else ""
        own_axes[0].set_title(literal(PurePath(log.name).name[-40:]) + clients, loc="left", fontsize="medium")
        for time, axis in enumerate(own_axes[: len(TIMES)]):
            _draw_time(axis, replay, time)
            axis.set(ylabel=_LABELS[time], xlabel="Request, in arrival order" * (replay is replays[-1]))
    legend = {each.get_label(): each for axis in axes for each in axis.get_legend_handles_labels()[0]}
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False, markerscale=2)
    return figure


def _draw_time(axis: Axes, replay: Replayed, time: int) -> None:
    log = replay.log
    hollow: dict[str, Any] = {"markersize": 3, "fillstyle": "none", "markeredgewidth": 0.5}
    measured, simulated = (
        np.where(each > 0, each, np.nan) for each in (log.times[time], replay.simulated[time])
    )
    axis.plot(measured, "o", color=STYLES["FCFS"].color, label="measured", **hollow)
    axis.plot(simulated, ".", color=STYLES["PSF"].color, markersize=2.5, label="simulated")
    for first, end in ((0, log.cold), (max(replay.fitted, log.cold), log.length)):
        if first < end:
            axis.axvspan(first - 0.5, end - 0.5, color="0.5", alpha=0.13, lw=0, label="left out of the fit")
    if not np.isnan(measured).all():
        axis.set_yscale("log")
        low, high = axis.get_ylim()
        axis.set_ylim(low / 1.3, high * 1.3)
        axis.yaxis.set_major_formatter(_PlainLog())
        axis.yaxis.set_minor_formatter(_PlainLog(minor_thresholds=(1.5, 0.6)))


class _PlainLog(LogFormatter):
    """Writes 0.02, and not 2e−02."""

    def __call__(self, value: float, position: int | None = None) -> str:
        return f"{value:g}" if super().__call__(value, position) else ""
