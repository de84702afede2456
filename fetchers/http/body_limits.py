"""What bodies take beyond their connection: memory if gathered whole, else open files."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterator

from aiocache._sizes import MIB
from aiocache.fetchers.base import Body

_ROOM = 32 * MIB
#: A body that has been silent this long stops counting. It may be waiting for a connection that is
#: held by one who waits for its room.
_SILENCE = 0.5
#: Large downloads from one host that nobody is waiting for. More would only share the same link.
_IN_BACKGROUND = 32


class Share:
    def __init__(self, size: int) -> None:
        self.size = size
        self.silent_since = math.inf

    async def read(self, body: Body) -> bytes:
        self.silent_since = time.monotonic()
        try:
            return await body.read()
        finally:
            self.silent_since = math.inf


class BodyMemory:
    """One host's memory. First come, first served."""

    def __init__(self) -> None:
        self._shares: set[Share] = set()
        self._turn = asyncio.Lock()
        self._returned = asyncio.Event()

    @contextlib.asynccontextmanager
    async def share(self, size: int) -> AsyncIterator[Share]:
        async with self._turn:
            while self._taken() + size > _ROOM:
                self._returned.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SILENCE / 4):
                        await self._returned.wait()
        self._shares.add(share := Share(size))
        try:
            yield share
        finally:
            self._shares.remove(share)
            self._returned.set()

    def _taken(self) -> int:
        recent = time.monotonic() - _SILENCE
        return sum(share.size for share in self._shares if share.silent_since > recent)


class LargeDownloads:
    """Counts large downloads. Until a reply comes, nobody knows that a request is for one."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._taken: collections.Counter[object] = collections.Counter()
        self._freed = asyncio.Event()

    def is_free(self, host: object, *, background: bool) -> bool:
        free = self._most - self._taken.total()
        return self._taken[host] < min(free, _IN_BACKGROUND) if background else free > 0

    async def wait(self) -> None:
        """Until it is worth asking again."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SILENCE):
                await self._freed.wait()

    @contextlib.contextmanager
    def take(self, host: object) -> Iterator[None]:
        self._taken[host] += 1
        try:
            yield
        finally:
            self._taken -= collections.Counter([host])
            self._freed.set()
            self._freed.clear()
