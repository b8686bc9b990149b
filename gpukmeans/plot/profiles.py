"""The centres as a table, shaded by how far each value lies from the mean of all rows."""

import math
from typing import Any

import numpy as np

from gpukmeans.plot.style import AS_TEXT, cluster_colors
from gpukmeans.prediction.description import Description
from gpukmeans.utils.text import printable

# Layout choices for a panel of `PANEL_INCHES`, not measurements.
_MAX_CLUSTERS, _MAX_COLUMNS = 20, 20
_MAX_CLUSTERS_WITH_VALUES = 12
_MAX_SHADE = 2.5  # standard deviations
_LONGEST_NAME = 34


def draw_profiles(ax: Any, description: Description) -> None:
    counts, (k, width) = description.counts, description.centers.shape
    clusters = np.sort(np.argsort(-counts, kind="stable")[:_MAX_CLUSTERS])
    explained = counts @ description.deviations**2
    columns = np.sort(np.argsort(-explained, kind="stable")[:_MAX_COLUMNS])
    deviations = description.deviations[np.ix_(clusters, columns)].T
    image = ax.imshow(deviations, "RdBu_r", vmin=-_MAX_SHADE, vmax=_MAX_SHADE, aspect="auto")
    ax.figure.colorbar(
        image, ax=ax, label="standard deviations from the mean", extend="both", aspect=40, pad=0.02
    )
    has_values = len(clusters) <= _MAX_CLUSTERS_WITH_VALUES
    sizes = [f"{cluster}\n{_compact(counts[cluster])}" for cluster in clusters]
    ax.set_xticks(range(len(clusters)), sizes, fontsize=9 if has_values else 6)
    names = [printable(description.columns[column]) for column in columns]
    names = [name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}…" for name in names]
    ax.set_yticks(range(len(columns)), names, fontsize=8, **AS_TEXT)
    # A strip in each cluster's colour links the table to the scatter plot.
    strip = {"transform": ax.get_xaxis_transform(), "clip_on": False}
    ax.bar(range(len(clusters)), 0.015, 0.9, -0.02, color=cluster_colors(k)[clusters], **strip)
    ax.tick_params("x", length=0, pad=10)
    for row, at in np.ndindex(deviations.shape) if has_values else ():
        color = "white" if abs(deviations[row, at]) > 0.6 * _MAX_SHADE else "black"
        value = _compact(float(description.centers[clusters[at], columns[row]]))
        ax.text(at, row, value, ha="center", va="center", fontsize=7, color=color)
    note = f": the {len(clusters)} largest of {k:,}" if len(clusters) < k else ""
    ax.set_xlabel(f"cluster, and its rows{note}")
    note = f", in the {len(columns)} columns that differ most" if len(columns) < width else ""
    ax.set_title(f"The centres{note}")


def _compact(value: float) -> str:
    """Format a number in about five characters, unless it is huge or tiny."""
    size = abs(value)
    if 1e4 <= size < 1e15:
        thousands = int(math.log10(size)) // 3
        return f"{value / 1000**thousands:.3g}{' kMGT'[thousands]}"
    return f"{value:,.0f}" if 100 <= size < 1e4 else f"{value:.{3 if size >= 1 else 2}g}"
