"""Read a column of equally long lists, which is how embeddings are stored, as a table."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.inputs.dataframes import column_names, is_a
from gpukmeans.inputs.shards import join_shards
from gpukmeans.inputs.values import is_missing

_MISSING = -1
_OTHER_DATAFRAMES = ("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")


class BadList(ValueError):
    def __init__(self, name: str, row: int, fault: str) -> None:
        super().__init__(name, row, fault)
        self.name, self.row, self.fault = name, row, fault

    def __str__(self) -> str:
        return f"row {self.row} of {self.name} {self.fault}"


class _Chunk(NamedTuple):
    lengths: np.ndarray  # of each cell's list, or `_MISSING` if the cell is not a list
    values: Callable[[], np.ndarray]  # gives all lists end to end, without a copy if possible


def list_column(data: Any) -> Any:
    """The column of lists, if `data` is one or has one as its only column. Otherwise None."""
    if isinstance(data, np.ndarray):
        return data if data.ndim == 1 and data.dtype == object and _holds_lists(data) else None
    if is_a(data, "pandas", "DataFrame") or is_a(data, "dask.dataframe", "DataFrame"):
        return list_column(data.iloc[:, 0]) if len(data.columns) == 1 else None
    if any(is_a(data, *kind) for kind in _OTHER_DATAFRAMES):
        return list_column(data[names[0]]) if len(names := column_names(data)) == 1 else None
    if is_a(data, "pandas", "Series"):
        if is_a(data.dtype, "pandas", "ArrowDtype"):
            return list_column(import_module("pyarrow").array(data))
        return list_column(data.to_numpy()) if data.dtype == object else None
    if is_a(data, "polars", "Series"):
        return data if data.dtype.base_type().__name__ in ("List", "Array") else None
    if is_a(data, "pyarrow", "Array") or is_a(data, "pyarrow", "ChunkedArray"):
        return data if is_list_type(data.type) else None
    if is_a(data, "dask.dataframe", "Series") and data.dtype.kind == "O":
        return data if list_column(_first_partition(data)) is not None else None
    return None


def is_list_type(arrow_type: Any) -> bool:
    """Whether an Arrow type is a list, or a tensor, which Arrow stores as a list."""
    return hasattr(getattr(arrow_type, "storage_type", arrow_type), "value_field")


def read_lists(column: Any, name: str, first_row: int = 0, width: int | None = None) -> Any:
    """The (n, d) array of a `list_column`.

    If the column is a later piece of a longer one, `first_row` is its offset, for messages, and
    `width` is the length that its lists must have.
    """
    if is_a(column, "dask.dataframe", "Series"):
        return _read_dask(column, name)
    matrices = []
    for lengths, values in _chunks(column):
        if not len(lengths):
            continue
        width = int(lengths[0]) if width is None else width
        for row in np.flatnonzero((lengths != width) | (lengths <= 0))[:1]:
            fault = f"has {lengths[row]} values, but the first row has {width}"
            faults = {_MISSING: "has no list of numbers", 0: "is an empty list"}
            raise BadList(name, first_row + int(row), faults.get(lengths[row], fault))
        matrices.append(_matrix(values(), len(lengths), width, name, first_row))
        first_row += len(lengths)
    return join_shards(matrices or [np.empty((0, width or 0))])


def _matrix(values: np.ndarray, count: int, width: int, name: str, first_row: int) -> np.ndarray:
    if values.size != count * width or (values.dtype == object and _holds_lists(values.ravel())):
        raise TypeError(f"{name} holds lists of lists; each row must be one list of numbers")
    if values.dtype == object:
        for at in np.flatnonzero([isinstance(value, str | bytes | dict) for value in values.flat]):
            raise BadList(name, first_row + int(at) // width, "holds a value that is no number")
        values = values.astype(np.float64)  # None becomes NaN
    return values.reshape(count, width)


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _holds_lists(cells: np.ndarray) -> bool:
    """Whether the first cell that is not missing is a list."""
    filled = (cell for cell in cells if _is_list(cell) or not is_missing(cell))
    return _is_list(next(filled, None))


def _chunks(column: Any) -> Iterator[_Chunk]:
    if isinstance(column, np.ndarray):
        lengths = np.array([len(cell) if _is_list(cell) else _MISSING for cell in column])
        yield _Chunk(lengths, lambda: np.array(column.tolist()))
    elif is_a(column, "polars", "Series"):
        yield from map(_polars_chunk, column.get_chunks())
    else:
        yield from map(_arrow_chunk, getattr(column, "chunks", [column]))


def _polars_chunk(series: Any) -> _Chunk:
    lists = series.arr if hasattr(series.dtype, "size") else series.list
    lengths = lists.len().cast(int).fill_null(_MISSING).to_numpy()
    return _Chunk(lengths, lambda: lists.explode().to_numpy())


def _arrow_chunk(array: Any) -> _Chunk:
    array = getattr(array, "storage", array)
    lengths = array.value_lengths().fill_null(_MISSING).to_numpy()
    return _Chunk(lengths, lambda: array.flatten().to_numpy(zero_copy_only=False))


def _first_partition(series: Any) -> Any:
    """The first partition of a Dask series that has rows, or else the last."""
    for partition in series.partitions:
        if len(found := partition.compute()):
            break
    return found


def _read_dask(series: Any, name: str) -> Any:
    import dask

    from gpukmeans.utils.dask_arrays import from_delayed

    first = read_lists(list_column(_first_partition(series)), name)
    # The first lists may hold Python integers and later ones fractions, so int64 becomes float64.
    width, dtype = first.shape[1], first.dtype if np.can_cast(first.dtype, np.float32) else float
    counts = series.map_partitions(len).compute().tolist()
    starts, blocks = np.cumsum([0, *counts]).tolist(), []
    for partition, start in zip(series.to_delayed(), starts, strict=False):
        blocks.append(dask.delayed(_read_partition)(partition, name, start, width, dtype))
    return from_delayed(blocks, counts, np.empty((0, width), dtype))


def _read_partition(series: Any, name: str, first_row: int, width: int, dtype: Any) -> np.ndarray:
    column = list_column(series)
    column = series.to_numpy(object) if column is None else column  # then `read_lists` raises
    values = np.asarray(read_lists(column, name, first_row, width))
    if values.size and not np.can_cast(values.dtype, dtype):
        raise BadList(name, first_row, f"holds {values.dtype}, but the first row holds {dtype}")
    return values.astype(dtype, copy=False)
