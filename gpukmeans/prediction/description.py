"""What sets each cluster apart: its centre, against the mean and the spread of the rows."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import TINIEST
from gpukmeans.inputs.moments import Moments, float_blocks, map_spans, merged
from gpukmeans.inputs.options import thread_count
from gpukmeans.inputs.tables import Table, unscale
from gpukmeans.storage import Model
from gpukmeans.utils.text import (
    aligned_columns,
    display_width,
    format_numbers,
    generated_name,
    printable,
)

# The limits below are judgements of what a reader can use, not measurements.
MAX_PRINTED_CLUSTERS, MAX_PRINTED_COLUMNS = 50, 40  # that are printed
_MAX_TRAITS = 3
_MIN_DEVIATION = 0.3  # standard deviations; less is hard to see in the rows
_DOMINANT_SHARE = 0.9  # of the variance; one column with more draws a warning


class LabelledRows(NamedTuple):
    """A model, some rows, and their labels under it: what descriptions and plots start from."""

    model: Model
    table: Table  # in the model's column order and scale
    labels: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Description:
    """The result of `Clustering.describe`. It prints as a table.

    Attributes
    ----------
    columns : tuple of str
        The names of the columns.
    counts : numpy.ndarray of shape (k,)
        How many of the described rows are in each cluster.
    centers : numpy.ndarray of shape (k, d)
        The model's centres, in the units of the rows.
    deviations : numpy.ndarray of shape (k, d)
        Each centre minus the mean of the rows, in standard deviations of the rows.
    warning : str or None
        A text if one unscaled column holds nearly all the variance.
    """

    columns: tuple[str, ...]
    counts: np.ndarray
    centers: np.ndarray
    deviations: np.ndarray
    warning: str | None

    @property
    def traits(self) -> list[dict[str, float]]:
        """For each cluster, the columns in which it deviates most, with their deviations."""
        ranked = np.argsort(-np.abs(self.deviations), axis=1, kind="stable")[:, :_MAX_TRAITS]
        return [
            {self.columns[at]: float(own[at]) for at in best if abs(own[at]) >= _MIN_DEVIATION}
            for own, best in zip(self.deviations, ranked, strict=True)
        ]

    @property
    def is_embedding(self) -> bool:
        """Whether the columns are many and unnamed, so that no single one is worth showing."""
        width = len(self.columns)
        return width > MAX_PRINTED_COLUMNS and self.columns[-1] == generated_name(width - 1)

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), *([f"\nNote: {self.warning}"] if self.warning else [])])

    def _lines(self) -> Iterator[str]:
        counts, centers = self.counts[:MAX_PRINTED_CLUSTERS], self.centers[:MAX_PRINTED_CLUSTERS]
        names = () if self.is_embedding else self.columns[:MAX_PRINTED_COLUMNS]
        columns = [
            ["cluster", *map(str, range(len(counts)))],
            ["rows", *(f"{count:,}" for count in counts)],
            *([name, *format_numbers(centers[:, at].tolist())] for at, name in enumerate(names)),
        ]
        lines = aligned_columns(columns)
        if display_width(lines[0]) > shutil.get_terminal_size((100, 0)).columns:
            transposed = aligned_columns(list(zip(*columns, strict=True)))
            lines = min(lines, transposed, key=lambda table: display_width(table[0]))
        yield from lines
        k, width = self.centers.shape
        if len(counts) < k:
            yield f"(the first {len(counts)} of {k:,} clusters)"
        if 0 < len(names) < width:
            yield f"(the first {len(names)} of {width:,} columns)"
        if names and len(counts) > 1:
            yield from ("", "What sets each cluster apart, in standard deviations from the mean:")
            for cluster, traits in enumerate(self.traits[:MAX_PRINTED_CLUSTERS]):
                words = [
                    f"{'high' if value > 0 else 'low'} {printable(name)} ({value:+.1f})"
                    for name, value in traits.items()
                ]
                yield f"{cluster:>7}  {', '.join(words) or 'near the mean in every column'}"


def outline(rows: LabelledRows) -> Description:
    """A description that does not read the rows, and so has no traits and no warning."""
    model, table, labels = rows
    k, width = model.centers.shape
    columns = model.columns or table.columns or tuple(map(generated_name, range(width)))
    centers = np.array(unscale(model.centers, model.scaling))
    return Description(
        columns, np.bincount(labels, minlength=k), centers, np.zeros((k, width)), None
    )


def describe(rows: LabelledRows, threads: int | None = None) -> Description:
    (model, table, labels), threads = rows, thread_count(threads)
    directions = model.centers if model.metric == "cosine" else None
    if table.is_sparse:
        (_, means, spreads), projections = _sparse_statistics(table.values, labels, directions)
    else:
        spans = list(map_spans(_span_statistics, table.values, labels, threads, directions))
        _, means, spreads = merged(moments for moments, _ in spans)
        projections = np.concatenate([own for _, own in spans])
    description = outline(rows)
    columns, width = description.columns, len(means)
    variances, warning = np.square(spreads / (spreads.max() or 1)), None
    if width > 1 and model.scaling is None and variances.max() > _DOMINANT_SHARE * variances.sum():
        warning = (
            f"{printable(columns[variances.argmax()])} holds over {_DOMINANT_SHARE:.0%} of the "
            "variance, so it decides the clusters almost alone. To weigh all columns alike, pass "
            'scale="standard", or --scale standard on the command line.'
        )
    comparable = model.centers if directions is None else shortened(directions, projections, labels)
    deviations = (comparable - means) / np.where(spreads, spreads, np.inf)
    return replace(description, deviations=deviations, warning=warning)


def shortened(directions: np.ndarray, projections: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Cosine centres, made comparable with points that have these projections on their own centres.

    A cosine centre has length 1, while the mean of its points is shorter. It is shortened to the
    projection of that mean, since otherwise it would seem to deviate in every column.
    """
    counts = np.bincount(labels, minlength=len(directions))
    sums = np.bincount(labels, projections, len(counts))
    return directions * np.where(counts, sums / np.maximum(counts, 1), 1)[:, None]


