"""How this package uses Numba: inlined helpers, and cached kernels that Python calls."""

import functools
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

# Compiled code never allocates, so it can do without reference counts, which cost more than a batch.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def inlined(function: Function) -> Function:
    """Compile a helper that only other compiled code calls."""
    return cast(Function, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS))


class Kernel:
    """A compiled function with one signature, built or read from the disk cache on first use.

    `call` skips Numba's dispatch, which is slower than a step, and with it the type check:
    callers must pass contiguous arrays of exactly the declared types.
    """

    def __init__(self, function: Callable[..., Any], signature: tuple[Any, ...]) -> None:
        self._function = function
        self._signature = signature

    @functools.cached_property
    def call(self) -> Callable[..., Any]:
        function = self._function
        # Numba names cache files after the function and misses changes to callees in other files.
        function.__qualname__ = f"{function.__name__}_{_digest(Path(inspect.getfile(function)))}"
        with event.install_listener("numba:compile", _NOTICE):
            try:
                dispatcher = numba.njit(function, cache=True, **_OPTIONS)
                return dispatcher.compile(self._signature)
            except (
                RuntimeError,
                OSError,
                EOFError,
                pickle.UnpicklingError,
            ):  # no cache, a full or a damaged one
                return numba.njit(function, **_OPTIONS).compile(self._signature)


def kernel(*signature: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare a `Kernel` that takes these Numba types."""
    return lambda function: Kernel(function, signature)


@functools.cache
def _digest(defining_file: Path) -> str:
    digest = hashlib.sha256(repr(numba.config.BOUNDSCHECK).encode())
    here = Path(__file__)
    for source in [here, defining_file, *sorted(here.with_name("engine").glob("*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


class _CompileNotice(event.Listener):
    shown = False

    def on_start(self, _: Any) -> None:
        if not self.shown:
            self.shown = True
            print("qba-gym: compiling the engine (first use only, under 30 s)", file=sys.stderr)

    def on_end(self, _: Any) -> None:
        pass


_NOTICE = _CompileNotice()
