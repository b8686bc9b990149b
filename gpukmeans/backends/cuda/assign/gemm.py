"""The matrix product of float16 rows and centres on tensor cores, pipelined through shared memory.

A *vector* is a row or a centre, and a *slab* is a run of columns of a tile's vectors. Slabs pass
through a ring buffer of pipeline stages, which are filled some steps before they are multiplied, so
that copying overlaps arithmetic.

Each warp multiplies its own rows with all of a tile's centres. The
layouts are those that the PTX ISA specifies for `mma.sync` and `wgmma`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cuda.runtime import ptx, ptx_matrix
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import Generation
from gpukmeans.backends.cuda.runtime.pointers import Pointer, shared, shifted
from gpukmeans.backends.cuda.runtime.ptx_matrix import fence_async_proxy, read_fragment
from gpukmeans.backends.cuda.runtime.threads import WARP, lane, my_warp, thread

CHUNK = 8  # float16 values in one 16-byte copy
_OVERLAPPING_STAGES = 4  # with fewer, a slab that is still in use would leave too few to fill


class Tiling(NamedTuple):
    rows: int  # of a block's tile
    centers: int
    warp_rows: int  # 16 or 32
    depth: int  # columns in a slab: 32 or 64
    stages: int  # for the centres
    row_stages: int  # longer rows are fetched again for each tile, which needs `stages` of these
    blocks_per_sm: int

    def __str__(self) -> str:
        return "{}x{}/{}/{}x{}+{}/{}".format(*self)

    @property
    def threads(self) -> int:
        return WARP * self.rows // self.warp_rows

    @property
    def slab_bytes(self) -> int:
        return 2 * self.depth * (self.row_stages * self.rows + self.stages * self.centers)

    @property
    def shared_bytes(self) -> int:
        """Each stage also holds four float32 statistics for each of its centres."""
        return self.slab_bytes + self.stages * self.centers * 16

    def takes(self, width: int) -> bool:
        return self.row_stages == self.stages or width <= self.row_stages * self.depth


class SlabOperations(NamedTuple):
    lead: int  # how many slabs to fetch before the first is multiplied
    swizzled: Callable[..., Any]
    slab_row: Callable[..., Any]
    copy: Callable[..., Any]
    commit: Callable[..., Any]  # marks the end of a slab's copies
    await_slab: Callable[..., Any]  # the block waits until the next slab is in and a stage is free
    add_slab: Callable[..., Any]  # adds a slab's products to the sums
    await_sums: Callable[..., Any]


@cache
def slab_operations(tiling: Tiling, generation: Generation) -> SlabOperations:
    """The device functions for one tiling on one generation of tensor cores.

    A thread has four sums in each fragment of 16 rows by 8 centres. Fragments are row-major.
    """
    depth, chunks, is_hopper = tiling.depth, tiling.depth // CHUNK, generation is Generation.HOPPER
    down, across = tiling.warp_rows // 16, tiling.centers // 8
    # wgmma may still be at work on one slab while the block fetches another.
    overlap = int(is_hopper and tiling.stages >= _OVERLAPPING_STAGES)
    lead, asynchronous = tiling.stages - overlap, generation is not Generation.TURING
    copy, commit, await_copies = ptx_matrix.copy_operations(asynchronous, lead - 2)
    multiply = ptx_matrix.warp_multiply(asynchronous)
    start_product = ptx_matrix.warpgroup_multiply(tiling.centers, 2 * depth)
    held_sums = 4 * down * across
    begin, end, await_products, await_all = ptx_matrix.warpgroup_operations(held_sums, overlap)

    @helper
    def swizzled(vector: int, chunk: int) -> int:
        """Where a chunk lies in a slab, such that eight vectors' chunks fall in different banks."""
        return vector * depth + (chunk ^ (vector * chunks >> 3 & (chunks - 1))) * CHUNK

    @helper
    def slab_row(row: int) -> int:
        """The place in a slab of one of this warp's rows. Four warps share each run of 64."""
        warp = my_warp()
        return ((warp >> 2) * down + (row >> 4)) * 64 + (warp & 3) * 16 + (row & 15)

    @helper
    def await_slab() -> None:
        await_copies()
        if is_hopper:
            fence_async_proxy()
        ptx.barrier()

    @helper
    def add_by_warp(sums: Pointer, rows_at: int, centers_at: int) -> None:
        slabs = shared(np.uint16(0), 0)
        for step in range(depth // 16):
            row_at = rows_at + swizzled(slab_row(lane() & 15), 2 * step + (lane() >> 4))
            center, chunk = (lane() & 7) + (lane() >> 4) * 8, 2 * step + (lane() >> 3 & 1)
            first = read_fragment(slabs, row_at)
            second = read_fragment(slabs, row_at + 64 * depth) if down > 1 else first
            for pair in range(across // 2):
                b = read_fragment(slabs, centers_at + swizzled(center, chunk) + pair * 16 * depth)
                for m in range(down):
                    own = shifted(sums, (m * across + 2 * pair) * 4)
                    multiply(own, second if m else first, b[0], b[1])
                    multiply(shifted(own, 4), second if m else first, b[2], b[3])

    @helper
    def add_by_warpgroup(sums: Pointer, rows_at: int, centers_at: int) -> None:
        slabs, rows_at = shared(np.uint16(0), 0), rows_at + (thread() >> 7) * down * 64 * depth
        begin(sums)
        for step in range(depth // 16):
            for m in range(down):
                own, offset = shifted(sums, m * across * 4), 16 * step
                start_product(own, slabs, rows_at, m * 64 * depth + offset, centers_at, offset)
        end()
        await_products()

    @helper
    def await_nothing(sums: Pointer) -> None:
        pass

    products = (add_by_warpgroup, await_all) if is_hopper else (add_by_warp, await_nothing)
    return SlabOperations(lead, swizzled, slab_row, copy, commit, await_slab, *products)
