"""Fitting the engine to measured vLLM runs."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from qba_gym._checks import InputError, real_number, whole_number
from qba_gym._files import PathLike
from qba_gym.scenario import Engine, Scenario, given_settings, resolve
from qba_gym.scenario.engine import Hardware
from qba_gym.scenario.timing import Fit
from qba_gym.sizing.estimating import machine_of
from qba_gym.sizing.fitting import Premises, Solution, alternatives_to, solve
from qba_gym.sizing.logs import Log, check_count, check_one_model, read_logs, with_settings
from qba_gym.sizing.replay import AMPLE_CACHE, Replay, Replayed, draw, engine_of, score
from qba_gym.traffic.traces.collecting import Options

_MIN_FITTED, _MAX_FITTED = 10, 2000
_BY_LOG = ("token_budget", "max_running", "kv_capacity", "concurrency")
_FOUND = ("server", "token_budget", "max_running", "kv_capacity", "timing", "base_time", "time_per_token")
_USUAL_KV = 100_000  # tokens, which a busy server's batch may attend to even if its logs' did not
_POOR_FIT = {"mean_ttft": 0.2, "mean_tpot": 0.1, "mean_latency": 0.1}


@dataclass(frozen=True)
class Calibration:
    """`measured` and `simulated` hold the mean and P99 of TTFT, TPOT and latency, as `p99_ttft`, for the
    requests left out of the fit, or for all if none were. `errors` is simulated / measured − 1.

    `intervals` holds each coefficient's range over all the fits that explain the logs about as well.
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
        """What was fitted or given, with the defaults for the rest. `.save(path)` writes it."""
        usual = Engine(server=self.engine.server)
        found = {key: value for key, value in self.engine if key in _FOUND or value != getattr(usual, key)}
        return resolve(
            engine=found, workload={"shared_prefix": self._shared_prefix} if self._shared_prefix else {}
        )

    def check(
        self,
        log: Any,
        *,
        concurrency: int | None = None,
        token_budget: int | None = None,
        max_running: int | None = None,
        kv_capacity: int | None = None,
    ) -> dict[str, float]:
        """The errors on another log of the same server, whose limits are by default those of `engine`."""
        settings = dict(zip(_BY_LOG, (token_budget, max_running, kv_capacity, concurrency), strict=True))
        return score([*map(self._replay_of, with_settings([read_logs(log, self._options)], settings))]).errors

    def plot(self) -> Figure:
        """Measured against simulated times, request by request."""
        return draw(self._replays)

    def _replay_of(self, log: Log) -> Replayed:
        fitted = next((each.fitted for each in self._replays if np.array_equal(each.log.times, log.times)), 0)
        if fitted:
            warnings.warn(
                f"{log.name} was fitted, so it is no check of the fit; give another log", stacklevel=3
            )
        return _replayed(self.engine, log, self._shared_prefix, fitted)


