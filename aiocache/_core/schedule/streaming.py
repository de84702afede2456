"""`stream`: a window of downloads that slides over any iterable.

The window is sized by the objects seen so far. When they turn out larger, what does not fit in
`AHEAD_BYTES` is left in the cache, and read from there in its turn.
"""

from __future__ import annotations

import asyncio
import collections
import functools
import math
import time
from collections.abc import AsyncIterable, Iterable, Iterator
from typing import Any

from aiocache import _trace
from aiocache._core.keys import Url
from aiocache._core.operations import Operations, cut, each_url
from aiocache._core.runners import LoopRunner, Started
from aiocache._core.schedule.engine import Engine
from aiocache._core.schedule.flights import Stored
from aiocache._sizes import MIB
from aiocache.errors import CacheError
from aiocache.fetchers import urls
from aiocache.stores.blobs.blob import Blob

AHEAD_BYTES = 64 * MIB
#: Objects in the window: however large they are, before any size is known, and at most.
_LEAST, _FIRST, _MOST = 3, 16, 1024
#: Out of order, this many more may wait for hosts that are far slower than the quickest.
_LAGGING_MOST = 16384
#: Seconds after which a consumer who is waiting reconsiders the window.
_TICK = 0.2


class _Seat:
    __slots__ = ("began", "job", "result", "size", "url")

    def __init__(self, url: Url) -> None:
        self.url = url
        self.began = 0.0
        self.job: Started | None = None
        #: None once the job is over: the object was left in the cache.
        self.result: bytes | Exception | None = None
        self.size = 0


class _Window:
    """Decides how far to look ahead."""

    def __init__(self) -> None:
        self.pending: set[_Seat] = set()
        #: Bytes that have arrived and have not been handed out.
        self.arrived = 0
        self._most = _FIRST
        self._seen = self._lagging = 0
        self._mean = 0.0
        self._quickest = math.inf, ""

    def has_room(self, seats: int) -> bool:
        seats -= (lagging := min(self._lagging, len(self.pending)))
        expected = self.arrived + (len(self.pending) - lagging + 1) * self._mean
        return seats < _LEAST or (seats < self._most and expected <= AHEAD_BYTES)

    def note(self, seat: _Seat) -> None:
        self._most = min(_MOST, self._most + 32)
        if not isinstance(seat.result, Exception):
            self._seen += 1
            self._mean += (seat.size - self._mean) / min(self._seen, 16)
            self.arrived += seat.size
            if seat.began and (took := time.monotonic() - seat.began) < self._quickest[0]:
                self._quickest = took, _host(seat.url)

    def reconsider(self, declared_size: float, *, ordered: bool) -> None:
        """The consumer has been waiting. `declared_size` is the mean of recent replies, or 0."""
        if not self._seen:
            fitting = AHEAD_BYTES // max(1, int(declared_size))
            self._most = max(self._most, min(2 * self._most, _MOST, fitting))
        elif not ordered:
            took, host = self._quickest
            old = time.monotonic() - _TICK - 4 * took
            slow = sum(seat.began < old and _host(seat.url) != host for seat in self.pending)
            self._lagging = min(slow, _LAGGING_MOST)


