"""What every way of learning shares: its scenarios, its progress, validation and checkpoints."""

import abc
import dataclasses
import hashlib
import itertools
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from qba_gym._checks import InputError
from qba_gym._display import progress_bar
from qba_gym._files import check_version, write_file
from qba_gym.agents import store
from qba_gym.agents.training.policy import Networks, first_policy
from qba_gym.agents.training.recipe import BEST, Recipe
from qba_gym.agents.training.validation import Validator
from qba_gym.agents.training.variants import Resampled, at_loads, variants_of
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import parse_baseline
from qba_gym.baselines.running import check_lone
from qba_gym.engine.metrics import HIGHER_IS_BETTER, check_metric, untiered
from qba_gym.envs.kinds import ROUTING, Serving, kind_of
from qba_gym.experiments.limits import check_limits, excess, worst_excess
from qba_gym.experiments.tuning import quick_bar_of
from qba_gym.scenario import as_plain_data
from qba_gym.stored.agents import checkpoint_has_checksum
from qba_gym.traffic.holdout import seen_in
from qba_gym.traffic.source import Source

_CHECKPOINT, _CHECKPOINT_VERSION, _CHECKPOINT_SECONDS = "checkpoint.safetensors", 3, 10


@dataclasses.dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    env_seconds: float = 0.0
    validations: int = 0
    best_cost: float | None = None  # the recipe's metric, negated if higher is better
    weights: dict[str, float] = dataclasses.field(default_factory=dict)  # of the limits' charges


class Learner(abc.ABC):
    """A subclass sets `networks`, and `trained`, a module that holds them and has an `optimizer`."""

    networks: Networks
    trained: Any

    def __init__(self, recipe: Recipe, given: Sequence[Source], folder: Path) -> None:
        self.recipe, self.folder, self.progress = recipe, folder, Progress()
        self.kind = kind = kind_of(recipe.env_id, recipe.env).on(_replicas_in(given, recipe))
        sources, self.rules = list[Source](), list[Baseline]()
        for index, source in enumerate(given):
            check_metric(recipe.metric, source.scenario)
            self.limits = check_limits(recipe.subject_to, source.scenario)
            # They are the same for every training seed, so that validation costs compare.
            variants = variants_of(source, recipe.variants, index, needs_labels=isinstance(kind, Serving))
            sources += [at_loads(each, recipe.loads) for each in (source, *variants)]
            rule = quick_bar_of(source) if recipe.reference == BEST else parse_baseline(recipe.reference)
            self.rules += [rule] * (1 + recipe.variants)
        self.sources = [*map(Resampled, sources)] if recipe.resample else sources
        if self.limits and (recipe.rollouts or recipe.env_id == ROUTING):
            raise InputError(
                "subject_to steers PPO on one server, and cannot steer [rollouts] or a router; use a recipe "
                "such as tune-k or specialist, or put the limit in objective.slo"
            )
        self.first_policy = first_policy(
            recipe, kind, given[0], self.rules[0], (folder / _CHECKPOINT).exists()
        )
        self.description: dict[str, Any] = {
            "env_id": recipe.env_id,
            "env_kwargs": recipe.env,
            "actor_layers": recipe.learner.actor_layers,
            "scenario": as_plain_data(sources[0].scenario),
            "is_general": bool(recipe.mix),
            "seen": [each._asdict() for each in dict.fromkeys(itertools.chain(*map(seen_in, given)))],
            "long_tokens": sources[0].typical_cutoff(),
            "terms": store.shared_terms([source.scenario for source in given]),
            "seed": recipe.seed,
        }
        self._best_excess = 0.0
        self.validator = Validator(recipe, sources, self.rules, kind)

    @abc.abstractmethod
    def seed(self, seed: int) -> None: ...

    @abc.abstractmethod
    def sample_observations(self) -> np.ndarray:
        """Of the states that the policy visits."""

    @abc.abstractmethod
    def learn(self) -> None:
        """Call `keep_up` between rounds, until `is_done`."""

    def steer(self, excesses: Mapping[str, float]) -> None:  # noqa: B027
        """Validation has found the limits broken by so much."""

    @property
    def share_done(self) -> float:
        recipe, progress = self.recipe, self.progress
        share = progress.seconds / (60 * recipe.minutes) if recipe.minutes else progress.steps / recipe.steps
        return min(1.0, share)

    @property
    def is_done(self) -> bool:
        return self.progress.validations > self.recipe.validations

    def run(self) -> None:
        restored = read_checkpoint(self.folder, self.trained)
        self.progress = restored or Progress()
        if self.is_done:
            return
        if (self.folder / store.DESCRIPTION).exists():  # it may be newer than the checkpoint
            store.load(self.folder)  # a damaged one may stay the best, and be refused only at the end
            saved = store.description_of(self.folder)
            self.progress.best_cost = self._as_cost(saved[f"validation_{self.recipe.metric}"])
            self._best_excess = worst_excess(self.limits, validated(saved))
        # Envs are seeded seed, seed + 1, ...: a hash keeps runs, and the parts of a resumed run, apart.
        [hashed] = np.random.SeedSequence([self.recipe.seed, self.progress.steps]).generate_state(1)
        self.seed(int(hashed >> 1))
        if not restored:
            self.initialise()
        self._began, self._checkpointed = time.monotonic() - self.progress.seconds, -np.inf
        with (
            progress_bar("training", 1.0) as self._bar,
            self.validator.logging_to(self.folder, self.progress.steps),
        ):
            self.learn()

    def initialise(self) -> None:
        # Once to sample the states that it visits, and again in the scales found there.
        self.first_policy.write(self.networks.actor)
        self.networks.standardise_inputs(self.sample_observations())
        self.first_policy.write(self.networks.actor)

    def keep_up(self, losses: Mapping[str, Any]) -> None:
        """Show the progress, and validate and write a checkpoint when those are due."""
        progress, recipe = self.progress, self.recipe
        progress.seconds = time.monotonic() - self._began
        self._bar.show(self.share_done)
        is_due = self.share_done * recipe.validations >= progress.validations
        if is_due:
            self._validate(losses)
            progress.validations = int(self.share_done * recipe.validations) + 1
        if is_due or progress.seconds - self._checkpointed >= _CHECKPOINT_SECONDS:
            write_checkpoint(self.folder, self.trained, progress)
            self._checkpointed = progress.seconds

    def _as_cost(self, score: float) -> float:
        return -score if untiered(self.recipe.metric) in HIGHER_IS_BETTER else score

    def _validate(self, losses: Mapping[str, Any]) -> None:
        actor, progress, metric = self.networks.export(), self.progress, self.recipe.metric
        timing = {"time/rollout_share": progress.env_seconds / max(progress.seconds, 1e-9)}
        metrics = self.validator.validate(actor, progress.steps, {**losses, **timing})
        self.steer(excess(self.limits, metrics))
        score, limited = metrics[metric], {name: metrics[name] for name in self.limits if name in metrics}
        # Until one meets the limits, the closest is the best.
        standing = worst_excess(self.limits, metrics), self._as_cost(score)
        is_best = progress.best_cost is None or standing < (self._best_excess, progress.best_cost)
        if is_best:
            self._best_excess, progress.best_cost = standing
            scores = {f"validation_{name}": metrics[name] for name in ("cost", metric, *limited)}
            store.save(self.folder, actor, self.description | {"steps": progress.steps, **scores})
        self._bar.say(
            f"{progress.steps:>12,} steps {progress.seconds:5.0f} s  validation {metric} {score:.4g}"
            f" ({self.validator.against_reference(score)})"
            + "".join(f", {name} {value:.4g}" for name, value in limited.items())
            + "  saved" * is_best
        )


