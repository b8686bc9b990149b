"""The intrinsics that copy to shared memory and multiply on tensor cores.

Fragments are laid out as the PTX ISA says for mma.m16n8k16 with float16 operands. One wgmma gives
each of four warps 16 rows of sums, laid out like a run of those fragments.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from gpukmeans.backends.cuda.runtime.intrinsics import (
    F32,
    I32,
    I64,
    SHARED,
    address_of,
    inline_ptx,
    statement,
)

_FRAGMENT = types.UniTuple(types.uint32, 4)
_SWIZZLE_MODES = {128: 1, 64: 2}  # a descriptor's number for vectors of so many bytes


def copy_operations(asynchronous: bool, pending: int) -> tuple[Callable[..., Any], ...]:
    """`copy`, `commit`, and a `wait` for this thread's committed groups but the last `pending`."""

    @intrinsic
    def copy(_: Any, target: Any, at: Any, source: Any) -> Any:
        """Start to copy 16 bytes from global to shared memory."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if asynchronous:
                to = address_of(builder, *args[:2], space=SHARED)
                text = "cp.async.cg.shared.global [$0], [$1], 16;"
                inline_ptx(builder, text, [], to, address_of(builder, args[2], I64(0)))
            else:
                vector = ir.VectorType(I32, 4).as_pointer()
                to = builder.bitcast(builder.gep(args[0], [args[1]], inbounds=True), vector)
                loaded = builder.load(builder.bitcast(args[2], vector), align=16)
                builder.store(loaded, to, align=16)
            return context.get_dummy_value()

        return types.void(target, types.int64, source), generate

    texts = "cp.async.commit_group;", f"cp.async.wait_group {pending};"
    return copy, *(statement(text if asynchronous else None) for text in texts)


def _update(builder: Any, sums: Any, count: int, text: str, *operands: Any) -> None:
    """Emit an instruction that changes `count` float32 sums in place.

    In `text`, {sums} stands for them, and {0} onward for the operands.
    """
    slots = [builder.gep(sums, [I32(i)]) for i in range(count)]
    text = text.format(
        *(f"${2 * count + i}" for i in range(len(operands))),
        sums="{" + ",".join(f"${i}" for i in range(count)) + "}",
    )
    before = map(builder.load, slots)
    held = inline_ptx(builder, text, [F32] * count, *before, *operands, tied=count)
    for slot, value in zip(slots, held, strict=True):
        builder.store(value, slot)


def warp_multiply(whole: bool) -> Any:
    """`mma.sync` for 16 columns: in one instruction if `whole`, and else in two, as on Turing."""

    @intrinsic
    def multiply(_: Any, sums: Any, a: Any, b_low: Any, b_high: Any) -> Any:
        """sums[:4] += the (16, 16) fragment a × the (16, 8) fragment b."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            words = cgutils.unpack_tuple(builder, args[1])
            steps = [(*words[:2], args[2]), (*words[2:], args[3])]
            shape, operands = "m16n8k8", "{{{0},{1}}}, {{{2}}}"
            if whole:
                steps = [(*words, *args[2:])]
                shape, operands = "m16n8k16", "{{{0},{1},{2},{3}}}, {{{4},{5}}}"
            text = (
                f"mma.sync.aligned.{shape}.row.col.f32.f16.f16.f32 {{sums}}, {operands}, {{sums}};"
            )
            for step in steps:
                _update(builder, args[0], 4, text, *step)
            return context.get_dummy_value()

        return types.void(sums, _FRAGMENT, types.uint32, types.uint32), generate

    return multiply


@intrinsic
def read_fragment(_: Any, pointer: Any, index: Any) -> Any:
    """Four (8, 8) blocks of float16 from shared memory. Lane 8i + r points to row r of block i."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0,$1,$2,$3}, [$4];"
        words = inline_ptx(builder, text, [I32] * 4, address_of(builder, *args, space=SHARED))
        return context.make_tuple(builder, _FRAGMENT, words)

    return _FRAGMENT(pointer, types.int64), generate


def warpgroup_multiply(centers: int, vector_bytes: int) -> Any:
    """`wgmma` for swizzled slabs in shared memory, whose vectors have `vector_bytes` each."""
    high_word = _SWIZZLE_MODES[vector_bytes] << 30 | 8 * vector_bytes >> 4

    def descriptor(builder: Any, slabs: Any, at: Any, offset: Any) -> Any:
        start = builder.lshr(address_of(builder, slabs, at, space=SHARED), I32(4))
        low_word = builder.add(start, builder.trunc(builder.lshr(offset, I64(3)), I32))
        return builder.or_(builder.zext(low_word, I64), I64(high_word << 32))

    @intrinsic
    def multiply(
        _: Any, sums: Any, slabs: Any, a: Any, a_offset: Any, b: Any, b_offset: Any
    ) -> Any:
        """Start to add the products of 16 columns of 64 rows and of the centres, which begin at
        slabs[a + a_offset] and slabs[b + b_offset]. The offsets should be constants.
        """

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            name = f"wgmma.mma_async.sync.aligned.m64n{centers}k16.f32.f16.f16"
            operands = (descriptor(builder, args[1], *args[at : at + 2]) for at in (2, 4))
            text = name + " {sums}, {0}, {1}, 1, 1, 1, 0, 0;"
            _update(builder, args[0], centers // 2, text, *operands)
            return context.get_dummy_value()

        return types.void(sums, slabs, *[types.int64] * 4), generate

    return multiply


def on_sums(text: str, count: int) -> Any:
    """An instruction that the compiler must assume reads and writes `count` sums."""

    @intrinsic
    def instruction(_: Any, sums: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            _update(builder, args[0], count, text)
            return context.get_dummy_value()

        return types.void(sums), generate

    return instruction


def warpgroup_operations(count: int, pending: int) -> tuple[Callable[..., Any], ...]:
    """A fence, `commit`, a `wait` for all groups but the last `pending`, and a `wait` for all."""
    return (
        on_sums("wgmma.fence.sync.aligned;", count),
        statement("wgmma.commit_group.sync.aligned;"),
        statement(f"wgmma.wait_group.sync.aligned {pending};"),
        on_sums("wgmma.wait_group.sync.aligned 0;", count),
    )


# Makes this thread's writes to shared memory visible to wgmma.
fence_async_proxy = statement("fence.proxy.async.shared::cta;")
