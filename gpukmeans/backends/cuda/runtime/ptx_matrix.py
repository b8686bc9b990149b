"""The intrinsics that feed and drive the tensor cores.

Fragments are laid out as the PTX ISA says for mma.m16n8k16 with float16 operands. One wgmma gives
each of four warps 16 rows of sums, laid out like a run of those fragments.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from gpukmeans.backends.cuda.runtime.ptx import (
    _LONG,
    _SHARED,
    _SINGLE,
    _WORD,
    _address,
    _assembly,
    _instruction,
)

_FRAGMENT = types.UniTuple(types.uint32, 4)
_SWIZZLE_MODES = {128: 1, 64: 2}  # a descriptor's number for vectors of so many bytes


def copy_operations(asynchronous: bool, pending: int) -> tuple[Callable[..., Any], ...]:
    """`copy`, `commit`, and a `wait` for all of this thread's groups but the latest `pending`."""

    @intrinsic
    def copy(_: Any, target: Any, at: Any, source: Any) -> Any:
        """Start to copy 16 bytes from global to shared memory."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if asynchronous:
                to = _address(builder, *args[:2], space=_SHARED)
                text = "cp.async.cg.shared.global [$0], [$1], 16;"
                _assembly(builder, text, [], to, _address(builder, args[2], _LONG(0)))
            else:
                vector = ir.VectorType(_WORD, 4).as_pointer()
                to = builder.bitcast(builder.gep(args[0], [args[1]], inbounds=True), vector)
                builder.store(
                    builder.load(builder.bitcast(args[2], vector), align=16), to, align=16
                )
            return context.get_dummy_value()

        return types.void(target, types.int64, source), generate

    texts = "cp.async.commit_group;", f"cp.async.wait_group {pending};"
    return copy, *(_instruction(text if asynchronous else None) for text in texts)


def _update(builder: Any, sums: Any, count: int, text: str, *operands: Any) -> None:
    """An instruction that changes `count` float32 in place. In `text`, {sums} stands for them, and
    {0} onward for the operands.
    """
    slots = [builder.gep(sums, [_WORD(i)]) for i in range(count)]
    text = text.format(
        *(f"${2 * count + i}" for i in range(len(operands))),
        sums="{" + ",".join(f"${i}" for i in range(count)) + "}",
    )
    held = _assembly(
        builder, text, [_SINGLE] * count, *map(builder.load, slots), *operands, tied=count
    )
    for slot, value in zip(slots, held, strict=True):
        builder.store(value, slot)


def warp_multiply(whole: bool) -> Any:
    """Turing does not multiply a `whole` fragment at once, but its two halves."""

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
        words = _assembly(builder, text, [_WORD] * 4, _address(builder, *args, space=_SHARED))
        return context.make_tuple(builder, _FRAGMENT, words)

    return _FRAGMENT(pointer, types.int64), generate


def warpgroup_multiply(centers: int, vector_bytes: int) -> Any:
    """For slabs in shared memory whose vectors have so many bytes, and are swizzled."""
    high_word = _SWIZZLE_MODES[vector_bytes] << 30 | 8 * vector_bytes >> 4

    def descriptor(builder: Any, slabs: Any, at: Any, offset: Any) -> Any:
        start = builder.lshr(_address(builder, slabs, at, space=_SHARED), _WORD(4))
        low_word = builder.add(start, builder.trunc(builder.lshr(offset, _LONG(3)), _WORD))
        return builder.or_(builder.zext(low_word, _LONG), _LONG(high_word << 32))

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
    """An instruction that the compiler must take to read and write `count` sums."""

    @intrinsic
    def instruction(_: Any, sums: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            _update(builder, args[0], count, text)
            return context.get_dummy_value()

        return types.void(sums), generate

    return instruction


def warpgroup_operations(count: int, pending: int) -> tuple[Callable[..., Any], ...]:
    """`begin`, `commit`, a `wait` for all groups but the latest `pending`, and one for all."""
    return (
        on_sums("wgmma.fence.sync.aligned;", count),
        _instruction("wgmma.commit_group.sync.aligned;"),
        _instruction(f"wgmma.wait_group.sync.aligned {pending};"),
        on_sums("wgmma.wait_group.sync.aligned 0;", count),
    )


show_to_warpgroups = _instruction("fence.proxy.async.shared::cta;")  # this thread's writes
