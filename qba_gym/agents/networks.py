"""The SB3 policy that the trainer uses: an actor on the env's observation, and a critic."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from qba_gym.agents import actor
from qba_gym.agents.recipe import Startable
from qba_gym.baselines import Deadline, LeastWork
from qba_gym.envs.kinds import Kind
from qba_gym.envs.observations import Observation
from qba_gym.policies.actors import Weights
from qba_gym.scheduling.ranked_rules import URGENT_SLACK

_MIN_SPREAD = 0.02
_SHARPNESS, _FAVOUR = 8.0, 2.0
_CACHED_SLOPE = 0.85  # of −log(the share not cached) against the feature, for a prompt that is 90% cached


class Policy(ActorCriticPolicy):
    def __init__(
        self,
        *args: Any,
        kind: Kind,
        actor_layers: Sequence[int],
        critic_layers: Sequence[int],
        **kwargs: Any,
    ) -> None:
        self._layout = (kind, actor_layers, critic_layers)
        super().__init__(*args, **kwargs)

    def _build(self, lr_schedule: Any) -> None:
        self.mlp_extractor = Networks(self.features_dim, *self._layout)  # type: ignore[assignment]
        self.action_net = self.value_net = nn.Identity()  # type: ignore[assignment]
        self.optimizer = torch.optim.Adam(self.parameters(), lr_schedule(1), eps=1e-5, fused=True)


class Networks(nn.Module):
    def __init__(
        self,
        inputs: int,
        kind: Kind,
        actor_layers: Sequence[int],
        critic_layers: Sequence[int],
    ) -> None:
        super().__init__()
        self.kind, self.visible = kind, len(kind.observation_names)
        shapes = actor.weight_shapes(kind, actor_layers)
        self.actor = nn.ParameterDict(
            {name: _initial(name, shape, len(actor_layers)) for name, shape in shapes.items()}
        )
        # The critic values the queue as a whole, so it skips the candidates. It sees any hidden facts.
        columns = [*range(kind.context_length), *range(self.visible, inputs)]
        self.critic_columns = nn.Buffer(torch.tensor(columns))
        self.critic_mean, self.critic_gain = (
            nn.Buffer(torch.zeros(len(columns))),
            nn.Buffer(torch.ones(len(columns))),
        )
        widths = [len(columns), *critic_layers]
        hidden = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
        self.critic = nn.Sequential(*hidden, nn.Linear(widths[-1], 1))

    def forward(self, observations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.forward_actor(observations), self.forward_critic(observations)

    def forward_actor(self, observations: torch.Tensor) -> torch.Tensor:
        return actor.logits(dict(self.actor), observations[:, : self.visible], torch)

    def forward_critic(self, observations: torch.Tensor) -> torch.Tensor:
        return self.critic(
            (observations.index_select(1, self.critic_columns) - self.critic_mean) * self.critic_gain
        )

    @torch.no_grad()
    def standardise_inputs(self, observations: np.ndarray) -> None:
        """Fix each input's centre and gain from a sample. An input that never varies is switched off."""
        sample, shared = torch.as_tensor(observations), len(self.actor["input_mean"])
        targets = [
            (sample[:, :shared], self.actor["input_mean"], self.actor["input_gain"]),
            (sample[:, self.critic_columns], self.critic_mean, self.critic_gain),
        ]
        if self.kind.picks:
            slots = sample[:, shared : self.visible].reshape(-1, len(self.kind.observation.feature_names))
            targets.append(
                (slots[slots[:, 0] > 0], self.actor["candidate_mean"], self.actor["candidate_gain"])
            )
        for values, mean, gain in targets:
            spread = values.std(0)
            mean.copy_(values.mean(0))
            gain.copy_(torch.where(spread > 1e-6, 1 / spread.clamp(min=_MIN_SPREAD), 0))

    @torch.no_grad()
    def start_from(self, rule: Startable) -> None:
        """Make the scorer a softened copy of this rule, whose log score is about linear in the features."""
        names = self.kind.observation.feature_names
        for name, slope in _log_slopes(rule, self.kind.observation).items():
            if name in names and (gain := self.actor["candidate_gain"][names.index(name)].item()):
                self.actor["direct_weight"][names.index(name)] = (
                    _SHARPNESS * slope / (gain * actor.DIRECT_GAIN)
                )
        if isinstance(rule, Deadline):
            late = names.index("late")
            self._add_step(0, late, at=0.5, steepness=4, height=-6)
            if rule.urgency != 1:
                self._add_step(1, late, at=-URGENT_SLACK, steepness=8, height=math.log(rule.urgency))

    @torch.no_grad()
    def favour(self, action: Sequence[int]) -> None:
        """Make this the likeliest value of each control, whatever the observation."""
        last_bias = self.actor[f"bias{sum(name.startswith('bias') for name in self.actor) - 1}"]
        firsts = np.cumsum([0, *self.kind.action_sizes[:-1]])
        last_bias[firsts + action] = _FAVOUR

    def _add_step(self, unit: int, feature: int, at: float, steepness: float, height: float) -> None:
        """A step in the log score is not linear, so one unit of each layer is set aside to carry it."""
        weights = self.actor
        layers = sum(name.startswith("bias") for name in weights)
        narrowest = min(len(weights[f"bias{layer}"]) for layer in range(layers - 1))
        if unit >= narrowest or not (gain := weights["candidate_gain"][feature].item()):
            return
        for name in ("candidate_weight", *(f"weight{layer}" for layer in range(layers - 1))):
            weights[name][:, unit] = 0
        weights["candidate_weight"][feature, unit] = steepness / gain
        weights["bias0"][unit] = steepness * (weights["candidate_mean"][feature] - at)
        for layer in range(1, layers - 1):
            weights[f"weight{layer}"][unit, unit] = 4
        weights[f"weight{layers - 1}"][unit, 0] = _SHARPNESS * height / 2

    @torch.no_grad()
    def load_actor(self, weights: Weights) -> None:
        for name, weight in weights.items():
            self.actor[name].copy_(torch.tensor(weight))

    def export(self) -> actor.Actor:
        weights = {name: weight.detach().numpy().copy() for name, weight in self.actor.items()}
        return actor.Actor(weights, self.kind)


def _log_slopes(rule: Startable, observation: Observation) -> dict[str, float]:
    """For LeastWork they leave out its head start, and hold for responses shorter than their prompts."""
    if isinstance(rule, Deadline):
        return {"prompt": -observation.prompt_spread}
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


def _initial(name: str, shape: tuple[int, ...], last_layer: int) -> nn.Parameter:
    values = torch.ones(shape) if name.endswith("_gain") else torch.zeros(shape)
    if "weight" in name:
        # Small outputs make the first policy uniform.
        nn.init.orthogonal_(values, 0.01 if name in (f"weight{last_layer}", "direct_weight") else 1.0)
    return nn.Parameter(values, requires_grad=not name.endswith(("_mean", "_gain")))
