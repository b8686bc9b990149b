"""The screen on a `lattice`: groups of centres sweep past tiles of rows, a row to each lane.

Each row keeps a lower bound for each group (Yinyang: Ding et al. 2015), and meets its own group and
those that might hold a nearer centre. Its three least keys then either prove its label, or leave
a *duel* of two exact distances, or send it to the float64 sweep.

A *member* is a row's position in its block. Everything but the sweep runs over whole blocks.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.bounds import beaten, lowered, raised
from gpukmeans.backends.cpu.distances import Pairs, measure_pairs, pad
from gpukmeans.backends.cpu.host import DOUBLES, SINGLES
from gpukmeans.backends.cpu.jit import helper, kernel, subroutine
from gpukmeans.backends.cpu.lattice import (
    LIMIT,
    NO_KEY,
    QUAD,
    CodedCenters,
    Lattice,
    encode_rows,
    lower_bounds,
    upper_bounds,
)
from gpukmeans.backends.cpu.memory import aligned
from gpukmeans.backends.cpu.simd import (
    add_pair_products,
    append,
    as_singles,
    as_words,
    bits,
    claimed,
    counting,
    gather,
    load,
    load_part,
    load_words,
    maximum,
    minimum,
    negated,
    read,
    select,
    splat,
    store,
    store_columns,
    store_part,
    write,
)
from gpukmeans.backends.cpu.source import Source, prefetch_run, table_of, table_start
from gpukmeans.backends.cpu.sweep import ExactSpace, Job, begin, label_exactly

TILE = 2 * SINGLES
_TOLERATED_SHARE = 16  # one row in so many may need the float64 sweep

# The planes of `GroupedSpace.state`, each with a number for every member.
_FOUND = 0  # three planes: the least keys in the group just met
_LEAST = 3  # three planes: the least keys of all groups met
_WINNING_GROUP, _SECOND_GROUP, _OWN_GROUP, _UNSURE, _UPPER = range(6, 11)


class GroupedSpace(NamedTuple):
    """One thread's room."""

    state: Any  # (planes, block)
    members: Any  # a list of them
    columns: Any  # a tile's words, transposed
    keys: Any  # (3, TILE)
    pairs: Pairs
    debt: Any  # (1,) rows sent to the float64 sweep, beyond the tolerated share

    @classmethod
    def of(cls, block: int, lattice: Lattice) -> "GroupedSpace":
        size = -(-block // TILE) * TILE + TILE + SINGLES  # planes must not be 4 KiB apart
        return cls(
            aligned((_UPPER + 1, size), np.int32),
            np.zeros(size, np.int32),
            aligned((lattice.words + DOUBLES, TILE), np.int32),
            aligned((3, TILE), np.int32),
            Pairs.of(2 * block),
            np.zeros(1, np.int64),
        )


class Block(NamedTuple):
    problem: int
    first: int  # row
    size: int
    base: int  # of its first row in the job's (b, n) arrays


@helper
def _get(space: GroupedSpace, plane: int, at: int) -> Any:
    return load(space.state, plane * space.state.shape[1] + at, SINGLES)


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
    zeros = splat(np.int32(0), SINGLES)
    for at in range(0, block.size, SINGLES):
        upper, own = splat(np.float32(np.inf), SINGLES), zeros
        if not fresh:
            labels = load_part(job.labels, block.base + at, block.size - at, SINGLES)
            upper = load_part(job.upper, block.base + at, block.size - at, SINGLES)
            upper = raised(upper, gather(job.drift, centers, labels))
            if groups > 1:
                own = gather(group_of, centers, labels)
        _put(space, _UPPER, at, upper)
        _put(space, _OWN_GROUP, at, own)
        _put(space, _UNSURE, at, zeros + int(fresh))
        for plane in (_FOUND, _LEAST, _LEAST + 1, _LEAST + 2):
            _put(space, plane, at, zeros + NO_KEY)
    for group in range(0 if fresh else groups):
        start, drift = _lower_start(job, block, group), job.group_drift[block.problem, group]
        for at in range(0, block.size, SINGLES):
            lower = lowered(load_part(job.lower, start + at, block.size - at, SINGLES), drift)
            store_part(job.lower, start + at, lower, block.size - at)
            is_out = beaten(lower, as_singles(_get(space, _UPPER, at)))
            _put(space, _UNSURE, at, select(is_out, _get(space, _UNSURE, at), 1))
    listed = 0
    for at in range(0, block.size, SINGLES):
        members = counting(np.int32(at), SINGLES)
        unsure = (_get(space, _UNSURE, at) > 0) & (members < block.size)
        _put(space, _UNSURE, at, select(unsure, zeros + 1, 0))
        listed = append(space.members, listed, members, unsure)
    return listed


@helper
def _list_meeting(job: Job, block: Block, group: int, space: GroupedSpace) -> int:
    start, listed = _lower_start(job, block, group), 0
    for at in range(0, block.size, SINGLES):
        lower = load_part(job.lower, start + at, block.size - at, SINGLES)
        is_open = negated(beaten(lower, as_singles(_get(space, _UPPER, at))))
        meets = (is_open | (_get(space, _OWN_GROUP, at) == group)) & (_get(space, _UNSURE, at) > 0)
        listed = append(space.members, listed, counting(np.int32(at), SINGLES), meets)
    return listed


@helper
def _stage(words: Any, lattice: Lattice, at: int, space: GroupedSpace) -> Any:
    """Transpose a tile of the listed rows. Returns their squared lengths, up to LIMIT²."""
    for lane in range(0, TILE, SINGLES):
        for word in range(0, lattice.words, DOUBLES):
            squares = load_words(words, space.members, at + lane, lattice.words, word)
            store_columns(space.columns, word * TILE + lane, TILE, squares)
    zeros = total = splat(np.int32(0), TILE)
    for word in range(lattice.words):
        pairs = load(space.columns, word * TILE, TILE)
        total = minimum(total + add_pair_products(zeros, pairs, pairs), LIMIT**2)
    return total


@helper
def _ranked(least: Any, key: Any) -> Any:
    first, second, third = least
    displaced = maximum(key, first)
    return (
        minimum(key, first),
        minimum(displaced, second),
        minimum(maximum(displaced, second), third),
    )


@helper
def _sweep(
    coded: CodedCenters, start: int, count: int, halves: Any, excluded: Any, columns: Any
) -> Any:
    """The staged rows' three least keys, among `count` places from `start`."""
    words, is_excluding = coded.words.shape[2], bits(excluded >= 0) != 0
    nothing = splat(NO_KEY, TILE)
    least = nothing, nothing, nothing
    for place in range(0, count, QUAD):
        sum0 = halves + read(coded.halves, start + place)
        sum1 = halves + read(coded.halves, start + place + 1)
        sum2 = halves + read(coded.halves, start + place + 2)
        sum3 = halves + read(coded.halves, start + place + 3)
        for word in range(words):
            x, at = load(columns, word * TILE, TILE), (start + place) * words + word * QUAD
            sum0 = add_pair_products(sum0, x, read(coded.words, at))
            sum1 = add_pair_products(sum1, x, read(coded.words, at + 1))
            sum2 = add_pair_products(sum2, x, read(coded.words, at + 2))
            sum3 = add_pair_products(sum3, x, read(coded.words, at + 3))
        if is_excluding:
            sum0 = select(excluded == place, nothing, sum0)
            sum1 = select(excluded == place + 1, nothing, sum1)
            sum2 = select(excluded == place + 2, nothing, sum2)
            sum3 = select(excluded == place + 3, nothing, sum3)
        least = _ranked(least, sum0 & ~coded.place_mask | place)
        least = _ranked(least, sum1 & ~coded.place_mask | (place + 1))
        least = _ranked(least, sum2 & ~coded.place_mask | (place + 2))
        least = _ranked(least, sum3 & ~coded.place_mask | (place + 3))
    return least


@subroutine
def _meet(
    job: Job,
    block: Block,
    group: int,
    listed: int,
    words: Any,
    lattice: Lattice,
    coded: CodedCenters,
    space: GroupedSpace,
) -> None:
    """Fill the `_FOUND` planes for the listed members."""
    places, first_place, stride = (
        coded.halves.shape[1],
        group * coded.group_size,
        space.state.shape[1],
    )
    start, count = block.problem * places + first_place, min(coded.group_size, places - first_place)
    pad(space.members, listed, TILE)
    for at in range(0, listed, TILE):
        if lattice.words >= SINGLES:
            for ahead in range(at + TILE, min(at + 2 * TILE, listed)):
                prefetch_run(words, read(space.members, ahead) * lattice.words, lattice.words)
        squares, excluded = _stage(words, lattice, at, space), splat(np.int32(-1), TILE)
        if job.excluded.size:
            centers = gather(job.excluded, block.base, load(space.members, at, TILE))
            excluded = gather(coded.place_of, block.problem * coded.place_of.shape[1], centers)
        least = _sweep(
            coded, start, count, (squares + 1) >> 1, excluded - first_place, space.columns
        )
        # Keys of zero prove nothing, so a row beyond the lattice goes on to the float64 sweep.
        is_inside = squares < LIMIT**2
        target, offset, spacing = space.keys, 0, TILE
        if listed == block.size:
            target, offset, spacing = space.state, at, stride
        store(target, offset, select(is_inside, least[0], 0))
        store(target, offset + spacing, select(is_inside, least[1], 0))
        store(target, offset + 2 * spacing, select(is_inside, least[2], 0))
        for lane in range(TILE if listed < block.size else 0):
            member = read(space.members, at + lane)
            for rank in range(3):
                write(space.state, rank * stride + member, read(space.keys, rank * TILE + lane))


@helper
def _merge(
    job: Job, block: Block, group: int, lattice: Lattice, coded: CodedCenters, space: GroupedSpace
) -> None:
    """Take the `_FOUND` keys into the `_LEAST`, and into the group's lower bounds."""
    start = _lower_start(job, block, group)
    for at in range(0, block.size, SINGLES):
        new1 = _get(space, _FOUND, at)
        has_met = new1 < NO_KEY
        new2 = select(has_met, _get(space, _FOUND + 1, at), NO_KEY)
        new3 = select(has_met, _get(space, _FOUND + 2, at), NO_KEY)
        _put(space, _FOUND, at, splat(NO_KEY, SINGLES))
        old1, old2 = _get(space, _LEAST, at), _get(space, _LEAST + 1, at)
        third = minimum(minimum(_get(space, _LEAST + 2, at), new3), maximum(old1, new2))
        _put(space, _LEAST, at, minimum(old1, new1))
        _put(space, _LEAST + 1, at, minimum(minimum(old2, new2), maximum(old1, new1)))
        _put(space, _LEAST + 2, at, minimum(third, maximum(old2, new1)))
        wins, winning = new1 < old1, _get(space, _WINNING_GROUP, at)
        second = select(new1 < old2, group, _get(space, _SECOND_GROUP, at))
        _put(space, _SECOND_GROUP, at, select(wins, select(new2 < old1, group, winning), second))
        _put(space, _WINNING_GROUP, at, select(wins, group, winning))
        if job.upper.size:
            lower = load_part(job.lower, start + at, block.size - at, SINGLES)
            lower = select(has_met, lower_bounds(new1, coded, lattice), lower)
            store_part(job.lower, start + at, lower, block.size - at)


@helper
def _decide(
    job: Job,
    block: Block,
    lattice: Lattice,
    coded: CodedCenters,
    space: GroupedSpace,
    exact: ExactSpace,
) -> tuple[int, int]:
    """Label the members by their least keys. Lists and counts the duels and the hopeless rows."""
    places, stride = block.problem * coded.halves.shape[1], space.state.shape[1]
    duels = hopeless = proven = 0
    for at in range(0, block.size, SINGLES):
        unsure, size = _get(space, _UNSURE, at) > 0, block.size - at
        best, group = _get(space, _LEAST, at), _get(space, _WINNING_GROUP, at)
        place = select(unsure, group * coded.group_size + (best & coded.place_mask), 0)
        winner, aged = gather(coded.center_in, places, place), as_singles(_get(space, _UPPER, at))
        # Whichever centre is nearest, it is no farther than the old one.
        upper = select(winner < 0, np.inf, minimum(upper_bounds(best, coded, lattice), aged))
        second = lower_bounds(_get(space, _LEAST + 1, at), coded, lattice)
        third = lower_bounds(_get(space, _LEAST + 2, at), coded, lattice)
        is_proven, has_two = unsure & beaten(second, upper), beaten(third, upper)
        labels = load_part(job.labels, block.base + at, size, SINGLES)
        store_part(job.labels, block.base + at, select(unsure, winner, labels), size)
        members = counting(np.int32(at), SINGLES)
        duels = append(space.members, duels, members, unsure & has_two & negated(is_proven))
        is_hopeless = unsure & negated(has_two)
        if bits(is_hopeless):
            hopeless = append(exact.ids, hopeless, counting(block.first + at, SINGLES), is_hopeless)
        if not job.upper.size:
            continue
        store_part(job.upper, block.base + at, select(unsure, upper, aged), size)
        # The winner's group is bounded by the second key. `_FOUND` has room to list them.
        if job.lower.shape[1] == 1:
            lower = load_part(job.lower, block.base + at, size, SINGLES)
            store_part(job.lower, block.base + at, select(is_proven, second, lower), size)
        else:
            append(space.state, stride + proven, group, is_proven)
            append(space.state, 2 * stride + proven, as_words(second), is_proven)
            proven = append(space.state, proven, members, is_proven)
    for i in range(proven):
        at = _lower_start(job, block, _one(space, 1, i)) + _one(space, 0, i)
        store(job.lower, at, load(space.state, 2 * stride + i, 1))
    return duels, hopeless


@helper
def _settle_duels(
    source: Source, job: Job, block: Block, duels: int, coded: CodedCenters, space: GroupedSpace
) -> None:
    pairs, centers = space.pairs, block.problem * job.centers.shape[1]
    for duel in range(duels):
        member = read(space.members, duel)
        place = _one(space, _SECOND_GROUP, member) * coded.group_size
        place += _one(space, _LEAST + 1, member) & coded.place_mask
        rival = read(coded.center_in, block.problem * coded.halves.shape[1] + place)
        rival, own = max(rival, ~rival), read(job.labels, block.base + member)
        for side in range(2):
            write(pairs.rows, 2 * duel + side, block.first + member)
        write(pairs.centers, 2 * duel, centers + min(own, rival))
        write(pairs.centers, 2 * duel + 1, centers + max(own, rival))
    measure_pairs(source, job.centers, pairs, 2 * duels, pairs.distances, 0)
    for duel in range(duels):
        side = read(pairs.distances, 2 * duel + 1) < read(pairs.distances, 2 * duel)
        label = read(pairs.centers, 2 * duel + side) - centers
        write(job.labels, block.base + read(space.members, duel), label)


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
    count = job.labels.shape[1]
    for task in claimed(queue):
        problem, first, size = begin(job, task)
        if coded.failed[0]:
            continue
        block = Block(problem, first, size, problem * count + first)
        source = table_of(stack, problem, job.labels.shape)
        listed = _find_unsure(job, block, group_of, space)
        slot = table_start(stack, problem, job.labels.shape) + first if is_cache else 0
        own_words = words[slot * lattice.words :]
        if not is_cache:
            encode_rows(source, first, space.members, listed, lattice, own_words)
        groups = job.lower.shape[1] if listed else 0
        for group in range(groups):
            if groups > 1 and not job.fresh[0]:
                listed = _list_meeting(job, block, group, space)
            if listed:
                _meet(job, block, group, listed, own_words, lattice, coded, space)
                _merge(job, block, group, lattice, coded, space)
        duels, hopeless = _decide(job, block, lattice, coded, space, exact)
        _settle_duels(source, job, block, duels, coded, space)
        space.debt[0] = max(0, space.debt[0] + hopeless - size // _TOLERATED_SHARE)
        if space.debt[0] > 2 * TILE + job.labels.size // (4 * _TOLERATED_SHARE):
            coded.failed[0] = True
        else:
            label_exactly(source, job, problem, hopeless, exact)
