"""`Birch`, the settings of BIRCH's leader phase, and `summarize`, which runs that phase alone."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from gpukmeans.algorithms.birch.leader_phase import LeaderPhaseResult
from gpukmeans.algorithms.birch.seeding import birch_needs, birch_seeding, find_subclusters
from gpukmeans.algorithms.seeding.methods import Seeding
from gpukmeans.backends.common.birch import UNLABELLED
from gpukmeans.backends.protocol import Rows
from gpukmeans.inputs import options
from gpukmeans.inputs.arguments import as_weights
from gpukmeans.inputs.resolution import check_resolution
from gpukmeans.inputs.tables import as_table
from gpukmeans.placement.selection import place
from gpukmeans.prediction.predict import label_rows
from gpukmeans.typing import Device, Metric

# What an automatic radius aims for. It only estimates the work, for `device="auto"`.
_TYPICAL_SUBCLUSTERS = 2000


@dataclass(frozen=True)
class Birch:
    """How BIRCH gathers rows into subclusters. Pass it to `summarize`, or as the `init` of a fit.

    Parameters
    ----------
    radius : float, optional
        A row may join a subcluster only if its root mean squared distance to the centre then stays
        within this. The default finds a radius from the data.
    max_size : int, optional
        The most rows, or with weights the most weight, that a subcluster may grow to.
    rule : {"nearest", "admissible"}, default "nearest"
        "nearest" tries only a row's nearest subcluster. "admissible" takes the nearest of those
        that the row may join.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.fit(X, 2, init=gpukmeans.Birch(radius=1.5), seed=0).inertia
    4.0
    """

    radius: float | None = None
    max_size: int | None = None
    rule: Literal["nearest", "admissible"] = "nearest"

    def __post_init__(self) -> None:
        options.one_of(self.rule, "rule", ("nearest", "admissible"))
        if self.max_size is not None:
            options.whole_number(self.max_size, "max_size", 1)
        if self.radius is not None:
            if isinstance(self.radius, bool) or not isinstance(self.radius, Real):
                raise TypeError(f"radius must be a number or None, not {self.radius!r}")
            if not self.radius >= 0:
                raise ValueError(f"radius must be at least 0, not {self.radius}")
            object.__setattr__(self, "radius", float(self.radius))

    def _seeding(self) -> Seeding:
        return birch_seeding(self.radius, self.max_size, self.rule)


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """The s subclusters that `summarize` found, in the order in which they were opened.

    The arrays are in the library of the input, and `len(summary)` is s.

    Attributes
    ----------
    counts : int64 array of shape (s,)
        The rows in each subcluster, whatever their weight.
    mass : float64 array of shape (s,)
        The total weight of each subcluster.
    scatter : float64 array of shape (s,)
        The weighted sum of squared distances from each subcluster's rows to its centre.
    centers : float64 array of shape (s, d)
        The mean of each subcluster.
    labels : int32 array of shape (n,)
        The subcluster that each row joined.
    radius : float
        The radius that was given or found. `Birch(radius)` repeats the summary.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> summary = gpukmeans.summarize(X, gpukmeans.Birch(radius=1.5))
    >>> summary.counts, summary.scatter, summary.labels
    (array([2, 2]), array([2., 2.]), array([0, 0, 1, 1], dtype=int32))
    """

    counts: Any
    mass: Any
    scatter: Any
    centers: Any
    labels: Any
    radius: float

    def __len__(self) -> int:
        return int(self.counts.shape[0])

    def __repr__(self) -> str:
        return f"Summary(subclusters={len(self)}, radius={self.radius:.6g})"


def summarize(
    X: Any,
    birch: Birch | None = None,
    *,
    device: Device = "auto",
    metric: Metric = "euclidean",
    sample_weight: Any = None,
    threads: int | None = None,
    memory_limit: int | None = None,
) -> Summary:
    """Reduce the rows to BIRCH's subclusters. The result depends on the order of the rows.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows, in any form that `fit` takes.
    birch : Birch, optional
        The limits on a subcluster. The default, `Birch()`, finds a radius from the data.
    device, metric, sample_weight, threads, memory_limit
        As in `fit`.

    Returns
    -------
    Summary

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.summarize(X, gpukmeans.Birch(radius=1.5))
    Summary(subclusters=2, radius=1.5)
    """
    birch = Birch() if birch is None else birch
    if not isinstance(birch, Birch):
        raise TypeError(f"birch must be a Birch, such as Birch(radius=0.5), not {birch!r}")
    setting = options.setting(metric, threads, memory_limit)
    table = as_table(X, threads=setting.threads)
    weights = as_weights(sample_weight, table.values.shape[0])
    needs = birch_needs(table.values.shape, 0) if birch.radius is None else ()
    with place(table, weights, setting, device, _TYPICAL_SUBCLUSTERS, needs=needs) as rows:
        if birch.radius is None:
            check_resolution(table, weights, rows.profile, 2)
        found = find_subclusters(rows, birch.radius, birch.max_size, birch.rule)
        labels = _labels(rows, found)
        arrays = np.bincount(labels), *map(rows.to_host, found.subclusters), labels
    counts, mass, scatter, centers, labels = map(table.origin.restore, arrays)
    return Summary(counts, mass, scatter, centers, labels, found.radius)


def _labels(rows: Rows, found: LeaderPhaseResult) -> np.ndarray:
    """The labels on the host. Rows of weight zero joined no subcluster, and get the nearest."""
    labels = rows.to_host(found.labels)
    if rows.weights is not None and (labels == UNLABELLED).any():
        nearest = label_rows(rows, found.subclusters.centers)
        labels = np.where(labels == UNLABELLED, rows.to_host(nearest), labels)
    return labels
