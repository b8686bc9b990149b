"""Yinyang k-means (Ding et al. 2015) on the codes of `quantize_int16`, with one row in each lane.

Each row keeps a lower bound for each group of centres. A row whose label the bounds do not prove is
screened against its own group and those that might hold a nearer centre. Its two least keys usually
prove its label. If they do not, it is screened again to list the centres that the keys cannot rule
out, and exact distances decide among them. If that is needed too often, the kernel gives up.

A *member* is a row's position in its block. Only the dot products run over lists of members. All
other steps run over the whole block, under masks.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import is_pruned, loosen_lower, loosen_upper
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign.direct import ExactWorkspace, label_exactly
from gpukmeans.backends.cpu.assign.quantize_int16 import (
    ABSENT_KEY,
    LIMIT,
    NO_KEY,
    QUAD,
    Int16Centers,
    Int16Quantizer,
    encode_members,
    keys_of,
    lower_bounds,
    upper_bounds,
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
from gpukmeans.backends.cpu.pairwise.distances import Pairs, measure_pairs, pad
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import load, load_part, read, store, store_part, write
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_run, table_of, table_start
from gpukmeans.backends.cpu.runtime.task_queue import claimed

_OUTSIDE = -1  # the key of a row that is too long for the quantizer
_PAIRS = 512  # exact distances that are computed at a time; an estimate

# The rows of `Int16Workspace.planes`, each with a number for every member.
_FOUND, _FOUND_SECOND = 0, 1  # the least keys in the group just screened
_LEAST, _SECOND = 2, 3  # and in all groups so far
_OWN_GROUP, _UNSURE, _UPPER = range(4, 7)
# `_decide` lists the proven members in planes that it has finished with.
_PROVEN, _PROVEN_GROUP, _PROVEN_BOUND = _FOUND, _FOUND_SECOND, _SECOND


class Int16Workspace(NamedTuple):
    """One thread's workspace."""

    planes: Any  # (planes, block)
    members: Any  # the list that the current step works on
    columns: Any  # a tile's words, transposed
    keys: Any  # (2, TILE)
    pairs: Pairs
    nearest: Any  # (block,) the least exact distance so far
    budget: Budget

    @classmethod
    def of(cls, block: int, quantizer: Int16Quantizer, failed: np.ndarray) -> "Int16Workspace":
        # The last term keeps the planes from lying 4 KiB apart, where they would share cache sets.
        size = ceil_div(block, TILE) * TILE + TILE + F32_LANES
        return cls(
            aligned_zeros((_UPPER + 1, size), np.int32, np.empty),
            np.zeros(size, np.int32),
            aligned_zeros((quantizer.words + F64_LANES, TILE), np.int32, np.empty),
            aligned_zeros((2, TILE), np.int32),
            Pairs.of(_PAIRS + QUAD * TILE),
            np.empty(block),
            Budget.of(failed),
        )


class Codes(NamedTuple):
    """What a block is screened with."""

    quantizer: Int16Quantizer
    centers: Int16Centers
    words: Any  # of the block's rows


class Block(NamedTuple):
    problem: int
    first: int  # row
    size: int
    base: int  # of its first row in the state's (b, n) arrays


@helper
def _get(space: Int16Workspace, plane: int, at: int) -> Any:
    return load(space.planes, plane * space.planes.shape[1] + at, F32_LANES)


@helper
def _put(space: Int16Workspace, plane: int, at: int, vector: Any) -> None:
    store(space.planes, plane * space.planes.shape[1] + at, vector)


@helper
def _get_one(space: Int16Workspace, plane: int, member: int) -> Any:
    return read(space.planes, plane * space.planes.shape[1] + member)


@helper
def _lower_start(state: SearchState, block: Block, group: int) -> int:
    _, groups, count = state.lower.shape
    return (block.problem * groups + group) * count + block.first


