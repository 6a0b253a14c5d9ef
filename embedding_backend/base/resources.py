"""The processors and memory that this process may use, which in a container are not the host's."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
MEMINFO = Path("/proc/meminfo")


def cpu_limit() -> int:
    """Return how many whole cores this process may use, which is at least one."""
    limits = [len(os.sched_getaffinity(0))]
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    limits.append(int(quota) // int(period))
    return max(1, min(limits))


def memory_limit() -> int:
    """Return how many bytes of memory this process may use, page cache included."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for limit, _ in _memory_cgroups())])


def memory_available() -> int:
    """Return how many bytes can still be allocated, counting the page cache as free."""
    host = 1024 * _field(MEMINFO.read_text(), "MemAvailable:")
    return max(0, min([host, *(limit - used for limit, used in _memory_cgroups())]))


def _memory_cgroups() -> Iterator[tuple[int, int]]:
    """Yield each cgroup's memory limit, and the bytes under it that cannot be reclaimed."""
    for folder in _cgroups("memory"):
        for name, fields in (
            ("memory.max", ("anon", "shmem")),
            ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
        ):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                limit, stat = int((folder / name).read_text()), (folder / "memory.stat").read_text()
                yield limit, sum(_field(stat, field) for field in fields)


def _field(text: str, name: str) -> int:
    """Return the number that follows `name` in a kernel's statistics file, or 0."""
    words = text.split()
    return int(words[words.index(name) + 1]) if name in words else 0


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, in version 2 or version 1."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(cgroup.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield CGROUP_ROOT / controllers / folder
