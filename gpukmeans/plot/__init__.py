"""Plots of results, on a new figure or on given axes. They need Matplotlib."""

from typing import Any, Protocol

import numpy as np

from gpukmeans.clustering import Clustering
from gpukmeans.plot.panels import PANEL_INCHES, draw_panels, panel_count
from gpukmeans.plot.style import new_figure
from gpukmeans.prediction.description import describe

__all__ = ["clusters", "elbow"]


class _ScoresByK(Protocol):
    """What `elbow` reads of a `Choice`. That class imports this package for its `plot` method."""

    @property
    def k(self) -> int: ...
    @property
    def ks(self) -> np.ndarray: ...
    @property
    def inertia(self) -> np.ndarray: ...
    @property
    def silhouette(self) -> np.ndarray: ...


def clusters(model: Clustering, X: Any, ax: Any = None) -> Any:
    """Draw the rows in their clusters and, beside them, a shaded table of the centres.

    Parameters
    ----------
    model : Clustering
        The model that labels the rows.
    X : array-like of shape (n, d)
        The rows. With more than two columns, they are drawn on their principal plane.
    ax : matplotlib.axes.Axes or a pair of them, optional
        Where to draw. A single axes gets only the rows. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the rows.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.plot.clusters(gpukmeans.fit(X, 2), X).get_title()
    '4 rows in 2 clusters'
    """
    rows = model._label_rows(X, "auto", None, None)
    description = describe(rows)
    if ax is None:
        panels = panel_count(description)
        ax = new_figure(figsize=(panels * PANEL_INCHES[0], PANEL_INCHES[1])).subplots(1, panels)
    axes = list(np.ravel(ax))
    draw_panels(axes, rows, description)
    return axes[0]


def elbow(choice: _ScoresByK, ax: Any = None) -> Any:
    """Draw the inertia and the silhouette over k, and mark the recommended k.

    Parameters
    ----------
    choice : Choice
        A result of `choose_k`.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the inertia. The silhouette is on a twin of it.

    Examples
    --------
    >>> import gpukmeans
    >>> X = [[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]]
    >>> gpukmeans.plot.elbow(gpukmeans.choose_k(X, range(1, 4), seed=0)).get_title()
    'The best silhouette is at k = 2'
    """
    ax = new_figure().subplots() if ax is None else ax
    for axes, values, name, color, marker in (
        (ax, choice.inertia, "inertia", "C0", "o"),
        (ax.twinx(), choice.silhouette, "silhouette", "C1", "s"),
    ):
        axes.plot(choice.ks, values, color=color, marker=marker, markersize=4)
        axes.set_ylabel(name, color=color)
    ax.axvline(choice.k, color="0.4", linestyle="--", linewidth=1)
    ax.set(xlabel="k", title=f"The best silhouette is at k = {choice.k}")
    ax.set_ylim(bottom=0)
    ax.locator_params(axis="x", integer=True)
    return ax
