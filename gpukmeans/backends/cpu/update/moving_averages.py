"""The kernels of mini-batch steps. `backends/averages.py` states what they compute."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.exact import add_limb
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.moving_averages import ArrayAverages
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.simd import (
    bitmask,
    claimed,
    convert,
    load_part,
    multiply_add,
    read,
    reduce_sum,
    splat,
    store_part,
    write,
)
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_run
from gpukmeans.backends.cpu.update.sums import collapsed_flow, in_result_dtype
from gpukmeans.backends.datatypes import MASS, Totals
from gpukmeans.backends.protocol import Rows

ROWS_PER_TASK = 256
_CLUSTERS_PER_TASK = 16
_LANES = 2 * F64_LANES  # two chains of additions hide their latency
_LEAST_DIFFERENCE = 1e-290  # below this, squares underflow and errors are not relative


@helper
def _point(source: Source, row: int, column: int) -> Any:
    width = source.values.shape[1]
    stored = load_part(source.values, row * width + column, width - column, _LANES)
    point = convert(stored, np.float64)
    return point / read(source.lengths, row) if source.lengths.size else point


@subroutine
def _exact_distance(source: Source, row: int, poles: Any, at: int, room: Any) -> float:
    width, total = source.values.shape[1], 0.0
    for column in range(0, width, _LANES):
        step = _point(source, row, column) - load_part(poles, at + column, width - column, _LANES)
        store_part(room, 0, step * step, _LANES)
        for lane in range(_LANES):
            total += read(room, lane)
    return total


@helper
def is_upper(source: Source, row: int, poles: Any, cluster: int, room: Any) -> bool:
    """For (2, k, d) poles. Sums in any order are within d + 2 roundoffs of the true distance."""
    _, k, width = poles.shape
    at, other = cluster * width, (k + cluster) * width
    lower_squares = upper_squares = splat(0.0, _LANES)
    for column in range(0, width, _LANES):
        point = _point(source, row, column)
        down = point - load_part(poles, at + column, width - column, _LANES)
        up = point - load_part(poles, other + column, width - column, _LANES)
        lower_squares = multiply_add(down, down, lower_squares)
        upper_squares = multiply_add(up, up, upper_squares)
    lower, upper = reduce_sum(lower_squares), reduce_sum(upper_squares)
    error = (width + 4) * 2.0**-51 * (lower + upper) + _LEAST_DIFFERENCE
    if abs(lower - upper) <= error and _differ(poles, at, other):
        lower = _exact_distance(source, row, poles, at, room)
        upper = _exact_distance(source, row, poles, other, room)
    return upper < lower


@kernel
def find_sides(queue: Any, source: Source, poles: Any, labels: Any, out: Any, room: Any) -> None:
    """`ResidentRows.sides`."""
    _, k, width = poles.shape
    for task in claimed(queue):
        for row in range(task * ROWS_PER_TASK, min(labels.size, (task + 1) * ROWS_PER_TASK)):
            ahead = read(labels, min(row + 2, labels.size - 1))
            prefetch_run(poles, ahead * width, min(width, 64))
            prefetch_run(poles, (k + ahead) * width, min(width, 64))
            out[row] = is_upper(source, row, poles, read(labels, row), room)


@helper
def _differ(poles: Any, at: int, other: int) -> bool:
    width, found = poles.shape[2], 0
    for column in range(0, width, F64_LANES):
        own = load_part(poles, at + column, width - column, F64_LANES)
        found |= bitmask(own != load_part(poles, other + column, width - column, F64_LANES))
    return found != 0


def room_for_sides() -> np.ndarray:
    return np.empty(_LANES)


class State(NamedTuple):
    sums: Any
    mass: Any
    centers: Any
    lengths: Any  # (k,) of the means under the cosine metric, and otherwise 1
    cosine: bool
    float32_centers: bool


@subroutine
def _place(state: State, cluster: int) -> None:
    width, mass = state.centers.shape[1], state.mass[cluster, 0] + state.mass[cluster, 1]
    at, length = cluster * width, 1.0
    if state.cosine:
        length = 0.0
        for column in range(width):
            value = (state.sums[cluster, 0, column] + state.sums[cluster, 1, column]) / mass
            length += value * value
        length = np.sqrt(length)
        state.lengths[cluster] = length if length > 0 else 1.0
    for column in range(0, width if length > 0 else 0, F64_LANES):
        count = width - column
        lower = load_part(state.sums, 2 * at + column, count, F64_LANES)
        mean = (lower + load_part(state.sums, 2 * at + width + column, count, F64_LANES)) / mass
        center = in_result_dtype(mean / length if state.cosine else mean, state.float32_centers)
        store_part(state.centers, at + column, center, count)


@subroutine
def set_poles(state: State, cluster: int, poles: Any, place: int) -> None:
    """Write a cluster's poles to poles[:, place]."""
    _, places, width = poles.shape
    at, lower_mass, upper_mass = cluster * width, state.mass[cluster, 0], state.mass[cluster, 1]
    for column in range(0, width, F64_LANES):
        count = width - column
        lower = load_part(state.sums, 2 * at + column, count, F64_LANES)
        upper = load_part(state.sums, 2 * at + width + column, count, F64_LANES)
        axis = upper / upper_mass - lower / lower_mass
        axis = axis / state.lengths[cluster] if state.cosine else axis
        center = load_part(state.centers, at + column, count, F64_LANES)
        store_part(poles, place * width + column, center - axis, count)
        store_part(poles, (places + place) * width + column, center + axis, count)


