"""Python's handle on a set of simulations: it allocates them, loads workloads and runs them."""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np

from qba_gym._compile import kernel
from qba_gym._errors import InputError
from qba_gym.engine import metrics
from qba_gym.engine.advance import BATCHES_PER_CALL, UNFINISHED, advance
from qba_gym.engine.history import clear_history, nodes_needed
from qba_gym.engine.queues import link_classes, take_arrivals
from qba_gym.engine.state import (
    AA,
    CONFIG_FIELDS,
    DTYPES,
    NEVER,
    NOBODY,
    QBA,
    SLOTS,
    STATE,
    Array,
    Sim,
    array_type,
    sim_in,
)
from qba_gym.scenario import Engine, Objective, Scenario
from qba_gym.workloads.requests import Requests

DEFAULT_K, DEFAULT_GAMMA = 5, 0.8
MAX_SLOTS = 16_384
MAX_TOTAL_REQUESTS = 50_000_000
MAX_BATCHES = 10**10

_COLUMN_TYPES = ("f8", "i8", "i8", "?", "?", "f8", "f8")


class Setting(NamedTuple):
    rule: int
    k: int = DEFAULT_K
    gamma: float = DEFAULT_GAMMA


class Simulator:
    """`count` simulations of `size` requests each, which begin under `setting`.

    Unless they are `observed`, they keep only what that one rule needs.
    """

    def __init__(
        self, scenario: Scenario, size: int, setting: Setting, count: int = 1, *, observed: bool = False
    ) -> None:
        if count * size > MAX_TOTAL_REQUESTS:
            raise InputError(
                f"{count:,} envs of {size:,} requests exceed the limit of {MAX_TOTAL_REQUESTS:,} requests "
                "in memory; use fewer envs or lower workload.requests"
            )
        self.scenario = scenario
        engine = scenario.engine
        ages = observed or setting.rule in (AA, QBA)
        by_queue, by_history = (ages and engine.aging_reference == name for name in ("queue", "history"))
        power_of_two = 1 << size.bit_length()
        lengths = Sim(
            state=None,
            requests=size,
            active=min(size, engine._running_limit + engine.token_budget) + 1,
            order=size,
            history=nodes_needed(size if by_history else 0),
            queue_counts=power_of_two if by_queue else 0,
            matches=2 * power_of_two if setting.rule > QBA else 0,
        )
        allocate = np.zeros if observed else np.empty  # envs get pickled, so they hold no stray memory
        rows = (
            allocate((count, length), dtype) for length, dtype in zip(lengths[1:], DTYPES[1:], strict=True)
        )
        self.slots: tuple[Array, ...] = (np.zeros(count, STATE), *rows)
        self._blank = blank = _blank_state(engine, scenario.objective).copy()
        blank["size"], blank["warmup"], blank["is_observed"] = size, scenario.workload.warmup, observed
        blank["ages_by_queue"], blank["keeps_history"] = by_queue, by_history
        blank["rule"], blank["k"], blank["gamma"] = setting

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self.__dict__.update(stored)
        # Kernels write in place, and an unpickled array may be a read-only or shared buffer.
        self.slots = tuple(
            np.array(array).view(dtype) for array, dtype in zip(self.slots, DTYPES, strict=True)
        )

    @property
    def states(self) -> np.ndarray:
        return Sim(*self.slots).state

    def __getitem__(self, slot: int) -> Sim:
        return Sim(*(array[slot] for array in self.slots))

    def load(self, slot: int, requests: Requests, sizes: np.ndarray | None = None) -> None:
        """Begin an episode. `sizes` are what a ranking rule orders by; the default is prompt length."""
        check_runnable(self.scenario.engine, requests)
        given = (*requests[1:], sizes)
        columns = tuple(
            np.ascontiguousarray(() if values is None else values, kind)
            for values, kind in zip(given, _COLUMN_TYPES, strict=True)
        )
        size = len(self[slot].requests)
        assert all(values is None or len(values) == size for values in given), "kernels do not check bounds"
        self.states[slot] = self._blank[0]
        _begin.call(self.slots, slot, requests.seed, columns)

    def run(self, slot: int, pick: int = NOBODY) -> int:
        """Run to the end (OVER), or under the rule PICKED until the next pick is needed (PAUSED)."""
        while (status := _run.call(self.slots, slot, pick)) == UNFINISHED:
            pick = NOBODY
        return status

    def metrics(self, slot: int) -> dict[str, float]:
        return metrics.measure(self.slots, slot, self.scenario)

    def waiting(self, slot: int) -> np.ndarray:
        """The indices of the requests that have arrived and not started, oldest first."""
        state = self.states[slot]
        indices = np.empty(state["arrived"] - state["started"], np.int64)
        _list_waiting.call(self.slots, slot, indices)
        return indices


