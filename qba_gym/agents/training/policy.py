"""The networks that a learner trains, and their first weights: a fixed rule's, softened, or an agent's."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from qba_gym._checks import InputError
from qba_gym.agents import store
from qba_gym.agents.actors import DIRECT_GAIN, Actor, Weights, logits, weight_shapes
from qba_gym.agents.training.recipe import BEST, Recipe, Startable
from qba_gym.agents.training.variants import mean_rate
from qba_gym.baselines import QBA, Deadline, LeastWork
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import parse_baseline, settings_of
from qba_gym.envs.kinds import Admission, Kind, Routing, Serving
from qba_gym.scheduling import scale_free
from qba_gym.scheduling.observing import Observation
from qba_gym.scheduling.rules import URGENT_SLACK
from qba_gym.traffic.source import Source

SHARPNESS, _FAVOUR = 8.0, 2.0
_LEAST_PREFILL = {"prefill": -2.0, "in_flight": -0.1}
_CACHED_SLOPE = 0.85  # of −log(the share not cached) against the feature, for a prompt that is 90% cached
_MIN_SPREAD = 0.02


class Networks(nn.Module):
    """An actor on the env's observation, and a critic."""

    def __init__(
        self, inputs: int, kind: Kind, actor_layers: Sequence[int], critic_layers: Sequence[int]
    ) -> None:
        super().__init__()
        self.kind, self.visible = kind, len(kind.observation_names)
        shapes = weight_shapes(kind, actor_layers)
        self.actor = nn.ParameterDict(
            {name: _initial(name, shape, len(actor_layers)) for name, shape in shapes.items()}
        )
        # The critic values the queue as a whole, so it skips the candidates. It sees any hidden facts.
        columns = [*range(kind.context_length), *range(self.visible, inputs)]
        self.critic_columns = nn.Buffer(torch.tensor(columns))
        self.critic_mean = nn.Buffer(torch.zeros(len(columns)))
        self.critic_gain = nn.Buffer(torch.ones(len(columns)))
        widths = [len(columns), *critic_layers]
        hidden = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
        self.critic = nn.Sequential(*hidden, nn.Linear(widths[-1], 1))

    def forward(self, observations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.forward_actor(observations), self.forward_critic(observations)

    def forward_actor(self, observations: torch.Tensor) -> torch.Tensor:
        return logits(dict(self.actor), observations[:, : self.visible], torch)

    def forward_critic(self, observations: torch.Tensor) -> torch.Tensor:
        inputs = observations.index_select(1, self.critic_columns)
        return self.critic((inputs - self.critic_mean) * self.critic_gain)

    @torch.no_grad()
    def standardise_inputs(self, observations: np.ndarray) -> None:
        """Fix each input's centre and gain from a sample. An input that never varies is switched off."""
        sample, shared = torch.as_tensor(observations), len(self.actor["input_mean"])
        targets = [
            (sample[:, :shared], self.actor["input_mean"], self.actor["input_gain"]),
            (sample[:, self.critic_columns], self.critic_mean, self.critic_gain),
        ]
        if self.kind.has_candidates:
            slots = sample[:, shared : self.visible].reshape(-1, len(self.kind.feature_names))
            filled = slots[slots[:, 0] > 0]
            targets.append((filled, self.actor["candidate_mean"], self.actor["candidate_gain"]))
        for values, mean, gain in targets:
            spread = values.std(0)
            mean.copy_(values.mean(0))
            gain.copy_(torch.where(spread > 1e-6, 1 / spread.clamp(min=_MIN_SPREAD), 0))

    def fix_units(self, units: Sequence[int]) -> None:
        """Let nothing be learned on the way into these units of the actor's hidden layers."""
        layers = range(_hidden_layers(self.actor))
        hidden = (f"{part}{layer}" for part in ("weight", "bias") for layer in layers)
        for name in ("candidate_weight", *hidden) if units else ():
            self.actor[name].register_hook(lambda gradient: gradient.index_fill(-1, torch.tensor(units), 0))

    def export(self) -> Actor:
        weights = {name: weight.detach().numpy().copy() for name, weight in self.actor.items()}
        return Actor(weights, self.kind)


def _initial(name: str, shape: tuple[int, ...], last_layer: int) -> nn.Parameter:
    values = torch.ones(shape) if name.endswith("_gain") else torch.zeros(shape)
    if "weight" in name:
        # Small outputs make the first policy uniform.
        nn.init.orthogonal_(values, 0.01 if name in (f"weight{last_layer}", "direct_weight") else 1.0)
    return nn.Parameter(values, requires_grad=not name.endswith(("_mean", "_gain")))


class _Step(NamedTuple):
    """A rise in a rule's log score along one feature, in the shape of a tanh."""

    feature: str
    at: float
    steepness: float
    height: float
    later_gain: float = 4.0  # in each later layer, where more than 1 sharpens it


class FirstPolicy(NamedTuple):
    write: Callable[[nn.ParameterDict], None]  # into an actor's weights, in the scales of its inputs
    fixed_units: Sequence[int] = ()  # of each hidden layer


def first_policy(
    recipe: Recipe, kind: Kind, source: Source, reference: Baseline, has_begun: bool
) -> FirstPolicy:
    """A run that has begun has its own weights, so the agent that it started from may have gone."""
    if isinstance(kind, Routing) and recipe.start_from is None:  # a random network overloads one replica
        return FirstPolicy(partial(_copy_slopes, _LEAST_PREFILL, kind.feature_names))
    if recipe.first_rule is None:
        return FirstPolicy(partial(_load, {} if has_begun else _saved_weights(recipe, kind)))
    rule = reference if recipe.first_rule == BEST else parse_baseline(recipe.first_rule)
    if isinstance(rule, QBA):
        assert isinstance(kind, Serving)
        action = kind.controls.action_for({"rule": "QBA", **settings_of(rule)})
        return FirstPolicy(partial(_favour, np.cumsum([0, *kind.action_sizes[:-1]]) + action))
    assert isinstance(rule, Startable)
    assert isinstance(kind, Admission)
    steps = _steps(rule, source) if kind.is_scale_free else []
    steps = steps[: min(recipe.learner.actor_layers)]
    # A unit that is never saturated and weighs this much would turn the gradient's noise into large moves.
    fixed_units = [unit for unit, step in enumerate(steps) if step.later_gain == 1]
    write = partial(_copy_rule, _log_slopes(rule, kind.observation), steps, kind.observation)
    return FirstPolicy(write, fixed_units)


def _saved_weights(recipe: Recipe, kind: Kind) -> Weights:
    if recipe.start_from is None:
        return {}
    agent, shapes = store.load(recipe.start_from), weight_shapes(kind, recipe.learner.actor_layers)
    if not (
        isinstance(agent.policy, Actor)
        and (agent.env_id, agent.env_kwargs) == (recipe.env_id, recipe.env)
        and {name: weight.shape for name, weight in agent.policy.weights.items()} == shapes
    ):
        raise InputError(
            f"start_from needs an agent of this trainer with the recipe's env_id, [env] and actor_layers; "
            f"copy those from the agent.json of {recipe.start_from}"
        )
    return agent.policy.weights


@torch.no_grad()
def _load(saved: Weights, weights: nn.ParameterDict) -> None:
    for name, weight in saved.items():
        weights[name].copy_(torch.tensor(weight))


@torch.no_grad()
def _favour(outputs: np.ndarray, weights: nn.ParameterDict) -> None:
    """Make these the likeliest values of the controls, whatever the observation."""
    weights[f"bias{_hidden_layers(weights)}"][outputs] = _FAVOUR


def _log_slopes(rule: Startable, observation: Observation) -> dict[str, float]:
    """The linear part of its log score. LeastWork's holds for responses shorter than their prompts."""
    if isinstance(rule, Deadline):
        return {"prompt": -observation.prompt_spread, "cached": rule.cache_weight * _CACHED_SLOPE}
    work, cache, fit = 0.0, 0.0, 1.0
    if isinstance(rule, LeastWork):
        work, cache, fit = rule.work_exponent, rule.cache_weight, rule.fit_weight
    return {
        "wait": observation.wait_spread,
        "prompt": -(rule.exponent + work) * observation.prompt_spread,
        "predicted_long": math.log(rule.long_weight),
        "predicted_tokens": -work * observation.prompt_spread,
        "fits": math.log(fit) / (2 if observation.low < 0 else 1),  # over the distance from no to yes
        "cached": cache * rule.exponent * _CACHED_SLOPE,
    }


def _steps(rule: Startable, source: Source) -> list[_Step]:
    """The rest of its log score."""
    if isinstance(rule, Deadline):
        urgent = _Step("late", at=-URGENT_SLACK, steepness=8, height=math.log(rule.urgency))
        return [_Step("late", at=0.5, steepness=4, height=-6), *[urgent] * (rule.urgency != 1)]
    if isinstance(rule, LeastWork) and (gaps := rule.head_start * mean_rate(source)):
        # log(1 + head start / wait) is about 3 − 3 tanh(0.35 (3 + log(wait / head start))).
        at = (math.log(gaps) - 3 - scale_free.WAIT_CENTRE) / scale_free.WAIT_SPREAD
        return [_Step("wait", at, steepness=0.35 * scale_free.WAIT_SPREAD, height=-6, later_gain=1)]
    return []


@torch.no_grad()
def _copy_slopes(slopes: dict[str, float], features: Sequence[str], weights: nn.ParameterDict) -> None:
    for feature, (name, gain) in enumerate(zip(features, weights["candidate_gain"].tolist(), strict=True)):
        if gain and name in slopes:
            weights["direct_weight"][feature] = SHARPNESS * slopes[name] / (gain * DIRECT_GAIN)


@torch.no_grad()
def _copy_rule(
    slopes: dict[str, float], steps: list[_Step], observation: Observation, weights: nn.ParameterDict
) -> None:
    gains = dict(zip(observation.feature_names, weights["candidate_gain"].tolist(), strict=True))
    _copy_slopes(slopes, observation.feature_names, weights)
    for unit, step in enumerate(steps):
        if gains[step.feature]:
            _carry(step, observation.feature_names.index(step.feature), unit, weights)


def _carry(step: _Step, feature: int, unit: int, weights: nn.ParameterDict) -> None:
    """Set this unit of each hidden layer aside for the step."""
    layers, reach = _hidden_layers(weights), 1.0
    for name in ("candidate_weight", *(f"weight{layer}" for layer in range(layers))):
        weights[name][:, unit] = 0
    for layer in range(1, layers):
        weights[f"weight{layer}"][unit, unit] = step.later_gain
        reach = math.tanh(step.later_gain * reach)
    steepness = step.steepness * reach
    weights["candidate_weight"][feature, unit] = steepness / weights["candidate_gain"][feature]
    weights["bias0"][unit] = steepness * (weights["candidate_mean"][feature] - step.at)
    weights[f"weight{layers}"][unit, 0] = SHARPNESS * step.height / (2 * reach)


def _hidden_layers(weights: nn.ParameterDict) -> int:
    return sum(name.startswith("bias") for name in weights) - 1
