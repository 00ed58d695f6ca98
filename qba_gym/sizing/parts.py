"""The scenario as a real server would meet it, cut into one part to search on and another to report on."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from qba_gym._checks import InputError, spelled
from qba_gym.engine.requests import REPORTING_SEEDS, VALIDATION_SEEDS
from qba_gym.scenario import Predictor, Scenario, resolve
from qba_gym.scenario.engine import needs_measured_server
from qba_gym.scenario.resolving import MEASURED_SERVER
from qba_gym.traffic.source import Source
from qba_gym.vllm.plan import AGING_WINDOW

SEARCHED_SHARE = 0.4  # of a trace that has no `parts`
_WINDOWS, _SHORTEST_WINDOW, _LONGEST_WINDOW = 8, 100, 2000  # in the rest of it
_SEARCH_REQUESTS, _REPORT_REQUESTS, _FEWEST_SAMPLES = 8000, 24_000, 4
_LONGEST_SIZED = 50_000  # requests


class Part(NamedTuple):
    scenario: Scenario
    seeds: Sequence[int]


class Load(NamedTuple):
    """What the rates of a recommendation are to be compared with."""

    is_generated: bool
    window: int  # the requests over which a rate is the mean
    peak: float | None  # the rate of the busiest window anywhere in the trace, if it has times
    lengths: tuple[int, int]  # the mean prompt and response


def load_of(part: Part) -> Load:
    with warnings.catch_warnings(action="ignore"):  # they have been given
        sample = Source(part.scenario).draw(part.seeds[0])
        lengths = round(sample.prompt_tokens.mean()), round(sample.response_tokens.mean())
        load = Load(part.scenario.workload.trace is None, len(sample.arrival), None, lengths)
        try:
            windows = Source(resolve(part.scenario, workload={"rate": None})).windows
        except InputError:  # a log of lengths alone
            return load
    if windows is None:
        return load
    arrival, window = windows.trace.columns["arrival"], load.window
    shortest = float((arrival[window - 1 :] - arrival[: len(arrival) - window + 1]).min())
    return load._replace(peak=window / shortest if shortest else None)


def at_own_pace(given: Scenario, part: Part) -> Scenario:
    """The part's scenario, with the given trace as one episode, or its busiest stretch if it is very long."""
    whole = {"rate": None, "requests": None, "parts": None, "split": given.workload.split}
    return busiest(resolve(part.scenario, workload=whole), _LONGEST_SIZED)


def busiest(scenario: Scenario, requests: int) -> Scenario:
    """With its split narrowed to the shortest stretch of so many requests."""
    with warnings.catch_warnings(action="ignore"):
        windows = Source(resolve(scenario, workload={"requests": 1, "warmup": 0})).windows
    assert windows is not None
    arrival = windows.trace.columns["arrival"]
    first, end = (round(share * len(arrival)) for share in scenario.workload.split)
    if end - first <= requests:
        return scenario
    first += int((arrival[first + requests : end] - arrival[first : end - requests]).argmin())
    return resolve(scenario, workload={"split": (first / len(arrival), (first + requests) / len(arrival))})


def parts_of(given: Scenario) -> tuple[Part, Part]:
    scenario = resolve(
        _on_vllm(given), workload={"rate": 1}, fleet={"replicas": 1}
    )  # the search sets the rate
    source = Source(scenario)
    scenario = source.scenario
    if not _has_predictor(source):
        scenario = resolve(scenario, predictor={"enabled": False})
    searched, reported = _cut(scenario, source)
    with warnings.catch_warnings(action="ignore"):  # they have just been given
        cutoff = {"long_tokens": round(Source(searched).typical_cutoff())}
        return (
            _part(resolve(searched, workload=cutoff), VALIDATION_SEEDS, _SEARCH_REQUESTS),
            _part(resolve(reported, workload=cutoff), REPORTING_SEEDS, _REPORT_REQUESTS),
        )


def _on_vllm(scenario: Scenario) -> Scenario:
    moved = resolve(scenario, engine={"server": "vllm", "aging_reference": "history"})
    remedy = "for advice on your own server, give the scenario that `qba-gym calibrate --out` writes"
    if needs_measured_server(spelled(moved.engine), scenario.workload.trace is not None):
        warnings.warn(f"no timing was given, so this advice is for {MEASURED_SERVER}; {remedy}", stacklevel=4)
    elif scenario.engine.server != "vllm":
        warnings.warn(
            f"this scenario is on the paper's server, so its timing is run on vLLM's instead; {remedy}",
            stacklevel=4,
        )
    return moved


def _has_predictor(source: Source) -> bool:
    """On generated traffic a simulated scheduler is told the true classes, which no real one is."""
    predictor, is_logged = (
        source.scenario.predictor,
        source.windows and "predicted_long" in source.windows.names,
    )
    has_labels = predictor.long_by == "response" and (is_logged or predictor != Predictor())
    return source.has_lengths or (predictor.enabled and bool(has_labels))


def _cut(scenario: Scenario, source: Source) -> tuple[Scenario, Scenario]:
    workload = scenario.workload
    if source.windows is None:
        return scenario, scenario
    (start, end), shares = workload.split, workload.parts or (1, SEARCHED_SHARE, 1 - SEARCHED_SHARE)
    rows = int(len(source.windows.trace.columns["arrival"]) * (end - start))
    fitting = min(int(rows * shares[2]) // _WINDOWS, int(rows * min(shares)) - 1)
    length = workload.requests or min(max(fitting, _SHORTEST_WINDOW), _LONGEST_WINDOW)
    if (needed := int(length / min(*shares, shares[2] / 2)) + 1) > rows:
        remedy = "lower workload.requests" if workload.requests else "give a longer log"
        raise InputError(
            f"searching on one part of the traffic and reporting on another takes {needed:,} requests, and "
            f"the trace has {rows:,}; {remedy}"
        )
    scenario = resolve(scenario, workload={"requests": length})
    if workload.parts:
        return scenario, scenario
    middle = start + SEARCHED_SHARE * (end - start)
    searched, reported = (
        resolve(scenario, workload={"split": ends}) for ends in ((start, middle), (middle, end))
    )
    return searched, reported


def _part(scenario: Scenario, seeds: Sequence[int], requests: int) -> Part:
    source = Source(scenario)
    if source.episode_length > AGING_WINDOW and not scenario.engine.aging_window:  # as in the plug-in
        scenario = resolve(scenario, engine={"aging_window": AGING_WINDOW})
    count = max(requests // source.episode_length, _FEWEST_SAMPLES)
    return Part(scenario, source.one_per_sample(seeds)[:count])