def check_runnable(engine: Engine, requests: Requests) -> None:
    """Refuse a workload that would never finish, or not in any reasonable time."""
    prompt, response = requests.prompt_tokens, requests.response_tokens
    needs = [(prompt + np.minimum(response, engine.decode_block), engine._kv_safe, "kv_safety × kv_capacity")]
    if engine.kv_overflow == "preempt":
        needs.append((prompt + response, engine._kv_limit, "kv_capacity"))
    for tokens, limit, name in needs:
        worst = int(tokens.argmax())
        if tokens[worst] > limit:
            raise InputError(
                f"request {worst} (prompt {prompt[worst]:,}, response {response[worst]:,} tokens) can never "
                f"fit: it needs {tokens[worst]:,} KV tokens and {name} is {limit:,.10g}. Raise "
                "engine.kv_capacity, or shorten requests with workload.max_tokens or workload.token_scale"
            )
    batches = int(prompt.sum()) // engine.token_budget + int(response.sum()) // engine.decode_block
    if batches > MAX_BATCHES:
        raise InputError(
            f"this workload could take {batches:,} batches, over the limit of {MAX_BATCHES:,}; lower "
            "workload.requests or workload.max_tokens"
        )


@functools.lru_cache(16)
def _blank_state(engine: Engine, objective: Objective) -> np.ndarray:
    state = np.zeros(1, STATE)
    for name in CONFIG_FIELDS:
        state[name] = getattr(engine, name)
    state["running_limit"], state["kv_capacity"], state["kv_safe"] = (
        engine._running_limit,
        engine._kv_limit,
        engine._kv_safe,
    )
    state["preempts"] = engine.kv_overflow == "preempt"
    state["tail_weight"] = objective.short_tail_weight, objective.long_tail_weight
    state["tail_power"], state["next_finish"] = objective.tail_power, NEVER
    return state


@kernel(SLOTS, numba.int64, numba.uint64, numba.types.Tuple([array_type(kind) for kind in _COLUMN_TYPES]))
def _begin(slots: tuple[Array, ...], slot: int, seed: int, columns: tuple[Array, ...]) -> None:
    sim = sim_in(slots, slot)
    sim.state.jitter_seed = seed
    arrival, prompt, response, true_long, predicted_long, predicted_tokens, sizes = columns
    for index in range(len(sim.requests)):
        request = sim.requests[index]
        request.arrival, request.prompt, request.response = arrival[index], prompt[index], response[index]
        request.true_class, request.predicted_class = true_long[index], predicted_long[index]
        request.predicted_tokens = predicted_tokens[index] if len(predicted_tokens) else np.nan
        request.size = sizes[index] if len(sizes) else prompt[index]
        request.start = request.first_token = request.finish = np.nan
    for node in range(len(sim.matches)):
        sim.matches[node].winner, sim.matches[node].expiry = NOBODY, np.inf
    for position in range(len(sim.queue_counts)):
        sim.queue_counts[position] = 0
    clear_history(sim.state, sim.history)
    link_classes(sim)
    sim.state.next_arrival = sim.requests[0].arrival
    take_arrivals(sim)
    sim.state.step_clock = sim.state.clock


@kernel(SLOTS, numba.int64, numba.int64)
def _run(slots: tuple[Array, ...], slot: int, pick: int) -> int:
    sim = sim_in(slots, slot)
    return advance(sim, pick, sim.state.batches + BATCHES_PER_CALL, NEVER, False)


@kernel(SLOTS, numba.int64, array_type("i8"))
def _list_waiting(slots: tuple[Array, ...], slot: int, indices: Array) -> None:
    sim = sim_in(slots, slot)
    one, other = sim.state.head[0], sim.state.head[1]
    for row in range(len(indices)):
        one, other = min(one, other), max(one, other)
        indices[row] = one
        one = sim.requests[one].younger
