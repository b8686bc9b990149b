"""Commit a batch of the leader phase in parallel, by guessing each row's label and checking it.

Rows with the same guess form a *chain*. Adding them to their subcluster in order gives each row a
*version*: the subcluster just after that row has joined. Each row then chooses again, among the
versions and the untouched subclusters that it would have seen. If all rows before it chose as they
had guessed, its choice is the true one. So the rows before the first changed choice are right, and
the new choices are better guesses for another round.

Until the commit, a subcluster that a row opens has the number count + the row's index in the batch.
That keeps the order of the subclusters, which breaks ties.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.birch import UNLABELLED, accepts, center_with, mass_and_scatter_with
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign import top2
from gpukmeans.backends.cuda.assign.top2 import Top2
from gpukmeans.backends.cuda.birch.batches import (
    COUNT,
    IS_FULL,
    LABELLED,
    TOP2_BYTES,
    UNKNOWN,
    LeaderBatch,
    extent,
    merge_block,
    read_top2,
)
from gpukmeans.backends.cuda.pairwise.distances import TILE_BYTES, fill_distances
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, WARPS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, shared, shifted
from gpukmeans.backends.cuda.runtime.source import Source, point, weight_of
from gpukmeans.backends.cuda.runtime.threads import WARP, lane, my_tasks, my_warp, thread
from gpukmeans.backends.datatypes import BirchLimits, Subclusters

_THREADS = 1024
MAX_GUESSES = _THREADS  # the commit has one block, with a thread for each row
# These two are estimates, and were not tuned by timing.
ROUNDS = 3
_LONGEST_CHAIN = 16  # a warp applies a chain row by row, so the batch is cut where one is longer


class Chains(NamedTuple):
    versions: Subclusters  # one for each row of the batch
    guesses: Pointer  # (rows,) int32: those that the versions were made from
    next_rows: Pointer  # (rows,) int32: the next row in the chain, the last that sees this version
    first_rows: Pointer  # (capacity,) int32: each chain's first row; stale unless its guess agrees
    distances: Pointer  # (rows, rows) to the versions
    unconfirmed: Pointer  # (ROUNDS,) uint32: how many rows at the end each round could not confirm


@helper
def _extent(
    source: Source, batch: LeaderBatch, chains: Chains, round_: int
) -> tuple[int, int, int]:
    """`extent`, but with a size of 0 once a round has confirmed all rows."""
    start, size, count = extent(source, batch)
    is_done = round_ > 0 and chains.unconfirmed[round_ - 1] == 0
    return start, 0 if is_done else size, count


@helper
def _write_version(
    source: Source, row: int, old: Subclusters, at: int, new: Subclusters, place: int
) -> None:
    """A warp writes the subcluster `at` with a row added, or the row alone if `at` is negative."""
    width, weight = source.width, weight_of(source, row)
    mass, scatter, center = weight, 0.0, shifted(old.centers, max(at, 0) * width)
    if at >= 0:
        distance = 0.0
        for column in range(width):
            distance = ptx.add_square(distance, point(source, row, column) - center[column])
        mass, scatter = mass_and_scatter_with(old.mass[at], old.scatter[at], weight, distance)
    for column in range(lane(), width, WARP):
        value = point(source, row, column)
        if at >= 0:
            value = center_with(center[column], value, weight, mass)
        new.centers[place * width + column] = value
    if lane() == 0:
        new.mass[place], new.scatter[place] = mass, scatter
    ptx.warp_barrier()


@helper
def _next_with(guesses: Pointer, guess: Any, first: int, size: int) -> int:
    """A warp finds the first row from `first` on that has this guess. Returns `size` if none."""
    for start in range(first, size, WARP):
        place = min(start + lane(), size - 1)
        votes = ptx.ballot(guesses[place] == guess)
        if votes:
            return start + ptx.lowest_bit(votes)
    return size


@kernel(THREADS, blocks_per_sm=2)
def apply_chains(
    source: Source, subclusters: Subclusters, batch: LeaderBatch, chains: Chains, round_: int
) -> None:
    """Each warp takes a row. If that is the first of its chain, it writes the chain's versions."""
    start, size, count = _extent(source, batch, chains, round_)
    for task in my_tasks(ceil_div(size, WARPS)):
        place = task * WARPS + my_warp()
        if place >= size:
            break
        guess = np.int64(batch.guesses[place])
        if lane() == 0:
            chains.guesses[place] = guess
        if guess == UNLABELLED or _next_with(batch.guesses, guess, 0, size) < place:
            continue
        if guess < count and lane() == 0:
            chains.first_rows[guess] = place
        versions, at = chains.versions, guess if guess < count else -1
        _write_version(source, start + place, subclusters, at, versions, place)
        for length in range(1, _LONGEST_CHAIN + 1):
            at, place = place, _next_with(batch.guesses, guess, place + 1, size)
            if lane() == 0:
                chains.next_rows[at] = place
            if place == size or length == _LONGEST_CHAIN:
                break
            _write_version(source, start + place, versions, at, versions, place)
        if place < size and lane() == 0:
            ptx.atomic_max(chains.unconfirmed, round_, size - place)


