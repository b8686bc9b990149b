"""The forms of the rows that kernels read. Each is made on first use and then cached.

Launchers depend on this class, and `rows.CudaRows` depends on the launchers.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import frame_of
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign.anchors import Anchors, choose_anchors
from gpukmeans.backends.cuda.assign.quantize_float16 import (
    Float16Rows,
    allocate_rows,
    bind_encoding,
)
from gpukmeans.backends.cuda.runtime.launch import (
    NULL_FLOAT64,
    DeviceProperties,
    current_properties,
)
from gpukmeans.backends.cuda.runtime.namespace import namespace
from gpukmeans.backends.cuda.runtime.pointers import Pointer
from gpukmeans.backends.cuda.runtime.source import Framing, Source
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.resident import ResidentRowsBase
from gpukmeans.utils.caching import cached_property

MAX_ROWS = 2**31 - 1  # each can make two moves, which are numbered in 32 bits
_SAMPLE_ROWS = 128  # from which the frame and the anchors are chosen; an estimate


class Grid(NamedTuple):
    """The constants with which `exact.split` cuts a number into limbs."""

    constants: Pointer
    limbs: int


class CudaRowsBase(ResidentRowsBase):
    is_asynchronous = True
    latest_codes: Float16Rows | None = None

    @cached_property
    def xp(self) -> Any:  # type: ignore[override]
        return namespace()

    @cached_property
    def properties(self) -> DeviceProperties:
        return current_properties()

    @property
    def device(self) -> str:  # type: ignore[override]
        return f"cuda:{self.values.device.id}"

    def to_host(self, array: Array) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else np.asarray(array.get())

    def to_host_later(self, array: Array) -> Callable[[], np.ndarray]:
        import cupy

        memory, done = cupy.cuda.alloc_pinned_memory(array.nbytes), cupy.cuda.Event(False, True)
        copy = np.frombuffer(memory, array.dtype, array.size).reshape(array.shape)
        array.get(out=copy, blocking=False)
        done.record()

        def arrived() -> np.ndarray:
            done.synchronize()
            return copy

        # Were the copy dropped unread, its buffer could be reused before the GPU had written it.
        weakref.finalize(arrived, lambda _: done.synchronize(), copy)
        return arrived

    def contiguous(self, *arrays: Array) -> list[Array]:
        """C-contiguous arrays, as kernels need them. None stays None."""
        return [None if array is None else self.xp.ascontiguousarray(array) for array in arrays]

    @cached_property
    def source(self) -> Source:
        if (count := len(self.values)) > MAX_ROWS:
            raise ValueError(f"X has {count:,} rows; one GPU holds {MAX_ROWS:,} at most")
        values, lengths, weights = self.contiguous(self.values, self.lengths, self.weights)
        weights = NULL_FLOAT64 if weights is None else weights
        return Source(values, lengths, weights, *self.shape, self.tables)

    @cached_property
    def sample(self) -> tuple[np.ndarray, Array]:
        """Some points of all the tables, on the host and on the GPU."""
        step = ceil_div(len(self.values), _SAMPLE_ROWS)
        points = type(self)(self.contiguous(self.values[::step])[0], None, self.setting).points()
        return self.to_host(points), points

    @cached_property
    def framing(self) -> Framing:
        frame = frame_of(self.sample[0], self.setting.cosine)
        return Framing.of(frame, self.float32_centers and not self.setting.cosine, self.xp)

    @cached_property
    def _anchors(self) -> Anchors:
        return choose_anchors(self, self.source, self.framing, *self.sample)

    def codes(self, stride: int, anchored: bool) -> Float16Rows:
        """The rows in float16. Only the latest copy is cached."""
        anchors = self._anchors if anchored else Anchors.single(self.framing)
        held = self.latest_codes and (self.latest_codes.stride, self.latest_codes.anchors.number)
        if self.latest_codes is None or held != (stride, anchors.number):
            self.latest_codes = None  # so that the pool can reuse its memory
            self.latest_codes = allocate_rows(self.source, anchors, stride, self.xp)
            bind_encoding(self.source, self.framing, self.latest_codes)()
        return self.latest_codes

    def grid(self, constants: list[float]) -> Grid:
        return Grid(self.xp.asarray(np.array(constants)), len(constants))

    @cached_property
    def grids(self) -> tuple[Grid, Grid]:
        """The grids of the sums and of the mass, sent to the GPU in one copy."""
        of_sums, of_mass = self.profile.sum_grid(), self.profile.mass_grid()
        both, cut = self.grid(of_sums + of_mass).constants, len(of_sums)
        return Grid(both[:cut], cut), Grid(both[cut:], len(of_mass))
