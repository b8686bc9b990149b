"""The fit for large data: annealed mini-batch steps with relocation, then a few whole passes.

The idea is that of e-means (Bessa et al. 2026, arXiv 2611.09501). Each centre is an exponential
moving average of the rows that it wins in large batches. At first the averages forget fast. The
centres are then noisy, and no row is held in its cluster by its own pull on the centre. Later they
forget slowly, and the centres settle. Meanwhile `relocation.py` moves centres over long distances.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.annealing.polish import POLISH_LABEL_SETS, polish
from gpukmeans.algorithms.annealing.relocation import choose_relocations, is_removed_by
from gpukmeans.algorithms.host_labels import host_labels
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.local_search.hartigan import move_in_totals
from gpukmeans.algorithms.local_search.refine import has_small_clusters
from gpukmeans.backends.common.batches import SALTS, Batch
from gpukmeans.backends.datatypes import Array, SplitStatistics
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs, Stage

# Only the two schedules at the end have a recorded search. The other numbers are estimates, and
# `python -m bench.large` shows their joint effect.

# Below these sizes, seeding, Lloyd and local search end as low in less time.
_MIN_ROWS = 12_000
_MIN_ROWS_PER_CENTER = 4
_MIN_CENTERS = 64
_MIN_CENTERS_IF_FEW_VALUES = 256
_FEW_CENTER_VALUES = 1 << 14  # k × d
MAX_COLUMNS = 1 << 13  # wider rows are mostly sparse, and a step's k × d work outweighs a pass

_BATCHES_PER_PASS = 12
_MAX_BATCH_ROWS_PER_CENTER = 512  # more rows would hardly make a step more exact
STEPS = 48  # in a run of the usual length
_RELOCATIONS = 10  # rounds of relocation, spread evenly over those steps
_FIRST_RELOCATION = 2  # the step by which the clusters have an axis to be split along
_STEPS_AFTER_RELOCATIONS = 2  # in which the centres that moved last can settle
_POLISHING_ROUNDS = 2

# With little work on each row, steps are cheap and centres have far to drift, so runs are longer.
_FEW_COLUMNS = 16
_LENGTH_IF_FEW_COLUMNS, _LENGTH_IF_FEW_VALUES = 3, 2

# These masses are in rows of mean weight.
START_MASS = 0.01  # of each half of a starting centre: so little that its first rows outweigh it
_SLOW_MASS = 5.0  # lighter clusters forget slowly, or their centres would jump from row to row


class _Schedule(NamedTuple):
    first_decay: float  # the share of its sums that a cluster keeps in a step
    last_decay: float
    cooling_power: float  # the decay goes from first to last as this power of the run's progress
    first_gain_factor: float  # of `choose_relocations`; it falls geometrically
    last_gain_factor: float


# The schedule depends on the rows that a batch has for each centre, and is interpolated between
# these two. Few rows give noisy means and costs, so they need a longer memory and fewer moves.
# Both were found by a random search for the least inertia at a fixed number of passes, on the
# kinds of data that `python -m bench.large` fits.
_SMALL_BATCH_ROWS, _SMALL_BATCHES = 24 / _BATCHES_PER_PASS, _Schedule(0.65, 0.89, 0.75, 1.25, 0.73)
_LARGE_BATCH_ROWS, _LARGE_BATCHES = 256 / _BATCHES_PER_PASS, _Schedule(0.3, 0.79, 1.4, 2.5, 0.58)


class _Step(NamedTuple):
    decay: float
    gain_factor: float | None  # of the relocation that ends the step, or None if there is none
    precedes_relocation: bool


class StopRule(NamedTuple):
    """When to stop the Lloyd iterations that follow the annealed steps.

    With a `tol` of None, a fit that has polished makes no iteration, and any other makes one.
    """

    max_iter: int
    tol: float | None
    watch: Watcher | None  # it can also stop the annealed steps


def suits_annealing(shape: tuple[int, int], k: int) -> bool:
    count, width = shape
    min_centers = _MIN_CENTERS if k * width >= _FEW_CENTER_VALUES else _MIN_CENTERS_IF_FEW_VALUES
    has_rows = count >= max(_MIN_ROWS, _MIN_ROWS_PER_CENTER * k)
    return k >= min_centers and has_rows and width <= MAX_COLUMNS


def default_polishing_rounds(count: int, k: int) -> int:
    """Polishing makes up for batches that have less than one row for each centre."""
    return _POLISHING_ROUNDS if count < _BATCHES_PER_PASS * k else 0


def batches_per_pass(count: int, k: int) -> int:
    return max(_BATCHES_PER_PASS, count // (_MAX_BATCH_ROWS_PER_CENTER * k))


def annealing_needs(k: int, keeps_best: bool, polishes: bool) -> Needs:
    """With `keeps_best`, an earlier solution stays in memory during the run."""
    best = Stage(centers=k, labels=1) if keeps_best else Stage()
    end = best._replace(clusters=k, labels=best.labels + POLISH_LABEL_SETS * polishes)
    return best._replace(averages=k), end


class Annealing:
    """The annealed steps on one table. Iterating takes them, and `averages` has the centres.

    Each step yields its decay, and a record of its relocation or else None.
    """

    def __init__(
        self, rows: Rows, start: Array, rng: np.random.Generator, period: int, steps: int
    ) -> None:
        """Start from (k, d) centres. A batch takes one row of every `period`."""
        self._row_weight = mean_weight(rows)
        self.averages = rows.new_averages(start, START_MASS * self._row_weight)
        self._batch = Batch(0, period, int(rng.integers(SALTS)))
        self._steps = _plan_steps(rows.shape[0] / period / start.shape[0], steps)

    def __iter__(self) -> Iterator[tuple[float, Iteration | None]]:
        averages, batch = self.averages, self._batch
        pending: list[Callable[[], SplitStatistics]] = []
        for number, step in enumerate(self._steps):
            totals = averages.totals(batch._replace(slot=number % batch.period))
            averages.blend(totals, step.decay, _SLOW_MASS * self._row_weight)
            del totals  # frees them before the next ones are made
            record = None
            if step.gain_factor is not None:
                splits = pending.pop()()
                halves = choose_relocations(splits, step.gain_factor)
                averages.relocate(halves)
                record = _as_iteration(splits, halves)
            # The statistics are one step old, so that a GPU has work while the host chooses.
            if step.precedes_relocation:
                pending.append(averages.split_statistics())
            yield step.decay, record


def anneal(
    rows: Rows,
    start: Array,
    rng: np.random.Generator,
    effort: float,
    polishing_rounds: int,
    stop: StopRule,
) -> Solution:
    """Fit one table from (k, d) centres, in `effort` times the usual number of steps."""
    (count, width), k = rows.shape, start.shape[0]
    steps = round(effort * _run_length(k, width) * STEPS)
    annealing = Annealing(rows, start, rng, batches_per_pass(count, k), steps)
    history, is_stopped = [], False
    for _, record in annealing:
        if stop.watch and record:
            history.append(record)
            if is_stopped := stop.watch(record, annealing.averages.centers):
                break
    centers = annealing.averages.centers
    del annealing
    if polishing_rounds and not is_stopped:
        return polish_and_finish(rows, centers, host_labels(rows, centers), polishing_rounds, stop)
    # Without a `tol` only two passes follow, and then bounds are worth making only on a GPU.
    lloyd = Lloyd(rows, centers[None, ...], once=stop.tol is None and not rows.is_asynchronous)
    del centers
    if is_stopped:
        return replace(lloyd.finish()[0], history=history)
    if has_small_clusters(count, k):
        move_in_totals(lloyd)
    return _descend_and_finish(lloyd, stop)


def polish_and_finish(
    rows: Rows, centers: Array, labels: np.ndarray, rounds: int, stop: StopRule
) -> Solution:
    """End a fit that has (k, d) centres and (n,) labels, which need not be the nearest ones."""
    rounds = min(rounds, stop.max_iter)  # they count as iterations
    centers, _, history, is_stopped = polish(rows, centers, labels, rounds, stop.watch)
    lloyd = Lloyd(rows, centers)  # with bounds, since some of many small clusters will need repair
    lloyd.history, lloyd.converged = [history], [not is_stopped]
    if is_stopped or (rounds and stop.tol is None):
        return lloyd.finish()[0]
    return _descend_and_finish(lloyd, stop)


def _descend_and_finish(lloyd: Lloyd, stop: StopRule) -> Solution:
    if stop.tol is None:
        lloyd.descend(1, 0.0, stop.watch)
        lloyd.converged = [True]
    else:
        lloyd.descend(stop.max_iter, stop.tol, stop.watch)
    return lloyd.finish()[0]


def _run_length(k: int, width: int) -> int:
    """The usual number of steps, as a multiple of `STEPS`."""
    if width <= _FEW_COLUMNS:
        return _LENGTH_IF_FEW_COLUMNS
    return _LENGTH_IF_FEW_VALUES if k * width < _FEW_CENTER_VALUES else 1


def _plan_steps(rows_per_center: float, count: int) -> Iterator[_Step]:
    """`count` steps, on batches that have so many rows for each centre."""
    mix = math.log(rows_per_center / _SMALL_BATCH_ROWS, _LARGE_BATCH_ROWS / _SMALL_BATCH_ROWS)
    mix = min(max(mix, 0.0), 1.0)
    pairs = zip(_SMALL_BATCHES, _LARGE_BATCHES, strict=True)
    schedule = _Schedule(*(small + mix * (large - small) for small, large in pairs))
    last, rounds = count - 1, count * _RELOCATIONS // STEPS
    when = np.linspace(_FIRST_RELOCATION, last - count / STEPS * _STEPS_AFTER_RELOCATIONS, rounds)
    factors = np.geomspace(schedule.first_gain_factor, schedule.last_gain_factor, rounds)
    factor_at = dict(zip(when.round().tolist(), factors.tolist(), strict=True))
    for number in range(count):
        progress = (number / last) ** schedule.cooling_power
        decay = schedule.first_decay + progress * (schedule.last_decay - schedule.first_decay)
        yield _Step(decay, factor_at.get(number), number + 1 in factor_at)


def _as_iteration(splits: SplitStatistics, halves: np.ndarray) -> Iteration:
    """A relocation's record: a removed cluster loses all weight, and a split one its upper half."""
    is_split, is_removed = (halves >= 0) & (halves % 2 == 0), is_removed_by(halves)
    mass = splits.lower_mass + splits.upper_mass
    moved = splits.upper_mass[is_split].sum() + mass[is_removed].sum()
    return Iteration(float(is_removed.any()), float(moved / mass.sum()))


def mean_weight(rows: Rows) -> float:
    """The mean of the positive weights."""
    if rows.weights is None:
        return 1.0
    weights = rows.to_host(rows.weights)
    return float(weights.sum() / np.count_nonzero(weights))
