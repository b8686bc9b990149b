"""Read the data frames of any library, through Narwhals. Errors name the column at fault."""

import sys
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from typing import Any

import numpy as np

from gpukmeans.backends.datatypes import LARGEST_VALUE
from gpukmeans.inputs.values import first_out_of_range, range_error
from gpukmeans.utils.blocks import map_row_blocks
from gpukmeans.utils.interrupts import deferred_interrupt
from gpukmeans.utils.text import listed

_REAL = Real, Decimal, np.bool
_NAMES_SHOWN = 5


def is_a(data: Any, library: str, kind: str) -> bool:
    """`isinstance` without importing the library. If it is not loaded, `data` is not from it."""
    return isinstance(data, getattr(sys.modules.get(library), kind, ()))


def is_dataframe(data: Any) -> bool:
    return hasattr(type(data), "columns")


def column_names(df: Any) -> tuple[str, ...]:
    is_arrow = hasattr(type(df), "column_names")  # Arrow's `columns` are the data, not the names
    return tuple(map(str, df.column_names if is_arrow else df.columns))


def read_dataframe(
    df: Any, name: str, wanted: tuple[str, ...] | None, categories: bool = False, threads: int = 1
) -> tuple[Any, tuple[str, ...]]:
    """A data frame's values and column names, in the order of `wanted` if that is given.

    With `categories`, a categorical column is accepted if its categories are numbers.
    """
    if is_a(df, "dask.dataframe", "DataFrame"):
        return _read_dask(df, name, wanted)
    wrapped, columns = _wrap(df, name), column_names(df)
    if wanted is not None and columns != wanted:
        wrapped, columns = wrapped[:, _positions(columns, wanted, name)], wanted
    if not columns:
        raise ValueError(f"{name} has no columns")
    if _is_mostly_sparse(wrapped.to_native()):
        return _sparse_values(wrapped, columns, name, categories), columns
    kind, *others = set(wrapped.schema.dtypes())
    if wrapped.implementation.is_pandas() and kind.is_float() and not others:
        values = wrapped.to_numpy()  # a view, which can be streamed
    else:
        pairs = zip(wrapped.iter_columns(), columns, strict=True)
        values = _stack_columns([_numbers(*pair, name, categories) for pair in pairs], threads)
    if values.dtype.kind == "f":
        _check_values(values, columns, name, threads)
    return values, columns


def refuse_lazy_dataframe(data: Any, name: str) -> None:
    """Raise for a lazy data frame such as Polars', whose shape is unknown. Dask's is allowed."""
    if is_dataframe(data) and not hasattr(data, "__dask_graph__"):
        _wrap(data, name)


@cache
def _narwhals() -> Any:
    """Import Narwhals on first use, so that callers with plain arrays never pay for it."""
    with deferred_interrupt():
        return import_module("narwhals.stable.v2")


def _wrap(df: Any, name: str) -> Any:
    """An eager Narwhals data frame. If names repeat, which it forbids, the columns are numbered."""
    nw = _narwhals()
    if is_a(df, "pyarrow", "RecordBatch"):
        df = import_module("pyarrow").table(df)
    try:
        wrapped = nw.from_native(df)
    except nw.exceptions.DuplicateError:
        numbers = [*map(str, range(len(df.columns)))]
        if hasattr(df, "set_axis"):  # pandas
            return _wrap(df.set_axis(numbers, axis=1), name)
        return _wrap(df.rename_columns(numbers), name)
    if not isinstance(wrapped, nw.DataFrame):
        raise TypeError(f"{name} is a lazy frame; collect its rows first, as by {name}.collect()")
    return wrapped


