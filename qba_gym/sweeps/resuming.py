"""Going on with a sweep that an earlier release began, under that release's presets and defaults."""

import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qba_gym._checks import InputError
from qba_gym._files import check_new
from qba_gym.evaluation.own_metrics import OwnMetrics
from qba_gym.evaluation.tables import write_table
from qba_gym.policies.agent import Agent, Policy
from qba_gym.scenario.resolving import as_released
from qba_gym.stored import sweeps as stored
from qba_gym.stored.agents import observing_as_then
from qba_gym.stored.scenarios import RELEASES
from qba_gym.sweeps.fingerprint import fingerprint_of
from qba_gym.sweeps.journal import journal_of, other_settings, read_journal
from qba_gym.sweeps.plan import Plan, sources_at


def began_earlier(out: Path) -> bool:
    return stored.is_version_1(journal_of(out))


def plan_as_begun(
    out: Path,
    policies: Mapping[str, Sequence[Policy]],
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
