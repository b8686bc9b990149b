"""Intrinsics for dot products in float32, int16 and int8, on the instructions that the host has.

All operands are made of 32-bit *words*, which hold one float32, two int16 or four int8.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpukmeans.backends.cpu.runtime.emitter import I8, I16, I32, I64, Emitter, intrinsic, typed
from gpukmeans.backends.cpu.runtime.features import BYTE_PRODUCTS, F64_LANES


def _add_pair_products(e: Emitter, total: Any, a: Any, b: Any) -> Any:
    lanes = total.type.count
    if BYTE_PRODUCTS == "vnni":
        return e.call(f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", total.type, total, a, b)
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    pairs = (e.build.bitcast(words, ir.VectorType(I16, 2 * lanes)) for words in (a, b))
    return e.build.add(total, e.call(f"llvm.x86.{name}", total.type, *pairs))


@intrinsic
def add_pair_products(_: Any, total: Any, a: Any, b: Any) -> Any:
    """Add to each int32 lane the two products of the int16 in the words of `a` and `b`."""

    def emit(e: Emitter) -> Any:
        pieces = (e.split(e.vector(i, total), 2 * F64_LANES) for i in range(3))
        return e.join([_add_pair_products(e, *piece) for piece in zip(*pieces, strict=True)])

    return typed(total, (total, a, b), emit)


def _add_byte_products(e: Emitter, total: Any, centers: Any, row: Any) -> Any:
    """Add to each int32 lane the four products of a centre's bytes and the row's signed ones."""
    lanes = total.type.count
    if BYTE_PRODUCTS == "vnni":
        return e.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, total, centers, row)
    operands = [e.build.bitcast(words, ir.VectorType(I8, 4 * lanes)) for words in (centers, row)]
    if BYTE_PRODUCTS == "dotprod":
        return e.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)
    multiply, widen = {
        8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    }[lanes]
    pairs = e.call(f"llvm.x86.{multiply}", ir.VectorType(I16, 2 * lanes), *operands)
    ones = pairs.type([1] * 2 * lanes)
    return e.build.add(total, e.call(f"llvm.x86.{widen}", total.type, pairs, ones))


def dot_tile(rows: int, lanes: int, is_int8: bool, vectors: int) -> Any:
    """Make a GEMM microkernel: the dot products of `rows` rows with a panel of 2 × `lanes` centres.

    It takes (row words, their starts, panel words, the panel's start, words in a row, out). The
    panel is (words, 2 × lanes) and `out` is (rows, 2 × lanes). All sums stay in registers.
    `vectors` is 2 for a whole panel. If it is 1, only the first `lanes` columns of `out` are
    computed and written.
    """
    kind = ir.VectorType(I32 if is_int8 else ir.FloatType(), lanes)

    def emit(e: Emitter) -> None:
        build = e.build
        starts = [build.load(e.address(1, I64(row))) for row in range(rows)]
        sums = [cgutils.alloca_once_value(build, kind(None)) for _ in range(vectors * rows)]
        with cgutils.for_range(build, e.number(4)) as loop:
            at = build.add(e.number(3), build.mul(loop.index, I64(2 * lanes)))
            panel = [build.bitcast(part, kind) for part in e.split(e.load(2, at, 2 * lanes), lanes)]
            for row, start in enumerate(starts):
                word = build.load(e.address(0, build.add(start, loop.index)))
                words = e.splat(build.bitcast(word, kind.element), lanes)
                for total, centers in zip(sums[vectors * row :], panel[:vectors], strict=False):
                    if is_int8:
                        added = _add_byte_products(e, build.load(total), centers, words)
                    else:
                        added = e.math("fmuladd", centers, words, build.load(total))
                    build.store(added, total)
        for index, total in enumerate(sums):
            target = e.address(5, I64(index * 2 // vectors * lanes))
            build.store(build.load(total), build.bitcast(target, kind.as_pointer()), align=1)

    @intrinsic
    def tile(_: Any, words: Any, starts: Any, panels: Any, start: Any, count: Any, out: Any) -> Any:
        return typed(types.void, (words, starts, panels, start, count, out), emit)

    return tile
