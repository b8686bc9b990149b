"""Farthest-point traversal (Gonzalez 1985), for seeding and for refilling empty clusters.

Distances only fall as centres are added. So the traversal can go on among the far rows alone, with
no pass over the others, for as long as its next row beats every row that was left out. Steps are
taken in bursts, without waiting to see whether they still count.
"""

import numpy as np

from gpukmeans.algorithms.sampling import centers_on
from gpukmeans.backends.protocol import Array, Rows
from gpukmeans.backends.resident import Resident

_FAR_SHARE = 16
_FAR_ROWS = 256, 16384
_FAR_VALUES = 1 << 20  # narrow rows can be more
_LEAST_BURST = 2


def farthest_centers(rows: Rows, centers: Array, count: int) -> Array:
    """Up to `count` more (m, d) centres, each on the first row that is farthest from all before.

    There are fewer once every row of positive weight has a centre on it.
    """
    xp, coverage, touching = rows.xp, rows.cover(), touching_distance(rows)
    most = max(_FAR_ROWS[1], _FAR_VALUES // (rows.shape[1] + 4))
    about = min(max(rows.shape[0] // _FAR_SHARE, _FAR_ROWS[0]), most)
    found, burst = [centers[:0, :]], _LEAST_BURST
    while count > 0:
        coverage.extend(centers[None, ...])
        (ids, distances), floor = coverage.farthest(about)
        floor = max(floor, touching)
        steps, reaches = _steps(rows.take(ids), distances[None, :], floor, count, burst)
        if reaches[0, 0] <= touching:
            break
        # The first step is on the very farthest row, even if others tie with it.
        centers = steps[0, : max(1, int(np.count_nonzero(reaches > floor))), :]
        found.append(centers)
        count, burst = count - centers.shape[0], centers.shape[0] + _LEAST_BURST
    return xp.concat(found)


def farthest_in_each(rows: Resident, starts: Array, k: int) -> Array:
    """(b, k, d) centres from (b, 1, d) `starts`, with all rows taken as far."""
    if k == 1:
        return starts
    xp, distances, touching = rows.xp, rows.lowered(None, starts), touching_distance(rows)
    if rows.weights is not None:
        distances = xp.where(rows.by_problem(rows.weights, starts.shape[0]) > 0, distances, 0.0)
    steps, reaches = _steps(rows, distances, touching, k - 1, k)
    steps = xp.where(xp.asarray(reaches > touching)[..., None], steps, starts)
    return xp.concat([starts, steps], axis=1)


def _steps(
    far: Resident, distances: Array, floor: float, count: int, burst: int
) -> tuple[Array, np.ndarray]:
    """(b, m, d) centres on the farthest rows, and how far those were: `count` of them, or fewer if
    the last are within `floor` in every problem.
    """
    xp, problems = far.xp, distances.shape[0]
    firsts = xp.asarray(far.first_id(np.arange(problems)[:, None], problems))
    steps: list[Array] = []
    reaches: list[Array] = []
    while True:
        for _ in range(min(burst, count - len(steps))):
            if steps:
                distances = far.lowered(distances, steps[-1])
            ids = xp.argmax(distances, axis=1, keepdims=True)
            reaches.append(xp.max(distances, axis=1, keepdims=True))
            steps.append(centers_on(far.take(ids + firsts)))
        known = far.to_host(xp.concat(reaches, axis=1))
        if len(steps) == count or known[:, -1].max() <= floor:
            return xp.concat(steps, axis=1), known
        burst = max(_LEAST_BURST, len(steps) // 2)


def touching_distance(rows: Rows) -> float:
    """The distance within which a centre is on a row. Unit centres are rounded off their rows."""
    if not rows.setting.cosine:
        return 0.0
    return (2.0**-23 * rows.narrow + 2.0**-52 * (rows.shape[1] + 4)) ** 2
