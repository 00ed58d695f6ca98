"""Scoring an actor on the validation seeds, and logging that to TensorBoard."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from qba_gym._errors import InputError
from qba_gym.agents.actor import Actor
from qba_gym.agents.recipe import Recipe
from qba_gym.agents.run_folder import Progress
from qba_gym.baselines.names import PAPER_RULES, label_of, parse_baseline
from qba_gym.envs.kinds import Kind, Serving
from qba_gym.evaluation.measuring import mean_metrics
from qba_gym.policies.agent import Agent
from qba_gym.workloads.requests import VALIDATION_SEEDS
from qba_gym.workloads.source import Source

_LOGGED = (
    "cost",
    "mean_wait",
    "p99_wait",
    "short_p99_wait",
    "long_p99_wait",
    "max_wait",
    "kv_overflow_rate",
    "slo_attainment",
)
_AGENT = "agent"


class Validator:
    def __init__(self, recipe: Recipe, source: Source, kind: Kind) -> None:
        self._recipe, self._source, self._kind = recipe, source, kind
        self._seeds = VALIDATION_SEEDS[: recipe.validation_episodes]
        reference = parse_baseline(recipe.reference)
        self._reference = label_of(reference)
        baselines = {**PAPER_RULES, self._reference: reference}
        self._baselines = {name: mean_metrics(rule, source, self._seeds) for name, rule in baselines.items()}
        if recipe.metric not in self._baselines[self._reference]:
            raise InputError(f"{recipe.metric} is undefined in this scenario; choose another metric")

    @contextlib.contextmanager
    def logging_to(self, folder: Path, steps: int) -> Iterator[None]:
        """One TensorBoard run for the agent and one for each baseline, so that they share each chart."""
        with contextlib.ExitStack() as stack:
            self._writers = {
                name: stack.enter_context(
                    SummaryWriter(str(folder / "tensorboard" / name), purge_step=steps + 1 if steps else None)
                )
                for name in (_AGENT, *self._baselines)
            }
            yield

    def validate(self, actor: Actor, progress: Progress, losses: Mapping[str, Any]) -> dict[str, float]:
        """The mean of each metric."""
        watched = _Watched(actor)
        metrics = mean_metrics(
            Agent(watched, self._recipe.env_id, self._recipe.env), self._source, self._seeds
        )
        for name, values in {_AGENT: metrics, **self._baselines}.items():
            for metric in {*_LOGGED, self._recipe.metric} & set(values):
                self._writers[name].add_scalar(f"validation/{metric}", values[metric], progress.steps)
        writer = self._writers[_AGENT]
        for name, value in {
            **losses,
            "time/rollout_share": progress.env_seconds / max(progress.seconds, 1e-9),
        }.items():
            writer.add_scalar(name, value, progress.steps)
        for name, chosen in self._choices(np.concatenate(watched.actions)).items():
            writer.add_histogram(f"chosen/{name}", chosen, progress.steps)
        for writer in self._writers.values():
            writer.flush()
        return metrics

    def against_reference(self, score: float) -> str:
        reference = self._baselines[self._reference][self._recipe.metric]
        return (
            f"{score / reference - 1:+.1%} against {self._reference}"
            if reference
            else f"{self._reference}: 0"
        )

    def _choices(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        if not isinstance(self._kind, Serving):
            return {"slot": actions}
        columns = zip(self._kind.controls.names, actions.reshape(len(actions), -1).T, strict=True)
        return {
            name: column if name == "rule" else np.take(self._kind.controls.values[name], column)
            for name, column in columns
        }


class _Watched:
    """Notes the actions taken, leaving out finished episodes, whose observations stand still."""

    acts_on_batches = True

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._previous: Any = None
        self.actions: list[np.ndarray] = []

    def predict(self, observations: np.ndarray) -> tuple[np.ndarray, None]:
        actions, _ = self._actor.predict(observations)
        is_new = np.shape(self._previous) != observations.shape
        self.actions.append(actions if is_new else actions[(observations != self._previous).any(axis=1)])
        self._previous = observations
        return actions, None
