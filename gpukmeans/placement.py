"""Choose the device and the backend for a table, and put its rows there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from gpukmeans.backends.protocol import Rows, Setting
from gpukmeans.inputs import Table, to_numpy

# Multiply-adds that a CPU finishes in about the time that a GPU takes to start.
_WORK_THAT_REPAYS_A_GPU = 2e11


@contextmanager
def place(
    table: Table, weights: np.ndarray | None, setting: Setting, device: Any, passes: int
) -> Iterator[Rows]:
    """The table's rows, checked, with their device current.

    `passes` estimates the job, as how many centres each row will meet.
    """
    gpu = _choose_gpu(table.values, device, passes)
    if gpu is None:
        yield _checked(host_rows(to_numpy(table.values), weights, setting))
    else:
        from gpukmeans.backends import cuda

        with cuda.place(table.values, weights, setting, gpu) as rows:
            yield _checked(rows)


def host_rows(values: np.ndarray, weights: np.ndarray | None, setting: Setting) -> Rows:
    from gpukmeans.backends.cpu.rows import CpuRows

    return CpuRows(np.ascontiguousarray(values, values.dtype.newbyteorder("=")), weights, setting)


def _checked(rows: Rows) -> Rows:
    _ = rows.profile
    return rows


def _choose_gpu(values: Any, device: Any, passes: int) -> int | None:
    """The number of the GPU to use, or None for the CPU."""
    if device == "cpu":
        return None
    asked = isinstance(device, str) and re.fullmatch(r"auto|cuda(?::(\d+))?", device)
    if not asked:
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if asked[1]:
        return int(asked[1])
    if is_cupy_array(values):
        return int(values.device.id)
    if device == "auto" and values.size * passes < _WORK_THAT_REPAYS_A_GPU:
        return None
    from gpukmeans.backends import cuda

    return None if device == "auto" and cuda.obstacle() else cuda.current_gpu()
