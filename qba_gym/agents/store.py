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
from qba_gym.scenario.sections import labelling_of, ranks_requests
from qba_gym.stored.agents import agent_from_version_3
from qba_gym.traffic.holdout import Seen, remembering
from qba_gym.traffic.source import Source

FORMAT_VERSION = 4
SHIPPED = Path(__file__).with_name("shipped")
DESCRIPTION = "agent.json"

_LIBRARIES = ("qba-gym", "gymnasium", "numba", "numpy", "stable-baselines3", "torch")


def shipped_names() -> list[str]:
    return sorted(path.parent.name for path in SHIPPED.glob(f"*/{DESCRIPTION}"))


def load(name: PathLike) -> Agent:
    """A shipped agent by its name, a folder that `save` wrote, or the best checkpoint of a training run."""
    folder = _folder_of(name)
    if not folder.exists():
        raise InputError(f"{unknown('agent', str(name), shipped_names())}, or give a training run's folder")
    path = folder / DESCRIPTION
    if not path.is_file():
        raise InputError(
            f"{folder} has no {DESCRIPTION}; give a folder that `qba-gym train` or agents.save wrote"
        )
    description = _described(folder)
    try:
        agent = remembering(
            _agent_from(description, folder), (Seen(**each) for each in description.get("seen", ()))
        )
        shipped = folder.name if folder.parent == SHIPPED else None
        return note_training(agent, trained_on(folder), description.get("is_general", False), shipped)
    except (
        AttributeError,
        IndexError,
        KeyError,
        OSError,
        TypeError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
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
    servable = [name for name, rule in names.BASELINES.items() if not rule.oracle]
    known = [*(servable if is_for_vllm else names.NAMED), *shipped_names()]
    raise InputError(f"{unknown('policy', text, known)}, or give {otherwise}")


def warn_if_hidden(folder: PathLike) -> None:
    """For an agent's folder."""
    text = os.fspath(folder)
    if names.names_a_baseline(text) or text in shipped_names():
        warnings.warn(
            f"as a policy's name, {text} means the built-in one; write ./{text} for the folder", stacklevel=3
        )


def is_agent(text: str) -> bool:
    return not names.names_a_baseline(text) and (
        text in shipped_names() or bool(text and as_path(text).exists())
    )


def trained_on(name: PathLike) -> Scenario | None:
    """The scenario of an agent that `load` opens, if it recorded one that this release can read."""
    try:
        return resolve(**_described(_folder_of(name))["scenario"])
    except (InputError, KeyError, TypeError):
        return None


def terms_of(scenario: Scenario) -> dict[str, Any]:
    """The settings that give an agent's observations their meaning, by the plug-in's names for them."""
    engine, slo = scenario.engine, scenario.objective.slo
    terms: dict[str, Any] = {"max_wait": engine.max_wait, "aging_window": engine.aging_window}
    if slo and slo.ttft:
        terms |= {"ttft": slo.ttft, "time_per_prompt_token": limits_of(engine).time_per_prompt_token}
    if ranks_requests(predictor := scenario.predictor):
        terms |= {"long_by": predictor.long_by, "long_share": labelling_of(predictor).long_share}
        terms |= {"fallback": "learned"} if predictor.learned else {}
    return {name: value for name, value in terms.items() if value is not None}


def shared_terms(scenarios: Sequence[Scenario]) -> dict[str, Any]:
    """Those on which all of an agent's training scenarios agree."""
    first, *others = map(terms_of, scenarios)
    return {name: value for name, value in first.items() if all(each.get(name) == value for each in others)}


def served_with(name: PathLike) -> dict[str, Any]:
    """The plug-in's settings under which an agent's observations mean what they did in training."""
    scenario, cutoff = trained_on(name), _cutoff_of(name)
    terms = read_json(_folder_of(name) / DESCRIPTION).get("terms", terms_of(scenario) if scenario else {})
    if not isinstance(terms, dict):
        raise InputError(f"terms in the {DESCRIPTION} of {name} is damaged; restore it from a copy")
    return terms | ({} if cutoff is None else {"long_tokens": cutoff})


def _cutoff_of(name: PathLike) -> float | None:
    """The response length above which its training called a request long, if that is on record."""
    if (saved := read_json(_folder_of(name) / DESCRIPTION).get("long_tokens")) is not None:
        return real_number(f"long_tokens in the {DESCRIPTION} of {name}", saved, 0, 1e12)
    scenario = trained_on(name)
    if scenario and scenario.workload.trace is None:
        return Source(scenario).typical_cutoff()
    return scenario.workload.long_tokens if scenario else None


def _described(folder: Path) -> dict[str, Any]:
    description = read_json(folder / DESCRIPTION)
    check_version(description, FORMAT_VERSION, folder / DESCRIPTION)
    return (
        description
        if description.get("format_version") == FORMAT_VERSION
        else agent_from_version_3(description)
    )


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
