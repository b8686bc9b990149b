"""Farthest-point traversal (Gonzalez 1985), for seeding and for refilling empty clusters.

Each step puts a centre on the row that is farthest from all centres so far. Distances only fall as
centres are added. So the traversal can run on the far rows alone, with no pass over the others, for
as long as its next row is farther than every row that was left out. Steps are queued in *bursts*,
without waiting to see whether that still holds, and those that went too far are dropped.
"""

import numpy as np

from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import MinDistances, ResidentRows, Rows

# These affect only the speed. They are estimates, for which no measurement is recorded.
_ROWS_PER_FAR_ROW = 16
_MIN_FAR_ROWS, _MAX_FAR_ROWS = 256, 16384
_FAR_VALUES = 1 << 20  # narrow rows may exceed `_MAX_FAR_ROWS`, up to about so many values
_MIN_BURST = 2
_GPU_BURST = 16  # so many steps take about as long as one wait for the device


def farthest_centers(
    rows: Rows, centers: Array, count: int, min_distances: MinDistances | None = None
) -> Array:
    """Up to `count` more (m, d) centres, each on the first row that is farthest from all before.

    There are fewer once every row of positive weight has a centre on it. If the `min_distances` to
    the `centers` are known, they save a pass.
    """
    xp, rounding, is_up_to_date = rows.xp, rounding_distance(rows), min_distances is not None
    min_distances = min_distances or rows.new_min_distances()
    max_far_rows = max(_MAX_FAR_ROWS, _FAR_VALUES // (rows.shape[1] + 4))
    far_rows = min(max(rows.shape[0] // _ROWS_PER_FAR_ROW, _MIN_FAR_ROWS), max_far_rows)
    added, burst = [centers[:0, :]], _GPU_BURST if rows.is_asynchronous else _MIN_BURST
    while count > 0:
        if not is_up_to_date:
            min_distances.extend(centers[None, ...])
        (ids, distances), floor = min_distances.farthest(far_rows)
        floor = max(floor, rounding)
        steps, gaps = _traverse(rows.take(ids), distances[None, :], floor, count, burst)
        if gaps[0, 0] <= rounding:
            break
        # The first step always counts: it is on the first farthest row, even if others tie with it.
        centers, is_up_to_date = steps[0, : max(1, int(np.count_nonzero(gaps > floor))), :], False
        added.append(centers)
        count, burst = count - centers.shape[0], centers.shape[0] + _MIN_BURST
    return xp.concat(added)


def farthest_in_each(rows: ResidentRows, starts: Array, k: int) -> Array:
    """Extend (b, 1, d) `starts` to (b, k, d) centres, in all problems at once and on all rows."""
    if k == 1:
        return starts
    xp, rounding = rows.xp, rounding_distance(rows)
    distances = rows.update_min_distances(None, starts)
    if rows.weights is not None:
        distances = xp.where(rows.by_problem(rows.weights, starts.shape[0]) > 0, distances, 0.0)
    steps, gaps = _traverse(rows, distances, rounding, k - 1, k)
    steps = xp.where(xp.asarray(gaps > rounding)[..., None], steps, starts)
    return xp.concat([starts, steps], axis=1)


def _traverse(
    rows: ResidentRows, distances: Array, floor: float, count: int, burst: int
) -> tuple[Array, np.ndarray]:
    """(b, m, d) new centres, and the (b, m) distance of each from the centres before it.

    It takes `count` steps, or fewer if a burst ends within `floor` in every problem.
    """
    steps, gaps = [], np.empty((distances.shape[0], 0))
    while True:
        burst = min(burst, count - gaps.shape[1])
        centers, new_gaps, distances = rows.farthest_steps(distances, burst)
        steps.append(centers)
        gaps = np.concatenate([gaps, rows.to_host(new_gaps)], axis=1)
        if gaps.shape[1] == count or gaps[:, -1].max() <= floor:
            return rows.xp.concat(steps, axis=1), gaps
        burst = max(_MIN_BURST, gaps.shape[1] // 2)


def rounding_distance(rows: Rows) -> float:
    """The distance within which a centre counts as being on a row.

    Under the cosine metric it is not 0, because a centre is the row's rounded unit vector.
    """
    if not rows.setting.cosine:
        return 0.0
    return (2.0**-23 * rows.float32_centers + 2.0**-52 * (rows.shape[1] + 4)) ** 2
