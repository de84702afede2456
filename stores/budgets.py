"""Default sizes of the tiers, from what this machine or container really has."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

from aiocache._sizes import MIB
from aiocache.stores.log import policy
from aiocache.stores.log.media import SHM_FOLDER


@functools.cache
def usable_memory(root: Path = Path("/")) -> int:
    """Physical memory, or the tightest cgroup limit above this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            base = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int((base / folder.relative_to("/") / name).read_text()))
    return min(limits)


def free_space(path: str) -> int:
    """If someone has just deleted `path`, the room where it was."""
    try:
        status = os.statvfs(path)
    except FileNotFoundError:
        return 0 if path == (above := os.path.dirname(path)) else free_space(above)
    except OSError:
        return 0
    return status.f_bavail * status.f_frsize


def shared_memory_size() -> int:
    """All of /dev/shm. A mount without a limit reports none."""
    try:
        status = os.statvfs(SHM_FOLDER)
    except OSError:
        return 0
    return status.f_blocks * status.f_frsize or usable_memory()


def default_memory() -> int:
    """Per process, so small: it need only hold what a worker has fetched ahead."""
    return min(128 * MIB, usable_memory() // 64)


def default_shared(used: int = 0) -> int:
    """A DataLoader passes its batches through /dev/shm too, so most of it stays free."""
    return min((free_space(SHM_FOLDER) + used) // 3, usable_memory() // 4)


def default_disk(folder: str, used: int) -> int:
    """Half of what the cache could have, and never so little that opening it would evict."""
    return max((free_space(folder) + used) // 2, used + policy.segment_size(used))
