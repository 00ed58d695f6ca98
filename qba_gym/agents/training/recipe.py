"""A training recipe: the env, the scenario and the learner's settings, as a TOML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from qba_gym._checks import Count, InputError, NonNegative, Positive, Settings, Share, Whole
from qba_gym._files import PathLike, as_path
from qba_gym.baselines import HRRN, QBA, Deadline, LeastWork
from qba_gym.baselines.names import names_a_baseline, parse_baseline
from qba_gym.envs.kinds import ADMISSION, ROUTING, SERVING, check_env_id, is_bar, kind_of
from qba_gym.scenario import KEYWORDS, Scenario, as_plain_data, from_file_data, resolve
from qba_gym.scenario.resolving import Resolver, read_settings

BEST = "best"  # as a reference: the fixed rule that does best in each scenario
Startable = HRRN | LeastWork | Deadline
_MAX_SCENARIOS = 256
_ROUTING_DEFAULTS = {"reference": "least-delay", "reward": "fork"}
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
TUNE_K_RECIPE, BY_CACHE_RECIPE = BUILT_IN["tune-k"], BUILT_IN["tune-k-by-cache"]

Layers = Annotated[list[Annotated[Count, Field(le=4096)]], Field(min_length=1, max_length=16)]


class PPO(Settings):
    envs: Count = 256
    rollout_steps: Annotated[Count, Field(ge=2, le=65_536)] = 64
    batch_size: Annotated[Count, Field(ge=2)] = 2048
    epochs: Count = 2
    learning_rate: Annotated[Positive, Field(le=1)] = 2e-3
    discount: Annotated[Share, Field(lt=1)] = 0.99
    gae_lambda: Share = 0.8
    clip_range: Positive = 0.2
    entropy_weight: NonNegative = 0.002
    emphasis: Share = 0.5
    actor_layers: Layers = Field(default=[64, 64])
    critic_layers: Layers = Field(default=[64, 64])


class Rollouts(Settings):
    envs: Count = 64
    candidates: Annotated[Count, Field(ge=2, le=16)] = 4
    futures: Annotated[Count, Field(le=1000)] = 4
    arrivals: Annotated[Count, Field(le=1000)] = 16
    batch_size: Annotated[Count, Field(ge=2, le=65_536)] = 256
    reuse: Annotated[Count, Field(le=1000)] = 16
    learning_rate: Annotated[Positive, Field(le=1)] = 4e-3
    weight_decay: Share = 0.15
    emphasis: Share = 0.5
    actor_layers: Layers = Field(default=[32, 32])


class Recipe(Settings):
    env_id: str = SERVING
    env: dict[str, Any] = Field(default_factory=dict)
    seed: Annotated[Whole, Field(ge=0, lt=2**31)] = 0
    steps: Annotated[Whole, Field(ge=1)] = 8_000_000
    minutes: Positive | None = None
    reference: str = "qba"
    reward: Literal["twin", "fork"] = "twin"
    metric: str = "cost"
    subject_to: Any = None  # which only a scenario can check
    start_from_reference: bool = False
    start_from: str | None = None
    mix: Annotated[list[dict[str, Any]], Field(max_length=_MAX_SCENARIOS)] = Field(default_factory=list)
    variants: Annotated[Whole, Field(ge=0, le=_MAX_SCENARIOS)] = 0
    loads: tuple[Positive, Positive] | None = None
    validations: Count = 20
    validation_episodes: Annotated[Count, Field(le=100)] = 100
    resample: bool = False
    ppo: PPO = Field(default_factory=PPO)
    rollouts: Rollouts | None = None

    _known_env = field_validator("env_id")(check_env_id)

    @property
    def learner(self) -> PPO | Rollouts:
        return self.rollouts or self.ppo

    @property
    def first_rule(self) -> str | None:
        """The rule that the first policy copies, if any."""
        if self.start_from_reference:
            return self.reference
        return self.start_from if self.start_from and names_a_baseline(self.start_from) else None

    @model_validator(mode="before")
    @classmethod
    def _default_options(cls, values: Any) -> Any:
        env_id = check_env_id(values.get("env_id", SERVING))
        options = values.get("env", {"controls": ["k"]} if env_id == SERVING else {})
        if env_id == SERVING and isinstance(options, dict) and "step_on" not in options:
            options = {**options, "step_on": "choice"}
        routing = _ROUTING_DEFAULTS if env_id == ROUTING else {}
        reference = {"reference": BEST} if is_bar(values.get("reference")) else {}
        return {**routing, **values, **reference, "env": options}

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.reference != BEST:
            kind_of(self.env_id, {"reference": self.reference})
        if self.env_id == ROUTING and (self.reward == "twin" or self.first_rule):
            raise InputError(
                f'{ROUTING} has only reward = "fork", and can start from an agent but not from a rule'
            )
        if self.first_rule is not None:
            rule = Deadline() if self.first_rule == BEST else parse_baseline(self.first_rule)
            if not isinstance(rule, Startable if self.env_id == ADMISSION else QBA):
                raise InputError(
                    f"start_from{'_reference' * self.start_from_reference} needs QBAAdmission-v0 and an hrrn "
                    "reference, or least-work, deadline or best; or an env that sets k, and qba"
                )
            if isinstance(rule, Deadline) and self.env.get("observation") == "bounded":
                raise InputError(f'starting from {self.first_rule} needs env.observation = "scale_free"')
        if self.rollouts and self.env_id not in (ADMISSION, ROUTING):
            raise InputError(
                f"[rollouts] compares candidates, so it needs {ADMISSION} or {ROUTING} as env_id"
            )
        if self.rollouts and self.ppo != PPO():
            raise InputError(
                "[ppo] and [rollouts] are two ways to learn; keep one, and chain them with start_from"
            )
        if self.start_from_reference and self.start_from:
            raise InputError("start_from and start_from_reference both set the first policy; keep one")
        if (scenarios := (1 + len(self.mix)) * (1 + self.variants)) > min(self.learner.envs, _MAX_SCENARIOS):
            raise InputError(
                f"mix and variants make {scenarios} scenarios, which is over {_MAX_SCENARIOS} or "
                f"{type(self.learner).__name__.lower()}.envs; use fewer"
            )
        if self.loads and self.loads[0] > self.loads[1]:
            raise InputError(
                "loads is a range of multiples of the rate; put the lower first, as in [0.8, 1.2]"
            )
        if misplaced := set(self.env) & {*KEYWORDS, "reference"}:
            raise InputError(f"move {misplaced.pop()} out of [env], to the top of the recipe")
        return self


def read_recipe(
    name: PathLike, changes: Mapping[str, Any], keywords: Mapping[str, Any], read: Resolver = resolve
) -> tuple[Recipe, Scenario]:
    """A recipe and its scenario, with a caller's changes to each."""
    data = read_settings(path := file_of(name))
    scenario = from_file_data({key: data.pop(key) for key in KEYWORDS if key in data}, path, read)
    data |= _read_beside(data, path, read)
    try:
        recipe = Recipe(**data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if "steps" in changes and "minutes" in changes:
        raise InputError("give steps or minutes, not both")
    budget = {"minutes": None} if "steps" in changes else {}
    if "scenario" in keywords:  # another scenario replaces the recipe's, but not what it optimises
        usual = resolve().objective
        weights = {key: value for key, value in scenario.objective if value != getattr(usual, key)}
        scenario = read(keywords["scenario"], objective=weights)
    return Recipe(**{**dict(recipe), **budget, **changes}), resolve(**{**keywords, "scenario": scenario})


def file_of(given: PathLike) -> Path:
    name = as_path(given)
    if name.is_file() or (name.exists() and str(name) not in BUILT_IN):
        return name
    if str(name) not in BUILT_IN:
        raise InputError(
            f"cannot read {name}: there is no such file; give one, or one of {', '.join(BUILT_IN)}"
        )
    return BUILT_IN[str(name)]


def _read_beside(data: Mapping[str, Any], path: Path, read: Resolver) -> dict[str, Any]:
    """The settings that may name other files, in a form that holds wherever the run is resumed."""
    found: dict[str, Any] = {}
    if isinstance(data.get("mix"), list):
        tables = (item if isinstance(item, dict) else {"scenario": item} for item in data["mix"])
        found["mix"] = [as_plain_data(from_file_data(table, path, read)) for table in tables]
    if isinstance(start := data.get("start_from"), str) and (path.parent / as_path(start)).is_dir():
        found["start_from"] = str(path.parent.absolute() / as_path(start))
    return found
