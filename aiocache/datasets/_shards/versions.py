"""Naming a shard's version, so that what is derived from the shard is never used for another."""

from __future__ import annotations

from aiocache._core.download import ranges
from aiocache._core.keys import Target
from aiocache._core.operations import Operations
from aiocache.datasets._shards.local import LocalFile
from aiocache.fetchers import urls
from aiocache.fetchers.base import Version
from aiocache.stores.log.records import Entry
from aiocache.stores.tiers import Tiers


def name_of(target: Target) -> str:
    return target.key.hex() or urls.identity(target.url)


def known_stamp(tiers: Tiers, target: Target) -> str | None:
    """The version, if the file system or the cache can tell. It blocks."""
    if not target.key:
        return LocalFile(target.url).stamp
    if (found := tiers.summary(target.key)) and found.checked >= target.since:
        return _stamp(found.size, found.meta, found.checksum)
    outline = ranges.find_outline(tiers, target, target.since)
    if outline is not None and outline.version.validator:
        return _stamp(outline.size, outline.entry.meta, 0)
    return None


async def stamp_of(operations: Operations, target: Target) -> str:
    """An unknown version costs a download."""
    if stamp := await operations.runner.blocking(known_stamp, operations.handle.attach(), target):
        return stamp
    found = await operations.load(target, to_disk=True)
    if isinstance(found, Entry):
        return _stamp(len(found.data), found.meta, found.checksum)
    return _stamp(found.size or 0, found.meta, found.entry.checksum)


def _stamp(size: int, meta: bytes, checksum: int) -> str:
    """Without a validator, it names this very copy."""
    return f"{size} {Version.decode(meta).validator or checksum}"
