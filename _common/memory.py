"""Reject an allocation that exceeds the memory limit, before the system kills the process."""

import functools
import os
import sys

from . import cgroups


def require_memory(n_bytes: int, description: str, advice: str) -> None:
    """Raise a MemoryError that names `description` and `advice` if `n_bytes` exceeds the limit."""
    if n_bytes > get_memory_limit():
        raise MemoryError(
            f"{description} would need about {_format_size(n_bytes)} of memory, and the limit is "
            f"{_format_size(get_memory_limit())}; {advice}"
        )


@functools.cache
def get_memory_limit() -> float:
    """Return the minimum of the physical memory, the cgroup limit and `ulimit -v`, in bytes."""
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total

    import resource

    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        resource.getrlimit(resource.RLIMIT_AS)[0],
        cgroups.read_memory_limit(),
    ]
    return min(limit for limit in limits if limit > 0)  # -1 means unlimited or unknown


def _format_size(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB"
