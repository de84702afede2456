"""The methods of a cache, each written once for the awaited and the blocking handle."""

from __future__ import annotations

import contextlib
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from aiocache._core import keys, removal
from aiocache._core.download import ranges
from aiocache._core.handle import Handle
from aiocache._core.keys import Target
from aiocache._core.runners import Runner
from aiocache._core.schedule import lookup
from aiocache._core.schedule.engine import Engine
from aiocache._core.schedule.pending import Priority, Stored
from aiocache._core.schedule.scheduler import MOST_WAITING
from aiocache._process import views
from aiocache.errors import CacheError, CacheWarning, CorruptDataError
from aiocache.fetchers import local, urls
from aiocache.fetchers.base import NoRanges, Request
from aiocache.fetchers.urls import Url, as_text, each_url
from aiocache.stores import inventory
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import Blob, Damaged, Missing, size_of
from aiocache.stores.blobs.leases import Lease
from aiocache.stores.log.records import Entry
from aiocache.stores.tiers import Tiers

T = TypeVar("T")

#: How often damage in the cache is mended within one call before the disk is blamed.
MENDS = 4
#: Hints of up to this many URLs are checked in the caller, so a warm cache never starts a loop.
_CHECKED_HINTS = 512


def unmendable(target: Target) -> CorruptDataError:
    return CorruptDataError(
        f"The cached copy of {urls.redact(target.url)} was damaged each time it was stored. Check"
        " the disk, or use another directory."
    )


