"""What all baselines share."""

import abc
from typing import Any

from qba_gym._errors import InputError
from qba_gym.engine.simulator import Simulator
from qba_gym.scenario import Scenario
from qba_gym.scheduling.state import Setting
from qba_gym.workloads.prefixes import Prefixes
from qba_gym.workloads.requests import Requests


class Baseline(abc.ABC):
    """A scheduler that `simulate` and `evaluate` run directly on the engine."""

    oracle = False

    def bind(self, env: Any) -> Any:
        """An object with SB3's `predict` that plays this baseline in `env`."""
        raise InputError(
            f"no env's actions can express {type(self).__name__}; pass it to qba_gym.simulate or "
            "qba_gym.evaluate instead"
        )

    @abc.abstractmethod
    def _setting(self) -> Setting: ...

    def _check(self, requests: Requests) -> None:  # noqa: B027 (most rules need nothing)
        """Refuse a workload that lacks what the rule needs."""

    def _check_scenario(self, scenario: Scenario) -> None:  # noqa: B027
        """Refuse a scenario that lacks what the rule needs."""

    def _simulator(
        self, scenario: Scenario, length: int, prefixes: Prefixes, *, observed: bool = False
    ) -> Simulator:
        self._check_scenario(scenario)
        return Simulator(
            scenario,
            length,
            self._setting(),
            prefixes=prefixes,
            observed=observed,
            reveals_lengths=self.oracle,
        )

    def _load(self, scenario: Scenario, requests: Requests, *, observed: bool = False) -> Simulator:
        self._check(requests)
        simulator = self._simulator(scenario, len(requests.arrival), requests.prefixes, observed=observed)
        simulator.load(0, requests)
        return simulator

    def _run(self, scenario: Scenario, requests: Requests) -> Simulator:
        simulator = self._load(scenario, requests)
        simulator.run(0)
        return simulator
