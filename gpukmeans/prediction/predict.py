"""Apply a model's centres to new rows: labels, distances and nearest neighbours.

Each method of `Request` places the rows and runs one of the functions below on every part. A part
returns a single array, so two results travel side by side in its columns and are split afterwards.
"""

from collections.abc import Callable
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
        return self._run(partial(_labels, limits=self.limits), 0)[0]

    def labels_and_distances(self) -> tuple[Any, ...]:
        function = partial(_labels_and_distances, limits=self.limits)
        return self._run(function, _BYTES_PER_PAIR, _split_label_column)

    def squared_distances(self) -> Any:
        """From each row to its nearest centre, in float64."""
        return self._run(_own_squares, _BYTES_PER_PAIR)[0]

    def distances(self) -> Any:
        return self._run(_distances, _BYTES_PER_DISTANCE * len(self.centers.values))[0]

    def nearest_centers(self, m: int) -> tuple[Any, ...]:
        def split(both: Array) -> tuple[Array, Array]:
            return both[:, :m].astype(np.int32), both[:, m:].astype(both.dtype)

        return self._run(partial(_nearest_centers, m=m), _BYTES_PER_PAIR * (m + 1), split)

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

    def _run(
        self,
        function: Callable[..., Array],
        row_bytes: int,
        split: Callable[[Array], tuple[Array, ...]] = lambda answer: (answer,),
    ) -> tuple[Any, ...]:
        """Run `function` on every part, and return its split result in the caller's library.

        `row_bytes` is the memory that `function` needs for each row.
        """
        table, centers, setting, device, limits = self
        needs = (Stage(limits_sizes=True),) if limits else ()
        k, origin = len(centers.values), table.origin
        with place(
            table, None, setting, device, k, answer_bytes=row_bytes, needs=needs, checks=False
        ) as rows:
            if rows.resident is None:  # the cache must not be sent to Dask workers
                centers = centers._replace(cache=None)
            answer = rows.map_rows(partial(function, centers=centers))
            pieces = split(rows.to_host(answer) if origin.on_host else answer)
        return pieces if origin is NUMPY else tuple(map(origin.restore_rows, pieces))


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


def _labels_and_distances(part: ResidentRows, centers: Centers, limits: SizeLimits | None) -> Array:
    """(n, 2) labels and distances, in the dtype of the distances.

    Labels are below 2²⁴, so even float32 holds them exactly.
    """
    xp, dtype, labels = part.xp, _distance_dtype(part, centers), _labels(part, centers, limits)
    squares = part.own_distances(xp.asarray(centers.values)[None, ...], labels[None, :])
    both = xp.empty((part.shape[0], 2), dtype=dtype)
    both[:, 0] = xp.astype(labels, dtype)
    both[:, 1] = xp.astype(xp.sqrt(squares[0, :]), dtype, copy=False)
    return both


def _own_squares(part: ResidentRows, centers: Centers) -> Array:
    labels = _nearest_labels(part, centers)[None, :]
    return part.own_distances(part.xp.asarray(centers.values)[None, ...], labels)[0, :]


def _split_label_column(both: Array) -> tuple[Array, Array]:
    # `astype` copies, and Dask arrays have no `copy` under query planning.
    return both[:, 0].astype(np.int32), both[:, 1].astype(both.dtype)


def _nearest_centers(part: ResidentRows, centers: Centers, m: int) -> Array:
    """(n, 2m) ids and then unsquared distances, in the dtype of the distances."""
    xp, dtype = part.xp, _distance_dtype(part, centers)
    part.check()
    both = part.neighbours(xp.asarray(centers.values), m, centers.cache)
    return xp.concat([xp.astype(array, dtype) for array in both], axis=1)


def _nearest_rows(part: ResidentRows, centers: Centers, m: int) -> NearestRows:
    labels, values = _nearest_labels(part, centers), part.xp.asarray(centers.values)
    return NearestRows.from_part(part, values, labels, m)


def _distances(part: ResidentRows, centers: Centers) -> Array:
    part.check()
    return part.unsquared_distances(part.xp.asarray(centers.values), _distance_dtype(part, centers))


def _distance_dtype(part: ResidentRows, centers: Centers) -> Any:
    return part.xp.float32 if part.float32_centers and centers.float32_centers else part.xp.float64
