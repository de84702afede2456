"""Filling a blob from one connection or several.

The *lead* is the reply that began the download. Unless its request was bounded, it offers the whole
object, and cutting it wastes what the origin has on its way. So it goes on through every part that
no other connection has taken.

A URL that may expire cannot be asked for part after part. The other connections then each open one
long *share* at once, and the lead is cut only if all the shares beyond it are being answered.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from aiocache._core.schedule.pending import PendingDownload, Priority
from aiocache._core.services import Services
from aiocache._sizes import MIB
from aiocache.errors import FetchError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Body, Changed, NoRanges, Request, Version
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import BLOCK, Blob

Span = tuple[int, int]
#: Given where a body is about to stop, it returns where it should.
Further = Callable[[int], int]

#: Connections for one object, and those that all of a host's objects may have beyond one each.
CONNECTIONS, _EXTRA_PER_HOST = 8, 28
#: Bytes that may wait for the disk: of one connection, and of all in the process.
_BACKLOG, _ALL_BACKLOGS = 2 * MIB, 16 * MIB
#: Seconds between looks at whether to add connections, and that a reader may wait for a lone one.
_TICK, _PATIENCE = 0.1, 0.4
#: Slow ticks in a row that show a slow host, and not just a busy machine.
_SLOW_TICKS = 6
#: A connection that waits for the disk this part of the time is not what limits its download.
_DISK_BOUND = 0.15


@dataclasses.dataclass(eq=False)
class _Share:
    span: Span
    is_answered: bool = False
    task: asyncio.Task[None] = dataclasses.field(init=False)


class BlobFiller:
    def __init__(
        self, services: Services, pending: PendingDownload | None, url: str, blob: Blob
    ) -> None:
        self._services = services
        self._pending = pending
        self._url = url
        self._host = services.limits.host_of(url)
        self._blob = blob
        self._version = Version.decode(blob.meta)
        self._parts: collections.deque[Span] = collections.deque()
        #: Those that the lead could still take over.
        self._shares: collections.deque[_Share] = collections.deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._began, self._waited_for_disk = time.monotonic(), 0.0
        self.received = 0

    async def write_body(
        self,
        body: Body,
        offset: int,
        stop: int | None,
        held: bytes = b"",
        further: Further | None = None,
    ) -> int:
        """Write `held` and then the body, from `offset` to `stop` or its end. Returns where to."""
        writer = _BlockWriter(self, offset, held)
        try:
            while writer.end != stop and (chunk := await body.read()):
                while further and stop is not None and writer.end + len(chunk) >= stop:
                    before, stop = stop, further(stop)
                    further = None if stop == before else further
                writer.add(chunk if stop is None else chunk[: stop - writer.end])
                if writer.waiting > min(
                    _BACKLOG, _ALL_BACKLOGS / (self._services.limits.active + 1)
                ):
                    began = time.monotonic()
                    await writer.drain()
                    self._waited_for_disk += time.monotonic() - began
            if stop not in (None, writer.end):
                raise Changed
            await writer.drain(last=True)
        finally:
            await writer.settle()
        return writer.end

    async def store(self, offset: int, data: memoryview) -> None:
        services = self._services
        await services.io(placement.write, services.tiers, self._blob, offset, data)
        self.received += len(data)
        if self._pending is not None:
            self._pending.advance()

    async def fill(self, gaps: list[Span], lead: Body | None = None) -> None:
        """Fetch `gaps` by ranges. With a `lead`, the one gap is the whole object."""
        self._parts.extend(self._split(gaps, lead is None and urls.may_expire(self._url)))
        try:
            await self._fetch_parts(lead)
        except NoRanges:
            body = await self._services.open(Request(self._url, expect=self._version))
            await self.fetch(0, self._blob.size or 0, body)

    def _split(self, gaps: list[Span], all_at_once: bool) -> Iterator[Span]:
        most = min(32, max(8, (self._blob.size or 0) // CONNECTIONS // MIB))
        followed = self._pending is not None and self._pending.is_followed
        if all_at_once:
            missing = sum(stop - start for start, stop in gaps)
            most = max(most, missing // max(1, CONNECTIONS + 1 - len(gaps)) // MIB + 1)
            followed = False
        for start, stop in gaps:
            while start < stop:
                # Short parts at first let a reader go at full pace almost at once.
                step = min(most, max(4, start // CONNECTIONS // MIB)) if followed else most
                yield start, min(start + step * MIB, stop)
                start += step * MIB

    async def _fetch_parts(self, lead: Body | None) -> None:
        tasks, pending, slow = self._tasks, self._pending, 0
        is_uncut = lead is not None and lead.reach is None
        add = self._add_shares if is_uncut and urls.may_expire(self._url) else self._add_tasks
        # Look-ahead has other objects on their way, so one connection for each may well do.
        is_alone = is_uncut and pending is not None and any(w.will_read for w in pending.waiters)
        try:
            if self._parts:
                tasks.add(asyncio.create_task(self._fetch_from(self._parts.popleft(), lead)))
            while tasks:
                if not is_alone:
                    add()
                before = self.received
                done, _ = await asyncio.wait(
                    tasks, timeout=_TICK, return_when=asyncio.FIRST_EXCEPTION
                )
                for task in done:
                    if not task.cancelled():
                        task.result()
                tasks -= done
                slow = slow + 1 if is_alone and self._is_slow(self.received - before) else 0
                if slow >= (1 if self._host.has_held_up else _SLOW_TICKS):
                    is_alone, self._host.has_held_up = False, True
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            tasks.clear()

    def _is_slow(self, gained: int) -> bool:
        """Whether readers have to wait, and more connections would spare them much of that. The
        last tick has `gained` so many bytes."""
        assert self._pending is not None and self._blob.size is not None
        return (
            (self._pending.priority is Priority.DEMAND or self._host.has_held_up)
            and self._waited_for_disk < _DISK_BOUND * (time.monotonic() - self._began)
            and (self._blob.size - self.received) * _TICK > gained * _PATIENCE
        )

    def _spare_connections(self) -> int:
        return min(CONNECTIONS - len(self._tasks), _EXTRA_PER_HOST - self._host.extra_connections)

    def _on_extra_connection(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        host = self._host

        def give_back(_: object) -> None:
            host.extra_connections -= 1

        host.extra_connections += 1
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(give_back)
        return task

    def _add_tasks(self) -> None:
        while self._parts and self._spare_connections() > 0:
            self._on_extra_connection(self._fetch_from(self._parts.popleft(), None))

    def _add_shares(self) -> None:
        count, size = self._spare_connections(), self._blob.size or 0
        if count <= 0 or not self._parts or self._parts[-1][1] != size:
            return
        taken, done = self._parts[0][0], self.received // MIB * MIB
        step = max(8, (size - done) // (count + 1) // MIB + 1) * MIB
        starts = range(max(taken, done + step), size, step)
        self._parts.clear()
        if taken < (first := starts[0] if starts else size):
            self._parts.append((taken, first))
        # If the host's turns are few, those furthest from the lead should have them.
        for start in reversed(starts):
            self._shares.appendleft(share := _Share((start, min(start + step, size))))
            share.task = self._on_extra_connection(self._fetch_share(share))

    async def _fetch_share(self, share: _Share) -> None:
        try:
            body = await self._services.open(Request(self._url, *share.span, self._version))
            share.is_answered = True
            await self.fetch(*share.span, body)
        except (FetchError, NoRanges, Changed):
            share.is_answered = False
            if share not in self._shares:
                raise

    def _lead_further(self, stop: int) -> int:
        if self._parts and self._parts[0][0] == stop:
            return self._parts.popleft()[1]
        if all(share.is_answered for share in self._shares):
            self._shares.clear()
            return stop
        (share := self._shares.popleft()).task.cancel()
        return share.span[1]

    async def _fetch_from(self, part: Span, lead: Body | None) -> None:
        start, stop = part
        if lead is not None and lead.reach is not None and lead.reach < stop:
            await self.fetch(start, lead.reach, lead)
            start, lead = lead.reach, None
        is_uncut = lead is not None and lead.reach is None
        await self.fetch(start, stop, lead, self._lead_further if is_uncut else None)
        while self._parts:
            # A reader far ahead may have fetched some of it meanwhile.
            if missing := await self._services.io(self._trim, *self._parts.popleft()):
                await self.fetch(*missing)

    def _trim(self, start: int, stop: int) -> Span | None:
        missing = [n for n, sum_ in enumerate(self._blob.checksums(start, stop)) if not sum_]
        if not missing:
            return None
        return start + missing[0] * BLOCK, min(stop, start + (missing[-1] + 1) * BLOCK)

    async def fetch(
        self, start: int, stop: int, body: Body | None = None, further: Further | None = None
    ) -> None:
        body = body or await self._services.open(Request(self._url, start, stop, self._version))
        with contextlib.closing(body):
            if body.size != self._blob.size:
                raise Changed
            await self.write_body(body, start, stop, further=further)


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
