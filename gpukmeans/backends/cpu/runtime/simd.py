"""SIMD vectors as a Numba type. Every LLVM intrinsic of the CPU backend is here.

A vector may be wider than a register; LLVM splits it. Operators work lane by lane, round as IEEE
754 says and are never fused, and a number on either side is converted to the vector's type. Arrays
are addressed by flat offset, whatever their shape, and nothing checks their bounds.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from gpukmeans.backends.cpu.runtime.features import BYTE_PRODUCTS, F64_LANES

intrinsic: Any = extending.intrinsic  # callers do not pass the first parameter, so it stays untyped

FLOAT16 = np.dtype([("half", np.uint16)])  # how float16, which Numba lacks, is passed to kernels

_I8, _I16, _I32, _I64 = (ir.IntType(bitmask) for bitmask in (8, 16, 32, 64))


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class _Emitter:
    """The arguments of one intrinsic call, and shorthand for emitting its instructions."""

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
        return self.shuffle(self.build.insert_element(blank, value, _I32(0)), None, [0] * lanes)

    def shuffle(self, first: Any, second: Any, lanes: Any) -> Any:
        order = ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))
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
        return self.build.call(
            cgutils.get_or_insert_function(self.build.module, kind, name), arguments
        )

    def math(self, name: str, *arguments: Any) -> Any:
        return self.call(f"llvm.{name}.{_suffix(arguments[0].type)}", arguments[0].type, *arguments)

    def address(self, array: int, offset: Any, lanes: int = 0) -> Any:
        kind = self.types[array]
        element = _I16 if _is_half(kind) else self.context.get_data_type(kind.dtype)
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
            name = f"llvm.masked.load.{_suffix(kind)}.p0"
            loaded = self.call(name, kind, pointer, _I32(1), mask, ir.Constant(kind, None))
        return self._from_half(loaded) if _is_half(self.types[array]) else loaded

    def first_lanes(self, count: Any, lanes: int) -> Any:
        numbers = ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
        return self.build.icmp_signed(
            "<", numbers, self.splat(self.build.trunc(count, _I32), lanes)
        )

    def whole_or_part(self, count: Any, lanes: int, emit: Callable[[Any], Any]) -> Any:
        """`emit(None)` if `count` fills the lanes, else `emit(mask)`: masks can be slow."""
        build, outcomes = self.build, []
        with build.if_else(build.icmp_signed(">=", count, _I64(lanes))) as branches:
            for branch, is_part in zip(branches, (False, True), strict=True):
                with branch:
                    value = emit(self.first_lanes(count, lanes) if is_part else None)
                    outcomes.append((value, build.block))
        if value is None:
            return None
        merged = build.phi(value.type)
        for outcome in outcomes:
            merged.add_incoming(*outcome)
        return merged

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

    def _from_half(self, halves: Any) -> Any:
        # Integer arithmetic, since LLVM's own conversion calls a library that Numba does not link.
        build, lanes = self.build, halves.type.count
        words, singles = ir.VectorType(_I32, lanes), ir.VectorType(ir.FloatType(), lanes)
        bits = build.sext(halves, words)
        size = build.shl(build.and_(bits, words([0x7FFF] * lanes)), words([13] * lanes))
        finite = build.fmul(build.bitcast(size, singles), singles([2.0**112] * lanes))
        is_special = build.icmp_signed(">=", size, words([0x7C00 << 13] * lanes))
        special = build.or_(size, words([0x7F800000] * lanes))
        size = build.select(is_special, special, build.bitcast(finite, words))
        return build.bitcast(
            build.or_(size, build.and_(bits, words([-(1 << 31)] * lanes))), singles
        )


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _is_half(array: Any) -> bool:
    return isinstance(array.dtype, types.Record)


def _loaded(array: Any, lanes: int) -> Vector:
    return Vector(types.float32 if _is_half(array) else array.dtype, lanes)


def _first_vector(*arguments: Any) -> Any:
    return next((argument for argument in arguments if isinstance(argument, Vector)), None)


def _typed(result: Any, arguments: tuple[Any, ...], emit: Callable[[_Emitter], Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = emit(_Emitter(context, builder, signature, values))
        return context.get_dummy_value() if result is types.void else value

    return result(*arguments), generate


_with_literals = intrinsic(prefer_literal=True)


# Operators.


def _define(symbols: tuple[Any, ...], on_floats: str, on_integers: str, test: str = "") -> None:
    class Template(AbstractTemplate):
        def generic(self, arguments: Any, keywords: Any) -> Any:
            kind = _first_vector(*arguments)
            if kind is None or any(isinstance(a, Vector) and a != kind for a in arguments):
                return None
            return (Vector(types.boolean, kind.lanes) if test else kind)(*arguments)

    def generate(*call: Any) -> Any:
        e = _Emitter(*call)
        kind = _first_vector(*e.types)
        emit = getattr(e.build, on_floats if isinstance(kind.element, types.Float) else on_integers)
        return emit(*filter(None, [test]), e.vector(0, kind), e.vector(1, kind))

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


def _extreme(e: _Emitter, test: str, a: Any, b: Any) -> Any:
    compare = e.build.icmp_signed if a.type.element == _I32 else e.build.fcmp_ordered
    return e.build.select(compare(test, a, b), a, b)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    return _typed(a, (a, b), lambda e: _extreme(e, "<", e.values[0], e.vector(1, a)))


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return _typed(a, (a, b), lambda e: _extreme(e, ">", e.values[0], e.vector(1, a)))


@intrinsic
def select(_: Any, mask: Any, yes: Any, no: Any) -> Any:
    kind = _first_vector(yes, no)
    return _typed(
        kind,
        (mask, yes, no),
        lambda e: e.build.select(e.values[0], e.vector(1, kind), e.vector(2, kind)),
    )


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c, fused if the host can."""
    return _typed(a, (a, b, c), lambda e: e.math("fmuladd", *(e.vector(i, a) for i in range(3))))


