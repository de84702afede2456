"""Ranges of objects that are not cached whole.

An object read by ranges has an *outline*: its size and version, and a token. Each range is an entry
keyed by that token, so forgetting the outline forgets them all, and no two versions share one. The
token comes from the version and the key's version word, so that processes which make an outline at
the same moment make the same one.
"""

from __future__ import annotations

import contextlib
import hashlib
import struct
from typing import NamedTuple

from aiocache._core import keys
from aiocache._core.download.general import Download
from aiocache._core.keys import Target
from aiocache._core.schedule.pending import PendingDownload, Stored
from aiocache._core.services import Services
from aiocache.errors import CorruptDataError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Changed, FirstRequest, NotModified, Request, Version
from aiocache.stores.blobs import placement
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log.records import Entry
from aiocache.stores.tiers import ANY_TIME, Tiers

_OUTLINE = struct.Struct("<16sQ")


class Outline(NamedTuple):
    token: bytes
    size: int
    entry: Entry

    @property
    def version(self) -> Version:
        return Version.decode(self.entry.meta)

    def clip(self, start: int, stop: int | None) -> tuple[int, int]:
        return start, self.size if stop is None else min(stop, self.size)

    def key_of(self, target: Target, start: int, stop: int | None) -> bytes:
        return keys.derive(target.key, b"%b %d %d" % (self.token, *self.clip(start, stop)))


def outline_key(target: Target) -> bytes:
    return keys.derive(target.key, b"")


def claim_key(target: Target, start: int, stop: int | None) -> bytes:
    return keys.derive(target.key, b"claim %d %d" % (start, -1 if stop is None else stop))


def as_outline(found: Stored | None) -> Outline | None:
    if not isinstance(found, Entry):
        return None
    token, size = _OUTLINE.unpack(found.data)
    return Outline(token, size, found)


def find_outline(tiers: Tiers, target: Target, since: float) -> Outline | None:
    return as_outline(tiers.peek(outline_key(target), since))


def find_range(tiers: Tiers, target: Target, start: int, stop: int | None) -> Stored | None:
    outline = find_outline(tiers, target, target.since)
    if outline is None:
        return None
    if start >= outline.clip(start, stop)[1]:
        return tiers.entry(target.key, b"")
    return tiers.get(outline.key_of(target, start, stop), ANY_TIME)


class RangeDownload:
    """Raises `NoRanges` if the source will only give the whole object."""

    def __init__(self, services: Services, pending: PendingDownload, target: Target) -> None:
        self._services = services
        self._tiers = services.tiers
        self._pending = pending
        self._target = target
        self._version = self._tiers.version(target.key)

    async def fetch(self, start: int, stop: int | None) -> Stored:
        try:
            return await self._fetch(start, stop)
        except Changed:
            await self._services.io(self._forget)
            if self._target.since != ANY_TIME:
                with contextlib.suppress(Changed):
                    return await self._fetch(start, stop)
            raise CorruptDataError(
                f"{urls.redact(self._target.url)} changed while ranges of it were being read."
                " They have been dropped from the cache: read them again."
            ) from None

    async def _fetch(self, start: int, stop: int | None) -> Stored:
        services, tiers, target = self._services, self._tiers, self._target
        if found := await services.io(find_range, tiers, target, start, stop):
            return found
        outline, unless = await services.io(self._recall, start, stop)
        expect = outline.version if outline else None
        try:
            return await self._download(
                Request(target.url, start, stop, expect, unless, FirstRequest()), outline
            )
        except NotModified:
            assert outline is not None
            if found := await services.io(self._confirmed, outline, start, stop):
                return found
        return await self._download(Request(target.url, start, stop, expect), outline)

    def _recall(self, start: int, stop: int | None) -> tuple[Outline | None, Version | None]:
        """The outline if it is still of use, and its version if a 304 would renew this range."""
        if (outline := self._known()) is None:
            return None, None
        version = outline.version
        if outline.entry.checked < self._target.since and not (version.etag or version.modified):
            self._forget()
            return None, None
        is_held = self._tiers.summary(outline.key_of(self._target, start, stop))
        return outline, version if is_held else None

    def _confirmed(self, outline: Outline, start: int, stop: int | None) -> Stored | None:
        self._tiers.counts[Count.not_modified] += 1
        self._tiers.confirm(outline.entry.key, outline.entry.checksum)
        return self._tiers.get(outline.key_of(self._target, start, stop), ANY_TIME)

    async def _download(self, request: Request, outline: Outline | None) -> Stored:
        services, target = self._services, self._target
        download = None
        while True:
            with contextlib.closing(await services.open(request)) as body:
                assert body.size is not None
                if request.start >= body.size > 0:
                    # A reply without content names no version, so it cannot begin an outline.
                    if outline is not None and outline.size != body.size:
                        raise Changed
                    return self._tiers.entry(target.key, b"")
                outline = await services.io(self._agree, outline, body.size, body.version)
                start, stop = outline.clip(request.start, request.stop)
                if start >= stop:
                    return self._tiers.entry(target.key, b"")
                part = Target(target.url, outline.key_of(target, start, stop))
                download = download or Download(services, self._pending, part, self._version)
                # A place that fails is not tried again, and the last one raises.
                with contextlib.suppress(placement.NoRoom):
                    return await download.keep(body, stop - start)

    def _known(self) -> Outline | None:
        return find_outline(self._tiers, self._target, ANY_TIME)

    def _agree(self, outline: Outline | None, size: int, version: Version) -> Outline:
        """The outline that a reply belongs to."""
        tiers = self._tiers
        outline = outline or self._known()
        if outline is not None:
            if outline.size != size or outline.version.differs(version):
                raise Changed
            if outline.entry.checked < self._target.since:
                tiers.confirm(outline.entry.key, outline.entry.checksum)
            return outline
        meta = version.encode()
        token = hashlib.sha256(b"%d %d %b" % (self._version, size, meta)).digest()[:16]
        entry = tiers.entry(outline_key(self._target), _OUTLINE.pack(token, size), meta)
        tiers.store(entry, self._version)
        return Outline(token, size, entry)

    def _forget(self) -> None:
        self._tiers.forget(self._target.key)
        self._version = self._tiers.forget(outline_key(self._target))
