"""Policies over a grid of settings and seeds, in parallel."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from qba_gym._checks import InputError
from qba_gym._display import progress_bar
from qba_gym._files import TABLES, PathLike, check_new, write_table
from qba_gym.engine.requests import REPORTING_SEEDS
from qba_gym.envs.agent import Agent, Policy
from qba_gym.experiments.evaluation import (
    Named,
    check_seeds,
    everyone_in,
    name_policies,
    seeds_for,
    with_own_scenario,
)
from qba_gym.experiments.grid import Plan, check_grid, sources_at
from qba_gym.experiments.journal import fingerprint_of, journal_of, open_journal, other_settings, read_journal
from qba_gym.experiments.playing import OwnMetrics, measure_all, named_metrics
from qba_gym.experiments.workers import run_tasks
from qba_gym.scenario.resolving import as_released
from qba_gym.stored import sweeps as stored
from qba_gym.stored.agents import observing_as_then
from qba_gym.stored.scenarios import RELEASES
from qba_gym.traffic.holdout import unseen_by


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
    path = None if out is None else check_new(out, overwrite, TABLES)
    seeds, named, own = check_seeds(seeds), name_policies(policies), named_metrics(metrics)
    axes = check_grid(grid, len(seeds or REPORTING_SEEDS) * len(named))
    if path and began_earlier(path):
        plan, fingerprint = _plan_as_begun(path, named, axes, seeds or list(REPORTING_SEEDS), own, scenario)
    else:
        everyone = everyone_in(named)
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


def began_earlier(out: Path) -> bool:
    return stored.is_version_1(journal_of(out))


def _plan_as_begun(
    out: Path,
    policies: Named,
    axes: Mapping[str, list[Any]],
    seeds: list[int],
    own: OwnMetrics,
    keywords: Mapping[str, Any],
) -> tuple[Plan, str]:
    """And its fingerprint. A journal does not name its release, so each is tried."""
    header, finished, _ = read_journal(journal_of(out))
    policies = {name: [*map(_as_then, runs)] for name, runs in policies.items()}
    for release in RELEASES:
        with warnings.catch_warnings(action="ignore"):  # the sweep gave them as it began
            sources = sources_at(axes, keywords, functools.partial(as_released, release))
        plan = Plan(policies, axes, sources, [seeds] * len(sources), own)
        rewrites = stored.as_it_was, stored.with_alternatives
        if header["settings"] in (fingerprint_of(plan.identity(seeds), each) for each in rewrites):
            _refuse_replaced_agents(plan, out, finished)
            return plan, header["settings"]
    raise other_settings(journal_of(out))


def _as_then(policy: Policy) -> Policy:
    if isinstance(policy, Agent):
        policy = copy.copy(policy)
        policy.env_kwargs = observing_as_then(policy.env_id, policy.env_kwargs)
    return policy


def _refuse_replaced_agents(plan: Plan, out: Path, finished: Mapping[int, Any]) -> None:
    if not (names := sorted({*filter(None, map(stored.replaced_name, plan.runnable))})):
        return
    kept = out.with_stem(f"{out.stem}-finished")
    rows = f"Its finished rows belong in {kept}, which exists already and is left as it is. "
    if finished and not kept.exists():
        write_table(plan.table(finished), check_new(kept))
        rows = f"Its finished rows are in {kept}. "
    raise InputError(
        f"{journal_of(out)} began with {' and '.join(names)} of an earlier release, which this one has "
        f"changed or withdrawn, so it cannot go on. "
        + (rows if finished else "")
        + f"Delete {journal_of(out)} to start again, or choose another output"
    )
