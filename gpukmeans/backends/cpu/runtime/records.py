"""A record of a kernel call (see `task_queue`) for each thread, at the cost of recording two.

Python makes and records the arguments of threads 0 and 1 only. An array that these two do not share
is *workspace*. With more threads, each worker gets a copy of thread 1's record, and itself copies
the workspace before it first runs. So the caller's time hardly grows with the number of threads.

A record's arguments are followed by three words for each workspace array: the offset of the word
that points to its data, the offset of its copy in the thread's own memory, and its bytes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import typeof, types
from numba.core import cgutils

from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.emitter import I8, I64, Emitter, intrinsic, typed
from gpukmeans.backends.cpu.runtime.memory import CACHE_LINE
from gpukmeans.backends.cpu.runtime.simd import read, write
from gpukmeans.backends.cpu.runtime.task_queue import (
    ARGUMENTS,
    END,
    ENTRY,
    MAX_END,
    PENDING,
    RECORD_WORDS,
    WORKSPACE,
    address_of,
    replay,
)

Arguments = Callable[[int], tuple[Any, ...]]  # a thread's number -> its arguments after the queue

_DATA_WORD = object.__basicsize__ // 8  # NumPy's C API puts an array's data pointer here
_NO_RECORDS = np.empty((0, RECORD_WORDS), np.int64)
_overloads: dict[int, Any] = {}  # by the ENTRY that each records


@intrinsic
def _as_pointer(_: Any, address: Any) -> Any:
    def emit(e: Emitter) -> Any:
        return e.build.inttoptr(e.number(0), I64.as_pointer())

    return typed(types.CPointer(types.int64), (address,), emit)


@intrinsic
def _copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(e: Emitter) -> None:
        to, of = (e.build.inttoptr(e.number(at), I8.as_pointer()) for at in range(2))
        cgutils.raw_memcpy(e.build, to, of, e.number(2), 1)

    return typed(types.void, (target, source, count), emit)


def _unshared_arrays(
    first: tuple[Any, ...], second: tuple[Any, ...], found: dict[int, int]
) -> None:
    """Note the bytes, by its id, of each array in `second` that is not also in `first`."""
    for other, own in zip(first, second, strict=True):
        if own is other:
            continue
        if isinstance(own, tuple):
            _unshared_arrays(other, own, found)
        elif isinstance(own, np.ndarray) and own.size:
            found[id(own)] = own.nbytes


@kernel
def _list_workspace(records: Any, arrays: Any, row: int, row_bytes: int) -> int:
    """List the `_unshared_arrays` in thread 1's record, and return the bytes of their copies.

    Those in its `row` of the results are not workspace.
    """
    second, size = _as_pointer(address_of(records, RECORD_WORDS)), 0
    listed = second[END]
    for at in range(arrays.shape[1]):
        data, count = _as_pointer(arrays[0, at])[_DATA_WORD], arrays[1, at]
        if 0 <= data - row < row_bytes:
            continue
        for word in range(ARGUMENTS, second[END]):
            if second[word] == data and read(records, word) != data:  # perhaps twice
                second[listed], second[listed + 1], second[listed + 2] = word, size, count
                listed += 3
        size += (count | CACHE_LINE - 1) + 1
    second[PENDING] = (listed - second[END]) // 3
    return size


@kernel
def _copy_records(records: Any, workspace: Any, size: int, row: int, row_bytes: int) -> None:
    """Give each worker thread 1's record, `size` bytes of workspace, and its row of the results."""
    second = address_of(records, RECORD_WORDS)
    length = read(records, RECORD_WORDS + END) + 3 * read(records, RECORD_WORDS + PENDING)
    start = address_of(workspace, CACHE_LINE) & -CACHE_LINE
    for thread in range(1, len(records)):
        queue, end = thread * RECORD_WORDS, read(records, END)
        for word in range(length):
            value = read(records, RECORD_WORDS + word)
            if word < end and value != read(records, word):
                if value == second:  # the kernel's first argument is the record itself
                    value = address_of(records, queue)
                elif 0 <= value - row < row_bytes:
                    value += (thread - 1) * row_bytes
            write(records, queue + word, value)
        write(records, queue + WORKSPACE, start + (thread - 1) * size)


@helper
def replay_in_workspace(address: int) -> None:
    """`replay` the record at this address, having copied its workspace if that is still to do."""
    record = _as_pointer(address)
    for listed in range(record[END], record[END] + 3 * record[PENDING], 3):
        word, copy = record[listed], record[WORKSPACE] + record[listed + 1]
        _copy_bytes(copy, record[word], record[listed + 2])
        record[word] = copy
    record[PENDING] = 0
    replay(address)


def _same_overload(kernel: Any, record: np.ndarray, arguments: tuple[Any, ...]) -> Any:
    """The compiled function that made this record. It skips the type checks, which take longest."""
    entry = record.item(ENTRY)
    if entry not in _overloads:
        _overloads[entry] = kernel.compile(tuple(map(typeof, (record, *arguments))))
    return _overloads[entry]


class Records:
    """The records of one call, which are made as more threads take part.

    `arguments` is called for threads 0 and 1 at most. The two may differ only in contiguous arrays
    of equal shapes. What the caller wants to read afterwards must be in `results[thread]`.
    """

    def __init__(self, kernel: Any, arguments: Arguments, results: np.ndarray | None) -> None:
        self.kernel, self._arguments, self._results = kernel, arguments, results
        self.records = _NO_RECORDS
        self._recorded: list[tuple[Any, ...]] = []  # keeps alive what the records point to

    def record(self, used: int) -> None:
        """Make `records` for so many threads."""
        self._recorded += map(self._arguments, range(len(self._recorded), min(used, 2)))
        records = np.empty((used, RECORD_WORDS), np.int64)
        records[:2] = 0
        self.kernel(records[0], *self._recorded[0])
        if used > 1:
            overload = _same_overload(self.kernel, records[0], self._recorded[0])
            overload(records[1], *self._recorded[1])
        if used > 2:
            self._derive(records)
        self.records = records

    def _derive(self, records: np.ndarray) -> None:
        """Make all the workers' records from that of thread 1."""
        results, row = self._results, (0, 0)
        # An empty array has strides too, and they lead into the memory of other arrays.
        if results is not None and results.size:
            row = results[1].ctypes.data, results.strides[0]
        found: dict[int, int] = {}
        _unshared_arrays(self._recorded[0], self._recorded[1], found)
        assert 2 * 3 * len(found) <= RECORD_WORDS - MAX_END  # each may be passed twice
        size = _list_workspace(records, np.array([[*found], [*found.values()]], np.int64), *row)
        self._workspace = np.empty((len(records) - 1) * size + CACHE_LINE, np.uint8)
        _copy_records(records, self._workspace, size, *row)
