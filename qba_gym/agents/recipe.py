"""A training recipe: the env, the scenario and PPO's settings, as a TOML file."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from qba_gym._checks import Count, NonNegative, Positive, Settings, Share, Whole
from qba_gym._errors import InputError
from qba_gym._files import PathLike, as_path, check_version, read_toml
from qba_gym.baselines import HRRN
from qba_gym.baselines.names import parse_baseline
from qba_gym.envs.kinds import ADMISSION, SERVING, check_env_id
from qba_gym.scenario import KEYWORDS, Scenario, from_file_data, resolve

FORMAT_VERSION = 1
# The largest k holds a long request back for as long as the agent likes.
_ENV_WITHOUT_A_RECIPE = {
    "controls": ["k"],
    "observation": "scale_free",
    "k_values": [1, 2, 4, 8, 14, 30, 1000],
}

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


class Recipe(Settings):
    env_id: str = SERVING
    env: dict[str, Any] = Field(default_factory=dict)
    seed: Annotated[Whole, Field(ge=0, lt=2**31)] = 0
    steps: Annotated[Whole, Field(ge=1)] = 8_000_000
    minutes: Positive | None = None
    reference: str = "qba"
    reward: Literal["twin", "fork"] = "twin"
    metric: str = "cost"
    start_from_reference: bool = False
    validations: Count = 20
    validation_episodes: Annotated[Count, Field(le=100)] = 100
    ppo: PPO = Field(default_factory=PPO)

    _known_env = field_validator("env_id")(check_env_id)

    @model_validator(mode="before")
    @classmethod
    def _default_options(cls, values: Any) -> Any:
        is_serving = check_env_id(values.get("env_id", SERVING)) == SERVING
        options = values.get("env", {"controls": ["k"]} if is_serving else {})
        if is_serving and isinstance(options, dict) and "step_on" not in options:
            options = {**options, "step_on": "choice"}
        return {**values, "env": options}

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        reference = parse_baseline(self.reference)
        if self.start_from_reference and (self.env_id != ADMISSION or not isinstance(reference, HRRN)):
            raise InputError("start_from_reference needs QBAAdmission-v0 and an hrrn reference")
        if misplaced := set(self.env) & {*KEYWORDS, "reference"}:
            raise InputError(f"move {misplaced.pop()} out of [env], to the top of the recipe")
        return self


def read_recipe(
    path: PathLike | None, changes: Mapping[str, Any], keywords: Mapping[str, Any], run_version: int = 2
) -> tuple[Recipe, Scenario]:
    """A recipe and its scenario, with a caller's changes to each."""
    recipe, scenario = Recipe() if run_version == 1 else Recipe(env=_ENV_WITHOUT_A_RECIPE), resolve()
    if path is not None:
        path = as_path(path)
        data = read_toml(path)
        check_version(data, FORMAT_VERSION, path)
        data.pop("format_version", None)
        scenario = from_file_data({key: data.pop(key) for key in KEYWORDS if key in data}, path)
        try:
            recipe = Recipe(**data)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    if "steps" in changes and "minutes" in changes:
        raise InputError("give steps or minutes, not both")
    budget = {"minutes": None} if "steps" in changes else {}
    if "scenario" in keywords:  # another scenario replaces the recipe's, but not what it optimises
        weights = {
            key: value for key, value in scenario.objective if value != getattr(resolve().objective, key)
        }
        scenario = resolve(keywords["scenario"], objective=weights)
    return Recipe(**{**dict(recipe), **budget, **changes}), resolve(**{**keywords, "scenario": scenario})
