"""Cut rows into parts, and choose what each part keeps between visits, within a number of bytes.

The budget is working memory: it covers neither the caller's data nor the arrays that are returned,
nor up to `UNCOUNTED_BYTES` of samples, which are small beside the loaded code.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

from gpukmeans.backends.common.exact import Span, grid
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.memory.stages import Needs, Stage
from gpukmeans.placement.devices import Cpu, Device


class Keep(IntEnum):
    """Each level keeps what the ones below it do. What is not kept is computed again."""

    NOTHING = 0
    LABELS = 1  # saves labelling the rows against the old centres too
    DISTANCES = 2  # saves three passes in each round of seeding
    ROWS = 3  # on the device, with their bounds: saves most of a pass


_KEPT_BYTES_PER_ROW = 0, 4, 20, 36  # for each level, without a copy of the row
_WORK_BYTES_PER_ROW = 56  # the most that an operation takes while it lasts
_WEIGHT_BYTES_PER_ROW = 8
_SHORTLIST_BYTES_PER_ROW = 360  # its list twice, its moves in their heaps, and its codes' padding
_PART_BYTES_PER_VALUE = 32  # a part that keeps its rows has sums and packed centres of its own
_SPARSE_WORK_BYTES_PER_ROW = 12, 56  # to label a row, and to sum it too
_SCRATCH_BYTES_PER_PART = 1 << 16

_LABEL_BYTES = 4  # of the result
_FLOAT_BYTES = 8

# For each of the d values of a centre, beside its exact sums; see tests/memory/test_memory_limit.py.
_CLUSTER_BYTES = 40  # the centre, its start, its next place, the search's copy, and its encodings
_AVERAGE_BYTES = 60  # the sums and poles of two halves, the centre, its start, and its encodings
_CELL_BYTES = 32
_SPARSE_SEARCH_BYTES = 128  # for all trials
_STREAMED_SUMS = 3  # those of the part at work, the total before it, and the total with it
_STREAMED_BATCH_SUMS = 2  # a batch's are added in place

# The scan that fixes the limbs of the sums comes after the budget, so it assumes this much:
_MAGNITUDE_BITS = 36  # from the smallest nonzero value to the largest
_WEIGHT_BITS = 64
_MOST_SUMMED_ROWS = 1 << 40  # a job with more is refused for its labels

# Samples and summaries cannot shrink with the budget, since that would change the result.
UNCOUNTED_BYTES = 1 << 26
_COUNTED_BEYOND = UNCOUNTED_BYTES // 4  # the rest is for those that do not grow with k × d

_SMALL_JOB_BYTES = 1 << 26  # asking what is free takes longer than many a smaller job
_FREE_SHARE = 0.75  # the rest is for compiling kernels, for threads' stacks and for the page cache

MOST_PART_ROWS = 1 << 30  # kernels number the rows of a piece in 32 bits
_LEAST_PART_ROWS = 256
_MOST_PARTS = 1 << 14
_PART_BYTES = 1 << 27  # a part stays in the page cache through the steps of one visit
_PART_ROWS_PER_CENTER = 64  # so that the work on the centres, which each part repeats, is minor
_WORK_SHARE = 4  # of the budget, one in this many bytes is for the part at work


class MemoryEstimate(NamedTuple):
    """What a job asks of one device's memory."""

    rows: int
    width: int
    itemsize: int
    k: int
    answer_bytes: int  # for each row of the part at work, beyond what a fit takes
    weighted: bool
    copied: bool = False  # the device cannot read the rows where they lie
    screen_bytes: int = 0  # for each row of a part that passes through the device
    holds_batch_sums: bool = True  # of all clusters at once, even if the rows are in one piece
    cosine: bool = False
    needs: Needs = ()  # beyond the centres and sums of k clusters

    def on(self, device: Device, *chunks: Any) -> "MemoryEstimate":
        copied = not all(map(device.reads_in_place, chunks))
        return self._replace(
            copied=copied,
            screen_bytes=device.screen_bytes(self.width),
            holds_batch_sums=not isinstance(device, Cpu),
        )

    @property
    def row_bytes(self) -> int:
        return self.width * self.itemsize

    @property
    def copy_bytes(self) -> int:
        return self.row_bytes * self.copied

    def standing_bytes(self, streamed: bool) -> int:
        sums = self._sum_bytes()
        stages = Stage(clusters=self.k), *self.needs
        largest = max(self._stage_bytes(stage, streamed, sums) for stage in stages)
        return largest + self.rows * self.weighted * _WEIGHT_BYTES_PER_ROW

    def _sum_bytes(self) -> int:
        """Of one exact sum."""
        precision = 24 if self.itemsize <= 4 and not self.cosine else 53
        bits = precision + _MAGNITUDE_BITS + _WEIGHT_BITS * self.weighted
        return _FLOAT_BYTES * len(grid(Span(0, bits), 2 * min(self.rows, _MOST_SUMMED_ROWS)))

    def _stage_bytes(self, stage: Stage, streamed: bool, sums: int) -> int:
        all_sums = sums * (_STREAMED_SUMS if streamed else 1)
        half_sums = 2 * sums * (_STREAMED_BATCH_SUMS if streamed else self.holds_batch_sums)
        half_sums = 2 * all_sums if stage.sums_halves else half_sums
        tables = stage.clusters * (_CLUSTER_BYTES + all_sums)
        tables += stage.averages * (_AVERAGE_BYTES + half_sums)
        vectors = stage.centers * _FLOAT_BYTES + stage.cells * (_CELL_BYTES + all_sums)
        vectors += stage.trials * stage.clusters * (_CLUSTER_BYTES + sums)
        samples = vectors * self.width + stage.sample * (self.row_bytes + _WORK_BYTES_PER_ROW)
        samples += stage.labels * self.rows * _LABEL_BYTES
        return tables * self.width + max(samples - _COUNTED_BEYOND, 0)

    @property
    def gathers(self) -> bool:
        """Whether a stage would put all rows in one piece, so that streaming saves nothing."""
        is_large = self.rows * self.row_bytes > _COUNTED_BEYOND
        return self.limits_sizes or (is_large and any(stage.gathers for stage in self.needs))

    @property
    def limits_sizes(self) -> bool:
        return any(stage.limits_sizes for stage in self.needs)

    @property
    def work_bytes(self) -> int:
        for_limits = _SHORTLIST_BYTES_PER_ROW + 4 * self.width  # with its codes for the screen
        return _WORK_BYTES_PER_ROW + self.answer_bytes + self.limits_sizes * for_limits

    @property
    def whole_bytes(self) -> int:
        """The least with which the rows can be worked on in one piece."""
        return self.standing_bytes(False) + self.rows * (self.copy_bytes + self.work_bytes)

    @property
    def is_small(self) -> bool:
        """On any device, with a copy of the rows, and caches as large as they are in float32."""
        per_row = self.row_bytes + 4 * self.width + self.work_bytes
        return self.standing_bytes(False) + self.rows * per_row <= _SMALL_JOB_BYTES

    @property
    def is_small_in_place(self) -> bool:
        """If the CPU reads the rows where they lie. A job without sums keeps no cache."""
        return not self.k and self.whole_bytes <= _SMALL_JOB_BYTES

    @property
    def passing_bytes(self) -> int:
        """For each row of the part at work. The next part is on its way meanwhile."""
        return self.work_bytes + self.screen_bytes + 2 * self.copy_bytes

    @property
    def least_part_rows(self) -> int:
        return min(self.rows, max(_LEAST_PART_ROWS, ceil_div(self.rows, _MOST_PARTS)))

    @property
    def least_bytes(self) -> int:
        streamed = self.standing_bytes(True) + self.least_part_rows * self.passing_bytes
        return self.whole_bytes if self.gathers else min(streamed, self.whole_bytes)