@helper
def _find_unsure(state: SearchState, block: Block, group_of: Any, space: Int16Workspace) -> int:
    """Loosen a block's bounds by the drift, and list the members that they no longer decide."""
    fresh, groups, centers = state.fresh[0], state.lower.shape[1], block.problem * group_of.shape[1]
    zeros = simd.splat(np.int32(0), F32_LANES)
    for at in range(0, block.size, F32_LANES):
        upper, own = simd.splat(np.float32(np.inf), F32_LANES), zeros
        if not fresh:
            labels = load_part(state.labels, block.base + at, block.size - at, F32_LANES)
            upper = load_part(state.upper, block.base + at, block.size - at, F32_LANES)
            upper = loosen_upper(upper, simd.gather(state.drift, centers, labels))
            if groups > 1:
                own = simd.gather(group_of, centers, labels)
        _put(space, _UPPER, at, upper)
        _put(space, _OWN_GROUP, at, own)
        _put(space, _UNSURE, at, zeros + np.int32(fresh))
        for plane in (_FOUND, _LEAST, _SECOND):
            _put(space, plane, at, zeros + NO_KEY)
    for group in range(0 if fresh else groups):
        start, drift = _lower_start(state, block, group), state.group_drift[block.problem, group]
        for at in range(0, block.size, F32_LANES):
            lower = load_part(state.lower, start + at, block.size - at, F32_LANES)
            lower = loosen_lower(lower, drift)
            store_part(state.lower, start + at, lower, block.size - at)
            is_out = is_pruned(lower, simd.as_float32(_get(space, _UPPER, at)))
            _put(space, _UNSURE, at, simd.select(is_out, _get(space, _UNSURE, at), 1))
    listed = 0
    for at in range(0, block.size, F32_LANES):
        members = simd.iota(np.int32(at), F32_LANES)
        unsure = (_get(space, _UNSURE, at) > 0) & (members < block.size)
        _put(space, _UNSURE, at, simd.select(unsure, zeros + 1, 0))
        listed = simd.compress_store(space.members, listed, members, unsure)
    return listed


@helper
def _list_for_group(state: SearchState, block: Block, group: int, space: Int16Workspace) -> int:
    """List the unsure members that must be screened against a group, and return their number."""
    start, listed = _lower_start(state, block, group), 0
    for at in range(0, block.size, F32_LANES):
        lower = load_part(state.lower, start + at, block.size - at, F32_LANES)
        is_open = ~is_pruned(lower, simd.as_float32(_get(space, _UPPER, at)))
        is_own, members = _get(space, _OWN_GROUP, at) == group, simd.iota(np.int32(at), F32_LANES)
        is_needed = (is_open | is_own) & (_get(space, _UNSURE, at) > 0)
        listed = simd.compress_store(space.members, listed, members, is_needed)
    return listed


@helper
def _load_tile(
    state: SearchState, block: Block, screen: Codes, at: int, listed: int, space: Int16Workspace
) -> Any:
    """Transpose a tile of the listed rows.

    Returns their squared lengths, up to LIMIT², and the places of their excluded centres.
    """
    quantizer, codes, words = screen
    for lane in range(0, TILE, F32_LANES):
        for word in range(0, quantizer.words, F64_LANES):
            loaded = simd.load_words(words, space.members, at + lane, quantizer.words, word)
            simd.store_columns(space.columns, word * TILE + lane, TILE, loaded)
    if quantizer.words >= 2 * F32_LANES:
        for ahead in range(at + TILE, min(at + 2 * TILE, listed)):
            prefetch_run(words, read(space.members, ahead) * quantizer.words, quantizer.words)
    total = simd.splat(np.int32(0), TILE)
    for word in range(quantizer.words):
        total = add_squares(total, load(space.columns, word * TILE, TILE))
    if not state.excluded.size:
        return total, simd.splat(np.int32(-1), TILE)
    centers = simd.gather(state.excluded, block.base, load(space.members, at, TILE))
    return total, simd.gather(codes.place_of, block.problem * codes.place_of.shape[1], centers)


@helper
def _places(codes: Int16Centers, group: int) -> range:
    first = group * codes.group_size
    return range(first, min(first + codes.group_size, codes.biases.shape[1]), QUAD)


@helper
def _quad_keys(
    state: SearchState, codes: Int16Centers, problem: int, place: int, tile: Any, columns: Any
) -> Any:
    """The keys of the tile rows for the QUAD centres from `place` on."""
    squares, excluded = tile
    scores = quad_scores(codes, problem, place, (squares + 1) >> 1, columns, 0)
    if state.excluded.size:
        scores = without_excluded(scores, place, excluded)
    return (
        keys_of(scores[0], place, codes),
        keys_of(scores[1], place + 1, codes),
        keys_of(scores[2], place + 2, codes),
        keys_of(scores[3], place + 3, codes),
    )


@helper
def _find_least_keys(
    state: SearchState, block: Block, screen: Codes, group: int, listed: int, space: Int16Workspace
) -> None:
    """Find the listed members' two least keys in a group."""
    codes, stride = screen.centers, space.planes.shape[1]
    pad(space.members, listed, TILE)
    for at in range(0, listed, TILE):
        tile = _load_tile(state, block, screen, at, listed, space)
        least = second = simd.splat(NO_KEY, TILE)
        for place in _places(codes, group):
            found = _quad_keys(state, codes, block.problem, place, tile, space.columns)
            for i in range(QUAD):
                second = simd.minimum(simd.maximum(found[i], least), second)
                least = simd.minimum(found[i], least)
        least = simd.select(tile[0] < LIMIT**2, least, _OUTSIDE)
        if listed == block.size:
            _put(space, _FOUND, at, least)
            _put(space, _FOUND_SECOND, at, second)
            continue
        store(space.keys, 0, least)
        store(space.keys, TILE, second)
        for lane in range(TILE):
            member = read(space.members, at + lane)
            write(space.planes, _FOUND * stride + member, read(space.keys, lane))
            write(space.planes, _FOUND_SECOND * stride + member, read(space.keys, TILE + lane))


