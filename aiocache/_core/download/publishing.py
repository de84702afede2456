"""Handing downloads to the tiers, all those of one turn of the loop under one hold of the lock."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiocache.stores.log.records import Entry

#: A busy lock is tried again this often, a millisecond apart, before a thread waits for it.
_TRIES = 50


class Publisher:
    def __init__(self, store_many: Callable[..., int], io: Callable[..., Awaitable[Any]]) -> None:
        #: Like `Tiers.store_many`.
        self.store_many = store_many
        self._io = io
        self._loop = asyncio.get_running_loop()
        self._items: list[tuple[Entry, int]] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._task: asyncio.Task[None] | None = None

    def store(self, entry: Entry, version: int) -> asyncio.Future[None]:
        """Done when other processes can find the entry, or when no tier would take it."""
        stored = self._loop.create_future()
        self._items.append((entry, version))
        self._waiters.append(stored)
        if self._task is None:
            self._task = self._loop.create_task(self._run())
        return stored

    async def _run(self) -> None:
        busy = 0
        try:
            while items := self._items[:]:
                try:
                    count = self.store_many(items, quick=True)
                    if count < 0 and busy < _TRIES:
                        busy += 1
                        await asyncio.sleep(0.001)
                        continue
                    if count <= 0:
                        count = await self._io(lambda: self.store_many(items, quick=False))
                except Exception as error:
                    self._settle(len(items), error)
                else:
                    self._settle(count, None)
                busy = 0
        finally:
            self._task = None

    def _settle(self, count: int, error: Exception | None) -> None:
        for waiter in self._waiters[:count]:
            if not waiter.done():
                waiter.set_result(None) if error is None else waiter.set_exception(error)
        del self._items[:count], self._waiters[:count]

    async def close(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task])
