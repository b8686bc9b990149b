"""What sets each cluster apart: its centre, against the mean and the spread of the rows."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.inputs.origins import to_numpy
from gpukmeans.inputs.tables import Table, unscale
from gpukmeans.storage import Model
from gpukmeans.utils.indexing import take_sorted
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
# Means and variances come from a sample, to bound the time and memory.
_SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 1 << 21, 16
_SPARSE_SAMPLE_ROWS = 20_000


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


def describe(rows: LabelledRows) -> Description:
    model, table, labels = rows
    k, width = model.centers.shape
    max_rows = _SPARSE_SAMPLE_ROWS if table.is_sparse else sample_size(width)
    ids, points = sampled_points(model, table, max_rows)
    means = points.mean(axis=0)
    if table.is_sparse:
        variances = np.maximum((points * points).mean(axis=0) - means**2, 0)
    else:
        variances = (points - points[0]).var(axis=0)  # exactly 0 for a constant column
    spreads = np.where(variances, np.sqrt(variances), np.inf)
    columns = model.columns or table.columns or tuple(map(generated_name, range(width)))
    warning = None
    if width > 1 and model.scaling is None and variances.max() > _DOMINANT_SHARE * variances.sum():
        warning = (
            f"{printable(columns[variances.argmax()])} holds over {_DOMINANT_SHARE:.0%} of the "
            "variance, so it decides the clusters almost alone. To weigh all columns alike, pass "
            'scale="standard", or --scale standard on the command line.'
        )
    counts = np.bincount(labels, minlength=k)
    deviations = (comparable_centers(model, points, labels[ids]) - means) / spreads
    centers = np.array(unscale(model.centers, model.scaling))
    return Description(columns, counts, centers, deviations, warning)


def comparable_centers(model: Model, points: Any, labels: np.ndarray) -> np.ndarray:
    """The centres, made comparable with the points.

    A cosine centre has length 1, while the mean of its points is shorter. It is shortened to the
    projection of that mean, since otherwise it would seem to deviate in every column.
    """
    if model.metric != "cosine":
        return model.centers
    if isinstance(points, np.ndarray):
        entry_labels, products = labels, np.einsum("ij,ij->i", points, model.centers[labels])
    else:
        entries = points.tocoo()
        entry_labels = labels[entries.row]
        products = entries.data * model.centers[entry_labels, entries.col]
    counts = np.bincount(labels, minlength=len(model.centers))
    sums = np.bincount(entry_labels, products, len(counts))
    return model.centers * np.where(counts, sums / np.maximum(counts, 1), 1)[:, None]


def sample_size(width: int) -> int:
    return max(_SAMPLE_VALUES // width, _MIN_SAMPLE_ROWS)


def sampled_points(model: Model, table: Table, max_rows: int) -> tuple[np.ndarray, Any]:
    """The ids of a fixed random sample of rows, and those rows as float64 points."""
    count = table.values.shape[0]
    ids = np.sort(np.random.default_rng(0).choice(count, min(count, max_rows), replace=False))
    rows = take_sorted(table.values, ids)
    points = (rows if table.is_sparse else to_numpy(rows)).astype(np.float64)
    if model.metric == "cosine":
        points = points * ((points * points).sum(axis=1) ** -0.5)[:, None]
    return ids, points
