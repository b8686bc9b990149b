"""The protocol's `MovingAverages` in the array API: the arithmetic that a device's kernels repeat.

Every operation is elementwise and rounds once, or is an exact sum or an exact distance. So the bits
are the same on every device.
"""

from collections.abc import Callable

import numpy as np

from gpukmeans.backends.common.batches import Batch
from gpukmeans.backends.common.exact import limb_total, round_centers
from gpukmeans.backends.datatypes import MASS, Array, SplitStatistics, Totals
from gpukmeans.backends.protocol import Rows


class ArrayAverages:
    """A cluster's *axis* leads from the mean of its lower half to that of its upper half.

    Its *poles* are the centre minus and plus the axis, so the plane midway between them goes
    through the centre. Each step is one of power iteration, which turns the axis towards the
    cluster's longest direction. A new cluster's axis is zero, until its lower half has moved.
    """

    centers: Array  # (k, d)
    poles: Array  # (2, k, d)

    def __init__(self, rows: Rows, centers: Array, mass: float) -> None:
        self.rows, xp = rows, rows.xp
        self.sums = xp.stack([centers * mass] * 2, axis=1)  # (k, 2, d)
        self.mass = xp.full((centers.shape[0], 2), mass, dtype=xp.float64)
        self.centers, self.poles = centers, xp.stack([centers] * 2)

    def totals(self, batch: Batch) -> Totals:
        return self.rows.half_totals(batch, self.centers, self.poles)

    def blend(self, totals: Totals, decay: float, slow_mass: float) -> None:
        xp, (k, _, width) = self.rows.xp, self.sums.shape
        kept = slow_mass / (slow_mass + (self.mass[:, :1] + self.mass[:, 1:]))
        kept = xp.maximum(kept, decay)
        sums = limb_total(xp.matrix_transpose(xp.asarray(totals.sums)[0, :, :, :width]))
        self.sums = self.sums * kept[..., None] + xp.reshape(sums, (k, 2, width))
        self.mass = self.mass * kept + xp.reshape(limb_total(totals.flow[0, :, MASS, :]), (k, 2))
        self._update_centers()

    def _update_centers(self) -> None:
        """Derive the centres and the poles from the sums."""
        rows, xp = self.rows, self.rows.xp
        lower, upper = self.sums[:, 0, :], self.sums[:, 1, :]
        lower_mass, upper_mass = self.mass[:, :1], self.mass[:, 1:]
        means = (lower + upper) / (lower_mass + upper_mass)
        axes = upper / upper_mass - lower / lower_mass
        if rows.setting.cosine:
            lengths = rows.like(means, None).lengths[:, None]  # type: ignore[index]
            divisors = xp.where(lengths > 0, lengths, 1.0)
            means, axes = xp.where(lengths > 0, means / divisors, self.centers), axes / divisors
        self.centers = round_centers(xp, means, rows.float32_centers)
        self.poles = xp.stack([self.centers - axes, self.centers + axes])

    def split_statistics(self) -> Callable[[], SplitStatistics]:
        rows, xp, centers = self.rows, self.rows.xp, self.centers
        as_rows = rows.like(
            xp.astype(centers, xp.float32) if rows.float32_centers else centers, None
        )
        own = xp.arange(centers.shape[0], dtype=xp.int32)[None, :]
        neighbors = as_rows.nearest(centers[None, ...], excluded=own)
        fields = (
            xp.matrix_transpose(self.mass),
            as_rows.own_distances(self.poles[1:, ...], own),
            xp.astype(neighbors, xp.float64),
            as_rows.own_distances(centers[None, ...], neighbors),
        )
        return split_statistics_of(rows, xp.concat(fields))

    def relocate(self, halves: np.ndarray) -> None:
        """Each half of a new cluster gets half of the sum and of the mass."""
        xp, (k, _, width) = self.rows.xp, self.sums.shape
        is_new = halves[:, None] >= 0
        source = xp.asarray(
            np.where(is_new, halves[:, None], np.arange(2 * k).reshape(k, 2)).ravel()
        )
        shares = xp.asarray(np.where(is_new, 0.5, 1.0))
        sums = xp.take(xp.reshape(self.sums, (2 * k, width)), source, axis=0)
        self.sums = xp.reshape(sums, (k, 2, width)) * shares[..., None]
        self.mass = xp.reshape(xp.take(xp.reshape(self.mass, (-1,)), source), (k, 2)) * shares
        self._update_centers()


def split_statistics_of(rows: Rows, fields: Array) -> Callable[[], SplitStatistics]:
    """Start the copy of a (5, k) float64 array of the fields. Calling the result waits for it."""
    on_host = rows.to_host_later(fields)

    def arrived() -> SplitStatistics:
        found = SplitStatistics(*on_host())
        return found._replace(neighbor=found.neighbor.astype(np.int64))

    return arrived
