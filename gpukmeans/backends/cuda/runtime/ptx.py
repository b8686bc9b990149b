"""The instructions that kernels need and Python lacks: barriers, loads, atomics and shuffles.

Those of the tensor cores are in `ptx_matrix`. An *example* is a number or a pointer that is passed
only for its type. All 32 lanes of a warp must reach a warp operation together.
"""

from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.intrinsics import (
    F32,
    F64,
    GLOBAL,
    I16,
    I32,
    SHARED,
    address_of,
    inline_ptx,
    number_type,
    statement,
)
from gpukmeans.backends.cuda.runtime.pointers import Pointer
from gpukmeans.backends.cuda.runtime.threads import WARP, lane

_ALL_LANES = 0xFFFFFFFF
_FOUR_FLOAT32 = types.UniTuple(types.float32, 4)

barrier = statement("bar.sync 0;")
warp_barrier = statement(f"bar.warp.sync {_ALL_LANES};")
fence = statement("membar.gl;")


# Memory.


@intrinsic
def read_as(_: Any, example: Any, pointer: Any, index: Any) -> Any:
    """pointer[index], of any real dtype, in the type of the `example`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element, stored = builder.gep(args[1], [args[2]], inbounds=True), pointer.dtype
        if stored == types.float16:
            value16 = builder.load(builder.bitcast(element, I16.as_pointer()))
            (value32,) = inline_ptx(builder, "cvt.f32.f16 $0, $1;", [F32], value16, pure=True)
            return context.cast(builder, value32, types.float32, number_type(example))
        return context.cast(builder, builder.load(element), stored, number_type(example))

    return number_type(example)(example, pointer, types.int64), generate


@intrinsic
def read_four(_: Any, pointer: Any, index: Any) -> Any:
    """Four numbers from an index that is a multiple of four, by 16-byte loads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(pointer.dtype), 4)
        start = builder.bitcast(builder.gep(args[0], [args[1]], inbounds=True), vector.as_pointer())
        four = builder.load(start, align=16)
        numbers = [builder.extract_element(four, I32(i)) for i in range(4)]
        return context.make_tuple(builder, signature.return_type, numbers)

    return types.UniTuple(pointer.dtype, 4)(pointer, types.int64), generate


def _atomic(instructions: dict[Any, str]) -> Any:
    """Make the intrinsic `operation(pointer, index, value)`, given an instruction for each dtype.

    An `atom` instruction returns the old value, and a `red` returns nothing.
    """

    @intrinsic
    def operation(_: Any, pointer: Any, index: Any, value: Any) -> Any:
        instruction = instructions[pointer.dtype]
        returns = instruction.startswith("atom")
        space = SHARED if ".shared." in instruction else GLOBAL

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = address_of(builder, args[0], args[1], space=space), args[2]
            if returns:
                text = f"{instruction} $0, [$1], $2;"
                return inline_ptx(builder, text, [args[2].type], *operands)[0]
            inline_ptx(builder, f"{instruction} [$0], $1;", [], *operands)
            return context.get_dummy_value()

        result = pointer.dtype if returns else types.void
        return result(pointer, types.int64, pointer.dtype), generate

    return operation


atomic_add = _atomic(
    {
        types.float64: "red.global.add.f64",
        types.float32: "red.global.add.f32",
        types.uint32: "atom.global.add.u32",
    }
)
atomic_max = _atomic({types.uint64: "red.global.max.u64", types.uint32: "red.global.max.u32"})
shared_add = _atomic({types.uint32: "atom.shared.add.u32"})
shared_or = _atomic({types.uint32: "red.shared.or.b32"})


@intrinsic
def read_volatile(_: Any, pointer: Any, index: Any) -> Any:
    """A float64 that another block of this launch has written."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text = "ld.volatile.global.f64 $0, [$1];"
        return inline_ptx(builder, text, [F64], address_of(builder, *args))[0]

    return types.float64(types.CPointer(types.float64), types.int64), generate


# Numbers.


@intrinsic
def cast_like(_: Any, example: Any, value: Any) -> Any:
    """`value` in the type of the `example`."""
    return number_type(example)(example, number_type(example)), lambda c, b, s, args: args[1]


def _reinterpretation(pairs: dict[Any, Any]) -> Any:
    @intrinsic
    def reinterpret(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(pairs[value]))

        return pairs[value](value), generate

    return reinterpret


bits_of = _reinterpretation({types.float32: types.uint32, types.float64: types.uint64})
float_of = _reinterpretation({types.uint32: types.float32})


@helper
def atomic_max_float(pointer: Pointer, index: int, value: Any) -> None:
    """An atomic maximum of floats that are not negative, stored as bits. Most calls only read."""
    if bits_of(value) > pointer[index]:
        atomic_max(pointer, index, bits_of(value))


@intrinsic
def add_square(_: Any, total: Any, value: Any) -> Any:
    """total + value². In float64 it rounds twice, as the exact distance does."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if total == types.float64:
            return builder.fadd(args[0], builder.fmul(args[1], args[1]))
        return _fused(builder, args[1], args[1], args[0])

    return total(total, total), generate


