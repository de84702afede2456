"""A large body into a blob: where it goes, and what a failure leaves."""

from __future__ import annotations

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator
from typing import Any

from aiocache._core.download.digests import digest_of, wrong_digest
from aiocache._core.download.parts import BlobFiller
from aiocache._core.keys import Target
from aiocache._core.schedule.pending import PendingDownload
from aiocache._core.services import Services
from aiocache._sizes import format_size
from aiocache.errors import CacheError, CorruptDataError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import PARALLEL_FROM, Body, Changed, Request, Version
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.log.log import Log

_SPOILT = (Changed, placement.NoRoom, CorruptDataError, NotFoundError, Damaged, Missing)


class NotKept(CacheError):
    """Nobody is reading the object, and no tier has room for it."""


class BlobDownload:
    """After `Changed` or `NoRoom` it can be used again, and then avoids what failed."""

    def __init__(
        self, services: Services, pending: PendingDownload, target: Target, is_range: bool
    ) -> None:
        self._services = services
        self._tiers = services.tiers
        self._pending = pending
        self._target = target
        self._is_range = is_range
        self._in_parts = not is_range
        self._avoid: list[Log] = []
        self._scratch_failed = False
        self.received = 0

    async def keep(self, body: Body, size: int | None, held: bytes, version: int) -> Blob:
        """`held` has been read from `body` already. `version` is the key's in the tiers."""
        services, url = self._services, self._target.url
        large = services.limits.large
        self._unpin_at_end()
        with contextlib.ExitStack() as stack:
            waits = self.is_crowded()
            if waits:  # Its connection may be what the others need in order to finish.
                body.close()
                held = b""
                while self.is_crowded():
                    await large.wait()
            stack.enter_context(large.take(services.limits.host_of(url)))
            if waits:
                body = stack.enter_context(contextlib.closing(await services.open(Request(url))))
                size = body.size
            return await self._fill(await self._new_blob(size, body.version, version), body, held)

    def _unpin_at_end(self) -> None:
        assert self._pending.task is not None
        self._pending.task.add_done_callback(_unpin)

    def is_crowded(self) -> bool:
        pending, limits, url = self._pending, self._services.limits, self._target.url
        if self._is_range or pending.is_followed or not urls.is_remote(url):
            return False
        background = not (pending.to_memory or pending.to_disk)
        return not limits.large.is_free(limits.host_of(url), background=background)

    async def _fill(self, blob: Blob, body: Body, held: bytes) -> Blob:
        size = blob.size
        async with self._filling(blob) as filler:
            if size and size >= PARALLEL_FROM and body.version.joinable and self._in_parts:
                # Behind a load balancer, each connection may give the same bytes another ETag.
                self._in_parts = False
                await filler.fill([(0, size)], body)
            else:
                size = await filler.write_body(body, 0, None, held)
                if blob.size not in (None, size):
                    raise Changed
            await self._services.io(self._finish, blob, size, body.confirmed)
        return blob

    async def resume(self, blob: Blob) -> Blob:
        """Go on with a download that was killed, or mend the damaged blocks of a finished one."""
        if blob.size is None or not Version.decode(blob.meta).joinable:
            raise Changed
        self._unpin_at_end()
        async with self._filling(blob) as filler:
            await filler.fill(await self._services.io(blob.gaps))
            await self._services.io(self._finish, blob, blob.size, True)
        return blob

    @contextlib.asynccontextmanager
    async def _filling(self, blob: Blob) -> AsyncIterator[BlobFiller]:
        """After a failure, the blob stays only if another download could continue it."""
        filler = BlobFiller(self._services, self._pending, self._target.url, blob)
        self._pending.partial = blob
        self._pending.advance()
        try:
            yield filler
        except BaseException as error:
            if isinstance(error, placement.NoRoom):
                if blob.log is None and (self._scratch_failed or blob.most < 1 << 62):
                    raise self._nowhere(blob.size) from error
                self._scratch_failed |= blob.log is None
                self._avoid += [blob.log] if blob.log else []
            resumable = blob.size is not None and Version.decode(blob.meta).joinable
            if isinstance(error, _SPOILT) or self._is_range or not resumable:
                await self._services.io(placement.drop, self._tiers, blob)
            raise
        self.received = filler.received

    async def _new_blob(self, size: int | None, source: Version, version: int) -> Blob:
        io = self._services.io
        meta = self._services.label(self._target.url) + source.encode()
        making = asyncio.create_task(io(self._make_blob, size, meta, version))
        try:
            return await asyncio.shield(making)
        except asyncio.CancelledError:
            # Made after the claim had gone, it would displace the next download's blob.
            with contextlib.suppress(Exception):
                await io(placement.drop, self._tiers, await making)
            raise

    def _make_blob(self, size: int | None, meta: bytes, version: int) -> Blob:
        pending, key = self._pending, self._target.key
        if blob := placement.create(self._tiers, key, size, meta, version, self._avoid):
            return blob
        if not (pending.to_memory or pending.to_disk):
            raise NotKept(
                f"{urls.redact(self._target.url)} does not fit in the cache. Raise disk=, or free"
                " some space."
            )
        try:
            in_memory = not pending.to_disk or self._scratch_failed
            return placement.scratch(key, size, meta, in_memory=in_memory)
        except placement.NoRoom:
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
            placement.drop(self._tiers, blob)
        placement.finish(self._tiers, blob, size)


def given_up(url: str, causes: list[type[Exception]]) -> CacheError:
    """The error for a download that has started over for each of `causes`, and will not again."""
    shown = urls.redact(url)
    if Damaged in causes or Missing in causes:
        return CorruptDataError(
            f"The cache's file for {shown} was damaged while it was being written. Check the disk,"
            " or use another directory."
        )
    if placement.NoRoom in causes:
        return CacheError(
            f"The cache ran out of room while {shown} was being downloaded. Free some space, or"
            " raise disk=."
        )
    return CorruptDataError(
        f"{shown} changed each time it was downloaded. Try again when it has stopped changing."
    )


def _unpin(task: asyncio.Task[Any]) -> None:
    """The frames of a failure would keep its blob open, and so in the cache, until collected."""
    try:
        error = task.exception()
    except asyncio.CancelledError as cancelled:
        error = cancelled
    if error is None:
        return
    # A waiter may have raised it already, and clearing a frame of theirs would end their task.
    own, root = error.__traceback__, getattr(task.get_coro(), "cr_code", None)
    while own is not None and own.tb_frame.f_code is not root:
        own = own.tb_next
    traceback.clear_frames(own)
    while (error := error.__context__) is not None:
        traceback.clear_frames(error.__traceback__)
