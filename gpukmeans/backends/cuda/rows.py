"""The CUDA kernels, behind the protocol."""

from functools import cached_property
from typing import Any

import numpy as np

from gpukmeans.backends.admission import Candidates, Seeds
from gpukmeans.backends.bounds import frame_of
from gpukmeans.backends.cuda import (
    admission,
    distances,
    gains,
    halves,
    leaders,
    lottery,
    pairs,
    routing,
    selfcheck,
    sums,
    updates,
)
from gpukmeans.backends.cuda import centers as preparation
from gpukmeans.backends.cuda.distances import TILE
from gpukmeans.backends.cuda.launch import NO_DOUBLES, NO_IDS, Card, current_card, pieces
from gpukmeans.backends.cuda.memory import free_bytes
from gpukmeans.backends.cuda.namespace import namespace
from gpukmeans.backends.cuda.routing import Route, Screen
from gpukmeans.backends.cuda.search import BYTES_PER_ROW, Search
from gpukmeans.backends.cuda.source import (
    THREADS,
    VALUES_PER_SCAN,
    WARPS,
    Framing,
    Source,
    scan,
)
from gpukmeans.backends.leaders import Leaders, Limits
from gpukmeans.backends.pairs import OF_NO_POINTS, Groups
from gpukmeans.backends.protocol import Array, Churn, Draws, Totals
from gpukmeans.backends.resident import Resident, ResidentAssignment

MOST_ROWS = 2**32 - 1  # queues number the rows in 32 bits
_FRAME_ROWS = 64
_SPARE_BYTES_PER_ROW = 24  # for the distances that seeding and the inertia need later
_SMALL_CODES = 1 << 26  # bytes that are not worth asking the driver about


