"""What compiled code is written with: records, helpers, generic functions, and kernels that Python calls."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import is_jitted, overload

from qba_gym._compile.kernels import Kernel, kernel
from qba_gym._compile.linking import HELPER_OPTIONS
from qba_gym._compile.references import Pinned, by_reference, by_value, rebind, repoint, row_of

__all__ = ["Kernel", "Pinned", "by_reference", "by_value", "kernel", "rebind", "repoint", "row_of"]

Function = TypeVar("Function", bound=Callable[..., Any])
Record = Any  # one element of a structured array, whose fields compiled code reads as attributes
Array = Any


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
    return cast(Function, _helper(function, forceinline=True))


def rarely_called(function: Function) -> Function:
    """Like `inlined`, for a helper that would only make its callers bigger."""
    return cast(Function, _helper(function, forceinline=False))


def _helper(function: Callable[..., Any], forceinline: bool) -> Any:
    dispatcher = numba.njit(function, forceinline=forceinline, **HELPER_OPTIONS)
    if not is_jitted(dispatcher):  # the compiler is off, which the first kernel reports
        return dispatcher
    # Otherwise Numba compiles it again for each constant that it is called with.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda types, named: template(
        tuple(map(numba.types.unliteral, types)), named
    )
    return dispatcher


def spliced(function: Function) -> Function:
    """Like `inlined`, but Numba pastes the source into each caller, so it may return a reference."""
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

        def register(kind: type) -> Callable[[Function], Any]:
            def add(function: Function) -> Any:
                implementations[kind] = function
                return declaration

            return add

        # Never with inline="always", after which Numba drops stores into arrays that it takes for unused.
        overload(declaration, {**HELPER_OPTIONS, "forceinline": True}, strict=False)(choose)
        declaration.register = register
        return declaration

    return declare


@inlined
def scrambled(bits: np.uint64) -> np.uint64:
    """SplitMix64's finaliser, which maps distinct inputs to distinct outputs that look random."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
