"""The protocol over consecutive resident parts. Every answer equals that of the rows in one piece."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

from gpukmeans.backends.protocol import Array, Picks, Profile, Totals
from gpukmeans.backends.resident import Resident


class PartitionedRows:
    def __init__(self, parts: Sequence[Resident]) -> None:
        first, last = parts[0], parts[-1]
        self._unscanned = parts
        self.xp, self.device, self.setting = first.xp, first.device, first.setting
        self.narrow = first.narrow
        self.shape = last.first_row + last.shape[0], first.shape[1]
        self.weights = None if first.weights is None else self.xp.concat([p.weights for p in parts])
        self.to_host, self.like = first.to_host, first.like

    @cached_property
    def profile(self) -> Profile:
        return reduce(Profile.merge, (part.profile for part in self._unscanned))

    @cached_property
    def parts(self) -> list[Resident]:
        return [
            type(p)(p.values, p.weights, p.setting, first_row=p.first_row, profile=self.profile)
            for p in self._unscanned
        ]

    def take(self, ids: Array) -> Resident:
        xp = self.xp
        shares, restore = _deal(xp, ids, [part.shape[0] for part in self.parts])
        pieces = [part.take(share).values for part, share in zip(self.parts, shares, strict=True)]
        values = xp.take(xp.concat(pieces), restore, axis=0)
        return self.like(values, None if self.weights is None else xp.take(self.weights, ids))

    def start(self, problems: int, k: int) -> PartitionedAssignment:
        return PartitionedAssignment(self, problems, k)

    def cover(self) -> PartitionedCoverage:
        return PartitionedCoverage(self)

    def means(self, totals: Totals, centers: Array, stale: Array) -> Array:
        return self.parts[0].means(totals, centers, stale)

    def blocks(self) -> Iterator[Resident]:
        return iter(self.parts)

    def per_row(self, function: Callable[[Resident], Array]) -> Array:
        return self.xp.concat([function(part) for part in self.parts])


class PartitionedAssignment:
    def __init__(self, rows: PartitionedRows, problems: int, k: int) -> None:
        self._xp = rows.xp
        self._parts = [part.start(problems, k) for part in rows.parts]

    def assign(self, centers: Array, active: Array) -> Totals:
        answers = [part.assign(centers, active) for part in self._parts]
        return Totals(*(sum(field) for field in zip(*answers, strict=True)))

    def scatter(self, centers: Array, cost_grid: list[float]) -> Array:
        return sum(part.scatter(centers, cost_grid) for part in self._parts)

    def labels(self, problem: int) -> Array:
        return self._xp.concat([part.labels(problem) for part in self._parts])


class PartitionedCoverage:
    def __init__(self, rows: PartitionedRows) -> None:
        self._xp = rows.xp
        self._parts = [part.cover() for part in rows.parts]

    def extend(self, centers: Array) -> None:
        for part in self._parts:
            part.extend(centers)

    def peak(self) -> float:
        return max(part.peak() for part in self._parts)

    def tickets(self, price: float) -> int:
        return sum(part.tickets(price) for part in self._parts)

    def holders(self, price: float, tickets: Array) -> Picks:
        shares, restore = _deal(self._xp, tickets, [part.tickets(price) for part in self._parts])
        found = [p.holders(price, share) for p, share in zip(self._parts, shares, strict=True)]
        return Picks(*(self._xp.take(field, restore) for field in self._join(found)))

    def farthest(self, about: int) -> tuple[Picks, float]:
        answers = [part.farthest(max(1, about // len(self._parts))) for part in self._parts]
        return self._join([picks for picks, _ in answers]), max(floor for _, floor in answers)

    def _join(self, found: list[Picks]) -> Picks:
        ids = [p.ids + part.rows.first_row for p, part in zip(found, self._parts, strict=True)]
        return Picks(self._xp.concat(ids), self._xp.concat([p.distances for p in found]))


def _deal(xp: Any, numbers: Array, sizes: list[int]) -> tuple[list[Array], Array]:
    """Split positions in a whole into positions in its parts, and say how to reorder the answers."""
    order = xp.argsort(numbers)
    numbers = xp.take(numbers, order)
    shares = []
    for size in sizes:
        shares.append(numbers[(numbers >= 0) & (numbers < size)])
        numbers = numbers - size
    return shares, xp.argsort(order)
