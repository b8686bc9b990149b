"""Atomic operations and locks for kernels, none of which needs the GIL."""

import sys
from typing import Any

from llvmlite import ir
from numba import types

from gpukmeans.backends.cpu.runtime.emitter import I8, I32, Emitter, intrinsic, typed


@intrinsic
def atomic_load(_: Any, array: Any, offset: Any) -> Any:
    """Read an int64 with acquire order, which shows all that its writer wrote before it."""

    def emit(e: Emitter) -> Any:
        return e.build.load_atomic(e.address(0, e.number(1)), "acquire", 8)

    return typed(types.int64, (array, offset), emit)


@intrinsic
def compare_and_swap(_: Any, array: Any, offset: Any, old: Any, new: Any) -> Any:
    """Atomically replace an int64 if it is `old`. Returns whether it was."""

    def emit(e: Emitter) -> Any:
        pair = e.build.cmpxchg(e.address(0, e.number(1)), e.number(2), e.number(3), "seq_cst")
        return e.build.extract_value(pair, 1)

    return typed(types.boolean, (array, offset, old, new), emit)


@intrinsic
def yield_cpu(_: Any) -> Any:
    """Let any other thread that is ready have this core."""
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    return typed(types.void, (), lambda e: e.call(name, I32))


@intrinsic
def acquire(_: Any, lock: Any) -> Any:
    """Sleep until the lock at this address, from `PyThread_allocate_lock`, is free, and take it."""

    def emit(e: Emitter) -> None:
        e.call("PyThread_acquire_lock", I32, e.build.inttoptr(e.number(0), I8.as_pointer()), I32(1))

    return typed(types.void, (lock,), emit)


@intrinsic
def release(_: Any, lock: Any) -> Any:
    def emit(e: Emitter) -> None:
        pointer = e.build.inttoptr(e.number(0), I8.as_pointer())
        e.call("PyThread_release_lock", ir.VoidType(), pointer)

    return typed(types.void, (lock,), emit)
