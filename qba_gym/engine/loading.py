"""The arrays of a scenario's simulations, and beginning an episode in them."""

import numba
import numpy as np

from qba_gym._compile import Array, Record, array_type, inlined
from qba_gym.engine import paper_server, server, vllm_server
from qba_gym.engine.lifecycle import expect_next_arrival
from qba_gym.engine.requests import Prefixes, Requests, check_servable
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
from qba_gym.scheduling.queue import open_queue
from qba_gym.scheduling.state import Setting

MAX_SIMULATIONS = 16_384
MAX_TOTAL_REQUESTS = 50_000_000

_SERVERS = {"paper": paper_server.allocate, "vllm": vllm_server.allocate}
assert MAX_TIERS == queues.MAX_TIERS, "the queue cannot import the scenario's limit"


def allocate(
    scenario: Scenario,
    rows: int,
    length: int,
    setting: Setting,
    prefixes: Prefixes,
    *,
    observed: bool = False,
    reveals_lengths: bool = False,
    are_replicas: bool = False,
) -> Sim:
    """A replica gets only some of the requests. With rows as the last axis, the rest is never paged in."""
    engine, zeroed = scenario.engine, observed or are_replicas  # envs get pickled, so hold no stray memory
    unset, axes = np.zeros if zeroed else np.empty, slice(None, None, -1 if are_replicas else 1)
    aging, terms = _aging_of(engine, length), _terms_of(scenario)
    return Sim(
        _config_of(scenario, prefixes, observed, reveals_lengths),
        prefixes.names,
        np.zeros(rows, TRAFFIC),
        unset((rows, length)[axes], REQUEST),
        unset((rows, length)[axes], ORDER),
        np.zeros((rows, length if engine.kv_overflow == "preempt" else 0)[axes], EVICTION),
        np.zeros(rows, REPLICA),
        queues.allocate(rows, setting, aging, length, terms, observed=observed, zeroed=zeroed),
        _SERVERS[engine.server](engine, rows, length),
    )


def blanks_of(sims: Sim) -> list[bytes]:
    """For `make_blank`, from simulations that have just been allocated."""
    return [states[:1].tobytes() for states in _states_of(sims)]


def make_blank(sims: Sim, blanks: list[bytes], first: int, count: int) -> None:
    for states, blank in zip(_states_of(sims), blanks, strict=True):
        states[first : first + count].view(np.uint8).data[:] = blank * count
    if sims.queue.extras.size:
        sims.queue.extras[first : first + count].view(np.uint8).fill(0)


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
    named = objective.tiers or {}
    tiers = [Tier(), *named.values(), *[Tier()] * (MAX_TIERS - len(named))]
    values = {name: getattr(engine, name) for name in TIMING} | {
        "is_roofline": engine.is_roofline,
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


_COLUMN_TYPES = ("f8", "i8", "i8", "?", "?", "f8", "i8", "i8", "u1", "i8")
# The types of what `episode_of` returns.
EPISODE = numba.uint64, numba.int64, numba.types.Tuple([array_type(kind) for kind in _COLUMN_TYPES])


def episode_of(requests: Requests, scenario: Scenario, length: int) -> tuple[int, int, tuple[Array, ...]]:
    """Its seed, its clients and its columns, of which an absent one is empty."""
    check_servable(scenario.engine, requests)
    columns = tuple(
        np.ascontiguousarray(() if values is None else values, kind)
        for values, kind in zip(requests[1:-1], _COLUMN_TYPES, strict=True)
    )
    assert {len(values) for values in columns} - {0} == {length}, "kernels do not check bounds"
    return requests.seed, min(scenario.workload.concurrency or length, length), columns


@inlined
def fill_requests(config: Record, requests: Array, clients: int, columns: tuple[Array, ...]) -> None:
    (
        arrival,
        prompt,
        response,
        true_long,
        predicted_long,
        predicted_tokens,
        first_prefix,
        prefix_tokens,
        flips,
        priority,
    ) = columns
    for index in range(len(requests)):
        request = requests[index]
        request.arrival, request.prompt, request.response = arrival[index], prompt[index], response[index]
        request.true_class, request.predicted_class = true_long[index], predicted_long[index]
        request.predicted_tokens = predicted_tokens[index] if len(predicted_tokens) else np.nan
        request.start = request.first_token = request.finish = np.nan
        request.outcome, request.cached_tokens, request.delay, request.promoted = PENDING, 0, 0.0, False
        request.first_prefix = first_prefix[index] if len(first_prefix) else 0
        request.prefix_tokens = prefix_tokens[index] if len(prefix_tokens) else 0
        request.id, request.replica = index, 0
        request.flips = flips[index] if len(flips) else 0
        request.priority, request.tier = priority[index] if len(priority) else 0, 0
        for tier in range(1, config.tiers + 1):
            request.tier = tier if config.priority[tier] == request.priority else request.tier
        if index >= clients:
            request.arrival = np.inf


@inlined
def open_simulation(sim: Sim, seed: int, length: int, sent: int, warmup: int) -> None:
    """After its states have been made blank."""
    traffic = sim.traffic
    traffic.length, traffic.sent, traffic.warmup, traffic.next_timeout = length, sent, warmup, np.inf
    sim.replica.jitter_seed, sim.replica.pick = seed, NO_REQUEST
    open_queue(sim.queue)
    server.open_server(sim)
    expect_next_arrival(sim)
