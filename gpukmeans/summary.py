"""`Birch`, the settings of the leader phase, and `summarize`, which runs that phase alone."""

from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from gpukmeans.algorithms.birch.radius import LeaderPhaseResult
from gpukmeans.algorithms.birch.seeding import birch_needs, birch_seeding, subclusters
from gpukmeans.algorithms.seeding.methods import Seeding
from gpukmeans.backends.common.birch import UNLABELLED
from gpukmeans.backends.protocol import Rows
from gpukmeans.inputs import as_table, as_weights, options
from gpukmeans.placement.selection import place
from gpukmeans.prediction.predict import Centers, nearest_labels

_TYPICAL_SUBCLUSTERS = 2000


@dataclass(frozen=True)
class Birch:
    """How rows gather into subclusters. A value for `init=`, and for `summarize`.

    Parameters
    ----------
    radius : the most that a subcluster's root mean squared distance to its centre may be once a
        row has joined. None finds one from the data.
    max_size : the most rows, or with weights the most weight, that a subcluster may grow to.
    rule : "nearest" tries only a row's nearest subcluster; "admissible" takes the nearest of those
        that have room for it.
    """

    radius: float | None = None
    max_size: int | None = None
    rule: str = "nearest"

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
    """s subclusters, in the order of their opening. The arrays are in the input's library."""

    counts: Any  # (s,) int64 rows, whatever their weight
    mass: Any  # (s,) float64 weight
    scatter: Any  # (s,) float64 weighted sum of squared distances to the centre
    centers: Any  # (s, d) float64
    labels: Any  # (n,) int32: the subcluster that each row joined
    radius: float  # the one given or found; `Birch(radius)` repeats the summary

    def __len__(self) -> int:
        return int(self.counts.shape[0])

    def __repr__(self) -> str:
        return f"Summary(subclusters={len(self)}, radius={self.radius:.6g})"


def summarize(
    X: Any,
    birch: Birch | None = None,
    *,
    device: str = "auto",
    metric: str = "euclidean",
    sample_weight: Any = None,
    threads: int | None = None,
    memory_limit: int | None = None,
) -> Summary:
    """Reduce the rows of `X`, in order, to subclusters. The other arguments are those of `fit`."""
    birch = Birch() if birch is None else birch
    if not isinstance(birch, Birch):
        raise TypeError(f"birch must be a Birch, such as Birch(radius=0.5), not {birch!r}")
    table = as_table(X)
    weights = as_weights(sample_weight, table.values.shape[0])
    setting = options.setting(metric, threads, memory_limit)
    with place(
        table,
        weights,
        setting,
        device,
        _TYPICAL_SUBCLUSTERS,
        needs=birch_needs(table.values.shape, 0) if birch.radius is None else (),
    ) as rows:
        found = subclusters(rows, birch.radius, birch.max_size, birch.rule)
        labels = _labels(rows, found)
        arrays = np.bincount(labels), *map(rows.to_host, found.leaders), labels
    counts, mass, scatter, centers, labels = map(table.origin.restore, arrays)
    return Summary(counts, mass, scatter, centers, labels, found.radius)


def _labels(rows: Rows, found: LeaderPhaseResult) -> np.ndarray:
    """Rows of weight zero joined nothing. They get the subcluster that ends nearest to them."""
    labels = rows.to_host(found.labels)
    if rows.weights is not None and (labels == UNLABELLED).any():
        nearest = rows.map_rows(
            partial(nearest_labels, centers=Centers(rows.to_host(found.leaders.centers)))
        )
        labels = np.where(labels == UNLABELLED, rows.to_host(nearest), labels)
    return labels
