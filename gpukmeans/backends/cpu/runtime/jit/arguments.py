"""How arguments reach a kernel or a subroutine: as few scalars, read straight from Python objects.

Numba passes an array as seven or more scalars, and unpacks it by a call that may fail. All arrays
here are contiguous and the dispatcher has checked their types, so an address and a shape suffice.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.pythonapi import NativeValue, PythonAPI

_WORD = ir.IntType(64)
# Offsets in bytes, which the C interfaces of NumPy and Python fix.
_ARRAY_DATA, _ARRAY_SHAPE = object.__basicsize__, object.__basicsize__ + 16
_TUPLE_ITEMS = tuple.__basicsize__


def array_field(context: Any, build: Any, kind: Any, array: Any, name: str) -> Any:
    return build.extract_value(array, context.data_model_manager[kind].get_field_position(name))


def _array(context: Any, build: Any, kind: Any, data: Any, shape: list[Any]) -> Any:
    """Numba's structure for a contiguous array."""
    model = context.data_model_manager[kind]
    itemsize = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    array, count = model.get_value_type()(None), _WORD(1)
    for axis in reversed(range(kind.ndim)):
        for name, value in ("shape", shape[axis]), ("strides", build.mul(count, itemsize)):
            array = build.insert_value(array, value, [model.get_field_position(name), axis])
        count = build.mul(count, shape[axis])
    for name, value in ("nitems", count), ("itemsize", itemsize), ("data", data):
        array = build.insert_value(array, value, model.get_field_position(name))
    return array


class Packer:
    """Converts between values of the given Numba types and a flat list of scalars."""

    def __init__(self, context: Any, kinds: Sequence[Any]) -> None:
        self._context, self._kinds = context, kinds
        self.argument_types = [scalar for kind in kinds for scalar in self._scalar_types(kind)]

    def _scalar_types(self, kind: Any) -> list[Any]:
        if isinstance(kind, types.BaseTuple):
            return [scalar for member in kind for scalar in self._scalar_types(member)]
        if isinstance(kind, types.Array):
            if kind.layout != "C":
                raise TypeError(f"A kernel takes only C-contiguous arrays, not {kind}.")
            return [self._context.get_data_type(kind.dtype).as_pointer(), *[_WORD] * kind.ndim]
        return [self._context.get_value_type(kind)]

    def as_arguments(self, build: Any, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self._kinds, values, strict=True)
        return [scalar for kind, value in pairs for scalar in self._flatten(build, kind, value)]

    def _flatten(self, build: Any, kind: Any, value: Any) -> Iterator[Any]:
        if isinstance(kind, types.BaseTuple):
            for index, member in enumerate(kind):
                yield from self._flatten(build, member, build.extract_value(value, index))
        elif isinstance(kind, types.Array):
            yield array_field(self._context, build, kind, value, "data")
            shape = array_field(self._context, build, kind, value, "shape")
            yield from (build.extract_value(shape, axis) for axis in range(kind.ndim))
        else:
            yield value

    def from_arguments(self, build: Any, scalars: Sequence[Any]) -> list[Any]:
        remaining = iter(scalars)
        return [self._rebuild(build, kind, remaining) for kind in self._kinds]

    def _rebuild(self, build: Any, kind: Any, scalars: Iterator[Any]) -> Any:
        if isinstance(kind, types.BaseTuple):
            members = [self._rebuild(build, member, scalars) for member in kind]
            return self._context.make_tuple(build, kind, members)
        if isinstance(kind, types.Array):
            data, *shape = (next(scalars) for _ in range(1 + kind.ndim))
            return _array(self._context, build, kind, data, shape)
        return next(scalars)

    def assign_names(self, scalars: Any, names: Any) -> None:
        """Numba calls this to name the scalars, which only lengthens the code."""


class Unboxer(PythonAPI):
    """Reads tuples and arrays from their Python objects."""

    def _load(self, start: Any, offset: int, kind: Any) -> Any:
        address = self.builder.gep(start, [_WORD(offset)])
        return self.builder.load(self.builder.bitcast(address, kind.as_pointer()))

    def to_native_value(self, typ: Any, obj: Any) -> Any:
        context, build = self.context, self.builder
        if isinstance(typ, types.BaseTuple):
            items = [self._load(obj, _TUPLE_ITEMS + 8 * i, self.pyobj) for i in range(len(typ))]
            members = [self.to_native_value(*item).value for item in zip(typ, items, strict=True)]
            return NativeValue(context.make_tuple(build, typ, members))
        if isinstance(typ, types.Array):
            data = self._load(obj, _ARRAY_DATA, context.get_data_type(typ.dtype).as_pointer())
            sizes = self._load(obj, _ARRAY_SHAPE, self.pyobj)
            shape = [self._load(sizes, 8 * axis, _WORD) for axis in range(typ.ndim)]
            return NativeValue(_array(context, build, typ, data, shape))
        return super().to_native_value(typ, obj)
