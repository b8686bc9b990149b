"""What follows Lloyd in a refined fit: swap search, Lloyd on all rows, and then Hartigan moves.

Swaps on large data are tried on a *summary*: the means of many small subclusters, weighted by their
mass. For centres that cut no subcluster, its inertia differs from that of all rows by a constant.
"""

import math
from functools import partial
from typing import Any

from gpukmeans.algorithms import sampling
from gpukmeans.algorithms.lloyd import Lloyd, Solution, Watcher
from gpukmeans.algorithms.local_search.budget import Budget, is_medium, trial_count
from gpukmeans.algorithms.local_search.hartigan import run_hartigan
from gpukmeans.algorithms.local_search.subclusters import subcluster_means
from gpukmeans.algorithms.local_search.swap_search import search_swaps
from gpukmeans.algorithms.sampling import Generators
from gpukmeans.backends.datatypes import Array, Steps
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.memory.stages import Needs, Stage

# Where no figure is given, these are estimates for which no measurement is recorded.
# `python -m bench.quality` shows their joint effect.

# Rows are *few* within both of these limits, or if their clusters are small. Few rows are gathered
# on one device, and only they get Hartigan moves.
_FEW_ROWS, _FEW_VALUES = 12_000, 1 << 20
_SMALL_CLUSTER_ROWS = 128

# With more columns, centres cut many subclusters: with many centres, a summary of few such rows was
# measured to cost 0.1 to 0.4% of inertia.
_NARROW_COLUMNS = 32
_MIN_REDUCTION = 4  # few rows are summarised only if the summary is so many times smaller

# The size of a summary. It follows the number of rows within limits, unless k asks for more.
_WIDE_ROWS_PER_SUBCLUSTER, _NARROW_ROWS_PER_SUBCLUSTER = 8, 12
_MIN_SUBCLUSTERS_IF_NARROW, _MAX_SUBCLUSTERS_FOR_SMALL_K = 320, 1024
_SUBCLUSTERS_PER_CENTER = 16
_MAX_SUMMARY_VALUES = 1 << 24
_MIN_SUBCLUSTERS_PER_CENTER = 4
_SAMPLED_ROWS_PER_SUBCLUSTER = 8  # where a sample of sparse rows takes the summary's place

# The descents that end an automatic search:
_FINAL_ITERATIONS = 40  # or twice those of the first descent, if that is more
_FINAL_TOL_SHARE = 0.25
_HARTIGAN_ROUNDS = 8

# For medium tables, found as `budget.py` says. The size of a summary, by the rule above:
_MEDIUM_ROWS_PER_SUBCLUSTER, _MEDIUM_SUBCLUSTERS_PER_CENTER = 10, 20
_FEW_COLUMNS, _MEDIUM_ROWS_PER_SUBCLUSTER_IF_FEW = 4, 16  # there, centres cut few subclusters
_MIN_MEDIUM_SUBCLUSTERS, _MAX_MEDIUM_SUBCLUSTERS_FOR_SMALL_K = 192, 640
_MIN_MEDIUM_REDUCTION = 2
_MEDIUM_FINAL_STEPS = Steps(over_relaxed=6, plain=1, factor=1.8)
# Hartigan moves gain more in smaller and wider clusters. A table gets one round if its clusters
# have so many rows × √d, two with half as many, and so on.
_ROWS_FOR_HARTIGAN_ROUND = 80


def refine(
    rows: Rows,
    starts: list[Solution],
    rounds: int | None,
    max_iter: int,
    tol: float,
    rngs: Generators,
    watch: Watcher | None,
) -> list[Solution]:
    """For each table, a solution of less inertia than its start, or else that start.

    The swap search makes so many `rounds`. With None, `Budget` chooses them.
    """
    count, k = rows.shape[0], starts[0].centers.shape[0]
    if k == 1 or not any(start.inertia for start in starts):
        return starts
    centers = rows.xp.stack([start.centers for start in starts])
    rows = sampling.gather(rows) if _has_few_rows(rows.shape, k) else rows
    searched = _rows_to_search(rows, centers, rounds is None, rngs)
    if searched is not None:
        n_iter = [len(start.history) for start in starts]
        budget = Budget.of(searched.shape, k, count, n_iter, rounds)
        centers = search_swaps(searched, centers, budget, rngs, partial(_is_stopped, watch, starts))
    return descend_again(rows, starts, centers, rounds, max_iter, tol, watch)