def calibrate(
    log: Any,
    *,
    token_budget: int | Sequence[int] | None = None,
    max_running: int | Sequence[int] | None = None,
    kv_capacity: int | Sequence[int] | None = None,
    base_time: float | None = None,
    holdout: float | None = None,
    concurrency: int | Sequence[int | None] | None = None,
    shared_prefix: int | None = None,
    gpu: str | Mapping[str, float] | None = None,
    model: PathLike | Mapping[str, Any] | None = None,
    gpus: int = 1,
    kv_dtype: str = "auto",
    engine: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    time_unit: str | None = None,
    day_first: bool | None = None,
    decimal: str | None = None,
) -> Calibration:
    """Fit vLLM's server to a log (a file or DataFrame), or a list of them, of runs under FCFS from idle.

    The three limits are the server's own, each as one value or as one for each log; the result has the first
    log's. A recording of the plug-in has them all. Otherwise `max_running` is 256, and without `kv_capacity`,
    memory never binds. `concurrency` is each log's closed-loop clients, or 0 for an open loop; by default the
    log shows it. `shared_prefix` is the tokens with which all prompts began.

    With `gpu`, `model`, `gpus` and `kv_dtype`, as for `estimate`, no time is fitted below what the hardware
    can do. `expert_time` is fitted for a mixture of experts, or if `engine` gives an `expert_share`. What
    `engine` sets is not fitted, and nor is `base_time`, if you have measured it as a lone request's time per
    output token. The last `holdout` share of each log is left out of the fit, and gives the errors. By
    default that is half of a single log, and none of several. Each file of a folder, and each run in a file,
    is a log. If a log has several models' requests, choose one in its path, as in "log.json#name".

    Up to 40 logs are fitted, on at most 2,000 of their requests, and files whose spans refer to each other
    are one log. Slow first requests on a cold server are left out. Async scheduling and a shared first block,
    which logs do not record, are both tried. `lone_token_time` is fitted only if some log has a single
    client, and `time_per_pair` only if some prompts are long. `engine={"timing": "knee"}` fits the paper's
    formula. Of equally good fits, it takes the nearest to the hardware's peak, or for a mixture to the
    estimate.

    It warns if a log's mean TTFT is off by over 20% or another mean by over 10%, and if a coefficient could
    be off by half. The scenario warns when a simulation goes more than twice outside the logs' range.
    """
    sources = log if isinstance(log, list | tuple) else [log]
    options = Options(columns, time_unit, day_first, decimal)
    premises = premises_of(
        given_settings("engine", engine), base_time, shared_prefix, gpu, model, gpus, kv_dtype
    )
    settings = dict(zip(_BY_LOG, (token_budget, max_running, kv_capacity, concurrency), strict=True))
    check_count(len(sources))
    logs = with_settings([read_logs(each, options) for each in sources], settings)
    return fit_logs(logs, premises, holdout, options)


def premises_of(
    known: Mapping[str, Any],
    base_time: float | None,
    shared_prefix: int | None,
    gpu: Any,
    model: Any,
    gpus: int,
    kv_dtype: Any,
) -> Premises:
    """Its engine still lacks the logs' limits."""
    if fixed := {"server", "fit", *_BY_LOG} & {*known}:
        raise InputError(f"calibrate sets {min(fixed)} itself or by its own argument; remove it from engine")
    if base_time is not None:
        known = {"lone_token_time": 0.0, **known, "base_time": base_time}
    if "knee_tokens" in known or known.get("timing") == "knee":
        known = {"timing": "knee", "time_per_pair": 0.0, **known}
    machine = None if gpu is None and model is None else machine_of(gpu, model, gpus, kv_dtype)
    if machine or gpus != 1 or kv_dtype != "auto":
        known = {"hardware": machine.hardware if machine else Hardware(gpus=gpus, kv_dtype=kv_dtype), **known}
    if machine and machine.expert_share:
        known = {"expert_share": machine.expert_share, **known}
    engine = Engine(**{"server": "vllm", "timing": "roofline", "kv_capacity": AMPLE_CACHE, **known})
    if shared_prefix is None:
        return Premises(engine, {*known}, 0, machine)
    if whole_number("shared_prefix", shared_prefix, 0, 10**9) and not engine.prefix_caching:
        raise InputError("shared_prefix has no effect without prefix caching; remove one of the two")
    return Premises(engine, {*known, "shared_prefix"}, int(shared_prefix), machine)


