"""Choose the device and the backend for a table, and put its rows there.

Backends are imported on first use, since loading Numba, CuPy, SciPy or Dask is slow.
"""

import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array

from gpukmeans.backends.datatypes import Setting
from gpukmeans.backends.device import Device
from gpukmeans.backends.partitioned.memory_maps import mapping_of
from gpukmeans.backends.protocol import Rows
from gpukmeans.backends.uncompiled import UncompiledRows, numpy_time
from gpukmeans.errors import DeviceError
from gpukmeans.inputs.tables import Table
from gpukmeans.memory import budget
from gpukmeans.memory.estimate import MemoryEstimate, SparseMemoryEstimate
from gpukmeans.memory.stages import Needs, Stage
from gpukmeans.placement.devices import Cpu, Gpu
from gpukmeans.placement.small_jobs import small_job_rows

# With `device="auto"`, a job of fewer multiply-adds stays on the CPU, which finishes it in about
# the time that a GPU takes to start. This is an estimate that was not measured.
_MIN_GPU_MULTIPLY_ADDS = 2e11

_CPU = Cpu()
_DEFAULT_SETTING = Setting()


@contextmanager
def place(
    table: Table,
    weights: np.ndarray | None,
    setting: Setting,
    device: Any,
    distances_per_row: int,
    *,
    k: int = 0,
    answer_bytes: int = 0,
    needs: Needs = (),
    checks: bool = True,
) -> Iterator[Rows]:
    """Yield the table's rows on the right backend, with their device current.

    `distances_per_row` is about how many centres each row will be compared with in the whole job.
    It decides whether a GPU is worth starting, and whether the CPU's kernels are worth compiling.

    The memory budget allows for the sums of `k` clusters, for what the algorithm `needs`, and for
    `answer_bytes` a row in a function that is given to `Rows.map_rows`.

    Resident rows are checked for bad values here, unless `checks` is false. Otherwise that happens
    on first use.
    """
    values, requested = table.values, parse_device(device)
    estimate = _estimate(table, k, answer_bytes, weights is not None, setting, needs)
    if estimate.limits_sizes and (is_dask_array(values) or estimate.rows > budget.MAX_PART_ROWS):
        raise ValueError(
            f"limits on the clusters' sizes need one array in memory, of {budget.MAX_PART_ROWS:,} "
            "rows at most; compute a Dask array first"
        )
    if table.is_sparse:
        if isinstance(requested, Gpu):
            raise DeviceError(
                f"sparse input runs on the CPU only, not on {device!r}; "
                "pass device='cpu', or a dense array"
            )
        requested = _CPU
    elif is_dask_array(values) and (client := _client_for(values)):
        from gpukmeans.backends.partitioned.dask_cluster import DaskClusterRows

        worker_device = requested or (Gpu() if is_cupy_array(values._meta) else _CPU)
        # The client holds the samples, so a worker needs room only for centres and sums.
        on_workers = estimate._replace(needs=tuple(Stage(s.clusters, s.averages) for s in needs))
        yield DaskClusterRows(client, values, weights, setting, worker_device, on_workers)
        return

    chosen = _choose_device(values, requested, distances_per_row, setting, k, needs)
    with chosen.activate() as chosen:
        rows: Rows
        if table.is_sparse:
            rows = _sparse_rows(values, weights, setting, estimate)
        elif is_dask_array(values):
            from gpukmeans.backends.partitioned.dask_array import LocalDaskRows

            rows = LocalDaskRows(values, weights, setting, chosen, estimate)
        elif (
            chosen.is_host
            and setting.memory_limit is None
            and (small_rows := small_job_rows(values.shape, distances_per_row, needs))
        ):
            rows = small_rows(chosen.send(values), weights, setting)
        else:
            rows = _dense_rows(values, weights, setting, chosen, estimate)
        started = time.perf_counter()
        if checks and rows.resident is not None:
            rows.resident.check()
        yield rows
        if isinstance(rows, UncompiledRows):
            numpy_time.add_since(started)


def goes_to_gpu(table: Table, device: Any, distances_per_row: int) -> bool:
    """Whether `place` would choose a GPU for a job of this size."""
    requested = parse_device(device)
    if table.is_sparse:
        return False
    return not _choose_device(table.values, requested, distances_per_row).is_host


def min_host_bytes(table: Table, k: int, weighted: bool, setting: Setting, needs: Needs) -> int:
    """The smallest `memory_limit` that a fit on the CPU accepts."""
    return _estimate(table, k, 0, weighted, setting, needs).on_device(_CPU, table.values).min_bytes


