"""The scenario and the seeds of a comparison, where its caller names none."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from qba_gym._checks import InputError
from qba_gym.evaluation.differences import differences_between
from qba_gym.policies.agent import Policy, own_scenario
from qba_gym.scenario import given_settings, resolve
from qba_gym.scenario.combined import names_files
from qba_gym.supply.holdout import unseen_by
from qba_gym.supply.source import Source
from qba_gym.workloads.requests import REPORTING_SEEDS, check_seed

MAX_SEEDS = 1_000_000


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
    trace = own[0].workload.trace
    is_its_file = isinstance(trace, str) and Path(trace).is_absolute()
    if (
        is_its_file
        and not names_files(trace, Path())
        and "trace" not in given_settings("workload", keywords.get("workload"))
    ):
        raise InputError(
            f"an agent runs on the trace that it was trained on, and {trace} has gone; give a trace "
            "(workload.trace or --trace), or another scenario"
        )
    return {**keywords, "scenario": own[0]}


def source_for(policies: Sequence[Policy], keywords: Mapping[str, Any]) -> Source:
    """On which these can be compared fairly."""
    return unseen_by(policies, Source(resolve(**with_own_scenario(policies, keywords))))


def seeds_for(source: Source, seeds: Sequence[int] | None, usual: range = REPORTING_SEEDS) -> list[int]:
    """Those that were asked for, or else as many of the usual ones as give different episodes."""
    if seeds is None:
        return source.one_per_episode(usual)
    source.warn_of_repeats(seeds)
    return list(seeds)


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
