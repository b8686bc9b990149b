"""The LLVM modules of helpers and kernels. Only a kernel's is optimised and assembled."""

from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary


def _defined(module: Any) -> list[Any]:
    return [function for function in module.functions if not function.is_declaration]


class _Library(JITCodeLibrary):
    def _optimize_functions(self, ll_module: Any) -> None:
        """Only move variables to registers, so that inlining copies less."""
        ll_module.data_layout = self.codegen._data_layout
        manager = binding.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
        manager.run(ll_module, self.codegen._pass_builder())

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
        self._own = {function.name for function in _defined(self._final_module)}
        super().finalize()

    def _optimize_final_module(self) -> None:
        """Numba's own runs LLVM's pipeline twice, to prune reference counts in between."""
        for function in _defined(self._final_module):
            if function.name not in self._own:
                function.linkage = "internal"  # so that it is dropped once it is inlined
        builder = self.codegen._pass_builder()
        builder.getModulePassManager().run(self._final_module, builder)
