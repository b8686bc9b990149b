"""Huge k: the rows are cut into regions, and each is annealed alone with its share of the centres.

So a row meets about a thousand centres in a step, whatever k is. The borders between regions cost
some inertia, most of which `rebalancing.py` and the last passes over all centres win back.
"""

import math

import numpy as np

from gpukmeans.algorithms.annealing.anneal import annealed, annealing_needs, finished
from gpukmeans.algorithms.annealing.polish import LABEL_SETS, polished
from gpukmeans.algorithms.annealing.rebalancing import rebalanced
from gpukmeans.algorithms.host_labels import host_labels
from gpukmeans.algorithms.lloyd import Iteration, Lloyd, Solution, Watcher
from gpukmeans.algorithms.local_search.refine import FEW_ROWS_PER_CENTER
from gpukmeans.algorithms.sampling import uniform_ids, usable_ids
from gpukmeans.algorithms.seeding.d2 import plain_growth
from gpukmeans.algorithms.seeding.methods import Seeding, random
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.protocol import ResidentRows, Rows
from gpukmeans.memory.stages import Needs, Stage

LEAST_CENTERS = 10_000
# By counting, not timing: below this, a region's launches take longer than its share of a pass.
LEAST_CENTERS_ON_GPU = 200_000
_REGION_CENTERS = 1024  # on average
_UNEVENNESS = 4  # a region has at most this many times the mean centres, and trains on as many rows
_MOST_REGION_ROWS = 1 << 19
_SAMPLED_ROWS = 1024  # for each region, to place the regions
_ITERATIONS = 10  # of Lloyd, on that sample and in tiny regions
_LEAST_ANNEALED_ROWS = 256
_PILOT_CENTERS, _PILOT_ROWS, _PILOT_GROWTH = 256, 4096, 4
_STEEPEST_POWER = 2.0  # that of one column
_ROUNDS_IN_REGION = 3  # of polishing, where clusters have few rows
_LABEL_SETS = 6  # the memory of the rows' order, or of their halves


