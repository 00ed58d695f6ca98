"""An unfinished sweep on disk: a header line, then one JSON line for each finished task."""

import contextlib
import hashlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import filelock
import numpy as np

from qba_gym._checks import Settings
from qba_gym._errors import InputError
from qba_gym._files import check_version, write_file, writing
from qba_gym.baselines.base import Baseline
from qba_gym.policies.agent import Agent
from qba_gym.workloads.source import Source

FORMAT_VERSION = 1


class Journal:
    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path = path
        self.finished: dict[int, Any] = {}
        if not path.exists():
            write_file(path, json.dumps({"format_version": FORMAT_VERSION, "settings": fingerprint}) + "\n")
        content = path.read_bytes()
        whole = content[: content.rfind(b"\n") + 1]  # a kill may have cut the last line short
        try:
            header, *entries = map(json.loads, whole.splitlines())
            check_version(header, FORMAT_VERSION, path)
            settings, self.finished = (
                header["settings"],
                {entry["task"]: entry["results"] for entry in entries},
            )
        except (AttributeError, KeyError, TypeError, UnicodeError, json.JSONDecodeError):
            raise InputError(f"{path} is damaged; delete it to start this sweep again") from None
        if settings != fingerprint:
            raise InputError(
                f"{path} holds an unfinished sweep with other policies, grid, seeds or scenario; "
                "repeat those to resume it, choose another output, or delete it"
            )
        with path.open("rb+") as file:
            file.truncate(len(whole))

    def add(self, task: int, results: Any) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps({"task": task, "results": results}) + "\n")


@contextlib.contextmanager
def open_journal(out: Path, settings: Any) -> Iterator[Journal]:
    """The journal beside `out`. It is removed once the block ends without an error."""
    path = out.with_name(f"{out.name}.unfinished")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f".{path.name}.lock")
    try:
        with filelock.FileLock(lock, timeout=0):
            yield Journal(path, hashlib.sha256(json.dumps(_describe(settings)).encode()).hexdigest())
            path.unlink()
    except filelock.Timeout:
        raise InputError(f"another process is writing {out}; wait for it, or choose another output") from None
    lock.unlink(missing_ok=True)


def _describe(value: Any) -> Any:
    """JSON that differs if results would. Defaults are left out, so a new setting breaks no resume."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return [_describe(item) for item in value]
        case dict():
            return [[key, _describe(item)] for key, item in value.items()]
        case np.ndarray():
            return hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
        case Source():
            return _describe([value.scenario, value.windows and value.windows.trace.columns])
        case Settings():
            fields = type(value).model_fields
            return _describe(
                {key: item for key, item in sorted(value) if key != "trace" and item != fields[key].default}
            )
        case Baseline() | Agent():
            return _describe([type(value).__name__, dict(sorted(vars(value).items()))])
    if isinstance(getattr(value, "weights", None), dict):
        return _describe(dict(sorted(value.weights.items())))
    if hasattr(value, "state_dict"):
        return _describe({name: tensor.cpu().numpy() for name, tensor in value.state_dict().items()})
    source = ""
    with contextlib.suppress(OSError, TypeError):  # an importable function pickles as its name alone
        source = inspect.getsource(value)
    return hashlib.sha256(source.encode() + cloudpickle.dumps(value)).hexdigest()
