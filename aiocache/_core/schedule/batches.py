"""Results fetched together for a dataset's batch, which `SyncCache.get` gives out one at a time.

They are held apart from the tiers, so a batch is fetched once however small the cache is. Large
objects are held as open files, and read in their turn.
"""

from __future__ import annotations

import itertools
from typing import Any

from aiocache._core.keys import Url
from aiocache._core.operations import Operations, cut
from aiocache._core.runners import drive
from aiocache.stores.blobs.blob import Blob
from aiocache.stores.log.records import Entry

#: Large objects that a batch keeps open, at two descriptors each. The rest are looked up again.
MOST_OPEN = 64


def hold(operations: Operations, urls: list[Url]) -> None:
    """`urls` are from `not_at_hand`. The caller must `release` them, even if this raises."""
    version = operations.handle.attach().version
    targets = [operations.target(url) for url in urls]
    versions = [version(target.key) for target in targets]
    opened = itertools.count()

    def keep(blob: Blob) -> Blob | None:
        return blob if next(opened) < MOST_OPEN or blob.log is None else None

    found = drive(operations.gather(targets, True, keep))
    operations.handle.held.update(
        zip(urls, zip(targets, versions, found, strict=True), strict=True)
    )


def release(operations: Operations, urls: list[Url]) -> None:
    for url in urls:
        operations.handle.held.pop(url, None)


def take(operations: Operations, url: Url, held: tuple[Any, int, Any]) -> bytes | None:
    """None if the object was not kept, or has been invalidated since by whichever process."""
    target, version, found = held
    if operations.handle.attach().version(target.key) != version:
        return None
    if isinstance(found, Entry):
        return found.data
    if isinstance(found, BaseException):
        release(operations, [url])  # To ask again is to try again.
        raise found
    return drive(operations.use(target, cut, found)) if isinstance(found, Blob) else found
