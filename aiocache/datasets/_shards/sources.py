"""Where a shard's bytes come from: a local file, the cache, range requests, or a decompressor."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiocache._core.client import MENDS, Client, Reader, Target, keys, ranges, unmendable
from aiocache._formats.compression import Decompressor
from aiocache._formats.tar import Chunk
from aiocache._process import fork
from aiocache._sizes import MIB
from aiocache.datasets._shards.local import LocalFile
from aiocache.errors import CacheError, FormatError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Version
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import BLOCK, GROWTH, Blob, Damaged, Missing
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log.log import Log
from aiocache.stores.log.records import LARGEST_PACKED, Entry
from aiocache.stores.since import ANY_TIME
from aiocache.stores.tiers import Tiers

T = TypeVar("T")

#: Read from the cache at a time. Each chunk costs about 100 microseconds besides its bytes.
CHUNK = 4 * MIB
#: Fed to a decompressor at a time. It copies what is left over at the end of each of its streams.
_FEED_SIZE = MIB // 4
_NOTHING = Chunk(b"", 0, 0)


class ShardBytes:
    """It holds on to its latest chunk, so a reader that moves forward gets each byte once."""

    def __init__(self) -> None:
        self._held = _NOTHING

    async def _next_chunk(self, offset: int, count: int) -> Chunk:
        """Some bytes that include `offset`, about `count` of them, or none at the end."""
        raise NotImplementedError

    def may_reach(self, stop: int) -> bool:
        return True

    @property
    def owns_chunks(self) -> bool:
        """False if a chunk may be the very object that the cache keeps in memory."""
        return True

    @property
    def stamp(self) -> str | None:
        """`known_stamp` of the very copy that is being read."""
        return None

    def is_complete(self) -> bool:
        """Whether all its bytes are on this machine. It blocks."""
        return False

    def drop_chunk(self) -> None:
        self._held = _NOTHING

    async def chunk(self, offset: int, count: int = 0) -> Chunk:
        """It ends at or before `offset` only if the source does."""
        if not self._held.base <= offset < self._held.stop:
            self._held = _NOTHING
            self._held = await self._next_chunk(offset, count or CHUNK)
        return self._held

    async def read(self, offset: int, count: int, *, ahead: bool = True) -> bytes:
        """Fewer than `count` bytes only at the end."""
        pieces, end = [], offset + count
        while offset < end:
            data, base, stop = await self.chunk(offset, 0 if ahead else end - offset)
            if stop <= offset:
                break
            assert isinstance(data, bytes)
            pieces.append(memoryview(data)[offset - base : min(stop, end) - base])
            offset = stop
        return b"".join(pieces)

    async def size(self) -> int:
        raise NotImplementedError

    async def finish(self) -> None:
        """Wait for a download to end, so that it is not lost."""

    def close(self) -> None:
        self._held = _NOTHING


class LocalBytes(ShardBytes):
    def __init__(self, client: Client, file: LocalFile) -> None:
        super().__init__()
        self.file = file
        self.known_size = file.size
        self._blocking = client.blocking

    def may_reach(self, stop: int) -> bool:
        return stop <= self.file.size

    @property
    def stamp(self) -> str:
        return self.file.version

    def is_complete(self) -> bool:
        return True

    async def size(self) -> int:
        return self.file.size

    async def _next_chunk(self, offset: int, count: int) -> Chunk:
        data = await self.read(offset, count)
        return Chunk(data, offset, offset + len(data))

    async def read(self, offset: int, count: int, *, ahead: bool = True) -> bytes:
        stop = max(offset, min(offset + count, self.file.size))
        return await self._blocking(self.file.read, offset, stop)


class CachedBytes(ShardBytes):
    """An object in the cache or on its way there, checked block by block."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader
        self._generation = fork.generation()

    @property
    def known_size(self) -> int | None:
        return self._reader.known_size

    @property
    def owns_chunks(self) -> bool:
        return (self.known_size or 0) > LARGEST_PACKED

    @property
    def stamp(self) -> str | None:
        if isinstance(content := self._reader.content, Entry | Blob):
            return None if self.known_size is None else _stamp_of(content)
        if content is None or content.size is None or not content.version.validator:
            return None
        return _stamp(content.size, content.version.encode(), 0)

    def is_complete(self) -> bool:
        content = self._reader.content
        return content.is_complete() if isinstance(content, Blob) else isinstance(content, Entry)

    def may_reach(self, stop: int) -> bool:
        size = self.known_size
        return size is None or stop <= size

    async def _next_chunk(self, offset: int, count: int) -> Chunk:
        start, stop = offset // BLOCK * BLOCK, -(-(offset + count) // BLOCK) * BLOCK
        data = await self._reader.read(start, stop - start)
        if data and start + len(data) <= offset:  # The download has yet to reach it.
            start, data = offset, await self._reader.read(offset, stop - offset)
        return Chunk(data, start, start + len(data))

    async def size(self) -> int:
        return await self._reader.size()

    async def finish(self) -> None:
        if size := await self.size():
            await self._reader.read(size - 1, 1)

    def close(self) -> None:
        super().close()
        if self._generation == fork.generation():  # Else the download is the parent's.
            self._reader.close()