def _fused(builder: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(F32, [F32] * 3)
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.fma.f32")
    return builder.call(function, operands)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c in float32, rounded once."""
    return types.float32(*[types.float32] * 3), lambda c, builder, s, args: _fused(builder, *args)


@intrinsic
def sqrt_approx(_: Any, value: Any) -> Any:
    """The square root of a float32, with a relative error of up to 2⁻²³. Subnormals count as 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return inline_ptx(builder, "sqrt.approx.ftz.f32 $0, $1;", [F32], *args, pure=True)[0]

    return types.float32(types.float32), generate


def _extreme(name: str) -> Any:
    @intrinsic
    def extreme(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            text = f"{name}.f{a.bitwidth} $0, $1, $2;"
            return inline_ptx(builder, text, [args[0].type], *args, pure=True)[0]

        return a(a, a), generate

    return extreme


fmin, fmax = _extreme("min"), _extreme("max")  # of floats, in the type of the first


@intrinsic
def write_float16(_: Any, pointer: Any, index: Any, values: Any) -> Any:
    """Store four float32 as float16, at a multiple of four. Returns them as rounded."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        packed, rounded = ir.Constant(ir.VectorType(I16, 4), ir.Undefined), []
        for i in range(4):
            value32 = builder.load(builder.gep(args[2], [I32(i)]))
            (value16,) = inline_ptx(builder, "cvt.rn.f16.f32 $0, $1;", [I16], value32, pure=True)
            packed = builder.insert_element(packed, value16, I32(i))
            rounded += inline_ptx(builder, "cvt.f32.f16 $0, $1;", [F32], value16, pure=True)
        start = builder.gep(args[0], [args[1]], inbounds=True)
        builder.store(packed, builder.bitcast(start, packed.type.as_pointer()), align=8)
        return context.make_tuple(builder, _FOUR_FLOAT32, rounded)

    return _FOUR_FLOAT32(pointer, types.int64, types.CPointer(types.float32)), generate


# Warps.


def _shuffle(mode: str) -> Any:
    @intrinsic
    def shuffle(_: Any, value: Any, which: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            words = builder.bitcast(args[0], ir.VectorType(I32, value.bitwidth // 32))
            for i in map(I32, range(value.bitwidth // 32)):
                text = f"shfl.sync.{mode}.b32 $0, $1, $2, 31, {_ALL_LANES};"
                own = builder.extract_element(words, i)
                (word,) = inline_ptx(builder, text, [I32], own, args[1])
                words = builder.insert_element(words, word, i)
            return builder.bitcast(words, args[0].type)

        return value(value, types.uint32), generate

    return shuffle


shuffle = _shuffle("idx")  # (value, lane): that lane's value
shuffle_xor = _shuffle("bfly")  # (value, mask): the value of lane ^ mask


@helper
def prefix_sum(count: Any) -> Any:
    """The sum of a uint32 over this lane and those before it."""
    for step in range(5):
        before = shuffle(count, (lane() - (1 << step)) & (WARP - 1))
        count = types.uint32(count + (before if lane() >= 1 << step else types.uint32(0)))
    return count


@helper
def lane_sum(value: Any, lanes: int) -> Any:
    """Each lane gets the sum over its run of `lanes`, which is a constant power of two."""
    for step in range(5):
        if 1 << step < lanes:
            value += shuffle_xor(value, 1 << step)
    return value


@helper
def sum_in_order(total: float, term: float, count: int) -> float:
    """Each lane adds the terms of the first `count` lanes, at most 32, to `total` in lane order."""
    for index in range(min(count, WARP)):
        total += shuffle(term, index)
    return total


@helper
def ballot(condition: bool) -> int:
    """A bit for each lane in which the condition holds."""
    return types.int64(types.uint32(cuda.ballot_sync(_ALL_LANES, condition)))


@helper
def bit_count(bits: int) -> int:
    return types.int64(cuda.popc(types.uint32(bits)))


@helper
def lowest_bit(bits: int) -> int:
    return bit_count(~bits & (bits - 1))


@helper
def highest_bit(bits: int) -> int:
    return 31 - types.int64(cuda.clz(types.uint32(bits)))
