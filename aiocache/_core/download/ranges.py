"""Ranges of objects that are not cached whole.

An object read by ranges has an *outline*: its size and version, and a token. Each range is an entry
keyed by that token, so forgetting the outline forgets them all, and no two versions share one. The
token comes from the version and the key's version word, so that processes which make an outline at
the same moment make the same one.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import struct
from collections.abc import Callable
from typing import NamedTuple

from aiocache._core import keys
from aiocache._core.download import checks
from aiocache._core.download.general import Download
from aiocache._core.keys import Target
from aiocache._core.schedule.pending import PendingDownload, Stored
from aiocache._core.services import Services
from aiocache.errors import CorruptDataError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Changed, FirstRequest, Request, Version
from aiocache.stores.blobs import placement
from aiocache.stores.log.records import Entry
from aiocache.stores.since import ANY_TIME, Since, Summary
from aiocache.stores.tiers import Tiers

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


def claim_key(target: Target, start: int, stop: int | None) -> bytes:
    return keys.derive(target.key, b"claim %d %d" % (start, -1 if stop is None else stop))


def as_outline(found: Stored | None) -> Outline | None:
    if not isinstance(found, Entry):
        return None
    token, size = _OUTLINE.unpack(found.data)
    return Outline(token, size, found)


def keep_outline(tiers: Tiers, target: Target, token: bytes, whole: Summary, version: int) -> None:
    """Describe an object that is cached whole, so that its version is known once it has gone."""
    entry = tiers.entry(keys.outline(target.key), _OUTLINE.pack(token, whole.size), whole.meta)
    tiers.store(entry._replace(checked=whole.checked), version)


def find_outline(tiers: Tiers, target: Target, since: Since) -> Outline | None:
    return as_outline(tiers.peek(keys.outline(target.key), since))


def whole_or_outline(tiers: Tiers, target: Target) -> Summary | Outline | None:
    """What tells the object's size and version with no request, if this job may rely on it."""
    if (whole := tiers.summary(target.key)) and target.since.accepts(tiers, whole):
        return whole
    return find_outline(tiers, target, target.since)


def drop_outline(tiers: Tiers, target: Target, is_stale: Callable[[Outline], bool]) -> None:
    """Unless another process has made one of the next version already."""
    if (outline := find_outline(tiers, target, ANY_TIME)) and is_stale(outline):
        tiers.forget(keys.outline(target.key))


def find_range(tiers: Tiers, target: Target, start: int, stop: int | None) -> Stored | None:
    outline = find_outline(tiers, target, target.since)
    if outline is None:
        return None
    if start >= outline.clip(start, stop)[1]:
        return tiers.entry(target.key, b"")
    return tiers.get(outline.key_of(target, start, stop), ANY_TIME)


def unconfirmed(tiers: Tiers, target: Target) -> tuple[Entry | Summary, int] | None:
    """The whole copy, or else the outline, if it will not do; and the object's size."""
    if target.since is ANY_TIME:
        return None
    if whole := tiers.summary(target.key):
        return None if target.since.accepts(tiers, whole) else (whole, whole.size)
    return _unconfirmed_outline(tiers, target)


def _unconfirmed_outline(tiers: Tiers, target: Target) -> tuple[Entry | Summary, int] | None:
    if find_outline(tiers, target, target.since):
        return None
    outline = find_outline(tiers, target, ANY_TIME)
    return None if outline is None else (outline.entry, outline.size)


async def check(
    services: Services,
    target: Target,
    find: Callable[[Tiers, Target], tuple[Entry | Summary, int] | None] = unconfirmed,
) -> None:
    """Confirm what `find` gives, or drop it. Those who ask at once share one request."""
    await checks.identify(services, target)
    tiers, key = services.tiers, keys.derive(target.key, b"check")
    if await services.claim_unless(key, lambda: find(tiers, target) is None):
        return
    try:
        if (found := await services.io(find, tiers, target)) is None:
            return
        try:
            if await checks.is_current(services, target, *found):
                return
        except NotFoundError:
            if checks.owns(target, found[0]):
                await services.io(_forget, tiers, target)
            raise
        await services.io(_forget, tiers, target)
    finally:
        services.claims.release(key)


def _forget(tiers: Tiers, target: Target) -> int:
    tiers.forget(target.key)
    return tiers.forget(keys.outline(target.key))


def _begin_outline(tiers: Tiers, target: Target, word: int, size: int, meta: bytes) -> Outline:
    token = hashlib.sha256(b"%d %d %b" % (word, size, meta)).digest()[:16]
    entry = tiers.entry(keys.outline(target.key), _OUTLINE.pack(token, size), meta)
    tiers.store(entry, word)
    return Outline(token, size, entry)


def adopt(tiers: Tiers, target: Target, label: bytes, size: int, version: Version) -> Outline:
    """The outline for a version that the source has just sent the start of. It blocks."""
    if outline := find_outline(tiers, target, ANY_TIME):
        if outline.size == size and outline.version.validator == version.validator:
            return outline
        tiers.forget(keys.outline(target.key))
    return _begin_outline(tiers, target, tiers.version(target.key), size, label + version.encode())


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
            self._version = await self._services.io(_forget, self._tiers, self._target)
            if self._services.settings.revalidate_after not in (None, math.inf):
                with contextlib.suppress(Changed):
                    return await self._fetch(start, stop)
            raise CorruptDataError(
                f"{urls.redact(self._target.url)} changed while ranges of it were being read."
                " They have been dropped from the cache: read them again."
            ) from None

    async def _fetch(self, start: int, stop: int | None) -> Stored:
        services, tiers, target = self._services, self._tiers, self._target
        await checks.identify(services, target)
        found, outline = await services.io(self._look, start, stop)
        stale = None if outline else await services.io(_unconfirmed_outline, tiers, target)
        if stale is not None:
            await check(services, target, _unconfirmed_outline)
            self._version = tiers.version(target.key)
            found, outline = await services.io(self._look, start, stop)
        expect = outline.version if outline else None
        request = Request(target.url, start, stop, expect, None, FirstRequest())
        return found or await self._download(request, outline)

    def _look(self, start: int, stop: int | None) -> tuple[Stored | None, Outline | None]:
        tiers, target = self._tiers, self._target
        return find_range(tiers, target, start, stop), find_outline(tiers, target, target.since)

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
                part.is_read_once = target.is_read_once
                download = download or Download(services, self._pending, part, self._version)
                # A place that fails is not tried again, and the last one raises.
                with contextlib.suppress(placement.NoRoom):
                    return await download.keep(body, stop - start)

    def _agree(self, outline: Outline | None, size: int, version: Version) -> Outline:
        """The outline that a reply belongs to."""
        tiers = self._tiers
        outline = outline or find_outline(tiers, self._target, ANY_TIME)
        if outline is not None:
            if outline.size != size or outline.version.differs(version):
                raise Changed
            return outline
        meta = self._services.label(self._target.url) + version.encode()
        return _begin_outline(tiers, self._target, self._version, size, meta)
