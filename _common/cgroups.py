"""The memory and CPU limits that Linux control groups (version 1 or 2) set for this process."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MOUNT_DIRECTORY = Path("/sys/fs/cgroup")
MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def read_memory_limit() -> float:
    """Return the lowest memory limit of this process's cgroups in bytes, or infinity."""
    limits = [math.inf]
    for directory in _find_cgroup_directories("memory"):
        limits += _read_integers(directory / "memory.max")
        limits += _read_integers(directory / "memory.limit_in_bytes")
    return min(limits)


def read_cpu_limit() -> float:
    """Return the lowest CPU quota of this process's cgroups, in CPUs rounded up, or infinity."""
    limits = [math.inf]
    for directory in _find_cgroup_directories("cpu"):
        match _read_integers(directory / "cpu.max") or [
            *_read_integers(directory / "cpu.cfs_quota_us"),
            *_read_integers(directory / "cpu.cfs_period_us"),
        ]:
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of its ancestors, whose limits also apply.

    A directory may not exist: a container may have its own cgroup mounted as the root.
    """
    lines = []
    with contextlib.suppress(OSError):
        lines = MEMBERSHIP_FILE.read_text("utf-8", "surrogateescape").splitlines()
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # Version 2 has one hierarchy and lists no controllers. Version 1 mounts per controller.
            root = MOUNT_DIRECTORY / controller if controllers else MOUNT_DIRECTORY
            cgroup = PurePosixPath(name.lstrip("/"))
            yield from (root / path for path in (cgroup, *cgroup.parents))


def _read_integers(path: Path) -> list[int]:
    """Return the integers in a limit file, or none if it is missing or unlimited ("max" or -1)."""
    try:
        values = [int(field) for field in path.read_text().split()]
    except OSError, ValueError:
        return []
    return values if all(value > 0 for value in values) else []
