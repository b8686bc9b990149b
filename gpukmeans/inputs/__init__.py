"""Anything array-like in, checked arrays out; and results back in the caller's library."""

from gpukmeans.inputs.arguments import aligned, as_amounts, as_centers, as_scaling, as_weights
from gpukmeans.inputs.frames import is_a, is_frame, names_of, read_frame, refuse_lazy_frame
from gpukmeans.inputs.origins import NUMPY, Origin, to_numpy, viewed
from gpukmeans.inputs.tables import Table, as_table

__all__ = [
    "NUMPY",
    "Origin",
    "Table",
    "aligned",
    "as_amounts",
    "as_centers",
    "as_scaling",
    "as_table",
    "as_weights",
    "is_a",
    "is_frame",
    "names_of",
    "read_frame",
    "refuse_lazy_frame",
    "to_numpy",
    "viewed",
]
