"""`stream`: a window of downloads that slides over any iterable."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import AsyncIterable, Iterable
from typing import Any

from aiocache._core.keys import Url
from aiocache._core.operations import Operations, each_url
from aiocache._core.runners import LoopRunner, Started
from aiocache._sizes import MIB
from aiocache.errors import CacheError
from aiocache.fetchers import urls

#: What has arrived and what is expected to, by the sizes seen so far.
AHEAD_BYTES = 64 * MIB
_AHEAD_FIRST, _AHEAD_MOST = 16, 1024
#: Out of order, this many more may wait for a host that has been silent while others answered.
_SILENCE, _LAGGING_MOST = 0.25, 16384


class _Seat:
    __slots__ = ("job", "result", "url")

    def __init__(self, url: Url) -> None:
        self.url = url
        self.job: Started[bytes] | None = None
        self.result: bytes | Exception | None = None


class Stream:
    """The iterable is read by the consumer, never on another thread. So it may block, or use the
    cache itself."""

    def __init__(
        self,
        operations: Operations,
        given: Iterable[Url] | AsyncIterable[Url],
        ordered: bool,
        return_exceptions: bool,
    ) -> None:
        self._operations = operations
        self._on_loop = Operations(operations.handle, LoopRunner(operations.handle))
        self._urls: Any = (
            aiter(given) if isinstance(given, AsyncIterable) else iter(each_url(given))
        )
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        self._list_error: Exception | None = None
        self._seats: dict[_Seat, None] = collections.OrderedDict()
        self._arrived: collections.deque[_Seat] = collections.deque()
        self._ready: collections.deque[_Seat] = collections.deque()
        self._signal = operations.runner.signal()
        self._held = self._pending = self._seen = 0
        self._mean = 0.0
        #: Per host with downloads pending: how many, and when it last answered.
        self._hosts: dict[str, list[float]] = {}
        self._lagging = 0
        self._answered = self._counted = 0.0

    async def next(self) -> tuple[Url, Any] | None:
        while True:
            self._signal.clear()
            self._collect()
            await self._fill()
            if not self._seats:
                if self._list_error is not None:
                    raise self._list_error
                return None
            seat = (
                next(iter(self._seats)) if self._ordered else self._ready and self._ready.popleft()
            )
            if seat and seat.result is not None:
                del self._seats[seat]
                if not isinstance(seat.result, Exception):
                    self._held -= len(seat.result)
                elif not self._return_exceptions:
                    raise seat.result
                return seat.url, seat.result
            await self._operations.runner.wait(self._signal)

    def _has_room(self) -> bool:
        if not self._seats:
            return True
        if len(self._seats) - self._lagging >= min(_AHEAD_MOST, _AHEAD_FIRST + 32 * self._seen):
            return False
        return self._held + (self._pending - self._lagging + 1) * self._mean <= AHEAD_BYTES

    async def _fill(self) -> None:
        # Cached objects need no look-ahead, so only a few are taken for each one handed out.
        hits = 0
        while self._urls is not None and hits < 4 and self._has_room():
            try:
                is_async = hasattr(self._urls, "__anext__")
                url = await anext(self._urls) if is_async else next(self._urls)
            except (StopIteration, StopAsyncIteration):
                self._urls = None
            except Exception as error:  # Raised in its turn, after what came before it.
                self._urls, self._list_error = None, error
            else:
                hits += self._add(url)

    def _add(self, url: Url) -> bool:
        handle, seat = self._operations.handle, _Seat(url)
        self._seats[seat] = None
        try:
            key = handle.keys.of_url(url)
            entry = handle.attach().get_quick(key, handle.keys.since()) if key else None
        except Exception as error:
            self._settle(seat, error)
            return True
        if entry is not None:
            self._settle(seat, entry.data)
            return True
        self._pending += 1
        self._hosts.setdefault(_host(url), [0, time.monotonic()])[0] += 1
        seat.job = self._operations.runner.start(lambda _: self._on_loop.get(url, 0, None, None))
        seat.job.add_done_callback(functools.partial(self._on_done, seat))
        return False

    def _on_done(self, seat: _Seat, job: Started[bytes]) -> None:
        if not job.cancelled():
            job.exception()  # Or asyncio would log it, if the consumer has left.
        self._arrived.append(seat)
        self._signal.set()

    def _collect(self) -> None:
        now = time.monotonic()
        while self._arrived:
            seat = self._arrived.popleft()
            job, seat.job = seat.job, None
            assert job is not None
            self._pending -= 1
            host = self._hosts[name := _host(seat.url)]
            host[:] = host[0] - 1, now
            if not host[0]:
                del self._hosts[name]
            self._answered = now
            error = CacheError("This cache was closed.") if job.cancelled() else job.exception()
            self._settle(seat, error if isinstance(error, Exception) else job.result())
        if not self._ordered and now - self._counted > 0.05:
            silent = (n for n, last in self._hosts.values() if self._answered - last > _SILENCE)
            self._lagging, self._counted = min(int(sum(silent)), _LAGGING_MOST), now
        self._lagging = min(self._lagging, self._pending)

    def _settle(self, seat: _Seat, result: bytes | Exception) -> None:
        seat.result = result
        self._seen += 1
        if not isinstance(result, Exception):
            self._held += len(result)
            self._mean += (len(result) - self._mean) / min(self._seen, 16)
        if not self._ordered:
            self._ready.append(seat)

    def close(self) -> None:
        for seat in self._seats:
            if seat.job is not None:
                seat.job.cancel()
        self._seats.clear()
        self._urls = None


def _host(url: Url) -> str:
    return urls.split(url)[0] if isinstance(url, str) else ""
