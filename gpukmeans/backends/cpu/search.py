"""Find each row's nearest centre, pass after pass, along the route that `routing` chose."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.bounds import Frame, difference_error
from gpukmeans.backends.cpu import routing
from gpukmeans.backends.cpu.encoding import EncodedRows
from gpukmeans.backends.cpu.memory import frozen
from gpukmeans.backends.cpu.routing import Screen
from gpukmeans.backends.cpu.sweep import ExactSpace, Job, NarrowSpace, screen_narrow, sweep_exactly
from gpukmeans.backends.cpu.targets import Targets
from gpukmeans.backends.cpu.threads import Launch
from gpukmeans.backends.cpu.wide import Groups, WideSpace, screen_wide

if TYPE_CHECKING:
    from gpukmeans.backends.cpu.rows import CpuRows

_NO_FRAME = Frame(np.empty(0), 1.0, 0.0)
_NO_EXCLUSIONS = frozen(np.empty((0, 0), np.int32))

Extras = Callable[[], tuple[Any, ...]]  # a screen's own arguments, with room for one more thread


class Search:
    """Holds the (b, n) labels and their bounds. If `repeated`, also the labels before."""

    targets: Targets

    def __init__(
        self,
        rows: CpuRows,
        problems: int,
        k: int,
        repeated: bool,
        excluded: np.ndarray | None = None,
    ) -> None:
        count, width = rows.shape
        self.rows, self._repeated = rows, repeated
        self.route = route = routing.choose(
            len(rows.values), width, k, problems // rows.tables, repeated, rows.setting.memory_limit
        )
        self.labels = np.empty((problems, count), np.int32)
        self.previous = np.empty((problems, count * repeated), np.int32)
        self.active = np.empty(problems, bool)
        keeps_bounds = route.panels_per_group or (repeated and route.screen is not Screen.NONE)
        self.upper = np.empty((problems, count if keeps_bounds else 0), np.float32)
        self.lower = np.empty((*self.upper.shape, route.groups), np.float32)
        self._excluded = _NO_EXCLUSIONS if excluded is None else frozen(excluded)
        self._fresh = np.empty(1, bool)
        self._launch: Launch | None = None
        self._work = (
            range(problems * -(-count // route.block)),
            self.labels.size * route.nanoseconds,
        )

    def relabel(self, centers: np.ndarray, active: np.ndarray | bool) -> None:
        """Label the active problems. The first pass must include all of them."""
        self.active[...], self._fresh[0] = active, self._launch is None
        if self._launch is None:
            frame = _NO_FRAME if self.route.screen is Screen.NONE else self.rows.frame
            threads = self.rows.setting.threads
            self.targets = Targets(centers, self.route, frame, threads, self._repeated)
            self._launch = self._prepare()
        else:
            self.targets.move_to(centers, self.active)
        self._launch(*self._work)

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
            targets.drift,
            targets.group_drift,
            targets.frame,
            self._fresh,
            block,
        )
        width = self.rows.shape[1]
        extras: Extras = tuple
        if self.route.screen is Screen.NONE:
            kernel = sweep_exactly
        elif self.route.screen is Screen.DIFFERENCES:
            kernel, extras = screen_narrow, self._narrow_extras()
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

    def _wide_extras(self) -> Extras:
        route, group_of, panels = self.route, self.targets.group_of, self.targets.panels
        coded = route.screen is Screen.BYTES
        groups = Groups(
            group_of,
            route.panels_per_group,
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
