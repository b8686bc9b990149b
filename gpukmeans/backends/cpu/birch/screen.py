"""The leader phase for wide rows, where a tree would prune too little.

In each round, all threads screen a few rows against a snapshot of the centres, in float32. One
thread then commits those rows in order. It computes exact distances to the centres that the
screen's lower bounds do not rule out. Whenever a centre moves or is opened, it is screened again
for the rest of the round.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.birch import accepts
from gpukmeans.backends.common.bounds import (
    CLAMP,
    FAR,
    LENGTH_ERROR,
    REACH,
    Frame,
    difference_error,
    loosen_lower,
    loosen_upper,
)
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign.direct import to_frame
from gpukmeans.backends.cpu.birch import state
from gpukmeans.backends.cpu.birch.state import NO_INDEX, PointBatch, SubclusterArrays
from gpukmeans.backends.cpu.pairwise.distances import four_distances
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.launch import FLOAT32_NANOSECONDS, run
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load, load_part, read, store, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.datatypes import BirchLimits

_PANEL = 2 * F32_LANES
# These sizes are estimates, with no recorded measurement.
_BATCH_VALUES = 1 << 17
_MAX_BOUNDS = 1 << 22  # in one round
# Screening again is serial work that grows with the round, so rounds stay short beside the number
# of centres: one row for this many.
_CENTERS_PER_ROW = 24
_MIN_ROUND_ROWS, _MAX_ROUND_ROWS = 32, 256


class ScreenedCenters(NamedTuple):
    frame: Frame
    shrink: Any  # float32: 1 − the relative error of a screened length
    panels: Any  # (s / _PANEL, d, _PANEL) float32 centres in the frame
    center: Any  # the one that was packed last, padded with zeros


class Round(NamedTuple):
    """Rows that are screened together."""

    rows: Any  # (m, d) float32 in the frame
    slacks: Any  # (m,) float32 absolute errors of their screened lengths
    lower: Any  # (m, at least s) bounds on the unsquared distances in the frame; ∞ for no centre


class ScreenSearch:
    def __init__(self, frame: Frame, limits: BirchLimits, threads: int) -> None:
        width = len(frame.origin)
        self.batch_rows = max(_MIN_ROUND_ROWS, _BATCH_VALUES // width)
        self._limits, self._threads = limits, threads
        self._screen = ScreenedCenters(
            frame,
            np.float32(1 - difference_error(width)),
            np.empty((0, width, _PANEL), np.float32),
            aligned_zeros((width + F32_LANES,), np.float32),
        )

    def rebuild(self, subclusters: SubclusterArrays) -> None:
        """Pack all centres, into panels for the full capacity."""
        capacity, width = subclusters.centers.shape
        panels = aligned_zeros((ceil_div(capacity, _PANEL), width, _PANEL), np.float32)
        self._screen = self._screen._replace(panels=panels)
        _pack_all(self._screen, subclusters)

    def advance(self, subclusters: SubclusterArrays, batch: PointBatch) -> int:
        screen, (origin, scale, floor, _), done = self._screen, self._screen.frame, 0
        rows = ((batch.points - origin) * scale).clip(-CLAMP, CLAMP).astype(np.float32)
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        slacks = np.where(lengths < REACH, lengths * LENGTH_ERROR + floor, np.float32(np.inf))
        while done < len(rows):
            count = int(subclusters.count[0])
            size = min(max(count // _CENTERS_PER_ROW, _MIN_ROUND_ROWS), _MAX_ROUND_ROWS)
            size = max(4, min(size, _MAX_BOUNDS // (count + 1)) // 4 * 4)
            some = slice(done, min(done + size, len(rows)))
            size, panels = some.stop - done, ceil_div(count, _PANEL)
            lower = np.empty((size, (panels + size // _PANEL + 2) * _PANEL), np.float32)
            shared = screen, Round(rows[some], slacks[some], lower)
            run(
                _screen_panels,
                range(panels),
                size * count * (len(origin) + 8) * FLOAT32_NANOSECONDS,
                self._threads,
                lambda _, arguments=shared: arguments,  # type: ignore[misc]
            )
            part = PointBatch(*(field[some] for field in batch))
            done += _commit_round(screen, shared[1], subclusters, part, self._limits)
            if done < some.stop:
                break
        return done


@helper
def _lower_bounds(squares: Any, shrink: Any, slack: Any) -> Any:
    return loosen_lower(simd.minimum(simd.sqrt(squares), FAR) * shrink, slack)


@helper
def _pack(screen: ScreenedCenters, subclusters: SubclusterArrays, label: int) -> None:
    width = subclusters.centers.shape[1]
    for column in range(0, width, F32_LANES):
        center = load_part(subclusters.centers, label * width + column, width - column, F32_LANES)
        origin = load_part(screen.frame.origin, column, width - column, F32_LANES)
        store(screen.center, column, to_frame(center, origin, screen.frame))
    at = label // _PANEL * width * _PANEL + label % _PANEL
    for column in range(width):
        write(screen.panels, at + column * _PANEL, read(screen.center, column))


@kernel
def _pack_all(screen: ScreenedCenters, subclusters: SubclusterArrays) -> None:
    for label in range(read(subclusters.count, 0)):
        _pack(screen, subclusters, label)


@kernel
def _screen_panels(queue: Any, screen: ScreenedCenters, rows: Round) -> None:
    size, stride = rows.lower.shape
    model = simd.splat(np.float32(0), _PANEL)
    for panel in claimed(queue):
        columns = screen.panels[panel]
        for first in range(0, size, 4):
            found = four_distances(columns, model, rows.rows, first, size)
            for i in range(4):
                row = min(first + i, size - 1)
                lower = _lower_bounds(found[i], screen.shrink, read(rows.slacks, row))
                store(rows.lower, row * stride + panel * _PANEL, lower)


@helper
def _screen_again(screen: ScreenedCenters, rows: Round, label: int, first: int) -> None:
    """Renew the bounds to the centre that was packed last, for the rows from `first` on."""
    (size, stride), width = rows.lower.shape, rows.rows.shape[1]
    for row in range(first, size):
        squares = simd.splat(np.float32(0), F32_LANES)
        for column in range(0, width, F32_LANES):
            point = load_part(rows.rows, row * width + column, width - column, F32_LANES)
            squares = simd.add_square(squares, point - load(screen.center, column, F32_LANES))
        square = simd.splat(simd.reduce_sum(squares), 1)
        lower = _lower_bounds(square, screen.shrink, read(rows.slacks, row))
        store(rows.lower, row * stride + label, lower)


@helper
def _rule_out_full(
    lower: Any,
    at: int,
    subclusters: SubclusterArrays,
    weight: float,
    scale: float,
    limits: BirchLimits,
) -> None:
    """Drop the subclusters that would refuse the row even at their lower bound."""
    count = read(subclusters.count, 0)
    for first in range(0, count, F32_LANES):
        bounds = load(lower, at + first, F32_LANES)
        lengths = simd.convert(simd.maximum(bounds, 0), np.float64) * (1 / scale)
        mass = load_part(subclusters.mass, first, count - first, F32_LANES)
        scatter = load_part(subclusters.scatter, first, count - first, F32_LANES)
        possible = accepts(mass, scatter, weight, lengths * lengths, limits)
        store(lower, at + first, simd.select(possible, bounds, np.inf))


@helper
def _exact_distance(
    subclusters: SubclusterArrays, batch: PointBatch, row: int, label: int
) -> float:
    width, total = batch.points.shape[1], 0.0
    for column in range(width):
        point = read(batch.points, row * width + column)
        difference = point - read(subclusters.centers, label * width + column)
        total += difference * difference
    return total


@helper
def _search(
    screen: ScreenedCenters,
    lower: Any,
    subclusters: SubclusterArrays,
    batch: PointBatch,
    row: int,
    limits: BirchLimits,
) -> tuple[int, float]:
    """The nearest subcluster, and its distance. Unless `nearest_only`, it must accept the row."""
    count, at, weight = read(subclusters.count, 0), row * lower.shape[1], read(batch.weights, row)
    store(lower, at + count, simd.splat(np.float32(np.inf), F32_LANES))
    if not limits.nearest_only:
        _rule_out_full(lower, at, subclusters, weight, screen.frame.scale, limits)
    lowest = simd.splat(FAR, F32_LANES)
    for first in range(0, count, F32_LANES):
        lowest = simd.minimum(load(lower, at + first, F32_LANES), lowest)

    # Measure the centres with the lowest bound first, then those that the result does not rule out.
    label, best = NO_INDEX, state.DISTANCE_CAP
    floor = ceiling = simd.reduce_min(lowest)
    for is_rest in range(2):
        for first in range(0, count, F32_LANES):
            bounds = load(lower, at + first, F32_LANES)
            lanes = simd.bitmask(ceiling >= bounds)
            if is_rest and lanes:
                lanes &= simd.bitmask(bounds > floor)
            while lanes:
                other = first + simd.lowest_bit(lanes)
                lanes &= lanes - 1
                distance = _exact_distance(subclusters, batch, row, other)
                mass, scatter = read(subclusters.mass, other), read(subclusters.scatter, other)
                if (distance < best or (distance == best and other < label)) and (
                    limits.nearest_only or accepts(mass, scatter, weight, distance, limits)
                ):
                    label, best = other, distance
        length = np.float32(min(np.sqrt(best) * screen.frame.scale, FAR))
        ceiling = loosen_upper(length, np.float32(screen.frame.floor))
    return label, best


@kernel
def _commit_round(
    screen: ScreenedCenters,
    rows: Round,
    subclusters: SubclusterArrays,
    batch: PointBatch,
    limits: BirchLimits,
) -> int:
    """Commit the rows in order, and return how many were committed."""
    for row in range(len(batch.labels)):
        weight = read(batch.weights, row)
        if weight == 0:
            continue
        nearest, distance = _search(screen, rows.lower, subclusters, batch, row, limits)
        label = state.commit(subclusters, batch, row, nearest, distance, limits)
        if label == NO_INDEX:
            return row
        _pack(screen, subclusters, label)
        _screen_again(screen, rows, label, row + 1)
    return len(batch.labels)
