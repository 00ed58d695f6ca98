"""From the policies that a user types to labelled baselines and agents."""

import functools
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qba_gym._checks import InputError, assignments, unknown
from qba_gym._files import as_path
from qba_gym.agents import store
from qba_gym.baselines import names
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import BAR
from qba_gym.cli.output import say_scenario
from qba_gym.engine.requests import REPORTING_SEEDS
from qba_gym.envs.agent import Policy, note_training, specialty_of
from qba_gym.experiments.differences import text_of, warn_if_other
from qba_gym.experiments.evaluation import everyone_in, name_policies, with_own_scenario
from qba_gym.experiments.playing import check_runnable
from qba_gym.experiments.tuning import bar_of, default_grid, tune_on
from qba_gym.scenario import Predictor, resolve
from qba_gym.scenario.resolving import Resolver, as_released
from qba_gym.stored.sweeps import replaced_agents
from qba_gym.traffic.holdout import for_tuning, outside_split, remembering, seen_in, unseen_by
from qba_gym.traffic.source import Source

_TUNED, _TASK = ":tuned", "{task}"


class TypedPolicies:
    """After `settle`, `by_label` holds each policy's runs once, under the name that tables show."""

    def __init__(self, texts: list[str] | None, keywords: dict[str, Any], release: str | None = None) -> None:
        """With a `release`, they mean what they did then, for a sweep that began there."""
        self._release = release
        self.read: Resolver = functools.partial(as_released, release) if release else resolve
        # FCFS runs anywhere, so it stands in for the bar until that is tuned.
        self._typed = {
            text: self._untuned("fcfs" if is_bar(text) else text) for text in texts or names.PAPER_RULES
        }
        self._everyone = everyone_in(name_policies({text: each[1] for text, each in self._typed.items()}))
        self._given = keywords
        self.by_label: dict[str, list[Policy]] = {}
        self._labels: dict[str, str] = {}

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        """With the agents' own scenario, if they name none."""
        return self._given if self._release else with_own_scenario(self._everyone, self._given)

    def settle(
        self, sources: Sequence[Source], seeds: Sequence[int] | None, varied: Sequence[str] = ()
    ) -> Source:
        """Says the scenario, and checks the policies against its sources and seeds before any tuning.

        `varied` names any settings that the command goes on to vary by itself. Returns the first source,
        without the requests that any policy learned from.
        """
        scenarios = [source.scenario for source in sources]
        say_scenario(scenarios, varied)
        for source in sources:
            check_runnable(self._everyone, source, seeds or REPORTING_SEEDS)
        for text, (label, policy) in self._typed.items():
            runs = policy if isinstance(policy, list) else [policy]
            if not isinstance(policy, Baseline):
                for trained in filter(None, map(specialty_of, runs)):
                    warn_if_other(text, trained, scenarios, varied)
            elif is_bar(text):
                source = self._to_tune_on()
                label, runs = BAR, [remembering(bar_of(source), seen_in(source))]
                print(f"bar: {names.label_of(runs[0])}", file=sys.stderr)
            elif text.endswith(_TUNED):
                runs = [_tuned(text, self._to_tune_on())]
                label = f"{names.label_of(runs[0])} tuned"
            if self.by_label.get(label, runs) != runs:
                label = text if text not in self.by_label else f"{text} ({len(self.by_label) + 1})"
            self.by_label[label], self._labels[text] = runs, label
        rest = unseen_by(everyone_in(self.by_label), sources[0])
        if rest is not sources[0] and not self._release:
            split = text_of(rest.scenario.workload.split)
            print(
                f"held out: all run on split={split}, since a policy learned from the rest", file=sys.stderr
            )
        return rest

    def _untuned(self, text: str) -> tuple[str, Any]:
        if self._release and text in replaced_agents():  # such a sweep is never run, so any agent will do
            return text, note_training(store.load(store.shipped_names()[0]), None, False, text)
        return _policy_of(text)

    def _to_tune_on(self) -> Source:
        with warnings.catch_warnings(action="ignore"):  # they have been given
            source = Source(self.read(**self.keywords))
            return outside_split(source) or (source if self._release else for_tuning(source))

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
        return f"{label} tuned", {task: _tuned(text, for_tuning(Source(resolve(task)))) for task in tasks}
    return label, dict.fromkeys(tasks, policy)


def free_settings(text: str, predictor: Predictor) -> dict[str, Any]:
    """The default grid of each setting that a typed baseline does not hold."""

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
        runs = sorted(as_path(text).glob(f"*/{store.DESCRIPTION}")) or [as_path(text)]
        return name, [*map(store.load, runs)]
    policy = store.policy_named(
        text.removesuffix(_TUNED) if names.names_a_baseline(text) else text, "a run's folder"
    )
    return names.label_of(policy) if isinstance(policy, Baseline) else text, policy


def _tuned(text: str, source: Source) -> Baseline:

    # The policies of one table share its classes, so the share of long requests stays as it is.
    held = text.removesuffix(_TUNED)
    predictor = source.scenario.predictor if source.scenario.predictor.long_by == "cache" else Predictor()
    return tune_on(source, names.parse_baseline(held), free_settings(held, predictor)).best
