"""Bare pointers to global memory, shared memory and registers. Kernels have no array objects.

Offsets have 64 bits. An *example* is a number or a pointer that is passed only for its type.
"""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from gpukmeans.backends.cuda.runtime.intrinsics import (
    GLOBAL,
    I8,
    I32,
    I64,
    SHARED,
    address_of,
    inline_ptx,
    number_type,
)

Pointer = Any


@intrinsic
def present(_: Any, pointer: Any) -> Any:
    return types.boolean(pointer), lambda c, builder, s, args: cgutils.is_not_null(builder, args[0])


@intrinsic
def shifted(_: Any, pointer: Any, by: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), generate


@intrinsic
def stepped(_: Any, pointer: Any, steps: Any, step_bytes: Any) -> Any:
    """A global pointer plus steps × step_bytes. Unlike `shifted`, it multiplies in 32 bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = args[1], args[2], address_of(builder, args[0], I64(0))
        text = "mad.wide.u32 $0, $1, $2, $3;"
        (address,) = inline_ptx(builder, text, [I64], *operands, pure=True)
        placed = builder.inttoptr(address, I8.as_pointer(GLOBAL))
        return builder.bitcast(builder.addrspacecast(placed, I8.as_pointer()), args[0].type)

    return pointer(pointer, types.uint32, types.uint32), generate


@intrinsic
def registers(_: Any, example: Any, count: Any) -> Any:
    """A constant `count` of registers. Every index into them must unroll to a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        capacity = ir.ArrayType(context.get_data_type(number_type(example)), count.literal_value)
        return builder.gep(cgutils.alloca_once(builder, capacity), [I32(0), I32(0)])

    return types.CPointer(number_type(example))(example, count), generate


@intrinsic
def shared(_: Any, example: Any, offset: Any) -> Any:
    """The block's shared memory from a byte `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = builder.module.globals.get("block_memory")
        if memory is None:
            memory = ir.GlobalVariable(builder.module, ir.ArrayType(I8, 0), "block_memory", SHARED)
            memory.linkage, memory.align = "external", 1024  # wgmma swizzles by the address
        start = builder.addrspacecast(memory, I8.as_pointer())
        pointer = context.get_value_type(signature.return_type)
        return builder.bitcast(builder.gep(start, [args[1]], inbounds=True), pointer)

    return types.CPointer(number_type(example))(example, types.int64), generate
