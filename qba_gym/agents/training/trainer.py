"""PPO training with validation and checkpoints."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import filelock
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from qba_gym._checks import InputError
from qba_gym._files import PathLike, as_path, check_new, read_json
from qba_gym._progress import progress_bar
from qba_gym.agents import store
from qba_gym.agents.training import run_folder
from qba_gym.agents.training.first_policy import first_policy
from qba_gym.agents.training.hindsight_env import HindsightVecEnv, ScaledRolloutBuffer
from qba_gym.agents.training.mixed_env import MixedVecEnv
from qba_gym.agents.training.networks import Networks, Policy
from qba_gym.agents.training.recipe import BEST, PPO, TUNE_K_RECIPE, Recipe, read_recipe
from qba_gym.agents.training.run_folder import Progress
from qba_gym.agents.training.validation import Validator
from qba_gym.agents.training.variants import at_loads, variants_of
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import parse_baseline
from qba_gym.baselines.running import check_lone
from qba_gym.engine.metrics import HIGHER_IS_BETTER, check_metric, untiered
from qba_gym.envs.kinds import ROUTING, Serving, kind_of
from qba_gym.envs.sb3_vector import SchedulingVecEnv
from qba_gym.policies.agent import Agent
from qba_gym.scenario import Scenario, as_plain_data, resolve
from qba_gym.scenario.fit import COEFFICIENTS
from qba_gym.supply.source import Source
from qba_gym.tasks.bars import quick_bar_of

_CHECKPOINT_SECONDS = 10
_SAMPLE_STEPS = 256
_LOCK = ".lock"


def train_run(
    recipe_path: PathLike | None,
    out: PathLike,
    resume: bool,
    changes: Mapping[str, Any],
    keywords: Mapping[str, Any],
    on_scenario: Callable[[Scenario], None] = lambda _: None,
) -> Agent:
    folder = as_path(out)
    changes = {name: value for name, value in changes.items() if value is not None}
    if not resume:
        recipe, scenario = read_recipe(recipe_path, changes, keywords)
        _check_unused(folder)
    elif not (folder / run_folder.SETTINGS).is_file():
        raise InputError(f"{folder} holds no training run to resume; start one without resume")
    else:
        recipe, scenario = run_folder.read_settings(folder)
        if recipe_path or changes or keywords:
            paths = [recipe_path] if recipe_path else [None, TUNE_K_RECIPE]  # the function's or the command's
            _check_same(folder, (recipe, scenario), [read_recipe(path, changes, keywords) for path in paths])

    on_scenario(scenario)
    sources = [*map(Source, _scenarios_of(recipe, scenario))]
    if resume:
        run_folder.check_same_traces(folder, sources)
    for source in sources:
        source.check_every_seed()
    with _one_thread():
        trainer = _Trainer(recipe, sources, folder)  # checks all settings before any writing
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(folder / _LOCK, timeout=0):
                if not resume:
                    _check_unused(folder)  # again, now that no other process can start here
                    run_folder.write_settings(folder, recipe, sources)
                trainer.run()
        except filelock.Timeout:
            raise InputError(
                f"another process is training in {folder}; wait for it, or use another folder"
            ) from None
    return store.load(folder)


def _check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(path.name != _LOCK for path in folder.iterdir())):
        raise InputError(f"{folder} already exists; train into a new folder, or resume the run in it")
    check_new(folder / run_folder.SETTINGS)


def _check_same(folder: Path, stored: tuple[Recipe, Scenario], meant: list[tuple[Recipe, Scenario]]) -> None:
    """Scenarios are compared as read, since each release writes more of their settings."""
    own, began = stored[0].model_copy(update={"mix": []}), _scenarios_of(*stored)
    for recipe, scenario in meant:
        wanted = _scenarios_of(recipe, scenario)
        retimed = [*map(_timed_as, wanted, began), *wanted[len(began) :]]
        if (own, [*map(as_plain_data, began)]) == (
            recipe.model_copy(update={"mix": []}),
            [*map(as_plain_data, retimed)],
        ):
            if any(each is not other for each, other in zip(retimed, wanted, strict=True)):
                warnings.warn(
                    f"the run in {folder} goes on with the batch times that it began with", stacklevel=4
                )
            return
    raise InputError(
        f"the run in {folder} was started with other settings; to resume it, give only its folder"
    )


def _scenarios_of(recipe: Recipe, scenario: Scenario) -> list[Scenario]:
    return [scenario, *(resolve(**data) for data in recipe.mix)]


def _timed_as(wanted: Scenario, began: Scenario) -> Scenario:
    """A run may have begun on a preset of version 0.2, whose times have been corrected since."""
    if (began.engine.timing, wanted.engine.timing) != ("knee", "roofline"):
        return wanted
    times = {key: getattr(began.engine, key) for key in ("timing", "fit", *COEFFICIENTS)}
    return wanted.model_copy(update={"engine": wanted.engine.model_copy(update=times)})


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Networks this small gain nothing from threads, and runs side by side would fight over them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _replicas_in(sources: Sequence[Source], recipe: Recipe) -> int:
    [replicas, *others] = {source.scenario.fleet.replicas for source in sources}
    if others:
        raise InputError("the scenarios of a mix must have the same fleet.replicas; the agent suits any size")
    if recipe.env_id != ROUTING:
        check_lone(f"an agent in {recipe.env_id}", sources[0].scenario)
    elif replicas == 1:
        raise InputError("a router has nothing to learn with one replica; set fleet.replicas")
    return replicas


class _Trainer(BaseCallback):
    def __init__(self, recipe: Recipe, given: Sequence[Source], folder: Path) -> None:
        super().__init__()
        self.recipe, self.folder, self.progress = recipe, folder, Progress()
        ppo, kind = recipe.ppo, kind_of(recipe.env_id, recipe.env).on(_replicas_in(given, recipe))
        sources, rules = list[Source](), list[Baseline]()
        for index, source in enumerate(given):
            check_metric(recipe.metric, source.scenario)
            # They are the same for every training seed, so that validation costs compare.
            variants = variants_of(source, recipe.variants, index, needs_labels=isinstance(kind, Serving))
            sources += [at_loads(each, recipe.loads) for each in (source, *variants)]
            rule = quick_bar_of(source) if recipe.reference == BEST else parse_baseline(recipe.reference)
            rules += [rule] * (1 + recipe.variants)
        self._first_policy = first_policy(recipe, kind, given[0], rules[0])
        self.description: dict[str, Any] = {
            "env_id": recipe.env_id,
            "env_kwargs": recipe.env,
            "actor_layers": ppo.actor_layers,
            **({} if recipe.mix else {"scenario": as_plain_data(sources[0].scenario)}),
            "long_tokens": sources[0].typical_cutoff(),
            "terms": store.shared_terms([source.scenario for source in given]),
            "seed": recipe.seed,
        }
        self.validator = Validator(recipe, sources, rules, kind)
        buffer, count = dict[str, Any](), ppo.envs // len(sources)
        groups: list[SchedulingVecEnv]
        if recipe.reward == "twin":
            groups = [
                HindsightVecEnv(
                    recipe.env_id, count, {**recipe.env, "scenario": source}, rule, ppo.discount, unit
                )
                for source, rule, unit in zip(sources, rules, self.validator.cost_units, strict=True)
            ]
            buffer["rollout_buffer_class"] = ScaledRolloutBuffer
            buffer["rollout_buffer_kwargs"] = {"envs": groups, "emphasis": ppo.emphasis}
        else:
            if ppo.emphasis != PPO().emphasis:
                warnings.warn("ppo.emphasis has no effect with the fork reward; remove it", stacklevel=2)
            groups = [
                SchedulingVecEnv(recipe.env_id, count, {**recipe.env, "reference": rule, "scenario": source})
                for source, rule in zip(sources, rules, strict=True)
            ]
        self.env = MixedVecEnv(groups) if len(groups) > 1 else groups[0]
        self.ppo = stable_baselines3.PPO(
            Policy,
            self.env,
            learning_rate=lambda _: ppo.learning_rate * (1 - self.share_done),
            n_steps=ppo.rollout_steps,
            batch_size=ppo.batch_size,
            n_epochs=ppo.epochs,
            gamma=ppo.discount,
            gae_lambda=ppo.gae_lambda,
            clip_range=ppo.clip_range,
            ent_coef=ppo.entropy_weight,
            policy_kwargs={
                "kind": kind,
                "actor_layers": ppo.actor_layers,
                "critic_layers": ppo.critic_layers,
            },
            seed=recipe.seed,
            device="cpu",
            **buffer,
        )
        self.ppo.set_logger(Logger(None, []))
        self.networks = cast(Networks, self.ppo.policy.mlp_extractor)
        self.networks.fix_units(self._first_policy.fixed_units)

    @property
    def share_done(self) -> float:
        recipe, progress = self.recipe, self.progress
        return min(
            1.0, progress.seconds / (60 * recipe.minutes) if recipe.minutes else progress.steps / recipe.steps
        )

    def run(self) -> None:
        restored = run_folder.read_checkpoint(self.folder, self.ppo.policy)
        self.progress = restored or Progress()
        if self.progress.validations > self.recipe.validations:
            return
        if (self.folder / store.DESCRIPTION).exists():  # it may be newer than the checkpoint
            store.load(self.folder)  # a damaged one may stay the best, and be refused only at the end
            saved = read_json(self.folder / store.DESCRIPTION)
            self.progress.best_cost = self._as_cost(saved[f"validation_{self.recipe.metric}"])
        # Envs are seeded seed, seed + 1, ...: a hash keeps runs, and the parts of a resumed run, apart.
        self.ppo.set_random_seed(
            int(np.random.SeedSequence([self.recipe.seed, self.progress.steps]).generate_state(1)[0] >> 1)
        )
        if not restored:
            self._initialise()
        self._began, self._checkpointed = time.monotonic() - self.progress.seconds, -np.inf
        with (
            progress_bar("training", 1.0) as self._bar,
            self.validator.logging_to(self.folder, self.progress.steps),
        ):
            self.ppo.learn(2**62, self)

    def _initialise(self) -> None:
        # Once to sample the states that it visits, and again in the scales found there.
        self._first_policy.write(self.networks.actor)
        self.networks.standardise_inputs(self._sample_observations())
        self._first_policy.write(self.networks.actor)

    def _sample_observations(self) -> np.ndarray:
        observations: list[Any] = [self.env.reset()]
        for _ in range(_SAMPLE_STEPS):
            observations.append(self.env.step(self.ppo.predict(observations[-1])[0])[0])
        return np.concatenate(observations)

    def _on_rollout_start(self) -> None:
        progress, recipe = self.progress, self.recipe
        progress.seconds = time.monotonic() - self._began
        self.ppo.ent_coef = recipe.ppo.entropy_weight * (1 - self.share_done)
        self._bar.show(self.share_done)
        is_due = self.share_done * recipe.validations >= progress.validations
        if is_due:
            self._validate()
            progress.validations = int(self.share_done * recipe.validations) + 1
        if is_due or progress.seconds - self._checkpointed >= _CHECKPOINT_SECONDS:
            run_folder.write_checkpoint(self.folder, self.ppo.policy, progress)
            self._checkpointed = progress.seconds
        self._rollout_began = time.monotonic()

    def _on_rollout_end(self) -> None:
        self.progress.steps += self.env.num_envs * self.recipe.ppo.rollout_steps
        self.progress.env_seconds += time.monotonic() - self._rollout_began

    def _on_step(self) -> bool:
        return self.progress.validations <= self.recipe.validations

    def _as_cost(self, score: float) -> float:
        return -score if untiered(self.recipe.metric) in HIGHER_IS_BETTER else score

    def _validate(self) -> None:
        actor, progress, metric = self.networks.export(), self.progress, self.recipe.metric
        metrics = self.validator.validate(actor, progress, self.ppo.logger.name_to_value)
        score = metrics[metric]
        is_best = progress.best_cost is None or self._as_cost(score) < progress.best_cost
        if is_best:
            progress.best_cost = self._as_cost(score)
            scores = {f"validation_{name}": metrics[name] for name in ("cost", metric)}
            store.save(self.folder, actor, self.description | {"steps": progress.steps, **scores})
        self._bar.say(
            f"{progress.steps:>12,} steps {progress.seconds:5.0f} s  validation {metric} {score:.4g}"
            f" ({self.validator.against_reference(score)}){'  saved' if is_best else ''}"
        )
