"""The library's own GPU allocator, which gives memory back to the driver between calls.

CuPy's pool keeps its peak for good, where PyTorch and JAX cannot use it. It also splits blocks, so
one small result can hold gigabytes. Here a large block is never split, and so can always be freed.
A call's last arrays are freed after the call has ended, so each applies the limit as it is freed.
"""

import gc
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

# The three sizes are estimates, and have not been measured.
# The share of a GPU's memory that stays cached: allocating gigabytes can take as long as a fit.
KEPT_SHARE = 1 / 16
_SMALL_BYTES = 1 << 16  # smaller arrays come from a private CuPy pool, which has less overhead
_SLACK_BYTES, _SLACK_SHARE = 1 << 20, 1 / 8  # how much larger than a request its block may be

_PER_THREAD_STREAM = 2  # CUDA's handle that means a different stream in each thread
# The wordings of CuPy's pool, the runtime, the driver, Thrust, cuBLAS, PyTorch and JAX.
_OUT_OF_MEMORY = re.compile("out of memory|cudaErrorMemoryAllocation|ALLOC_FAILED", re.IGNORECASE)

_allocators: dict[int, "Allocator"] = {}


def kept_bytes(total: int) -> int:
    """The most unused memory that stays allocated between calls, on a GPU that has `total`."""
    return int(total * KEPT_SHARE)


def is_out_of_memory(error: Exception) -> bool:
    return bool(_OUT_OF_MEMORY.search(str(error)))


def current_allocator() -> "Allocator":
    """The allocator of the current GPU."""
    import cupy

    gpu = cupy.cuda.runtime.getDevice()
    return _allocators.get(gpu) or _allocators.setdefault(gpu, Allocator(cupy, gpu))


class _Lease:
    """Owns an array's block, and returns it to the allocator when the array is freed."""

    __slots__ = "block", "give_back", "stream"

    def __init__(self, block: Any, stream: int, give_back: Callable[[Any, int], None]) -> None:
        self.block, self.stream, self.give_back = block, stream, give_back

    def __del__(self) -> None:
        self.give_back(self.block, self.stream)


class Allocator:
    """For one GPU. As in CuPy, a block is reused only on the stream that first had it."""

    def __init__(self, cupy: Any, gpu: int) -> None:
        self._cuda, self._gpu, self._default = cupy.cuda, gpu, cupy.get_default_memory_pool()
        self._total = cupy.cuda.runtime.memGetInfo()[1]
        self._small = cupy.cuda.MemoryPool(lambda size: self._pointer(self._new_block(size)))
        # By stream and size, the longest unused first.
        self._unused: dict[tuple[int, int], list[Any]] = {}
        self.held_bytes = 0  # in large blocks, used or not
        self._unused_bytes = self._calls = 0
        # An array can be freed in any thread at any time, even while that thread holds the lock.
        self._returned: deque[tuple[Any, int]] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Serve this thread's arrays, unless the caller has chosen an allocator such as RMM's."""
        allocator = self._cuda.get_allocator()
        owner = getattr(allocator, "__self__", None)
        if owner is self._default or isinstance(owner, Allocator):
            allocator = self._allocate
        with self._lock:
            self._calls += 1
        try:
            with self._cuda.using_allocator(allocator):
                yield
        finally:
            with self._lock:
                self._calls -= 1
                self._trim_if_idle()

    def free_bytes(self) -> int:
        """How much can certainly be allocated, within the limit of CuPy's pool.

        That pool's unused memory counts only if it has no arrays, since any block may be split.
        """
        free = self._cuda.runtime.memGetInfo()[0]
        free += 0 if self._default.used_bytes() else self._default.free_bytes()
        with self._lock:
            self._collect()
            return int(min(free + self._unused_bytes, self._room_under_limit()))

    def _room_under_limit(self) -> float:
        if not (limit := self._default.get_limit()):
            return float("inf")
        own = self.held_bytes - self._unused_bytes + self._small.used_bytes()
        return max(0, limit - self._default.used_bytes() - own)

    def _allocate(self, size: int) -> Any:
        if size < _SMALL_BYTES:
            return self._small.malloc(size)
        stream = self._cuda.get_current_stream().ptr
        stream = -threading.get_ident() if stream == _PER_THREAD_STREAM else stream
        with self._lock:
            self._collect()
            if size > self._room_under_limit():
                limit = self._default.get_limit()
                raise self._cuda.memory.OutOfMemoryError(size, self.held_bytes, limit)
            block = self._take(stream, size)
        if block is None:
            block = self._new_block(size)
            with self._lock:
                self.held_bytes += block.size
        lease = _Lease(block, stream, self._give_back)
        return self._pointer(self._cuda.UnownedMemory(block.ptr, size, lease, self._gpu))

    def _pointer(self, memory: Any) -> Any:
        return self._cuda.MemoryPointer(memory, 0)

    def _new_block(self, size: int) -> Any:
        try:
            return self._cuda.Memory(size)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()
        with self._lock:
            self._free_all_but(0)
        with suppress(RuntimeError):
            return self._cuda.Memory(size)
        return self._default.malloc(size).mem  # its unused blocks are the last resort

    def _give_back(self, block: Any, stream: int) -> None:
        self._returned.append((block, stream))
        if not self._calls and self._lock.acquire(blocking=False):
            try:
                self._trim_if_idle()
            finally:
                self._lock.release()

    # The rest need the lock.

    def _collect(self) -> None:
        while self._returned:
            block, stream = self._returned.popleft()
            key = stream, block.size
            self._unused[key] = [*self._unused.pop(key, ()), block]
            self._unused_bytes += block.size

    def _take(self, stream: int, size: int) -> Any:
        """Remove and return the smallest unused block that fits, or None."""
        if (stream, size) not in self._unused:
            most = size + max(_SLACK_BYTES, size * _SLACK_SHARE)
            sizes = [each for own, each in self._unused if own == stream and size < each <= most]
            if not sizes:
                return None
            size = min(sizes)
        blocks = self._unused[stream, size]
        if len(blocks) == 1:
            del self._unused[stream, size]
        self._unused_bytes -= size
        return blocks.pop()

    def _trim_if_idle(self) -> None:
        if not self._calls:
            self._free_all_but(kept_bytes(self._total))

    def _free_all_but(self, kept: int) -> None:
        """Dropping a block frees it, which waits for any kernel that still uses it."""
        self._collect()
        while self._unused_bytes > kept:
            self.held_bytes -= self._take(*next(iter(self._unused))).size
