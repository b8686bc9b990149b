"""The leader phase for wide rows, where no tree prunes.

All threads screen a few rows against a snapshot of the centres, in float32. One thread then commits
the rows in order. It measures exactly the centres that the screen's lower bounds leave in play, and
screens a centre that has moved or opened again for the rows that are still to come.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.birch import accepts
from gpukmeans.backends.common.bounds import (
    CLAMP,
    LENGTH_ERROR,
    REACH,
    Frame,
    difference_error,
    loosen_lower,
    loosen_upper,
)
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign.direct import FAR, framed
from gpukmeans.backends.cpu.birch.state import BEYOND_ANY, NOBODY, Batch, Ledger, commit
from gpukmeans.backends.cpu.pairwise.distances import four_distances
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import (
    add_square,
    bitmask,
    claimed,
    convert,
    load,
    load_part,
    lowest_bit,
    maximum,
    minimum,
    read,
    reduce_min,
    reduce_sum,
    select,
    splat,
    sqrt,
    store,
    write,
)
from gpukmeans.backends.datatypes import BirchLimits

_PANEL = 2 * F32_LANES
_BATCH_VALUES = 1 << 17
_MOST_BOUNDS = 1 << 22
_CENTERS_PER_ROW = 24  # screening again costs a row half a round, and should stay the lesser part
_ROUND_ROWS = 32, 256


class Screen(NamedTuple):
    frame: Frame
    kept: Any  # float32: 1 − the relative error of a screened length
    panels: Any  # (s / _PANEL, d, _PANEL) float32 centres in the frame
    center: Any  # room for one of them, padded with zeros


class Round(NamedTuple):
    """Rows that are screened together."""

    rows: Any  # (m, d) float32 in the frame
    slacks: Any  # (m,) float32 absolute errors of their screened lengths
    lower: Any  # (m, s and more) bounds on the unsquared distances in the frame; ∞ for no centre


class ScreenSearch:
    def __init__(self, frame: Frame, limits: BirchLimits, threads: int) -> None:
        width = len(frame.origin)
        self.batch_rows = max(_ROUND_ROWS[0], _BATCH_VALUES // width)
        self._limits, self._threads = limits, threads
        self._screen = Screen(
            frame,
            np.float32(1 - difference_error(width)),
            np.empty((0, width, _PANEL), np.float32),
            aligned_zeros((width + F32_LANES,), np.float32),
        )

    def adopt(self, ledger: Ledger) -> None:
        """Take in the ledger's subclusters, and make room for all that it can hold."""
        capacity, width = ledger.centers.shape
        panels = aligned_zeros((ceil_div(capacity, _PANEL), width, _PANEL), np.float32)
        self._screen = self._screen._replace(panels=panels)
        _pack_all(self._screen, ledger)

    def advance(self, ledger: Ledger, batch: Batch) -> int:
        screen, (origin, scale, floor, _), done = self._screen, self._screen.frame, 0
        rows = ((batch.points - origin) * scale).clip(-CLAMP, CLAMP).astype(np.float32)
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        slacks = np.where(lengths < REACH, lengths * LENGTH_ERROR + floor, np.float32(np.inf))
        while done < len(rows):
            count = int(ledger.count[0])
            size = min(max(count // _CENTERS_PER_ROW, _ROUND_ROWS[0]), _ROUND_ROWS[1])
            size = max(4, min(size, _MOST_BOUNDS // (count + 1)) // 4 * 4)
            some = slice(done, min(done + size, len(rows)))
            size, panels = some.stop - done, ceil_div(count, _PANEL)
            lower = np.empty((size, (panels + size // _PANEL + 2) * _PANEL), np.float32)
            shared = screen, Round(rows[some], slacks[some], lower)
            run(
                _screen_panels,
                range(panels),
                size * count * (len(origin) + 8) * 0.15 / F32_LANES,
                self._threads,
                lambda _, arguments=shared: arguments,  # type: ignore[misc]
            )
            part = Batch(*(field[some] for field in batch))
            done += _commit_round(screen, shared[1], ledger, part, self._limits)
            if done < some.stop:
                break
        return done


@helper
def _lower_bounds(squares: Any, kept: Any, slack: Any) -> Any:
    return loosen_lower(minimum(sqrt(squares), FAR) * kept, slack)


@helper
def _pack(screen: Screen, ledger: Ledger, label: int) -> None:
    width = ledger.centers.shape[1]
    for column in range(0, width, F32_LANES):
        center = load_part(ledger.centers, label * width + column, width - column, F32_LANES)
        origin = load_part(screen.frame.origin, column, width - column, F32_LANES)
        store(screen.center, column, framed(center, origin, screen.frame))
    at = label // _PANEL * width * _PANEL + label % _PANEL
    for column in range(width):
        write(screen.panels, at + column * _PANEL, read(screen.center, column))


@kernel
def _pack_all(screen: Screen, ledger: Ledger) -> None:
    for label in range(read(ledger.count, 0)):
        _pack(screen, ledger, label)


@kernel
def _screen_panels(queue: Any, screen: Screen, rows: Round) -> None:
    size, stride = rows.lower.shape
    model = splat(np.float32(0), _PANEL)
    for panel in claimed(queue):
        columns = screen.panels[panel]
        for first in range(0, size, 4):
            found = four_distances(columns, model, rows.rows, first, size)
            for i in range(4):
                row = min(first + i, size - 1)
                lower = _lower_bounds(found[i], screen.kept, read(rows.slacks, row))
                store(rows.lower, row * stride + panel * _PANEL, lower)


@helper
def _screen_again(screen: Screen, rows: Round, label: int, first: int) -> None:
    """Renew the bounds from the rows from `first` on to the centre that was packed last."""
    (size, stride), width = rows.lower.shape, rows.rows.shape[1]
    for row in range(first, size):
        squares = splat(np.float32(0), F32_LANES)
        for column in range(0, width, F32_LANES):
            point = load_part(rows.rows, row * width + column, width - column, F32_LANES)
            squares = add_square(squares, point - load(screen.center, column, F32_LANES))
        lower = _lower_bounds(splat(reduce_sum(squares), 1), screen.kept, read(rows.slacks, row))
        store(rows.lower, row * stride + label, lower)


@helper
def _rule_out_full(
    lower: Any, at: int, ledger: Ledger, weight: float, scale: float, limits: BirchLimits
) -> None:
    """Drop the subclusters that would refuse the row even at their lower bound."""
    count = read(ledger.count, 0)
    for first in range(0, count, F32_LANES):
        bounds = load(lower, at + first, F32_LANES)
        lengths = convert(maximum(bounds, 0), np.float64) * (1 / scale)
        mass = load_part(ledger.mass, first, count - first, F32_LANES)
        scatter = load_part(ledger.scatter, first, count - first, F32_LANES)
        possible = accepts(mass, scatter, weight, lengths * lengths, limits)
        store(lower, at + first, select(possible, bounds, np.inf))


@helper
def _exact_distance(ledger: Ledger, batch: Batch, row: int, label: int) -> float:
    width, total = batch.points.shape[1], 0.0
    for column in range(width):
        point = read(batch.points, row * width + column)
        difference = point - read(ledger.centers, label * width + column)
        total += difference * difference
    return total


@helper
def _search(
    screen: Screen, lower: Any, ledger: Ledger, batch: Batch, row: int, limits: BirchLimits
) -> tuple[int, float]:
    """The nearest subcluster that the rule may try, and its distance."""
    count, at, weight = read(ledger.count, 0), row * lower.shape[1], read(batch.weights, row)
    store(lower, at + count, splat(np.float32(np.inf), F32_LANES))
    if not limits.nearest_only:
        _rule_out_full(lower, at, ledger, weight, screen.frame.scale, limits)
    lowest = splat(FAR, F32_LANES)
    for first in range(0, count, F32_LANES):
        lowest = minimum(load(lower, at + first, F32_LANES), lowest)

    # First the centres of the lowest bound, then all others that the best of them leaves in play.
    label, best, floor, ceiling = NOBODY, BEYOND_ANY, reduce_min(lowest), reduce_min(lowest)
    for is_rest in range(2):
        for first in range(0, count, F32_LANES):
            bounds = load(lower, at + first, F32_LANES)
            lanes = bitmask(ceiling >= bounds)
            if is_rest and lanes:
                lanes &= bitmask(bounds > floor)
            while lanes:
                other = first + lowest_bit(lanes)
                lanes &= lanes - 1
                distance = _exact_distance(ledger, batch, row, other)
                mass, scatter = read(ledger.mass, other), read(ledger.scatter, other)
                if (distance < best or (distance == best and other < label)) and (
                    limits.nearest_only or accepts(mass, scatter, weight, distance, limits)
                ):
                    label, best = other, distance
        length = np.float32(min(np.sqrt(best) * screen.frame.scale, FAR))
        ceiling = loosen_upper(length, np.float32(screen.frame.floor))
    return label, best


@kernel
def _commit_round(
    screen: Screen, rows: Round, ledger: Ledger, batch: Batch, limits: BirchLimits
) -> int:
    """Commit the rows in order. How many?"""
    for row in range(len(batch.labels)):
        weight = read(batch.weights, row)
        if weight == 0:
            continue
        nearest, distance = _search(screen, rows.lower, ledger, batch, row, limits)
        label = commit(ledger, batch, row, nearest, distance, limits)
        if label == NOBODY:
            return row
        _pack(screen, ledger, label)
        _screen_again(screen, rows, label, row + 1)
    return len(batch.labels)