def _estimate(
    table: Table, k: int, answer_bytes: int, weighted: bool, setting: Setting, needs: Needs
) -> MemoryEstimate:
    kind = SparseMemoryEstimate if table.is_sparse else MemoryEstimate
    (count, width), itemsize = table.values.shape, table.values.dtype.itemsize
    return kind(count, width, itemsize, k, answer_bytes, weighted, setting.cosine, needs)


def host_rows(values: np.ndarray, weights: np.ndarray | None, setting: Setting) -> Rows:
    """Resident rows on the CPU. The tests replace this function to reach other backends."""
    return _CPU.new_rows(_CPU.send(values), weights, setting)


def _dense_rows(
    values: Any, weights: Any, setting: Setting, device: Device, estimate: MemoryEstimate
) -> Rows:
    """Resident rows if the budget allows that, and otherwise streamed ones."""
    if setting.memory_limit is not None or not _is_small(values, device, estimate):
        estimate = estimate.on_device(device, values)
        allowed = budget.allowed_bytes(estimate, device, setting.memory_limit)
        is_too_large = estimate.resident_bytes > allowed or estimate.rows > budget.MAX_PART_ROWS
        if is_too_large or _outgrows_page_cache(values, estimate):
            from gpukmeans.backends.partitioned.streamed import StreamedRows

            ranges = budget.split_evenly(0, estimate.rows, budget.part_rows(estimate, allowed))
            plans = budget.plan_parts(estimate, ranges, allowed)
            setting = replace(setting, memory_limit=allowed)
            return StreamedRows(values, weights, setting, device, plans)
        spare = allowed - estimate.fixed_bytes(streamed=False) - estimate.rows * estimate.copy_bytes
        setting = replace(setting, memory_limit=spare)
    if device.is_host:
        return host_rows(device.send(values, setting.threads), weights, setting)
    weights = None if weights is None else device.send(weights)
    return device.new_rows(device.send(values, setting.threads), weights, setting)


def _is_small(values: Any, device: Device, estimate: MemoryEstimate) -> bool:
    if estimate.is_small:
        return True
    in_memory = device.is_host and device.reads_in_place(values) and not mapping_of(values)
    return in_memory and estimate.is_small_in_place


def _outgrows_page_cache(values: Any, estimate: MemoryEstimate) -> bool:
    """Whether the rows are a mapped file that is too large for the page cache.

    Each step of a pass would read such a file from disk again, whereas a part stays cached.
    """
    if estimate.is_small or estimate.must_be_resident or not mapping_of(values):
        return False
    return estimate.rows * estimate.row_bytes > budget.usable(_CPU.free_bytes())


def _sparse_rows(values: Any, weights: Any, setting: Setting, estimate: MemoryEstimate) -> Rows:
    from gpukmeans.backends.sparse.rows import SparseRows

    if setting.memory_limit is not None or not estimate.is_small:
        allowed = budget.allowed_bytes(estimate, _CPU, setting.memory_limit)
        setting = replace(setting, memory_limit=allowed - estimate.fixed_bytes(streamed=False))
    return SparseRows(values, weights, setting)


def parse_device(device: Any) -> Device | None:
    """The device that a `device=` argument names, or None for "auto"."""
    if isinstance(device, str):
        if device in ("auto", "cpu"):
            return _CPU if device == "cpu" else None
        if match := re.fullmatch(r"cuda(?::(\d+))?", device):
            return Gpu(int(match[1]) if match[1] else None)
    raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")


def _choose_device(
    values: Any,
    requested: Device | None,
    distances_per_row: int,
    setting: Setting = _DEFAULT_SETTING,
    k: int = 0,
    needs: Needs = (),
) -> Device:
    """The requested device, else the GPU that holds the rows, else a GPU if the job repays it."""
    if requested is _CPU or (isinstance(requested, Gpu) and requested.number is not None):
        return requested
    if is_cupy_array(values):
        return Gpu(int(values.device.id))
    if requested or (is_dask_array(values) and is_cupy_array(values._meta)):
        return Gpu()
    if values.size * distances_per_row < _MIN_GPU_MULTIPLY_ADDS:
        return _CPU
    from gpukmeans.backends.cuda import unavailable_reason
    from gpukmeans.backends.cuda.checks import dry_run

    if unavailable_reason():
        return _CPU
    uses_birch = any(stage.runs_birch for stage in needs)
    if failure := dry_run.failure(values, setting, k, distances_per_row, uses_birch):
        message = f"running on the CPU, because the GPU failed: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return _CPU
    return Gpu()


def _client_for(array: Any) -> Any:
    """The `dask.distributed` client that would compute the array, or None."""
    from dask.base import get_scheduler

    owner = getattr(get_scheduler(collections=[array]), "__self__", None)
    return owner if hasattr(owner, "who_has") else None
