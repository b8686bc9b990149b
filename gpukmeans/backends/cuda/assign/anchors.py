"""Several origins for the float16 copies, so that each row is measured from one that is near it.

The error of the tensor-core screen grows with the length of a row. Where tight clusters lie far
from the mean, as the skies of photographs do, that error hides the gaps between their centres. So a
few points are chosen as *anchors*, and each row is encoded in the frame whose origin is its nearest
anchor. The centres are encoded in every one of those frames. All frames have the same scale, so
bounds from different frames can be compared.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import CLAMP
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign.center_order import put_in_order
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import NULL_UINT8, THREADS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, registers, shifted
from gpukmeans.backends.cuda.runtime.source import Framing, Source, coordinate
from gpukmeans.backends.cuda.runtime.threads import my_tasks, thread
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.resident import ResidentRowsBase

# These three are estimates, and were not tuned by timing.
MAX_ANCHORS = 8  # each one costs another float16 copy of the centres
_LANES = 8  # that share a row
# Anchors are used if they shorten at least 1 / MAX_ANCHORS of the sample by this factor.
_SHORTENING = 4


class Anchors(NamedTuple):
    shifts: Pointer  # (number, d) the `Framing.shift` of each anchor's frame
    number: int
    of_row: Pointer  # (n,) uint8: each row's nearest anchor, or null if there is only one

    @classmethod
    def single(cls, framing: Framing) -> Anchors:
        return cls(framing.shift, 1, NULL_UINT8)


def choose_anchors(
    rows: ResidentRowsBase, source: Source, framing: Framing, sample: np.ndarray, on_gpu: Array
) -> Anchors:
    """Cut a sample of the points into equal runs of near ones, and take the mean of each run.

    If that shortens too few rows, the frame's own origin is the only anchor. `on_gpu` is the GPU's
    copy of the `sample`.
    """
    xp, each = rows.xp, ceil_div(len(sample), MAX_ANCHORS)
    members, places = xp.empty((2, len(sample)), dtype=xp.uint32)
    put_in_order(rows, on_gpu, each, members, places)
    scaled = np.clip(sample * float(framing.scale), -(CLAMP**2), CLAMP**2)[rows.to_host(members)]
    runs = np.split(scaled, range(each, len(sample), each))
    shifts = np.array([run.mean(axis=0) for run in runs])
    near = np.concatenate([run - shift for run, shift in zip(runs, shifts, strict=True)])
    far = scaled - np.sort(shifts, axis=0)[len(runs) // 2]
    shortened = _SHORTENING**2 * np.einsum("ij,ij->i", near, near) < np.einsum("ij,ij->i", far, far)
    if each < 2 or shortened.sum() < each:
        return Anchors.single(framing)
    count = source.tables * source.size
    shifts = xp.asarray(shifts.astype(framing.shift.dtype))
    anchors = Anchors(shifts, len(runs), xp.empty(count, dtype=xp.uint8))
    find_anchors[1, ceil_div(count * _LANES, THREADS)](source, framing, anchors)
    return anchors


@helper
def frame_at(anchors: Anchors, anchor: int, framing: Framing, width: int) -> Framing:
    return Framing(shifted(anchors.shifts, anchor * width), framing.scale, framing.floor)


@kernel(THREADS, blocks_per_sm=3)
def find_anchors(source: Source, framing: Framing, anchors: Anchors) -> None:
    """Find each row's nearest anchor. Rounding is harmless, as any anchor gives the same labels."""
    count, sums = source.tables * source.size, registers(framing.floor, MAX_ANCHORS)
    for task in my_tasks(ceil_div(count * _LANES, THREADS)):
        row = min((task * THREADS + thread()) // _LANES, count - 1)
        for anchor in range(MAX_ANCHORS):
            sums[anchor] = 0
        for column in range(thread() & (_LANES - 1), source.width, _LANES):
            for anchor in range(MAX_ANCHORS):
                frame = frame_at(anchors, min(anchor, anchors.number - 1), framing, source.width)
                sums[anchor] = ptx.add_square(sums[anchor], coordinate(source, frame, row, column))
        nearest, least = 0, np.float32(np.inf)
        for anchor in range(MAX_ANCHORS):
            distance = ptx.lane_sum(sums[anchor], _LANES)
            if distance < least:
                nearest, least = anchor, distance
        if thread() & (_LANES - 1) == 0:
            anchors.of_row[row] = nearest
