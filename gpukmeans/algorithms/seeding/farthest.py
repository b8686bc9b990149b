"""Farthest-point traversal (Gonzalez 1985), for seeding and for refilling empty clusters.

Distances only fall as centres are added. So the traversal can go on among the far rows alone, with
no pass over the others, for as long as its next row beats every row that was left out. Steps are
taken in bursts, without waiting to see whether they still count.
"""

import numpy as np

from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import MinDistances, ResidentRows, Rows

_FAR_SHARE = 16
_FAR_ROWS = 256, 16384
_FAR_VALUES = 1 << 20  # narrow rows can be more
_LEAST_BURST = 2
_QUEUED_BURST = 16  # on a GPU, so many steps take about as long as one wait


def farthest_centers(
    rows: Rows, centers: Array, count: int, min_distances: MinDistances | None = None
) -> Array:
    """Up to `count` more (m, d) centres, each on the first row that is farthest from all before.

    There are fewer once every row of positive weight has a centre on it. A `min_distances` by the
    `centers` spares a pass.
    """
    xp, touching, is_covered = rows.xp, touching_distance(rows), min_distances is not None
    min_distances = min_distances or rows.new_min_distances()
    most = max(_FAR_ROWS[1], _FAR_VALUES // (rows.shape[1] + 4))
    about = min(max(rows.shape[0] // _FAR_SHARE, _FAR_ROWS[0]), most)
    found, burst = [centers[:0, :]], _QUEUED_BURST if rows.is_asynchronous else _LEAST_BURST
    while count > 0:
        if not is_covered:
            min_distances.extend(centers[None, ...])
        (ids, distances), floor = min_distances.farthest(about)
        floor = max(floor, touching)
        steps, reaches = _steps(rows.take(ids), distances[None, :], floor, count, burst)
        if reaches[0, 0] <= touching:
            break
        # The first step is on the very farthest row, even if others tie with it.
        centers = steps[0, : max(1, int(np.count_nonzero(reaches > floor))), :]
        found.append(centers)
        is_covered = False
        count, burst = count - centers.shape[0], centers.shape[0] + _LEAST_BURST
    return xp.concat(found)


def farthest_in_each(rows: ResidentRows, starts: Array, k: int) -> Array:
    """(b, k, d) centres from (b, 1, d) `starts`, with all rows taken as far."""
    if k == 1:
        return starts
    xp, distances, touching = (
        rows.xp,
        rows.update_min_distances(None, starts),
        touching_distance(rows),
    )
    if rows.weights is not None:
        distances = xp.where(rows.by_problem(rows.weights, starts.shape[0]) > 0, distances, 0.0)
    steps, reaches = _steps(rows, distances, touching, k - 1, k)
    steps = xp.where(xp.asarray(reaches > touching)[..., None], steps, starts)
    return xp.concat([starts, steps], axis=1)


def _steps(
    far: ResidentRows, distances: Array, floor: float, count: int, burst: int
) -> tuple[Array, np.ndarray]:
    """(b, m, d) centres on the farthest rows, and how far those were: `count` of them, or fewer if
    the last are within `floor` in every problem.
    """
    steps, reaches = [], np.empty((distances.shape[0], 0))
    while True:
        centers, found, distances = far.farthest_steps(
            distances, min(burst, count - reaches.shape[1])
        )
        steps.append(centers)
        reaches = np.concatenate([reaches, far.to_host(found)], axis=1)
        if reaches.shape[1] == count or reaches[:, -1].max() <= floor:
            return far.xp.concat(steps, axis=1), reaches
        burst = max(_LEAST_BURST, reaches.shape[1] // 2)


def touching_distance(rows: Rows) -> float:
    """The distance within which a centre is on a row. Unit centres are rounded off their rows."""
    if not rows.setting.cosine:
        return 0.0
    return (2.0**-23 * rows.float32_centers + 2.0**-52 * (rows.shape[1] + 4)) ** 2
