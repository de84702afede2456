"""`iter_samples` and `aiter_samples`: the samples of some shards, in order."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from aiocache._cache import Cache
from aiocache._core.base import CacheBase
from aiocache._core.operations import Operations
from aiocache._core.runners import LoopRunner, ThreadRunner, drive
from aiocache._sync import SyncCache
from aiocache.datasets._errors import ErrorPolicy, OnError, Skipping
from aiocache.datasets._remote import default_cache
from aiocache.datasets._shard_ahead import MOST_AHEAD, Ahead
from aiocache.datasets._shard_specs import ShardList, Shards
from aiocache.datasets._tar_shard import Shard
from aiocache.datasets._tar_stream import Samples, SampleStream
from aiocache.fetchers.tar_samples import Naming, Sample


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
    operations = Operations(cache._handle, ThreadRunner(cache._handle))
    return _iterate(_Tour(operations, urls, naming, views, Skipping(policy, cache)))


def _iterate(tour: _Tour) -> Generator[Sample, None, None]:
    with contextlib.closing(tour):
        while (samples := drive(tour.next())) is not None:
            yield from tour.sound(samples)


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
        operations = Operations(_checked(cache)._handle, LoopRunner(cache._handle))
        tour = _Tour(operations, urls, naming, views, Skipping(policy, cache))
        stack.callback(tour.close)
        while (samples := await tour.next()) is not None:
            for sample in tour.sound(await operations.runner.blocking(_taken, samples)):
                yield sample


def _checked(cache: Any) -> Any:
    if not isinstance(cache, CacheBase):
        raise TypeError(f"cache must be a Cache or a SyncCache, not {type(cache).__name__}.")
    return cache


def _taken(samples: Samples) -> Samples:
    """The same, with the reading done now and any error kept for its turn."""
    ready: list[Any] = []
    failure = None
    try:
        ready.extend(samples)
    except Exception as error:
        failure = error

    def again() -> Samples:
        yield from ready
        if failure is not None:
            raise failure

    return again()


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
        self._ahead = Ahead(operations)
        self._coming: collections.deque[str] = collections.deque()
        self._shard: Shard | None = None
        self._stream: SampleStream | None = None
        self._good = 0
        self._stopped = False

    async def next(self) -> Samples | None:
        while not self._stopped:
            if self._stream is None:
                while len(self._coming) <= MOST_AHEAD and (listed := await self._shards.next()):
                    self._coming.append(listed.url)
                if not self._coming:
                    break
            try:
                if (samples := await self._read()) is not None:
                    return samples
                self._leave_shard()
            except Exception as error:
                self._fail(error)
        return None

    async def _read(self) -> Samples | None:
        if self._stream is not None:
            return await self._stream.next()
        self._shard = Shard(self._operations, self._operations.target(self._coming.popleft()))
        self._stream = SampleStream(self._shard, self._naming, self._views)
        samples = await self._stream.next()
        await self._ahead.want(self._coming, self._shard.size)
        return samples

    def sound(self, samples: Samples) -> Generator[Sample, None, None]:
        """The good ones. `on_error` hears of the others."""
        while not self._stopped:
            bad = None
            try:
                for sample in samples:
                    if type(sample) is not dict:
                        bad = sample
                        break
                    self._good += 1
                    yield sample
            except Exception as error:
                self._fail(error)
            if not isinstance(bad, Exception):
                return
            self._stopped = not self._skipping.goes_on(bad, self._good, is_shard=False)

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
