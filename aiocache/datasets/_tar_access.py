"""Any sample of any indexed shard, for one process.

A shard that is local or wholly cached is read with `pread`, and each member is checked against the
index. Whatever fails that check, and every other shard, goes the slow way: by ranges through the
cache, which also mends a damaged copy.
"""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from aiocache import _fork
from aiocache._core import seam
from aiocache._core.operations import Operations
from aiocache._core.runners import drive
from aiocache._sizes import GIB, MIB
from aiocache._tasks import each_of
from aiocache.datasets._shard_manifest import Listed
from aiocache.datasets._tar_index import Layout, Member
from aiocache.datasets._tar_indexer import Indexer, outdated
from aiocache.datasets._tar_local import LocalFile
from aiocache.datasets._tar_shard import Shard
from aiocache.datasets._tar_unpacked import Unpacked
from aiocache.fetchers.tar_samples import Sample
from aiocache.fetchers.urls import redact
from aiocache.stores.blobs import Blob

#: A shard's number, and a sample's number within it.
Place = tuple[int, int]
Parts = list[tuple[int, bytes]]

_LAYOUTS_KEPT = 4096
_RANGES_AT_ONCE = 512
#: Members further apart than this are fetched by separate requests.
_GAP = MIB


class _Open(NamedTuple):
    layout: Layout
    #: From a size and an offset, like `os.pread`.
    take: Callable[[int, int], Any]
    #: A local file whose version stands in for checksums.
    unread: LocalFile | None
    #: What keeps the bytes there, and how many of them it keeps from being evicted.
    owner: object
    pinned: int


