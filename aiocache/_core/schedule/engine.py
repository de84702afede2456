"""A handle's work on one event loop, from its start to its end."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from aiocache import _trace
from aiocache._core.archives.source import ZipSource
from aiocache._core.download import checks
from aiocache._core.download.large import NotKept
from aiocache._core.download.ranges import RangeDownload, claim_key
from aiocache._core.keys import Keys, Target
from aiocache._core.schedule import lookup
from aiocache._core.schedule.pending import PendingDownload, Priority, Stored, Waiter
from aiocache._core.schedule.scheduler import MOST_WAITING, Scheduler
from aiocache._core.schedule.waiting import BatchWaiter
from aiocache._core.services import Services
from aiocache._core.settings import Settings
from aiocache._process import fork
from aiocache.errors import FetchError
from aiocache.fetchers.base import Version
from aiocache.fetchers.urls import Url
from aiocache.stores.blobs.blob import Blob
from aiocache.stores.since import Summary
from aiocache.stores.tiers import Tiers

_NOBODY = Waiter()
#: Seconds after which a copy that may be a page of errors can be fetched yet again.
_PAGE_LASTS = 60.0


class Engine:
    def __init__(self, settings: Settings, keys: Keys, tiers: Tiers) -> None:
        self.services = services = Services(settings, keys, tiers)
        self.scheduler = Scheduler(services)
        self.tiers, self.io, self.claims = tiers, services.io, services.claims
        self.closed = False
        self._keys = keys
        services.members = ZipSource(self, keys)
        self._loop = asyncio.get_running_loop()
        #: Hints that have yet to be looked up.
        self._hints: list[Url] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stop = asyncio.Event()
        self._lifetime = asyncio.create_task(self._live(), name="aiocache")

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run work that nobody waits for. It ends with the engine."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def fetch(self, target: Target, priority: Priority, to_disk: bool) -> Stored:
        while True:
            waiter = BatchWaiter(self.scheduler, until_error=True)
            download = waiter.add(target, priority)
            download.wants_entry = True
            download.to_disk |= to_disk
            download.to_memory |= not to_disk
            del download  # An error's traceback would keep its blob open.
            # `NotKept` means that we joined a background download just as it gave up.
            with contextlib.suppress(NotKept):
                found: Stored = (await waiter.outcomes())[0]
                return found

    async def fetch_many(
        self,
        targets: list[Target],
        *,
        until_error: bool,
        unpack: Callable[[Blob], Awaitable[Any]] | None = None,
    ) -> list[Any]:
        """Each one's outcome. Without `unpack`, a blob is read at once, unless it proves damaged.
        With it, an entry that stays in the shared tier is left there."""
        while True:
            waiter = BatchWaiter(
                self.scheduler,
                until_error=until_error,
                unpack=unpack or functools.partial(self.io, lookup.read_now),
            )
            for target in targets:
                if unpack is not None and self._has_just_come(target):
                    waiter.skip()
                    continue
                download = waiter.add(target, Priority.DEMAND)
                download.to_memory = True
                download.wants_entry |= unpack is None
                del download
            with contextlib.suppress(NotKept):
                found = await waiter.outcomes()
                if NotKept not in map(type, found):
                    return found

    def _has_just_come(self, target: Target) -> bool:
        """Whether it has reached the shared tier since it was looked up, as look-ahead often does.
        With a disk behind that tier, an eviction would not cost a second download."""
        tiers, key = self.tiers, target.key
        if target.ticket is None or not tiers.claims.has_ended(key, target.ticket):
            return False
        return tiers.disk is not None and tiers.holds_quick(key, target.since)

    async def fetch_range(
        self, target: Target, start: int, stop: int | None, priority: Priority = Priority.DEMAND
    ) -> Stored:
        async def job(download: PendingDownload) -> Stored:
            return await RangeDownload(self.services, download, target).fetch(start, stop)

        if self.tiers.trace_id:
            _trace.emit(_trace.MISS, _trace.RANGE, self.tiers.trace_id, target.key)
        waiter = BatchWaiter(self.scheduler, until_error=True)
        part = Target(target.url, claim_key(target, start, stop), target.since)
        waiter.add(part, priority, job).to_memory = True
        found: Stored = (await waiter.outcomes())[0]
        return found

    async def refetch(self, target: Target, old: Summary) -> bool:
        """Once in a job. If it fails, the copy stays. Returns whether it brought other bytes, as a
        process that read the old ones may come after the one that replaced them."""

        async def download() -> bytes:
            await checks.identify(self.services, target)
            doubted = Target(target.url, target.key, self.services.freshness.doubting(target.url))
            with contextlib.suppress(FetchError):
                await self.fetch(doubted, Priority.DEMAND, False)
            new = await self.io(self.tiers.summary, target.key)
            return b"" if new and new.checksum == old.checksum else b"changed"

        lasts = (time.time() - _PAGE_LASTS) * Version.decode(old.meta).is_passing
        since = max(self.services.settings.job.began, lasts)
        return bool((await self.services.once(f"refetched {target.key.hex()}", since, download))[0])

    def hint(self, urls: list[Url]) -> None:
        is_idle = not self._hints
        self._hints += urls[: max(0, MOST_WAITING - len(self._hints) - self.scheduler.waiting)]
        if is_idle and self._hints:
            self.spawn(self._look_up_hints())

    async def _look_up_hints(self) -> None:
        try:
            while some := self._hints[:256]:
                for target in await self.io(lookup.to_fetch, self.tiers, self._keys, some):
                    self.scheduler.request(target, Priority.BACKGROUND, _NOBODY)
                del self._hints[: len(some)]
        finally:
            self._hints.clear()

    async def _live(self) -> None:
        """Also ends when `asyncio.run` does with the cache still open, and cancels this task.

        It has no `finally`, which the collector would run in any thread and under any lock.
        """
        with contextlib.suppress(asyncio.CancelledError):
            await self._stop.wait()
        self.closed = True
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await self.scheduler.close()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.services.close()

    async def close(self) -> None:
        self._stop.set()
        await asyncio.wait([self._lifetime])

    def has_ended(self) -> bool:
        return self._lifetime.done()

    def let_go(self) -> None:
        """Call this, from any thread, before dropping an engine that may not have closed.

        It closes if its loop ever runs again. Until then it is not collected, since its clean-up
        needs that loop. An idle one whose loop has closed leaves only its task, which asyncio would
        complain of.
        """
        if self.has_ended():
            return
        if self._loop.is_closed():
            self.scheduler.drop_claims()
        if self._loop.is_closed() and not (self._tasks or self.scheduler.started):
            self._lifetime.get_coro().close()
            fork.abandon(self._lifetime)
        else:
            _unfinished.add(self)
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._end_later)
        if not self._loop.is_running():  # One that runs may be holding the pool's lock.
            self.services.threads.shutdown(wait=False)

    def _end_later(self) -> None:
        self._stop.set()
        self._lifetime.add_done_callback(lambda _: _unfinished.discard(self))


_unfinished: set[Engine] = set()
fork.abandon(_unfinished)
