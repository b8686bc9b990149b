"""The disk cache of compiled kernels: one file for each signature, with a checksum.

Numba's own keeps an index of numbered files. Processes that compile at once take the same number,
which can pair one dtype with another's code, and a damaged file or a full disk fails the call.
"""

import hashlib
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from gpukmeans.backends.cpu.runtime.features import FLAGS
from gpukmeans.utils.files import atomic_write

_CHECKSUM_BYTES = 4


class KernelCache(FunctionCache):
    """The cache of a function whose name contains `digest`, the hash of the backends' source.

    Raises `RuntimeError` if no folder is writable.
    """

    def __init__(self, function: Callable[..., Any], digest: str) -> None:
        super().__init__(function)
        self._digest = digest
        self._cache_file = _Entries(Path(self.cache_path, self._impl.filename_base))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba's own first imports all that it can compile, which takes longer than loading."""
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # the next process compiles for itself
            super().save_overload(sig, data)
            # Only one installation writes to this folder, so any other digest is out of date.
            for entry in Path(self.cache_path).glob("*.nbc"):
                if self._digest not in entry.name:
                    entry.unlink()


class _Entries:
    """Replaces Numba's index file: an entry is named by the hash of its key."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem

    def _path(self, key: Any) -> Path:
        # Numba's key lacks the instructions that `features` detects for itself.
        digest = hashlib.sha256(repr((numba.__version__, FLAGS, key)).encode()).hexdigest()
        return Path(f"{self._stem}.{digest[:24]}.nbc")

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            stored = self._path(key).read_bytes()
            checksum, pickled = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if pickled and checksum == _checksum(pickled):
                stored_key, data = pickle.loads(pickled)
                return data if stored_key == key else None
        return None

    def save(self, key: Any, data: Any) -> None:
        pickled = dumps((key, data))
        with atomic_write(self._path(key)) as draft:
            draft.write_bytes(_checksum(pickled) + pickled)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
