"""One download, and everyone in this process who waits for it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

from aiocache.errors import CacheError
from aiocache.fetchers.base import Version
from aiocache.stores.blobs.blob import Blob
from aiocache.stores.log.records import Entry

Stored = Entry | Blob
#: In place of a claim ticket, where a tier holds a part of the object or an old copy.
LOOK_AGAIN = -1


class Beginning(NamedTuple):
    """The first bytes of a body that is being gathered in memory. `chunks` grows."""

    chunks: list[bytes]
    size: int | None
    version: Version


class Flight:
    """It is cancelled when the last of its passengers leaves, and not before."""

    __slots__ = (
        "_news",
        "downloaded",
        "elsewhere",
        "followed",
        "partial",
        "passengers",
        "progress",
        "task",
        "to_disk",
        "to_memory",
    )

    def __init__(self, run: Callable[[Flight], Coroutine[Any, Any, Stored]]) -> None:
        self.passengers = 0
        #: What passengers want, which decides where a body goes if no tier has room for it. With
        #: neither, nobody would read it and the download is given up.
        self.to_memory = self.to_disk = False
        #: Whether someone reads it as it arrives.
        self.followed = False
        #: Whether another process has the claim.
        self.elsewhere = False
        #: Bytes that this flight itself fetched, or None if it found the object cached.
        self.downloaded: int | None = None
        self.partial: Beginning | Blob | None = None
        self.progress = 0
        self._news: asyncio.Event | None = None
        self.task = asyncio.get_running_loop().create_task(run(self))

    def leave(self) -> None:
        self.passengers -= 1
        if not self.passengers:
            self.task.cancel()

    def outcome(self) -> Stored | BaseException:
        if self.task.cancelled():
            return _closed()
        return self.task.exception() or self.task.result()

    async def ride(self) -> Stored:
        """Wait for a flight that has been boarded, and leave it."""
        try:
            await asyncio.wait([self.task])
        finally:
            self.leave()
        if isinstance(outcome := self.outcome(), BaseException):
            raise outcome
        return outcome

    def advance(self) -> None:
        self.progress += 1
        if self._news is not None:
            self._news.set()
            self._news = None

    async def news(self, seen: int, timeout: float) -> None:
        """Wait until there is more than at progress `seen`."""
        if self.progress == seen and not self.task.done():
            self._news = news = self._news or asyncio.Event()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await news.wait()


class Party:
    """One caller's seats on many flights. Each is given up as it lands, since a flight keeps
    its blob open and a long list of them would use up the descriptors."""

    def __init__(self, flights: list[Flight], unpack: Callable[[Blob], Awaitable[Any]]) -> None:
        self._seats = dict(enumerate(flights))
        self._unpack = unpack
        self._results: list[Any] = [None] * len(flights)
        self._waiting = len(flights)
        self._unpacking: list[asyncio.Future[Any]] = []
        self._until_error = False
        self._over: asyncio.Future[BaseException | None] = (
            asyncio.get_running_loop().create_future()
        )

    async def outcomes(self, *, until_error: bool) -> list[Any]:
        """For each flight its entry, its unpacked blob, or its error unless that is raised."""
        self._until_error = until_error
        try:
            for position in self._seats:
                self._seats[position].task.add_done_callback(
                    functools.partial(self._landed, position)
                )
            if self._waiting and (error := await self._over):
                raise error
            return self._results
        finally:
            while self._seats:
                self._seats.popitem()[1].leave()
            for task in self._unpacking:
                task.cancel()

    def _landed(self, position: int, _: object) -> None:
        if flight := self._seats.pop(position, None):
            flight.leave()
            if isinstance(outcome := flight.outcome(), Blob):
                self._unpacking.append(asyncio.ensure_future(self._unpack(outcome)))
                self._unpacking[-1].add_done_callback(functools.partial(self._unpacked, position))
            else:
                self._settle(position, outcome)

    def _unpacked(self, position: int, task: asyncio.Future[Any]) -> None:
        self._settle(position, _closed() if task.cancelled() else task.exception() or task.result())

    def _settle(self, position: int, outcome: object) -> None:
        self._results[position] = outcome
        self._waiting -= 1
        error = outcome if self._until_error and isinstance(outcome, BaseException) else None
        if (error or not self._waiting) and not self._over.done():
            self._over.set_result(error)


def _closed() -> CacheError:
    return CacheError("This cache was closed during the download. Open a new one.")
