"""Policies over a grid of settings and seeds, in parallel."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from qba_gym._files import PathLike
from qba_gym._progress import progress_bar
from qba_gym.evaluation.choosing import check_seeds, seeds_for, with_own_scenario
from qba_gym.evaluation.own_metrics import named_metrics
from qba_gym.evaluation.playing import measure_all
from qba_gym.evaluation.simulation import name_policies
from qba_gym.evaluation.tables import check_table_path, write_table
from qba_gym.supply.holdout import unseen_by
from qba_gym.sweeps.fingerprint import fingerprint_of
from qba_gym.sweeps.journal import open_journal
from qba_gym.sweeps.plan import Plan, check_grid, sources_at
from qba_gym.sweeps.resuming import began_earlier, plan_as_begun
from qba_gym.sweeps.workers import run_tasks
from qba_gym.workloads.requests import REPORTING_SEEDS


def sweep(
    policies: Any,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: Iterable[int] | None = None,
    *,
    metrics: Any = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
    **scenario: Any,
) -> pd.DataFrame:
    """`evaluate` at every point of a grid such as `{"workload.rate": [28, 32], "policy.k": [2, 5]}`.

    The table gains a column for each key. A `policy.` key applies to the baselines that have that setting.
    The work runs on `jobs` local processes (default: all cores), or on the Dask scheduler at `cluster`.
    With `out` (.csv or .parquet) the table is saved, and an interrupted sweep resumes when called again.
    """
    path = None if out is None else check_table_path(out, overwrite)
    seeds, named, own = check_seeds(seeds), name_policies(policies), named_metrics(metrics)
    axes = check_grid(grid, len(seeds or REPORTING_SEEDS) * len(named))
    if path and began_earlier(path):
        plan, fingerprint = plan_as_begun(path, named, axes, seeds or list(REPORTING_SEEDS), own, scenario)
    else:
        everyone = [*itertools.chain(*named.values())]
        keywords = scenario if "scenario" in axes else with_own_scenario(everyone, scenario)
        sources = [unseen_by(everyone, source) for source in sources_at(axes, keywords)]
        plan = Plan(named, axes, sources, [seeds_for(source, seeds) for source in sources], own)
        fingerprint = fingerprint_of(plan.identity(seeds)) if path else ""
    plan.check()

    with contextlib.ExitStack() as stack:
        journal = path and stack.enter_context(open_journal(path, fingerprint, plan.code))
        results = dict(journal.finished) if journal else {}
        tasks = {
            key: functools.partial(
                measure_all, plan.runnable, plan.sources[point].narrowed_to(block), block, own
            )
            for key, (point, block) in enumerate(plan.blocks)
            if key not in results
        }
        with progress_bar("simulating", len(plan.blocks), progress) as bar:
            bar.show(len(results))
            for key, result in run_tasks(tasks, jobs, cluster):
                results[key] = result
                if journal:
                    journal.add(key, result)
                bar.advance()
        table = plan.table(results)
        if path:
            write_table(table, path)
    return table
