"""The arrays of a scenario's simulations, and beginning an episode in them."""

import numpy as np

from qba_gym._checks import MAX_TIERS
from qba_gym._compile import inlined
from qba_gym.engine import clients, paper_server, server, vllm_server
from qba_gym.engine.clients import Clients
from qba_gym.engine.lifecycle import expect_next_arrival
from qba_gym.engine.requests import Prefixes, Requests, check_servable
from qba_gym.engine.state import (
    CONFIG,
    MEASURES,
    NEVER,
    NO_REQUEST,
    ORDER,
    PREEMPTION,
    REPLICA,
    REQUEST,
    TIMING,
    TRAFFIC,
    Sim,
)
from qba_gym.scenario import Engine, Scenario, limits_of
from qba_gym.scenario.sections import SLO, Tier, labelling_of
from qba_gym.scheduling import state as queues
from qba_gym.scheduling.caching import most_uncached
from qba_gym.scheduling.queue import open_queue
from qba_gym.scheduling.rules import Setting

MAX_SIMULATIONS = 16_384
MAX_TOTAL_REQUESTS = 50_000_000

_SERVERS = {"paper": paper_server.allocate, "vllm": vllm_server.allocate}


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
    """Replicas have no clients of their own."""
    engine, zeroed = scenario.engine, observed or are_replicas  # envs get pickled, so hold no stray memory
    unset = np.zeros if zeroed else np.empty
    aging, terms = _aging_of(engine, length), _terms_of(scenario)
    return Sim(
        _config_of(scenario, prefixes, observed, reveals_lengths),
        prefixes.names,
        prefixes.ends,
        clients.allocate(rows, 0 if are_replicas else length, scenario.workload, setting.max_sessions),
        np.zeros(rows, TRAFFIC),
        unset((rows, length), REQUEST),
        unset((rows, length), ORDER),
        np.zeros((rows, length if engine.kv_overflow == "preempt" else 0), PREEMPTION),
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
    by_cache = most_uncached(limits_of(engine).kv) if scenario.predictor.long_by == "cache" else np.nan
    tiers = has_tiers, engine.tier_quota or np.inf
    return queues.Terms(*times, *labelling_of(scenario.predictor), *tiers, by_cache, engine.protect_cache)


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


def load_turns(own: Clients, row: int, requests: Requests, engine: Engine) -> None:
    check_servable(engine, requests)
    clients.write_turns(own, row, requests)


@inlined
def open_simulation(sim: Sim, seed: int, length: int, warmup: int) -> None:
    """After its states have been made blank."""
    traffic = sim.traffic
    traffic.length, traffic.warmup, traffic.next_timeout = length, warmup, np.inf
    sim.replica.jitter_seed, sim.replica.pick = seed, NO_REQUEST
    clients.open_clients(sim.clients)
    open_queue(sim.queue)
    server.open_server(sim)
    expect_next_arrival(sim)
