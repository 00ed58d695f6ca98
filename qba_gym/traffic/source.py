"""A scenario's supply of workloads, one for each seed."""

import contextlib
import copy
import statistics
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qba_gym._checks import InputError
from qba_gym.engine.requests import (
    NO_PREFIXES,
    ONE_SHARED_PREFIX,
    REPORTING_SEEDS,
    TRAINING_SEEDS,
    VALIDATION_SEEDS,
    Requests,
    check_fit,
    check_seed,
    draw_setting,
    longest_servable,
    rows_of,
    side_stream,
)
from qba_gym.scenario import Engine, Scenario, resolve
from qba_gym.scenario.resolving import has_tiers, suiting_trace
from qba_gym.scenario.sections import ranks_requests
from qba_gym.traffic import generator
from qba_gym.traffic.labels import label, long_cutoff
from qba_gym.traffic.pacing import levelled, paced
from qba_gym.traffic.saturation import saturation_of

if TYPE_CHECKING:
    from qba_gym.traffic.windows import Windows

_SESSION_COLUMNS = ("session", "turn", "after", "think", "joins")
_NO_LOAD = (
    "sessions have no one rate that fills a server, so they have no load; set workload.rate, in sessions a "
    "second, or workload.concurrency"
)
_REMEMBERED = 100_000  # saturation rates


