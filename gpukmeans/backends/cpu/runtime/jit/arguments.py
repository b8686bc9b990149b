"""How arguments reach a kernel or a subroutine: as few scalars, read straight from Python objects.

Numba passes an array as seven or more scalars, and unpacks it by a call that may fail. An address
and a shape suffice for a C-contiguous one, and the dispatcher has already checked its type.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.pythonapi import NativeValue, PythonAPI

_WORD = ir.IntType(64)
# Offsets in bytes, which the C interfaces of NumPy and Python fix.
_ARRAY_FIELDS = {
    name: object.__basicsize__ + offset
    for name, offset in (("data", 0), ("shape", 16), ("strides", 24))
}
_TUPLE_ITEMS = tuple.__basicsize__


def _is_tuple(kind: Any) -> bool:
    return isinstance(kind, types.BaseTuple)


def _sizes(kind: Any) -> list[tuple[str, int]]:
    """The field and axis of each number that must be passed with an array's address."""
    fields = ("shape",) if kind.layout == "C" else ("shape", "strides")
    return [(field, axis) for field in fields for axis in range(kind.ndim)]


def array_of(context: Any, build: Any, kind: Any, data: Any, sizes: list[Any]) -> Any:
    """Numba's structure for an array. `sizes` are its shape, then any strides it cannot infer."""
    model = context.data_model_manager[kind]
    itemsize = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    array, count = model.get_value_type()(None), _WORD(1)
    for axis in reversed(range(kind.ndim)):
        stride = build.mul(count, itemsize) if kind.layout == "C" else sizes[kind.ndim + axis]
        for field, value in ("shape", sizes[axis]), ("strides", stride):
            array = build.insert_value(array, value, [model.get_field_position(field), axis])
        count = build.mul(count, sizes[axis])
    for field, value in ("nitems", count), ("itemsize", itemsize), ("data", data):
        array = build.insert_value(array, value, model.get_field_position(field))
    return array


class Packer:
    """Converts between values of the given Numba types and a flat list of scalars."""

    def __init__(self, context: Any, kinds: Sequence[Any]) -> None:
        self._context, self._kinds = context, kinds
        self.argument_types = [scalar for kind in kinds for scalar in self._scalar_types(kind)]

    def _scalar_types(self, kind: Any) -> list[Any]:
        if _is_tuple(kind):
            return [scalar for member in kind for scalar in self._scalar_types(member)]
        if isinstance(kind, types.Array):
            pointer = self._context.get_data_type(kind.dtype).as_pointer()
            return [pointer, *[_WORD] * len(_sizes(kind))]
        return [self._context.get_value_type(kind)]

    def as_arguments(self, build: Any, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self._kinds, values, strict=True)
        return [scalar for kind, value in pairs for scalar in self._flatten(build, kind, value)]

    def _flatten(self, build: Any, kind: Any, value: Any) -> Iterator[Any]:
        if _is_tuple(kind):
            for index, member in enumerate(kind):
                yield from self._flatten(build, member, build.extract_value(value, index))
        elif isinstance(kind, types.Array):
            position = self._context.data_model_manager[kind].get_field_position
            yield build.extract_value(value, position("data"))
            for field, axis in _sizes(kind):
                yield build.extract_value(value, [position(field), axis])
        else:
            yield value

    def from_arguments(self, build: Any, scalars: Sequence[Any]) -> list[Any]:
        remaining = iter(scalars)
        return [self._rebuild(build, kind, remaining) for kind in self._kinds]

    def _rebuild(self, build: Any, kind: Any, scalars: Iterator[Any]) -> Any:
        if _is_tuple(kind):
            members = [self._rebuild(build, member, scalars) for member in kind]
            return self._context.make_tuple(build, kind, members)
        if isinstance(kind, types.Array):
            data = next(scalars)
            return array_of(self._context, build, kind, data, [next(scalars) for _ in _sizes(kind)])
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
        if _is_tuple(typ):
            items = [self._load(obj, _TUPLE_ITEMS + 8 * i, self.pyobj) for i in range(len(typ))]
            members = [self.to_native_value(*item).value for item in zip(typ, items, strict=True)]
            return NativeValue(context.make_tuple(build, typ, members))
        if isinstance(typ, types.Array):
            pointer = context.get_data_type(typ.dtype).as_pointer()
            data = self._load(obj, _ARRAY_FIELDS["data"], pointer)
            sizes = [
                self._load(self._load(obj, _ARRAY_FIELDS[field], self.pyobj), 8 * axis, _WORD)
                for field, axis in _sizes(typ)
            ]
            return NativeValue(array_of(context, build, typ, data, sizes))
        return super().to_native_value(typ, obj)
