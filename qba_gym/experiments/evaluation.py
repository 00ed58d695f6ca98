"""Running policies: many episodes into a table, or one in detail."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qba_gym._checks import InputError
from qba_gym._display import marked
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.running import AnySimulator
from qba_gym.engine.clients import REJECTED
from qba_gym.engine.fleet.simulator import FleetSimulator
from qba_gym.engine.metrics import METRICS, OPTIONAL_METRICS, SLO_METRICS, by_tier, split_tier_metric
from qba_gym.engine.requests import REPORTING_SEEDS, check_seed
from qba_gym.envs.acting import Decisions
from qba_gym.envs.agent import Policy, as_policy, own_scenario
from qba_gym.experiments.differences import differences_between, server_of
from qba_gym.experiments.playing import (
    Metrics,
    OwnMetrics,
    check_runnable,
    is_oracle,
    measure,
    named_metrics,
    requests_table,
    run_episodes,
    warn_if_few_sessions,
    warn_if_nothing_to_route,
)
from qba_gym.scenario import Predictor, given_settings, resolve
from qba_gym.scenario.resolving import names_files
from qba_gym.scenario.sections import labelling_of
from qba_gym.scheduling.predictor import size_of
from qba_gym.traffic.holdout import unseen_by
from qba_gym.traffic.source import Source

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_SEEDS = 1_000_000
Named = Mapping[str, Sequence[Policy]]


def evaluate(
    policies: Any, seeds: Iterable[int] | None = None, *, metrics: Any = None, **scenario: Any
) -> "pd.DataFrame":
    """Run each policy on the same workloads. Returns a row for each policy and seed.

    `policies` maps names to baselines or agents; a list of agents under one name is several training runs of
    one recipe. Beside `policy`, `seed` and the metrics, the table has `run` if there are such lists,
    `window` on a trace, and `oracle` if any policy is one. `metrics` adds columns of your own: a dict from
    their names to functions that make a number of an episode's `requests` table, after any warm-up.

    The seeds default to 42–141, without those that would repeat an episode, and the scenario to the agents'
    own. Requests of a trace that any of the policies was tuned or trained on are left out for all.
    """
    own, named, seeds = named_metrics(metrics), name_policies(policies), check_seeds(seeds)
    source = Source(resolve(**with_own_scenario(everyone_in(named), scenario)))
    source = unseen_by(everyone_in(named), source)
    return tabulate(named, seeds_for(source, seeds), source, own=own)


def name_policies(policies: Any) -> dict[str, list[Policy]]:
    """Policies by name, each as a list of its training runs. Unnamed baselines name themselves."""
    if not isinstance(policies, Mapping):
        listed = [
            as_policy(policy) for policy in (policies if isinstance(policies, list | tuple) else [policies])
        ]
        policies = {_name_of(policy): policy for policy in listed}
        if len(policies) < len(listed):
            raise InputError(
                "these policies cannot be told apart; name them in a dict, such as {'mine': agent}"
            )
    named = {}
    for name, runs in policies.items():
        if not isinstance(name, str):
            raise InputError(f"a policy's name must be a string, not {name!r}")
        named[name] = [as_policy(run) for run in (runs if isinstance(runs, list | tuple) else [runs])]
    if not named or not all(named.values()):
        raise InputError("there is no policy to run; give a dict such as {'qba': QBA()}")
    return named


def _name_of(policy: Policy) -> str:
    return repr(policy) if isinstance(policy, Baseline) else "agent"


def everyone_in(named: Named) -> list[Policy]:
    return [policy for runs in named.values() for policy in runs]


def check_seeds(seeds: Iterable[int] | None) -> list[int] | None:
    if seeds is None:
        return None
    if not isinstance(seeds, Iterable):
        raise InputError(f"seeds must be a list or a range, such as range(42, 142), not {seeds!r}")
    listed = list(itertools.islice(seeds, MAX_SEEDS + 1))
    if not 0 < len(listed) <= MAX_SEEDS:
        raise InputError(f"give from 1 to {MAX_SEEDS:,} seeds")
    checked = [check_seed(seed) for seed in listed]
    if len(set(checked)) < len(checked):
        raise InputError("seeds has repeats, which would count one workload twice; give each seed once")
    return checked


def with_own_scenario(policies: Iterable[Policy], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Without a `scenario`, the other keywords go over the one that the agents were trained on."""
    own = [each for policy in policies if (each := own_scenario(policy, keywords))]
    for other in own[1:]:
        if differences := differences_between(*(resolve(each, **keywords) for each in (own[0], other))):
            raise InputError(
                f"these agents were trained on different scenarios ({differences[0]}); name the one to "
                "compare them on, with scenario= or --scenario"
            )
    if not own:
        return dict(keywords)
    trace, given = own[0].workload.trace, given_settings("workload", keywords.get("workload"))
    is_its_file = isinstance(trace, str) and Path(trace).is_absolute()
    if is_its_file and not names_files(trace, Path()) and "trace" not in given:
        raise InputError(
            f"an agent runs on the trace that it was trained on, and {trace} has gone; give a trace "
            "(workload.trace or --trace), or another scenario"
        )
    if "split" in given and "parts" not in given:  # the agent's parts were cut from its own split
        keywords = {**keywords, "workload": {**given, "parts": None}}
    return {**keywords, "scenario": own[0]}


