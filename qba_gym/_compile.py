"""How this package uses Numba: inlined helpers, generic functions, and cached kernels that Python calls.

Speed rests on things that Numba does not promise. Where one fails, a kernel takes a slower path or raises.
"""

import contextlib
import functools
import hashlib
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic, overload

from qba_gym._errors import CompileError

Function = TypeVar("Function", bound=Callable[..., Any])
Record = Any  # one element of a structured array, whose fields compiled code reads as attributes
Array = Any

_TESTED = "numba>=0.61,<0.69"
# Compiled code never allocates, so it can do without reference counts, which cost more than a batch.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INTERNAL = {**_OPTIONS, "no_cpython_wrapper": True}


def record(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


def array_type(dtype: Any, dimensions: int = 1) -> Any:
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C")


def map_arrays(function: Callable[[Array], Array], arrays: Any) -> Any:
    """Apply a function to each array in nested named tuples."""
    if isinstance(arrays, tuple):
        return type(arrays)(*(map_arrays(function, part) for part in arrays))
    return function(arrays) if isinstance(arrays, np.ndarray) else arrays


def inlined(function: Function) -> Function:
    """Compile a helper that only other compiled code calls."""
    return cast(Function, numba.njit(function, forceinline=True, **_INTERNAL))


def rarely_called(function: Function) -> Function:
    """Like `inlined`, for a helper that would only make its callers bigger."""
    return cast(Function, numba.njit(function, **_INTERNAL))


def spliced(function: Function) -> Function:
    """Like `inlined`, but Numba pastes the source into each caller.

    That suits a helper that returns records inside a tuple, which a compiled one cannot, and a thin one
    over much other code, all of which would be optimised once more for it.
    """
    return cast(Function, numba.njit(function, inline="always"))


def generic(field: str | None = None) -> Callable[[Callable[..., Any]], Any]:
    """`functools.singledispatch` for compiled code, settled as it compiles.

    The class of the first argument, a named tuple, or of that argument's `field`, chooses among the
    functions that were decorated with `.register(that class)`.
    """

    def declare(declaration: Any) -> Any:
        implementations: dict[type, Callable[..., Any]] = {}

        @functools.wraps(declaration)
        def choose(first: Any, *_: Any) -> Any:
            chooser = first if field is None else first[first.fields.index(field)]
            return implementations[chooser.instance_class]

        def register(*kinds: type) -> Callable[[Function], Any]:
            def add(function: Function) -> Any:
                implementations.update(dict.fromkeys(kinds, function))
                return declaration

            return add

        # Never with inline="always", after which Numba drops stores into arrays that it takes for unused.
        options = {**_INTERNAL, "forceinline": True}
        overload(declaration, options, strict=False)(choose)
        declaration.register = register
        return declaration

    return declare


@intrinsic
def row_of(typing: Any, arrays: Any, row: Any) -> Any:
    """A named tuple of the same class, with one row of each of its arrays."""
    getitem = typing.resolve_value_type(operator.getitem)
    lookups = [typing.resolve_function_type(getitem, (array, numba.intp), {}) for array in arrays]
    result = numba.types.BaseTuple.from_types(
        [lookup.return_type for lookup in lookups], arrays.instance_class
    )

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        rows = [
            context.get_function(getitem, lookup)(
                builder, (builder.extract_value(arguments[0], at), arguments[1])
            )
            for at, lookup in enumerate(lookups)
        ]
        return context.make_tuple(builder, result, rows)

    return result(arrays, numba.intp), emit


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
    """Every file in a folder that has compiled code, since its neighbours' constants are compiled in."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    folders = {file.parent for file in files if b"qba_gym._compile" in file.read_bytes()}
    return [file for file in files if file.parent in folders]


@functools.cache
def _sources_digest() -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in compiled_sources())).digest()


def _compile(function: Callable[..., Any], signature: tuple[Any, ...]) -> Callable[..., Any]:
    if numba.config.DISABLE_JIT:
        raise CompileError("qba-gym's engine runs only as compiled code; unset NUMBA_DISABLE_JIT")
    # Numba names cache files after the function, and misses changes to callees in other files.
    key = hashlib.sha256(_sources_digest() + repr((signature, numba.config.BOUNDSCHECK)).encode())
    function.__qualname__ = f"{function.__name__}_{key.hexdigest()[:12]}"
    with contextlib.suppress(Exception):  # no cache, a full one, or a Numba that caches in another way
        return _through_cache(function, signature)
    try:
        _say_compiling()
        return _entry_point(numba.njit(function, **_OPTIONS), signature)
    except Exception as error:
        raise CompileError(
            f"qba-gym's engine does not compile with Numba {numba.__version__}; run: pip install '{_TESTED}'"
        ) from error


def _through_cache(function: Callable[..., Any], signature: tuple[Any, ...]) -> Callable[..., Any]:
    dispatcher = numba.njit(function, cache=True, **_OPTIONS)

    def cached() -> list[Path]:
        return list(Path(dispatcher.stats.cache_path).glob(f"*{function.__qualname__}*.nb[ci]"))

    if not (found := cached()):
        _say_compiling()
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
    entry_point = dispatcher.compile(signature)
    dispatcher.disable_compile()
    return entry_point if callable(entry_point) else dispatcher


@functools.cache
def _say_compiling() -> None:
    print("qba-gym: compiling the engine (first use only, about half a minute)", file=sys.stderr)
