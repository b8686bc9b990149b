"""The protocol's `MinDistances` for resident rows, on any device."""

from gpukmeans.backends.datatypes import Array, Draws, Picks
from gpukmeans.backends.protocol import ResidentRows

_SAMPLED_PER_FAR_SET = 32  # distances sorted, on average, above the threshold that `farthest` sets


class ResidentMinDistances:
    """Holds the (b, n) `distances`. With a single problem it is also a `Lottery`."""

    def __init__(self, rows: ResidentRows, distances: Array | None = None) -> None:
        self.rows, self.distances = rows, distances
        self._lottery: tuple[float, Array] | None = None

    def extend(self, centers: Array) -> None:
        self._lottery = None
        self.distances = self.rows.update_min_distances(self.distances, centers)

    def draw(self, shares: Array) -> Draws:
        return self.rows.draw(self.distances, shares)

    @property
    def _own(self) -> Array:
        assert self.distances is not None and self.distances.shape[0] == 1
        return self.distances[0, :]

    def _costs(self) -> Array:
        weights = self.rows.weights
        return self._own if weights is None else weights * self._own

    def max_cost(self) -> float:
        return float(self.rows.xp.max(self._costs()))

    def _ticket_ends(self, price: float) -> Array:
        if self._lottery is None or self._lottery[0] != price:
            xp = self.rows.xp
            held = xp.astype(xp.ceil(self._costs() / price), xp.int64)
            self._lottery = price, xp.cumulative_sum(held)
        return self._lottery[1]

    def total_weight(self, price: float) -> int:
        return int(self._ticket_ends(price)[-1])

    def rows_at(self, price: float, tickets: Array) -> Picks:
        xp = self.rows.xp
        ids = xp.searchsorted(self._ticket_ends(price), tickets, side="right")
        return Picks(ids, xp.take(self._own, ids))

    def farthest(self, about: int) -> tuple[Picks, float]:
        xp, weights, count = self.rows.xp, self.rows.weights, self.rows.shape[0]
        distances = self._own if weights is None else xp.where(weights > 0, self._own, 0.0)
        floor = 0.0
        if about < count:
            stride = max(1, about // _SAMPLED_PER_FAR_SET)
            floor = float(xp.sort(distances[::stride])[-max(1, about // stride)])
        ids = xp.nonzero(distances > floor)[0]
        if ids.shape[0] == 0:
            ids = xp.argmax(distances, keepdims=True)
        return Picks(ids, xp.take(distances, ids)), floor