def seeds_for(source: Source, seeds: Sequence[int] | None, usual: range = REPORTING_SEEDS) -> list[int]:
    """Those that were asked for, or else as many of the usual ones as give different episodes."""
    if seeds is None:
        return source.one_per_episode(usual)
    source.warn_of_repeats(seeds)
    return list(seeds)


def tabulate(
    policies: Named,
    seeds: Sequence[int],
    source: Source,
    on_episode: Callable[[], None] = lambda: None,
    own: OwnMetrics = (),
) -> "pd.DataFrame":
    check_runnable(everyone_in(policies), source, seeds)
    warn_if_nothing_to_route(everyone_in(policies), source.scenario)
    warn_if_few_sessions(source, seeds)
    rows = []
    for name, runs in policies.items():
        for run, policy in enumerate(runs):
            for row in rows_of(name, run, policy, source, seeds, measure(policy, source, seeds, own)):
                rows.append(row)
                on_episode()
    table = as_table(rows, own=own)
    table.attrs["server"] = server_of([source.scenario])
    return table


def rows_of(
    name: str, run: int, policy: Policy, source: Source, seeds: Sequence[int], measured: Iterable[Metrics]
) -> Iterator[dict[str, Any]]:
    """Each episode's metrics, after the columns that say which episode it is."""
    labels = {"policy": name, "run": run, "oracle": is_oracle(policy, source)}
    for seed, metrics in zip(seeds, measured, strict=True):
        yield {
            **labels,
            "seed": seed,
            "window": source.windows.index(seed) if source.windows else None,
            **metrics,
        }


def as_table(
    rows: list[dict[str, Any]], settings: Sequence[str] = (), own: OwnMetrics = ()
) -> "pd.DataFrame":
    import pandas as pd

    present = {name for name in OPTIONAL_METRICS if any(name in row for row in rows)}
    present |= {*SLO_METRICS} if SLO_METRICS[0] in present else set()
    metrics = [*METRICS, *(name for name in OPTIONAL_METRICS if name in present)]
    keys = dict.fromkeys(itertools.chain.from_iterable(rows))
    tiers = {name: found[0] for name in keys if (found := split_tier_metric(name))}
    metrics += [*sorted(tiers, key=tiers.__getitem__), *dict(own)]
    table = pd.DataFrame(rows, columns=["policy", "run", "oracle", *settings, "seed", "window", *metrics])
    unused = {
        "run": not table["run"].any(),
        "oracle": not table["oracle"].any(),
        "window": table["window"].isna().all(),
    }
    return table.drop(columns=[name for name, is_unused in unused.items() if is_unused])


