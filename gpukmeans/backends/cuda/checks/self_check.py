"""First contact: before a route serves a fit, it must get a small case right on this very card."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.cuda.assign.routing import Route, Screen
from gpukmeans.backends.cuda.assign.search import ScreenedSearch, Search, TensorSearch, search_along
from gpukmeans.backends.cuda.birch import leader_phase
from gpukmeans.backends.cuda.checks import accumulator
from gpukmeans.backends.cuda.runtime.launch import pieces
from gpukmeans.backends.cuda.update import incremental_sums
from gpukmeans.backends.datatypes import BirchLimits, Setting, Subclusters
from gpukmeans.backends.reference import ReferenceRows
from gpukmeans.errors import DeviceError

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

_ROWS, _CENTERS = 300, 70
_LONGEST = 300  # columns enough for every tiling to reuse its stages

passed: set[Any] = set()


def verify(rows: CudaRows, route: Route, with_sums: bool = False) -> None:
    """Raise `DeviceError` unless the kernels for these rows agree with the definition."""
    width, k = 19, _CENTERS
    if route.screen is Screen.NARROW:
        width = pieces(rows.shape[1], 4) * 4 - 1
    elif route.tiling:
        width = min(route.stride(rows.shape[1]) - 1, _LONGEST)
        k = route.tiling.centers + 30 if route.groups > 1 else k
    small = route.with_groups(min(route.groups, 2), k)
    _check_once(rows, small, width, partial(_find_fault, route=small, k=k))
    if with_sums:
        width = 5 if rows.shape[1] <= incremental_sums.FEW_COLUMNS else 19
        _check_once(rows, "the sums", width, _find_fault_in_sums)


def verify_leader_phase(rows: CudaRows) -> None:
    _check_once(rows, "the leader phase", 3, _find_fault_in_leaders)


def _check_once(
    rows: CudaRows,
    what: Any,
    width: int,
    find_fault: Callable[[CudaRows, ReferenceRows], str | None],
) -> None:
    case = rows.card, what, rows.values.dtype, rows.setting.cosine, width
    if case in passed:
        return
    values, setting = _values(width).astype(rows.values.dtype), Setting(rows.setting.cosine)
    on_card = type(rows)(rows.xp.asarray(values), None, setting)
    if fault := find_fault(on_card, ReferenceRows(values, None, setting)):
        raise DeviceError(
            f"the CUDA kernels ({what}) failed their self-check on this GPU, of compute "
            f"capability {rows.card.capability / 10}: {fault}. No result was computed with them; "
            "device='cpu' is not affected"
        )
    passed.add(case)


def _values(width: int) -> np.ndarray:
    """Scattered rows, and two tight clusters that get anchors. Every dtype holds them."""
    rng = np.random.default_rng(0)
    values, tight = rng.uniform(1, 100, (_ROWS, width)), rng.random(_ROWS) < 0.5
    models = rng.uniform(1, 100, (2, width))[rng.integers(2, size=tight.sum())]
    values[tight] = models + values[tight] / 16
    return values


def _find_fault_in_sums(rows: CudaRows, definition: ReferenceRows) -> str | None:
    """Weighted rows join three clusters, and then many of them move."""
    xp = rows.xp
    weights, centers = np.random.default_rng(0).random(_ROWS), definition.points()[None, :6]
    rows = rows.like(rows.values, xp.asarray(weights))
    definition, labels = (
        definition.like(definition.values, weights),
        xp.empty((1, _ROWS), dtype=xp.int32),
    )
    running, assignment = (
        incremental_sums.IncrementalTotals(rows, labels, 3),
        definition.new_assignment(1, 3),
    )
    for own in centers[:, :3], centers[:, 3:]:
        expected = assignment.assign(own, np.ones(1, bool))
        labels[...] = xp.asarray(assignment.labels)
        totals = running.updated()
    old = np.zeros((1, 3, rows.shape[1])), np.ones((1, 3), bool)
    found = rows.means(totals, *map(xp.asarray, old)), totals.counts, *rows.churn(totals, 0.1)
    right = definition.means(expected, *old), expected.counts, *definition.churn(expected, 0.1)
    is_right = all(map(np.array_equal, map(rows.to_host, found), right))
    return None if is_right else "means or counts differ from the CPU's"


def _find_fault_in_leaders(rows: CudaRows, definition: ReferenceRows) -> str | None:
    """The tight clusters make chains too long for guessing, so both kinds of batch take part."""
    limits = BirchLimits(1e-3 if rows.setting.cosine else 30.0, np.inf, True, _ROWS)
    found, labels = leader_phase.leader_phase(
        rows, Subclusters.zeros(rows.xp, 0, rows.shape[1]), limits
    )
    expected, expected_labels = definition.leader_phase(
        Subclusters.zeros(np, 0, rows.shape[1]), limits
    )
    pairs = zip(map(rows.to_host, (*found, labels)), (*expected, expected_labels), strict=True)
    return None if all(starmap(np.array_equal, pairs)) else "subclusters differ from the CPU's"


def _find_fault(rows: CudaRows, definition: ReferenceRows, route: Route, k: int) -> str | None:
    xp = rows.xp
    if route.tiling and not accumulator.is_fine_enough(xp, rows.card.generation):
        return "its tensor cores add more coarsely than the screen allows for"
    points = definition.points()
    centers = points[:k] + (points[-k:] - points[:k]) / 32
    centers[-3:] = centers[0], centers[0], centers[1]  # ties of three and of two
    search = search_along(route, rows, 1, k, repeated=True)
    if isinstance(search, TensorSearch):
        # One block then takes tile after tile, as in a large job. Only later problems step by it.
        search.tiles = search.tiles._replace(room=1)
    for _ in range(2):  # the second pass starts from aged bounds
        distances, on_card = definition.distances(centers), xp.asarray(centers[None])
        search.relabel(on_card, xp.ones(1, dtype=xp.bool))
        if not np.array_equal(rows.to_host(search.labels)[0], distances.argmin(axis=1)):
            return "labels differ from the nearest centres"
        own = rows.to_host(rows.own_distances(on_card, search.labels))[0]
        if not np.array_equal(own, distances.min(axis=1)):
            return "float64 distances differ from the CPU's"
        if not bounds_hold(search, 0, distances):
            return "the screen's error exceeds its bound"
        centers = centers + (points[1 : k + 1] - centers) / 256
    return None


def bounds_hold(search: Search, problem: int, distances: np.ndarray) -> bool:
    """Whether a problem's bounds are true of the (n, k) distances of its last pass."""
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
