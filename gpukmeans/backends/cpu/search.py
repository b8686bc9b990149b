"""Find each row's nearest centre, pass after pass, along the route that `routing` chose."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukmeans.backends.bounds import CLAMP, Frame, difference_error, raised
from gpukmeans.backends.cpu import panels, routing, sweep
from gpukmeans.backends.cpu.encoding import Encoding
from gpukmeans.backends.cpu.grouping import neighbourly_order
from gpukmeans.backends.cpu.host import DOUBLES
from gpukmeans.backends.cpu.jit import kernel
from gpukmeans.backends.cpu.panels import PANEL, EncodedRows, Panels, PanelSpace
from gpukmeans.backends.cpu.routing import Screen
from gpukmeans.backends.cpu.simd import bits, lane_sum, load_part, read, splat, write
from gpukmeans.backends.cpu.source import frozen, source_of
from gpukmeans.backends.cpu.sweep import ExactSpace, Job, ScreenSpace
from gpukmeans.backends.cpu.threads import run

if TYPE_CHECKING:
    from gpukmeans.backends.cpu.rows import CpuRows

_NO_FRAME = Frame(np.empty(0), 1.0, 0.0)
_NO_EXCLUSIONS = frozen(np.empty((0, 0), np.int32))
_TRIAL_ROWS = 2048  # the int8 screen is judged on this many before it sees the rest


@kernel
def _measure_drift(old: Any, job: Job, group_of: Any) -> None:
    """Fill the job's drifts. That of a centre is zero only if it has not changed at all."""
    problems, k, width = job.centers.shape
    for problem in range(problems):
        for group in range(job.group_drift.shape[1]):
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


class Search:
    """Holds the (b, n) labels and their bounds."""

    def __init__(self, rows: CpuRows, problems: int, k: int, repeated: bool) -> None:
        count, width = rows.shape
        self.rows = rows
        self.route = route = routing.choose(
            count, width, k, problems, repeated, rows.setting.memory_limit
        )
        self.labels = np.empty((problems, count), np.int32)
        self._screen = route.screen
        self._per_group = -(-k // (PANEL * route.groups))
        groups = -(-k // (PANEL * self._per_group))
        bounded = 0 if route.screen is Screen.NONE else count
        self._upper = np.empty((problems, bounded), np.float32)
        self._lower = np.empty((problems, bounded, groups), np.float32)
        self._drift = np.empty((problems, k), np.float32)
        self._group_drift = np.empty((problems, groups), np.float32)
        self._group_of = np.zeros((problems, k), np.int32)
        self._frame = rows.frame if bounded else _NO_FRAME
        self._centers: np.ndarray | None = None  # those that the bounds refer to
        self._panels: Panels | None = None
        self._exact_space = cache(lambda thread: ExactSpace.of(route.block, width))
        self._screen_space = cache(lambda thread: ScreenSpace.of(route.block, width))
        self._panel_space = cache(lambda thread: PanelSpace.of(route.block, width, groups))

    def relabel(
        self, centers: np.ndarray, active: np.ndarray, excluded: np.ndarray | None = None
    ) -> None:
        """Label the active problems. The first pass must include all of them."""
        old = self._centers
        if old is not None and not active.all():
            centers = np.where(active[:, None, None], centers, old)
        self._centers = centers = frozen(centers)
        job = Job(
            centers,
            active,
            _NO_EXCLUSIONS if excluded is None else frozen(excluded),
            self.labels,
            self._upper,
            self._lower,
            self._drift,
            self._group_drift,
            self._frame,
            old is None,
            self.route.block,
        )
        tasks = range(len(centers) * -(-self.rows.shape[0] // job.block))
        if self._screen is Screen.NONE:
            return self._run(sweep.sweep_exactly, job, tasks, lambda thread: ())
        if old is not None:
            _measure_drift(old, job, self._group_of)
        if self._screen is Screen.DIFFERENCES:
            return self._screen_narrow(job, tasks)
        trial = 0
        if old is None and self._screen is Screen.BYTES and self.rows.shape[0] > 4 * _TRIAL_ROWS:
            trial = _TRIAL_ROWS // job.block
            self._screen_wide(job, tasks[:trial])
        self._screen_wide(job, tasks[trial:])

    def _run(self, kernel: Any, job: Job, tasks: range, extra: Any) -> None:
        source = self.rows.source
        rows = len(tasks) * min(job.block, self.rows.shape[0])
        run(
            kernel,
            tasks,
            rows * self.route.nanoseconds,
            self.rows.setting.threads,
            lambda thread: (source, job, self._exact_space(thread), *extra(thread)),
        )

    def _screen_narrow(self, job: Job, tasks: range) -> None:
        origin, scale, _ = job.frame
        centers = ((job.centers - origin) * scale).clip(-CLAMP, CLAMP).astype(np.float32)
        error = difference_error(len(origin))
        self._run(
            sweep.screen_narrow, job, tasks, lambda t: (self._screen_space(t), centers, error)
        )

    def _screen_wide(self, job: Job, tasks: range) -> None:
        coded = self._screen is Screen.BYTES
        packed = self._pack(job, coded, is_new_pass=tasks.start == 0)
        stride, counted = packed.encoding.stride, np.zeros(2, np.int64)
        # The trial should not pay for codes that it may reject.
        is_trial = tasks.stop * job.block < job.labels.size
        kept = self.rows.codes(make=self.route.keeps_codes and not is_trial) if coded else None

        def arguments(thread: int) -> tuple[Any, ...]:
            rows = kept or EncodedRows(
                np.empty(job.block * stride, np.int32), np.empty((job.block, 4), np.float32), False
            )
            return self._panel_space(thread), packed, rows, counted

        self._run(panels.screen_wide, job, tasks, arguments)
        if coded and routing.bytes_are_too_coarse(*counted):
            self._screen = Screen.SINGLES

    def _pack(self, job: Job, coded: bool, is_new_pass: bool) -> Panels:
        problems, k, width = job.centers.shape
        packed, changed = self._panels, self._drift
        if packed is None or packed.encoding.coded != coded:
            center_in, slot_of = self._arrange(job.centers) if packed is None else packed[3:5]
            encoding, shape = Encoding.of(width, coded), (problems, -(-k // PANEL))
            words = np.zeros((*shape, encoding.words, PANEL), np.int32)
            facts = np.zeros((*shape, 4, PANEL), np.float32)
            packed = Panels(
                encoding, words, facts, center_in, slot_of, self._group_of, self._per_group
            )
            self._panels, changed = packed, np.ones_like(changed)
        elif not is_new_pass:
            return packed
        centers, room = source_of(job.centers.reshape(-1, width)), width + PANEL
        run(
            panels.pack_centers,
            range(problems * packed.words.shape[1]),
            np.count_nonzero(changed) * width,
            self.rows.setting.threads,
            lambda _: (centers, changed, job.frame, packed, *np.empty((2, room), np.int32)),
        )
        return packed

    def _arrange(self, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each centre a slot and a group. Returns `Panels.center_in` and `Panels.slot_of`."""
        problems, k, _ = centers.shape
        group_size = self._per_group * PANEL
        center_in = np.full((problems, -(-k // PANEL) * PANEL), -1, np.int32)
        center_in[:, :k] = [neighbourly_order(own, group_size) for own in centers]
        slot_of = np.argsort(center_in[:, :k], axis=1)
        self._group_of[:] = slot_of // group_size
        return center_in, slot_of
