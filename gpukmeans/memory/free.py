"""How much more of the host's memory this process may take, and the error if that is too little."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from gpukmeans.utils.cgroups import cgroup_folders

# A job of up to this size does not ask what is free, since asking can take longer than the job.
# The size is a judgement of what any machine can spare, and was not tuned.
SMALL_JOB_BYTES = 1 << 26

# For each version of Linux control groups (cgroups): the files that hold the limit and the usage,
# and the prefix of the statistics that include a cgroup's children.
_CGROUP_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
_NO_LIMIT = 1 << 62  # for "no limit", version 1 writes a number near 2⁶³


def free_bytes() -> int:
    """The least that the machine, the container and the process's own limits leave."""
    import psutil

    return max(0, min([psutil.virtual_memory().available, *_left_by_rlimits(), *left_by_cgroups()]))


def require_free(needed: int, advice: str = "") -> None:
    """Refuse an array that the host cannot hold. The system might grant it, and kill us later."""
    if needed > SMALL_JOB_BYTES and needed > (available := free_bytes()):
        raise memory_error(needed, available, "the free memory of cpu", advice)


def memory_error(needed: int, limit: int, limit_name: str, advice: str) -> MemoryError:
    text = f"this job needs at least {format_bytes(needed)}, "
    text += f"but {limit_name} is {format_bytes(limit)}"
    return MemoryError(f"{text}; {advice}" if advice else text)


def format_bytes(count: int) -> str:
    for unit, name in (10**12, "TB"), (10**9, "GB"), (10**6, "MB"):
        if count >= unit:
            return f"{count:,} bytes ({count / unit:.3g} {name})"
    return f"{count:,} bytes"


def _left_by_rlimits() -> Iterator[int]:
    if sys.platform != "linux":  # the only system that enforces these
        return
    import resource

    import psutil

    for kind, use in (resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms"):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - getattr(psutil.Process().memory_info(), use)


def left_by_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """What is left in this process's cgroup, and in each one above it that has a limit."""
    for limit_file, usage_file, prefix in _limited_cgroups(root):
        with suppress(OSError, ValueError):  # the limit has been lifted
            left = int(limit_file.read_bytes()) - int(usage_file.read_bytes())
            statistics = usage_file.with_name("memory.stat").read_text().split()
            counts = dict(zip(statistics[::2], statistics[1::2], strict=True))
            # Cached files count as used, but the system gives them up on demand.
            cached = (counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            yield left + sum(map(int, cached))


@cache
def _limited_cgroups(root: Path) -> list[tuple[Path, Path, str]]:
    """The limit file, usage file and statistics prefix of each cgroup that has a limit.

    The search takes longer than a small job, so it is done once.
    """
    found = []
    for folder, version in cgroup_folders("memory", root):
        limit_file, usage_file, prefix = _CGROUP_FILES[version]
        with suppress(OSError, ValueError):  # not visible from here, or "max"
            if int((folder / limit_file).read_bytes()) < _NO_LIMIT:
                found.append((folder / limit_file, folder / usage_file, prefix))
    return found
