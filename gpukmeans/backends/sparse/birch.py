"""BIRCH's leader phase on sparse rows, whose work follows the entries and not the columns.

The expansion of `kernels` bounds a row's distance to each subcluster. Exact distances and updates
visit the columns in which the row or the centre has an entry: in all others both are zero.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.birch import UNLABELLED, accepts, center_with, mass_and_scatter_with
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.birch.state import NOBODY, enlarged, require_room
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.simd import lowest_bit, read, splat, write
from gpukmeans.backends.datatypes import BirchLimits, Subclusters
from gpukmeans.backends.sparse.kernels import (
    LEAST_SQUARE,
    Csr,
    entries_of,
    multiply,
    point_at,
    stage,
    unit_scale,
)

_WORD = 64  # columns in a word of a mask
_WORK_PER_CALL = 1 << 27  # Python sees Ctrl-C between calls


class Ledger(NamedTuple):
    """Subclusters, with room for more. A panel holds the centres of F32_LANES of them."""

    mass: Any
    scatter: Any
    squares: Any  # of the centres' lengths
    masks: Any  # (s, words) a bit for each column in which a member has an entry
    panels: Any  # (s / F32_LANES, d, F32_LANES)


class Row(NamedTuple):
    """Room for the row at work."""

    entries: Any
    point: Any  # (d,)
    mask: Any
    lower: Any  # (s,) bounds on its distances


def leader_phase(
    rows: Csr, width: int, before: Subclusters, limits: BirchLimits
) -> tuple[Subclusters, np.ndarray]:
    labels, words = np.full(len(rows.starts) - 1, UNLABELLED, np.int32), ceil_div(width, _WORD)
    ledger, done, count = _ledger_of(before, words), 0, len(before.mass)
    room = np.empty(width + F32_LANES), np.zeros(width), np.zeros(words, np.int64)
    while done < len(labels):
        if count == len(ledger.mass):
            ledger = _with_room(ledger, 2 * count + F32_LANES)
        work = len(ledger.mass) * (1 + rows.values.size // len(labels)) + width
        stop = min(len(labels), done + 1 + _WORK_PER_CALL // work)
        row = Row(*room, np.empty(len(ledger.mass)))
        done, count = _advance(rows, ledger, row, labels, done, stop, count, limits)
        if done < stop and count < len(ledger.mass):
            break
    centers = ledger.panels[: ceil_div(count, F32_LANES)].mT.reshape(-1, width)[:count]
    return Subclusters(ledger.mass[:count], ledger.scatter[:count], centers), labels[:done]


def _ledger_of(leaders: Subclusters, words: int) -> Ledger:
    (count, width), centers = leaders.centers.shape, leaders.centers
    masks = np.zeros((count, words * _WORD), bool)
    masks[:, :width] = centers != 0
    ledger = Ledger(
        *leaders[:2],
        np.einsum("ij,ij->i", centers, centers),
        np.packbits(masks, 1, "little").view("<i8"),
        np.empty((0, width, F32_LANES)),
    )
    ledger = _with_room(ledger, (count // F32_LANES + 1) * F32_LANES)
    panel, lane = np.divmod(np.arange(count), F32_LANES)
    ledger.panels[panel, :, lane] = centers
    return ledger


def _with_room(ledger: Ledger, capacity: int) -> Ledger:
    require_room(capacity, ledger.panels.shape[1])
    fields = (enlarged(field, capacity) for field in ledger[:-1])
    return Ledger._make([*fields, enlarged(ledger.panels, capacity // F32_LANES)])


@helper
def _first_cell(ledger: Ledger, label: int) -> int:
    return label // F32_LANES * ledger.panels.shape[1] * F32_LANES + label % F32_LANES


@subroutine
def _distance(ledger: Ledger, row: Row, label: int) -> float:
    first, total = _first_cell(ledger, label), 0.0
    for word in range(row.mask.size):
        pending = read(row.mask, word) | read(ledger.masks, label * row.mask.size + word)
        while pending:
            column = word * _WORD + lowest_bit(pending)
            difference = read(row.point, column) - read(ledger.panels, first + column * F32_LANES)
            total += difference * difference
            pending &= pending - 1
    return total


@helper
def _pull(ledger: Ledger, row: Row, label: int, weight: float, mass: float) -> None:
    first, square = _first_cell(ledger, label), 0.0
    for word in range(row.mask.size):
        pending = read(row.mask, word) | read(ledger.masks, label * row.mask.size + word)
        write(ledger.masks, label * row.mask.size + word, pending)
        while pending:
            column = word * _WORD + lowest_bit(pending)
            cell = first + column * F32_LANES
            center = center_with(read(ledger.panels, cell), read(row.point, column), weight, mass)
            write(ledger.panels, cell, center)
            square += center * center
            pending &= pending - 1
    ledger.squares[label] = square


@helper
def _bound(rows: Csr, index: int, ledger: Ledger, row: Row, count: int) -> None:
    """Spread a row over `row`, and bound its distances."""
    square = stage(rows, index, unit_scale(rows, index), row.entries)
    for at in entries_of(rows, index):
        column, value = np.int64(read(rows.columns, at)), point_at(rows, index, at)
        row.point[column] = value
        row.mask[column // _WORD] |= 1 << column % _WORD
    for slot in range(0, count, F32_LANES):
        panel = ledger.panels[slot // F32_LANES]
        multiply(rows, index, row.entries, panel, 0, splat(0.0, F32_LANES), row.lower[slot:])
    error = (row.point.size + 16) * 2.0**-50
    for label in range(count):
        both = square + read(ledger.squares, label)
        lower = both * (1 - error) - 2 * read(row.lower, label) - LEAST_SQUARE
        write(row.lower, label, max(lower, 0.0))


@helper
def _admits(
    ledger: Ledger, label: int, weight: float, distance: float, limits: BirchLimits
) -> bool:
    return accepts(read(ledger.mass, label), read(ledger.scatter, label), weight, distance, limits)


@helper
def _search(ledger: Ledger, row: Row, count: int, weight: float, limits: BirchLimits) -> Any:
    """The subcluster that the row joins, or NOBODY, and its distance."""
    likely, lowest = NOBODY, np.inf
    for label in range(count):
        lower = read(row.lower, label)
        if lower < lowest and _admits(ledger, label, weight, lower, limits):
            likely, lowest = label, lower
    chosen, best = NOBODY, np.inf
    for turn in range(-1, count if likely != NOBODY else -1):
        label = likely if turn < 0 else turn
        lower = read(row.lower, label)
        if turn == likely or lower > best:
            continue
        if limits.nearest_only or _admits(ledger, label, weight, lower, limits):
            distance = _distance(ledger, row, label)
            is_nearer = distance < best or (distance == best and label < chosen)
            if is_nearer and (
                limits.nearest_only or _admits(ledger, label, weight, distance, limits)
            ):
                chosen, best = label, distance
    joins = chosen != NOBODY and _admits(ledger, chosen, weight, best, limits)
    return chosen if joins else NOBODY, best


@kernel
def _advance(
    rows: Csr,
    ledger: Ledger,
    row: Row,
    labels: Any,
    start: int,
    stop: int,
    count: int,
    limits: BirchLimits,
) -> tuple[int, int]:
    """Commit rows, while there is room and `limits` allow. How many rows and subclusters now?"""
    for index in range(start, stop):
        if count == len(ledger.mass):
            return index, count
        weight = read(rows.weights, index) if rows.weights.size else 1.0
        if weight == 0:
            continue
        _bound(rows, index, ledger, row, count)
        label, distance = _search(ledger, row, count, weight, limits)
        if label == NOBODY:
            if count >= limits.most:
                return index, count
            label, distance, count = count, 0.0, count + 1
        mass, scatter = mass_and_scatter_with(
            ledger.mass[label], ledger.scatter[label], weight, distance
        )
        _pull(ledger, row, label, weight, mass)
        ledger.mass[label], ledger.scatter[label], labels[index] = mass, scatter, label
        for at in entries_of(rows, index):
            column = read(rows.columns, at)
            row.point[column], row.mask[column // _WORD] = 0.0, 0
    return stop, count
