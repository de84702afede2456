"""The one way in which datasets, video, fsspec, the command line and the cluster use a cache beyond
its public methods. The import rules allow them no other module of `_core`.

Objects are read through `locate`, `read`, `window`, `open` and `claim`, and what is derived from
them is kept in `tiers`. Beside these stand the public methods as coroutines, and ways to say where
code runs.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, BinaryIO, TypeVar

from aiocache._core import files, held, keys, listings, removal, stamps, values
from aiocache._core.base import CacheBase
from aiocache._core.download import ranges
from aiocache._core.download.digests import digest_of, is_wanted
from aiocache._core.download.large import NotKept
from aiocache._core.files import BUFFER, File
from aiocache._core.keys import Keys, Target
from aiocache._core.operations import MENDS, Operations, unmendable
from aiocache._core.prefetching import Prefetch, PrefetchReport
from aiocache._core.reading import Reader
from aiocache._core.runners import LoopRunner, ThreadRunner, drive, for_caller
from aiocache._core.schedule import lookup
from aiocache._core.schedule.pending import Priority
from aiocache._core.seeking import SeekingReader
from aiocache._core.settings import check as check_settings
from aiocache._core.window import Slot, Window
from aiocache.fetchers.base import Refused, refusal_of
from aiocache.fetchers.urls import Url, scheme
from aiocache.stores.tiers import Tiers

__all__ = [
    "BUFFER",
    "MENDS",
    "CacheBase",
    "Client",
    "File",
    "Keys",
    "NotKept",
    "Prefetch",
    "PrefetchReport",
    "Reader",
    "Slot",
    "Target",
    "check_settings",
    "digest_of",
    "drive",
    "is_wanted",
    "keys",
    "ranges",
    "removal",
    "stamps",
    "unmendable",
    "values",
]

T = TypeVar("T")


class Client:
    """A blocking client's coroutines never suspend, and are run with `drive`."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._handle = handle = operations.handle
        self._runner = operations.runner
        self.settings, self.keys, self.is_traced = handle.settings, handle.keys, handle.traced
        self.target = operations.target
        self.get, self.size, self.load = operations.get, operations.size, operations.load
        self.hint, self.lease = operations.hint, operations.lease
        self.forget, self.check = operations.forget, operations.check
        self.refetch, self.part = operations.refetch, operations.part
        #: Call something that may wait for a disk or a lock.
        self.blocking = self._runner.blocking

    @classmethod
    def of(cls, cache: CacheBase, *, blocks: bool | None = None) -> Client:
        """It blocks or awaits as `cache` does, unless told which."""
        if blocks is None:
            return cls(cache._operations)
        runner = for_caller(ThreadRunner if blocks else LoopRunner, cache._handle)
        return cls(Operations(cache._handle, runner))

    def begin_job(self) -> None:
        """A dataset is being made. It must see the sources as they are now, or later."""
        self.keys.freshness.begin_job(self._handle.tiers)

    def locate(self, urls: Iterable[Url]) -> list[Target]:
        """Those that may need the disk or the network. It never waits. Local files are left out,
        and so are bad URLs, for their read to report."""
        return lookup.unfound(self.tiers, self.keys, urls)

    @contextlib.contextmanager
    def read(self, targets: list[Target]) -> Iterator[None]:
        """Fetch these together. Inside the block, `SyncCache.get` gives out each one's bytes or
        error. It blocks."""
        try:
            if targets:
                held.hold(self._operations, targets)
            yield
        finally:
            held.release(self._operations, targets)

    def window(self, budget: int, *, followed: bool = False) -> Window:
        """For what will be read next, up to `budget` bytes. If `followed`, the reader may come to
        an object while it is still arriving."""
        return Window(self._operations, budget, followed=followed)

    def open(self, target: Target) -> Reader:
        """A file to read at any offset, once its own `open` has been awaited."""
        return Reader(self._operations, target)

    def open_lazily(self, target: Target) -> SeekingReader:
        """`open` for a user's `File`, which may read only parts of the object."""
        return SeekingReader(self._operations, target)

    @contextlib.contextmanager
    def read_list(self, url: Url) -> Iterator[BinaryIO]:
        """`SyncCache.open` for a list, a label file or a manifest, which each job fetches again if
        it has no validator."""
        with files.opened(self._operations, self.target(url, is_list=True)) as file:
            yield file

    @contextlib.asynccontextmanager
    async def claim(self, key: bytes) -> AsyncIterator[None]:
        """Be the only one on the machine in this block. A killed or stopped holder loses it."""
        claim = values.Claim(key)
        try:
            await self._runner.on_loop(claim.win)
            yield
        finally:
            self._runner.post(claim.give_up)

    @contextlib.contextmanager
    def claim_blocking(self, key: bytes) -> Iterator[None]:
        claim = self.claim(key)
        drive(claim.__aenter__())
        try:
            yield
        finally:
            drive(claim.__aexit__(None, None, None))

    async def get_or_put(self, name: str | bytes, make: Callable[[], Any]) -> bytes:
        return await values.get_or_put(self._operations, name, make)

    async def fetch_range(self, target: Target, start: int, stop: int) -> None:
        """Raises `NoRanges`, where `get` would fetch the whole object instead."""
        await self._runner.on_loop(lambda engine: engine.fetch_range(target, start, stop))

    async def matches(self, pattern: str) -> list[str]:
        return await listings.matches(self._operations, pattern)

    def split(self, url: str) -> tuple[str, str]:
        """The part of a bucket's URL that cannot be listed, and the rest."""
        schemes = self.settings.schemes
        try:
            schemes.check(scheme(url))
            return schemes.split(url)
        except Refused as refusal:
            raise refusal_of(url, refusal) from refusal.__cause__

    async def folder(self, root: str, prefix: str, *, any_one: bool) -> list[str]:
        return await listings.folder(self._operations, root, prefix, any_one=any_one)

    def prefetch(
        self,
        on_failure: Callable[[str, str | None, Exception], None],
        check: Callable[[str], object] | None,
    ) -> Prefetch:
        """For a process that does nothing else: what it fetches goes straight to disk."""
        self._runner.post(lambda engine: engine.services.publisher.write_straight_to_disk())
        return Prefetch(self._operations, on_failure, check)

    def for_loop(self, priority: Priority = Priority.DEMAND) -> Client:
        """For code on the cache's loop. No user waits for its steps, so a trace leaves them out."""
        return Client(Operations(self._handle, LoopRunner(self._handle), priority))

    async def on_loop(self, job: Callable[[Client], Awaitable[T]]) -> T:
        return await self._runner.on_loop(lambda _: job(self.for_loop()))

    def ahead(self, job: Callable[[Client], Coroutine[Any, Any, object]]) -> None:
        """Run `job` on the loop, and wait for nothing. Its downloads count as look-ahead."""
        self._runner.post(lambda engine: engine.spawn(job(self.for_loop(Priority.AHEAD))))

    @property
    def tiers(self) -> Tiers:
        """For work on what is stored, which starts no download."""
        return self._handle.tiers or self._handle.attach()

    def attach(self, *, quiet: bool = True) -> None:
        """Join the tiers now, so that they outlast this process's workers."""
        self._handle.attach(quiet=quiet)

    @property
    def is_closed(self) -> bool:
        return self._handle.closed

    async def close(self) -> None:
        """Close a cache, of either kind, that has worked on the caller's own loop."""
        await self._handle.close_from_loop()
