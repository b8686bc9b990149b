"""Which small jobs on the CPU run in plain NumPy, so that they do not wait for the compiler.

The choice depends on the clock and on the disk cache. That is safe, since the bits do not.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from gpukmeans.backends.resident import ResidentRowsBase
from gpukmeans.backends.uncompiled import SECONDS_TO_COMPILE, UncompiledRows, numpy_time
from gpukmeans.memory.stages import Needs

always_compiles = os.environ.get("GPUKMEANS_COMPILE") == "always"

# These were fitted roughly to default fits of 150 to 50,000 rows on one x86 core.
_SECONDS_TO_LOAD = 0.5  # Numba, and the kernels from a filled cache
_SECONDS_PER_COLUMN = 2e-9  # of one distance in NumPy
_OVERHEAD_COLUMNS = 4  # a distance's other costs, counted in columns
_REFINING_DISTANCES = 1000  # for each row: local search first assigns it to a large summary
_REFINING_SECONDS = 3e-4  # for each distance of a row: its trials grow with k, and not with n
_BIRCH_SECONDS_PER_ROW = 3e-4  # its leader phase is a loop in Python

_MAX_VALUES = 1 << 21  # NumPy takes about 32 bytes for each, so the job needs no memory budget


def small_job_rows(
    shape: tuple[int, int], distances_per_row: int, needs: Needs
) -> type[ResidentRowsBase] | None:
    """The class of rows for a job that should not wait for the compiler, and else None."""
    count, width = shape
    if always_compiles or numpy_time.repays_compiling or count * width > _MAX_VALUES:
        return None
    seconds = 0.0
    if needs and any(stage.refines for stage in needs):
        seconds += _REFINING_SECONDS * distances_per_row
        distances_per_row += _REFINING_DISTANCES
    if needs and any(stage.runs_birch for stage in needs):
        seconds += _BIRCH_SECONDS_PER_ROW * count
    seconds += count * distances_per_row * (width + _OVERHEAD_COLUMNS) * _SECONDS_PER_COLUMN
    if seconds > SECONDS_TO_COMPILE:
        return None
    if (
        "gpukmeans.backends.cpu.rows" not in sys.modules
        and numpy_time.seconds + seconds < _SECONDS_TO_LOAD
    ):
        return UncompiledRows
    return _opportunistic()


@cache
def _opportunistic() -> type[ResidentRowsBase]:
    from gpukmeans.backends.opportunistic import OpportunisticRows

    return OpportunisticRows


@contextmanager
def always_compiling() -> Iterator[None]:
    """Send even the smallest jobs to the compiled kernels."""
    global always_compiles
    before, always_compiles = always_compiles, True
    try:
        yield
    finally:
        always_compiles = before
