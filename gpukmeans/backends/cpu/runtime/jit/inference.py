"""From a function's bytecode to typed IR, by the few of Numba's passes that kernels need."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba.core import (
    analysis,
    bytecode,
    errors,
    funcdesc,
    interpreter,
    ir_utils,
    ssa,
    typed_passes,
)
from numba.core.rewrites.static_getitem import RewriteConstGetitems


class Typed(NamedTuple):
    code: Any  # Numba's IR
    variables: Any  # their types, by name
    result: Any  # its type
    calls: Any  # their signatures, by expression

    def description(self, mangler: Callable[..., str], inline: bool) -> Any:
        return funcdesc.PythonFunctionDescriptor.from_specialized_function(
            *self, mangler=mangler, inline=inline, noalias=False, abi_tags=()
        )


def _mark_constant_indices(code: Any) -> None:
    """The type of `members[0]` depends on the index, if the members are of several types."""
    rewrite = RewriteConstGetitems()
    for label, block in code.blocks.items():
        if rewrite.match(code, block, None, None):
            code.blocks[label] = rewrite.apply()


def infer(context: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Typed:
    if function.__code__.co_exceptiontable:  # Numba would accept it, and no handler would ever run
        raise errors.TypingError(f"{function.__name__} cannot use `try` or `with` in a kernel.")
    identity = bytecode.FunctionIdentity.from_function(function)
    code = interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))
    analysis.dead_branch_prune(code, arguments)
    _mark_constant_indices(code)
    code = ssa.reconstruct_ssa(code)
    code._definitions = ir_utils.build_definitions(code.blocks)
    found = typed_passes.type_inference_stage(
        context.typing_context, context, code, arguments, None
    )
    code = typed_passes.PreLowerStripPhis()._strip_phi_nodes(code)
    return Typed(code, found.typemap, found.return_type, found.calltypes)