class RangeBytes(ShardBytes):
    """A shard of which only some parts are wanted. `held` maps offsets to parts fetched before."""

    def __init__(self, client: Client, url: str, held: dict[int, Any]) -> None:
        super().__init__()
        self._client = client
        self._url = url
        self._parts = held

    @property
    def owns_chunks(self) -> bool:
        return False

    async def _next_chunk(self, offset: int, count: int) -> Chunk:
        data = self._parts.pop(offset, None)
        if not isinstance(data, bytes):
            data = await self._client.get(self._url, offset, offset + count, None)
        return Chunk(data, offset, offset + len(data))


class DecompressedBytes(ShardBytes):
    """What a compressed shard unpacks to. It can only go forward."""

    def __init__(self, client: Client, packed: ShardBytes, decompressor: Decompressor) -> None:
        super().__init__()
        self._blocking = client.blocking
        self._packed = packed
        self._decompressor = decompressor

    def may_reach(self, stop: int) -> bool:
        self._decompressor.expect(stop)
        return True

    async def _next_chunk(self, offset: int, count: int) -> Chunk:
        decompressor = self._decompressor
        assert offset >= decompressor.taken
        while True:
            if piece := await self._blocking(decompressor.take):
                if decompressor.taken > offset:
                    return Chunk(piece, decompressor.taken - len(piece), decompressor.taken)
                continue
            data, base, stop = await self._packed.chunk(decompressor.fed)
            if stop <= decompressor.fed:
                decompressor.finish()
                return _NOTHING
            decompressor.feed(
                data[decompressor.fed - base : min(stop, decompressor.fed + _FEED_SIZE) - base]
            )


async def open_source(client: Client, target: Target) -> LocalBytes | CachedBytes:
    if not target.key:
        return LocalBytes(client, await client.blocking(LocalFile, target.url))
    with contextlib.ExitStack() as undo:
        reader = client.open(target)
        undo.callback(reader.close)
        await reader.open()
        undo.pop_all()
    return CachedBytes(reader)


class SecondTry:
    """A cached copy that proves bad is downloaded again before it counts as bad, once in a job."""

    def __init__(self, client: Client, target: Target, copy: int | None) -> None:
        self._client, self._target, self._copy = client, target, copy

    @classmethod
    async def of(cls, client: Client, target: Target) -> SecondTry:
        """Call it before the first try, which may be a download itself."""
        return cls(client, target, await _cached_copy(client, target))

    async def is_worth_it(self) -> bool:
        """The first try has failed. True, once, if the cache has another copy now."""
        before, self._copy = self._copy, None
        if before is None:
            return False
        await self._client.refetch(self._target.url)  # Another process may have done it already.
        return await _cached_copy(self._client, self._target) != before


async def _cached_copy(client: Client, target: Target) -> int | None:
    found = await client.blocking(client.tiers.summary, target.key) if target.key else None
    return None if found is None else found.checksum


async def parsed(client: Client, target: Target, parse: Callable[[], Awaitable[T]]) -> T:
    """What `parse` makes of the object, with a `SecondTry`."""
    second = await SecondTry.of(client, target)
    try:
        return await parse()
    except FormatError:
        if not await second.is_worth_it():
            raise
    return await parse()


async def drop_bad(client: Client, url: str) -> None:
    """Unless it could not be downloaded again."""
    if not client.settings.offline:
        await client.forget(url)


