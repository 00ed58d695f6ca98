"""How far a set of coefficients is from the measured logs."""

from collections.abc import Collection, Sequence

import numpy as np

from qba_gym._checks import InputError
from qba_gym.calibration.logs import LATENCY, TIMES, TPOT, TTFT, Log
from qba_gym.calibration.replay import Replay
from qba_gym.scenario import Engine

_MAX_KNEE = 512
_STRETCHES, _GROUPS, _SMALLEST_GROUP = 10, 4, 3
_TINY = 1e-9


class Problem:
    """A *point* holds each coefficient in `names` as a share of its plausible range.

    The `known` coefficients keep their values in `engine`.
    """

    def __init__(
        self, engine: Engine, logs: Sequence[Log], known: Collection[str], shared_prefix: int
    ) -> None:
        bounds = {name: ends for name, ends in _plausible_bounds(engine, logs).items() if name not in known}
        if not bounds:
            raise InputError("engine sets every coefficient, which leaves nothing to fit; remove some")
        self.names = list(bounds)
        self._low, self._high = np.array(list(bounds.values()), float).T
        self.engine, self.shared_prefix = engine, shared_prefix
        self.replays = [Replay(engine, log, shared_prefix) for log in logs]
        self._groups = [_Groups(log) for log in logs]
        stretches = [groups.stretches + index * _STRETCHES for index, groups in enumerate(self._groups)]
        # For each residual, the stretch of a log that it belongs to. Stretches are taken as independent.
        self.stretches = np.concatenate(stretches)
        # Every log counts the same, whatever its length.
        self._weights = np.concatenate([np.full(len(part), len(part) ** -0.5) for part in stretches])
        self._weights /= np.sqrt(np.mean(self._weights**2))

    def coefficients(self, point: np.ndarray) -> dict[str, float]:
        return dict(zip(self.names, (self._low + point * (self._high - self._low)).tolist(), strict=True))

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
        groups = [
            (stretch, group) for stretch, members in enumerate(stretches) for group in _split(log, members)
        ]
        self._rows = np.concatenate([group for _, group in groups])
        self._sizes = np.array([len(group) for _, group in groups])
        self._measured = self._means(log.times)
        # Added to both sides, so that the few requests that met an empty server do not outweigh the rest.
        self._cushion = np.repeat(log.times[:, rows].mean(axis=1), len(groups))
        self._is_timed = self._measured > 0
        self.stretches = np.tile([stretch for stretch, _ in groups], len(TIMES))[self._is_timed]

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


def _plausible_bounds(engine: Engine, logs: Sequence[Log]) -> dict[str, tuple[float, float]]:
    """Limits that follow from the logs themselves, so that nothing is specific to one GPU."""
    step, first_token, per_token, per_kv_token = np.min([_ceilings(engine, log) for log in logs], axis=0)
    knee = min(_MAX_KNEE, engine.token_budget / 2)
    bounds = {
        "base_time": (step / 100, 1.3 * step),
        "time_per_token": (0, 3 * per_token),
        "knee_tokens": (0, knee),
        "time_per_kv_token": (0, 1.3 * per_kv_token),
        "request_overhead": (0, first_token),
    }
    return bounds | ({"lone_token_time": (0, 0.7 * step)} if any(map(_has_lone_requests, logs)) else {})


def _has_lone_requests(log: Log) -> bool:
    """Whether fewer than two were in flight, on average."""
    latency = log.times[LATENCY]
    return bool(latency.sum() < 2 * (log.requests.arrival[: log.length] + latency).max())


def _ceilings(engine: Engine, log: Log) -> tuple[float, float, float, float]:
    """The most that this log allows for a step, a first token, a prompt token and a token of KV."""
    prompt, response = log.requests.prompt_tokens[: log.length], log.requests.response_tokens[: log.length]
    ttft, latency = log.times[TTFT], log.times[LATENCY]
    gaps = log.times[TPOT][log.times[TPOT] > 0]
    step = float(np.median(gaps)) if len(gaps) else float(ttft.min())
    held = (prompt + response / 2) * (latency - ttft)
    kv_in_use = max(held.sum() / (log.requests.arrival[: log.length] + latency).max(), np.median(prompt))
    per_token = float(np.quantile((ttft / prompt)[prompt >= np.median(prompt)], 0.02))
    return step, float(np.quantile(ttft, 0.02)), per_token, step / min(kv_in_use, engine.kv_capacity)
