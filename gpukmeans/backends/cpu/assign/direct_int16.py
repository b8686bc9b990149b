"""Screen every row against every centre in int16, in every pass, and keep no bounds.

With few columns and few centres that takes less time than it takes to update a row's bounds and to
gather the rows that they leave open. The rows' codes are stored by column, so a pass only streams.

A *tagged score* is a score of `quantize_int16` less the row's own term, with the centre's number in
its lowest bits. One minimum then finds both the least score and its centre.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign.direct import (
    ExactWorkspace,
    StagingWorkspace,
    label_exactly,
    stage_scaled,
)
from gpukmeans.backends.cpu.assign.quantize_int16 import (
    ABSENT,
    LIMIT,
    QUAD,
    Int16Centers,
    Int16Quantizer,
    words_of,
)
from gpukmeans.backends.cpu.assign.state import SearchState, start_task
from gpukmeans.backends.cpu.assign.tiles_int16 import (
    DIRECT_SPEEDUP,
    TILE,
    Budget,
    add_squares,
    credit,
    is_affordable,
    quad_scores,
    without_excluded,
)
from gpukmeans.backends.cpu.pairwise.distances import count_from
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load, load_part, read, store, store_part, write
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_run, table_of, table_start
from gpukmeans.backends.cpu.runtime.task_queue import claimed

MAX_CENTERS = 256  # the tags of more would blur the scores more than the rounding of the codes does
# These two are estimates, with no recorded measurement.
ROWS_PER_TASK = 1024
_ROWS_AHEAD = 128  # how far ahead to prefetch
_MARGIN = np.float32(1.01)  # for the float32 arithmetic of the test, and a distance's own rounding


def column_buffer(count: int, quantizer: Int16Quantizer) -> np.ndarray:
    """Room for the codes of `count` rows by column, and last for their squared lengths."""
    # The last term keeps the columns from lying 4 KiB apart, where they would share cache sets.
    size = ceil_div(count, TILE) * TILE + TILE + F32_LANES
    return aligned_zeros((quantizer.words + 1, size), np.int32, np.empty)


@subroutine
def _encode_columns(
    source: Source,
    first: int,
    count: int,
    quantizer: Int16Quantizer,
    space: StagingWorkspace,
    columns: Any,
    start: int,
) -> None:
    """Encode `count` rows from `first` on, to columns[:, start:]."""
    count_from(space.ids, first, count, ceil_div(count, TILE) * TILE)
    for at in range(0, count, TILE):
        stage_scaled(source, quantizer.origin, quantizer.per_unit, space, at, count)
        squares = simd.splat(np.int32(0), TILE)
        for word in range(quantizer.words):
            even, odd = 2 * word * TILE, (2 * word + 1) * TILE
            words = words_of(load(space.columns, even, TILE), load(space.columns, odd, TILE))
            store(columns, word * columns.shape[1] + start + at, words)
            squares = add_squares(squares, words)
        store(columns, quantizer.words * columns.shape[1] + start + at, squares)


@kernel
def encode_columns(
    queue: Any, source: Source, quantizer: Int16Quantizer, space: StagingWorkspace, columns: Any
) -> None:
    """Encode all rows."""
    for task in claimed(queue):
        first = task * ROWS_PER_TASK
        count = min(ROWS_PER_TASK, len(source.values) - first)
        _encode_columns(source, first, count, quantizer, space, columns, first)


@helper
def _two_least(
    state: SearchState,
    codes: Int16Centers,
    problem: int,
    tags: Any,
    mask: Any,
    excluded: Any,
    columns: Any,
    start: int,
) -> Any:
    """The two least tagged scores of the tile from columns[start] on."""
    zeros = simd.splat(np.int32(0), TILE)
    least = second = zeros + ABSENT
    for place in range(0, codes.biases.shape[1], QUAD):
        scores = quad_scores(codes, problem, place, zeros, columns, start)
        if state.excluded.size:
            scores = without_excluded(scores, place, excluded)
        for i in range(0, QUAD, 2):
            one = scores[i] & ~mask | read(tags, place + i)
            other = scores[i + 1] & ~mask | read(tags, place + i + 1)
            low, high = simd.minimum(one, other), simd.maximum(one, other)
            second = simd.minimum(second, simd.minimum(high, simd.maximum(low, least)))
            least = simd.minimum(low, least)
    return least, second


@helper
def _is_proven(least: Any, second: Any, squares: Any, mask: Any, quantizer: Int16Quantizer) -> Any:
    """Whether the centre of the least tagged score is surely nearer than all others.

    Half the squared distance between codes is at most s for that centre, and at least t for the
    others. So the distances differ by at least √(2t) − √(2s) ≥ (t − s) / √(2t), which must exceed
    the errors of both.
    """
    others = (second & ~mask) - 1
    gap = simd.convert(others - (least | mask), np.float32)
    errors = 2 * _MARGIN * quantizer.error / quantizer.step
    twice_t = simd.convert(others + ((squares + 1) >> 1), np.float32) * 2
    return (gap > 0) & (gap * gap > twice_t * (errors * errors)) & (squares < LIMIT**2)


@kernel
def assign_direct_int16(
    queue: Any,
    stack: Source,
    state: SearchState,
    exact: ExactWorkspace,
    space: StagingWorkspace,
    tags: Any,
    budget: Budget,
    quantizer: Int16Quantizer,
    codes: Int16Centers,
    columns: Any,
    is_cache: bool,
) -> None:
    """`columns` holds the codes of all rows if `is_cache`, and else is a buffer for one block.

    The centres must be in their own order. `tags` is workspace, with an int32 for each place.
    """
    places, k = codes.biases.shape[1], state.centers.shape[1]
    mask = np.int32(2 * codes.place_mask + 1)  # the extra bit is set for a projected centre
    for task in claimed(queue):
        problem, first, size = start_task(state, task)
        if budget.failed[0]:
            continue
        source, base = table_of(stack, problem, state.labels.shape), problem * state.labels.shape[1]
        start, undecided = table_start(stack, problem, state.labels.shape) + first, 0
        if not is_cache:
            start = 0
            _encode_columns(source, first, size, quantizer, space, columns, 0)
        for place in range(places):
            write(tags, place, read(codes.center_in, problem * places + place) & mask)
        for at in range(0, size, TILE):
            row, excluded = base + first + at, simd.splat(np.int32(0), TILE)
            for word in range(len(columns) if is_cache else 0):
                prefetch_run(columns, word * columns.shape[1] + start + at + _ROWS_AHEAD, TILE)
            if state.excluded.size:
                excluded = load_part(state.excluded, row, size - at, TILE)
            least, second = _two_least(
                state, codes, problem, tags, mask, excluded, columns, start + at
            )
            labels = least & mask
            squares = load(columns, quantizer.words * columns.shape[1] + start + at, TILE)
            store_part(state.labels, row, labels, size - at)
            is_proven = _is_proven(least, second, squares, mask, quantizer) & (labels < k)
            is_open = ~is_proven & (simd.iota(np.int32(at), TILE) < size)
            rows = simd.iota(first + at, TILE)
            undecided = simd.compress_store(exact.ids, undecided, rows, is_open)
        credit(state, size, budget)
        if is_affordable(state, undecided * k // DIRECT_SPEEDUP, budget):
            label_exactly(source, state, problem, undecided, exact)
