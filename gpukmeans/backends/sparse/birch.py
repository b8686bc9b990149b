"""BIRCH's leader phase (`common/birch.py`) on sparse rows, with work that follows their entries.

The expansion of `products` gives a lower bound on a row's distance to each subcluster, which rules
most of them out. Exact distances and updates use bit masks to touch only the columns in which the
row or the centre has an entry. Both are zero in all others, so the result equals the dense one.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.birch import UNLABELLED, accepts, center_with, mass_and_scatter_with
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.birch.state import NO_INDEX, enlarge, require_capacity
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.simd import lowest_bit, read, splat, write
from gpukmeans.backends.datatypes import BirchLimits, Subclusters
from gpukmeans.backends.sparse.distances import Csr, entries_of, point_at, rounding_error
from gpukmeans.backends.sparse.products import MIN_SQUARE, copy_point, multiply

_WORD = 64  # columns in one word of a mask
_WORK_PER_CALL = 1 << 27  # multiplications, roughly; Python only sees Ctrl-C between calls


class _State(NamedTuple):
    """The subclusters, with spare capacity. A *panel* holds `F32_LANES` centres, transposed."""

    mass: Any
    scatter: Any
    squares: Any  # of the centres' lengths
    masks: Any  # (s, words) a bit for each column in which a member has an entry
    panels: Any  # (s / F32_LANES, d, F32_LANES)


class _Row(NamedTuple):
    """Scratch space for the current row. `point` and `mask` are zero between rows."""

    entries: Any
    point: Any  # (d,) the row in dense form
    mask: Any  # (words,) a bit for each of its entries' columns
    lower: Any  # (s,) lower bounds on its distances


def leader_phase(
    rows: Csr, width: int, before: Subclusters, limits: BirchLimits
) -> tuple[Subclusters, np.ndarray]:
    labels, words = np.full(len(rows.starts) - 1, UNLABELLED, np.int32), ceil_div(width, _WORD)
    state, done, count = _initial_state(before, words), 0, len(before.mass)
    scratch = np.empty(width + F32_LANES), np.zeros(width), np.zeros(words, np.int64)
    while done < len(labels):
        if count == len(state.mass):
            state = _with_capacity(state, 2 * count + F32_LANES)
        work = len(state.mass) * (1 + rows.values.size // len(labels)) + width
        stop = min(len(labels), done + 1 + _WORK_PER_CALL // work)
        row = _Row(*scratch, np.empty(len(state.mass)))
        done, count = _insert_rows(rows, state, row, labels[:stop], done, count, limits)
        if done < stop and count < len(state.mass):
            break  # it was the limit on subclusters that stopped it, not the capacity
    centers = state.panels[: ceil_div(count, F32_LANES)].mT.reshape(-1, width)[:count]
    return Subclusters(state.mass[:count], state.scatter[:count], centers), labels[:done]


def _initial_state(before: Subclusters, words: int) -> _State:
    (mass, scatter, centers), (count, width) = before, before.centers.shape
    masks = np.zeros((count, words * _WORD), bool)
    masks[:, :width] = centers != 0
    squares, masks = np.einsum("ij,ij->i", centers, centers), np.packbits(masks, 1, "little")
    state = _State(mass, scatter, squares, masks.view("<i8"), np.empty((0, width, F32_LANES)))
    state = _with_capacity(state, (count // F32_LANES + 1) * F32_LANES)
    panel, lane = np.divmod(np.arange(count), F32_LANES)
    state.panels[panel, :, lane] = centers
    return state


def _with_capacity(state: _State, capacity: int) -> _State:
    require_capacity(capacity, state.panels.shape[1])
    fields = (enlarge(field, capacity) for field in state[:-1])
    return _State._make([*fields, enlarge(state.panels, capacity // F32_LANES)])


@helper
def _center_offset(state: _State, label: int) -> int:
    """The flat index in `panels` of a centre's first coordinate."""
    return label // F32_LANES * state.panels.shape[1] * F32_LANES + label % F32_LANES


@subroutine
def _distance(state: _State, row: _Row, label: int) -> float:
    first, total = _center_offset(state, label), 0.0
    for word in range(row.mask.size):
        pending = read(row.mask, word) | read(state.masks, label * row.mask.size + word)
        while pending:
            column = word * _WORD + lowest_bit(pending)
            difference = read(row.point, column) - read(state.panels, first + column * F32_LANES)
            total += difference * difference
            pending &= pending - 1
    return total


