"""Running a log's requests through the exact vLLM server, under FCFS."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines import FCFS
from qba_gym.baselines.running import loaded
from qba_gym.calibration.logs import Log, times_of
from qba_gym.engine.simulator import Totals
from qba_gym.scenario import Engine, Scenario, Workload, limits_of
from qba_gym.workloads.prefixes import ONE_SHARED_PREFIX

AMPLE_CACHE = 4_000_000  # tokens, for a server whose cache was not recorded


def engine_of(engine: Engine, log: Log) -> Engine:
    """With the limits of that run."""
    settings: dict[str, Any] = {**dict(engine), **log.limits}
    return Engine(**settings | {"max_running": min(settings["max_running"], settings["token_budget"])})


class Replay:
    """One simulation's memory, which is run again for each set of coefficients."""

    def __init__(self, engine: Engine, log: Log, shared_prefix: int = 0) -> None:
        engine, requests = engine_of(engine, log), log.requests
        shared_prefix *= requests.prefix_tokens is None  # a recording knows better
        if (
            engine.kv_capacity >= AMPLE_CACHE and not shared_prefix and requests.prefix_tokens is None
        ):  # nothing could be found in it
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
