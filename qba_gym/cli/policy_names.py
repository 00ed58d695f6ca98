"""From the policies that a user types to labelled baselines and agents."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qba_gym._checks import InputError, assignments, unknown
from qba_gym._files import as_path
from qba_gym.agents import store
from qba_gym.baselines import names
from qba_gym.baselines.bars import BAR
from qba_gym.baselines.base import Baseline
from qba_gym.cli import scenario_note
from qba_gym.evaluation.differences import warn_if_other
from qba_gym.evaluation.playing import check_runnable
from qba_gym.scenario import Predictor, Scenario, resolve
from qba_gym.supply.source import Source
from qba_gym.tasks.bars import bar

_TUNED, _TASK = ":tuned", "{task}"


class TypedPolicies:
    """`by_label` holds each policy once, under the name that tables show."""

    def __init__(
        self,
        texts: list[str] | None,
        keywords: dict[str, Any],
        sources: Sequence[Source],
        seeds: Sequence[int],
        varied: Sequence[str] = (),
    ) -> None:
        """Says the scenario, and checks the policies against its sources and seeds before any tuning.

        `varied` names any settings that the command goes on to vary by itself.
        """
        scenarios = [source.scenario for source in sources]
        scenario_note.say_scenario(scenarios, varied)
        self.by_label: dict[str, Any] = {}
        self._labels: dict[str, str] = {}
        # FCFS runs anywhere, so it stands in for the bar until that is tuned.
        typed = {text: _policy_of("fcfs" if is_bar(text) else text) for text in texts or names.PAPER_RULES}
        for source in sources:
            check_runnable([policy for _, policy in typed.values()], source, seeds)
        for text, (label, policy) in typed.items():
            if not isinstance(policy, Baseline):
                for trained in filter(None, map(store.trained_on, _runs_of(text))):
                    warn_if_other(text, trained, scenarios, varied)
            elif is_bar(text):
                label, policy = BAR, bar(_held_apart(resolve(**keywords)))
                print(f"bar: {names.label_of(policy)}", file=sys.stderr)
            elif text.endswith(_TUNED):
                policy = _tuned(text.removesuffix(_TUNED), resolve(**keywords))
                label = f"{names.label_of(policy)} tuned"
            if label in self.by_label and self.by_label[label] != policy:
                label = text if text not in self.by_label else f"{text} ({len(self.by_label) + 1})"
            self.by_label[label], self._labels[text] = policy, label

    def reference(self, wanted: str | None) -> str:
        """The label of the policy to compare with, given as it was typed or as it is shown."""
        if wanted is None:
            return "QBA" if "QBA" in self.by_label else next(iter(self.by_label))
        spellings = {label: label for label in self.by_label} | self._labels
        label = spellings.get(wanted) or {key.lower(): label for key, label in spellings.items()}.get(
            wanted.lower()
        )
        if label is None:
            raise InputError(unknown("policy for --against", wanted, self.by_label))
        return label


def is_bar(text: str) -> bool:
    return text == BAR and not as_path(text).exists()


def on_each_task(text: str, tasks: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """A typed policy's label, and the policy itself for each task."""
    if _TASK in text:
        label = as_path(text.replace(_TASK, "")).name.strip("-_") or "specialist"
        return label, {task: _policy_of(text.replace(_TASK, Path(task).stem))[1] for task in tasks}
    label, policy = _policy_of(text)
    if isinstance(policy, Baseline) and text.endswith(_TUNED):
        return f"{label} tuned", {task: _tuned(text.removesuffix(_TUNED), resolve(task)) for task in tasks}
    return label, dict.fromkeys(tasks, policy)


def free_settings(text: str, predictor: Predictor) -> dict[str, Any]:
    """The default grid of each setting that a typed baseline does not hold."""
    from qba_gym.sweeps.tuning import default_grid

    held = assignments(filter(None, [text.partition(":")[2]]))
    grid = {
        key: values
        for key, values in default_grid(names.parse_baseline(text), predictor).items()
        if key not in held
    }
    if held and not grid:
        raise InputError(f"{text} holds every setting, so there is nothing to tune; leave one out")
    return grid


def _policy_of(text: str) -> tuple[str, Any]:
    """A baseline that is to be tuned is still as it was typed."""
    if store.is_agent(text) and text not in store.shipped_names():
        name = as_path(text).resolve().name.encode(errors="backslashreplace").decode()  # as valid Unicode
        return name, [store.load(run) for run in _runs_of(text)]
    policy = store.policy_named(
        text.removesuffix(_TUNED) if names.names_a_baseline(text) else text, "a run's folder"
    )
    return names.label_of(policy) if isinstance(policy, Baseline) else text, policy


def _runs_of(text: str) -> Sequence[str | Path]:
    if text in store.shipped_names():
        return [text]
    return sorted(as_path(text).glob(f"*/{store.DESCRIPTION}")) or [as_path(text)]


def _tuned(text: str, scenario: Scenario) -> Baseline:
    from qba_gym.sweeps.tuning import tune

    # The policies of one table share its scenario, so the share of long requests stays as it is.
    return tune(
        names.parse_baseline(text), free_settings(text, Predictor()), scenario=_held_apart(scenario)
    ).best


def _held_apart(scenario: Scenario) -> Scenario:
    """On a trace, other seeds give the same windows, so tuning takes the larger part outside the split."""
    if scenario.workload.trace is None or scenario.workload.parts:
        return scenario
    start, end = scenario.workload.split
    try:
        rest = resolve(scenario, workload={"split": (0, start) if start >= 1 - end else (end, 1)})
        Source(rest)
    except InputError:
        warnings.warn(
            "baselines are tuned on the very requests that they are scored on; set a workload "
            "split to avoid that",
            stacklevel=2,
        )
        return scenario
    return rest
