"""What the tensor-core screen knows of a row, and the verdict that follows from it."""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.bounds import beaten, lowered, raised
from gpukmeans.backends.cuda.compiler import helper
from gpukmeans.backends.cuda.groups import Groups, looked_up
from gpukmeans.backends.cuda.halves import CenterHalves, Gauge, distance_above, distance_below
from gpukmeans.backends.cuda.jobs import Job, Queue, enqueue, record, slot_of
from gpukmeans.backends.cuda.ptx import (
    Pointer,
    bits_of,
    float_of,
    greater,
    lesser,
    lowest_bit,
    my_problem,
    shifted,
)

_SIGN = 1 << 31


class Standing(NamedTuple):
    """Two candidates for a row, and a score that no other centre seen so far exceeds."""

    best: Any
    best_place: Any
    second: Any
    second_place: Any
    rest: Any


class Verdicts(NamedTuple):
    """Where the rows go that the screen cannot settle."""

    duels: Queue
    rivals: Pointer  # (b, n) int32
    undecided: Queue


@helper
def entered(standing: Standing, score: Any, place: Any, others: Any) -> Standing:
    """The standing after one more candidate, with a bound on the centres that it has beaten."""
    best, best_place, second, second_place, rest = standing
    runner_up = best_place if score > best else place
    return Standing(
        greater(best, score),
        place if score > best else best_place,
        greater(second, lesser(score, best)),
        runner_up if score > second else second_place,
        greater(rest, greater(others, lesser(score, second))),
    )


@helper
def standing_at(scores: Pointer, places: Pointer, at: int, step: int) -> Standing:
    return Standing(
        scores[at], places[at], scores[at + step], places[at + step], scores[at + 2 * step]
    )


@helper
def put(scores: Pointer, places: Pointer, at: int, step: int, standing: Standing) -> None:
    scores[at], places[at], scores[at + step], places[at + step], scores[at + 2 * step] = standing


@helper
def as_word(score: Any) -> Any:
    """Words in the order of their scores, since atomics have no maximum of floats."""
    bits = bits_of(score)
    return np.uint32(bits ^ np.uint32(np.uint32(np.int32(bits) >> 31) | np.uint32(_SIGN)))


@helper
def _as_score(word: Any) -> Any:
    return float_of(np.uint32(word ^ np.uint32(_SIGN) if word >= _SIGN else ~word))


@helper
def _lower(job: Job, gauge: Gauge, score: Any) -> Any:
    return lowered(distance_above(gauge, score), job.floor)


@helper
def bound_groups(
    job: Job, groups: Groups, gauge: Gauge, row: int, met: int, tops: Pointer, step: int
) -> None:
    """Renew a row's bounds for the groups that it has `met`, from their top scores `as_word`."""
    bounds = shifted(groups.lower, my_problem() * groups.number * job.size + row)
    while met:
        group = lowest_bit(met)
        bounds[group * job.size] = _lower(job, gauge, _as_score(tops[group * step]))
        met &= met - 1


@helper
def conclude(
    job: Job,
    groups: Groups,
    centers: CenterHalves,
    gauge: Gauge,
    row: int,
    standing: Standing,
    verdicts: Verdicts,
) -> None:
    """Follows `bound_groups`. Until a row is settled, its best centre counts in its group."""
    place = np.int64(standing.best_place)
    upper = raised(distance_below(gauge, centers, standing.best, place), job.floor)
    lower = _lower(job, gauge, greater(standing.second, standing.rest))
    if not beaten(lower, upper):
        lower = _lower(job, gauge, standing.rest)
        if beaten(lower, upper):
            rival = looked_up(groups.members, job.k, np.int64(standing.second_place))
            verdicts.rivals[slot_of(job, row)] = rival
            enqueue(job, verdicts.duels, row)
        else:
            enqueue(job, verdicts.undecided, row)
    elif groups.number > 1:
        group = my_problem() * groups.number + (place >> groups.shift)
        groups.lower[group * job.size + row] = lower
    record(job, row, looked_up(groups.members, job.k, place), upper, lower)
