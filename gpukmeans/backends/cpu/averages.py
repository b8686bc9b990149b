"""The kernels of mini-batch steps. `backends/averages.py` states what they compute."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpukmeans.backends.averages import ArrayAverages
from gpukmeans.backends.cpu.host import DOUBLES
from gpukmeans.backends.cpu.jit import helper, kernel, subroutine
from gpukmeans.backends.cpu.simd import (
    bits,
    claimed,
    convert,
    lane_sum,
    load_part,
    multiply_add,
    read,
    splat,
    store_part,
    write,
)
from gpukmeans.backends.cpu.source import Source, prefetch_run
from gpukmeans.backends.cpu.sums import collapsed_flow, in_result_dtype
from gpukmeans.backends.cpu.threads import run
from gpukmeans.backends.exact import add_limb
from gpukmeans.backends.protocol import MASS, Totals

if TYPE_CHECKING:
    from gpukmeans.backends.resident import Resident

ROWS_PER_TASK = 256
_CLUSTERS_PER_TASK = 16
_LANES = 2 * DOUBLES  # two chains of additions hide their latency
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


@kernel
def find_sides(queue: Any, source: Source, poles: Any, labels: Any, out: Any, room: Any) -> None:
    """`Resident.sides`. Sums in any order are within d + 2 roundoffs of the true distance."""
    _, k, width = poles.shape
    error = (width + 4) * 2.0**-51
    for task in claimed(queue):
        for row in range(task * ROWS_PER_TASK, min(labels.size, (task + 1) * ROWS_PER_TASK)):
            at, ahead = read(labels, row) * width, read(labels, min(row + 2, labels.size - 1))
            prefetch_run(poles, ahead * width, min(width, 64))
            prefetch_run(poles, (k + ahead) * width, min(width, 64))
            lower_squares = upper_squares = splat(0.0, _LANES)
            for column in range(0, width, _LANES):
                point = _point(source, row, column)
                down = point - load_part(poles, at + column, width - column, _LANES)
                up = point - load_part(poles, k * width + at + column, width - column, _LANES)
                lower_squares = multiply_add(down, down, lower_squares)
                upper_squares = multiply_add(up, up, upper_squares)
            lower, upper = lane_sum(lower_squares), lane_sum(upper_squares)
            is_close = abs(lower - upper) <= error * (lower + upper) + _LEAST_DIFFERENCE
            if is_close and _differ(poles, at, k * width + at):
                lower = _exact_distance(source, row, poles, at, room)
                upper = _exact_distance(source, row, poles, k * width + at, room)
            out[row] = upper < lower


@helper
def _differ(poles: Any, at: int, other: int) -> bool:
    width, found = poles.shape[2], 0
    for column in range(0, width, DOUBLES):
        own = load_part(poles, at + column, width - column, DOUBLES)
        found |= bits(own != load_part(poles, other + column, width - column, DOUBLES))
    return found != 0


def room_for_sides() -> np.ndarray:
    return np.empty(_LANES)


class _State(NamedTuple):
    sums: Any
    mass: Any
    centers: Any
    poles: Any
    cosine: bool
    narrow: bool


@subroutine
def _place(state: _State, cluster: int) -> None:
    k, width = state.centers.shape
    at, lower_mass, upper_mass = cluster * width, state.mass[cluster, 0], state.mass[cluster, 1]
    mass, length = lower_mass + upper_mass, 1.0
    if state.cosine:
        length = 0.0
        for column in range(width):
            value = (state.sums[cluster, 0, column] + state.sums[cluster, 1, column]) / mass
            length += value * value
        length = np.sqrt(length)
    for column in range(0, width, DOUBLES):
        count = width - column
        lower = load_part(state.sums, 2 * at + column, count, DOUBLES)
        upper = load_part(state.sums, 2 * at + width + column, count, DOUBLES)
        mean, axis = (lower + upper) / mass, upper / upper_mass - lower / lower_mass
        if length == 0:
            mean = load_part(state.centers, at + column, count, DOUBLES)
        elif state.cosine:
            mean, axis = mean / length, axis / length
        center = in_result_dtype(mean, state.narrow)
        store_part(state.centers, at + column, center, count)
        store_part(state.poles, at + column, center - axis, count)
        store_part(state.poles, k * width + at + column, center + axis, count)


@helper
def _blend_half(state: _State, totals: Totals, half: int, kept: float) -> None:
    width, (limbs, stride) = state.centers.shape[1], totals.sums.shape[2:]
    gained = collapsed_flow(totals.flow, half, MASS)[0]
    write(state.mass, half, read(state.mass, half) * kept + gained)
    for column in range(0, width, DOUBLES):
        at, count = half * width + column, width - column
        high = low = splat(0.0, DOUBLES)
        for limb in range(limbs if gained else 0):
            part = load_part(totals.sums, (half * limbs + limb) * stride + column, count, DOUBLES)
            if limbs > 2:
                high, low = add_limb(high, low, part)
            else:
                high = high + part
        store_part(state.sums, at, load_part(state.sums, at, count, DOUBLES) * kept + high, count)


@kernel
def _blend(queue: Any, state: _State, totals: Totals, decay: float, slow_mass: float) -> None:
    k = len(state.centers)
    for task in claimed(queue):
        for cluster in range(task * _CLUSTERS_PER_TASK, min(k, (task + 1) * _CLUSTERS_PER_TASK)):
            mass = state.mass[cluster, 0] + state.mass[cluster, 1]
            kept = max(slow_mass / (slow_mass + mass), decay)
            for half in range(2 * cluster, 2 * cluster + 2):
                _blend_half(state, totals, half, kept)
            _place(state, cluster)


@kernel
def _place_some(state: _State, clusters: Any) -> None:
    for cluster in clusters:
        _place(state, cluster)


class CpuAverages(ArrayAverages):
    """It updates its arrays in place."""

    def __init__(self, rows: Resident, centers: np.ndarray, mass: float) -> None:
        super().__init__(rows, centers.copy(), mass)
        arrays = self.sums, self.mass, self.centers, self.poles
        self._state = _State(*arrays, rows.setting.cosine, rows.narrow)

    def blend(self, totals: Totals, decay: float, slow_mass: float) -> None:
        shared = self._state, totals._replace(sums=np.asarray(totals.sums)), decay, slow_mass
        tasks = range(-(-len(self.centers) // _CLUSTERS_PER_TASK))
        run(_blend, tasks, 2 * self.centers.size, self.rows.setting.threads, lambda _: shared)

    def relocate(self, halves: np.ndarray) -> None:
        new = np.flatnonzero(halves >= 0)
        for array in self.sums, self.mass:
            array[new] = 0.5 * array[halves[new] // 2, halves[new] % 2, None]
        _place_some(self._state, new)
