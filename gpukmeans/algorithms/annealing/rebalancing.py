"""Relocation among clusters that were made apart, in regions that had too many centres or too few.

The rows keep their labels, so no row meets any centre but its own. Each round cuts every cluster
into halves by power iteration, as the annealed steps do, and then joins and splits whole clusters.
"""

from functools import partial

import numpy as np

from gpukmeans.algorithms.annealing.anneal import START_MASS, mean_weight
from gpukmeans.algorithms.annealing.relocation import move_values, relocations
from gpukmeans.algorithms.host_labels import on_host, totals_of
from gpukmeans.backends.datatypes import Array, SplitStatistics
from gpukmeans.backends.protocol import ResidentRows, Rows

_MOST_ROUNDS = 6
_POWER_STEPS = 2
_DECAY = 1e-6  # not 0, so that an empty half keeps a mean
_LEAST_GAIN = 0.02  # of a round, as a share of what splitting every cluster would gain


def rebalanced(
    rows: Rows, centers: Array, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Better (n,) labels for one table, from any that have these (k, d) centres."""
    k, averages = (
        centers.shape[0],
        rows.general_averages(rows, centers, START_MASS * mean_weight(rows)),
    )
    for _ in range(_MOST_ROUNDS):
        sides = rng.integers(2, size=len(labels), dtype=bool)
        for step in range(1 + _POWER_STEPS):
            if step:
                (sides,) = on_host(rows, partial(_sides, averages.poles), labels)
            averages.blend(totals_of(rows, 2 * labels + sides, 2 * k), _DECAY, 0.0)
        found = averages.split_statistics()()
        labels, gained = _relabelled(found, labels, sides)
        if gained <= _LEAST_GAIN:
            break
    return labels


def _sides(poles: Array, part: ResidentRows, labels: Array) -> tuple[Array]:
    return (part.sides(part.xp.asarray(poles), labels),)


def _relabelled(
    found: SplitStatistics, labels: np.ndarray, sides: np.ndarray
) -> tuple[np.ndarray, float]:
    """A removed cluster joins its neighbour. Its label goes to the upper half of a split one."""
    halves = relocations(found, 1.0)
    is_removed = (halves >= 0) & (halves % 2 == 1)
    removed = np.flatnonzero(is_removed & ~is_removed[found.neighbor])
    label_of = np.arange(len(halves), dtype=np.int32).repeat(2).reshape(-1, 2)
    label_of[removed], label_of[halves[removed] // 2, 1] = found.neighbor[removed, None], removed
    gains, costs = move_values(found)
    gained = gains[halves[removed] // 2].sum() - costs[removed].sum()
    return label_of.ravel()[2 * labels + sides], float(gained and gained / gains.sum())
