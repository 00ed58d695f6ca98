"""Random variants of a scenario and of its windows, so that an agent learns none by heart."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines import QBA
from qba_gym.engine.requests import TRAINING_SEEDS, count_starts, side_stream
from qba_gym.experiments.playing import mean_metrics
from qba_gym.scenario import MAX_CACHED_BLOCKS, MAX_KV_TOKENS, Engine, Predictor, Scenario, resolve
from qba_gym.scenario.sections import ranks_requests
from qba_gym.traffic.source import Source

_BUDGETS, _RUNNING, _WATERMARKS = (256, 512, 1024, 2048, 4096, 8192), (64, 128, 256), (0, 0, 0.01, 0.03)
_SAMPLE_SEEDS = TRAINING_SEEDS[:: len(TRAINING_SEEDS) // 15]
# A request's chance of being drawn goes with each length to a power from this range. They lean towards large
# prompts with short responses, which cost the most and of which a short trace may have few.
_TILTS = {"prompt_tokens": (-0.5, 1.0), "response_tokens": (-0.8, 0.3)}
_DONORS = 3  # windows
_SESSION_BUDGETS, _STRETCHES, _SWING = (2048, 4096, 8192, 16384), 8, (-1.0, 0.9)  # the last in doublings


def variants_of(source: Source, count: int, seed: int, needs_labels: bool) -> Iterator[Source]:
    """Each has another server and predictor, and a rate that loads it about as much.

    With `needs_labels` every one has a predictor, since k has no effect without one.
    """
    scenario, random = source.scenario, np.random.default_rng(seed)
    if count == 0:
        return
    if scenario.workload.sessions:
        own_rate = math.nan if scenario.workload.concurrency else _rate_at_full_cache(source)
        yield from (_sessions_on_another_server(source, own_rate, random) for _ in range(count))
        return
    load = _rate_to_vary(source, "variants") / _saturation(scenario)
    for index in range(count):
        server = dict(scenario.engine, fit=None) | _server_like(scenario.engine, random)
        variant = resolve(scenario, engine=server, workload={"load_at": None})
        if not scenario.workload.load:
            variant = resolve(variant, workload={"rate": load * _saturation(variant)})
        predictor = _predictor(index % (2 if needs_labels else 3), random)
        if ranks_requests(scenario.predictor):  # its classes mean something else
            predictor = scenario.predictor
        with warnings.catch_warnings(action="ignore"):  # the scenario itself has given them
            varied = Source(resolve(variant, predictor=dict(predictor)))
        yield varied


def _sessions_on_another_server(source: Source, own_rate: float, random: np.random.Generator) -> Source:
    """Their load is on the cache. In an open loop, they also get a schedule of their own."""
    scenario = source.scenario
    server = dict(scenario.engine, fit=None) | _server_like(scenario.engine, random)
    server |= {"token_budget": random.choice(_SESSION_BUDGETS).item()}
    variant, workload = source.on_engine(**server), scenario.workload
    if workload.concurrency:
        growth = variant.scenario.engine.kv_capacity / scenario.engine.kv_capacity
        return variant.in_flight(max(round(workload.concurrency * growth), 1))
    speed = _rate_at_full_cache(variant) / own_rate
    rate = workload.rate or _rate_to_vary(source, "variants")
    seconds = count_starts(source.draw(_SAMPLE_SEEDS[0])) / (np.mean(rate) * speed)
    starts = np.sort(random.uniform(0, seconds, _STRETCHES))
    schedule = [*zip(starts.tolist(), (2 ** random.uniform(*_SWING, _STRETCHES)).tolist(), strict=True)]
    return variant.at_rate(np.multiply(rate, speed).tolist(), schedule=schedule)


def _rate_at_full_cache(source: Source) -> float:
    """The sessions a second that default QBA serves, with as many in flight as have room in the cache."""
    requests = source.draw(_SAMPLE_SEEDS[0])
    sessions, contexts = (
        count_starts(requests),
        source.scenario.engine.kv_capacity / requests.prompt_tokens.mean(),
    )
    metrics = mean_metrics(QBA(), source.in_flight(min(math.ceil(contexts), sessions)), _SAMPLE_SEEDS[:3])
    return metrics["turns_per_hour"] / 3600 * sessions / len(requests.arrival)


def at_loads(source: Source, loads: tuple[float, float] | None) -> Source:
    """With each episode's rate drawn between these multiples of the source's own."""
    workload = source.scenario.workload
    if loads is None or (workload.sessions and workload.concurrency):
        return source
    if own := workload.load:
        return Source(resolve(source.scenario, workload={"load": [np.mean(own) * load for load in loads]}))
    rate = _rate_to_vary(source, "loads")
    return source.at_rate([rate * load for load in loads])


def mean_rate(source: Source) -> float:
    """As `workload.rate` counts it, or 0 in a closed loop and where all arrive at once."""
    if rate := source.scenario.workload.rate:
        return float(np.mean(rate))
    drawn = [source.draw(seed) for seed in _SAMPLE_SEEDS]
    count = np.mean([count_starts(each) for each in drawn])
    span = np.mean([each.arrival[-1] for each in drawn])
    return float(count / span) if span and not source.scenario.workload.concurrency else 0.0


def _rate_to_vary(source: Source, setting: str) -> float:
    if source.scenario.workload.concurrency:
        raise InputError(f"a closed loop sets its own rate; give a recipe file without {setting}")
    if not (rate := mean_rate(source)):
        raise InputError("the requests all arrive at once, so their rate cannot be varied; set workload.rate")
    return rate


def _server_like(engine: Engine, random: np.random.Generator) -> dict[str, Any]:
    times = ("base_time", "time_per_token", "time_per_kv_token")
    kv_capacity = engine.kv_capacity * 2 ** random.uniform(-0.5, 1.5)
    timing = {name: getattr(engine, name) * 2 ** random.uniform(-1, 1) for name in times}
    if engine.time_per_pair:  # both are arithmetic
        timing["time_per_pair"] = (
            engine.time_per_pair * timing["time_per_token"] / (engine.time_per_token or np.inf)
        )
    if engine.server != "vllm":  # its other settings are the paper's, and not knobs
        return timing
    most = MAX_CACHED_BLOCKS * (engine.block_size or 1) if engine.prefix_caching else MAX_KV_TOKENS
    kv_capacity = min(kv_capacity, most)
    return timing | {
        "kv_capacity": round(max(kv_capacity, (engine.max_model_len or 0) + 2 * (engine.block_size or 0))),
        "token_budget": random.choice(_BUDGETS).item(),
        "max_running": random.choice(_RUNNING).item(),
        "watermark": random.choice(_WATERMARKS).item(),
    }


def _predictor(kind: int, random: np.random.Generator) -> Predictor:
    """One of lengths, one of labels alone, or none."""
    if kind == 0:
        return Predictor(log_error=random.uniform(0.2, 1))
    if kind == 1:
        return Predictor(short_to_long=random.uniform(0, 0.1), long_to_short=random.uniform(0, 0.3))
    return Predictor(enabled=False)


def _saturation(scenario: Scenario) -> float:
    with warnings.catch_warnings(action="ignore"):
        return Source(resolve(scenario, workload={"rate": 1})).mean_saturation(_SAMPLE_SEEDS)


class Resampled(Source):
    """A training seed keeps its window's times, and draws the requests for them from a few others.

    That needs `workload.load` to keep the server as busy, and would break shared prefixes. Otherwise, and
    for other seeds, it is the plain source.
    """

    def __init__(self, source: Source) -> None:
        vars(self).update(vars(source), _saturations={})

    def _resamples(self, seed: int) -> bool:
        can = self.windows and self.scenario.workload.load and not self.windows.prefixes
        return bool(can) and seed in TRAINING_SEEDS

    def _requests_key(self, seed: int) -> int:
        return seed if self._resamples(seed) else super()._requests_key(seed)

    def _columns(self, seed: int, rate: float | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
        columns, uniforms = super()._columns(seed, rate)
        if not (self.windows and self._resamples(seed)):
            return columns, uniforms
        random = side_stream(seed, "resampling")
        seeds = random.randint(TRAINING_SEEDS.start, TRAINING_SEEDS.stop, _DONORS, np.int64).tolist()
        donors = [self.windows.take(each, None) for each in seeds]
        pool = {name: np.concatenate([donor[name] for donor in donors]) for name in columns}
        weights = np.prod([pool[name] ** random.uniform(*tilts) for name, tilts in _TILTS.items()], axis=0)
        rows = random.choice(len(weights), self.episode_length, p=weights / weights.sum())
        drawn = {name: column[rows] for name, column in pool.items()}
        return drawn | {"arrival": columns["arrival"]}, uniforms
