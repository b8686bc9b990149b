"""Whether this GPU's tensor cores add as precisely as the proof in `quantize_float16` assumes.

Ordinary rows stay far inside that proof's bound, so they would not reveal a coarser adder. Here a
large term is added to small ones that fall just short of a power of two, for every power that
matters. An adder loses nearly a unit in the last place on each of them, so one that keeps 23 bits
rather than 24 exceeds the bound.
"""

from functools import cache
from itertools import product
from typing import Any

import numpy as np

from gpukmeans.backends.cuda.assign.gemm import CHUNK, Tiling, slab_operations
from gpukmeans.backends.cuda.assign.quantize_float16 import FLOAT16_MIN_NORMAL, LOSS_PER_COLUMN
from gpukmeans.backends.cuda.runtime.launch import Generation, Kernel, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, registers, shared, shifted
from gpukmeans.backends.cuda.runtime.threads import lane, my_problem, my_warp, thread

_DEPTH = 16  # columns in one tensor-core instruction
_ROOT = 2.0**12  # the square root of the large term
_TILING = Tiling(64, 16, 16, depth=2 * _DEPTH, stages=2, row_stages=2, blocks_per_sm=1)


def is_fine_enough(xp: Any, generation: Generation) -> bool:
    a, b, starts = _operands()
    # The operands are repeated to fill a tile, and the other columns of its slab are zero.
    vectors = np.concatenate([np.tile(a, (1, 4, 1)), np.tile(b, (1, 2, 1))], axis=1)
    codes = np.concatenate([vectors, np.zeros_like(vectors)], axis=2).astype(np.float16)
    sums = xp.asarray(np.tile(starts, (1, 4, 1)).astype(np.float32))
    _multiplier(generation)[len(a), 1](xp.asarray(codes), sums)
    exact = starts + np.einsum("pmk,pnk->pmn", a, b)
    sizes = [np.abs(each) + FLOAT16_MIN_NORMAL for each in (a, b)]
    bound = np.abs(starts) + np.einsum("pmk,pnk->pmn", *sizes)
    errors = np.abs(sums.get().reshape(len(a), 4, 16, 8) - exact[:, None])
    return bool(np.all(errors <= _DEPTH * LOSS_PER_COLUMN * bound[:, None]))


def _operands() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(p, 16, 16) rows, (p, 8, 16) centres and (p, 16, 8) starts, all exact in their dtypes.

    Each row has its own size of small terms. Each centre has its own signs, and puts the large term
    either in the start or in a product. The last of the p cases has subnormal centres instead.
    """
    a, b = np.empty((_DEPTH + 1, 16, _DEPTH)), np.empty((_DEPTH + 1, 8, _DEPTH))
    starts = np.zeros((_DEPTH + 1, 16, 8))
    a[:] = (1 - 2.0**-11) * 2.0 ** np.arange(-3, 13)[:, None]
    for center, (small, large, is_start) in enumerate(product((1, -1), (1, -1), (0, 1))):
        b[:, center] = small
        for column in range(_DEPTH):
            a[column, :, column] = _ROOT
            b[column, center, column] = 0 if is_start else large * _ROOT
            starts[column, :, center] = large * _ROOT**2 if is_start else 0
    b[-1] *= FLOAT16_MIN_NORMAL * (1 - 2.0**-10)
    return a, b, starts


@cache
def _multiplier(generation: Generation) -> Kernel:
    operations = slab_operations(_TILING, generation)
    _, swizzled, _, copy, commit, await_slab, add_slab, await_sums = operations
    threads, depth, centers_at = _TILING.threads, _TILING.depth, _TILING.rows * _TILING.depth
    chunks, size = depth // CHUNK, centers_at + _TILING.centers * depth

    @kernel(threads, _TILING.slab_bytes, variant=generation.name)
    def multiply_once(all_codes: Pointer, all_sums: Pointer) -> None:
        """Add rows × centresᵀ to (64, 8) sums, as the screen would."""
        codes, sums = shifted(all_codes, my_problem() * size), registers(all_sums, 8)
        for at in range(thread(), size // CHUNK, threads):
            copy(shared(codes, 0), swizzled(at // chunks, at % chunks), shifted(codes, at * CHUNK))
        commit()
        await_slab()
        mine = shifted(all_sums, (4 * my_problem() + my_warp()) * 128 + 2 * lane())
        for i in range(8):
            sums[i] = mine[(i & 2) * 32 + (i & 1)]
        add_slab(sums, 0, centers_at)
        await_sums(sums)
        mine[0], mine[1], mine[64], mine[65] = sums[0], sums[1], sums[2], sums[3]

    return multiply_once