class UnpackedCopy(ShardBytes):
    """A compressed shard at any offset: it is unpacked into the cache, once per machine.

    `decompress` gives the unpacked bytes from their start. `expected` is about how many.
    """

    def __init__(
        self,
        client: Client,
        target: Target,
        decompress: Callable[[], Awaitable[ShardBytes]],
        expected: int = GROWTH,
    ) -> None:
        super().__init__()
        self._client = client
        self._blocking = client.blocking
        self._tiers = client.tiers
        self._target = target
        self._decompress = decompress
        self._expected = expected
        self._blob: Blob | None = None

    async def _next_chunk(self, offset: int, count: int) -> Chunk:
        for _ in range(MENDS):
            blob = await self.blob()
            try:
                data = await self._blocking(blob.read, offset, offset + count)
                return Chunk(data, offset, offset + len(data))
            except (Damaged, Missing):
                self._tiers.counts[Count.damaged] += 1
                await self._blocking(placement.drop, self._tiers, blob)
                self._blob = None
        raise unmendable(self._target)

    async def blob(self) -> Blob:
        if self._blob is None:
            stamp = await stamp_of(self._client, self._target)
            key = keys.of_value(f"\0tar unpacked {name_of(self._target)} {stamp}")
            self._blob = await self._find(key) or await self._make_once(key)
        return self._blob

    async def _find(self, key: bytes) -> Blob | None:
        found = await self._blocking(self._tiers.get, key, ANY_TIME)
        return found if isinstance(found, Blob) else None

    async def _make_once(self, key: bytes) -> Blob:
        async with self._client.claim(key):
            return await self._find(key) or await self._make(key)

    async def _make(self, key: bytes) -> Blob:
        tiers, blocking = self._tiers, self._blocking
        avoid, label = list[Log](), self._client.keys.label(self._target.url)
        while True:
            blob = await blocking(
                placement.create, tiers, key, None, label, tiers.version(key), avoid, self._expected
            )
            blob = blob or await blocking(
                lambda: placement.scratch(key, None, b"", in_memory=False)
            )
            try:
                await self._fill(blob)
                return blob
            except BaseException as error:
                await blocking(placement.drop, tiers, blob)
                if not isinstance(error, placement.NoRoom):
                    raise
                if blob.log is None:
                    raise CacheError(
                        f"There is no room to unpack {urls.redact(self._target.url)}. Raise disk=,"
                        " or store the shard uncompressed."
                    ) from error
                avoid.append(blob.log)

    async def _fill(self, blob: Blob) -> None:
        source, size, count = await self._decompress(), 0, CHUNK
        while count == CHUNK:
            if count := len(data := await source.read(size, CHUNK)):
                await self._blocking(placement.write, self._tiers, blob, size, data)
                size += count
        await self._blocking(placement.finish, self._tiers, blob, size)

    def close(self) -> None:
        super().close()
        self._blob = None


def name_of(target: Target) -> str:
    return target.key.hex() or urls.identity(target.url)


def known_stamp(tiers: Tiers, target: Target) -> str | None:
    """Names the shard's version, so that what is derived from it is never used for another. None
    if neither the file system nor the cache can tell. It blocks."""
    if not target.key:
        return LocalFile(target.url).version
    if (found := tiers.summary(target.key)) and target.since.accepts(tiers, found):
        return _stamp(found.size, found.meta, found.checksum)
    outline = ranges.find_outline(tiers, target, target.since)
    if outline is not None and outline.version.validator:
        return _stamp(outline.size, outline.entry.meta, 0)
    return None


async def stamp_of(client: Client, target: Target) -> str:
    """An unknown version costs a download."""
    if stamp := await client.blocking(known_stamp, client.tiers, target):
        return stamp
    return _stamp_of(await client.load(target, to_disk=True))


def _stamp_of(found: Entry | Blob) -> str:
    if isinstance(found, Entry):
        return _stamp(len(found.data), found.meta, found.checksum)
    return _stamp(found.size or 0, found.meta, found.entry.checksum)


def _stamp(size: int, meta: bytes, checksum: int) -> str:
    """Without a validator, it names this very copy."""
    return f"{size} {Version.decode(meta).validator or checksum}"
