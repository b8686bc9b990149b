"""The fit for large data: annealed mini-batch steps with relocation, then a few whole passes.

The idea is that of e-means (Bessa et al. 2026, arXiv 2611.09501). Centres are moving averages over
large batches. At first they forget fast, so they are noisy, and no row is held in its cluster by
its own pull on the centre. Then they cool. Meanwhile `relocation.py` moves centres far.

The schedules were found by a random search for the least inertia on the kinds of data that
`python -m bench.large` fits, at a fixed number of passes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.annealing.polish import LABEL_SETS, polished
from gpukmeans.algorithms.annealing.relocation import relocations
from gpukmeans.algorithms.host_labels import host_labels
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.local_search.hartigan import transfer_once
from gpukmeans.algorithms.local_search.refine import FEW_ROWS_PER_CENTER
from gpukmeans.backends.common.batches import SALTS, Batch
from gpukmeans.backends.datatypes import Array, SplitStatistics
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs, Stage

# Below these, seeding, Lloyd and the swap search end as low in less time.
_LEAST_ROWS = 12_000
_LEAST_ROWS_PER_CENTER = 4
_LEAST_CENTERS = 64
_LEAST_CENTERS_IF_FEW_VALUES = 256
_FEW_CENTER_VALUES = 1 << 14  # k × d
_MOST_COLUMNS = 1 << 13  # wider rows are mostly sparse, and a step's k × d work outweighs a pass

_PERIOD = 12  # batches in a pass
_MOST_BATCH_ROWS_PER_CENTER = 512  # more would not make a step more exact
STEPS = 48  # in a run of length 1
_ROUNDS = 10  # of relocation, spread evenly over those steps
_FIRST_ROUND = 2  # the step by which clusters have an axis to be split along
_STEPS_AFTER_ROUNDS = 2  # in which the last centres that moved settle
_POLISHING_ROUNDS, _POLISHED_ROWS_PER_CENTER = 2, 12

# With little work on each row, steps are cheap and centres have far to drift, so runs are longer.
_FEW_COLUMNS = 16
_LENGTH_IF_FEW_COLUMNS, _LENGTH_IF_FEW_VALUES = 3, 2

# In rows of mean weight:
START_MASS = 0.01  # of each half of a starting centre, which its first rows are to outweigh
_SLOW_MASS = 5.0  # lighter clusters forget slowly, or they would jump from row to row


class _Schedule(NamedTuple):
    first_decay: float  # the share of its sums that a cluster keeps in a step
    last_decay: float
    cooling_power: float  # of the share of steps done, by which the decay goes from first to last
    first_boldness: float  # of relocation; it falls geometrically
    last_boldness: float


# By the rows that a batch has for each centre; between these two, the schedules are blended.
# Few rows give noisy means and costs, so they need a longer memory and more caution.
_SMALL_BATCH_ROWS, _FOR_SMALL_BATCHES = 24 / _PERIOD, _Schedule(0.65, 0.89, 0.75, 1.25, 0.73)
_LARGE_BATCH_ROWS, _FOR_LARGE_BATCHES = 256 / _PERIOD, _Schedule(0.3, 0.79, 1.4, 2.5, 0.58)


class _Step(NamedTuple):
    decay: float
    appraises: bool  # for the next step, so that a GPU has work while the host chooses
    boldness: float | None  # of the relocation that ends it, if any


def suits_annealing(shape: tuple[int, int], k: int) -> bool:
    count, width = shape
    least = _LEAST_CENTERS if k * width >= _FEW_CENTER_VALUES else _LEAST_CENTERS_IF_FEW_VALUES
    has_rows = count >= max(_LEAST_ROWS, _LEAST_ROWS_PER_CENTER * k)
    return k >= least and has_rows and width <= _MOST_COLUMNS


def usual_rounds(count: int, k: int) -> int:
    """Of polishing, which makes up for batches that have less than a row for each centre."""
    return _POLISHING_ROUNDS * (count < _POLISHED_ROWS_PER_CENTER * k)


def period_of(count: int, k: int) -> int:
    """The batches into which `annealed` cuts so many rows."""
    return max(_PERIOD, count // (_MOST_BATCH_ROWS_PER_CENTER * k))


def annealing_needs(k: int, keeps_best: bool, polishes: bool) -> Needs:
    """With `keeps_best`, an earlier solution is held meanwhile."""
    held = Stage(centers=k, labels=1) if keeps_best else Stage()
    last = held._replace(clusters=k, labels=held.labels + LABEL_SETS * polishes)
    return held._replace(averages=k), last


class Annealing:
    """Iterating takes the steps. Each gives its decay, and a record if it relocated centres."""

    def __init__(
        self, rows: Rows, start: Array, rng: np.random.Generator, period: int, steps: int
    ) -> None:
        """For one table, from (k, d) centres, on batches of one row in `period`."""
        self._unit = mean_weight(rows)
        self.averages = rows.new_averages(start, START_MASS * self._unit)
        self._batch = Batch(0, period, int(rng.integers(SALTS)))
        self._steps = _steps(rows.shape[0] / period / start.shape[0], steps)

    def __iter__(self) -> Iterator[tuple[float, Iteration | None]]:
        averages, batch = self.averages, self._batch
        appraisals: list[Callable[[], SplitStatistics]] = []
        for number, step in enumerate(self._steps):
            totals = averages.totals(batch._replace(slot=number % batch.period))
            averages.blend(totals, step.decay, _SLOW_MASS * self._unit)
            del totals  # or they would be held beside the next ones
            record = None
            if step.boldness is not None:
                found = appraisals.pop()()
                halves = relocations(found, step.boldness)
                averages.relocate(halves)
                record = _as_iteration(found, halves)
            if step.appraises:
                appraisals.append(averages.split_statistics())
            yield step.decay, record


def annealed(
    rows: Rows,
    start: Array,
    rng: np.random.Generator,
    effort: float,
    polishing_rounds: int,
    max_iter: int,
    tol: float | None,
    watch: Watcher | None,
) -> Solution:
    """For one table, from (k, d) centres, in `effort` times the usual number of steps.

    Without a `tol` it ends with the rounds of polishing, or else with one Lloyd iteration.
    """
    (count, width), k = rows.shape, start.shape[0]
    steps = round(effort * _length(k, width) * STEPS)
    annealing = Annealing(rows, start, rng, period_of(count, k), steps)
    rounds, is_stopped = [], False
    for _, record in annealing:
        if watch and record:
            rounds.append(record)
            if is_stopped := watch(record, annealing.averages.centers):
                break
    centers = annealing.averages.centers[None, ...]
    del annealing
    if polishing_rounds and not is_stopped:
        labels = host_labels(rows, centers[0, ...])
        return finished(rows, centers[0, ...], labels, polishing_rounds, max_iter, tol, watch)
    # For two passes, bounds repay their making only on a GPU.
    lloyd = Lloyd(rows, centers, once=tol is None and not rows.is_asynchronous)
    del centers
    if is_stopped:
        return replace(lloyd.bests(lloyd.repair())[0], history=rounds)
    if count <= FEW_ROWS_PER_CENTER * k:
        transfer_once(lloyd)
    return _descended(lloyd, max_iter, tol, watch)


def finished(
    rows: Rows,
    centers: Array,
    labels: np.ndarray,
    rounds: int,
    max_iter: int,
    tol: float | None,
    watch: Watcher | None,
) -> Solution:
    """The end of `annealed`, from any labels and their (k, d) centres."""
    centers, _, history, is_stopped = polished(rows, centers, labels, rounds, watch)
    lloyd = Lloyd(rows, centers)  # with bounds: among small clusters, some always need repair
    lloyd.history, lloyd.converged = [history], [not is_stopped]
    if is_stopped or (rounds and tol is None):
        return lloyd.bests(lloyd.repair())[0]
    return _descended(lloyd, max_iter, tol, watch)


def _descended(lloyd: Lloyd, max_iter: int, tol: float | None, watch: Watcher | None) -> Solution:
    if tol is None:
        lloyd.descend(1, 0.0, watch)
        lloyd.converged = [True]
    else:
        lloyd.descend(max_iter, tol, watch)
    return lloyd.bests(lloyd.repair())[0]


def _length(k: int, width: int) -> int:
    if width <= _FEW_COLUMNS:
        return _LENGTH_IF_FEW_COLUMNS
    return _LENGTH_IF_FEW_VALUES if k * width < _FEW_CENTER_VALUES else 1


def _steps(batch_rows: float, count: int) -> Iterator[_Step]:
    size = math.log(batch_rows / _SMALL_BATCH_ROWS, _LARGE_BATCH_ROWS / _SMALL_BATCH_ROWS)
    size = min(max(size, 0.0), 1.0)
    ends = zip(_FOR_SMALL_BATCHES, _FOR_LARGE_BATCHES, strict=True)
    schedule = _Schedule(*(small + size * (large - small) for small, large in ends))
    last, rounds = count - 1, count * _ROUNDS // STEPS
    places = np.linspace(_FIRST_ROUND, last - count / STEPS * _STEPS_AFTER_ROUNDS, rounds).round()
    falling = np.geomspace(schedule.first_boldness, schedule.last_boldness, rounds)
    boldness = dict(zip(places.tolist(), falling.tolist(), strict=True))
    for number in range(count):
        cooled = (number / last) ** schedule.cooling_power
        decay = schedule.first_decay + cooled * (schedule.last_decay - schedule.first_decay)
        yield _Step(decay, number + 1 in boldness, boldness.get(number))


def _as_iteration(found: SplitStatistics, halves: np.ndarray) -> Iteration:
    """A removed centre loses all its weight, and a split cluster its upper half."""
    is_split, is_removed = (halves >= 0) & (halves % 2 == 0), (halves >= 0) & (halves % 2 == 1)
    mass = found.lower_mass + found.upper_mass
    moved = found.upper_mass[is_split].sum() + mass[is_removed].sum()
    return Iteration(float(is_removed.any()), float(moved / mass.sum()))


def mean_weight(rows: Rows) -> float:
    """Of the rows that have any."""
    if rows.weights is None:
        return 1.0
    weights = rows.to_host(rows.weights)
    return float(weights.sum() / np.count_nonzero(weights))
