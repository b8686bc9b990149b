"""The digest of the source that kernels are compiled from. Both disk caches are keyed by it."""

import zlib
from pathlib import Path

_BACKENDS = Path(__file__).parents[1]


def source_digest(*ignored: str) -> str:
    """Eight hex digits for all files under `backends/`, apart from the `ignored` subfolders.

    A kernel inlines code and constants from other files, so its own file's date is not enough.
    """
    checksum = 0
    for file in sorted(_BACKENDS.rglob("*.py")):
        if file.relative_to(_BACKENDS).parts[0] not in ignored:
            checksum = zlib.crc32(file.read_bytes(), checksum)
    return f"{checksum:08x}"
