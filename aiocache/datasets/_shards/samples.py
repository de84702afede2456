"""`iter_samples` and `aiter_samples`: the samples of some shards in order, written once for
blocking and for awaiting readers.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from aiocache._cache import Cache
from aiocache._core.client import CacheBase, Client, drive
from aiocache._formats import tar
from aiocache._formats.tar import Chunk, Members
from aiocache._formats.tar_samples import Grouper, NamingRules, Pattern, Sample, SampleRun
from aiocache._process.views import adopted, copied
from aiocache._sizes import MIB
from aiocache._sync import SyncCache
from aiocache.datasets._frameworks.ranks import worker_count
from aiocache.datasets._on_error import ErrorPolicy, OnError, Skipping
from aiocache.datasets._remote import default_cache
from aiocache.datasets._shards.ahead import MOST_AHEAD, Ahead
from aiocache.datasets._shards.local import FileViews, LeasedMapping
from aiocache.datasets._shards.shard import (
    IN_FILE,
    SKIM_ALWAYS,
    SKIM_IF_UNREAD,
    LinkResolver,
    MemberScanner,
    Shard,
)
from aiocache.datasets._shards.specs import ShardList, Shards
from aiocache.errors import FormatError
from aiocache.stores.blobs import placement

#: Going through them reads a local file, and may raise an error that ends the shard.
SampleRuns = Iterator[SampleRun]
#: An extension, and the starts and sizes of its members that are still to be cut out.
_Column = tuple[str, Iterator[int], Iterator[int]]

#: Copied out at a time: so little that one run's memory, still warm, serves the next. glibc would
#: hand a longer run back to the kernel, unless the process has freed some large block before.
_RUN_BYTES, _RUN_COUNT = MIB // 2, 128


def iter_samples(
    urls: Shards,
    *,
    cache: SyncCache | None = None,
    last_dot: bool = False,
    select: Callable[[str], object] | None = None,
    rename: Callable[[str], str] | None = None,
    views: bool = False,
    on_error: OnError = "raise",
) -> Generator[Sample, None, None]:
    """The samples of WebDataset shards in order, each a dict of extension to bytes with `__key__`
    and `__url__`. They come while their shard downloads, and the next shards download meanwhile.

    Args:
        urls: A shard spec such as "https://host/train-{0000..0146}.tar", a list of them, or the
            URL of a manifest.
        cache: By default, the default cache with `policy="epoch"`.
        last_dot: Split a name into key and extension at its last dot, not its first.
        select: Whether to keep the member of this name. It sees the name that `rename` gave.
        rename: Gives a member another name before it is split.
        views: Give read-only `memoryview`s in place of copies.
        on_error: "raise", "skip" a bad sample or the rest of a bad shard, or a function of the
            exception that returns True to skip and False to stop.
    """
    naming, policy = NamingRules(last_dot, select, rename), ErrorPolicy(on_error, "skip")
    cache = default_cache() if cache is None else _checked(cache)
    client = Client.of(cache, blocks=True)
    return _iterate(_ShardSequence(client, urls, naming, views, Skipping(policy, cache)))


def _iterate(shards: _ShardSequence) -> Generator[Sample, None, None]:
    with contextlib.closing(shards):
        while (runs := drive(shards.next())) is not None:
            while (run := shards.take(runs)) is not None:
                yield from shards.good_samples(run)


async def aiter_samples(
    urls: Shards,
    *,
    cache: Cache | None = None,
    last_dot: bool = False,
    select: Callable[[str], object] | None = None,
    rename: Callable[[str], str] | None = None,
    views: bool = False,
    on_error: OnError = "raise",
) -> AsyncGenerator[Sample, None]:
    """`iter_samples` for asyncio. Reading, unpacking and parsing stay off the event loop."""
    naming, policy = NamingRules(last_dot, select, rename), ErrorPolicy(on_error, "skip")
    async with contextlib.AsyncExitStack() as stack:
        cache = await stack.enter_async_context(Cache(policy="epoch")) if cache is None else cache
        client = Client.of(_checked(cache), blocks=False)
        shards = _ShardSequence(client, urls, naming, views, Skipping(policy, cache))
        stack.callback(shards.close)
        while (runs := await shards.next()) is not None:
            while some := await client.blocking(shards.take_several, runs):
                for sample in itertools.chain.from_iterable(map(shards.good_samples, some)):
                    yield sample


def _checked(cache: Any) -> Any:
    if not isinstance(cache, CacheBase):
        raise TypeError(f"cache must be a Cache or a SyncCache, not {type(cache).__name__}.")
    return cache


class ShardPrefetcher:
    """Downloads a stream's next shards, as far as that evicts none that this epoch has yet to read.
    `streams` is how many such readers share the cache."""

    def __init__(self, client: Client, streams: int) -> None:
        self._client = client
        self._streams = streams
        self._ahead = Ahead(client)
        self._consumed = self._depth = 0

    async def opened(self, shard: Shard, coming: Iterable[str]) -> None:
        client, key, most = self._client, shard.target.key, None
        if key and shard.size:
            tiers = client.tiers
            most = await client.blocking(
                placement.begin_stream, tiers, key, shard.size, self._streams, self._consumed
            )
        self._consumed += 1
        # Those that have been asked for stay wanted, however little room is left.
        self._depth = MOST_AHEAD if most is None else min(MOST_AHEAD, max(most, self._depth - 1))
        await self._ahead.want(itertools.islice(coming, self._depth), shard.size)

    def close(self) -> None:
        self._ahead.close()


class _ShardSequence:
    """The runs of samples of one shard after another, with `on_error` applied."""

    def __init__(
        self,
        client: Client,
        urls: Shards,
        naming: NamingRules,
        views: bool,
        skipping: Skipping,
    ) -> None:
        self._client = client
        self._shards = ShardList(client, urls)
        self._naming = naming
        self._views = views
        self._skipping = skipping
        self._ahead = ShardPrefetcher(client, worker_count() or 1)
        self._coming: collections.deque[str] = collections.deque()
        self._shard: Shard | None = None
        self._stream: SampleStream | None = None
        self._failure: Exception | None = None
        self._good = 0
        self._stopped = False

    async def next(self) -> SampleRuns | None:
        if self._failure is not None and not self._stopped:
            failure, self._failure = self._failure, None
            self._fail(failure)
        while not self._stopped:
            if self._stream is None:
                while len(self._coming) <= MOST_AHEAD and (listed := await self._shards.next()):
                    self._coming.append(listed.url)
                if not self._coming:
                    break
            try:
                if (runs := await self._read()) is not None:
                    return runs
                self._leave_shard()
            except Exception as error:
                self._fail(error)
        return None

    async def _read(self) -> SampleRuns | None:
        if self._stream is not None:
            return await self._stream.next()
        self._shard = Shard(self._client, self._client.target(self._coming.popleft()))
        self._stream = SampleStream(self._shard, self._naming, self._views)
        runs = await self._stream.next()
        await self._ahead.opened(self._shard, self._coming)
        return runs

    def take(self, runs: SampleRuns) -> SampleRun | None:
        """It may block. A failure is kept for `next`, until the samples before it are out."""
        try:
            return None if self._stopped or self._failure else next(runs, None)
        except Exception as error:
            self._failure = error
            return None

    def take_several(self, runs: SampleRuns) -> list[SampleRun]:
        """Enough to make light of the hop to a thread."""
        return list(itertools.islice(iter(lambda: self.take(runs), None), 4))

    def good_samples(self, run: SampleRun) -> Iterable[Sample]:
        """`on_error` hears of the others in their turn."""
        if run.has_errors or self._stopped:
            return self._without_errors(run.samples)
        self._good += len(run.samples)
        return run.samples

    def _without_errors(self, samples: list[Any]) -> Generator[Sample, None, None]:
        for sample in samples:
            if self._stopped:
                return
            if isinstance(sample, Exception):
                self._stopped = not self._skipping.goes_on(sample, self._good, is_shard=False)
            else:
                self._good += 1
                yield sample

    def _fail(self, error: Exception) -> None:
        self._leave_shard()
        self._stopped = not self._skipping.goes_on(error, self._good, is_shard=True)

    def _leave_shard(self) -> None:
        if self._shard is not None:
            self._shard.close()
        self._shard = self._stream = None

    def close(self) -> None:
        self._leave_shard()
        self._ahead.close()


class SampleStream:
    """The samples between two samples' heads, by default all. Use up what `next` gives first."""

    def __init__(
        self,
        shard: Shard,
        naming: NamingRules,
        views: bool,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        self._grouper = Grouper(shard.target.url, shard.shown)
        self._shard = shard
        self._naming = naming
        self._views = views
        self._span = start, stop
        self._scanner: MemberScanner | None = None
        self._links: LinkResolver | None = None
        self._waiting: collections.deque[tuple[Members, _Slicer]] = collections.deque()
        self._end = start
        #: True from when the last sample is about to be given.
        self.has_ended = False

    async def next(self) -> SampleRuns | None:
        if self.has_ended:
            return None
        try:
            if not await self._has_more():
                self.has_ended = True
                return iter([self._grouper.flush(self._end)])
        except FormatError:
            await self._shard.reject()
            raise
        return await self._runs(*self._waiting.popleft())

    async def _has_more(self) -> bool:
        if self._scanner is None:
            await self._shard.open()
            may_skip_bytes = self._views or self._naming.select is not None
            spacing = SKIM_IF_UNREAD if may_skip_bytes else SKIM_ALWAYS
            self._scanner = MemberScanner(
                self._shard, self._shard.source, *self._span, skim_from=spacing
            )
        while not self._waiting and (found := await self._scanner.next()):
            slicer = _slicer_for(*found, self._shard, self._views)
            self._waiting.extend((some, slicer) for some in _pieces(found[0], slicer))
        return bool(self._waiting)

    async def _runs(self, members: Members, slicer: _Slicer) -> SampleRuns:
        is_first = self._end == self._span[0]
        self._end = members.starts[-1] + tar.padded(members.sizes[-1])
        if members.links or not _holds(slicer, members):
            return await self._apart(members, slicer)
        if pattern := self._naming.pattern(members.names):
            return self._in_bulk(slicer, members, pattern)
        if is_first:
            # Scattered members are best reported before a transform trips on half a sample.
            parts, rows = self._naming.split_all(members.names)
            heads = members.heads if rows is None else [members.heads[row] for row in rows]
            Grouper("", self._shard.shown).feed(parts, heads, heads)
        return self._one_by_one(slicer, members)

    def _in_bulk(self, slicer: _Slicer, members: Members, pattern: Pattern) -> SampleRuns:
        grouper, (row, keys, extensions) = self._grouper, pattern
        url, width, heads = self._shard.target.url, len(extensions), members.heads
        stop = row + width * len(keys)
        yield from self._one_by_one(slicer, _between(members, 0, row))
        yield grouper.flush(heads[row])
        if not grouper.admits(pattern):
            yield from self._one_by_one(slicer, _between(members, row, None))
            return
        ends = heads[row + width : stop + 1 : width]
        opened, base, _ = slicer
        starts = [start - base for start in members.starts] if base else members.starts
        columns = [
            (name, iter(starts[at:stop:width]), iter(members.sizes[at:stop:width]))
            for at, name in enumerate(extensions, row)
        ]
        for low, high in _spans(ends):
            with opened as data:
                samples = _cut(data, url, keys[low:high], columns)
            yield SampleRun(samples, ends[low:high])
        yield from self._one_by_one(slicer, _between(members, stop, None))

    def _one_by_one(self, slicer: _Slicer, members: Members) -> SampleRuns:
        opened, base, _ = slicer
        parts, rows = self._naming.split_all(members.names, self._grouper.key)
        heads, starts, sizes = (
            column if rows is None else [column[row] for row in rows] for column in members[1:4]
        )
        for low, high in _spans(heads):
            places = zip(starts[low:high], sizes[low:high], strict=True)
            with opened as data:
                values = [data[start - base : start - base + size] for start, size in places]
            yield self._grouper.feed(parts[low:high], values, heads[low:high])

    async def _apart(self, member: Members, slicer: _Slicer) -> SampleRuns:
        """One member whose bytes are elsewhere. The sample before it does not wait for them."""
        grouper = self._grouper
        parts, _ = self._naming.split_all(member.names, grouper.key)
        if not parts:
            return iter(())
        if grouper.key not in ("", parts[0][0]):
            self._waiting.appendleft((member, slicer))
            return iter([grouper.flush(member.heads[0])])
        try:
            data = await self._fetch(member)
        except FormatError:
            await self._shard.reject()
            raise
        return iter([grouper.feed(parts, [adopted(data) if self._views else data], member.heads)])

    async def _fetch(self, member: Members) -> bytes:
        [name], [head], [start], [size], links = member
        if not links:
            return await self._shard.member(head, start, size)
        self._links = self._links or LinkResolver(self._shard)
        start, size = await self._links.resolve(head, name, links[0])
        if self._views:  # The target's own view is of that chunk, and may have been written to.
            self._shard.anywhere.drop_chunk()
        return await self._shard.anywhere.read(start, size, ahead=False)


class _Slicer(NamedTuple):
    #: Entered for each run, it gives what to slice. That has the bytes from `base` to `reach`.
    opened: contextlib.AbstractContextManager[Any]
    base: int
    reach: int


def _slicer_for(members: Members, chunk: Chunk, shard: Shard, views: bool) -> _Slicer:
    if chunk is not IN_FILE:
        data: Any = chunk.data
        if views and members.names:
            data = memoryview(data) if shard.source.owns_chunks else copied(data)
        return _Slicer(contextlib.nullcontext(data), chunk.base, chunk.base + len(data))
    file = shard.file
    assert file is not None
    if not views or not members.names:
        return _Slicer(LeasedMapping(file), 0, file.size)
    start, stop = members.starts[0], min(members.starts[-1] + members.sizes[-1], file.size)
    return _Slicer(FileViews(file, start, stop), start, file.size)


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
        beyond = bisect.bisect_left(offsets, offsets[low] + _RUN_BYTES, low)
        high = max(low + 1, min(low + _RUN_COUNT, beyond - (beyond < len(offsets))))
        yield low, high
        low = high


def _holds(slicer: _Slicer, members: Members) -> bool:
    return members.starts[-1] + members.sizes[-1] <= slicer.reach


def _pieces(members: Members, slicer: _Slicer) -> Iterator[Members]:
    """Runs of members whose bytes are in the chunk, and each of the others alone."""
    if count := len(members.names):
        alone = [*members.links] if _holds(slicer, members) else [*members.links, count - 1]
        bounds = sorted({0, count, *alone, *(row + 1 for row in alone)})
        yield from (_between(members, *pair) for pair in itertools.pairwise(bounds))


def _between(members: Members, low: int, high: int | None) -> Members:
    """A link must be alone."""
    names, heads, starts, sizes, links = members
    if not low and high == len(names):
        return members
    link = {0: links[low]} if low in links else {}
    return Members(names[low:high], heads[low:high], starts[low:high], sizes[low:high], link)
