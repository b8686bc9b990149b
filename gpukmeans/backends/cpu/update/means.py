"""New centres and the churn, from the exact totals of each cluster.

The limbs of a sum are collapsed to a pair of float64, and divided by the mass in that precision
(see `common/exact.py`). `common/churn.py` defines the churn.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.common.churn import cluster_churn
from gpukmeans.backends.common.exact import add_limb, divide
from gpukmeans.backends.cpu.base import CpuRowsBase
from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.compiler import helper, kernel
from gpukmeans.backends.cpu.runtime.features import F64_LANES
from gpukmeans.backends.cpu.runtime.launch import task_range
from gpukmeans.backends.cpu.runtime.memory import read_only
from gpukmeans.backends.cpu.runtime.simd import load_part, read, store_part
from gpukmeans.backends.cpu.runtime.task_queue import claimed
from gpukmeans.backends.datatypes import GAINED, LOST, MASS, Churn, Totals

_VALUES_PER_TASK = 1 << 13  # an estimate, with no recorded measurement

helper(cluster_churn)


@helper
def collapsed_flow(flow: Any, cluster: int, kind: int) -> tuple[float, float]:
    """A cluster's MASS, GAINED or LOST weight, as a float64 and its remainder."""
    high = low = 0.0
    for limb in range(flow.shape[3]):
        high, low = add_limb(high, low, read(flow, (3 * cluster + kind) * flow.shape[3] + limb))
    return high, low


@kernel
def _churn(flow: Any, tol: float, stale: Any, active: Any, report: Any) -> None:
    """Fill the fields of a `Churn`."""
    problems, k = stale.shape
    for problem in range(problems):
        largest = moved = moved_low = 0.0
        for cluster in range(problem * k, (problem + 1) * k):
            gained = collapsed_flow(flow, cluster, GAINED)[0]
            exchanged = max(gained, collapsed_flow(flow, cluster, LOST)[0])
            largest = max(largest, cluster_churn(exchanged, collapsed_flow(flow, cluster, MASS)[0]))
            stale[problem, cluster - problem * k] = exchanged > 0
        for limb in range(flow.shape[3]):
            total = 0.0
            for j in range(k):
                total += flow[problem, j, GAINED, limb]
            moved, moved_low = add_limb(moved, moved_low, total)
        active[problem], report[problem, 0], report[problem, 1] = largest > tol, largest, moved
        for j in range(0 if largest > tol else k):
            stale[problem, j] = False


@helper
def round_center(means: Any, float32_centers: bool) -> Any:
    return simd.convert(simd.convert(means, np.float32), np.float64) if float32_centers else means


@helper
def mean_from(
    totals: Totals, cluster: int, column: int, width: int, mass: float, mass_low: float
) -> Any:
    """A vector of a cluster's mean from `column` on, given its `collapsed_flow` of MASS."""
    _, _, limbs, stride = totals.sums.shape
    high = low = simd.splat(0.0, F64_LANES)
    for limb in range(limbs):
        start = (cluster * limbs + limb) * stride + column
        high, low = add_limb(high, low, load_part(totals.sums, start, width - column, F64_LANES))
    return divide(high, low, simd.full_like(high, mass), simd.full_like(high, mass_low))


@kernel
def _means(
    queue: Any,
    totals: Totals,
    centers: Any,
    stale: Any,
    cosine: bool,
    float32_centers: bool,
    out: Any,
    per_task: int,
) -> None:
    """Fill (b, k, d) `out` as `Rows.means` says."""
    width = centers.shape[2]
    for task in claimed(queue):
        for cluster in range(task * per_task, min(stale.size, (task + 1) * per_task)):
            mass, mass_low = collapsed_flow(totals.flow, cluster, MASS)
            at, length = cluster * width, 1.0
            renewed = read(stale, cluster) != 0 and mass > 0
            if renewed:
                for column in range(0, width, F64_LANES):
                    mean = mean_from(totals, cluster, column, width, mass, mass_low)
                    mean = round_center(mean, float32_centers and not cosine)
                    store_part(out, at + column, mean, width - column)
                if not cosine:
                    continue
                length = 0.0
                for column in range(width):
                    length += read(out, at + column) * read(out, at + column)
                renewed, length = length > 0, np.sqrt(length)
            for column in range(0, width, F64_LANES):
                if renewed:
                    mean = load_part(out, at + column, width - column, F64_LANES) / length
                    center = round_center(mean, float32_centers)
                else:
                    center = load_part(centers, at + column, width - column, F64_LANES)
                store_part(out, at + column, center, width - column)


def means(rows: CpuRowsBase, totals: Totals, centers: np.ndarray, stale: np.ndarray) -> np.ndarray:
    out, per_task = np.empty(centers.shape), max(1, _VALUES_PER_TASK // rows.shape[1])
    options = rows.setting.cosine, rows.float32_centers
    shared = totals, read_only(centers), read_only(stale), *options, out, per_task
    rows.run(_means, task_range(stale.size, per_task), centers.size, lambda _: shared)
    return out


def churn(totals: Totals, tol: float) -> Churn:
    problems, k = totals.counts.shape
    fields = np.empty((problems, k), bool), np.empty(problems, bool), np.empty((problems, 2))
    _churn(totals.flow, tol, *fields)
    return Churn(*fields)
