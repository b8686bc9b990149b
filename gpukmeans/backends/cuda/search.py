"""Find each row's nearest centre, pass after pass, without waiting for the GPU.

Rows go down a chain of queues. Each kernel settles what it can prove and passes on the rest:

    aged bounds -> float16 screen -> float32 screen -> float64 sweep
                         \\-> exact duel between two centres
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpukmeans.backends.cuda import centers as preparation
from gpukmeans.backends.cuda import jobs, sweep, tensor
from gpukmeans.backends.cuda.distances import TILE
from gpukmeans.backends.cuda.halves import NEVER, PLANES, Halves
from gpukmeans.backends.cuda.jobs import Job, Queue
from gpukmeans.backends.cuda.launch import NO_DOUBLES, NO_IDS, NO_SINGLES, pieces
from gpukmeans.backends.cuda.routing import Route, Screen
from gpukmeans.backends.cuda.source import THREADS
from gpukmeans.backends.protocol import Array

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

BYTES_PER_ROW = 32  # of a problem: labels old and new, two bounds, a rival and three queues
_EVERY_ROW = Queue(NO_IDS, NO_IDS)
_RELAY_TASKS_PER_PROCESSOR = 2


class Search:
    """Holds the (b, n) labels and their bounds."""

    def __init__(self, rows: CudaRows, problems: int, k: int, route: Route, repeated: bool) -> None:
        self.rows, self.route, self._k = rows, route, k
        xp, shape = rows.xp, (problems, rows.shape[0])
        self.labels = xp.full(shape, -1, dtype=xp.int32)
        self.upper = self.lower = NO_SINGLES
        self._relay = self._make_relay()
        self._has_bounds = False
        if route.screen is Screen.NONE:
            return
        if repeated or route.tiling:
            self.upper, self.lower = xp.empty((2, *shape), dtype=xp.float32)
        width = rows.shape[1]
        self._singles = preparation.room_for_singles(xp, problems, k, width)
        # One fill clears the sizes of the four queues and the largest drifts and residues.
        self.counters = xp.empty((6, problems), dtype=xp.uint32)
        unsure, duels, coarse, fine, largest, residue = self.counters
        self._drift = preparation.NO_DRIFT
        if repeated:
            old = xp.zeros((problems, k, width), dtype=xp.float64)
            self._drift = preparation.Drift(old, xp.empty((problems, k), dtype=xp.float32), largest)
        first, second = xp.empty((2, *shape), dtype=xp.uint32)
        self._unsure = Queue(first, unsure)
        self._for_float64 = Queue(first if route.tiling else second, fine)
        self._halves = None
        if route.tiling:
            self._codes = rows.codes(route.stride(width))
            self._halves = self._make_halves(
                pieces(k, route.tiling.centers) * route.tiling.centers, residue
            )
            self._verdicts = tensor.Verdicts(
                Queue(xp.empty(shape, dtype=xp.uint32), duels),
                xp.empty(shape, dtype=xp.int32),
                Queue(second, coarse),
            )

    def _make_relay(self) -> sweep.Relay:
        xp, problems = self.rows.xp, len(self.labels)
        tasks = self.rows.card.processors * _RELAY_TASKS_PER_PROCESSOR // problems
        if self._k <= TILE or tasks < 2:
            return sweep.Relay(NO_DOUBLES, NO_IDS, 0)
        return sweep.Relay(
            xp.empty((problems, tasks, 3, TILE), dtype=xp.float64),
            xp.zeros((problems, tasks, TILE), dtype=xp.uint32),
            tasks,
        )

    def _make_halves(self, count: int, largest_residue: Array) -> Halves:
        xp, shape = self.rows.xp, (len(self.labels), count)
        facts = xp.zeros((shape[0], PLANES, count, 2), dtype=xp.float32)
        facts[..., 0] = NEVER
        codes = xp.zeros((*shape, self._codes.stride), dtype=xp.float16)
        return Halves(codes, facts, count, self._codes.stride, self._codes.error, largest_residue)

    def relabel(self, centers: Array, active: Array, excluded: Array | None = None) -> None:
        """Label the rows in the active problems. All arrays are C-contiguous."""
        rows, tiling = self.rows, self.route.tiling
        problems, count = self.labels.shape
        job = Job(
            count,
            self._k,
            centers,
            active,
            excluded,
            self.labels,
            self.upper,
            self.lower,
            1.0,
            np.float32(0),
        )
        if self.route.screen is Screen.NONE:
            return self._sweep(None, job, _EVERY_ROW, _EVERY_ROW)

        job = job._replace(scale=float(rows.framing.scale), floor=rows.framing.floor)
        queue = self._find_unsure(job)
        if tiling:
            screen = tensor.tensor_screen(tiling, asynchronous=rows.card.capability >= 80)
            verdicts = self._verdicts
            screen[problems, pieces(count, tiling.rows)](
                self._codes, self._halves, job, queue, verdicts
            )
            sweep.settle_duels[problems, pieces(2 * count, THREADS)](
                rows.source, job, verdicts.duels, verdicts.rivals
            )
            queue = verdicts.undecided
        if self.route.screen is Screen.NARROW:
            screen = sweep.narrow_screen(self._singles.stride)
            screen[problems, pieces(count, THREADS)](
                rows.source, rows.framing, self._singles, job, queue, self._for_float64
            )
        else:
            self._sweep(self._singles, job, queue, self._for_float64)
        self._sweep(None, job, self._for_float64, _EVERY_ROW)

    def _find_unsure(self, job: Job) -> Queue:
        problems, count = self.labels.shape
        self.counters.fill(0)
        preparation.prepare(
            job.centers, job.active, self.rows.framing, self._singles, self._halves, self._drift
        )
        if not self._has_bounds:
            self._has_bounds = True
            return _EVERY_ROW
        jobs.age_bounds[problems, pieces(count, jobs.ROWS_PER_AGEING)](
            job._replace(excluded=None), self._drift.each, self._drift.largest, self._unsure
        )
        return self._unsure

    def _sweep(self, singles: sweep.Singles | None, job: Job, queue: Queue, rest: Queue) -> None:
        problems, count = self.labels.shape
        framing = None if singles is None else self.rows.framing
        centers = (job.centers, self.rows.shape[1]) if singles is None else singles[:2]
        sweep.sweep_tiles[problems, max(pieces(count, TILE), self._relay.tasks)](
            self.rows.source, framing, singles, *centers, job, queue, rest, self._relay
        )
