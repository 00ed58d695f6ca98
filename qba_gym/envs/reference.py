"""The reward against a reference rule, which `engine/savings.py` works out."""

import functools
from typing import Any

import numba
import numpy as np

from qba_gym.baselines.base import Baseline, setting_of
from qba_gym.baselines.running import check_labels, check_requests, simulator_for
from qba_gym.engine import savings
from qba_gym.engine.simulator import Simulator
from qba_gym.scheduling.state import SETTING
from qba_gym.workloads.requests import Requests


class Reference:
    """For each step of a simulation, call `fork_before` and then `saving`, before any other one steps."""

    def __init__(self, baseline: Baseline, simulator: Simulator, picks: bool) -> None:
        check_labels(baseline, simulator.scenario)
        self.baseline, self._simulator, self._picks = baseline, simulator, picks
        self._forecasts = np.zeros(simulator.count, savings.FORECAST)
        self._bind()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("fork_before", "saving"))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, _forecasts=np.array(stored["_forecasts"]))
        self._bind()

    def begin(self, row: int, requests: Requests) -> None:
        check_requests(self.baseline, self._simulator.scenario, requests)
        self._forecasts[row] = np.nan, 0

    def _bind(self) -> None:
        simulator = self._simulator
        forks = simulator_for(self.baseline, simulator.scenario, simulator.length, simulator.prefixes)
        setting = np.array([setting_of(self.baseline)], SETTING)
        scale = savings.SCALES[simulator.scenario.engine.kv_overflow]
        arrays = savings.Arrays(simulator.sims, forks.sims, setting, self._forecasts, self._picks, scale)
        self.fork_before, self.saving = (
            functools.partial(function.taking(numba.typeof(arrays)), arrays)
            for function in (savings.fork_before, savings.saving)
        )