def region_needs(shape: tuple[int, int], k: int) -> Needs:
    """Beyond those of annealing. The centres of all regions are held meanwhile."""
    count, regions = shape[0], _region_count(k)
    rows, most = _most_rows(count, regions), min(k, _UNEVENNESS * _REGION_CENTERS)
    sample = max(rows, min(count, regions * _SAMPLED_ROWS))
    labels = _LABEL_SETS + -(-LABEL_SETS * rows // count)
    in_region = (
        stage._replace(sample=sample, labels=labels, centers=k)
        for stage in annealing_needs(most, keeps_best=False, polishes=False)
    )
    return *in_region, Stage(averages=k, labels=_LABEL_SETS, sums_halves=True)


def by_regions(
    rows: Rows,
    k: int,
    seeding: Seeding,
    rng: np.random.Generator,
    max_iter: int,
    tol: float | None,
    watch: Watcher | None,
) -> Solution | None:
    """`annealed` for huge k, or None if so many rows are in one region that it cannot hold k."""
    count = rows.shape[0]
    regions, most = _regions(rows, _region_count(k), rng), _most_rows(count, _region_count(k))
    trained = np.minimum([len(ids) for ids in regions], most)
    limits = np.minimum(ceil_div(trained, 2), _UNEVENNESS * _REGION_CENTERS)
    if limits.sum() < k:
        return None
    shares = _apportioned(k, _demands(rows, regions, rng), limits)

    polishes = count <= FEW_ROWS_PER_CENTER * k
    labels, first = np.zeros(count * polishes, np.int32), 0
    centers = random(rows, k, [rng])[0, ...]  # so that a callback always sees k of them
    for ids, share in zip(regions, shares.tolist(), strict=True):
        found = _fitted(_sample(rows, ids, most, rng), share, seeding, rng)
        centers[first : first + share, :] = found.centers
        if polishes:
            labels[ids] = first + _labels(rows, ids, most, found)
        first += share
        if watch and watch(record := Iteration(1.0, len(ids) / count), centers):
            lloyd = Lloyd(rows, centers[None, ...], once=True)
            lloyd.history = [[record]]
            return lloyd.bests(lloyd.repair())[0]
    del regions, found
    # Either way rows cross the borders first, or rebalancing would see clusters that are cut.
    labels = (
        polished(rows, centers, labels, 1, None).labels if polishes else host_labels(rows, centers)
    )
    labels = rebalanced(rows, centers, labels, rng)
    return finished(rows, centers, labels, int(polishes), max_iter, tol, watch)


def _region_count(k: int) -> int:
    return ceil_div(k, _REGION_CENTERS)


def _most_rows(count: int, regions: int) -> int:
    return min(_UNEVENNESS * count // regions, _MOST_REGION_ROWS, count)


def _regions(rows: Rows, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The rows of positive weight in each. Random starts keep outliers from taking regions."""
    sample = rows.take(uniform_ids(rows, count * _SAMPLED_ROWS, rng))
    lloyd = Lloyd(sample, random(sample, count, [rng]))
    lloyd.descend(_ITERATIONS, 0.0)
    labels, usable = host_labels(rows, lloyd.centers[0, ...]), usable_ids(rows)
    labels = labels if usable is None else labels[usable]
    ids = np.argsort(labels, kind="stable")
    regions = np.split(ids if usable is None else usable[ids], np.cumsum(np.bincount(labels)))
    return [own for own in regions if len(own)]


def _sample(rows: Rows, ids: np.ndarray, most: int, rng: np.random.Generator) -> ResidentRows:
    if len(ids) > most:
        ids = ids[np.sort(rng.choice(len(ids), most, replace=False, shuffle=False))]
    return rows.take(rows.xp.asarray(ids))


def _demands(rows: Rows, regions: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """In what proportion the regions should have centres.

    If a region's cost falls as the power p of its centres, one more gains equally everywhere when
    their number is in proportion to the (1 + p)th root of the cost with equally many.
    """
    coarse, fine = np.transpose([_pilot_costs(rows, ids, rng) for ids in regions])
    if not fine.any():
        return fine
    power = math.log(max(coarse.sum() / fine.sum(), 1.0), _PILOT_GROWTH)
    return (fine / fine.max()) ** (1 / (1 + min(power, _STEEPEST_POWER)))


def _pilot_costs(rows: Rows, ids: np.ndarray, rng: np.random.Generator) -> list[float]:
    """Roughly what a region costs with few centres, and with `_PILOT_GROWTH` times as many."""
    pilot = _sample(rows, ids, _PILOT_ROWS, rng)
    size, weights = pilot.shape[0], 1.0 if pilot.weights is None else pilot.to_host(pilot.weights)
    few = min(_PILOT_CENTERS // _PILOT_GROWTH, ceil_div(size, 4 * _PILOT_GROWTH))
    centers = plain_growth(pilot, random(pilot, 1, [rng]), few * _PILOT_GROWTH, [rng])[0, ...]
    return [
        np.sum(pilot.to_host(pilot.least_distances(centers[:count, :])) * weights)
        * (len(ids) / max(size - count, 1))
        for count in (few, few * _PILOT_GROWTH)
    ]


def _apportioned(k: int, demands: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """k centres in proportion to the demands, with from 1 to its limit for each region."""
    shares = np.ones(len(demands), np.int64)
    while left := k - int(shares.sum()):
        wishes = demands * (shares < limits)
        wishes = wishes if wishes.any() else (limits - shares).astype(np.float64)
        ends = np.cumsum(wishes)
        ends = np.rint(ends / ends[-1] * left).astype(np.int64)
        shares = np.minimum(shares + np.diff(ends, prepend=0), limits)
    return shares


def _fitted(region: ResidentRows, k: int, seeding: Seeding, rng: np.random.Generator) -> Solution:
    start, count = seeding(region, k, [rng]), region.shape[0]
    if k > 1 and count >= _LEAST_ANNEALED_ROWS:
        rounds = _ROUNDS_IN_REGION * (count <= FEW_ROWS_PER_CENTER * k)
        return annealed(region, start[0, ...], rng, 1, rounds, 1, None, None)
    lloyd = Lloyd(region, start)
    lloyd.descend(_ITERATIONS, 0.0)
    return lloyd.bests(lloyd.repair())[0]


def _labels(rows: Rows, ids: np.ndarray, most: int, found: Solution) -> np.ndarray:
    if len(ids) <= most:
        return rows.to_host(found.labels)
    pieces = (rows.take(rows.xp.asarray(ids[at : at + most])) for at in range(0, len(ids), most))
    return np.concatenate([host_labels(piece, found.centers) for piece in pieces])
