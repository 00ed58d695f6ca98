"""Running policies: one episode in detail, or many into a table."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qba_gym._errors import InputError
from qba_gym.baselines.base import Baseline
from qba_gym.engine.metrics import METRICS, SLO_METRICS
from qba_gym.engine.simulator import Simulator
from qba_gym.evaluation.measuring import measure
from qba_gym.evaluation.repeats import warn_of_repeats
from qba_gym.policies.agent import Policy, as_policy
from qba_gym.policies.playing import run_episodes
from qba_gym.scenario import resolve
from qba_gym.workloads.requests import REPORTING_SEEDS, check_seed
from qba_gym.workloads.source import Source

if TYPE_CHECKING:
    import pandas as pd

MAX_SEEDS = 1_000_000


class Run:
    """One finished episode. `metrics` leaves out any metric that is undefined for it."""

    def __init__(self, simulator: Simulator, row: int) -> None:
        self.metrics: dict[str, float] = simulator.metrics(row)
        self._records = simulator.sims.requests[row]
        self._preempts = simulator.scenario.engine.kv_overflow == "preempt"

    def __repr__(self) -> str:
        return f"Run(requests={len(self._records)}, cost={self.metrics['cost']:.4g})"

    @functools.cached_property
    def requests(self) -> "pd.DataFrame":
        """A row for each request, with times in seconds."""
        import pandas as pd

        records = self._records
        columns = {
            "arrival": records["arrival"],
            "prompt_tokens": records["prompt"].astype(np.int64),
            "response_tokens": records["response"].astype(np.int64),
            "true_long": records["true_class"].astype(bool),
            "predicted_long": records["predicted_class"].astype(bool),
            **{name: records[name] for name in ("start", "first_token", "finish")},
        }
        if not np.isnan(records["predicted_tokens"][0]):
            columns["predicted_tokens"] = records["predicted_tokens"]
        if self._preempts:
            columns["time_evicted"] = records["delay"] - (records["start"] - records["arrival"])
        return pd.DataFrame(columns)


def simulate(policy: Any, seed: int = 42, **scenario: Any) -> Run:
    """Run a baseline or an `Agent` on the workload of one seed."""
    [finished] = run_episodes(as_policy(policy), Source(resolve(**scenario)), [check_seed(seed)])
    return Run(*finished)


def evaluate(policies: Any, seeds: Iterable[int] = REPORTING_SEEDS, **scenario: Any) -> "pd.DataFrame":
    """Run each policy on the same workloads. Returns a row for each policy and seed.

    `policies` maps names to baselines or agents; a list of agents under one name is several training runs of
    one recipe. Beside `policy`, `seed` and the metrics, the table has `run` if there are such lists,
    `window` on a trace, and `oracle` if any policy is one.
    """
    return tabulate(name_policies(policies), check_seeds(seeds), Source(resolve(**scenario)))


def tabulate(
    policies: Mapping[str, Sequence[Policy]],
    seeds: Sequence[int],
    source: Source,
    on_episode: Callable[[], None] = lambda: None,
) -> "pd.DataFrame":
    warn_of_repeats(source, seeds)
    rows = []
    for name, runs in policies.items():
        for run, policy in enumerate(runs):
            for seed, metrics in zip(seeds, measure(policy, source, seeds), strict=True):
                rows.append({**identify(name, run, policy, seed, source), **metrics})
                on_episode()
    return as_table(rows)


def identify(name: str, run: int, policy: Policy, seed: int, source: Source) -> dict[str, Any]:
    """The columns that say which episode a row is."""
    window = source.windows.index(seed) if source.windows else None
    return {
        "policy": name,
        "run": run,
        "oracle": getattr(policy, "oracle", False),
        "seed": seed,
        "window": window,
    }


def as_table(rows: list[dict[str, Any]], settings: Sequence[str] = ()) -> "pd.DataFrame":
    import pandas as pd

    metrics = [*METRICS, *(SLO_METRICS if any(SLO_METRICS[0] in row for row in rows) else ())]
    table = pd.DataFrame(rows, columns=["policy", "run", "oracle", *settings, "seed", "window", *metrics])
    unused = {
        "run": not table["run"].any(),
        "oracle": not table["oracle"].any(),
        "window": table["window"].isna().all(),
    }
    return table.drop(columns=[name for name, is_unused in unused.items() if is_unused])


def name_policies(policies: Any) -> dict[str, list[Policy]]:
    """Policies by name, each as a list of its training runs. Unnamed baselines name themselves."""
    if not isinstance(policies, Mapping):
        listed = [
            as_policy(policy) for policy in (policies if isinstance(policies, list | tuple) else [policies])
        ]
        policies = {repr(policy) if isinstance(policy, Baseline) else "agent": policy for policy in listed}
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


def check_seeds(seeds: Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        raise InputError(f"seeds must be a list or a range, such as range(42, 142), not {seeds!r}")
    checked = [check_seed(seed) for seed, _ in zip(seeds, range(MAX_SEEDS + 1), strict=False)]
    if not 0 < len(checked) <= MAX_SEEDS:
        raise InputError(f"give from 1 to {MAX_SEEDS:,} seeds")
    if len(set(checked)) < len(checked):
        raise InputError("seeds has repeats, which would count one workload twice; give each seed once")
    return checked
