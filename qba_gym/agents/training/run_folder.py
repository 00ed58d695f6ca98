"""A training run's folder: its settings, and the checkpoint that `--resume` continues from."""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from qba_gym._checks import InputError
from qba_gym._files import check_version, read_json, write_file
from qba_gym.agents.training.recipe import Recipe
from qba_gym.experiments.journal import fingerprint_of
from qba_gym.scenario import Scenario, as_plain_data, resolve
from qba_gym.stored.agents import run_from_version_3
from qba_gym.stored.sweeps import columns_in_use
from qba_gym.traffic.source import Source

FORMAT_VERSION, _CHECKPOINT_VERSION = 4, 2
SETTINGS, CHECKPOINT = "run.json", "checkpoint.safetensors"


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    env_seconds: float = 0.0
    validations: int = 0
    best_cost: float | None = None  # the recipe's metric, negated if higher is better


def write_settings(folder: Path, recipe: Recipe, sources: Sequence[Source]) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "recipe": recipe.model_dump(),
        "scenario": as_plain_data(sources[0].scenario),
        "trace_sha256": trace_fingerprint(sources[0]),
        "mix_sha256": [trace_fingerprint(source) for source in sources[1:]],
    }
    write_file(folder / SETTINGS, json.dumps(stored, indent=2) + "\n")


def began_earlier(folder: Path) -> bool:
    return bool(read_json(folder / SETTINGS).get("format_version") != FORMAT_VERSION)


def read_settings(folder: Path) -> tuple[Recipe, Scenario]:
    path = folder / SETTINGS
    stored = read_json(path)
    check_version(stored, FORMAT_VERSION, path)
    try:
        stored = run_from_version_3(stored) if began_earlier(folder) else stored
        return Recipe(**stored["recipe"]), resolve(**stored["scenario"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}); restore it, or train into a new folder") from None


def check_same_traces(folder: Path, sources: Sequence[Source]) -> None:
    """Scores on other requests could not be compared with that of the best agent so far."""
    stored, trace = read_json(folder / SETTINGS), sources[0].scenario.workload.trace
    if trace is not None and "trace_sha256" not in stored:
        warnings.warn(
            f"the run in {folder} has no checksum of {trace}; if that has changed, train into a new folder",
            stacklevel=2,
        )
        return
    checksums = [stored.get("trace_sha256"), *stored.get("mix_sha256", [])]
    for source, checksum in zip(sources, checksums, strict=False):
        if checksum != trace_fingerprint(source, is_old=began_earlier(folder)):
            raise InputError(
                f"{source.scenario.workload.trace} has changed since the run in {folder} began; restore it, "
                "or train into a new folder"
            )


def trace_fingerprint(source: Source, is_old: bool = False) -> str | None:
    if not source.windows:
        return None
    columns, prefixes = (
        columns_in_use(source) if is_old else source.windows.trace.columns,
        source.prefixes.names,
    )
    return fingerprint_of([columns, prefixes] if len(prefixes) else columns)


def _checksum(tensors: dict[str, torch.Tensor], progress: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(progress, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def write_checkpoint(folder: Path, policy: Any, progress: Progress) -> None:
    tensors = {f"network.{name}": tensor for name, tensor in policy.state_dict().items()}
    for index, moments in policy.optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in moments.items()}
    done = dataclasses.asdict(progress)
    stored = json.dumps(
        {"format_version": _CHECKPOINT_VERSION, "progress": done, "sha256": _checksum(tensors, done)}
    )
    write_file(folder / CHECKPOINT, safetensors.torch.save(tensors, {"run": stored}))


def read_checkpoint(folder: Path, policy: Any) -> Progress | None:
    """Restore the networks and the optimiser, if the run got as far as a checkpoint."""
    path = folder / CHECKPOINT
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["run"])
            check_version(stored, _CHECKPOINT_VERSION, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        if stored.get("format_version", 1) > 1 and stored["sha256"] != _checksum(tensors, stored["progress"]):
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
