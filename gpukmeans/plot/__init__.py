"""Plots, on a new figure or on given Matplotlib axes. Each function returns its axes."""

from typing import Any

import numpy as np

from gpukmeans.clustering import Clustering
from gpukmeans.metrics.choice import Choice
from gpukmeans.plot.panels import PANEL_INCHES, draw_panels, panel_count
from gpukmeans.plot.style import new_figure
from gpukmeans.prediction.description import describe


def clusters(model: Clustering, X: Any, ax: Any = None) -> Any:
    """The rows of `X` in their clusters and, on a new figure or a second of `ax`, the profiles.

    Returns the axes of the rows.
    """
    rows = model._labelled(X, "auto", None, None)
    description = describe(rows)
    if ax is None:
        panels = panel_count(description)
        ax = new_figure(figsize=(panels * PANEL_INCHES[0], PANEL_INCHES[1])).subplots(1, panels)
    axes = list(np.ravel(ax))
    draw_panels(axes, rows, description)
    return axes[0]


def elbow(choice: Choice, ax: Any = None) -> Any:
    """Inertia and silhouette over k, for a result of `choose_k`."""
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
