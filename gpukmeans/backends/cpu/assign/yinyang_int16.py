"""The screen on a `lattice`: groups of centres sweep past tiles of rows, a row to each lane.

Each row keeps a lower bound for each group (Yinyang: Ding et al. 2015), and meets its own group and
those that might hold a nearer centre. Its two least keys mostly prove its label. If they do not, it
meets the groups again, and exact distances decide among the centres that the keys cannot rule out.

A *member* is a row's position in its block. Everything but the sweep runs over whole blocks.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import is_pruned, loosen_lower, loosen_upper
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign.direct import ExactSpace, Job, begin, label_exactly
from gpukmeans.backends.cpu.assign.quantize_int16 import (
    ABSENT,
    ABSENT_KEY,
    LIMIT,
    NO_KEY,
    QUAD,
    CodedCenters,
    Lattice,
    encode_members,
    keys_of,
    lower_bounds,
    upper_bounds,
)
from gpukmeans.backends.cpu.pairwise.distances import Pairs, measure_pairs, pad
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.memory import aligned_zeros
from gpukmeans.backends.cpu.runtime.simd import (
    add_pair_products,
    as_float32,
    as_int32,
    bitmask,
    claimed,
    compress_store,
    convert,
    gather,
    iota,
    load,
    load_part,
    load_words,
    logical_not,
    lowest_bit,
    maximum,
    minimum,
    read,
    select,
    splat,
    store,
    store_columns,
    store_part,
    write,
)
from gpukmeans.backends.cpu.runtime.source import Source, prefetch_run, table_of, table_start

TILE = 2 * F32_LANES
_PAIRS = 512  # measured at a time
_OUTSIDE = -1  # the key of a row that is beyond the lattice

# The planes of `GroupedSpace.state`, each with a number for every member.
_FOUND, _FOUND_SECOND = 0, 1  # the least keys in the group just met
_LEAST, _SECOND = 2, 3  # and in all groups met
_OWN_GROUP, _UNSURE, _UPPER = range(4, 7)
# `_decide` lists the proven members in planes that it has finished with.
_PROVEN, _PROVEN_GROUP, _PROVEN_BOUND = _FOUND, _FOUND_SECOND, _SECOND


class GroupedSpace(NamedTuple):
    """One thread's room."""

    state: Any  # (planes, block)
    members: Any  # a list of them
    columns: Any  # a tile's words, transposed
    keys: Any  # (2, TILE)
    pairs: Pairs
    nearest: Any  # (block,) the least exact distance so far
    debt: Any  # (1,) exact distances measured, beyond the number that is tolerated
    failed: Any  # (1,) shared: set if the lattice does not suit the data, which ends the pass

    @classmethod
    def of(cls, block: int, lattice: Lattice, failed: np.ndarray) -> "GroupedSpace":
        size = ceil_div(block, TILE) * TILE + TILE + F32_LANES  # planes must not be 4 KiB apart
        return cls(
            aligned_zeros((_UPPER + 1, size), np.int32, np.empty),
            np.zeros(size, np.int32),
            aligned_zeros((lattice.words + F64_LANES, TILE), np.int32, np.empty),
            aligned_zeros((2, TILE), np.int32),
            Pairs.of(_PAIRS + QUAD * TILE),
            np.empty(block),
            np.zeros(1, np.int64),
            failed,
        )


class Block(NamedTuple):
    problem: int
    first: int  # row
    size: int
    base: int  # of its first row in the job's (b, n) arrays


@helper
def _get(space: GroupedSpace, plane: int, at: int) -> Any:
    return load(space.state, plane * space.state.shape[1] + at, F32_LANES)


@helper
def _put(space: GroupedSpace, plane: int, at: int, vector: Any) -> None:
    store(space.state, plane * space.state.shape[1] + at, vector)


@helper
def _one(space: GroupedSpace, plane: int, member: int) -> Any:
    return read(space.state, plane * space.state.shape[1] + member)


