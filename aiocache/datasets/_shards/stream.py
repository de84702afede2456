"""A shard's samples in order, written once for blocking and for awaiting readers."""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiocache._formats import tar
from aiocache._formats.tar import Members, Window
from aiocache._formats.tar_samples import Batch, Grouper, Naming, Pattern, Sample
from aiocache._sizes import MIB
from aiocache.datasets._shards.local import InPlace, LocalFile, Views
from aiocache.datasets._shards.shard import IN_FILE, SPARE, WIDE, Links, Shard, Walk
from aiocache.errors import FormatError

#: Going through them reads a local file, and may raise an error that ends the shard.
Batches = Iterator[Batch]
#: An extension, and the starts and sizes of its members that are still to be cut out.
_Column = tuple[str, Iterator[int], Iterator[int]]

#: Copied out at a time: so little that one batch's memory, still warm, serves the next.
_BATCH_BYTES, _BATCH_COUNT = MIB, 128

# glibc returns freed memory to the kernel, to be faulted in again for the next batch, until it has
# seen one block this large freed. Most programs free one soon, but a bare reading loop never does.
bytes(8 * MIB)


class SampleStream:
    """The samples between two samples' heads, by default all. Use up what `next` gives first."""

    def __init__(
        self, shard: Shard, naming: Naming, views: bool, start: int = 0, stop: int | None = None
    ) -> None:
        self._grouper = Grouper(shard.target.url, shard.shown)
        self._shard = shard
        self._naming = naming
        self._views = views
        self._span = start, stop
        self._walk: Walk | None = None
        self._links: Links | None = None
        self._waiting: collections.deque[tuple[Members, _Cutter]] = collections.deque()
        self._end = start
        #: True from when the last sample is about to be given.
        self.has_ended = False

    async def next(self) -> Batches | None:
        if self.has_ended:
            return None
        try:
            if not await self._has_more():
                self.has_ended = True
                return iter([self._grouper.flush(self._end)])
        except FormatError:
            await self._shard.reject()
            raise
        return await self._batches(*self._waiting.popleft())

    async def _has_more(self) -> bool:
        if self._walk is None:
            await self._shard.open()
            is_sparing = self._views or self._naming.select is not None
            wide = SPARE if is_sparing else WIDE
            self._walk = Walk(self._shard, self._shard.source, *self._span, skim_from=wide)
        while not self._waiting and (found := await self._walk.next()):
            cutter = _cutter(found[1], self._shard.file, self._views)
            self._waiting.extend((some, cutter) for some in _pieces(found[0], cutter))
        return bool(self._waiting)

    async def _batches(self, members: Members, cutter: _Cutter) -> Batches:
        is_first = self._end == self._span[0]
        self._end = members.starts[-1] + tar.padded(members.sizes[-1])
        if members.links or not _holds(cutter, members):
            return await self._apart(members, cutter)
        if pattern := self._naming.pattern(members.names):
            return self._in_bulk(cutter, members, pattern)
        if is_first:
            # Scattered members are best reported before a transform trips on half a sample.
            parts, rows = self._naming.split_all(members.names)
            heads = members.heads if rows is None else [members.heads[row] for row in rows]
            Grouper("", self._shard.shown).feed(parts, heads, heads)
        return self._one_by_one(cutter, members)

    def _in_bulk(self, cutter: _Cutter, members: Members, pattern: Pattern) -> Batches:
        grouper, (row, keys, extensions) = self._grouper, pattern
        url, width, heads = self._shard.target.url, len(extensions), members.heads
        stop = row + width * len(keys)
        yield from self._one_by_one(cutter, _between(members, 0, row))
        yield grouper.flush(heads[row])
        if not grouper.admits(pattern):
            yield from self._one_by_one(cutter, _between(members, row, None))
            return
        ends = heads[row + width : stop + 1 : width]
        opened, base, _ = cutter
        starts = [start - base for start in members.starts] if base else members.starts
        columns = [
            (name, iter(starts[at:stop:width]), iter(members.sizes[at:stop:width]))
            for at, name in enumerate(extensions, row)
        ]
        for low, high in _spans(ends):
            with opened as data:
                samples = _cut(data, url, keys[low:high], columns)
            yield Batch(samples, ends[low:high])
        yield from self._one_by_one(cutter, _between(members, stop, None))

    def _one_by_one(self, cutter: _Cutter, members: Members) -> Batches:
        opened, base, _ = cutter
        parts, rows = self._naming.split_all(members.names, self._grouper.key)
        heads, starts, sizes = (
            column if rows is None else [column[row] for row in rows] for column in members[1:4]
        )
        for low, high in _spans(heads):
            places = zip(starts[low:high], sizes[low:high], strict=True)
            with opened as data:
                values = [data[start - base : start - base + size] for start, size in places]
            yield self._grouper.feed(parts[low:high], values, heads[low:high])

    async def _apart(self, member: Members, cutter: _Cutter) -> Batches:
        """One member whose bytes are elsewhere. The sample before it does not wait for them."""
        grouper = self._grouper
        parts, _ = self._naming.split_all(member.names, grouper.key)
        if not parts:
            return iter(())
        if grouper.key not in ("", parts[0][0]):
            self._waiting.appendleft((member, cutter))
            return iter([grouper.flush(member.heads[0])])
        try:
            data = await self._fetch(member)
        except FormatError:
            await self._shard.reject()
            raise
        return iter(
            [grouper.feed(parts, [memoryview(data) if self._views else data], member.heads)]
        )

    async def _fetch(self, member: Members) -> bytes:
        [name], [head], [start], [size], links = member
        if not links:
            return await self._shard.member(head, start, size)
        self._links = self._links or Links(self._shard)
        start, size = await self._links.resolve(head, name, links[0])
        return await self._shard.anywhere.read(start, size, ahead=False)


