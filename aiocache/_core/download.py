"""One object from its source into the tiers, by the holder of its claim."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable

from aiocache._core import keys
from aiocache._core.flights import Beginning, Flight, Stored
from aiocache._core.keys import Target
from aiocache._core.lanes import PARALLEL_FROM, Filler
from aiocache._core.services import Services
from aiocache._sizes import KIB, MIB, format_size
from aiocache.errors import CacheError, CorruptDataError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Body, Changed, NotModified, Request, Version
from aiocache.stores import large
from aiocache.stores.blobs import Blob, Damaged, Missing
from aiocache.stores.log import Log
from aiocache.stores.machine import Count
from aiocache.stores.records import LARGEST_PACKED
from aiocache.stores.tiers import ANY_TIME, Summary

#: How often a download starts over because the object changed or its place failed.
_STARTS = 5
#: Smaller bodies are no more than a connection's own buffers, and need no share of ours.
_FREE_BUFFER = 256 * KIB
#: A body that is read as it arrives becomes a blob from this size, so other processes can follow.
_FOLLOWED_BLOB = MIB


class NotKept(CacheError):
    """Nobody is reading the object, and no tier has room for it."""


def digest_of(found: Stored | bytes) -> str:
    if not isinstance(found, Blob):
        return hashlib.sha256(found if isinstance(found, bytes) else found.data).hexdigest()
    digest = hashlib.sha256()
    for _, data in found.chunks():
        digest.update(data)
    return digest.hexdigest()


def is_wanted(found: Stored, target: Target) -> bool:
    """Whether a cached object has the digest that was asked for, if one was."""
    try:
        return target.sha256 is None or digest_of(found) == target.sha256
    except (Damaged, Missing):
        return False


def wrong_digest(target: Target, actual: str) -> CorruptDataError:
    return CorruptDataError(
        f"{urls.redact(target.url)} has SHA-256 {actual}, not {target.sha256}. Nothing was kept."
        " Check the digest, and the object at its source."
    )


class Download:
    def __init__(self, services: Services, flight: Flight, target: Target, version: int) -> None:
        self._services = services
        self._tiers = services.tiers
        self._flight = flight
        self._target = target
        self._version = version
        self._avoid: list[Log] = []
        self._scratch_failed = False
        self._one_lane = False

    async def whole(self, old: Summary | None, partial: Blob | None) -> Stored:
        """`old` is a cached copy that is stale or has the wrong digest."""
        for _ in range(_STARTS):
            try:
                if partial is not None:
                    return await self._resume(partial)
                return await self._from_start(old)
            except NotModified:
                assert old is not None
                if found := await self._services.io(self._confirmed, old):
                    return found
                old = None
            except NotFoundError:
                if old is not None:
                    await self._services.io(self._forget)
                raise
            except Changed:
                # Behind a load balancer, each connection may give the same bytes another ETag.
                self._one_lane = partial is None
            except (large.NoRoom, Damaged, Missing):
                pass
            partial = self._flight.partial = None
        raise CorruptDataError(
            f"{urls.redact(self._target.url)} changed each time it was downloaded. Try again when"
            " it has stopped changing."
        )

    def _confirmed(self, old: Summary) -> Stored | None:
        tiers, key = self._tiers, self._target.key
        tiers.counts[Count.not_modified] += 1
        tiers.confirm(key, old.checksum)
        found = tiers.get(key, ANY_TIME)
        return found if found is not None and is_wanted(found, self._target) else None

    def _forget(self) -> None:
        tiers, key = self._tiers, self._target.key
        if tiers.version(key) == self._version:
            tiers.forget(keys.derive(key, b""))
            self._version = tiers.forget(key)

    async def _from_start(self, old: Summary | None) -> Stored:
        target = self._target
        unless = Version.decode(old.meta) if old and old.checked < target.since else None
        body = await self._services.open(Request(target.url, unless=unless))
        with contextlib.closing(body):
            return await self.keep(body, body.size, replaces=old is not None)

    async def keep(
        self, body: Body, size: int | None, *, replaces: bool = False, is_range: bool = False
    ) -> Stored:
        """Read an open body of `size` bytes to its end, and store it under the target's key."""
        services, flight = self._services, self._flight
        if size is not None:
            services.note_size(size)
        limit = _FOLLOWED_BLOB if flight.followed else LARGEST_PACKED
        if replaces and self._target.sha256 is None:
            await services.io(self._forget)
            replaces = False
        chunks: list[bytes] = []
        if size is None or size <= limit:
            flight.partial = Beginning(chunks, size, body.version)
            flight.advance()
            if (size or 0) <= _FREE_BUFFER and await self._gather(body.read, chunks, _FREE_BUFFER):
                return await self._keep_small(body, chunks, replaces)
            room = services.gates.host_of(self._target.url).room
            async with room.share(size or min(limit, 2 * MIB)) as share:
                if await self._gather(lambda: share.read(body), chunks, limit):
                    return await self._keep_small(body, chunks, replaces)
        if replaces:
            await services.io(self._forget)
        held = b"".join(chunks)
        chunks.clear()
        return await self._keep_large(body, size, held, is_range)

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

    async def _keep_small(self, body: Body, chunks: list[bytes], replaces: bool) -> Stored:
        services, tiers, target = self._services, self._tiers, self._target
        data = b"".join(chunks)
        self._flight.partial = Beginning([data], len(data), body.version)
        chunks.clear()
        if body.size is None:
            services.note_size(len(data))
        if target.sha256 is not None:
            small = len(data) <= _FREE_BUFFER
            actual = digest_of(data) if small else await services.io(digest_of, data)
            if actual != target.sha256:
                raise wrong_digest(target, actual)
        if replaces:
            await services.io(self._forget)
        entry = tiers.entry(target.key, data, body.version.encode())
        self._count(len(data))
        if body.confirmed or target.sha256 is not None:
            await services.publisher.store(entry, self._version)
        return entry

    async def _keep_large(self, body: Body, size: int | None, held: bytes, is_range: bool) -> Blob:
        self._services.note_size(size or LARGEST_PACKED)
        blob = await self._new_blob(size, body.version)
        filler = Filler(self._services, self._flight, self._target.url, blob)
        async with self._filling(blob):
            in_parts = body.version.joinable and not (is_range or self._one_lane)
            if size is not None and size >= PARALLEL_FROM and in_parts:
                await filler.fill([(0, size)], body)
            else:
                size = await filler.pour(body, 0, None, held)
                if blob.size not in (None, size):
                    raise Changed
            await self._services.io(self._finish, blob, size, body.confirmed)
        self._count(filler.received)
        return blob

    async def _resume(self, blob: Blob) -> Blob:
        """Go on with a download that was killed, or mend the damaged blocks of a finished one."""
        if blob.size is None or not Version.decode(blob.meta).joinable:
            raise Changed
        filler = Filler(self._services, self._flight, self._target.url, blob)
        async with self._filling(blob):
            await filler.fill(await self._services.io(blob.gaps))
            await self._services.io(self._finish, blob, blob.size, True)
        self._count(filler.received)
        return blob

    @contextlib.asynccontextmanager
    async def _filling(self, blob: Blob) -> AsyncIterator[None]:
        """After a failure, the blob stays only if another download could continue it."""
        self._flight.partial = blob
        self._flight.advance()
        try:
            yield
        except BaseException as error:
            if isinstance(error, large.NoRoom):
                if blob.log is None and (self._scratch_failed or blob.most < 1 << 62):
                    raise self._nowhere(blob.size) from error
                self._scratch_failed |= blob.log is None
                self._avoid += [blob.log] if blob.log else []
            resumable = blob.size is not None and Version.decode(blob.meta).joinable
            spoilt = (Changed, large.NoRoom, CorruptDataError, NotFoundError, Damaged, Missing)
            if isinstance(error, spoilt) or not resumable:
                await self._services.io(large.drop, self._tiers, blob)
            raise

    async def _new_blob(self, size: int | None, version: Version) -> Blob:
        making = asyncio.create_task(self._services.io(self._make_blob, size, version.encode()))
        try:
            return await asyncio.shield(making)
        except asyncio.CancelledError:
            # Made after the claim had gone, it would displace the next download's blob.
            with contextlib.suppress(Exception):
                await self._services.io(large.drop, self._tiers, await making)
            raise

    def _make_blob(self, size: int | None, meta: bytes) -> Blob:
        flight, key = self._flight, self._target.key
        if blob := large.create(self._tiers, key, size, meta, self._version, self._avoid):
            return blob
        if not (flight.to_memory or flight.to_disk):
            raise NotKept(
                f"{urls.redact(self._target.url)} does not fit in the cache. Raise disk=, or free"
                " some space."
            )
        try:
            return large.scratch(
                key, size, meta, in_memory=not flight.to_disk or self._scratch_failed
            )
        except large.NoRoom:
            raise self._nowhere(size) from None

    def _nowhere(self, size: int | None) -> CacheError:
        return CacheError(
            f"{urls.redact(self._target.url)}{f' ({format_size(size)})' if size else ''} fits"
            " neither in the cache nor in memory. Raise disk=, or read it by ranges or with open()."
        )

    def _finish(self, blob: Blob, size: int, confirmed: bool) -> None:
        blob.size, target = size, self._target
        if target.sha256 is not None and (actual := digest_of(blob)) != target.sha256:
            raise wrong_digest(target, actual)
        if not confirmed and target.sha256 is None:
            large.drop(self._tiers, blob)
        large.finish(self._tiers, blob, size)

    def _count(self, size: int) -> None:
        self._flight.downloaded = size
        self._tiers.counts[Count.downloads] += 1
        self._tiers.counts[Count.downloaded_bytes] += size
