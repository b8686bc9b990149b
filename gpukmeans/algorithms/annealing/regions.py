"""Huge k: the rows are cut into regions, and each is annealed alone with its share of the centres.

So a step compares a row with about a thousand centres, whatever k is. The borders between regions
cost some inertia, most of which `rebalancing.py` and the last passes over all centres win back.
"""

import math

import numpy as np

from gpukmeans.algorithms.annealing import anneal
from gpukmeans.algorithms.annealing.polish import POLISH_LABEL_SETS, polish
from gpukmeans.algorithms.annealing.rebalancing import rebalance
from gpukmeans.algorithms.host_labels import host_labels
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution
from gpukmeans.algorithms.local_search.refine import has_small_clusters
from gpukmeans.algorithms.sampling import uniform_ids, usable_ids
from gpukmeans.algorithms.seeding.d2 import extend_by_d2
from gpukmeans.algorithms.seeding.methods import Seeding, random
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.memory.stages import Needs, Stage

# These are estimates, for which no measurement is recorded. The table for huge k of
# `python -m bench.large` shows their joint effect on the CPU.
MIN_CENTERS = 10_000
# Calculated, not timed: with fewer, a region's launches take longer than its share of a pass.
MIN_CENTERS_ON_GPU = 200_000
_REGION_CENTERS = 1024  # on average
_MAX_OVER_MEAN = 4  # a region's centres, and the rows it trains on, over those of an average one
_MAX_REGION_ROWS = 1 << 19
_SAMPLED_ROWS_PER_REGION = 1024  # for the k-means that makes the regions
_LLOYD_ITERATIONS = 10  # of that k-means, and in regions that are too small to anneal
_MIN_ANNEALED_ROWS = 256
_POLISHING_ROUNDS = 3  # in a region whose clusters are small
_LABEL_SETS = 6  # the memory for the rows' order or their halves, in sets of n labels

# A *pilot* seeds a sample of a region, to see how fast its cost falls with more centres.
_PILOT_ROWS, _PILOT_CENTERS, _PILOT_ROWS_PER_CENTER = 4096, 256, 4
_PILOT_RATIO = 4  # between the two numbers of centres whose costs it compares
_MAX_POWER = 2.0  # the cost falls as k to the power -2 / d, so one column is the steepest case


def region_needs(shape: tuple[int, int], k: int) -> Needs:
    """The stages beyond `annealing_needs`. The centres of all regions stay in memory throughout."""
    count, regions = shape[0], ceil_div(k, _REGION_CENTERS)
    max_rows, max_centers = _max_rows(count, regions), min(k, _MAX_OVER_MEAN * _REGION_CENTERS)
    sample = max(max_rows, min(count, regions * _SAMPLED_ROWS_PER_REGION))
    labels = _LABEL_SETS + ceil_div(POLISH_LABEL_SETS * max_rows, count)
    stages = anneal.annealing_needs(max_centers, keeps_best=False, polishes=False)
    in_region = (stage._replace(sample=sample, labels=labels, centers=k) for stage in stages)
    return *in_region, Stage(averages=k, labels=_LABEL_SETS, sums_halves=True)


def anneal_by_regions(
    rows: Rows, k: int, seeding: Seeding, rng: np.random.Generator, stop: anneal.StopRule
) -> Solution | None:
    """Fit one table. Returns None if the regions are so uneven that they cannot take k centres."""
    count, region_count = rows.shape[0], ceil_div(k, _REGION_CENTERS)
    regions, max_rows = _cut_into_regions(rows, region_count, rng), _max_rows(count, region_count)
    training_rows = np.minimum([len(ids) for ids in regions], max_rows)
    limits = np.minimum(ceil_div(training_rows, 2), _MAX_OVER_MEAN * _REGION_CENTERS)
    if limits.sum() < k:
        return None
    shares = _apportion(k, _demands(rows, regions, rng), limits)

    polishes = has_small_clusters(count, k)
    labels, first = np.zeros(count if polishes else 0, np.int32), 0
    centers = random(rows, k, [rng])[0, ...]  # so that a callback always sees k of them
    for ids, share in zip(regions, shares.tolist(), strict=True):
        solution = _fit_region(_sample(rows, ids, max_rows, rng), share, seeding, rng)
        centers[first : first + share, :] = solution.centers
        if polishes:
            labels[ids] = first + _region_labels(rows, ids, max_rows, solution)
        first += share
        if stop.watch and stop.watch(record := Iteration(1.0, len(ids) / count), centers):
            lloyd = Lloyd(rows, centers[None, ...], once=True)
            lloyd.history = [[record]]
            return lloyd.finish()[0]
    del regions, solution
    # One pass lets rows cross the borders, or rebalancing would see clusters that a border cuts.
    if polishes:
        labels = polish(rows, centers, labels, 1, None).labels
    else:
        labels = host_labels(rows, centers)
    labels = rebalance(rows, centers, labels, rng)
    return anneal.polish_and_finish(rows, centers, labels, int(polishes), stop)


