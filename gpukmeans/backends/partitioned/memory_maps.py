"""Arrays that lie in a memory-mapped file."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np

_TOUCH_BYTES = 1 << 16  # a page fault reads and maps at least this much around it


def mapping_of(values: Any) -> mmap.mmap | None:
    while isinstance(values, np.ndarray):
        values = values.base
    owner = values.obj if isinstance(values, memoryview) else values
    return owner if isinstance(owner, mmap.mmap) else None


def read_ahead(values: np.ndarray, mapping: mmap.mmap) -> None:
    """Bring contiguous values into the page cache."""
    # Huge pages cost Linux a fraction of the CPU time, but later random reads must stay small.
    _advise(values, mapping, "MADV_HUGEPAGE")
    values.reshape(-1)[:: _TOUCH_BYTES // values.itemsize].max()
    _advise(values, mapping, "MADV_NOHUGEPAGE")


def _advise(values: np.ndarray, mapping: mmap.mmap, advice: str) -> None:
    start = values.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    slack = start % mmap.PAGESIZE
    with suppress(AttributeError, OSError):  # a system without huge pages
        mapping.madvise(getattr(mmap, advice), start - slack, values.nbytes + slack)
