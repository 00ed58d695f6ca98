"""Python's handle on a set of simulations: it allocates them, loads workloads and runs them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numba
import numpy as np

from qba_gym._checks import InputError
from qba_gym._compile import Kernel, map_arrays
from qba_gym.engine import kernels, metrics, paper_server, vllm_server
from qba_gym.engine.advance import OVER, UNFINISHED
from qba_gym.engine.reach import warn_if_outside
from qba_gym.engine.state import (
    CONFIG,
    EVICTION,
    MEASURES,
    NEVER,
    NO_REQUEST,
    ORDER,
    PENDING,
    REPLICA,
    REQUEST,
    TIMING,
    TRAFFIC,
    Sim,
)
from qba_gym.scenario import Engine, Scenario, limits_of
from qba_gym.scenario.sections import MAX_TIERS, SLO, Tier, labelling_of
from qba_gym.scheduling import state as queues
from qba_gym.scheduling.state import Setting
from qba_gym.scheduling.status import Status
from qba_gym.workloads.prefixes import NO_PREFIXES, Prefixes
from qba_gym.workloads.requests import Requests
from qba_gym.workloads.servable import check_servable

MAX_SIMULATIONS = 16_384
MAX_TOTAL_REQUESTS = 50_000_000

_SERVERS = {"paper": paper_server.allocate, "vllm": vllm_server.allocate}
_SIMS_TYPES: dict[type, Any] = {}


class History(NamedTuple):
    """What became of one episode's requests, as REQUEST and EVICTION records."""

    requests: np.ndarray
    evictions: np.ndarray  # those that have ended, up to as many as there are requests
    has_every_eviction: bool
    timeout: float | None
    config: np.ndarray


class Totals(NamedTuple):
    batches: int
    preemptions: int
    kv_peak: int


class Simulator:
    """`count` simulations of `length` requests each, which begin under `setting`.

    Unless they are `observed`, they keep only what that one rule needs. With `reveals_lengths`, the queue
    is given true response lengths as its predictions.
    """

    def __init__(
        self,
        scenario: Scenario,
        length: int,
        setting: Setting,
        count: int = 1,
        *,
        prefixes: Prefixes = NO_PREFIXES,
        observed: bool = False,
        reveals_lengths: bool = False,
    ) -> None:
        if count * length > MAX_TOTAL_REQUESTS:
            raise InputError(
                f"{count:,} envs of {length:,} requests exceed the limit of {MAX_TOTAL_REQUESTS:,} requests "
                "in memory; use fewer envs or lower workload.requests"
            )
        self.scenario, self.length, self.count, self.prefixes = scenario, length, count, prefixes
        engine = scenario.engine
        allocate = np.zeros if observed else np.empty  # envs get pickled, so they hold no stray memory
        self.sims = sims = Sim(
            _config_of(scenario, prefixes, observed, reveals_lengths),
            prefixes.names,
            np.zeros(count, TRAFFIC),
            allocate((count, length), REQUEST),
            allocate((count, length), ORDER),
            np.zeros((count, length if engine.kv_overflow == "preempt" else 0), EVICTION),
            np.zeros(count, REPLICA),
            queues.allocate(
                count, setting, _aging_of(engine, length), length, _terms_of(scenario), observed=observed
            ),
            _SERVERS[engine.server](engine, count, length),
        )
        self._blanks = [states[:1].tobytes() for states in _states_of(sims)]

    def __setstate__(self, stored: dict[str, Any]) -> None:
        # Kernels write in place, and an unpickled array may be a read-only or shared buffer.
        vars(self).update(stored, sims=map_arrays(np.array, stored["sims"]))

    @property
    def sims_type(self) -> Any:
        """Numba's type for `sims`. Kernels are compiled for each kind of server apart."""
        kind = type(self.sims.server)
        if kind not in _SIMS_TYPES:
            _SIMS_TYPES[kind] = numba.typeof(self.sims)
        return _SIMS_TYPES[kind]

    @property
    def nbytes(self) -> int:
        """Allocated, of which the queue pages in only what it uses."""
        sizes: list[int] = []
        map_arrays(lambda array: sizes.append(array.nbytes), self.sims)
        return sum(sizes)

    def call(self, function: Kernel, *arguments: Any) -> Any:
        """Call a kernel whose first argument is the simulations."""
        return function.taking(self.sims_type)(self.sims, *arguments)

    def load(self, row: int, requests: Requests) -> None:
        """Begin an episode."""
        check_servable(self.scenario.engine, requests)
        columns = tuple(
            np.ascontiguousarray(() if values is None else values, kind)
            for values, kind in zip(requests[1:-1], kernels.COLUMN_TYPES, strict=True)
        )
        assert {len(values) for values in columns} - {0} == {self.length}, "kernels do not check bounds"
        for states, blank in zip(_states_of(self.sims), self._blanks, strict=True):
            states[row : row + 1].view(np.uint8).data[:] = blank
        if self.sims.queue.extras.size:
            self.sims.queue.extras[row].view(np.uint8).fill(0)
        self.call(
            kernels.begin, row, requests.seed, self.scenario.workload.concurrency or self.length, columns
        )

    def run(self, row: int, choose: Callable[[], int] | None = None) -> None:
        """Run to the end. `choose`, if given, names each waiting request to try next, in the rule's place."""
        run, pick = kernels.run.taking(self.sims_type), NO_REQUEST
        while (status := run(self.sims, row, choose is not None, pick)) != OVER:
            pick = choose() if choose and status != UNFINISHED else NO_REQUEST

    def is_over(self, row: int) -> bool:
        return bool(self.sims.traffic["finished"][row] == self.length)

    def clock(self, row: int) -> float:
        return self.sims.replica["clock"].item(row)

    def metrics(self, row: int) -> dict[str, float]:
        self.warn_if_outside_fit(row)
        return metrics.measure(self.sims.config, self.sims.replica[row], self.requests(row), self.scenario)

    def warn_if_outside_fit(self, row: int) -> None:
        warn_if_outside(self.scenario.engine, self.sims.replica[row], self.requests(row))

    def retime(self, coefficients: Mapping[str, float]) -> None:
        """These replace the engine's from now on."""
        for name, value in coefficients.items():
            self.sims.config[name] = value

    def requests(self, row: int) -> np.ndarray:
        """The REQUEST records, which hold the truth, until the next `load`."""
        return self.sims.requests[row]

    def totals(self, row: int) -> Totals:
        return Totals(*self.sims.replica[list(Totals._fields)][row].tolist())

    def yet_to_arrive(self) -> np.ndarray:
        """The number of requests, for each row."""
        return self.length - self.sims.traffic["arrived"]

    def setting(self, row: int) -> Setting:
        return Setting(*self.sims.queue.state["setting"][row].tolist())

    def advised_class(self, row: int, setting: Setting) -> int:
        return self.call(kernels.advised_class, row, setting.rule, setting.k, setting.gamma)

    def history(self, row: int) -> History:
        ended = self.sims.traffic["resumptions"][row]
        evictions = self.sims.evictions[row, :ended]
        return History(
            self.requests(row),
            evictions,
            len(evictions) == ended,
            self.scenario.workload.timeout,
            self.sims.config,
        )

    def status(self, row: int) -> Status:
        return self.call(kernels.status, row)

    def waiting(self, row: int, *, in_turn: bool = False) -> np.ndarray:
        """The indices of the requests that have arrived and not started, oldest first, or only one tier's."""
        if self.sims.queue.state["waiting_elsewhere"][row] and not in_turn:
            arrived = self.requests(row)[: self.sims.traffic["arrived"][row]]
            return np.flatnonzero(np.isnan(arrived["start"]) & (arrived["outcome"] == PENDING))
        indices = np.empty(sum(self.sims.queue.state["waiting"][row].tolist()), np.int64)
        self.call(kernels.list_waiting, row, indices)
        return indices

    def cached_tokens(self, row: int, indices: np.ndarray) -> np.ndarray:
        """How much of these waiting requests' prompts is in the prefix cache."""
        tokens = np.zeros(len(indices), np.int64)
        if len(self.prefixes.names):
            self.call(kernels.list_cached, row, indices, tokens)
        return tokens

    def unfinished(self, row: int) -> np.ndarray:
        """The indices of the requests that have started and not finished, in their order of admission."""
        indices = np.empty(self.sims.replica["unfinished"][row], np.int64)
        self.call(kernels.list_unfinished, row, indices)
        return indices


