"""pandas, Polars and Dask frames. Their errors name the column."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpukmeans.backends.protocol import LARGEST_VALUE

_NUMBER_OBJECTS = "boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float"
_NAMES_SHOWN = 5


def is_frame(data: Any) -> bool:
    return any(is_a(data, library, "DataFrame") for library in _READERS)


def read_frame(
    frame: Any, name: str, wanted: tuple[str, ...] | None
) -> tuple[Any, tuple[str, ...]]:
    """A frame's values and column names. If names are `wanted`, the columns come in that order."""
    library = next(library for library in _READERS if is_a(frame, library, "DataFrame"))
    columns = tuple(map(str, frame.columns))
    if wanted is not None and columns != wanted:
        order = _positions(columns, wanted, name)
        frame, columns = frame[:, order] if library == "polars" else frame.iloc[:, order], wanted
    if not columns:
        raise ValueError(f"{name} has no columns")
    values = _READERS[library](frame, name)
    if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size:
        _check_values(values, columns, name)
    return values, columns


def is_a(data: Any, library: str, kind: str) -> bool:
    """`isinstance`, with no import: a library that is not loaded has made no objects."""
    return isinstance(data, getattr(sys.modules.get(library), kind, ()))


def _not_numbers(name: str, column: Any, dtype: Any) -> TypeError:
    return TypeError(
        f"column {str(column)!r} of {name} holds {dtype}, not real numbers; drop it or encode it"
    )


def _pandas_values(frame: Any, name: str) -> np.ndarray:
    from pandas.api.types import infer_dtype

    dtypes, all_plain = set(), True
    for position, given in enumerate(frame.dtypes):
        dtype = getattr(given, "numpy_dtype", given)
        if dtype.kind not in "biuf":
            holds = infer_dtype(frame.iloc[:, position])
            if holds not in _NUMBER_OBJECTS:
                raise _not_numbers(name, frame.columns[position], f"{holds} values")
            dtype = np.float64
        dtypes.add(getattr(dtype, "subtype", dtype))
        all_plain = all_plain and dtype is given
    common = np.result_type(*dtypes)
    if all_plain or not frame.isna().to_numpy().any():
        return frame.to_numpy(common)
    return frame.astype(object).to_numpy(na_value=np.nan).astype(np.float64)


def _polars_values(frame: Any, name: str) -> np.ndarray:
    import polars

    casts: dict[str, Any] = {}
    for column, dtype in frame.schema.items():
        if dtype == polars.Boolean:
            casts[column] = polars.UInt8
        elif not dtype.is_numeric():
            raise _not_numbers(name, column, f"{dtype} values")
        elif dtype.is_decimal() or str(dtype).endswith("128"):
            casts[column] = polars.Float64
    return (frame.cast(casts) if casts else frame).to_numpy(order="c")  # a null becomes NaN


def _dask_values(frame: Any, name: str) -> Any:
    empty = _pandas_values(frame._meta, name)
    if not np.can_cast(empty.dtype, np.float32):
        # Dask only guesses at dtypes. These give the same result as float64, which holds any other.
        empty = empty.astype(np.float64)
    return frame.map_partitions(_partition_values, name, empty.dtype, meta=empty)


def _partition_values(partition: Any, name: str, dtype: np.dtype) -> np.ndarray:
    values, columns = read_frame(partition, f"a partition of {name}", None)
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


_READERS = {"pandas": _pandas_values, "polars": _polars_values, "dask.dataframe": _dask_values}


def _check_values(values: np.ndarray, columns: Sequence[str], name: str) -> None:
    if float(values.min()) >= -LARGEST_VALUE and float(values.max()) <= LARGEST_VALUE:
        return
    row, column = np.argwhere(~(np.abs(values) <= np.float64(LARGEST_VALUE)))[0]
    place, value = f"column {columns[column]!r} of {name}", values[row, column]
    if np.isnan(value):
        raise ValueError(f"{place} has a missing value (NaN) in row {row}")
    raise ValueError(
        f"{place} holds {value} in row {row}; "
        f"values must be finite and at most {LARGEST_VALUE:g} in size"
    )


def _positions(columns: Sequence[str], wanted: Sequence[str], name: str) -> list[int]:
    have, need = Counter(columns), Counter(wanted)
    faults = [
        f"{fault} {', '.join(map(repr, names[:_NAMES_SHOWN]))}"
        + (f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else "")
        for fault, names in (
            ("lacks", list(need - have)),
            ("also has", [column for column in have if column not in need]),
            ("repeats", [column for column, times in have.items() if times > 1]),
        )
        if names
    ]
    if faults:
        raise ValueError(f"the columns of {name} do not match by name: it {' and '.join(faults)}")
    position_of = {column: position for position, column in enumerate(columns)}
    return [position_of[column] for column in wanted]
