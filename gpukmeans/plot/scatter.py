"""The rows and the numbered centres on a plane, drawn so that outliers hide neither."""

from typing import Any

import numpy as np

from gpukmeans.inputs import unscaled
from gpukmeans.plot.style import AS_TEXT, cluster_colors
from gpukmeans.prediction.description import (
    Description,
    Labelled,
    centers_among,
    sample_size,
    sampled_points,
)
from gpukmeans.utils.text import counted, printable

_MOST_POINTS = 10_000
_MOST_NUMBERED = 50
_POWER_STEPS = 20
_LONG_TAIL = 4  # a range of more than this many times that of the central 80% of the rows
_TICKS = 7
_NUMBER_GAP = 0.06  # between two numbers, as a share of the axes


def draw_scatter(ax: Any, rows: Labelled, description: Description) -> None:
    model, table, labels = rows
    (k, width), rng = model.centers.shape, np.random.default_rng(0)
    ids, points = sampled_points(model, table, min(_MOST_POINTS, sample_size(width)))
    points, shown = points.toarray() if table.is_sparse else points, labels[ids]
    centers = centers_among(model, points, shown)
    if width > 2:
        points, centers, names = _on_principal_plane(points, centers, rng)
    else:
        points, centers = unscaled(points, model.scaling), unscaled(centers, model.scaling)
        names = [printable(name) for name in description.columns]
    if width == 1:
        points = np.column_stack([points, shown + rng.uniform(-0.3, 0.3, len(ids))])
        centers, names = np.column_stack([centers, np.arange(k)]), [*names, "cluster"]
    colors, size = cluster_colors(k), float(np.clip(8000 / len(ids), 3, 24))
    order = np.argsort(-description.counts[shown], kind="stable")  # small clusters on top
    ax.scatter(*points[order].T, size, colors[shown[order]], alpha=0.7, lw=0, rasterized=True)
    for at, axis in enumerate("xy"):
        is_measured = at < width
        note = _fit_axis(ax, axis, points[:, at], centers[:, at]) if is_measured else ""
        getattr(ax, f"set_{axis}label")(names[at] + note, **AS_TEXT)
    if k <= _MOST_NUMBERED:
        _number_centers(ax, centers, colors, description.counts)
    part = f" ({len(ids):,} shown)" if len(ids) < len(labels) else ""
    ax.set_title(f"{counted(len(labels), 'row')}{part} in {counted(k, 'cluster')}")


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


def _fit_axis(ax: Any, axis: str, values: np.ndarray, centers: np.ndarray) -> str:
    """Show every row and centre. Long tails are compressed, which the returned note says."""
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    ends = np.array([min(values.min(), centers.min()), max(values.max(), centers.max())])
    if not 0 < _LONG_TAIL * (high - low) < np.ptp(ends):
        margin = np.ptp(ends) / 20 or abs(ends[0]) / 20 or 1
        getattr(ax, f"set_{axis}lim")(ends[0] - margin, ends[1] + margin)
        return ""
    unit = (high - low) / 4

    def forward(value: np.ndarray) -> np.ndarray:
        return np.arcsinh((value - middle) / unit)

    def inverse(position: np.ndarray) -> np.ndarray:
        return middle + unit * np.sinh(position)

    getattr(ax, f"set_{axis}scale")("function", functions=(forward, inverse))
    first, last = forward(ends)
    ticks = inverse(np.linspace(first, last, _TICKS))
    decimals = -np.floor(np.log10(np.maximum(abs(ticks - middle), unit) / 5)).astype(int)
    ticks = np.unique([*map(round, ticks.tolist(), decimals.tolist())]) + 0.0
    getattr(ax, f"set_{axis}ticks")(ticks, [f"{tick:,.12g}" for tick in ticks])
    margin = (last - first) / 20
    getattr(ax, f"set_{axis}lim")(inverse(np.array([first - margin, last + margin])))
    return ", tails compressed"


def _number_centers(ax: Any, centers: np.ndarray, colors: np.ndarray, counts: np.ndarray) -> None:
    """Each number takes the nearest free place, the largest cluster's first."""
    wanted = (ax.transData + ax.transAxes.inverted()).transform(centers)
    steps = np.arange(1000)  # a spiral of evenly spread offsets
    spiral = _NUMBER_GAP / 3 * np.sqrt(steps) * np.exp(1j * np.pi * (3 - np.sqrt(5)) * steps)
    taken: list[complex] = []
    for cluster in np.argsort(-counts, kind="stable"):
        places = complex(*wanted[cluster]) + spiral
        is_free = (abs(places[:, None] - np.array(taken)) >= _NUMBER_GAP).all(axis=1)
        is_free &= np.maximum(abs(places.real - 0.5), abs(places.imag - 0.5)) < 0.48
        taken.append(place := places[is_free.argmax()])
        ax.annotate(
            str(cluster),
            centers[cluster],
            (place.real, place.imag),
            textcoords="axes fraction",
            ha="center",
            va="center",
            fontsize=9,
            bbox={"boxstyle": "circle", "fc": "white", "ec": colors[cluster], "lw": 2},
            arrowprops={"arrowstyle": "-", "shrinkA": 0, "shrinkB": 0, "lw": 1},
            zorder=4 - len(taken) / (len(centers) + 1),  # no line crosses an earlier number
        )