class Access:
    def __init__(self, indexer: Indexer, shards: list[Listed], views: bool) -> None:
        self.generation = _fork.generation()
        #: Ranges fetched for the batch that is being put together, or why they were not.
        self.batch: dict[Place, Parts | Exception | None] = {}
        #: Until a sample has needed the network, there is nothing to fetch ahead.
        self.has_missed = False
        self._indexer = indexer
        self._operations = seam.operations(indexer.cache)
        self._shards = shards
        self._views = views
        self._layouts: dict[int, Layout] = {}
        self._open: dict[int, _Open] = {}
        self._lock = threading.Lock()

    def read(self, number: int, position: int) -> Sample:
        if opened := self._open.get(number) or self._try_open(number, position):
            layout, take, unread, _, _ = opened
            if layout.has_repeats:
                layout.check(redact(self._shards[number].url), position)
            key, members = layout.sample(position)
            sample: Sample = {"__key__": key, "__url__": self._shards[number].url}
            extensions = layout.extensions
            for start, size, checksum, extension in members:
                sample[extensions[extension]] = data = take(size, start)
                if len(data) != size or (unread is None and xxh3(data) != checksum):
                    break
            else:
                if unread is None or unread.is_unchanged():
                    return sample
            self._open.pop(number, None)
        return self._read_slowly(number, position)

    def _read_slowly(self, number: int, position: int) -> Sample:
        shard, layout = self._shards[number], self._layout(number)
        if layout.has_repeats:
            layout.check(redact(shard.url), position)
        key, found = layout.sample(position)
        members = list(found)
        parts = self.batch.get((number, position))
        if isinstance(parts, Exception):
            raise parts
        for _ in range(2):
            parts = parts or drive(self._fetch(self._operations, number, layout, members))
            if (contents := _checked(members, parts, shard, layout)) is not None:
                sample: Sample = {"__key__": key, "__url__": shard.url}
                for member, data in zip(members, contents, strict=True):
                    sample[layout.extensions[member[3]]] = memoryview(data) if self._views else data
                return sample
            # The cached copy may be of another version than the index, and the source's be right.
            drive(self._operations.invalidate(shard.url))
            parts = None
        raise outdated(shard)

    async def _fetch(
        self, operations: Operations, number: int, layout: Layout, members: Iterable[Member]
    ) -> Parts:
        url, spans = self._shards[number].url, _spans(members)
        if not layout.is_compressed:
            return [(start, await operations.get(url, start, stop, None)) for start, stop in spans]
        with contextlib.closing(Shard(operations, operations.target(url))) as shard:
            source = Unpacked(operations, shard.target, shard.inflated)
            return [(at, await source.read(at, stop - at, ahead=False)) for at, stop in spans]

    def _layout(self, number: int) -> Layout:
        layout = self._layouts.get(number) or self._indexer.at_hand(self._shards[number])
        return self._keep(number, layout or self._indexer.run(lambda: self._find_layout(number)))

    async def _find_layout(self, number: int) -> Layout:
        if (layout := self._layouts.get(number)) is None:
            digest, layout = await self._indexer.layout(self._shards[number])
            self._shards[number] = self._shards[number]._replace(digest=digest)
        return self._keep(number, layout)

    def _keep(self, number: int, layout: Layout) -> Layout:
        with self._lock:
            self._layouts[number] = layout
            if len(self._layouts) > _LAYOUTS_KEPT:
                del self._layouts[next(iter(self._layouts))]
        return layout

    def _try_open(self, number: int, position: int) -> _Open | None:
        if self.batch.get((number, position)) is not None:
            return None
        self.has_missed = self.has_missed or not self._is_near(self._shards[number].url)
        shard, layout = self._shards[number], self._layout(number)
        target = self._operations.target(shard.url)
        if layout.is_compressed:
            with contextlib.closing(Shard(self._operations, target)) as packed:
                found: Any = drive(Unpacked(self._operations, target, packed.inflated).blob())
        elif not target.key:
            found = LocalFile(shard.url)
            if found.size != layout.size or layout.unread_version not in ("", found.stamp):
                raise outdated(shard)
        else:
            tiers = self._operations.handle.attach()
            found = tiers.view_quick(target.key, target.since) or tiers.get(
                target.key, target.since
            )
        return None if found is None else self._hold(number, self._opened(layout, found))

    def _opened(self, layout: Layout, found: Any) -> _Open:
        take: Callable[[int, int], Any]
        if isinstance(found, LocalFile):
            if self._views and found.mapping is not None:
                take = _slicer(memoryview(found.mapping), found)
            else:
                take = _converted(found.pread, memoryview) if self._views else found.pread
            return _Open(layout, take, found if layout.unread_version else None, found, 0)
        if isinstance(found, Blob):
            take = functools.partial(os.pread, found.content.fd)
            take = _converted(take, memoryview) if self._views else take
            return _Open(layout, take, None, found, found.size or 0)
        take = _slicer(found if isinstance(found, memoryview) else memoryview(found.data))
        take = take if self._views else _converted(take, bytes)
        return _Open(layout, take, None, found, layout.size)

    def _hold(self, number: int, opened: _Open) -> _Open:
        """Open shards take descriptors, and cannot be evicted, so there are only so many."""
        tiers = self._operations.handle.attach()
        log = tiers.disk or tiers.shared
        most_pinned = GIB if log is None else log.own_budget() // 2
        most = min(512, abs(resource.getrlimit(resource.RLIMIT_NOFILE)[0]) // 8)
        with self._lock:
            held = list(self._open.items())
            pinned = opened.pinned and opened.pinned + sum(each.pinned for _, each in held)
            for oldest, each in held:
                if len(self._open) < most and pinned <= most_pinned:
                    break
                self._open.pop(oldest, None)
                pinned -= each.pinned
            self._open[number] = opened
        return opened

    def elsewhere(self, places: Iterable[Place]) -> list[Place]:
        """Those that need the network."""
        near: dict[int, bool] = {}
        found = []
        for place in places:
            if (number := place[0]) not in self._open:
                if number not in near:
                    near[number] = self._is_near(self._shards[number].url)
                found += [] if near[number] else [place]
        self.has_missed |= bool(found)
        return found

    def _is_near(self, url: str) -> bool:
        target = self._operations.target(url)
        return not target.key or self._operations.handle.attach().summary(target.key) is not None

    async def fetch_all(self, places: Sequence[Place], *, keep: bool) -> dict[Place, Any]:
        """On the loop. Without `keep`, they are only left in the cache."""
        operations = self._indexer.operations

        async def fetch(place: Place) -> Parts | Exception | None:
            try:
                layout = await self._find_layout(place[0])
                if layout.is_compressed:
                    operations.hint([self._shards[place[0]].url])
                    return None
                parts = await self._fetch(operations, place[0], layout, layout.sample(place[1])[1])
            except Exception as error:
                return error
            return parts if keep else None

        return dict(zip(places, await each_of(fetch, places, _RANGES_AT_ONCE), strict=True))


def _converted(take: Callable[[int, int], Any], kind: Any) -> Callable[[int, int], Any]:
    return lambda size, start: kind(take(size, start))


def _slicer(view: memoryview, file: LocalFile | None = None) -> Callable[[int, int], Any]:
    if file is None:
        return lambda size, start: view[start : start + size]
    return lambda size, start: view[start : start + size] if file.is_unchanged() else b""


def _spans(members: Iterable[Member]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for start, size, _, _ in sorted(members):
        if size and spans and start - spans[-1][1] <= _GAP:
            spans[-1] = spans[-1][0], max(spans[-1][1], start + size)
        elif size:
            spans.append((start, start + size))
    return spans


def _checked(
    members: list[Member], parts: Parts, shard: Listed, layout: Layout
) -> list[bytes] | None:
    if layout.unread_version and LocalFile(shard.url).stamp != layout.unread_version:
        return None
    contents = []
    for start, size, checksum, _ in members:
        base, part = next((each for each in reversed(parts) if each[0] <= start), (0, b""))
        data = part[start - base : start - base + size]
        if len(data) != size or not (layout.unread_version or xxh3(data) == checksum):
            return None
        contents.append(data)
    return contents
