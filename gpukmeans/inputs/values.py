"""Find bad values in what no backend scans, or where a message can say more than a backend's."""

from typing import Any

import numpy as np

from gpukmeans.utils.blocks import map_row_blocks


def first_out_of_range(rows: np.ndarray, limit: float, threads: int = 1) -> tuple[int, int] | None:
    """The row and the column of the first value that is NaN or beyond ±`limit`, if there is one."""
    # Blocks of the memory are faster to read than blocks of the rows, if that holds columns.
    stored = rows.ravel(order="K")[:, None] if rows.flags.forc else rows

    def is_in_range(block: slice) -> bool:
        return float(stored[block].min()) >= -limit and float(stored[block].max()) <= limit

    if not rows.size or all(map_row_blocks(is_in_range, stored.shape, threads)):
        return None
    row, column = np.argwhere(~(np.abs(rows.astype(np.float64, copy=False)) <= limit))[0]
    return row, column


def check_values(rows: np.ndarray, name: str, limit: float, first_row: int = 0) -> None:
    if found := first_out_of_range(rows, limit):
        row, column = found
        raise range_error(name, rows[found], f"row {first_row + row}, column {column}", limit)


def range_error(name: str, value: Any, place: str, limit: float) -> ValueError:
    return ValueError(
        f"{name} holds {value} in {place}; values must be finite and at most {limit:g} in size"
    )


def is_missing(cell: Any) -> bool:
    """Whether it is None, NaN, or pandas' NA, whose comparisons are neither true nor false."""
    is_itself = cell == cell
    return cell is None or not (isinstance(is_itself, bool | np.bool) and is_itself)
