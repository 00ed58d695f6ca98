"""Letting an agent act in its env until the episodes end."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from qba_gym._checks import InputError
from qba_gym.baselines.running import AnySimulator
from qba_gym.engine.fleet.simulator import FleetSimulator, most_servers, room_for
from qba_gym.envs.agent import Agent, acts_on_batches, caller_of
from qba_gym.envs.binding import Follower
from qba_gym.envs.episodes import Episodes, Start
from qba_gym.envs.kinds import ROUTING, kind_of
from qba_gym.envs.shell import episodes_of, open_episodes
from qba_gym.traffic.source import Source

_BATCH_EPISODES, _BATCH_REQUESTS = 128, 2_000_000


class Decisions:
    """The steps of one episode, as the env itself took them, beneath any wrappers."""

    def __init__(self) -> None:
        self._moments: list[tuple[float, int]] = []
        self._actions: list[np.ndarray] = []

    def watch(self, episodes: Episodes, stepper: Any) -> None:
        """Note each call of `stepper.step`, which advances these episodes."""
        self._kind, step, resets = episodes.kind, stepper.step, None

        def noted_step(action: Any) -> Any:
            nonlocal resets
            if resets != episodes.resets[0]:  # a wrapper may step, and then start afresh
                resets, self._moments, self._actions = episodes.resets[0], [], []
            moment = _moment_of(episodes.simulator)
            result = step(action)
            self._moments.append(moment)
            self._actions.append(np.array(action, np.int64))
            return result

        stepper.step = noted_step

    def columns(self) -> dict[str, np.ndarray]:
        kind, (times, waiting) = self._kind, zip(*self._moments, strict=True)
        indices = np.concatenate(self._actions, axis=None).reshape(len(times), -1)
        parts = zip(kind.action_values.items(), indices.T, strict=True)
        chosen = {name: np.take(values, each) for (name, values), each in parts}
        return {"time": np.array(times), **chosen, "waiting": np.array(waiting)}


def _moment_of(simulator: AnySimulator) -> tuple[float, int]:
    """The time, and the requests that wait. A router knows of those only by its replicas' last reports."""
    if isinstance(simulator, FleetSimulator):
        return simulator.progress["now"].item(0), int(simulator.loads(0)["waiting"].sum())
    return simulator.clock(0), len(simulator.waiting(0))


def play_agent(
    agent: Agent, source: Source, seeds: Sequence[int], decisions: Decisions | None = None
) -> Iterator[tuple[AnySimulator, int]]:
    """`decisions` is filled in, and needs a single seed."""
    batched, length = acts_on_batches(agent), source.episode_length
    replicas = source.scenario.fleet.replicas
    most = min(_BATCH_REQUESTS // room_for(replicas, length), most_servers(source.scenario) // replicas)
    together = max(1, min(_BATCH_EPISODES, most)) if batched else 1
    for first in range(0, len(seeds), together):
        group = seeds[first : first + together]
        if batched and not agent.wrappers:
            yield from _play_natively(agent, source, group, decisions)
        else:
            yield from _play_wrapped(agent, source, group, batched, decisions)


def _play_natively(
    agent: Agent, source: Source, seeds: Sequence[int], decisions: Decisions | None
) -> Iterator[tuple[AnySimulator, int]]:
    episodes = open_episodes(agent.env_id, len(seeds), _env_keywords(agent, source))
    _check_spaces(agent, episodes.kind.observation_space(), episodes.kind.action_space())
    if decisions:
        decisions.watch(episodes, episodes)
    observations = episodes.empty_observations()
    for row, seed in enumerate(seeds):
        episodes.reset(row, observations[row], Start(seed))
    act = _actor(agent, [episodes], batched=True)
    over: Sequence[int] = ()
    while len(over) < len(seeds):
        observations, _, _, over = episodes.step(act(observations))
    return ((episodes.simulator, row) for row in range(len(seeds)))


def _play_wrapped(
    agent: Agent, source: Source, seeds: Sequence[int], batched: bool, decisions: Decisions | None
) -> Iterator[tuple[AnySimulator, int]]:
    envs = [_env_for(agent, source) for _ in seeds]
    cores = [core for env in envs if (core := episodes_of(env.unwrapped))]
    _check_spaces(agent, envs[0].observation_space, envs[0].action_space)
    if decisions:
        decisions.watch(cores[0], envs[0].unwrapped)
    observations = [
        env.reset(seed=seed, options={"workload_seed": seed})[0]
        for env, seed in zip(envs, seeds, strict=True)
    ]
    if isinstance(agent.policy, Follower):
        agent = copy.copy(agent)
        agent.policy = agent.policy.following(cores[0])
    act, playing = _actor(agent, cores, batched), set(range(len(seeds)))
    while playing:
        actions = act(_stack(observations)) if batched else [act(observations[0])]
        for row in tuple(playing):
            observations[row], _, terminated, truncated, _ = envs[row].step(actions[row])
            if terminated or truncated:
                playing.remove(row)
    for env, core in zip(envs, cores, strict=True):
        env.close()
        if not core.simulator.is_over(0):
            raise InputError(
                "a wrapper ended the episode before all requests had finished; remove it for evaluation"
            )
        yield core.simulator, 0


def _actor(agent: Agent, cores: Sequence[Episodes], batched: bool) -> Callable[[Any], Any]:
    """From observations to actions, with the envs' masks and a recurrent policy's state."""
    call, count = caller_of(agent), sum(core.count for core in cores)
    offered = {"state": None, "episode_start": np.ones(count, bool), "deterministic": True}

    def act(observations: Any) -> Any:
        if cores[0].kind.has_candidates:
            masks = np.concatenate([core.action_masks() for core in cores])
            offered["action_masks"] = masks if batched else masks[0]
        actions, offered["state"] = call(observations, offered)
        offered["episode_start"] = np.zeros(count, bool)
        if batched and np.shape(actions)[:1] != (count,):
            raise InputError(
                f"a batched policy must return an action for each of its {count} observation(s), not an "
                f"array of shape {np.shape(actions)}; without batched=True it gets one observation at a time"
            )
        return actions

    return act


def _env_keywords(agent: Agent, source: Source) -> dict[str, Any]:
    """Only a learner needs the reward, whose forks are slow. Unused options would warn in every episode."""
    options = {**agent.env_options(), "reference": None}
    unused = kind_of(agent.env_id, options).unused
    return {name: value for name, value in options.items() if name not in unused} | {"scenario": source}


def _env_for(agent: Agent, source: Source) -> gym.Env[Any, Any]:
    if type(agent).make_env is not Agent.make_env:  # a subclass has its own way
        return agent.make_env(scenario=source.scenario)
    return agent.wrap(gym.make(agent.env_id, **_env_keywords(agent, source)))


def _stack(observations: list[Any]) -> Any:
    if isinstance(observations[0], dict):
        return {key: np.stack([observation[key] for observation in observations]) for key in observations[0]}
    return np.stack(observations)


def _check_spaces(agent: Agent, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        trained_on = getattr(agent.policy, name, space)
        if trained_on != space:
            replicas = ", and as many replicas, or export it with agents.save" * (agent.env_id == ROUTING)
            raise InputError(
                f"the policy's {name} is {trained_on}, but its env's is {space}; give Agent the env_id, "
                f"env_kwargs and wrappers that it was trained with{replicas}"
            )
