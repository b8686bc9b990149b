"""The screen for wide rows.

Near centres share a panel, consecutive panels form a group, and each row keeps a lower bound for
each group (Yinyang: Ding et al. 2015). A row whose label the bounds do not prove meets its own
group, which tightens its upper bound, and then the groups that still might hold a nearer centre.
Centres that the screen cannot rule out are the row's *candidates*, and exact distances decide among
them. A row with too many goes on from int8 to float32, and from there to the float64 sweep.

A *member* is a row's position in its block; `row` indexes the job's (b, n) arrays.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import FAR, REACH, is_pruned, loosen_lower, loosen_upper
from gpukmeans.backends.cpu.assign.direct import ExactSpace, Job, begin, exact_bounds, label_exactly
from gpukmeans.backends.cpu.assign.gemm import (
    PANEL,
    TILE_ROWS,
    Panels,
    TileSpace,
    errors,
    largest_error,
    low_squares,
    lower_bounds,
    multiply,
    squared_lengths,
)
from gpukmeans.backends.cpu.assign.quantize_int8 import EncodedRows, encode_row, encoded_from
from gpukmeans.backends.cpu.pairwise.distances import Pairs, measure_pairs
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import (
    bitmask,
    claimed,
    compress_store,
    iota,
    load,
    load_part,
    logical_not,
    lowest_bit,
    minimum,
    multiply_add,
    read,
    reduce_min,
    select,
    splat,
    sqrt,
    store,
    store_part,
    write,
)
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_run, table_of, table_start

_CANDIDATES = 2 * PANEL  # room for a row's; it is given up when over half of them stay
_GIVEN_UP = _CANDIDATES + 1
_SOON_MEASURED = 64  # columns of an undecided row that are fetched ahead
_FINE_PASSES = 8  # a row that int8 failed skips it this many times


class Groups(NamedTuple):
    of_center: Any  # (b, k)
    panels_each: int
    are_single: bool  # all centres fit one panel, and each is a group of its own
    fine_passes: Any  # (b, n) uint8: how often each row is still to skip int8
    most_candidates: int  # beyond which float32 is cheaper than exact distances


class WideSpace(NamedTuple):
    """One thread's room."""

    unsure: Any  # members
    chosen: Any  # those of them at the present screen
    queued: Any  # (groups, block) members
    queue_sizes: Any  # (groups,)
    candidates: Any  # (block, _CANDIDATES) centres
    candidate_lows: Any  # their lower bounds
    candidate_counts: Any  # (block,)
    # For each member of one queue, against one panel:
    squares: Any  # (block, PANEL) its `low_squares`
    nearest: Any  # the least of them
    errors: Any  # its `largest_error`
    uppers: Any  # its upper bound
    hits: Any  # the places in the queue of those that the panel might hold a candidate for
    tile: TileSpace
    pairs: Pairs

    @classmethod
    def of(cls, block: int, groups: int) -> "WideSpace":
        return cls(
            np.empty(block, np.int32),
            np.empty(block, np.int32),
            np.empty((groups, block), np.int32),
            np.zeros(groups, np.int32),
            np.empty((block, _CANDIDATES), np.int32),
            np.empty((block, _CANDIDATES), np.float32),
            np.empty(block, np.int32),
            aligned_zeros((block, PANEL), np.float32),
            np.zeros(block + F32_LANES, np.float32),
            np.zeros(block + F32_LANES, np.float32),
            np.zeros(block + F32_LANES, np.float32),
            np.empty(block + F32_LANES, np.int32),
            TileSpace.of(),
            Pairs.of(block * PANEL),
        )


@helper
def _tighten(job: Job, row: int, group: int, bound: Any) -> None:
    at = row * job.lower.shape[2] + group
    write(job.lower, at, min(read(job.lower, at), bound))


@helper
def _enqueue(space: WideSpace, group: int, member: int) -> None:
    size = read(space.queue_sizes, group)
    write(space.queued, group * space.queued.shape[1] + size, member)
    write(space.queue_sizes, group, size + 1)


@helper
def _not_beaten(lower: Any, upper: Any, count: int) -> int:
    return ~bitmask(is_pruned(lower, splat(upper, F32_LANES))) & ((1 << count) - 1)


