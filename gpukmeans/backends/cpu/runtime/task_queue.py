"""The queues from which threads claim a kernel's tasks, and the recording of kernel calls.

A parallel kernel takes a *queue* as its first argument, and does all its work inside `for task in
claimed(queue)`. Each thread has a queue of its own, an int64 array with this layout:

    NEXT        the first task that nobody has claimed; threads increment it atomically
    STOP        the end of this queue's range of tasks
    LINK        the offset in words to the next thread's queue; the queues form a ring
    VICTIM      the offset in words to the queue that this thread is now taking tasks from
    ENTRY       the address of a function that repeats the recorded call, or 0
    END         the offset at which the recorded arguments end
    PENDING     the number of workspace arrays that are yet to be copied (see `records`)
    WORKSPACE   the address of the memory that they are copied to
    ARGUMENTS   from here on, the recorded arguments: a word for each scalar or pointer

Work stealing: a thread starts with a VICTIM of 0, which is its own queue. When that is empty it
follows LINK and takes tasks from the next queue, until the ring leads back to its own. So all tasks
get done even if only one thread ever runs.

Recording: Numba takes longer to check and unpack a kernel's arguments than a small pass takes to
run, and holds the GIL meanwhile. So `records.Records` calls the kernel once with a zeroed queue.
That call finds no tasks, but `claimed` sees that ENTRY is 0 and stores the unpacked arguments in
the queue, which is then a *record*. Any thread can `replay` a record without the GIL, for as long
as the caller keeps the arguments alive.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from gpukmeans.backends.cpu.runtime.emitter import I8, I64, Emitter, intrinsic, typed

NEXT, STOP, LINK, VICTIM, ENTRY, END, PENDING, WORKSPACE = range(8)
ARGUMENTS = 16  # keeps the arguments off the cache lines that other threads write to
MAX_END = 768  # enough for the arguments of any kernel, as `_record_call` asserts
RECORD_WORDS = 1008  # leaves room for a list of workspace arrays

_REPLAY = ir.FunctionType(ir.VoidType(), [I64.as_pointer()])


def serial_queue(tasks: range) -> np.ndarray:
    """A queue for a direct call that does all the tasks. Its nonzero ENTRY prevents recording."""
    return np.array([tasks.start, tasks.stop, 0, 0, 1])


def _word(build: Any, words: Any, offset: Any) -> Any:
    return build.gep(words, [I64(offset) if isinstance(offset, int) else offset])


def _record_call(build: Any, queue: Any) -> None:
    """Store the arguments of the kernel being compiled, and an ENTRY that calls it with them."""
    kernel, module = build.function, build.module
    results, arguments = kernel.args[:2], kernel.args[2:]  # Numba's calling convention
    assert ARGUMENTS + len(arguments) <= MAX_END
    entry = ir.Function(module, _REPLAY, module.get_unique_name(f"replay.{kernel.name}"))
    entry.linkage = "internal"
    replay = ir.IRBuilder(entry.append_basic_block())
    passed = [replay.alloca(result.type.pointee) for result in results]
    for offset, argument in enumerate(arguments, ARGUMENTS):
        pointer = argument.type.as_pointer()
        build.store(argument, build.bitcast(_word(build, queue, offset), pointer))
        passed.append(replay.load(replay.bitcast(_word(replay, entry.args[0], offset), pointer)))
    replay.call(kernel, passed, attrs=("noinline",))
    replay.ret_void()
    build.store(build.ptrtoint(entry, I64), _word(build, queue, ENTRY))
    build.store(I64(ARGUMENTS + len(arguments)), _word(build, queue, END))


class _Claims(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("Claims", types.int64)


register_model(_Claims)(models.OpaqueModel)


@intrinsic
def claimed(_: Any, queue: Any) -> Any:
    """Iterate over a queue's tasks, and then over those left in the other threads' queues."""

    def emit(e: Emitter) -> Any:
        build, words = e.build, e.address(0, I64(0))
        with build.if_then(cgutils.is_null(build, build.load(_word(build, words, ENTRY)))):
            _record_call(build, words)
        return build.bitcast(words, I8.as_pointer())

    return typed(_Claims(), (queue,), emit)


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _claim(context: Any, build: Any, signature: Any, values: Any, result: Any) -> None:
    """The next task of `claimed`. If the current victim has none, move on round the ring."""
    own = build.bitcast(values[0], I64.as_pointer())
    attempt, move_on, done = (build.append_basic_block() for _ in range(3))
    build.branch(attempt)
    build.position_at_end(attempt)
    victim = build.load(_word(build, own, VICTIM))
    queue = _word(build, own, victim)
    task = build.atomic_rmw("add", _word(build, queue, NEXT), I64(1), "monotonic")
    found = build.icmp_signed("<", task, build.load(_word(build, queue, STOP)))
    build.cbranch(found, done, move_on)
    build.position_at_end(move_on)
    following = build.add(victim, build.load(_word(build, queue, LINK)))
    build.store(following, _word(build, own, VICTIM))
    build.cbranch(cgutils.is_null(build, following), done, attempt)
    build.position_at_end(done)
    result.set_valid(found)
    result.yield_(task)


@intrinsic
def address_of(_: Any, array: Any, offset: Any) -> Any:
    return typed(
        types.int64, (array, offset), lambda e: e.build.ptrtoint(e.address(0, e.number(1)), I64)
    )


@intrinsic
def replay(_: Any, address: Any) -> Any:
    """Make the call that is recorded in the queue at this address."""

    def emit(e: Emitter) -> None:
        queue = e.build.inttoptr(e.number(0), I64.as_pointer())
        entry = e.build.load(_word(e.build, queue, ENTRY))
        e.build.call(e.build.inttoptr(entry, _REPLAY.as_pointer()), [queue])

    return typed(types.void, (address,), emit)
