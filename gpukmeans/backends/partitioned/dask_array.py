"""Dask arrays: chunks as parts, lazy results, and the fit on a scheduler with no cluster."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from array_api_compat import is_cupy_array, is_dask_array
from dask.highlevelgraph import HighLevelGraph

from gpukmeans.backends.datatypes import Array, Profile, Setting
from gpukmeans.backends.partitioned.part import Part, Request
from gpukmeans.backends.partitioned.rows import PartitionedRows
from gpukmeans.backends.partitioned.streamed import StreamedRows, sliced
from gpukmeans.backends.protocol import ResidentRows
from gpukmeans.memory import budget
from gpukmeans.memory.budget import Keep, MemoryEstimate, Share
from gpukmeans.placement.devices import Cpu, Device, computed

SMALL_PART_BYTES = 1 << 24  # smaller chunks are merged, since a visit costs each part some time


def row_chunks(array: Any) -> Any:
    """The array in chunks of whole rows, each of which is checked when it is computed."""
    array = array.rechunk({1: -1})
    if max(array.chunks[0]) > budget.MOST_PART_ROWS:
        array = array.rechunk({0: budget.MOST_PART_ROWS})
    check = partial(_checked, array.shape[1], array.dtype)
    checks = [partial(check, *rows) for rows in ranges_of(array)]
    return _map_chunks(array, checks, array._meta, array.shape[1:])


def _checked(width: int, dtype: np.dtype, start: int, stop: int, chunk: Any) -> Any:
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


def ranges_of(array: Any) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(map(int, array.chunks[0]), initial=0)))


def merged(array: Any, most_rows: int) -> Any:
    """The array with no empty chunks, and with neighbours joined up to `most_rows`."""
    sizes = [0]
    for size in map(int, array.chunks[0]):
        if size and sizes[-1] and sizes[-1] + size > most_rows:
            sizes.append(0)
        sizes[-1] += size
    return array.rechunk({0: tuple(sizes)})


def _map_chunks(
    array: Any, functions: Sequence[Callable[[Any], Any]], meta: Any, trailing: tuple[int, ...]
) -> Any:
    """Each chunk through its own function, which gives rows of shape `trailing`, like `meta`."""
    name = f"gpukmeans-{uuid.uuid4().hex}"
    tasks: dict[Any, Any] = {
        (name, index, *[0] * len(trailing)): (function, (array.name, index, 0))
        for index, function in enumerate(functions)
    }
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=[array])
    return da.Array(graph, name, (array.chunks[0], *((size,) for size in trailing)), meta=meta)


class DaskRows(PartitionedRows):
    """Results with an entry for each row are Dask arrays, in the row chunks of `chunks`."""

    chunks: Any  # from `row_chunks`
    worker_device: Device

    def to_host(self, array: Array) -> np.ndarray:
        return Cpu().send(array) if is_dask_array(array) else super().to_host(array)

    def map_rows(self, function: Callable[[ResidentRows], Array]) -> Array:
        weights = None if self.weights is None else self.to_host(self.weights)
        return self.lazily(self.applying(function), weights)

    def lazily(self, visit: Request, weights: np.ndarray | None = None) -> Any:
        """The answers as a recipe, which needs the caller's array and nothing that a fit keeps."""
        chunks, ranges = self.chunks, ranges_of(self.chunks)
        setting = replace(self.setting, threads=max(1, self.setting.threads // len(ranges)))
        one_row = np.ones((1, self.shape[1]), chunks.dtype)
        nothing = _answer(visit, setting, Cpu(), None, None, 0, one_row)[:0]
        answer = partial(_answer, visit, setting, self.worker_device, nothing)
        functions = [partial(answer, sliced(weights, slice(*rows)), rows[0]) for rows in ranges]
        return _map_chunks(chunks, functions, _beside(nothing, chunks._meta), nothing.shape[1:])


def _answer(
    visit: Request,
    setting: Setting,
    device: Device,
    nothing: Any,
    weights: np.ndarray | None,
    first_row: int,
    chunk: Any,
) -> Any:
    if not chunk.shape[0]:
        return _beside(nothing, chunk)
    with device.current() as device:
        share = Share(first_row, first_row + chunk.shape[0], Keep.NOTHING, setting.memory_limit)
        part = Part(chunk, weights, share, setting, device)
        answer = part.answer(visit)
        return _beside(answer, chunk) if is_cupy_array(chunk) else part.to_host(answer)


def _beside(array: Any, chunk: Any) -> Any:
    """The array in the chunk's library."""
    if not is_cupy_array(chunk):
        return array
    import cupy

    return cupy.asarray(array)


class LocalDaskRows(DaskRows, StreamedRows):
    """The chunks that fit are computed once, and the others in every pass."""

    def __init__(
        self,
        array: Any,
        weights: np.ndarray | None,
        setting: Setting,
        device: Device,
        demand: MemoryEstimate,
    ) -> None:
        self.chunks, self.worker_device = row_chunks(array), device
        demand = demand.on(device, array)
        allowed = budget.available(demand, device, setting.memory_limit)
        small = min(SMALL_PART_BYTES // demand.row_bytes, budget.part_rows(demand, allowed))
        parts = merged(self.chunks, small)
        shares = budget.allot(demand, ranges_of(parts), allowed)
        super().__init__(parts, weights, setting, device, shares)

    def _scan(self) -> Profile:
        if isinstance(self._home, Cpu):
            # Together, they are computed in parallel, and what they have in common only once.
            kept = [part for part in self._parts if part.keep is Keep.ROWS]
            recipes = [part.values.to_delayed(optimize_graph=False)[0, 0] for part in kept]
            for part, values in zip(kept, dask.compute(*recipes), strict=True):
                part.values = self._home.send(computed(values))
        return super()._scan()

    def join(self, visit: Request) -> Array:
        answers = super().join(visit)
        chunks = self.chunks.chunks[0], *answers.shape[1:]
        return da.from_array(_beside(answers, self.chunks._meta), chunks, name=False)

    _values_of = PartitionedRows._values_of