class Source:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        workload = scenario.workload
        _warn_of_fit(scenario.engine)
        self.windows: Windows | None = None
        self._pacing = resolve(scenario, engine=workload.load_at if workload.load else None).engine
        self._all_fit, self._saturations = False, dict[tuple[int, int], np.ndarray]()
        if workload.trace is not None:
            self.windows = _windows_of(scenario)
            self.scenario = suiting_trace(scenario, self.windows.names)
        _warn_of_ignored(self.scenario)
        self._check_share()
        self.priorities: set[int] = set()  # of its requests, if the scenario makes anything of them
        if has_tiers(scenario):
            self.priorities = (self.windows and self.windows.priorities()) or {*(workload.priorities or [0])}
            _warn_of_absent_tiers(scenario, self.priorities)
        has_own = self.windows and self.windows.prefixes
        shares_one = workload.shared_prefix and scenario.engine.prefix_caching
        self.prefixes = has_own or (ONE_SHARED_PREFIX if shares_one else NO_PREFIXES)
        self.episode_length = (
            self.windows.episode_length if self.windows else workload.requests or generator.DEFAULT_REQUESTS
        )
        self._check_warmup(self.episode_length)

    def _check_warmup(self, length: int) -> None:
        if (warmup := self.scenario.workload.warmup) >= length:
            raise InputError(
                f"workload.warmup ({warmup:,}) leaves none of the {length:,} requests to measure; lower it"
            )

    @property
    def has_lengths(self) -> bool:
        """Whether the scheduler has predictions of lengths."""
        predictor, columns = self.scenario.predictor, self.windows.names if self.windows else ()
        is_modelled = predictor.learned or predictor.function is not None or predictor.log_error is not None
        return predictor.enabled and (is_modelled or "predicted_tokens" in columns)

    @property
    def tells_true_classes(self) -> bool:
        """On real traffic, where no server could know them. Generated traffic takes them as its premise."""
        predictor = self.scenario.predictor
        is_blurred = predictor.short_to_long or predictor.long_to_short or ranks_requests(predictor)
        is_blurred = is_blurred or predictor.long_by == "cache"
        is_told = self.windows and predictor.enabled and "predicted_long" not in self.windows.names
        return bool(is_told and not is_blurred and not self.has_lengths)

    def _check_share(self) -> None:
        predictor = self.scenario.predictor
        if predictor.long_share is not None and not (self.has_lengths or predictor.long_by == "size"):
            raise InputError(
                "long_share ranks predicted lengths, and there are none; set predictor.learned, "
                'log_error or long_by = "size", or move the true classes with workload.long_quantile'
            )

    def draw(self, seed: int) -> Requests:
        seed, workload = check_seed(seed), self.scenario.workload
        if self.windows:
            if seed in TRAINING_SEEDS and self.windows.trace.columns:  # training reaches every row in the end
                self.check_every_seed()
            self.check([seed])
        rate = workload.rate and draw_setting(workload.rate, seed, "rate")
        stretches = max(round(self.episode_length / (workload.load_every or np.inf)), 1)
        if load := workload.load and draw_setting(workload.load, seed, "load"):
            rate = load * self.saturation(seed) if stretches == 1 else 1.0
        columns, uniforms = self._columns(seed, rate)
        if load and stretches > 1:
            columns["arrival"] = levelled(
                columns["arrival"], load * self._stretch_saturations(seed, stretches)
            )
        columns["arrival"] = paced(columns["arrival"], workload, seed)
        self._check_warmup(length := len(columns["arrival"]))
        if workload.concurrency:  # the engine sets the later ones as clients become free
            columns["arrival"] = np.zeros(length)
        priority = columns.get("priority")
        if priority is None and (shares := workload.priorities):
            chances = np.array([*shares.values()]) / sum(shares.values())
            priority = side_stream(seed, "priorities").choice([*shares], length, p=chances)
            priority = priority[np.arange(length) - columns.get("turn", 0)]  # a session has one
        links: dict[str, Any] = {name: columns[name] for name in _SESSION_COLUMNS if workload.sessions}
        requests = label(self.scenario, seed, columns, uniforms[:length])
        return self._with_prefixes(requests._replace(priority=priority, **links))

    def saturation(self, seed: int) -> float:
        """The rate that FCFS can sustain on this seed's requests: in a fleet, a lone server's for each."""
        return self._stretch_saturations(seed, 1).item()

    def _stretch_saturations(self, seed: int, count: int) -> np.ndarray:
        if self.scenario.workload.sessions:
            raise InputError(_NO_LOAD)
        key = self._requests_key(seed), count
        if key not in self._saturations:
            columns, nobody = self._columns(seed, None)[0], np.zeros(self.episode_length, bool)
            lengths = columns["prompt_tokens"], columns["response_tokens"]
            requests = self._with_prefixes(Requests(seed, columns["arrival"], *lengths, nobody, nobody, None))
            if len(self._saturations) >= _REMEMBERED:
                self._saturations.clear()
            stretches = np.array_split(np.arange(self.episode_length), count)
            self._saturations[key] = np.array(
                [saturation_of(self._pacing, rows_of(requests, rows)) for rows in stretches]
            )
        return self._saturations[key] * self.scenario.fleet.replicas

    def _requests_key(self, seed: int) -> int:
        return self.windows.first_row(seed) if self.windows else seed

    def mean_saturation(self, seeds: Sequence[int]) -> float:
        return statistics.harmonic_mean([self.saturation(seed) for seed in self.one_per_sample(seeds)])

    def _columns(self, seed: int, rate: float | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """And a uniform draw for each request, if predictions are flipped."""
        predictor = self.scenario.predictor
        flips = self.episode_length if predictor.short_to_long or predictor.long_to_short else 0
        if self.windows:
            return self.windows.take(seed, rate), side_stream(seed, "labels").random_sample(flips)
        return generator.generate(self.scenario.workload, seed, flips, *self._longest(), rate)

    def typical_cutoff(self, seeds: Iterable[int] = VALIDATION_SEEDS[:5]) -> float:
        """One cutoff between short and long for all episodes, since a live server has no episodes."""
        if (fixed := self.scenario.workload.long_tokens) is not None:
            return fixed
        responses = np.concatenate([self.draw(seed).response_tokens for seed in seeds])
        return float(long_cutoff(self.scenario.workload, responses))

    def _with_prefixes(self, requests: Requests) -> Requests:
        if len(self.prefixes.names) == 0:
            return requests
        if self.windows and self.windows.prefixes:
            named = self.windows.prefixes_in(requests.seed, requests._asdict())
        else:
            named = {
                "prefix_tokens": np.minimum(requests.prompt_tokens, self.scenario.workload.shared_prefix)
            }
        return requests._replace(**named, prefixes=self.prefixes)

    def _longest(self) -> tuple[int, int]:
        """The generator's tail has no end, so without a limit it stops at what the engine can hold."""
        limit = self.scenario.workload.max_tokens
        return (limit, limit) if limit else longest_servable(self.scenario.engine)

    def check_every_seed(self) -> None:
        """Refuse now if any seed could give a request that cannot fit."""
        if self.windows and not self._all_fit:
            self.windows.check_split(self.scenario.engine)
        elif not self.windows:
            prompt, response = np.array(self._longest())[:, None]
            check_fit(self.scenario.engine, prompt, response, lambda _: "the longest generated request")
        self._all_fit = True

    def check(self, seeds: Iterable[int]) -> None:
        """Refuse now if one of these seeds gives a request that cannot fit."""
        if not self.windows:
            with contextlib.suppress(InputError):  # if the longest fits, nothing needs to be drawn
                self.check_every_seed()
        for seed in () if self._all_fit else seeds:
            if self.windows:
                self.windows.check_window(self.scenario.engine, seed)
            else:
                columns, _ = generator.generate(self.scenario.workload, seed, 0, *self._longest())
                lengths = columns["prompt_tokens"], columns["response_tokens"]
                check_fit(self.scenario.engine, *lengths, f"seed {seed}: request {{}}".format)

    def narrowed_to(self, seeds: Iterable[int]) -> "Source":
        """A source for these seeds alone, which a worker can use without the whole trace or its file."""
        narrow = copy.copy(self)
        narrow._saturations = {}  # or each task would carry all that the others have found
        if self.windows:
            workload = self.scenario.workload.model_copy(update={"trace": self.windows.trace.name})
            narrow.scenario = self.scenario.model_copy(update={"workload": workload})
            narrow.windows = self.windows.narrowed_to(seeds, workload)
        return narrow

    def at_rate(self, rate: Any, **pacing: Any) -> "Source":
        """The same supply, with another `workload.rate`, and perhaps `schedule`."""
        return self._with(workload={"rate": rate, **pacing})

    def in_flight(self, concurrency: int) -> "Source":
        """The same supply, with another `workload.concurrency`."""
        return self._with(workload={"concurrency": concurrency})

    def on_engine(self, **engine: Any) -> "Source":
        """The same arrivals for a server with other knobs, which `workload.load` would otherwise follow."""
        return self._with(engine=engine)

    def labelled(self, **predictor: Any) -> "Source":
        """The same requests, put into classes in another way."""
        changed = self._with(predictor=predictor) if predictor else self
        changed._check_share()
        return changed

    def in_fleet(self, **fleet: Any) -> "Source":
        return self._with(fleet=fleet)

    def _with(self, **sections: Any) -> "Source":
        changed = copy.copy(self)
        changed.scenario = resolve(self.scenario, **sections)
        return changed

    def samples_of(self, seeds: Sequence[int]) -> list[int]:
        """The independent sample that each seed belongs to: its window on a trace, and otherwise itself."""
        return [self.windows.index(seed) if self.windows else seed for seed in seeds]

    def one_per_sample(self, seeds: Sequence[int]) -> list[int]:
        return list(dict(zip(self.samples_of(seeds), seeds, strict=True)).values())

    def one_per_episode(self, seeds: Sequence[int]) -> list[int]:
        first: dict[Hashable, int] = {}
        for seed in seeds:
            first.setdefault(self.episode_key(seed), seed)
        return list(first.values())

    def warn_of_repeats(self, seeds: Sequence[int]) -> None:
        if self.scenario.workload.parts and list(seeds) in (list(REPORTING_SEEDS), list(VALIDATION_SEEDS)):
            return  # that is how one asks for a whole part
        if (windows := len(self.one_per_sample(seeds))) < len(seeds):
            warnings.warn(
                f"{len(seeds)} seeds repeat the same {windows} window(s) of the trace, so they are {windows} "
                "independent sample(s); a lower workload.requests gives more windows",
                stacklevel=4,
            )

    def episode_key(self, seed: int) -> Hashable:
        """Equal for seeds that give exactly the same episode."""
        workload, predictor = self.scenario.workload, self.scenario.predictor
        noise = (predictor.short_to_long, predictor.long_to_short, predictor.log_error, predictor.function)
        if (
            self.windows is None
            or any(noise)
            or (workload.priorities and "priority" not in self.windows.names)
            or self.scenario.engine.jitter
            or workload.drift
            or isinstance(workload.rate or workload.load, tuple)
        ):
            return seed
        return self.windows.first_row(seed)


def _windows_of(scenario: Scenario) -> "Windows":
    from qba_gym.traffic.sessions import SessionWindows  # pandas and Arrow are slow to import
    from qba_gym.traffic.traces.shared import open_trace
    from qba_gym.traffic.windows import Windows

    workload, caches = scenario.workload, scenario.engine.prefix_caching
    trace = open_trace(workload, hashes=bool(caches))
    if trace.sessions is None:
        if workload.max_think is not None:
            warnings.warn("workload.max_think has no effect, since no turn waits; remove it", stacklevel=4)
        return Windows(trace, workload, caches)
    if workload.load:
        raise InputError(_NO_LOAD)
    windows = SessionWindows(trace, workload, caches)
    if too_long := windows.too_long_for(scenario.engine):
        warnings.warn(too_long, stacklevel=4)
    return windows


def _warn_of_absent_tiers(scenario: Scenario, present: set[int]) -> None:
    remedy = "set workload.priorities, or give the trace a priority column"
    if absent := {*(scenario.objective.tiers or ())} - present:
        warnings.warn(
            f"objective.tiers has priority {min(absent)}, but requests have only {sorted(present)}; correct "
            f"it, or {remedy}",
            stacklevel=3,
        )
    if scenario.engine.scheduling_policy == "priority" and len(present) == 1:
        setting = "tier_quota" if scenario.engine.tier_quota else "scheduling_policy"
        warnings.warn(
            f"engine.{setting} has no effect, since all requests have one priority; {remedy}", stacklevel=3
        )


def _warn_of_fit(engine: Engine) -> None:
    if engine.fit and engine.fit.is_estimate:
        warnings.warn(
            "this server is an estimate from its specification, and its times may be off by a third; measure "
            "it, and use `qba-gym calibrate`",
            stacklevel=3,
        )
    if engine.fit and engine.fit.is_poor:
        warnings.warn(
            "this server's calibration fitted its logs poorly, so these results may be far off; calibrate "
            "again with the server's own token_budget, max_running and kv_capacity",
            stacklevel=3,
        )
    if engine.fit and engine.fit.kv_capacity_is_assumed:
        warnings.warn(
            f"this server's KV cache was not recorded, and is assumed to hold {engine.kv_capacity:,} tokens; "
            "set engine.kv_capacity to the size that vLLM logs at start-up",
            stacklevel=3,
        )


def _warn_of_ignored(scenario: Scenario) -> None:
    workload, objective = scenario.workload, scenario.objective
    tail = ["short_tail_weight", "long_tail_weight", "tail_power"]
    is_by_other = scenario.predictor.long_by != "cache"
    of_load = sorted({"load_at", "load_every"} & workload.model_fields_set)  # a preset's go with its load
    for settings, keys, is_ignored, reason in (
        (workload, of_load, not workload.load, "without workload.load"),
        (workload, ["drift_period"], not workload.drift, "without workload.drift"),
        (workload, ["drift"], workload.concurrency, "in a closed loop"),
        (workload, ["long_quantile"], workload.long_tokens is not None, "beside workload.long_tokens"),
        (workload, ["shared_prefix"], not scenario.engine.prefix_caching, "without prefix caching"),
        (scenario.engine, ["knee_tokens"], scenario.engine.timing != "knee", 'under the timing "roofline"'),
        (scenario.engine, ["protect_cache"], is_by_other, 'unless predictor.long_by is "cache"'),
        (objective, tail, objective.measure == "slo", 'under the measure "slo"'),
    ):
        for key in keys if is_ignored else ():
            if getattr(settings, key) != type(settings).model_fields[key].default:
                name = f"{type(settings).__name__.lower()}.{key}"
                warnings.warn(f"{name} has no effect {reason}; remove it", stacklevel=3)
