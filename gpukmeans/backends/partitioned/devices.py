"""What parts need of the device that works on them. A device can be sent to another process."""

import mmap
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array

from gpukmeans.backends.partitioned import memory
from gpukmeans.backends.protocol import Array
from gpukmeans.backends.resident import Resident
from gpukmeans.errors import DeviceError


@dataclass(frozen=True)
class Cpu:
    name = "cpu"

    @property
    def rows(self) -> type[Resident]:
        from gpukmeans.backends.cpu.rows import CpuRows

        return CpuRows

    def current(self) -> AbstractContextManager["Cpu"]:
        return nullcontext(self)

    def free_bytes(self) -> int:
        _ = self.rows  # Numba takes its share first
        return memory.free_bytes()

    def reads_in_place(self, values: Any) -> bool:
        return (
            isinstance(values, np.ndarray)
            and values.flags.c_contiguous
            and values.flags.aligned
            and values.dtype.isnative
        )

    def send(self, values: Any) -> Array:
        """The values as kernels read them. Any thread may call this."""
        if self.reads_in_place(values):
            return np.asarray(values)
        values = computed(values)
        if is_cupy_array(values):
            values = values.get()
        return np.require(values, values.dtype.newbyteorder("="), "CAE")


@dataclass(frozen=True)
class Gpu:
    number: int | None = None  # None is the one that is current in the process that does the work

    @property
    def name(self) -> str:
        return "cuda" if self.number is None else f"cuda:{self.number}"

    @property
    def rows(self) -> type[Resident]:
        return _cuda().CudaRows

    @contextmanager
    def current(self) -> Iterator["Gpu"]:
        """Gives this GPU with its number."""
        if obstacle := _cuda().obstacle():
            raise DeviceError(obstacle)
        number = _cuda().current_gpu() if self.number is None else self.number
        with _cuda().using(number):
            yield Gpu(number)

    def free_bytes(self) -> int:
        return _cuda().free_bytes()

    def reads_in_place(self, values: Any) -> bool:
        return (
            is_cupy_array(values) and values.flags.c_contiguous and values.device.id == self.number
        )

    def send(self, values: Any) -> Array:
        return _cuda().send(computed(values), self.number)


def _cuda() -> Any:
    from gpukmeans.backends import cuda

    return cuda


Device = Cpu | Gpu


def is_mapped(values: Any) -> bool:
    while isinstance(values, np.ndarray):
        values = values.base
    return isinstance(values, mmap.mmap)


def computed(values: Any) -> Any:
    """A NumPy or CuPy array, also for rows that are still to be computed."""
    if is_dask_array(values):
        return values.compute()
    return values if is_cupy_array(values) else np.asarray(values)
