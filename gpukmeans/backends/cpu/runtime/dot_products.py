"""Intrinsics for dot products in float32, int16 and int8, on the instructions that the host has.

All operands are made of 32-bit *words*, which hold one float32, two int16 or four int8.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpukmeans.backends.cpu.runtime.emitter import I8, I16, I32, I64, Emitter, intrinsic, typed
from gpukmeans.backends.cpu.runtime.features import F32_LANES, FLAGS, INT8_DOT, IS_ARM

# x86 repeats a word across the lanes as it loads it. Arm multiplies by any one lane of a register,
# so it loads a row's words four at a time, and only the last few singly.
_WORDS_PER_LOAD = (4, 1) if IS_ARM else (1,)


def _add_pair_products(e: Emitter, total: Any, a: Any, b: Any) -> Any:
    lanes = total.type.count
    if INT8_DOT == "vnni":
        return e.call(f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", total.type, total, a, b)
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    pairs = (e.build.bitcast(words, ir.VectorType(I16, 2 * lanes)) for words in (a, b))
    return e.build.add(total, e.call(f"llvm.x86.{name}", total.type, *pairs))


def _add_widened_products(e: Emitter, total: Any, a: Any, b: Any) -> Any:
    """Arm has no multiply-add of pairs, so each half of the words gets a widening one (`smlal`)."""
    lanes = total.type.count
    for half in range(2):
        factors = []
        for words in a, b:
            is_vector = isinstance(words.type, ir.VectorType)
            count = 2 * lanes if is_vector else 2
            halves = e.build.bitcast(words, ir.VectorType(I16, count))
            order = range(half, count, 2) if is_vector else [half] * lanes
            factors.append(e.build.sext(e.shuffle(halves, None, order), total.type))
        total = e.build.add(total, e.build.mul(*factors))
    return total


@intrinsic
def add_pair_products(_: Any, total: Any, a: Any, b: Any) -> Any:
    """Add to each int32 lane the two products of the int16 in the words of `a` and `b`."""

    def emit(e: Emitter) -> Any:
        if IS_ARM:
            return _add_widened_products(e, *e.values)
        pieces = (e.split(e.vector(i, total), F32_LANES) for i in range(3))
        return e.join([_add_pair_products(e, *piece) for piece in zip(*pieces, strict=True)])

    return typed(total, (total, a, b), emit)


def _add_byte_products(e: Emitter, total: Any, centers: Any, row: Any) -> Any:
    """Add to each int32 lane the four products of a centre's bytes and the row's signed ones."""
    lanes = total.type.count
    if INT8_DOT == "vnni":
        return e.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, total, centers, row)
    operands = [e.build.bitcast(words, ir.VectorType(I8, 4 * lanes)) for words in (centers, row)]
    if INT8_DOT == "dotprod":
        return e.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)
    multiply, widen = {
        8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    }[lanes]
    pairs = e.call(f"llvm.x86.{multiply}", ir.VectorType(I16, 2 * lanes), *operands)
    ones = pairs.type([1] * 2 * lanes)
    return e.build.add(total, e.call(f"llvm.x86.{widen}", total.type, pairs, ones))


def _emit_with_dotprod(e: Emitter, emit: Callable[..., None], *arguments: Any) -> None:
    """`emit(e, *arguments)`, in a function of its own that may use all of `FLAGS`.

    Numba's target allows `sdot` only if LLVM knows the CPU by name, and is shared with the rest of
    the process. LLVM inlines the function where the target allows it, and else keeps the call.
    """
    module, kind = e.build.module, ir.FunctionType(ir.VoidType(), [a.type for a in arguments])
    function = ir.Function(module, kind, module.get_unique_name("with_dotprod"))
    function.linkage = "internal"
    # llvmlite's own `add` refuses attributes that have a value.
    set.add(function.attributes, f'"target-features"="{FLAGS}"')
    inner = copy(e)
    inner.build = ir.IRBuilder(function.append_basic_block())
    emit(inner, *function.args)
    inner.build.ret_void()
    e.build.call(function, arguments)


def dot_tile(rows: int, lanes: int, is_int8: bool, vectors: int) -> Any:
    """Make a GEMM microkernel: the dot products of `rows` rows with a panel of 2 × `lanes` centres.

    It takes (row words, their starts, panel words, the panel's start, words in a row, out). The
    panel is (words, 2 × lanes) and `out` is (rows, 2 × lanes). All sums stay in registers.
    `vectors` is 2 for a whole panel. If it is 1, only the first `lanes` columns of `out` are
    computed and written.
    """
    kind = ir.VectorType(I32 if is_int8 else ir.FloatType(), lanes)

    def add_products(e: Emitter, total: Any, centers: Any, words: Any) -> Any:
        if is_int8:
            return _add_byte_products(e, total, centers, words)
        return e.math("fmuladd", centers, words, total)

    def multiply(e: Emitter, words: Any, starts: Any, panel: Any, count: Any, out: Any) -> None:
        build = e.build

        def vector_at(pointer: Any, offset: Any, size: int = lanes) -> Any:
            vector = ir.VectorType(kind.element, size)
            return build.bitcast(build.gep(pointer, [offset]), vector.as_pointer())

        def add_words(first: Any, size: int) -> None:
            runs = [build.load(vector_at(row, first, size), align=1) for row in row_words]
            for word in range(size):
                at = build.mul(build.add(first, I64(word)), I64(2 * lanes))
                places = [vector_at(panel, build.add(at, I64(i * lanes))) for i in range(vectors)]
                centers = [build.load(place, align=1) for place in places]
                for row, run in enumerate(runs):
                    repeated = e.shuffle(run, None, [word] * lanes)
                    for total, own in zip(sums[vectors * row :], centers, strict=False):
                        build.store(add_products(e, build.load(total), own, repeated), total)

        offsets = [build.load(build.gep(starts, [I64(row)])) for row in range(rows)]
        row_words = [build.gep(words, [offset]) for offset in offsets]
        sums = [cgutils.alloca_once_value(build, kind(None)) for _ in range(vectors * rows)]
        done = I64(0)
        for size in _WORDS_PER_LOAD:
            stop = build.and_(count, I64(-size))
            with cgutils.for_range_slice(build, done, stop, I64(size)) as (first, _):
                add_words(first, size)
            done = stop
        for index, total in enumerate(sums):
            target = vector_at(out, I64(index * 2 // vectors * lanes))
            build.store(build.load(total), target, align=1)

    def emit(e: Emitter) -> None:
        words, starts, out = (e.address(array, I64(0)) for array in (0, 1, 5))
        arguments = words, starts, e.address(2, e.number(3)), e.number(4), out
        if is_int8 and IS_ARM:
            _emit_with_dotprod(e, multiply, *arguments)
        else:
            multiply(e, *arguments)

    @intrinsic
    def tile(_: Any, words: Any, starts: Any, panels: Any, start: Any, count: Any, out: Any) -> Any:
        return typed(types.void, (words, starts, panels, start, count, out), emit)

    return tile
