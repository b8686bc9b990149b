"""Searches that outlive their rows, so that a model's next small batch needs no setting up.

Choosing a route and a frame, allocating the workspace and checking the types of a kernel's
arguments take far longer than labelling a few rows. A search serves one call at a time: the caller
takes it from a pool, and puts it back only if the call succeeds.
"""

import weakref
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.assign.search import CenterCache, Search
from gpukmeans.backends.cpu.assign.state import SearchState
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.pairwise.distances import PAIRS_PER_TASK, Pairs, own_distances
from gpukmeans.backends.cpu.runtime.launch import run
from gpukmeans.backends.cpu.runtime.loader import DTYPES
from gpukmeans.backends.cpu.runtime.source import EMPTY, Source
from gpukmeans.backends.cpu.runtime.task_queue import NEXT, STOP, serial_queue
from gpukmeans.backends.datatypes import LARGEST_VALUE, MIN_LENGTH

# These limits are estimates, with no recorded measurement.
MAX_ROWS = 1 << 14  # with more, setting up is a small part of a pass
MAX_MOVING_VALUES = 1 << 21  # in centres that move, whose copies stay in memory with the model
_MIN_INT16_ROWS = 16  # it holds a row in each lane, so fewer rows would leave most lanes empty
BRIEF_NANOSECONDS = 100_000  # threads would save less than the general path to them takes
_PASSES_PER_FRAME = 256  # a stream may drift away from a frame, which would slow the screens

_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(DTYPES)}
_LABELS = SearchState._fields.index("labels")
_BYTE, _LABEL = np.dtype(np.uint8), np.dtype(np.int32)


def unchecked(kernel: Any) -> Any:
    """A kernel's one compiled form, which does not check its arguments' types, or else None.

    Arguments of another type, dimension or layout than it was compiled for would corrupt memory.
    """
    loaded = [*kernel.overloads.values()]
    return loaded[0].entry_point if len(loaded) == 1 else None


