"""What the jobs (datasets, video and the like) may ask of a cache beyond its public methods.

They come here in place of reaching into a cache's attributes, so that those can change.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from aiocache._core import keys, values
from aiocache._core.base import CacheBase
from aiocache._core.download import ranges
from aiocache._core.keys import Target
from aiocache._core.operations import Operations
from aiocache._core.runners import LoopRunner, ThreadRunner, drive, for_caller
from aiocache._process.tasks import clean_up
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.tiers import Tiers


class HeldVersion(NamedTuple):
    size: int
    #: Differs between versions of one object, and between its whole copy and its ranges.
    mark: str


def operations(cache: CacheBase) -> Operations:
    return cache._operations


def operations_under(runner: type[LoopRunner | ThreadRunner], cache: CacheBase) -> Operations:
    """For a caller that blocks or awaits as `runner` does, whichever kind of cache it was given."""
    return Operations(cache._handle, for_caller(runner, cache._handle))


def loop_operations(cache: CacheBase) -> Operations:
    """For work on the cache's loop. No user waits for its steps, so a trace leaves them out."""
    return Operations(cache._handle, LoopRunner(cache._handle))


def tiers(cache: CacheBase) -> Tiers:
    return cache._handle.attach()


def attach(cache: CacheBase, *, quiet: bool = True) -> None:
    """Join the tiers now, so that they outlast this process's workers."""
    cache._handle.attach(quiet=quiet)


async def close(cache: CacheBase) -> None:
    """Close a cache, of either kind, that has worked on the caller's own loop."""
    await cache._handle.stop_engine()
    await clean_up(cache._handle.close)


def is_closed(cache: CacheBase) -> bool:
    return cache._handle.closed


def is_offline(cache: CacheBase) -> bool:
    return cache._handle.settings.offline


def count_bad_sample(cache: CacheBase) -> None:
    cache._handle.attach().counts[Count.bad_samples] += 1


def mean_download(cache: CacheBase) -> float | None:
    """Bytes per download by this process, or None before its first."""
    counts = cache._handle.attach().counts
    downloads = counts[Count.downloads]
    return counts[Count.downloaded_bytes] / downloads if downloads else None


def holding_room(cache: CacheBase) -> int:
    """Bytes that this process may fetch ahead and be sure to find still cached."""
    return cache._handle.attach().holding_room()


def reserve_window(cache: CacheBase, partitions: range, size: int) -> bool:
    """Have the tiers keep `size` bytes of recent downloads for each of a shuffle's partitions.
    False if none can."""
    return cache._handle.attach().reserve_window(partitions, size)


def held_version(cache: CacheBase, target: Target, since: float) -> HeldVersion | None:
    """The version that the cache would serve without asking the source."""
    held = tiers(cache)
    if whole := held.summary(target.key):
        return HeldVersion(whole.size, f"{whole.checksum:x}") if whole.checked >= since else None
    outline = ranges.find_outline(held, target, since)
    return None if outline is None else HeldVersion(outline.size, outline.token.hex())


@contextlib.contextmanager
def claimed(cache: CacheBase, name: str) -> Iterator[None]:
    """Be the only one on the machine in this block. A killed or stopped holder loses its claim.

    It blocks, so `cache` must be a `SyncCache`.
    """
    runner, claim = cache._operations.runner, values.Claim(keys.of_value(name))
    try:
        drive(runner.on_loop(claim.win))
        yield
    finally:
        runner.post(claim.give_up)