def project(rows: np.ndarray, directions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Scale float64 rows to length 1 in place, and return their projections on their centres."""
    rows *= (np.einsum("ij,ij->i", rows, rows) ** -0.5)[:, None]
    return np.einsum("ij,ij->i", rows, directions[labels])


def _span_statistics(
    span: Any, labels: np.ndarray, _: int, directions: np.ndarray | None
) -> tuple[Moments, np.ndarray]:
    """The moments of the points, and their projections if the centres are `directions`."""
    moments, projections = [], np.empty(0 if directions is None else len(labels))
    for block, rows in float_blocks(span):
        if directions is not None:
            projections[block] = project(rows, directions, labels[block])
        moments.append(Moments.of(rows))
    return merged(moments), projections


def _sparse_statistics(
    matrix: Any, labels: np.ndarray, directions: np.ndarray | None
) -> tuple[Moments, np.ndarray]:
    """`_span_statistics` of a CSR matrix, in a time that follows its entries."""
    count, width = matrix.shape
    values, columns = matrix.data.astype(np.float64), matrix.indices
    projections: np.ndarray = np.empty(0)
    if directions is not None:
        rows = np.repeat(np.arange(count), np.diff(matrix.indptr))
        values *= (np.bincount(rows, values**2, count) ** -0.5)[rows]
        projections = np.bincount(rows, values * directions[labels[rows], columns], count)
    # A column without zeros is measured from one of its values, so that a constant one is exact.
    zeros, origins = count - np.bincount(columns, minlength=width), np.zeros(width)
    origins[columns] = values
    origins[zeros > 0] = 0
    values -= origins[columns]
    shifts = np.bincount(columns, values, width) / count
    units = np.bincount(columns, np.abs(values), width) + TINIEST  # so that no square underflows
    squares = np.bincount(columns, np.square((values - shifts[columns]) / units[columns]), width)
    deviations = np.sqrt((squares + zeros * (shifts / units) ** 2) / count) * units
    return Moments(count, origins + shifts, deviations), projections
