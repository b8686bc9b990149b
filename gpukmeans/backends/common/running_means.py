"""Add a batch to the running means of mini-batch k-means, in the array API."""

from gpukmeans.backends.common.exact import limb_total, round_centers
from gpukmeans.backends.datatypes import MASS, Array, Totals
from gpukmeans.backends.protocol import Rows, RunningMeans


def add_totals(
    rows: Rows, totals: Totals, means: RunningMeans, rounds: bool
) -> tuple[RunningMeans, Array]:
    """`ResidentRows.add_to_means`, from the totals of one problem."""
    xp, gained = rows.xp, limb_total(totals.flow[0, :, MASS, :])
    mass = means.mass + gained
    centers = means.centers * xp.where(gained > 0, means.mass, 1.0)[:, None]
    centers += limb_total(xp.matrix_transpose(xp.asarray(totals.sums)[0, :, :, : rows.shape[1]]))
    centers /= xp.where(gained > 0, mass, 1.0)[:, None]
    counts = means.counts + totals.counts[0, :]
    return RunningMeans(round_centers(xp, centers, rounds), mass, counts), gained
