"""Memory for the bodies of one host that are gathered whole before they are stored."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator

from aiocache._sizes import MIB
from aiocache.fetchers.base import Body

_ROOM = 32 * MIB
#: A body that has been silent this long stops counting. It may be waiting for a connection that is
#: held by one who waits for its room.
_SILENCE = 0.5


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


class Room:
    """First come, first served."""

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
