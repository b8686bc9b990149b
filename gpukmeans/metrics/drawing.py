"""The elbow plot. Matplotlib is imported only when a figure is needed."""

from typing import Any

import numpy as np


def axes_or_new(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need Matplotlib: pip install 'gpukmeans[plot]'") from error
    return pyplot.subplots(layout="constrained")[1]


def draw_elbow(ks: np.ndarray, inertia: np.ndarray, silhouette: np.ndarray, k: int, ax: Any) -> Any:
    ax = axes_or_new(ax)
    for axes, values, name, color, marker in (
        (ax, inertia, "inertia", "C0", "o"),
        (ax.twinx(), silhouette, "silhouette", "C1", "s"),
    ):
        axes.plot(ks, values, color=color, marker=marker, markersize=4)
        axes.set_ylabel(name, color=color)
    ax.axvline(k, color="0.4", linestyle="--", linewidth=1)
    ax.set(xlabel="k", title=f"The best silhouette is at k = {k}")
    ax.set_ylim(bottom=0)
    ax.locator_params(axis="x", integer=True)
    return ax
