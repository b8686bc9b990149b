"""The protocol's `Coverage` for resident rows, on any device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpukmeans.backends.protocol import Array, Picks

if TYPE_CHECKING:
    from gpukmeans.backends.resident import Resident

_SAMPLED_PER_FAR_SET = 32  # distances sorted, on average, above the threshold that `farthest` sets


class ResidentCoverage:
    def __init__(self, rows: Resident) -> None:
        self.rows = rows
        self.distances = rows.xp.ones(rows.shape[0], dtype=rows.xp.float64)
        self._has_centers = False
        self._lottery: tuple[float, Array] | None = None

    def extend(self, centers: Array) -> None:
        self._lottery = None
        fresh = self.rows.least_distances(centers)
        self.distances = self.rows.xp.minimum(self.distances, fresh) if self._has_centers else fresh
        self._has_centers = True

    def costs(self) -> Array:
        weights = self.rows.weights
        return self.distances if weights is None else weights * self.distances

    def peak(self) -> float:
        return float(self.rows.xp.max(self.costs()))

    def _ticket_ends(self, price: float) -> Array:
        if self._lottery is None or self._lottery[0] != price:
            xp = self.rows.xp
            held = xp.astype(xp.ceil(self.costs() / price), xp.int64)
            self._lottery = price, xp.cumulative_sum(held)
        return self._lottery[1]

    def tickets(self, price: float) -> int:
        return int(self._ticket_ends(price)[-1])

    def holders(self, price: float, tickets: Array) -> Picks:
        xp = self.rows.xp
        ids = xp.searchsorted(self._ticket_ends(price), tickets, side="right")
        return Picks(ids, xp.take(self.distances, ids))

    def farthest(self, about: int) -> tuple[Picks, float]:
        xp, weights, count = self.rows.xp, self.rows.weights, self.rows.shape[0]
        distances = self.distances
        if weights is not None:
            distances = xp.where(weights > 0, distances, 0.0)
        floor = 0.0
        if about < count:
            stride = max(1, about // _SAMPLED_PER_FAR_SET)
            floor = float(xp.sort(distances[::stride])[-max(1, about // stride)])
        ids = xp.nonzero(distances > floor)[0]
        if ids.shape[0] == 0:
            ids = xp.argmax(distances, keepdims=True)
        return Picks(ids, xp.take(distances, ids)), floor