@helper
def _merge(
    state: SearchState, block: Block, screen: Codes, group: int, space: Int16Workspace
) -> None:
    """Merge a group's two least keys into the overall two, and renew the group's lower bounds."""
    (quantizer, codes, _), start = screen, _lower_start(state, block, group)
    for at in range(0, block.size, F32_LANES):
        found, least = _get(space, _FOUND, at), _get(space, _LEAST, at)
        is_screened = found < NO_KEY
        second = simd.select(is_screened, _get(space, _FOUND_SECOND, at), NO_KEY)
        second = simd.minimum(_get(space, _SECOND, at), second)
        second = simd.minimum(second, simd.maximum(least, found))
        _put(space, _FOUND, at, simd.splat(NO_KEY, F32_LANES))
        _put(space, _LEAST, at, simd.minimum(least, found))
        _put(space, _SECOND, at, second)
        if state.upper.size:
            lower = load_part(state.lower, start + at, block.size - at, F32_LANES)
            lower = simd.select(is_screened, lower_bounds(found, codes, quantizer), lower)
            store_part(state.lower, start + at, lower, block.size - at)


@helper
def _decide(
    state: SearchState, block: Block, screen: Codes, space: Int16Workspace, outside: Any
) -> Any:
    """Label the members by their least keys.

    Those whose label is not proven are listed in `space.members`, and the rows that int16 cannot
    handle in `outside`. Returns the lengths of both lists.
    """
    (quantizer, codes, _), stride = screen, space.planes.shape[1]
    places, zeros = block.problem * codes.biases.shape[1], simd.splat(np.int32(0), F32_LANES)
    listed = beyond = proven = 0
    for at in range(0, block.size, F32_LANES):
        unsure, size = _get(space, _UNSURE, at) > 0, block.size - at
        least, old_upper = _get(space, _LEAST, at), simd.as_float32(_get(space, _UPPER, at))
        place = simd.maximum(least, 0) & codes.place_mask
        winner = simd.gather(codes.center_in, places, place)
        is_outside = unsure & (((least | winner) < 0) | (least >= ABSENT_KEY))
        if simd.bitmask(is_outside):
            rows = simd.iota(block.first + at, F32_LANES)
            beyond = simd.compress_store(outside, beyond, rows, is_outside)
        labels = load_part(state.labels, block.base + at, size, F32_LANES)
        store_part(state.labels, block.base + at, simd.select(unsure, winner, labels), size)
        # Whichever centre is nearest, it is no farther than the old one.
        upper = simd.minimum(upper_bounds(least, codes, quantizer), old_upper)
        upper = simd.select(unsure, upper, old_upper)
        second = lower_bounds(_get(space, _SECOND, at), codes, quantizer)
        is_inside, members = (unsure & ~is_outside, simd.iota(np.int32(at), F32_LANES))
        is_proven = is_inside & is_pruned(second, upper)
        listed = simd.compress_store(space.members, listed, members, is_inside & ~is_proven)
        _put(space, _UNSURE, at, simd.select(is_inside & ~is_proven, zeros + 1, 0))
        _put(space, _OWN_GROUP, at, zeros - 1)
        _put(space, _UPPER, at, upper)
        if not state.upper.size:
            continue
        store_part(state.upper, block.base + at, upper, size)
        # The second key bounds the rest of the winner's group.
        if state.lower.shape[1] == 1:
            lower = load_part(state.lower, block.base + at, size, F32_LANES)
            store_part(state.lower, block.base + at, simd.select(is_proven, second, lower), size)
        else:
            quotient = (simd.convert(place, np.float32) + 0.5) / codes.group_size
            group = simd.convert(quotient, np.int32)
            simd.compress_store(space.planes, _PROVEN_GROUP * stride + proven, group, is_proven)
            bound = simd.as_int32(second)
            simd.compress_store(space.planes, _PROVEN_BOUND * stride + proven, bound, is_proven)
            start = _PROVEN * stride
            proven = simd.compress_store(space.planes, start + proven, members, is_proven) - start
    for i in range(proven):
        at = _lower_start(state, block, _get_one(space, _PROVEN_GROUP, i))
        at += _get_one(space, _PROVEN, i)
        store(state.lower, at, load(space.planes, _PROVEN_BOUND * stride + i, 1))
    return listed, beyond


