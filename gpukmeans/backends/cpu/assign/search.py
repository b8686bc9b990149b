"""Find each row's nearest centre, pass after pass, along the route that `routing` chose."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.common.bounds import Frame, difference_error
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign import routing
from gpukmeans.backends.cpu.assign.centers import Targets
from gpukmeans.backends.cpu.assign.direct import (
    ExactSpace,
    Job,
    NarrowSpace,
    screen_narrow,
    sweep_exactly,
)
from gpukmeans.backends.cpu.assign.gemm import PANEL
from gpukmeans.backends.cpu.assign.quantize_int8 import EncodedRows
from gpukmeans.backends.cpu.assign.routing import Screen
from gpukmeans.backends.cpu.assign.yinyang_gemm import Groups, WideSpace, screen_wide
from gpukmeans.backends.cpu.assign.yinyang_int16 import GroupedSpace, screen_grouped
from gpukmeans.backends.cpu.runtime.launch import Launch
from gpukmeans.backends.cpu.runtime.memory import read_only

if TYPE_CHECKING:
    from gpukmeans.backends.cpu.rows import CpuRows

_NO_FRAME = Frame(np.empty(0), 1.0, 0.0, 1.0)
_NO_EXCLUSIONS = read_only(np.empty((0, 0), np.int32))

# One set of centres, as earlier single passes encoded them. Those always have one group.
Kept = dict[Screen, Targets]
Extras = Callable[[], tuple[Any, ...]]  # a screen's own arguments, with room for one more thread


class Search:
    """Holds the (b, n) labels and their bounds. If `repeated`, also the labels before."""

    route: routing.Route
    targets: Targets

    def __init__(
        self,
        rows: CpuRows,
        problems: int,
        k: int,
        repeated: bool,
        excluded: np.ndarray | None = None,
        kept: Kept | None = None,
    ) -> None:
        self.rows, self._k, self._repeated, self._kept = rows, k, repeated, kept
        self.labels = np.empty((problems, rows.shape[0]), np.int32)
        self.previous = np.empty((problems, rows.shape[0] * repeated), np.int32)
        self.active = np.empty(problems, bool)
        self._excluded = _NO_EXCLUSIONS if excluded is None else read_only(excluded)
        self._fresh, self.suspect = np.empty(1, bool), np.zeros(1, bool)
        self._launch: Launch | None = None

    def relabel(self, centers: np.ndarray, active: np.ndarray | bool) -> None:
        """Label the active problems. The first pass must include all of them."""
        self.active[...], self._fresh[0] = active, self._launch is None
        if self._launch is None:
            self._launch = self._start(centers)
        else:
            self.targets.move_to(centers, self.active)
        self._launch(*self._work)
        if self.route.screen is Screen.INT16 and self._failed[0]:
            self._leave_lattice()

    def _leave_lattice(self) -> None:
        """Repeat the pass along another route. All problems need its bounds."""
        self.rows.leave_lattice()
        active = self.active.copy()
        if self._repeated:
            self.labels[active] = self.previous[active]
        self._launch = None
        self.relabel(self.targets.centers, True)
        self.active[...] = active

    def _start(self, centers: np.ndarray) -> Launch:
        rows, (problems, count), repeated = self.rows, self.labels.shape, self._repeated
        shape = len(rows.values), rows.shape[1], self._k, problems // rows.tables
        self.route = route = routing.choose(
            *shape, repeated, rows.setting.memory_limit, rows.suits_lattice, self._kept is not None
        )
        keeps_bounds = route.screen in (Screen.FLOAT32, Screen.INT8) or (
            repeated and route.screen is not Screen.NONE
        )
        bounded, by_group = count if keeps_bounds else 0, route.screen is Screen.INT16
        self.upper = np.empty((problems, bounded), np.float32)
        sizes = (route.groups, bounded) if by_group else (bounded, route.groups)
        self.lower = np.empty((problems, *sizes), np.float32)
        self.targets = self._targets(centers)
        self._work = (
            range(problems * ceil_div(count, route.block)),
            self.labels.size * route.nanoseconds,
        )
        return self._prepare()

    def _targets(self, centers: np.ndarray) -> Targets:
        rows, route, kept = self.rows, self.route, self._kept
        how = rows.setting.threads, self._repeated
        if route.screen is Screen.NONE:
            return Targets(centers, route, _NO_FRAME, *how)
        if kept is not None and route.screen not in kept and (frame := rows.frame_near(centers[0])):
            kept[route.screen] = Targets(centers, route, frame, *how)
        return (kept or {}).get(route.screen) or Targets(centers, route, rows.frame, *how)

    def _prepare(self) -> Launch:
        targets, block, source = self.targets, self.route.block, self.rows.source
        job = Job(
            targets.centers,
            self.active,
            self._excluded,
            self.labels,
            self.previous,
            self.upper,
            self.lower,
            self.route.screen is Screen.INT16,
            targets.drift,
            targets.group_drift,
            targets.frame,
            self._fresh,
            self.suspect,
            block,
        )
        width = self.rows.shape[1]
        extras: Extras = tuple
        if self.route.screen is Screen.NONE:
            kernel = sweep_exactly
        elif self.route.screen is Screen.DIFFERENCES:
            kernel, extras = screen_narrow, self._narrow_extras()
        elif self.route.screen is Screen.INT16:
            kernel, extras = screen_grouped, self._grouped_extras()
        else:
            kernel, extras = screen_wide, self._wide_extras()
        return Launch(
            kernel,
            self.rows.setting.threads,
            lambda _: (source, job, ExactSpace.of(block, width), *extras()),
        )

    def _narrow_extras(self) -> Extras:
        block, width, singles = self.route.block, self.rows.shape[1], self.targets.singles
        return lambda: (NarrowSpace.of(block, width), singles, difference_error(width))

    def _grouped_extras(self) -> Extras:
        block, lattice = self.route.block, self.targets.lattice
        self._failed = failed = np.zeros(1, bool)
        shared = lattice, self.targets.coded, self.targets.group_of
        codes = self.rows.on_lattice(lattice, make=self.route.keeps_codes)
        return lambda: (
            GroupedSpace.of(block, lattice, failed),
            *shared,
            lattice.room(block) if codes is None else codes,
            codes is not None,
        )

    def _wide_extras(self) -> Extras:
        route, group_of, panels = self.route, self.targets.group_of, self.targets.panels
        coded = route.screen is Screen.INT8
        groups = Groups(
            group_of,
            route.group_size // PANEL,
            route.groups == group_of.shape[1],
            np.zeros((len(group_of), self.rows.shape[0] * coded), np.uint8),
            route.most_candidates,
        )
        codes = self.rows.encoded(panels[0].encoding, make=route.keeps_codes) if coded else None

        def extras() -> tuple[Any, ...]:
            room = EncodedRows.of(route.block, panels[-1].encoding, is_cache=False)
            screens = (panels[0], codes or room), (panels[-1], room)
            return WideSpace.of(route.block, route.groups), groups, screens, int(not coded)

        return extras
