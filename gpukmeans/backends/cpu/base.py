"""The forms of the rows that CPU kernels read, each made on first use and then cached.

The modules that launch kernels depend on this class, and `rows.CpuRows` depends on them.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.bounds import Frame, frame_of
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign import direct_int16, quantize_int8, quantize_int16
from gpukmeans.backends.cpu.assign.direct import StagingWorkspace
from gpukmeans.backends.cpu.assign.quantize_int8 import GemmLayout, GemmRows
from gpukmeans.backends.cpu.assign.quantize_int16 import Int16Quantizer
from gpukmeans.backends.cpu.runtime.launch import run, task_range
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.source import Source, source_of
from gpukmeans.backends.resident import ResidentRowsBase
from gpukmeans.utils.caching import cached_property

# The sizes of the samples that frames are fitted to. They are estimates: any frame is correct.
_FRAME_ROWS = 64
_FRAME_CENTERS = 40  # of those 64, in `frame_near`
# A screen sees a value near `LARGEST_VALUE` as far only if its frame fits much smaller values.
_MAX_FRAME_VALUE = 1e80


class CpuRowsBase(ResidentRowsBase):
    suits_int16 = True  # until a search finds too many rows that int16 cannot decide
    _int16_codes: np.ndarray | None = None
    _int16_columns: np.ndarray | None = None

    @cached_property
    def grids(self) -> tuple[np.ndarray, np.ndarray]:
        """The grids of the exact sums of points and of weights."""
        return np.array(self.profile.sum_grid()), np.array(self.profile.mass_grid())

    @cached_property
    def source(self) -> Source:
        return source_of(self.values, self.lengths, self.weights)

    def _sample(self, count: int) -> np.ndarray:
        """About `count` evenly spaced points."""
        total = len(self.values)
        return self.take(np.arange(0, total, ceil_div(total, count))).points()

    @cached_property
    def frame(self) -> Frame:
        sample = self._sample(_FRAME_ROWS)
        if self._profile is None and not np.abs(sample).max() < _MAX_FRAME_VALUE:
            self.check()
        return frame_of(sample, self.setting.cosine)

    def frame_near(self, centers: np.ndarray) -> Frame | None:
        """A frame that will suit later rows too, since it is mostly fitted to the (k, d) centres.

        Returns None if the sample holds a huge value or NaN.
        """
        some = centers[np.arange(_FRAME_CENTERS) * len(centers) // _FRAME_CENTERS]
        sample = np.concatenate([some, self._sample(_FRAME_ROWS - _FRAME_CENTERS)])
        fits = np.abs(sample).max() < _MAX_FRAME_VALUE
        return frame_of(sample, self.setting.cosine) if fits else None

    def gemm_rows(self, layout: GemmLayout, make: bool) -> GemmRows | None:
        """All rows in this layout, or None if they are not cached and `make` is false."""
        if make and layout not in self._gemm_rows:
            rows = GemmRows.of(len(self.values), layout, is_cache=True)
            shared, size = (self.source, self.frame, layout), rows.scratch.shape
            self.run(
                quantize_int8.encode_rows,
                task_range(len(self.values), quantize_int8.ROWS_PER_TASK),
                self.values.size / 2,
                lambda _: (*shared, rows._replace(scratch=aligned_zeros(size, np.int32))),
            )
            self._gemm_rows[layout] = rows
        return self._gemm_rows.get(layout)

    def int16_codes(self, quantizer: Int16Quantizer, make: bool) -> np.ndarray | None:
        """The int16 codes of all rows, or None if they are not cached and `make` is false."""
        if make and self._int16_codes is None:
            words, count = quantizer.buffer(len(self.values)), quantize_int16.ROWS_PER_TASK
            shared = self.source, quantizer, np.arange(count, dtype=np.int32), words
            tasks = task_range(len(self.values), count)
            self.run(quantize_int16.encode_rows, tasks, self.values.size / 4, lambda _: shared)
            self._int16_codes = words
        return self._int16_codes

    def int16_columns(self, quantizer: Int16Quantizer, make: bool) -> np.ndarray | None:
        """`int16_codes`, but stored by column."""
        if make and self._int16_columns is None:
            size = direct_int16.ROWS_PER_TASK, self.shape[1]
            columns = direct_int16.column_buffer(len(self.values), quantizer)
            self.run(
                direct_int16.encode_columns,
                task_range(len(self.values), direct_int16.ROWS_PER_TASK),
                len(self.values) * 2 + self.values.size / 4,
                lambda _: (self.source, quantizer, StagingWorkspace.of(*size), columns),
            )
            self._int16_columns = columns
        return self._int16_columns

    def abandon_int16(self) -> None:
        self.suits_int16, self._int16_codes, self._int16_columns = False, None, None

    @property
    def is_encoded(self) -> bool:
        has_int16 = self._int16_codes is not None or self._int16_columns is not None
        return has_int16 or bool(self._gemm_rows)

    @cached_property
    def _gemm_rows(self) -> dict[GemmLayout, GemmRows]:
        return {}

    def run(
        self, kernel: Any, tasks: range, nanoseconds: float, arguments: Any, results: Any = None
    ) -> None:
        run(kernel, tasks, nanoseconds, self.setting.threads, arguments, results)
