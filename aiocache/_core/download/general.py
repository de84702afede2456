"""The general path of a download: any source, any size, and whatever may go wrong."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable

from aiocache import _trace
from aiocache._core import freshness, keys
from aiocache._core.download import checks
from aiocache._core.download.digests import digest_of, is_wanted, wrong_digest
from aiocache._core.download.large import BlobDownload, NotKept, given_up
from aiocache._core.keys import Target
from aiocache._core.schedule.pending import BodyStart, PendingDownload, Priority, Stored
from aiocache._core.services import Services
from aiocache._sizes import MIB
from aiocache.errors import FetchError, NotFoundError
from aiocache.fetchers.base import Body, Changed, FirstRequest, NotModified, Request
from aiocache.fetchers.http.plain import SMALL
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log.records import LARGEST_PACKED, Entry
from aiocache.stores.since import ANY_TIME, Summary
from aiocache.stores.tiers import Tiers, head_of

#: How often a download starts over because the object changed or its place failed.
_STARTS = 5
#: Seconds between a paused download's looks around, and after which it hangs up.
_PAUSE_CHECK, _LONGEST_PAUSE = 0.25, 60.0
#: A body that is read as it arrives becomes a blob from this size, so other processes can follow.
_FOLLOWED_BLOB = MIB


class _StartOver(Exception):
    """The reply was given up while it waited for room."""


class Download:
    def __init__(
        self,
        services: Services,
        pending: PendingDownload,
        target: Target,
        range_of_version: int | None = None,
    ) -> None:
        """For a range, `target` names the part, and the version is that of its object's key."""
        self._services = services
        self._tiers = services.tiers
        self._pending = pending
        self._target = target
        self._version = pending.version if range_of_version is None else range_of_version
        is_range = range_of_version is not None
        self._is_range = is_range
        #: Whether a cached copy must go before this one is stored.
        self._replaces = False
        self._traced_as = _trace.RANGE if is_range else _trace.WHOLE

    @functools.cached_property
    def _as_blob(self) -> BlobDownload:
        return BlobDownload(self._services, self._pending, self._target, self._is_range)

    async def whole(self, first: FirstRequest | None) -> Stored:
        """`first` is a request that is on its way already, under the claim."""
        while True:
            old, partial = self._target.old, None
            if first is None:
                await checks.identify(self._services, self._target)
                found, old, partial = await self._claim_and_look()
                if found is not None:
                    return found
            with contextlib.suppress(_StartOver):
                return await self._download(first or FirstRequest(), old, partial)
            first = None

    async def _claim_and_look(self) -> tuple[Stored | None, Summary | None, Blob | None]:
        tiers, target, pending = self._tiers, self._target, self._pending
        claims, key = self._services.claims, target.key
        while not pending.is_claimed:
            if claims.try_claim(key):
                pending.is_claimed, pending.is_elsewhere = True, False
            else:
                pending.is_elsewhere = True
                if pending.is_followed:
                    await self._confirm_theirs()
                pending.advance()
                await claims.wait(key)
                if target.sha256 is None and (entry := tiers.get_quick(key, target.since, False)):
                    return entry, None, None
                self._version = tiers.version(key)
        if target.ticket is not None and not tiers.claims.has_ended(key, target.ticket):
            return None, target.old, None
        if target.sha256 is None and (entry := tiers.get_quick(key, target.since, False)):
            return entry, None, None
        self._version = tiers.version(key)
        return await self._services.io(_look, tiers, target)

    async def _download(
        self, first: FirstRequest | None, old: Summary | None, partial: Blob | None
    ) -> Stored:
        """`old` is a cached copy that is stale or has the wrong digest."""
        services, target = self._services, self._target
        self._replaces = old is not None
        if old or partial:
            self._traced_as = _trace.RENEWAL
        if partial and not await self._may_resume(partial):
            partial = None
        stale = old if target.sha256 is None else None
        if stale and stale is not target.old and await self._accepts(stale):
            stale = None  # It is damaged.
        causes: list[type[Exception]] = []
        for _ in range(_STARTS):
            try:
                if partial is not None:
                    return self._counted(await self._as_blob.resume(partial))
                body = await self._open(first, stale)
                try:
                    return await self.keep(body, body.size)
                finally:
                    body.close()
            except NotModified:
                if old and (found := await services.io(self._confirmed, old)):
                    return found
            except NotFoundError:
                if self._replaces and old and checks.owns(target, old):
                    await services.io(self._forget)
                raise
            except FetchError as error:
                if not (stale and checks.may_excuse(target, stale)):
                    raise
                # Once it is known to have changed, it is worth the patience of a download.
                if self._replaces and await checks.excuse(services, target, stale, error):
                    if found := await services.io(self._tiers.peek, target.key, target.since):
                        return found
            except (Changed, placement.NoRoom, Damaged, Missing) as error:
                causes.append(type(error))
            first = stale = partial = self._pending.partial = None
        raise given_up(target.url, causes)

    async def _may_resume(self, partial: Blob) -> bool:
        """A reader is given its blocks before the source has answered for the rest."""
        entry, size = partial.entry, partial.size or 0
        is_accepted = await self._accepts(entry)
        return is_accepted or await checks.is_current(self._services, self._target, entry, size)

    async def _confirm_theirs(self) -> None:
        """A download that began before this job can be followed once its source confirms it."""
        peek = functools.partial(self._tiers.peek, self._target.key, ANY_TIME, partial=True)
        if isinstance(theirs := await self._services.io(peek), Blob) and theirs.size:
            if not await self._services.io(theirs.is_complete):
                with contextlib.suppress(FetchError):  # It is then waited for.
                    await self._may_resume(theirs)

    async def _accepts(self, found: Entry | Summary) -> bool:
        return await self._services.io(self._target.since.accepts, self._tiers, found)

    async def _open(self, first: FirstRequest | None, stale: Summary | None) -> Body:
        """Raises `NotModified` if `stale` is current."""
        services, target = self._services, self._target
        if stale is None or checks.is_doubted(target):
            return await services.open(Request(target.url, first=first, is_check=stale is not None))
        known, is_check = checks.to_ask_about(target, stale), checks.may_excuse(target, stale)
        body = await services.open(Request(target.url, 0, None, None, known, first, is_check))
        services.freshness.answered(target.url)
        if checks.is_same(body.version, body.size, known, stale.size):
            body.close()
            raise NotModified
        return body

    def _confirmed(self, old: Summary) -> Stored | None:
        tiers, target = self._tiers, self._target
        tiers.counts[Count.not_modified] += 1
        self._services.freshness.answered(target.url)
        freshness.confirm(tiers, [(target.since, old)], self._pending.asked)
        found = tiers.peek(target.key, ANY_TIME)
        return found if found is not None and head_of(found).checksum == old.checksum else None

    def _forget(self) -> None:
        tiers, key = self._tiers, self._target.key
        self._replaces = False
        if tiers.version(key) == self._version:
            for each in (keys.outline(key), key):
                self._version = tiers.forget(each, self._version)

    async def keep(self, body: Body, size: int | None) -> Stored:
        """Read an open body of `size` bytes to its end, and store it under the target's key."""
        services, pending = self._services, self._pending
        if size is not None:
            services.note_size(size)
        while size is not None and size > SMALL and not pending.has_room(size):
            await self._pause(body, lambda: pending.has_room(size))
        if self._replaces and self._target.sha256 is None and not checks.is_doubted(self._target):
            await services.io(self._forget)
        limit = _FOLLOWED_BLOB if pending.is_followed else LARGEST_PACKED
        chunks: list[bytes] = []
        if size is None or size <= limit:
            pending.partial = BodyStart(chunks, size, body.version)
            pending.advance()
            if (size or 0) <= SMALL and await self._gather(body.read, chunks, SMALL):
                return await self._keep_small(body, chunks)
            memory = services.limits.host_of(self._target.url).memory
            async with memory.share(size or min(limit, 2 * MIB)) as share:
                if await self._gather(lambda: share.read(body), chunks, limit):
                    return await self._keep_small(body, chunks)
        if size is None:
            services.note_size(LARGEST_PACKED)
        if self._replaces:
            await services.io(self._forget)
        held, as_blob = _drain(chunks), self._as_blob
        while True:
            while pending.priority is Priority.AHEAD and as_blob.is_crowded():
                await self._pause(body, lambda: not as_blob.is_crowded())
            try:
                return self._counted(await as_blob.keep(body, size, held, self._version))
            except NotKept:
                is_read = pending.to_memory or pending.to_disk
                if not (is_read or all(waiter.will_read for waiter in pending.waiters)):
                    raise
            await self._pause(body, functools.partial(self._may_have_room, pending.progress))

    def _may_have_room(self, seen: int) -> bool:
        """Whether the reader has moved on in its window, or wants this object now."""
        pending = self._pending
        return pending.progress != seen or pending.to_memory or pending.to_disk

    async def _pause(self, body: Body, may_go_on: Callable[[], bool]) -> None:
        """Leave the body at its origin, and the claim to whoever needs the object sooner. The
        connection is kept, unless another request may need its turn."""
        services, pending, key = self._services, self._pending, self._target.key
        queue, is_open, give_up = pending.queue, True, time.monotonic() + _LONGEST_PAUSE
        services.claims.release(key)
        pending.is_claimed, pending.partial = False, None
        self._count_as_paused(1)
        try:
            while not may_go_on():
                await pending.news(pending.progress, _PAUSE_CHECK)
                is_needed = services.turn_is_needed or (
                    queue.host and services.limits.is_wanted(queue.host)
                )
                if is_open and not may_go_on() and (is_needed or time.monotonic() > give_up):
                    is_open = False
                    body.close()
        finally:
            self._count_as_paused(-1)
        if not is_open or self._tiers.claims.is_claimed(key):
            raise _StartOver
        await services.claims.claim(key)
        pending.is_claimed = True
        if (await services.io(_look, self._tiers, self._target))[0] is not None:
            raise _StartOver

    def _count_as_paused(self, change: int) -> None:
        self._services.paused += change
        self._pending.queue.paused += change
        self._pending.queue.running -= change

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
            if self._pending.is_followed:
                self._pending.advance()
        return False

    async def _keep_small(self, body: Body, chunks: list[bytes]) -> Entry:
        services, target, data = self._services, self._target, _drain(chunks)
        if body.size is None:
            services.note_size(len(data))
        if target.sha256 is not None:
            small = len(data) <= SMALL
            actual = digest_of(data) if small else await services.io(digest_of, data)
            if actual != target.sha256:
                raise wrong_digest(target, actual)
        if self._replaces:
            await services.io(self._forget)
        meta = services.label(target.url) + body.version.encode()
        entry = self._tiers.entry(target.key, data, meta, self._pending.asked)
        self._count(len(data))
        if (body.confirmed or target.sha256 is not None) and not await self._put_on_disk(entry):
            await services.publisher.store(entry, self._version)
        return entry

    async def _put_on_disk(self, entry: Entry) -> bool:
        if not self._target.is_read_once or self._tiers.disk is None:
            return False
        lanes = await self._services.io(self._tiers.store_on_disk, [(entry, self._version)])
        return None not in lanes

    def _counted(self, blob: Blob) -> Blob:
        self._count(self._as_blob.received)
        return blob

    def _count(self, size: int) -> None:
        self._pending.downloaded = size
        self._services.count_download(self._target.key, self._traced_as, size)


def _look(tiers: Tiers, target: Target) -> tuple[Stored | None, Summary | None, Blob | None]:
    """The object if it will do; else an old copy's summary, or a blob to continue."""
    found = tiers.peek(target.key, target.since)
    if found is not None and is_wanted(found, target):
        return found, None, None
    if old := tiers.summary(target.key):
        return None, old, None
    found = tiers.peek(target.key, ANY_TIME, partial=True)
    return None, None, found if isinstance(found, Blob) and not found.is_complete() else None


def _drain(chunks: list[bytes]) -> bytes:
    data = b"".join(chunks)
    chunks.clear()
    return data
