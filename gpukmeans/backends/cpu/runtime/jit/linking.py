"""LLVM modules of helpers and kernels. Only a kernel's is optimised and turned into machine code."""

from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary


def _run(library: Any, module: Any, *passes: str) -> None:
    manager = binding.create_new_module_pass_manager()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, library.codegen._pass_builder())


class _Library(JITCodeLibrary):
    def _optimize_functions(self, ll_module: Any) -> None:
        """Move variables to registers, so that inlining copies less."""
        _run(self, ll_module, "sroa", "simplify_cfg")

    def add_linking_library(self, library: Any) -> None:
        super().add_linking_library(library)
        if isinstance(library, HelperLibrary):
            self._linking_libraries += library._linking_libraries


class HelperLibrary(_Library):
    """A helper's code, without that of the functions that it calls."""

    def finalize(self) -> None:
        self._linking_libraries = list(dict.fromkeys(self._linking_libraries))
        self._shared_module, self._finalized = self._final_module, True


class KernelLibrary(_Library):
    """A kernel's code, with that of all the functions that it calls."""

    def finalize(self) -> None:
        self._exported = {function.name for function in self._final_module.functions if not function.is_declaration}
        super().finalize()

    def _optimize_final_module(self) -> None:
        module = self._final_module
        for function in module.functions:
            if not function.is_declaration and function.name not in self._exported:
                function.linkage = "internal"
        import os
        if d := os.environ.get("DUMP"):
            open(f"{d}/{self.name[:24]}-{id(self)}.bc", "wb").write(module.as_bitcode())
        builder = self.codegen._pass_builder()
        builder.getModulePassManager().run(module, builder)