@helper
def _update_center(state: _State, row: _Row, label: int, weight: float, mass: float) -> None:
    """Move a centre towards the row, which has brought its subcluster to `mass`."""
    first, square = _center_offset(state, label), 0.0
    for word in range(row.mask.size):
        pending = read(row.mask, word) | read(state.masks, label * row.mask.size + word)
        write(state.masks, label * row.mask.size + word, pending)
        while pending:
            column = word * _WORD + lowest_bit(pending)
            at = first + column * F32_LANES
            center = center_with(read(state.panels, at), read(row.point, column), weight, mass)
            write(state.panels, at, center)
            square += center * center
            pending &= pending - 1
    state.squares[label] = square


@helper
def _load_row(rows: Csr, index: int, state: _State, row: _Row, count: int) -> None:
    """Fill `row` with the row `index` and its bounds to the first `count` subclusters."""
    square = copy_point(rows, index, row.entries)
    for at in entries_of(rows, index):
        column, value = np.int64(read(rows.columns, at)), point_at(rows, index, at)
        row.point[column] = value
        row.mask[column // _WORD] |= 1 << column % _WORD
    for slot in range(0, count, F32_LANES):
        panel = state.panels[slot // F32_LANES]
        multiply(rows, index, row.entries, panel, 0, splat(0.0, F32_LANES), row.lower[slot:])
    error = rounding_error(row.point.size)
    for label in range(count):
        both = square + read(state.squares, label)
        lower = both * (1 - error) - 2 * read(row.lower, label) - MIN_SQUARE
        write(row.lower, label, max(lower, 0.0))


@helper
def _accepts(
    state: _State, label: int, weight: float, distance: float, limits: BirchLimits
) -> bool:
    return accepts(read(state.mass, label), read(state.scatter, label), weight, distance, limits)


@helper
def _search(state: _State, row: _Row, count: int, weight: float, limits: BirchLimits) -> Any:
    """The subcluster that the row joins, or `NO_INDEX`, and its distance.

    The one with the lowest bound is measured first, since its distance rules out the most others.
    """
    likeliest, lowest = NO_INDEX, np.inf
    for label in range(count):
        lower = read(row.lower, label)
        if lower < lowest and _accepts(state, label, weight, lower, limits):
            likeliest, lowest = label, lower
    chosen, best, nearest_only = NO_INDEX, np.inf, limits.nearest_only
    # Step -1 measures the likeliest, and the other steps go through the rest in order.
    for step in range(-1, count if likeliest != NO_INDEX else -1):
        label = likeliest if step < 0 else step
        lower = read(row.lower, label)
        if step == likeliest or lower > best:
            continue
        if nearest_only or _accepts(state, label, weight, lower, limits):
            distance = _distance(state, row, label)
            is_nearer = distance < best or (distance == best and label < chosen)
            if is_nearer and (nearest_only or _accepts(state, label, weight, distance, limits)):
                chosen, best = label, distance
    joins = chosen != NO_INDEX and _accepts(state, chosen, weight, best, limits)
    return chosen if joins else NO_INDEX, best


@kernel
def _insert_rows(
    rows: Csr, state: _State, row: _Row, labels: Any, start: int, count: int, limits: BirchLimits
) -> tuple[int, int]:
    """Fill `labels` from `start` on, until the capacity or the limit on subclusters is reached.

    Returns the first row that is not done, and the new `count` of subclusters.
    """
    for index in range(start, len(labels)):
        if count == len(state.mass):
            return index, count
        weight = read(rows.weights, index) if rows.weights.size else 1.0
        if weight == 0:
            continue
        _load_row(rows, index, state, row, count)
        label, distance = _search(state, row, count, weight, limits)
        if label == NO_INDEX:
            if count >= limits.max_subclusters:
                return index, count
            label, distance, count = count, 0.0, count + 1
        mass, scatter = state.mass[label], state.scatter[label]
        mass, scatter = mass_and_scatter_with(mass, scatter, weight, distance)
        _update_center(state, row, label, weight, mass)
        state.mass[label], state.scatter[label], labels[index] = mass, scatter, label
        for at in entries_of(rows, index):
            column = read(rows.columns, at)
            row.point[column], row.mask[column // _WORD] = 0.0, 0
    return len(labels), count
