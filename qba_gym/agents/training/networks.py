"""The SB3 policy that the trainer uses: an actor on the env's observation, and a critic."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from qba_gym.agents import actors
from qba_gym.envs.kinds import Kind

_MIN_SPREAD = 0.02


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
        self._hidden_layers = len(actor_layers)
        shapes = actors.weight_shapes(kind, actor_layers)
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
        return actors.logits(dict(self.actor), observations[:, : self.visible], torch)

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
        if self.kind.has_candidates:
            slots = sample[:, shared : self.visible].reshape(-1, len(self.kind.feature_names))
            targets.append(
                (slots[slots[:, 0] > 0], self.actor["candidate_mean"], self.actor["candidate_gain"])
            )
        for values, mean, gain in targets:
            spread = values.std(0)
            mean.copy_(values.mean(0))
            gain.copy_(torch.where(spread > 1e-6, 1 / spread.clamp(min=_MIN_SPREAD), 0))

    def fix_units(self, units: Sequence[int]) -> None:
        """Let nothing be learned on the way into these units of the actor's hidden layers."""
        hidden = (f"{part}{layer}" for part in ("weight", "bias") for layer in range(self._hidden_layers))
        for name in ("candidate_weight", *hidden) if units else ():
            self.actor[name].register_hook(lambda gradient: gradient.index_fill(-1, torch.tensor(units), 0))

    def export(self) -> actors.Actor:
        weights = {name: weight.detach().numpy().copy() for name, weight in self.actor.items()}
        return actors.Actor(weights, self.kind)


def _initial(name: str, shape: tuple[int, ...], last_layer: int) -> nn.Parameter:
    values = torch.ones(shape) if name.endswith("_gain") else torch.zeros(shape)
    if "weight" in name:
        # Small outputs make the first policy uniform.
        nn.init.orthogonal_(values, 0.01 if name in (f"weight{last_layer}", "direct_weight") else 1.0)
    return nn.Parameter(values, requires_grad=not name.endswith(("_mean", "_gain")))
