"""The bytes of working memory that a job needs, with its rows resident or streamed.

Working memory leaves out the caller's data, the arrays that are returned, and up to 64 MB of
samples, which is little beside the loaded code.

The sizes below are tallies of the arrays that the backends allocate. For dense rows on the CPU,
tests/memory/test_memory_limit.py checks them against the peaks that `tracemalloc` records.
"""

from typing import Any, NamedTuple

from gpukmeans.backends.common.exact import Span, grid
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.device import Device
from gpukmeans.memory import free
from gpukmeans.memory.stages import Needs, Stage

LABEL_BYTES = 4
_FLOAT_BYTES = 8

# Bytes for each row.
WORK_BYTES = 56  # the temporary arrays of the operation that needs most
_SPARSE_LABELLING_BYTES = 12  # a sparse job that only labels the rows, and sums nothing
_SHORTLIST_BYTES = 360  # two copies of its shortlist, its moves in the heaps, and screen padding

# Bytes for each of a centre's d values, besides its exact sums.
_CLUSTER_BYTES = 40  # its initial, present and next value, the search's copy, and quantised copies
_AVERAGE_BYTES = 60  # sums and poles of two halves, its initial and present value, quantised copies
_CELL_BYTES = 32  # a mean in a summary
_SPARSE_SEARCH_BYTES = 128  # local search on sparse rows, for all its trials together

# How many sets of exact sums exist at once while parts are streamed.
_STREAMED_SUMS = 3  # the active part's, and the total before and after adding them
_STREAMED_BATCH_SUMS = 2  # the sums of a mini-batch are added in place

# The number of limbs in an exact sum depends on the range of the data, which is scanned only after
# the budget is set. So the estimate assumes these ranges. They are guesses, not measurements.
_MAGNITUDE_BITS = 36  # from the smallest nonzero value to the largest
_WEIGHT_BITS = 64
_MAX_SUMMED_ROWS = 1 << 40  # a job with more rows is refused anyway, for the size of its labels

# Samples and summaries cannot shrink with the budget, since that would change the result. So small
# ones are not counted. This is a quarter of the 64 MB above; the rest is left for the samples that
# no stage lists, because they do not grow with k × d.
_UNCOUNTED_SAMPLE_BYTES = 1 << 24

# Each part has a fixed cost, so parts must be neither tiny nor countless. Neither limit was tuned.
_MIN_PART_ROWS = 256
_MAX_PARTS = 1 << 14


