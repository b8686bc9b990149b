"""Hartigan's move (1975): a row changes cluster if that pays once both means have followed it.

Lloyd misses these moves. They matter most where clusters have few rows for their dimension.
"""

from functools import partial

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.algorithms.local_search.two_nearest import TwoNearest
from gpukmeans.backends.common.exact import TINIEST
from gpukmeans.backends.datatypes import Array, Totals
from gpukmeans.backends.protocol import ResidentRows

_SHARE = 0.85  # of the paying moves made at once: two rows that trade places can undo both gains


def settle_rows(lloyd: Lloyd, rounds: int) -> None:
    """Make moves for up to so many rounds, in each problem for as long as it has any that pay."""
    xp = lloyd.rows.xp
    active = xp.ones(lloyd.centers.shape[0], dtype=xp.bool)
    for turn in range(rounds):
        found, pays = _paying_in(lloyd)
        active = active & xp.any(pays, axis=1)
        if not bool(xp.any(active)):
            return
        _move(lloyd, found, pays, turn, active)


def transfer_rows(lloyd: Lloyd, turn: int, active: Array) -> None:
    """One round of moves in the (b,) active problems, without waiting."""
    _move(lloyd, *_paying_in(lloyd), turn, active)


def transfer_once(lloyd: Lloyd) -> None:
    """For one problem, on any rows: the totals become those of a round of moves, without waiting.

    The moves are judged at the means. A row's rival is the nearest centre but its own, so Lloyd's
    moves are among them.
    """
    rows, before = lloyd.rows, lloyd.centers
    every_cluster = rows.xp.ones(lloyd.totals.counts.shape, dtype=rows.xp.bool)
    means, mass = rows.means(lloyd.totals, before, every_cluster), lloyd.mass()
    del lloyd.totals  # they are as large as the new ones
    if lloyd.assignment.resident is not None:
        lloyd.totals = _totals_after_moves(*_labelled(lloyd), means, mass)
    else:
        lloyd.totals = rows.map_reduce(partial(_of_part, before, means, mass), Totals.merge)


def _of_part(before: Array, means: Array, mass: Array, part: ResidentRows) -> Totals:
    labels = part.nearest(part.xp.asarray(before))
    return _totals_after_moves(part, labels, part.xp.asarray(means), part.xp.asarray(mass))


def _totals_after_moves(rows: ResidentRows, labels: Array, means: Array, mass: Array) -> Totals:
    return rows.totals(moved_labels(rows, *_paying(rows, means, labels, mass), 0), means.shape[1])


def _labelled(lloyd: Lloyd) -> tuple[ResidentRows, Array]:
    assignment = lloyd.assignment.resident
    assert assignment is not None
    return assignment.rows, assignment.labels


def _paying_in(lloyd: Lloyd) -> tuple[TwoNearest, Array]:
    rows, labels = _labelled(lloyd)
    return _paying(rows, lloyd.centers, labels, lloyd.mass())


def _paying(
    rows: ResidentRows, centers: Array, labels: Array, mass: Array
) -> tuple[TwoNearest, Array]:
    found, saved, added = move_prices(rows, centers, labels, mass)
    return found, saved > added


def move_prices(
    rows: ResidentRows, centers: Array, labels: Array, mass: Array
) -> tuple[TwoNearest, Array, Array]:
    """By unit of a row's weight: what leaving its cluster saves, and joining its rival adds."""
    xp, found = rows.xp, TwoNearest.of(rows, centers, labels)
    weights = 1.0 if rows.weights is None else rows.by_problem(rows.weights, mass.shape[0])
    firsts = xp.arange(0, mass.shape[0] * mass.shape[1], mass.shape[1])[:, None]
    own, other = (
        xp.reshape(
            xp.take(xp.reshape(mass, (-1,)), xp.reshape(labels + firsts, (-1,))), labels.shape
        )
        for labels in (found.labels, found.rivals)
    )
    saved = found.distances * (own / xp.where(own > weights, own - weights, xp.inf))
    return found, saved, found.rival_distances * (other / (other + weights + TINIEST))


def moved_labels(rows: ResidentRows, found: TwoNearest, pays: Array, turn: int) -> Array:
    """The (b, n) labels after most of the moves that pay."""
    # Any scattered choice will do, if it changes from turn to turn and goes by the row number.
    (skipped, offset), count = divmod(rows.first_row, 8), rows.shape[0]
    words = np.random.PCG64(turn).advance(skipped).random_raw(count // 8 + 2)
    draws = words.view(np.uint8)[offset : offset + count]
    chosen = rows.xp.asarray(draws < int(256 * _SHARE))
    return rows.xp.where(pays & chosen, found.rivals, found.labels)


def _move(lloyd: Lloyd, found: TwoNearest, pays: Array, turn: int, active: Array) -> None:
    """Moves made together need not pay, so the caller compares inertias."""
    rows, xp = _labelled(lloyd)[0], lloyd.rows.xp
    totals = rows.totals(moved_labels(rows, found, pays, turn), lloyd.centers.shape[1])
    stale = xp.broadcast_to(active[:, None], totals.counts.shape)
    lloyd.move_to(rows.means(totals, lloyd.centers, stale), active)
    lloyd.move_to(rows.means(lloyd.totals, lloyd.centers, stale), active)
