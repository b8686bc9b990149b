"""What the intrinsics are built from: LLVM's types, address spaces and inline PTX."""

from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
GLOBAL, SHARED = 1, 3  # LLVM's numbers for the address spaces
_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}


def inline_ptx(
    builder: Any, text: str, results: list[Any], *operands: Any, pure: bool = False, tied: int = 0
) -> Any:
    """Emit inline PTX, and return a list of its results. In `text`, they precede the operands.

    The first `tied` operands share their registers with the results.
    """
    constraints = [f"={_CONSTRAINTS[result]}" for result in results] + [*map(str, range(tied))]
    constraints += [_CONSTRAINTS[operand.type] for operand in operands[tied:]]
    constraints += [] if pure else ["~{memory}"]
    returned = ir.LiteralStructType(results) if results[1:] else (*results, ir.VoidType())[0]
    signature = ir.FunctionType(returned, [operand.type for operand in operands])
    call = builder.call(
        ir.InlineAsm(signature, text, ",".join(constraints), side_effect=not pure),
        operands,
        attrs=("readnone",) if pure else ("convergent",),
    )
    return [builder.extract_value(call, i) for i in range(len(results))] if results[1:] else [call]


def number_type(example: Any) -> Any:
    """The type of a number, or of the numbers behind a pointer."""
    return example.dtype if isinstance(example, types.CPointer) else types.unliteral(example)


def address_of(builder: Any, pointer: Any, index: Any, *, space: int = GLOBAL) -> Any:
    element = builder.bitcast(builder.gep(pointer, [index], inbounds=True), I8.as_pointer())
    placed = builder.addrspacecast(element, I8.as_pointer(space))
    return builder.ptrtoint(placed, I32 if space == SHARED else I64)


def statement(text: str | None) -> Any:
    """An intrinsic with no operands and no result. None gives one that does nothing."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if text:
            inline_ptx(builder, text, [])
        return context.get_dummy_value()

    return intrinsic(lambda _: (types.void(), generate))
