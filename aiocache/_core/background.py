"""Fetches that nobody is waiting for yet: hints and prefetching.

They wait here as plain items, one queue per host, and take a claim only when their host has room.
So they never stand in the way of a demand read, in this process or another, and a slow host holds
up only its own queue.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from aiocache._core.flights import LOOK_AGAIN, Flight
from aiocache._core.keys import Keys, Target, Url
from aiocache._core.services import Services
from aiocache._sizes import MIB
from aiocache.errors import CacheError
from aiocache.fetchers import urls
from aiocache.stores.tiers import ANY_TIME, Tiers

#: Hints past this many are dropped, and a prefetch stops reading its list.
MOST_WAITING = 100_000
#: Bytes in flight, judged by the sizes of recent objects.
_IN_FLIGHT = 64 * MIB
#: Flights until a first size is known, or `_CAUTION` seconds have passed: they may all be huge.
_CAUTIOUS, _CAUTION = 128, 0.1
#: Flights started in one turn of the loop, so that replies are read in between.
_BURST = 32
_OTHER_SOURCES = 16


class Owner(Protocol):
    def landed(self, target: Target, flight: Flight) -> None: ...


Item = tuple[Target, int, Owner | None]


class Background:
    def __init__(
        self, services: Services, keys: Keys, board: Callable[[Target, int], Flight]
    ) -> None:
        self._services = services
        self._keys = keys
        self._board = board
        self._loop = asyncio.get_running_loop()
        self._hints: collections.deque[Url] = collections.deque()
        self._sorting: asyncio.Task[None] | None = None
        self._queues: dict[str, collections.deque[Item]] = {}
        #: Hosts with a queue that were last seen to have room, in turn.
        self._ready: dict[str, None] = {}
        self._waiting = 0
        self._active: collections.Counter[str] = collections.Counter()
        self._flying: dict[object, tuple[Flight, Owner | None]] = {}
        self._pumping = self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._began = self._last_landing = time.monotonic()
        self._changed = asyncio.Event()

    def hint(self, hinted: list[Url]) -> None:
        self._hints.extend(hinted[: max(0, MOST_WAITING - len(self._hints) - self._waiting)])
        if self._hints and self._sorting is None and not self._closed:
            self._sorting = self._loop.create_task(self._sort_hints())

    async def _sort_hints(self) -> None:
        try:
            while hints := self._hints:
                some = [hints.popleft() for _ in range(min(len(hints), 256))]
                self.add(await self._services.io(self._misses, some))
        finally:
            self._sorting = None

    def _misses(self, hinted: list[Url]) -> list[Item]:
        items: list[Item] = []
        for url in hinted:
            # A bad URL is for the demand read to report.
            with contextlib.suppress(Exception):
                target = self._keys.target(url)
                if (ticket := hint_ticket(self._services.tiers, target)) is not None:
                    items.append((target, ticket, None))
        return items

    def add(self, items: Iterable[Item]) -> None:
        if not self._waiting and not self._flying:
            self._began = self._last_landing = time.monotonic()
        for item in items:
            origin = _origin(item[0].url)
            if (queue := self._queues.get(origin)) is None:
                queue = self._queues[origin] = collections.deque()
            queue.append(item)
            self._ready[origin] = None
            self._waiting += 1
        self._pump_soon()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._closed:
                raise CacheError("This cache was closed during the prefetch. Open a new one.")
            self._changed.clear()
            await self._changed.wait()

    def has_room(self) -> bool:
        """Reading far ahead pays only if it may find work for a host that is not the slow one."""
        far = len(self._queues) > 1 or time.monotonic() - self._last_landing > 0.25
        idle = len(self._flying) < self._limit()
        return self._waiting < (MOST_WAITING if far and idle else 1024)

    def withdraw(self, owner: Owner) -> None:
        for origin, queue in list(self._queues.items()):
            kept = collections.deque(item for item in queue if item[2] is not owner)
            self._waiting -= len(queue) - len(kept)
            self._queues[origin] = kept
            if not kept:
                del self._queues[origin]
                self._ready.pop(origin, None)
        for seat, (flight, its_owner) in list(self._flying.items()):
            if its_owner is owner:
                del self._flying[seat]
                flight.leave()

    def _limit(self) -> int:
        services = self._services
        most = services.gates.total
        if services.mean_size:
            return max(1, min(most, int(_IN_FLIGHT / services.mean_size)))
        return min(most, _CAUTIOUS) if time.monotonic() - self._began < _CAUTION else most

    def _pump_soon(self) -> None:
        if not self._pumping and self._waiting and not self._closed:
            self._pumping = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pumping = False
        limit, started = self._limit(), 0
        while self._ready and not self._closed and len(self._flying) < limit:
            if started == _BURST:
                self._pump_soon()
                break
            origin = next(iter(self._ready))
            del self._ready[origin]
            if self._has_turn(origin, limit):
                self._start(origin)
                started += 1
        if self._waiting and self._timer is None and not self._closed:
            self._timer = self._loop.call_later(0.02, self._look_again)
        self._changed.set()

    def _has_turn(self, origin: str, limit: int) -> bool:
        active = self._active[origin]
        others = len(self._queues) > 1 or len(self._active) > 1
        if others and active >= limit - len(self._flying):
            return False
        gates = self._services.gates
        return active < (gates.background_share(origin) if origin else _OTHER_SOURCES)

    def _look_again(self) -> None:
        self._timer = None
        if len(self._flying) < self._limit():
            self._ready.update(dict.fromkeys(self._queues))
        self._pump()

    def _start(self, origin: str) -> None:
        queue = self._queues[origin]
        target, ticket, owner = queue.popleft()
        self._waiting -= 1
        if queue:
            self._ready[origin] = None
        else:
            del self._queues[origin]
        flight, seat = self._board(target, ticket), object()
        self._active[origin] += 1
        self._flying[seat] = flight, owner
        flight.task.add_done_callback(functools.partial(self._landed, seat, origin, target))

    def _landed(self, seat: object, origin: str, target: Target, _: object) -> None:
        self._active[origin] -= 1
        if not self._active[origin]:
            del self._active[origin]
        if origin in self._queues:
            self._ready[origin] = None
        self._last_landing = time.monotonic()
        self._pump_soon()
        self._changed.set()
        if taken := self._flying.pop(seat, None):
            flight, owner = taken
            flight.leave()
            if owner is not None and not self._closed:
                owner.landed(target, flight)

    def close(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that are still ending."""
        self._closed = True
        self._changed.set()
        if self._timer is not None:
            self._timer.cancel()
        if self._sorting is None:
            return []
        self._sorting.cancel()
        return [self._sorting]


def hint_ticket(tiers: Tiers, target: Target) -> int | None:
    """The ticket to fetch a hinted object with, or None if there is no need. It blocks."""
    if not target.key:
        return None
    ticket = tiers.claims.ticket(target.key)
    if target.since != ANY_TIME:
        found = tiers.summary(target.key)
        return None if found is not None and found.checked >= target.since else LOOK_AGAIN
    if tiers.holds_quick(target.key) or (on_disk := tiers.read_ahead(target.key)):
        return None
    in_shared = tiers.shared is not None and tiers.shared.slot_of(target.key)
    return LOOK_AGAIN if on_disk is None or in_shared else ticket


def _origin(url: str) -> str:
    try:
        return urls.origin(url) if url.startswith(urls.HTTP) else ""
    except ValueError:
        return ""
