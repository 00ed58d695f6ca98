"""How far a set of coefficients is from the measured logs."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from qba_gym._checks import InputError
from qba_gym.scenario import Engine
from qba_gym.sizing.estimating import Machine, timing_of
from qba_gym.sizing.logs import LATENCY, TPOT, TTFT, Log
from qba_gym.sizing.replay import Replay, engine_of

_STRETCHES, _GROUPS, _SMALLEST_GROUP = 10, 4, 3
_TINY = 1e-9
_OUTLIER = 0.2  # a residual beyond this counts in proportion, and not by its square
# The usual time_per_pair over time_per_token, and the factor by which it may differ, by whether the model is
# known.
_PAIR_RATIO, _PAIR_DOUBT = 1 / 25_000, {False: 4.0, True: 2.0}
_LONG_PROMPT = 8000  # from here on attention is a seventh of a prompt's time


class Premises(NamedTuple):
    """What a fit takes as given. The `known` coefficients keep their values in `engine`."""

    engine: Engine
    known: Collection[str]
    shared_prefix: int
    machine: Machine | None


class Problem:
    """A *point* holds each coefficient in `names` as a share of its plausible range.

    The knee's range ends where the tokens under it would take all of `base_time`. That of `time_per_pair`
    follows `time_per_token`, to which it is tied unless `frees_pairs` is set or the prompts can tell them
    apart.
    """

    def __init__(self, premises: Premises, logs: Sequence[Log], frees_pairs: bool = False) -> None:
        engine, known, shared_prefix, machine = self.premises = premises
        self.floors = machine.floors if machine else {}
        usual = timing_of(machine) if machine else {"time_per_pair": _PAIR_RATIO, "time_per_token": 1.0}
        self._pair_ratio, doubt = usual["time_per_pair"] / usual["time_per_token"], _PAIR_DOUBT[bool(machine)]
        bounds = _plausible_bounds(premises, logs, self.floors) | (
            {"knee_tokens": (0, 1)} if engine.timing == "knee" else {}
        )
        if frees_pairs or _show_attention(logs):
            bounds["time_per_pair"] = -math.log(doubt), math.log(doubt)
        self.names = [name for name in bounds if name not in known]
        if not self.names:
            raise InputError("engine sets every coefficient, which leaves nothing to fit; remove some")
        self._low, self._high = np.array([bounds[name] for name in self.names], float).T
        self.replays = [Replay(engine, log, shared_prefix) for log in logs]
        self._groups = [_Groups(log) for log in logs]
        # Every log counts the same, whatever its length.
        self._weights = np.concatenate([np.full(groups.count, groups.count**-0.5) for groups in self._groups])
        self._weights /= np.sqrt(np.mean(self._weights**2))

    def coefficients(self, point: np.ndarray) -> dict[str, float]:
        engine = self.premises.engine
        values = dict(zip(self.names, (self._low + point * (self._high - self._low)).tolist(), strict=True))
        base, per_token = (
            values.get(name, getattr(engine, name)) for name in ("base_time", "time_per_token")
        )
        if "time_per_pair" not in self.premises.known:
            values["time_per_pair"] = per_token * self._pair_ratio * math.exp(values.get("time_per_pair", 0))
        if "knee_tokens" in values:
            values["knee_tokens"] *= min(base / (per_token + _TINY), 1e6)
        return values

    def point_like(self, other: "Problem", point: np.ndarray) -> np.ndarray:
        """For a problem on the same logs. What that one lacks is put in the middle of its range."""
        shares = dict(zip(other.names, point, strict=True))
        return np.array([shares.get(name, 0.5) for name in self.names])

    def misfit(self, point: np.ndarray) -> float:
        """About the typical relative error of a time."""
        return math.sqrt(np.mean(2 * _OUTLIER**2 * (np.hypot(1, self.residuals(point) / _OUTLIER) - 1)))

    def residuals(self, point: np.ndarray) -> np.ndarray:
        """The log of simulated over measured, for each group and time."""
        coefficients, pairs = self.coefficients(point), zip(self.replays, self._groups, strict=True)
        ratios = [groups.ratios(replay.times(coefficients)) for replay, groups in pairs]
        return np.log(np.concatenate(ratios) + _TINY) * self._weights

    def work(self) -> int:
        """Roughly the nanoseconds that `residuals` takes."""
        self.residuals(np.full(len(self.names), 0.3))
        return sum(
            int(60_000 + 30 * replay.totals.batches + 3000 * len(replay.requests)) for replay in self.replays
        )


class _Groups:
    """A log's requests, cut into stretches, and those into the groups whose mean times are compared."""

    def __init__(self, log: Log) -> None:
        rows = np.arange(log.cold, log.length)
        count = np.clip(len(rows) // max(log.clients or 0, _SMALLEST_GROUP), 1, _STRETCHES)
        stretches = np.array_split(rows, count)
        groups = [group for stretch in stretches for group in _split(log, stretch)]
        self._rows = np.concatenate(groups)
        self._sizes = np.array([len(group) for group in groups])
        self._measured = self._means(log.times)
        # Added to both sides, so that the few requests that met an empty server do not outweigh the rest.
        self._cushion = np.repeat(log.times[:, rows].mean(axis=1), len(groups))
        self._is_timed = self._measured > 0
        self.count = int(self._is_timed.sum())

    def ratios(self, simulated: np.ndarray) -> np.ndarray:
        ratios = (self._means(simulated) + self._cushion)[self._is_timed]
        return (ratios / (self._measured + self._cushion)[self._is_timed]) ** 2

    def _means(self, times: np.ndarray) -> np.ndarray:
        starts = self._sizes.cumsum() - self._sizes
        return (np.add.reduceat(times[:, self._rows], starts, axis=1) / self._sizes).ravel()


def _split(log: Log, stretch: np.ndarray) -> list[np.ndarray]:
    """Which of a closed loop's requests catches which batch is luck, so they are grouped by length."""
    if not log.clients:
        return list(stretch[:, None])
    prompts = log.requests.prompt_tokens[stretch]
    most = _GROUPS if prompts.max() > 1.5 * prompts.min() else 1
    parts = np.clip(len(stretch) // _SMALLEST_GROUP, 1, most)
    return np.array_split(stretch[prompts.argsort(kind="stable")], parts)


def _plausible_bounds(
    premises: Premises, logs: Sequence[Log], floors: dict[str, float]
) -> dict[str, tuple[float, float]]:
    """The logs give ceilings, so that nothing is specific to one GPU, and a specification gives floors."""
    ceilings = [_ceilings(engine_of(premises.engine, log), log, premises.shared_prefix) for log in logs]
    step, first_token, per_token, per_kv_token = np.min(ceilings, axis=0)
    bounds = {
        "base_time": (floors.get("base_time", step / 100), 1.3 * step),
        "time_per_token": (floors.get("time_per_token", 0), 3 * per_token),
        "time_per_kv_token": (floors.get("time_per_kv_token", 0), 1.3 * per_kv_token),
        "request_overhead": (0, first_token),
    }
    for name, (floor, ceiling) in bounds.items():
        if floor > ceiling and name not in premises.known:
            raise InputError(
                f"these logs are faster than that GPU can run that model in 16 bits, by their {name}; check "
                "gpu, gpus, model and shared_prefix, or leave out the gpu and model"
            )
    return bounds | ({"lone_token_time": (0, 0.7 * step)} if any(map(_has_lone_requests, logs)) else {})


def _show_attention(logs: Sequence[Log]) -> bool:
    short, long = np.quantile(
        np.concatenate([log.requests.prompt_tokens[: log.length] for log in logs]), [0.1, 0.95]
    )
    return bool(long >= max(_LONG_PROMPT, 3 * short))


def _has_lone_requests(log: Log) -> bool:
    """Whether fewer than two were in flight, on average."""
    latency = log.times[LATENCY]
    return bool(latency.sum() < 2 * (log.requests.arrival[: log.length] + latency).max())


def _ceilings(engine: Engine, log: Log, shared_prefix: int) -> tuple[float, float, float, float]:
    """The most that this log allows for a step, a first token, a prompt token and a token of KV."""
    prompt, response = log.requests.prompt_tokens[: log.length], log.requests.response_tokens[: log.length]
    ttft, latency = log.times[TTFT], log.times[LATENCY]
    gaps = log.times[TPOT][log.times[TPOT] > 0]
    step = float(np.median(gaps)) if len(gaps) else float(ttft.min())
    held = (prompt + response / 2) * (latency - ttft)
    kv_in_use = max(held.sum() / (log.requests.arrival[: log.length] + latency).max(), np.median(prompt))
    per_token = float(
        np.quantile((ttft / np.maximum(prompt - shared_prefix, 1))[prompt >= np.median(prompt)], 0.02)
    )
    return step, float(np.quantile(ttft, 0.02)), per_token, step / min(kv_in_use, engine.kv_capacity)