class MemoryEstimate(NamedTuple):
    """A job on dense rows, and what it needs of one device's memory."""

    rows: int
    width: int
    itemsize: int
    k: int  # the clusters that have sums: 0 for a job that only labels or measures
    answer_bytes: int  # for each row: what a function given to `Rows.map_rows` allocates
    weighted: bool
    cosine: bool = False
    needs: Needs = ()  # beyond the centres and sums of k clusters
    # `on_device` sets the rest.
    copied: bool = False  # whether the device needs its own copy of the rows
    screen_bytes: int = 0  # for each streamed row
    holds_batch_sums: bool = True  # for all clusters at once; the CPU holds one cluster's at a time

    def on_device(self, device: Device, *chunks: Any) -> "MemoryEstimate":
        """The estimate for this device, if the rows are stored in these arrays."""
        return self._replace(
            copied=not all(map(device.reads_in_place, chunks)),
            screen_bytes=device.screen_bytes(self.width),
            holds_batch_sums=not device.is_host,
        )

    # Bytes for each row.

    @property
    def row_bytes(self) -> int:
        return self.width * self.itemsize

    @property
    def copy_bytes(self) -> int:
        return self.row_bytes * self.copied

    @property
    def work_bytes(self) -> int:
        for_limits = _SHORTLIST_BYTES + 4 * self.width  # with the copy that the screen reads
        return WORK_BYTES + self.answer_bytes + self.limits_sizes * for_limits

    @property
    def streaming_bytes(self) -> int:
        """For each row of the active part. The second copy is the prefetched next part."""
        return self.work_bytes + self.screen_bytes + 2 * self.copy_bytes

    # Bytes for the whole job.

    def fixed_bytes(self, streamed: bool) -> int:
        """What does not depend on the size of the parts: the largest stage, and the weights."""
        sums, stages = self._exact_sum_bytes(), (Stage(clusters=self.k), *self.needs)
        largest = max(self._stage_bytes(stage, streamed, sums) for stage in stages)
        return largest + self.rows * self.weighted * _FLOAT_BYTES

    def _exact_sum_bytes(self) -> int:
        precision = 24 if self.itemsize <= 4 and not self.cosine else 53
        bits = precision + _MAGNITUDE_BITS + _WEIGHT_BITS * self.weighted
        return _FLOAT_BYTES * len(grid(Span(0, bits), 2 * min(self.rows, _MAX_SUMMED_ROWS)))

    def _stage_bytes(self, stage: Stage, streamed: bool, sums: int) -> int:
        """`sums` is the size of one exact sum. `centers` and `vectors` are bytes a column."""
        all_sums = sums * (_STREAMED_SUMS if streamed else 1)
        batch_sums = sums * (_STREAMED_BATCH_SUMS if streamed else self.holds_batch_sums)
        half_sums = 2 * (all_sums if stage.sums_halves else batch_sums)
        centers = stage.clusters * (_CLUSTER_BYTES + all_sums)
        centers += stage.averages * (_AVERAGE_BYTES + half_sums)
        vectors = stage.centers * _FLOAT_BYTES + stage.cells * (_CELL_BYTES + all_sums)
        vectors += stage.trials * stage.clusters * (_CLUSTER_BYTES + sums)
        samples = vectors * self.width + stage.sample * (self.row_bytes + WORK_BYTES)
        samples += stage.labels * self.rows * LABEL_BYTES
        return centers * self.width + max(samples - _UNCOUNTED_SAMPLE_BYTES, 0)

    @property
    def resident_bytes(self) -> int:
        """The least with which all rows can be resident."""
        return self.fixed_bytes(streamed=False) + self.rows * (self.copy_bytes + self.work_bytes)

    @property
    def min_bytes(self) -> int:
        """The least with which the job can run at all."""
        streamed = self.fixed_bytes(streamed=True) + self.min_part_rows * self.streaming_bytes
        return self.resident_bytes if self.must_be_resident else min(streamed, self.resident_bytes)

    @property
    def min_part_rows(self) -> int:
        return min(self.rows, max(_MIN_PART_ROWS, ceil_div(self.rows, _MAX_PARTS)))

    # What kind of job it is.

    @property
    def limits_sizes(self) -> bool:
        return any(stage.limits_sizes for stage in self.needs)

    @property
    def must_be_resident(self) -> bool:
        """Whether streaming is impossible, or saves nothing because a stage would copy all rows."""
        is_large = self.rows * self.row_bytes > _UNCOUNTED_SAMPLE_BYTES
        return self.limits_sizes or (is_large and any(stage.resident_only for stage in self.needs))

    @property
    def is_small(self) -> bool:
        """Whether it is small on any device, even with the rows copied and cached in float32."""
        per_row = self.row_bytes + 4 * self.width + self.work_bytes
        return self.fixed_bytes(streamed=False) + self.rows * per_row <= free.SMALL_JOB_BYTES

    @property
    def is_small_in_place(self) -> bool:
        """Whether it is small if the rows need no copy. Only a job without sums caches nothing."""
        return not self.k and self.resident_bytes <= free.SMALL_JOB_BYTES


class SparseMemoryEstimate(MemoryEstimate):
    """Sparse rows are read in place and never streamed.

    Exact sums are held for all clusters at once only in the steps of moving averages.
    """

    def _stage_bytes(self, stage: Stage, streamed: bool, sums: int) -> int:
        centers = stage.clusters * (_SPARSE_SEARCH_BYTES if stage.trials else _CLUSTER_BYTES)
        return (centers + stage.averages * (_AVERAGE_BYTES + 2 * sums)) * self.width

    @property
    def work_bytes(self) -> int:
        plain = WORK_BYTES if self.k > 0 else _SPARSE_LABELLING_BYTES
        return plain + self.limits_sizes * _SHORTLIST_BYTES

    @property
    def is_small(self) -> bool:
        return self.resident_bytes <= free.SMALL_JOB_BYTES

    @property
    def min_bytes(self) -> int:
        return self.resident_bytes
