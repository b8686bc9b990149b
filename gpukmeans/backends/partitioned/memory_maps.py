"""Arrays that lie in a memory-mapped file."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np

# Reading one value in this many bytes is enough, since a page fault maps as much around it.
_TOUCH_BYTES = 1 << 16


def mapping_of(values: Any) -> mmap.mmap | None:
    """The memory map that an array is a view of, or None."""
    while isinstance(values, np.ndarray):
        values = values.base
    owner = values.obj if isinstance(values, memoryview) else values
    return owner if isinstance(owner, mmap.mmap) else None


def read_ahead(values: np.ndarray, mapping: mmap.mmap) -> None:
    """Bring contiguous values into the page cache."""
    # Linux reads huge pages with much less CPU time: an iteration on 8 GB from disk fell from 4.1 s
    # to 3.5 s. The advice is withdrawn afterwards, so that later random reads stay small.
    _advise(values, mapping, "MADV_HUGEPAGE")
    values.reshape(-1)[:: _TOUCH_BYTES // values.itemsize].max()
    _advise(values, mapping, "MADV_NOHUGEPAGE")


def _advise(values: np.ndarray, mapping: mmap.mmap, advice: str) -> None:
    start = values.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    page_offset = start % mmap.PAGESIZE
    with suppress(AttributeError, OSError):  # a system without huge pages
        mapping.madvise(getattr(mmap, advice), start - page_offset, values.nbytes + page_offset)
