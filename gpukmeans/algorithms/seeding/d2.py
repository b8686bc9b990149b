"""D² sampling (k-means++; Arthur and Vassilvitskii 2007), with many centres in each round.

The classical method takes a pass for each centre. But distances only fall as centres are added. So
a row that is drawn by its old distance, and accepted with probability new / old, is an exact draw
by the new distances. `extend_by_d2` uses this rejection sampling to add many centres a pass.

`extend_greedily` draws several candidates for each new centre, and keeps those that lower the
inertia most. On large data it measures their gains on an importance sample. The sample and the
candidates both grow as k. With many centres the sample is therefore cut into *strata* of nearby
rows, and a candidate's gain is summed over its own stratum only.

The host plans a greedy round as if the rounds before had added all their centres, so it need not
wait for them. A problem's draws depend on its own counts only, never on the problems beside it.
"""

import math
from collections.abc import Iterator
from itertools import compress

import numpy as np

from gpukmeans.algorithms import sampling
from gpukmeans.algorithms.sampling import Generators, Sample, importance_sample, independent_shares
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.seed_selection import MAX_CONSIDERED
from gpukmeans.backends.datatypes import Array, GreedyRounds, SeedCandidates, Seeds
from gpukmeans.backends.protocol import MinDistances, Rows
from gpukmeans.memory.stages import Needs, Stage

# These are estimates, for which no measurement is recorded. docs/benchmarks.md shows their joint
# effect on time and inertia.
_DRAWS_PER_CENTER, _EXTRA_DRAWS = 4, 12  # in a round of `extend_by_d2`
_CENTERS_PER_NEW_CENTER = 3  # a greedy round adds one centre for this many that there are
_BASE_CANDIDATES = 5  # for each new centre, plus ln k; scikit-learn draws 2 + ln k

# The sample on which gains are measured:
_SAMPLE_ROWS, _MIN_SAMPLE_ROWS_PER_CENTER = 4096, 16
_WIDE_COLUMNS = 64  # rows of this width or more get a smaller sample if k is small:
_WIDE_SAMPLE_ROWS_PER_CENTER, _MIN_WIDE_SAMPLE_ROWS = 64, 1024
# A sample that is not so many times smaller does not repay its passes. It must be smaller still if
# the work on it, m × k × (d + 2), is little. Both ways were timed on the sets of `bench.quality`.
_MIN_REDUCTION, _MIN_REDUCTION_IF_LITTLE_WORK, _LITTLE_WORK = 1.5, 3, 2e6
_MIN_COST_SHARE = 0.3  # a new sample is drawn once its cost has fallen to this share
# The rounds that are queued before the host waits. A sample's cost must be checked often.
_ROUNDS_PER_WAIT, _ROUNDS_PER_WAIT_ON_SAMPLE = 64, 4

_STRATUM_ROWS = 4096
_CENTERS_BEFORE_STRATA = 1024  # so many are chosen on the whole sample
_FINE_CENTERS_PER_STRATUM = 16  # the rows of a stratum are sorted by the nearest of about so many


class _SeedSets:
    """b sets of centres that grow to k. `counts` are their sizes at the last `sync`."""

    def __init__(self, rows: Rows, starts: Array, k: int) -> None:
        self.rows, self.k, self.counts = rows, k, [starts.shape[1]] * starts.shape[0]
        counts = rows.xp.asarray(self.counts, dtype=rows.xp.int64)
        self.seeds = Seeds(sampling.pad_centers(rows, starts, k), counts)

    def sync(self) -> list[bool]:
        """Wait for the device. Returns whether each set has grown and still has room."""
        before, self.counts = self.counts, self.rows.to_host(self.seeds.counts).tolist()
        return self._growing_since(before)

    def _growing_since(self, before: list[int]) -> list[bool]:
        return [old < new < self.k for old, new in zip(before, self.counts, strict=True)]

    def passes(self) -> Iterator[tuple[MinDistances, list[bool]]]:
        """While any set is growing, yield all rows' distances to the seeds, and which sets are."""
        min_distances, included = self.rows.new_min_distances(), [0] * len(self.counts)
        while any(growing := self._growing_since(included)):
            first, stop = min(compress(included, growing)), max(compress(self.counts, growing))
            min_distances.extend(self.seeds.centers[:, first:stop, :])
            included = self.counts
            yield min_distances, growing


