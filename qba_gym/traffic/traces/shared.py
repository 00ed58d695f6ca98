"""One copy of a trace for all envs and workers: large ones are parsed once, then memory-mapped."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import pyarrow as pa

from qba_gym._files import replacing
from qba_gym.scenario import Workload
from qba_gym.traffic.traces.collecting import Options, Trace
from qba_gym.traffic.traces.files import cache_folder
from qba_gym.traffic.traces.generated import GENERATED_SESSIONS
from qba_gym.traffic.traces.hashes import Hashes
from qba_gym.traffic.traces.reading import locate, read_trace, with_arrivals

LARGE_BYTES = 8 << 20
_KEPT_FILES = 4


def open_trace(workload: Workload, *, hashes: bool = False) -> Trace:
    options = Options(workload.columns, workload.time_unit, workload.day_first, workload.decimal)
    has_rate = bool(workload.rate or workload.load or workload.concurrency)
    if isinstance(workload.trace, pd.DataFrame):
        trace = with_arrivals(read_trace(workload.trace, options, hashes=hashes), has_rate)
        if sum(column.nbytes for column in _arrays(trace)) < LARGE_BYTES:
            return trace
        return _mapped(f"{content_digest(trace)} {trace.notes} {trace.format}", lambda: trace)
    paths = [] if workload.trace == GENERATED_SESSIONS else locate(workload.trace).paths
    files = [(str(path.resolve()), path.stat()) for path in paths]
    identity = tuple((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in files)
    return _open_file(workload.trace, identity, json.dumps(options), has_rate, hashes)


def content_digest(trace: Trace) -> str:
    digest = hashlib.sha256(",".join(trace.columns).encode())
    for column in _arrays(trace):
        digest.update(column.data)
    if trace.sessions is not None:
        digest.update(json.dumps(trace.sessions).encode())
    return digest.hexdigest()


def _arrays(trace: Trace) -> list[Any]:
    return [*trace.columns.values(), *(trace.hashes[:2] if trace.hashes else ())]


@functools.lru_cache(_KEPT_FILES)
def _open_file(source: str, identity: tuple[Any, ...], options: str, has_rate: bool, hashes: bool) -> Trace:
    def read() -> Trace:
        return with_arrivals(read_trace(source, Options(*json.loads(options)), hashes=hashes), has_rate)

    key = f"{source} {identity} {options} {has_rate} {hashes}"
    return read() if sum(file[1] for file in identity) < LARGE_BYTES else _mapped(key, read)


def _mapped(key: str, read: Callable[[], Trace]) -> Trace:
    """The trace from the disk cache; from memory if the cache cannot be written."""
    reader_code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    path = cache_folder() / "parsed" / f"{hashlib.sha256(key.encode() + reader_code).hexdigest()[:24]}.arrow"
    trace = None
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(".lock")):  # workers wait for the first one to parse
            with contextlib.suppress(OSError, pa.ArrowInvalid):
                return _map(path)
            trace = read()
            _store(trace, path)
            return _map(path)
    return trace or read()


def _store(trace: Trace, path: Path) -> None:
    by_age = sorted(path.parent.glob("*.arrow"), key=lambda stored: stored.stat().st_mtime)
    for outdated in by_age[: 1 - _KEPT_FILES]:
        outdated.unlink()
    columns, about = trace.columns, trace._replace(columns={}, hashes=None)
    if trace.hashes:
        columns = columns | {"hash_ids": trace.hashes.as_lists()}
    metadata = {"trace": json.dumps(about), "hash_tokens": json.dumps(trace.hashes and trace.hashes.tokens)}
    table = pa.table(columns, metadata=metadata)
    # Windows cannot rename an open file, and the writer does not close the one that it is given.
    with (
        replacing(path) as scratch,
        scratch.open("wb") as file,
        pa.ipc.new_file(file, table.schema) as writer,
    ):
        writer.write(table)


def _map(path: Path) -> Trace:
    batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
    names, metadata = batch.schema.names, batch.schema.metadata
    columns = {name: batch[name].to_numpy(zero_copy_only=False) for name in names if name != "hash_ids"}
    hashes = (
        Hashes.of(batch["hash_ids"], json.loads(metadata[b"hash_tokens"])) if "hash_ids" in names else None
    )
    return Trace(*json.loads(metadata[b"trace"]))._replace(columns=columns, hashes=hashes)
