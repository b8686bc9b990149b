"""Labels and Lloyd steps for tables so small that a screen's calls would cost more than it saves.

The points are transposed once, and each pass computes all exact distances. A task is a problem, so
it can label the rows, update the sums and move the centres many times in one call. These kernels
are for Euclidean rows only.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.pairwise.distances import EXACT_TILE, four_distances
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.launch import FLOAT64_NANOSECONDS, Launch
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros, read_only
from gpukmeans.backends.cpu.runtime.simd import load_part, read, store, store_part, write
from gpukmeans.backends.cpu.runtime.source import EMPTY, Source, table_of
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.cpu.update.incremental_sums import zero_totals
from gpukmeans.backends.cpu.update.means import collapsed_flow, mean_from, round_center
from gpukmeans.backends.cpu.update.sums import move_row
from gpukmeans.backends.datatypes import GAINED, LOST, MASS, Steps, Totals, TwoNearest
from gpukmeans.backends.resident import ResidentAssignmentBase

# Beyond these estimated times, a `Search` was as fast, in timings of fits both ways on the sets of
# `python -m bench.quality --tables medium_sets`.
_MAX_PASS_NANOSECONDS = 60_000
_MAX_LONE_PASS_NANOSECONDS = 25_000  # for one problem, which gets one thread and no bounds here
_MAX_ROW_NANOSECONDS = 7.5  # where many problems share the cost of the calls


_NO_STEPS = Steps(0, 0, noise=EMPTY)  # with these, the kernel only labels the rows


class _Problems(NamedTuple):
    centers: Any  # (b, k, d)
    active: Any  # (b,)
    labels: Any  # (b, n), where -1 is no cluster
    float32_centers: bool


def transposed_tiles(rows: CpuRowsBase) -> np.ndarray:
    """(t, tiles, d, EXACT_TILE) the points, padded with zeros. `four_distances` reads a tile."""
    (count, width), tables = rows.shape, rows.tables
    tiles = aligned_zeros((tables, ceil_div(count, EXACT_TILE), width, EXACT_TILE), np.float64)
    values, (whole, rest) = rows.values.reshape(tables, count, width), divmod(count, EXACT_TILE)
    tiles[:, :whole] = values[:, : count - rest].reshape(tables, whole, EXACT_TILE, width).mT
    tiles[:, -1, :, :rest] = values[:, count - rest :].mT
    return tiles


@helper
def _move_centers(own: _Problems, totals: Totals, problem: int, steps: Steps, step: int) -> None:
    _, k, width = own.centers.shape
    for cluster in range(problem * k, (problem + 1) * k):
        mass, mass_low = collapsed_flow(totals.flow, cluster, MASS)
        for column in range(0, width, F64_LANES):
            at, count = cluster * width + column, width - column
            old = new = load_part(own.centers, at, count, F64_LANES)
            if mass > 0:
                new = mean_from(totals, cluster, column, width, mass, mass_low)
                new = round_center(new, own.float32_centers)
            if step < steps.over_relaxed:
                move = (new - old) * steps.factor
                if steps.noise.size:
                    move += load_part(steps.noise, step * own.centers.size + at, count, F64_LANES)
                new = move + old
            store_part(own.centers, at, new, count)


@helper
def _clear_exchanges(totals: Totals, problem: int) -> None:
    _, k, kinds, limbs = totals.flow.shape
    for cluster in range(problem * k, (problem + 1) * k):
        for limb in range(limbs):
            write(totals.flow, (cluster * kinds + GAINED) * limbs + limb, 0.0)
            write(totals.flow, (cluster * kinds + LOST) * limbs + limb, 0.0)


@helper
def _nearest(columns: Any, centers: Any) -> Any:
    least = simd.splat(np.inf, EXACT_TILE)
    nearest = simd.full_int32(least, 0)
    for center in range(0, len(centers), 4):
        found = four_distances(columns, least, centers, center, len(centers))
        for i in range(4):  # a repeat of the last centre is never nearer
            nearest = simd.select(found[i] < least, center + i, nearest)
            least = simd.minimum(found[i], least)
    return nearest


@helper
def _find_moves(tiles: Any, centers: Any, labels: Any, moves: Any) -> int:
    """List the rows whose nearest centre is not their label in moves[0], and that in moves[1]."""
    count, listed = len(labels), 0
    for tile in range(len(tiles)):
        first, nearest = tile * EXACT_TILE, _nearest(tiles[tile], centers)
        ids = simd.iota(np.int32(first), EXACT_TILE)
        is_moved = (nearest != load_part(labels, first, count - first, EXACT_TILE)) & (ids < count)
        store(moves, moves.shape[1] + first, nearest)
        listed = simd.compress_store(moves, listed, ids, is_moved)
    return listed


@kernel
def _take_steps(
    queue: Any,
    stack: Source,
    tiles: Any,
    own: _Problems,
    totals: Totals,
    grids: Any,
    steps: Steps,
    moves: Any,
) -> None:
    (problems, k, _), count = own.centers.shape, steps.over_relaxed + steps.plain
    for problem in claimed(queue):
        source, labels = table_of(stack, problem, own.labels.shape), own.labels[problem]
        its_tiles = tiles[problem * len(tiles) // problems]
        for step in range(max(count, 1)):
            _clear_exchanges(totals, problem)
            if not read(own.active, problem):
                break
            if count:
                _move_centers(own, totals, problem, steps, step)
            for move in range(_find_moves(its_tiles, own.centers[problem], labels, moves)):
                row = read(moves, move)
                new, old = read(moves, moves.shape[1] + row), read(labels, row)
                write(labels, row, new)
                old = problem * k + old if old >= 0 else -1
                move_row(source, row, totals, problem * k + new, old, grids)


@kernel
def _two_nearest(queue: Any, stack: Any, centers: Any, has_labels: bool, out: TwoNearest) -> None:
    (problems, count), k = out.labels.shape, centers.shape[1]
    for problem in claimed(queue):
        tiles, own_centers = stack[problem * len(stack) // problems], centers[problem]
        for tile in range(len(tiles)):
            at, size = problem * count + tile * EXACT_TILE, count - tile * EXACT_TILE
            runner_ups = labels = load_part(out.labels, at, size, EXACT_TILE)
            if not has_labels:
                labels = _nearest(tiles[tile], own_centers)
            own = least = simd.splat(np.inf, EXACT_TILE)
            for center in range(0, k, 4):
                found = four_distances(tiles[tile], least, own_centers, center, k)
                for i in range(4):
                    is_own = labels == min(center + i, k - 1)
                    own, other = (
                        simd.select(is_own, found[i], own),
                        simd.select(is_own, np.inf, found[i]),
                    )
                    runner_ups = simd.select(other < least, center + i, runner_ups)
                    least = simd.minimum(other, least)
            store_part(out.labels, at, labels, size)
            store_part(out.distances, at, own, size)
            store_part(out.runner_ups, at, runner_ups, size)
            store_part(out.runner_up_distances, at, least, size)


def two_nearest(
    rows: CpuRowsBase, tiles: np.ndarray, centers: np.ndarray, labels: np.ndarray | None
) -> TwoNearest:
    (problems, k, width), shape = centers.shape, (len(centers), rows.shape[0])
    own = np.zeros(shape, np.int32) if labels is None else labels.astype(np.int32, order="C")
    out = TwoNearest(own, np.empty(shape), np.empty(shape, np.int32), np.empty(shape))
    shared = tiles, read_only(centers), labels is not None, out
    rows.run(_two_nearest, range(problems), own.size * _row_nanoseconds(width, k), lambda _: shared)
    return out


def _row_nanoseconds(width: int, k: int) -> float:
    return k * (width + 2) * FLOAT64_NANOSECONDS


def suits(rows: CpuRowsBase, problems: int, k: int) -> bool:
    count = max(rows.shape[0], EXACT_TILE)
    row_time = _row_nanoseconds(rows.shape[1], max(k, 4))  # centres go in fours
    if count * row_time > (_MAX_LONE_PASS_NANOSECONDS if problems == 1 else _MAX_PASS_NANOSECONDS):
        return False
    return row_time <= _MAX_ROW_NANOSECONDS or problems * count * row_time <= _MAX_PASS_NANOSECONDS


class SmallAssignment(ResidentAssignmentBase):
    rows: CpuRowsBase

    def __init__(self, rows: CpuRowsBase, tiles: np.ndarray, problems: int, k: int) -> None:
        count, width = rows.shape
        self.rows, self.labels = rows, np.full((problems, count), -1, np.int32)
        arrays = np.empty((problems, k, width)), np.empty(problems, bool)
        self._own = _Problems(*arrays, self.labels, rows.float32_centers)
        self._totals = zero_totals(problems, k, width, *map(len, rows.grids))
        shared = rows.source, tiles, self._own, self._totals, rows.grids
        moves_shape = 2, count + 2 * EXACT_TILE
        self._arguments = lambda steps: lambda _: (*shared, steps, np.empty(moves_shape, np.int32))
        self._label = Launch(_take_steps, rows.setting.threads, self._arguments(_NO_STEPS))
        self._tasks, self._pass_time = (
            range(problems),
            self.labels.size * _row_nanoseconds(width, k),
        )

    def assign(self, centers: np.ndarray, active: np.ndarray) -> Totals:
        self._own.centers[...], self._own.active[...] = centers, active
        self._label(self._tasks, self._pass_time)
        return self._totals

    def take_steps(
        self, centers: np.ndarray, totals: Totals, steps: Steps, active: np.ndarray
    ) -> tuple[np.ndarray, Totals]:
        if not (count := steps.over_relaxed + steps.plain):
            return centers, totals
        self._own.centers[...], self._own.active[...] = centers, active
        noise = EMPTY if steps.noise is None else read_only(steps.noise.ravel())
        arguments = self._arguments(steps._replace(noise=noise))
        self.rows.run(_take_steps, self._tasks, count * self._pass_time, arguments)
        return self._own.centers.copy(), self._totals
