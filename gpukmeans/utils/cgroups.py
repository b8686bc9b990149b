"""Find this process's Linux control groups (cgroups), whose files hold a container's limits."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """The folder and the version, 1 or 2, of this process's cgroup and of each one above it.

    The limits of all of them apply. A folder may be missing, since a container may see its own
    cgroup at the top, whatever its path says. Other systems have no folders.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, version = (controller, 1) if controllers else ("", 2)
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:
            yield root / "sys/fs/cgroup" / mount / group, version