class Stream:
    """A plain iterable is read by the consumer, never on another thread. So it may block, or use
    the cache itself. An async one is read by a task, so it may wait for the consumer."""

    def __init__(
        self,
        operations: Operations,
        given: Iterable[Url] | AsyncIterable[Url],
        ordered: bool,
        return_exceptions: bool,
    ) -> None:
        self._operations = operations
        if operations.handle.traced:
            _trace.emit(_trace.AHEAD, _trace.STREAM)
        self._runner = operations.runner
        self._on_loop = Operations(operations.handle, LoopRunner(operations.handle))
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        self._window = _Window()
        self._seats: dict[_Seat, None] = collections.OrderedDict()
        self._landed: collections.deque[tuple[_Seat, asyncio.Task[Any]]] = collections.deque()
        self._ready: collections.deque[_Seat] = collections.deque()
        self._signal = self._runner.signal()
        # Their difference is the bytes held. The loop writes the first, the consumer the second.
        self._loaded = self._released = 0
        self._tick: Started | None = None
        self._ticked: list[asyncio.Task[float]] = []
        self._listing = True
        self._list_error: Exception | None = None
        self._urls: Iterator[Url] | None = None
        self._feeder: asyncio.Task[None] | None = None
        if isinstance(given, AsyncIterable):
            self._wanted = asyncio.Event()
            self._feeder = asyncio.create_task(self._feed(given))
        else:
            self._urls = iter(each_url(given))

    async def next(self) -> tuple[Url, Any] | None:
        while True:
            self._signal.clear()
            self._collect()
            self._fill()
            if seat := self._next_seat():
                return seat.url, await self._hand_out(seat)
            if not (self._seats or self._listing):
                if self._list_error is not None:
                    raise self._list_error  # In its turn, after what came before it.
                return None
            if self._listing and self._tick is None and self._window.pending:
                self._tick = self._runner.start(_mean_size_later, self._on_tick)
            await self._runner.wait(self._signal)

    def _next_seat(self) -> _Seat | None:
        if not self._ordered:
            return self._ready.popleft() if self._ready else None
        first = next(iter(self._seats), None)
        return first if first and first.job is None else None

    async def _hand_out(self, seat: _Seat) -> bytes | Exception:
        del self._seats[seat]
        result = seat.result
        if isinstance(result, bytes):
            self._released += seat.size
        if not isinstance(result, Exception):
            self._window.arrived -= seat.size
        if result is None:
            try:
                return await self._operations.get(seat.url, 0, None, None)
            except Exception as error:
                result = error
        if isinstance(result, Exception) and not self._return_exceptions:
            raise result
        return result

    def _fill(self) -> None:
        if self._feeder is not None:
            self._wanted.set()
        # Cached objects need no look-ahead, so only a few are taken for each one handed out.
        hits = 0
        while self._urls is not None and hits < 4 and self._window.has_room(len(self._seats)):
            try:
                url = next(self._urls)
            except Exception as error:
                self._urls, self._listing = None, False
                self._list_error = None if isinstance(error, StopIteration) else error
            else:
                hits += self._add(url)

    async def _feed(self, given: AsyncIterable[Url]) -> None:
        try:
            async for url in given:
                self._add(url)
                self._signal.set()
                while not self._window.has_room(len(self._seats)):
                    self._wanted.clear()
                    await self._wanted.wait()
        except Exception as error:
            self._list_error = error
        finally:
            self._listing = False
            self._signal.set()

    def _add(self, url: Url) -> bool:
        """Returns whether there was nothing to fetch."""
        handle, seat = self._operations.handle, _Seat(url)
        self._seats[seat] = None
        try:
            key = handle.keys.of_url(url)
            entry = handle.attach().get_quick(key, handle.keys.since()) if key else None
        except Exception as error:
            self._settle(seat, error)
            return True
        if entry is not None:
            seat.size = len(entry.data)
            self._released -= seat.size
            self._settle(seat, entry.data)
            return True
        seat.began = time.monotonic()
        self._window.pending.add(seat)
        seat.job = self._runner.start(
            functools.partial(self._fetch, seat), functools.partial(self._on_done, seat)
        )
        return False

    async def _fetch(self, seat: _Seat, engine: Engine) -> bytes | None:
        target = self._on_loop.target(seat.url)
        found = await self._on_loop.load(target)
        seat.size = (found.size or 0) if isinstance(found, Blob) else len(found.data)
        if self._loaded - self._released + seat.size > AHEAD_BYTES and _is_kept(engine, found):
            return None
        self._loaded += seat.size
        try:
            return await self._on_loop.use(target, cut, found)
        except BaseException:
            self._loaded -= seat.size
            raise

    def _on_done(self, seat: _Seat, job: asyncio.Task[Any]) -> None:
        self._landed.append((seat, job))
        self._wake(job)

    def _on_tick(self, job: asyncio.Task[float]) -> None:
        self._ticked.append(job)
        self._wake(job)

    def _wake(self, job: asyncio.Task[Any]) -> None:
        if not job.cancelled():
            job.exception()  # Or asyncio would log it, if the consumer has left.
        self._signal.set()

    def _collect(self) -> None:
        while self._landed:
            seat, job = self._landed.popleft()
            seat.job = None
            self._window.pending.remove(seat)
            error = CacheError("This cache was closed.") if job.cancelled() else job.exception()
            self._settle(seat, error if isinstance(error, Exception) else job.result())
        if self._ticked:
            tick, self._tick = self._ticked.pop(), None
            if not (tick.cancelled() or tick.exception()):
                self._window.reconsider(tick.result(), ordered=self._ordered)

    def _settle(self, seat: _Seat, result: bytes | Exception | None) -> None:
        seat.result = result
        self._window.note(seat)
        if not self._ordered:
            self._ready.append(seat)

    def close(self) -> None:
        for job in (self._feeder, self._tick, *(seat.job for seat in self._window.pending)):
            if job is not None:
                job.cancel()
        self._seats.clear()
        self._window.pending.clear()
        self._ready.clear()
        self._urls = None


async def _mean_size_later(engine: Engine) -> float:
    await asyncio.sleep(_TICK)
    return engine.mean_size


def _is_kept(engine: Engine, found: Stored) -> bool:
    """Whether it can be had again without another download."""
    if isinstance(found, Blob):
        return found.log is not None
    return not found.key or engine.tiers.disk is not None or engine.tiers.holds_quick(found.key)


def _host(url: Url) -> str:
    return urls.split(url)[0] if isinstance(url, str) else ""