@helper
def _lower_start(job: Job, block: Block, group: int) -> int:
    _, groups, count = job.lower.shape
    return (block.problem * groups + group) * count + block.first


@helper
def _find_unsure(job: Job, block: Block, group_of: Any, space: GroupedSpace) -> int:
    """Age a block's bounds, and list the members whose label they no longer prove."""
    fresh, groups, centers = job.fresh[0], job.lower.shape[1], block.problem * group_of.shape[1]
    zeros = splat(np.int32(0), F32_LANES)
    for at in range(0, block.size, F32_LANES):
        upper, own = splat(np.float32(np.inf), F32_LANES), zeros
        if not fresh:
            labels = load_part(job.labels, block.base + at, block.size - at, F32_LANES)
            upper = load_part(job.upper, block.base + at, block.size - at, F32_LANES)
            upper = loosen_upper(upper, gather(job.drift, centers, labels))
            if groups > 1:
                own = gather(group_of, centers, labels)
        _put(space, _UPPER, at, upper)
        _put(space, _OWN_GROUP, at, own)
        _put(space, _UNSURE, at, zeros + int(fresh))
        for plane in (_FOUND, _LEAST, _SECOND):
            _put(space, plane, at, zeros + NO_KEY)
    for group in range(0 if fresh else groups):
        start, drift = _lower_start(job, block, group), job.group_drift[block.problem, group]
        for at in range(0, block.size, F32_LANES):
            lower = loosen_lower(
                load_part(job.lower, start + at, block.size - at, F32_LANES), drift
            )
            store_part(job.lower, start + at, lower, block.size - at)
            is_out = is_pruned(lower, as_float32(_get(space, _UPPER, at)))
            _put(space, _UNSURE, at, select(is_out, _get(space, _UNSURE, at), 1))
    listed = 0
    for at in range(0, block.size, F32_LANES):
        members = iota(np.int32(at), F32_LANES)
        unsure = (_get(space, _UNSURE, at) > 0) & (members < block.size)
        _put(space, _UNSURE, at, select(unsure, zeros + 1, 0))
        listed = compress_store(space.members, listed, members, unsure)
    return listed


@helper
def _list_meeting(job: Job, block: Block, group: int, space: GroupedSpace) -> int:
    start, listed = _lower_start(job, block, group), 0
    for at in range(0, block.size, F32_LANES):
        lower = load_part(job.lower, start + at, block.size - at, F32_LANES)
        is_open = logical_not(is_pruned(lower, as_float32(_get(space, _UPPER, at))))
        meets = (is_open | (_get(space, _OWN_GROUP, at) == group)) & (_get(space, _UNSURE, at) > 0)
        listed = compress_store(space.members, listed, iota(np.int32(at), F32_LANES), meets)
    return listed


@helper
def _stage(job: Job, block: Block, screen: Any, at: int, listed: int, space: GroupedSpace) -> Any:
    """Transpose a tile of the listed rows.

    Returns their squared lengths, up to LIMIT², and the places that they pass over.
    """
    lattice, coded, words = screen
    for lane in range(0, TILE, F32_LANES):
        for word in range(0, lattice.words, F64_LANES):
            squares = load_words(words, space.members, at + lane, lattice.words, word)
            store_columns(space.columns, word * TILE + lane, TILE, squares)
    if lattice.words >= 2 * F32_LANES:
        for ahead in range(at + TILE, min(at + 2 * TILE, listed)):
            prefetch_run(words, read(space.members, ahead) * lattice.words, lattice.words)
    zeros = total = splat(np.int32(0), TILE)
    for word in range(lattice.words):
        pairs = load(space.columns, word * TILE, TILE)
        total = minimum(total + add_pair_products(zeros, pairs, pairs), LIMIT**2)
    if not job.excluded.size:
        return total, zeros - 1
    centers = gather(job.excluded, block.base, load(space.members, at, TILE))
    return total, gather(coded.place_of, block.problem * coded.place_of.shape[1], centers)


