"""The kernels that turn totals into new centres, and into the churn that decides when to stop."""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.backends.common.churn import cluster_churn
from gpukmeans.backends.common.exact import add_limb, divide
from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import THREADS, WARPS, kernel
from gpukmeans.backends.cuda.runtime.pointers import Pointer, shared, shifted
from gpukmeans.backends.cuda.runtime.threads import (
    WARP,
    lane,
    my_problem,
    my_tasks,
    my_warp,
    thread,
)
from gpukmeans.backends.cuda.update.sums import double_length_at
from gpukmeans.backends.datatypes import GAINED, LOST, MASS, Churn, Totals

helper(cluster_churn)


class MeansShape(NamedTuple):
    clusters: int  # of all problems together
    width: int
    sum_limbs: int
    mass_limbs: int
    cosine: bool
    float32_centers: bool


@kernel(THREADS, blocks_per_sm=2)
def compute_means(
    totals: Totals, centers: Pointer, stale: Pointer, shape: MeansShape, out: Pointer
) -> None:
    """Fill (b, k, d) `out` as `Rows.means` specifies. Each warp takes a cluster."""
    clusters, width, sum_limbs, mass_limbs, cosine, float32_centers = shape
    for task in my_tasks(ceil_div(clusters, WARPS)):
        cluster = task * WARPS + my_warp()
        if cluster >= clusters:
            break
        mass_at = (3 * cluster + MASS) * mass_limbs
        mass, mass_low = double_length_at(totals.flow, mass_at, 1, mass_limbs)
        renewed, length = stale[cluster] != 0 and mass > 0, 1.0
        mean = shifted(out, cluster * width)
        if renewed:
            for column in range(lane(), width, WARP):
                at = cluster * sum_limbs * width + column
                high, low = double_length_at(totals.sums, at, width, sum_limbs)
                mean[column] = divide(high, low, mass, mass_low)
        ptx.warp_barrier()
        if renewed and cosine:
            length = 0.0
            for column in range(width):
                length = ptx.add_square(length, mean[column])
            renewed, length = length > 0, math.sqrt(length)
        ptx.warp_barrier()
        for column in range(lane(), width, WARP):
            center = mean[column] / length if renewed else centers[cluster * width + column]
            mean[column] = np.float64(np.float32(center)) if renewed and float32_centers else center


@helper
def _over_block(value: float, adds: bool) -> float:
    """The sum of all threads' values if `adds`, and otherwise the largest."""
    by_warp = shared(0.0, 0)
    for step in range(5):
        theirs = ptx.shuffle_xor(value, 1 << step)
        value = value + theirs if adds else ptx.fmax(value, theirs)
    ptx.barrier()
    if lane() == 0:
        by_warp[my_warp()] = value
    ptx.barrier()
    value = by_warp[0]
    for warp in range(1, WARPS):
        value = value + by_warp[warp] if adds else ptx.fmax(value, by_warp[warp])
    return value


@helper
def _flow(flows: Pointer, cluster: int, kind: int, limbs: int) -> float:
    return double_length_at(flows, (3 * cluster + kind) * limbs, 1, limbs)[0]


@helper
def _exchanged(flows: Pointer, cluster: int, limbs: int) -> float:
    return ptx.fmax(_flow(flows, cluster, GAINED, limbs), _flow(flows, cluster, LOST, limbs))


@kernel(THREADS, 8 * WARPS)
def measure_churn(all_flows: Pointer, k: int, limbs: int, tol: float, out: Churn) -> None:
    """Fill `out` as `Rows.churn` specifies. Each block takes a problem."""
    problem, largest, high, low = my_problem(), 0.0, 0.0, 0.0
    flows = shifted(all_flows, problem * k * 3 * limbs)
    for cluster in range(thread(), k, THREADS):
        share = cluster_churn(_exchanged(flows, cluster, limbs), _flow(flows, cluster, MASS, limbs))
        largest = ptx.fmax(largest, share)
    largest = _over_block(largest, False)
    for cluster in range(thread(), k, THREADS):
        out.stale[problem * k + cluster] = largest > tol and _exchanged(flows, cluster, limbs) > 0
    for limb in range(limbs):
        gained = 0.0
        for cluster in range(thread(), k, THREADS):
            gained += flows[(3 * cluster + GAINED) * limbs + limb]
        high, low = add_limb(high, low, _over_block(gained, True))
    if thread() == 0:
        out.active[problem] = largest > tol
        out.report[2 * problem], out.report[2 * problem + 1] = largest, high
