"""The compiler passes that kernels and helpers go through."""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import bytecode, compiler, event, funcdesc, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.registry import cpu_target

from gpukmeans.backends.cpu.runtime.jit import lowering
from gpukmeans.backends.cpu.runtime.jit.callees import Callee
from gpukmeans.backends.cpu.runtime.jit.contexts import (
    CALLEES,
    TargetContext,
    TypingContext,
    recast,
)
from gpukmeans.backends.cpu.runtime.jit.linking import HelperLibrary, KernelLibrary

# Numba's other passes serve closures, `with`, exceptions, array expressions and reference counts.
_FRONT_END = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
)


@functools.cache
def _typing_context() -> TypingContext:
    return recast(cpu_target.typing_context, TypingContext)


@register_pass(mutates_CFG=True, analysis_only=False)
class _LowerKernel(typed_passes.BaseNativeLowering):
    _name = "gpukmeans_lower_kernel"
    lowering_class = lowering.KernelLower


def _manager(*passes: Any) -> PassManager:
    manager = PassManager("gpukmeans")
    for step in passes:
        manager.add_pass(step)
    manager.finalize()
    return manager


class KernelCompiler(compiler.CompilerBase):
    """The `pipeline_class` of kernels."""

    def compile_extra(self, func: Any) -> Any:
        state = self.state
        state.typingctx = _typing_context()
        state.targetctx = recast(state.targetctx, TargetContext)
        state.targetctx.typing_context = state.typingctx
        state.library = KernelLibrary(state.targetctx.codegen(), func.__qualname__)
        state.library.enable_object_caching()
        return super().compile_extra(func)

    def define_pipelines(self) -> list[PassManager]:
        return [_manager(*_FRONT_END, _LowerKernel, typed_passes.NoPythonBackend)]


class _Specialization:
    """A helper for one set of argument types. It is lowered only once some caller is."""

    def __init__(self, function: Callable[..., Any], arguments: Any, inline: bool) -> None:
        self._state = state = compiler.StateDict(
            typingctx=_typing_context(),
            targetctx=cpu_target.target_context,
            args=arguments,
            return_type=None,
            flags=compiler.Flags(),
            locals={},
            status=compiler._CompileStatus(can_fallback=False),
            metadata={},
            func_ir=None,
            typemap=None,
            calltypes=None,
            func_id=bytecode.FunctionIdentity.from_function(function),
        )
        state.bc = bytecode.ByteCode(state.func_id)
        _manager(*_FRONT_END).run(state)
        self.signature, self._inline = state.return_type(*arguments), inline
        self._library: Any = None

    def emit_call(self, context: Any, build: Any, signature: Any, values: list[Any]) -> Any:
        if self._library is None:
            self._lower(context)
        context.add_linking_libs([self._library])
        return lowering.call(context, build, self._description, values)

    def _lower(self, context: Any) -> None:
        state = self._state
        self._description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            state.func_ir,
            state.typemap,
            state.return_type,
            state.calltypes,
            mangler=lambda name, *_, **__: f"{name}.{state.func_id.unique_id}",
            inline=self._inline,
            noalias=False,
            abi_tags=(),
        )
        library = HelperLibrary(context.codegen(), state.func_id.func_qualname)
        with event.trigger_event("numba:run_pass"), context.push_code_library(library):
            lowering.HelperLower(context, library, self._description, state.func_ir).lower()
        self._library = library


def register_helper(function: Callable[..., Any], inline: bool) -> None:
    """Let kernels call a function, with positional arguments."""

    def define(_: Any, *arguments: Any) -> Any:
        specialization = _Specialization(function, arguments, inline)
        return specialization.signature, specialization.emit_call

    CALLEES[function] = Callee(function.__qualname__, define)
