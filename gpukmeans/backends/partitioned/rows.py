"""The protocol as visits to parts. Every answer equals that of the rows in one piece.

Answers merge in any order: sums are exact, and the others are keyed by their part's first row.
"""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from gpukmeans.backends.common import d2_sampling
from gpukmeans.backends.common.batches import Batch
from gpukmeans.backends.datatypes import (
    Array,
    BirchLimits,
    Churn,
    Draws,
    Merge,
    Picks,
    Profile,
    Setting,
    Subclusters,
    Totals,
)
from gpukmeans.backends.partitioned.part import Covering, Labelling, Part, Request
from gpukmeans.backends.protocol import MovingAverages, ResidentRows
from gpukmeans.placement.devices import Device
from gpukmeans.utils.caching import cached_property


class PartitionedRows(ABC):
    """A subclass holds the parts. Centres, sums and samples are on the device `home`."""

    tables = 1
    resident = None
    is_sparse = False

    def __init__(
        self, values: Any, weights: np.ndarray | None, setting: Setting, home: Device
    ) -> None:
        self._home = home
        blank = np.zeros((1, values.shape[1]), values.dtype)
        self._model = model = home.rows(home.send(blank), None, setting)
        self.xp, self.device, self.float32_centers = model.xp, model.device, model.float32_centers
        self.like, self.general_averages = model.like, model.general_averages
        self.setting, self.centers_dtype = setting, model.centers_dtype
        self.stored_values: int = values.shape[0] * values.shape[1]
        self.shape: tuple[int, int] = values.shape
        self.weights = None if weights is None else home.send(weights)
        self._profile: Profile | None = None
        self._users: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._keys = itertools.count()

    @abstractmethod
    def gather(self, visit: Request, merge: Merge) -> Any:
        """The answers of all parts, merged."""

    @abstractmethod
    def join(self, visit: Request) -> Array:
        """Answers with an entry for each row, in row order: NumPy, or lazy for Dask input."""

    @abstractmethod
    def leader_phase(
        self, before: Subclusters, limits: BirchLimits
    ) -> tuple[Subclusters, Array]: ...

    def visit(self, action: Callable[..., Any], *arguments: Any, reads: bool = True) -> Request:
        return Request(action, arguments, self.profile, frozenset(self._users), reads)

    def enrol(self, user: Any) -> int:
        """A key, under which the parts keep things for as long as `user` lives."""
        key = next(self._keys)
        self._users[key] = user
        return key

    @property
    def profile(self) -> Profile:
        if self._profile is None:
            self._profile = self._scan()
        return self._profile

    def _scan(self) -> Profile:
        return self.gather(Request(Part.scan, (), None), Profile.merge)

    def to_host(self, array: Array) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else self._model.to_host(array)

    is_asynchronous = False

    def to_host_later(self, array: Array) -> Callable[[], np.ndarray]:
        return lambda: self.to_host(array)

    def take(self, ids: Array) -> ResidentRows:
        _ = self.profile  # a bad value is to be reported by its row in the whole
        tables, ids = ids.shape[0] if ids.ndim == 2 else 1, self.xp.reshape(ids, (-1,))
        weights = None if self.weights is None else self.xp.take(self.weights, ids)
        return self.like(self._values_of(self.to_host(ids)), weights, tables)

    def _values_of(self, ids: np.ndarray) -> Array:
        distinct, places = np.unique(ids, return_inverse=True)
        found = self.gather(self.visit(Part.take, distinct, reads=False), operator.or_)
        return _arranged(self.xp, [self._model.values[:0, :], *_in_order(found)], places)

    def table_of(self, problem: int, problems: int) -> Self:
        return self

    def new_assignment(self, problems: int, k: int, once: bool = False) -> PartitionedAssignment:
        return PartitionedAssignment(self, problems, k, once)

    def new_min_distances(self) -> PartitionedMinDistances:
        return PartitionedMinDistances(self)

    def new_averages(self, centers: Array, mass: float) -> MovingAverages:
        return self.general_averages(self, centers, mass)

    def half_totals(self, batch: Batch, centers: Array, poles: Array) -> Totals:
        visit = self.visit(Part.half_totals, batch, centers, poles, reads=False)
        return self.gather(visit, partial(_add_any_totals, self.add_batch_totals))

    add_batch_totals = staticmethod(Totals.merge)

    @cached_property
    def _divider(self) -> ResidentRows:
        return self._home.rows(self._model.values, None, self.setting, profile=self.profile)

    def means(self, totals: Totals, centers: Array, stale: Array) -> Array:
        return self._divider.means(totals, centers, stale)

    def churn(self, totals: Totals, tol: float) -> Churn:
        return self._divider.churn(totals, tol)

    def map_reduce(self, function: Callable[..., Any], merge: Merge, *columns: np.ndarray) -> Any:
        return self.gather(self.visit(Part.apply, function, *({0: own} for own in columns)), merge)

    def map_rows(self, function: Callable[[ResidentRows], Array]) -> Array:
        return self.join(self.applying(function))

    def applying(self, function: Callable[[ResidentRows], Array]) -> Request:
        # If the rows have not been scanned yet, one reading of a part serves for both.
        return Request(Part.apply, (function,), self._profile, frozenset(self._users))


