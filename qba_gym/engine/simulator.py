"""Python's handle on a set of simulations: it allocates them, loads workloads and runs them."""

from typing import Any, NamedTuple

import numba
import numpy as np

from qba_gym._compile import kernel
from qba_gym.engine import metrics
from qba_gym.engine.advance import BATCHES_PER_CALL, UNFINISHED, advance
from qba_gym.engine.history import clear_history, nodes_needed
from qba_gym.engine.queues import link_classes, take_arrivals
from qba_gym.engine.state import (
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
from qba_gym.scenario import Engine, Scenario
from qba_gym.workloads.requests import Requests

MAX_SLOTS = 16_384
MAX_TOTAL_REQUESTS = 50_000_000
MAX_BATCHES = 10**10


class Setting(NamedTuple):
    rule: int
    k: int = 5
    gamma: float = 0.8


class Simulator:
    """`count` simulations of `size` requests each. `ranks` adds the tournament that rules past QBA need."""

    def __init__(self, scenario: Scenario, size: int, count: int = 1, *, ranks: bool = False) -> None:
        if count * size > MAX_TOTAL_REQUESTS:
            raise ValueError(
                f"{count:,} envs of {size:,} requests exceed the limit of {MAX_TOTAL_REQUESTS:,} requests "
                "in memory; use fewer envs or lower workload.requests"
            )
        self.scenario = scenario
        engine = scenario.engine
        by_queue = engine.aging_reference == "queue"
        power_of_two = 1 << size.bit_length()
        lengths = Sim(
            state=None,
            requests=size,
            active=min(size, engine._running_limit + engine.token_budget) + 1,
            order=size,
            history=nodes_needed(0 if by_queue else size),
            queue_counts=power_of_two if by_queue else 0,
            matches=2 * power_of_two if ranks else 0,
        )
        rows = (
            np.zeros((count, length), dtype) for length, dtype in zip(lengths[1:], DTYPES[1:], strict=True)
        )
        self.slots: tuple[Array, ...] = (np.zeros(count, STATE), *rows)
        self._blank = _blank_state(scenario, size)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self.__dict__.update(stored)
        # Kernels write in place, and an unpickled array may be a read-only or shared buffer.
        self.slots = tuple(
            np.array(array).view(dtype) for array, dtype in zip(self.slots, DTYPES, strict=True)
        )

    def __getitem__(self, slot: int) -> Sim:
        return Sim(*(array[slot] for array in self.slots))

    def load(self, slot: int, requests: Requests, setting: Setting, sizes: np.ndarray | None = None) -> None:
        """Begin an episode. `sizes` are what a ranking rule orders by; the default is prompt length."""
        check_runnable(self.scenario.engine, requests)
        states, records = self.slots[0], self.slots[1][slot]
        states[slot] = self._blank
        state = states[slot]
        state["rule"], state["k"], state["gamma"] = setting
        state["jitter_seed"] = requests.seed
        records["arrival"] = requests.arrival
        records["prompt"] = requests.prompt_tokens
        records["response"] = requests.response_tokens
        records["true_class"] = requests.true_long
        records["predicted_class"] = requests.predicted_long
        records["predicted_tokens"] = (
            np.nan if requests.predicted_tokens is None else requests.predicted_tokens
        )
        if setting.rule > QBA:
            records["size"] = requests.prompt_tokens if sizes is None else sizes
        _begin.call(self.slots, slot)

    def run(self, slot: int, pick: int = NOBODY) -> int:
        """Run to the end (OVER), or under the rule PICKED until the next pick is needed (PAUSED)."""
        while (status := _run.call(self.slots, slot, pick)) == UNFINISHED:
            pick = NOBODY
        return status

    def metrics(self, slot: int) -> dict[str, float]:
        return metrics.measure(self.slots, slot, self.scenario)

    def waiting(self, slot: int) -> np.ndarray:
        """The indices of the requests that have arrived and not started, oldest first."""
        state = self.slots[0][slot]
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
            raise ValueError(
                f"request {worst} (prompt {prompt[worst]:,}, response {response[worst]:,} tokens) can never "
                f"fit: it needs {tokens[worst]:,} KV tokens and {name} is {limit:,.10g}. Raise "
                "engine.kv_capacity, or shorten requests with workload.max_tokens or workload.token_scale"
            )
    batches = int(prompt.sum()) // engine.token_budget + int(response.sum()) // engine.decode_block
    if batches > MAX_BATCHES:
        raise ValueError(
            f"this workload could take {batches:,} batches, over the limit of {MAX_BATCHES:,}; lower "
            "workload.requests or workload.max_tokens"
        )


def _blank_state(scenario: Scenario, size: int) -> np.ndarray:
    state = np.zeros((), STATE)
    engine = scenario.engine
    for name in CONFIG_FIELDS:
        state[name] = getattr(engine, name)
    state["running_limit"], state["kv_capacity"], state["kv_safe"] = (
        engine._running_limit,
        engine._kv_limit,
        engine._kv_safe,
    )
    state["preempts"] = engine.kv_overflow == "preempt"
    state["ages_by_queue"] = engine.aging_reference == "queue"
    state["tail_weight"] = scenario.objective.short_tail_weight, scenario.objective.long_tail_weight
    state["size"], state["warmup"], state["next_finish"] = size, scenario.workload.warmup, NEVER
    return state


@kernel(SLOTS, numba.int64)
def _begin(slots: tuple[Array, ...], slot: int) -> None:
    sim = sim_in(slots, slot)
    for index in range(len(sim.requests)):
        request = sim.requests[index]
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
