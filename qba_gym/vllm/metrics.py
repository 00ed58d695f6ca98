"""How an engine process's metrics reach `/metrics`, which another process serves.

The engine keeps them in prometheus_client's files for several processes. If vLLM has a folder of those, as
with several API servers, they go there. Otherwise they have no name on the disk, and the API process reads
them through its children's descriptors, which no other user can, and which end with the engine.

Every vLLM process on the machine imports this module, so it imports nothing else of ours.
"""

import bisect
import contextlib
import functools
import logging
import multiprocessing
import os
import re
import secrets
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client import REGISTRY
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector

_log = logging.getLogger("vllm.qba_gym")

COUNTER, GAUGE, HISTOGRAM = "counter", "gauge_livemostrecent", "histogram"  # as the files' names begin
_NAMELESS = re.compile(r"/(\w+_qba-gym-[0-9a-f]+\.db)\.\w+ \(deleted\)$")
_FILE_BYTES = 2**18  # written at once, since on a full disk a hole in a mapped file would kill the engine


class Metric(NamedTuple):
    kind: str
    name: str
    meaning: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()


class Board:
    """One engine's metrics. Each method ends with the values of the metric's labels."""

    def __init__(self, engine: int) -> None:
        self._engine, self._files, cleanup = str(engine), dict[str, Any](), contextlib.ExitStack()
        self._observed = set[tuple[Metric, tuple[str, ...]]]()
        self.close = weakref.finalize(self, cleanup.close)
        try:
            for kind in (COUNTER, GAUGE, HISTOGRAM):
                self._files[kind] = _new_file(kind, cleanup)
        except OSError as error:
            _log.warning("qba-gym: serving without metrics (%s); set TMPDIR to a folder with room", error)
        cleanup.callback(self._files.clear)

    def set(self, gauge: Metric, value: float, *labels: str) -> None:
        if file := self._files.get(GAUGE):
            file.write_value(_key(gauge, "", (self._engine, *labels)), value, time.time())

    def add(self, counter: Metric, amount: float, *labels: str) -> None:
        self._add(counter, "_total", amount, (self._engine, *labels))

    def observe(self, histogram: Metric, value: float, *labels: str) -> None:
        own, bounds = (self._engine, *labels), _bounds(histogram)
        if (histogram, labels) not in self._observed:  # a bucket that is empty must still be shown
            self._observed.add((histogram, labels))
            for bound in bounds:
                self._add(histogram, "_bucket", 0, (*own, bound))
        self._add(histogram, "_bucket", 1, (*own, bounds[bisect.bisect_left(histogram.buckets, value)]))
        self._add(histogram, "_sum", value, own)

    def _add(self, metric: Metric, ending: str, amount: float, labels: tuple[str, ...]) -> None:
        if file := self._files.get(metric.kind):
            key = _key(metric, ending, labels)
            file.write_value(key, file.read_value(key)[0] + amount, 0.0)


@functools.cache
def _bounds(histogram: Metric) -> list[str]:
    return [*map(str, histogram.buckets), "+Inf"]


@functools.cache
def _key(metric: Metric, ending: str, values: tuple[str, ...]) -> str:
    name, labels = f"qba_gym_{metric.name}", ["engine", *metric.labels, "le"][: len(values)]
    return mmap_key(name, name + ending, labels, list(values), metric.meaning)


def _new_file(kind: str, cleanup: contextlib.ExitStack) -> Any:
    folder, name = os.environ.get("PROMETHEUS_MULTIPROC_DIR"), f"{kind}_qba-gym-{secrets.token_hex(8)}.db"
    with tempfile.NamedTemporaryFile(prefix=f"{name}.", dir=folder) as draft:  # which only this user can open
        draft.write(bytes(_FILE_BYTES))
        draft.flush()
        file = cleanup.enter_context(contextlib.closing(MmapedDict(draft.name)))
        if folder:
            (path := Path(folder, name)).hardlink_to(draft.name)
            cleanup.callback(path.unlink, missing_ok=True)
    return file


class _Collector:
    def describe(self) -> list[Any]:
        """Without this, registering would collect."""
        return []

    def collect(self) -> list[Any]:
        try:
            if not (files := dict(_open_files())):
                return []
            with tempfile.TemporaryDirectory() as folder:  # since a file's name says what it holds
                for name, descriptor in files.items():
                    Path(folder, name).symlink_to(descriptor)
                return list(MultiProcessCollector(None, folder).collect())
        except Exception as error:  # vLLM's own metrics must still be served
            _log.warning("qba-gym: its metrics are missing from this scrape (%r)", error)
            return []


def _open_files() -> Iterator[tuple[str, Path]]:
    for process in _family():
        with contextlib.suppress(OSError):  # it has ended
            for descriptor in Path(f"/proc/{process}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if found := _NAMELESS.search(str(descriptor.readlink())):
                        yield found[1], descriptor


def _family() -> set[int]:
    """This process and those that it started. A fork server starts some in its stead."""
    found = {os.getpid(), *(child.pid for child in multiprocessing.active_children() if child.pid)}
    with contextlib.suppress(OSError):
        found.update(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
    return found


@functools.cache
def register() -> None:
    """The entry point in `vllm.general_plugins`. It touches no file until `/metrics` is read."""
    REGISTRY.register(_Collector())
