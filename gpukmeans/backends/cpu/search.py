"""Find each row's nearest centre, pass after pass, along the route that `routing` chose."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.bounds import CLAMP, Frame, difference_error, raised
from gpukmeans.backends.cpu import routing
from gpukmeans.backends.cpu.encoding import EncodedRows, Encoding
from gpukmeans.backends.cpu.grouping import neighbourly_order
from gpukmeans.backends.cpu.host import DOUBLES, SINGLES
from gpukmeans.backends.cpu.jit import kernel
from gpukmeans.backends.cpu.memory import frozen
from gpukmeans.backends.cpu.panels import PANEL, Panels
from gpukmeans.backends.cpu.routing import Screen
from gpukmeans.backends.cpu.simd import bits, lane_sum, load_part, read, splat, write
from gpukmeans.backends.cpu.sweep import ExactSpace, Job, NarrowSpace, screen_narrow, sweep_exactly
from gpukmeans.backends.cpu.threads import run
from gpukmeans.backends.cpu.wide import Groups, WideSpace, screen_wide

if TYPE_CHECKING:
    from gpukmeans.backends.cpu.rows import CpuRows

_NO_FRAME = Frame(np.empty(0), 1.0, 0.0)
_NO_EXCLUSIONS = frozen(np.empty((0, 0), np.int32))


@kernel
def _measure_drift(old: Any, job: Job, group_of: Any) -> None:
    """Fill the job's drifts. That of a centre is zero only if it has not changed at all."""
    (problems, k, width), groups = job.centers.shape, job.lower.shape[2]
    for problem in range(problems):
        for group in range(groups):
            job.group_drift[problem, group] = 0
        for center in range(problem * k, (problem + 1) * k):
            squares, changed = splat(0.0, DOUBLES), 0
            for column in range(0, width, DOUBLES):
                at, count = center * width + column, width - column
                step = load_part(job.centers, at, count, DOUBLES) - load_part(
                    old, at, count, DOUBLES
                )
                squares, changed = squares + step * step, changed | bits(step != 0)
            length = np.float32(np.sqrt(lane_sum(squares)) * job.frame.scale)
            drift = raised(length, np.float32(job.frame.floor)) if changed else np.float32(0)
            write(job.drift, center, drift)
            group = read(group_of, center)
            job.group_drift[problem, group] = max(job.group_drift[problem, group], drift)
        for group in range(groups, job.group_drift.shape[1]):
            job.group_drift[problem, group] = job.group_drift[problem, group - groups]


class Search:
    """Holds the (b, n) labels and their bounds. If `repeated`, also the labels before."""

    def __init__(self, rows: CpuRows, problems: int, k: int, repeated: bool) -> None:
        count, width = rows.shape
        self.rows = rows
        self.route = route = routing.choose(
            count, width, k, problems, repeated, rows.setting.memory_limit
        )
        self.labels = np.empty((problems, count), np.int32)
        self.previous = np.empty((problems, count * repeated), np.int32)
        bounded = 0 if route.screen is Screen.NONE else count
        self._bounds = (
            np.empty((problems, bounded), np.float32),
            np.empty((problems, bounded, route.groups), np.float32),
            np.ones((problems, k), np.float32),
            np.empty((problems, route.groups + SINGLES), np.float32),
            rows.frame if bounded else _NO_FRAME,
        )
        self._group_of = np.zeros((problems, k), np.int32)
        self._centers: np.ndarray | None = None  # those that the bounds refer to
        self._exact_space = cache(lambda _: ExactSpace.of(route.block, width))

    def relabel(
        self, centers: np.ndarray, active: np.ndarray, excluded: np.ndarray | None = None
    ) -> None:
        """Label the active problems. The first pass must include all of them."""
        old, route = self._centers, self.route
        if old is not None and len(active) > 1:
            centers = np.where(active[:, None, None], centers, old)
        elif not active[0]:
            return
        self._centers = centers = frozen(centers)
        excluded = _NO_EXCLUSIONS if excluded is None else frozen(excluded)
        job = Job(
            centers,
            active,
            excluded,
            self.labels,
            self.previous,
            *self._bounds,
            old is None,
            route.block,
        )
        if route.screen is Screen.NONE:
            return self._run(sweep_exactly, job, lambda _: ())
        if old is not None:
            _measure_drift(old, job, self._group_of)
        if route.screen is Screen.DIFFERENCES:
            return self._screen_narrow(job)
        self._screen_wide(job)

    def _run(self, kernel: Any, job: Job, extra: Callable[[int], tuple[Any, ...]]) -> None:
        source = self.rows.source
        run(
            kernel,
            range(len(job.labels) * -(-self.rows.shape[0] // job.block)),
            job.labels.size * self.route.nanoseconds,
            self.rows.setting.threads,
            lambda thread: (source, job, self._exact_space(thread), *extra(thread)),
        )

    def _screen_narrow(self, job: Job) -> None:
        origin, scale, _ = job.frame
        if job.fresh:
            block = job.block
            self._narrow_space = cache(lambda _: NarrowSpace.of(block, len(origin)))
        centers = ((job.centers - origin) * scale).clip(-CLAMP, CLAMP).astype(np.float32)
        error = difference_error(len(origin))
        self._run(screen_narrow, job, lambda thread: (self._narrow_space(thread), centers, error))

    def _screen_wide(self, job: Job) -> None:
        if job.fresh:
            self._prepare_wide(job)
        for panels in self._panels:
            panels.pack(job.centers, job.drift, job.frame, self.rows.setting.threads)
        self._run(screen_wide, job, self._wide_arguments)

    def _prepare_wide(self, job: Job) -> None:
        route, width = self.route, self.rows.shape[1]
        are_single, group_size = (
            route.groups == job.centers.shape[1],
            route.panels_per_group * PANEL,
        )
        order = np.array([neighbourly_order(own, group_size) for own in job.centers])
        self._group_of[:] = np.argsort(order, axis=1) // (1 if are_single else group_size)
        coded = route.screen is Screen.BYTES
        encodings = [Encoding.of(width, True)] * coded + [Encoding.of(width, False)]
        self._panels = panels = [Panels.of(order, encoding) for encoding in encodings]
        fine_passes = np.zeros((len(order), self.rows.shape[0] * coded), np.uint8)
        groups = Groups(
            self._group_of, route.panels_per_group, are_single, fine_passes, route.most_candidates
        )
        codes = self.rows.encoded(encodings[0], make=route.keeps_codes) if coded else None

        @cache
        def arguments(thread: int) -> tuple[Any, ...]:
            room = EncodedRows.of(route.block, encodings[-1], is_cache=False)
            screens = (panels[0], codes or room), (panels[-1], room)
            return WideSpace.of(route.block, route.groups), groups, screens, int(not coded)

        self._wide_arguments = arguments