class _Cutter(NamedTuple):
    #: Entered for each batch, it gives what to slice. That has the bytes from `base` to `reach`.
    opened: contextlib.AbstractContextManager[Any]
    base: int
    reach: int


def _cutter(window: Window, file: LocalFile | None, views: bool) -> _Cutter:
    if window is not IN_FILE:
        data = memoryview(window.data) if views else window.data
        return _Cutter(contextlib.nullcontext(data), window.base, window.base + len(data))
    assert file is not None
    return _Cutter(Views(file) if views else InPlace(file), 0, file.size)


def _cut(data: Any, url: str, keys: list[str], columns: list[_Column]) -> list[Sample]:
    """The hottest loop. A dict is made fastest in one go, and most samples have two members."""
    rest = columns
    if len(columns) < 2:
        samples: list[Sample] = [{"__key__": key, "__url__": url} for key in keys]
    else:
        (first, *one), (second, *two), *rest = columns
        samples = [
            {"__key__": key, "__url__": url, first: data[a : a + m], second: data[b : b + n]}
            for key, a, m, b, n in zip(keys, *one, *two, strict=False)
        ]
    for extension, starts, sizes in rest:
        for sample, start, size in zip(samples, starts, sizes, strict=False):
            sample[extension] = data[start : start + size]
    return samples


def _spans(offsets: list[int]) -> Iterator[tuple[int, int]]:
    low = 0
    while low < len(offsets):
        high = min(
            low + _BATCH_COUNT, bisect.bisect_left(offsets, offsets[low] + _BATCH_BYTES, low)
        )
        yield low, high
        low = high


def _holds(cutter: _Cutter, members: Members) -> bool:
    return members.starts[-1] + members.sizes[-1] <= cutter.reach


def _pieces(members: Members, cutter: _Cutter) -> Iterator[Members]:
    """Runs of members whose bytes are in the window, and each of the others alone."""
    if count := len(members.names):
        alone = [*members.links] if _holds(cutter, members) else [*members.links, count - 1]
        bounds = sorted({0, count, *alone, *(row + 1 for row in alone)})
        yield from (_between(members, *pair) for pair in itertools.pairwise(bounds))


def _between(members: Members, low: int, high: int | None) -> Members:
    """A link must be alone."""
    names, heads, starts, sizes, links = members
    if not low and high == len(names):
        return members
    link = {0: links[low]} if low in links else {}
    return Members(names[low:high], heads[low:high], starts[low:high], sizes[low:high], link)