@helper
def _forget_lower_bounds(job: Job, row: int) -> None:
    groups = job.lower.shape[2]
    for first in range(0, groups, F32_LANES):
        store_part(job.lower, row * groups + first, splat(np.float32(0), F32_LANES), groups - first)


@helper
def _find_unsure(job: Job, problem: int, base: int, size: int, unsure: Any) -> int:
    """Age a block's bounds, and list the members whose label they no longer prove."""
    groups, listed = job.lower.shape[2], 0
    if job.fresh[0]:
        for member in range(size):
            write(job.upper, base + member, np.inf)
            _forget_lower_bounds(job, base + member)
            write(unsure, member, member)
        return size
    # All of a block's bounds age at once: a load waits for a masked store that overlaps it.
    phase, turn = 0, F32_LANES % groups
    for first in range(0, size * groups, F32_LANES):
        at, count = base * groups + first, size * groups - first
        drift = load(job.group_drift, problem * job.group_drift.shape[1] + phase, F32_LANES)
        store_part(
            job.lower, at, loosen_lower(load_part(job.lower, at, count, F32_LANES), drift), count
        )
        phase += turn if phase + turn < groups else turn - groups
    for member in range(size):
        row, is_open = base + member, 0
        drift = read(job.drift, problem * job.drift.shape[1] + read(job.labels, row))
        upper = loosen_upper(read(job.upper, row), drift)
        write(job.upper, row, upper)
        for first in range(0, groups, F32_LANES):
            count = min(F32_LANES, groups - first)
            lower = load_part(job.lower, row * groups + first, count, F32_LANES)
            is_open |= _not_beaten(lower, upper, count)
        write(unsure, listed, member)
        listed += is_open != 0
    return listed


@helper
def _prune(job: Job, groups: Groups, problem: int, row: int, member: int, space: WideSpace) -> int:
    """Drop a row's beaten candidates into its lower bounds. Returns how many are left."""
    start, kept, upper = member * _CANDIDATES, 0, read(job.upper, row)
    for at in range(start, start + read(space.candidate_counts, member)):
        center, low = read(space.candidates, at), read(space.candidate_lows, at)
        is_out = is_pruned(low, upper)
        group = read(groups.of_center, problem * job.centers.shape[1] + center)
        _tighten(job, row, group, low if is_out else FAR)
        write(space.candidates, start + kept, center)
        write(space.candidate_lows, start + kept, low)
        kept += not is_out
    return kept


