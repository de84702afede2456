"""Moving a downloaded object from one cache to another, under its URL.

- An object travels in chunks of at most `CHUNK_SIZE` bytes. A chunk is read through the source's
  own checksums, carries one for the transfer, and is stored under new ones.
- Its version and its age travel with it, so a copy is revalidated when and as the original is.
- The chunks of a large object all come from one stored copy, and it is sealed after the last.
  Until then it is what a killed download leaves, and a download or another copy can continue it.
- Only the tier that outlasts the job is read and filled: the shared tier is left to running jobs.

`Receiver` runs on the loop. Everything else here blocks, and runs in a thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from aiocache._core.client import Client, Target, digest_of, is_wanted, keys
from aiocache._process.files import Buffer
from aiocache.cluster._messages import Item
from aiocache.cluster._ray import GONE
from aiocache.fetchers.base import Version
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.blobs.placement import NoRoom
from aiocache.stores.log.eviction import Arrival
from aiocache.stores.log.log import Log
from aiocache.stores.log.records import LARGEST_PACKED, Entry
from aiocache.stores.since import ANY_TIME, Summary
from aiocache.stores.tiers import PUT_TRIES, Tiers

CHUNK_SIZE = LARGEST_PACKED

#: On their way to this node at a time: replies of at most `CHUNK_SIZE` bytes, and large objects.
_MAX_TRANSFERS, _MAX_LARGE = 4, 4
#: Chunks of one large object on their way at a time.
_CHUNKS_IN_FLIGHT = 3


class ObjectInfo(NamedTuple):
    """A whole object in some cache."""

    size: int
    meta: bytes
    #: Seconds since its source confirmed it. The clocks of two machines need not agree.
    age: float
    #: False once `revalidate_after` has passed.
    fresh: bool = True

    def is_same(self, other: ObjectInfo) -> bool:
        """Whether the source vouches that the two have the same bytes."""
        version = Version.decode(self.meta)
        is_alike = (self.size, version) == (other.size, Version.decode(other.meta))
        return is_alike and bool(version.validator)


class Chunk(NamedTuple):
    of: ObjectInfo
    #: Tells this stored copy of the object from any other.
    copy: int
    data: Buffer
    checksum: int

    def is_intact(self) -> bool:
        return xxh3(self.data) == self.checksum


class BadChunk(Exception):
    """A chunk is missing, damaged, or of another copy than the chunks before it."""


def stat(tiers: Tiers, targets: Sequence[Target | None]) -> list[ObjectInfo | None]:
    """What is kept of each. A copy with another digest than the one asked for is nothing."""
    listed = tiers.listed([target.key for target in targets if target and target.key])
    return [_stat_one(tiers, t) if t and t.key in listed else None for t in targets]


def _stat_one(tiers: Tiers, target: Target) -> ObjectInfo | None:
    if (found := _summary(tiers, target.key)) is None and tiers.holds_quick(target.key):
        tiers.persist(target.key)
        found = _summary(tiers, target.key)
    if found is None:
        return None
    if target.sha256 is not None:
        if (stored := _read(tiers, target.key)) is None or not is_wanted(stored, target):
            return None
    is_fresh = target.since.accepts(tiers, found)
    return ObjectInfo(found.size, found.meta, _age(found.checked), is_fresh)


def _summary(tiers: Tiers, key: bytes) -> Summary | None:
    return tiers.summary(key, disk_only=tiers.disk is not None, touch=True)


def _read(tiers: Tiers, key: bytes) -> Entry | Blob | None:
    if tiers.disk is None:
        return tiers.peek(key, ANY_TIME, partial=True)
    return tiers._read(tiers.disk, key)


def _age(checked: float) -> float:
    return max(0.0, time.time() - checked)


def read_chunk(tiers: Tiers, key: bytes, start: int) -> Chunk | None:
    """None if the object is not here whole, or proves damaged."""
    found = _read(tiers, key)
    if isinstance(found, Entry):
        entry, size, data = found, len(found.data), found.data[start : start + CHUNK_SIZE]
    elif found is not None and found.is_complete():
        try:
            entry, size, data = found.entry, found.size or 0, found.read(start, start + CHUNK_SIZE)
        except (Damaged, Missing):
            placement.note_damage(tiers, found)
            return None
    else:
        return None
    return Chunk(
        ObjectInfo(size, entry.meta, _age(entry.checked)), entry.checksum, data, xxh3(data)
    )


def store_whole(tiers: Tiers, arrived: Sequence[tuple[Target, Chunk | None]]) -> list[bool | None]:
    """For objects of one chunk: True if kept, False for want of room, None for a bad chunk."""
    entries: dict[int, Entry] = {}
    for number, (target, chunk) in enumerate(arrived):
        if chunk and len(chunk.data) == chunk.of.size and chunk.is_intact():
            entry = tiers.entry(target.key, bytes(chunk.data), chunk.of.meta)
            if is_wanted(entry, target):
                entries[number] = entry._replace(checked=entry.checked - chunk.of.age)
    listed = tiers.listed([entry.key for entry in entries.values()])
    kept = {n: e.key in listed and _has(tiers, arrived[n][0], e) for n, e in entries.items()}
    entries = {number: entry for number, entry in entries.items() if not kept[number]}
    for key in listed & {entry.key for entry in entries.values()}:
        _forget(tiers, key)
    for _ in range(PUT_TRIES):
        items = {n: (entry, tiers.version(entry.key)) for n, entry in entries.items()}
        lanes = tiers.mover.move(tiers.disk or tiers.shared, [*items.values()], Arrival.NEW)
        kept.update((n, True) for n, copy_chunks in zip(items, lanes, strict=True) if copy_chunks)
        # Keys share version words, so replacing one may have turned another away.
        entries = {n: e for n, (e, v) in items.items() if not kept[n] and tiers.version(e.key) != v}
    return [kept.get(number) for number in range(len(arrived))]


def _has(tiers: Tiers, target: Target, entry: Entry) -> bool:
    """An object that is listed twice may arrive twice. Replacing it would hide it for a moment."""
    held = _read(tiers, entry.key)
    if not isinstance(held, Entry) or (held.data, held.meta) != (entry.data, entry.meta):
        return False
    return target.since.is_met(entry.key, held.meta, held.checked)


def _forget(tiers: Tiers, key: bytes) -> None:
    """An old copy, and the ranges that were cached of it."""
    tiers.forget(keys.outline(key))
    tiers.forget(key)


def renew(tiers: Tiers, key: bytes, like: ObjectInfo) -> None:
    """The source has confirmed `like` to another cache, so it stands for a copy that is here."""
    found = _summary(tiers, key)
    if found is not None and like.is_same(ObjectInfo(found.size, found.meta, 0.0)):
        _set_age(tiers, key, found.checksum, like.age)


def _set_age(tiers: Tiers, key: bytes, checksum: int, age: float) -> None:
    tiers.confirm([(key, checksum)], time.time() - age)


class LargeCopy:
    """An object of several chunks, for the holder of its claim. Any step may raise `NoRoom`."""

    def __init__(self, tiers: Tiers, target: Target, info: ObjectInfo) -> None:
        self._tiers = tiers
        self._target = target
        self._info = info
        self._copy: int | None = None
        self._blob = self._unfinished() or self._create()
        gaps = self._blob.gaps()
        #: Where the chunks that are still needed start.
        self.starts = sorted(
            {at for a, b in gaps for at in range(a - a % CHUNK_SIZE, b, CHUNK_SIZE)}
        )

    def _unfinished(self) -> Blob | None:
        found = _read(self._tiers, self._target.key)
        if isinstance(found, Blob) and not found.is_complete() and found.size is not None:
            if self._info.is_same(ObjectInfo(found.size, found.meta, 0.0)):
                return found
        return None

    def _create(self) -> Blob:
        tiers, key, info = self._tiers, self._target.key, self._info
        if tiers.listed([key]):
            _forget(tiers, key)
        avoid: list[Log] = [tiers.shared] if tiers.disk and tiers.shared else []
        for _ in range(PUT_TRIES):
            version = tiers.version(key)
            if blob := placement.create(tiers, key, info.size, info.meta, version, avoid):
                return blob
            if tiers.version(key) == version:
                break
        raise placement.NoRoom

    def write(self, start: int, chunk: Chunk | None) -> None:
        if chunk is None or chunk.of[:2] != self._info[:2] or self._copy not in (None, chunk.copy):
            raise BadChunk
        if len(chunk.data) != min(CHUNK_SIZE, self._info.size - start) or not chunk.is_intact():
            raise BadChunk
        self._copy = chunk.copy
        placement.write(self._tiers, self._blob, start, memoryview(chunk.data))

    def finish(self) -> None:
        blob, wanted = self._blob, self._target.sha256
        with contextlib.suppress(Damaged, Missing):
            if wanted is None or digest_of(blob) == wanted:
                _set_age(self._tiers, blob.entry.key, blob.entry.checksum, self._info.age)
                return placement.finish(self._tiers, blob, self._info.size)
        self.drop()
        raise BadChunk

    def drop(self) -> None:
        placement.drop(self._tiers, self._blob)


class PullResult(NamedTuple):
    copied: int
    copied_bytes: int
    #: What the source did not give.
    absent: list[Item]
    source_is_gone: bool


class Receiver:
    """Copies objects to this node. The receiver pulls, so it alone bounds its memory however many
    nodes offer it objects at once, and a source that dies leaves nothing to clean up."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._transfers = asyncio.Semaphore(_MAX_TRANSFERS)
        self._large = asyncio.Semaphore(_MAX_LARGE)

    async def pull(
        self, source: Any, offered: dict[Item, ObjectInfo], targets: dict[Item, Target]
    ) -> PullResult:
        #: True if it was copied, False if there is no room or no need, None if it did not come.
        results: dict[Item, bool | None] = dict.fromkeys(targets)
        is_gone = False

        async def one(some: list[Item]) -> None:
            nonlocal is_gone
            first = some[0]
            try:
                if offered[first].size > CHUNK_SIZE:
                    results[first] = await self._pull_large(source, targets[first], offered[first])
                else:
                    kept = await self._pull_small(source, [targets[each] for each in some])
                    results.update(zip(some, kept, strict=True))
            except GONE:
                is_gone = True

        await asyncio.gather(*map(one, _groups({each: offered[each].size for each in targets})))
        sizes = [offered[each].size for each, kept in results.items() if kept]
        absent = [each for each, kept in results.items() if kept is None]
        return PullResult(len(sizes), sum(sizes), absent, is_gone)

    async def _pull_small(self, source: Any, targets: list[Target]) -> list[bool | None]:
        async with self._transfers:
            chunks = await source.read_chunks.remote([target.url for target in targets], 0)
            arrived = [*zip(targets, chunks, strict=True)]
            return await self._client.blocking(store_whole, self._client.tiers, arrived)

    async def _pull_large(self, source: Any, target: Target, info: ObjectInfo) -> bool | None:
        client = self._client
        async with self._large, client.claim(target.key):
            [here] = await client.blocking(stat, client.tiers, [target])
            if here and (here.fresh or here.is_same(info)):
                return False  # A job on this node has fetched it meanwhile.
            return await self._copy(source, target, info)

    async def _copy(self, source: Any, target: Target, info: ObjectInfo) -> bool | None:
        io, copy = self._client.blocking, None
        try:
            copy = await io(LargeCopy, self._client.tiers, target, info)
            await self._fill(source, target.url, copy)
            await io(copy.finish)
        except Exception as error:
            resumable = Version.decode(info.meta).validator and not isinstance(error, NoRoom)
            if copy is not None and not resumable:
                await io(copy.drop)
            if not isinstance(error, BadChunk | NoRoom):
                raise
            return None if isinstance(error, BadChunk) else False
        return True

    async def _fill(self, source: Any, url: str, copy: LargeCopy) -> None:
        starts, writing = copy.starts[::-1], asyncio.Lock()

        async def copy_chunks() -> None:
            try:
                while starts:
                    start = starts.pop()
                    async with self._transfers:
                        [chunk] = await source.read_chunks.remote([url], start)
                        async with writing:
                            await self._client.blocking(copy.write, start, chunk)
                        del chunk
            finally:
                starts.clear()

        # All must have ended before the claim goes, so none is cancelled for another's failure.
        for ending in await asyncio.gather(
            *(copy_chunks() for _ in range(_CHUNKS_IN_FLIGHT)), return_exceptions=True
        ):
            if ending is not None:
                raise ending


def _groups(sizes: dict[Item, int]) -> Iterator[list[Item]]:
    """Runs of at most `CHUNK_SIZE` bytes. A larger object is alone."""
    group: list[Item] = []
    total = 0
    for each, size in sizes.items():
        if group and total + size > CHUNK_SIZE:
            yield group
            group, total = [], 0
        group.append(each)
        total += size
    if group:
        yield group
