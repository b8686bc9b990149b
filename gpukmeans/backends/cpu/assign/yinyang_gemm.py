"""The screen for wide rows: Yinyang k-means (Ding et al. 2015) on the dot products of `gemm`.

Near centres share a panel, consecutive panels form a group, and each row keeps a lower bound for
each group. A row whose label the bounds do not prove is first screened against its own group, which
tightens its upper bound, and then against the groups that might still hold a nearer centre. The
centres that the screen cannot rule out are the row's *candidates*, and exact distances decide among
them. A row with too many falls back from int8 to float32, and from there to `direct.label_exactly`.

A *member* is a row's position in its block, while `row` indexes the state's (b, n) arrays.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import FAR, REACH, is_pruned, loosen_lower, loosen_upper
from gpukmeans.backends.cpu.assign import gemm
from gpukmeans.backends.cpu.assign.direct import ExactWorkspace, exact_bounds, label_exactly
from gpukmeans.backends.cpu.assign.gemm import PANEL, TILE_ROWS, Panels, TileWorkspace
from gpukmeans.backends.cpu.assign.quantize_int8 import GemmRows, encode_row, encoded_from
from gpukmeans.backends.cpu.assign.state import SearchState, start_task
from gpukmeans.backends.cpu.pairwise.distances import Pairs, measure_pairs
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load, load_part, read, store, store_part, write
from gpukmeans.backends.cpu.runtime.source import (
    Source,
    prefetch_row,
    prefetch_run,
    table_of,
    table_start,
)
from gpukmeans.backends.cpu.runtime.task_queue import claimed

_CANDIDATES = 2 * PANEL  # the length of a row's list; before each panel, PANEL slots must be free
_GIVEN_UP = _CANDIDATES + 1  # the count of a row whose list could not be kept that short
# These two are estimates, with no recorded measurement.
_PREFETCHED_COLUMNS = 64  # of a row that needs exact distances
_FLOAT32_PASSES = 8  # a row that int8 could not decide skips it for this many passes


class CenterGroups(NamedTuple):
    of_center: Any  # (b, k) the group of each centre
    panels_per_group: int
    per_center: bool  # all centres fit one panel, and each is a group of its own
    float32_passes: Any  # (b, n) uint8: for how many more passes each row skips int8
    max_candidates: int  # beyond which float32 is cheaper than exact distances


class GemmWorkspace(NamedTuple):
    """One thread's workspace."""

    unsure: Any  # the members whose label the bounds do not prove
    chosen: Any  # those of them that the current screen handles
    queued: Any  # (groups, block) the members to screen against each group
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
    tile: TileWorkspace
    pairs: Pairs

    @classmethod
    def of(cls, block: int, groups: int) -> "GemmWorkspace":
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
            TileWorkspace.of(),
            Pairs.of(block * PANEL),
        )


@helper
def _tighten(state: SearchState, row: int, group: int, bound: Any) -> None:
    at = row * state.lower.shape[2] + group
    write(state.lower, at, min(read(state.lower, at), bound))


@helper
def _enqueue(space: GemmWorkspace, group: int, member: int) -> None:
    size = read(space.queue_sizes, group)
    write(space.queued, group * space.queued.shape[1] + size, member)
    write(space.queue_sizes, group, size + 1)


@helper
def _unpruned(lower: Any, upper: Any, count: int) -> int:
    """A bit for each of the first `count` lower bounds that `upper` does not prune."""
    return ~simd.bitmask(is_pruned(lower, simd.splat(upper, F32_LANES))) & ((1 << count) - 1)


@helper
def _forget_lower_bounds(state: SearchState, row: int) -> None:
    groups, zeros = state.lower.shape[2], simd.splat(np.float32(0), F32_LANES)
    for first in range(0, groups, F32_LANES):
        store_part(state.lower, row * groups + first, zeros, groups - first)


