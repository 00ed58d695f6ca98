"""Changes of pace within an episode, for the arrivals of any traffic."""

import numpy as np

from qba_gym.engine.requests import draw_setting, side_stream
from qba_gym.scenario import Workload


def paced(arrival: np.ndarray, workload: Workload, seed: int) -> np.ndarray:
    """With the workload's drift, and then its schedule. Arrivals that are tied stay so."""
    if drift := draw_setting(workload.drift, seed, "drift"):
        phase = arrival / workload.drift_period + side_stream(seed, "phase").uniform()
        arrival = np.cumsum(np.diff(arrival, prepend=0) * (1 + drift * np.sin(2 * np.pi * phase)))
    return _scheduled(arrival, workload.schedule) if workload.schedule else arrival


def _scheduled(arrival: np.ndarray, schedule: tuple[tuple[float, float], ...]) -> np.ndarray:
    """A second at the multiple m takes m seconds' worth of the arrivals."""
    seconds, multiples = np.array([(0, 1), *schedule], float).T
    taken = np.cumsum(np.append(0, np.diff(seconds) * multiples[:-1]))
    stretch = np.searchsorted(taken, arrival, "right") - 1  # which is never one of no length, or a pause
    return seconds[stretch] + (arrival - taken[stretch]) / multiples[stretch]


def levelled(arrival: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Each of so many equal stretches at its own rate."""
    stretches = np.array_split(np.diff(arrival, prepend=arrival[0]), len(rates))
    return np.cumsum(
        np.concatenate(
            [gaps * len(gaps) / rate / (gaps.sum() or 1) for gaps, rate in zip(stretches, rates, strict=True)]
        )
    )
