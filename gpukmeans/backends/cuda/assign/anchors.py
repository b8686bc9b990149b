"""Several origins for the float16 copies, so that each row is measured from one that is near it.

The tensor-core screen's error grows with a row's length. Where tight clusters lie far from the
mean, as the skies of photographs do, that error hides the gaps between their centres. So each row
has a *home* among a few *anchors*, and is encoded in the frame whose origin is there. The centres
are encoded in every one of those frames. All frames have one scale, so their bounds mix freely.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpukmeans.backends.common.bounds import CLAMP
from gpukmeans.backends.cuda.assign.center_order import put_in_order
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import NO_BYTES, kernel, pieces
from gpukmeans.backends.cuda.runtime.ptx import (
    Pointer,
    add_square,
    my_tasks,
    registers,
    shifted,
    thread,
)
from gpukmeans.backends.cuda.runtime.source import THREADS, Framing, Source, coordinate, lane_sum

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

MOST_ANCHORS = 8
_LANES = 8  # for a row
_SHORTENING = 4  # anchors are used if they divide the length of an anchor's share of rows by this


class Anchors(NamedTuple):
    shifts: Pointer  # (number, d), each as in a `Framing`
    number: int
    homes: Pointer  # (n,) uint8, or null if there is one anchor

    @classmethod
    def single(cls, framing: Framing) -> Anchors:
        return cls(framing.shift, 1, NO_BYTES)


def anchors_for(rows: CudaRows) -> Anchors:
    """The means of equal parts of a sample of the points, or the frame's own origin alone."""
    xp, source, framing, (on_card, sample) = rows.xp, rows.source, rows.framing, rows.sample
    each, (members, places) = (
        pieces(len(sample), MOST_ANCHORS),
        xp.empty((2, len(sample)), dtype=xp.uint32),
    )
    put_in_order(rows, on_card, each, members, places)
    scaled = np.clip(sample * float(framing.scale), -(CLAMP**2), CLAMP**2)[rows.to_host(members)]
    parts = np.split(scaled, range(each, len(sample), each))
    shifts = np.array([part.mean(axis=0) for part in parts])
    near = np.concatenate([part - shift for part, shift in zip(parts, shifts, strict=True)])
    far = scaled - np.sort(shifts, axis=0)[len(parts) // 2]
    shortened = _SHORTENING**2 * np.einsum("ij,ij->i", near, near) < np.einsum("ij,ij->i", far, far)
    if each < 2 or shortened.sum() < each:
        return Anchors.single(framing)
    count = source.tables * source.size
    shifts = xp.asarray(shifts.astype(framing.shift.dtype))
    anchors = Anchors(shifts, len(parts), xp.empty(count, dtype=xp.uint8))
    find_homes[1, pieces(count * _LANES, THREADS)](source, framing, anchors)
    return anchors


@helper
def frame_at(anchors: Anchors, anchor: int, framing: Framing, width: int) -> Framing:
    return Framing(shifted(anchors.shifts, anchor * width), framing.scale, framing.floor)


@kernel(THREADS, resident=3)
def find_homes(source: Source, framing: Framing, anchors: Anchors) -> None:
    """The nearest anchor, roughly: any home gives the same labels."""
    count, sums = source.tables * source.size, registers(framing.floor, MOST_ANCHORS)
    for task in my_tasks(pieces(count * _LANES, THREADS)):
        row = min((task * THREADS + thread()) // _LANES, count - 1)
        for anchor in range(MOST_ANCHORS):
            sums[anchor] = 0
        for column in range(thread() & (_LANES - 1), source.width, _LANES):
            for anchor in range(MOST_ANCHORS):
                frame = frame_at(anchors, min(anchor, anchors.number - 1), framing, source.width)
                sums[anchor] = add_square(sums[anchor], coordinate(source, frame, row, column))
        home, least = 0, np.float32(np.inf)
        for anchor in range(MOST_ANCHORS):
            distance = lane_sum(sums[anchor], _LANES)
            if distance < least:
                home, least = anchor, distance
        if thread() & (_LANES - 1) == 0:
            anchors.homes[row] = home
