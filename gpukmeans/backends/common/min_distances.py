"""The protocol's `MinDistances` for resident rows, on any device."""

from gpukmeans.backends.datatypes import Array, Draws, Picks
from gpukmeans.backends.protocol import ResidentRows

# `farthest` takes its threshold from a sample of the distances, with about this many above it. The
# number of rows that it returns is then off by about 1 / √32, or a fifth.
_SAMPLED_ABOVE_THRESHOLD = 32


class ResidentMinDistances:
    """Holds the (b, n) `distances`. With a single problem it also is `IntegerWeights`."""

    def __init__(self, rows: ResidentRows, distances: Array | None = None) -> None:
        self.rows, self.distances = rows, distances
        self._cumulative: tuple[float, Array] | None = None

    def extend(self, centers: Array) -> None:
        self._cumulative = None
        self.distances = self.rows.update_min_distances(self.distances, centers)

    def draw(self, shares: Array) -> Draws:
        return self.rows.draw(self.distances, shares)

    @property
    def _only_problem(self) -> Array:
        assert self.distances is not None and self.distances.shape[0] == 1
        return self.distances[0, :]

    def _costs(self) -> Array:
        weights = self.rows.weights
        return self._only_problem if weights is None else weights * self._only_problem

    def max_cost(self) -> float:
        return float(self.rows.xp.max(self._costs()))

    def _cumulative_weights(self, unit: float) -> Array:
        if self._cumulative is None or self._cumulative[0] != unit:
            xp = self.rows.xp
            weights = xp.astype(xp.ceil(self._costs() / unit), xp.int64)
            self._cumulative = unit, xp.cumulative_sum(weights)
        return self._cumulative[1]

    def total_weight(self, unit: float) -> int:
        return int(self._cumulative_weights(unit)[-1])

    def rows_at(self, unit: float, positions: Array) -> Picks:
        xp = self.rows.xp
        ids = xp.searchsorted(self._cumulative_weights(unit), positions, side="right")
        return Picks(ids, xp.take(self._only_problem, ids))

    def farthest(self, about: int) -> tuple[Picks, float]:
        xp, weights, count = self.rows.xp, self.rows.weights, self.rows.shape[0]
        distances = (
            self._only_problem
            if weights is None
            else xp.where(weights > 0, self._only_problem, 0.0)
        )
        threshold = 0.0
        if about < count:
            stride = max(1, about // _SAMPLED_ABOVE_THRESHOLD)
            threshold = float(xp.sort(distances[::stride])[-max(1, about // stride)])
        ids = xp.nonzero(distances > threshold)[0]
        if ids.shape[0] == 0:
            ids = xp.argmax(distances, keepdims=True)
        return Picks(ids, xp.take(distances, ids)), threshold
