"""The fit for large data: annealed mini-batch steps with relocation, then a few whole passes.

The idea is that of e-means (Bessa et al. 2026, arXiv 2611.09501). Centres are moving averages over
large batches. At first they forget fast, so they are noisy, and no row is held in its cluster by
its own pull on the centre. Then they cool. Meanwhile `relocation.py` moves centres far.

The limits are where `python -m bench.large` sees this fit and the swap search cross. The schedules
were found by a random search for the least inertia on such sets, at a fixed number of passes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.refine import FEW_ROWS_PER_CENTER
from gpukmeans.algorithms.relocation import relocations
from gpukmeans.algorithms.sampling import resident
from gpukmeans.algorithms.transfers import transferred_totals
from gpukmeans.backends.batches import SALTS, Batch
from gpukmeans.backends.protocol import Appraisal, Array, Rows

_LEAST_ROWS = 12_000
_LEAST_CENTERS = 64
_LEAST_CENTERS_IF_NARROW = 256
_LEAST_CENTER_VALUES = 1 << 14  # k × d from which the lower of those two limits holds
_MOST_COLUMNS = 1 << 13  # wider rows are mostly sparse, and a step's k × d work outweighs a pass

_PERIOD = 12  # batches in a pass
_MOST_BATCH_ROWS_PER_CENTER = 512  # more would not make a step more exact
_STEPS = 48
_ROUNDS = 10  # of relocation
_FIRST_ROUND, _STEPS_AFTER_ROUNDS = 2, 2
_NARROW = 16  # columns
_TRANSFER_ROUNDS = 1
_MOST_REPEATED = 0.25  # of the centres; with more, rows repeat too much for splits to place them

# In rows of mean weight:
_START_MASS = 0.01  # of each half of a starting centre, which its first rows are to outweigh
_SLOW_MASS = 5.0  # lighter clusters forget slowly, or they would jump from row to row


class _Schedule(NamedTuple):
    first_decay: float
    last_decay: float
    cooling_power: float  # of the share of steps done, by which the decay goes from first to last
    first_boldness: float  # of relocation; it falls geometrically
    last_boldness: float


# Small clusters have noisy means and costs, so they need a longer memory and more caution.
_SMALL_CLUSTER_ROWS, _FOR_SMALL_CLUSTERS = 24, _Schedule(0.65, 0.89, 0.75, 1.25, 0.73)
_LARGE_CLUSTER_ROWS, _FOR_LARGE_CLUSTERS = 256, _Schedule(0.3, 0.79, 1.4, 2.5, 0.58)


class _Step(NamedTuple):
    decay: float
    appraises: bool  # for the next step, so that a GPU has work while the host chooses
    boldness: float | None  # of the relocation that ends it, if any


def suits_annealing(shape: tuple[int, int], k: int) -> bool:
    count, width = shape
    least = _LEAST_CENTERS if k * width >= _LEAST_CENTER_VALUES else _LEAST_CENTERS_IF_NARROW
    return k >= least and count >= max(_LEAST_ROWS, _PERIOD * k) and width <= _MOST_COLUMNS


def annealed(
    rows: Rows,
    start: Array,
    rng: np.random.Generator,
    max_iter: int,
    tol: float | None,
    watch: Watcher | None,
) -> Solution | None:
    """For one table, from (k, d) centres. Without a `tol` it ends with one Lloyd iteration.

    It gives up, after a few steps, on a table that has hardly more distinct rows than centres.
    """
    is_few = rows.shape[0] <= FEW_ROWS_PER_CENTER * start.shape[0]
    rows = resident(rows) if is_few else rows
    centers, is_stopped = anneal(rows, start, rng, watch)
    if centers is None:
        return None
    # For two passes, bounds repay their making only on a GPU.
    lloyd = Lloyd(rows, centers[None, ...], once=tol is None and not rows.is_asynchronous)
    if is_few and not is_stopped:
        lloyd.totals = transferred_totals(lloyd, _TRANSFER_ROUNDS)
    if tol is None or is_stopped:
        lloyd.descend(1, 0.0, watch)
        lloyd.converged = [not is_stopped]
    else:
        lloyd.descend(max_iter, tol, watch)
    return lloyd.bests(lloyd.repair())[0]


def anneal(
    rows: Rows, start: Array, rng: np.random.Generator, watch: Watcher | None
) -> tuple[Array | None, bool]:
    """The (k, d) centres after all steps, if any, and whether `watch` stopped them."""
    (count, width), k, unit = rows.shape, start.shape[0], _mean_weight(rows)
    period = max(_PERIOD, count // (_MOST_BATCH_ROWS_PER_CENTER * k))
    averages, salt = rows.averages(start, _START_MASS * unit), int(rng.integers(SALTS))
    appraisals = []
    for number, step in enumerate(_steps(count / k, _length(k, width))):
        totals = averages.totals(Batch(number % period, period, salt))
        averages.blend(totals, step.decay, _SLOW_MASS * unit)
        del totals
        if step.boldness is not None:
            found = appraisals.pop()()
            if np.count_nonzero(found.gap == 0) > _MOST_REPEATED * k:
                return None, False
            halves = relocations(found, step.boldness)
            averages.relocate(halves)
            if watch and watch(_as_iteration(found, halves), averages.centers):
                return averages.centers, True
        if step.appraises:
            appraisals.append(averages.appraise())
    return averages.centers, False


def _length(k: int, width: int) -> int:
    """A factor on the steps and rounds. In few columns, passes are cheap and centres drift far."""
    return 3 if width <= _NARROW else 2 if k * width < _LEAST_CENTER_VALUES else 1


def _steps(cluster_rows: float, length: int) -> Iterator[_Step]:
    size = math.log(cluster_rows / _SMALL_CLUSTER_ROWS)
    size = min(max(size / math.log(_LARGE_CLUSTER_ROWS / _SMALL_CLUSTER_ROWS), 0.0), 1.0)
    ends = zip(_FOR_SMALL_CLUSTERS, _FOR_LARGE_CLUSTERS, strict=True)
    schedule = _Schedule(*(small + size * (large - small) for small, large in ends))
    last, rounds = length * _STEPS - 1, length * _ROUNDS
    places = np.linspace(_FIRST_ROUND, last - length * _STEPS_AFTER_ROUNDS, rounds).round()
    falling = np.geomspace(schedule.first_boldness, schedule.last_boldness, rounds)
    boldness = dict(zip(places.tolist(), falling.tolist(), strict=True))
    for number in range(last + 1):
        cooled = (number / last) ** schedule.cooling_power
        decay = schedule.first_decay + cooled * (schedule.last_decay - schedule.first_decay)
        yield _Step(decay, number + 1 in boldness, boldness.get(number))


def _as_iteration(found: Appraisal, halves: np.ndarray) -> Iteration:
    """A removed centre loses all its weight, and a split cluster its upper half."""
    is_split, is_removed = (halves >= 0) & (halves % 2 == 0), (halves >= 0) & (halves % 2 == 1)
    mass = found.lower_mass + found.upper_mass
    moved = found.upper_mass[is_split].sum() + mass[is_removed].sum()
    return Iteration(float(is_removed.any()), float(moved / mass.sum()))


def _mean_weight(rows: Rows) -> float:
    """Of the rows that have any."""
    if rows.weights is None:
        return 1.0
    weights = rows.to_host(rows.weights)
    return float(weights.sum() / np.count_nonzero(weights))
