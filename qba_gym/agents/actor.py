"""The actor networks' forward pass, written once for both NumPy and torch."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qba_gym._errors import InputError
from qba_gym.envs.kinds import Kind
from qba_gym.scheduling import candidates

Weights = Mapping[str, Any]

INPUT_LIMIT = 5.0
_FEATURES = len(candidates.FEATURES)
_EMPTY_SLOT_LOGIT = -1e9
DIRECT_GAIN = (
    10.0  # good scores are nearly linear in the features, and steep; this lets that part learn first
)


def weight_shapes(kind: Kind, hidden: Sequence[int]) -> dict[str, tuple[int, ...]]:
    """In an env that picks, one shared network scores every candidate; otherwise it is a plain MLP."""
    shared, picks = kind.context_length, kind.picks
    shapes: dict[str, tuple[int, ...]] = {"input_mean": (shared,), "input_gain": (shared,)}
    if picks:
        shapes |= {"candidate_mean": (_FEATURES,), "candidate_gain": (_FEATURES,)}
        shapes |= {"candidate_weight": (_FEATURES, hidden[0]), "direct_weight": (_FEATURES, 1)}
    for layer, (before, after) in enumerate(
        itertools.pairwise([shared, *hidden, 1 if picks else sum(kind.action_sizes)])
    ):
        shapes |= {f"weight{layer}": (before, after), f"bias{layer}": (after,)}
    return shapes


def logits(weights: Weights, observations: Any, library: Any) -> Any:
    """For a batch of observations. `library` is the module numpy or torch."""
    shared = len(weights["input_mean"])
    first = _standardise(observations[:, :shared], weights, "input") @ weights["weight0"] + weights["bias0"]
    if "candidate_weight" not in weights:
        return _later_layers(weights, first, library)
    slots = observations[:, shared:].reshape(len(observations), candidates.COUNT, _FEATURES)
    rows, columns = library.where(slots[:, :, 0] > 0)  # most slots are empty, and are not scored
    features = _standardise(slots[rows, columns], weights, "candidate")
    scores = _later_layers(weights, first[rows] + features @ weights["candidate_weight"], library)
    result = library.full_like(slots[:, :, 0], _EMPTY_SLOT_LOGIT)
    result[rows, columns] = (scores + DIRECT_GAIN * features @ weights["direct_weight"])[:, 0]
    return result


class Actor:
    """A trained policy that acts with NumPy alone, and always takes its most likely action."""

    acts_on_batches = True

    def __init__(self, weights: Weights, kind: Kind) -> None:
        self.weights, self._inputs = dict(weights), len(kind.observation_names)
        self._bounds = np.cumsum([0, *kind.action_sizes])

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, None]:
        observations = np.asarray(observation, np.float32)
        if observations.ndim not in (1, 2) or observations.shape[-1] != self._inputs:
            raise InputError(
                f"this agent reads {self._inputs} values, not an observation of shape {observations.shape}; "
                "make its env with agent.make_env()"
            )
        scores = logits(self.weights, np.atleast_2d(observations), np)
        parts = [scores[:, low:high].argmax(axis=1) for low, high in itertools.pairwise(self._bounds)]
        actions = parts[0] if len(parts) == 1 else np.stack(parts, axis=1)
        return (actions if observations.ndim == 2 else actions[0]), None


def _standardise(values: Any, weights: Weights, name: str) -> Any:
    return ((values - weights[f"{name}_mean"]) * weights[f"{name}_gain"]).clip(-INPUT_LIMIT, INPUT_LIMIT)


def _later_layers(weights: Weights, values: Any, library: Any) -> Any:
    layer = 1
    while f"weight{layer}" in weights:
        values = library.tanh(values) @ weights[f"weight{layer}"] + weights[f"bias{layer}"]
        layer += 1
    return values
