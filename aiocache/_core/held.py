"""Results fetched together for a dataset's batch, which `SyncCache.get` gives out one at a time.

They are held apart from the tiers, so a batch is fetched once however small the cache is. Large
objects are held as open files, and those that stay in the shared tier are left there: a whole batch
in memory at once would be fresh pages each time, whose faults cost more than the reads.
"""

from __future__ import annotations

import itertools
from typing import Any

from aiocache._core.keys import Target
from aiocache._core.operations import Operations, cut
from aiocache._core.runners import drive
from aiocache.stores.blobs.blob import Blob
from aiocache.stores.log.records import BLOB, Entry

#: Large objects that a batch keeps open, at two descriptors each. The rest are looked up again.
MOST_OPEN = 64


def hold(operations: Operations, targets: list[Target]) -> None:
    """The caller must `release` them, even if this raises."""
    version, held = operations.handle.attach().version, operations.handle.held
    versions = [version(target.key) for target in targets]
    opened = itertools.count()

    def keep(blob: Blob) -> Blob | None:
        return blob if next(opened) < MOST_OPEN or blob.log is None else None

    found = drive(operations.gather(targets, True, keep))
    for each in zip(targets, versions, found, strict=True):
        held[each[0].url] = each


def release(operations: Operations, targets: list[Target]) -> None:
    for target in targets:
        operations.handle.held.pop(target.url, None)


def take(operations: Operations, held: tuple[Target, int, Any]) -> bytes | None:
    """None if the object was not kept, or has been invalidated since by whichever process."""
    (target, version, found), tiers = held, operations.handle.attach()
    if tiers.version(target.key) != version:
        return None
    if found is None:
        found = tiers.shared and tiers.shared.get(target.key)
        return found.data if found and not found.flags & BLOB else None
    if isinstance(found, Entry):
        return found.data
    if isinstance(found, BaseException):
        release(operations, [target])  # To ask again is to try again.
        raise found
    return drive(operations.use(target, cut, found)) if isinstance(found, Blob) else found
