"""A trace's files: the public ones, those that a name stands for, and their bytes and text."""

import contextlib
import glob
import gzip
import io
import itertools
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np
import pooch

from qba_gym._files import as_path, encoding_of
from qba_gym.stored.recordings import past_hole
from qba_gym.traffic.traces.errors import TraceError

MAX_ROWS = 50_000_000
MAX_LINE_BYTES = 16 << 20
MAX_BYTES = 4 << 30
MAX_DOCUMENT_BYTES = 256 << 20
DATA_FRAME = "the DataFrame"  # its name in messages
_BLOCK = 1 << 18
_LOG = re.compile(r"\.(csv|tsv|json|jsonl|ndjson|parquet)([.-]\d+)?(\.gz)?$", re.IGNORECASE)

_TIMEOUT_SECONDS, _RETRIES = 20, 2
BASE_URL = "https://raw.githubusercontent.com/"
_AZURE = "Azure/AzurePublicDataset/b469a113cedca53ddc3bdea71a143dc4b7d8700c/data/"
_AZURE_CREDIT = "Azure LLM inference trace 2023, by Microsoft (Patel et al., Splitwise, ISCA 2024), CC BY 4.0"


class Published(NamedTuple):
    file: str
    checksum: str
    folder: str
    credit: str


PUBLIC = {
    "azure2023-conv": Published(
        "AzureLLMInferenceTrace_conv.csv",
        "2f1e5b666d4e3055fdbba98598ce2ec307767b9064e03e2fa46676dbcc7d0bf8",
        _AZURE,
        _AZURE_CREDIT,
    ),
    "azure2023-code": Published(
        "AzureLLMInferenceTrace_code.csv",
        "54e9a6d2a4bd06ba1e060304b900abbc74cbea53de96506e60fe5bb4f2277fb6",
        _AZURE,
        _AZURE_CREDIT,
    ),
    "mooncake-conversation": Published(
        "conversation_trace.jsonl",
        "b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df",
        "kvcache-ai/Mooncake/3b5a594133958449a1feaf1c9e0fc1b553e34a28/FAST25-release/traces/",
        "Mooncake conversation trace, by Moonshot AI (Qin et al., Mooncake, FAST 2025), Apache-2.0",
    ),
}


def cache_folder() -> Path:
    return as_path(os.environ.get("QBA_GYM_CACHE") or pooch.os_cache("qba-gym"))


def fetch(name: str) -> Path:
    file, checksum, folder, credit = PUBLIC[name]
    url, path = BASE_URL + folder + file, cache_folder() / file
    if is_new := not path.exists():
        pooch.get_logger().info(credit)
    try:
        cache = pooch.create(
            path.parent, BASE_URL + folder, registry={file: checksum}, retry_if_failed=_RETRIES
        )
        cache.fetch(file, downloader=pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS))
    except (OSError, ValueError) as error:
        if not is_new:
            raise TraceError(
                f"the copy at {path} is damaged or unreadable, and a new one could not be downloaded "
                f"({_cause_of(error)}); replace it with {url}"
            ) from None
        raise TraceError(
            f"it could not be downloaded ({_cause_of(error)}); fetch {url} and save it as {path}"
        ) from None
    if path.stat().st_mode & 0o777 == 0o600:  # as the download's temporary file was
        _share(path)
    return path


def _cause_of(error: Exception) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"HTTP status {status}"
    return "the download does not match its checksum" if type(error) is ValueError else type(error).__name__


def _share(path: Path) -> None:
    """Give it the mode of any new file, so that other users of the cache can read it."""
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
        (probe := Path(folder, "new")).touch()
        shutil.copymode(probe, path)


class Files(NamedTuple):
    paths: list[Path]
    choice: str | None = None  # as in log.json#name, result.json#2 or result.json#2#name


def run_and_models(choice: str | None) -> tuple[int | None, str | None]:
    """A choice's two parts, if its number is a run's. Only the file can tell that from a model's name."""
    run = re.fullmatch(r"(\d{1,9})(?:#(.+))?", choice or "")
    return (int(run[1]), run[2]) if run else (None, choice)


def files_of(source: Any) -> Files:
    if not isinstance(source, str | os.PathLike):
        raise TraceError(f"a trace must be a path, a public trace's name or a DataFrame, not {source!r:.80}")
    if paths := _paths_of(name := os.fspath(source)):
        return Files(paths)
    for mark in re.finditer("(?<=.)#(?=.)", name):
        if paths := _paths_of(name[: mark.start()]):
            return Files(paths, name[mark.end() :])
    raise TraceError(f"there is no such file; give a file's path, or one of {', '.join(PUBLIC)}")


def _paths_of(name: str) -> list[Path]:
    path = fetch(name) if name in PUBLIC else as_path(name)
    if path.is_file():
        return [path]
    if path.is_dir():
        found = _matches(glob.escape(f"{path}") + "/**", len(path.parts))
        if paths := [each for each in found if _LOG.search(each.name)]:
            return paths
        raise TraceError(
            "this folder has no .csv, .tsv, .json, .jsonl or .parquet file; give a file or a glob"
        )
    if path.exists():
        raise TraceError("it is a pipe or a device; give a regular file")
    return [] if "\0" in name else _matches(str(path))


def _matches(pattern: str, fixed: int | None = None) -> list[Path]:
    """Without hidden files, and the files and folders such as _SUCCESS that writers of Parquet leave."""
    if fixed is None:  # the parts that the user has named
        fixed = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts)))
    paths = map(Path, glob.iglob(pattern, recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    return sorted(
        path
        for path in paths
        if path.is_file() and not any(part.startswith("_") for part in path.parts[fixed:])
    )


def open_bytes(path: Path) -> IO[bytes]:
    return past_hole(cast(IO[bytes], gzip.open(path)) if _is_gzip(path) else path.open("rb"), MAX_BYTES)


def _is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def head_of(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(_BLOCK)


def open_text(path: Path) -> IO[str]:
    # Only digits and column names matter, so another encoding's accents elsewhere do no harm.
    return io.TextIOWrapper(open_bytes(path), encoding_of(head_of(path)), errors="replace", newline="")


def check_limits(path: Path, max_line_bytes: int = MAX_LINE_BYTES, max_bytes: int = MAX_BYTES) -> int:
    """One pass in constant memory, so that an oversized file is refused before any of it is kept.

    Returns the unpacked size.
    """
    if not _is_gzip(path) and (size := path.stat().st_size) <= min(max_line_bytes, max_bytes, MAX_ROWS):
        return size  # too few bytes to break any limit
    head = head_of(path)
    newline = b"\r" if b"\r" in head and b"\n" not in head else b"\n"
    size = lines = line_bytes = 0
    with open_bytes(path) as file:
        while block := file.read(_BLOCK):
            size += len(block)
            first_end = block.find(newline)
            if size > max_bytes:
                raise TraceError(
                    f"it unpacks to over {max_bytes >> 20:,} MB, the limit for its kind; split "
                    "it, or save it as Parquet"
                )
            if line_bytes + (len(block) if first_end < 0 else first_end) > max_line_bytes:
                raise TraceError(
                    f"line {lines + 1:,} is over the limit of {max_line_bytes >> 20} MB; write "
                    "one request a line"
                )
            line_bytes = line_bytes + len(block) if first_end < 0 else len(block) - block.rfind(newline)
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(newline)))
            check_rows(lines - 1)
    return size


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise TraceError(f"it has over {MAX_ROWS:,} rows, the limit; split it")
