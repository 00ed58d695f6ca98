"""Saved networks that act with NumPy alone: a stock SB3 `MlpPolicy`'s, and our trainer's."""

import abc
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from qba_gym._checks import InputError, unknown
from qba_gym.envs.kinds import Admission, Kind, Routing
from qba_gym.envs.sb3_models import Moments, Normalizer
from qba_gym.scheduling.routing_rules import CONTEXT, FEATURES

Weights = Mapping[str, Any]

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda values: np.maximum(values, 0),
}
DIRECT_GAIN = 10.0  # good scores are nearly linear in the features, and steep; so that part learns first
_INPUT_LIMIT, _EMPTY_SLOT_LOGIT = 5.0, -1e9


class GreedyActor(abc.ABC):
    """A trained policy that always takes its most likely action."""

    acts_on_batches = True

    def __init__(self, weights: Weights, kind: Kind) -> None:
        self.weights, self._inputs = dict(weights), len(kind.observation_names)
        self._bounds = np.cumsum([0, *kind.action_sizes])
        self._routes = isinstance(kind, Routing)

    @abc.abstractmethod
    def scores(self, observations: np.ndarray) -> np.ndarray:
        """The logits of every control, side by side, for a batch."""

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, None]:
        observations = np.asarray(observation, np.float32)
        width = observations.shape[-1] if observations.ndim in (1, 2) else 0
        if not (_replicas_in(width) if self._routes else width == self._inputs):
            inputs = f"{len(CONTEXT)} + {len(FEATURES)} × replicas" if self._routes else self._inputs
            raise InputError(
                f"this agent reads {inputs} values, not an observation of shape {observations.shape}; "
                "make its env with agent.make_env()"
            )
        scores = self.scores(np.atleast_2d(observations))
        bounds = (0, None) if self._routes else self._bounds
        parts = [scores[:, low:high].argmax(axis=1) for low, high in itertools.pairwise(bounds)]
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
        super().__init__(weights, kind.on(_replicas_in(len(weights["weight0"]))))
        if activation not in ACTIVATIONS:
            raise InputError(unknown("activation", activation, ACTIVATIONS))
        if type(masked) is not bool or (masked and not isinstance(kind, Admission)):
            raise InputError("masked must be false, or true in an env that picks requests")
        self.settings = {"activation": activation, "masked": masked, "normalizer": normalizer}
        self._activation, self._normalizer = activation, None
        if normalizer is not None:
            self._normalizer = Normalizer(Moments(weights["input_mean"], weights["input_var"]), **normalizer)
            variances = weights["input_var"] + self._normalizer.epsilon
            if not (self._normalizer.clip > 0 and np.all(variances > 0)):
                raise InputError("the normalizer's clip and variances must be above 0")
        slots = range(kind.action_sizes[0] if masked else 0)
        self._presence = [kind.observation_names.index(f"slot{slot}_present") for slot in slots]

    def shapes(self, hidden: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Those that its weights should have."""
        shapes = _layer_shapes([self._inputs, *hidden, int(self._bounds[-1])])
        if self._normalizer:
            shapes |= {"input_mean": (self._inputs,), "input_var": (self._inputs,)}
        return shapes

    def scores(self, observations: np.ndarray) -> np.ndarray:
        if observations.shape[1] != self._inputs:
            return np.array([*map(self._one_by_one, observations)])
        inputs = self._normalizer(observations) if self._normalizer else observations
        first = inputs @ self.weights["weight0"] + self.weights["bias0"]
        scores = _later_layers(self.weights, first, ACTIVATIONS[self._activation])
        return np.where(observations[:, self._presence] > 0, scores, -np.inf) if self._presence else scores

    def _one_by_one(self, observation: np.ndarray) -> np.ndarray:
        """For a fleet of another size: how each replica does in each place, among others that are average."""
        replicas, size = observation[len(CONTEXT) :].reshape(-1, len(FEATURES)), _replicas_in(self._inputs)
        is_own = np.eye(size, dtype=bool)[None, :, :, None]
        fleets = np.where(is_own, replicas[:, None, None, :], replicas.mean(0))
        fleets = fleets.reshape(len(replicas) * size, -1)
        context = observation[None, : len(CONTEXT)].repeat(len(fleets), 0)
        logits = self.scores(np.hstack([context, fleets])).reshape(len(replicas), size, size)
        return (logits.diagonal(axis1=1, axis2=2) - logits.mean(2)).mean(1)


def _replicas_in(width: int) -> int:
    """Of a routing observation, or 0 if none is that wide."""
    replicas, rest = divmod(width - len(CONTEXT), len(FEATURES))
    return 0 if rest else max(replicas, 0)


class Actor(GreedyActor):
    """A network of our own trainer."""

    def scores(self, observations: np.ndarray) -> np.ndarray:
        return logits(self.weights, observations, np)


def weight_shapes(kind: Kind, hidden: Sequence[int]) -> dict[str, tuple[int, ...]]:
    """In an env that picks, one shared network scores every candidate; otherwise it is a plain MLP."""
    shared, picks = kind.context_length, kind.has_candidates
    shapes: dict[str, tuple[int, ...]] = {"input_mean": (shared,), "input_gain": (shared,)}
    if picks:
        features = len(kind.feature_names)
        shapes |= {"candidate_mean": (features,), "candidate_gain": (features,)}
        shapes |= {"candidate_weight": (features, hidden[0]), "direct_weight": (features, 1)}
    return shapes | _layer_shapes([shared, *hidden, 1 if picks else sum(kind.action_sizes)])


def logits(weights: Weights, observations: Any, library: Any) -> Any:
    """For a batch of observations. `library` is the module numpy or torch."""
    shared = len(weights["input_mean"])
    first = _standardise(observations[:, :shared], weights, "input") @ weights["weight0"] + weights["bias0"]
    if "candidate_weight" not in weights:
        return _later_layers(weights, first, library.tanh)
    slots = observations[:, shared:].reshape(len(observations), -1, len(weights["candidate_mean"]))
    rows, columns = library.where(slots[:, :, 0] > 0)  # most slots are empty, and are not scored
    features = _standardise(slots[rows, columns], weights, "candidate")
    scores = _later_layers(weights, first[rows] + features @ weights["candidate_weight"], library.tanh)
    result = library.full_like(slots[:, :, 0], _EMPTY_SLOT_LOGIT)
    result[rows, columns] = (scores + DIRECT_GAIN * features @ weights["direct_weight"])[:, 0]
    return result


def _standardise(values: Any, weights: Weights, name: str) -> Any:
    return ((values - weights[f"{name}_mean"]) * weights[f"{name}_gain"]).clip(-_INPUT_LIMIT, _INPUT_LIMIT)


def _layer_shapes(widths: Sequence[int]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, (before, after) in enumerate(itertools.pairwise(widths)):
        shapes |= {f"weight{layer}": (before, after), f"bias{layer}": (after,)}
    return shapes


def _later_layers(weights: Weights, values: Any, activation: Callable[[Any], Any]) -> Any:
    """From the first layer's output to the last one's."""
    layer = 1
    while f"weight{layer}" in weights:
        values = activation(values) @ weights[f"weight{layer}"] + weights[f"bias{layer}"]
        layer += 1
    return values