class CudaRows(Resident):
    """CuPy arrays on the current GPU. No method waits for it unless it returns a host value."""

    _codes: halves.Halves | None = None

    @cached_property
    def xp(self) -> Any:  # type: ignore[override]
        return namespace()

    @cached_property
    def card(self) -> Card:
        return current_card()

    @property
    def device(self) -> str:  # type: ignore[override]
        return f"cuda:{self.values.device.id}"

    def to_host(self, array: Array) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else np.asarray(array.get())

    def dense(self, *arrays: Array) -> list[Array]:
        """Arrays as kernels need them."""
        return [None if array is None else self.xp.ascontiguousarray(array) for array in arrays]

    @cached_property
    def source(self) -> Source:
        if self.shape[0] > MOST_ROWS:
            raise ValueError(f"X has {self.shape[0]:,} rows; one GPU holds {MOST_ROWS:,} at most")
        values, lengths, weights = self.dense(self.values, self.lengths, self.weights)
        weights = NO_DOUBLES if weights is None else weights
        return Source(values, lengths, weights, *self.shape, self.tables)

    @cached_property
    def framing(self) -> Framing:
        xp, cosine = self.xp, self.setting.cosine
        count = len(self.values)
        ids = xp.arange(0, count, max(1, count // _FRAME_ROWS))
        sample = CudaRows(xp.take(self.values, ids, axis=0), None, self.setting)
        frame = frame_of(self.to_host(sample.points()), cosine)
        return Framing.of(frame, self.narrow and not cosine, xp)

    def codes(self, stride: int) -> halves.Halves:
        """The rows in float16."""
        if self._codes is None or self._codes.stride != stride:
            xp, count = self.xp, len(self.values)
            self._codes = None  # so that the pool can reuse its memory
            codes = halves.Halves(
                xp.empty((count, stride), dtype=xp.float16),
                xp.empty((count, halves.ROW_FACTS), dtype=xp.float32),
                self.shape[0],
                stride,
                halves.tensor_error(stride),
                NO_IDS,
                self.tables,
            )
            halves.encode_rows[1, pieces(count, halves.ROWS_PER_ENCODING)](
                self.source, self.framing, codes
            )
            self._codes = codes
        return self._codes

    def _has_room_for_codes(self, stride: int, problems: int) -> bool:
        if self._codes is not None and self._codes.stride == stride:
            return True
        state = (BYTES_PER_ROW + _SPARE_BYTES_PER_ROW) * problems
        needed = len(self.values) * (2 * stride + 4 * halves.ROW_FACTS) + self.shape[0] * state
        limit = self.setting.memory_limit
        if limit is not None and needed > limit:
            return False
        return needed <= _SMALL_CODES or needed <= free_bytes()

    def search(self, problems: int, k: int, repeated: bool) -> Search:
        count, width = self.shape
        route = routing.choose(self.card, count, width, k, problems, repeated)
        if route.tiling and not self._has_room_for_codes(route.stride(width), problems):
            route = Route(Screen.TILES)
        selfcheck.verify(self, route)
        return Search(self, problems, k, route, repeated)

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
            preparation.prepare(candidates, xp.ones(problems, dtype=xp.bool), self.framing, singles)
            gains.add_screened_gains[work](self.source, self.framing, singles, contest)
        else:
            gains.add_gains[work](self.source, contest)
        return found

    def lowered(self, distances: Array | None, centers: Array) -> Array:
        count, (problems, m, width) = self.shape[0], centers.shape
        if distances is None or not routing.lowers_exactly(self.card, problems * count, width, m):
            return super().lowered(distances, centers)
        centers, distances = self.dense(centers, distances)
        gains.lower_distances[problems, pieces(count, TILE)](self.source, centers, m, distances)
        return distances

    def draw(self, distances: Array, shares: Array) -> Draws:
        return lottery.draw(self, *self.dense(distances, shares))

    def admit(self, candidates: Candidates, seeds: Seeds) -> Array:
        return admission.admit(self, candidates, seeds)

    def grid(self, constants: list[float]) -> sums.Grid:
        return sums.Grid(self.xp.asarray(np.array(constants)), len(constants))

    def tally(self, labels: Array, terms: Array, k: int, term_grid: list[float]) -> Array:
        xp, (problems, count), limbs = self.xp, labels.shape, len(term_grid)
        replicas = sums.replicas_for(problems * k * limbs, count)
        out = xp.zeros((problems, replicas, k, limbs), dtype=xp.float64)
        sums.tally[problems, pieces(count, THREADS)](
            self.source, *self.dense(labels, terms), self.grid(term_grid), k, replicas, out
        )
        return xp.sum(out, axis=1)

    def totals(self, labels: Array, k: int) -> Totals:
        return RunningTotals(self, len(labels), k).moved_to(*self.dense(labels))

    def means(self, totals: Totals, centers: Array, stale: Array) -> Array:
        out = self.xp.empty(centers.shape, dtype=self.xp.float64)
        shape = updates.MeansShape(
            stale.size,
            self.shape[1],
            totals.sums.shape[2],
            totals.flow.shape[3],
            self.setting.cosine,
            self.narrow,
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

    def lead(self, before: Leaders, limits: Limits) -> tuple[Leaders, Array]:
        return leaders.lead(self, before, limits)

    def group_distances(self, groups: Groups, wanted: Array, reduction: int) -> Array:
        points, weights, edges, wanted = self.dense(
            groups.points, groups.rows.weights, self.xp.asarray(groups.edges), wanted
        )
        weights = NO_DOUBLES if weights is None else weights
        out = self.xp.full(wanted.shape, OF_NO_POINTS[reduction], dtype=self.xp.float64)
        pairs.reduce_groups[1, pieces(len(wanted), TILE) * wanted.shape[1]](
            self.source, points, weights, edges, wanted.shape[1], wanted, reduction, out
        )
        return out

    def tracker(self, problems: int, k: int) -> "CudaAssignment":
        return CudaAssignment(self, problems, k)


class RunningTotals:
    """Totals that follow the labels by moving only the rows whose label has changed."""

    def __init__(self, rows: CudaRows, problems: int, k: int) -> None:
        xp, (count, width) = rows.xp, rows.shape
        sum_grid, mass_grid = (
            rows.grid(rows.profile.sum_grid()),
            rows.grid(rows.profile.mass_grid()),
        )
        entries = sum_grid.limbs * width + 2 * mass_grid.limbs + 1
        replicas = sums.replicas_for(problems * k * entries, count)
        changes = xp.zeros((problems, replicas, k, entries), dtype=xp.float64)
        self._source = rows.source
        self._ledger = sums.Ledger(changes, replicas, k, entries, sum_grid, mass_grid)
        self._labels = xp.full((problems, count), -1, dtype=xp.int32)
        self._totals = Totals(
            xp.zeros((problems, k, sum_grid.limbs, width), dtype=xp.float64),
            xp.zeros((problems, k, 3, mass_grid.limbs), dtype=xp.float64),
            xp.zeros((problems, k), dtype=xp.int64),
        )

    def moved_to(self, labels: Array) -> Totals:
        (problems, count), ledger = labels.shape, self._ledger
        sums.move_rows[problems, pieces(count, THREADS)](self._source, self._labels, labels, ledger)
        sums.book_changes[problems, pieces(ledger.k * ledger.entries, THREADS)](
            ledger, self._totals
        )
        return self._totals


class CudaAssignment(ResidentAssignment):
    rows: CudaRows

    def __init__(self, rows: CudaRows, problems: int, k: int) -> None:
        self.rows = rows
        self.search = rows.search(problems, k, repeated=True)
        self.owners = self.search.labels
        self._totals = RunningTotals(rows, problems, k)

    def assign(self, centers: Array, active: Array) -> Totals:
        self.search.relabel(*self.rows.dense(centers, active))
        return self._totals.moved_to(self.owners)
