"""A shard's samples in order, written once for blocking and for awaiting readers."""

from __future__ import annotations

import bisect
import collections
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aiocache._sizes import KIB
from aiocache.datasets._tar_shard import Links, Shard, Walk
from aiocache.datasets._tar_sources import LocalFile
from aiocache.errors import FormatError
from aiocache.fetchers import tar
from aiocache.fetchers.tar import Members, Window
from aiocache.fetchers.tar_samples import Batch, Grouper, Naming, Parts, Pattern

#: Going through them reads a local file, and may raise an error that ends the shard.
Batches = Iterator[Batch]

#: Bytes copied out at a time: few enough that one batch's memory, still warm, serves the next.
_BATCH = 256 * KIB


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
        self._waiting: collections.deque[tuple[Members, Window]] = collections.deque()
        self._failure: FormatError | None = None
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
        if self._failure is not None:
            raise self._failure
        if self._walk is None:
            await self._shard.open()
            self._walk = Walk(self._shard, self._shard.source, *self._span)
        while not self._waiting and (found := await self._walk.next()):
            self._waiting.extend((some, found[1]) for some in _up_to_links(found[0]))
        return bool(self._waiting)

    async def _batches(self, members: Members, window: Window) -> Batches:
        is_first = self._end == self._span[0]
        self._end = members.starts[-1] + tar.padded(members.sizes[-1])
        pattern = self._naming.pattern(members.names)
        last = len(members.names)
        if pattern is None:
            rest = self._named(members, self._grouper.key)
        else:
            width = len(pattern.extensions)
            rest = self._named(_only(members, range(pattern.row + width * len(pattern.keys), last)))
        if is_first and pattern is None:
            # Scattered members are best reported before a transform trips on half a sample.
            Grouper("", self._shard.shown).feed(rest[0], rest[1].heads, rest[1].heads)
        apart = await self._last_value(rest[1], window) if rest[0] else None
        data: Any = memoryview(window.data) if self._views else window.data
        cutter = _Cutter(data, window.base, self._shard.file)
        batches = self._one_by_one(cutter, *rest, apart)
        if pattern is None:
            return batches
        return itertools.chain(self._in_bulk(cutter, members, pattern), batches)

    def _named(self, members: Members, before: str = "") -> tuple[list[Parts], Members]:
        parts, rows = self._naming.split_all(members.names, before)
        return parts, members if rows is None else _only(members, rows)

    def _in_bulk(self, cutter: _Cutter, members: Members, pattern: Pattern) -> Batches:
        grouper, (row, keys, extensions) = self._grouper, pattern
        url, width, heads = self._shard.target.url, len(extensions), members.heads
        stop = row + width * len(keys)
        yield from self._one_by_one(cutter, *self._named(_only(members, range(row)), grouper.key))
        yield grouper.flush(heads[row])
        if not grouper.admits(pattern):
            yield from self._one_by_one(cutter, *self._named(_only(members, range(row, stop))))
            return
        ends = heads[row + width : stop + 1 : width]
        data, base, file = cutter
        starts = [start - base for start in members.starts] if base else members.starts
        stops = list(map(operator.add, starts, members.sizes))
        (first, leading), *others = [
            (name, zip(starts[at:stop:width], stops[at:stop:width], strict=True))
            for at, name in enumerate(extensions, row)
        ]
        for low, high in _spans(ends):
            if file:
                file.check()
            samples = [
                {"__key__": key, "__url__": url, first: data[start:end]}
                for key, (start, end) in zip(keys[low:high], leading, strict=False)
            ]
            for extension, places in others:
                for sample, (start, end) in zip(samples, places, strict=False):
                    sample[extension] = data[start:end]
            yield Batch(samples, ends[low:high])

    def _one_by_one(
        self, cutter: _Cutter, parts: list[Parts], members: Members, apart: bytes | None = None
    ) -> Batches:
        """`apart` is the last member's value, if the window does not hold it."""
        data, base, file = cutter
        _, heads, starts, sizes, _ = members
        for low, high in _spans(heads):
            if file:
                file.check()
            places = zip(starts[low:high], sizes[low:high], strict=True)
            values = [data[start - base : start - base + size] for start, size in places]
            if apart is not None and high == len(heads):
                values[-1] = memoryview(apart) if self._views else apart
            yield self._grouper.feed(parts[low:high], values, heads[low:high])

    async def _last_value(self, members: Members, window: Window) -> bytes | None:
        """None if the window holds it. A failure waits until the samples before it are out."""
        shard = self._shard
        head, start, size = members.heads[-1], members.starts[-1], members.sizes[-1]
        try:
            for target in members.links.values():
                self._links = self._links or Links(shard)
                start, size = await self._links.resolve(head, members.names[-1], target)
                return await shard.anywhere.read(start, size, ahead=False)
            if start + size <= window.base + len(window.data):
                return None
            return await shard.member(head, start, size)
        except FormatError as error:
            self._failure = error
            return b""


class _Cutter(NamedTuple):
    data: Any
    base: int
    #: To be checked before `data`, which may be mapped from it, is touched.
    file: LocalFile | None


def _spans(offsets: list[int]) -> Iterator[tuple[int, int]]:
    low = 0
    while low < len(offsets):
        high = bisect.bisect_left(offsets, offsets[low] + _BATCH, low)
        yield low, high
        low = high


def _up_to_links(members: Members) -> Iterator[Members]:
    """Runs that end at a link. Links take no room, so a window's could stand for gigabytes."""
    if members.links:
        bounds = sorted({0, len(members.names), *(row + 1 for row in members.links)})
        yield from (_only(members, range(*pair)) for pair in itertools.pairwise(bounds))
    elif members.names:
        yield members


def _only(members: Members, rows: Sequence[int]) -> Members:
    """Only the last of `rows` may be a link."""
    names, heads, starts, sizes, links = members
    return Members(
        [names[row] for row in rows],
        [heads[row] for row in rows],
        [starts[row] for row in rows],
        [sizes[row] for row in rows],
        {len(rows) - 1: links[rows[-1]]} if rows and rows[-1] in links else {},
    )
