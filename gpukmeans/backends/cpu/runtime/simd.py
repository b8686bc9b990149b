"""Operations on SIMD vectors, for use inside kernels.

LLVM does not vectorize the kernels' loops reliably, so they are written on an explicit vector type.
A vector may be longer than a register, in which case LLVM splits it. Operators work lane by lane,
round as IEEE 754 says and are never fused. A number on either side is converted to the vector's
type. Arrays are addressed by flat offset, whatever their shape, and nothing checks their bounds.

Each operation here is a Numba intrinsic, so callers leave out its first parameter.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from gpukmeans.backends.cpu.runtime.emitter import (
    I8,
    I32,
    I64,
    Emitter,
    Vector,
    first_vector,
    intrinsic,
    loaded_type,
    type_suffix,
    typed,
)
from gpukmeans.backends.cpu.runtime.features import F64_LANES

_with_literals = intrinsic(prefer_literal=True)


# Operators.


def _define(symbols: tuple[Any, ...], on_floats: str, on_integers: str, test: str = "") -> None:
    """Define operators on vectors by the names of IR builder methods. `test` is a comparison."""

    class Template(AbstractTemplate):
        def generic(self, arguments: Any, keywords: Any) -> Any:
            kind = first_vector(*arguments)
            if kind is None or any(isinstance(a, Vector) and a != kind for a in arguments):
                return None
            return (Vector(types.boolean, kind.lanes) if test else kind)(*arguments)

    def generate(*call: Any) -> Any:
        e = Emitter(*call)
        kind = first_vector(*e.types)
        emit = getattr(e.build, on_floats if isinstance(kind.element, types.Float) else on_integers)
        operands = e.vector(0, kind), e.vector(1, kind)
        return emit(test, *operands) if test else emit(*operands)

    for symbol in symbols:
        infer_global(symbol)(type("Operator", (Template,), {}))
        for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(symbol, *operands)(generate)


_define((operator.add, operator.iadd), "fadd", "add")
_define((operator.sub, operator.isub), "fsub", "sub")
_define((operator.mul, operator.imul), "fmul", "mul")
_define((operator.truediv,), "fdiv", "sdiv")
_define((operator.and_,), "and_", "and_")
_define((operator.or_,), "or_", "or_")
_define((operator.rshift,), "ashr", "ashr")
for _symbol, _test in {"lt": "<", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define((getattr(operator, _symbol),), "fcmp_ordered", "icmp_signed", _test)


@extending.type_callable(operator.invert)
def _type_of_not(_: Any) -> Any:
    return lambda mask: mask if isinstance(mask, Vector) and mask.element == types.boolean else None


@lower_builtin(operator.invert, Vector)
def _not(context: Any, build: Any, signature: Any, values: Any) -> Any:
    e = Emitter(context, build, signature, values)
    return build.xor(values[0], e.splat(cgutils.true_bit, e.result.lanes))


def _extreme(e: Emitter, test: str, a: Any, b: Any) -> Any:
    compare = e.build.icmp_signed if a.type.element == I32 else e.build.fcmp_ordered
    return e.build.select(compare(test, a, b), a, b)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    return typed(a, (a, b), lambda e: _extreme(e, "<", e.values[0], e.vector(1, a)))


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return typed(a, (a, b), lambda e: _extreme(e, ">", e.values[0], e.vector(1, a)))


@intrinsic
def select(_: Any, mask: Any, yes: Any, no: Any) -> Any:
    kind = first_vector(yes, no)

    def emit(e: Emitter) -> Any:
        return e.build.select(e.values[0], e.vector(1, kind), e.vector(2, kind))

    return typed(kind, (mask, yes, no), emit)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c, fused if the host can."""
    return typed(a, (a, b, c), lambda e: e.math("fmuladd", *(e.vector(i, a) for i in range(3))))