@kernel(THREADS, TILE_BYTES, blocks_per_sm=2)
def measure_versions(source: Source, batch: LeaderBatch, chains: Chains, round_: int) -> None:
    start, size, _ = _extent(source, batch, chains, round_)
    centers = chains.versions.centers
    fill_distances(source, start, start + size, centers, size, chains.distances, batch.max_rows)


@helper
def _consider(
    found: Any,
    number: int,
    held: Subclusters,
    at: int,
    weight: float,
    distance: float,
    limits: BirchLimits,
) -> Top2:
    """Merge one more subcluster into `found`.

    The label is twice the subcluster's number, plus 1 if it refuses the row.
    """
    if not distance <= found[1]:
        return found
    refuses = not accepts(held.mass[at], held.scatter[at], weight, distance, limits)
    if refuses and not limits.nearest_only:
        return found
    return top2.merge(found, (np.int32(2 * number + refuses), distance, np.inf))


@helper
def _is_touched(chains: Chains, subcluster: int, place: int) -> bool:
    """Whether a row before `place` in the batch has joined the subcluster."""
    first = chains.first_rows[subcluster]
    return bool(first < place and chains.guesses[first] == subcluster)


@kernel(THREADS, TOP2_BYTES, blocks_per_sm=2)
def choose_again(
    source: Source,
    subclusters: Subclusters,
    limits: BirchLimits,
    batch: LeaderBatch,
    chains: Chains,
    round_: int,
) -> None:
    """Each block takes a row, and replaces its guess if it now chooses differently."""
    start, size, count = _extent(source, batch, chains, round_)
    for place in my_tasks(size):
        weight, found = weight_of(source, start + place), (UNKNOWN, np.inf, np.inf)
        if weight == 0:
            continue
        for earlier in range(thread(), place, THREADS):
            number = chains.guesses[earlier]
            distance = chains.distances[place * batch.max_rows + earlier]
            if number != UNLABELLED and chains.next_rows[earlier] >= place:
                found = _consider(found, number, chains.versions, earlier, weight, distance, limits)
        found = merge_block(found)
        nearest, least, second = read_top2(batch.top2s, place)
        if least < np.inf and not _is_touched(chains, nearest, place):
            found = _consider(found, nearest, subclusters, nearest, weight, least, limits)
        elif second <= found[1] and second < np.inf:
            for j in range(thread(), count, THREADS):
                distance = batch.distances[place * batch.capacity + j]
                if distance <= found[1] and distance < np.inf and not _is_touched(chains, j, place):
                    found = _consider(found, j, subclusters, j, weight, distance, limits)
            found = merge_block(found)
        choice = count + place if found[0] & 1 else found[0] >> 1  # UNKNOWN is odd too
        if thread() == 0 and choice != chains.guesses[place]:
            batch.guesses[place] = choice
            ptx.atomic_max(chains.unconfirmed, round_, size - place)


@helper
def _opened_before(openings: Pointer, place: int) -> int:
    count = ptx.bit_count(openings[place >> 5] & ((1 << (place & (WARP - 1))) - 1))
    for warp in range(place >> 5):
        count += ptx.bit_count(openings[warp])
    return count


@kernel(_THREADS, 4 * (_THREADS + WARP + 1), blocks_per_sm=1)
def commit_guesses(
    source: Source,
    subclusters: Subclusters,
    limits: BirchLimits,
    batch: LeaderBatch,
    chains: Chains,
    labels: Pointer,
) -> None:
    """Commit the confirmed rows. There is one block, with a thread for each row."""
    start, size, count = extent(source, batch)
    place, right = thread(), size - np.int64(chains.unconfirmed[ROUNDS - 1])
    targets, openings = shared(UNKNOWN, 0), shared(np.uint32(0), 4 * _THREADS)
    stop = shifted(targets, _THREADS + WARP)
    label = np.int64(chains.guesses[place]) if place < right else UNLABELLED
    opens = label == count + place
    votes = ptx.ballot(opens)
    if lane() == 0:
        openings[place >> 5] = votes
    if place == 0:
        stop[0] = right
    ptx.barrier()
    if label >= count:
        label = count + _opened_before(openings, label - count)
    if opens and label == max(count, limits.max_subclusters):
        stop[0] = place
    ptx.barrier()
    committed = np.int64(stop[0])
    is_last = place < committed and label != UNLABELLED and chains.next_rows[place] >= committed
    targets[place] = label if is_last else UNKNOWN
    if place < committed:
        labels[start + place] = label
    if is_last:
        subclusters.mass[label] = chains.versions.mass[place]
        subclusters.scatter[label] = chains.versions.scatter[place]
    if place < ROUNDS:
        chains.unconfirmed[place] = 0
    if place == committed - 1:
        batch.progress[COUNT] = count + _opened_before(openings, place) + opens
        batch.progress[LABELLED] = start + committed
    if place == 0 and committed < right:
        batch.progress[IS_FULL] = 1
    ptx.barrier()
    for version in range(place >> 5, committed, WARP):
        for column in range(lane(), source.width if targets[version] != UNKNOWN else 0, WARP):
            value = chains.versions.centers[version * source.width + column]
            subclusters.centers[targets[version] * source.width + column] = value