def extend_by_d2(rows: Rows, starts: Array, k: int, rngs: Generators) -> Array:
    """Extend (b, m, d) `starts` to (b, k, d) centres by exact D² sampling. A round is one pass."""
    xp, sets = rows.xp, _SeedSets(rows, starts, k)
    for min_distances, growing in sets.passes():
        sizes = [grows * _draw_count(n, k) for n, grows in zip(sets.counts, growing, strict=True)]
        ids, distances, _ = min_distances.draw(xp.asarray(independent_shares(rngs, sizes)))
        limits = xp.asarray(independent_shares(rngs, sizes)) * distances  # the rejection test
        scores = xp.zeros_like(distances)  # with equal scores, candidates go in the order drawn
        candidates = SeedCandidates(scores, distances, limits, xp.asarray(sizes), max(sizes))
        rows.take(ids).select_seeds(candidates, sets.seeds)
        sets.sync()
    return sets.seeds.centers


def _draw_count(centers: int, k: int) -> int:
    by_present = _DRAWS_PER_CENTER * centers + _EXTRA_DRAWS
    return min(by_present, _DRAWS_PER_CENTER * (k - centers), MAX_CONSIDERED)


def extend_greedily(rows: Rows, starts: Array, k: int, rngs: Generators) -> Array:
    """Extend (b, m, d) `starts` to (b, k, d) centres by greedy D² sampling."""
    if k > _CENTERS_BEFORE_STRATA and rows.shape[0] > 2 * _STRATUM_ROWS:
        if starts.shape[1] < _CENTERS_BEFORE_STRATA:
            starts = extend_greedily(rows, starts, _CENTERS_BEFORE_STRATA, rngs)
        tables = (rows.table_of(problem, len(rngs)) for problem in range(len(rngs)))
        problems = zip(tables, rows.xp.unstack(starts), rngs, strict=True)
        return rows.xp.concat([_extend_by_strata(*problem, k) for problem in problems])
    sets, sample_size = _SeedSets(rows, starts, k), _sample_size(rows.shape[1], k)
    if rows.shape[0] > _max_unsampled_rows(rows.shape[1], k):
        for min_distances, growing in sets.passes():
            sizes = [grows * sample_size for grows in growing]
            _greedy_rounds(importance_sample(rows, min_distances, rngs, sizes), sets, growing, rngs)
    elif starts.shape[1] < k:
        rows = sampling.gather(rows)
        all_rows = Sample(rows, rows.update_min_distances(None, starts), None, None)
        _greedy_rounds(all_rows, sets, [True] * len(rngs), rngs)
    return sets.seeds.centers


def _extend_by_strata(rows: Rows, start: Array, rng: np.random.Generator, k: int) -> Array:
    """`extend_greedily` for one problem with many centres.

    The strata are equal runs of the sorted sample. Its rows are drawn by cost, so the strata cost
    about the same, and each gets equally many candidates.
    """
    sets = _SeedSets(rows, start[None, ...], k)
    strata = ceil_div(min(_sample_size(rows.shape[1], k), rows.shape[0]), _STRATUM_ROWS)
    for min_distances, growing in sets.passes():
        sample = importance_sample(rows, min_distances, [rng], [strata * _STRATUM_ROWS])
        sample = _sort_by_location(sample, sets.seeds.centers[:, : sets.counts[0], :], strata)
        _greedy_rounds(sample, sets, growing, [rng], strata)
        del sample  # frees it before the next one is drawn
    return sets.seeds.centers


