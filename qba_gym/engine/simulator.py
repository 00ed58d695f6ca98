"""Python's handle on a set of simulations: it allocates them, loads workloads and runs them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numba
import numpy as np

from qba_gym._checks import InputError
from qba_gym._compile import Kernel, map_arrays
from qba_gym.engine import kernels, metrics
from qba_gym.engine.advance import OVER, UNFINISHED
from qba_gym.engine.clients import PENDING, sharing_turns
from qba_gym.engine.loading import MAX_TOTAL_REQUESTS, allocate, blanks_of, load_turns, make_blank
from qba_gym.engine.metrics import warn_if_outside
from qba_gym.engine.requests import NO_PREFIXES, Prefixes, Requests
from qba_gym.engine.state import NO_REQUEST
from qba_gym.scenario import Scenario
from qba_gym.scheduling.rules import Setting
from qba_gym.scheduling.status import Status

_SIMS_TYPES: dict[type, Any] = {}


class History(NamedTuple):
    """What became of one episode's requests, as REQUEST and PREEMPTION records."""

    requests: np.ndarray
    preemptions: np.ndarray  # those that have ended, up to as many as there are requests
    has_every_preemption: bool
    timeout: float | None
    config: np.ndarray


class Totals(NamedTuple):
    batches: int
    preemptions: int
    kv_peak: int


class Simulator:
    """`count` simulations of up to `length` requests each, which begin under `setting`.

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
        self.sims = allocate(
            scenario, count, length, setting, prefixes, observed=observed, reveals_lengths=reveals_lengths
        )
        self._blanks = blanks_of(self.sims)
        self.sessions: list[Requests | None] = [None] * count
        """The turns that each row has loaded, if they form sessions."""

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
        load_turns(self.sims.clients, row, requests, self.scenario.engine)
        make_blank(self.sims, self._blanks, row, 1)
        self.sessions[row] = None if requests.session is None else requests
        self.call(kernels.begin, row, requests.seed)

    def share_turns(self, origin: "Simulator") -> None:
        """Make this one fit to hold forks of the other's simulations."""
        self.sims = self.sims._replace(clients=sharing_turns(self.sims.clients, origin.sims.clients))

    def run(self, row: int, choose: Callable[[], int] | None = None) -> None:
        """Run to the end. `choose`, if given, names each waiting request to try next, in the rule's place."""
        run, pick = kernels.run.taking(self.sims_type), NO_REQUEST
        while (status := run(self.sims, row, choose is not None, pick)) != OVER:
            pick = choose() if choose and status != UNFINISHED else NO_REQUEST

    def is_over(self, row: int) -> bool:
        return bool(self.sims.traffic["finished"][row] == self.sims.traffic["length"][row])

    def clock(self, row: int) -> float:
        return self.sims.replica["clock"].item(row)

    def metrics(self, row: int) -> dict[str, float]:
        self.warn_if_outside_fit(row)
        totals, requests = self.sims.replica[row], self.requests(row)
        return metrics.measure(self.sims.config, totals, requests, self.scenario, self.sessions[row])

    def warn_if_outside_fit(self, row: int) -> None:
        warn_if_outside(self.scenario.engine, self.sims.replica[row], self.requests(row))

    def retime(self, coefficients: Mapping[str, float]) -> None:
        """These replace the engine's from now on."""
        for name, value in coefficients.items():
            self.sims.config[name] = value

    def requests(self, row: int) -> np.ndarray:
        """The REQUEST records, which hold the truth of those that have arrived, until the next `load`."""
        return self.sims.requests[row, : self.sims.traffic["length"][row]]

    def totals(self, row: int) -> Totals:
        return Totals(*self.sims.replica[list(Totals._fields)][row].tolist())

    def running_totals(self, name: str) -> np.ndarray:
        """A field of REPLICA for each row, which follows the simulations as they run."""
        return self.sims.replica[name]

    def turns_of(self, rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The place of each of these requests among its workload's turns."""
        return self.sims.requests["turn"][rows, ids]

    def yet_to_arrive(self) -> np.ndarray:
        """The number of requests, for each row."""
        return self.sims.traffic["length"] - self.sims.traffic["arrived"]

    def setting(self, row: int) -> Setting:
        return Setting(*self.sims.queue.state["setting"][row].tolist())

    def advised_class(self, row: int, setting: Setting) -> int:
        return self.call(kernels.advised_class, row, setting.rule, setting.k, setting.gamma)

    def history(self, row: int) -> History:
        ended = self.sims.traffic["resumptions"][row]
        preemptions = self.sims.preemptions[row, :ended]
        return History(
            self.requests(row),
            preemptions,
            len(preemptions) == ended,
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