@helper
def _take_candidates(
    job: Job,
    groups: Groups,
    panels: Panels,
    panel: int,
    row: int,
    member: int,
    estimates: Any,
    space: WideSpace,
) -> Any:
    """List a panel's centres that might be a row's nearest. Returns lower bounds on the others."""
    squares, lengths, own_errors = estimates
    count = np.int64(read(space.candidate_counts, member))
    if count > PANEL:
        if count != _GIVEN_UP:
            count = _prune(job, groups, panel // panels.words.shape[1], row, member, space)
        if count > PANEL:
            write(space.candidate_counts, member, _GIVEN_UP)
            return splat(np.float32(0), PANEL)
    centers = load(panels.center_in, panel * PANEL, PANEL)
    eligible = centers >= 0
    if job.excluded.size:
        eligible = eligible & (centers != read(job.excluded, row))
    squares = select(eligible, squares, np.inf)
    # `squares` were shrunk by one rounding error, so the truth is within two above them.
    highs = multiply_add(lengths, 2.5 * panels.encoding.square_error, squares)
    upper = min(read(job.upper, row), reduce_min(loosen_upper(sqrt(highs), own_errors)))
    write(job.upper, row, upper)
    lows = lower_bounds(squares, own_errors)
    is_in, start = (
        eligible & logical_not(is_pruned(lows, splat(upper, PANEL))),
        member * _CANDIDATES,
    )
    compress_store(space.candidate_lows, start + count, lows, is_in)
    write(
        space.candidate_counts,
        member,
        compress_store(space.candidates, start + count, centers, is_in) - start,
    )
    return select(is_in, FAR, minimum(lows, FAR))


@helper
def _meet_group(
    job: Job,
    groups: Groups,
    panels: Panels,
    rows: EncodedRows,
    problem: int,
    first: int,
    group: int,
    space: WideSpace,
) -> None:
    """Screen a group's centres against the members queued for it.

    No loop over rows branches on a distance, so the processor overlaps their long chains.
    """
    stride, panel_count, group_count = (
        panels.encoding.stride,
        panels.words.shape[1],
        job.lower.shape[2],
    )
    base, first_slot = problem * job.labels.shape[1] + first, first if rows.is_cache else 0
    size, queued = read(space.queue_sizes, group), group * space.queued.shape[1]
    write(space.queue_sizes, group, 0)
    for i in range(size):
        write(job.lower, (base + read(space.queued, queued + i)) * group_count + group, FAR)
    first_panel = problem * panel_count + group * groups.panels_each
    for panel in range(
        first_panel, min(first_panel + groups.panels_each, (problem + 1) * panel_count)
    ):
        hits = 0
        for tile in range(0, size, TILE_ROWS):
            for i in range(TILE_ROWS):
                member = read(space.queued, queued + min(tile + i, size - 1))
                write(space.tile.starts, i, (first_slot + member) * stride)
            multiply(rows, panels, panel, space.tile)
            for i in range(min(TILE_ROWS, size - tile)):
                member = read(space.queued, queued + tile + i)
                row, slot = base + member, first_slot + member
                squares = low_squares(rows, slot, panels, panel, space.tile, i)
                store(space.squares, (tile + i) * PANEL, squares)
                write(space.nearest, tile + i, reduce_min(squares))
                write(space.errors, tile + i, largest_error(rows, slot, panels, panel))
                write(space.uppers, tile + i, read(job.upper, row))
        for at in range(0, size, F32_LANES):
            lows = lower_bounds(
                load(space.nearest, at, F32_LANES), load(space.errors, at, F32_LANES)
            )
            is_out, places = (
                is_pruned(lows, load(space.uppers, at, F32_LANES)),
                iota(np.int32(at), F32_LANES),
            )
            store(space.nearest, at, select(is_out, lows, FAR))
            hits = compress_store(space.hits, hits, places, logical_not(is_out) & (places < size))
        for i in range(size if hits < size else 0):
            _tighten(job, base + read(space.queued, queued + i), group, read(space.nearest, i))
        for hit in range(hits):
            place = read(space.hits, hit)
            member = read(space.queued, queued + place)
            row, slot = base + member, first_slot + member
            estimates = (
                load(space.squares, place * PANEL, PANEL),
                squared_lengths(rows, slot, panels, panel),
                errors(rows, slot, panels, panel),
            )
            lows = _take_candidates(job, groups, panels, panel, row, member, estimates, space)
            if groups.are_single:
                store_part(job.lower, row * group_count, lows, group_count)
            else:
                _tighten(job, row, group, reduce_min(lows))


@subroutine
def _screen(
    job: Job,
    groups: Groups,
    panels: Panels,
    rows: EncodedRows,
    problem: int,
    first: int,
    count: int,
    space: WideSpace,
) -> None:
    """Find the candidates of the first `count` chosen members."""
    base = problem * job.labels.shape[1] + first
    group_count = 1 if groups.are_single else job.lower.shape[2]
    for is_own_turn in (True, False):
        for i in range(count if is_own_turn or group_count > 1 else 0):
            member, own = read(space.chosen, i), 0
            if group_count > 1 and not job.fresh[0]:
                own = read(
                    groups.of_center,
                    problem * job.centers.shape[1] + read(job.labels, base + member),
                )
            if is_own_turn:
                write(space.candidate_counts, member, 0)
                _enqueue(space, own, member)
                continue
            for start in range(0, group_count, F32_LANES):
                size = min(F32_LANES, group_count - start)
                lower = load_part(job.lower, (base + member) * group_count + start, size, F32_LANES)
                pending = _not_beaten(lower, read(job.upper, base + member), size)
                if start <= own < start + size:
                    pending &= ~(1 << (own - start))
                while pending:
                    _enqueue(space, start + lowest_bit(pending), member)
                    pending &= pending - 1
        for group in range(group_count):
            _meet_group(job, groups, panels, rows, problem, first, group, space)


@helper
def _decide_pairs(job: Job, groups: Groups, problem: int, count: int, pairs: Pairs) -> None:
    """Label the rows whose candidates have been measured. A row's pairs are consecutive."""
    start = 0
    while start < count:
        own_row, winner, stop = read(pairs.rows, start), start, start + 1
        while stop < count and read(pairs.rows, stop) == own_row:
            distance, best = read(pairs.distances, stop), read(pairs.distances, winner)
            is_first = read(pairs.centers, stop) < read(pairs.centers, winner)
            if distance < best or (distance == best and is_first):
                winner = stop
            stop += 1
        row = problem * job.labels.shape[1] + own_row
        for pair in range(start, stop):
            low, high = exact_bounds(load(pairs.distances, pair, 1), job.frame)
            center = read(pairs.centers, pair)
            if pair == winner:
                write(job.labels, row, center - problem * job.centers.shape[1])
                store(job.upper, row, high)
            else:
                _tighten(job, row, read(groups.of_center, center), reduce_min(low))
        start = stop


@kernel
def screen_wide(
    queue: Any,
    stack: Source,
    job: Job,
    exact: ExactSpace,
    space: WideSpace,
    groups: Groups,
    screens: Any,
    first_screen: int,
) -> None:
    """`screens` are the (panels, rows) of int8 and of float32, used from `first_screen` on."""
    k, pairs = job.centers.shape[1], space.pairs
    for task in claimed(queue):
        problem, first, size = begin(job, task)
        base = problem * job.labels.shape[1] + first
        source = table_of(stack, problem, job.labels.shape)
        unsure = _find_unsure(job, problem, base, size, space.unsure)
        paired = hopeless = 0
        for screen in range(first_screen, 2):
            panels, rows = screens[screen]
            rows = encoded_from(
                rows, table_start(stack, problem, job.labels.shape), panels.encoding
            )
            is_fine, chosen = screen == 1, 0
            for i in range(unsure):
                member = read(space.unsure, i)
                write(space.chosen, chosen, member)
                chosen += (
                    first_screen == 1 or (read(groups.fine_passes, base + member) > 0) == is_fine
                )
            for i in range(chosen):
                member = read(space.chosen, i)
                if rows.is_cache:
                    prefetch_run(rows.facts, 4 * (first + member), 4)
                    prefetch_run(
                        rows.words,
                        (first + member) * panels.encoding.stride,
                        panels.encoding.stride,
                    )
                else:
                    encode_row(source, first + member, job.frame, panels.encoding, rows, member)
            _screen(job, groups, panels, rows, problem, first, chosen, space)

            for i in range(chosen):
                member = read(space.chosen, i)
                row, left = base + member, np.int64(read(space.candidate_counts, member))
                if 1 < left < _GIVEN_UP:
                    left = _prune(job, groups, problem, row, member, space)
                if is_fine and first_screen == 0:
                    write(groups.fine_passes, row, read(groups.fine_passes, row) - 1)
                if left == 1:
                    write(job.labels, row, read(space.candidates, member * _CANDIDATES))
                elif not is_fine and left > groups.most_candidates:
                    # Starting centres say little about the later ones.
                    write(groups.fine_passes, row, 1 if job.fresh[0] else _FINE_PASSES)
                    _forget_lower_bounds(job, row)
                elif left > PANEL or not read(job.upper, row) < REACH:
                    write(exact.ids, hopeless, first + member)
                    hopeless += 1
                else:
                    width = source.values.shape[1]
                    prefetch_run(
                        source.values, (first + member) * width, min(width, _SOON_MEASURED)
                    )
                    for at in range(member * _CANDIDATES, member * _CANDIDATES + left):
                        write(pairs.rows, paired, first + member)
                        write(pairs.centers, paired, problem * k + read(space.candidates, at))
                        paired += 1
        measure_pairs(source, job.centers, pairs, paired, pairs.distances, 0)
        _decide_pairs(job, groups, problem, paired, pairs)
        label_exactly(source, job, problem, hopeless, exact)
