"""A fit for each of some rising values of k, and its scores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.kmeans import Plan, cluster
from gpukmeans.algorithms.lloyd import Solution
from gpukmeans.algorithms.sampling import resident
from gpukmeans.algorithms.seeding.methods import greedy_d2
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import Rows
from gpukmeans.memory.stages import Needs, Stage
from gpukmeans.metrics.labels import renumbered
from gpukmeans.metrics.pairwise import silhouette
from gpukmeans.metrics.partition import Partition, weighted_count
from gpukmeans.metrics.stratified import StratifiedSample
from gpukmeans.metrics.warm_starts import ADDITIONS, with_one_less, with_one_more
from gpukmeans.prediction.predict import Centers, nearest_labels

# A table is small up to here. On a larger one `fit` searches a summary, and is the faster.
_SMALL_ROWS, _SMALL_VALUES = 12_000, 1 << 20
# With fewer rows, in all or to a cluster, warm starts alone can end over 1% above `fit`.
_LEAST_ROWS, _LEAST_ROWS_PER_CLUSTER = 1000, 16


class Scores(NamedTuple):
    silhouette: float = math.nan
    davies_bouldin: float = math.nan
    calinski_harabasz: float = math.nan


class Sweep:
    """`add` gives each k a solution, and `finish` improves them from their neighbours."""

    def __init__(self, rows: Rows, plan: Plan, seed: int) -> None:
        self._warm_starts = _allows_warm_starts(rows.shape, plan)
        self._rows = resident(rows) if self._warm_starts else rows
        self._plan, self._seed = plan, seed
        self._found: dict[int, Solution] = {}  # without their labels
        self._unconverged: set[int] = set()

    def add(self, k: int, is_last: bool) -> None:
        rows, below = self._rows, self._found.get(k - 1)
        if self._warm_starts and not is_last and below and _suits_warm_start(rows, below):
            rng = np.random.default_rng([self._seed, k])
            self._keep(k, with_one_more(resident(rows), below, rng))
            self._unconverged.add(k)
        else:
            self._fit(k, self._plan)

    def finish(self) -> Iterator[Solution]:
        """The solutions in rising k. Their inertia never rises."""
        for k, own in reversed(self._found.items()) if self._warm_starts else ():
            above = self._found.get(k + 1)
            if k > 1 and above and above.inertia:
                merged = with_one_less(resident(self._rows), above, own)
                if k in self._unconverged or merged.inertia < own.inertia:
                    self._keep(k, merged)
            elif k in self._unconverged:
                self._fit(k, self._plan)
        below = None
        for k, own in self._found.items():
            if below and own.inertia > below.inertia:
                # More centres beside those of the last k cannot cost more than they did.
                seeding = partial(greedy_d2, start=below.centers)
                self._fit(k, replace(self._plan, seeding=seeding, annealing_start=None))
            below = self._found[k]
            yield below

    def _fit(self, k: int, plan: Plan) -> None:
        self._keep(k, cluster(self._rows, k, plan, np.random.default_rng(self._seed)))

    def _keep(self, k: int, solution: Solution) -> None:
        self._found[k] = replace(solution, labels=None)


def sweep_needs(shape: tuple[int, int], ks: Sequence[int], plan: Plan) -> Needs:
    """Those of each k's fit, beside the centres that are kept for all of them."""
    stages = [stage for k in ks for stage in plan.needs(shape, k)]
    if _allows_warm_starts(shape, plan):
        stages.append(Stage(clusters=ks[-1], trials=ADDITIONS, gathers=True))
    return tuple(stage._replace(centers=stage.centers + sum(ks)) for stage in stages)


def _allows_warm_starts(shape: tuple[int, int], plan: Plan) -> bool:
    count, width = shape
    return plan.refine is None and count <= min(_SMALL_ROWS, _SMALL_VALUES // width)


def _suits_warm_start(rows: Rows, below: Solution) -> bool:
    """A cluster of one row is a sign of heavy tails, where only `fit`'s search comes within 1%."""
    counts = rows.to_host(below.counts)
    least = max(_LEAST_ROWS, _LEAST_ROWS_PER_CLUSTER * (len(counts) + 1))
    return weighted_count(rows) >= least and below.inertia > 0 and bool(counts.min() > 1)


def labels_of(rows: Rows, solution: Solution) -> Array:
    return rows.map_rows(partial(nearest_labels, centers=Centers(rows.to_host(solution.centers))))


def scores_of(rows: Rows, solution: Solution, sample: StratifiedSample) -> Scores:
    live = rows.to_host(solution.mass) > 0
    if not 2 <= np.count_nonzero(live) < weighted_count(rows):
        return Scores()
    labels = rows.to_host(labels_of(rows, solution))
    if not live.all():  # rows of weight zero may be all that a cluster has
        labels = renumbered(np.where(live[labels], labels, live.argmax()))
    whole = Partition(rows, labels)
    return Scores(silhouette(sample.of(whole)), whole.davies_bouldin(), whole.calinski_harabasz())
