"""The fit for large data: annealed mini-batch steps with relocation, then a few whole passes.

The idea is that of e-means (Bessa et al. 2026, arXiv 2611.09501). Centres are moving averages over
large batches. At first they forget fast, so they are noisy, and no row is held in its cluster by
its own pull on the centre. Then they cool. Meanwhile `relocation.py` moves centres far.
"""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.relocation import relocations
from gpukmeans.algorithms.sampling import resident
from gpukmeans.algorithms.transfers import transferred_totals
from gpukmeans.backends.batches import SALTS, Batch
from gpukmeans.backends.protocol import Array, Rows

_LEAST_CENTERS = 256
_LEAST_COLUMNS = 16
_LEAST_ROWS = 12_000
_STEPS = 48
_PERIOD = 12
_MOST_BATCH_ROWS_PER_CENTER = 512
_ROUNDS = 10
_FIRST_ROUND = 2
_START_MASS = 0.01
_SLOW_MASS = 4.0
FEW_ROWS_PER_CENTER = 128


class Schedule(NamedTuple):
    first_decay: float
    last_decay: float
    cooling_power: float
    first_boldness: float
    last_boldness: float
    last_round: float


_FEW = 24, Schedule(0.5, 0.87, 0.7, 0.85, 0.85, 0.95)
_MANY = 400, Schedule(0.35, 0.83, 1.2, 1.9, 1.15, 0.87)
_TRANSFERS = 1


def suits_annealing(shape: tuple[int, int], k: int) -> bool:
    return k >= _LEAST_CENTERS and shape[1] >= _LEAST_COLUMNS and shape[0] >= _LEAST_ROWS


def annealed(
    rows: Rows,
    start: Array,
    rng: np.random.Generator,
    max_iter: int,
    tol: float | None,
    watch: Watcher | None,
) -> Solution:
    """For one table, from (k, d) centres. Without a `tol` it ends with one Lloyd iteration."""
    is_few = rows.shape[0] <= FEW_ROWS_PER_CENTER * start.shape[0]
    rows = resident(rows) if is_few else rows
    centers, is_stopped = anneal(rows, start, rng, watch)
    lloyd = Lloyd(rows, centers[None, ...], once=tol is None)
    if is_few and not is_stopped:
        lloyd.totals = transferred_totals(lloyd, _TRANSFERS)
    if tol is None or is_stopped:
        lloyd.descend(1, 0.0, watch)
        lloyd.converged = [not is_stopped]
    else:
        lloyd.descend(max_iter, tol, watch)
    return lloyd.bests(lloyd.repair())[0]


def anneal(
    rows: Rows, start: Array, rng: np.random.Generator, watch: Watcher | None
) -> tuple[Array, bool]:
    """The (k, d) centres after all steps, and whether `watch` stopped them."""
    count, k, unit = rows.shape[0], start.shape[0], _mean_weight(rows)
    schedule = _schedule(count / k)
    period = max(_PERIOD, count // (_MOST_BATCH_ROWS_PER_CENTER * k))
    rounds = np.linspace(_FIRST_ROUND, schedule.last_round * (_STEPS - 1), _ROUNDS).round().tolist()
    boldness = np.linspace(schedule.first_boldness, schedule.last_boldness, _ROUNDS).tolist()
    averages, salt = rows.averages(start, _START_MASS * unit), int(rng.integers(SALTS))
    for step in range(_STEPS):
        cooled = (step / (_STEPS - 1)) ** schedule.cooling_power
        decay = schedule.first_decay + cooled * (schedule.last_decay - schedule.first_decay)
        totals = averages.totals(Batch(step % period, period, salt))
        averages.blend(totals, decay, _SLOW_MASS * unit)
        if step in rounds:
            found = averages.appraise()()
            halves = relocations(found, boldness[rounds.index(step)])
            averages.relocate(halves)
            if watch and watch(Iteration(1.0, 1.0), averages.centers):
                return averages.centers, True
    return averages.centers, False


def _schedule(rows_per_center: float) -> Schedule:
    share = math.log(rows_per_center / _FEW[0]) / math.log(_MANY[0] / _FEW[0])
    share = min(max(share, 0.0), 1.0)
    return Schedule(*(a + share * (b - a) for a, b in zip(_FEW[1], _MANY[1], strict=True)))


def _mean_weight(rows: Rows) -> float:
    """Of the rows that have any."""
    if rows.weights is None:
        return 1.0
    weights = rows.to_host(rows.weights)
    return float(weights.sum() / np.count_nonzero(weights))