def simulate(policy: Any, seed: int = 42, **scenario: Any) -> "Run":
    """Run a baseline or an `Agent` on the workload of one seed, by default in the agent's own scenario."""
    policy = as_policy(policy)
    return run_once(policy, Source(resolve(**with_own_scenario([policy], scenario))), check_seed(seed))


def run_once(policy: Policy, source: Source, seed: int) -> "Run":
    check_runnable([policy], source, [seed])
    warn_if_nothing_to_route([policy], source.scenario)
    decisions = None if isinstance(policy, Baseline) else Decisions()
    [(simulator, row)] = run_episodes(policy, source, [seed], decisions)
    return Run(simulator, row, policy, source, decisions)


class Run:
    """One finished episode. `metrics` leaves out any metric that is undefined for it."""

    def __init__(
        self, simulator: AnySimulator, row: int, policy: Policy, source: Source, decisions: Decisions | None
    ) -> None:
        self.metrics: dict[str, float] = simulator.metrics(row)
        self._history = simulator.history(row)
        self._decisions = decisions.columns() if decisions else None
        self._name = _name_of(policy)
        self._is_oracle = is_oracle(policy, source)
        self._scenario = simulator.scenario
        is_routed = isinstance(simulator, FleetSimulator)
        self._table = functools.partial(
            requests_table, self._history.requests, self._scenario, is_routed, simulator.sessions[row]
        )

    def __repr__(self) -> str:
        about = f"requests={len(self._history.requests)}, cost={self.metrics['cost']:.4g}"
        return f"Run({about}, server={server_of([self._scenario])!r}{', oracle' * self._is_oracle})"

    @functools.cached_property
    def requests(self) -> "pd.DataFrame":
        """A row for each request, with times in seconds."""
        return self._table()

    @functools.cached_property
    def sessions(self) -> "pd.DataFrame":
        """A row for each session, in order of arrival. One that was cut short has no `finish`."""
        if not self._scenario.workload.sessions:
            raise InputError("this run has no sessions; give a trace whose turns wait, or read run.requests")
        requests = self._table()
        requests = requests.assign(
            ttft=requests["first_token"] - requests["arrival"], finished=requests["outcome"] == "finished"
        )
        table = requests.groupby("session", sort=False).agg(
            arrival=("arrival", "min"),
            finish=("finish", "max"),
            turns=("turn", "size"),
            finished_turns=("finished", "sum"),
            think_time=("think_time", "sum"),
            mean_ttft=("ttft", "mean"),
            max_ttft=("ttft", "max"),
        )
        return table.assign(
            finish=table["finish"].where(table["finished_turns"] == table["turns"])
        ).reset_index()

    @functools.cached_property
    def decisions(self) -> "pd.DataFrame":
        """A row for each step of an agent: its `time`, what it chose, and the requests `waiting` just before.

        It chose values of `rule`, `k` or `gamma`, or the index of a `candidate` or a `replica`.
        """
        import pandas as pd

        return pd.DataFrame(self._decided())

    def _decided(self) -> dict[str, np.ndarray]:
        if self._decisions is None:
            raise InputError(
                f"only an agent has decisions, and {self._name} is a fixed rule; simulate an agent, or see "
                "what the rule did in run.requests and run.plot_timeline()"
            )
        return self._decisions

    @functools.cached_property
    def by_tier(self) -> "pd.DataFrame":
        """A row for each priority, with the number of its `requests` and their metrics."""
        import pandas as pd

        records = self._history.requests[self._scenario.workload.warmup :]
        tiers = by_tier(self._history.config, records, self._scenario)
        return pd.DataFrame.from_dict(tiers, orient="index").rename_axis("priority")

    @functools.cached_property
    def prediction_quality(self) -> dict[str, float]:
        """How good the scheduler's predictions were after the warm-up. The manual explains each figure."""
        records = self._history.requests[self._scenario.workload.warmup :]
        return _quality_of(records[records["outcome"] != REJECTED], self._scenario.predictor)

    def plot_timeline(
        self, *others: "Run", span: tuple[float, float] | None = None, names: Sequence[str] | None = None
    ) -> "Figure":
        """Draw each request's wait, prefill and decode, with promotions and preemptions, by true class.

        `others` are runs of the same workload to draw beside this one, and `names` has a title for each run.
        `span` is the first and last second to show; by default it surrounds the longest wait.

        A panel has at most 120 bars, so in a wider span each is the most delayed of its neighbours.
        """
        from qba_gym.experiments.timeline import draw_timeline

        titles = self._titles(others, names)
        return draw_timeline([run._history for run in (self, *others)], titles, span)

    def plot_replicas(
        self, *others: "Run", span: tuple[float, float] | None = None, names: Sequence[str] | None = None
    ) -> "Figure":
        """Draw each replica's requests in flight, and those that have yet to get a token, over time.

        The arguments are those of `plot_timeline`, but by default it shows the whole episode.
        """
        from qba_gym.experiments.timeline import draw_replicas

        titles, runs = self._titles(others, names), (self, *others)
        sizes = [run._scenario.fleet.replicas for run in runs]
        return draw_replicas([run._history for run in runs], sizes, titles, span)

    def plot_decisions(self, *, span: tuple[float, float] | None = None) -> "Figure":
        """Draw what an agent chose over time, above the load and the queue.

        `span` is the first and last second to show; by default it is the whole episode.
        """
        from qba_gym.experiments.decisions import draw_decisions

        sessions = self._table()["session"].factorize()[0] if self._scenario.workload.sessions else None
        return draw_decisions(self._decided(), self._history, sessions, span)

    def _titles(self, others: Sequence["Run"], names: Sequence[str] | None) -> list[str]:
        runs = (self, *others)
        if not all(isinstance(run, Run) for run in others):
            raise InputError("give runs from qba_gym.simulate, as in run.plot_timeline(other, span=(10, 40))")
        names = [run._name for run in runs] if names is None else names
        if isinstance(names, str) or not isinstance(names, Collection) or len(names) != len(runs):
            raise InputError(f"names must be a list with a name for each run ({len(runs)}), not {names!r}")
        return [marked(str(name), run._is_oracle) for name, run in zip(names, runs, strict=True)]


