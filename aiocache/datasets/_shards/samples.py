"""`iter_samples` and `aiter_samples`: the samples of some shards in order, written once for
blocking and for awaiting readers.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from aiocache._cache import Cache
from aiocache._core.client import CacheBase, Client, drive
from aiocache._formats import tar
from aiocache._formats.tar import Chunk, Members
from aiocache._formats.tar_samples import Grouper, NamingRules, Pattern, Sample, SampleRun
from aiocache._process import fork
from aiocache._process.views import adopted, copied
from aiocache._sizes import MIB
from aiocache._sync import SyncCache
from aiocache.datasets._frameworks.ranks import worker_count
from aiocache.datasets._on_error import ErrorPolicy, OnError, Skipping
from aiocache.datasets._remote import default_cache
from aiocache.datasets._shards.ahead import MOST_AHEAD, Ahead
from aiocache.datasets._shards.checks import Checker, Watch
from aiocache.datasets._shards.indexer import Indexer
from aiocache.datasets._shards.local import FileViews, LeasedMapping
from aiocache.datasets._shards.manifest import ShardInfo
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

T = TypeVar("T")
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
    check_first: bool = True,
) -> Generator[Sample, None, None]:
    """The samples of WebDataset shards in order, each a dict of extension to bytes with `__key__`
    and `__url__`. The next shards download while one is read.

    Args:
        urls: A shard spec such as "https://host/train-{0000..0146}.tar", a list of them, or the
            URL of a manifest.
        cache: By default, the default cache with `policy="epoch"`, on which this begins a job.
        last_dot: Split a name into key and extension at its last dot, not its first.
        select: Whether to keep the member of this name. It sees the name that `rename` gave.
        rename: Gives a member another name before it is split.
        views: Give read-only `memoryview`s in place of copies.
        on_error: "raise", "skip" a bad sample or the rest of a bad shard, or a function of the
            exception that returns True to skip and False to stop.
        check_first: Make sure that each sample's members lie together before giving any. That
            waits for a shard's download, unless it is plain and has a manifest of ours.
    """
    naming, policy = NamingRules(last_dot, select, rename), ErrorPolicy(on_error, "skip")
    if cache is None:
        cache = default_cache()
        if not fork.is_loader_worker():  # A worker belongs to its parent's job.
            Client.of(cache).begin_job()
    client, indexer = Client.of(_checked(cache), blocks=True), Indexer(cache, naming)
    shards = _ShardSequence(client, urls, indexer, views, Skipping(policy, cache), check_first)
    return _iterate(shards)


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
    check_first: bool = True,
) -> AsyncGenerator[Sample, None]:
    """`iter_samples` for asyncio. Reading, unpacking and parsing stay off the event loop."""
    naming, policy = NamingRules(last_dot, select, rename), ErrorPolicy(on_error, "skip")
    async with contextlib.AsyncExitStack() as stack:
        cache = await stack.enter_async_context(Cache(policy="epoch")) if cache is None else cache
        client, indexer = Client.of(_checked(cache), blocks=False), Indexer(cache, naming)
        shards = _ShardSequence(client, urls, indexer, views, Skipping(policy, cache), check_first)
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

    def __init__(self, client: Client, checker: Checker, streams: int) -> None:
        self._client = client
        self._checker = checker
        self._streams = streams
        self._ahead = Ahead(client)
        self._consumed = self._depth = 0

    async def start(
        self, listed: ShardInfo, shard: Shard, coming: Iterable[ShardInfo]
    ) -> Watch | None:
        """Open and check `shard`. The next ones start once it has answered."""
        return await self._checker.check(listed, shard, lambda: self._opened(shard, coming))

    async def _opened(self, shard: Shard, coming: Iterable[ShardInfo]) -> None:
        client, key, most = self._client, shard.target.key, None
        if key and shard.size:
            tiers = client.tiers
            most = await client.blocking(
                placement.begin_stream, tiers, key, shard.size, self._streams, self._consumed
            )
        self._consumed += 1
        # Those that have been asked for stay wanted, however little room is left.
        self._depth = MOST_AHEAD if most is None else min(MOST_AHEAD, max(most, self._depth - 1))
        wanted = list(itertools.islice(coming, self._depth))
        await self._ahead.want((each.url for each in wanted), shard.size)
        if wanted and shard.compression is not None:
            await self._checker.check_ahead(wanted[0])

    def close(self) -> None:
        self._checker.close()
        self._ahead.close()


class _ShardSequence:
    """The runs of samples of one shard after another, with `on_error` applied."""

    def __init__(
        self,
        client: Client,
        urls: Shards,
        indexer: Indexer,
        views: bool,
        skipping: Skipping,
        check_first: bool,
    ) -> None:
        self._client = client
        self._shards = ShardList(client, urls)
        self._indexer = indexer
        self._views = views
        self._skipping = skipping
        checker = Checker(client, indexer, check_first)
        self._ahead = ShardPrefetcher(client, checker, worker_count() or 1)
        self._coming: collections.deque[ShardInfo] = collections.deque()
        self._shard: Shard | None = None
        self._stream: SampleStream | None = None
        self._failure: Exception | None = None
        self._good = 0
        self._stopped = False

    async def next(self) -> SampleRuns | None:
        if self._failure is not None and not self._stopped:
            failure, self._failure = self._failure, None
            await self._fail(failure)
        while not self._stopped:
            if self._stream is None:
                while len(self._coming) <= MOST_AHEAD and (listed := await self._shards.next()):
                    self._coming.append(self._indexer.for_naming(listed))
                if not self._coming:
                    break
            try:
                if (runs := await self._read()) is not None:
                    return runs
                self._leave_shard()
            except Exception as error:
                await self._fail(error)
        return None

    async def _read(self) -> SampleRuns | None:
        if self._stream is not None:
            return await self._stream.next()
        listed = self._coming.popleft()
        self._shard = shard = Shard(self._client, self._client.target(listed.url))
        watch = await self._ahead.start(listed, shard, self._coming)
        self._stream = SampleStream(shard, watch, self._indexer.naming, self._views)
        return await self._stream.next()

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

    async def _fail(self, error: Exception) -> None:
        self._stopped = True
        try:
            self._stopped = not self._skipping.goes_on(error, self._good, is_shard=True)
        finally:
            if self._shard is not None:
                await self._shard.give_up(goes_on=not self._stopped)
            self._leave_shard()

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
        watch: Watch | None,
        naming: NamingRules,
        views: bool,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        self._grouper = Grouper(shard.target.url, shard.shown)
        self._shard = shard
        self._watch = watch
        if watch is not None:
            watch.begin(start, stop)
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
        if await self._has_more():
            runs = await self._runs(*self._waiting.popleft())
            return runs if self._watch is None else self._watch.verified(runs)
        self.has_ended, last = True, self._grouper.flush(self._end)
        if self._watch is not None:
            await self._watch.end(last)
        return iter([last])

    async def _parsing(self, step: Awaitable[T]) -> T:
        try:
            return await step
        except FormatError:
            self._shard.is_bad = True
            raise

    async def _has_more(self) -> bool:
        if self._scanner is None:
            may_skip_bytes = self._views or self._naming.select is not None
            spacing = SKIM_IF_UNREAD if may_skip_bytes else SKIM_ALWAYS
            self._scanner = MemberScanner(
                self._shard, self._shard.source, *self._span, skim_from=spacing
            )
        while not self._waiting and (found := await self._parsing(self._scanner.next())):
            if self._watch is not None and found[0].names:
                await self._watch.see(found[0])
            slicer = _slicer_for(*found, self._shard, self._views)
            self._waiting.extend((some, slicer) for some in _pieces(found[0], slicer))
        return bool(self._waiting)

    async def _runs(self, members: Members, slicer: _Slicer) -> SampleRuns:
        self._end = members.starts[-1] + tar.padded(members.sizes[-1])
        if members.unusual or not _holds(slicer, members):
            return await self._apart(members, slicer)
        if pattern := self._naming.pattern(members.names):
            return self._in_bulk(slicer, members, pattern)
        return self._one_by_one(slicer, members)

    def _in_bulk(self, slicer: _Slicer, members: Members, pattern: Pattern) -> SampleRuns:
        grouper, (row, keys, extensions) = self._grouper, pattern
        url, width, heads = self._shard.target.url, len(extensions), members.heads
        stop = row + width * len(keys)
        yield from self._one_by_one(slicer, _between(members, 0, row))
        yield grouper.flush(heads[row])
        if pattern.repeats_a_key():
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
        data = await self._parsing(self._fetch(member))
        return iter([grouper.feed(parts, [adopted(data) if self._views else data], member.heads)])

    async def _fetch(self, member: Members) -> bytes:
        [name], [head], [start], [size], unusual = member
        if not unusual:
            return await self._shard.member(head, start, size)
        if unusual[0].kind != tar.HARD_LINK:
            raise tar.unreadable(unusual[0].kind, name, self._shard.shown, head)
        self._links = self._links or LinkResolver(self._shard)
        start, size = await self._links.resolve(head, name, unusual[0].target)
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
        alone = [*members.unusual] if _holds(slicer, members) else [*members.unusual, count - 1]
        bounds = sorted({0, count, *alone, *(row + 1 for row in alone)})
        yield from (_between(members, *pair) for pair in itertools.pairwise(bounds))


def _between(members: Members, low: int, high: int | None) -> Members:
    """An unusual one must be alone."""
    names, heads, starts, sizes, unusual = members
    if not low and high == len(names):
        return members
    first = {0: unusual[low]} if low in unusual else {}
    return Members(names[low:high], heads[low:high], starts[low:high], sizes[low:high], first)
