"""What parts need of the device that works on them. A device can be sent to another process."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array

from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.resident import ResidentRowsBase
from gpukmeans.memory import free
from gpukmeans.utils.caching import cached_property

_SCREEN_BYTES_PER_ROW = 128 + 16 + 52  # its padding, its facts, and its candidates


@dataclass(frozen=True)
class Cpu:
    name = "cpu"

    @property
    def rows(self) -> type[ResidentRowsBase]:
        from gpukmeans.backends.cpu.rows import CpuRows

        return CpuRows

    def current(self) -> AbstractContextManager["Cpu"]:
        return nullcontext(self)

    def aside(self) -> AbstractContextManager[None]:
        """For a helper thread, whose copies are to overlap the work."""
        return nullcontext()

    def free_bytes(self) -> int:
        _ = self.rows  # Numba takes its share first
        return free.free_bytes()

    def screen_bytes(self, width: int) -> int:
        """What one pass takes for each row, to screen at full speed."""
        return 0

    def reads_in_place(self, values: Any) -> bool:
        return (
            isinstance(values, np.ndarray)
            and values.flags.c_contiguous
            and values.flags.aligned
            and values.dtype.isnative
        )

    def send(self, values: Any, threads: int = 1) -> Array:
        """The values as kernels read them. Any thread may call this."""
        if self.reads_in_place(values):
            return np.asarray(values)
        values = computed(values)
        if is_cupy_array(values):
            values.device.synchronize()  # they may come from a stream of one of Dask's threads
            values = values.get()
        return np.require(np.asarray(values), values.dtype.newbyteorder("="), ["C", "A"])


@dataclass(frozen=True)
class Gpu:
    number: int | None = None  # None is the one that is current in the process that does the work

    def __reduce__(self) -> tuple[Any, ...]:
        return Gpu, (self.number,)

    @property
    def name(self) -> str:
        return "cuda" if self.number is None else f"cuda:{self.number}"

    @property
    def rows(self) -> type[ResidentRowsBase]:
        from gpukmeans.backends.cuda.rows import CudaRows

        return CudaRows

    @contextmanager
    def current(self) -> Iterator["Gpu"]:
        """Gives this GPU with its number."""
        cuda = _cuda()
        gpu = Gpu(cuda.current_gpu()) if self.number is None else self
        with cuda.using(gpu.number):
            yield gpu

    @contextmanager
    def aside(self) -> Iterator[None]:
        with self.current(), self._copy_stream:
            yield
            self._copy_stream.synchronize()

    @cached_property
    def _copy_stream(self) -> Any:
        import cupy

        # CuPy pools memory by stream, so one stream serves the whole job.
        return cupy.cuda.Stream(non_blocking=True)

    def free_bytes(self) -> int:
        return _cuda().free_bytes()

    def screen_bytes(self, width: int) -> int:
        return 2 * width + _SCREEN_BYTES_PER_ROW  # with the float16 copy that tensor cores read

    def reads_in_place(self, values: Any) -> bool:
        return (
            is_cupy_array(values) and values.flags.c_contiguous and values.device.id == self.number
        )

    def send(self, values: Any, threads: int = 1) -> Array:
        return _cuda().send(computed(values), self.number, threads)


def _cuda() -> Any:
    from gpukmeans.backends import cuda

    return cuda


Device = Cpu | Gpu


def computed(values: Any) -> Any:
    """A NumPy or CuPy array, also for rows that are still to be computed."""
    if is_dask_array(values):
        values = values.compute()
        if is_cupy_array(values):  # Dask's threads have their own current streams
            values.device.synchronize()
        return values
    return values if is_cupy_array(values) else np.asarray(values)