def _max_rows(count: int, regions: int) -> int:
    """The most rows that one region trains on."""
    return min(_MAX_OVER_MEAN * count // regions, _MAX_REGION_ROWS, count)


def _cut_into_regions(rows: Rows, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The ids of the rows of positive weight in each of up to `count` regions.

    The regions are the clusters of a small k-means. It starts from random rows, since D² sampling
    would spend regions on outliers.
    """
    sample = rows.take(uniform_ids(rows, count * _SAMPLED_ROWS_PER_REGION, rng))
    lloyd = Lloyd(sample, random(sample, count, [rng]))
    lloyd.descend(_LLOYD_ITERATIONS, 0.0)
    labels, usable = host_labels(rows, lloyd.centers[0, ...]), usable_ids(rows)
    labels = labels if usable is None else labels[usable]
    order = np.argsort(labels, kind="stable")
    regions = np.split(order if usable is None else usable[order], np.cumsum(np.bincount(labels)))
    return [ids for ids in regions if len(ids)]


def _sample(rows: Rows, ids: np.ndarray, max_rows: int, rng: np.random.Generator) -> ResidentRows:
    if len(ids) > max_rows:
        ids = ids[np.sort(rng.choice(len(ids), max_rows, replace=False, shuffle=False))]
    return rows.take(rows.xp.asarray(ids))


def _demands(rows: Rows, regions: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """The proportions in which the regions should get centres.

    Let a region with m centres cost c / m^p. The total is least when one more centre would gain the
    same in every region, which is when m is in proportion to the (1 + p)th root of c. The pilots
    estimate each region's c, and one p for all.
    """
    coarse, fine = np.transpose([_pilot_costs(rows, ids, rng) for ids in regions])
    if not fine.any():
        return fine
    power = math.log(max(coarse.sum() / fine.sum(), 1.0), _PILOT_RATIO)
    return (fine / fine.max()) ** (1 / (1 + min(power, _MAX_POWER)))


def _pilot_costs(rows: Rows, ids: np.ndarray, rng: np.random.Generator) -> list[float]:
    """Roughly what a region costs with few centres, and with `_PILOT_RATIO` times as many."""
    pilot = _sample(rows, ids, _PILOT_ROWS, rng)
    size, weights = pilot.shape[0], 1.0 if pilot.weights is None else pilot.to_host(pilot.weights)
    few = min(_PILOT_CENTERS // _PILOT_RATIO, ceil_div(size, _PILOT_ROWS_PER_CENTER * _PILOT_RATIO))
    centers = extend_by_d2(pilot, random(pilot, 1, [rng]), few * _PILOT_RATIO, [rng])[0, ...]
    return [
        np.sum(pilot.to_host(pilot.least_distances(centers[:count, :])) * weights)
        * (len(ids) / max(size - count, 1))  # the rows that became centres cost nothing
        for count in (few, few * _PILOT_RATIO)
    ]


def _apportion(k: int, demands: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Share out k centres in proportion to the demands. Each region gets from 1 to its limit."""
    shares = np.ones(len(demands), np.int64)
    while left := k - int(shares.sum()):
        unmet = demands * (shares < limits)
        cumulative = np.cumsum(unmet if unmet.any() else (limits - shares).astype(np.float64))
        cumulative = np.rint(cumulative / cumulative[-1] * left).astype(np.int64)
        shares = np.minimum(shares + np.diff(cumulative, prepend=0), limits)
    return shares


def _fit_region(rows: ResidentRows, k: int, seeding: Seeding, rng: np.random.Generator) -> Solution:
    start, count = seeding(rows, k, [rng]), rows.shape[0]
    if k > 1 and count >= _MIN_ANNEALED_ROWS:
        rounds = _POLISHING_ROUNDS if has_small_clusters(count, k) else 0
        stop = anneal.StopRule(_POLISHING_ROUNDS, None, None)
        return anneal.anneal(rows, start[0, ...], rng, 1, rounds, stop)
    lloyd = Lloyd(rows, start)
    lloyd.descend(_LLOYD_ITERATIONS, 0.0)
    return lloyd.finish()[0]


def _region_labels(rows: Rows, ids: np.ndarray, size: int, solution: Solution) -> np.ndarray:
    """The labels of all rows of a region, whose `solution` was trained on up to `size` of them."""
    if len(ids) <= size:
        return rows.to_host(solution.labels)
    pieces = (rows.take(rows.xp.asarray(ids[at : at + size])) for at in range(0, len(ids), size))
    return np.concatenate([host_labels(piece, solution.centers) for piece in pieces])
