"""Find each row's nearest centre, pass after pass, along the route that `routing` chose."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukmeans.backends.common.bounds import Frame, difference_error
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign import direct, direct_int16, routing
from gpukmeans.backends.cpu.assign.centers import SearchCenters
from gpukmeans.backends.cpu.assign.gemm import PANEL
from gpukmeans.backends.cpu.assign.quantize_int8 import GemmRows
from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.assign.state import SearchState
from gpukmeans.backends.cpu.assign.tiles_int16 import Budget
from gpukmeans.backends.cpu.assign.yinyang_gemm import CenterGroups, GemmWorkspace, assign_gemm
from gpukmeans.backends.cpu.assign.yinyang_int16 import Int16Workspace, assign_int16
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime.launch import (
    Launch,
    task_range,
    threads_for_one_call,
    useful_threads,
)
from gpukmeans.backends.cpu.runtime.memory import read_only

_MIN_TASKS_PER_THREAD = 2  # an estimate; `python -m bench.serial --kernels` shows its effect
_BLOCK_STEP = 64  # as in `routing`
_NO_FRAME = Frame(np.empty(0), 1.0, 0.0, 1.0)
_NO_EXCLUSIONS = read_only(np.empty((0, 0), np.int32))

CenterCache = dict[Screen, SearchCenters]  # a model's centres, as earlier searches encoded them
# Makes the arguments that one screen adds, for one thread. It must not refer to the `Search`: that
# cycle would keep the rows alive until the next garbage collection.
Extras = Callable[[], tuple[Any, ...]]


class Search:
    """Holds the (b, n) labels and their bounds.

    If `repeated`, it also keeps the previous labels. With a `cache`, the encoded centres are taken
    from it or left in it for later searches.
    """

    route: routing.Route
    centers: SearchCenters

    def __init__(
        self,
        rows: CpuRowsBase,
        problems: int,
        k: int,
        repeated: bool,
        excluded: np.ndarray | None = None,
        cache: CenterCache | None = None,
    ) -> None:
        self.rows, self._k, self._repeated, self._cache = rows, k, repeated, cache
        self.labels = np.empty((problems, rows.shape[0]), np.int32)
        self.previous = np.empty((problems, rows.shape[0] * repeated), np.int32)
        self.active = np.empty(problems, bool)
        self._excluded = _NO_EXCLUSIONS if excluded is None else read_only(excluded)
        self._fresh, self.needs_check = np.empty(1, bool), np.zeros(1, bool)
        self._launch: Launch | None = None

    def relabel(self, centers: np.ndarray, active: np.ndarray | bool) -> None:
        """Label the active problems. The first pass must include all of them."""
        self.active[...], self._fresh[0] = active, self._launch is None
        if self._launch is None:
            self._launch = self._start(centers)
        else:
            self.centers.move_to(centers, self.active)
        self._launch(*self._work)
        if self.route.screen in routing.INT16_SCREENS and self._failed[0]:
            self._abandon_int16()

    def _abandon_int16(self) -> None:
        """Repeat the pass with another screen, and for all problems, since all need new bounds."""
        self.rows.abandon_int16()
        active = self.active.copy()
        if self._repeated:
            self.labels[active] = self.previous[active]
        self._launch = None
        self.relabel(self.centers.values, True)
        self.active[...] = active

    def _start(self, centers: np.ndarray) -> Launch:
        rows, (problems, count), repeated = self.rows, self.labels.shape, self._repeated
        shape = len(rows.values), rows.shape[1], self._k, problems // rows.tables
        route = routing.choose(
            *shape, repeated, rows.setting.memory_limit, rows.suits_int16, self._cache is not None
        )
        work = self.labels.size * route.nanoseconds
        threads = (useful_threads if repeated else threads_for_one_call)(rows.setting.threads, work)
        if threads > 2:  # the route's own blocks suit fewer
            route = self._with_even_tasks(route, threads)
        self.route = route
        keeps_bounds = route.screen in (Screen.FLOAT32, Screen.INT8) or (
            repeated and route.screen in (Screen.DIFFERENCES, Screen.INT16)
        )
        bounded, by_group = count if keeps_bounds else 0, route.screen is Screen.INT16
        self.upper = np.empty((problems, bounded), np.float32)
        sizes = (route.groups, bounded) if by_group else (bounded, route.groups)
        self.lower = np.empty((problems, *sizes), np.float32)
        self.centers = self._encode_centers(centers)
        self._work = task_range(count, route.block, problems), work
        return self._prepare(rows.setting.threads if threads > 1 else 1)

    def _with_even_tasks(self, route: routing.Route, threads: int) -> routing.Route:
        """Shrink the blocks, so that each of many threads gets equally many, and at least a few."""
        problems, count = self.labels.shape
        each = max(ceil_div(self.labels.size, threads * route.block), _MIN_TASKS_PER_THREAD)
        rows = ceil_div(count, max(each * threads // problems, 1))
        return route._replace(block=min(ceil_div(rows, _BLOCK_STEP) * _BLOCK_STEP, route.block))

    def _encode_centers(self, centers: np.ndarray) -> SearchCenters:
        rows, route, cache = self.rows, self.route, self._cache
        options = rows.setting.threads, self._repeated
        if route.screen is Screen.NONE:
            return SearchCenters(centers, route, _NO_FRAME, *options)
        if cache is not None:
            if route.screen not in cache and (frame := rows.frame_near(centers[0])):
                cache[route.screen] = SearchCenters(centers, route, frame, *options)
            if route.screen in cache:
                return cache[route.screen]
        return SearchCenters(centers, route, rows.frame, *options)

    def _prepare(self, threads: int) -> Launch:
        centers, block, source = self.centers, self.route.block, self.rows.source
        state = SearchState(
            centers.values,
            self.active,
            self._excluded,
            self.labels,
            self.previous,
            self.upper,
            self.lower,
            self.route.screen is Screen.INT16,
            centers.drift,
            centers.group_drift,
            centers.frame,
            self._fresh,
            self.needs_check,
            block,
        )
        width = self.rows.shape[1]
        extras: Extras = tuple
        if self.route.screen is Screen.NONE:
            kernel = direct.assign_exactly
        elif self.route.screen is Screen.DIFFERENCES:
            kernel, extras = direct.assign_differences, self._differences_extras()
        elif self.route.screen is Screen.DIRECT_INT16:
            kernel, extras = direct_int16.assign_direct_int16, self._direct_int16_extras()
        elif self.route.screen is Screen.INT16:
            kernel, extras = assign_int16, self._int16_extras()
        else:
            kernel, extras = assign_gemm, self._gemm_extras()
        return Launch(
            kernel,
            threads,
            lambda _: (source, state, direct.ExactWorkspace.of(block, width), *extras()),
        )

    def _differences_extras(self) -> Extras:
        block, width = self.route.block, self.rows.shape[1]
        shared = self.centers.in_frame, difference_error(width)
        return lambda: (direct.StagingWorkspace.of(block, width), *shared)

    def _direct_int16_extras(self) -> Extras:
        block, quantizer, codes = self.route.block, self.centers.quantizer, self.centers.int16
        self._failed = failed = np.zeros(1, bool)
        width = self.rows.shape[1]
        columns = self.rows.int16_columns(quantizer, make=self.route.keeps_codes)
        return lambda: (
            direct.StagingWorkspace.of(block, width),
            np.empty(codes.biases.shape[1], np.int32),
            Budget.of(failed),
            quantizer,
            codes,
            direct_int16.column_buffer(block, quantizer) if columns is None else columns,
            columns is not None,
        )

    def _int16_extras(self) -> Extras:
        block, quantizer = self.route.block, self.centers.quantizer
        self._failed = failed = np.zeros(1, bool)
        shared = quantizer, self.centers.int16, self.centers.group_of
        codes = self.rows.int16_codes(quantizer, make=self.route.keeps_codes)
        return lambda: (
            Int16Workspace.of(block, quantizer, failed),
            *shared,
            quantizer.buffer(block) if codes is None else codes,
            codes is not None,
        )

    def _gemm_extras(self) -> Extras:
        route, group_of, panels = self.route, self.centers.group_of, self.centers.panels
        is_int8 = route.screen is Screen.INT8
        groups = CenterGroups(
            group_of,
            route.group_size // PANEL,
            route.groups == group_of.shape[1],
            np.zeros((len(group_of), self.rows.shape[0] * is_int8), np.uint8),
            route.max_candidates,
        )
        codes = self.rows.gemm_rows(panels[0].layout, make=route.keeps_codes) if is_int8 else None

        def extras() -> tuple[Any, ...]:
            buffer = GemmRows.of(route.block, panels[-1].layout, is_cache=False)
            # Without int8 both are float32, and the kernel starts at the second.
            screens = (panels[0], codes or buffer), (panels[-1], buffer)
            return GemmWorkspace.of(route.block, route.groups), groups, screens, int(not is_int8)

        return extras
