"""Notes that warn of likely mistakes: clustering codes or dates, or too short a range of k."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukmeans.cli.selection.column_roles import is_whole, lie_in
from gpukmeans.cli.selection.columns import ColumnSelection
from gpukmeans.utils.text import listed

# A column may hold category codes if it has at most this many distinct whole numbers, with this
# many rows for each on average. Both are rules of thumb, and decide only whether a note is shown.
_MAX_CODES = 10
_ROWS_PER_CODE = 10
_RECENT_DAYS = range(36_526, 49_310)  # a spreadsheet's numbers for the years 2000 to 2034


def advice(columns: ColumnSelection, choice: Any) -> Iterator[str]:
    measured = [] if columns.embedding else columns.used
    samples = {column.name: columns.cells.sample(column) for column in measured}
    codes = [name for name, sample in samples.items() if _may_be_codes(sample)]
    if codes and len(codes) < len(samples) and not columns.asked:
        yield (
            f"Clustered as quantities, with only a few whole values: {listed(codes, 6)}. "
            "If these are categories, leave them with --ignore or --label."
        )
    days = [name for name, sample in samples.items() if _may_be_days(sample)]
    if days and len(days) < len(samples) and not columns.asked:
        yield (
            f"Clustered as quantities, though a spreadsheet stores dates so: {listed(days, 6)}. "
            "If these are dates, leave them with --ignore."
        )
    if choice is not None and len(choice.ks) > 1 and choice.k == choice.ks[-1]:
        yield f"The best k is the largest tried; try a range such as -k {choice.k}-{3 * choice.k}."


def _may_be_codes(sample: np.ndarray) -> bool:
    most = min(_MAX_CODES, len(sample) // _ROWS_PER_CODE)
    return is_whole(sample) and 2 <= len(np.unique(sample)) <= most


def _may_be_days(sample: np.ndarray) -> bool:
    return len(sample) > 0 and is_whole(sample) and lie_in(sample, _RECENT_DAYS)