def _quality_of(requests: np.ndarray, predictor: Predictor) -> dict[str, float]:
    """For the engine's records. A figure that is undefined is left out."""
    from scipy.stats import kendalltau  # which is slow to load

    predicted, response = requests["predicted_tokens"], requests["response"].astype(float)
    quality = {}
    if len(requests) > 1 and not np.isnan(predicted).any():
        errors = np.log(np.maximum(predicted, 1) / response)
        quality = {"log_error": errors.std(), "log_bias": errors.mean()}
        if np.ptp(predicted) and np.ptp(response):
            quality["kendall_tau"] = kendalltau(predicted, response).statistic

    is_long, looks_long = requests["true_class"].astype(bool), requests["predicted_class"].astype(bool)
    if predictor.long_by == "size" and len(requests):
        sizes = size_of(requests["prompt"], response)
        is_long = sizes > np.quantile(sizes, 1 - labelling_of(predictor).long_share)
    if predictor.long_by == "cache":  # those classes predict nothing
        is_long = looks_long = np.empty(0, bool)
    for name, are_wrong in (("short_to_long", looks_long[~is_long]), ("long_to_short", ~looks_long[is_long])):
        if len(are_wrong):
            quality[name] = are_wrong.mean()
    return {name: float(value) for name, value in quality.items()}
