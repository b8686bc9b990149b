"""Polishing: whole passes that move single rows and whole centres, for clusters of a few rows.

A batch holds too little of such a cluster to judge it, so a round looks at every row. It makes
Hartigan's moves (`local_search/hartigan.py`), and it relocates centres. A centre whose rows would
lose little at their runner-ups goes to a row that gains more than that from a cluster of its own.
The labels are on the host, so the result does not depend on how the rows are split into parts.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.annealing.relocation import count_paying
from gpukmeans.algorithms.host_labels import map_to_host, totals_of
from gpukmeans.algorithms.lloyd import Iteration, Watcher, mass_of
from gpukmeans.algorithms.local_search.hartigan import labels_after_moves, move_costs
from gpukmeans.backends.common.exact import TINIEST
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows, Rows

POLISH_LABEL_SETS = 28  # an estimate of a round's memory, in sets of n labels


class _RowOptions(NamedTuple):
    """Where each row can go, and what that is worth. All are (n,) and on the host."""

    moved_labels: np.ndarray  # after Lloyd's moves and Hartigan's
    runner_ups: np.ndarray
    gains: np.ndarray  # from a centre of its own, beyond what Hartigan's move would gain
    losses: np.ndarray  # if its centre were removed


class Polished(NamedTuple):
    means: Array  # (1, k, d)
    labels: np.ndarray
    history: list[Iteration]
    is_stopped: bool


def polish(
    rows: Rows, centers: Array, labels: np.ndarray, rounds: int, watch: Watcher | None
) -> Polished:
    """Polish one table's (k, d) centres and (n,) labels, which need not be the nearest ones."""
    xp, k = rows.xp, centers.shape[0]
    history: list[Iteration] = []
    weights = None if rows.weights is None else rows.to_host(rows.weights)
    means, all_clusters = centers[None, ...], xp.ones((1, k), dtype=xp.bool)
    for done in range(rounds + 1):
        totals = totals_of(rows, labels, k)
        means, mass = rows.means(totals, means, all_clusters), mass_of(totals)
        del totals
        is_stopped = bool(watch and history and watch(history[-1], means[0, ...]))
        if done == rounds or is_stopped:
            break
        options = _RowOptions(*map_to_host(rows, partial(_row_options, means, mass, done), labels))
        before, labels = labels, _next_labels(labels, options, k)
        history.append(_as_iteration(before, labels, weights, k))
    return Polished(means, labels, history, is_stopped)


def _row_options(
    means: Array, mass: Array, seed: int, part: ResidentRows, labels: Array
) -> tuple[Array, ...]:
    """The fields of `_RowOptions` for one part."""
    xp, weights = part.xp, 1.0 if part.weights is None else part.weights
    nearest, saved, added = move_costs(part, xp.asarray(means), labels[None, :], xp.asarray(mass))
    moved = labels_after_moves(part, nearest, saved > added, seed)
    moved = xp.where(nearest.runner_up_distances < nearest.distances, nearest.runner_ups, moved)
    gains, losses = xp.minimum(saved, added) * weights, (added - nearest.distances) * weights
    return moved, nearest.runner_ups, gains, losses


def _next_labels(labels: np.ndarray, options: _RowOptions, k: int) -> np.ndarray:
    """Move rows and relocate centres. Each *donor* cluster gives one row to a removed centre."""
    losses, gains = np.bincount(labels, options.losses, k), np.zeros(k)
    np.maximum.at(gains, labels, options.gains)
    cheapest, donors = np.argsort(losses, kind="stable"), np.argsort(-gains, kind="stable")
    donors = donors[gains[donors] > 0]
    cheapest = cheapest[: count_paying(losses[cheapest], gains[donors])]

    # A centre is cheap to remove only while its rows' runner-ups stay. So where a row's centre and
    # its runner-up are both on the list, the costlier one is struck off.
    rank = np.full(k, k)
    rank[cheapest] = np.arange(len(cheapest))
    costlier = np.maximum(rank[labels], rank[options.runner_ups])
    removed = np.delete(cheapest, costlier[costlier < k])
    donors = donors[~np.isin(donors, removed)]
    count = count_paying(losses[removed], gains[donors])
    removed, donors = removed[:count], donors[:count]

    # A donor gives the first of its rows that gain the most.
    given_row, best_rows = np.full(k, len(labels)), np.flatnonzero(options.gains == gains[labels])
    np.minimum.at(given_row, labels[best_rows], best_rows)
    is_removed = np.zeros(k, bool)
    is_removed[removed] = True
    moved = np.where(is_removed[options.moved_labels], labels, options.moved_labels)
    moved = np.where(is_removed[labels], options.runner_ups, moved)
    moved[given_row[donors]] = removed
    return moved


def _as_iteration(
    before: np.ndarray, after: np.ndarray, weights: np.ndarray | None, k: int
) -> Iteration:
    moved = (before != after) * (1.0 if weights is None else weights)
    gained, lost = (np.bincount(labels, moved, k) for labels in (after, before))
    new_mass, old_mass = (np.bincount(labels, weights, k) for labels in (after, before))
    churn = np.max(np.maximum(gained, lost) / (np.maximum(new_mass, old_mass) + TINIEST))
    return Iteration(float(churn), float(lost.sum() / new_mass.sum()))
