"""Centres in the forms that a route's kernels read, and how far they have moved."""

from typing import Any

import numpy as np

from gpukmeans.backends.common.bounds import Frame, loosen_upper
from gpukmeans.backends.common.center_order import locality_order
from gpukmeans.backends.cpu.assign.direct import framed
from gpukmeans.backends.cpu.assign.gemm import Panels
from gpukmeans.backends.cpu.assign.quantize_int8 import Encoding
from gpukmeans.backends.cpu.assign.quantize_int16 import CodedCenters, Lattice, encode_centers
from gpukmeans.backends.cpu.assign.routing import Route, Screen
from gpukmeans.backends.cpu.runtime.compiler import kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import Launch
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import (
    bitmask,
    claimed,
    load_part,
    read,
    reduce_sum,
    splat,
    store_part,
    write,
)


@kernel
def _follow(
    new: Any,
    active: Any,
    held: Any,
    drift: Any,
    group_drift: Any,
    group_of: Any,
    scale: float,
    floor: float,
) -> None:
    """Copy the active problems' centres. Only one that has not changed has a drift of zero."""
    (problems, k, width), groups = new.shape, group_drift.shape[1] - F32_LANES
    for problem in range(problems):
        for group in range(groups):
            group_drift[problem, group] = 0
        for center in range(problem * k, (problem + 1) * k):
            squares, changed = splat(0.0, F64_LANES), 0
            for column in range(0, width if active[problem] else 0, F64_LANES):
                at, count = center * width + column, width - column
                moved = load_part(new, at, count, F64_LANES)
                step = moved - load_part(held, at, count, F64_LANES)
                if bitmask(step != 0):
                    squares, changed = squares + step * step, 1
                    store_part(held, at, moved, count)
            length = np.float32(np.sqrt(reduce_sum(squares)) * scale)
            length = loosen_upper(length, np.float32(floor)) if changed else np.float32(0)
            write(drift, center, length)
            group = read(group_of, center)
            group_drift[problem, group] = max(group_drift[problem, group], length)
        for group in range(groups, groups + F32_LANES):
            group_drift[problem, group] = group_drift[problem, group - groups]


@kernel
def _put_in_frame(queue: Any, centers: Any, frame: Frame, singles: Any) -> None:
    _, k, width = centers.shape
    for problem in claimed(queue):
        for start in range(problem * k * width, (problem + 1) * k * width, width):
            for column in range(0, width, F64_LANES):
                at, count = start + column, width - column
                origin = load_part(frame.origin, column, count, F64_LANES)
                own = framed(load_part(centers, at, count, F64_LANES), origin, frame)
                store_part(singles, at, own, count)


class Targets:
    """The (b, k, d) centres of a search. Every array stays in place when they move."""

    def __init__(
        self, centers: np.ndarray, route: Route, frame: Frame, threads: int, movable: bool
    ) -> None:
        problems, k, width = centers.shape
        self.screen, self.frame = route.screen, frame
        self._held = centers.copy() if movable else centers
        self.centers = read_only(self._held)
        self.drift = np.empty((problems, k), np.float32)
        self.group_drift = np.empty((problems, route.groups + F32_LANES), np.float32)
        if route.screen is Screen.NONE:
            return
        self.drift.fill(1)
        self.group_of = np.zeros((problems, k), np.int32)
        if route.screen is Screen.DIFFERENCES:
            self.singles = np.empty(centers.shape, np.float32)
            shared = self.centers, frame, self.singles
            self._encoders = [(Launch(_put_in_frame, 1, lambda _: shared), range(problems))]
        elif route.screen is Screen.INT16:
            self._encoders = [self._for_lattice(route, reorders=movable)]
        else:
            order = self._order(route, reorders=movable)[0]
            codings = (True, False) if route.screen is Screen.INT8 else (False,)
            self.panels = [Panels.of(order, Encoding.of(width, coded)) for coded in codings]
            self._encoders = [
                panels.packer(self.centers, self.drift, frame, threads) for panels in self.panels
            ]
        self._encode()

    def _order(self, route: Route, reorders: bool) -> tuple[np.ndarray, np.ndarray]:
        """Fill `group_of`. Returns the (b, k) centres in each place, and the place of each."""
        problems, k, _ = self.centers.shape
        order = places = np.arange(k, dtype=np.int32)[None].repeat(problems, axis=0)
        if reorders and k > route.group_size:
            order = np.array([locality_order(own, route.group_size) for own in self.centers])
            places = np.argsort(order, axis=1).astype(np.int32)
        self.group_of[:] = places // (1 if route.groups == k else route.group_size)
        return order, places

    def _for_lattice(self, route: Route, reorders: bool) -> tuple[Launch, range]:
        self.lattice = lattice = Lattice.of(self.frame)
        self.coded = CodedCenters.of(self._order(route, reorders)[1], route.group_size, lattice)
        shared = self.centers, self.drift, lattice, self.coded, lattice.room(1)
        return Launch(encode_centers, 1, lambda _: shared), range(len(self.centers))

    def move_to(self, centers: np.ndarray, active: np.ndarray) -> None:
        if self.screen is Screen.NONE:
            self._held[...] = centers
            return
        drifts = self.drift, self.group_drift, self.group_of
        _follow(read_only(centers), active, self._held, *drifts, self.frame.scale, self.frame.floor)
        self._encode()

    def _encode(self) -> None:
        for launch, tasks in self._encoders:
            launch(tasks, self.centers.size)
