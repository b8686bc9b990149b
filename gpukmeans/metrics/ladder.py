"""A fit for each of some rising values of k, with its scores."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.kmeans import Plan, cluster
from gpukmeans.algorithms.lloyd import Solution
from gpukmeans.algorithms.seeding import greedy_d2
from gpukmeans.backends.protocol import Rows
from gpukmeans.metrics.labels import renumbered
from gpukmeans.metrics.pairwise import silhouette
from gpukmeans.metrics.partition import Partition, weighted_count
from gpukmeans.metrics.stratified import StratifiedSample


class Rung(NamedTuple):
    solution: Solution  # without its labels
    silhouette: float = math.nan
    davies_bouldin: float = math.nan
    calinski_harabasz: float = math.nan


def climb(rows: Rows, ks: list[int], plan: Plan, sample: int, seed: int) -> Iterator[Rung]:
    """One rung for each of the rising `ks`, with the silhouette of about `sample` rows."""
    sampled = StratifiedSample(rows, sample, np.random.default_rng([seed, 1]))
    below = None
    for k in ks:
        solution = cluster(rows, k, plan, np.random.default_rng(seed))
        if below is not None and solution.inertia > below.inertia:
            # More centres beside those of the last k cannot cost more than they did.
            grown = replace(plan, seeding=partial(greedy_d2, start=below.centers))
            solution = cluster(rows, k, grown, np.random.default_rng(seed))
        rung = _scored(rows, solution, sampled)
        below = solution = rung.solution  # frees the labels
        yield rung


def _scored(rows: Rows, solution: Solution, sampled: StratifiedSample) -> Rung:
    labels, bare = rows.to_host(solution.labels), replace(solution, labels=None)
    live = rows.to_host(solution.mass) > 0
    if not 2 <= np.count_nonzero(live) < weighted_count(rows):
        return Rung(bare)
    if not live.all():  # rows of weight zero may be all that a cluster has
        labels = renumbered(np.where(live[labels], labels, live.argmax()))
    whole = Partition(rows, labels)
    score = silhouette(sampled.of(whole))
    return Rung(bare, score, whole.davies_bouldin(), whole.calinski_harabasz())
