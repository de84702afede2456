"""For a process that does nothing but prefetch: the command, or a cluster's agent on a node.

The library cannot take these liberties with its host.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import resource

from aiocache._sizes import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_for_downloads(reused: int = MIB) -> None:
    """Blocks of memory smaller than `reused` are kept for the next body."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    # Requests in flight outlive the young generations, so frequent collections find nothing.
    gc.set_threshold(50_000)
    # glibc would hand each wave of bodies back to the kernel, and fault the next in page by page.
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * MIB)
        libc.mallopt(_M_MMAP_THRESHOLD, reused)
