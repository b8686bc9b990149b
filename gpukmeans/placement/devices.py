"""The CPU and the GPU, as implementations of `backends.device.Device`, which documents them.

Each backend is imported on first use, since loading Numba or CuPy is slow.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from gpukmeans.backends import cuda
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.resident import ResidentRowsBase
from gpukmeans.inputs.origins import materialize
from gpukmeans.memory import free
from gpukmeans.utils.blocks import map_row_blocks
from gpukmeans.utils.caching import cached_property
from gpukmeans.utils.interrupts import deferred_interrupt

# What the GPU's screen holds for each row, besides 2 bytes a value: 128 bytes for the padding of
# its float16 copy, 16 for its statistics, and 52 for its candidate centres.
_SCREEN_BYTES_PER_ROW = 196


@dataclass(frozen=True)
class Cpu:
    name = "cpu"
    is_host = True

    @property
    def host(self) -> "Cpu":
        return self

    @property
    def new_rows(self) -> type[ResidentRowsBase]:
        from gpukmeans.backends.cpu.rows import CpuRows

        return CpuRows

    def activate(self) -> AbstractContextManager["Cpu"]:
        return nullcontext(self)

    def background_copies(self) -> AbstractContextManager[None]:
        return nullcontext()

    def free_bytes(self) -> int:
        _ = self.new_rows  # load Numba first, so that its memory does not count as free
        return free.free_bytes()

    def screen_bytes(self, width: int) -> int:
        return 0

    def reads_in_place(self, values: Any) -> bool:
        if not isinstance(values, np.ndarray):
            return False
        return values.flags.c_contiguous and values.flags.aligned and values.dtype.isnative

    def send(self, values: Any, threads: int = 1) -> Array:
        if self.reads_in_place(values):
            return np.asarray(values)
        values = materialize(values)
        if is_cupy_array(values):
            values.device.synchronize()  # they may come from a stream of one of Dask's threads
            values = values.get()
        dtype = values.dtype.newbyteorder("=")
        if threads == 1 or values.ndim != 2 or self.reads_in_place(values):
            return np.require(values, dtype, ["C", "A"])
        copy = np.empty(values.shape, dtype)
        map_row_blocks(lambda rows: np.copyto(copy[rows], values[rows]), copy.shape, threads)
        return copy


@dataclass(frozen=True)
class Gpu:
    number: int | None = None  # None means the current GPU of the process that does the work
    is_host = False
    host = Cpu()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gpu, (self.number,)  # without the cached stream

    @property
    def name(self) -> str:
        return "cuda" if self.number is None else f"cuda:{self.number}"

    @property
    def new_rows(self) -> type[ResidentRowsBase]:
        with deferred_interrupt():  # Numba cannot be imported again after an interruption
            from gpukmeans.backends.cuda.rows import CudaRows

        return CudaRows

    @contextmanager
    def activate(self) -> Iterator["Gpu"]:
        with cuda.using(number := self._actual_number()):
            yield Gpu(number) if self.number is None else self

    def _actual_number(self) -> int:
        return cuda.current_gpu() if self.number is None else self.number

    @contextmanager
    def background_copies(self) -> Iterator[None]:
        with self.activate(), self._copy_stream:
            yield
            self._copy_stream.synchronize()

    @cached_property
    def _copy_stream(self) -> Any:
        import cupy

        # CuPy pools memory by stream, so one stream serves the whole job.
        return cupy.cuda.Stream(non_blocking=True)

    def free_bytes(self) -> int:
        return cuda.free_bytes()

    def screen_bytes(self, width: int) -> int:
        return 2 * width + _SCREEN_BYTES_PER_ROW  # with the float16 copy that tensor cores read

    def reads_in_place(self, values: Any) -> bool:
        return (
            is_cupy_array(values) and values.flags.c_contiguous and values.device.id == self.number
        )

    def send(self, values: Any, threads: int = 1) -> Array:
        return cuda.send(materialize(values), self._actual_number(), threads)
