"""A policy together with the env that it acts in."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.routers import Router
from qba_gym.envs.binding import BoundBaseline
from qba_gym.envs.kinds import ROUTING, SERVING, check_env_id
from qba_gym.policies import sb3_models
from qba_gym.policies.normalizer import as_normalizer
from qba_gym.scenario import KEYWORDS, Scenario

Caller = Callable[[Any, Mapping[str, Any]], tuple[Any, Any]]


class Agent:
    """Anything with SB3's `predict`, or a function from observation to action, with the env it acts in.

    `env_kwargs` are the env's options, such as `controls`. A scenario among them is ignored, because the
    scenario of the `simulate` or `evaluate` call holds for every policy. `wrappers` are applied in order;
    each takes an env and returns one.

    `normalizer` is the `VecNormalize` that the policy was trained under, or a function of the observation,
    and is applied after the wrappers. By default it is an SB3 model's attached one; False means none.
    `batched=True` promises that the policy takes many episodes' observations, and returns an action for each.
    """

    normalizer: Callable[[Any], Any] | None = None
    batched = False
    _trained_on: Scenario | None = None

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
        self.policy = policy
        self.env_id = check_env_id(env_id)
        self.env_kwargs = dict(env_kwargs or {})
        self.wrappers = (wrappers,) if callable(wrappers) else tuple(wrappers)
        self.normalizer = (
            sb3_models.normalizer_of(policy, normalizer, self.wrappers, warns_in_doubt=True)
            if is_model
            else as_normalizer(normalizer)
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
        """The agent's env, wrapped, on the given scenario (default: the paper's)."""
        return self.wrap(gym.make(self.env_id, **self.env_options(), **scenario))

    def wrap(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        """`env` inside the agent's wrappers."""
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env

    def env_options(self) -> dict[str, Any]:
        """`env_kwargs` without the scenario and the render mode."""
        return {key: value for key, value in self.env_kwargs.items() if key not in (*KEYWORDS, "render_mode")}


Policy = Baseline | Agent


def note_training(agent: Agent, scenario: Scenario | None) -> Agent:
    agent._trained_on = scenario
    return agent


def training_of(policy: Policy) -> Scenario | None:
    """The scenario of a saved agent that recorded one."""
    return policy._trained_on if isinstance(policy, Agent) else None


def routes(policy: Policy) -> bool:
    """Whether it picks replicas, or else orders a queue."""
    return policy.env_id == ROUTING if isinstance(policy, Agent) else isinstance(policy, Router)


def as_policy(policy: Any) -> Policy:
    if isinstance(policy, Baseline | Agent):
        return policy
    if sb3_models.is_model(policy):
        return Agent(policy, *sb3_models.env_of(policy.get_env()))
    if isinstance(policy, type) and issubclass(policy, Baseline):
        raise InputError(f"{policy.__name__} is a class; call it, as in {policy.__name__}()")
    raise InputError(
        f"{policy!r:.80} is not a policy. Give a baseline such as QBA() (unbound), Priority(fn), "
        "a tuning's .best, qba_gym.agents.load(name), or qba_gym.Agent(policy, env_id=..., env_kwargs=...)"
    )


def portable(policy: Policy) -> Policy:
    """The policy without an SB3 model's env and buffers, to send to another process."""
    if isinstance(policy, Agent) and sb3_models.is_model(policy.policy):
        return Agent(
            policy.policy.policy,
            policy.env_id,
            policy.env_options(),
            policy.wrappers,
            normalizer=policy.normalizer,
        )
    return policy


def acts_on_batches(agent: Agent) -> bool:
    """Other policies may keep state, or mistake a batch for one observation, so they play alone."""
    policy = agent.policy
    is_sb3 = sb3_models.is_model(policy) or sb3_models.is_policy_network(policy)
    return agent.batched or is_sb3 or getattr(policy, "acts_on_batches", False)


def caller_of(agent: Agent) -> Caller:
    """Call the agent's policy on normalised observations."""
    call, normalizer = _plain_caller_of(agent.policy), agent.normalizer
    if normalizer is None:
        return call
    return lambda observation, offered: call(normalizer(observation), offered)


def _plain_caller_of(policy: Any) -> Caller:
    """Call a policy with those of the offered keywords that it takes."""
    if not hasattr(policy, "predict"):
        return lambda observation, _: (policy(observation), None)
    parameters = inspect.signature(policy.predict).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    accepted = {*parameters, *(("state", "episode_start", "deterministic") if takes_any else ())}

    def call(observation: Any, offered: Mapping[str, Any]) -> tuple[Any, Any]:
        result = policy.predict(
            observation, **{key: value for key, value in offered.items() if key in accepted}
        )
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("predict must return (action, state), as in SB3; or give Agent a plain function")
        return result

    return call
