"""Reading settings files, and writing results so that no file is ever half-written or lost."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qba_gym._checks import InputError

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]

TABLES, PLOTS = (".csv", ".parquet"), (".png", ".pdf", ".svg")
_TABLE_VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MAX_SETTINGS_BYTES = 16 << 20
_SCRATCH = ".partial-" + "[0-9a-f]" * 8 + "*"


class _NewPath(type(Path())):  # type: ignore[misc]
    """A name that was free when it was checked. `replacing` spares a file that has taken it since."""


def as_path(path: PathLike) -> Path:
    """With ~ expanded where it names a home. `Path.expanduser` raises on a file such as ~$log.csv."""
    try:
        return Path(os.path.expanduser(path))  # noqa: PTH111
    except ValueError:  # a null byte, which no user's name holds
        return Path(path)


def encoding_of(head: bytes) -> str:
    """The codec that a file's byte-order mark announces; UTF-8 without one."""
    return "utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"


def read_toml(path: Path) -> dict[str, Any]:
    return _read_settings(path, "TOML", tomllib.loads)


def read_json(path: Path) -> dict[str, Any]:
    return _read_settings(path, "JSON", json.loads)


def _read_settings(path: Path, kind: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_SETTINGS_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:  # a null byte
        raise InputError(f"cannot read {str(path)!r}: {error}") from None
    if len(content) > _MAX_SETTINGS_BYTES:
        raise InputError(f"{path} is over 16 MB, so it is not a settings file; give a {kind} file")
    if not content.strip():
        raise InputError(f"{path} is empty; write its settings, or restore it")
    try:
        settings = parse(content.decode(encoding_of(content)))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or not {kind}: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} is damaged: it should hold a {kind} object")
    return settings


def check_version(stored: Mapping[str, Any], newest: int, path: Path) -> None:
    """Refuse a stored format that this release cannot read. A file without a version is version 1."""
    version = stored.get("format_version", 1)
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: format_version must be a whole number from 1, not {version!r}")
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, newer than this qba-gym reads ({newest}); upgrade qba-gym"
        )


def check_new(path: PathLike, overwrite: bool = False, suffixes: Sequence[str] = ()) -> Path:
    """Fail now, before any long work, if `path` could not be written or would replace a file.

    Without `overwrite`, writing to the returned path never replaces a file that appears in the meantime.
    """
    if isinstance(path, _NewPath):  # the work is done by now, and a refusal would lose it
        return path
    if suffixes and Path(path).suffix.lower() not in suffixes:
        choices = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        raise InputError(f"cannot tell the format of {path}; end its name in {choices}")
    path = as_path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} already exists; choose another name, or add --overwrite (overwrite=True)")
    nearest = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    if not nearest.exists():
        raise InputError(f"cannot write {path}: {nearest} is a link to nothing; mend it, or write elsewhere")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write {path}: {nearest} is not a writable folder")
    return path if overwrite else _NewPath(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"could not write {path}: {error.strerror or error}; check the free space and permissions"
        raise OSError(error.errno, reason) from error
    except UnicodeEncodeError:
        raise InputError(f"could not write {path}: a name in it is not valid Unicode; rename that") from None


def names_in(folder: Path) -> set[str]:
    """Of all but scratch files, which hold nobody's results."""
    return {path.name for path in folder.iterdir() if not path.match(_SCRATCH)}


@contextlib.contextmanager
def scratch_in(folder: Path, suffix: str = "") -> Iterator[Path]:
    """A name for a file or folder that is removed afterwards, or after a kill by the next write there."""
    folder.mkdir(parents=True, exist_ok=True)
    for other in folder.glob(_SCRATCH):
        with contextlib.suppress(OSError), _holding(other, patience=0):  # one that is in use is locked
            pass
    with _holding(scratch := folder / f".partial-{secrets.token_hex(4)}{suffix}", patience=-1):
        yield scratch


@contextlib.contextmanager
def _holding(scratch: Path, patience: float) -> Iterator[None]:
    import filelock  # slow to import

    lock = scratch.with_suffix(".lock")
    with filelock.FileLock(lock, timeout=patience):
        try:
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only once it is whole."""
    with writing(path), scratch_in(path.parent, path.suffix) as scratch:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if not isinstance(path, _NewPath):
            scratch.replace(path)
        elif not _take_name(scratch, path):
            others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
            kept = next(other for other in others if _take_name(scratch, other))
            raise InputError(
                f"something else wrote {path} during this run, so this run's result is in {kept}"
            )


def _take_name(scratch: Path, path: Path) -> bool:
    """Give the scratch file this name, unless another file has it."""
    try:
        try:
            os.link(scratch, path)
        except OSError:  # the name is taken, or this file system has no hard links
            path.touch(exist_ok=False)
            scratch.replace(path)
    except FileExistsError:
        return False
    return True


def write_each(writes: Iterable[Callable[[], object]]) -> None:
    """Write all of a run's outputs before any refusal is raised, so that one refusal loses no other."""
    refusals = []
    for write in writes:
        try:
            write()
        except InputError as refusal:
            refusals.append(str(refusal))
    if refusals:
        raise InputError("; ".join(refusals))


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_table(table: "pd.DataFrame", path: Path, float_format: str | None = None) -> None:
    from pandas.api.types import infer_dtype

    with replacing(path) as scratch:
        if path.suffix.lower() == ".parquet":
            mixed = {name: "string" for name in table if "mixed" in infer_dtype(table[name])}
            stored = table.astype(mixed)
            stored.attrs = {"format_version": _TABLE_VERSION}
            stored.to_parquet(scratch, index=False)
        else:
            text = {name: table[name].map(_inert) for name in table.select_dtypes(exclude=["number", "bool"])}
            table.assign(**text).to_csv(scratch, index=False, float_format=float_format)


def _inert(value: object) -> object:
    """A spreadsheet would run a name such as =1+1 as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
