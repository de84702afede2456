"""Downloads on one event loop: once per process by flights, once per machine by claims."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any

from aiocache._core.download.digests import is_wanted
from aiocache._core.download.large import NotKept
from aiocache._core.download.ranges import RangeDownload, claim_key
from aiocache._core.download.small import Download
from aiocache._core.keys import Keys, Target
from aiocache._core.schedule.background import Background
from aiocache._core.schedule.flights import Flight, Party, Stored
from aiocache._core.schedule.services import Services
from aiocache._core.settings import Settings
from aiocache._process import fork
from aiocache.errors import CacheError
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.tiers import ANY_TIME, Summary, Tiers

#: A miss, with the claim ticket that was read before it.
Miss = tuple[Target, int]
#: Flights that one call keeps going at a time. Each holds a claim while it waits for its turn.
_AT_ONCE = 2048


class Engine(Services):
    def __init__(self, settings: Settings, keys: Keys, tiers: Tiers) -> None:
        super().__init__(settings, tiers)
        self.closed = False
        self._flights: dict[Hashable, Flight] = {}
        self.background = Background(self, keys, self.board, self._flights)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stop = asyncio.Event()
        self._keeper = asyncio.create_task(self._keep(), name="aiocache")

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        """Run work that nobody waits for. It ends with the engine."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def board(self, target: Target, ticket: int) -> Flight:
        """Join the object's flight, starting it if need be. The caller must `leave` it."""
        version = self.tiers.version(target.key)
        run = functools.partial(self._whole, target, ticket, version)
        return self._board((target.key, version, target.sha256), run)

    def _board(
        self, name: Hashable, run: Callable[[Flight], Coroutine[Any, Any, Stored]]
    ) -> Flight:
        flight = self._flights.get(name)
        if flight is None or not flight.passengers or flight.task.done():
            flight = self._flights[name] = Flight(run)
            self._tasks.add(flight.task)
            flight.task.add_done_callback(functools.partial(self._landed, name, flight))
        flight.passengers += 1
        return flight

    def _landed(self, name: Hashable, flight: Flight, task: asyncio.Task[Stored]) -> None:
        if self._flights.get(name) is flight:
            del self._flights[name]
        self._tasks.discard(task)
        if not task.cancelled() and isinstance(task.exception(), CacheError):
            self.counts[Count.failures] += 1
        flight.partial = None
        flight.advance()

    async def fetch(self, miss: Miss, *, to_disk: bool = False) -> Stored:
        while True:
            # `NotKept` means that we joined a background flight just as it gave up.
            with contextlib.suppress(NotKept):
                return await self._board_to_read(miss, to_disk).ride()

    def _board_to_read(self, miss: Miss, to_disk: bool = False) -> Flight:
        flight = self.board(*miss)
        flight.to_disk |= to_disk
        flight.to_memory |= not to_disk
        return flight

    async def fetch_many(
        self,
        misses: list[Miss],
        *,
        until_error: bool,
        unpack: Callable[[Blob], Awaitable[Any]] | None = None,
    ) -> list[Stored | bytes | BaseException]:
        """A blob goes to `unpack`. By default it is read at once, unless it proves damaged."""
        results: list[Stored | bytes | BaseException] = []
        while some := misses[len(results) : len(results) + _AT_ONCE]:
            party = Party([self._board_to_read(miss) for miss in some], unpack or self._unpack)
            with contextlib.suppress(NotKept):
                found = await party.outcomes(until_error=until_error)
                if not any(isinstance(each, NotKept) for each in found):
                    results += found
        return results

    async def _unpack(self, blob: Blob) -> Blob | bytes:
        try:
            return await self.io(blob.read, 0, blob.size or 0)
        except (Damaged, Missing):
            return blob

    async def fetch_range(self, target: Target, start: int, stop: int | None) -> Stored:
        key = claim_key(target, start, stop)

        async def run(flight: Flight) -> Stored:
            await self.claim(key)
            try:
                return await RangeDownload(self, flight, target).fetch(start, stop)
            finally:
                self.claimant.release(key)

        flight = self._board((key, self.tiers.version(key)), run)
        flight.to_memory = True
        return await flight.ride()

    async def claim(self, key: bytes) -> None:
        while not self.claimant.try_claim(key):
            await self.claimant.wait(key)

    async def _whole(self, target: Target, ticket: int, version: int, flight: Flight) -> Stored:
        tiers, key = self.tiers, target.key
        while not self.claimant.try_claim(key):
            flight.elsewhere = True
            flight.advance()
            await self.claimant.wait(key)
            if target.sha256 is None and (entry := tiers.peek_quick(key, target.since)):
                return entry
            version = tiers.version(key)
        flight.elsewhere = False
        try:
            old = partial = None
            if ticket != tiers.claims.ticket(key) or target.since != ANY_TIME:
                if target.sha256 is None and (entry := tiers.peek_quick(key, target.since)):
                    return entry
                version = tiers.version(key)
                found, old, partial = await self.io(_look, tiers, target)
                if found is not None:
                    return found
            return await Download(self, flight, target, version).whole(old, partial)
        finally:
            self.claimant.release(key)

    async def _keep(self) -> None:
        """Also runs when `asyncio.run` ends with the cache still open, and cancels this task.

        It has no `finally`, which the collector would run in any thread and under any lock.
        """
        with contextlib.suppress(asyncio.CancelledError):
            await self._stop.wait()
        self.closed = True
        waiting: list[Awaitable[Any]] = [*self._tasks, *self.background.close()]
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        await super().close()

    async def close(self) -> None:
        self._stop.set()
        await asyncio.wait([self._keeper])

    def has_ended(self) -> bool:
        return self._keeper.done()

    def let_go(self) -> None:
        """Call this, from any thread, before dropping an engine that may not have closed.

        It closes if its loop ever runs again. Downloads that were under way are never collected,
        since their clean-up needs that loop.
        """
        if self.has_ended():
            return
        if self._tasks:
            fork.abandon(self)
        self._keeper._log_destroy_pending = False  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._stop.set)
        if not self._loop.is_running():  # One that runs may be holding the pool's lock.
            self.threads.shutdown(wait=False)


def _look(tiers: Tiers, target: Target) -> tuple[Stored | None, Summary | None, Blob | None]:
    """The object if it will do; else an old copy's summary, or a blob to continue."""
    found = tiers.peek(target.key, target.since, partial=True)
    if isinstance(found, Blob) and not found.is_complete():
        return None, None, found
    if found is not None and is_wanted(found, target):
        return found, None, None
    return None, tiers.summary(target.key), None
