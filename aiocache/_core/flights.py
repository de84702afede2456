"""One download, and everyone in this process who waits for it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from aiocache.errors import CacheError
from aiocache.fetchers.base import Version
from aiocache.stores.blobs import Blob
from aiocache.stores.records import Entry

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
            return CacheError("This cache was closed during the download. Open a new one.")
        return self.task.exception() or self.task.result()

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


async def outcomes(flights: list[Flight], *, until_error: bool) -> list[Stored | BaseException]:
    """Wait for flights that have been boarded, and leave them. With `until_error` the first
    failure is raised at once."""
    landed = asyncio.get_running_loop().create_future()
    waiting = len(flights)

    def on_done(task: asyncio.Task[Stored]) -> None:
        nonlocal waiting
        waiting -= 1
        failed = until_error and not task.cancelled() and task.exception()
        if (failed or not waiting) and not landed.done():
            landed.set_result(failed)

    try:
        for flight in flights:
            flight.task.add_done_callback(on_done)
        if flights and (error := await landed):
            raise error
        return [flight.outcome() for flight in flights]
    finally:
        for flight in flights:
            flight.leave()
