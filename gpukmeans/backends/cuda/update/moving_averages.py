"""`protocol.MovingAverages` on the GPU. `common/moving_averages.py` defines the arithmetic.

A mini-batch step is short, so its launches are bound once and the host never waits for them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpukmeans.backends.common import batches
from gpukmeans.backends.common.batches import Batch, row_in_block
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.common.moving_averages import ArrayAverages, split_statistics_of
from gpukmeans.backends.cuda.assign.planning import new_search
from gpukmeans.backends.cuda.assign.state import Queue
from gpukmeans.backends.cuda.base import CudaRowsBase
from gpukmeans.backends.cuda.pairwise.distances import own_distances
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import NULL_INT32, THREADS, WARPS, Launch, kernel
from gpukmeans.backends.cuda.runtime.namespace import convert
from gpukmeans.backends.cuda.runtime.pointers import Pointer, shifted
from gpukmeans.backends.cuda.runtime.source import Framing, Source
from gpukmeans.backends.cuda.runtime.threads import WARP, lane, my_tasks, my_warp, thread
from gpukmeans.backends.cuda.update import sides
from gpukmeans.backends.cuda.update.incremental_sums import Relabelling, bind_moves
from gpukmeans.backends.cuda.update.sides import Planes, set_plane, set_poles
from gpukmeans.backends.cuda.update.sums import Deltas, new_deltas, take_mass, take_sum
from gpukmeans.backends.datatypes import Array, SplitStatistics, Totals

for _rule in batches.SCALAR_RULES:
    helper(_rule)


class AverageArrays(NamedTuple):
    sums: Pointer  # (k, 2, d)
    mass: Pointer  # (2, k)
    centers: Pointer  # (k, d)
    as_rows: Source  # the centres as rows, to search for each one's nearest other centre
    planes: Planes
    framing: Framing
    float32_centers: bool


@kernel(THREADS)
def list_batch(slot: int, period: int, salt: int, count: int, batch: Queue) -> None:
    for task in my_tasks(ceil_div(count, THREADS)):
        block = task * THREADS + thread()
        if block < count:
            batch.rows[block] = row_in_block(block, slot, period, salt)
        if block == 0:
            batch.sizes[0] = count


@helper
def _length_of_mean(lengths: Pointer, own: Pointer, width: int, mass: float) -> float:
    """What the cosine metric divides by, and otherwise 1."""
    if lengths is None:
        return 1.0
    total = 0.0
    for start in range(0, width, WARP):
        column = min(start + lane(), width - 1)
        mean = (own[column] + own[width + column]) / mass
        total = ptx.sum_in_order(total, mean * mean, width - start)
    return math.sqrt(total)


@helper
def _divided(lengths: Pointer, value: float, length: float) -> float:
    if lengths is None:
        return value
    return value / length if length > 0 else value


@helper
def _measure(lengths: Pointer, cluster: int, center: Pointer, width: int) -> None:
    if lengths is None:
        return
    total = 0.0
    for start in range(0, width, WARP):
        value = center[min(start + lane(), width - 1)]
        total = ptx.sum_in_order(total, value * value, width - start)
    lengths[cluster] = math.sqrt(total)


@helper
def _place(state: AverageArrays, cluster: int, lower_mass: float, upper_mass: float) -> None:
    """Store a cluster's masses, and derive its centre and poles from its sums. A warp does this."""
    width, lengths, mass = state.as_rows.width, state.as_rows.lengths, lower_mass + upper_mass
    own, center = shifted(state.sums, 2 * cluster * width), shifted(state.centers, cluster * width)
    ptx.warp_barrier()
    state.mass[cluster], state.mass[state.planes.k + cluster] = lower_mass, upper_mass
    length, terms = _length_of_mean(lengths, own, width, mass), (0.0, 0.0, 0.0, 0.0)
    for column in range(lane(), width, WARP):
        lower, upper = own[column], own[width + column]
        mean = _divided(lengths, (lower + upper) / mass, length) if length > 0 else center[column]
        axis = _divided(lengths, upper / upper_mass - lower / lower_mass, length)
        mean = np.float64(np.float32(mean)) if state.float32_centers else mean
        center[column] = state.as_rows.values[cluster * width + column] = mean
        poles = mean - axis, mean + axis
        terms = set_poles(state.planes, state.framing, width, cluster, column, poles, terms)
    set_plane(state.planes, cluster, terms)
    ptx.warp_barrier()
    _measure(lengths, cluster, center, width)


@kernel(THREADS, blocks_per_sm=2)
def blend_batch(decay: float, slow_mass: float, state: AverageArrays, deltas: Deltas) -> None:
    """Each warp takes a cluster, and moves the totals of its halves out of the deltas."""
    k, width = state.planes.k, state.as_rows.width
    for task in my_tasks(ceil_div(k, WARPS)):
        cluster = task * WARPS + my_warp()
        if cluster >= k:
            break
        lower_mass, upper_mass = state.mass[cluster], state.mass[k + cluster]
        kept = ptx.fmax(slow_mass / (slow_mass + (lower_mass + upper_mass)), decay)
        lower_gain = take_mass(deltas, 2 * cluster)
        upper_gain = take_mass(deltas, 2 * cluster + 1)
        own = shifted(state.sums, 2 * cluster * width)
        for column in range(lane(), width, WARP):
            lower, upper = own[column], own[width + column]
            lower_sum = take_sum(deltas, 2 * cluster, column, width) if lower_gain else 0.0
            upper_sum = take_sum(deltas, 2 * cluster + 1, column, width) if upper_gain else 0.0
            own[column], own[width + column] = lower * kept + lower_sum, upper * kept + upper_sum
        _place(state, cluster, lower_mass * kept + lower_gain, upper_mass * kept + upper_gain)


