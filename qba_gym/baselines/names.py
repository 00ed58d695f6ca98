"""Baselines by name: as text such as `qba:k=3,gamma=0.9`, and as the bars of the benchmark's tasks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from qba_gym._checks import InputError, assignments, unknown
from qba_gym.baselines import routers
from qba_gym.baselines.base import KINDS, Baseline
from qba_gym.baselines.routers import KvCost
from qba_gym.baselines.rules import (
    AA,
    FCFS,
    PSF,
    QBA,
    Deadline,
    LeastWork,
    Pinning,
)
from qba_gym.scenario import Scenario, resolve
from qba_gym.scenario.sections import policy_text

PAPER_RULES: dict[str, FCFS | PSF | AA | QBA] = {"FCFS": FCFS(), "PSF": PSF(), "AA": AA(), "QBA": QBA()}
NAMED: dict[str, Baseline] = {name: kind() for name, kind in KINDS.items()}
ROUTERS = {name: baseline for name, baseline in NAMED.items() if isinstance(baseline, routers.Router)}
BASELINES = {name: baseline for name, baseline in NAMED.items() if name not in ROUTERS}


def names_a_baseline(text: str) -> bool:
    return text.partition(":")[0].strip().lower() in NAMED


def parse_baseline(text: str) -> Baseline:
    name, _, listed = text.partition(":")
    if not names_a_baseline(text):
        raise InputError(unknown("baseline", name, NAMED))
    settings: dict[str, float] = {}
    for assignment in filter(None, listed.split(",")):
        try:
            [(key, value)] = assignments([assignment]).items()
            settings[key] = int(value) if value.isdigit() else float(value)
        except ValueError:
            raise InputError(
                f"cannot read {assignment!r} in {text!r}; write it like qba:k=3,gamma=0.9"
            ) from None
    return with_settings(NAMED[name.strip().lower()], settings)


def has_name(policy: Any) -> bool:
    return type(policy) in map(type, NAMED.values())


def settings_of(policy: Any) -> dict[str, Any]:
    """A baseline's numeric settings. Other policies have none."""
    settings = dataclasses.asdict(policy) if has_name(policy) else {}
    return dict(sorted(settings.items(), key=lambda item: item[0] == "long_share"))


def with_settings(baseline: Any, settings: Mapping[str, Any]) -> Baseline:
    known = settings_of(baseline)
    for key in settings:
        if not known:
            raise InputError(f"{type(baseline).__name__} has no settings, so it cannot take {key!r}")
        if key not in known:
            raise InputError(unknown(f"{type(baseline).__name__} setting", key, known))
    return dataclasses.replace(baseline, **settings) if settings else baseline


def label_of(baseline: Baseline) -> str:
    """A short name for tables, with the settings that are not the default."""
    changed = [f"{key}={value:g}" for key, value in _changed_settings(baseline).items()]
    return type(baseline).__name__ + (f"({', '.join(changed)})" if changed else "")


def text_of(baseline: Baseline) -> str:
    """What `parse_baseline` reads back."""
    [name] = (name for name, known in NAMED.items() if type(known) is type(baseline))
    changed = [f"{key}={value}".removesuffix(".0") for key, value in _changed_settings(baseline).items()]
    return name + (f":{','.join(changed)}" if changed else "")


policy_text.register(Baseline, lambda baseline: text_of(baseline) if has_name(baseline) else baseline)


def _changed_settings(baseline: Baseline) -> dict[str, Any]:
    defaults = settings_of(type(baseline)())
    return {key: value for key, value in settings_of(baseline).items() if value != defaults[key]}


BAR = "bar"
# From `python benchmarks/tasks.py bars TASK`.
BARS: dict[str, Baseline] = {
    "paper-hard": LeastWork(
        work_exponent=0.25, exponent=0.625, long_weight=0.8, head_start=0.5, fit_weight=6
    ),
    "chat-v2": LeastWork(
        work_exponent=0.75, exponent=0.875, long_weight=0.8, head_start=0.5, fill_weight=0.5
    ),
    "code-v2": Deadline(share=0.95, urgency=2.5),
    "long-context-v2": LeastWork(work_exponent=0, exponent=2.5, long_weight=1, head_start=4, cache_weight=1),
    "tiers-v2": LeastWork(work_exponent=0.5, exponent=0.5, long_weight=1, head_start=2, fit_weight=1.5),
    "fleet-v2": KvCost(overlap_score_credit=1.5, prefill_load_scale=64),
    "sessions": QBA(k=5, gamma=0.8),
    "sessions-shifting": Pinning(30),
    "chat-shifting": LeastWork(
        work_exponent=0.625, exponent=0.75, long_weight=0.25, head_start=0.125, fill_weight=1
    ),
}
# As a task's name, each stands for these, so that a mean over them stays comparable.
EDITIONS = {"v2": ("paper-hard", "chat-v2", "code-v2", "long-context-v2", "tiers-v2", "fleet-v2")}


def frozen_bar(scenario: Scenario) -> Baseline | None:
    """If the scenario is a task."""
    is_comparable = isinstance(scenario.workload.trace, str | None)
    return next((bar for task, bar in BARS.items() if is_comparable and scenario == resolve(task)), None)
