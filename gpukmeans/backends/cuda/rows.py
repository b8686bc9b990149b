"""The CUDA kernels, behind the protocol."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukmeans.backends.common.bounds import frame_of
from gpukmeans.backends.common.pairwise import OF_NO_POINTS
from gpukmeans.backends.cuda.assign import centers as preparation
from gpukmeans.backends.cuda.assign import footprint, quantize_float16, routing
from gpukmeans.backends.cuda.assign.anchors import Anchors, anchors_for
from gpukmeans.backends.cuda.assign.search import Search, search_along
from gpukmeans.backends.cuda.birch import leader_phase
from gpukmeans.backends.cuda.checks import self_check
from gpukmeans.backends.cuda.pairwise import distances
from gpukmeans.backends.cuda.pairwise import group_distances as pairs
from gpukmeans.backends.cuda.pairwise.distances import TILE
from gpukmeans.backends.cuda.runtime.launch import (
    NO_DOUBLES,
    DeviceProperties,
    current_properties,
    pieces,
)
from gpukmeans.backends.cuda.runtime.namespace import namespace
from gpukmeans.backends.cuda.runtime.source import (
    THREADS,
    VALUES_PER_SCAN,
    WARPS,
    Framing,
    Source,
    scan,
)
from gpukmeans.backends.cuda.seeding import d2_sampling, farthest, gains, seed_selection
from gpukmeans.backends.cuda.update import incremental_sums
from gpukmeans.backends.cuda.update import means as updates
from gpukmeans.backends.cuda.update import sums as ledger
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
from gpukmeans.backends.resident import ResidentAssignmentBase, ResidentRowsBase
from gpukmeans.utils.caching import cached_property

MOST_ROWS = 2**31 - 1  # each can make two moves, which are numbered in 32 bits
_SAMPLE_ROWS = 128


class CudaRows(ResidentRowsBase):
    """CuPy arrays on the current GPU. No method waits for it unless it returns a host value."""

    is_asynchronous = True
    _codes: quantize_float16.RowHalves | None = None

    @cached_property
    def xp(self) -> Any:  # type: ignore[override]
        return namespace()

    @cached_property
    def card(self) -> DeviceProperties:
        return current_properties()

    @property
    def device(self) -> str:  # type: ignore[override]
        return f"cuda:{self.values.device.id}"

    def to_host(self, array: Array) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else np.asarray(array.get())

    def to_host_later(self, array: Array) -> Callable[[], np.ndarray]:
        import cupy

        memory, done = cupy.cuda.alloc_pinned_memory(array.nbytes), cupy.cuda.Event(False, True)
        copy = np.frombuffer(memory, array.dtype, array.size).reshape(array.shape)
        array.get(out=copy, blocking=False)
        done.record()

        def arrived() -> np.ndarray:
            done.synchronize()
            return copy

        # Were the copy dropped unread, its buffer could be reused before the GPU had written it.
        weakref.finalize(arrived, lambda _: done.synchronize(), copy)
        return arrived

    def dense(self, *arrays: Array) -> list[Array]:
        """Arrays as kernels need them."""
        return [None if array is None else self.xp.ascontiguousarray(array) for array in arrays]

    @cached_property
    def source(self) -> Source:
        if (count := len(self.values)) > MOST_ROWS:
            raise ValueError(f"X has {count:,} rows; one GPU holds {MOST_ROWS:,} at most")
        values, lengths, weights = self.dense(self.values, self.lengths, self.weights)
        weights = NO_DOUBLES if weights is None else weights
        return Source(values, lengths, weights, *self.shape, self.tables)

    @cached_property
    def sample(self) -> tuple[Array, np.ndarray]:
        """Some points of all the tables, on the GPU and on the host."""
        step = pieces(len(self.values), _SAMPLE_ROWS)
        points = CudaRows(self.dense(self.values[::step])[0], None, self.setting).points()
        return points, self.to_host(points)

    @cached_property
    def framing(self) -> Framing:
        cosine = self.setting.cosine
        return Framing.of(
            frame_of(self.sample[1], cosine), self.float32_centers and not cosine, self.xp
        )

    @cached_property
    def _anchors(self) -> Anchors:
        return anchors_for(self)

    def codes(self, stride: int, anchored: bool) -> quantize_float16.RowHalves:
        """The rows in float16."""
        anchors = self._anchors if anchored else Anchors.single(self.framing)
        held = self._codes and (self._codes.stride, self._codes.anchors.number)
        if self._codes is None or held != (stride, anchors.number):
            self._codes = None  # so that the pool can reuse its memory
            self._codes = quantize_float16.room_for_rows(self.source, anchors, stride, self.xp)
            quantize_float16.encoding(self.source, self.framing, self._codes)()
        return self._codes

    def search(self, problems: int, k: int, repeated: bool, anchored: bool = True) -> Search:
        """`anchored` allows anchors, which are chosen for the rows as they are now."""
        route = routing.choose(self.card, *self.shape, k, problems, repeated)
        route = route._replace(anchored=route.anchored and anchored)
        if route.tiling:
            held = self._codes
            if held and held.anchors.number > 1:  # rather than encode the rows again
                route = route._replace(anchored=True)
            job = footprint.Size(self.tables, *self.shape, problems, k)
            reusable = held.codes.nbytes if held else 0
            route = footprint.affordable(route, job, self.setting.memory_limit, reusable)
        self_check.verify(self, route, repeated)
        return search_along(route, self, problems, k, repeated)

    def magnitudes(self) -> tuple[float, float]:
        found, size = self.xp.zeros(2, dtype=self.xp.uint64), self.values.size
        scan[1, pieces(size, VALUES_PER_SCAN)](*self.dense(self.values), size, found)
        bits = self.to_host(found)
        smallest, largest = (-bits).view(np.float64)[0], bits.view(np.float64)[1]
        return float(smallest or np.inf), float(largest)

    def nearest(self, centers: Array, excluded: Array | None = None) -> Array:
        xp, (problems, k, _) = self.xp, centers.shape
        if k == 1 or self.shape[0] == 0:
            return xp.zeros((problems, self.shape[0]), dtype=xp.int32)
        search = self.search(problems, k, repeated=False)
        search.relabel(*self.dense(centers, xp.ones(problems, dtype=xp.bool), excluded))
        return search.labels

    def own_distances(self, centers: Array, labels: Array) -> Array:
        centers, labels = self.dense(centers, labels)
        out = self.xp.empty(labels.shape, dtype=self.xp.float64)
        distances.own_distances[len(labels), pieces(self.shape[0], THREADS)](
            self.source, centers, centers.shape[1], labels, out
        )
        return out

    def distances(self, centers: Array) -> Array:
        count, m = self.shape[0], len(centers)
        out = self.xp.empty((count, m), dtype=self.xp.float64)
        distances.all_distances[1, pieces(count, TILE) * pieces(m, TILE)](
            self.source, *self.dense(centers), m, out
        )
        return out

    def gains(self, candidates: Array, distances: Array, constants: Array) -> Array:
        candidates, distances, constants = self.dense(candidates, distances, constants)
        xp, count, (problems, m, width) = self.xp, self.shape[0], candidates.shape
        found = xp.zeros((problems, m), dtype=xp.float64)
        contest = gains.Contest(candidates, m, distances, constants, found)
        work = problems * pieces(m, TILE), pieces(count, TILE)
        if routing.screens_gains(self.card, problems * count, width, m):
            singles = preparation.room_for_singles(xp, problems, m, width)
            everyone = xp.ones(problems, dtype=xp.bool)
            preparation.preparing(candidates, everyone, self.framing, singles)()
            gains.add_screened_gains[work](self.source, self.framing, singles, contest)
        else:
            gains.add_gains[work](self.source, contest)
        return found

    def update_min_distances(self, distances: Array | None, centers: Array) -> Array:
        count, (problems, m, width) = self.shape[0], centers.shape
        if distances is None or not routing.lowers_exactly(self.card, problems * count, width, m):
            return super().update_min_distances(distances, centers)
        centers, distances = self.dense(centers, distances)
        gains.lower_distances[problems, pieces(count, TILE)](self.source, centers, m, distances)
        return distances

    def draw(self, distances: Array, shares: Array) -> Draws:
        return d2_sampling.draw(self, *self.dense(distances, shares))

    def farthest_steps(self, distances: Array, count: int) -> tuple[Array, Array, Array]:
        return farthest.farthest_steps(self, self.dense(distances)[0], count)

    def select_seeds(self, candidates: SeedCandidates, seeds: Seeds) -> Array:
        return seed_selection.select_seeds(self, candidates, seeds)

    def grid(self, constants: list[float]) -> ledger.Grid:
        return ledger.Grid(self.xp.asarray(np.array(constants)), len(constants))

    @cached_property
    def grids(self) -> tuple[ledger.Grid, ledger.Grid]:
        """Those of the sums and of the weights, sent together."""
        of_sums, of_mass = self.profile.sum_grid(), self.profile.mass_grid()
        both, cut = self.grid(of_sums + of_mass).constants, len(of_sums)
        return ledger.Grid(both[:cut], cut), ledger.Grid(both[cut:], len(of_mass))

    def segment_sum(self, labels: Array, terms: Array, k: int, term_grid: list[float]) -> Array:
        xp, (problems, count), limbs = self.xp, labels.shape, len(term_grid)
        replicas = ledger.replicas_for(problems * k * limbs, count)
        out = xp.zeros((problems, replicas, k, limbs), dtype=xp.float64)
        ledger.segment_sum[problems, pieces(count, THREADS)](
            self.source, *self.dense(labels, terms), self.grid(term_grid), k, replicas, out
        )
        return xp.sum(out, axis=1)

    def totals(self, labels: Array, k: int) -> Totals:
        return incremental_sums.IncrementalTotals(self, self.dense(labels)[0], k).updated()

    def means(self, totals: Totals, centers: Array, stale: Array) -> Array:
        out = self.xp.empty(centers.shape, dtype=self.xp.float64)
        shape = updates.MeansShape(
            stale.size,
            self.shape[1],
            totals.sums.shape[2],
            totals.flow.shape[3],
            self.setting.cosine,
            self.float32_centers,
        )
        updates.means[1, pieces(stale.size, WARPS)](
            Totals(*self.dense(*totals)), *self.dense(centers, stale), shape, out
        )
        return out

    def churn(self, totals: Totals, tol: float) -> Churn:
        xp, (problems, k, _, limbs) = self.xp, totals.flow.shape
        out = Churn(
            xp.empty((problems, k), dtype=xp.bool),
            xp.empty(problems, dtype=xp.bool),
            xp.empty((problems, 2), dtype=xp.float64),
        )
        updates.measure_churn[problems, 1](*self.dense(totals.flow), k, limbs, float(tol), out)
        return out

    def leader_phase(self, before: Subclusters, limits: BirchLimits) -> tuple[Subclusters, Array]:
        self_check.verify_leader_phase(self)
        return leader_phase.leader_phase(self, before, limits)

    def group_distances(self, groups: RowGroups, wanted: Array, reduction: int) -> Array:
        points, weights, edges, wanted = self.dense(
            groups.points, groups.rows.weights, self.xp.asarray(groups.edges), wanted
        )
        weights = NO_DOUBLES if weights is None else weights
        out = self.xp.full(wanted.shape, OF_NO_POINTS[reduction], dtype=self.xp.float64)
        pairs.reduce_groups[1, pieces(len(wanted), TILE) * wanted.shape[1]](
            self.source, points, weights, edges, wanted.shape[1], wanted, reduction, out
        )
        return out

    def new_averages(self, centers: Array, mass: float) -> CudaAverages:
        return CudaAverages(self, self.dense(centers)[0], mass)

    def new_assignment(self, problems: int, k: int, once: bool = False) -> "CudaAssignment":
        return CudaAssignment(self, problems, k, repeated=not once)

    def bounded_assignment(self, problems: int, k: int) -> "CudaAssignment":
        return self.new_assignment(problems, k)


class CudaAssignment(ResidentAssignmentBase):
    rows: CudaRows

    def __init__(self, rows: CudaRows, problems: int, k: int, repeated: bool) -> None:
        self.rows = rows
        self.search = rows.search(problems, k, repeated)
        self.labels = self.search.labels
        self._totals = incremental_sums.IncrementalTotals(rows, self.labels, k)

    def assign(self, centers: Array, active: Array) -> Totals:
        self.search.relabel(*self.rows.dense(centers, active))
        return self._totals.updated()
