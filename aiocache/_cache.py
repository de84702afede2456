from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from aiocache._core import keys, references, values
from aiocache._core.base import CacheBase
from aiocache._core.files import AsyncFile
from aiocache._core.prefetching import Prefetch, PrefetchReport
from aiocache._core.references import Ref
from aiocache._core.runners import LoopRunner
from aiocache._core.seeking import SeekingReader
from aiocache._core.streaming import Stream
from aiocache._formats.buffers import flatten
from aiocache._process.tasks import clean_up
from aiocache.fetchers.urls import Url, redact
from aiocache.stores import upkeep
from aiocache.stores.since import ANY_TIME
from aiocache.stores.upkeep import Stats, VerifyReport

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Cache(CacheBase):
    """URLs through memory, shared memory and disk, on your own event loop."""

    _runner_type = LoopRunner

    async def get(
        self, url: Url, *, start: int = 0, stop: int | None = None, sha256: str | None = None
    ) -> bytes:
        """The object's bytes, or `[start:stop]` of them.

        `sha256` is the whole object's digest, checked before anything is kept or returned.
        """
        handle = self._handle
        if not start and stop is None and sha256 is None and (key := handle.keys.of_url(url)):
            if entry := handle.attach().get_quick(key, handle.keys.since(url)):
                return entry.data
        return await self._operations.get(url, start, stop, sha256)

    async def view(self, url: Url) -> memoryview:
        """The object as a read-only `memoryview`, with no copy of a large one. It stays valid after
        eviction and `close`."""
        handle = self._handle
        if key := handle.keys.of_url(url):
            if (view := handle.attach().view_quick(key, handle.keys.since(url))) is not None:
                return view
        return await self._operations.view(url)

    async def get_many(self, urls: Iterable[Url], *, return_exceptions: bool = False) -> list[Any]:
        """The objects' bytes in order, fetched concurrently.

        With `return_exceptions`, an error takes its object's place instead of being raised.
        """
        return await self._operations.get_many(urls, return_exceptions)

    async def stream(
        self,
        urls: Iterable[Url] | AsyncIterable[Url],
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
    ) -> AsyncGenerator[tuple[Url, Any], None]:
        """`(url, bytes)` for each of any number of URLs, fetching up to about 64 MiB ahead."""
        with contextlib.closing(
            Stream(self._operations, urls, ordered, return_exceptions)
        ) as stream:
            while item := await stream.next():
                yield item

    async def prefetch(self, urls: Iterable[Url] | AsyncIterable[Url]) -> PrefetchReport:
        """Fetch what is missing and wait until it is on disk. Failures are reported, not raised."""
        return await Prefetch(self._operations).run(urls)

    @contextlib.asynccontextmanager
    async def open(self, url: Url) -> AsyncIterator[AsyncFile]:
        """A seekable binary file, readable while it downloads. Its reads are awaited."""
        target = self._operations.target(url)
        reader = SeekingReader(self._operations, target)
        with contextlib.closing(AsyncFile(reader, redact(target.url))) as file:
            await reader.open()
            yield file

    @contextlib.asynccontextmanager
    async def path(self, url: Url) -> AsyncIterator[Path]:
        """A local file with the object's bytes, which stays until the block ends. Only read it."""
        lease = await self._operations.lease(url)
        try:
            yield Path(lease if isinstance(lease, str) else lease.path)
        finally:
            if not isinstance(lease, str):
                await clean_up(lease.release)

    async def contains(self, url: Url) -> bool:
        """Whether the whole object is cached. The source is not asked."""
        return await self._operations.contains(url)

    async def size(self, url: Url) -> int:
        """The object's length in bytes, without downloading it if the source will say."""
        return await self._operations.size(url)

    async def invalidate(self, url: Url) -> None:
        """Forget the object and its ranges, in every tier and process. A prefix or a pattern stands
        for all that it matches."""
        await self._operations.invalidate(url)

    async def ref(self, url: Url) -> Ref:
        """Fetch the object, and return a small picklable reference to send in place of it."""
        return await references.make(self._operations, url)

    async def resolve(self, refs: Iterable[Ref]) -> list[memoryview]:
        """The views that references stand for, in order. What was evicted is fetched again."""
        return await references.resolve(self._operations, refs)

    async def put(self, key: str | bytes, data: ReadableBuffer) -> None:
        """Store your own value. Like any entry it may be evicted, or be too large to keep."""
        await self._blocking(values.put, keys.of_value(key), flatten(data))

    async def lookup(self, key: str | bytes) -> memoryview | None:
        """A view of the value stored under `key`, or None."""
        digest = keys.of_value(key)
        if (view := self._handle.attach().view_quick(digest, ANY_TIME)) is not None:
            return view
        found: memoryview | None = await self._blocking(values.lookup, digest)
        return found

    async def discard(self, key: str | bytes) -> None:
        """Forget the value stored under `key`, if there is one."""
        await self._blocking(values.discard, keys.of_value(key))

    async def get_or_put(self, key: str | bytes, make: Callable[[], Any]) -> bytes:
        """The value under `key`. If there is none, `make()` runs, once per machine.

        It may be async; otherwise it runs in a thread.
        """
        if entry := self._handle.attach().get_quick(keys.of_value(key), ANY_TIME):
            return entry.data
        return await values.get_or_put(self._operations, key, make)

    async def stats(self) -> Stats:
        """Sizes and counts for the whole machine."""
        found: Stats = await self._blocking(upkeep.stats)
        return found

    async def verify(self) -> VerifyReport:
        """Check every entry against its checksum, drop the damaged, and repair the index."""
        report: VerifyReport = await self._blocking(upkeep.verify)
        return report

    async def clear(self) -> None:
        """Empty every tier, for every process. Views and open files stay valid."""
        await self._blocking(upkeep.clear)

    async def close(self) -> None:
        """Stop downloads, finish writing to disk, and detach from the cache. Calling it again does
        nothing."""
        await self._handle.close_from_loop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def _blocking(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._operations.runner.blocking(function, self._handle.attach(), *args)
