"""The result of `choose_k`. Released pickles name this module."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpukmeans.clustering import Clustering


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
