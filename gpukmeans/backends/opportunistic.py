"""Rows that use the CPU's kernels where those are loaded or cached, and NumPy where they are not.

Both give the same bits, so the choice can be made for each operation. Once NumPy has taken about as
long in this process as compiling would, the missing kernels are compiled after all. That is the
rule of the ski-rental problem: it loses at most twice as much time as the best choice in hindsight.
"""

import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from gpukmeans.backends.common.moving_averages import ArrayAverages
from gpukmeans.backends.cpu.rows import CpuAssignment, CpuRows
from gpukmeans.backends.cpu.runtime.compiler import NotCompiled, may_compile
from gpukmeans.backends.cpu.runtime.source import scan
from gpukmeans.backends.cpu.small_tables import SmallAssignment
from gpukmeans.backends.datatypes import Steps, Totals
from gpukmeans.backends.protocol import MovingAverages
from gpukmeans.backends.resident import ResidentAssignmentBase
from gpukmeans.backends.uncompiled import UncompiledAssignment, UncompiledRows, numpy_time
from gpukmeans.utils.caching import cached_property


def _check_for_empty_cache() -> None:
    """Every fit scans its rows first. If that kernel was missing, the others will be too."""
    if not (scan.overloads or numpy_time.repays_compiling) and scan.stats.cache_misses:
        raise NotCompiled


def _or_numpy(compiled: Callable[..., Any], by_steps: bool = False) -> Any:
    """Wrap a method of `CpuRows`, so that it falls back on that of `UncompiledRows`.

    With `by_steps` it falls back on the separate steps that define it, whose kernels a large fit
    may have cached. Their time counts as NumPy's, so that the faster kernel is compiled in the end.
    """
    name = compiled.__name__

    def method(rows: "OpportunisticRows", *arguments: Any, **keywords: Any) -> Any:
        if name not in rows.missing or numpy_time.repays_compiling:
            token = may_compile.set(numpy_time.repays_compiling)
            try:
                _check_for_empty_cache()
                return compiled(rows, *arguments, **keywords)
            except NotCompiled:
                rows.missing |= {name}
            finally:
                may_compile.reset(token)
        started, before = time.perf_counter(), numpy_time.seconds
        fallback = super(CpuRows, rows) if by_steps else rows.uncompiled
        result = getattr(fallback, name)(*arguments, **keywords)
        numpy_time.seconds = before  # the steps may have added their own
        numpy_time.add_since(started)
        return result

    return method


class OpportunisticRows(CpuRows):
    missing: frozenset[str] = frozenset()  # methods to skip, since each miss reads the disk

    @cached_property
    def uncompiled(self) -> UncompiledRows:
        options: Any = {"tables": self.tables, "profile": self._profile}
        return UncompiledRows(self.values, self.weights, self.setting, **options)

    add_to_means = _or_numpy(CpuRows.add_to_means)
    checked_labels = _or_numpy(CpuRows.checked_labels)
    churn = _or_numpy(CpuRows.churn)
    distances = _or_numpy(CpuRows.distances)
    draw = _or_numpy(CpuRows.draw)
    farthest_steps = _or_numpy(CpuRows.farthest_steps, by_steps=True)
    gains = _or_numpy(CpuRows.gains)
    greedy_rounds = _or_numpy(CpuRows.greedy_rounds, by_steps=True)
    group_distances = _or_numpy(CpuRows.group_distances)
    leader_phase = _or_numpy(CpuRows.leader_phase)
    magnitudes = _or_numpy(CpuRows.magnitudes)
    means = _or_numpy(CpuRows.means)
    nearest = _or_numpy(CpuRows.nearest)
    neighbours = _or_numpy(CpuRows.neighbours)
    own_distances = _or_numpy(CpuRows.own_distances)
    segment_sum = _or_numpy(CpuRows.segment_sum)
    select_seeds = _or_numpy(CpuRows.select_seeds)
    shortlists = _or_numpy(CpuRows.shortlists)
    sides = _or_numpy(CpuRows.sides)
    totals = _or_numpy(CpuRows.totals)
    two_nearest = _or_numpy(CpuRows.two_nearest, by_steps=True)
    unsquared_distances = _or_numpy(CpuRows.unsquared_distances)
    update_min_distances = _or_numpy(CpuRows.update_min_distances)

    def new_averages(self, centers: np.ndarray, mass: float) -> MovingAverages:
        """Their kernels keep state, so they cannot be replaced midway. Earlier misses decide."""
        if self.missing:
            return ArrayAverages(self, centers, mass)
        return super().new_averages(centers, mass)

    def bounded_assignment(self, problems: int, k: int) -> Any:
        return OpportunisticAssignment(self, problems, k)


class OpportunisticAssignment(ResidentAssignmentBase):
    """The CPU's assignment until a kernel is missing, and then an `UncompiledAssignment`."""

    rows: OpportunisticRows

    def __init__(self, rows: OpportunisticRows, problems: int, k: int) -> None:
        self.rows, self._shape = rows, (problems, k)
        self._compiled: ResidentAssignmentBase | None = None
        self._uncompiled: UncompiledAssignment | None = None
        self._centers: np.ndarray | None = None  # of the last compiled pass

    @property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        return cast(ResidentAssignmentBase, self._uncompiled or self._compiled).labels

    def assign(self, centers: np.ndarray, active: np.ndarray) -> Totals:
        rows = self.rows
        if self._uncompiled is None:
            token = may_compile.set(numpy_time.repays_compiling)
            try:
                _check_for_empty_cache()
                self._compiled = self._compiled or CpuRows.bounded_assignment(rows, *self._shape)
                totals = self._compiled.assign(centers, active)
                if self._centers is None:
                    self._centers = centers.copy()
                np.copyto(self._centers, centers, where=active[:, None, None])
                return totals
            except NotCompiled:
                if isinstance(self._compiled, SmallAssignment) and self._centers is None:
                    # A large fit may have cached the kernels of the general one.
                    self._compiled = CpuAssignment(rows, *self._shape)
                    return self.assign(centers, active)
                self._compiled = None
            finally:
                may_compile.reset(token)
        started = time.perf_counter()
        if self._uncompiled is None:
            self._uncompiled = UncompiledAssignment(rows.uncompiled, *self._shape)
            if self._centers is not None:  # the pass that failed may have changed some labels
                self._uncompiled.assign(self._centers, np.ones_like(active))
        totals = self._uncompiled.assign(centers, active)
        numpy_time.add_since(started)
        return totals

    def take_steps(
        self, centers: np.ndarray, totals: Totals, steps: Steps, active: np.ndarray
    ) -> tuple[np.ndarray, Totals]:
        if not isinstance(self._compiled, SmallAssignment):
            return super().take_steps(centers, totals, steps, active)
        # It has a single kernel, which `assign` has already run.
        centers, totals = self._compiled.take_steps(centers, totals, steps, active)
        self._centers = centers.copy()
        return centers, totals
