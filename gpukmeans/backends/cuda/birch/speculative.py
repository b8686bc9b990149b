"""Commit a batch of the leader phase all at once, by guessing what each row does and checking it.

Rows with the same guess form a *chain*. Playing the chains out gives each row a *version*: its
subcluster just after it has joined. Each row then chooses again, among the versions and the
untouched subclusters that it would have met. If all rows before it chose as they had guessed, its
choice is the true one. So the rows up to the first change of mind are right, and the new choices
are better guesses for another round.

A subcluster that the row at some place opens is known, until the commit, as count + that place.
That keeps the order of the subclusters, which breaks ties.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.birch import UNLABELLED, accepts, center_with, mass_and_scatter_with
from gpukmeans.backends.cuda.assign.direct import merged
from gpukmeans.backends.cuda.birch.batches import (
    COUNT,
    FINDINGS_BYTES,
    IS_FULL,
    LABELLED,
    UNKNOWN,
    Batch,
    extent,
    finding,
    merged_over_block,
)
from gpukmeans.backends.cuda.pairwise.distances import TILE_BYTES, fill_distances
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    WARP,
    Pointer,
    add_square,
    atomic_max,
    ballot,
    barrier,
    bit_count,
    lane,
    lowest_bit,
    my_tasks,
    shared,
    shifted,
    thread,
    warp_barrier,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, WARPS, Source, point, weight_of
from gpukmeans.backends.datatypes import BirchLimits, Subclusters

_THREADS = 1024
MOST_GUESSES = _THREADS
ROUNDS = 3
_LONGEST_CHAIN = 16  # a warp plays a chain out row by row; the batch is cut where one is longer


class Replay(NamedTuple):
    versions: Subclusters  # one for each row of the batch
    guesses: Pointer  # (rows,) int32: those that were played out
    next_rows: Pointer  # (rows,) int32: each one's next in its chain, the last to meet its version
    first_rows: Pointer  # (room,) int32: each subcluster's, if that row's guess bears it out
    distances: Pointer  # (rows, rows) to the versions
    doubtful: Pointer  # (ROUNDS,) uint32: how many rows at the end each round left in doubt


@helper
def _extent(source: Source, batch: Batch, replay: Replay, round_: int) -> tuple[int, int, int]:
    """Empty once a round has left no doubt."""
    start, size, count = extent(source, batch)
    is_done = round_ > 0 and replay.doubtful[round_ - 1] == 0
    return start, 0 if is_done else size, count


@helper
def _write_version(
    source: Source, row: int, old: Subclusters, at: int, new: Subclusters, place: int
) -> None:
    """The subcluster `at` with a row added, or the row alone if `at` is negative. By a warp."""
    width, weight = source.width, weight_of(source, row)
    mass, scatter, center = weight, 0.0, shifted(old.centers, max(at, 0) * width)
    if at >= 0:
        distance = 0.0
        for column in range(width):
            distance = add_square(distance, point(source, row, column) - center[column])
        mass, scatter = mass_and_scatter_with(old.mass[at], old.scatter[at], weight, distance)
    for column in range(lane(), width, WARP):
        value = point(source, row, column)
        if at >= 0:
            value = center_with(center[column], value, weight, mass)
        new.centers[place * width + column] = value
    if lane() == 0:
        new.mass[place], new.scatter[place] = mass, scatter
    warp_barrier()


@helper
def _next_with(guesses: Pointer, guess: Any, first: int, size: int) -> int:
    """The first row from `first` on with this guess, or `size`. By a warp."""
    for start in range(first, size, WARP):
        place = min(start + lane(), size - 1)
        votes = ballot(guesses[place] == guess)
        if votes:
            return start + lowest_bit(votes)
    return size


@kernel(THREADS, resident=2)
def play_chains(
    source: Source, leaders: Subclusters, batch: Batch, replay: Replay, round_: int
) -> None:
    """A warp to a row. That of a chain's first row plays all of it."""
    start, size, count = _extent(source, batch, replay, round_)
    for task in my_tasks(pieces(size, WARPS)):
        place = task * WARPS + (thread() >> 5)
        if place >= size:
            break
        guess = np.int64(batch.guesses[place])
        if lane() == 0:
            replay.guesses[place] = guess
        if guess == UNLABELLED or _next_with(batch.guesses, guess, 0, size) < place:
            continue
        if guess < count and lane() == 0:
            replay.first_rows[guess] = place
        versions, at = replay.versions, guess if guess < count else -1
        _write_version(source, start + place, leaders, at, versions, place)
        for length in range(1, _LONGEST_CHAIN + 1):
            at, place = place, _next_with(batch.guesses, guess, place + 1, size)
            if lane() == 0:
                replay.next_rows[at] = place
            if place == size or length == _LONGEST_CHAIN:
                break
            _write_version(source, start + place, versions, at, versions, place)
        if place < size and lane() == 0:
            atomic_max(replay.doubtful, round_, size - place)


