"""The fits behind `choose_k`: one for each of several increasing values of k, and its scores.

On a large table each k gets an ordinary fit. On a small one, neighbouring values of k give each
other warm starts: a sweep up adds a centre at a time, and a sweep down merges two at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.kmeans import Plan, cluster
from gpukmeans.algorithms.lloyd import Solution
from gpukmeans.algorithms.sampling import gather
from gpukmeans.algorithms.seeding.methods import greedy_d2
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs, Stage
from gpukmeans.metrics.labels import renumbered
from gpukmeans.metrics.pairwise import silhouette
from gpukmeans.metrics.partition import Partition, count_weighted_rows
from gpukmeans.metrics.stratified import StratifiedSample
from gpukmeans.metrics.warm_starts import ADDITION_TRIALS, add_center, merge_centers
from gpukmeans.prediction.predict import label_rows

# `python -m bench.birch tables` compares the sweeps with `fit`, in time and in inertia.
# The largest table that gets warm starts. Beyond it `fit` searches a summary, which is faster.
_WARM_START_MAX_ROWS, _WARM_START_MAX_VALUES = 12_000, 1 << 20
# With fewer rows, in all or for each cluster, warm starts alone can end over 1% above `fit`.
_WARM_START_MIN_ROWS, _WARM_START_MIN_CLUSTER_ROWS = 1000, 16


class Scores(NamedTuple):
    silhouette: float = math.nan
    davies_bouldin: float = math.nan
    calinski_harabasz: float = math.nan


class KSweep:
    """Call `add` for each k in increasing order, and then `finish`."""

    def __init__(self, rows: Rows, plan: Plan, seed: int) -> None:
        self._warm_starts = _allows_warm_starts(rows.shape, plan)
        self._rows = gather(rows) if self._warm_starts else rows
        self._plan, self._seed = plan, seed
        self._solutions: dict[int, Solution] = {}  # without their labels
        self._unconverged: set[int] = set()

    def add(self, k: int, is_last: bool) -> None:
        """Give k a solution: by adding a centre to that of k − 1 if possible, or else by a fit."""
        rows, below = self._rows, self._solutions.get(k - 1)
        if self._warm_starts and not is_last and below and _suits_warm_start(rows, below):
            rng = np.random.default_rng([self._seed, k])
            self._keep(k, add_center(gather(rows), below, rng))
            self._unconverged.add(k)
        else:
            self._fit(k, self._plan)

    def finish(self) -> Iterator[Solution]:
        """Sweep down, and yield the solutions by increasing k. Their inertia never increases."""
        for k, own in reversed(self._solutions.items()) if self._warm_starts else ():
            above = self._solutions.get(k + 1)
            if k > 1 and above and above.inertia:
                merged = merge_centers(gather(self._rows), above, own)
                if k in self._unconverged or merged.inertia < own.inertia:
                    self._keep(k, merged)
            elif k in self._unconverged:
                self._fit(k, self._plan)
        below = None
        for k, own in self._solutions.items():
            if below and own.inertia > below.inertia:
                # Start from the previous centres and add more, which cannot raise the inertia.
                seeding = partial(greedy_d2, start=below.centers)
                self._fit(k, replace(self._plan, seeding=seeding, annealing_start=None))
            below = self._solutions[k]
            yield below

    def _fit(self, k: int, plan: Plan) -> None:
        self._keep(k, cluster(self._rows, k, plan, np.random.default_rng(self._seed)))

    def _keep(self, k: int, solution: Solution) -> None:
        self._solutions[k] = replace(solution, labels=None)


def sweep_needs(shape: tuple[int, int], ks: Sequence[int], plan: Plan) -> Needs:
    """The memory stages of every k's fit, each with room for the centres kept for all of them."""
    stages = [stage for k in ks for stage in plan.needs(shape, k)]
    if _allows_warm_starts(shape, plan):
        stages.append(Stage(clusters=ks[-1], trials=ADDITION_TRIALS, resident_only=True))
    return tuple(stage._replace(centers=stage.centers + sum(ks)) for stage in stages)


def _allows_warm_starts(shape: tuple[int, int], plan: Plan) -> bool:
    count, width = shape
    is_small = count <= min(_WARM_START_MAX_ROWS, _WARM_START_MAX_VALUES // width)
    return plan.refine is None and is_small


def _suits_warm_start(rows: Rows, below: Solution) -> bool:
    """Whether the next k may start from the solution `below` it.

    A cluster of one row is a sign of heavy tails, where warm starts can end over 1% above `fit`.
    """
    counts = rows.to_host(below.counts)
    min_rows = max(_WARM_START_MIN_ROWS, _WARM_START_MIN_CLUSTER_ROWS * (len(counts) + 1))
    return count_weighted_rows(rows) >= min_rows and below.inertia > 0 and bool(counts.min() > 1)


def score_solution(rows: Rows, solution: Solution, sample: StratifiedSample) -> Scores:
    has_mass = rows.to_host(solution.mass) > 0
    if not 2 <= np.count_nonzero(has_mass) < count_weighted_rows(rows):
        return Scores()
    labels = rows.to_host(label_rows(rows, solution.centers))
    if not has_mass.all():  # a cluster may hold only rows of weight zero; move them elsewhere
        labels = renumbered(np.where(has_mass[labels], labels, has_mass.argmax()))
    whole = Partition(rows, labels)
    sampled = sample.select(whole)
    return Scores(silhouette(sampled), whole.davies_bouldin(), whole.calinski_harabasz())