@helper
def _find_unsure(state: SearchState, problem: int, base: int, size: int, unsure: Any) -> int:
    """Loosen a block's bounds by the drift, and list the members that they no longer decide."""
    groups, listed = state.lower.shape[2], 0
    if state.fresh[0]:
        for member in range(size):
            write(state.upper, base + member, np.inf)
            _forget_lower_bounds(state, base + member)
            write(unsure, member, member)
        return size
    # Update the block's lower bounds as one flat array. Row by row, each load would stall on the
    # masked store before it. `phase` is the group of the vector's first lane.
    phase, shift = 0, F32_LANES % groups
    for first in range(0, size * groups, F32_LANES):
        at, count = base * groups + first, size * groups - first
        drift = load(state.group_drift, problem * state.group_drift.shape[1] + phase, F32_LANES)
        lower = load_part(state.lower, at, count, F32_LANES)
        store_part(state.lower, at, loosen_lower(lower, drift), count)
        phase += shift if phase + shift < groups else shift - groups
    for member in range(size):
        row, is_open = base + member, 0
        drift = read(state.drift, problem * state.drift.shape[1] + read(state.labels, row))
        upper = loosen_upper(read(state.upper, row), drift)
        write(state.upper, row, upper)
        for first in range(0, groups, F32_LANES):
            count = min(F32_LANES, groups - first)
            lower = load_part(state.lower, row * groups + first, count, F32_LANES)
            is_open |= _unpruned(lower, upper, count)
        write(unsure, listed, member)
        listed += is_open != 0
    return listed


@helper
def _prune(
    state: SearchState,
    groups: CenterGroups,
    problem: int,
    row: int,
    member: int,
    space: GemmWorkspace,
) -> int:
    """Drop the candidates that a row's upper bound rules out, and return how many are left.

    The bound of a dropped one goes into the lower bound of its group.
    """
    start, kept, upper = member * _CANDIDATES, 0, read(state.upper, row)
    for at in range(start, start + read(space.candidate_counts, member)):
        center, low = read(space.candidates, at), read(space.candidate_lows, at)
        is_out = is_pruned(low, upper)
        group = read(groups.of_center, problem * state.centers.shape[1] + center)
        _tighten(state, row, group, low if is_out else FAR)
        write(space.candidates, start + kept, center)
        write(space.candidate_lows, start + kept, low)
        kept += not is_out
    return kept


