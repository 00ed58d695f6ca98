"""Kernels, the compiled functions that Python calls, and their cache on disk.

Speed rests on things that Numba does not promise. Where one fails, a kernel takes a slower path or raises.
"""

import contextlib
import functools
import gc
import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba

from qba_gym._checks import CompileError
from qba_gym._compile.linking import KERNEL_OPTIONS

_TESTED = "numba>=0.61,<0.69"
_COMPILED = re.compile(
    rb"^@(inlined|rarely_called|spliced|kernel|generic|server\.|_of_each_server)", re.MULTILINE
)


class Kernel:
    """A function that Python calls, compiled or read from the disk cache on first use.

    Calls skip Numba's dispatch, which is slower than a step, and with it the type check: callers must
    pass contiguous arrays of exactly the declared types.
    """

    def __init__(self, function: Callable[..., Any], signature: tuple[Any, ...]) -> None:
        self._function, self._signature = function, signature
        self._compiled: dict[tuple[int, ...], tuple[Callable[..., Any], Any]] = {}

    def taking(self, *leading: Any) -> Callable[..., Any]:
        """The version whose first arguments have these types, before the declared ones."""
        key = tuple(map(id, leading))  # Numba interns its types, and hashing one takes as long as an episode
        if key not in self._compiled:
            self._compiled[key] = _compile(self._function, (*leading, *self._signature)), leading
        return self._compiled[key][0]

    @functools.cached_property
    def call(self) -> Callable[..., Any]:
        return self.taking()


def kernel(*signature: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare a `Kernel` that takes these Numba types."""
    return lambda function: Kernel(function, signature)


def compiled_sources() -> list[Path]:
    """The files with compiled code, which must also hold the constants that it reads."""
    here = Path(__file__).parent
    files = sorted(here.parent.rglob("*.py"))
    marked = [file for file in files if file.parent == here or _COMPILED.search(file.read_bytes())]
    return [*marked, here.parent / "scenario/timing.py"]  # plain functions, which the engine compiles


@functools.cache
def _sources_key() -> str:
    return _key_of(b"".join(file.read_bytes() for file in compiled_sources()))


def _key_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _compile(function: Callable[..., Any], signature: tuple[Any, ...]) -> Callable[..., Any]:
    if numba.config.DISABLE_JIT:
        raise CompileError("qba-gym's engine runs only as compiled code; unset NUMBA_DISABLE_JIT")
    # Numba names cache files after the function, and misses changes to callees in other files.
    build = _key_of(repr((signature, numba.__version__, numba.config.BOUNDSCHECK)).encode())
    function.__qualname__ = f"{function.__name__}_{_sources_key()}_{build}"
    with contextlib.suppress(Exception):  # no cache, a full one, or a Numba that caches in another way
        return _through_cache(function, signature)
    try:
        _say_compiling()
        return _entry_point(numba.njit(function, **KERNEL_OPTIONS), signature)
    except Exception as error:
        raise CompileError(
            f"qba-gym's engine does not compile with Numba {numba.__version__}; run: pip install '{_TESTED}'"
        ) from error


def _through_cache(function: Callable[..., Any], signature: tuple[Any, ...]) -> Callable[..., Any]:
    dispatcher = numba.njit(function, cache=True, **KERNEL_OPTIONS)
    folder = Path(dispatcher.stats.cache_path)

    def cached() -> list[Path]:
        return list(folder.glob(f"*{function.__qualname__}*.nb[ci]"))

    if not (found := cached()):
        _say_compiling()
        for outdated in (file for file in folder.glob("*.nb[ci]") if _sources_key() not in file.name):
            outdated.unlink(missing_ok=True)
    try:
        entry_point = _entry_point(dispatcher, signature)
    except Exception:
        if not found:
            raise
        for damaged in found:
            damaged.unlink()
        return _through_cache(function, signature)
    if not cached():
        raise LookupError("the cache is not keyed by the sources, so it may be stale")
    return entry_point


def _entry_point(dispatcher: Any, signature: tuple[Any, ...]) -> Callable[..., Any]:
    with _without_collecting():
        entry_point = dispatcher.compile(signature)
    dispatcher.disable_compile()
    return entry_point if callable(entry_point) else dispatcher


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """The garbage collector would search the compiler's millions of objects again and again."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() == 0:  # this makes them old, so that they wait for a full collection
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()


@functools.cache
def _say_compiling() -> None:
    print("qba-gym: compiling the engine for this kind of use (once only, up to a minute)", file=sys.stderr)