def validated(description: Mapping[str, Any]) -> dict[str, float]:
    """A saved agent's metrics on the validation episodes."""
    prefix = "validation_"
    return {key.removeprefix(prefix): value for key, value in description.items() if key.startswith(prefix)}


def _replicas_in(sources: Sequence[Source], recipe: Recipe) -> int:
    [replicas, *others] = {source.scenario.fleet.replicas for source in sources}
    if others:
        raise InputError("the scenarios of a mix must have the same fleet.replicas; the agent suits any size")
    if recipe.env_id != ROUTING:
        check_lone(f"an agent in {recipe.env_id}", sources[0].scenario)
    elif replicas == 1:
        raise InputError("a router has nothing to learn with one replica; set fleet.replicas")
    return replicas


def write_checkpoint(folder: Path, policy: Any, progress: Progress) -> None:
    tensors = {f"network.{name}": tensor for name, tensor in policy.state_dict().items()}
    for index, moments in policy.optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in moments.items()}
    done = dataclasses.asdict(progress)
    header = {"format_version": _CHECKPOINT_VERSION, "progress": done, "sha256": _checksum(tensors, done)}
    write_file(folder / _CHECKPOINT, safetensors.torch.save(tensors, {"run": json.dumps(header)}))


def read_checkpoint(folder: Path, policy: Any) -> Progress | None:
    """Restore the networks and the optimiser, if the run got as far as a checkpoint."""
    path = folder / _CHECKPOINT
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["run"])
            check_version(stored, _CHECKPOINT_VERSION, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        if checkpoint_has_checksum(stored) and stored["sha256"] != _checksum(tensors, stored["progress"]):
            raise RuntimeError("it does not match its checksum")
        networks, moments = {}, dict[int, dict[str, torch.Tensor]]()
        for name, tensor in tensors.items():
            kind, _, rest = name.partition(".")
            if kind == "network":
                networks[rest] = tensor
            else:
                index, _, moment = rest.partition(".")
                moments.setdefault(int(index), {})[moment] = tensor
        policy.load_state_dict(networks)
        policy.optimizer.load_state_dict({**policy.optimizer.state_dict(), "state": moments})
        return Progress(**stored["progress"])
    except (KeyError, RuntimeError, TypeError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged ({error}); restore it, or train into a new folder") from None


def _checksum(tensors: dict[str, torch.Tensor], progress: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(progress, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()