@intrinsic
def add_square(_: Any, total: Any, value: Any) -> Any:
    """total + value²: fused in float32, which screens use; never in float64, which is exact."""

    def emit(e: _Emitter) -> Any:
        so_far, term = e.values
        if total.element == types.float32:
            return e.math("fmuladd", term, term, so_far)
        return e.build.fadd(so_far, e.build.fmul(term, term))

    return _typed(total, (total, value), emit)


def _unary(name: str) -> Any:
    return intrinsic(lambda _, a: _typed(a, (a,), lambda e: e.math(name, e.values[0])))


sqrt, absolute = _unary("sqrt"), _unary("fabs")


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    kind = Vector(dtype.dtype, vector.lanes)
    return _typed(
        kind, (vector, dtype), lambda e: e.convert(e.values[0], vector.element, kind.element)
    )


# Across lanes.


def _reduction(combine: Callable[[_Emitter, Any, Any], Any]) -> Any:
    def emit(e: _Emitter) -> Any:
        vector = e.values[0]
        while vector.type.count > 1:
            vector = combine(e, *e.split(vector, vector.type.count // 2))
        return e.build.extract_element(vector, _I32(0))

    return intrinsic(lambda _, vector: _typed(vector.element, (vector,), emit))


reduce_min = _reduction(lambda e, a, b: _extreme(e, "<", a, b))
reduce_max = _reduction(lambda e, a, b: _extreme(e, ">", a, b))
reduce_sum = _reduction(
    lambda e, a, b: (e.build.add if a.type.element == _I32 else e.build.fadd)(a, b)
)


@intrinsic
def bitmask(_: Any, mask: Any) -> Any:
    """Lane i of a mask as bit i of an integer."""

    def emit(e: _Emitter) -> Any:
        return e.build.zext(e.build.bitcast(e.values[0], ir.IntType(mask.lanes)), _I64)

    return _typed(types.int64, (mask,), emit)


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    return _typed(types.int64, (word,), lambda e: e.build.cttz(e.number(0), cgutils.true_bit))


@_with_literals
def splat(_: Any, value: Any, lanes: Any) -> Any:
    kind = Vector(types.unliteral(value), lanes.literal_value)
    return _typed(kind, (value, lanes), lambda e: e.vector(0, kind))


@_with_literals
def iota(_: Any, first: Any, lanes: Any) -> Any:
    """first, first + 1, and so on, in the integer type of `first`."""
    kind = Vector(types.unliteral(first), lanes.literal_value)

    def emit(e: _Emitter) -> Any:
        start = e.vector(0, kind)
        return e.build.add(start, start.type(list(range(kind.lanes))))

    return _typed(kind, (first, lanes), emit)


@intrinsic
def logical_not(_: Any, mask: Any) -> Any:
    return _typed(
        mask, (mask,), lambda e: e.build.xor(e.values[0], e.splat(cgutils.true_bit, mask.lanes))
    )


@intrinsic
def full_like(_: Any, model: Any, value: Any) -> Any:
    """A vector of `model`'s type with `value` in every lane."""
    return _typed(model, (model, value), lambda e: e.vector(1, model))


@intrinsic
def indices(_: Any, model: Any, value: Any) -> Any:
    """An int32 vector of `model`'s lanes with `value` in each."""
    kind = Vector(types.int32, model.lanes)
    return _typed(kind, (model, value), lambda e: e.vector(1, kind))


# Memory.


@_with_literals
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    kind = _loaded(array, lanes.literal_value)
    return _typed(kind, (array, offset, lanes), lambda e: e.load(0, e.number(1), kind.lanes))


@intrinsic
def load_like(_: Any, array: Any, offset: Any, model: Any) -> Any:
    """`load`, of as many lanes as `model` has."""
    kind = _loaded(array, model.lanes)
    return _typed(kind, (array, offset, model), lambda e: e.load(0, e.number(1), kind.lanes))


@_with_literals
def load_part(_: Any, array: Any, offset: Any, count: Any, lanes: Any) -> Any:
    """`load`, with zeros in the lanes from `count` on, whose memory is not touched."""
    kind = _loaded(array, lanes.literal_value)

    def emit(e: _Emitter) -> Any:
        start = e.number(1)
        return e.whole_or_part(e.number(2), kind.lanes, lambda m: e.load(0, start, kind.lanes, m))

    return _typed(kind, (array, offset, count, lanes), emit)


def _store(e: _Emitter, mask: Any = None) -> None:
    pointer, vector = e.address(0, e.number(1), e.types[2].lanes), e.values[2]
    pointer = e.build.bitcast(pointer, vector.type.as_pointer())
    if mask is None:
        e.build.store(vector, pointer, align=1)
    else:
        name = f"llvm.masked.store.{_suffix(vector.type)}.p0"
        e.call(name, ir.VoidType(), vector, pointer, _I32(1), mask)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector's bytes, whatever the array's dtype."""
    return _typed(types.void, (array, offset, vector), _store)


@intrinsic
def store_part(_: Any, array: Any, offset: Any, vector: Any, count: Any) -> Any:
    def emit(e: _Emitter) -> Any:
        return e.whole_or_part(e.number(3), vector.lanes, lambda mask: _store(e, mask))

    return _typed(types.void, (array, offset, vector, count), emit)


@intrinsic
def read(_: Any, array: Any, offset: Any) -> Any:
    """One element, without the test for a negative index that `array[offset]` costs."""
    kind = _loaded(array, 1).element
    return _typed(
        kind, (array, offset), lambda e: e.build.extract_element(e.load(0, e.number(1), 1), _I32(0))
    )


@intrinsic
def write(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(e: _Emitter) -> Any:
        e.build.store(e.number(2, array.dtype), e.address(0, e.number(1)))

    return _typed(types.void, (array, offset, value), emit)


@intrinsic
def compress_store(_: Any, array: Any, end: Any, vector: Any, mask: Any) -> Any:
    """Write the lanes that `mask` marks from offset `end` on, and return the new end.

    It has no branch to mispredict, and may write to as many elements as the vector has lanes.
    """

    def emit(e: _Emitter) -> Any:
        build, lanes, position = e.build, F64_LANES * 64 // vector.element.bitwidth, e.number(1)
        for piece, marks in zip(
            e.split(e.values[2], lanes), e.split(e.values[3], lanes), strict=True
        ):
            name = f"llvm.experimental.vector.compress.{_suffix(piece.type)}"
            packed = e.call(name, piece.type, piece, marks, ir.Constant(piece.type, ir.Undefined))
            build.store(packed, e.address(0, position, lanes), align=1)
            marked = build.zext(build.bitcast(marks, ir.IntType(lanes)), _I64)
            position = build.add(position, build.ctpop(marked))
        return position

    return _typed(types.int64, (array, end, vector, mask), emit)


@intrinsic
def gather(_: Any, array: Any, offset: Any, positions: Any) -> Any:
    kind = Vector(array.dtype, positions.lanes)

    def emit(e: _Emitter) -> Any:
        build, start = e.build, e.address(0, e.number(1))
        vector = ir.Constant(e.context.get_value_type(kind), ir.Undefined)
        for lane in map(_I32, range(kind.lanes)):
            position = build.zext(build.extract_element(e.values[2], lane), _I64)
            vector = build.insert_element(vector, build.load(build.gep(start, [position])), lane)
        return vector

    return _typed(kind, (array, offset, positions), emit)


@intrinsic
def prefetch(_: Any, array: Any, byte: Any) -> Any:
    def emit(e: _Emitter) -> Any:
        start = e.build.bitcast(e.address(0, _I64(0)), _I8.as_pointer())
        pointer = e.build.gep(start, [e.number(1)])
        e.call("llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))

    return _typed(types.void, (array, byte), emit)


# Threads. A *queue* is an int64 array that starts with these words:
NEXT, STOP = 0, 1  # its unclaimed tasks
LINK = 2  # the offset to the next thread's queue, in a ring
VICTIM = 3  # the offset to the queue that this thread is draining
ENTRY = 4  # zero asks the kernel to record its call: an address here, its arguments further on
_ARGUMENTS, RECORD_WORDS = 16, 768

_REPLAY = ir.FunctionType(ir.VoidType(), [_I64.as_pointer()])


def _word(build: Any, words: Any, offset: Any) -> Any:
    return build.gep(words, [_I64(offset) if isinstance(offset, int) else offset])


def _record_call(build: Any, queue: Any) -> None:
    """Save the arguments of the function being built, and an entry that calls it with them."""
    kernel, module = build.function, build.module
    results, arguments = kernel.args[:2], kernel.args[2:]  # Numba's calling convention
    assert _ARGUMENTS + len(arguments) <= RECORD_WORDS
    entry = ir.Function(module, _REPLAY, module.get_unique_name(f"replay.{kernel.name}"))
    entry.linkage = "internal"
    replay = ir.IRBuilder(entry.append_basic_block())
    passed = [replay.alloca(result.type.pointee) for result in results]
    for offset, argument in enumerate(arguments, _ARGUMENTS):
        pointer = argument.type.as_pointer()
        build.store(argument, build.bitcast(_word(build, queue, offset), pointer))
        passed.append(replay.load(replay.bitcast(_word(replay, entry.args[0], offset), pointer)))
    replay.call(kernel, passed, attrs=("noinline",))
    replay.ret_void()
    build.store(build.ptrtoint(entry, _I64), _word(build, queue, ENTRY))


class _Claims(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("Claims", types.int64)


register_model(_Claims)(models.OpaqueModel)


@intrinsic
def claimed(_: Any, queue: Any) -> Any:
    """Iterate over a queue's tasks, and then over those left in the other threads' queues."""

    def emit(e: _Emitter) -> Any:
        build, words = e.build, e.address(0, _I64(0))
        with build.if_then(cgutils.is_null(build, build.load(_word(build, words, ENTRY)))):
            _record_call(build, words)
        return build.bitcast(words, _I8.as_pointer())

    return _typed(_Claims(), (queue,), emit)


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _claim(context: Any, build: Any, signature: Any, values: Any, result: Any) -> None:
    own = build.bitcast(values[0], _I64.as_pointer())
    attempt, move_on, done = (build.append_basic_block() for _ in range(3))
    build.branch(attempt)
    build.position_at_end(attempt)
    victim = build.load(_word(build, own, VICTIM))
    queue = _word(build, own, victim)
    task = build.atomic_rmw("add", _word(build, queue, NEXT), _I64(1), "monotonic")
    found = build.icmp_signed("<", task, build.load(_word(build, queue, STOP)))
    build.cbranch(found, done, move_on)
    build.position_at_end(move_on)
    following = build.add(victim, build.load(_word(build, queue, LINK)))
    build.store(following, _word(build, own, VICTIM))
    build.cbranch(cgutils.is_null(build, following), done, attempt)
    build.position_at_end(done)
    result.set_valid(found)
    result.yield_(task)


@intrinsic
def address_of(_: Any, array: Any, offset: Any) -> Any:
    return _typed(
        types.int64, (array, offset), lambda e: e.build.ptrtoint(e.address(0, e.number(1)), _I64)
    )


@intrinsic
def replay(_: Any, address: Any) -> Any:
    """Make the call that is recorded in the queue at this address."""

    def emit(e: _Emitter) -> None:
        queue = e.build.inttoptr(e.number(0), _I64.as_pointer())
        entry = e.build.load(_word(e.build, queue, ENTRY))
        e.build.call(e.build.inttoptr(entry, _REPLAY.as_pointer()), [queue])

    return _typed(types.void, (address,), emit)


@intrinsic
def atomic_load(_: Any, array: Any, offset: Any) -> Any:
    """Read an int64 that other threads `compare_and_swap`, and see all that they wrote before."""
    return _typed(
        types.int64,
        (array, offset),
        lambda e: e.build.load_atomic(e.address(0, e.number(1)), "acquire", 8),
    )


@intrinsic
def compare_and_swap(_: Any, array: Any, offset: Any, old: Any, new: Any) -> Any:
    """Atomically replace an int64 if it is `old`. Returns whether it was."""

    def emit(e: _Emitter) -> Any:
        pair = e.build.cmpxchg(e.address(0, e.number(1)), e.number(2), e.number(3), "seq_cst")
        return e.build.extract_value(pair, 1)

    return _typed(types.boolean, (array, offset, old, new), emit)


@intrinsic
def yield_cpu(_: Any) -> Any:
    """Let any other thread that is ready have this core."""
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    return _typed(types.void, (), lambda e: e.call(name, _I32))


# Squares: F64_LANES × F64_LANES float64 values in one vector, a register to each row.

_SQUARE = Vector(types.float64, F64_LANES * F64_LANES)


@intrinsic
def load_square(_: Any, matrix: Any, ids: Any, at: Any, column: Any) -> Any:
    """From `column` on, the rows ids[at : at + F64_LANES] of a matrix, with zeros past its width."""

    def emit(e: _Emitter) -> Any:
        build, element = e.build, _loaded(matrix, 1).element
        shape = e.context.make_array(matrix)(e.context, build, e.values[0]).shape
        width, starts = build.extract_value(shape, matrix.ndim - 1), []
        for lane in range(F64_LANES):
            row = build.load(e.address(1, build.add(e.number(2), _I64(lane))))
            starts.append(build.add(build.mul(row, width), e.number(3)))

        def rows(mask: Any) -> Any:
            loaded = [e.load(0, start, F64_LANES, mask) for start in starts]
            return e.join([e.convert(row, element, types.float64) for row in loaded])

        return e.whole_or_part(build.sub(width, e.number(3)), F64_LANES, rows)

    return _typed(_SQUARE, (matrix, ids, at, column), emit)


@intrinsic
def spread(_: Any, vector: Any) -> Any:
    """A square whose row i is all vector[i]."""
    lanes = [lane // F64_LANES for lane in range(_SQUARE.lanes)]
    return _typed(_SQUARE, (vector,), lambda e: e.shuffle(e.values[0], None, lanes))


@intrinsic
def stacked(_: Any, vector: Any) -> Any:
    """A square whose every row is the vector."""
    lanes = [lane % F64_LANES for lane in range(_SQUARE.lanes)]
    return _typed(_SQUARE, (vector,), lambda e: e.shuffle(e.values[0], None, lanes))


@intrinsic
def load_words(_: Any, words: Any, ids: Any, at: Any, stride: Any, first: Any) -> Any:
    """Two int32 squares side by side: F64_LANES words from `first` on, of F32_LANES listed rows."""

    def emit(e: _Emitter) -> Any:
        build, rows = e.build, []
        for lane in range(2 * F64_LANES):
            row = build.load(e.address(1, build.add(e.number(2), _I64(lane))))
            start = build.add(build.mul(build.sext(row, _I64), e.number(3)), e.number(4))
            rows.append(e.load(0, start, F64_LANES))
        return e.join([row for i in range(F64_LANES) for row in rows[i::F64_LANES]])

    return _typed(Vector(types.int32, 2 * _SQUARE.lanes), (words, ids, at, stride, first), emit)


def _columns(e: _Emitter, squares: Any) -> list[Any]:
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

    def emit(e: _Emitter) -> Any:
        so_far = e.values[0]
        for column in _columns(e, e.values[1]):
            so_far = e.build.fadd(so_far, column)
        return so_far

    return _typed(total, (total, square), emit)


@intrinsic
def store_columns(_: Any, array: Any, offset: Any, stride: Any, square: Any) -> Any:
    """Write a square's columns, `stride` apart."""

    def emit(e: _Emitter) -> Any:
        for index, column in enumerate(_columns(e, e.values[3])):
            start = e.build.add(e.number(1), e.build.mul(e.number(2), _I64(index)))
            e.build.store(column, e.address(0, start, column.type.count), align=1)

    return _typed(types.void, (array, offset, stride, square), emit)


# Dot products. A *word* is 32 bits: one float32, two int16 or four bytes.


def _add_pair_products(e: _Emitter, total: Any, a: Any, b: Any) -> Any:
    lanes = total.type.count
    if BYTE_PRODUCTS == "vnni":
        return e.call(f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", total.type, total, a, b)
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    shorts = (e.build.bitcast(words, ir.VectorType(_I16, 2 * lanes)) for words in (a, b))
    return e.build.add(total, e.call(f"llvm.x86.{name}", total.type, *shorts))


@intrinsic
def add_pair_products(_: Any, total: Any, a: Any, b: Any) -> Any:
    """Add to each int32 lane the two products of the int16 in the words of `a` and `b`."""

    def emit(e: _Emitter) -> Any:
        pieces = (e.split(e.vector(i, total), 2 * F64_LANES) for i in range(3))
        return e.join([_add_pair_products(e, *piece) for piece in zip(*pieces, strict=True)])

    return _typed(total, (total, a, b), emit)


def _add_byte_products(e: _Emitter, total: Any, centers: Any, row: Any) -> Any:
    """Add to each int32 lane the four products of a centre's bytes and the row's signed ones."""
    lanes = total.type.count
    if BYTE_PRODUCTS == "vnni":
        return e.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, total, centers, row)
    operands = [e.build.bitcast(words, ir.VectorType(_I8, 4 * lanes)) for words in (centers, row)]
    if BYTE_PRODUCTS == "dotprod":
        return e.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)
    multiply, widen = {
        8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    }[lanes]
    pairs = e.call(f"llvm.x86.{multiply}", ir.VectorType(_I16, 2 * lanes), *operands)
    ones = pairs.type([1] * 2 * lanes)
    return e.build.add(total, e.call(f"llvm.x86.{widen}", total.type, pairs, ones))


def dot_tile(rows: int, lanes: int, of_bytes: bool, halves: int = 2) -> Any:
    """An intrinsic for the dot products of `rows` rows with a panel of 2 × `lanes` centres.

    It takes (row words, their starts, panel words, the panel's start, words a row, out). The panel
    is (words, 2 × lanes) and `out` is (rows, 2 × lanes). All sums stay in registers. With one of
    the `halves`, the second half of each row of `out` is left as it is.
    """
    kind = ir.VectorType(_I32 if of_bytes else ir.FloatType(), lanes)

    def emit(e: _Emitter) -> None:
        build = e.build
        starts = [build.load(e.address(1, _I64(row))) for row in range(rows)]
        sums = [cgutils.alloca_once_value(build, kind(None)) for _ in range(halves * rows)]
        with cgutils.for_range(build, e.number(4)) as loop:
            at = build.add(e.number(3), build.mul(loop.index, _I64(2 * lanes)))
            panel = [build.bitcast(half, kind) for half in e.split(e.load(2, at, 2 * lanes), lanes)]
            for row, start in enumerate(starts):
                word = build.load(e.address(0, build.add(start, loop.index)))
                words = e.splat(build.bitcast(word, kind.element), lanes)
                for total, centers in zip(sums[halves * row :], panel[:halves], strict=False):
                    if of_bytes:
                        added = _add_byte_products(e, build.load(total), centers, words)
                    else:
                        added = e.math("fmuladd", centers, words, build.load(total))
                    build.store(added, total)
        for index, total in enumerate(sums):
            target = e.address(5, _I64(index * 2 // halves * lanes))
            build.store(build.load(total), build.bitcast(target, kind.as_pointer()), align=1)

    @intrinsic
    def tile(_: Any, words: Any, starts: Any, panels: Any, start: Any, count: Any, out: Any) -> Any:
        return _typed(types.void, (words, starts, panels, start, count, out), emit)

    return tile


def _reinterpreted(element: Any) -> Any:
    def typed(_: Any, vector: Any) -> Any:
        kind = Vector(element, vector.lanes * vector.element.bitwidth // element.bitwidth)
        return _typed(
            kind, (vector,), lambda e: e.build.bitcast(e.values[0], e.context.get_value_type(kind))
        )

    return intrinsic(typed)


as_float32, as_int32 = _reinterpreted(types.float32), _reinterpreted(types.int32)  # the same bits
