"""Filling a blob from one connection or several."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import Iterator

from aiofiles.os import wrap

from aiocache._core.schedule.pending import PendingDownload
from aiocache._core.services import Services
from aiocache._sizes import MIB
from aiocache.fetchers.base import Body, Changed, NoRanges, Request, Version
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import BLOCK, Blob

Span = tuple[int, int]

#: Objects from this size on are fetched over several connections, in parts taken in order.
PARALLEL_FROM = 32 * MIB
#: Connections for one object, and those that all of a host's objects may have beyond one each.
CONNECTIONS, _EXTRA_PER_HOST = 8, 28
#: Bytes that may wait for the disk: of one connection, and of all in the process.
_BACKLOG, _ALL_BACKLOGS = 2 * MIB, 16 * MIB

# A block and its checksum are written in one hop, which a file from `aiofiles.open` cannot do.
_write = wrap(placement.write)


class BlobFiller:
    def __init__(
        self, services: Services, pending: PendingDownload | None, url: str, blob: Blob
    ) -> None:
        self._services = services
        self._pending = pending
        self._url = url
        self._blob = blob
        self._version = Version.decode(blob.meta)
        self._parts: collections.deque[Span] = collections.deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self.received = 0

    async def write_body(self, body: Body, offset: int, stop: int | None, held: bytes = b"") -> int:
        """Write `held` and then the body, from `offset` to `stop` or its end. Returns where to."""
        writer = _BlockWriter(self, offset, held)
        try:
            while writer.end != stop and (chunk := await body.read()):
                writer.add(chunk if stop is None else chunk[: stop - writer.end])
                if writer.waiting > min(
                    _BACKLOG, _ALL_BACKLOGS / (self._services.limits.active + 1)
                ):
                    await writer.drain()
            if stop not in (None, writer.end):
                raise Changed
            await writer.drain(last=True)
        finally:
            await writer.settle()
        return writer.end

    async def store(self, offset: int, data: memoryview) -> None:
        services = self._services
        await _write(services.tiers, self._blob, offset, data, executor=services.threads)
        self.received += len(data)
        if self._pending is not None:
            self._pending.advance()

    async def fill(self, gaps: list[Span], lead: Body | None = None) -> None:
        """Fetch `gaps` by ranges. `lead` is an open response that starts where the first does."""
        host = self._services.limits.host_of(self._url)
        if lead is not None and host.extra_connections >= _EXTRA_PER_HOST:
            return await self.fetch(*gaps[0], lead)
        self._parts.extend(self._split(gaps))
        try:
            await self._fetch_parts(lead)
        except NoRanges:
            body = await self._services.open(Request(self._url, expect=self._version))
            await self.fetch(0, self._blob.size or 0, body)

    def _split(self, gaps: list[Span]) -> Iterator[Span]:
        most = min(32, max(8, (self._blob.size or 0) // CONNECTIONS // MIB))
        followed = self._pending is not None and self._pending.is_followed
        for start, stop in gaps:
            while start < stop:
                # Short parts at first let a reader go at full pace almost at once.
                step = min(most, max(4, start // CONNECTIONS // MIB)) if followed else most
                yield start, min(start + step * MIB, stop)
                start += step * MIB

    async def _fetch_parts(self, lead: Body | None) -> None:
        tasks = self._tasks
        try:
            if self._parts:
                tasks.add(asyncio.create_task(self._fetch_from(self._parts.popleft(), lead)))
            while tasks:
                self._add_tasks()
                done, _ = await asyncio.wait(tasks, timeout=1, return_when=asyncio.FIRST_EXCEPTION)
                for task in done:
                    task.result()
                tasks -= done
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            tasks.clear()

    def _add_tasks(self) -> None:
        host = self._services.limits.host_of(self._url)

        def give_back(_: object) -> None:
            host.extra_connections -= 1

        while (
            self._parts
            and len(self._tasks) < CONNECTIONS
            and host.extra_connections < _EXTRA_PER_HOST
        ):
            host.extra_connections += 1
            self._tasks.add(
                task := asyncio.create_task(self._fetch_from(self._parts.popleft(), None))
            )
            task.add_done_callback(give_back)

    async def _fetch_from(self, part: Span, body: Body | None) -> None:
        await self.fetch(*part, body)
        while self._parts:
            # A reader far ahead may have fetched some of it meanwhile.
            if missing := await self._services.io(self._trim, *self._parts.popleft()):
                await self.fetch(*missing)

    def _trim(self, start: int, stop: int) -> Span | None:
        missing = [n for n, sum_ in enumerate(self._blob.checksums(start, stop)) if not sum_]
        if not missing:
            return None
        return start + missing[0] * BLOCK, min(stop, start + (missing[-1] + 1) * BLOCK)

    async def fetch(self, start: int, stop: int, body: Body | None = None) -> None:
        body = body or await self._services.open(Request(self._url, start, stop, self._version))
        with contextlib.closing(body):
            if body.size != self._blob.size:
                raise Changed
            await self.write_body(body, start, stop)


class _BlockWriter:
    """Writes whole blocks as soon as the last write has ended, while more of the body is read.

    So a reader never waits for bytes that have arrived, and a stalled host holds no memory.
    """

    def __init__(self, filler: BlobFiller, offset: int, held: bytes) -> None:
        self._filler = filler
        self._chunks: list[bytes] = []
        self._writing: asyncio.Task[None] | None = None
        self.end, self.waiting = offset, 0
        self.add(held)

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self.waiting += len(chunk)
        self.end += len(chunk)
        if self.waiting >= BLOCK and (self._writing is None or self._writing.done()):
            self._start(BLOCK)

    def _start(self, unit: int) -> None:
        if self._writing is not None:
            self._writing.result()
        self._writing = asyncio.create_task(self._write(unit))

    async def _write(self, unit: int) -> None:
        while count := self.waiting // unit * unit:
            offset, data = self.end - self.waiting, b"".join(self._chunks)
            self._chunks = [data[count:]] if count < len(data) else []
            self.waiting -= count
            await self._filler.store(offset, memoryview(data)[:count])

    async def drain(self, *, last: bool = False) -> None:
        if self._writing is not None:
            await asyncio.shield(self._writing)
        if last and self.waiting:
            self._start(1)
            await self.drain()

    async def settle(self) -> None:
        """What has arrived is kept, and nothing is written once the claim has been given up."""
        if self._writing is not None:
            with contextlib.suppress(Exception):
                await self._writing
