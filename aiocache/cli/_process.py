"""Liberties that the library cannot take with its host, but the command can with itself."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import resource
from collections.abc import Sequence

from aiocache._core.engine import Engine
from aiocache._sizes import MIB
from aiocache.stores.eviction import Arrival
from aiocache.stores.mover import Item

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_for_downloads() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    # Requests in flight outlive the young generations, so frequent collections find nothing.
    gc.set_threshold(50_000)
    # glibc would hand each wave of bodies back to the kernel, and fault the next in page by page.
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * MIB)
        libc.mallopt(_M_MMAP_THRESHOLD, MIB)


def write_straight_to_disk(engine: Engine) -> None:
    """Nobody here reads what is fetched. Publishing it in shared memory first would copy it twice,
    and push out what a running job is reading."""
    tiers = engine.tiers

    def store_many(items: Sequence[Item], *, quick: bool) -> int:
        return 0 if quick else len(tiers.mover.move(tiers.disk, items, Arrival.NEW))

    if tiers.disk is not None:
        engine.publisher.store_many = store_many
