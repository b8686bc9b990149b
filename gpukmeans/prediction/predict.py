"""Apply a model's centres to new rows: labels, distances and nearest neighbours.

Each method of `Request` places the rows and runs one of the functions below on every part.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.datatypes import Array, Setting
from gpukmeans.backends.host.limited_assignment import EXACT, LimitedAssignment, SizeLimits
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.inputs.origins import NUMPY
from gpukmeans.inputs.tables import Table
from gpukmeans.memory.free import require_free
from gpukmeans.memory.stages import Stage
from gpukmeans.placement.selection import place
from gpukmeans.prediction.nearest_rows import NearestRows

# For the memory budget, counted from the temporary arrays.
_BYTES_PER_DISTANCE = 20  # the square and its root in float64, and the root in float32
_BYTES_PER_PAIR = 48  # a label, a distance and its root, and their joined and split copies


class Centers(NamedTuple):
    values: np.ndarray  # (k, d) float64
    float32_centers: bool = False  # whether the model keeps them in float32
    cache: dict[Any, Any] | None = None  # the `cache` of `ResidentRows.checked_labels`


class Request(NamedTuple):
    """New rows, the centres to compare them with, and where to do so."""

    table: Table
    centers: Centers
    setting: Setting
    device: str
    limits: SizeLimits | None = None  # on how many rows each label may have

    def labels(self) -> Any:
        return self._run(partial(_labels, limits=self.limits), 0)

    def labels_and_distances(self) -> tuple[Any, Any]:
        function = partial(_labels_and_distances, limits=self.limits)
        return self._run_pair(function, _BYTES_PER_PAIR, 0, 1)

    def squared_distances(self) -> Any:
        """From each row to its nearest centre, in float64."""
        return self._run(_own_squares, _BYTES_PER_PAIR)

    def distances(self) -> Any:
        return self._run(_distances, _BYTES_PER_DISTANCE * len(self.centers.values))

    def nearest_centers(self, m: int) -> tuple[Any, Any]:
        function = partial(_nearest_centers, m=m)
        return self._run_pair(function, _BYTES_PER_PAIR * (m + 1), slice(m), slice(m, None))

    def nearest_rows(self, m: int) -> tuple[Any, ...]:
        table, centers, setting, device, _ = self
        k, centers = len(centers.values), centers._replace(cache=None)
        require_free(_BYTES_PER_PAIR * k * m)
        with place(
            table, None, setting, device, k, answer_bytes=_BYTES_PER_PAIR, checks=False
        ) as rows:
            function = partial(_nearest_rows, centers=centers, m=m)
            nearest = rows.map_reduce(function, partial(NearestRows.merge, m=m))
            ids, distances = nearest.to_arrays(k, m)
            dtype = np.float32 if rows.float32_centers and centers.float32_centers else np.float64
        return table.origin.restore(ids), table.origin.restore(distances.astype(dtype))

    def _run(self, function: Callable[..., Array], row_bytes: int) -> Any:
        """Run `function` on every part. It needs `row_bytes` of memory for each row."""
        with self._placed(row_bytes) as rows:
            return self._restored(rows, rows.map_rows(self._with_centers(rows, function)))

    def _run_pair(
        self, function: Callable[..., Any], row_bytes: int, id_columns: Any, distance_columns: Any
    ) -> tuple[Any, Any]:
        """`_run` for ids and distances. A part returns one array, which holds both."""
        with self._placed(row_bytes) as rows:
            function = self._with_centers(rows, function)
            if rows.resident is not None:
                ids, distances = function(rows.resident)
            else:
                both = rows.map_rows(partial(_side_by_side, function))
                # `astype` copies, and Dask arrays have no `copy` under query planning.
                ids = both[:, id_columns].astype(np.int32)
                distances = both[:, distance_columns].astype(both.dtype)
            return self._restored(rows, ids), self._restored(rows, distances)

    def _placed(self, row_bytes: int) -> AbstractContextManager[Rows]:
        table, centers, setting, device, limits = self
        k, needs = len(centers.values), (Stage(limits_sizes=True),) if limits else ()
        return place(
            table, None, setting, device, k, answer_bytes=row_bytes, needs=needs, checks=False
        )

    def _with_centers(self, rows: Rows, function: Callable[..., Any]) -> Callable[..., Any]:
        # The cache must not be sent to Dask workers.
        centers = self.centers if rows.resident is not None else self.centers._replace(cache=None)
        return partial(function, centers=centers)

    def _restored(self, rows: Rows, answer: Array) -> Any:
        """In the caller's library."""
        origin = self.table.origin
        answer = rows.to_host(answer) if origin.on_host else answer
        return answer if origin is NUMPY else origin.restore_rows(answer)


def label_rows(rows: Rows, centers: Array) -> Array:
    """The (n,) labels of rows that are already placed, for (k, d) centres on their device."""
    return rows.map_rows(partial(_nearest_labels, centers=Centers(rows.to_host(centers))))


def _nearest_labels(part: ResidentRows, centers: Centers) -> Array:
    return part.checked_labels(part.xp.asarray(centers.values), centers.cache)


def _labels(part: ResidentRows, centers: Centers, limits: SizeLimits | None) -> Array:
    if limits is None:
        return _nearest_labels(part, centers)
    part.check()
    return LimitedAssignment(part, limits, EXACT).relabel(part.xp.asarray(centers.values))


def _labels_and_distances(
    part: ResidentRows, centers: Centers, limits: SizeLimits | None
) -> tuple[Array, Array]:
    xp, dtype, labels = part.xp, _distance_dtype(part, centers), _labels(part, centers, limits)
    squares = part.own_distances(xp.asarray(centers.values)[None, ...], labels[None, :])
    return labels, xp.astype(xp.sqrt(squares[0, :]), dtype, copy=False)


def _own_squares(part: ResidentRows, centers: Centers) -> Array:
    labels = _nearest_labels(part, centers)[None, :]
    return part.own_distances(part.xp.asarray(centers.values)[None, ...], labels)[0, :]


def _nearest_centers(part: ResidentRows, centers: Centers, m: int) -> tuple[Array, Array]:
    part.check()
    values, dtype = part.xp.asarray(centers.values), _distance_dtype(part, centers)
    return part.neighbours(values, m, dtype, centers.cache)


def _side_by_side(function: Callable[..., Any], part: ResidentRows) -> Array:
    """Ids and distances in one matrix. Ids are below 2²⁴, so even float32 holds them exactly."""
    xp, (ids, distances), shape = part.xp, function(part), (part.shape[0], -1)
    ids = xp.astype(ids, distances.dtype)
    return xp.concat([xp.reshape(ids, shape), xp.reshape(distances, shape)], axis=1)


def _nearest_rows(part: ResidentRows, centers: Centers, m: int) -> NearestRows:
    labels, values = _nearest_labels(part, centers), part.xp.asarray(centers.values)
    return NearestRows.from_part(part, values, labels, m)


def _distances(part: ResidentRows, centers: Centers) -> Array:
    part.check()
    return part.unsquared_distances(part.xp.asarray(centers.values), _distance_dtype(part, centers))


def _distance_dtype(part: ResidentRows, centers: Centers) -> Any:
    return part.xp.float32 if part.float32_centers and centers.float32_centers else part.xp.float64