def fit_logs(logs: Sequence[Log], premises: Premises, holdout: float | None, options: Options) -> Calibration:
    check_count(len(logs))
    check_one_model(logs)
    holdout = real_number("holdout", 0.5 * (len(logs) == 1) if holdout is None else holdout, 0, 0.95)
    if unknown := [log.name for log in logs if "token_budget" not in log.limits]:
        raise InputError(
            f"{unknown[0]} does not say its server's token_budget; give it (--token-budget), as vLLM's "
            "--max-num-batched-tokens"
        )
    logs = [log._replace(limits={"max_running": 256, **log.limits}) for log in logs]
    premises = premises._replace(engine=engine_of(premises.engine, logs[0]))
    splits = [_split(log, holdout) for log in logs]
    for whole in logs:
        Replay(premises.engine, whole)  # refuses limits that some request cannot fit in

    most = _MAX_FITTED // max(len(logs), 2)
    solution = solve(premises, [log.first(min(split, most)) for log, split in zip(logs, splits, strict=True)])
    shared, covered = solution.problem.premises.shared_prefix, _covered_by(solution)
    replays = [
        _replayed(solution.engine, log, shared, split) for log, split in zip(logs, splits, strict=True)
    ]
    kv_tokens = min(premises.engine.kv_capacity, max(covered["kv_tokens"], _USUAL_KV))
    others = alternatives_to(solution, kv_tokens)
    fit = Fit(
        **covered,
        kv_capacity_is_assumed="kv_capacity" not in logs[0].limits,
        is_poor=any(map(_large_errors, replays)),
        undetermined=others.undetermined,
        rivals=others.extremes,
    )
    _warn_of_doubts(others.undetermined, replays, premises)
    fitted = solution.engine.model_copy(update={"fit": fit})
    return Calibration(fitted, *score(replays), others.intervals, replays, options, shared)


def replays_of(fit: Calibration, unfitted: Sequence[Log]) -> list[Replayed]:
    """Those of the fitted logs, and then of these."""
    return [*fit._replays, *map(fit._replay_of, unfitted)]


def _replayed(engine: Engine, log: Log, shared_prefix: int, fitted: int) -> Replayed:
    simulated = Replay(engine, log, shared_prefix).times()
    return Replayed(log.warmed(simulated), simulated, fitted)


def _split(log: Log, holdout: float) -> int:
    split = log.length - round(log.length * holdout)
    if (streamed := int(log.is_streamed[:split].sum())) < _MIN_FITTED:
        kind = "streamed requests" if streamed < split else "requests"
        raise InputError(
            f"{log.name} leaves {streamed} {kind} to fit, and at least {_MIN_FITTED} are needed; "
            "use a longer log or a lower holdout"
        )
    return split


def _covered_by(solution: Solution) -> dict[str, Any]:
    solution.problem.residuals(solution.point)  # leaves each replay as the fitted engine runs it
    sizes, prompts = [], []
    for log, replay in zip(solution.logs, solution.problem.replays, strict=True):
        ran, own = replay.requests, replay.requests[log.cold : log.length]
        midway = (own["first_token"] + own["finish"]) / 2
        begun = np.searchsorted(np.sort(ran["start"]), midway, "right")
        running = begun - np.searchsorted(np.sort(ran["finish"]), midway)
        sizes += np.quantile(running, [0.1, 1]).round().tolist()
        prompts += [int(own["prompt"].min()), int(own["prompt"].max())]
    *smaller, largest = sorted({log.limits["token_budget"] for log in solution.logs})
    return {
        "batch_size": (max(min(sizes), 1), max(*sizes, 1)),
        "prompt_tokens": (min(prompts), max(prompts)),
        "kv_tokens": max(replay.totals.kv_peak for replay in solution.problem.replays),
        "token_budget": largest,
        "smaller_budgets": tuple(smaller),
    }


def _large_errors(replay: Replayed) -> list[str]:
    errors = score([replay]).errors
    large = (name for name, limit in _POOR_FIT.items() if abs(errors.get(name, 0)) > limit)
    return [f"{name} is off by {errors[name]:+.0%}" for name in large]


def _warn_of_doubts(undetermined: Sequence[str], replays: Sequence[Replayed], premises: Premises) -> None:
    if undetermined:
        logs = "this log" if len(replays) == 1 else "these logs"
        warnings.warn(
            f"{logs} cannot determine {', '.join(undetermined)}, so trust the fit only near the logged load; "
            "add logs with one client and with many, with varied lengths and at two token "
            f"budgets{'' if premises.machine else ', and give the gpu and model'}",
            stacklevel=4,
        )
    for replay in replays:
        if poor := _large_errors(replay):
            warnings.warn(
                f"the fit is poor on {replay.log.name}: {poor[0]}. Check "
                "token_budget, max_running and kv_capacity, that the log holds all the requests of one "
                "replica, and whether its prompts began with a shared prefix, which shared_prefix gives",
                stacklevel=4,
            )
