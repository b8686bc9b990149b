"""Lower Numba's typed IR to short LLVM code, since LLVM takes time in proportion to its length."""

from collections import Counter
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import analysis, cgutils, errors, lowering
from numba.core import ir as numba_ir

from gpukmeans.backends.cpu.runtime.jit.arguments import Packer
from gpukmeans.backends.cpu.runtime.jit.contexts import EntryContext, recast


def _single_values(blocks: dict[int, Any], graph: Any) -> set[str]:
    """The variables that are assigned in one place, which every path to a use passes."""
    assigned = [
        (statement.target.name, label)
        for label, block in blocks.items()
        for statement in block.find_insts(numba_ir.Assign)
    ]
    counts, dominators = Counter(name for name, _ in assigned), graph.dominators()
    home = {name: label for name, label in assigned if counts[name] == 1}
    for label, names in analysis.compute_use_defs(blocks).usemap.items():
        for name in names & home.keys():
            if home[name] == label or home[name] not in dominators[label]:
                del home[name]
    return set(home)


class _Lower(lowering.Lower):
    """Keeps variables off the stack where it can, and lowers `range` loops as C's `for`."""

    def init(self) -> None:
        self._graph = analysis.compute_cfg_from_blocks(self.func_ir.blocks)
        self._single = _single_values(self.func_ir.blocks, self._graph)
        self._values: dict[str, Any] = {}

    def lower_function_body(self) -> Any:
        entry, dominators = self.builder.basic_block, self._graph.dominators()
        self.blkmap = {label: self.function.append_basic_block() for label in self.blocks}
        # A block comes after those that dominate it, which hold the values that it uses.
        for label in sorted(self.blocks, key=lambda label: len(dominators[label])):
            self.builder.position_at_end(self.blkmap[label])
            for statement in self.blocks[label].body:
                self.loc = statement.loc
                self.lower_inst(statement)
        return entry

    def debug_print(self, msg: str) -> None:
        pass

    def lower_inst(self, inst: Any) -> None:
        if isinstance(inst, numba_ir.Assign):  # Numba's own first formats it as text
            self.storevar(self.lower_assign(self.typeof(inst.target.name), inst), inst.target.name)
        else:
            super().lower_inst(inst)

    def getvar(self, name: str) -> Any:
        if name not in self.varmap:
            kind = self.context.get_value_type(self.typeof(name))
            self.varmap[name] = cgutils.alloca_once(self.builder, kind)
        return self.varmap[name]

    def loadvar(self, name: str) -> Any:
        return self._values[name] if name in self._single else self.builder.load(self.getvar(name))

    def storevar(self, value: Any, name: str, argidx: Any = None) -> None:
        if name in self._single:
            self._values[name] = value
        else:
            self.builder.store(value, self.getvar(name))

    def lower_call(self, resty: Any, expr: Any) -> Any:
        callee, signature = self.typeof(expr.func.name), self.fndesc.calltypes[expr]
        if getattr(callee, "typing_key", None) is not range:
            return super().lower_call(resty, expr)
        values = self.fold_call_args(callee, signature, expr.args, expr.vararg, expr.kws)
        number = values[0].type
        if len(values) == 3 and number.width < 64:  # the index is advanced before it is tested
            raise errors.TypingError("A range with a step could overflow 32 bits; use int64.")
        bounds = [number(0), *values] if len(values) == 1 else values
        result = cgutils.make_anonymous_struct(self.builder, [*bounds, number(1)][:3])
        return self.context.cast(self.builder, result, signature.return_type, resty)

    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Any:
        """Unlike Numba's own, this asks the typing context, which remembers its answers."""
        context, typing = self.context, self.context.typing_context
        callee, operands = typing.resolve_value_type(op), (expr.lhs, expr.rhs)
        signature = typing.resolve_function_type(callee, self.fndesc.calltypes[expr].args, {})
        values = [self._cast_var(*pair) for pair in zip(operands, signature.args, strict=True)]
        result = context.get_function(callee, signature)(self.builder, values)
        return context.cast(self.builder, result, signature.return_type, resty)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        build = self.builder
        if expr.op in ("pair_first", "pair_second"):
            return build.extract_value(self.loadvar(expr.value.name), int(expr.op == "pair_second"))
        if expr.op in ("getiter", "iternext"):
            kind = self.typeof(expr.value.name)
            if isinstance(kind, types.RangeType):
                return self._start_range(self.loadvar(expr.value.name))
            if isinstance(kind, types.RangeIteratorType):
                return self._advance_range(self.loadvar(expr.value.name))
        return super().lower_expr(resty, expr)

    def _start_range(self, bounds: Any) -> Any:
        start, stop, step = cgutils.unpack_tuple(self.builder, bounds, 3)
        index = cgutils.alloca_once_value(self.builder, start)
        # The last field of Numba's iterator is a counter, which is not used here.
        return cgutils.make_anonymous_struct(self.builder, [index, stop, step, index])

    def _advance_range(self, iterator: Any) -> Any:
        build = self.builder
        index, stop, step = cgutils.unpack_tuple(build, iterator, 3)
        value, ascends = build.load(index), build.icmp_signed(">", step, step.type(0))
        below, above = (build.icmp_signed(test, value, stop) for test in "<>")
        build.store(build.add(value, step, flags=["nsw"]), index)
        return cgutils.make_anonymous_struct(build, [value, build.select(ascends, below, above)])


