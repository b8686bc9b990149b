"""A dry run of the kernels that a job would use, before `device="auto"` commits it to the GPU."""

from typing import Any

import numpy as np

from gpukmeans.backends import cuda
from gpukmeans.backends.datatypes import Setting

_MAX_BYTES = 1 << 27  # enough rows to be routed as a large job is
_BYTES_PER_ROW = 256  # besides its values: labels, bounds and the float16 copy's padding
_USUAL_CENTERS = 64  # if the job has no k


def failure(
    values: Any, setting: Setting, k: int, distances_per_row: int, uses_birch: bool
) -> str | None:
    """Why the current GPU cannot compile these kernels or pass their self-check; or None."""
    count, width = values.shape
    budget = min(_MAX_BYTES, setting.memory_limit or _MAX_BYTES)
    count = max(1, min(count, budget // (width * values.dtype.itemsize + _BYTES_PER_ROW)))
    try:
        import cupy

        from gpukmeans.backends.cuda.assign.planning import new_search
        from gpukmeans.backends.cuda.checks import self_check
        from gpukmeans.backends.cuda.rows import CudaRows

        with cuda.using(cuda.current_gpu()):
            stand_in = cupy.ones((count, width), np.dtype(values.dtype).newbyteorder("="))
            rows = CudaRows(stand_in, None, setting)
            rows.check()
            new_search(rows, 1, k or _USUAL_CENTERS, repeated=distances_per_row > 2 * k)
            if uses_birch:
                self_check.verify_leader_phase(rows)
    except Exception as error:  # the caller's data takes no part, so the GPU is at fault
        return str(error) or type(error).__name__
    return None
