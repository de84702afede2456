"""Handing downloads to the tiers, many under one hold of the lock."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiocache._process import loop_thread
from aiocache.stores.log.records import Entry
from aiocache.stores.mover import Item, LockBusy
from aiocache.stores.tiers import Tiers

#: A busy lock is tried again this often, a millisecond apart, before a thread waits for it.
_TRIES = 50
#: Seconds for which our own loop waits for the lock itself, as a user's loop never does. Replies
#: then stay in their sockets, and do not pile up in buffers that are no longer in the cache.
_WAIT = 0.02

Lane = int | Exception | None
#: It is given its subject, the entry, and the lane as `Tiers.store_many` gives it, or an error.
Done = Callable[[Any, Entry, Lane], None]


class Publisher:
    def __init__(self, tiers: Tiers, io: Callable[..., Awaitable[Any]]) -> None:
        self._tiers = tiers
        self._io = io
        self._loop = asyncio.get_running_loop()
        self.items: list[Item] = []
        self._done: list[tuple[Done, object]] = []
        self._task: asyncio.Task[None] | None = None
        #: The bytes added since the last `flush`.
        self.size = 0
        self._straight_to_disk = self._are_read_later = False
        self._wait = _WAIT if loop_thread.is_current() else 0

    def write_straight_to_disk(self) -> None:
        """For a process in which nobody reads what is fetched. Shared memory would only be a second
        copy, and push out what a running job is reading."""
        self._straight_to_disk = self._tiers.disk is not None

    def add(
        self, entry: Entry, version: int, done: Done, subject: object, is_read_later: bool = False
    ) -> None:
        """After a `flush`, `done` is called once other processes can find the entry."""
        self._are_read_later = is_read_later and (self._are_read_later or not self.items)
        self.items.append((entry, version))
        self._done.append((done, subject))
        self.size += len(entry.data)

    async def store(self, entry: Entry, version: int) -> None:
        stored = self._loop.create_future()
        if not self.size:
            self._loop.call_soon(self.flush)
        self.add(entry, version, _settle_future, stored)
        if not self._tiers.stays(await stored):
            self._tiers.remember(entry, version)

    def flush(self) -> None:
        self.size = 0
        if self.items and self._task is None and (self._store_now() is None or self.items):
            # Not by the loop's factory: an eager task could end before it is noted here.
            self._task = asyncio.Task(self._store_rest())

    def _store_now(self) -> int | None:
        """How many could be stored with no wait, or None if the lock is busy."""
        if self._straight_to_disk or self._overflows():
            return 0
        lanes: Sequence[Lane]
        try:
            lanes = self._tiers.store_many(self.items, quick=True, wait=self._wait)
        except LockBusy:
            return None
        except Exception as error:
            lanes = [error] * len(self.items)
        self._settle(lanes)
        return len(lanes)

    def _overflows(self) -> bool:
        return self._are_read_later and self._tiers.overflow.is_due_on_disk()

    async def _store_rest(self) -> None:
        busy = 0
        try:
            while self.items:
                if (count := self._store_now()) is None and busy < _TRIES:
                    busy += 1
                    await asyncio.sleep(0.001)
                elif not count:
                    busy = 0
                    self._settle(await self._io(self._store_slowly, self.items[:]))
        finally:
            self._task = None

    def _store_slowly(self, items: list[Item]) -> Sequence[Lane]:
        try:
            if self._straight_to_disk:
                return self._tiers.store_on_disk(items)
            if self._overflows() and None not in (lanes := self._tiers.store_on_disk(items)):
                return lanes
            return self._tiers.store_many(items, quick=False)
        except Exception as error:
            return [error] * len(items)

    def _settle(self, lanes: Sequence[Lane]) -> None:
        count = len(lanes)
        items, calls = self.items[:count], self._done[:count]
        del self.items[:count], self._done[:count]
        for (entry, _), (done, subject), lane in zip(items, calls, lanes, strict=True):
            done(subject, entry, lane)

    async def close(self) -> None:
        self.flush()
        if self._task is not None:
            await asyncio.wait([self._task])


def _settle_future(stored: asyncio.Future[int | None], _: Entry, lane: Lane) -> None:
    if stored.done():
        return
    if isinstance(lane, Exception):
        stored.set_exception(lane)
    else:
        stored.set_result(lane)