class KernelLower(_Lower):
    """A kernel returns as Numba's functions do, and takes its arguments as `arguments` says."""

    def setup_function(self, fndesc: Any) -> None:
        self._entry = recast(self.context, EntryContext)
        self.function = self._entry.declare_function(self.module, fndesc)
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.call_helper = None

    def extract_function_arguments(self) -> None:
        convention = self._entry.call_conv
        self.fnargs = convention.decode_arguments(self.builder, self.fndesc.argtypes, self.function)

    def create_cpython_wrapper(self, release_gil: bool = False) -> None:
        self._entry.create_cpython_wrapper(self.library, self.fndesc, self.env, None, release_gil)


def declare(context: Any, module: Any, description: Any) -> Any:
    """Declare a helper or a subroutine, which returns its result directly.

    A helper takes whole tuples and arrays, which inlining takes apart. A subroutine takes scalars,
    so that LLVM can drop those that it does not use.
    """
    if description.inline:
        parameters = [context.get_value_type(kind) for kind in description.argtypes]
    else:
        parameters = Packer(context, description.argtypes).argument_types
    kind = ir.FunctionType(context.get_value_type(description.restype), parameters)
    function = cgutils.get_or_insert_function(module, kind, description.mangled_name)
    function.attributes.add("alwaysinline" if description.inline else "noinline")
    return function


def call(context: Any, build: Any, description: Any, values: list[Any]) -> Any:
    if not description.inline:
        values = Packer(context, description.argtypes).as_arguments(build, values)
    return build.call(declare(context, build.module, description), values)


class HelperLower(_Lower):
    """Defines the function that `declare` declares."""

    def emit_environment_object(self) -> None:
        pass

    def setup_function(self, fndesc: Any) -> None:
        self.function = declare(self.context, self.module, fndesc)
        self.builder = ir.IRBuilder(self.function.append_basic_block())

    def extract_function_arguments(self) -> None:
        self.fnargs = self.function.args
        if not self.fndesc.inline:
            packer = Packer(self.context, self.fndesc.argtypes)
            self.fnargs = packer.from_arguments(self.builder, self.fnargs)

    def lower_inst(self, inst: Any) -> None:
        if isinstance(inst, numba_ir.Return):
            self.builder.ret(self.loadvar(inst.value.name))
        else:
            super().lower_inst(inst)