@helper
def _places(coded: CodedCenters, group: int) -> range:
    first = group * coded.group_size
    return range(first, min(first + coded.group_size, coded.halves.shape[1]), QUAD)


@helper
def _quad_keys(
    job: Job, coded: CodedCenters, problem: int, place: int, staged: Any, columns: Any
) -> Any:
    """Those of the staged rows, for the centres from `place` on."""
    (squares, excluded), words = staged, coded.words.shape[2]
    start, halves = problem * coded.halves.shape[1] + place, (squares + 1) >> 1
    sum0, sum1 = halves + read(coded.halves, start), halves + read(coded.halves, start + 1)
    sum2, sum3 = halves + read(coded.halves, start + 2), halves + read(coded.halves, start + 3)
    for word in range(words):
        x, at = load(columns, word * TILE, TILE), start * words + word * QUAD
        sum0 = add_pair_products(sum0, x, read(coded.words, at))
        sum1 = add_pair_products(sum1, x, read(coded.words, at + 1))
        sum2 = add_pair_products(sum2, x, read(coded.words, at + 2))
        sum3 = add_pair_products(sum3, x, read(coded.words, at + 3))
    if job.excluded.size:
        sum0 = select(excluded == place, ABSENT, sum0)
        sum1 = select(excluded == place + 1, ABSENT, sum1)
        sum2 = select(excluded == place + 2, ABSENT, sum2)
        sum3 = select(excluded == place + 3, ABSENT, sum3)
    return (
        keys_of(sum0, place, coded),
        keys_of(sum1, place + 1, coded),
        keys_of(sum2, place + 2, coded),
        keys_of(sum3, place + 3, coded),
    )


@helper
def _meet(
    job: Job, block: Block, screen: Any, group: int, listed: int, space: GroupedSpace
) -> None:
    """Find the listed members' two least keys in a group."""
    coded, stride = screen[1], space.state.shape[1]
    pad(space.members, listed, TILE)
    for at in range(0, listed, TILE):
        staged = _stage(job, block, screen, at, listed, space)
        least = second = splat(NO_KEY, TILE)
        for place in _places(coded, group):
            found = _quad_keys(job, coded, block.problem, place, staged, space.columns)
            for i in range(QUAD):
                least, second = minimum(found[i], least), minimum(maximum(found[i], least), second)
        least = select(staged[0] < LIMIT**2, least, _OUTSIDE)
        if listed == block.size:
            _put(space, _FOUND, at, least)
            _put(space, _FOUND_SECOND, at, second)
            continue
        store(space.keys, 0, least)
        store(space.keys, TILE, second)
        for lane in range(TILE):
            member = read(space.members, at + lane)
            write(space.state, _FOUND * stride + member, read(space.keys, lane))
            write(space.state, _FOUND_SECOND * stride + member, read(space.keys, TILE + lane))


@helper
def _merge(job: Job, block: Block, screen: Any, group: int, space: GroupedSpace) -> None:
    """Take the keys that were found into the least of all, and into the group's lower bounds."""
    (lattice, coded, _), start = screen, _lower_start(job, block, group)
    for at in range(0, block.size, F32_LANES):
        found, least = _get(space, _FOUND, at), _get(space, _LEAST, at)
        has_met = found < NO_KEY
        second = select(has_met, _get(space, _FOUND_SECOND, at), NO_KEY)
        second = minimum(minimum(_get(space, _SECOND, at), second), maximum(least, found))
        _put(space, _FOUND, at, splat(NO_KEY, F32_LANES))
        _put(space, _LEAST, at, minimum(least, found))
        _put(space, _SECOND, at, second)
        if job.upper.size:
            lower = load_part(job.lower, start + at, block.size - at, F32_LANES)
            lower = select(has_met, lower_bounds(found, coded, lattice), lower)
            store_part(job.lower, start + at, lower, block.size - at)


