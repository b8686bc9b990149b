"""Dask arrays: their chunks as parts, lazy results, and the rows of a job with no Dask cluster."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from array_api_compat import is_cupy_array, is_dask_array

from gpukmeans.backends.datatypes import Array, Profile, Setting
from gpukmeans.backends.device import Device
from gpukmeans.backends.partitioned.part import Part, Request
from gpukmeans.backends.partitioned.rows import PartitionedRows
from gpukmeans.backends.partitioned.streamed import StreamedRows, slice_weights
from gpukmeans.backends.protocol import ResidentRows
from gpukmeans.memory import budget
from gpukmeans.memory.budget import Keep, PartPlan
from gpukmeans.memory.estimate import MemoryEstimate
from gpukmeans.utils.dask_arrays import empty_chunk, map_chunks, row_ranges, to_delayed
from gpukmeans.utils.threads import dask_worker_threads

# Small chunks are merged up to this size, since each request has a fixed cost for each part. The
# size is an estimate that was not measured.
SMALL_PART_BYTES = 1 << 24


def row_chunks(array: Any) -> Any:
    """The array in chunks of whole rows, each of which is checked when it is computed."""
    array = array.rechunk({1: -1})
    if max(array.chunks[0]) > budget.MAX_PART_ROWS:
        array = array.rechunk({0: budget.MAX_PART_ROWS})
    checks = [partial(check_chunk, array.shape[1], array.dtype, *r) for r in row_ranges(array)]
    return map_chunks(array, checks, empty_chunk(array))


def check_chunk(width: int, dtype: np.dtype, start: int, stop: int, chunk: Any) -> Any:
    """Dask takes a chunk's type, shape and dtype on trust, and kernels must not."""
    where = f"the chunk of X from row {start}"
    if np.ma.is_masked(chunk):
        row, column = np.argwhere(chunk.mask)[0]
        raise ValueError(f"X has a masked value in row {start + row}, column {column}")
    if isinstance(chunk, np.ndarray):
        chunk = np.asarray(chunk)
    elif not is_cupy_array(chunk):
        raise TypeError(f"{where} must be a NumPy or CuPy array, not {type(chunk).__name__}")
    if chunk.shape != (stop - start, width):
        raise ValueError(f"{where} has shape {chunk.shape}, but X says {(stop - start, width)}")
    if chunk.size and not np.can_cast(chunk.dtype, dtype):
        raise TypeError(f"{where} has dtype {chunk.dtype}, but X says {dtype}")
    return chunk.astype(dtype.newbyteorder("="), copy=False)


def merge_chunks(array: Any, max_rows: int) -> Any:
    """The array with no empty chunks, and with neighbouring chunks merged up to `max_rows`."""
    sizes = [0]
    for size in map(int, array.chunks[0]):
        if size and sizes[-1] and sizes[-1] + size > max_rows:
            sizes.append(0)
        sizes[-1] += size
    return array.rechunk({0: tuple(sizes)})


class DaskRows(PartitionedRows):
    """Rows of a Dask array. Results with an entry for each row are Dask arrays, chunked alike."""

    array: Any  # from `row_chunks`
    worker_device: Device  # the one that works on the chunks

    def to_host(self, array: Array) -> np.ndarray:
        host = self.worker_device.host
        return host.send(array) if is_dask_array(array) else super().to_host(array)

    def map_rows(self, function: Callable[[ResidentRows], Array]) -> Array:
        weights = None if self.weights is None else self.to_host(self.weights)
        return self._lazy_answers(self._map_request(function), weights)

    def _lazy_answers(self, request: Request, weights: np.ndarray | None = None) -> Any:
        """The answers as a Dask array. It depends only on the caller's, so it outlives the fit."""
        array, ranges, device = self.array, row_ranges(self.array), self.worker_device
        # Dask needs the answers' dtype and shape in advance, so try the request on one row.
        one_row = np.ones((1, self.shape[1]), array.dtype)
        answer = partial(_answer_chunk, request, self.setting, len(ranges))
        empty = answer(device.host, None, None, 0, one_row)[:0]
        answer = partial(answer, device, empty)
        functions = [partial(answer, slice_weights(weights, *rows), rows[0]) for rows in ranges]
        return map_chunks(array, functions, _as_array_like(empty, array._meta))


def _answer_chunk(
    request: Request,
    setting: Setting,
    chunk_count: int,
    device: Device,
    empty_answer: Any,
    weights: np.ndarray | None,
    first_row: int,
    chunk: Any,
) -> Any:
    """One chunk's answer, from a temporary part that keeps nothing."""
    if not chunk.shape[0]:
        return _as_array_like(empty_answer, chunk)
    # Dask may run all chunks at once in this process, so they split its threads.
    threads = dask_worker_threads() or setting.threads
    setting = replace(setting, threads=max(1, threads // chunk_count))
    with device.activate() as device:
        plan = PartPlan(first_row, first_row + chunk.shape[0], Keep.NOTHING, setting.memory_limit)
        part = Part(chunk, weights, plan, setting, device)
        answer = part.answer(request)
        return _as_array_like(answer, chunk) if is_cupy_array(chunk) else part.to_host(answer)


def _as_array_like(array: Any, chunk: Any) -> Any:
    """The array in CuPy if the chunk is, and otherwise as it is."""
    if not is_cupy_array(chunk):
        return array
    import cupy

    return cupy.asarray(array)


class LocalDaskRows(DaskRows, StreamedRows):
    """A Dask array with no Dask cluster, streamed through one device.

    The chunks that fit in the budget are computed once, and the others in every pass.
    """

    def __init__(
        self, array: Any, weights: Any, setting: Setting, device: Device, estimate: MemoryEstimate
    ) -> None:
        self.array, self.worker_device = row_chunks(array), device
        estimate = estimate.on_device(device, array)
        allowed = budget.allowed_bytes(estimate, device, setting.memory_limit)
        max_rows = min(SMALL_PART_BYTES // estimate.row_bytes, budget.part_rows(estimate, allowed))
        parts = merge_chunks(self.array, max_rows)
        plans = budget.plan_parts(estimate, row_ranges(parts), allowed)
        super().__init__(parts, weights, setting, device, plans)

    def _scan(self) -> Profile:
        if self._local_device.is_host:
            # In a single call, Dask computes the chunks in parallel, and their shared inputs once.
            chunks = zip(self._parts, to_delayed(self._values), strict=True)
            kept = {part: chunk for part, chunk in chunks if part.keep is Keep.ROWS}
            for part, values in zip(kept, dask.compute(*kept.values()), strict=True):
                part.values = self._local_device.send(values)
        return super()._scan()

    def concatenate(self, request: Request) -> Array:
        answers = super().concatenate(request)
        chunks = self.array.chunks[0], *answers.shape[1:]
        return da.from_array(_as_array_like(answers, self.array._meta), chunks, name=False)

    # Ask the parts, since indexing the Dask array would compute the kept chunks again.
    _values_of = PartitionedRows._values_of
