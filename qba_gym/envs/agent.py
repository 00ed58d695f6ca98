"""A policy together with the env that it acts in."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.routers import Router
from qba_gym.envs import sb3_models
from qba_gym.envs.binding import BoundBaseline
from qba_gym.envs.kinds import ADMISSION, ROUTING, SERVING, check_env_id, observation_in, with_observation
from qba_gym.scenario import KEYWORDS, Scenario, given_settings, resolve
from qba_gym.scenario.resolving import as_own

Caller = Callable[[Any, Mapping[str, Any]], tuple[Any, Any]]


class Agent:
    """Anything with SB3's `predict`, or a function from observation to action, with the env it acts in.

    `env_kwargs` are the env's options, such as `controls`. A scenario among them is the agent's own, on
    which `simulate` and `evaluate` run it unless they are given another. `wrappers` are applied in order;
    each takes an env and returns one.

    `normalizer` is the `VecNormalize` that the policy was trained under, or a function of the observation,
    and is applied after the wrappers. By default it is an SB3 model's attached one; False means none.
    `batched=True` promises that the policy takes many episodes' observations, and returns an action for each.
    """

    normalizer: Callable[[Any], Any] | None = None
    batched = False
    _trained_on: Scenario | None = None
    _is_general = False

    def __init__(
        self,
        policy: Any,
        env_id: str = SERVING,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]] = (),
        *,
        normalizer: Any = None,
        batched: bool = False,
    ) -> None:
        if isinstance(policy, type) or not (hasattr(policy, "predict") or callable(policy)):
            raise InputError(
                "an Agent needs an object with predict, or a function of the observation, not "
                f"{policy!r:.80}. Baselines need no Agent: pass them as they are"
            )
        if not isinstance(batched, bool):
            raise InputError(f"batched must be True or False, not {batched!r:.80}")
        is_model = sb3_models.is_model(policy)
        if env_kwargs is None and not wrappers:  # a policy that knows its env is not put in the default one
            if isinstance(policy, BoundBaseline):
                env_id, env_kwargs, wrappers = policy.acts_in
            elif is_model and (venv := sb3_models.venv_of(policy, normalizer)) is not None:
                env_id, env_kwargs, wrappers = sb3_models.env_of(venv)
                self._trained_on = sb3_models.scenario_of(venv)
        self.policy = policy
        self.env_id = check_env_id(env_id)
        self.env_kwargs = dict(env_kwargs or {})
        if "observation" not in self.env_kwargs:  # or it would change with the scenario
            self.env_kwargs |= observation_in(self.env_id, getattr(policy, "observation_space", None))
        self.wrappers = (wrappers,) if callable(wrappers) else tuple(wrappers)
        self.normalizer = (
            sb3_models.normalizer_of(policy, normalizer, self.wrappers, warns_in_doubt=True)
            if is_model
            else sb3_models.as_normalizer(normalizer)
        )
        self.batched = batched

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[Any, Any]:
        """The action, and a recurrent policy's next state, as in SB3."""
        offered = {"state": state, "episode_start": episode_start, "deterministic": deterministic}
        if self.batched and np.ndim(observation) == 1:
            actions, state = caller_of(self)(np.asarray(observation)[None], offered)
            return actions[0], state
        return caller_of(self)(observation, offered)

    def make_env(self, **scenario: Any) -> gym.Env[Any, Any]:
        """The agent's env, wrapped, on the given scenario or else its own."""
        own = own_scenario(self, scenario)
        keywords = {**scenario, "scenario": own} if own else scenario
        return self.wrap(gym.make(self.env_id, **self.env_options(), **keywords))

    def wrap(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        """`env` inside the agent's wrappers."""
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env

    def env_options(self) -> dict[str, Any]:
        """`env_kwargs` without the scenario and the render mode."""
        left_out = (*KEYWORDS, "render_mode")
        options = {key: value for key, value in self.env_kwargs.items() if key not in left_out}
        own = None if "observation" in options else training_of(self)
        return with_observation(self.env_id, options, own) if own else options


Policy = Baseline | Agent


def scenario_among(env_kwargs: Mapping[str, Any]) -> Scenario | None:
    given = {key: value for key, value in env_kwargs.items() if key in KEYWORDS}
    return resolve(**given) if given else None


def note_training(agent: Agent, scenario: Scenario | None, is_general: bool, name: str | None) -> Agent:
    """A general agent was trained on this scenario among others. Only a shipped one has a name."""
    vars(agent).update(_trained_on=scenario, _is_general=is_general, _shipped_as=name)
    return agent


def training_of(policy: Policy) -> Scenario | None:
    """The scenario that an agent was trained on, if that is known."""
    if not isinstance(policy, Agent):
        return None
    return policy._trained_on or scenario_among(policy.env_kwargs)


def specialty_of(policy: Policy) -> Scenario | None:
    """The one scenario for which an agent was made."""
    return None if isinstance(policy, Agent) and policy._is_general else training_of(policy)


def own_scenario(policy: Policy, keywords: Mapping[str, Any]) -> Scenario | None:
    """The one to lay these keywords over, if they name none. A trace is not put on the paper's server."""
    own = training_of(policy) if keywords.get("scenario") is None else None
    has_trace = given_settings("workload", keywords.get("workload")).get("trace") is not None
    if own is None or (has_trace and own.workload.trace is None and own.engine.server == "paper"):
        return None
    return as_own(own)


def labels_for(agent: Agent, scenario: Scenario) -> dict[str, Any]:
    """A k that was learned for classes by size is useless for others, so those are its default."""
    own = training_of(agent) if agent.env_id not in (ADMISSION, ROUTING) else None
    is_open = scenario.workload.trace is None and "long_by" not in scenario.predictor.model_fields_set
    return {"long_by": "size"} if own and own.predictor.long_by == "size" and is_open else {}


def routes(policy: Policy) -> bool:
    """Whether it picks replicas, or else orders a queue."""
    return policy.env_id == ROUTING if isinstance(policy, Agent) else isinstance(policy, Router)


def as_policy(policy: Any) -> Policy:
    if isinstance(policy, Baseline | Agent):
        return policy
    if sb3_models.is_model(policy):
        sb3_models.env_of(policy.get_env())  # which refuses one whose env cannot be read off
        return Agent(policy)
    if isinstance(policy, type) and issubclass(policy, Baseline):
        raise InputError(f"{policy.__name__} is a class; call it, as in {policy.__name__}()")
    raise InputError(
        f"{policy!r:.80} is not a policy. Give a baseline such as QBA() (unbound), Priority(fn), "
        "a tuning's .best, qba_gym.agents.load(name), or qba_gym.Agent(policy, env_id=..., env_kwargs=...)"
    )


def portable(policy: Policy) -> Policy:
    """The policy without an SB3 model's env and buffers, to send to another process."""
    if isinstance(policy, Agent) and sb3_models.is_model(policy.policy):
        bare = copy.copy(policy)
        bare.policy, bare.env_kwargs = policy.policy.policy, policy.env_options()
        return bare
    return policy


def acts_on_batches(agent: Agent) -> bool:
    """Other policies may keep state, or mistake a batch for one observation, so they play alone."""
    policy = agent.policy
    is_network = sb3_models.is_instance(policy, "stable_baselines3.common.policies.BasePolicy")
    is_sb3 = is_network or sb3_models.is_model(policy)
    return agent.batched or is_sb3 or getattr(policy, "acts_on_batches", False)


def caller_of(agent: Agent) -> Caller:
    """Call its policy on normalised observations, with those of the offered keywords that it takes."""
    policy, normalize = agent.policy, agent.normalizer or (lambda observation: observation)
    if not hasattr(policy, "predict"):
        return lambda observation, _: (policy(normalize(observation)), None)
    parameters = inspect.signature(policy.predict).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    accepted = {*parameters, *(("state", "episode_start", "deterministic") if takes_any else ())}

    def call(observation: Any, offered: Mapping[str, Any]) -> tuple[Any, Any]:
        keywords = {key: value for key, value in offered.items() if key in accepted}
        result = policy.predict(normalize(observation), **keywords)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("predict must return (action, state), as in SB3; or give Agent a plain function")
        return result

    return call
