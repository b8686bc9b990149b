"""The passes of greedy k-means++ over sparse rows: the candidates' gains, and the new distances.

The expansion of `products` brackets each distance, and a distance is computed in full only if the
two ends of its bracket would give different results. A seed lies on a row, so it has no more
nonzeros than the longest row. Its distances are then exact, and the seeds equal the dense ones.
"""

from typing import Any

from gpukmeans.backends.common.exact import split
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.simd import lowest_bit, maximum, read, write
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.sparse.distances import Centers, Csr, distance_to, task_rows
from gpukmeans.backends.sparse.products import Scratch, center_bits, expansion, multiply_all


@helper
def _expansion_error(centers: Centers, scratch: Scratch) -> float:
    """The relative error against the exact distance, for a centre that has its own column list."""
    return (scratch.entries.size + centers.list_size + 8) * 2.0**-51


@kernel
def gains(
    queue: Any, rows: Csr, centers: Centers, transposed: Any, old: Any, grid: float, out: Scratch
) -> None:
    """Add to `out.results` how much each centre would lower the cost of the (n,) `old` distances.

    Each row's gain is rounded to one limb, by `split` with the constant `grid`.
    """
    error, totals = _expansion_error(centers, out), out.results
    for task in claimed(queue):
        for row in task_rows(rows, task):
            square, before = multiply_all(rows, row, transposed, out), read(old, row)
            weight = read(rows.weights, row) if rows.weights.size else 1.0
            for slot in range(0, len(centers.values), F64_LANES):
                distances, magnitude = expansion(centers, out, slot, square)
                low = split(maximum(before - (distances + magnitude * error), 0) * weight, grid)[0]
                high = split(maximum(before - (distances - magnitude * error), 0) * weight, grid)[0]
                certain = simd.select(low != high, 0, low)
                simd.store(totals, slot, simd.load(totals, slot, F64_LANES) + certain)
                pending = center_bits(centers, slot, low != high)
                while pending:
                    center = slot + lowest_bit(pending)
                    saved = max(before - distance_to(rows, row, centers, center), 0.0)
                    totals[center] += split(weight * saved, grid)[0]
                    pending &= pending - 1


@kernel
def update_min_distances(
    queue: Any, rows: Csr, centers: Centers, transposed: Any, current: Any, scratch: Scratch
) -> None:
    """Lower each of the (n,) `current` distances to that of the nearest centre, if that is less."""
    error = _expansion_error(centers, scratch) + 2 * centers.epsilon
    for task in claimed(queue):
        for row in task_rows(rows, task):
            square = multiply_all(rows, row, transposed, scratch)
            uppers = simd.splat(read(current, row), F64_LANES)
            for slot in range(0, len(centers.values), F64_LANES):
                distances, magnitude = expansion(centers, scratch, slot, square)
                uppers = simd.minimum(distances + magnitude * error, uppers)
            for slot in range(0, len(centers.values), F64_LANES):
                distances, magnitude = expansion(centers, scratch, slot, square)
                could_win = distances - magnitude * error < simd.reduce_min(uppers)
                pending = center_bits(centers, slot, could_win)
                while pending:
                    distance = distance_to(rows, row, centers, slot + lowest_bit(pending))
                    write(current, row, min(read(current, row), distance))
                    pending &= pending - 1