def descend_again(
    rows: Rows,
    starts: list[Solution],
    centers: Array,
    rounds: int | None,
    max_iter: int,
    tol: float,
    watch: Watcher | None,
) -> list[Solution]:
    """The end of `refine`: descend from the (t, k, d) centres that a search has found."""
    (count, width), k = rows.shape, centers.shape[1]
    limits, final_tol = [max_iter] * len(starts), 0.0
    if rounds is None:
        limits = [min(max_iter, max(_FINAL_ITERATIONS, 2 * len(own.history))) for own in starts]
        final_tol = tol * _FINAL_TOL_SHARE
    has_few_rows = _has_few_rows(rows.shape, k)
    lloyd: Lloyd[Any] = Lloyd(sampling.gather(rows) if has_few_rows else rows, centers)
    if has_few_rows:
        hartigan_rounds = _HARTIGAN_ROUNDS
        if rounds is None and is_medium(count):
            lloyd.take_steps(_MEDIUM_FINAL_STEPS)
            worthwhile = int(_ROWS_FOR_HARTIGAN_ROUND * math.sqrt(width) * k / count)
            hartigan_rounds = min(hartigan_rounds, worthwhile)
        else:
            lloyd.descend(limits, final_tol, watch)
        if not _is_stopped(watch, starts, lloyd.centers):
            run_hartigan(lloyd, hartigan_rounds)
    lloyd.descend(limits, final_tol, watch)
    return [
        result.with_history_of(start) if result.inertia < start.inertia else start
        for start, result in zip(starts, lloyd.finish(), strict=True)
    ]


def _is_stopped(watch: Watcher | None, starts: list[Solution], centers: Array) -> bool:
    return watch is not None and watch(starts[0].history[-1], centers[0, ...])


def refine_needs(shape: tuple[int, int], k: int, rounds: int | None) -> Needs:
    """The memory that `refine` needs, with the start that it keeps throughout."""
    (count, width), size = shape, _summary_size(shape, k, rounds is None)
    gathers = _has_few_rows(shape, k)
    base = Stage(clusters=k, centers=k, labels=1, trials=1, resident_only=gathers, refines=True)
    if size == 0:
        return (base,)
    search = base._replace(trials=1 + trial_count((size or count, width), k, count, rounds))
    return (search,) if size is None else (base._replace(cells=size), search._replace(sample=size))


def has_small_clusters(count: int, k: int) -> bool:
    """Whether a single row moves its cluster's mean enough for Hartigan moves to matter."""
    return count <= _SMALL_CLUSTER_ROWS * k


def _has_few_rows(shape: tuple[int, int], k: int) -> bool:
    count, width = shape
    return count <= min(_FEW_ROWS, _FEW_VALUES // width) or has_small_clusters(count, k)


def _summary_size(shape: tuple[int, int], k: int, is_automatic: bool) -> int | None:
    """The number of subclusters. None is a search of all rows, and 0 is no search at all."""
    count, width = shape
    if is_automatic and is_medium(count):
        each = (
            _MEDIUM_ROWS_PER_SUBCLUSTER_IF_FEW
            if width <= _FEW_COLUMNS
            else _MEDIUM_ROWS_PER_SUBCLUSTER
        )
        size = max(count // each, _MIN_MEDIUM_SUBCLUSTERS)
        size = min(size, _MAX_MEDIUM_SUBCLUSTERS_FOR_SMALL_K)
        size = max(size, _MEDIUM_SUBCLUSTERS_PER_CENTER * k)
        if count > _MIN_MEDIUM_REDUCTION * size and size * width <= _MAX_SUMMARY_VALUES:
            return size
    if is_narrow := width <= _NARROW_COLUMNS:
        size = max(count // _NARROW_ROWS_PER_SUBCLUSTER, _MIN_SUBCLUSTERS_IF_NARROW)
    else:
        size = count // _WIDE_ROWS_PER_SUBCLUSTER
    size = max(min(size, _MAX_SUBCLUSTERS_FOR_SMALL_K), _SUBCLUSTERS_PER_CENTER * k)
    size, min_size = min(size, _MAX_SUMMARY_VALUES // width), _MIN_SUBCLUSTERS_PER_CENTER * k
    summary_pays = is_automatic and is_narrow and count > _MIN_REDUCTION * size
    if _has_few_rows(shape, k) and not summary_pays:
        return None
    return 0 if is_automatic and size < min_size else max(size, min_size)


def _rows_to_search(
    rows: Rows, centers: Array, is_automatic: bool, rngs: Generators
) -> ResidentRows | None:
    """What the swaps are tried on: all rows, a summary, or nothing."""
    size = _summary_size(rows.shape, centers.shape[1], is_automatic)
    if size is None or (rows.is_sparse and _has_few_rows(rows.shape, centers.shape[1])):
        return sampling.gather(rows)
    return _summarize(rows, centers, size, rngs) if size else None


def _summarize(rows: Rows, centers: Array, size: int, rngs: Generators) -> ResidentRows:
    """A summary of each table, from one Lloyd step on `size` seeds.

    The seeds are the centres and rows from D² sampling, so that no far row is averaged away.
    """
    xp, min_distances, (tables, k, width) = rows.xp, rows.new_min_distances(), centers.shape
    min_distances.extend(centers)
    if rows.is_sparse and rows.stored_values < min(4 * size, rows.shape[0]) * width:
        # Means are dense, and would hold over a quarter as many values as all the rows.
        counts = [_SAMPLED_ROWS_PER_SUBCLUSTER * size]
        return sampling.importance_sample(rows, min_distances, rngs, counts).rows
    ids = min_distances.draw(xp.asarray(sampling.stratified_shares(rngs, [size - k] * tables))).ids
    del min_distances
    return subcluster_means(rows, centers, ids)[0]
