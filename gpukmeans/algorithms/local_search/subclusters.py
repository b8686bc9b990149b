"""The means of many small subclusters, which stand in for the rows in a search."""

from gpukmeans.algorithms.lloyd import Lloyd, mass_of
from gpukmeans.algorithms.sampling import centers_on
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows, Rows


def subcluster_means(rows: Rows, centers: Array, ids: Array) -> tuple[ResidentRows, Array]:
    """One Lloyd step from the (t, k, d) centres and the rows with these (t, m) ids.

    Returns a stack of the k + m means, weighted by their mass, and their (t, k + m) counts of rows.
    """
    xp, (tables, _, width) = rows.xp, centers.shape
    seeds = xp.concat([centers, centers_on(rows.take(ids))], axis=1)
    totals = Lloyd(rows, seeds, once=True).totals
    mass, counts = mass_of(totals), xp.asarray(totals.counts, copy=True)
    means = xp.reshape(rows.means(totals, seeds, mass > 0), (-1, width))
    mass = xp.asarray(xp.reshape(mass, (-1,)), copy=True)
    del totals, seeds  # each is as large as the means
    return rows.like(xp.astype(means, rows.centers_dtype, copy=False), mass, tables), counts
