"""The CUDA backend's entry point: `protocol.ResidentRows`, with each method launching kernels."""

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.pairwise import OF_NO_POINTS
from gpukmeans.backends.cuda.assign import routing
from gpukmeans.backends.cuda.assign.centers import allocate_float32_centers, bind_preparation
from gpukmeans.backends.cuda.assign.planning import new_search
from gpukmeans.backends.cuda.base import CudaRowsBase
from gpukmeans.backends.cuda.birch import leader_phase
from gpukmeans.backends.cuda.checks import self_check
from gpukmeans.backends.cuda.pairwise import distances, group_distances
from gpukmeans.backends.cuda.pairwise.distances import TILE
from gpukmeans.backends.cuda.runtime.launch import NULL_FLOAT64, THREADS, WARPS
from gpukmeans.backends.cuda.runtime.source import VALUES_PER_SCAN, scan
from gpukmeans.backends.cuda.seeding import d2_sampling, farthest, gains, seed_selection
from gpukmeans.backends.cuda.update import incremental_sums, means, sums
from gpukmeans.backends.cuda.update.moving_averages import CudaAverages
from gpukmeans.backends.datatypes import (
    Array,
    BirchLimits,
    Churn,
    Draws,
    SeedCandidates,
    Seeds,
    Subclusters,
    Totals,
)
from gpukmeans.backends.protocol import RowGroups
from gpukmeans.backends.resident import ResidentAssignmentBase