@helper
def _decide(job: Job, block: Block, screen: Any, space: GroupedSpace, outside: Any) -> Any:
    """Label the members by their keys. Lists and counts those still unsure, and the `outside`."""
    (lattice, coded, _), stride = screen, space.state.shape[1]
    places, zeros = block.problem * coded.halves.shape[1], splat(np.int32(0), F32_LANES)
    listed = beyond = proven = 0
    for at in range(0, block.size, F32_LANES):
        unsure, size = _get(space, _UNSURE, at) > 0, block.size - at
        least, aged = _get(space, _LEAST, at), as_float32(_get(space, _UPPER, at))
        place = maximum(least, 0) & coded.place_mask
        winner = gather(coded.center_in, places, place)
        is_outside = unsure & (((least | winner) < 0) | (least >= ABSENT_KEY))
        if bitmask(is_outside):
            beyond = compress_store(outside, beyond, iota(block.first + at, F32_LANES), is_outside)
        labels = load_part(job.labels, block.base + at, size, F32_LANES)
        store_part(job.labels, block.base + at, select(unsure, winner, labels), size)
        # Whichever centre is nearest, it is no farther than the old one.
        upper = select(unsure, minimum(upper_bounds(least, coded, lattice), aged), aged)
        second = lower_bounds(_get(space, _SECOND, at), coded, lattice)
        is_inside, members = unsure & logical_not(is_outside), iota(np.int32(at), F32_LANES)
        is_proven = is_inside & is_pruned(second, upper)
        listed = compress_store(space.members, listed, members, is_inside & logical_not(is_proven))
        _put(space, _UNSURE, at, select(is_inside & logical_not(is_proven), zeros + 1, 0))
        _put(space, _OWN_GROUP, at, zeros - 1)
        _put(space, _UPPER, at, upper)
        if not job.upper.size:
            continue
        store_part(job.upper, block.base + at, upper, size)
        # The second key bounds the rest of the winner's group.
        if job.lower.shape[1] == 1:
            lower = load_part(job.lower, block.base + at, size, F32_LANES)
            store_part(job.lower, block.base + at, select(is_proven, second, lower), size)
        else:
            group = convert((convert(place, np.float32) + 0.5) / coded.group_size, np.int32)
            compress_store(space.state, _PROVEN_GROUP * stride + proven, group, is_proven)
            compress_store(
                space.state, _PROVEN_BOUND * stride + proven, as_int32(second), is_proven
            )
            proven = compress_store(space.state, _PROVEN * stride + proven, members, is_proven)
            proven -= _PROVEN * stride
    for i in range(proven):
        at = _lower_start(job, block, _one(space, _PROVEN_GROUP, i)) + _one(space, _PROVEN, i)
        store(job.lower, at, load(space.state, _PROVEN_BOUND * stride + i, 1))
    return listed, beyond


@subroutine
def _keep_nearest(source: Source, job: Job, block: Block, paired: int, space: GroupedSpace) -> None:
    pairs, centers = space.pairs, block.problem * job.centers.shape[1]
    measure_pairs(source, job.centers, pairs, paired, pairs.distances, 0)
    for pair in range(paired):
        member, label = read(pairs.rows, pair) - block.first, read(pairs.centers, pair) - centers
        distance, least = read(pairs.distances, pair), read(space.nearest, member)
        holder = read(job.labels, block.base + member)
        wins = (distance < least) | ((distance == least) & (label < holder))
        write(job.labels, block.base + member, label if wins else holder)
        write(space.nearest, member, min(distance, least))


