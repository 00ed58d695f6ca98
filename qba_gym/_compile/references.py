"""Named tuples of arrays, which compiled code passes as one pointer and not as a hundred words."""

import hashlib
import operator
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

from qba_gym._compile.kernels import kernel

_PINNED_BYTES = 8192


class _Reference(numba.types.Type):
    def __init__(self, target: Any) -> None:
        self.target, self.fields, self.instance_class = target, target.fields, target.instance_class
        super().__init__(
            f"{self.instance_class.__name__}_{hashlib.sha256(str(target).encode()).hexdigest()[:8]}"
        )

    def __getitem__(self, at: int) -> Any:
        is_nested = isinstance(self.target[at], numba.types.BaseNamedTuple)
        return _Reference(self.target[at]) if is_nested else self.target[at]


register_model(_Reference)(models.OpaqueModel)


@intrinsic
def by_reference(typing: Any, fields: Any) -> Any:
    """It lies on the caller's stack, so only a spliced function may return it."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, arguments[0]), cgutils.voidptr_t)

    return _Reference(fields)(fields), emit


@intrinsic
def by_value(typing: Any, reference: Any) -> Any:
    """The named tuple itself, of which only the parts that are used get loaded."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = context.get_value_type(reference.target).as_pointer()
        return builder.load(builder.bitcast(arguments[0], pointer))

    return reference.target(reference), emit


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Reference

    def generic_resolve(self, reference: Any, name: str) -> Any:
        return reference[reference.fields.index(name)]


@lower_getattr_generic(_Reference)
def _read_field(context: Any, builder: Any, reference: Any, value: Any, name: str) -> Any:
    pointer, at = (
        builder.bitcast(value, context.get_value_type(reference.target).as_pointer()),
        reference.fields.index(name),
    )
    field = cgutils.gep_inbounds(builder, pointer, 0, at)
    return (
        builder.bitcast(field, cgutils.voidptr_t)
        if isinstance(reference[at], _Reference)
        else builder.load(field)
    )


@intrinsic
def repoint(typing: Any, reference: Any, fields: Any) -> Any:
    """Make a reference stand for other arrays of the same shapes, which is quicker than making another."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = builder.bitcast(arguments[0], context.get_value_type(fields).as_pointer())
        paths: list[tuple[tuple[int, ...], Any]] = [((), fields)]
        for path, kind in paths:  # which grows
            if isinstance(kind, numba.types.BaseNamedTuple):
                paths += [((*path, at), part) for at, part in enumerate(kind)]
                continue
            if isinstance(kind, numba.types.Array):
                path = (*path, context.data_model_manager[kind].get_field_position("data"))
            builder.store(
                builder.extract_value(arguments[1], path), cgutils.gep_inbounds(builder, pointer, 0, *path)
            )

    return numba.void(reference, fields), emit


@intrinsic(prefer_literal=True)
def rebind(typing: Any, reference: Any, name: Any, array: Any) -> Any:
    """Make one field of a reference stand for another array, of any length."""
    at = reference.fields.index(name.literal_value)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = builder.bitcast(arguments[0], context.get_value_type(reference.target).as_pointer())
        value = context.cast(builder, arguments[2], array, reference.target[at])
        builder.store(value, cgutils.gep_inbounds(builder, pointer, 0, at))

    return numba.void(reference, name, array), emit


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


class Pinned:
    """A named tuple that kernels take by its `address`, since unpacking it takes as long as an env's step.

    Keep this for as long as the address is used, and make another after a copy.
    """

    def __init__(self, arrays: Any) -> None:
        kind, self._arrays, self._memory = (
            numba.typeof(arrays),
            arrays,
            np.zeros(_PINNED_BYTES // 8, np.int64),
        )
        self.type, self.address = _Reference(kind), self._memory.ctypes.data
        _pin.taking(kind)(arrays, self.address)


@unbox(_Reference)
def _from_address(_: Any, address: Any, unboxer: Any) -> NativeValue:
    return NativeValue(unboxer.pyapi.long_as_voidptr(address))


@intrinsic
def _store(typing: Any, fields: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        assert context.get_abi_sizeof(arguments[0].type) <= _PINNED_BYTES
        builder.store(arguments[0], builder.inttoptr(arguments[1], arguments[0].type.as_pointer()))

    return numba.void(fields, address), emit


@kernel(numba.int64)
def _pin(fields: Any, address: int) -> None:
    _store(fields, address)
