"""The steps that kernels and helpers go through: type inference, lowering and linking."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from numba.core import compiler, event, targetconfig

from gpukmeans.backends.cpu.runtime.jit import lowering
from gpukmeans.backends.cpu.runtime.jit.callees import Callee
from gpukmeans.backends.cpu.runtime.jit.contexts import CALLEES, target_context
from gpukmeans.backends.cpu.runtime.jit.inference import infer
from gpukmeans.backends.cpu.runtime.jit.linking import HelperLibrary, KernelLibrary


def _step() -> AbstractContextManager[Any]:
    """Tell the listeners to Numba's passes about one of ours."""
    return event.trigger_event("numba:run_pass", data={"name": "gpukmeans"})


class KernelCompiler(compiler.CompilerBase):
    """The `pipeline_class` of kernels."""

    def compile_extra(self, func: Callable[..., Any]) -> Any:
        context, flags, arguments = target_context(), self.state.flags, self.state.args
        library = KernelLibrary(context.codegen(), func.__qualname__)
        library.enable_object_caching()
        with targetconfig.ConfigStack().enter(flags), context.push_code_library(library):
            with _step():
                typed = infer(context, func, arguments)
            with _step():
                description = typed.description(context.mangler, inline=False)
                lower = lowering.KernelLower(context, library, description, typed.code)
                lower.lower()
                lower.create_cpython_wrapper(release_gil=True)
            with _step():
                entry_point = context.get_executable(library, description, lower.env)
        return compiler.compile_result(
            typing_context=self.state.typingctx,
            target_context=self.state.targetctx,
            entry_point=entry_point,
            library=library,
            signature=typed.result(*arguments),
            objectmode=False,
            lifted=(),
            fndesc=description,
            environment=lower.env,
        )


class _Specialization:
    """A helper for one set of argument types.

    It is lowered only once a caller is, since type inference also asks about types that it later
    widens.
    """

    def __init__(self, function: Callable[..., Any], arguments: Any, inline: bool) -> None:
        with _step():
            typed = infer(target_context(), function, arguments)
        name = typed.code.func_id.unique_name
        self.signature, self._code = typed.result(*arguments), typed.code
        self._description = typed.description(lambda *_, **__: name, inline)
        self._library: HelperLibrary | None = None

    def emit_call(self, context: Any, build: Any, signature: Any, values: list[Any]) -> Any:
        if self._library is None:
            library = HelperLibrary(context.codegen(), self._description.qualname)
            with _step(), context.push_code_library(library):
                lowering.HelperLower(context, library, self._description, self._code).lower()
            self._library = library
        context.add_linking_libs([self._library])
        return lowering.call(context, build, self._description, values)


def register_helper(function: Callable[..., Any], inline: bool) -> None:
    """Let kernels call a function, with positional arguments."""

    def define(_: Any, *arguments: Any) -> Any:
        specialization = _Specialization(function, arguments, inline)
        return specialization.signature, specialization.emit_call

    CALLEES[function] = Callee(function.__qualname__, define)
