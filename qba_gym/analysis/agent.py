"""A policy together with the env that it acts in."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from qba_gym._errors import InputError
from qba_gym.analysis import sb3_models
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.binding import BoundBaseline
from qba_gym.engine.simulator import Simulator
from qba_gym.envs.episodes import SERVING, Episodes, check_env_id
from qba_gym.scenario import KEYWORDS
from qba_gym.workloads.source import Source

_BATCH_EPISODES, _BATCH_REQUESTS = 128, 2_000_000


class Agent:
    """Anything with SB3's `predict`, or a function from observation to action, with the env it acts in.

    `env_kwargs` are the env's options, such as `controls`. A scenario among them is ignored, because the
    scenario of the `simulate` or `evaluate` call holds for every policy. `wrappers` are applied in order;
    each takes an env and returns one.
    """

    def __init__(
        self,
        policy: Any,
        env_id: str = SERVING,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]] = (),
    ) -> None:
        if isinstance(policy, type) or not (hasattr(policy, "predict") or callable(policy)):
            raise InputError(
                "an Agent needs an object with predict, or a function of the observation, not "
                f"{policy!r:.80}. Baselines need no Agent: pass them as they are"
            )
        is_model = sb3_models.is_model(policy)
        if is_model and not wrappers:
            sb3_models.refuse_normalised(policy)
        if env_kwargs is None and not wrappers:  # a policy that knows its env is not put in the default one
            if isinstance(policy, BoundBaseline):
                env_id, env_kwargs, wrappers = policy._acts_in
            elif is_model and policy.get_env() is not None:
                env_id, env_kwargs, wrappers = sb3_models.env_of(policy)
        self.policy = policy
        self.env_id = check_env_id(env_id)
        self.env_kwargs = dict(env_kwargs or {})
        self.wrappers = (wrappers,) if callable(wrappers) else tuple(wrappers)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[Any, Any]:
        """The action, and a recurrent policy's next state, as in SB3."""
        offered = {"state": state, "episode_start": episode_start, "deterministic": deterministic}
        return _caller(self.policy)(observation, offered)

    def make_env(self, **scenario: Any) -> gym.Env[Any, Any]:
        """The agent's env, wrapped, on the given scenario (default: the paper's)."""
        env = gym.make(self.env_id, **self._options(), **scenario)
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env

    def _options(self) -> dict[str, Any]:
        return {key: value for key, value in self.env_kwargs.items() if key not in (*KEYWORDS, "render_mode")}


def as_policy(policy: Any) -> Baseline | Agent:
    if isinstance(policy, Baseline | Agent):
        return policy
    if sb3_models.is_model(policy):
        return Agent(policy, *sb3_models.env_of(policy))
    if isinstance(policy, type) and issubclass(policy, Baseline):
        raise InputError(f"{policy.__name__} is a class; call it, as in {policy.__name__}()")
    raise InputError(
        f"{policy!r:.80} is not a policy. Give a baseline such as QBA() (unbound), "
        "qba_gym.agents.load(name), or qba_gym.Agent(policy, env_id=..., env_kwargs=...)"
    )


def portable(policy: Baseline | Agent) -> Baseline | Agent:
    """The policy without an SB3 model's env and buffers, to send to another process."""
    if isinstance(policy, Agent) and sb3_models.is_model(policy.policy):
        return Agent(policy.policy.policy, policy.env_id, policy._options(), policy.wrappers)
    return policy


def play(agent: Agent, source: Source, seeds: Sequence[int]) -> Iterator[tuple[Simulator, int]]:
    """Play one episode per seed. Yields each finished simulation and its slot, valid until the next."""
    # Other policies may keep state, or mistake a batch for one observation, so they play alone.
    batched = sb3_models.is_model(agent.policy) or sb3_models.is_policy_network(agent.policy)
    batched = batched or getattr(agent.policy, "_acts_on_batches", False)
    together = max(1, min(_BATCH_EPISODES, _BATCH_REQUESTS // source.episode_length)) if batched else 1
    for first in range(0, len(seeds), together):
        group = seeds[first : first + together]
        if batched and not agent.wrappers:
            yield from _play_natively(agent, source, group)
        else:
            yield from _play_wrapped(agent, source, group, batched)


def _play_natively(agent: Agent, source: Source, seeds: Sequence[int]) -> Iterator[tuple[Simulator, int]]:
    episodes = Episodes(agent.env_id, len(seeds), {**agent._options(), "scenario": source})
    _check_spaces(agent, episodes.observation_space(), episodes.action_space())
    observations = episodes.empty_observations()
    for slot, seed in enumerate(seeds):
        episodes.reset(slot, observations[slot], seed)
    act = _caller(agent.policy)
    offered = {"state": None, "episode_start": np.ones(len(seeds), bool), "deterministic": True}
    over: Sequence[int] = ()
    while len(over) < len(seeds):
        if not episodes.controls:
            offered["action_masks"] = episodes.action_masks()
        actions, offered["state"] = act(observations, offered)
        offered["episode_start"] = np.zeros(len(seeds), bool)
        observations, _, _, over = episodes.step(actions)
    return ((episodes.simulator, slot) for slot in range(len(seeds)))


def _play_wrapped(
    agent: Agent, source: Source, seeds: Sequence[int], batched: bool
) -> Iterator[tuple[Simulator, int]]:
    envs = [agent.make_env(scenario=source) for _ in seeds]
    cores: list[Episodes] = [env.unwrapped._episodes for env in envs]  # type: ignore[attr-defined]
    _check_spaces(agent, envs[0].observation_space, envs[0].action_space)
    observations = [
        env.reset(seed=seed, options={"workload_seed": seed})[0]
        for env, seed in zip(envs, seeds, strict=True)
    ]
    act = _caller(agent.policy)
    offered = {"state": None, "episode_start": np.ones(len(seeds), bool), "deterministic": True}
    playing = set(range(len(seeds)))
    while playing:
        if not cores[0].controls:
            masks = np.concatenate([core.action_masks() for core in cores])
            offered["action_masks"] = masks if batched else masks[0]
        actions, offered["state"] = act(_stack(observations) if batched else observations[0], offered)
        offered["episode_start"] = np.zeros(len(seeds), bool)
        for slot in tuple(playing):
            observations[slot], _, terminated, truncated, _ = envs[slot].step(
                actions[slot] if batched else actions
            )
            if terminated or truncated:
                playing.remove(slot)
    for env, core in zip(envs, cores, strict=True):
        env.close()
        state = core.simulator[0].state
        if state["finished"] < state["size"]:
            raise InputError(
                "a wrapper ended the episode before all requests had finished; remove it for evaluation"
            )
        yield core.simulator, 0


def _stack(observations: list[Any]) -> Any:
    if isinstance(observations[0], dict):
        return {key: np.stack([observation[key] for observation in observations]) for key in observations[0]}
    return np.stack(observations)


def _caller(policy: Any) -> Callable[[Any, Mapping[str, Any]], tuple[Any, Any]]:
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


def _check_spaces(agent: Agent, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        trained_on = getattr(agent.policy, name, space)
        if trained_on != space:
            raise InputError(
                f"the policy's {name} is {trained_on}, but its env's is {space}; give Agent the env_id, "
                "env_kwargs and wrappers that it was trained with"
            )
