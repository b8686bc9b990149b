"""The self-check: before kernels serve a fit, they must get a small case right on this very GPU.

The tests cannot cover every GPU, driver and compiler. So each route, the sums and the leader phase
are compared with the reference backend, once in a process for each dtype and metric.
"""

from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign.routing import Route, Screen
from gpukmeans.backends.cuda.assign.search import ScreenedSearch, Search, TensorSearch, search_along
from gpukmeans.backends.cuda.base import CudaRowsBase
from gpukmeans.backends.cuda.birch import leader_phase
from gpukmeans.backends.cuda.checks import accumulator
from gpukmeans.backends.cuda.update import incremental_sums
from gpukmeans.backends.datatypes import BirchLimits, Setting, Subclusters
from gpukmeans.backends.reference import ReferenceRows
from gpukmeans.errors import DeviceError

# The sizes leave the last tile of rows, of centres and of columns partly filled.
_ROWS, _CENTERS, _WIDTH = 300, 70, 19
_MAX_WIDTH = 300  # enough columns for every tiling to reuse its stages

passed: set[Any] = set()


def verify(rows: CudaRowsBase, route: Route, with_sums: bool = False) -> None:
    """Raise `DeviceError` unless the kernels for these rows agree with the reference backend."""
    width, k = _WIDTH, _CENTERS
    if route.screen is Screen.NARROW:
        width = ceil_div(rows.shape[1], 4) * 4 - 1
    elif route.tiling:
        width = min(route.stride(rows.shape[1]) - 1, _MAX_WIDTH)
        k = route.tiling.centers + 30 if route.groups > 1 else k
    small = route.with_groups(min(route.groups, 2), k)
    _check_once(rows, small, width, partial(_find_fault, route=small, k=k))
    if with_sums:
        width = 5 if rows.shape[1] <= incremental_sums.FEW_COLUMNS else _WIDTH
        _check_once(rows, "the sums", width, _find_fault_in_sums)


def verify_leader_phase(rows: CudaRowsBase) -> None:
    _check_once(rows, "the leader phase", 3, _find_fault_in_leader_phase)


def _check_once(
    rows: CudaRowsBase,
    what: Any,
    width: int,
    find_fault: Callable[[CudaRowsBase, ReferenceRows], str | None],
) -> None:
    case = rows.properties, what, rows.values.dtype, rows.setting.cosine, width
    if case in passed:
        return
    values, setting = _values(width).astype(rows.values.dtype), Setting(rows.setting.cosine)
    on_gpu = type(rows)(rows.xp.asarray(values), None, setting)
    if fault := find_fault(on_gpu, ReferenceRows(values, None, setting)):
        raise DeviceError(
            f"the CUDA kernels ({what}) failed their self-check on this GPU, of compute "
            f"capability {rows.properties.capability / 10}: {fault}. No result was computed with "
            "them; device='cpu' is not affected"
        )
    passed.add(case)


def _values(width: int) -> np.ndarray:
    """Scattered rows, and two tight clusters that get anchors. They are in every dtype's range."""
    rng = np.random.default_rng(0)
    values, tight = rng.uniform(1, 100, (_ROWS, width)), rng.random(_ROWS) < 0.5
    models = rng.uniform(1, 100, (2, width))[rng.integers(2, size=tight.sum())]
    values[tight] = models + values[tight] / 16
    return values


def _find_fault_in_sums(rows: CudaRowsBase, reference: ReferenceRows) -> str | None:
    """Weighted rows join three clusters, and then many of them move."""
    xp = rows.xp
    weights, centers = np.random.default_rng(0).random(_ROWS), reference.points()[None, :6]
    rows = rows.like(rows.values, xp.asarray(weights))
    reference = reference.like(reference.values, weights)
    labels, assignment = xp.empty((1, _ROWS), dtype=xp.int32), reference.new_assignment(1, 3)
    incremental = incremental_sums.IncrementalTotals(rows, labels, 3)
    for own in centers[:, :3], centers[:, 3:]:
        expected = assignment.assign(own, np.ones(1, bool))
        labels[...] = xp.asarray(assignment.labels)
        totals = incremental.updated()
    old = np.zeros((1, 3, rows.shape[1])), np.ones((1, 3), bool)
    found = rows.means(totals, *map(xp.asarray, old)), totals.counts, *rows.churn(totals, 0.1)
    right = reference.means(expected, *old), expected.counts, *reference.churn(expected, 0.1)
    is_right = all(map(np.array_equal, map(rows.to_host, found), right))
    return None if is_right else "means or counts differ from the CPU's"


def _find_fault_in_leader_phase(rows: CudaRowsBase, reference: ReferenceRows) -> str | None:
    """The tight clusters make chains too long for speculation, so both kinds of batch run."""
    limits = BirchLimits(1e-3 if rows.setting.cosine else 30.0, np.inf, True, _ROWS)
    width = rows.shape[1]
    found, labels = leader_phase.leader_phase(rows, Subclusters.zeros(rows.xp, 0, width), limits)
    expected, expected_labels = reference.leader_phase(Subclusters.zeros(np, 0, width), limits)
    pairs = zip(map(rows.to_host, (*found, labels)), (*expected, expected_labels), strict=True)
    return None if all(starmap(np.array_equal, pairs)) else "subclusters differ from the CPU's"


def _find_fault(rows: CudaRowsBase, reference: ReferenceRows, route: Route, k: int) -> str | None:
    xp = rows.xp
    if route.tiling and not accumulator.is_fine_enough(xp, rows.properties.generation):
        return "its tensor cores add more coarsely than the screen allows for"
    points = reference.points()
    centers = points[:k] + (points[-k:] - points[:k]) / 32
    centers[-3:] = centers[0], centers[0], centers[1]  # ties of three and of two
    search = search_along(route, rows, 1, k, repeated=True)
    if isinstance(search, TensorSearch):
        # This launches one block, which then takes tile after tile, as in a large job. The capacity
        # is also the stride between problems, but there is only one here.
        search.tiles = search.tiles._replace(capacity=1)
    for _ in range(2):  # the second pass starts from loosened bounds
        distances, on_gpu = reference.distances(centers), xp.asarray(centers[None])
        search.relabel(on_gpu, xp.ones(1, dtype=xp.bool))
        if not np.array_equal(rows.to_host(search.labels)[0], distances.argmin(axis=1)):
            return "labels differ from the nearest centres"
        own = rows.to_host(rows.own_distances(on_gpu, search.labels))[0]
        if not np.array_equal(own, distances.min(axis=1)):
            return "float64 distances differ from the CPU's"
        if not bounds_hold(search, 0, distances):
            return "the screen's error exceeds its bound"
        centers = centers + (points[1 : k + 1] - centers) / 256
    return None


def bounds_hold(search: Search, problem: int, distances: np.ndarray) -> bool:
    """Whether a problem's bounds hold for the (n, k) distances of its last pass."""
    if not isinstance(search, ScreenedSearch):
        return True
    rows, groups, count = search.rows, search.groups, len(distances)
    roots, own = np.sqrt(distances) * float(rows.framing.scale), (range(count), distances.argmin(1))
    if not np.all(roots[own] <= rows.to_host(search.upper[problem])):
        return False
    roots[own] = np.inf
    if groups.number == 1:
        return bool(np.all(rows.to_host(search.lower[problem])[:, None] <= roots))
    group = rows.to_host(groups.places[problem]) >> groups.shift
    return bool(np.all(roots >= rows.to_host(groups.lower[problem])[group].T))
