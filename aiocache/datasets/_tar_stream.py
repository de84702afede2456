"""A shard's samples in order, written once for blocking and for awaiting readers."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from aiocache.datasets._tar_shard import Links, Shard, Walk
from aiocache.errors import FormatError
from aiocache.fetchers import tar
from aiocache.fetchers.tar import Members, Window
from aiocache.fetchers.tar_samples import Grouper, Naming, Sample

#: Samples, with an error in the place of a bad one. Going through them may read a local file, and
#: may raise an error that ends the shard.
Samples = Iterator[Sample | FormatError]


class SampleStream:
    """The samples between two samples' heads, by default all. Use up each batch before the next.

    After a sample has been taken, `grouper.end` is where the next one starts.
    """

    def __init__(
        self, shard: Shard, naming: Naming, views: bool, start: int = 0, stop: int | None = None
    ) -> None:
        self.grouper = Grouper(shard.target.url, shard.shown)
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

    async def next(self) -> Samples | None:
        if self.has_ended:
            return None
        try:
            if not await self._has_more():
                self.has_ended = True
                return self.grouper.flush(self._end)
        except FormatError:
            await self._shard.reject()
            raise
        return await self._samples(*self._waiting.popleft())

    async def _has_more(self) -> bool:
        if self._failure is not None:
            raise self._failure
        if self._walk is None:
            await self._shard.open()
            self._walk = Walk(self._shard, self._shard.source, *self._span)
        while not self._waiting and (found := await self._walk.next()):
            self._waiting.extend((some, found[1]) for some in _up_to_links(found[0]))
        return bool(self._waiting)

    async def _samples(self, members: Members, window: Window) -> Samples:
        is_first = self._end == self._span[0]
        self._end = members.starts[-1] + tar.padded(members.sizes[-1])
        parts, rows = self._naming.split_all(members.names, self.grouper.key)
        if not parts:
            return iter(())
        members = members if rows is None else _only(members, rows)
        if is_first:
            # Scattered members are best reported before a transform trips on half a sample.
            list(Grouper("", self._shard.shown).feed(parts, members.heads, members.heads))
        starts, sizes = members.starts, members.sizes
        if (last := await self._last_value(members, window)) is None:
            values = self._values(window, starts, sizes)
        else:
            last = memoryview(last) if self._views else last
            values = itertools.chain(self._values(window, starts[:-1], sizes[:-1]), [last])
        return self.grouper.feed(parts, values, members.heads)

    def _values(self, window: Window, starts: list[int], sizes: list[int]) -> Iterable[Any]:
        file = self._shard.file
        data: Any = window.data
        base = window.base
        if self._views:
            data, base = (memoryview(data), base) if file is None else (file.mapped(), 0)
        elif file is not None and data is file:
            return map(file.checked, starts, sizes)
        return (
            data[(at := start - base) : at + size]
            for start, size in zip(starts, sizes, strict=True)
        )

    async def _last_value(self, members: Members, window: Window) -> Any:
        """None if `_values` can give it. A failure waits until the samples before it are out."""
        shard, file = self._shard, self._shard.file
        head, start, size = members.heads[-1], members.starts[-1], members.sizes[-1]
        reach = file.size if file and (self._views or window.data is file) else window.stop
        try:
            for target in members.links.values():
                self._links = self._links or Links(shard)
                start, size = await self._links.resolve(head, members.names[-1], target)
                return await shard.anywhere.read(start, size, ahead=False)
            return None if start + size <= reach else await shard.member(head, start, size)
        except FormatError as error:
            self._failure = error
            return b""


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
        {len(rows) - 1: links[rows[-1]]} if rows[-1] in links else {},
    )