def _numbers(series: Any, column: str, name: str, categories: bool) -> np.ndarray:
    """One column as a NumPy array of real numbers, with NaN for missing values."""
    nw = _narwhals()
    if series.dtype in (nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    is_refused = series.dtype.is_nested() or (series.dtype == nw.Categorical and not categories)
    values = None if is_refused else series.to_numpy()
    if values is not None and values.dtype == object:
        values = np.where(series.is_null().to_numpy(), np.nan, values)
        if all(issubclass(kind, _REAL) for kind in set(map(type, values))):
            values = values.astype(np.float64)
    if values is None or values.dtype.kind not in "biuf":
        first = series[0] if len(series) else None
        if series.dtype in (nw.List, nw.Array) or isinstance(first, list | np.ndarray):
            raise TypeError(
                f"column {column!r} of {name} holds lists; to cluster those, "
                f"pass {name}[{column!r}], and otherwise drop it"
            )
        raise TypeError(
            f"column {column!r} of {name} holds {str(series.dtype).lower()} values, "
            "not real numbers; drop it or encode it"
        )
    return values


def _stack_columns(columns: Sequence[np.ndarray], threads: int) -> np.ndarray:
    dtype = np.result_type(*{column.dtype for column in columns})
    values = np.empty((len(columns[0]), len(columns)), dtype)

    def transpose(rows: slice) -> None:
        values[rows] = np.array([column[rows] for column in columns], dtype).T

    map_row_blocks(transpose, values.shape, threads)
    return values


def _omits_zeros(dtype: Any) -> bool:
    return (
        is_a(dtype, "pandas", "SparseDtype")
        and dtype.kind in "biuf"
        and isinstance(dtype.fill_value, _REAL)
        and dtype.fill_value == 0
    )


def _is_mostly_sparse(df: Any) -> bool:
    """Whether most columns are pandas' sparse ones, which Narwhals would make dense."""
    if not is_a(df, "pandas", "DataFrame"):
        return False
    return 2 * sum(map(_omits_zeros, df.dtypes)) > df.shape[1] and bool(find_spec("scipy"))


def _sparse_values(wrapped: Any, columns: Sequence[str], name: str, categories: bool) -> Any:
    from scipy.sparse import csc_array

    rows, values = [], []
    for series, column in zip(wrapped.iter_columns(), columns, strict=True):
        if _omits_zeros((stored := series.to_native().array).dtype):
            rows.append(stored.sp_index.indices)
            values.append(stored.sp_values)
        else:
            dense = _numbers(series, column, name, categories)
            rows.append(np.flatnonzero(dense))
            values.append(dense[rows[-1]])
        _check_values(values[-1][:, None], [column], name, rows=rows[-1])
    starts = np.cumsum([0, *map(len, rows)])
    return csc_array((np.concatenate(values), np.concatenate(rows), starts), wrapped.shape)


def _read_dask(df: Any, name: str, wanted: tuple[str, ...] | None) -> tuple[Any, tuple[str, ...]]:
    import dask

    from gpukmeans.utils.dask_arrays import count_rows, from_delayed

    empty, columns = read_dataframe(df._meta, name, wanted)
    # Dask's dtypes are only a guess. If float32 cannot hold the guess, the fit is in float64
    # anyway, so ask for float64, which also holds the values if the guess is wrong.
    empty = np.empty(empty.shape, empty.dtype if np.can_cast(empty.dtype, np.float32) else float)
    read = dask.delayed(partial(_partition_values, name=name, columns=columns, dtype=empty.dtype))
    chunks = [read(partition) for partition in df.to_delayed()]
    return from_delayed(chunks, count_rows(chunks), empty), columns


def _partition_values(
    partition: Any, name: str, columns: tuple[str, ...], dtype: np.dtype
) -> np.ndarray:
    values = read_dataframe(partition, f"a partition of {name}", columns)[0]
    values = values if isinstance(values, np.ndarray) else values.toarray()
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
    for row, column in np.argwhere(cast != values)[:1]:
        raise TypeError(
            f"column {columns[column]!r} of {name} holds {values[row, column]}, but the frame's "
            f"dtypes say {dtype}; pass {name}.astype(float)"
        )
    return cast


def _check_values(
    values: np.ndarray, columns: Sequence[str], name: str, threads: int = 1, rows: Any = None
) -> None:
    """Raise for NaN or a huge value. For a sparse column, `rows` gives each value's row."""
    if found := first_out_of_range(values, LARGEST_VALUE, threads):
        column = f"column {columns[found[1]]!r} of {name}"
        row = f"row {found[0] if rows is None else rows[found[0]]}"
        if np.isnan(values[found]):
            raise ValueError(f"{column} has a missing value (NaN) in {row}")
        raise range_error(column, values[found], row, LARGEST_VALUE)


def _positions(columns: Sequence[str], wanted: Sequence[str], name: str) -> list[int]:
    """The position of each wanted name. Raises unless both have the same names, once each."""
    have, need = Counter(columns), Counter(wanted)
    mismatches = {
        "lacks": list(need - have),
        "also has": [column for column in have if column not in need],
        "repeats": [column for column, times in have.items() if times > 1],
    }
    faults = [
        f"{fault} {listed([*map(repr, names)], _NAMES_SHOWN)}"
        for fault, names in mismatches.items()
        if names
    ]
    if faults:
        raise ValueError(f"the columns of {name} do not match by name: it {' and '.join(faults)}")
    position_of = {column: position for position, column in enumerate(columns)}
    return [position_of[column] for column in wanted]
