"""Standard scaling, for dense rows of any kind."""

from typing import Any

import numpy as np

from gpukmeans.backends.datatypes import LARGEST_VALUE
from gpukmeans.inputs.moments import Moments, float_blocks, map_spans, merged
from gpukmeans.inputs.tables import Table
from gpukmeans.inputs.values import check_values


def standard_scaling(table: Table, weights: np.ndarray | None, threads: int) -> np.ndarray:
    """(2, d): the weighted means, then the standard deviations, with 1 for a constant column."""
    table.require_dense()
    _, means, deviations = merged(map_spans(_checked_moments, table.values, weights, threads))
    return np.stack([means, np.where(deviations, deviations, 1.0)])


def _checked_moments(span: Any, weights: np.ndarray | None, first_row: int) -> Moments:
    def of_block(block: slice, rows: np.ndarray) -> Moments:
        check_values(rows, "X", LARGEST_VALUE, first_row + block.start)
        return Moments.of(rows, None if weights is None else weights[block])

    return merged(of_block(*pair) for pair in float_blocks(span))