class CudaRows(CudaRowsBase):
    """CuPy arrays on the current GPU. No method waits for it unless it returns a host value."""

    def magnitudes(self) -> tuple[float, float]:
        found, size = self.xp.zeros(2, dtype=self.xp.uint64), self.values.size
        scan[1, ceil_div(size, VALUES_PER_SCAN)](*self.contiguous(self.values), size, found)
        bits = self.to_host(found)
        smallest, largest = (-bits).view(np.float64)[0], bits.view(np.float64)[1]
        return float(smallest or np.inf), float(largest)

    def nearest(self, centers: Array, excluded: Array | None = None) -> Array:
        xp, (problems, k, _) = self.xp, centers.shape
        if k == 1 or self.shape[0] == 0:
            return xp.zeros((problems, self.shape[0]), dtype=xp.int32)
        search = new_search(self, problems, k, repeated=False)
        search.relabel(*self.contiguous(centers, xp.ones(problems, dtype=xp.bool), excluded))
        return search.labels

    def own_distances(self, centers: Array, labels: Array) -> Array:
        centers, labels = self.contiguous(centers, labels)
        out = self.xp.empty(labels.shape, dtype=self.xp.float64)
        distances.own_distances[len(labels), ceil_div(self.shape[0], THREADS)](
            self.source, centers, centers.shape[1], labels, out
        )
        return out

    def distances(self, centers: Array) -> Array:
        count, m = self.shape[0], len(centers)
        out = self.xp.empty((count, m), dtype=self.xp.float64)
        distances.all_distances[1, ceil_div(count, TILE) * ceil_div(m, TILE)](
            self.source, *self.contiguous(centers), m, out
        )
        return out

    def gains(self, candidates: Array, distances: Array, constants: Array) -> Array:
        candidates, distances, constants = self.contiguous(candidates, distances, constants)
        xp, count, (problems, m, width) = self.xp, self.shape[0], candidates.shape
        found = xp.zeros((problems, m), dtype=xp.float64)
        arrays = gains.GainArrays(candidates, m, distances, constants, found)
        work = problems * ceil_div(m, TILE), ceil_div(count, TILE)
        if routing.screens_gains(self.properties, problems * count, width, m):
            centers32 = allocate_float32_centers(xp, problems, m, width)
            all_active = xp.ones(problems, dtype=xp.bool)
            bind_preparation(candidates, all_active, self.framing, centers32)()
            gains.add_screened_gains[work](self.source, self.framing, centers32, arrays)
        else:
            gains.add_gains[work](self.source, arrays)
        return found

    def update_min_distances(self, distances: Array | None, centers: Array) -> Array:
        count, (problems, m, width) = self.shape[0], centers.shape
        is_small = routing.lowers_exactly(self.properties, problems * count, width, m)
        if distances is None or not is_small:
            return super().update_min_distances(distances, centers)
        centers, distances = self.contiguous(centers, distances)
        gains.lower_distances[problems, ceil_div(count, TILE)](self.source, centers, m, distances)
        return distances

    def draw(self, distances: Array, shares: Array) -> Draws:
        return d2_sampling.draw(self, *self.contiguous(distances, shares))

    def farthest_steps(self, distances: Array, count: int) -> tuple[Array, Array, Array]:
        return farthest.farthest_steps(self, self.contiguous(distances)[0], count)

    def select_seeds(self, candidates: SeedCandidates, seeds: Seeds) -> Array:
        return seed_selection.select_seeds(self, candidates, seeds)

    def segment_sum(self, labels: Array, terms: Array, k: int, term_grid: list[float]) -> Array:
        xp, (problems, count), limbs = self.xp, labels.shape, len(term_grid)
        replicas = sums.replicas_for(problems * k * limbs, count)
        out = xp.zeros((problems, replicas, k, limbs), dtype=xp.float64)
        sums.segment_sum[problems, ceil_div(count, THREADS)](
            self.source, *self.contiguous(labels, terms), self.grid(term_grid), k, replicas, out
        )
        return xp.sum(out, axis=1)

    def totals(self, labels: Array, k: int) -> Totals:
        return incremental_sums.IncrementalTotals(self, self.contiguous(labels)[0], k).updated()

    def means(self, totals: Totals, centers: Array, stale: Array) -> Array:
        out = self.xp.empty(centers.shape, dtype=self.xp.float64)
        limbs = totals.sums.shape[2], totals.flow.shape[3]
        shape = means.MeansShape(
            stale.size, self.shape[1], *limbs, self.setting.cosine, self.float32_centers
        )
        means.compute_means[1, ceil_div(stale.size, WARPS)](
            Totals(*self.contiguous(*totals)), *self.contiguous(centers, stale), shape, out
        )
        return out

    def churn(self, totals: Totals, tol: float) -> Churn:
        xp, (problems, k, _, limbs) = self.xp, totals.flow.shape
        out = Churn(
            xp.empty((problems, k), dtype=xp.bool),
            xp.empty(problems, dtype=xp.bool),
            xp.empty((problems, 2), dtype=xp.float64),
        )
        means.measure_churn[problems, 1](*self.contiguous(totals.flow), k, limbs, float(tol), out)
        return out

    def leader_phase(self, before: Subclusters, limits: BirchLimits) -> tuple[Subclusters, Array]:
        self_check.verify_leader_phase(self)
        return leader_phase.leader_phase(self, before, limits)

    def group_distances(self, groups: RowGroups, wanted: Array, reduction: int) -> Array:
        points, weights, edges, wanted = self.contiguous(
            groups.points, groups.rows.weights, self.xp.asarray(groups.edges), wanted
        )
        weights = NULL_FLOAT64 if weights is None else weights
        out = self.xp.full(wanted.shape, OF_NO_POINTS[reduction], dtype=self.xp.float64)
        group_distances.reduce_groups[1, ceil_div(len(wanted), TILE) * wanted.shape[1]](
            self.source, points, weights, edges, wanted.shape[1], wanted, reduction, out
        )
        return out

    def new_averages(self, centers: Array, mass: float) -> CudaAverages:
        return CudaAverages(self, self.contiguous(centers)[0], mass)

    def new_assignment(self, problems: int, k: int, once: bool = False) -> "CudaAssignment":
        return CudaAssignment(self, problems, k, repeated=not once)

    def bounded_assignment(self, problems: int, k: int) -> "CudaAssignment":
        return self.new_assignment(problems, k)


class CudaAssignment(ResidentAssignmentBase):
    rows: CudaRows

    def __init__(self, rows: CudaRows, problems: int, k: int, repeated: bool) -> None:
        self.rows = rows
        self.search = new_search(rows, problems, k, repeated)
        self.labels = self.search.labels
        self._totals = incremental_sums.IncrementalTotals(rows, self.labels, k)

    def assign(self, centers: Array, active: Array) -> Totals:
        self.search.relabel(*self.rows.contiguous(centers, active))
        return self._totals.updated()
