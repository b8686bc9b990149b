"""The rows and the numbered centres on a plane, drawn so that outliers hide neither."""

from typing import Any

import numpy as np

from gpukmeans.inputs.origins import to_numpy
from gpukmeans.inputs.tables import unscale
from gpukmeans.plot.style import AS_TEXT, cluster_colors
from gpukmeans.prediction.description import Description, LabelledRows, project, shortened
from gpukmeans.utils.indexing import take_sorted
from gpukmeans.utils.text import counted, printable

# Layout choices, not measurements.
_MAX_POINTS = 10_000
_MAX_VALUES, _MIN_POINTS = 1 << 21, 16  # wide rows are fewer, to bound the time and memory
_MAX_NUMBERED_CENTERS = 50
_SUBSPACE_ITERATIONS = 20
_LONG_TAIL = 4  # compress an axis whose range exceeds this many times that of its central 80%
_TICKS = 7
_NUMBER_GAP = 0.06  # between the numbers of two centres, as a share of the axes


def draw_scatter(ax: Any, rows: LabelledRows, description: Description) -> None:
    model, table, labels = rows
    (k, width), rng = model.centers.shape, np.random.default_rng(0)
    count = min(len(labels), _MAX_POINTS, max(_MAX_VALUES // width, _MIN_POINTS))
    ids = np.sort(rng.choice(len(labels), count, replace=False))
    sample, shown, centers = take_sorted(table.values, ids), labels[ids], model.centers
    points = (sample.toarray() if table.is_sparse else to_numpy(sample)).astype(np.float64)
    if model.metric == "cosine":
        centers = shortened(centers, project(points, centers, shown), shown)
    if width > 2:
        points, centers, names = _project_on_principal_plane(points, centers, rng)
    else:
        points, centers = unscale(points, model.scaling), unscale(centers, model.scaling)
        names = [printable(name) for name in description.columns]
    if width == 1:
        points = np.column_stack([points, shown + rng.uniform(-0.3, 0.3, len(ids))])
        centers, names = np.column_stack([centers, np.arange(k)]), [*names, "cluster"]
    colors, size = cluster_colors(k), float(np.clip(8000 / len(ids), 3, 24))
    order = np.argsort(-description.counts[shown], kind="stable")  # small clusters on top
    ax.scatter(*points[order].T, size, colors[shown[order]], alpha=0.7, lw=0, rasterized=True)
    for at, axis in enumerate("xy"):
        is_column = at < width
        note = _fit_axis(ax, axis, points[:, at], centers[:, at]) if is_column else ""
        getattr(ax, f"set_{axis}label")(names[at] + note, **AS_TEXT)
    if k <= _MAX_NUMBERED_CENTERS:
        _number_centers(ax, centers, colors, description.counts)
    note = f" ({len(ids):,} shown)" if len(ids) < len(labels) else ""
    ax.set_title(f"{counted(len(labels), 'row')}{note} in {counted(k, 'cluster')}")


def _project_on_principal_plane(
    points: np.ndarray, centers: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The points and centres in two dimensions, and the names of the axes.

    It uses subspace iteration, since a full SVD of a wide table takes longer than its fit.
    """
    mean = points.mean(axis=0)
    points, plane = points - mean, rng.standard_normal((points.shape[1], 2))
    for _ in range(_SUBSPACE_ITERATIONS):
        plane = np.linalg.qr(points.T @ (points @ plane))[0]
    flat = points @ plane
    shares = (flat**2).sum(axis=0) / ((points**2).sum() or 1)
    names = [f"principal component {n} ({s:.0%} of the variance)" for n, s in enumerate(shares, 1)]
    return flat, (centers - mean) @ plane, names


def _fit_axis(ax: Any, axis: str, values: np.ndarray, centers: np.ndarray) -> str:
    """Set an axis to show every row and centre. Returns a note for its label if tails shrink."""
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
    """Write each centre's number at the nearest free place. Larger clusters choose first."""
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
