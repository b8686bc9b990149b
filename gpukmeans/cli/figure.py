"""The picture that `--plot` writes."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

import gpukmeans
from gpukmeans.cli.wording import counted, printable

_MOST_POINTS = 10_000
_MOST_CELLS = 1 << 22
_MOST_NUMBERED = 50
_POWER_STEPS = 20
_NAMES_ARE_TEXT: Any = {"text.parse_math": False, "text.usetex": False}
_PANEL_INCHES = 6.5, 5.5


def draw(
    draft: Path, name: str, report: Mapping[str, Any], values: np.ndarray, model: Any, choice: Any
) -> None:
    """The clusters of `values`, which are in the original units, and beside them any elbow."""
    panels = 1 if choice is None else 2
    with matplotlib.rc_context(_NAMES_ARE_TEXT), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure((panels * _PANEL_INCHES[0], _PANEL_INCHES[1]), 130, layout="constrained")
        axes = figure.subplots(1, panels, squeeze=False)[0]
        _draw_clusters(axes[0], report, values, model)
        if choice is not None:
            gpukmeans.plot.elbow(choice, axes[1])
        figure.savefig(draft, format=Path(name).suffix[1:].lower())


def _draw_clusters(axes: Any, report: Mapping[str, Any], values: np.ndarray, model: Any) -> None:
    rng, k = np.random.default_rng(0), report["k"]
    count = min(len(values), _MOST_POINTS, max(2, _MOST_CELLS // values.shape[1]))
    shown = np.sort(rng.choice(len(values), count, replace=False))
    points, labels = values[shown].astype(np.float64), model.labels[shown]
    centers, names = np.array(report["centers"]), [printable(name) for name in report["columns"]]
    if len(names) == 1:
        points = np.column_stack([points, labels + rng.uniform(-0.3, 0.3, count)])
        centers, names = np.column_stack([centers, np.arange(k)]), [*names, "cluster"]
    elif len(names) > 2:
        scales = 1.0 if model.scaling is None else model.scaling[1]
        points, centers, names = _on_principal_plane(points / scales, centers / scales, rng)
    palette = matplotlib.colormaps["tab10" if k <= 10 else "tab20"]
    size = float(np.clip(8000 / count, 3, 24))
    axes.scatter(*points.T, size, palette(labels % palette.N), alpha=0.7, lw=0, rasterized=True)
    for cluster, center in enumerate(centers if k <= _MOST_NUMBERED else ()):
        circle = {"boxstyle": "circle", "fc": "white", "ec": palette(cluster % palette.N), "lw": 2}
        axes.text(*center, str(cluster), ha="center", va="center", fontsize=9, bbox=circle)
    part = f" ({count:,} shown)" if count < len(values) else ""
    title = f"{counted(len(values), 'row')}{part} in {counted(k, 'cluster')}"
    axes.set(xlabel=names[0], ylabel=names[1], title=title)


def _on_principal_plane(
    points: np.ndarray, centers: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """By subspace iteration, since a full SVD of a wide table takes longer than its fit."""
    mean = points.mean(axis=0)
    points, plane = points - mean, rng.standard_normal((points.shape[1], 2))
    for _ in range(_POWER_STEPS):
        plane = np.linalg.qr(points.T @ (points @ plane))[0]
    flat = points @ plane
    shares = (flat**2).sum(axis=0) / ((points**2).sum() or 1)
    names = [f"principal component {n} ({s:.0%} of the variance)" for n, s in enumerate(shares, 1)]
    return flat, (centers - mean) @ plane, names
