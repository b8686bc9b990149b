"""Choose the device and the backend for a table, and put its rows there."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array

from gpukmeans.backends.datatypes import Setting
from gpukmeans.backends.partitioned.memory_maps import mapping_of
from gpukmeans.backends.protocol import Rows
from gpukmeans.errors import DeviceError
from gpukmeans.inputs import Table
from gpukmeans.memory import budget
from gpukmeans.memory.budget import MemoryEstimate, SparseMemoryEstimate
from gpukmeans.memory.stages import Needs, Stage
from gpukmeans.placement.devices import Cpu, Device, Gpu

# Multiply-adds that a CPU finishes in about the time that a GPU takes to start.
_WORK_THAT_REPAYS_A_GPU = 2e11

_CPU = Cpu()
_USUAL_SETTING = Setting()


@contextmanager
def place(
    table: Table,
    weights: np.ndarray | None,
    setting: Setting,
    device: Any,
    passes: int,
    *,
    k: int = 0,
    answer_bytes: int = 0,
    needs: Needs = (),
    checks: bool = True,
) -> Iterator[Rows]:
    """The table's rows, with their device current.

    Their values are checked here, unless they are in parts or `checks` is false: then on first use.

    `passes` estimates the job, as how many centres each row will meet. The memory budget allows
    for sums of `k` clusters, for `answer_bytes` a row in a function given to `per_row`, and for
    what the algorithm `needs`.
    """
    values, named = table.values, named_device(device)
    demand = _demand(table, k, answer_bytes, weights is not None, setting, needs)
    if demand.limits_sizes and (is_dask_array(values) or demand.rows > budget.MOST_PART_ROWS):
        raise ValueError(
            f"limits on the clusters' sizes need one array in memory, of {budget.MOST_PART_ROWS:,} "
            "rows at most; compute a Dask array first"
        )
    if table.is_sparse:
        if isinstance(named, Gpu):
            raise DeviceError(
                f"sparse input runs on the CPU only, not on {device!r}; "
                "pass device='cpu', or a dense array"
            )
        named = _CPU
    elif is_dask_array(values) and (client := _client_for(values)):
        from gpukmeans.backends.partitioned.dask_cluster import ClusterRows

        workers = named or (Gpu() if is_cupy_array(values._meta) else _CPU)
        # The client holds the samples.
        demand = demand._replace(needs=tuple(Stage(own.clusters, own.averages) for own in needs))
        yield ClusterRows(client, values, weights, setting, workers, demand)
        return

    with _choose(values, named, passes, setting, k, needs).current() as chosen:
        rows: Rows
        if isinstance(demand, SparseMemoryEstimate):
            rows = _sparse_rows(values, weights, setting, demand)
        elif is_dask_array(values):
            from gpukmeans.backends.partitioned.dask_array import LocalDaskRows

            rows = LocalDaskRows(values, weights, setting, chosen, demand)
        else:
            rows = _local_rows(values, weights, setting, chosen, demand)
        if checks and rows.resident is not None:
            rows.resident.check()
        yield rows


def goes_to_gpu(table: Table, device: Any, passes: int) -> bool:
    """Whether `place` would choose a GPU for a job of this size."""
    named = named_device(device)
    return not table.is_sparse and isinstance(_choose(table.values, named, passes), Gpu)


def least_host_bytes(table: Table, k: int, weighted: bool, setting: Setting, needs: Needs) -> int:
    """The smallest `memory_limit` that a fit on the CPU accepts."""
    return _demand(table, k, 0, weighted, setting, needs).on(_CPU, table.values).least_bytes


def _demand(
    table: Table, k: int, answer_bytes: int, weighted: bool, setting: Setting, needs: Needs
) -> MemoryEstimate:
    kind, (count, width) = (
        SparseMemoryEstimate if table.is_sparse else MemoryEstimate,
        table.values.shape,
    )
    itemsize = table.values.dtype.itemsize
    return kind(
        count, width, itemsize, k, answer_bytes, weighted, cosine=setting.cosine, needs=needs
    )


def host_rows(values: np.ndarray, weights: np.ndarray | None, setting: Setting) -> Rows:
    return _CPU.rows(_CPU.send(values), weights, setting)


def _local_rows(
    values: Any,
    weights: np.ndarray | None,
    setting: Setting,
    device: Device,
    demand: MemoryEstimate,
) -> Rows:
    """The rows in one piece if the budget allows that, and otherwise streamed."""
    if setting.memory_limit is not None or not _is_small(values, device, demand):
        demand = demand.on(device, values)
        allowed = budget.available(demand, device, setting.memory_limit)
        is_too_large = demand.whole_bytes > allowed or demand.rows > budget.MOST_PART_ROWS
        if is_too_large or _outgrows_page_cache(values, demand):
            from gpukmeans.backends.partitioned.streamed import StreamedRows

            ranges = budget.cut(0, demand.rows, budget.part_rows(demand, allowed))
            shares = budget.allot(demand, ranges, allowed)
            return StreamedRows(
                values, weights, replace(setting, memory_limit=allowed), device, shares
            )
        spare = allowed - demand.standing_bytes(False) - demand.rows * demand.copy_bytes
        setting = replace(setting, memory_limit=spare)
    if isinstance(device, Cpu):
        return host_rows(device.send(values), weights, setting)
    weights = None if weights is None else device.send(weights)
    return device.rows(device.send(values, setting.threads), weights, setting)


def _is_small(values: Any, device: Device, demand: MemoryEstimate) -> bool:
    if demand.is_small:
        return True
    in_memory = isinstance(device, Cpu) and device.reads_in_place(values) and not mapping_of(values)
    return in_memory and demand.is_small_in_place


def _outgrows_page_cache(values: Any, demand: MemoryEstimate) -> bool:
    """Each step of a pass would read such a file anew, where a part stays in the cache."""
    if demand.is_small or demand.gathers or not mapping_of(values):
        return False
    return demand.rows * demand.row_bytes > budget.usable(_CPU.free_bytes())


def _sparse_rows(
    values: Any, weights: np.ndarray | None, setting: Setting, demand: MemoryEstimate
) -> Rows:
    from gpukmeans.backends.sparse.rows import SparseRows

    if setting.memory_limit is not None or not demand.is_small:
        allowed = budget.available(demand, _CPU, setting.memory_limit)
        setting = replace(setting, memory_limit=allowed - demand.standing_bytes(False))
    return SparseRows(values, weights, setting)


def named_device(device: Any) -> Device | None:
    """None for "auto"."""
    if isinstance(device, str):
        if device in ("auto", "cpu"):
            return _CPU if device == "cpu" else None
        if asked := re.fullmatch(r"cuda(?::(\d+))?", device):
            return Gpu(int(asked[1]) if asked[1] else None)
    raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")


def _choose(
    values: Any,
    named: Device | None,
    passes: int,
    setting: Setting = _USUAL_SETTING,
    k: int = 0,
    needs: Needs = (),
) -> Device:
    if named is _CPU or (isinstance(named, Gpu) and named.number is not None):
        return named
    if is_cupy_array(values):
        return Gpu(int(values.device.id))
    if named or (is_dask_array(values) and is_cupy_array(values._meta)):
        return Gpu()
    if values.size * passes < _WORK_THAT_REPAYS_A_GPU:
        return _CPU
    from gpukmeans.backends.cuda import unavailable_reason
    from gpukmeans.backends.cuda.checks import trial

    if unavailable_reason():
        return _CPU
    if failure := trial.failure(values, setting, k, passes, any(own.leads for own in needs)):
        message = f"running on the CPU, because the GPU failed: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return _CPU
    return Gpu()


def _client_for(array: Any) -> Any:
    """The `dask.distributed` client that would compute the array, or None."""
    from dask.base import get_scheduler

    owner = getattr(get_scheduler(collections=[array]), "__self__", None)
    return owner if hasattr(owner, "who_has") else None
