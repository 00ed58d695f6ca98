"""The actor networks' forward pass, written once for both NumPy and torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qba_gym.envs.kinds import Kind
from qba_gym.policies.actors import GreedyActor, Weights, later_layers, layer_shapes

INPUT_LIMIT = 5.0
_EMPTY_SLOT_LOGIT = -1e9
DIRECT_GAIN = (
    10.0  # good scores are nearly linear in the features, and steep; this lets that part learn first
)


def weight_shapes(kind: Kind, hidden: Sequence[int]) -> dict[str, tuple[int, ...]]:
    """In an env that picks, one shared network scores every candidate; otherwise it is a plain MLP."""
    shared, picks = kind.context_length, kind.has_candidates
    shapes: dict[str, tuple[int, ...]] = {"input_mean": (shared,), "input_gain": (shared,)}
    if picks:
        features = len(kind.feature_names)
        shapes |= {"candidate_mean": (features,), "candidate_gain": (features,)}
        shapes |= {"candidate_weight": (features, hidden[0]), "direct_weight": (features, 1)}
    return shapes | layer_shapes([shared, *hidden, 1 if picks else sum(kind.action_sizes)])


def logits(weights: Weights, observations: Any, library: Any) -> Any:
    """For a batch of observations. `library` is the module numpy or torch."""
    shared = len(weights["input_mean"])
    first = _standardise(observations[:, :shared], weights, "input") @ weights["weight0"] + weights["bias0"]
    if "candidate_weight" not in weights:
        return later_layers(weights, first, library.tanh)
    slots = observations[:, shared:].reshape(len(observations), -1, len(weights["candidate_mean"]))
    rows, columns = library.where(slots[:, :, 0] > 0)  # most slots are empty, and are not scored
    features = _standardise(slots[rows, columns], weights, "candidate")
    scores = later_layers(weights, first[rows] + features @ weights["candidate_weight"], library.tanh)
    result = library.full_like(slots[:, :, 0], _EMPTY_SLOT_LOGIT)
    result[rows, columns] = (scores + DIRECT_GAIN * features @ weights["direct_weight"])[:, 0]
    return result


class Actor(GreedyActor):
    """A network of our own trainer."""

    def scores(self, observations: np.ndarray) -> np.ndarray:
        return logits(self.weights, observations, np)


def _standardise(values: Any, weights: Weights, name: str) -> Any:
    return ((values - weights[f"{name}_mean"]) * weights[f"{name}_gain"]).clip(-INPUT_LIMIT, INPUT_LIMIT)