def _states_of(sims: Sim) -> tuple[np.ndarray, ...]:
    """The records that each episode begins afresh."""
    return sims.traffic, sims.replica, sims.queue.state, sims.server.state


def _aging_of(engine: Engine, length: int) -> queues.Aging:
    if engine.aging_window:
        return queues.Aging(queues.RECENT_WAITS, min(engine.aging_window, length))
    return queues.Aging(queues.CURRENT_WAITS if engine.aging_reference == "queue" else queues.PAST_WAITS)


def _terms_of(scenario: Scenario) -> queues.Terms:
    engine, slo = scenario.engine, scenario.objective.slo
    ttft_limit = (slo and slo.ttft) or np.inf
    has_tiers = engine.scheduling_policy == "priority"
    times = engine.max_wait or np.inf, ttft_limit, limits_of(engine).time_per_prompt_token
    return queues.Terms(*times, *labelling_of(scenario.predictor), has_tiers, engine.tier_quota or np.inf)


def _config_of(scenario: Scenario, prefixes: Prefixes, observed: bool, reveals_lengths: bool) -> np.ndarray:
    engine, objective = scenario.engine, scenario.objective
    assert MAX_TIERS == queues.MAX_TIERS, "the queue cannot import the scenario's limit"
    named = objective.tiers or {}
    tiers = [Tier(), *named.values(), *[Tier()] * (MAX_TIERS - len(named))]
    values = {name: getattr(engine, name) for name in TIMING} | {
        "is_roofline": engine.timing == "roofline",
        "tail_weight": (objective.short_tail_weight, objective.long_tail_weight),
        "tail_power": objective.tail_power,
        "measure": MEASURES[objective.measure],
        "tiers": len(named),
        "priority": [0, *named, *[0] * (MAX_TIERS - len(named))],
        "weight": [tier.weight for tier in tiers],
        "slo": [
            [getattr(tier.slo or objective.slo, time, None) or np.inf for time in SLO.model_fields]
            for tier in tiers
        ],
        "warmup": scenario.workload.warmup,
        "timeout": scenario.workload.timeout or np.inf,
        "longest_request": limits_of(engine).longest_request or NEVER,
        "max_tokens": scenario.workload.max_tokens or NEVER,
        "tokens_per_prefix": prefixes.tokens_per_name,
        "is_observed": observed,
        "reveals_lengths": reveals_lengths,
    }
    config = np.zeros(1, CONFIG)
    config[0] = tuple(values[name] for name in CONFIG.names or ())
    return config