@intrinsic
def add_square(_: Any, total: Any, value: Any) -> Any:
    """total + value². It is fused in float32 only, since exact distances must round twice."""

    def emit(e: Emitter) -> Any:
        so_far, term = e.values
        if total.element == types.float32:
            return e.math("fmuladd", term, term, so_far)
        return e.build.fadd(so_far, e.build.fmul(term, term))

    return typed(total, (total, value), emit)


def _unary(name: str) -> Any:
    return intrinsic(lambda _, a: typed(a, (a,), lambda e: e.math(name, e.values[0])))


sqrt, absolute = _unary("sqrt"), _unary("fabs")


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    kind = Vector(dtype.dtype, vector.lanes)
    return typed(
        kind, (vector, dtype), lambda e: e.convert(e.values[0], vector.element, kind.element)
    )


# Across lanes.


def _reduction(combine: Callable[[Emitter, Any, Any], Any]) -> Any:
    """An intrinsic that folds the lanes of a vector into one number, pairwise."""

    def emit(e: Emitter) -> Any:
        vector = e.values[0]
        while vector.type.count > 1:
            vector = combine(e, *e.split(vector, vector.type.count // 2))
        return e.build.extract_element(vector, I32(0))

    return intrinsic(lambda _, vector: typed(vector.element, (vector,), emit))


reduce_min = _reduction(lambda e, a, b: _extreme(e, "<", a, b))
reduce_max = _reduction(lambda e, a, b: _extreme(e, ">", a, b))
reduce_sum = _reduction(
    lambda e, a, b: (e.build.add if a.type.element == I32 else e.build.fadd)(a, b)
)


@intrinsic
def bitmask(_: Any, mask: Any) -> Any:
    """Lane i of a mask as bit i of an integer."""

    def emit(e: Emitter) -> Any:
        return e.build.zext(e.build.bitcast(e.values[0], ir.IntType(mask.lanes)), I64)

    return typed(types.int64, (mask,), emit)


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The index of the lowest set bit of a nonzero integer."""
    return typed(types.int64, (word,), lambda e: e.build.cttz(e.number(0), cgutils.true_bit))


@_with_literals
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """A vector with `value` in every lane."""
    kind = Vector(types.unliteral(value), lanes.literal_value)
    return typed(kind, (value, lanes), lambda e: e.vector(0, kind))


@_with_literals
def iota(_: Any, first: Any, lanes: Any) -> Any:
    """first, first + 1, and so on, in the integer type of `first`."""
    kind = Vector(types.unliteral(first), lanes.literal_value)

    def emit(e: Emitter) -> Any:
        start = e.vector(0, kind)
        return e.build.add(start, start.type(list(range(kind.lanes))))

    return typed(kind, (first, lanes), emit)


@intrinsic
def full_like(_: Any, model: Any, value: Any) -> Any:
    """A vector of `model`'s type with `value` in every lane."""
    return typed(model, (model, value), lambda e: e.vector(1, model))


@intrinsic
def full_int32(_: Any, model: Any, value: Any) -> Any:
    """An int32 vector of `model`'s lanes with `value` in each."""
    kind = Vector(types.int32, model.lanes)
    return typed(kind, (model, value), lambda e: e.vector(1, kind))


# Memory.


@_with_literals
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    kind = loaded_type(array, lanes.literal_value)
    return typed(kind, (array, offset, lanes), lambda e: e.load(0, e.number(1), kind.lanes))


@intrinsic
def load_like(_: Any, array: Any, offset: Any, model: Any) -> Any:
    """`load`, of as many lanes as `model` has."""
    kind = loaded_type(array, model.lanes)
    return typed(kind, (array, offset, model), lambda e: e.load(0, e.number(1), kind.lanes))


@_with_literals
def load_part(_: Any, array: Any, offset: Any, count: Any, lanes: Any) -> Any:
    """`load`, with zeros in the lanes from `count` on, whose memory is not touched."""
    kind = loaded_type(array, lanes.literal_value)

    def emit(e: Emitter) -> Any:
        start = e.number(1)
        return e.whole_or_part(e.number(2), kind.lanes, lambda m: e.load(0, start, kind.lanes, m))

    return typed(kind, (array, offset, count, lanes), emit)


def _store(e: Emitter, mask: Any = None) -> None:
    pointer, vector = e.address(0, e.number(1), e.types[2].lanes), e.values[2]
    pointer = e.build.bitcast(pointer, vector.type.as_pointer())
    if mask is None:
        e.build.store(vector, pointer, align=1)
    else:
        name = f"llvm.masked.store.{type_suffix(vector.type)}.p0"
        e.call(name, ir.VoidType(), vector, pointer, I32(1), mask)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector's bytes, whatever the array's dtype."""
    return typed(types.void, (array, offset, vector), _store)


@intrinsic
def store_part(_: Any, array: Any, offset: Any, vector: Any, count: Any) -> Any:
    """`store` only the first `count` lanes."""

    def emit(e: Emitter) -> Any:
        return e.whole_or_part(e.number(3), vector.lanes, lambda mask: _store(e, mask))

    return typed(types.void, (array, offset, vector, count), emit)


@intrinsic
def read(_: Any, array: Any, offset: Any) -> Any:
    """One element, without the test for a negative index that `array[offset]` costs."""
    kind = loaded_type(array, 1).element
    return typed(
        kind, (array, offset), lambda e: e.build.extract_element(e.load(0, e.number(1), 1), I32(0))
    )


@intrinsic
def write(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(e: Emitter) -> Any:
        e.build.store(e.number(2, array.dtype), e.address(0, e.number(1)))

    return typed(types.void, (array, offset, value), emit)


@intrinsic
def compress_store(_: Any, array: Any, end: Any, vector: Any, mask: Any) -> Any:
    """Write the lanes that `mask` marks from offset `end` on, and return the new end.

    It has no branch to mispredict, and may write to as many elements as the vector has lanes.
    """

    def emit(e: Emitter) -> Any:
        build, lanes, position = e.build, F64_LANES * 64 // vector.element.bitwidth, e.number(1)
        for piece, marks in zip(
            e.split(e.values[2], lanes), e.split(e.values[3], lanes), strict=True
        ):
            name = f"llvm.experimental.vector.compress.{type_suffix(piece.type)}"
            packed = e.call(name, piece.type, piece, marks, ir.Constant(piece.type, ir.Undefined))
            build.store(packed, e.address(0, position, lanes), align=1)
            marked = build.zext(build.bitcast(marks, ir.IntType(lanes)), I64)
            position = build.add(position, build.ctpop(marked))
        return position

    return typed(types.int64, (array, end, vector, mask), emit)


@intrinsic
def gather(_: Any, array: Any, offset: Any, positions: Any) -> Any:
    """The vector of array[offset + positions[i]]."""
    kind = Vector(array.dtype, positions.lanes)

    def emit(e: Emitter) -> Any:
        build, start = e.build, e.address(0, e.number(1))
        vector = ir.Constant(e.context.get_value_type(kind), ir.Undefined)
        for lane in map(I32, range(kind.lanes)):
            position = build.zext(build.extract_element(e.values[2], lane), I64)
            vector = build.insert_element(vector, build.load(build.gep(start, [position])), lane)
        return vector

    return typed(kind, (array, offset, positions), emit)


@intrinsic
def prefetch(_: Any, array: Any, byte: Any) -> Any:
    def emit(e: Emitter) -> Any:
        start = e.build.bitcast(e.address(0, I64(0)), I8.as_pointer())
        pointer = e.build.gep(start, [e.number(1)])
        e.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    return typed(types.void, (array, byte), emit)


# Transposition. A *square* is a vector that holds F64_LANES × F64_LANES float64 values, with each
# of its rows in one register.

SQUARE = Vector(types.float64, F64_LANES * F64_LANES)


def emit_square(e: Emitter) -> Any:
    """The code of `load_square`."""
    build, matrix = e.build, e.types[0]
    shape = e.context.make_array(matrix)(e.context, build, e.values[0]).shape
    width, starts = build.extract_value(shape, matrix.ndim - 1), []
    for lane in range(F64_LANES):
        row = build.load(e.address(1, build.add(e.number(2), I64(lane))))
        starts.append(build.add(build.mul(row, width), e.number(3)))

    def rows(mask: Any) -> Any:
        return e.join([e.load_float64(0, start, F64_LANES, mask) for start in starts])

    return e.whole_or_part(build.sub(width, e.number(3)), F64_LANES, rows)


@intrinsic
def load_square(_: Any, matrix: Any, ids: Any, at: Any, column: Any) -> Any:
    """The square of the rows ids[at : at + F64_LANES] from `column` on, padded with zeros."""
    return typed(SQUARE, (matrix, ids, at, column), emit_square)


@intrinsic
def repeat_lanes(_: Any, vector: Any) -> Any:
    """A square whose row i is all vector[i]."""
    lanes = [lane // F64_LANES for lane in range(SQUARE.lanes)]
    return typed(SQUARE, (vector,), lambda e: e.shuffle(e.values[0], None, lanes))


@intrinsic
def repeat_vector(_: Any, vector: Any) -> Any:
    """A square whose every row is the vector."""
    lanes = [lane % F64_LANES for lane in range(SQUARE.lanes)]
    return typed(SQUARE, (vector,), lambda e: e.shuffle(e.values[0], None, lanes))


@intrinsic
def load_words(_: Any, words: Any, ids: Any, at: Any, stride: Any, first: Any) -> Any:
    """Two int32 squares side by side: F64_LANES words from `first` on, of F32_LANES listed rows."""

    def emit(e: Emitter) -> Any:
        build, rows = e.build, []
        for lane in range(2 * F64_LANES):
            row = build.load(e.address(1, build.add(e.number(2), I64(lane))))
            start = build.add(build.mul(build.sext(row, I64), e.number(3)), e.number(4))
            rows.append(e.load(0, start, F64_LANES))
        return e.join([row for i in range(F64_LANES) for row in rows[i::F64_LANES]])

    return typed(Vector(types.int32, 2 * SQUARE.lanes), (words, ids, at, stride, first), emit)


def _columns(e: Emitter, squares: Any) -> list[Any]:
    """Transpose in registers, by rounds of shuffles that swap ever larger blocks."""
    lanes = squares.type.count // F64_LANES
    rows, step = e.split(squares, lanes), 1
    while step < F64_LANES:
        low = [i - step + lanes if i & step else i for i in range(lanes)]
        high = [i + lanes if i & step else i + step for i in range(lanes)]
        for i in (i for i in range(F64_LANES) if not i & step):
            pair = rows[i], rows[i + step]
            rows[i], rows[i + step] = e.shuffle(*pair, low), e.shuffle(*pair, high)
        step *= 2
    return rows


@intrinsic
def add_columns(_: Any, total: Any, square: Any) -> Any:
    """Add a square's columns to `total`, one after another."""

    def emit(e: Emitter) -> Any:
        so_far = e.values[0]
        for column in _columns(e, e.values[1]):
            so_far = e.build.fadd(so_far, column)
        return so_far

    return typed(total, (total, square), emit)


@intrinsic
def store_columns(_: Any, array: Any, offset: Any, stride: Any, square: Any) -> Any:
    """Write a square's columns, `stride` apart."""

    def emit(e: Emitter) -> Any:
        for index, column in enumerate(_columns(e, e.values[3])):
            start = e.build.add(e.number(1), e.build.mul(e.number(2), I64(index)))
            e.build.store(column, e.address(0, start, column.type.count), align=1)

    return typed(types.void, (array, offset, stride, square), emit)


# The same bits as another type.


def _reinterpreted(element: Any) -> Any:
    def reinterpret(_: Any, vector: Any) -> Any:
        kind = Vector(element, vector.lanes * vector.element.bitwidth // element.bitwidth)
        return typed(
            kind, (vector,), lambda e: e.build.bitcast(e.values[0], e.context.get_value_type(kind))
        )

    return intrinsic(reinterpret)


as_float32, as_int32 = _reinterpreted(types.float32), _reinterpreted(types.int32)
