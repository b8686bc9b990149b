"""How much more memory this process may take."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

# For each version of Linux control groups: the folder of the memory controller, the files of the
# limit and of the use, and the prefix of the statistics that cover a group's children too.
_GROUPS_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_GROUPS_V2 = "", "memory.max", "memory.current", ""
_NO_LIMIT = 1 << 62  # version 1 writes a number near 2⁶³


def free_bytes() -> int:
    """The least that the machine, the container and the process's own limits leave."""
    import psutil

    return max(0, min(psutil.virtual_memory().available, *_left_by_limits(), *left_by_groups()))


def _left_by_limits() -> Iterator[int]:
    yield sys.maxsize
    if sys.platform != "linux":  # the only system that enforces these
        return
    import resource

    import psutil

    for kind, use in (resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms"):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - getattr(psutil.Process().memory_info(), use)


def left_by_groups(root: Path = Path("/")) -> Iterator[int]:
    """What is left in this process's control group, and in each one above it that has a limit."""
    for limit_file, use_file, prefix in _limited_groups(root):
        with suppress(OSError, ValueError):  # the limit has been lifted
            left = int(limit_file.read_bytes()) - int(use_file.read_bytes())
            statistics = use_file.with_name("memory.stat").read_text().split()
            counts = dict(zip(statistics[::2], statistics[1::2], strict=True))
            # Cached files count as used, but the system gives them up on demand.
            cached = (counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            yield left + sum(map(int, cached))


@cache
def _limited_groups(root: Path) -> list[tuple[Path, Path, str]]:
    """Looking for them takes longer than many a job, so it is done once."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, use_file, prefix = _GROUPS_V1 if controllers else _GROUPS_V2
        own = Path(path.lstrip("/"))
        # A container may see its own group at the top, whatever the path says.
        for group in own, *own.parents:
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # not visible from here, or "max"
                if int((folder / limit_file).read_bytes()) < _NO_LIMIT:
                    found.append((folder / limit_file, folder / use_file, prefix))
    return found
