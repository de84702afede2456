"""One object from its source into the tiers, by the holder of its claim."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable

from aiocache import _trace
from aiocache._core import keys
from aiocache._core.download.digests import digest_of, is_wanted, wrong_digest
from aiocache._core.download.large import BlobDownload
from aiocache._core.keys import Target
from aiocache._core.schedule.flights import Beginning, Flight, Stored
from aiocache._core.schedule.services import Services
from aiocache._sizes import KIB, MIB
from aiocache.errors import CorruptDataError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Body, Changed, NotModified, Request, Version
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log.records import LARGEST_PACKED, Entry
from aiocache.stores.tiers import ANY_TIME, Summary

#: How often a download starts over because the object changed or its place failed.
_STARTS = 5
#: Smaller bodies are no more than a connection's own buffers, and need no share of ours.
_FREE_BUFFER = 256 * KIB
#: A body that is read as it arrives becomes a blob from this size, so other processes can follow.
_FOLLOWED_BLOB = MIB
_DOWNLOADS, _DOWNLOADED_BYTES = int(Count.downloads), int(Count.downloaded_bytes)


class Download:
    def __init__(
        self,
        services: Services,
        flight: Flight,
        target: Target,
        version: int,
        *,
        is_range: bool = False,
    ) -> None:
        self._services = services
        self._tiers = services.tiers
        self._flight = flight
        self._target = target
        self._version = version
        self._is_range = is_range
        #: Whether a cached copy must go before this one is stored.
        self._replaces = False
        self._traced_as = _trace.RANGE if is_range else _trace.WHOLE

    @functools.cached_property
    def _as_blob(self) -> BlobDownload:
        return BlobDownload(self._services, self._flight, self._target, self._is_range)

    async def whole(self, old: Summary | None, partial: Blob | None) -> Stored:
        """`old` is a cached copy that is stale or has the wrong digest."""
        services, target = self._services, self._target
        unless = Version.decode(old.meta) if old and old.checked < target.since else None
        self._replaces = old is not None
        if old or partial:
            self._traced_as = _trace.RENEWAL
        for _ in range(_STARTS):
            try:
                if partial is not None:
                    return self._counted(await self._as_blob.resume(partial))
                body = await services.open(Request(target.url, 0, None, None, unless))
                try:
                    return await self.keep(body, body.size)
                finally:
                    body.close()
            except NotModified:
                if old and (found := await services.io(self._confirmed, old)):
                    return found
            except NotFoundError:
                if self._replaces:
                    await services.io(self._forget)
                raise
            except (Changed, placement.NoRoom, Damaged, Missing):
                pass
            unless = partial = self._flight.partial = None
        raise CorruptDataError(
            f"{urls.redact(target.url)} changed each time it was downloaded. Try again when it has"
            " stopped changing."
        )

    def _confirmed(self, old: Summary) -> Stored | None:
        tiers, key = self._tiers, self._target.key
        tiers.counts[Count.not_modified] += 1
        tiers.confirm(key, old.checksum)
        found = tiers.peek(key, ANY_TIME)
        return found if found is not None and is_wanted(found, self._target) else None

    def _forget(self) -> None:
        tiers, key = self._tiers, self._target.key
        self._replaces = False
        if tiers.version(key) == self._version:
            for each in (keys.derive(key, b""), key):
                self._version = tiers.forget(each, self._version)

    async def keep(self, body: Body, size: int | None) -> Stored:
        """Read an open body of `size` bytes to its end, and store it under the target's key."""
        services, flight = self._services, self._flight
        if size is not None:
            services.note_size(size)
        if self._replaces and self._target.sha256 is None:
            await services.io(self._forget)
        limit = _FOLLOWED_BLOB if flight.followed else LARGEST_PACKED
        chunks: list[bytes] = []
        if size is None or size <= limit:
            flight.partial = Beginning(chunks, size, body.version)
            flight.advance()
            if (size or 0) <= _FREE_BUFFER and await self._gather(body.read, chunks, _FREE_BUFFER):
                return await self._keep_small(body, chunks)
            room = services.gates.host_of(self._target.url).room
            async with room.share(size or min(limit, 2 * MIB)) as share:
                if await self._gather(lambda: share.read(body), chunks, limit):
                    return await self._keep_small(body, chunks)
        if size is None:
            services.note_size(LARGEST_PACKED)
        if self._replaces:
            await services.io(self._forget)
        return self._counted(await self._as_blob.keep(body, size, _drain(chunks), self._version))

    async def _gather(
        self, read: Callable[[], Awaitable[bytes]], chunks: list[bytes], limit: int
    ) -> bool:
        """False if the body has more than `limit` bytes."""
        total = sum(map(len, chunks))
        while total <= limit:
            if not (chunk := await read()):
                return True
            chunks.append(chunk)
            total += len(chunk)
            if self._flight.followed:
                self._flight.advance()
        return False

    async def _keep_small(self, body: Body, chunks: list[bytes]) -> Entry:
        services, target, data = self._services, self._target, _drain(chunks)
        if body.size is None:
            services.note_size(len(data))
        if target.sha256 is not None:
            small = len(data) <= _FREE_BUFFER
            actual = digest_of(data) if small else await services.io(digest_of, data)
            if actual != target.sha256:
                raise wrong_digest(target, actual)
        if self._replaces:
            await services.io(self._forget)
        entry = self._tiers.entry(target.key, data, body.version.encode())
        self._count(len(data))
        if body.confirmed or target.sha256 is not None:
            await services.publisher.store(entry, self._version)
        return entry

    def _counted(self, blob: Blob) -> Blob:
        self._count(self._as_blob.received)
        return blob

    def _count(self, size: int) -> None:
        self._flight.downloaded = size
        self._tiers.counts[_DOWNLOADS] += 1
        self._tiers.counts[_DOWNLOADED_BYTES] += size
        if cache := self._tiers.trace_id:
            _trace.emit(_trace.DOWNLOAD, self._traced_as, cache, self._target.key, size)


def _drain(chunks: list[bytes]) -> bytes:
    data = b"".join(chunks)
    chunks.clear()
    return data