def _sort_by_location(sample: Sample, centers: Array, strata: int) -> Sample:
    """Sort by the nearest of the first `strata` centres, and then by the nearest of more."""
    rows, xp = sample.rows, sample.rows.xp
    sizes = (min(size, centers.shape[1]) for size in (_FINE_CENTERS_PER_STRATUM * strata, strata))
    fine, coarse = (rows.to_host(rows.nearest(centers[:, :size, :]))[0] for size in sizes)
    order = xp.asarray(np.lexsort([fine, coarse]))
    distances = xp.take(sample.distances, order, axis=1)
    return Sample(rows.take(order), distances, xp.take(sample.extra_weights, order), sample.costs)


def d2_needs(shape: tuple[int, int], k: int) -> Needs:
    """The memory of `extend_greedily`, which is above that of the other seedings that pick rows."""
    count, size = shape[0], _sample_size(shape[1], k)
    max_added = min(k // (_CENTERS_PER_NEW_CENTER + 1) + 1, MAX_CONSIDERED)
    candidates = _candidates_per_center(k) * max_added
    sample = min(_max_unsampled_rows(shape[1], k), count)
    if k > _CENTERS_BEFORE_STRATA:  # sorting copies the sample
        sample = 2 * (min(size, count) + _STRATUM_ROWS)
    return (Stage(centers=2 * (k + candidates), sample=sample + candidates),)


def _centers_to_add(centers: int, k: int) -> int:
    """The most that a greedy round adds to so many centres."""
    return min(max(centers // _CENTERS_PER_NEW_CENTER, 1), k - centers, MAX_CONSIDERED)


def _candidates_per_center(k: int) -> int:
    return _BASE_CANDIDATES + int(math.log(k))


def _sample_size(width: int, k: int) -> int:
    size = _SAMPLE_ROWS
    if width >= _WIDE_COLUMNS:
        size = min(max(_WIDE_SAMPLE_ROWS_PER_CENTER * k, _MIN_WIDE_SAMPLE_ROWS), size)
    return max(size, _MIN_SAMPLE_ROWS_PER_CENTER * k)


def _max_unsampled_rows(width: int, k: int) -> int:
    size = _sample_size(width, k)
    is_little = size * k * (width + 2) <= _LITTLE_WORK and width < _WIDE_COLUMNS
    return int(size * (_MIN_REDUCTION_IF_LITTLE_WORK if is_little else _MIN_REDUCTION))


def _greedy_rounds(
    sample: Sample, sets: _SeedSets, growing: list[bool], rngs: Generators, strata: int = 1
) -> None:
    """Add seeds from a sample, until each problem has k of them or needs a new sample."""
    rows, distances, extra_weights, first_costs = sample
    xp, k, per_center = rows.xp, sets.k, _candidates_per_center(sets.k)
    while any(growing):
        planned = [count if grows else k for count, grows in zip(sets.counts, growing, strict=True)]
        rounds = GreedyRounds([], [], extra_weights, strata)
        for _ in range(_ROUNDS_PER_WAIT if extra_weights is None else _ROUNDS_PER_WAIT_ON_SAMPLE):
            to_add = [_centers_to_add(count, k) for count in planned]
            if not any(to_add):
                break
            planned = [count + more for count, more in zip(planned, to_add, strict=True)]
            sizes = [ceil_div(per_center * count, strata) for count in to_add] * strata
            rounds.to_add.append(to_add)
            rounds.shares.append(sampling.stratified_shares([*rngs] * strata, sizes))
        distances, added = rows.greedy_rounds(rounds, distances, sets.seeds)
        growing = sets.sync()
        if added is not None and any(growing):
            distances = rows.update_min_distances(distances, added)
        if first_costs is not None and any(growing):
            # Shares of 1 draw nothing, and only sum the costs.
            costs = rows.draw(distances, xp.ones((len(rngs), 1), dtype=xp.float64)).costs
            is_usable = rows.to_host(costs > _MIN_COST_SHARE * first_costs).tolist()
            growing = [grows and usable for grows, usable in zip(growing, is_usable, strict=True)]
