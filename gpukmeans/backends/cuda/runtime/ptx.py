"""Every intrinsic that the kernels use, but those of the tensor cores, in `ptx_matrix`.

Memory is reached through bare pointers with 64-bit offsets. A *model* is a number or a pointer
whose type says which type is wanted. All 32 lanes of a warp must reach a warp operation together.
"""

from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from gpukmeans.backends.cuda.runtime.compiler import helper

Pointer = Any
WARP = 32

_BYTE, _HALF, _WORD, _LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_SINGLE, _DOUBLE = ir.FloatType(), ir.DoubleType()
_CONSTRAINTS = {_HALF: "h", _WORD: "r", _LONG: "l", _SINGLE: "f", _DOUBLE: "d"}
_GLOBAL, _SHARED = 1, 3  # LLVM's numbers for the address spaces
_ALL_LANES = 0xFFFFFFFF
_FOUR_SINGLES = types.UniTuple(types.float32, 4)


def _assembly(
    builder: Any, text: str, results: list[Any], *operands: Any, pure: bool = False, tied: int = 0
) -> Any:
    """Inline PTX. Its results, as a list, come before its operands in the numbering.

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


def _number(model: Any) -> Any:
    return model.dtype if isinstance(model, types.CPointer) else types.unliteral(model)


def _address(builder: Any, pointer: Any, index: Any, *, space: int = _GLOBAL) -> Any:
    element = builder.bitcast(builder.gep(pointer, [index], inbounds=True), _BYTE.as_pointer())
    placed = builder.addrspacecast(element, _BYTE.as_pointer(space))
    return builder.ptrtoint(placed, _WORD if space == _SHARED else _LONG)


def _statement(text: str | None) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if text:
            _assembly(builder, text, [])
        return context.get_dummy_value()

    return generate


def _instruction(text: str | None) -> Any:
    return intrinsic(lambda _: (types.void(), _statement(text)))


barrier = _instruction("bar.sync 0;")
warp_barrier = _instruction(f"bar.warp.sync {_ALL_LANES};")
fence = _instruction("membar.gl;")


# Where a thread stands.


@helper
def thread() -> int:
    return types.int64(types.uint32(cuda.threadIdx.x))


@helper
def lane() -> int:
    return thread() & (WARP - 1)


@helper
def my_problem() -> int:
    return types.int64(types.uint32(cuda.blockIdx.x))


@helper
def my_table(tables: int) -> int:
    """Which of a stack of tables this block's problem reads. Neighbouring problems share one."""
    each = types.uint32(types.uint32(cuda.gridDim.x) // types.uint32(tables))
    return types.int64(types.uint32(types.uint32(cuda.blockIdx.x) // each))


@helper
def my_block() -> int:
    """This block's number among those of its problem."""
    return types.int64(types.uint32(cuda.blockIdx.y))


@helper
def blocks() -> int:
    """How many blocks each problem has."""
    return types.int64(types.uint32(cuda.gridDim.y))


@helper
def my_tasks(count: int) -> range:
    """This block's share of its problem's tasks."""
    return range(my_block(), count, blocks())


# Memory.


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
    """A global pointer, some steps on. Unlike `shifted`, it keeps the factors in 32 bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = args[1], args[2], _address(builder, args[0], _LONG(0))
        (address,) = _assembly(
            builder, "mad.wide.u32 $0, $1, $2, $3;", [_LONG], *operands, pure=True
        )
        placed = builder.inttoptr(address, _BYTE.as_pointer(_GLOBAL))
        return builder.bitcast(builder.addrspacecast(placed, _BYTE.as_pointer()), args[0].type)

    return pointer(pointer, types.uint32, types.uint32), generate


@intrinsic
def registers(_: Any, model: Any, count: Any) -> Any:
    """Room for a constant `count` of numbers. Every index into it must unroll to a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = ir.ArrayType(context.get_data_type(_number(model)), count.literal_value)
        return builder.gep(cgutils.alloca_once(builder, room), [_WORD(0), _WORD(0)])

    return types.CPointer(_number(model))(model, count), generate


@intrinsic
def shared(_: Any, model: Any, offset: Any) -> Any:
    """The block's shared memory from a byte `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = builder.module.globals.get("block_memory")
        if memory is None:
            memory = ir.GlobalVariable(
                builder.module, ir.ArrayType(_BYTE, 0), "block_memory", _SHARED
            )
            memory.linkage, memory.align = "external", 1024  # wgmma swizzles by the address
        start = builder.addrspacecast(memory, _BYTE.as_pointer())
        pointer = context.get_value_type(signature.return_type)
        return builder.bitcast(builder.gep(start, [args[1]], inbounds=True), pointer)

    return types.CPointer(_number(model))(model, types.int64), generate


@intrinsic
def read_as(_: Any, model: Any, pointer: Any, index: Any) -> Any:
    """pointer[index], of any real dtype, converted."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element, stored = builder.gep(args[1], [args[2]], inbounds=True), pointer.dtype
        if stored == types.float16:
            half = builder.load(builder.bitcast(element, _HALF.as_pointer()))
            (single,) = _assembly(builder, "cvt.f32.f16 $0, $1;", [_SINGLE], half, pure=True)
            return context.cast(builder, single, types.float32, _number(model))
        return context.cast(builder, builder.load(element), stored, _number(model))

    return _number(model)(model, pointer, types.int64), generate


@intrinsic
def read_four(_: Any, pointer: Any, index: Any) -> Any:
    """Four numbers from an index that is a multiple of four, by 16-byte loads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(pointer.dtype), 4)
        start = builder.bitcast(builder.gep(args[0], [args[1]], inbounds=True), vector.as_pointer())
        four = builder.load(start, align=16)
        numbers = [builder.extract_element(four, _WORD(i)) for i in range(4)]
        return context.make_tuple(builder, signature.return_type, numbers)

    return types.UniTuple(pointer.dtype, 4)(pointer, types.int64), generate


def _atomic(instructions: dict[Any, str]) -> Any:
    """operation(pointer, index, value) on the memory that the instruction names.

    An `atom` returns the old value.
    """

    @intrinsic
    def operation(_: Any, pointer: Any, index: Any, value: Any) -> Any:
        instruction = instructions[pointer.dtype]
        returns = instruction.startswith("atom")
        space = _SHARED if ".shared." in instruction else _GLOBAL

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = _address(builder, args[0], args[1], space=space), args[2]
            if returns:
                text = f"{instruction} $0, [$1], $2;"
                return _assembly(builder, text, [args[2].type], *operands)[0]
            _assembly(builder, f"{instruction} [$0], $1;", [], *operands)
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
def read_fresh(_: Any, pointer: Any, index: Any) -> Any:
    """A float64 that another block of this launch has written."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text = "ld.volatile.global.f64 $0, [$1];"
        return _assembly(builder, text, [_DOUBLE], _address(builder, *args))[0]

    return types.float64(types.CPointer(types.float64), types.int64), generate


# Numbers.


@intrinsic
def like(_: Any, model: Any, value: Any) -> Any:
    """`value`, converted."""
    return _number(model)(model, _number(model)), lambda c, b, s, args: args[1]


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
def raise_to(pointer: Pointer, index: int, value: Any) -> None:
    """Keep the bits of the largest float that is not negative. Most calls need no atomic."""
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


def _fused(builder: Any, *singles: Any) -> Any:
    signature = ir.FunctionType(_SINGLE, [_SINGLE] * 3)
    fma = cgutils.get_or_insert_function(builder.module, signature, "llvm.fma.f32")
    return builder.call(fma, singles)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c in float32, rounded once."""
    return types.float32(*[types.float32] * 3), lambda c, builder, s, args: _fused(builder, *args)


@intrinsic
def quick_root(_: Any, value: Any) -> Any:
    """The square root of a float32, to within 2⁻²³ of itself. A subnormal one counts as 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _assembly(builder, "sqrt.approx.ftz.f32 $0, $1;", [_SINGLE], *args, pure=True)[0]

    return types.float32(types.float32), generate


def _extreme(name: str) -> Any:
    @intrinsic
    def extreme(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            text = f"{name}.f{a.bitwidth} $0, $1, $2;"
            return _assembly(builder, text, [args[0].type], *args, pure=True)[0]

        return a(a, a), generate

    return extreme


lesser, greater = _extreme("min"), _extreme("max")  # of floats, in the type of the first


@intrinsic
def write_halves(_: Any, pointer: Any, index: Any, singles: Any) -> Any:
    """Store four float32 as float16, at a multiple of four. Returns them as rounded."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves, rounded = ir.Constant(ir.VectorType(_HALF, 4), ir.Undefined), []
        for i in range(4):
            single = builder.load(builder.gep(args[2], [_WORD(i)]))
            (half,) = _assembly(builder, "cvt.rn.f16.f32 $0, $1;", [_HALF], single, pure=True)
            halves = builder.insert_element(halves, half, _WORD(i))
            rounded += _assembly(builder, "cvt.f32.f16 $0, $1;", [_SINGLE], half, pure=True)
        start = builder.gep(args[0], [args[1]], inbounds=True)
        builder.store(halves, builder.bitcast(start, halves.type.as_pointer()), align=8)
        return context.make_tuple(builder, _FOUR_SINGLES, rounded)

    return _FOUR_SINGLES(pointer, types.int64, types.CPointer(types.float32)), generate


# Warps.


def _shuffle(mode: str) -> Any:
    @intrinsic
    def shuffle(_: Any, value: Any, which: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            words = builder.bitcast(args[0], ir.VectorType(_WORD, value.bitwidth // 32))
            for i in map(_WORD, range(value.bitwidth // 32)):
                text = f"shfl.sync.{mode}.b32 $0, $1, $2, 31, {_ALL_LANES};"
                (word,) = _assembly(
                    builder, text, [_WORD], builder.extract_element(words, i), args[1]
                )
                words = builder.insert_element(words, word, i)
            return builder.bitcast(words, args[0].type)

        return value(value, types.uint32), generate

    return shuffle


from_lane = _shuffle("idx")  # (value, lane): that lane's value
from_partner = _shuffle("bfly")  # (value, mask): the value of the lane whose number differs by it


@helper
def running_sum(count: Any) -> Any:
    """The sum of a uint32 over this lane and those before it."""
    for step in range(5):
        before = from_lane(count, (lane() - (1 << step)) & (WARP - 1))
        count = types.uint32(count + (before if lane() >= 1 << step else types.uint32(0)))
    return count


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
