"""Ranges of one edition of an archive, with neighbours merged into one request."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, NamedTuple

from aiocache._core.archives.editions import Edition
from aiocache._core.schedule.pending import Stored
from aiocache._core.services import Services
from aiocache._sizes import KIB, MIB
from aiocache.fetchers.base import Changed, NoRanges, Request
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import Blob, Damaged, Missing

#: Ranges up to this size wait so many seconds for their neighbours. Larger ones are streamed.
_LARGEST_MERGED, _GATHER = 512 * KIB, 0.001
#: One request may pass over gaps of this size, and ends at that one.
_GAP, _LONGEST_RUN = 4 * KIB, 2 * MIB

Chunks = AsyncGenerator[bytes, None]


class _Wanted(NamedTuple):
    start: int
    stop: int
    result: asyncio.Future[bytes]


class Spans:
    """Reads raise `Changed` if the edition can no longer be had, and `NoRanges` if its source turns
    out to give only the whole."""

    def __init__(
        self,
        services: Services,
        edition: Edition,
        whole: Stored | None,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        """With a `whole` copy, the source is not asked."""
        self._services = services
        self._edition = edition
        self._whole = whole
        self._spawn = spawn
        self._wanted: list[_Wanted] = []

    async def chunks(self, start: int, stop: int) -> Chunks:
        if self._whole is not None:
            for at in range(start, stop, MIB):
                yield await self._from_copy(self._whole, at, min(stop, at + MIB))
        elif stop - start <= _LARGEST_MERGED:
            yield await self._merged(start, stop)
        else:
            async with contextlib.aclosing(self._download(start, stop)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def read(self, start: int, stop: int) -> bytearray:
        data = bytearray()
        async for chunk in self.chunks(start, stop):
            data += chunk
        return data

    async def _from_copy(self, whole: Stored, start: int, stop: int) -> bytes:
        if not isinstance(whole, Blob):
            return whole.data[start:stop]
        try:
            return await self._services.io(whole.read, start, stop)
        except (Damaged, Missing):
            await self._services.io(placement.note_damage, self._services.tiers, whole)
            raise Changed from None

    async def _download(self, start: int, stop: int) -> Chunks:
        edition = self._edition
        body = await self._services.open(Request(edition.url, start, stop, edition.version))
        with contextlib.closing(body):
            if body.size != edition.size:
                raise Changed if body.size is not None else NoRanges
            while chunk := await body.read():
                yield chunk

    def _merged(self, start: int, stop: int) -> asyncio.Future[bytes]:
        loop = asyncio.get_running_loop()
        if not self._wanted:
            loop.call_later(_GATHER, self._send)
        self._wanted.append(wanted := _Wanted(start, stop, loop.create_future()))
        return wanted.result

    def _send(self) -> None:
        waiting, self._wanted = [each for each in self._wanted if not each.result.done()], []
        runs: list[list[_Wanted]] = []
        for each in sorted(waiting, key=lambda each: each.start):
            is_near = runs and each.start - runs[-1][-1].stop <= _GAP
            if is_near and each.stop - runs[-1][0].start <= _LONGEST_RUN:
                runs[-1].append(each)
            else:
                runs.append([each])
        for run in runs:
            self._spawn(self._fetch(run))

    async def _fetch(self, run: list[_Wanted]) -> None:
        start, stop = run[0].start, max(each.stop for each in run)
        try:
            data = b"".join([chunk async for chunk in self._download(start, stop)])
        except Exception as error:
            for each in run:
                if not each.result.done():
                    each.result.set_exception(error)
        else:
            for each in run:
                if not each.result.done():
                    each.result.set_result(data[each.start - start : each.stop - start])
