"""Operations on Dask arrays that work with and without Dask's `array.query-planning`.

With it, arrays are of another class, which has another constructor and lacks `from_delayed`,
`to_delayed` and indexing by an array. So these functions use only the protocol that all Dask
collections follow. Each array here has one chunk for each range of rows.

Importing this module imports Dask.
"""

import itertools
import operator
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph


class _NamedGraph(HighLevelGraph):
    def __dask_tokenize__(self) -> Any:
        """Without this, query planning would hash all the data that the graph holds."""
        return sorted(map(str, self.layers))


def unique_name(purpose: str) -> str:
    return f"gpukmeans-{purpose}-{uuid.uuid4().hex}"


def row_ranges(array: Any) -> list[tuple[int, int]]:
    """The start and stop of each chunk's rows."""
    return list(itertools.pairwise(itertools.accumulate(map(int, array.chunks[0]), initial=0)))


def chunk_keys(array: Any) -> list[Any]:
    return list(flatten(array.__dask_keys__()))


def optimized_graph(array: Any) -> Any:
    return array.__dask_optimize__(array.__dask_graph__(), array.__dask_keys__())


def to_delayed(array: Any) -> list[Delayed]:
    """Each chunk as a `Delayed`."""
    name = unique_name("chunks")
    graph = HighLevelGraph.from_collections(name, optimized_graph(array))
    return [Delayed(key, graph, layer=name) for key in chunk_keys(array)]


def from_delayed(chunks: Sequence[Delayed], sizes: Sequence[int], empty: Any) -> Any:
    """The array of these chunks, which have `sizes` rows. `empty` is like them, with no rows."""
    return _from_tasks([(_same, chunk.key) for chunk in chunks], chunks, sizes, empty)


def count_rows(chunks: Sequence[Delayed]) -> tuple[int, ...]:
    return dask.compute(*map(dask.delayed(len), chunks))


def with_known_sizes(array: Any) -> Any:
    """The array with the sizes of its chunks, which are computed if they are unknown."""
    if not np.isnan(array.size):
        return array
    if hasattr(array, "compute_chunk_sizes"):  # it keeps the keys, and so any persisted chunks
        return array.copy().compute_chunk_sizes()
    chunks = to_delayed(array.rechunk(dict.fromkeys(range(1, array.ndim), -1)))
    return from_delayed(chunks, count_rows(chunks), empty_chunk(array))


def _same(chunk: Any) -> Any:
    return chunk


def map_chunks(array: Any, functions: Sequence[Callable[[Any], Any]], empty: Any) -> Any:
    """Like `map_blocks`, with a function for each chunk. `empty` is a result with no rows."""
    tasks = list(zip(functions, chunk_keys(array), strict=True))
    return _from_tasks(tasks, [array], array.chunks[0], empty)


def empty_chunk(array: Any) -> Any:
    """An array of the chunks' library, dtype and width, with no rows."""
    return array._meta.reshape(0, *array.shape[1:])


def take_rows(array: Any, ids: np.ndarray) -> Any:
    """`array[ids]`, for sorted `ids`, of which there is at least one."""
    array = array.rechunk({1: -1})
    tasks, sizes = [], []
    for key, rows in zip(chunk_keys(array), row_ranges(array), strict=True):
        if len(own := ids[slice(*np.searchsorted(ids, rows))]):
            tasks.append((operator.itemgetter(own - rows[0]), key))
            sizes.append(len(own))
    return _from_tasks(tasks, [array], sizes, empty_chunk(array))


def _from_tasks(tasks: list[Any], inputs: Sequence[Any], sizes: Sequence[int], empty: Any) -> Any:
    """The array with a chunk for each task. The tasks refer to keys of the `inputs`."""
    row_shape = empty.shape[1:]
    chunks = tuple(sizes), *((size,) for size in row_shape)
    # An array of the right form is rebuilt with other tasks under its keys, as `persist` does.
    # `map_blocks` makes those keys unique, since `empty` ignores `name` under query planning.
    form = da.empty((sum(sizes), *row_shape), chunks=chunks, dtype=empty.dtype)
    form = form.map_blocks(_same, name=unique_name("array"), meta=empty, dtype=empty.dtype)
    rebuild, arguments = form.__dask_postpersist__()
    layer = dict(zip(chunk_keys(form), tasks, strict=True))
    graph = HighLevelGraph.from_collections(form.name, layer, dependencies=inputs)
    return rebuild(_NamedGraph(graph.layers, graph.dependencies), *arguments)
