"""`choose_k` and its result."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpukmeans import options, placement
from gpukmeans.algorithms.kmeans import Plan
from gpukmeans.clustering import Clustering, warn_of_empty_clusters
from gpukmeans.inputs import as_table, as_weights
from gpukmeans.metrics.ladder import best_rung, climb
from gpukmeans.prediction import Centers, nearest_labels

_SAMPLE_ROWS = 4000
_SAMPLE_ROWS_PER_CLUSTER = 20
_TYPICAL_ITERATIONS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """Scores for each k, as NumPy arrays, and a recommendation.

    A score is NaN where it is not defined: for one cluster, and for a cluster to each row.
    """

    ks: np.ndarray  # rising
    inertia: np.ndarray  # never rising
    silhouette: np.ndarray
    davies_bouldin: np.ndarray
    calinski_harabasz: np.ndarray
    k: int  # the one with the highest silhouette
    best: Clustering  # the fit for `k`; its `seed` repeats `choose_k`, not `fit`

    @property
    def elbow(self) -> int:
        """The k whose inertia lies farthest below the line between the curve's ends."""
        chord = np.interp(self.ks, self.ks[[0, -1]], self.inertia[[0, -1]])
        return int(self.ks[np.argmax(chord - self.inertia)])

    def plot(self, ax: Any = None) -> Any:
        """Draw inertia and silhouette over k, on a new figure or on `ax`. Returns the axes."""
        from gpukmeans.plot import elbow

        return elbow(self, ax)

    def __repr__(self) -> str:
        return f"Choice(k={self.k}, among {len(self.ks)} from {self.ks[0]} to {self.ks[-1]})"


def choose_k(
    X: Any,
    ks: Iterable[int],
    *,
    device: str = "auto",
    refine: int | str = "auto",
    metric: str = "euclidean",
    sample_weight: Any = None,
    sample: int | None = None,
    seed: int | np.random.Generator | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
) -> Choice:
    """Fit `X` for each of `ks`, such as `range(2, 21)`, and recommend one by its silhouette.

    Parameters
    ----------
    refine : rounds of local search for every k; "auto" gives `fit`'s budget to the best k and its
        neighbours.
    sample : rows that the silhouette is computed on. The default is 4,000, or 20 for each cluster
        of the largest k if that is more. Fits and the other scores use all rows.

    The other arguments are those of `fit`.
    """
    table = as_table(X)
    count = table.values.shape[0]
    if isinstance(ks, str) or not isinstance(ks, Iterable):
        raise TypeError(f"ks must be the values of k to try, such as range(2, 21), not {ks!r}")
    tried = sorted({options.cluster_count(k, count) for k in ks})
    if not tried:
        raise ValueError("ks is empty")
    rounds = options.refine_rounds(refine)
    if sample is None:
        sample = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLUSTER * tried[-1])
    sample = options.whole_number(sample, "sample", tried[-1] + 1)
    weights = as_weights(sample_weight, count)
    setting, seed = options.setting(metric, threads, memory_limit), options.seed_number(seed)
    passes = sum(tried) * _TYPICAL_ITERATIONS
    needs = Plan(refine=rounds).needs(table.values.shape, tried[-1])
    with placement.place(table, weights, setting, device, passes, k=tried[-1], needs=needs) as rows:
        rungs = climb(rows, tried, rounds, sample, np.random.default_rng(seed))
        index = best_rung(rungs)
        solution = rungs[index].solution
        labels = rows.per_row(
            partial(nearest_labels, centers=Centers(rows.to_host(solution.centers)))
        )
        best = Clustering._from_solution(replace(solution, labels=labels), rows, table, seed)
    warn_of_empty_clusters(best)
    scores = np.array([(rung.solution.inertia, *rung[1:]) for rung in rungs])
    inertia, silhouette, davies_bouldin, calinski_harabasz = scores.T.copy()
    return Choice(
        np.array(tried), inertia, silhouette, davies_bouldin, calinski_harabasz, tried[index], best
    )