class FewRows:
    """Direct calls of kernels on the values of a few rows. It serves one caller at a time.

    Its methods return None for values that they cannot read, or if a kernel is not loaded yet.
    """

    def __init__(self) -> None:
        self._queue, self._pairs = serial_queue(range(0)), Pairs.of(PAIRS_PER_TASK)
        self._measure: Any = None

    def queue_of(self, tasks: int) -> np.ndarray:
        queue = self._queue
        queue[NEXT], queue[STOP] = 0, tasks
        return queue

    def source(self, values: np.ndarray, cosine: bool) -> Source | None:
        if (dtype := _DTYPE_NUMBERS.get(values.dtype)) is None or not values.flags.aligned:
            return None
        raw = np.ndarray((*values.shape, values.itemsize), _BYTE, np.ascontiguousarray(values))
        source = Source(raw, dtype, EMPTY, EMPTY)
        if not cosine:
            return source
        origin, labels = np.zeros((1, 1, raw.shape[1])), np.zeros((1, len(raw)), _LABEL)
        if (lengths := self.distances(source, origin, labels)) is None:
            return None
        # Normalising would hide a value that is too large, or a row that is too short.
        shortest, longest = lengths.item(lengths.argmin()), lengths.item(lengths.argmax())
        are_valid = shortest >= MIN_LENGTH and longest < LARGEST_VALUE / 2
        return Source(raw, dtype, lengths, EMPTY) if are_valid else None

    def distances(self, source: Source, centers: np.ndarray, labels: np.ndarray) -> Any:
        """(n,) unsquared `own_distances`."""
        self._measure = self._measure or unchecked(own_distances)
        if not self._measure:
            return None
        queue, squares = self.queue_of(-(-labels.size // PAIRS_PER_TASK)), np.empty(labels.shape)
        self._measure(queue, source, centers, labels, squares, self._pairs)
        return np.sqrt(squares[0])


class _ReusableSearch(Search):
    """It labels `rows`, and can then label other batches of up to as many rows.

    Without a `cache`, its (1, k, d) centres may move.
    """

    def __init__(self, rows: CpuRowsBase, centers: np.ndarray, cache: CenterCache | None) -> None:
        self.capacity = len(rows.values)
        # With no memory to spare, a route keeps one lower bound for each row, and no codes.
        setting = replace(rows.setting, memory_limit=0)
        first = type(rows)(rows.values, None, setting, profile=rows._profile)
        first.lengths, first.suits_int16 = rows.lengths, self.capacity >= _MIN_INT16_ROWS
        super().__init__(first, 1, centers.shape[1], cache is None, None, cache)
        self._failed = np.zeros(1, bool)
        self.relabel(centers, True)
        self._failed[0] = False  # if a screen gave up, another has replaced it

        assert self._launch is not None and not self.route.keeps_codes
        self._kernel, arguments = self._launch.kernel, [*map(self._launch._arguments, range(2))]
        self._entry, state = unchecked(self._kernel), arguments[0][1]
        self._before, self._after = state[:_LABELS], state[_LABELS + 1 :]
        self._workspaces = [own[2:] for own in arguments]
        self._few_rows = FewRows()
        work = self.capacity * self.route.nanoseconds
        self.is_brief = self.capacity <= self.route.block or work < BRIEF_NANOSECONDS
        self._fresh[0], self.passes, self._labelled = True, 1, weakref.ref(rows)
        del self.rows, self._launch, self._cache  # they hold the caller's rows, and this search

    def label(self, source: Source, labels: np.ndarray, threads: int) -> bool:
        """Fill (1, n) `labels`. Returns False if the screen has given up on these rows."""
        state, tasks = (*self._before, labels, *self._after), -(-labels.size // self.route.block)
        if self.is_brief and self._entry:
            self._entry(self._few_rows.queue_of(tasks), source, state, *self._workspaces[0])
        else:
            shared, work = (source, SearchState._make(state)), labels.size * self.route.nanoseconds
            run(self._kernel, range(tasks), work, threads, lambda t: shared + self._workspaces[t])
        return not self._failed[0]

    def follow(self, rows: CpuRowsBase, centers: np.ndarray) -> bool:
        """Renew `labels` for other centres. If the rows are the same, their bounds still serve."""
        self._fresh[0] = is_new = self._labelled() is not rows
        self.labels = np.empty((1, len(rows.values)), _LABEL) if is_new else self.labels.copy()
        self.passes, self._labelled = self.passes + 1, weakref.ref(rows)
        self.centers.move_to(centers, self.active)
        return self.label(rows.source, self.labels, rows.setting.threads)

    def predict(self, values: np.ndarray, cosine: bool, measures: bool) -> Any:
        """`Labeller.predict`."""
        if not (source := self._few_rows.source(values, cosine)):
            return None
        labels = np.empty((1, len(values)), _LABEL)
        if not self.label(source, labels, 1) or self.needs_check[0]:
            return None
        if not measures:
            return labels[0]
        distances = self._few_rows.distances(source, self.centers.values, labels)
        return None if distances is None else (labels[0], distances)


def _take(pool: list[_ReusableSearch], count: int) -> _ReusableSearch | None:
    """An idle search for `count` rows. One that is too small is dropped, to be replaced."""
    try:
        search = pool.pop()
    except IndexError:
        return None
    return search if count <= search.capacity else None


class FixedSearches:
    """The protocol's `Labeller`, for (k, d) centres."""

    def __init__(self, centers: np.ndarray, cosine: bool) -> None:
        self._centers, self._cosine = centers[None], cosine
        # The idle searches, by the bit length of their capacity.
        self._pools: defaultdict[int, list[_ReusableSearch]] = defaultdict(list)

    def checked_labels(self, rows: CpuRowsBase, encoded: CenterCache) -> np.ndarray:
        count = len(rows.values)
        pool, labels = self._pools[count.bit_length()], np.empty((1, count), _LABEL)
        search = _take(pool, count)
        if not (search and search.label(rows.source, labels, rows.setting.threads)):
            search = _ReusableSearch(rows, self._centers, encoded)
            labels = search.labels
        if search.needs_check[0]:
            rows.check()
            search.needs_check[0] = False
        # Centres are left out of the cache if their frame is so large that it could hide bad rows.
        if search.route.screen is Screen.NONE or search.route.screen in encoded:
            pool.append(search)
        return labels[0]

    def predict(self, values: np.ndarray, measures: bool) -> Any:
        pool = self._pools[len(values).bit_length()]
        if not (search := _take(pool, len(values))):
            return None
        found = search.predict(values, self._cosine, measures) if search.is_brief else None
        pool.append(search)
        return found


class MovingSearch:
    """Labels one batch of checked rows against k moving centres, with the searches in a cache.

    It keeps its last answers, since a step asks about the same centres several times.
    """

    def __init__(self, k: int, cache: dict[Any, Any]) -> None:
        self._shape, self._cache = (1, k), cache
        self._centers: np.ndarray | None = None
        self._distances: np.ndarray | None = None

    def serves(self, centers: np.ndarray) -> bool:
        return centers.shape[:2] == self._shape

    def nearest(self, rows: CpuRowsBase, centers: np.ndarray) -> np.ndarray:
        if self._centers is not None and (self._centers == centers).all():
            return self._labels
        count = len(rows.values)
        pool = self._cache.setdefault((count.bit_length(), rows.setting.threads), [])
        search = _take(pool, count)
        if not (search and search.passes < _PASSES_PER_FRAME and search.follow(rows, centers)):
            search = _ReusableSearch(rows, centers, None)
        if search.route.screen is not Screen.NONE:
            rows.frame = search.centers.frame  # for the other searches of these rows
        self._labels: np.ndarray = search.labels
        self._centers, self._distances = centers, None
        pool.append(search)
        return self._labels

    def least_distances(self, rows: CpuRowsBase, centers: np.ndarray) -> np.ndarray:
        labels = self.nearest(rows, centers)
        if self._distances is None:
            self._distances = rows.own_distances(centers, labels)
        return self._distances.copy()
