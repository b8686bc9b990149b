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
    found = [centers[:0, :]]
    while count > 0:
        coverage.extend(centers)
        (ids, distances), floor = coverage.farthest(about)
        far = rows.take(ids)
        added: list[Array] = []
        while len(added) < count:
            row = int(xp.argmax(distances))
            distance = float(distances[row])
            if added and distance <= floor:
                break
            center = far.take(xp.asarray([row])).as_centers()
            distances = xp.minimum(distances, far.least_distances(center))
            # Under the cosine metric a rounded centre is not quite on its row.
            if float(distances[row]) == distance:
                break
            added.append(center)
        if not added:
            break
        centers = xp.concat(added)
        found.append(centers)
        count -= len(added)
    return xp.concat(found)
