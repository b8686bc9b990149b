"""Hartigan's move (1975): a row changes cluster if that pays once both means have followed it.

Take a row of weight w. Leaving a cluster of mass m, whose mean is at distance D, saves
w·D·m / (m - w). Joining one adds w·D·m / (m + w). So a move can pay although the row is nearest to
its own centre, and Lloyd misses it. That matters most where clusters have few rows for their
dimension.

Hartigan moves one row at a time. Here a *round* makes most of the paying moves at once, each to the
row's runner-up. Together they need not lower the inertia, so the caller must compare.
"""

from functools import partial

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.backends.common.exact import TINIEST
from gpukmeans.backends.datatypes import Array, Totals, TwoNearest
from gpukmeans.backends.protocol import ResidentRows

# A round makes this share of the paying moves, since two rows that trade places can undo each
# other's gain. It is an estimate, for which no measurement is recorded.
_MOVED_SHARE = 0.85


def run_hartigan(lloyd: Lloyd[ResidentRows], rounds: int) -> None:
    """Up to so many rounds of moves. Each problem stops once none of its moves pays."""
    xp = lloyd.rows.xp
    active = xp.ones(lloyd.centers.shape[0], dtype=xp.bool)
    for seed in range(rounds):
        nearest, pays = _paying_moves(lloyd.rows, lloyd.centers, lloyd.labels(), lloyd.mass())
        active = active & xp.any(pays, axis=1)
        if not bool(xp.any(active)):
            return
        _apply_moves(lloyd, nearest, pays, seed, active)


def hartigan_round(lloyd: Lloyd[ResidentRows], seed: int, active: Array) -> None:
    """One round of moves in the (b,) active problems. The host does not wait for the device."""
    nearest, pays = _paying_moves(lloyd.rows, lloyd.centers, lloyd.labels(), lloyd.mass())
    _apply_moves(lloyd, nearest, pays, seed, active)


def move_in_totals(lloyd: Lloyd) -> None:
    """Replace one problem's totals by those after a round of moves. The rows may be in parts.

    The next Lloyd iteration then moves the centres to the means of those totals. The moves are
    judged at the present means, so they include rows whose runner-up has become the nearer centre.
    """
    means, mass = lloyd.means(), lloyd.mass()
    del lloyd.totals  # frees them before the new ones are made
    if (assignment := lloyd.assignment.resident) is not None:
        lloyd.totals = _totals_after_moves(assignment.rows, assignment.labels, means, mass)
    else:
        in_part = partial(_totals_in_part, lloyd.centers, means, mass)
        lloyd.totals = lloyd.rows.map_reduce(in_part, Totals.merge)


def _totals_in_part(centers: Array, means: Array, mass: Array, part: ResidentRows) -> Totals:
    labels = part.nearest(part.xp.asarray(centers))
    return _totals_after_moves(part, labels, part.xp.asarray(means), part.xp.asarray(mass))


def _totals_after_moves(rows: ResidentRows, labels: Array, means: Array, mass: Array) -> Totals:
    labels = labels_after_moves(rows, *_paying_moves(rows, means, labels, mass), seed=0)
    return rows.totals(labels, means.shape[1])


def _paying_moves(
    rows: ResidentRows, centers: Array, labels: Array, mass: Array
) -> tuple[TwoNearest, Array]:
    nearest, saved, added = move_costs(rows, centers, labels, mass)
    return nearest, saved > added


def move_costs(
    rows: ResidentRows, centers: Array, labels: Array, mass: Array
) -> tuple[TwoNearest, Array, Array]:
    """Each row's two centres, what leaving its cluster saves, and what joining the runner-up adds.

    The last two are (b, n), and per unit of the row's weight. A row that is alone saves nothing.
    """
    xp, nearest, (problems, k) = rows.xp, rows.two_nearest(centers, labels), mass.shape
    weights = 1.0 if rows.weights is None else rows.by_problem(rows.weights, problems)
    flat_mass, offsets = xp.reshape(mass, (-1,)), xp.arange(0, problems * k, k)[:, None]
    own, other = (
        xp.reshape(xp.take(flat_mass, xp.reshape(clusters + offsets, (-1,))), clusters.shape)
        for clusters in (labels, nearest.runner_ups)
    )
    saved = nearest.distances * (own / xp.where(own > weights, own - weights, xp.inf))
    return nearest, saved, nearest.runner_up_distances * (other / (other + weights + TINIEST))


def labels_after_moves(rows: ResidentRows, nearest: TwoNearest, pays: Array, seed: int) -> Array:
    """The (b, n) labels after a random `_MOVED_SHARE` of the paying moves."""
    # Row i takes byte i of the seed's random stream, so the choice is the same for any parts.
    (skipped_words, offset), count = divmod(rows.first_row, 8), rows.shape[0]
    words = np.random.PCG64(seed).advance(skipped_words).random_raw(count // 8 + 2)
    is_chosen = words.view(np.uint8)[offset : offset + count] < int(256 * _MOVED_SHARE)
    return rows.xp.where(pays & rows.xp.asarray(is_chosen), nearest.runner_ups, nearest.labels)


def _apply_moves(
    lloyd: Lloyd[ResidentRows], nearest: TwoNearest, pays: Array, seed: int, active: Array
) -> None:
    """Move the centres to the means after the moves, and then take one Lloyd step."""
    rows = lloyd.rows
    totals = rows.totals(labels_after_moves(rows, nearest, pays, seed), lloyd.centers.shape[1])
    stale = rows.xp.broadcast_to(active[:, None], totals.counts.shape)
    lloyd.move_to(rows.means(totals, lloyd.centers, stale), active)
    lloyd.move_to(rows.means(lloyd.totals, lloyd.centers, stale), active)
