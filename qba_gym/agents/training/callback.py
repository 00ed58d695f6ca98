"""Logging a stock SB3 model's validation cost beside that of the baselines."""

from collections.abc import Callable, Mapping
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from qba_gym._checks import InputError, whole_number
from qba_gym.agents.training.validation import usual_rivals
from qba_gym.evaluation.playing import mean_metrics
from qba_gym.evaluation.simulation import name_policies
from qba_gym.policies.agent import Agent, as_policy, routes
from qba_gym.policies.sb3_models import env_of
from qba_gym.scenario import resolve
from qba_gym.supply.source import Source
from qba_gym.workloads.requests import VALIDATION_SEEDS

_LOGGED = ("cost", "mean_wait", "p99_wait", "max_wait", "slo_attainment")


class ValidationCallback(BaseCallback):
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
        if self._as_agent is None:
            remedy = (
                "give the callback as_agent=lambda model: qba_gym.Agent(model, env_id, env_kwargs, wrappers)"
            )
            self._agent = as_policy(Agent(self.model, *env_of(self.training_env, remedy)))
        else:
            self._agent = as_policy(self._as_agent(self.model))
        rivals = self._baselines or name_policies(usual_rivals(routes(self._agent)))
        keywords = dict(self._scenario)
        if "scenario" not in keywords:
            keywords["scenario"] = self.training_env.get_attr("scenario", 0)[0]
        self._source = Source(resolve(**keywords))
        self._costs = {
            name: sum(mean_metrics(run, self._source, self._seeds)["cost"] for run in runs) / len(runs)
            for name, runs in rivals.items()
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
        for name in _LOGGED:
            if name in metrics:
                self.logger.record(f"validation/{name}", metrics[name])
        for name, cost in self._costs.items():
            # The console cuts long keys short, and fails if two then look alike.
            self.logger.record(f"baseline_cost/{name}", cost, exclude=("stdout", "log"))
            if cost:
                change = metrics["cost"] / cost - 1
                self.logger.record(f"cost_against/{name}", change, exclude=("stdout", "log"))
        self.logger.dump(self._validated_at)