class Operations:
    def __init__(
        self, handle: Handle, runner: Runner, priority: Priority = Priority.DEMAND
    ) -> None:
        self._priority = priority
        self.handle = handle
        self.runner = runner
        self.target = handle.keys.target

    async def load(self, target: Target, *, to_disk: bool = False) -> Stored:
        found = await self.runner.blocking(lookup.read, self.handle.attach(), target)
        return found or await self.runner.on_loop(
            lambda e: e.fetch(target, self._priority, to_disk)
        )

    async def use(
        self,
        target: Target,
        how: Callable[[Any], T],
        found: Stored | None = None,
        *,
        to_disk: bool = False,
    ) -> T:
        """`how(blob or bytes)`, which blocks. Damage that it meets is mended, and it runs again."""
        for _ in range(MENDS):
            found = found or await self.load(target, to_disk=to_disk)
            if isinstance(found, Entry):
                return await self.runner.blocking(how, found.data) if to_disk else how(found.data)
            try:
                return await self.runner.blocking(how, found)
            except (Damaged, Missing):
                await self.runner.blocking(placement.note_damage, self.handle.attach(), found)
                found = target.ticket = None
        raise unmendable(target)

    async def get(self, url: Url, start: int, stop: int | None, sha256: str | None) -> bytes:
        target = self.target(url, sha256)
        start, stop = operator.index(start), None if stop is None else operator.index(stop)
        if start < 0 or (stop is not None and stop < 0):
            start, stop, _ = slice(start, stop).indices(await self.size(url))
        if stop is not None and stop <= start:
            await self.size(url)  # A missing object is still an error.
            return b""
        return await self.part(target, start, stop)

    async def part(self, target: Target, start: int, stop: int | None) -> bytes:
        if target.sha256 is None and (start or stop is not None):
            if not target.key:
                return await self.runner.blocking(local.read, target.url, start, stop)
            with contextlib.suppress(NoRanges):
                return await self._get_range(target, start, stop)
        return await self.use(target, lambda content: cut(content, start, stop))

    async def _get_range(self, target: Target, start: int, stop: int | None) -> bytes:
        tiers = self.handle.attach()
        if (view := tiers.view_quick(target.key, target.since, in_place=True)) is not None:
            return bytes(view[start:stop])
        for _ in range(MENDS):
            data = await self.runner.blocking(_cached_range, tiers, target, start, stop)
            if data is None and await self.check(target):
                data = await self.runner.blocking(_cached_range, tiers, target, start, stop)
            if data is not None:
                return data
            found = await self.runner.on_loop(
                lambda engine: engine.fetch_range(target, start, stop, self._priority)
            )
            if isinstance(found, Entry):
                return found.data
            try:
                return await self.runner.blocking(cut, found, 0, None)
            except (Damaged, Missing):
                await self.runner.blocking(placement.note_damage, tiers, found)
        raise unmendable(target)

    async def check(self, target: Target) -> bool:
        """Have the source confirm, with no download, what is cached of the object but will not do.
        If it has changed, that is dropped. Returns whether there was any."""
        if not await self.runner.blocking(ranges.unconfirmed, self.handle.attach(), target):
            return False
        await self.runner.on_loop(lambda engine: ranges.check(engine.services, target))
        return True

    async def refetch(self, url: Url) -> bool:
        """Download again a cached object whose reader has found it bad, unless the machine has done
        so in this job. Returns whether the bytes may be others now."""
        try:
            target, tiers = self.target(url), self.handle.attach()
        except CacheError:
            return False
        if not target.key or self.handle.settings.offline:
            return False
        if (old := await self.runner.blocking(tiers.summary, target.key)) is None:
            return False
        return await self.runner.on_loop(lambda engine: engine.refetch(target, old))

    async def view(self, url: Url) -> memoryview:
        target, tiers = self.target(url), self.handle.attach()
        if not target.key:
            return await self.use(target, views.adopted)
        return await self.use(target, lambda content: placement.view(tiers, content))

    async def get_many(self, given: Iterable[Url], return_exceptions: bool) -> list[Any]:
        tiers, handle_keys = self.handle.attach(), self.handle.keys
        results: list[Any] = []
        slow: list[int] = []
        for url in each_url(given):
            try:
                key, since = handle_keys.of_url(url), handle_keys.since(url)
                if key and (entry := tiers.get_quick(key, since)):
                    results.append(entry.data)
                    continue
                slow.append(len(results))
                results.append(Target(as_text(url), key, since))
            except Exception as error:
                if not return_exceptions:
                    raise
                results.append(error)
        if slow:
            targets = [results[position] for position in slow]
            for position, result in zip(
                slow, await self._get_slow(targets, return_exceptions), strict=True
            ):
                results[position] = result
        return results

    async def gather(
        self,
        targets: list[Target],
        return_exceptions: bool,
        keep: Callable[[Blob], Blob | None] | None = None,
    ) -> list[Any]:
        """For each target an entry, bytes, a blob that is yet to be read, or an error.

        Blobs are read as they are found, unless `keep` is there to say what stands for each. Then
        None also stands for an entry that has come to the shared tier.
        """

        async def unpack(blob: Blob) -> Blob | None:
            return keep(blob) if keep else blob

        found = await self.runner.blocking(
            _look_up_all, self.handle.attach(), targets, return_exceptions, keep
        )
        missed = [position for position, each in enumerate(found) if type(each) is Target]
        if missed:
            misses = [found[position] for position in missed]
            fetched = await self.runner.on_loop(
                lambda engine: engine.fetch_many(
                    misses, until_error=not return_exceptions, unpack=unpack if keep else None
                )
            )
            for position, result in zip(missed, fetched, strict=True):
                found[position] = result
        return found

    async def _get_slow(self, targets: list[Target], return_exceptions: bool) -> list[Any]:
        found = await self.gather(targets, return_exceptions)
        for position, each in enumerate(found):
            try:
                if isinstance(each, BaseException):
                    raise each
                if isinstance(each, Entry):
                    found[position] = each.data
                elif not isinstance(each, bytes):
                    found[position] = await self.use(targets[position], cut, each)
            except Exception as error:
                if not return_exceptions:
                    raise
                found[position] = error
        return found

    def hint(self, given: Iterable[Url]) -> None:
        hinted = list(itertools.islice(each_url(given), MOST_WAITING))
        tiers = self.handle.attach()
        if len(hinted) <= _CHECKED_HINTS:
            hinted = [target.url for target in lookup.unfound(tiers, self.handle.keys, hinted)]
        if hinted:
            self.runner.post(lambda engine: engine.hint(hinted))

    async def lease(self, url: Url) -> Lease | str:
        target, tiers = self.target(url), self.handle.attach()
        if not target.key:
            await self.runner.blocking(local.size, target.url)
            return urls.local_path(target.url)
        name = urls.named_part(target.url)
        return await self.use(target, lambda content: Lease(tiers, content, name), to_disk=True)

    async def contains(self, url: Url) -> bool:
        target = self.target(url)
        if not target.key:
            return False
        return await self.runner.blocking(self.handle.attach().summary, target.key) is not None

    async def size(self, url: Url) -> int:
        target, tiers = self.target(url), self.handle.attach()
        size = await self.runner.blocking(_known_size, tiers, target)
        if size is None and await self.check(target):
            size = await self.runner.blocking(_known_size, tiers, target)
        if size is not None:
            return size
        try:
            await self.runner.on_loop(lambda engine: engine.fetch_range(target, 0, 1))
            size = await self.runner.blocking(_known_size, tiers, target)
            if size is None:
                size = await self.runner.on_loop(lambda engine: _ask_size(engine, target))
        except NoRanges as whole:
            size = whole.size
        if size is not None:
            return size
        return size_of(await self.load(target, to_disk=True))

    async def invalidate(self, url: Url) -> None:
        if not removal.stands_for_many(text := as_text(url)):
            return await self.forget(text)
        chosen = removal.Selection(self.handle.keys, [text])
        removed = await self.runner.blocking(inventory.remove, self.handle.attach(), chosen)
        if removed.unnamed:
            warnings.warn(removal.about_unnamed(removed.unnamed), CacheWarning, stacklevel=1)
        return None

    async def forget(self, url: Url) -> None:
        target, tiers = self.target(url), self.handle.attach()
        if target.key:
            for key in (keys.outline(target.key), target.key):
                await self.runner.blocking(tiers.forget, key)
        else:  # A local archive is then looked at again.
            await self.runner.blocking(tiers.forget, self.handle.keys.of_archive(target.url))


