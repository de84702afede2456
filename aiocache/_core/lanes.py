"""Filling a blob from one connection or several."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import time

from aiofiles.os import wrap

from aiocache._core.flights import Flight
from aiocache._core.services import Services
from aiocache._sizes import MIB
from aiocache.fetchers.base import Body, Changed, NoRanges, Request, Version
from aiocache.stores import large
from aiocache.stores.blobs import BLOCK, Blob

#: Objects from this size on are fetched over several connections, in parts taken in order.
PARALLEL_FROM = 32 * MIB
LANES = 8
#: What a connection gathers before it writes, unless that takes longer than `_LINGER` seconds.
_WRITE, _LINGER = MIB, 0.02

# A block and its checksum are written in one hop, which a file from `aiofiles.open` cannot do.
_write = wrap(large.write)


class Filler:
    def __init__(self, services: Services, flight: Flight | None, url: str, blob: Blob) -> None:
        self._services = services
        self._flight = flight
        self._url = url
        self._blob = blob
        self._version = Version.decode(blob.meta)
        self.received = 0

    async def pour(self, body: Body, offset: int, stop: int | None, held: bytes = b"") -> int:
        """Write `held` and then the body, from `offset` to `stop` or its end. Returns where to."""
        buffers, ended = self._services.buffers, False
        while not ended:
            # Wait for the first bytes before taking memory, so that a stalled host holds none.
            chunks = [held, await body.read()]
            await buffers.take(_WRITE)
            try:
                size, due = len(held) + len(chunks[1]), time.monotonic() + _LINGER
                left = 1 << 62 if stop is None else stop - offset
                while chunks[-1] and size < min(_WRITE, left) and time.monotonic() < due:
                    chunks.append(await body.read())
                    size += len(chunks[-1])
                ended = not chunks[-1] or size >= left
                data = memoryview(b"".join(chunks))
                count = min(size, left) if ended else size // BLOCK * BLOCK
                held = bytes(data[count:])
                del chunks
                if count:
                    await self._store(offset, data[:count])
                del data
            finally:
                buffers.give_back(_WRITE)
            offset += count
        if stop is not None and offset != stop:
            raise Changed
        return offset

    async def _store(self, offset: int, data: memoryview) -> None:
        services = self._services
        await _write(services.tiers, self._blob, offset, data, executor=services.threads)
        self.received += len(data)
        if self._flight is not None:
            self._flight.advance()

    async def fill(self, gaps: list[tuple[int, int]], lead: Body | None = None) -> None:
        """Fetch `gaps` by ranges. `lead` is an open response that starts where the first does."""
        assert self._blob.size is not None
        step = min(32, max(8, self._blob.size // LANES // MIB)) * MIB
        parts = collections.deque(
            (start, min(start + step, stop))
            for low, stop in gaps
            for start in range(low, stop, step)
        )
        lanes = [self._lane(parts, lead if not n else None) for n in range(min(LANES, len(parts)))]
        tasks = [asyncio.create_task(lane) for lane in lanes]
        try:
            await asyncio.gather(*tasks)
            return
        except NoRanges:
            pass
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await self._fill_whole()

    async def _lane(self, parts: collections.deque[tuple[int, int]], body: Body | None) -> None:
        while parts:
            start, stop = parts.popleft()
            await self.fetch(start, stop, body)
            body = None

    async def fetch(self, start: int, stop: int, body: Body | None = None) -> None:
        body = body or await self._services.open(Request(self._url, start, stop, self._version))
        with contextlib.closing(body):
            if body.size != self._blob.size:
                raise Changed
            await self.pour(body, start, stop)

    async def _fill_whole(self) -> None:
        body = await self._services.open(Request(self._url, expect=self._version))
        with contextlib.closing(body):
            if body.size != self._blob.size or body.version.validator != self._version.validator:
                raise Changed
            await self.pour(body, 0, self._blob.size)
