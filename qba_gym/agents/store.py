"""Saved agents: a folder with `agent.json` and the weights that it names. Nothing is ever unpickled."""

import hashlib
import importlib.metadata
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from qba_gym._checks import InputError, real_number, unknown
from qba_gym._files import PathLike, as_path, check_version, read_json, write_file
from qba_gym.agents.actors import Actor, GreedyActor, StockActor, weight_shapes
from qba_gym.baselines import names
from qba_gym.envs.agent import Agent, Policy, note_training
from qba_gym.envs.kinds import kind_of
from qba_gym.scenario import Scenario, limits_of, resolve
from qba_gym.scenario.sections import has_ttft_limit, labelling_of, ranks_requests, tier_ttft
from qba_gym.stored.agents import agent_from_version_3
from qba_gym.stored.sweeps import replaced_agents
from qba_gym.traffic.holdout import Seen, remembering
from qba_gym.traffic.source import Source

FORMAT_VERSION = 4
SHIPPED = Path(__file__).with_name("shipped")
DESCRIPTION = "agent.json"

_DAMAGE = (AttributeError, LookupError, OSError, TypeError, ValueError, safetensors.SafetensorError)
_LIBRARIES = ("qba-gym", "gymnasium", "numba", "numpy", "stable-baselines3", "torch")


def shipped_names() -> list[str]:
    return sorted(path.parent.name for path in SHIPPED.glob(f"*/{DESCRIPTION}"))


def load(name: PathLike) -> Agent:
    """A shipped agent by its name, a folder that `save` wrote, or the best checkpoint of a training run."""
    folder = _folder_of(name)
    if not folder.exists():
        _refuse_withdrawn(str(name))
        raise InputError(f"{unknown('agent', str(name), shipped_names())}, or give a training run's folder")
    if not (folder / DESCRIPTION).is_file():
        raise InputError(
            f"{folder} has no {DESCRIPTION}; give a folder that `qba-gym train` or agents.save wrote"
        )
    description = description_of(folder)
    try:
        seen = (Seen(**each) for each in description.get("seen", ()))
        agent = remembering(_agent_from(description, folder), seen)
        shipped = folder.name if folder.parent == SHIPPED else None
        return note_training(agent, _scenario_in(description), description.get("is_general", False), shipped)
    except _DAMAGE as error:
        reason = f"{DESCRIPTION} lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"the agent in {folder} is damaged ({reason}); restore it from a copy, or train again"
        ) from None


def policy_named(text: str, otherwise: str, *, is_for_vllm: bool = False) -> Policy:
    """A baseline, a shipped agent or an agent's folder. `otherwise` is what else the caller would take."""
    name = text.partition(":")[0]
    if name and (as_path(name) / DESCRIPTION).is_file():
        warn_if_hidden(name)
    if names.names_a_baseline(text):
        return names.parse_baseline(text)
    if is_agent(text):
        return load(text)
    _refuse_withdrawn(text)
    servable = [name for name, rule in names.BASELINES.items() if not rule.oracle]
    known = [*(servable if is_for_vllm else names.NAMED), *shipped_names()]
    raise InputError(f"{unknown('policy', text, known)}, or give {otherwise}")


def _refuse_withdrawn(name: str) -> None:
    """For a name that is no agent's now."""
    if name in replaced_agents():
        raise InputError(
            f"the agent {name} is no longer shipped; see docs/upgrading.md for what to use, or give the "
            "folder of a copy"
        )


def warn_if_hidden(folder: PathLike) -> None:
    """For an agent's folder."""
    text = os.fspath(folder)
    if names.names_a_baseline(text) or text in shipped_names():
        warnings.warn(
            f"as a policy's name, {text} means the built-in one; write ./{text} for the folder", stacklevel=3
        )


def is_agent(text: str) -> bool:
    if names.names_a_baseline(text):
        return False
    return text in shipped_names() or bool(text and as_path(text).exists())


def description_of(name: PathLike) -> dict[str, Any]:
    """An agent's `agent.json`, in today's format."""
    path = _folder_of(name) / DESCRIPTION
    description = read_json(path)
    check_version(description, FORMAT_VERSION, path)
    if description.get("format_version") == FORMAT_VERSION:
        return description
    return agent_from_version_3(description, lambda old: terms_of(own) if (own := _scenario_in(old)) else {})


def trained_on(name: PathLike) -> Scenario | None:
    """The scenario of an agent that `load` opens, if it recorded one that this release can read."""
    return _scenario_in(description_of(name))


