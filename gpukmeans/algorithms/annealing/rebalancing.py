"""Rebalancing: relocation across regions, some of which had too many centres and some too few.

Each round cuts every cluster into halves along its principal axis, which power iteration finds, and
then merges and splits whole clusters as `relocation.py` chooses. The rows follow their clusters, so
no row is compared with any centre but its own, and a pass takes no longer when k is huge.
"""

from functools import partial

import numpy as np

from gpukmeans.algorithms.annealing.anneal import START_MASS, mean_weight
from gpukmeans.algorithms.annealing.relocation import choose_relocations, is_removed_by, ward_values
from gpukmeans.algorithms.host_labels import map_to_host, totals_of
from gpukmeans.backends.datatypes import Array, SplitStatistics
from gpukmeans.backends.protocol import ResidentRows, Rows

# These are estimates, for which no measurement is recorded.
_MAX_ROUNDS = 6
_POWER_ITERATIONS = 2
_DECAY = 1e-6  # the averages forget nearly all, but not quite, so that an empty half keeps a mean
_MIN_GAIN = 0.02  # of a round, as a share of what splitting every cluster would gain


def rebalance(
    rows: Rows, centers: Array, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Better (n,) labels for one table, from any labels and their (k, d) centres."""
    k = centers.shape[0]
    averages = rows.general_averages(rows, centers, START_MASS * mean_weight(rows))
    for _ in range(_MAX_ROUNDS):
        sides = rng.integers(2, size=len(labels), dtype=bool)
        for iteration in range(1 + _POWER_ITERATIONS):
            if iteration:
                (sides,) = map_to_host(rows, partial(_sides, averages.poles), labels)
            averages.blend(totals_of(rows, 2 * labels + sides, 2 * k), _DECAY, 0.0)
        labels, gain = _merge_and_split(averages.split_statistics()(), labels, sides)
        if gain <= _MIN_GAIN:
            break
    return labels


def _sides(poles: Array, part: ResidentRows, labels: Array) -> tuple[Array]:
    return (part.sides(part.xp.asarray(poles), labels),)


def _merge_and_split(
    splits: SplitStatistics, labels: np.ndarray, sides: np.ndarray
) -> tuple[np.ndarray, float]:
    """The new labels, and their gain as a share of what splitting every cluster would gain.

    A removed cluster joins its neighbour, and its label goes to the upper half of a split cluster.
    """
    halves = choose_relocations(splits, 1.0)
    is_removed = is_removed_by(halves)
    removed = np.flatnonzero(is_removed & ~is_removed[splits.neighbor])
    split = halves[removed] // 2
    label_of_half = np.arange(len(halves), dtype=np.int32).repeat(2).reshape(-1, 2)
    label_of_half[removed], label_of_half[split, 1] = splits.neighbor[removed, None], removed
    gains, costs = ward_values(splits)
    gain = gains[split].sum() - costs[removed].sum()
    return label_of_half.ravel()[2 * labels + sides], float(gain and gain / gains.sum())
