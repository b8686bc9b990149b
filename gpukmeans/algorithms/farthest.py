"""Farthest-point traversal (Gonzalez 1985), for seeding and for refilling empty clusters.

Distances only fall as centres are added. So the traversal can go on among the far rows alone, with
no pass over the others, for as long as its next row beats every row that was left out.
"""

from gpukmeans.backends.protocol import Array, Rows

_FAR_SHARE = 16
_FAR_ROWS = 256, 16384


def farthest_centers(rows: Rows, centers: Array, count: int) -> Array:
    """Up to `count` more centres, each on the first row that is farthest from all before it.

    There are fewer once every row of positive weight has a centre on it.
    """
    xp, coverage = rows.xp, rows.cover()
    about = min(max(rows.shape[0] // _FAR_SHARE, _FAR_ROWS[0]), _FAR_ROWS[1])
    found, touching = [centers[:0, :]], _touching(rows)
    while count > 0:
        coverage.extend(centers)
        (ids, distances), floor = coverage.farthest(about)
        far = rows.take(ids)
        added: list[Array] = []
        while len(added) < count:
            row = int(xp.argmax(distances))
            distance = float(distances[row])
            if distance <= (max(floor, touching) if added else touching):
                break
            center = far.take(xp.asarray([row])).as_centers()
            distances = xp.minimum(distances, far.least_distances(center))
            added.append(center)
        if not added:
            break
        centers = xp.concat(added)
        found.append(centers)
        count -= len(added)
    return xp.concat(found)


def _touching(rows: Rows) -> float:
    """The distance within which a centre is on a row. Unit centres are rounded off their rows."""
    if not rows.setting.cosine:
        return 0.0
    return (2.0**-23 * rows.narrow + 2.0**-52 * (rows.shape[1] + 4)) ** 2