@subroutine
def _keep_nearest(
    source: Source, state: SearchState, block: Block, paired: int, space: Int16Workspace
) -> None:
    """Compute the distances of the listed pairs, and relabel the rows where one is less."""
    pairs, centers = space.pairs, block.problem * state.centers.shape[1]
    measure_pairs(source, state.centers, pairs, paired, pairs.distances, 0)
    for pair in range(paired):
        member, label = read(pairs.rows, pair) - block.first, read(pairs.centers, pair) - centers
        distance, least = read(pairs.distances, pair), read(space.nearest, member)
        current = read(state.labels, block.base + member)
        wins = (distance < least) | ((distance == least) & (label < current))
        write(state.labels, block.base + member, label if wins else current)
        write(space.nearest, member, min(distance, least))


@helper
def _recheck(
    source: Source,
    state: SearchState,
    block: Block,
    screen: Codes,
    listed: int,
    space: Int16Workspace,
) -> None:
    """Label the listed members by exact distances to the centres that the keys do not rule out."""
    (quantizer, codes, _), pairs, paired = screen, space.pairs, 0
    groups, places = state.lower.shape[1], block.problem * codes.biases.shape[1]
    for i in range(listed):
        write(space.nearest, read(space.members, i), np.inf)
    for group in range(groups if listed else 0):
        if groups > 1:
            listed = _list_for_group(state, block, group, space)
        pad(space.members, listed, TILE)
        for at in range(0, listed, TILE):
            tile = _load_tile(state, block, screen, at, listed, space)
            members = load(space.members, at, TILE)
            bits = simd.gather(space.planes, _UPPER * space.planes.shape[1], members)
            upper = simd.as_float32(bits)
            present = (1 << min(TILE, listed - at)) - 1
            for place in _places(codes, group):
                found = _quad_keys(state, codes, block.problem, place, tile, space.columns)
                least = simd.minimum(found[0], found[1])
                least = simd.minimum(least, simd.minimum(found[2], found[3]))
                is_out = is_pruned(lower_bounds(least, codes, quantizer), upper)
                if not present & ~simd.bitmask(is_out):
                    continue
                for i in range(QUAD):
                    is_out = is_pruned(lower_bounds(found[i], codes, quantizer), upper)
                    pending = present & ~simd.bitmask(is_out | (found[i] >= ABSENT_KEY))
                    center = read(codes.center_in, places + place + i)
                    center = block.problem * state.centers.shape[1] + max(center, ~center)
                    while pending:
                        member = read(space.members, at + simd.lowest_bit(pending))
                        write(pairs.rows, paired, block.first + member)
                        write(pairs.centers, paired, center)
                        pending, paired = pending & (pending - 1), paired + 1
                if paired >= _PAIRS:
                    if not is_affordable(state, paired, space.budget):
                        return
                    _keep_nearest(source, state, block, paired, space)
                    paired = 0
    space.budget.excess[0] += paired
    _keep_nearest(source, state, block, paired, space)


@kernel
def assign_int16(
    queue: Any,
    stack: Source,
    state: SearchState,
    exact: ExactWorkspace,
    space: Int16Workspace,
    quantizer: Int16Quantizer,
    codes: Int16Centers,
    group_of: Any,
    words: Any,
    is_cache: bool,
) -> None:
    """`words` holds the codes of all rows if `is_cache`, and else is a buffer for one block."""
    for task in claimed(queue):
        problem, first, size = start_task(state, task)
        if space.budget.failed[0]:
            continue
        block = Block(problem, first, size, problem * state.labels.shape[1] + first)
        source = table_of(stack, problem, state.labels.shape)
        listed = _find_unsure(state, block, group_of, space)
        slot = table_start(stack, problem, state.labels.shape) + first if is_cache else 0
        screen = Codes(quantizer, codes, words[slot * quantizer.words :])
        if not is_cache:
            encode_members(source, first, space.members, listed, quantizer, words)
        groups = state.lower.shape[1] if listed else 0
        for group in range(groups):
            if groups > 1 and not state.fresh[0]:
                listed = _list_for_group(state, block, group, space)
            if listed:
                _find_least_keys(state, block, screen, group, listed, space)
                _merge(state, block, screen, group, space)
        listed, outside = _decide(state, block, screen, space, exact.ids)
        credit(state, size, space.budget)
        _recheck(source, state, block, screen, listed, space)
        if is_affordable(state, outside * state.centers.shape[1] // DIRECT_SPEEDUP, space.budget):
            label_exactly(source, state, problem, outside, exact)
