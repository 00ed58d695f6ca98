"""Saved networks that act with NumPy alone: what they share, and the actor of a stock SB3 `MlpPolicy`."""

import abc
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from qba_gym._checks import InputError, unknown
from qba_gym.envs.kinds import Kind
from qba_gym.policies.normalizer import Moments, Normalizer

Weights = Mapping[str, Any]

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda values: np.maximum(values, 0),
}


class GreedyActor(abc.ABC):
    """A trained policy that always takes its most likely action."""

    acts_on_batches = True

    def __init__(self, weights: Weights, kind: Kind) -> None:
        self.weights, self._inputs = dict(weights), len(kind.observation_names)
        self._bounds = np.cumsum([0, *kind.action_sizes])

    @abc.abstractmethod
    def scores(self, observations: np.ndarray) -> np.ndarray:
        """The logits of every control, side by side, for a batch."""

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, None]:
        observations = np.asarray(observation, np.float32)
        if observations.ndim not in (1, 2) or observations.shape[-1] != self._inputs:
            raise InputError(
                f"this agent reads {self._inputs} values, not an observation of shape {observations.shape}; "
                "make its env with agent.make_env()"
            )
        scores = self.scores(np.atleast_2d(observations))
        parts = [scores[:, low:high].argmax(axis=1) for low, high in itertools.pairwise(self._bounds)]
        actions = parts[0] if len(parts) == 1 else np.stack(parts, axis=1)
        return (actions if observations.ndim == 2 else actions[0]), None


class StockActor(GreedyActor):
    """A plain MLP. `normalizer` has the `epsilon` and `clip` that go with `input_mean` and `input_var`."""

    def __init__(
        self,
        weights: Weights,
        kind: Kind,
        *,
        activation: str,
        masked: bool,
        normalizer: Mapping[str, float] | None,
    ) -> None:
        super().__init__(weights, kind)
        if activation not in ACTIVATIONS:
            raise InputError(unknown("activation", activation, ACTIVATIONS))
        if type(masked) is not bool or (masked and not kind.has_candidates):
            raise InputError("masked must be false, or true in an env that picks requests")
        self.settings = {"activation": activation, "masked": masked, "normalizer": normalizer}
        self._activation, self._normalizer = activation, None
        if normalizer is not None:
            self._normalizer = Normalizer(Moments(weights["input_mean"], weights["input_var"]), **normalizer)
            if not (
                self._normalizer.clip > 0 and np.all(weights["input_var"] + self._normalizer.epsilon > 0)
            ):
                raise InputError("the normalizer's clip and variances must be above 0")
        slots = range(kind.action_sizes[0] if masked else 0)
        self._presence = [kind.observation_names.index(f"slot{slot}_present") for slot in slots]

    def shapes(self, hidden: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Those that its weights should have."""
        shapes = layer_shapes([self._inputs, *hidden, int(self._bounds[-1])])
        if self._normalizer:
            shapes |= {"input_mean": (self._inputs,), "input_var": (self._inputs,)}
        return shapes

    def scores(self, observations: np.ndarray) -> np.ndarray:
        inputs = self._normalizer(observations) if self._normalizer else observations
        first = inputs @ self.weights["weight0"] + self.weights["bias0"]
        scores = later_layers(self.weights, first, ACTIVATIONS[self._activation])
        return np.where(observations[:, self._presence] > 0, scores, -np.inf) if self._presence else scores


def layer_shapes(widths: Sequence[int]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, (before, after) in enumerate(itertools.pairwise(widths)):
        shapes |= {f"weight{layer}": (before, after), f"bias{layer}": (after,)}
    return shapes


def later_layers(weights: Weights, values: Any, activation: Callable[[Any], Any]) -> Any:
    """From the first layer's output to the last one's."""
    layer = 1
    while f"weight{layer}" in weights:
        values = activation(values) @ weights[f"weight{layer}"] + weights[f"bias{layer}"]
        layer += 1
    return values
