"""An unfinished sweep on disk: a header line, then one JSON line for each finished task."""

import contextlib
import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from qba_gym._checks import InputError
from qba_gym._files import check_version, write_file, writing
from qba_gym.sweeps.user_code import code_fingerprint

FORMAT_VERSION = 2


def journal_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.unfinished")


def read_journal(path: Path) -> tuple[dict[str, Any], dict[int, Any], int]:
    """Its header, the results by task, and the bytes that hold them."""
    content = path.read_bytes()
    whole = content[: content.rfind(b"\n") + 1]  # a kill may have cut the last line short
    try:
        header, *entries = map(json.loads, whole.splitlines())
        check_version(header, FORMAT_VERSION, path)
        finished = {entry["task"]: entry["results"] for entry in entries}
        return header | {"settings": header["settings"]}, finished, len(whole)
    except (AttributeError, KeyError, TypeError, UnicodeError, json.JSONDecodeError):
        raise InputError(f"{path} is damaged; delete it to start this sweep again") from None


def other_settings(path: Path) -> InputError:
    return InputError(
        f"{path} holds an unfinished sweep with other policies, grid, seeds or scenario; "
        "repeat those to resume it, choose another output, or delete it"
    )


class Journal:
    def __init__(self, path: Path, fingerprint: str, code: str | None) -> None:
        self.path = path
        if not path.exists():
            begun = {"format_version": FORMAT_VERSION, "settings": fingerprint, "code": code}
            write_file(path, json.dumps(begun) + "\n")
        header, self.finished, length = read_journal(path)
        if header["settings"] != fingerprint:
            raise other_settings(path)
        if header.get("code", code) != code:
            raise InputError(
                f"{path} holds an unfinished sweep with other code: one of your functions, or something that "
                "it reads, has changed; undo that to resume it, choose another output, or delete it"
            )
        if code and "code" not in header:
            warnings.warn(
                f"{path} is from a release that did not record what your functions read; if any of that has "
                "changed, delete it and start again",
                stacklevel=2,
            )
        with path.open("rb+") as file:
            file.truncate(length)

    def add(self, task: int, results: Any) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps({"task": task, "results": results}) + "\n")


@contextlib.contextmanager
def open_journal(out: Path, fingerprint: str, code: Iterable[Any]) -> Iterator[Journal]:
    """The journal beside `out`. It is removed once the block ends without an error."""
    path = journal_of(out)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f".{path.name}.lock")
    try:
        with filelock.FileLock(lock, timeout=0):
            yield Journal(path, fingerprint, code_fingerprint(code))
            path.unlink()
    except filelock.Timeout:
        raise InputError(f"another process is writing {out}; wait for it, or choose another output") from None
    lock.unlink(missing_ok=True)
