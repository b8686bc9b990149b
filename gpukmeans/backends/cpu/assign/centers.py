"""Centres in the forms that a route's kernels read, and how far they have moved."""

from typing import Any

import numpy as np

from gpukmeans.backends.common.bounds import Frame, loosen_upper
from gpukmeans.backends.common.center_order import locality_order
from gpukmeans.backends.cpu.assign import quantize_int16
from gpukmeans.backends.cpu.assign.direct import to_frame
from gpukmeans.backends.cpu.assign.gemm import Panels
from gpukmeans.backends.cpu.assign.quantize_int8 import GemmLayout
from gpukmeans.backends.cpu.assign.quantize_int16 import Int16Centers, Int16Quantizer
from gpukmeans.backends.cpu.assign.routing import INT16_SCREENS, Route, Screen
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import kernel
from gpukmeans.backends.cpu.runtime.features import F32_LANES, F64_LANES
from gpukmeans.backends.cpu.runtime.launch import Launch
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import load_part, read, store_part, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed


@kernel
def _move_centers(
    new: Any,
    active: Any,
    old: Any,
    drift: Any,
    group_drift: Any,
    group_of: Any,
    scale: float,
    floor: float,
) -> None:
    """Copy the active problems' centres from `new` to `old`, and bound how far each has moved.

    A drift is zero only if the centre is unchanged, so it also tells which centres to encode again.
    """
    (problems, k, width), groups = new.shape, group_drift.shape[1] - F32_LANES
    for problem in range(problems):
        for group in range(groups):
            group_drift[problem, group] = 0
        for center in range(problem * k, (problem + 1) * k):
            squares, changed = simd.splat(0.0, F64_LANES), 0
            for column in range(0, width if active[problem] else 0, F64_LANES):
                at, count = center * width + column, width - column
                moved = load_part(new, at, count, F64_LANES)
                step = moved - load_part(old, at, count, F64_LANES)
                if simd.bitmask(step != 0):
                    squares, changed = squares + step * step, 1
                    store_part(old, at, moved, count)
            length = np.float32(np.sqrt(simd.reduce_sum(squares)) * scale)
            length = loosen_upper(length, np.float32(floor)) if changed else np.float32(0)
            write(drift, center, length)
            group = read(group_of, center)
            group_drift[problem, group] = max(group_drift[problem, group], length)
        for group in range(groups, groups + F32_LANES):
            group_drift[problem, group] = group_drift[problem, group - groups]


@kernel
def _put_in_frame(queue: Any, centers: Any, frame: Frame, in_frame: Any) -> None:
    _, k, width = centers.shape
    for problem in claimed(queue):
        for start in range(problem * k * width, (problem + 1) * k * width, width):
            for column in range(0, width, F64_LANES):
                at, count = start + column, width - column
                origin = load_part(frame.origin, column, count, F64_LANES)
                own = to_frame(load_part(centers, at, count, F64_LANES), origin, frame)
                store_part(in_frame, at, own, count)


class SearchCenters:
    """The (b, k, d) centres of a search.

    The arrays are updated in place, since launches hold them.
    """

    def __init__(
        self, centers: np.ndarray, route: Route, frame: Frame, threads: int, movable: bool
    ) -> None:
        problems, k, width = centers.shape
        self.screen, self.frame = route.screen, frame
        self._writable = centers.copy() if movable else centers
        self.values = read_only(self._writable)
        self.drift = np.empty((problems, k), np.float32)
        self.group_drift = np.empty((problems, route.groups + F32_LANES), np.float32)
        if route.screen is Screen.NONE:
            return
        self.drift.fill(1)  # marks every centre as changed, for the first encoding
        self.group_of = np.zeros((problems, k), np.int32)
        if route.screen is Screen.DIFFERENCES:
            self.in_frame = np.empty(centers.shape, np.float32)
            shared = self.values, frame, self.in_frame
            self._encoders = [(Launch(_put_in_frame, threads, lambda _: shared), range(problems))]
        elif route.screen in INT16_SCREENS:
            self._encoders = [self._int16_encoder(route, movable, threads)]
        else:
            order = self._order(route, reorders=movable)[0]
            is_int8 = (True, False) if route.screen is Screen.INT8 else (False,)
            self.panels = [Panels.of(order, GemmLayout.of(width, flag)) for flag in is_int8]
            self._encoders = [
                panels.packer(self.values, self.drift, frame, threads) for panels in self.panels
            ]
        self._encode()

    def _order(self, route: Route, reorders: bool) -> tuple[np.ndarray, np.ndarray]:
        """Group near centres. Returns the (b, k) centre in each place, and the place of each."""
        problems, k, _ = self.values.shape
        order = places = np.arange(k, dtype=np.int32)[None].repeat(problems, axis=0)
        if reorders and k > route.group_size:
            order = np.array([locality_order(own, route.group_size) for own in self.values])
            places = np.argsort(order, axis=1).astype(np.int32)
        self.group_of[:] = places // (1 if route.groups == k else route.group_size)
        return order, places

    def _int16_encoder(self, route: Route, reorders: bool, threads: int) -> tuple[Launch, range]:
        self.quantizer = quantizer = Int16Quantizer.of(self.frame)
        self.int16 = Int16Centers.of(self._order(route, reorders)[1], route.group_size, quantizer)
        shared = self.values, self.drift, quantizer, self.int16
        launch = Launch(
            quantize_int16.encode_centers, threads, lambda _: (*shared, quantizer.buffer(1))
        )
        return launch, range(len(self.values))

    def move_to(self, centers: np.ndarray, active: np.ndarray) -> None:
        if self.screen is Screen.NONE:
            self._writable[...] = centers
            return
        drifts = self.drift, self.group_drift, self.group_of
        scale, floor = self.frame.scale, self.frame.floor
        _move_centers(read_only(centers), active, self._writable, *drifts, scale, floor)
        self._encode()

    def _encode(self) -> None:
        for launch, tasks in self._encoders:
            launch(tasks, self.values.size)
