"""The centres as a table, shaded by how far each value lies from the mean of all rows."""

import math
from typing import Any

import numpy as np

from gpukmeans.plot.style import AS_TEXT, cluster_colors
from gpukmeans.prediction.description import Description
from gpukmeans.utils.text import printable

_MOST_CLUSTERS, _MOST_COLUMNS = 20, 20
_MOST_CLUSTERS_WITH_VALUES = 12
_DEEPEST_SHADE = 2.5  # standard deviations
_LONGEST_NAME = 34


def draw_profiles(ax: Any, description: Description) -> None:
    counts, (k, width) = description.counts, description.centers.shape
    clusters = np.sort(np.argsort(-counts, kind="stable")[:_MOST_CLUSTERS])
    explained = counts @ description.deviations**2
    columns = np.sort(np.argsort(-explained, kind="stable")[:_MOST_COLUMNS])
    deviations = description.deviations[np.ix_(clusters, columns)].T
    image = ax.imshow(
        deviations, "RdBu_r", vmin=-_DEEPEST_SHADE, vmax=_DEEPEST_SHADE, aspect="auto"
    )
    ax.figure.colorbar(
        image, ax=ax, label="standard deviations from the mean", extend="both", aspect=40, pad=0.02
    )
    has_values = len(clusters) <= _MOST_CLUSTERS_WITH_VALUES
    sizes = [f"{cluster}\n{_short(counts[cluster])}" for cluster in clusters]
    ax.set_xticks(range(len(clusters)), sizes, fontsize=9 if has_values else 6)
    names = [printable(description.columns[column]) for column in columns]
    names = [name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}…" for name in names]
    ax.set_yticks(range(len(columns)), names, fontsize=8, **AS_TEXT)
    key = {"transform": ax.get_xaxis_transform(), "clip_on": False}
    ax.bar(range(len(clusters)), 0.015, 0.9, -0.02, color=cluster_colors(k)[clusters], **key)
    ax.tick_params("x", length=0, pad=10)
    for row, at in np.ndindex(deviations.shape) if has_values else ():
        color = "white" if abs(deviations[row, at]) > 0.6 * _DEEPEST_SHADE else "black"
        value = _short(float(description.centers[clusters[at], columns[row]]))
        ax.text(at, row, value, ha="center", va="center", fontsize=7, color=color)
    largest = f": the {len(clusters)} largest of {k:,}" if len(clusters) < k else ""
    telling = f", in the {len(columns)} columns that differ most" if len(columns) < width else ""
    ax.set(xlabel=f"cluster, and its rows{largest}", title=f"The centres{telling}")


def _short(value: float) -> str:
    """At most about five characters, for ordinary sizes."""
    size = abs(value)
    if 1e4 <= size < 1e15:
        thousands = int(math.log10(size)) // 3
        return f"{value / 1000**thousands:.3g}{' kMGT'[thousands]}"
    return f"{value:,.0f}" if 100 <= size < 1e4 else f"{value:.{3 if size >= 1 else 2}g}"
