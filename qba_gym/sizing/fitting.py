"""The timing that replays the logs best, and the others that do about as well."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from qba_gym._checks import InputError
from qba_gym.scenario import Engine, step_time
from qba_gym.scenario.timing import COEFFICIENTS, Rival, Timing
from qba_gym.sizing.estimating import Machine, timing_of
from qba_gym.sizing.logs import LATENCY, TPOT, TTFT, Log
from qba_gym.sizing.replay import Replay, engine_of

_STRETCHES, _GROUPS, _SMALLEST_GROUP = 10, 4, 3
_TINY = 1e-9
_OUTLIER = 0.2  # a residual beyond this counts in proportion, and not by its square
# The usual time_per_pair over time_per_token, and the factor by which it may differ, by whether the model is
# known.
_PAIR_RATIO, _PAIR_DOUBT = 1 / 25_000, {False: 4.0, True: 2.0}
_LONG_PROMPT = 8000  # from here on attention is a seventh of a prompt's time

# The search is bounded by work, not by the clock, so that it gives the same answer on every machine.
_WORK, _MAX_EVALUATIONS, _POPULATION = 1.2e10, 18_000, 6
_QUARTERS = 4
_STEP_WIDTHS = (0.03, 0.01, 1e-3, 1e-4, 1e-7)
# Where logs leave a choice, the plainer server wins: at the top of its range, each of these raises the error
# by this share, and so does an overhead of 0.1 s.
_PENALTIES = {"lone_token_time": 0.2, "time_per_kv_token": 0.3, "time_per_token": 0.5}
_OVERHEAD_PENALTY = 0.1
# On a known GPU, the server nearest to its peaks wins instead. The less a time varies between GPUs, the more
# it weighs.
_PEAK_PENALTIES = {"base_time": 1.8, "expert_time": 1.8, "time_per_token": 0.7, "time_per_kv_token": 0.17}
_MARGIN = 1.2  # by which synchronous scheduling, or a shared prefix, must cut the error

_FORM_ERROR = 0.02  # by which no smooth curve follows a GPU's times, which rise in steps
_BLOCKS = 6  # of a log's residuals: each half of each of its three times
_CHI_SQUARED = 12.6  # at 95%, for six coefficients
_NEGLIGIBLE = 0.1  # of a coefficient's plausible range
_REFINING_STEPS, _PROPOSALS = 5, 4


class Premises(NamedTuple):
    """What a fit takes as given. The `known` coefficients keep their values in `engine`."""

    engine: Engine
    known: Collection[str]
    shared_prefix: int
    machine: Machine | None

    def with_engine(self, **settings: Any) -> "Premises":
        return self._replace(engine=self.engine.model_copy(update=settings))


class Problem:
    """A *point* holds each coefficient in `names` as a share of its plausible range.

    The knee's range ends where the tokens under it would take all of `base_time`. That of `time_per_pair`
    follows `time_per_token`, to which it is tied unless `frees_pairs` is set or the prompts can tell them
    apart.
    """

    def __init__(self, premises: Premises, logs: Sequence[Log], frees_pairs: bool = False) -> None:
        engine, known, shared_prefix, machine = self.premises = premises
        self._floors = machine.floors if machine else {}
        usual = timing_of(machine) if machine else {"time_per_pair": _PAIR_RATIO, "time_per_token": 1.0}
        # A mixture's step is mostly launches and a few experts, so there the usual times are the likeliest.
        self._likeliest = usual if machine and machine.expert_share else self._floors
        self._pair_ratio, doubt = usual["time_per_pair"] / usual["time_per_token"], _PAIR_DOUBT[bool(machine)]
        bounds = _plausible_bounds(premises, logs, self._floors)
        if engine.timing == "knee":
            bounds["knee_tokens"] = 0, 1
        if frees_pairs or _show_attention(logs):
            bounds["time_per_pair"] = -math.log(doubt), math.log(doubt)
        self.names = [name for name in bounds if name not in known]
        if not self.names:
            raise InputError("engine sets every coefficient, which leaves nothing to fit; remove some")
        self._low, self._high = np.array([bounds[name] for name in self.names], float).T
        self.replays = [Replay(engine, log, shared_prefix) for log in logs]
        self._groups = [_Groups(log) for log in logs]
        # Every log counts the same, whatever its length.
        self._weights = np.concatenate([np.full(groups.count, groups.count**-0.5) for groups in self._groups])
        self._weights /= np.sqrt(np.mean(self._weights**2))

    def coefficients(self, point: np.ndarray) -> dict[str, float]:
        engine = self.premises.engine
        values = dict(zip(self.names, (self._low + point * (self._high - self._low)).tolist(), strict=True))
        per_token = values.get("time_per_token", engine.time_per_token)
        if "time_per_pair" not in self.premises.known:
            values["time_per_pair"] = per_token * self._pair_ratio * math.exp(values.get("time_per_pair", 0))
        if "knee_tokens" in values:
            values["knee_tokens"] *= min(values.get("base_time", engine.base_time) / (per_token + _TINY), 1e6)
        return values

    def timing(self, point: np.ndarray) -> Engine:
        return self.premises.engine.model_copy(update=self.coefficients(point))

    def point_like(self, other: "Problem", point: np.ndarray) -> np.ndarray:
        """For a problem on the same logs. What that one lacks is put in the middle of its range."""
        shares = dict(zip(other.names, point, strict=True))
        return np.array([shares.get(name, 0.5) for name in self.names])

    def error(self, point: np.ndarray) -> float:
        """What the search minimises: the misfit, raised for a less plausible server."""
        coefficients, shares = self.coefficients(point), zip(self.names, point, strict=True)
        penalties = {name: _PENALTIES.get(name, 0) * share**2 for name, share in shares}
        for name in _PEAK_PENALTIES.keys() & penalties.keys() & self._floors.keys():
            penalties[name] = (
                _PEAK_PENALTIES[name] * math.log(coefficients[name] / self._likeliest[name]) ** 2
            )
        for_overhead = _OVERHEAD_PENALTY * (coefficients.get("request_overhead", 0) / 0.1) ** 2
        return self.misfit(point) * (1 + (sum(penalties.values()) + for_overhead))

    def misfit(self, point: np.ndarray) -> float:
        """About the typical relative error of a time."""
        return math.sqrt(np.mean(2 * _OUTLIER**2 * (np.hypot(1, self.residuals(point) / _OUTLIER) - 1)))

    def residuals(self, point: np.ndarray) -> np.ndarray:
        """The log of simulated over measured, for each group and time."""
        coefficients, pairs = self.coefficients(point), zip(self.replays, self._groups, strict=True)
        ratios = [groups.ratios(replay.times(coefficients)) for replay, groups in pairs]
        return np.log(np.concatenate(ratios) + _TINY) * self._weights

    def evaluations(self) -> int:
        """How many one search can afford, by roughly the nanoseconds that each takes."""
        self.residuals(np.full(len(self.names), 0.3))
        work = sum(60_000 + 30 * each.totals.batches + 3000 * len(each.requests) for each in self.replays)
        return int(min(_WORK / work, _MAX_EVALUATIONS)) // 3


class _Groups:
    """A log's requests, cut into stretches, and those into the groups whose mean times are compared."""

    def __init__(self, log: Log) -> None:
        rows = np.arange(log.cold, log.length)
        count = np.clip(len(rows) // max(log.clients or 0, _SMALLEST_GROUP), 1, _STRETCHES)
        stretches = np.array_split(rows, count)
        groups = [group for stretch in stretches for group in _split(log, stretch)]
        self._rows = np.concatenate(groups)
        self._starts = np.cumsum([0, *map(len, groups[:-1])])
        self._is_known = ~np.isnan(log.times[:, self._rows])
        self._sizes = np.add.reduceat(self._is_known, self._starts, axis=1, dtype=int).clip(1)
        self._measured = self._means(log.times)
        # Added to both sides, so that the few requests that met an empty server do not outweigh the rest.
        self._cushion = np.repeat(
            np.ma.masked_invalid(log.times[:, rows]).mean(axis=1).filled(0), len(groups)
        )
        self._is_timed = self._measured > 0
        self.count = int(self._is_timed.sum())

    def ratios(self, simulated: np.ndarray) -> np.ndarray:
        ratios = (self._means(simulated) + self._cushion)[self._is_timed]
        return (ratios / (self._measured + self._cushion)[self._is_timed]) ** 2

    def _means(self, times: np.ndarray) -> np.ndarray:
        known = np.where(self._is_known, times[:, self._rows], 0)
        return (np.add.reduceat(known, self._starts, axis=1) / self._sizes).ravel()


def _split(log: Log, stretch: np.ndarray) -> list[np.ndarray]:
    """Which of a closed loop's requests catches which batch is luck, so they are grouped by length."""
    if not log.clients:
        return list(stretch[:, None])
    prompts = log.requests.prompt_tokens[stretch]
    most = _GROUPS if prompts.max() > 1.5 * prompts.min() else 1
    parts = np.clip(len(stretch) // _SMALLEST_GROUP, 1, most)
    return np.array_split(stretch[prompts.argsort(kind="stable")], parts)


def _plausible_bounds(
    premises: Premises, logs: Sequence[Log], floors: dict[str, float]
) -> dict[str, tuple[float, float]]:
    """The logs give ceilings, so that nothing is specific to one GPU, and a specification gives floors."""
    step, first_token, per_token, per_kv_token = np.min([_ceilings(premises, log) for log in logs], axis=0)
    bounds = {
        "base_time": (floors.get("base_time", step / 100), 1.3 * step),
        "time_per_token": (floors.get("time_per_token", 0), 3 * per_token),
        "time_per_kv_token": (floors.get("time_per_kv_token", 0), 1.3 * per_kv_token),
        "request_overhead": (0, first_token),
    }
    if "expert_share" in premises.known:  # a lone token reads that share of the experts, and a prompt most
        prompt = min(np.quantile(log.requests.prompt_tokens, 0.02) for log in logs)
        share = premises.engine.expert_share
        ceiling = min(step / share, first_token / (1 - (1 - share) ** prompt))
        bounds["expert_time"] = floors.get("expert_time", 0), 1.3 * ceiling
    for name, (floor, ceiling) in bounds.items():
        if floor > ceiling and name not in premises.known:
            raise InputError(
                f"these logs are faster than that GPU can run that model, by their {name}; check "
                "gpu, gpus, model and shared_prefix, or leave out the gpu and model"
            )
    if any(log.times[LATENCY].sum() < 2 * log.duration for log in logs):  # fewer than two in flight
        bounds["lone_token_time"] = 0, 0.7 * step
    return bounds


def _show_attention(logs: Sequence[Log]) -> bool:
    prompts = np.concatenate([log.requests.prompt_tokens[: log.length] for log in logs])
    short, long = np.quantile(prompts, [0.1, 0.95])
    return bool(long >= max(_LONG_PROMPT, 3 * short))


def _ceilings(premises: Premises, log: Log) -> list[Any]:
    """The most that this log allows for a step, a first token, a prompt token and a token of KV."""
    rows = np.flatnonzero(log.is_streamed)
    prompt, response = log.requests.prompt_tokens[rows], log.requests.response_tokens[rows]
    ttft, latency = log.times[TTFT, rows], log.times[LATENCY, rows]
    gaps = log.times[TPOT][log.times[TPOT] > 0]
    step = float(np.median(gaps)) if len(gaps) else float(ttft.min())
    held = (prompt + response / 2) * (latency - ttft)
    kv_in_use = max(held.sum() / log.duration, np.median(prompt))
    per_token = (ttft / np.maximum(prompt - premises.shared_prefix, 1))[prompt >= np.median(prompt)]
    per_kv_token = step / min(kv_in_use, engine_of(premises.engine, log).kv_capacity)
    return [step, np.quantile(ttft, 0.02), np.quantile(per_token, 0.02), per_kv_token]


class Solution(NamedTuple):
    problem: Problem
    point: np.ndarray
    logs: Sequence[Log]  # without their cold starts
    error: float
    by_quarter: Mapping[int, np.ndarray]  # what the global search found in each, the best first

    @property
    def engine(self) -> Engine:
        return self.problem.timing(self.point)


def solve(premises: Premises, logs: Sequence[Log]) -> Solution:
    """Logs say neither whether scheduling was async nor whether prompts began alike, so both are tried."""
    best, engine = _solve_one(premises, logs, range(_QUARTERS)), premises.engine
    found, quarters = best.by_quarter, [*best.by_quarter][:2]
    if "async_scheduling" not in premises.known:
        synchronous = _solve_one(premises.with_engine(async_scheduling=False), logs, quarters)
        best = synchronous if synchronous.error * _MARGIN < best.error else best
    # Which requests are preempted turns on the last few blocks, and a shared first block frees one for each.
    preempts = any(replay.totals.preemptions for replay in best.problem.replays)
    if engine.prefix_caching and preempts and "shared_prefix" not in premises.known:
        one_block = best.problem.premises._replace(shared_prefix=engine.block_size or 0)
        sharing = _solve_one(one_block, logs, quarters)
        best = sharing if sharing.error * _MARGIN < best.error else best
    return best._replace(by_quarter={**found, **best.by_quarter})


def _solve_one(premises: Premises, logs: Sequence[Log], quarters: Sequence[int]) -> Solution:
    """Scheduling makes the error jump about, so a global search comes first, and then a polish."""
    problem = Problem(premises, logs)
    evaluations = problem.evaluations()
    searches = {part: _evolve(problem, _box(problem, part), evaluations // 6, "halton") for part in quarters}
    found = {part: searches[part].x for part in sorted(searches, key=lambda part: searches[part].fun)}
    rough = searches[next(iter(found))]
    coefficients = problem.coefficients(rough.x)
    logs = [log.warmed(replay.times(coefficients)) for log, replay in zip(logs, problem.replays, strict=True)]

    problem = Problem(premises, logs)
    start = _evolve(problem, [(0, 1)] * len(problem.names), evaluations // 4, rough.population).x
    steps = max(evaluations // 12 // (len(start) + 2), 4 * len(_STEP_WIDTHS))
    visited = _refine(problem, start, steps)
    errors = [problem.error(point) for point in visited]
    return Solution(problem, visited[np.argmin(errors)], logs, min(errors), found)


def _box(problem: Problem, quarter: int) -> list[tuple[float, float]]:
    """A full cache trades `base_time` for `time_per_kv_token`, with false optima along the way.

    So each quarter of that range is searched apart.
    """
    ends = quarter / _QUARTERS, (quarter + 1) / _QUARTERS
    return [ends if name == "time_per_kv_token" else (0, 1) for name in problem.names]


def _evolve(
    problem: Problem, box: Sequence[tuple[float, float]], evaluations: int, start: str | np.ndarray
) -> optimize.OptimizeResult:
    return optimize.differential_evolution(
        problem.error,
        box,
        maxiter=max(evaluations // (_POPULATION * len(problem.names)), 2),
        popsize=_POPULATION,
        init=start,
        recombination=0.9,
        tol=1e-3,
        seed=0,
        polish=False,
    )


def _refine(problem: Problem, point: np.ndarray, steps: int) -> list[np.ndarray]:
    """Gauss–Newton steps in the unit box that discount requests scheduled differently. Returns every point.

    SciPy's solvers stop at the first step that makes the error jump, which here is almost any.
    """
    visited, residuals = [point], problem.residuals
    for step in range(steps):
        here, width = residuals(point), _STEP_WIDTHS[step * len(_STEP_WIDTHS) // steps]
        nudges = np.diag(np.where(point < 0.5, width, -width))
        slopes = np.column_stack([(residuals(point + nudge) - here) / nudge.sum() for nudge in nudges])
        typical = np.median(np.abs(here)) + 1e-15
        size = np.abs(slopes).max(axis=1)
        weights = 1 / np.hypot(1, here / typical) / np.hypot(1, size / (3 * np.median(size) + 1e-15))
        change = np.linalg.lstsq(slopes * weights[:, None], -here * weights, rcond=1e-6)[0]
        point = np.clip(point + change.clip(-0.1, 0.1), 0, 1)
        visited.append(point)
    return visited


class Alternatives(NamedTuple):
    extremes: tuple[Rival, ...]
    intervals: dict[str, tuple[float, float]]  # of the coefficients, in the best timing's form
    undetermined: tuple[str, ...]  # those that could be off by half


def alternatives_to(best: Solution, kv_tokens: float) -> Alternatives:
    """The timings that explain the logs about as well as the best one, however far from it they lie.

    Curves with a knee take part too, since a real GPU's curve may bend more or less sharply than the
    roofline. `kv_tokens` is about the most that batches attend to.
    """
    premises, tolerance = best.problem.premises, _tolerance(best)
    forms = [premises] if "timing" in premises.known else [premises, premises.with_engine(timing="knee")]
    problems = [Problem(form, best.logs, frees_pairs=True) for form in forms]
    regions = [_explore(problem, best, tolerance, kv_tokens) for problem in problems]
    timings = [
        problem.timing(point) for problem, points in zip(problems, regions, strict=True) for point in points
    ]
    times = np.array([_probes(timing, kv_tokens) for timing in timings])
    extremes = dict.fromkeys(_rounded(timings[at]) for at in (*times.argmin(axis=0), *times.argmax(axis=0)))

    intervals, undetermined = {}, []
    for name in problems[0].names:
        values = [getattr(timing, name) for timing in timings[: len(regions[0])]]
        intervals[name] = min(values), max(values)
    shares = dict(zip(problems[0].names, np.array(regions[0]).T, strict=True))
    for name, share in zip(best.problem.names, best.point, strict=True):
        (low, high), fitted = intervals[name], getattr(best.engine, name)
        if max(high - fitted, fitted - low) > fitted / 2 and np.abs(shares[name] - share).max() > _NEGLIGIBLE:
            undetermined.append(name)
    return Alternatives(tuple(extremes), intervals, tuple(undetermined))


def _tolerance(best: Solution) -> float:
    """The misfit that the logs cannot tell from the best one's. Errors that persist count as fewer errors."""
    residuals = best.problem.residuals(best.point)
    blocks = np.array_split(residuals, min(_BLOCKS * len(best.logs), len(residuals)))
    means = np.array([block.mean() for block in blocks])
    independent = min(len(means) * np.mean(residuals**2) / (np.mean(means**2) + 1e-30), len(residuals))
    slack = math.sqrt(1 + _CHI_SQUARED / max(independent, 1))
    return math.hypot(slack * best.problem.misfit(best.point), _FORM_ERROR)


def _explore(problem: Problem, best: Solution, tolerance: float, kv_tokens: float) -> list[np.ndarray]:
    """Points within the tolerance. They form a long, thin region, so steps follow their own differences.

    Each trial tries to beat the member that reaches furthest in one direction.
    """

    def reach_of(point: np.ndarray) -> list[float]:
        values = [*_probes(problem.timing(point), kv_tokens), *point.tolist()]
        return values + [-value for value in values]

    starts = [problem.point_like(best.problem, point) for point in (best.point, *best.by_quarter.values())]
    tried = [point for start in starts for point in _refine(problem, start, _REFINING_STEPS)]
    members = [point for point in tried if problem.misfit(point) <= tolerance]
    random, reaches = np.random.default_rng(0), [*map(reach_of, members)]
    for trial in range(problem.evaluations() // 4 if members else 0):
        direction = trial % len(reaches[0])
        leader = members[np.argmax([reach[direction] for reach in reaches])]
        inner, ones, others = np.array(members)[random.integers(len(members), size=(3, _PROPOSALS))]
        sizes = random.random((3, _PROPOSALS, 1))
        noise = 10 ** (-3 + 2 * sizes[0]) * random.standard_normal(ones.shape)
        proposals = leader + 0.3 * sizes[1] * (inner - leader) + sizes[2] * (ones - others) + noise
        point = max(proposals.clip(0, 1), key=lambda each: reach_of(each)[direction])
        if problem.misfit(point) <= tolerance:
            members.append(point)
            reaches.append(reach_of(point))
    return members


def _probes(timing: Timing, kv: float) -> list[float]:
    """Times that between them decide most results: of small and large batches, and of a short request."""
    batches = [(32, kv, 0), (256, kv / 4, 2e5), (2048, kv / 4, 4e6), (2048, 32_768, 7e7)]
    short_request = timing.request_overhead + 10 * step_time(timing, 2)
    return [*(step_time(timing, *batch) for batch in batches), short_request]


def _rounded(timing: Timing) -> Rival:
    rounded: dict[str, Any] = {name: float(f"{getattr(timing, name):.4g}") for name in COEFFICIENTS}
    return Rival(timing=timing.timing, **rounded)
