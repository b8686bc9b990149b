"""What a model's centres say about each new row: its label, and its distances."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.datatypes import Array, Setting
from gpukmeans.backends.host.limited_assignment import EXACT, LimitedAssignment, SizeLimits
from gpukmeans.backends.protocol import ResidentRows
from gpukmeans.inputs import NUMPY, Table
from gpukmeans.memory import budget
from gpukmeans.memory.stages import Stage
from gpukmeans.placement.selection import place
from gpukmeans.prediction import neighbours

_BYTES_PER_DISTANCE = 20  # the square, its root, and that in float32
_BYTES_PER_PAIR = 48  # a label and a distance, its root, both side by side, and both apart


class Centers(NamedTuple):
    values: np.ndarray  # (k, d) float64
    float32_centers: bool = False  # whether the model keeps them in float32
    kept: dict[Any, Any] | None = None  # see `ResidentRows.checked_labels`


class Request(NamedTuple):
    table: Table
    centers: Centers
    setting: Setting
    device: str
    limits: SizeLimits | None = None  # on how many rows each label may have

    def labels(self) -> Any:
        return self._ask(partial(_labels, limits=self.limits), 0)[0]

    def labels_and_distances(self) -> tuple[Any, ...]:
        return self._ask(partial(_side_by_side, limits=self.limits), _BYTES_PER_PAIR, _apart)

    def distances(self) -> Any:
        return self._ask(_distances, _BYTES_PER_DISTANCE * len(self.centers.values))[0]

    def nearest_centers(self, m: int) -> tuple[Any, ...]:
        size = _BYTES_PER_PAIR * (m + 1) + 4 * self.table.values.shape[1]  # with the row's codes
        function = partial(_nearest_centers, m=m)
        return self._ask(
            function, size, lambda both: (both[:, :m].astype(np.int32), both[:, m:].copy())
        )

    def nearest_rows(self, m: int) -> tuple[Any, ...]:
        table, centers, setting, device, _ = self
        k, centers = len(centers.values), centers._replace(kept=None)
        budget.require_free(_BYTES_PER_PAIR * k * m)
        with place(
            table, None, setting, device, k, answer_bytes=_BYTES_PER_PAIR, checks=False
        ) as rows:
            function = partial(_nearest_rows, centers=centers, m=m)
            ids, distances = rows.map_reduce(
                function, partial(neighbours.Members.joined, m=m)
            ).table(k, m)
            dtype = np.float32 if rows.float32_centers and centers.float32_centers else np.float64
        return table.origin.restore(ids), table.origin.restore(distances.astype(dtype))

    def _ask(
        self,
        function: Callable[..., Array],
        size: int,
        split: Callable[[Array], tuple[Array, ...]] = lambda answer: (answer,),
    ) -> tuple[Any, ...]:
        """The pieces of `function`'s answer, which takes `size` bytes a row, for the caller."""
        table, centers, setting, device, limits = self
        needs = (Stage(limits_sizes=True),) if limits else ()
        k, origin = len(centers.values), table.origin
        with place(
            table, None, setting, device, k, answer_bytes=size, needs=needs, checks=False
        ) as rows:
            if rows.resident is None:  # the centres may travel to Dask workers
                centers = centers._replace(kept=None)
            answer = rows.map_rows(partial(function, centers=centers))
            pieces = split(rows.to_host(answer) if origin.on_host else answer)
        return pieces if origin is NUMPY else tuple(map(origin.restore_rows, pieces))


def nearest_labels(part: ResidentRows, centers: Centers) -> Array:
    return part.checked_labels(part.xp.asarray(centers.values), centers.kept)


def _labels(part: ResidentRows, centers: Centers, limits: SizeLimits | None) -> Array:
    if limits is None:
        return nearest_labels(part, centers)
    part.check()
    return LimitedAssignment(part, limits, EXACT).relabel(part.xp.asarray(centers.values))


def _side_by_side(part: ResidentRows, centers: Centers, limits: SizeLimits | None) -> Array:
    """(n, 2) labels and distances, in the dtype of the distances. Even float32 holds any label."""
    xp, dtype, labels = part.xp, _distance_dtype(part, centers), _labels(part, centers, limits)
    squares = part.own_distances(xp.asarray(centers.values)[None, ...], labels[None, :])
    both = xp.empty((part.shape[0], 2), dtype=dtype)
    both[:, 0] = xp.astype(labels, dtype)
    both[:, 1] = xp.astype(xp.sqrt(squares[0, :]), dtype, copy=False)
    return both


def _apart(both: Array) -> tuple[Array, Array]:
    return both[:, 0].astype(np.int32), both[:, 1].copy()


def _nearest_centers(part: ResidentRows, centers: Centers, m: int) -> Array:
    dtype = _distance_dtype(part, centers)
    return neighbours.nearest_centers(part, part.xp.asarray(centers.values), m, dtype)


def _nearest_rows(part: ResidentRows, centers: Centers, m: int) -> neighbours.Members:
    labels = nearest_labels(part, centers)
    return neighbours.Members.of(part, part.xp.asarray(centers.values), labels).nearest(m)


def _distances(part: ResidentRows, centers: Centers) -> Array:
    part.check()
    return part.unsquared_distances(part.xp.asarray(centers.values), _distance_dtype(part, centers))


def _distance_dtype(part: ResidentRows, centers: Centers) -> Any:
    return part.xp.float32 if part.float32_centers and centers.float32_centers else part.xp.float64