def _scenario_in(description: Mapping[str, Any]) -> Scenario | None:
    try:
        return resolve(**description["scenario"])
    except (InputError, KeyError, TypeError):
        return None


def terms_of(scenario: Scenario) -> dict[str, Any]:
    """The settings that give an agent's observations their meaning, by the plug-in's names for them."""
    engine, slo = scenario.engine, scenario.objective.slo
    terms: dict[str, Any] = {"max_wait": engine.max_wait, "aging_window": engine.aging_window}
    if has_ttft_limit(scenario.objective):
        terms |= {"ttft": slo and slo.ttft, "tier_ttft": tier_ttft(scenario.objective) or None}
        terms |= {"time_per_prompt_token": limits_of(engine).time_per_prompt_token}
    if ranks_requests(predictor := scenario.predictor):
        terms |= {"long_by": predictor.long_by, "long_share": labelling_of(predictor).long_share}
    elif predictor.long_by == "cache":
        terms |= {"long_by": "cache", "protect_cache": engine.protect_cache}
    terms |= {"fallback": "learned"} if predictor.learned else {}
    return {name: value for name, value in terms.items() if value is not None}


def shared_terms(scenarios: Sequence[Scenario]) -> dict[str, Any]:
    """Those on which all of an agent's training scenarios agree."""
    first, *others = map(terms_of, scenarios)
    return {name: value for name, value in first.items() if all(each.get(name) == value for each in others)}


def served_with(name: PathLike) -> dict[str, Any]:
    """The plug-in's settings under which an agent's observations mean what they did in training."""
    description = description_of(name)
    terms, cutoff = description.get("terms", {}), description.get("long_tokens")
    if not isinstance(terms, dict):
        raise InputError(f"terms in the {DESCRIPTION} of {name} is damaged; restore it from a copy")
    if cutoff is not None:
        cutoff = real_number(f"long_tokens in the {DESCRIPTION} of {name}", cutoff, 0, 1e12)
    elif scenario := _scenario_in(description):
        workload = scenario.workload
        cutoff = Source(scenario).typical_cutoff() if workload.trace is None else workload.long_tokens
    return terms if cutoff is None else terms | {"long_tokens": cutoff}


def _folder_of(name: PathLike) -> Path:
    folder = SHIPPED / name if isinstance(name, str) and name in shipped_names() else as_path(name)
    return folder.parent if folder.name == DESCRIPTION else folder


def save(folder: Path, actor: GreedyActor, description: Mapping[str, Any]) -> None:
    """Replace the folder's agent. The weights get a new name, so a crash leaves the old agent whole."""
    content = safetensors.numpy.save(actor.weights)
    checksum = hashlib.sha256(content).hexdigest()
    weights = folder / _weights_name(checksum)
    versions = {library: importlib.metadata.version(library) for library in _LIBRARIES}
    stock = {"stock_network": actor.settings} if isinstance(actor, StockActor) else {}
    described = {
        "format_version": FORMAT_VERSION,
        **description,
        **stock,
        "weights_sha256": checksum,
        "versions": versions,
    }
    write_file(weights, content)
    write_file(folder / DESCRIPTION, json.dumps(described, indent=2) + "\n")
    for outdated in set(folder.glob(_weights_name("?" * 12))) - {weights}:
        outdated.unlink()


def _weights_name(checksum: str) -> str:
    return f"weights-{checksum[:12]}.safetensors"


def _agent_from(description: Mapping[str, Any], folder: Path) -> Agent:
    checksum = description["weights_sha256"]
    if not re.fullmatch("[0-9a-f]{64}", checksum):
        raise InputError("weights_sha256 is not a checksum")
    content = (folder / _weights_name(checksum)).read_bytes()
    if hashlib.sha256(content).hexdigest() != checksum:
        raise InputError("the weights do not match their checksum")
    weights = safetensors.numpy.load(content)

    env_id, options = description["env_id"], description["env_kwargs"]
    kind = kind_of(env_id, options)
    actor: GreedyActor
    if "stock_network" in description:
        actor = StockActor(weights, kind, **description["stock_network"])
        expected = actor.shapes(description["actor_layers"])
    else:
        actor, expected = Actor(weights, kind), weight_shapes(kind, description["actor_layers"])
    if {name: weight.shape for name, weight in weights.items()} != expected:
        raise InputError("the weights do not fit its env_id, env_kwargs and actor_layers")
    if not all(np.isfinite(weight).all() for weight in weights.values()):
        raise InputError("some weights are not finite")
    return Agent(actor, env_id, options)