@helper
def _add_candidates(
    state: SearchState,
    groups: CenterGroups,
    panels: Panels,
    panel: int,
    row: int,
    member: int,
    estimates: Any,
    space: GemmWorkspace,
) -> Any:
    """List a panel's centres that might be a row's nearest. Returns lower bounds on the others."""
    squares, lengths, own_errors = estimates
    count = np.int64(read(space.candidate_counts, member))
    if count > PANEL:
        if count != _GIVEN_UP:
            count = _prune(state, groups, panel // panels.words.shape[1], row, member, space)
        if count > PANEL:
            write(space.candidate_counts, member, _GIVEN_UP)
            return simd.splat(np.float32(0), PANEL)
    centers = load(panels.center_in, panel * PANEL, PANEL)
    eligible = centers >= 0
    if state.excluded.size:
        eligible = eligible & (centers != read(state.excluded, row))
    squares = simd.select(eligible, squares, np.inf)
    # `squares` were lowered by one error bound, so the true values are at most two above them.
    highs = simd.multiply_add(lengths, 2.5 * panels.layout.square_error, squares)
    upper = min(read(state.upper, row), simd.reduce_min(loosen_upper(simd.sqrt(highs), own_errors)))
    write(state.upper, row, upper)
    lows = gemm.lower_bounds(squares, own_errors)
    is_in = eligible & ~is_pruned(lows, simd.splat(upper, PANEL))
    start = member * _CANDIDATES
    simd.compress_store(space.candidate_lows, start + count, lows, is_in)
    end = simd.compress_store(space.candidates, start + count, centers, is_in)
    write(space.candidate_counts, member, end - start)
    return simd.select(is_in, FAR, simd.minimum(lows, FAR))


@helper
def _screen_group(
    state: SearchState,
    groups: CenterGroups,
    panels: Panels,
    rows: GemmRows,
    problem: int,
    first: int,
    group: int,
    space: GemmWorkspace,
) -> None:
    """Screen a group's centres against the members queued for it.

    The loops over rows do not branch on a distance, so the processor can overlap several rows.
    """
    stride, panel_count = panels.layout.stride, panels.words.shape[1]
    group_count = state.lower.shape[2]
    base, first_slot = problem * state.labels.shape[1] + first, first if rows.is_cache else 0
    size, queued = read(space.queue_sizes, group), group * space.queued.shape[1]
    write(space.queue_sizes, group, 0)
    for i in range(size):
        write(state.lower, (base + read(space.queued, queued + i)) * group_count + group, FAR)
    first_panel = problem * panel_count + group * groups.panels_per_group
    stop_panel = min(first_panel + groups.panels_per_group, (problem + 1) * panel_count)
    for panel in range(first_panel, stop_panel):
        hits = 0
        for tile in range(0, size, TILE_ROWS):
            for i in range(TILE_ROWS):
                member = read(space.queued, queued + min(tile + i, size - 1))
                write(space.tile.starts, i, (first_slot + member) * stride)
            gemm.multiply(rows, panels, panel, space.tile)
            for i in range(min(TILE_ROWS, size - tile)):
                member = read(space.queued, queued + tile + i)
                row, slot = base + member, first_slot + member
                squares = gemm.low_squares(rows, slot, panels, panel, space.tile, i)
                store(space.squares, (tile + i) * PANEL, squares)
                write(space.nearest, tile + i, simd.reduce_min(squares))
                write(space.errors, tile + i, gemm.largest_error(rows, slot, panels, panel))
                write(space.uppers, tile + i, read(state.upper, row))
        for at in range(0, size, F32_LANES):
            nearest = load(space.nearest, at, F32_LANES)
            lows = gemm.lower_bounds(nearest, load(space.errors, at, F32_LANES))
            is_out = is_pruned(lows, load(space.uppers, at, F32_LANES))
            places = simd.iota(np.int32(at), F32_LANES)
            store(space.nearest, at, simd.select(is_out, lows, FAR))
            hits = simd.compress_store(space.hits, hits, places, ~is_out & (places < size))
        for i in range(size if hits < size else 0):
            _tighten(state, base + read(space.queued, queued + i), group, read(space.nearest, i))
        for hit in range(hits):
            place = read(space.hits, hit)
            member = read(space.queued, queued + place)
            row, slot = base + member, first_slot + member
            estimates = (
                load(space.squares, place * PANEL, PANEL),
                gemm.squared_lengths(rows, slot, panels, panel),
                gemm.errors(rows, slot, panels, panel),
            )
            lows = _add_candidates(state, groups, panels, panel, row, member, estimates, space)
            if groups.per_center:
                store_part(state.lower, row * group_count, lows, group_count)
            else:
                _tighten(state, row, group, simd.reduce_min(lows))


@subroutine
def _screen(
    state: SearchState,
    groups: CenterGroups,
    panels: Panels,
    rows: GemmRows,
    problem: int,
    first: int,
    count: int,
    space: GemmWorkspace,
) -> None:
    """Find the candidates of the first `count` chosen members, starting in their own groups."""
    base = problem * state.labels.shape[1] + first
    group_count = 1 if groups.per_center else state.lower.shape[2]
    for is_own_group in (True, False):
        for i in range(count if is_own_group or group_count > 1 else 0):
            member, own = read(space.chosen, i), 0
            if group_count > 1 and not state.fresh[0]:
                label = read(state.labels, base + member)
                own = read(groups.of_center, problem * state.centers.shape[1] + label)
            if is_own_group:
                write(space.candidate_counts, member, 0)
                _enqueue(space, own, member)
                continue
            for start in range(0, group_count, F32_LANES):
                size = min(F32_LANES, group_count - start)
                at = (base + member) * group_count + start
                lower = load_part(state.lower, at, size, F32_LANES)
                pending = _unpruned(lower, read(state.upper, base + member), size)
                if start <= own < start + size:
                    pending &= ~(1 << (own - start))
                while pending:
                    _enqueue(space, start + simd.lowest_bit(pending), member)
                    pending &= pending - 1
        for group in range(group_count):
            _screen_group(state, groups, panels, rows, problem, first, group, space)


@helper
def _decide_pairs(
    state: SearchState, groups: CenterGroups, problem: int, count: int, pairs: Pairs
) -> None:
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
        row = problem * state.labels.shape[1] + own_row
        for pair in range(start, stop):
            low, high = exact_bounds(load(pairs.distances, pair, 1), state.frame)
            center = read(pairs.centers, pair)
            if pair == winner:
                write(state.labels, row, center - problem * state.centers.shape[1])
                store(state.upper, row, high)
            else:
                _tighten(state, row, read(groups.of_center, center), simd.reduce_min(low))
        start = stop


@kernel
def assign_gemm(
    queue: Any,
    stack: Source,
    state: SearchState,
    exact: ExactWorkspace,
    space: GemmWorkspace,
    groups: CenterGroups,
    screens: Any,
    first_screen: int,
) -> None:
    """`screens` are the (panels, rows) of int8 and of float32, used from `first_screen` on."""
    k, pairs, skips = state.centers.shape[1], space.pairs, groups.float32_passes
    for task in claimed(queue):
        problem, first, size = start_task(state, task)
        base = problem * state.labels.shape[1] + first
        source = table_of(stack, problem, state.labels.shape)
        first_row = table_start(stack, problem, state.labels.shape)
        unsure = _find_unsure(state, problem, base, size, space.unsure)
        paired = undecided = 0
        for screen in range(first_screen, 2):
            panels, rows = screens[screen]
            rows = encoded_from(rows, first_row, panels.layout)
            is_float32, chosen = screen == 1, 0
            for i in range(unsure):
                member = read(space.unsure, i)
                write(space.chosen, chosen, member)
                chosen += first_screen == 1 or (read(skips, base + member) > 0) == is_float32
            for i in range(chosen):
                member = read(space.chosen, i)
                if rows.is_cache:
                    prefetch_run(rows.stats, 4 * (first + member), 4)
                    stride = panels.layout.stride
                    prefetch_run(rows.words, (first + member) * stride, stride)
                else:
                    encode_row(source, first + member, state.frame, panels.layout, rows, member)
            _screen(state, groups, panels, rows, problem, first, chosen, space)

            for i in range(chosen):
                member = read(space.chosen, i)
                row, left = base + member, np.int64(read(space.candidate_counts, member))
                if 1 < left < _GIVEN_UP:
                    left = _prune(state, groups, problem, row, member, space)
                if is_float32 and first_screen == 0:
                    write(skips, row, read(skips, row) - 1)
                if left == 1:
                    write(state.labels, row, read(space.candidates, member * _CANDIDATES))
                elif not is_float32 and left > groups.max_candidates:
                    # The first centres say little about later ones, so int8 is tried again sooner.
                    write(skips, row, 1 if state.fresh[0] else _FLOAT32_PASSES)
                    _forget_lower_bounds(state, row)
                elif left > PANEL or not read(state.upper, row) < REACH:
                    write(exact.ids, undecided, first + member)
                    undecided += 1
                else:
                    prefetch_row(source.values, first + member, _PREFETCHED_COLUMNS)
                    for at in range(member * _CANDIDATES, member * _CANDIDATES + left):
                        write(pairs.rows, paired, first + member)
                        write(pairs.centers, paired, problem * k + read(space.candidates, at))
                        paired += 1
        measure_pairs(source, state.centers, pairs, paired, pairs.distances, 0)
        _decide_pairs(state, groups, problem, paired, pairs)
        label_exactly(source, state, problem, undecided, exact)