@kernel(THREADS, blocks_per_sm=2)
def split_clusters(halves: Pointer, state: AverageArrays) -> None:
    """Each warp takes a cluster that an upper half replaces, and updates that half's giver too."""
    k, width = state.planes.k, state.as_rows.width
    for task in my_tasks(ceil_div(k, WARPS)):
        taker = task * WARPS + my_warp()
        if taker < k and halves[taker] >= 0 and halves[taker] & 1:
            giver = halves[taker] >> 1
            masses = state.mass[giver] * 0.5, state.mass[k + giver] * 0.5
            given = shifted(state.sums, 2 * giver * width)
            taken = shifted(state.sums, 2 * taker * width)
            for column in range(lane(), width, WARP):
                lower, upper = given[column] * 0.5, given[width + column] * 0.5
                given[column] = given[width + column] = lower
                taken[column] = taken[width + column] = upper
            for half in range(2):
                mass = masses[1] if half else masses[0]
                _place(state, taker if half else giver, mass, mass)


class CudaAverages:
    def __init__(self, rows: CudaRowsBase, centers: Array, mass: float) -> None:
        xp, (k, _), start = rows.xp, centers.shape, ArrayAverages(rows, centers, mass)
        self._rows, self.centers = rows, xp.asarray(centers, copy=True)
        self._as_rows = rows.like(xp.astype(centers, rows.centers_dtype), None)
        self._as_rows.framing = rows.framing
        self._report = xp.full((len(SplitStatistics._fields), k), mass, dtype=xp.float64)
        planes = sides.planes_between(start.poles, xp)
        arrays = start.sums, self._report[:2], self.centers, self._as_rows.source
        self._state = AverageArrays(*arrays, planes, rows.framing, rows.float32_centers)
        self._all_active, work = xp.ones(1, dtype=xp.bool), (1, ceil_div(k, WARPS))
        self._deltas = new_deltas(rows, 1, 2 * k, replicas=1)
        self._blend = blend_batch.bind(work, 0.0, 0.0, self._state, self._deltas)
        self._split = split_clusters.bind(work, np.dtype(np.int64), self._state)
        self._period = 0
        self._statistics: list[Launch] = []

    def _bind_step(self, period: int) -> None:
        rows, xp, state = self._rows, self._rows.xp, self._state
        self._period, most = period, ceil_div(rows.shape[0], period)
        batch = Queue(xp.empty(most, dtype=xp.uint32), xp.empty(1, dtype=xp.uint32))
        search = new_search(rows, 1, state.planes.k, repeated=False)
        halves = xp.empty(most, dtype=xp.int32)
        self._list = list_batch.bind((1, ceil_div(most, THREADS)), 0, 0, 0, 0, batch)
        halving = rows.source, rows.framing, state.planes, batch, search.labels, halves
        self._step = [
            *search.launches(self.centers[None], self._all_active, None, batch),
            sides.find_halves.bind((1, ceil_div(most * sides.LANES, THREADS)), *halving),
            *bind_moves(rows, Relabelling(NULL_INT32, halves, most, batch), 1, self._deltas),
        ]

    def totals(self, batch: Batch) -> Totals:
        """The totals stay in the deltas, where only `blend` can read them."""
        if batch.period != self._period:
            self._bind_step(batch.period)
        self._list(*batch, len(batch.blocks(0, self._rows.shape[0])))
        for launch in self._step:
            launch()
        return Totals(self._deltas.changes, None, None)

    def blend(self, totals: Totals, decay: float, slow_mass: float) -> None:
        self._blend(float(decay), float(slow_mass))

    def _bind_statistics(self) -> None:
        as_rows, report, k = self._as_rows, self._report, self._state.planes.k
        own, work = as_rows.xp.arange(k, dtype=np.int32), (1, ceil_div(k, THREADS))
        search = new_search(as_rows, 1, k, repeated=False, anchored=False)
        upper_poles = self._state.planes.poles[1]
        self._statistics = [
            *search.bind_encoding(),
            *search.launches(self.centers[None], self._all_active, own),
            own_distances.bind(work, as_rows.source, upper_poles, k, own, report[2]),
            convert.bind(work, search.labels, k, report[3]),
            own_distances.bind(work, as_rows.source, self.centers, k, search.labels, report[4]),
        ]

    def split_statistics(self) -> Callable[[], SplitStatistics]:
        if not self._statistics:
            self._bind_statistics()
        for launch in self._statistics:
            launch()
        return split_statistics_of(self._rows, self._report)

    def relocate(self, halves: np.ndarray) -> None:
        self._split(self._rows.xp.asarray(halves))
