"""The Numba type of SIMD vectors, and shorthand for the intrinsics that emit LLVM code."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

intrinsic: Any = extending.intrinsic  # untyped, because callers leave out the first parameter

FLOAT16 = np.dtype([("bits", np.uint16)])  # Numba lacks float16, so this record stands for it

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class Emitter:
    """Emits the instructions of one intrinsic call. Its arguments are referred to by position."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.build, self.values = context, builder, values
        self.types, self.result = signature.args, signature.return_type

    def number(self, argument: int, kind: Any = types.int64) -> Any:
        return self.context.cast(self.build, self.values[argument], self.types[argument], kind)

    def vector(self, argument: int, kind: Vector) -> Any:
        if isinstance(self.types[argument], Vector):
            return self.values[argument]
        return self.splat(self.number(argument, kind.element), kind.lanes)

    def splat(self, value: Any, lanes: int) -> Any:
        blank = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
        return self.shuffle(self.build.insert_element(blank, value, I32(0)), None, [0] * lanes)

    def shuffle(self, first: Any, second: Any, lanes: Any) -> Any:
        order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.build.shuffle_vector(first, second or first, order)

    def split(self, vector: Any, lanes: int) -> list[Any]:
        starts = range(0, vector.type.count, lanes)
        return [self.shuffle(vector, None, range(start, start + lanes)) for start in starts]

    def join(self, pieces: list[Any]) -> Any:
        while len(pieces) > 1:
            both = range(2 * pieces[0].type.count)
            pieces = [
                self.shuffle(pieces[i], pieces[i + 1], both) for i in range(0, len(pieces), 2)
            ]
        return pieces[0]

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.build.module, kind, name)
        return self.build.call(function, arguments)

    def math(self, name: str, *arguments: Any) -> Any:
        kind = arguments[0].type
        return self.call(f"llvm.{name}.{type_suffix(kind)}", kind, *arguments)

    def address(self, array: int, offset: Any, lanes: int = 0) -> Any:
        kind = self.types[array]
        element = I16 if _is_float16(kind) else self.context.get_data_type(kind.dtype)
        data = self.context.make_array(kind)(self.context, self.build, self.values[array]).data
        pointer = self.build.gep(self.build.bitcast(data, element.as_pointer()), [offset])
        target = ir.VectorType(element, lanes) if lanes else element
        return self.build.bitcast(pointer, target.as_pointer())

    def load(self, array: int, offset: Any, lanes: int, mask: Any = None) -> Any:
        pointer = self.address(array, offset, lanes)
        kind = pointer.type.pointee
        if mask is None:
            loaded = self.build.load(pointer, align=1)
        else:
            name = f"llvm.masked.load.{type_suffix(kind)}.p0"
            loaded = self.call(name, kind, pointer, I32(1), mask, ir.Constant(kind, None))
        return self._from_float16(loaded) if _is_float16(self.types[array]) else loaded

    def load_float64(self, array: int, offset: Any, lanes: int, mask: Any = None) -> Any:
        stored = loaded_type(self.types[array], lanes).element
        return self.convert(self.load(array, offset, lanes, mask), stored, types.float64)

    def first_lanes(self, count: Any, lanes: int) -> Any:
        numbers = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
        return self.build.icmp_signed("<", numbers, self.splat(self.build.trunc(count, I32), lanes))

    def whole_or_part(self, count: Any, lanes: int, emit: Callable[[Any], Any]) -> Any:
        """`emit(None)` if `count` fills the lanes, else `emit(mask)`. Masked access can be slow."""
        build, outcomes = self.build, []
        with build.if_else(build.icmp_signed(">=", count, I64(lanes))) as branches:
            for branch, is_part in zip(branches, (False, True), strict=True):
                with branch:
                    value = emit(self.first_lanes(count, lanes) if is_part else None)
                    outcomes.append((value, build.block))
        return None if value is None else self.phi(outcomes)

    def phi(self, outcomes: list[tuple[Any, Any]]) -> Any:
        """Of the (value, block) pairs, the value of the block from which control came."""
        phi = self.build.phi(outcomes[0][0].type)
        for outcome in outcomes:
            phi.add_incoming(*outcome)
        return phi

    def convert(self, vector: Any, source: Any, target: Any) -> Any:
        if source == target:
            return vector
        build = self.build
        if isinstance(source, types.Float) and isinstance(target, types.Float):
            cast = build.fpext if target.bitwidth > source.bitwidth else build.fptrunc
        elif isinstance(source, types.Float):
            cast = build.fptosi
        elif isinstance(target, types.Float):
            cast = build.sitofp if source.signed else build.uitofp
        else:
            cast = build.sext if target.bitwidth > source.bitwidth else build.trunc
        return cast(vector, ir.VectorType(self.context.get_value_type(target), vector.type.count))

    def _from_float16(self, stored: Any) -> Any:
        # Integer arithmetic, since LLVM's own conversion calls a library that Numba does not link.
        build, lanes = self.build, stored.type.count
        words, floats = ir.VectorType(I32, lanes), ir.VectorType(ir.FloatType(), lanes)
        bits = build.sext(stored, words)
        size = build.shl(build.and_(bits, words([0x7FFF] * lanes)), words([13] * lanes))
        finite = build.fmul(build.bitcast(size, floats), floats([2.0**112] * lanes))
        is_special = build.icmp_signed(">=", size, words([0x7C00 << 13] * lanes))
        special = build.or_(size, words([0x7F800000] * lanes))
        size = build.select(is_special, special, build.bitcast(finite, words))
        return build.bitcast(build.or_(size, build.and_(bits, words([-(1 << 31)] * lanes))), floats)


def type_suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _is_float16(array: Any) -> bool:
    return isinstance(array.dtype, types.Record)


def loaded_type(array: Any, lanes: int) -> Vector:
    """The type of a vector that is loaded from this array."""
    return Vector(types.float32 if _is_float16(array) else array.dtype, lanes)


def first_vector(*arguments: Any) -> Any:
    return next((argument for argument in arguments if isinstance(argument, Vector)), None)


def typed(result: Any, arguments: tuple[Any, ...], emit: Callable[[Emitter], Any]) -> Any:
    """What an intrinsic returns to Numba: its signature, and a function that emits its code."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = emit(Emitter(context, builder, signature, values))
        return context.get_dummy_value() if result is types.void else value

    return result(*arguments), generate