class SparseMemoryEstimate(MemoryEstimate):
    """Sparse rows are read in place and in one piece. Only a batch's sums are held whole."""

    def _stage_bytes(self, stage: Stage, streamed: bool, sums: int) -> int:
        tables = stage.clusters * (_SPARSE_SEARCH_BYTES if stage.trials else _CLUSTER_BYTES)
        return (tables + stage.averages * (_AVERAGE_BYTES + 2 * sums)) * self.width

    @property
    def work_bytes(self) -> int:
        return _SPARSE_WORK_BYTES_PER_ROW[self.k > 0] + self.limits_sizes * _SHORTLIST_BYTES_PER_ROW

    @property
    def is_small(self) -> bool:
        return self.whole_bytes <= _SMALL_JOB_BYTES

    @property
    def least_bytes(self) -> int:
        return self.whole_bytes


class Share(NamedTuple):
    """One part's rows, and its allowance."""

    start: int
    stop: int
    keep: Keep
    memory_limit: int | None = None  # for its bounds and screens
    most_centers: float = math.inf  # for which it can afford sums of its own


def part_rows(demand: MemoryEstimate, budget: int) -> int:
    """The most rows that a part should have."""
    wanted = max(_PART_BYTES // demand.row_bytes, _PART_ROWS_PER_CENTER * demand.k)
    affordable = (budget - demand.standing_bytes(True)) // (_WORK_SHARE * demand.passing_bytes)
    return min(max(min(wanted, affordable), demand.least_part_rows), MOST_PART_ROWS)


def cut(start: int, stop: int, most_rows: int) -> list[tuple[int, int]]:
    """Ranges of about equal size."""
    parts = ceil_div(stop - start, most_rows)
    return list(pairwise(start + (stop - start) * part // parts for part in range(parts + 1)))


def allot(
    demand: MemoryEstimate, ranges: Sequence[tuple[int, int]], budget: int, portion: float = 1.0
) -> list[Share]:
    """Raise all parts a level at a time, for as long as the budget lasts.

    These parts get their `portion` of what is left beside the part at work.
    """
    sizes = [stop - start for start, stop in ranges]
    spare = budget - demand.standing_bytes(True) - max(sizes) * demand.passing_bytes
    spare = int(portion * spare)
    if demand.answer_bytes:  # one pass, whose result needs the room
        spare = 0
    keeps = [Keep.NOTHING] * len(sizes)
    for below, level in pairwise(Keep):
        per_row, per_part = _KEPT_BYTES_PER_ROW[level] - _KEPT_BYTES_PER_ROW[below], 0
        if level is Keep.ROWS:
            per_row += demand.copy_bytes
            per_part = demand.k * demand.width * _PART_BYTES_PER_VALUE + _SCRATCH_BYTES_PER_PART
        for index, size in enumerate(sizes):
            if keeps[index] is below and (price := size * per_row + per_part) <= spare:
                keeps[index], spare = level, spare - price
    per_row = _KEPT_BYTES_PER_ROW[Keep.ROWS] + max(spare, 0) // sum(sizes)
    passing = _WORK_BYTES_PER_ROW + demand.screen_bytes
    return [
        Share(
            start,
            stop,
            keep,
            (stop - start) * (per_row if keep is Keep.ROWS else passing),
            demand.k,
        )
        for (start, stop), keep in zip(ranges, keeps, strict=True)
    ]


def available(demand: MemoryEstimate, device: Device, memory_limit: int | None) -> int:
    """The budget: `memory_limit`, or less if less is free. Refuses a job that it cannot hold."""
    respect(demand, memory_limit)
    if demand.is_small:
        return _SMALL_JOB_BYTES if memory_limit is None else memory_limit
    free = device.free_bytes()
    labels = demand.rows * _LABEL_BYTES if isinstance(device, Cpu) else 0
    _require(demand.least_bytes + labels, free, f"the free memory of {device.name} is", demand)
    allowed = max(usable(free - labels), demand.least_bytes)
    return allowed if memory_limit is None else min(allowed, memory_limit)


def usable(free: int) -> int:
    return int(free * _FREE_SHARE)


def respect(demand: MemoryEstimate, memory_limit: int | None) -> None:
    if memory_limit is not None:
        _require(demand.least_bytes, memory_limit, "memory_limit is", demand)


def require_free(needed: int, advice: str = "") -> None:
    """Refuse a result that the host cannot hold. The system might grant it, and kill us later."""
    if needed > _SMALL_JOB_BYTES:
        _require(needed, Cpu().free_bytes(), "the free memory of cpu is", advice=advice)


def _require(
    needed: int, there: int, source: str, demand: MemoryEstimate | None = None, advice: str = ""
) -> None:
    if needed <= there:
        return
    message = f"this job needs at least {_size(needed)}, but {source} {_size(there)}"
    if demand is not None:
        plain = demand._replace(needs=tuple(stage for stage in demand.needs if not stage.refines))
        if saved := demand.least_bytes - plain.least_bytes:
            advice = f"with refine=0 it needs {_size(needed - saved)}"
        if demand.limits_sizes:
            advice = "limits on the clusters' sizes need all rows in memory at once"
    raise MemoryError(f"{message}; {advice}" if advice else message)


def _size(count: int) -> str:
    for unit, name in (10**12, "TB"), (10**9, "GB"), (10**6, "MB"):
        if count >= unit:
            return f"{count:,} bytes ({count / unit:.3g} {name})"
    return f"{count:,} bytes"