@helper
def _is_affordable(job: Job, distances: int, space: GroupedSpace) -> bool:
    """Book exact distances. Too many, and another route would be faster."""
    space.debt[0] += distances
    if space.debt[0] > _tolerated(job, job.labels.size // 4 + 256):
        space.failed[0] = True
    return not space.failed[0]


@helper
def _tolerated(job: Job, rows: int) -> int:
    """Exact distances for so many rows: they cost about what a float32 screen would."""
    return rows * (job.centers.shape[1] + 96) // 48


@helper
def _recheck(
    source: Source, job: Job, block: Block, screen: Any, listed: int, space: GroupedSpace
) -> None:
    """Label the listed members by exact distances to the centres that their keys leave in."""
    (lattice, coded, _), pairs, paired = screen, space.pairs, 0
    groups, places = job.lower.shape[1], block.problem * coded.halves.shape[1]
    for i in range(listed):
        write(space.nearest, read(space.members, i), np.inf)
    for group in range(groups if listed else 0):
        if groups > 1:
            listed = _list_meeting(job, block, group, space)
        pad(space.members, listed, TILE)
        for at in range(0, listed, TILE):
            staged = _stage(job, block, screen, at, listed, space)
            members = load(space.members, at, TILE)
            upper = as_float32(gather(space.state, _UPPER * space.state.shape[1], members))
            present = (1 << min(TILE, listed - at)) - 1
            for place in _places(coded, group):
                found = _quad_keys(job, coded, block.problem, place, staged, space.columns)
                least = minimum(minimum(found[0], found[1]), minimum(found[2], found[3]))
                if not present & ~bitmask(is_pruned(lower_bounds(least, coded, lattice), upper)):
                    continue
                for i in range(QUAD):
                    is_out = is_pruned(lower_bounds(found[i], coded, lattice), upper)
                    pending = present & ~bitmask(is_out | (found[i] >= ABSENT_KEY))
                    center = read(coded.center_in, places + place + i)
                    center = block.problem * job.centers.shape[1] + max(center, ~center)
                    while pending:
                        member = read(space.members, at + lowest_bit(pending))
                        write(pairs.rows, paired, block.first + member)
                        write(pairs.centers, paired, center)
                        pending, paired = pending & (pending - 1), paired + 1
                if paired >= _PAIRS:
                    if not _is_affordable(job, paired, space):
                        return
                    _keep_nearest(source, job, block, paired, space)
                    paired = 0
    space.debt[0] += paired
    _keep_nearest(source, job, block, paired, space)


@kernel
def screen_grouped(
    queue: Any,
    stack: Source,
    job: Job,
    exact: ExactSpace,
    space: GroupedSpace,
    lattice: Lattice,
    coded: CodedCenters,
    group_of: Any,
    words: Any,
    is_cache: bool,
) -> None:
    """`words` holds the codes of all rows if it `is_cache`, and is room for a block otherwise."""
    for task in claimed(queue):
        problem, first, size = begin(job, task)
        if space.failed[0]:
            continue
        block = Block(problem, first, size, problem * job.labels.shape[1] + first)
        source = table_of(stack, problem, job.labels.shape)
        listed = _find_unsure(job, block, group_of, space)
        slot = table_start(stack, problem, job.labels.shape) + first if is_cache else 0
        screen = lattice, coded, words[slot * lattice.words :]
        if not is_cache:
            encode_members(source, first, space.members, listed, lattice, words)
        groups = job.lower.shape[1] if listed else 0
        for group in range(groups):
            if groups > 1 and not job.fresh[0]:
                listed = _list_meeting(job, block, group, space)
            if listed:
                _meet(job, block, screen, group, listed, space)
                _merge(job, block, screen, group, space)
        listed, outside = _decide(job, block, screen, space, exact.ids)
        space.debt[0] = max(0, space.debt[0] - _tolerated(job, size))
        _recheck(source, job, block, screen, listed, space)
        # The float64 sweep shares each row's reading among the centres.
        if _is_affordable(job, outside * job.centers.shape[1] // 3, space):
            label_exactly(source, job, problem, outside, exact)
