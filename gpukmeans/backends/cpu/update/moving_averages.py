"""Moving averages of the sums and masses of the halves of clusters, for mini-batch steps.

The method follows e-means (Bessa et al. 2026), and `common/moving_averages.py` defines its
arithmetic. These kernels give the same bits, in place and one cluster at a time.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import add_limb
from gpukmeans.backends.common.moving_averages import ArrayAverages
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.launch import run, task_range
from gpukmeans.backends.cpu.runtime.simd import load_part, read, splat, store_part, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.cpu.update.means import collapsed_flow, round_center
from gpukmeans.backends.datatypes import MASS, Totals
from gpukmeans.backends.protocol import Rows

_CLUSTERS_PER_TASK = 16  # an estimate, with no recorded measurement


class Averages(NamedTuple):
    sums: Any  # (k, 2, d)
    mass: Any  # (k, 2)
    centers: Any  # (k, d)
    lengths: Any  # (k,) of the means under the cosine metric, and otherwise 1
    cosine: bool
    float32_centers: bool


@subroutine
def _update_center(averages: Averages, cluster: int) -> None:
    """Move a cluster's centre to the mean of its two halves."""
    width, mass = averages.centers.shape[1], averages.mass[cluster, 0] + averages.mass[cluster, 1]
    at, length = cluster * width, 1.0
    if averages.cosine:
        length = 0.0
        for column in range(width):
            value = (averages.sums[cluster, 0, column] + averages.sums[cluster, 1, column]) / mass
            length += value * value
        length = np.sqrt(length)
        averages.lengths[cluster] = length if length > 0 else 1.0
    for column in range(0, width if length > 0 else 0, F64_LANES):
        count = width - column
        lower = load_part(averages.sums, 2 * at + column, count, F64_LANES)
        mean = (lower + load_part(averages.sums, 2 * at + width + column, count, F64_LANES)) / mass
        center = round_center(mean / length if averages.cosine else mean, averages.float32_centers)
        store_part(averages.centers, at + column, center, count)


@subroutine
def set_poles(averages: Averages, cluster: int, poles: Any, place: int) -> None:
    """Write a cluster's poles to poles[:, place]."""
    _, places, width = poles.shape
    at = cluster * width
    lower_mass, upper_mass = averages.mass[cluster, 0], averages.mass[cluster, 1]
    for column in range(0, width, F64_LANES):
        count = width - column
        lower = load_part(averages.sums, 2 * at + column, count, F64_LANES)
        upper = load_part(averages.sums, 2 * at + width + column, count, F64_LANES)
        axis = upper / upper_mass - lower / lower_mass
        axis = axis / averages.lengths[cluster] if averages.cosine else axis
        center = load_part(averages.centers, at + column, count, F64_LANES)
        store_part(poles, place * width + column, center - axis, count)
        store_part(poles, (places + place) * width + column, center + axis, count)


@helper
def collapsed_sums(totals: Totals, cluster: int, column: int, count: int, mass: float) -> Any:
    """`limb_total` of a vector of a cluster's sums. They are not read if its `mass` is zero."""
    limbs, stride = totals.sums.shape[2:]
    high = low = splat(0.0, F64_LANES)
    for limb in range(limbs if mass else 0):
        part = load_part(totals.sums, (cluster * limbs + limb) * stride + column, count, F64_LANES)
        if limbs > 2:
            high, low = add_limb(high, low, part)
        else:
            high = high + part
    return high


@helper
def _blend_half(averages: Averages, half: int, totals: Totals, place: int, kept: float) -> None:
    width, gained = averages.centers.shape[1], collapsed_flow(totals.flow, place, MASS)[0]
    write(averages.mass, half, read(averages.mass, half) * kept + gained)
    for column in range(0, width, F64_LANES):
        at, count = half * width + column, width - column
        added = collapsed_sums(totals, place, column, count, gained)
        old = load_part(averages.sums, at, count, F64_LANES)
        store_part(averages.sums, at, old * kept + added, count)


@subroutine
def blend_cluster(
    averages: Averages, cluster: int, totals: Totals, place: int, decay: float, slow_mass: float
) -> None:
    """Decay a cluster's halves, and add entries 2 × `place` and 2 × `place` + 1 of `totals`."""
    mass = averages.mass[cluster, 0] + averages.mass[cluster, 1]
    kept = max(slow_mass / (slow_mass + mass), decay)
    for side in range(2):
        _blend_half(averages, 2 * cluster + side, totals, 2 * place + side, kept)
    _update_center(averages, cluster)


@helper
def _clusters_of(averages: Averages, task: int) -> range:
    first = task * _CLUSTERS_PER_TASK
    return range(first, min(len(averages.centers), first + _CLUSTERS_PER_TASK))


@kernel
def _blend(queue: Any, averages: Averages, totals: Totals, decay: float, slow_mass: float) -> None:
    for task in claimed(queue):
        for cluster in _clusters_of(averages, task):
            blend_cluster(averages, cluster, totals, cluster, decay, slow_mass)


@kernel
def _set_all_poles(queue: Any, averages: Averages, poles: Any) -> None:
    for task in claimed(queue):
        for cluster in _clusters_of(averages, task):
            set_poles(averages, cluster, poles, cluster)


@kernel
def _split(averages: Averages, halves: Any) -> None:
    """`MovingAverages.relocate`. Each half becomes a cluster, whose own halves start equal."""
    for replaced in range(halves.size):
        if halves[replaced] < 0 or halves[replaced] % 2 == 0:
            continue
        parent = halves[replaced] // 2
        for cluster, side in (replaced, 1), (parent, 0):
            mass = 0.5 * averages.mass[parent, side]
            averages.mass[cluster, 0] = averages.mass[cluster, 1] = mass
            for column in range(averages.centers.shape[1]):
                value = 0.5 * averages.sums[parent, side, column]
                averages.sums[cluster, 0, column] = averages.sums[cluster, 1, column] = value
            _update_center(averages, cluster)


class CpuAverages(ArrayAverages):
    """`GeneralAverages` that are updated in place, and compute the poles only on request."""

    def __init__(self, rows: Rows, centers: np.ndarray, mass: float) -> None:
        k, width = centers.shape
        self.rows, self.centers, self.mass = rows, centers.copy(), np.full((k, 2), mass)
        self.sums = np.multiply(centers[:, None, :], mass, out=np.empty((k, 2, width)))
        arrays = self.sums, self.mass, self.centers, np.ones(k)
        self.averages = Averages(*arrays, rows.setting.cosine, rows.float32_centers)

    def _run(self, kernel: Any, *arguments: Any) -> None:
        tasks = task_range(len(self.centers), _CLUSTERS_PER_TASK)
        shared = self.averages, *arguments
        run(kernel, tasks, 2 * self.centers.size, self.rows.setting.threads, lambda _: shared)

    @property
    def poles(self) -> np.ndarray:  # type: ignore[override]
        poles = np.empty((2, *self.centers.shape))
        self._run(_set_all_poles, poles)
        return poles

    def blend(self, totals: Totals, decay: float, slow_mass: float) -> None:
        self._run(_blend, totals._replace(sums=np.asarray(totals.sums)), decay, slow_mass)

    def relocate(self, halves: np.ndarray) -> None:
        _split(self.averages, halves)
