"""First contact: before a route serves a fit, it must get a small case right on this very card."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.cuda.launch import pieces
from gpukmeans.backends.cuda.routing import Route, Screen
from gpukmeans.backends.cuda.search import Search
from gpukmeans.backends.protocol import Setting
from gpukmeans.backends.reference import ReferenceRows
from gpukmeans.errors import DeviceError

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

_ROWS, _CENTERS = 300, 70
_LONGEST = 200  # columns enough for every tiling to reuse its stages

passed: set[Any] = set()


def verify(rows: CudaRows, route: Route) -> None:
    """Raise `DeviceError` unless the kernels for these rows agree with the definition."""
    width = rows.shape[1]
    if route.screen is Screen.NARROW:
        width = pieces(width, 4) * 4 - 1
    elif route.tiling:
        width = min(route.stride(width) - 1, _LONGEST)
    else:
        width = 19
    case = rows.card, route, rows.values.dtype, rows.setting.cosine, width
    if case in passed:
        return
    rng = np.random.default_rng(0)
    values = rng.uniform(1, 100, (_ROWS, width)).astype(rows.values.dtype)
    setting = Setting(cosine=rows.setting.cosine)
    if fault := _find_fault(type(rows)(rows.xp.asarray(values), None, setting), values, route):
        raise DeviceError(
            f"the CUDA kernels ({route}) failed their self-check on this GPU, of compute "
            f"capability {rows.card.capability / 10}: {fault}. No result was computed with them; "
            "device='cpu' is not affected"
        )
    passed.add(case)


def _find_fault(rows: CudaRows, values: np.ndarray, route: Route) -> str | None:
    xp, definition = rows.xp, ReferenceRows(values, None, rows.setting)
    points = definition.points()
    centers = (points[:_CENTERS] + points[-_CENTERS:]) / 2
    centers[-3:] = centers[0], centers[0], centers[1]  # ties of three and of two
    search = Search(rows, 1, _CENTERS, route, repeated=True)
    for _ in range(2):  # the second pass starts from aged bounds
        distances, on_card = definition.distances(centers), xp.asarray(centers[None])
        search.relabel(on_card, xp.ones(1, dtype=xp.bool))
        if not np.array_equal(rows.to_host(search.labels)[0], distances.argmin(axis=1)):
            return "labels differ from the nearest centres"
        least = np.sort(distances, axis=1)
        own = rows.to_host(rows.own_distances(on_card, search.labels))[0]
        if not np.array_equal(own, least[:, 0]):
            return "float64 distances differ from the CPU's"
        if route.screen is not Screen.NONE:
            nearest, second = np.sqrt(least[:, :2].T) * float(rows.framing.scale)
            upper, lower = rows.to_host(search.upper)[0], rows.to_host(search.lower)[0]
            if not np.all((nearest <= upper) & (lower <= second)):
                return "the screen's error exceeds its bound"
        centers = centers + (points[1 : _CENTERS + 1] - centers) / 64
    return None
