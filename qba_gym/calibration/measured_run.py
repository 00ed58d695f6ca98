"""Fitting the engine to measured vLLM runs."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from qba_gym._checks import InputError, real_number, whole_number
from qba_gym.calibration.fitting import Solution, solve
from qba_gym.calibration.logs import Log, each_log, read_log
from qba_gym.calibration.replay import Replay
from qba_gym.calibration.scores import Replayed, draw, score
from qba_gym.calibration.uncertainty import Uncertainty
from qba_gym.scenario import MAX_CACHED_BLOCKS, MAX_KV_TOKENS, Engine, Scenario, given_settings, resolve
from qba_gym.scenario.fit import Fit
from qba_gym.workloads.traces.reading import Options

_MIN_FITTED, _MAX_FITTED, _MAX_LOGS = 10, 2000, 40
_POOR_FIT = {"mean_ttft": 0.2, "mean_tpot": 0.1, "mean_latency": 0.1}


@dataclass(frozen=True)
class Calibration:
    """`measured` and `simulated` hold the mean and P99 of TTFT, TPOT and latency, as `p99_ttft`, for the
    requests left out of the fit, or for all if none were. `errors` is simulated / measured − 1.

    `intervals` holds each fitted coefficient's 95% interval.
    """

    engine: Engine
    errors: dict[str, float]
    measured: dict[str, float]
    simulated: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    _replays: list[Replayed] = field(repr=False, compare=False)
    _options: Options = field(repr=False)
    _shared_prefix: int = field(repr=False)

    @property
    def scenario(self) -> Scenario:
        """The fitted engine, with no clipping of lengths. `.save(path)` writes it."""
        workload = {"max_tokens": None, "shared_prefix": self._shared_prefix}
        return resolve(engine=dict(self.engine), workload=workload)

    def check(self, log: Any, *, concurrency: int | None = None) -> dict[str, float]:
        """The errors on another log of the same server, which is read as the fitted ones were."""
        return score([self._replay_of(read_log(log, self._options, concurrency))]).errors

    def plot(self) -> Figure:
        """Measured against simulated times, request by request."""
        return draw(self._replays)

    def _replay_of(self, log: Log) -> Replayed:
        return _replayed(self.engine, log, self._shared_prefix, 0)


def calibrate(
    log: Any,
    *,
    token_budget: int,
    max_running: int,
    kv_capacity: int | None = None,
    base_time: float | None = None,
    holdout: float | None = None,
    concurrency: int | Sequence[int | None] | None = None,
    engine: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    day_first: bool | None = None,
    decimal: str | None = None,
) -> Calibration:
    """Fit vLLM's server to a log (a file or DataFrame), or a list of them, of runs under FCFS from idle.

    The limits are the server's own; without `kv_capacity`, memory never binds. What `engine` sets is not
    fitted, and nor is `base_time`, if you have measured it as a lone request's time per output token.
    `concurrency` is each log's closed-loop clients, or 0 for an open loop; by default the log shows it.
    The last `holdout` share of each log is left out of the fit, and gives the errors. By default that is half
    of a single log, and none of several. Each file of a folder or glob is a log of its own.
    """
    sources = each_log(log if isinstance(log, list | tuple) else [log])
    if not 0 < len(sources) <= _MAX_LOGS:
        raise InputError(f"give from 1 to {_MAX_LOGS} logs, not {len(sources):,}")
    clients = list(concurrency) if isinstance(concurrency, list | tuple) else [concurrency] * len(sources)
    if len(clients) != len(sources):
        raise InputError(
            f"concurrency has {len(clients)} values for {len(sources)} log(s); give one for each"
        )
    holdout = real_number("holdout", 0.5 * (len(sources) == 1) if holdout is None else holdout, 0, 0.95)
    known = dict(given_settings("engine", engine))
    if base_time is not None:
        known = {"lone_token_time": 0.0} | known | {"base_time": base_time}
    server = _server(token_budget, max_running, kv_capacity, known)
    options = Options(columns, time_unit, day_first, decimal)
    logs = [read_log(source, options, count) for source, count in zip(sources, clients, strict=True)]  # type: ignore[arg-type]
    splits = [_split(log, holdout) for log in logs]
    for whole in logs:
        Replay(server, whole)  # refuses limits that some request cannot fit in

    most = _MAX_FITTED // max(len(logs), 2)
    solution = solve(
        server, [log.first(min(split, most)) for log, split in zip(logs, splits, strict=True)], known
    )
    uncertainty = Uncertainty(solution.problem, solution.point, may_move=all(log.clients for log in logs))
    solution = solution._replace(point=uncertainty.point)
    shared = solution.problem.shared_prefix
    replays = [
        _replayed(solution.engine, log, shared, split) for log, split in zip(logs, splits, strict=True)
    ]
    doubts = {"kv_capacity_is_assumed": kv_capacity is None, "is_poor": any(map(_large_errors, replays))}
    fitted = solution.engine.model_copy(update={"fit": _record(solution, uncertainty, doubts)})
    _warn_of_doubts(uncertainty.undetermined(), replays)
    return Calibration(fitted, *score(replays), uncertainty.intervals(), replays, options, shared)


def replays_of(fit: Calibration, unfitted: Sequence[Log]) -> list[Replayed]:
    """Those of the fitted logs, and then of these."""
    return [*fit._replays, *map(fit._replay_of, unfitted)]


def _replayed(engine: Engine, log: Log, shared_prefix: int, fitted: int) -> Replayed:
    simulated = Replay(engine, log, shared_prefix).times()
    return Replayed(log.warmed(simulated), simulated, fitted)


def _server(token_budget: int, max_running: int, kv_capacity: int | None, known: Mapping[str, Any]) -> Engine:
    if fixed := {"server", "token_budget", "max_running", "kv_capacity", "fit"} & {*known}:
        raise InputError(f"calibrate sets {min(fixed)} itself or by its own argument; remove it from engine")
    budget = whole_number("token_budget", token_budget, 1, 10**9)
    limits: dict[str, Any] = {
        "server": "vllm",
        "token_budget": budget,
        "max_running": min(whole_number("max_running", max_running, 1, 10**9), budget),
        "kv_capacity": MAX_KV_TOKENS if kv_capacity is None else kv_capacity,
    }
    uncached = Engine(**limits, **{**known, "prefix_caching": False})
    can_cache = uncached.kv_capacity // (uncached.block_size or 1) <= MAX_CACHED_BLOCKS
    return Engine(**limits, **{"prefix_caching": can_cache, **known})


def _split(log: Log, holdout: float) -> int:
    split = log.length - round(log.length * holdout)
    if split < _MIN_FITTED:
        raise InputError(
            f"{log.name} leaves {split} requests to fit, and at least {_MIN_FITTED} are needed; "
            "use a longer log or a lower holdout"
        )
    return split


def _record(solution: Solution, uncertainty: Uncertainty, doubts: Mapping[str, Any]) -> Fit:
    solution.problem.residuals(solution.point)  # leaves each replay as the fitted engine runs it
    sizes, prompts = [], []
    for log, replay in zip(solution.logs, solution.problem.replays, strict=True):
        ran, own = replay.requests, replay.requests[log.cold : log.length]
        midway = (own["first_token"] + own["finish"]) / 2
        begun = np.searchsorted(np.sort(ran["start"]), midway, "right")
        sizes += (
            np.quantile(begun - np.searchsorted(np.sort(ran["finish"]), midway), [0.1, 1]).round().tolist()
        )
        prompts += [int(own["prompt"].min()), int(own["prompt"].max())]
    return Fit(
        batch_size=(min(sizes), max(sizes)),
        prompt_tokens=(min(prompts), max(prompts)),
        kv_tokens=max(replay.totals.kv_peak for replay in solution.problem.replays),
        token_budget=solution.engine.token_budget,
        **doubts,
        undetermined=tuple(uncertainty.undetermined()),
        alternatives={
            name: tuple(float(f"{value:.5g}") for value in values)
            for name, values in uncertainty.alternatives().items()
        },
    )


def _large_errors(replay: Replayed) -> list[str]:
    errors = score([replay]).errors
    large = (name for name, limit in _POOR_FIT.items() if abs(errors.get(name, 0)) > limit)
    return [f"{name} is off by {errors[name]:+.0%}" for name in large]


def _warn_of_doubts(undetermined: Sequence[str], replays: Sequence[Replayed]) -> None:
    if undetermined:
        logs = "this log" if len(replays) == 1 else "these logs"
        warnings.warn(
            f"{logs} cannot determine {', '.join(undetermined)}, "
            "so trust the fit only near the logged load; add logs with one client and with many, and with "
            "varied lengths",
            stacklevel=3,
        )
    for replay in replays:
        if poor := _large_errors(replay):
            warnings.warn(
                f"the fit is poor on {replay.log.name}: {poor[0]}. Check "
                "token_budget, max_running and kv_capacity, and that the log holds all the requests of one "
                "replica",
                stacklevel=3,
            )
