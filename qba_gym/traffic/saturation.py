"""The rate that a server can sustain for ever, if it always has requests waiting."""

import math

import numpy as np

from qba_gym.engine.requests import Requests, end_to_end, rows_of
from qba_gym.engine.simulator import Simulator
from qba_gym.scenario import Engine, Scenario, limits_of
from qba_gym.scheduling.rules import FCFS, Setting

# A server that begins empty settles down once this many times as many requests have started as it can hold.
_SETTLING, _MEASURED = 3, 4
_LONGEST = 20_000  # requests, of which a longer episode gives its first
_HABIT, _CHANCE = 1.3, 8.0  # times the mean replica's work, and its standard errors


def saturation_of(engine: Engine, requests: Requests) -> float:
    """Requests a second under FCFS, over whole repetitions of these, after the start and before the drain."""
    engine, requests = engine.model_copy(update={"jitter": 0}), end_to_end([requests], _LONGEST)
    count, limits = len(requests.arrival), limits_of(engine)
    # Long responses stay longest, so they are most of what runs.
    held = np.average(requests.prompt_tokens + requests.response_tokens / 2, weights=requests.response_tokens)
    shared = 0 if requests.prefix_tokens is None else requests.prefix_tokens.mean()
    at_once = min(limits.running, math.ceil(limits.kv / max(held - shared, 1)), _LONGEST)
    # Rare long responses take that much longer to fill their share of the server.
    skew = np.mean(np.square(requests.response_tokens / requests.response_tokens.mean())) / 2
    turnover = min(math.ceil(at_once * max(skew, 1)), _LONGEST)
    first, measured = _SETTLING * turnover, math.ceil(_MEASURED * turnover / count) * count
    length = first + measured + at_once + 1

    flood = end_to_end([requests], length, laps=math.ceil(length / count))._replace(arrival=np.zeros(length))
    simulator = Simulator(Scenario(engine=engine), length, Setting(FCFS), prefixes=flood.prefixes)
    simulator.load(0, flood)
    simulator.run(0)
    # A rejected request takes no time, so it counts as starting with the one before it.
    starts = np.fmax.accumulate(np.nan_to_num(simulator.requests(0)["start"]))
    seconds = (starts[first + measured :] - starts[first : first + at_once + 1]).mean()  # they start in waves
    return measured / max(float(seconds), 1e-9)


def saturation_as_routed(engine: Engine, requests: Requests, routes: np.ndarray, replicas: int) -> float:
    """Of a fleet whose replicas go on getting requests like those that they were sent.

    In the long run a router evens out a small excess at one replica, but a large one is its habit.
    """
    parts = (rows_of(requests, routes == replica) for replica in np.unique(routes))
    seconds = [len(part.arrival) / saturation_of(engine, part) for part in parts]
    mean = sum(seconds) / replicas
    by_chance = 1 + _CHANCE * math.sqrt(replicas / len(routes))
    return len(routes) / (max(seconds) if max(seconds) > max(by_chance, _HABIT) * mean else mean)
