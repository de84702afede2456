"""Waiting on the loop for downloads, with one future for a whole batch."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from aiocache._core.keys import Target
from aiocache._core.schedule.pending import (
    PendingDownload,
    Priority,
    Stored,
    Waiter,
    closed_meanwhile,
)
from aiocache._core.schedule.scheduler import Scheduler
from aiocache.fetchers.http import dead_links
from aiocache.stores.blobs.blob import Blob


class BatchWaiter(Waiter):
    """It lets go of each download as that finishes, since a download keeps its blob open and a long
    list of them would use up the descriptors. Blobs go to `unpack`, if there is one."""

    def __init__(
        self,
        scheduler: Scheduler,
        *,
        until_error: bool,
        unpack: Callable[[Blob], Awaitable[Any]] | None = None,
    ) -> None:
        self.shares = dead_links.optional.get()
        self._scheduler = scheduler
        self._until_error = until_error
        self._unpack = unpack
        self._positions: dict[PendingDownload, list[int]] = {}
        self._results: list[Any] = []
        self._missing = 0
        self._unpacking: list[asyncio.Future[Any]] = []
        self._over: asyncio.Future[BaseException | None] = (
            asyncio.get_running_loop().create_future()
        )

    def add(
        self,
        target: Target,
        priority: Priority,
        job: Callable[[PendingDownload], Coroutine[Any, Any, Stored]] | None = None,
    ) -> PendingDownload:
        download = self._scheduler.request(target, priority, self, job)
        self._positions.setdefault(download, []).append(len(self._results))
        self._results.append(None)
        self._missing += 1
        return download

    def skip(self) -> None:
        """The next outcome is None."""
        self._results.append(None)

    async def outcomes(self) -> list[Any]:
        """In the order added. With `until_error`, the first error is raised instead."""
        try:
            if self._missing and (error := await self._over):
                raise error
            return self._results
        finally:
            while self._positions:
                download, positions = self._positions.popitem()
                for _ in positions:
                    self._scheduler.leave(download, self)
            for task in self._unpacking:
                task.cancel()
            self._results = []

    def finished(self, download: PendingDownload) -> None:
        position, outcome = (positions := self._positions[download]).pop(), download.outcome
        if not positions:
            del self._positions[download]
        if self._unpack is not None and isinstance(outcome, Blob):
            self._unpacking.append(asyncio.ensure_future(self._unpack(outcome)))
            self._unpacking[-1].add_done_callback(functools.partial(self._unpacked, position))
        else:
            self._settle(position, outcome)

    def _unpacked(self, position: int, task: asyncio.Future[Any]) -> None:
        failure = closed_meanwhile() if task.cancelled() else task.exception()
        self._settle(position, failure or task.result())

    def _settle(self, position: int, outcome: object) -> None:
        if not self._over.done():
            self._results[position] = outcome
            self._missing -= 1
            error = outcome if self._until_error and isinstance(outcome, BaseException) else None
            if error or not self._missing:
                self._over.set_result(error)
