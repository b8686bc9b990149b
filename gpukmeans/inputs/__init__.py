"""Check the caller's arguments and convert them to arrays, and convert results back."""

from gpukmeans.inputs.arguments import (
    as_amounts,
    as_centers,
    as_scaling,
    as_weights,
    in_column_order,
)
from gpukmeans.inputs.dataframes import is_a, is_frame, names_of, read_frame, refuse_lazy_frame
from gpukmeans.inputs.lists import list_column, read_lists
from gpukmeans.inputs.origins import NUMPY, Origin, to_numpy, viewed
from gpukmeans.inputs.scaling import standard_scaling
from gpukmeans.inputs.tables import Table, as_table, unscaled

__all__ = [
    "NUMPY",
    "Origin",
    "Table",
    "as_amounts",
    "as_centers",
    "as_scaling",
    "as_table",
    "as_weights",
    "in_column_order",
    "is_a",
    "is_frame",
    "joined",
    "list_column",
    "names_of",
    "read_frame",
    "read_lists",
    "refuse_lazy_frame",
    "standard_scaling",
    "to_numpy",
    "unscaled",
    "viewed",
]
