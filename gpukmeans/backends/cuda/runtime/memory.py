"""GPU memory: how much is free, and how arrays get there."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpukmeans.backends.cuda.runtime.allocator import current_allocator, is_out_of_memory

# Both are estimates, and have not been measured.
CHUNK_BYTES = 1 << 23  # of a pinned buffer
_MAX_SENDERS = 8  # one thread copies into pinned memory at a fraction of the bus's bandwidth


def free_bytes() -> int:
    """On the current GPU, with the unused blocks that can be released."""
    return current_allocator().free_bytes()


@contextmanager
def allocating_on(gpu: int) -> Iterator[None]:
    """Make a GPU current, with the library's allocator. Any lack of memory is a `MemoryError`."""
    import cupy

    try:
        with cupy.cuda.Device(gpu), current_allocator().active():
            cupy.cuda.runtime.setDevice(gpu)  # a new thread has no context for the driver's calls
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error) or type(error) is MemoryError:  # ours, or the host's
            raise
        raise MemoryError(
            f"GPU {gpu} has run out of memory ({str(error).strip()}). Free some of it, or pass the "
            "data as a NumPy array with a lower memory_limit, or with device='cpu'."
        ) from None


def send(values: Any, gpu: int, threads: int | None = None) -> Any:
    """A NumPy or CuPy array as a C-contiguous one on a GPU, not copied if it already is that."""
    import cupy

    if isinstance(values, cupy.ndarray):
        with values.device:
            values = cupy.ascontiguousarray(values)
            if values.device.id == gpu:
                return values
            cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Device(gpu):
        if isinstance(values, cupy.ndarray):
            copy = values.copy()
            cupy.cuda.get_current_stream().synchronize()  # before the source's memory is reused
            return copy
        dtype = values.dtype.newbyteorder("=")
        if values.nbytes <= CHUNK_BYTES:
            return cupy.asarray(np.array(values, dtype, order="C"), blocking=True)
        target = cupy.empty(values.shape, dtype)
        # Work that is still queued may be reading the block that the pool has just handed out.
        cupy.cuda.get_current_stream().synchronize()
        _send_chunks(values, target, min(threads or os.cpu_count() or 1, _MAX_SENDERS))
        return target


def _send_chunks(values: np.ndarray, target: Any, senders: int) -> None:
    """Each sender fills one pinned buffer while its other one is on the bus."""
    import cupy

    step = max(1, CHUNK_BYTES // values[0].nbytes)
    starts, shape = range(0, len(values), step), (step, *values.shape[1:])
    stopped = False

    def pinned() -> np.ndarray:
        size = step * values[0].size
        memory = cupy.cuda.alloc_pinned_memory(size * values.itemsize)
        return np.frombuffer(memory, target.dtype, size).reshape(shape)

    def send_share(sender: int) -> None:
        with target.device:
            stream, buffers = cupy.cuda.Stream(non_blocking=True), (pinned(), pinned())
            try:
                for index, start in enumerate(starts[sender::senders]):
                    if stopped:
                        break
                    chunk = values[start : start + step]
                    buffer = buffers[index % 2][: len(chunk)]
                    np.copyto(buffer, chunk)
                    stream.synchronize()
                    target[start : start + step].set(buffer, stream)
            finally:
                stream.synchronize()

    with ThreadPoolExecutor(senders) as pool:
        try:
            list(pool.map(send_share, range(min(senders, len(starts)))))
        finally:
            stopped = True  # so that Ctrl-C does not wait for the whole copy
