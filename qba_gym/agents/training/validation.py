"""Scoring a policy on the validation seeds as it trains, for our trainer and for stock SB3."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from torch.utils.tensorboard import SummaryWriter

from qba_gym._checks import InputError, whole_number
from qba_gym.agents.actors import Actor
from qba_gym.agents.training.recipe import Recipe
from qba_gym.baselines import FCFS
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import PAPER_RULES, label_of
from qba_gym.baselines.routers import LMetric, RoundRobin
from qba_gym.engine.requests import VALIDATION_SEEDS
from qba_gym.envs.agent import Agent, Policy, as_policy, routes
from qba_gym.envs.kinds import ROUTING, Kind, Serving
from qba_gym.envs.sb3_models import env_of, scenario_of
from qba_gym.experiments.comparison import is_shown_at_worst
from qba_gym.experiments.evaluation import name_policies
from qba_gym.experiments.playing import Metrics, mean_metrics, run_episodes
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

_LOGGED_FOR_STOCK = ("cost", "mean_wait", "p99_wait", "max_wait", "slo_attainment")
_LOGGED = (*_LOGGED_FOR_STOCK, "short_p99_wait", "long_p99_wait", "kv_overflow_rate")
_AGENT = "agent"
_QUEUE_SAMPLES = 10


class Validator:
    """Over several scenarios, the cost and the recipe's metric weigh each by the reference's result there."""

    def __init__(
        self, recipe: Recipe, sources: Sequence[Source], rules: Sequence[Baseline], kind: Kind
    ) -> None:
        self._recipe, self._sources, self._kind = recipe, sources, kind
        self._seeds = VALIDATION_SEEDS[: recipe.validation_episodes]
        self._reference = label_of(rules[0]) if len(set(rules)) == 1 else "the references"
        self._at_worst = [name for name in recipe.subject_to or () if is_shown_at_worst(name)]
        references = [self._measure_on(*pair) for pair in zip(rules, sources, strict=True)]
        others = _usual_baselines(kind.env_id == ROUTING) if len(sources) == 1 else {}
        results = {name: self._measure(rule) for name, rule in others.items()} | {self._reference: references}
        if any(recipe.metric not in metrics for metrics in references):
            raise InputError(f"{recipe.metric} is undefined in this scenario; choose another metric")
        self._weights = {
            name: _equalising([metrics[name] for metrics in references]) for name in ("cost", recipe.metric)
        }
        self.cost_units = [metrics["cost"] or 1.0 for metrics in references] if len(sources) > 1 else [1.0]
        self._baselines = {name: self._combined(each) for name, each in results.items()}
        if kind.env_id != ROUTING:
            _warn_if_idle(sources[0], self._seeds[:_QUEUE_SAMPLES])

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

    def validate(self, actor: Actor, steps: int, scalars: Mapping[str, Any]) -> dict[str, float]:
        """The mean of each metric. These are logged, and the scalars beside them."""
        watched = _Watched(actor)
        metrics = self._combined(self._measure(Agent(watched, self._recipe.env_id, self._recipe.env)))
        for name, values in {_AGENT: metrics, **self._baselines}.items():
            for metric in {*_LOGGED, self._recipe.metric, *(self._recipe.subject_to or ())} & set(values):
                self._writers[name].add_scalar(f"validation/{metric}", values[metric], steps)
        writer = self._writers[_AGENT]
        for name, value in scalars.items():
            writer.add_scalar(name, value, steps)
        for name, chosen in self._choices(np.concatenate(watched.actions)).items():
            writer.add_histogram(f"chosen/{name}", chosen, steps)
        for writer in self._writers.values():
            writer.flush()
        return metrics

    def against_reference(self, score: float) -> str:
        reference = self._baselines[self._reference][self._recipe.metric]
        if not reference:
            return f"{self._reference}: 0"
        return f"{score / reference - 1:+.1%} against {self._reference}"

    def _measure(self, policy: Policy) -> list[Metrics]:
        return [self._measure_on(policy, source) for source in self._sources]

    def _measure_on(self, policy: Policy, source: Source) -> Metrics:
        return mean_metrics(policy, source, self._seeds, at_worst=self._at_worst)

    def _combined(self, results: Sequence[Metrics]) -> Metrics:
        shared = (name for name in results[0] if all(name in metrics for metrics in results))
        columns = {name: np.array([metrics[name] for metrics in results]) for name in shared}
        means = {name: float(np.mean(each * self._weights.get(name, 1))) for name, each in columns.items()}
        return means | {name: float(columns[name].max()) for name in self._at_worst if name in columns}

    def _choices(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        if not isinstance(self._kind, Serving):
            return {"slot": actions}
        columns = zip(self._kind.controls.names, actions.reshape(len(actions), -1).T, strict=True)
        return {
            name: column if name == "rule" else np.take(self._kind.controls.values[name], column)
            for name, column in columns
        }


def _usual_baselines(routes: bool) -> Mapping[str, Baseline]:
    return {"RoundRobin": RoundRobin(), "LMetric": LMetric()} if routes else PAPER_RULES


def _equalising(references: Sequence[float]) -> np.ndarray:
    """Weights under which each scenario counts by its ratio to the reference."""
    mean = np.mean(references)
    return np.array([mean / reference if reference else 1.0 for reference in references])


def _warn_if_idle(source: Source, seeds: Sequence[int]) -> None:
    left_waiting = []
    for simulator, row in run_episodes(FCFS(), source, seeds):
        requests = simulator.requests(row)
        served = requests[~np.isnan(requests["start"])]
        starts = np.sort(served["start"])
        arrived, started = (np.searchsorted(times, starts, "right") for times in (served["arrival"], starts))
        left_waiting.append((arrived - started).sum() / max(len(starts), 1))
    # In sessions the order matters to the cache, even in a short queue.
    has_sessions = source.scenario.workload.sessions
    remedy = "or workload.concurrency" if has_sessions else "(`qba-gym trace` suggests one)"
    if (mean := np.mean(left_waiting)) < (0.1 if has_sessions else 1):
        warnings.warn(
            f"the queue is nearly empty: under FCFS a request that starts leaves {mean:.2g} others waiting "
            f"on average, so there is little to learn; raise workload.rate {remedy}",
            stacklevel=2,
        )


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


class ValidationCallback(BaseCallback):
    """See `agents.validation_callback`."""

    def __init__(
        self,
        every: int,
        episodes: int,
        baselines: Any,
        as_agent: Callable[[Any], Agent] | None,
        scenario: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self._every = whole_number("every", every, 1, 10**15)
        self._seeds = VALIDATION_SEEDS[: whole_number("episodes", episodes, 1, len(VALIDATION_SEEDS))]
        self._baselines = None if baselines is None else name_policies(baselines)
        if not (as_agent is None or callable(as_agent)):
            raise InputError(f"as_agent must be a function from the model to an Agent, not {as_agent!r:.80}")
        self._as_agent, self._scenario = as_agent, scenario

    def _on_training_start(self) -> None:
        self._agent: Policy
        if self._as_agent is None:
            remedy = (
                "give the callback as_agent=lambda model: qba_gym.Agent(model, env_id, env_kwargs, wrappers)"
            )
            self._agent = Agent(self.model, *env_of(self.training_env, remedy))
        else:
            self._agent = as_policy(self._as_agent(self.model))
        baselines = self._baselines or name_policies(_usual_baselines(routes(self._agent)))
        keywords = dict(self._scenario)
        if "scenario" not in keywords:
            keywords["scenario"] = scenario_of(self.training_env)
        self._source = Source(resolve(**keywords))
        self._costs = {
            name: sum(mean_metrics(run, self._source, self._seeds)["cost"] for run in runs) / len(runs)
            for name, runs in baselines.items()
        }
        self._validate()

    def _on_step(self) -> bool:
        if self.model.num_timesteps // self._every > self._validated_at // self._every:
            self._validate()
        return True

    def _on_training_end(self) -> None:
        """Even at a step that was just validated, since the last update comes after the last step."""
        self._validate()

    def _validate(self) -> None:
        self._validated_at = self.model.num_timesteps
        metrics = mean_metrics(self._agent, self._source, self._seeds)
        for name in _LOGGED_FOR_STOCK:
            if name in metrics:
                self.logger.record(f"validation/{name}", metrics[name])
        for name, cost in self._costs.items():
            # The console cuts long keys short, and fails if two then look alike.
            self.logger.record(f"baseline_cost/{name}", cost, exclude=("stdout", "log"))
            if cost:
                change = metrics["cost"] / cost - 1
                self.logger.record(f"cost_against/{name}", change, exclude=("stdout", "log"))
        self.logger.dump(self._validated_at)
