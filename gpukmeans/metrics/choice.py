"""The result of `choose_k`. Released pickles name this module."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpukmeans import plot
from gpukmeans.clustering import Clustering


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """The result of `choose_k`: a recommended k, and the scores of each k that was tried.

    Attributes
    ----------
    ks : numpy.ndarray
        The values of k, in increasing order.
    inertia : numpy.ndarray
        The inertia at each k. It never increases.
    silhouette, davies_bouldin, calinski_harabasz : numpy.ndarray
        The scores at each k. They are NaN for a single cluster, and if each row is its own cluster.
    k : int
        The k with the highest silhouette.
    best : Clustering
        The fit for `k`. Its `seed` repeats the call of `choose_k`, not a call of `fit`.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> choice = gpukmeans.choose_k(X, range(1, 4), seed=0)
    >>> choice.ks, choice.inertia
    (array([1, 2, 3]), array([104.,   4.,   2.]))
    >>> choice.k, choice.elbow, choice.best.inertia
    (2, 2, 4.0)
    """

    ks: np.ndarray
    inertia: np.ndarray
    silhouette: np.ndarray
    davies_bouldin: np.ndarray
    calinski_harabasz: np.ndarray
    k: int
    best: Clustering

    @property
    def elbow(self) -> int:
        """The k whose inertia lies farthest below the line between the curve's ends."""
        chord = np.interp(self.ks, self.ks[[0, -1]], self.inertia[[0, -1]])
        return int(self.ks[np.argmax(chord - self.inertia)])

    def plot(self, ax: Any = None) -> Any:
        """Draw the inertia and the silhouette over k, as `gpukmeans.plot.elbow` does.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. The default is a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> import gpukmeans
        >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
        >>> gpukmeans.choose_k(X, range(1, 4), seed=0).plot().get_title()
        'The best silhouette is at k = 2'
        """
        return plot.elbow(self, ax)

    def __repr__(self) -> str:
        return f"Choice(k={self.k}, among {len(self.ks)} from {self.ks[0]} to {self.ks[-1]})"
