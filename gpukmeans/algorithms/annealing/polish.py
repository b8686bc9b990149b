"""Whole passes that move single rows and whole centres, for clusters of a few rows each.

A batch holds too little of such a cluster to price it. Here every row is priced, as for Hartigan's
move. A centre whose rows would lose little at their rivals is put on a row that gains more by being
alone. The labels are on the host, so a round is the same for any parts.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.annealing.relocation import paying_count
from gpukmeans.algorithms.host_labels import on_host, totals_of
from gpukmeans.algorithms.lloyd import Iteration, Watcher
from gpukmeans.algorithms.local_search.hartigan import move_prices, moved_labels
from gpukmeans.backends.common.exact import TINIEST, limb_total
from gpukmeans.backends.datatypes import MASS, Array
from gpukmeans.backends.protocol import ResidentRows, Rows

LABEL_SETS = 28  # the memory of a round, in sets of n labels


class _Prices(NamedTuple):
    """All are (n,) and on the host."""

    moved: np.ndarray  # the label after Hartigan's moves and Lloyd's
    rivals: np.ndarray
    gains: np.ndarray  # of a centre of its own, beyond that move
    losses: np.ndarray  # if its centre went


class Polished(NamedTuple):
    means: Array  # (1, k, d)
    labels: np.ndarray
    history: list[Iteration]
    is_stopped: bool


def polished(
    rows: Rows, centers: Array, labels: np.ndarray, rounds: int, watch: Watcher | None
) -> Polished:
    """For one table, from any (n,) labels and their (k, d) centres."""
    xp, k = rows.xp, centers.shape[0]
    history: list[Iteration] = []
    weights = None if rows.weights is None else rows.to_host(rows.weights)
    means, every_cluster = centers[None, ...], xp.ones((1, k), dtype=xp.bool)
    for turn in range(rounds + 1):
        totals = totals_of(rows, labels, k)
        means, mass = (
            rows.means(totals, means, every_cluster),
            limb_total(totals.flow[:, :, MASS, :]),
        )
        del totals
        is_stopped = bool(watch and history and watch(history[-1], means[0, ...]))
        if turn == rounds or is_stopped:
            break
        prices = _Prices(*on_host(rows, partial(_prices_of, means, mass, turn), labels))
        before, labels = labels, _relocated(labels, prices, k)
        history.append(_as_iteration(before, labels, weights, k))
    return Polished(means, labels, history, is_stopped)


def _prices_of(
    means: Array, mass: Array, turn: int, part: ResidentRows, labels: Array
) -> tuple[Array, ...]:
    xp, weights = part.xp, 1.0 if part.weights is None else part.weights
    found, saved, added = move_prices(part, xp.asarray(means), labels[None, :], xp.asarray(mass))
    moved = moved_labels(part, found, saved > added, turn)
    return (
        xp.where(found.rival_distances < found.distances, found.rivals, moved),
        found.rivals,
        xp.minimum(saved, added) * weights,
        (added - found.distances) * weights,
    )


def _relocated(labels: np.ndarray, prices: _Prices, k: int) -> np.ndarray:
    """The next labels. A cluster gives up at most one row to a centre of its own."""
    losses, gains = np.bincount(labels, prices.losses, k), np.zeros(k)
    np.maximum.at(gains, labels, prices.gains)
    cheapest, donors = np.argsort(losses, kind="stable"), np.argsort(-gains, kind="stable")
    donors = donors[gains[donors] > 0]
    cheapest = cheapest[: paying_count(losses[cheapest], gains[donors])]

    # A centre is cheap to remove only while the rivals of its rows stay. The cheaper one may go.
    rank = np.full(k, k)
    rank[cheapest] = np.arange(len(cheapest))
    later = np.maximum(rank[labels], rank[prices.rivals])
    removed = np.delete(cheapest, later[later < k])
    donors = donors[~np.isin(donors, removed)]
    count = paying_count(losses[removed], gains[donors])
    removed, donors = removed[:count], donors[:count]

    best_rows, bests = np.full(k, len(labels)), np.flatnonzero(prices.gains == gains[labels])
    np.minimum.at(best_rows, labels[bests], bests)
    is_removed = np.zeros(k, bool)
    is_removed[removed] = True
    moved = np.where(is_removed[prices.moved], labels, prices.moved)
    moved = np.where(is_removed[labels], prices.rivals, moved)
    moved[best_rows[donors]] = removed
    return moved


def _as_iteration(
    before: np.ndarray, after: np.ndarray, weights: np.ndarray | None, k: int
) -> Iteration:
    moved = (before != after) * (1.0 if weights is None else weights)
    gained, lost = (np.bincount(labels, moved, k) for labels in (after, before))
    held = [np.bincount(labels, weights, k) for labels in (after, before)]
    churn = np.max(np.maximum(gained, lost) / (np.maximum(*held) + TINIEST))
    return Iteration(float(churn), float(lost.sum() / held[0].sum()))
