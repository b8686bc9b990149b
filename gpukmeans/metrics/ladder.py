"""Fits for rising values of k, each grown from the one before, so that the inertia never rises.

Local search is dear, and matters only where it could change the recommendation. By default it runs
on the k with the best silhouette and on its neighbours, until all of those have had it.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.kmeans import Plan, cluster
from gpukmeans.algorithms.lloyd import Solution
from gpukmeans.algorithms.sampling import uniform_ids, usable_ids
from gpukmeans.algorithms.seeding import greedy_d2
from gpukmeans.backends.protocol import Array, Rows
from gpukmeans.metrics.labels import renumbered
from gpukmeans.metrics.pairwise import silhouette
from gpukmeans.metrics.partition import Partition, weighted_count

_NEAR = 0.05  # at large k the silhouette is flat, and a neighbour is any k within this share


class Rung(NamedTuple):
    solution: Solution  # without its labels
    silhouette: float = math.nan
    davies_bouldin: float = math.nan
    calinski_harabasz: float = math.nan


def best_rung(rungs: list[Rung]) -> int:
    """The first with the highest silhouette, or the first of all if none has one."""
    return int(np.argmax(np.nan_to_num([rung.silhouette for rung in rungs], nan=-np.inf)))


def climb(
    rows: Rows, ks: list[int], refine: int | None, sample: int, rng: np.random.Generator
) -> list[Rung]:
    """One rung for each of the rising `ks`, with the silhouette of `sample` rows."""
    sampled, chosen = _sampled(rows, sample, rng)
    usable = weighted_count(rows)

    def fitted(k: int, start: Array | None, rounds: int | None) -> Solution:
        plan = Plan(partial(greedy_d2, start=start), refine=rounds)
        return cluster(rows, k, plan, rng)

    def scored(solution: Solution) -> Rung:
        labels, bare = rows.to_host(solution.labels), replace(solution, labels=None)
        live = rows.to_host(solution.mass) > 0
        if not 2 <= np.count_nonzero(live) < usable:
            return Rung(bare)
        if not live.all():  # rows of weight zero may be all that a cluster has
            labels = renumbered(np.where(live[labels], labels, live.argmax()))
        whole = part = Partition(rows, labels)
        if sampled is not rows:
            part = Partition(sampled, renumbered(labels[chosen]))
        score = silhouette(part) if part.k > 1 else math.nan
        return Rung(bare, score, whole.davies_bouldin(), whole.calinski_harabasz())

    rungs: list[Rung] = []
    for k in ks:
        rungs.append(scored(fitted(k, rungs[-1].solution.centers if rungs else None, refine or 0)))

    refined: set[int] = set()
    while refine is None:
        best = best_rung(rungs)
        near = (i for i, k in enumerate(ks) if abs(i - best) <= 1 or abs(k / ks[best] - 1) <= _NEAR)
        pending = [i for i in near if i not in refined]
        if not pending:
            break
        index = pending[0]
        refined.add(index)
        solution = fitted(ks[index], rungs[index].solution.centers, None)
        if solution.inertia < rungs[index].solution.inertia:
            rungs[index] = scored(solution)
        for above in range(index + 1, len(ks)):
            below = rungs[above - 1].solution
            if rungs[above].solution.inertia <= below.inertia:
                break
            rungs[above] = scored(fitted(ks[above], below.centers, 0))
            refined.discard(above)
    return rungs


def _sampled(rows: Rows, sample: int, rng: np.random.Generator) -> tuple[Rows, np.ndarray | slice]:
    """At most `sample` different rows, weighted to stand for the whole, and their row numbers."""
    usable = usable_ids(rows)
    if usable is None and sample >= rows.shape[0]:
        return rows, slice(None)
    weights = np.ones(1) if usable is None else rows.to_host(rows.weights)[usable]
    if usable is None or (weights == weights[0]).all():
        ids = rows.to_host(uniform_ids(rows, sample, rng))
    elif len(usable) <= sample:
        ids = usable
    else:
        # Priority sampling (Duffield, Lund and Thorup 2007): heavy rows come once, with their own
        # weight, and the others stand for those that were passed over.
        priorities = weights / (1 - rng.random(len(usable)))
        order = np.argpartition(-priorities, sample)
        kept = np.sort(order[:sample])
        ids, weights = usable[kept], np.maximum(weights[kept], priorities[order[sample]])
    unequal = None if (weights == weights[0]).all() else rows.xp.asarray(weights)
    return rows.like(rows.take(rows.xp.asarray(ids)).values, unequal), ids
