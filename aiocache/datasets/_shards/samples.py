"""`iter_samples` and `aiter_samples`: the samples of some shards, in order."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from typing import Any

from aiocache._cache import Cache
from aiocache._core import seam
from aiocache._core.base import CacheBase
from aiocache._core.operations import Operations
from aiocache._core.runners import LoopRunner, ThreadRunner, drive
from aiocache._formats.tar_samples import Batch, Naming, Sample
from aiocache._sync import SyncCache
from aiocache.datasets._frameworks.ranks import worker_count
from aiocache.datasets._on_error import ErrorPolicy, OnError, Skipping
from aiocache.datasets._remote import default_cache
from aiocache.datasets._shards.ahead import MOST_AHEAD, Ahead
from aiocache.datasets._shards.shard import Shard
from aiocache.datasets._shards.specs import ShardList, Shards
from aiocache.datasets._shards.stream import Batches, SampleStream
from aiocache.stores.blobs import placement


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
    naming, policy = Naming(last_dot, select, rename), ErrorPolicy(on_error, "skip")
    cache = default_cache() if cache is None else _checked(cache)
    operations = seam.operations_under(ThreadRunner, cache)
    return _iterate(_Tour(operations, urls, naming, views, Skipping(policy, cache)))


def _iterate(tour: _Tour) -> Generator[Sample, None, None]:
    with contextlib.closing(tour):
        while (batches := drive(tour.next())) is not None:
            while (batch := tour.take(batches)) is not None:
                yield from tour.sound(batch)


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
    naming, policy = Naming(last_dot, select, rename), ErrorPolicy(on_error, "skip")
    async with contextlib.AsyncExitStack() as stack:
        cache = await stack.enter_async_context(Cache(policy="epoch")) if cache is None else cache
        operations = seam.operations_under(LoopRunner, _checked(cache))
        tour = _Tour(operations, urls, naming, views, Skipping(policy, cache))
        stack.callback(tour.close)
        while (batches := await tour.next()) is not None:
            while some := await operations.runner.blocking(tour.take_several, batches):
                for sample in itertools.chain.from_iterable(map(tour.sound, some)):
                    yield sample


def _checked(cache: Any) -> Any:
    if not isinstance(cache, CacheBase):
        raise TypeError(f"cache must be a Cache or a SyncCache, not {type(cache).__name__}.")
    return cache


class ShardPrefetcher:
    """Downloads a stream's next shards, as far as that evicts none that this epoch has yet to read.
    `streams` is how many such readers share the cache."""

    def __init__(self, operations: Operations, streams: int) -> None:
        self._operations = operations
        self._streams = streams
        self._ahead = Ahead(operations)
        self._consumed = self._depth = 0

    async def opened(self, shard: Shard, coming: Iterable[str]) -> None:
        operations, key, most = self._operations, shard.target.key, None
        if key and shard.size:
            tiers = operations.handle.attach()
            most = await operations.runner.blocking(
                placement.begin_stream, tiers, key, shard.size, self._streams, self._consumed
            )
        self._consumed += 1
        # Those that have been asked for stay wanted, however little room is left.
        self._depth = MOST_AHEAD if most is None else min(MOST_AHEAD, max(most, self._depth - 1))
        await self._ahead.want(itertools.islice(coming, self._depth), shard.size)

    def close(self) -> None:
        self._ahead.close()


class _Tour:
    """Goes from shard to shard."""

    def __init__(
        self, operations: Operations, urls: Shards, naming: Naming, views: bool, skipping: Skipping
    ) -> None:
        self._operations = operations
        self._shards = ShardList(operations, urls)
        self._naming = naming
        self._views = views
        self._skipping = skipping
        self._ahead = ShardPrefetcher(operations, worker_count() or 1)
        self._coming: collections.deque[str] = collections.deque()
        self._shard: Shard | None = None
        self._stream: SampleStream | None = None
        self._failure: Exception | None = None
        self._good = 0
        self._stopped = False

    async def next(self) -> Batches | None:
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
                if (batches := await self._read()) is not None:
                    return batches
                self._leave_shard()
            except Exception as error:
                self._fail(error)
        return None

    async def _read(self) -> Batches | None:
        if self._stream is not None:
            return await self._stream.next()
        self._shard = Shard(self._operations, self._operations.target(self._coming.popleft()))
        self._stream = SampleStream(self._shard, self._naming, self._views)
        batches = await self._stream.next()
        await self._ahead.opened(self._shard, self._coming)
        return batches

    def take(self, batches: Batches) -> Batch | None:
        """It may block. A failure is kept for `next`, until the samples before it are out."""
        try:
            return None if self._stopped or self._failure else next(batches, None)
        except Exception as error:
            self._failure = error
            return None

    def take_several(self, batches: Batches) -> list[Batch]:
        """Enough to make light of the hop to a thread."""
        return list(itertools.islice(iter(lambda: self.take(batches), None), 4))

    def sound(self, batch: Batch) -> Iterable[Sample]:
        """The good samples. `on_error` hears of the others in their turn."""
        if batch.has_errors or self._stopped:
            return self._sift(batch.samples)
        self._good += len(batch.samples)
        return batch.samples

    def _sift(self, samples: list[Any]) -> Generator[Sample, None, None]:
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