@helper
def _blend_half(state: State, half: int, totals: Totals, place: int, kept: float) -> None:
    width, (limbs, stride) = state.centers.shape[1], totals.sums.shape[2:]
    gained = collapsed_flow(totals.flow, place, MASS)[0]
    write(state.mass, half, read(state.mass, half) * kept + gained)
    for column in range(0, width, F64_LANES):
        at, count = half * width + column, width - column
        high = low = splat(0.0, F64_LANES)
        for limb in range(limbs if gained else 0):
            part = load_part(
                totals.sums, (place * limbs + limb) * stride + column, count, F64_LANES
            )
            if limbs > 2:
                high, low = add_limb(high, low, part)
            else:
                high = high + part
        store_part(state.sums, at, load_part(state.sums, at, count, F64_LANES) * kept + high, count)


@subroutine
def blend_cluster(
    state: State, cluster: int, totals: Totals, place: int, decay: float, slow_mass: float
) -> None:
    """With the totals of the halves 2 × `place` and the next."""
    mass = state.mass[cluster, 0] + state.mass[cluster, 1]
    kept = max(slow_mass / (slow_mass + mass), decay)
    for side in range(2):
        _blend_half(state, 2 * cluster + side, totals, 2 * place + side, kept)
    _place(state, cluster)


@helper
def _clusters_of(state: State, task: int) -> range:
    first = task * _CLUSTERS_PER_TASK
    return range(first, min(len(state.centers), first + _CLUSTERS_PER_TASK))


@kernel
def _blend(queue: Any, state: State, totals: Totals, decay: float, slow_mass: float) -> None:
    for task in claimed(queue):
        for cluster in _clusters_of(state, task):
            blend_cluster(state, cluster, totals, cluster, decay, slow_mass)


@kernel
def _set_all_poles(queue: Any, state: State, poles: Any) -> None:
    for task in claimed(queue):
        for cluster in _clusters_of(state, task):
            set_poles(state, cluster, poles, cluster)


@kernel
def _split(state: State, halves: Any) -> None:
    for taker in range(halves.size):
        if halves[taker] < 0 or halves[taker] % 2 == 0:
            continue
        giver = halves[taker] // 2
        for cluster, side in (taker, 1), (giver, 0):
            state.mass[cluster, 0] = state.mass[cluster, 1] = 0.5 * state.mass[giver, side]
            for column in range(state.centers.shape[1]):
                value = 0.5 * state.sums[giver, side, column]
                state.sums[cluster, 0, column] = state.sums[cluster, 1, column] = value
            _place(state, cluster)


class CpuAverages(ArrayAverages):
    """It updates its arrays in place, and derives the poles only when they are asked for."""

    def __init__(self, rows: Rows, centers: np.ndarray, mass: float) -> None:
        k, width = centers.shape
        self.rows, self.centers, self.mass = rows, centers.copy(), np.full((k, 2), mass)
        self.sums = np.multiply(centers[:, None, :], mass, out=np.empty((k, 2, width)))
        arrays = self.sums, self.mass, self.centers, np.ones(k)
        self.state = State(*arrays, rows.setting.cosine, rows.float32_centers)

    def _run(self, kernel: Any, *arguments: Any) -> None:
        tasks, shared = (
            range(ceil_div(len(self.centers), _CLUSTERS_PER_TASK)),
            (self.state, *arguments),
        )
        run(kernel, tasks, 2 * self.centers.size, self.rows.setting.threads, lambda _: shared)

    @property
    def poles(self) -> np.ndarray:  # type: ignore[override]
        poles = np.empty((2, *self.centers.shape))
        self._run(_set_all_poles, poles)
        return poles

    def blend(self, totals: Totals, decay: float, slow_mass: float) -> None:
        self._run(_blend, totals._replace(sums=np.asarray(totals.sums)), decay, slow_mass)

    def relocate(self, halves: np.ndarray) -> None:
        _split(self.state, halves)
