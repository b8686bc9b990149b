"""Which of many candidates become centres in one round: the only sequential step of seeding."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpukmeans.backends.protocol import Array

if TYPE_CHECKING:
    from gpukmeans.backends.resident import Resident

MOST_TURNS = 1024  # in a round, which compares them all with each other


class Seeds(NamedTuple):
    """b growing sets of centres, whose sizes only the device need know."""

    centers: Array  # (b, k, d); places that are still free repeat the first centre
    counts: Array  # (b,) int64


class Candidates(NamedTuple):
    """What is known of a stack of b tables of m candidates each."""

    scores: Array  # (b, m) the highest goes first, and on a tie the lowest index
    distances: Array  # (b, m) to the centres so far; a candidate at 0 is passed over
    limits: Array  # (b, m) it is also passed over within this distance of one admitted before it
    turns: Array  # (b,) int64: so many get their turn, or fewer if the seeds are complete
    most_turns: int


def admit(rows: Resident, candidates: Candidates, seeds: Seeds) -> Array:
    """`Resident.admit`, by way of the host."""
    xp, (problems, k, _) = rows.xp, seeds.centers.shape
    scores, distances, limits, turns = map(rows.to_host, candidates[:4])
    added = xp.tile(seeds.centers[:, :1, :], (1, min(candidates.most_turns, k), 1))
    for problem in np.flatnonzero(turns).tolist():
        order = np.argsort(-scores[problem], kind="stable")[: turns[problem]]
        listed = rows.table_of(problem, problems).take(xp.asarray(order))
        is_open, count = distances[problem, order] > 0, int(seeds.counts[problem])
        for place in range(k - count):
            if not is_open.any():
                break
            turn = int(is_open.argmax())
            center, is_open[turn] = listed.take(xp.asarray([turn])).as_centers(), False
            added[problem, place, :] = seeds.centers[problem, count + place, :] = center[0, :]
            seeds.counts[problem] += 1
            if is_open.any():
                is_open &= rows.to_host(listed.least_distances(center)) > limits[problem, order]
    return added