@kernel(THREADS, TILE_BYTES, resident=2)
def measure_versions(source: Source, batch: Batch, replay: Replay, round_: int) -> None:
    start, size, _ = _extent(source, batch, replay, round_)
    centers = replay.versions.centers
    fill_distances(source, start, start + size, centers, size, replay.distances, batch.most_rows)


@helper
def _offered(
    found: Any,
    name: int,
    held: Subclusters,
    at: int,
    weight: float,
    distance: float,
    limits: BirchLimits,
) -> tuple[Any, float, float]:
    """A finding after one more subcluster. Its label is twice the name, and odd if that refuses."""
    if not distance <= found[1]:
        return found  # type: ignore[no-any-return]
    refuses = not accepts(held.mass[at], held.scatter[at], weight, distance, limits)
    if refuses and not limits.nearest_only:
        return found  # type: ignore[no-any-return]
    return merged(found, (np.int32(2 * name + refuses), distance, np.inf))


@helper
def _is_touched(replay: Replay, subcluster: int, place: int) -> bool:
    first = replay.first_rows[subcluster]
    return bool(first < place and replay.guesses[first] == subcluster)


@kernel(THREADS, FINDINGS_BYTES, resident=2)
def choose_again(
    source: Source,
    leaders: Subclusters,
    limits: BirchLimits,
    batch: Batch,
    replay: Replay,
    round_: int,
) -> None:
    """A block to a row."""
    start, size, count = _extent(source, batch, replay, round_)
    for place in my_tasks(size):
        weight, found = weight_of(source, start + place), (UNKNOWN, np.inf, np.inf)
        if weight == 0:
            continue
        for earlier in range(thread(), place, THREADS):
            name, distance = (
                replay.guesses[earlier],
                replay.distances[place * batch.most_rows + earlier],
            )
            if name != UNLABELLED and replay.next_rows[earlier] >= place:
                found = _offered(found, name, replay.versions, earlier, weight, distance, limits)
        found = merged_over_block(found)
        favourite, least, second = finding(batch.findings, place)
        if least < np.inf and not _is_touched(replay, favourite, place):
            found = _offered(found, favourite, leaders, favourite, weight, least, limits)
        elif second <= found[1] and second < np.inf:
            for j in range(thread(), count, THREADS):
                distance = batch.table[place * batch.room + j]
                if distance <= found[1] and distance < np.inf and not _is_touched(replay, j, place):
                    found = _offered(found, j, leaders, j, weight, distance, limits)
            found = merged_over_block(found)
        choice = count + place if found[0] & 1 else found[0] >> 1  # UNKNOWN is odd too
        if thread() == 0 and choice != replay.guesses[place]:
            batch.guesses[place] = choice
            atomic_max(replay.doubtful, round_, size - place)


@helper
def _opened_before(openings: Pointer, place: int) -> int:
    count = bit_count(openings[place >> 5] & ((1 << (place & (WARP - 1))) - 1))
    for warp in range(place >> 5):
        count += bit_count(openings[warp])
    return count


@kernel(_THREADS, 4 * (_THREADS + WARP + 1), resident=1)
def commit_guesses(
    source: Source,
    leaders: Subclusters,
    limits: BirchLimits,
    batch: Batch,
    replay: Replay,
    labels: Pointer,
) -> None:
    """One block, a thread to a row, commits those that are beyond doubt."""
    start, size, count = extent(source, batch)
    place, right = thread(), size - np.int64(replay.doubtful[ROUNDS - 1])
    targets, openings = shared(UNKNOWN, 0), shared(np.uint32(0), 4 * _THREADS)
    stop = shifted(targets, _THREADS + WARP)
    label = np.int64(replay.guesses[place]) if place < right else UNLABELLED
    opens = label == count + place
    votes = ballot(opens)
    if lane() == 0:
        openings[place >> 5] = votes
    if place == 0:
        stop[0] = right
    barrier()
    if label >= count:
        label = count + _opened_before(openings, label - count)
    if opens and label == max(count, limits.most):
        stop[0] = place
    barrier()
    committed = np.int64(stop[0])
    is_last = place < committed and label != UNLABELLED and replay.next_rows[place] >= committed
    targets[place] = label if is_last else UNKNOWN
    if place < committed:
        labels[start + place] = label
    if is_last:
        leaders.mass[label] = replay.versions.mass[place]
        leaders.scatter[label] = replay.versions.scatter[place]
    if place < ROUNDS:
        replay.doubtful[place] = 0
    if place == committed - 1:
        batch.progress[COUNT] = count + _opened_before(openings, place) + opens
        batch.progress[LABELLED] = start + committed
    if place == 0 and committed < right:
        batch.progress[IS_FULL] = 1
    barrier()
    for version in range(place >> 5, committed, WARP):
        for column in range(lane(), source.width if targets[version] != UNKNOWN else 0, WARP):
            value = replay.versions.centers[version * source.width + column]
            leaders.centers[targets[version] * source.width + column] = value
