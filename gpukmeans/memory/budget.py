"""Set a job's budget of working memory, cut its rows into parts, and choose what each part keeps.

One part is *active* at a time. What is left of the budget after the job's fixed needs and the
active part goes to caches, which the parts keep between requests. No choice here changes a result.
"""

import math
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.device import Device
from gpukmeans.memory import free
from gpukmeans.memory.estimate import LABEL_BYTES, WORK_BYTES, MemoryEstimate


class Keep(IntEnum):
    """What a part caches. Each level includes those below it, and the rest is computed again."""

    NOTHING = 0
    LABELS = 1  # saves labelling the rows against the old centres as well as the new ones
    DISTANCES = 2  # to the nearest seed: saves up to two passes in each round of seeding
    ROWS = 3  # on the device, with their bounds: saves most of the work of a pass


# Bytes for each row, not counting a copy of it: an int32 label; then a float64 distance and an
# int64 cumulative weight for D² sampling; then the bounds.
_KEPT_BYTES = {Keep.NOTHING: 0, Keep.LABELS: 4, Keep.DISTANCES: 20, Keep.ROWS: 36}

# A part that keeps its rows also has sums, packed centres and scratch space of its own.
_PART_BYTES_PER_CENTER_VALUE = 32
_SCRATCH_BYTES_PER_PART = 1 << 16

MAX_PART_ROWS = 1 << 30  # kernels number resident rows in 32 bits

# Kernels are loaded or compiled on first use, which is after the budget has been set. With an empty
# cache, a streamed default fit grew the data segment by 326 MiB, of which 237 MiB were resident.
_COMPILER_BYTES = 384 << 20

# These follow from the reasons beside them, and were not tuned by measurement.
_USABLE_SHARE = 0.75  # of free memory; the rest is for code, stacks and the page cache
_MIN_SHARE = 0.125  # of free memory, even if that leaves less than `_COMPILER_BYTES`
_PART_BYTES = 1 << 27  # small enough to stay in the page cache through the steps of one request
_PART_ROWS_PER_CENTER = 64  # so that the work on the centres, which each part repeats, is minor
_ACTIVE_PART_DIVISOR = 4  # the active part gets a quarter of the budget, and caches get the rest


class PartPlan(NamedTuple):
    """The rows of one part, and the memory that it may use."""

    start: int
    stop: int
    keep: Keep
    memory_limit: int | None = None  # for its bounds and screens
    max_centers: float = math.inf  # with more centres than this, it keeps no bounds and no sums


def allowed_bytes(estimate: MemoryEstimate, device: Device, memory_limit: int | None) -> int:
    """The budget: `memory_limit`, or less if less is free. Refuses a job that would not fit."""
    check_limit(estimate, memory_limit)
    if estimate.is_small:
        return free.SMALL_JOB_BYTES if memory_limit is None else memory_limit
    free_bytes = device.free_bytes()
    labels = estimate.rows * LABEL_BYTES if device.is_host else 0  # those that are returned
    _require(estimate, free_bytes, f"the free memory of {device.name}", labels)
    left = free_bytes - labels
    allowed = usable(left)
    if memory_limit is not None:
        allowed = min(allowed, memory_limit)
    elif device.is_host:
        allowed = min(allowed, max(left - _COMPILER_BYTES, int(_MIN_SHARE * left)))
    return max(allowed, estimate.min_bytes)


def usable(free_bytes: int) -> int:
    return int(free_bytes * _USABLE_SHARE)


def check_limit(estimate: MemoryEstimate, memory_limit: int | None) -> None:
    if memory_limit is not None:
        _require(estimate, memory_limit, "memory_limit")


def _require(estimate: MemoryEstimate, limit: int, limit_name: str, extra_bytes: int = 0) -> None:
    needed, advice = estimate.min_bytes + extra_bytes, ""
    if needed <= limit:
        return
    plain = estimate._replace(needs=tuple(stage for stage in estimate.needs if not stage.refines))
    if estimate.limits_sizes:
        advice = "limits on the clusters' sizes need all rows in memory at once"
    elif saved := estimate.min_bytes - plain.min_bytes:
        advice = f"with refine=0 it needs {free.format_bytes(needed - saved)}"
    raise free.memory_error(needed, limit, limit_name, advice)


def part_rows(estimate: MemoryEstimate, budget: int) -> int:
    """The largest number of rows that a part should have."""
    wanted = max(_PART_BYTES // estimate.row_bytes, _PART_ROWS_PER_CENTER * estimate.k)
    spare = budget - estimate.fixed_bytes(streamed=True)
    affordable = spare // (_ACTIVE_PART_DIVISOR * estimate.streaming_bytes)
    return min(max(min(wanted, affordable), estimate.min_part_rows), MAX_PART_ROWS)


def split_evenly(start: int, stop: int, max_rows: int) -> list[tuple[int, int]]:
    """Cut a range of rows into the fewest ranges of at most `max_rows`, of about equal size."""
    parts = ceil_div(stop - start, max_rows)
    return list(pairwise(start + (stop - start) * part // parts for part in range(parts + 1)))


def plan_parts(
    estimate: MemoryEstimate, ranges: list[tuple[int, int]], budget: int, share: float = 1.0
) -> list[PartPlan]:
    """Plan a part for each range of rows. Their caches get a `share` of the spare budget.

    All parts move up one level of `Keep` at a time, for as long as the budget lasts. Those that
    keep their rows may spend whatever is left then on screens.
    """
    sizes = [stop - start for start, stop in ranges]
    spare = budget - estimate.fixed_bytes(streamed=True) - max(sizes) * estimate.streaming_bytes
    # A job with an answer for each row makes one pass. It needs the room, and not the caches.
    spare = 0 if estimate.answer_bytes else int(share * spare)
    keeps = [Keep.NOTHING] * len(sizes)
    for below, level in pairwise(Keep):
        per_row, per_part = _KEPT_BYTES[level] - _KEPT_BYTES[below], 0
        if level is Keep.ROWS:
            per_row += estimate.copy_bytes
            center_values = estimate.k * estimate.width
            per_part = center_values * _PART_BYTES_PER_CENTER_VALUE + _SCRATCH_BYTES_PER_PART
        for index, size in enumerate(sizes):
            if keeps[index] is below and (needed := size * per_row + per_part) <= spare:
                keeps[index], spare = level, spare - needed
    kept = _KEPT_BYTES[Keep.ROWS] + max(spare, 0) // sum(sizes)
    streamed = WORK_BYTES + estimate.screen_bytes
    return [
        PartPlan(*rows, keep, size * (kept if keep is Keep.ROWS else streamed), estimate.k)
        for rows, size, keep in zip(ranges, sizes, keeps, strict=True)
    ]
