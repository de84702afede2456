"""`stream`: a window that slides over any iterable.

Bodies wait in memory for their turn. What proves too much for `AHEAD_BYTES` is left in the cache
instead, and what was on disk all along is only read ahead by the kernel.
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
from aiocache._core.download.large import NotKept
from aiocache._core.keys import Target
from aiocache._core.operations import Operations, cut
from aiocache._core.runners import Started
from aiocache._core.schedule import lookup
from aiocache._core.schedule.pending import Outcome, PendingDownload, closed_meanwhile
from aiocache._core.window import Slot, Window
from aiocache._sizes import KIB, MIB
from aiocache.fetchers import urls
from aiocache.fetchers.urls import Url, each_url
from aiocache.stores.blobs.blob import Blob, size_of
from aiocache.stores.log.records import Entry

AHEAD_BYTES = 64 * MIB
#: Objects in the window: however large they are, and at most. They are added so many at a time.
_LEAST, _MOST, _STEP = 3, 1024, 32
_SIZE_GUESS = 64 * KIB
#: Out of order, this many more may wait for hosts that are far slower than the quickest.
_LAGGING_MOST = 16384
#: Seconds after which a consumer who is waiting looks around.
_TICK = 0.2


class _Item(Slot):
    #: Whether the consumer can have it: as its outcome, or if there is none, by an ordinary read.
    is_ready = is_hurried = False
    began = 0.0
    #: What it adds to the bytes held.
    weight = 0
    reading: Started | None = None

    def __init__(self, window: Window, target: Target, url: Url) -> None:
        super().__init__(window, target)
        self.url = url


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
        self._runner = runner = operations.runner
        self._tiers = operations.handle.attach()
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        self._window = Window(
            operations, AHEAD_BYTES, least=_LEAST, ordered=ordered, on_done=self._on_done
        )
        #: All that are not handed out; those to look up; those on their way; and those that the
        #: loop has finished.
        self._items: collections.OrderedDict[_Item, None] = collections.OrderedDict()
        self._unsorted: list[_Item] = []
        self._pending: set[_Item] = set()
        self._arrived: collections.deque[_Item] = collections.deque()
        self._ready: collections.deque[_Item] = collections.deque()
        self._signal = runner.signal()
        # Their difference is the bytes held. The loop writes the first, the consumer the second.
        self._loaded = self._released = 0
        self._lagging, self._quickest = 0, (math.inf, "")
        self._tick: Started | None = None
        self._has_ticked = False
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
            has_grown = self._fill()
            if self._unsorted:
                await self._sort()
            first = next(iter(self._items if self._ordered else self._ready), None)
            if first is not None and first.is_ready:
                return first.url, await self._hand_out(first)
            if not (self._items or self._listing):
                if self._list_error is not None:
                    raise self._list_error  # In its turn, after what came before it.
                return None
            if first is not None and first.reading is None and not first.is_hurried:
                first.is_hurried = True
                self._window.hurry(first)
            if not has_grown:
                if self._operations.handle.closed:
                    raise closed_meanwhile()
                if self._tick is None and self._pending:
                    self._tick = self._runner.start(lambda _: asyncio.sleep(_TICK), self._on_tick)
                await self._runner.wait(self._signal)

    async def _hand_out(self, item: _Item) -> bytes | Exception:
        del self._items[item]
        if not self._ordered:
            self._ready.popleft()
        found = item.outcome
        self._released += item.weight
        self._window.release([item])
        try:
            if isinstance(found, BaseException):
                raise found
            if isinstance(found, Entry):
                return found.data
            item.target.ticket = None
            return await self._operations.use(item.target, cut, found)
        except Exception as error:
            if not self._return_exceptions:
                raise
            return error

    def _capacity(self) -> int:
        return min(_MOST, self._window.capacity(_SIZE_GUESS))

    def _room(self) -> int:
        taken = len(self._items) - min(self._lagging, len(self._pending))
        is_full = self._loaded - self._released >= AHEAD_BYTES
        return (_LEAST if is_full else self._capacity()) - taken

    def _fill(self) -> bool:
        if self._feeder is not None:
            self._wanted.set()
        if self._urls is None or (room := self._room()) <= 0:
            return False
        if self._pending and room < min(_STEP, self._capacity() // 4):
            return False
        # Cached objects need no look-ahead, so only a few are taken for each one handed out.
        hits = 0
        while hits < 4 and len(self._unsorted) < _STEP and self._room() > 0:
            try:
                url = next(self._urls)
            except Exception as error:
                self._urls, self._listing = None, False
                self._list_error = None if isinstance(error, StopIteration) else error
                break
            hits += self._add(url)
        return True

    async def _feed(self, given: AsyncIterable[Url]) -> None:
        try:
            async for url in given:
                self._add(url)
                self._signal.set()
                while self._room() <= 0:
                    self._wanted.clear()
                    await self._wanted.wait()
        except Exception as error:
            self._list_error = error
        finally:
            self._listing = False
            self._signal.set()

    def _add(self, url: Url) -> bool:
        """Returns whether there was nothing to fetch."""
        found: Entry | Exception | None
        try:
            target = self._operations.target(url)
            tiers = self._operations.handle.attach()
            found = tiers.get_quick(target.key, target.since) if target.key else None
        except Exception as error:
            target, found = Target("", b""), error
        self._items[item := _Item(self._window, target, url)] = None
        if found is None:
            self._unsorted.append(item)
            return False
        if isinstance(found, Entry):
            item.weight = len(found.data)
            self._released -= item.weight
            self._window.note_size(item, item.weight)
        item.outcome, item.is_done = found, True
        self._settle(item)
        return True

    async def _sort(self) -> None:
        items, self._unsorted = self._unsorted, []
        targets = [item.target for item in items]
        needed = await self._runner.blocking(lookup.needs_download, self._tiers, targets)
        downloads, now = [], time.monotonic()
        for item, is_needed in zip(items, needed, strict=True):
            if is_needed:
                item.began = now
                downloads.append(item)
                if self._tiers.trace_id:
                    _trace.emit(_trace.MISS, _trace.WHOLE, self._tiers.trace_id, item.target.key)
            elif item.target.key:
                item.is_done = True
                self._settle(item)
                continue
            else:
                item.reading = self._read_local(item)
            self._pending.add(item)
        self._window.extend(downloads)

    def _read_local(self, item: _Item) -> Started:
        return self._runner.start(
            lambda engine: engine.io(lookup.read, engine.tiers, item.target),
            functools.partial(self._on_read, item),
        )

    def _on_read(self, item: _Item, job: asyncio.Task[Any]) -> None:
        item.is_done = True
        self._arrive(
            item, closed_meanwhile() if job.cancelled() else job.exception() or job.result()
        )

    def _on_done(self, slot: Slot, download: PendingDownload) -> None:
        assert isinstance(slot, _Item)
        self._arrive(slot, None if isinstance(download.outcome, NotKept) else download.outcome)

    def _arrive(self, item: _Item, found: Outcome) -> None:
        if isinstance(found, Entry | Blob):
            size = size_of(found)
            self._window.note_size(item, size)
            if self._loaded - self._released + size > AHEAD_BYTES and self._is_kept(found):
                found = None
            else:
                item.weight = size
                self._loaded += size
        item.outcome = found
        self._arrived.append(item)
        self._signal.set()

    def _is_kept(self, found: Entry | Blob) -> bool:
        """Whether it can be had again without another download. A blob takes no memory."""
        if isinstance(found, Blob):
            return found.log is not None and len(self._items) > self._capacity()
        return not found.key or self._tiers.disk is not None or self._tiers.holds_quick(found.key)

    def _on_tick(self, job: asyncio.Task[Any]) -> None:
        if not job.cancelled():
            job.exception()  # Or asyncio would log it, if the consumer has left.
        self._has_ticked = True
        self._signal.set()

    def _collect(self) -> None:
        while self._arrived:
            self._pending.remove(item := self._arrived.popleft())
            self._settle(item)
            if not (self._ordered or isinstance(item.outcome, BaseException)) and item.began:
                if (took := time.monotonic() - item.began) < self._quickest[0]:
                    self._quickest = took, _host(item)
        if self._has_ticked:
            self._has_ticked, self._tick = False, None
            took, host = self._quickest
            old = time.monotonic() - _TICK - 4 * took
            slow = sum(0 < item.began < old and _host(item) != host for item in self._pending)
            self._lagging = min(slow, _LAGGING_MOST)

    def _settle(self, item: _Item) -> None:
        item.is_ready = True
        if not self._ordered:
            self._ready.append(item)

    def close(self) -> None:
        for job in (self._feeder, self._tick, *(item.reading for item in self._pending)):
            if job is not None:
                job.cancel()
        self._window.close()
        for item in self._items:
            item.outcome = None
        self._items.clear()
        self._pending.clear()
        self._ready.clear()
        self._urls = None


def _host(item: _Item) -> str:
    return urls.split(item.target.url)[0]
