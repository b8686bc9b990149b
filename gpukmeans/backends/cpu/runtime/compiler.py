"""How the CPU kernels are compiled and cached."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from numba.core import config, event
from numba.core.registry import CPUDispatcher

from gpukmeans.backends.common import bounds, exact, integers
from gpukmeans.backends.common.digest import source_digest
from gpukmeans.backends.cpu.runtime.cache import KernelCache
from gpukmeans.backends.cpu.runtime.jit.pipeline import KernelCompiler, register_helper
from gpukmeans.errors import DeviceError
from gpukmeans.utils.interrupts import deferred_interrupt
from gpukmeans.utils.terminal import CompileNotice

# Numba's runtime (NRT) is off, so that threads do not contend for reference counts.
_OPTIONS = {"nopython": True, "_nrt": False}

_DIGEST = source_digest("cuda", "partitioned")  # of all backends but these
_notice = CompileNotice("kernels for this CPU")
may_compile = ContextVar("may_compile", default=True)


class NotCompiled(Exception):
    """A kernel is neither loaded nor cached, and `may_compile` is false."""


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk.

    It cannot allocate, so its caller passes it workspaces. `jit` says what else it cannot do.
    """
    # Numba notices changes to a kernel's own file only, not to the code that it calls.
    function.__qualname__ += f"_{_DIGEST}"
    # Under NUMBA_DISABLE_JIT, `njit` would return the function, whose intrinsics Python cannot run.
    compiled: Any = CPUDispatcher(function, {}, dict(_OPTIONS), KernelCompiler)
    with suppress(RuntimeError):  # no folder can be written to
        compiled._cache = KernelCache(function, _DIGEST)
    compiled._compiler.compile = _after_cache_miss()(compiled._compiler.compile)
    compiled.compile = _interrupted_between_passes()(compiled.compile)
    return compiled


@contextmanager
def _after_cache_miss() -> Iterator[None]:
    if not may_compile.get():
        raise NotCompiled
    if config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise DeviceError("this job needs Numba's compiler, so unset NUMBA_DISABLE_JIT")
    with _notice.compiling(), _no_garbage_collection():
        yield


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The compiler makes so many objects that collecting them took an eighth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _interrupted_between_passes() -> Iterator[None]:
    """Hold Ctrl-C back until the compiler is between two passes.

    At other times it can break one of Numba's late imports for good, or be lost in LLVM.
    """
    listener: Any = event.RecordingListener()
    with deferred_interrupt() as deliver, event.install_listener("numba:run_pass", listener):
        listener.on_start, listener.on_end = lambda _: _notice.check(), lambda _: deliver()
        yield


def helper(function: Callable[..., Any]) -> Any:
    """Let kernels call a function, which is inlined."""
    register_helper(function, inline=True)
    return function


def subroutine(function: Callable[..., Any]) -> Any:
    """Let kernels call a function that is too long to inline."""
    register_helper(function, inline=False)
    return function


for _shared in (*exact.SCALAR_RULES, *bounds.SCALAR_RULES, *integers.SCALAR_RULES):
    helper(_shared)
