"""Cut rows into parts, and choose what each part keeps between visits, within a number of bytes.

The budget is working memory: it covers neither the caller's data nor the arrays that are returned,
nor up to `UNCOUNTED_BYTES` of samples, which are small beside the loaded code.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

from gpukmeans.backends.partitioned.devices import Cpu, Device


class Keep(IntEnum):
    """Each level keeps what the ones below it do. What is not kept is computed again."""

    NOTHING = 0
    LABELS = 1  # saves labelling the rows against the old centres too
    DISTANCES = 2  # saves three passes in each round of seeding
    ROWS = 3  # on the device, with their bounds: saves most of a pass


_KEPT_BYTES_PER_ROW = 0, 4, 20, 36  # for each level, without a copy of the row
_WORK_BYTES_PER_ROW = 56  # the most that an operation takes while it lasts
_WEIGHT_BYTES_PER_ROW = 8
_TABLE_BYTES_PER_VALUE = 128  # of the k × d centres: their copies, and a few sets of exact sums
_PART_BYTES_PER_VALUE = 32  # a part that keeps its rows has sums and packed centres of its own
_SPARSE_TABLE_BYTES_PER_VALUE = 40, 128  # without local search, and with it
_SPARSE_WORK_BYTES_PER_ROW = 12, 56  # to label a row, and to sum it too
_SCRATCH_BYTES_PER_PART = 1 << 16

_LABEL_BYTES = 4  # of the result

# Samples and summaries cannot shrink with the budget, since that would change the result.
UNCOUNTED_BYTES = 1 << 26
_COUNTED_BEYOND = UNCOUNTED_BYTES // 4  # the rest is for those that do not grow with k × d
_POOL_ROWS = 6144, 24  # of seeding: whatever k is, and for each centre
_LEADER_ROWS = 4000, 20  # of BIRCH
_CELL_ROWS = 1024, 16  # of local search
_SEARCHED_ROWS_PER_CENTER = 128  # local search takes all rows if there are no more than this
_SUMMARY_BYTES_PER_VALUE = 48  # with its exact sums
_STREAMED_SUMMARY_BYTES_PER_VALUE = 120  # and those of the part at work, and their total
_MOST_SEARCHED_VALUES = 1 << 24

_SMALL_JOB_BYTES = 1 << 26  # asking what is free takes longer than many a smaller job
_FREE_SHARE = 0.75  # the rest is for compiling kernels, for threads' stacks and for the page cache

MOST_PART_ROWS = 1 << 30  # kernels number the rows of a piece in 32 bits
_LEAST_PART_ROWS = 256
_MOST_PARTS = 1 << 14
_PART_BYTES = 1 << 27  # a part stays in the page cache through the steps of one visit
_PART_ROWS_PER_CENTER = 64  # so that the work on the centres, which each part repeats, is minor
_WORK_SHARE = 4  # of the budget, one in this many bytes is for the part at work


class Training(NamedTuple):
    """The steps of a fit that work on rows of their own."""

    seeds: bool = False
    summarizes: bool = False  # BIRCH
    searches: bool = False
    sample: int | None = None


class Demand(NamedTuple):
    """What a job asks of one device's memory."""

    rows: int
    width: int
    itemsize: int
    k: int
    answer_bytes: int  # for each row of the part at work, beyond what a fit takes
    weighted: bool
    copied: bool = False  # the device cannot read the rows where they lie
    screen_bytes: int = 0  # for each row of a part that passes through the device
    training: Training = Training()

    def on(self, device: Device, *chunks: Any) -> "Demand":
        copied = not all(map(device.reads_in_place, chunks))
        return self._replace(copied=copied, screen_bytes=device.screen_bytes(self.width))

    @property
    def row_bytes(self) -> int:
        return self.width * self.itemsize

    @property
    def copy_bytes(self) -> int:
        return self.row_bytes * self.copied

    def standing_bytes(self, streamed: bool) -> int:
        tables = self.k * self.width * _TABLE_BYTES_PER_VALUE
        samples = max(self._sample_bytes(streamed) - _COUNTED_BEYOND, 0)
        return tables + samples + self.rows * self.weighted * _WEIGHT_BYTES_PER_ROW

    def _sample_bytes(self, streamed: bool) -> int:
        if not any(self.training):
            return 0
        seeds, summarizes, searches, sample = self.training
        count = min(sample or self.rows, self.rows)
        pool, leaders, cells = (
            min(max(least, each * self.k), count)
            for least, each in (_POOL_ROWS, _LEADER_ROWS, _CELL_ROWS)
        )
        searched = min(min(cells, count // 8) * self.width, _MOST_SEARCHED_VALUES)
        each = _STREAMED_SUMMARY_BYTES_PER_VALUE if streamed else _SUMMARY_BYTES_PER_VALUE
        steps = (  # one after another
            seeds * pool * self.row_bytes,
            summarizes
            * (leaders * self.width * _SUMMARY_BYTES_PER_VALUE + 2 * count * _LABEL_BYTES),
            searches * (searched * each + count * _LABEL_BYTES),
        )
        return max(steps) + (count < self.rows) * count * (self.row_bytes + self.work_bytes)

    @property
    def gathers(self) -> bool:
        """Whether local search would put all rows in one piece, so that streaming saves nothing."""
        is_few = self.rows <= _SEARCHED_ROWS_PER_CENTER * self.k and not self.training.sample
        return self.training.searches and is_few and self.rows * self.row_bytes > _COUNTED_BEYOND

    @property
    def work_bytes(self) -> int:
        return _WORK_BYTES_PER_ROW + self.answer_bytes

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
        return min(self.rows, max(_LEAST_PART_ROWS, -(-self.rows // _MOST_PARTS)))

    @property
    def least_bytes(self) -> int:
        streamed = self.standing_bytes(True) + self.least_part_rows * self.passing_bytes
        return self.whole_bytes if self.gathers else min(streamed, self.whole_bytes)


class SparseDemand(Demand):
    """Sparse rows are read in place and in one piece. Their sums are never held whole."""

    def standing_bytes(self, streamed: bool) -> int:
        tables = self.k * self.width * _SPARSE_TABLE_BYTES_PER_VALUE[self.training.searches]
        return tables + self.rows * self.weighted * _WEIGHT_BYTES_PER_ROW

    @property
    def work_bytes(self) -> int:
        return _SPARSE_WORK_BYTES_PER_ROW[self.k > 0]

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


def part_rows(demand: Demand, budget: int) -> int:
    """The most rows that a part should have."""
    wanted = max(_PART_BYTES // demand.row_bytes, _PART_ROWS_PER_CENTER * demand.k)
    affordable = (budget - demand.standing_bytes(True)) // (_WORK_SHARE * demand.passing_bytes)
    return min(max(min(wanted, affordable), demand.least_part_rows), MOST_PART_ROWS)


def cut(start: int, stop: int, most_rows: int) -> list[tuple[int, int]]:
    """Ranges of about equal size."""
    parts = -(-(stop - start) // most_rows)
    return list(pairwise(start + (stop - start) * part // parts for part in range(parts + 1)))


def allot(
    demand: Demand, ranges: Sequence[tuple[int, int]], budget: int, portion: float = 1.0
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


def available(demand: Demand, device: Device, memory_limit: int | None) -> int:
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


def respect(demand: Demand, memory_limit: int | None) -> None:
    if memory_limit is not None:
        _require(demand.least_bytes, memory_limit, "memory_limit is", demand)


def require_free(needed: int, advice: str = "") -> None:
    """Refuse a result that the host cannot hold. The system might grant it, and kill us later."""
    if needed > _SMALL_JOB_BYTES:
        _require(needed, Cpu().free_bytes(), "the free memory of cpu is", advice=advice)


def _require(
    needed: int, there: int, source: str, demand: Demand | None = None, advice: str = ""
) -> None:
    if needed <= there:
        return
    message = f"this job needs at least {_size(needed)}, but {source} {_size(there)}"
    if demand is not None:
        plain = demand._replace(training=demand.training._replace(searches=False))
        if saved := demand.least_bytes - plain.least_bytes:
            advice = f"with refine=0 it needs {_size(needed - saved)}"
    raise MemoryError(f"{message}; {advice}" if advice else message)


def _size(count: int) -> str:
    for unit, name in (10**12, "TB"), (10**9, "GB"), (10**6, "MB"):
        if count >= unit:
            return f"{count:,} bytes ({count / unit:.3g} {name})"
    return f"{count:,} bytes"
