"""For a process that does nothing but prefetch: the command, or a cluster's agent on a node.

The library cannot take these liberties with its host.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import resource
from typing import NamedTuple

from aiocache._core.schedule.engine import Engine
from aiocache._sizes import MIB, format_size
from aiocache.errors import CacheError
from aiocache.stores import upkeep
from aiocache.stores.log.log import Log
from aiocache.stores.tiers import Tiers

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Room(NamedTuple):
    """The tier that has to hold the set, and what transfer queues leave of its budget."""

    tier: str
    budget: int
    queued: int = 0

    def describe(self) -> str:
        beside = f" beside {format_size(self.queued)} of transfer queues" if self.queued else ""
        return format_size(self.budget) + beside


def _room_in(tier: str, log: Log) -> Room:
    return Room(tier, own := log.own_budget(), log.budget() - own)


def room_to_keep(tiers: Tiers) -> Room:
    """Raises if nothing that is fetched would outlast this process."""
    folder = tiers.session.folder
    unwritable = folder.problem is not None and tiers.disk is not None
    if unwritable and not upkeep.stats(tiers).disk.entries:
        raise CacheError(f"Nothing can be kept in {folder.directory}. Name another directory.")
    if tiers.disk is not None:
        return _room_in("disk", tiers.disk)
    if tiers.shared is None or tiers.machine.members() == 1:
        raise CacheError(
            "The disk tier is off and no running job holds the shared tier, so nothing would"
            " outlast this prefetch. Give disk= a size, in a directory of your own."
        )
    return _room_in("shared", tiers.shared)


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


def write_straight_to_disk(engine: Engine) -> None:
    engine.services.publisher.straight_to_disk = True