def cut(content: Blob | bytes, start: int = 0, stop: int | None = None) -> bytes:
    if isinstance(content, Blob):
        assert content.size is not None
        return content.read(start, content.size if stop is None else stop)
    return content[start:stop]


def _look_up_all(
    tiers: Tiers,
    targets: list[Target],
    return_exceptions: bool,
    keep: Callable[[Blob], object] | None,
) -> list[Any]:
    results: list[Any] = []
    listed = {target.key: target.since for target, _ in lookup.locate(tiers, targets)}
    promoted = tiers.promote(listed, is_read=True) if keep and len(listed) > 1 else ()
    unpack = keep or lookup.read_now
    for target in targets:
        if target.key in promoted:
            results.append(None)
            continue
        try:
            found = lookup.read(tiers, target)
            results.append(unpack(found) if isinstance(found, Blob) else found or target)
        except Exception as error:
            if not return_exceptions:
                raise
            results.append(error)
    return results


def _cached_range(tiers: Tiers, target: Target, start: int, stop: int | None) -> bytes | None:
    """From the whole object or a part of it, else from the range's own entry."""
    whole = tiers.get(target.key, target.since, partial=True)
    if isinstance(whole, Entry):
        return whole.data[start:stop]
    if whole is not None and whole.size is not None:
        try:
            return cut(whole, start, stop)
        except Damaged:
            placement.note_damage(tiers, whole)
            raise NoRanges from None  # Reading it as a whole mends just the damaged blocks.
        except Missing:
            if whole.is_complete():
                raise NoRanges from None
    part = ranges.find_range(tiers, target, start, stop)
    if isinstance(part, Blob):
        try:
            return cut(part)
        except (Damaged, Missing):
            placement.note_damage(tiers, part)
            return None
    return None if part is None else part.data


def _known_size(tiers: Tiers, target: Target) -> int | None:
    if not target.key:
        return local.size(target.url)
    if (found := tiers.summary(target.key)) and target.since.accepts(tiers, found):
        return found.size
    outline = ranges.find_outline(tiers, target, target.since)
    return None if outline is None else outline.size


async def _ask_size(engine: Engine, target: Target) -> int | None:
    """For a cache that has no tier in which to keep an outline."""
    body = await engine.services.open(Request(target.url, 0, 1))
    body.close()
    return body.size
