"""The files that a trace's name stands for."""

import glob
import itertools
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from qba_gym._files import as_path
from qba_gym.workloads.traces import public
from qba_gym.workloads.traces.errors import TraceError

_LOG = re.compile(r"\.(csv|tsv|json|jsonl|ndjson|parquet)([.-]\d+)?(\.gz)?$", re.IGNORECASE)


class Files(NamedTuple):
    paths: list[Path]
    run: int | None = None  # from 1, as in result.json#2


def files_of(source: Any) -> Files:
    if not isinstance(source, str | os.PathLike):
        raise TraceError(f"a trace must be a path, a public trace's name or a DataFrame, not {source!r:.80}")
    path = public.fetch(source) if source in public.PUBLIC else as_path(source)
    if path.is_file():
        return Files([path])
    if path.is_dir():
        if paths := [
            found
            for found in _matches(glob.escape(f"{path}") + "/**", len(path.parts))
            if _LOG.search(found.name)
        ]:
            return Files(paths)
        raise TraceError(
            "this folder has no .csv, .tsv, .json, .jsonl or .parquet file; give a file or a glob"
        )
    if path.exists():
        raise TraceError("it is a pipe or a device; give a regular file")
    if (run := re.fullmatch(r"(.+)#(\d{1,9})", str(path))) and Path(run[1]).is_file():
        return Files([Path(run[1])], int(run[2]))
    if "\0" not in str(path) and (paths := _matches(str(path))):
        return Files(paths)
    raise TraceError(f"there is no such file; give a file's path, or one of {', '.join(public.PUBLIC)}")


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