class PartitionedAssignment:
    resident = None

    def __init__(self, rows: PartitionedRows, problems: int, k: int, once: bool) -> None:
        self._rows = rows
        self._labelling = Labelling(rows.enrol(self), (problems, k), once=once)

    def assign(self, centers: Array, active: Array) -> Totals:
        rows, before = self._rows, self._labelling
        if before.step:
            centers = rows.xp.where(active[:, None, None], centers, before.centers)
        totals = rows.gather(rows.visit(Part.assign, before, centers, active), Totals.merge)
        self._labelling = before._replace(step=before.step + 1, centers=centers)
        return totals

    def scatter(self, centers: Array, cost_grid: list[float]) -> Array:
        visit = self._rows.visit(Part.scatter, self._labelling, centers, cost_grid)
        return self._rows.gather(visit, operator.add)

    def min_distances(self, problem: int, centers: Array) -> PartitionedMinDistances:
        min_distances = self._rows.new_min_distances()
        min_distances.extend(centers[None, ...])
        return min_distances

    def labels_of(self, problem: int) -> Array:
        visit = self._rows.visit(Part.labels, self._labelling, problem, reads=False)
        return self._rows.join(visit)


class PartitionedMinDistances:
    """New centres wait for the next question, and travel with it."""

    def __init__(self, rows: PartitionedRows) -> None:
        self._rows = rows
        self._covering = Covering(rows.enrol(self))
        self._has_news = False
        self._lottery: tuple[float, dict[int, range]] | None = None

    def extend(self, centers: Array) -> None:
        (key, known), (centers,) = self._covering, self._rows.xp.unstack(centers)
        known = centers if known is None else self._rows.xp.concat([known, centers])
        self._covering, self._has_news, self._lottery = Covering(key, known), True, None

    def _ask(self, merge: Merge, action: Callable[..., Any], *arguments: Any) -> Any:
        visit = self._rows.visit(action, self._covering, *arguments, reads=self._has_news)
        self._has_news = False
        return self._rows.gather(visit, merge)

    def draw(self, shares: Array) -> Draws:
        return d2_sampling.draw(self._rows, self, shares)

    def max_cost(self) -> float:
        return self._ask(max, Part.max_cost)

    def _tickets_held(self, price: float) -> dict[int, range]:
        if self._lottery is None or self._lottery[0] != price:
            counts = self._ask(operator.or_, Part.total_weight, price)
            edges = itertools.pairwise(itertools.accumulate(_in_order(counts), initial=0))
            held = zip(sorted(counts), itertools.starmap(range, edges), strict=True)
            self._lottery = price, dict(held)
        return self._lottery[1]

    def total_weight(self, price: float) -> int:
        return sum(map(len, self._tickets_held(price).values()))

    def rows_at(self, price: float, tickets: Array) -> Picks:
        distinct, places = np.unique(self._rows.to_host(tickets), return_inverse=True)
        found = self._ask(operator.or_, Part.rows_at, price, distinct, self._tickets_held(price))
        fields = zip(*_in_order(found), strict=True)
        return Picks(*(_arranged(self._rows.xp, pieces, places) for pieces in fields))

    def farthest(self, about: int) -> tuple[Picks, float]:
        (ids, distances), floor = self._ask(partial(_farther, about), Part.farthest, about)
        return Picks(self._rows.xp.asarray(ids), self._rows.xp.asarray(distances)), floor


def _add_any_totals(add: Merge, one: Totals | None, other: Totals | None) -> Totals | None:
    """A small part can have no row of a batch."""
    return add(one, other) if one and other else one or other


def _farther(about: int, *answers: tuple[Picks, float]) -> tuple[Picks, float]:
    """The farthest of two sets of far rows. Sorted data may have all of them in one part."""
    found, floors = zip(*answers, strict=True)
    ids, distances = map(np.concatenate, zip(*found, strict=True))
    floor = max(floors)
    if len(ids) > about:
        floor = max(floor, float(np.partition(distances, -about)[-about]))
    kept = distances > floor
    if not kept.any():
        kept = ids == ids[distances == distances.max()].min()
    order = np.argsort(ids[kept])
    return Picks(ids[kept][order], distances[kept][order]), floor


def _in_order(answers: dict[int, Any]) -> list[Any]:
    return [answers[first_row] for first_row in sorted(answers)]


def _arranged(xp: Any, pieces: Any, places: np.ndarray) -> Array:
    return xp.take(xp.concat(list(pieces)), xp.asarray(places), axis=0)
