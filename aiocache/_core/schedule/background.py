"""Fetches that nobody is waiting for yet: hints and prefetching.

They wait here as plain items, one queue per host, and take a claim only when their host has room.
So they never stand in the way of a demand read, in this process or another, and a slow host holds
up only its own queue.
"""

from __future__ import annotations

import asyncio
import collections
import functools
import math
import time
from collections.abc import Callable, Iterable, Sized
from typing import Protocol

from aiocache import _trace
from aiocache._core.keys import Keys, Target, Url
from aiocache._core.schedule.congestion import SILENCE, TICK, Signs, Window, Worth, ceiling
from aiocache._core.schedule.flights import Flight
from aiocache._core.schedule.lookup import missing, to_fetch
from aiocache._core.schedule.services import Services
from aiocache.errors import CacheError
from aiocache.stores.tiers import Tiers

#: Hints past this many are dropped, and a prefetch stops reading its list.
MOST_WAITING = 100_000
#: Flights started in one turn of the loop, so that replies are read in between.
_BURST = 32
_OTHER_SOURCES = 16


class Owner(Protocol):
    def landed(self, target: Target, flight: Flight) -> None: ...


Item = tuple[Target, int, Owner | None]


class Background:
    def __init__(
        self,
        services: Services,
        keys: Keys,
        board: Callable[[Target, int], Flight],
        flights: Sized,
    ) -> None:
        """`flights` are all those of the loop, demand reads included."""
        self._services = services
        self._keys = keys
        self._board = board
        self._flights = flights
        self._loop = asyncio.get_running_loop()
        self._hints: collections.deque[Url] = collections.deque()
        self._sorting: asyncio.Task[None] | None = None
        self._queues: dict[str, collections.deque[Item]] = {}
        #: Hosts with a queue that were last seen to have room, in turn.
        self._ready: dict[str, None] = {}
        self._waiting = 0
        self._active: collections.Counter[str] = collections.Counter()
        #: When each active host last answered, and the flights to those that are silent.
        self._heard: dict[str, float] = {}
        self._stalled = 0
        self._flying: dict[object, tuple[Flight, Owner | None]] = {}
        self._pumping = self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._window, self._worth = Window(), Worth(_load)
        self._last_landing = self._all_looked_at = time.monotonic()
        self._changed = asyncio.Event()

    def hint(self, hinted: list[Url]) -> None:
        self._hints.extend(hinted[: max(0, MOST_WAITING - len(self._hints) - self._waiting)])
        if self._hints and self._sorting is None and not self._closed:
            self._sorting = self._loop.create_task(self._sort_hints())

    async def _sort_hints(self) -> None:
        try:
            while hints := self._hints:
                some = [hints.popleft() for _ in range(min(len(hints), 256))]
                misses = await self._services.io(to_fetch, self._services.tiers, self._keys, some)
                self.add((target, ticket, None) for target, ticket in misses)
        finally:
            self._sorting = None

    def add(self, items: Iterable[Item]) -> None:
        if not self._waiting and not self._flying:
            self._last_landing = time.monotonic()
        traced = self._services.tiers.trace_id
        for item in items:
            if traced:
                _trace.emit(_trace.HINT, 0, traced, item[0].key)
            origin = self._services.gates.name_of(item[0].url)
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
        far = len(self._queues) > 1 or time.monotonic() - self._last_landing > SILENCE
        idle = len(self._flying) < self._limit()
        return self._waiting < (MOST_WAITING if far and idle else 1024)

    def drop_hints(self) -> None:
        """Forget the hints that have not started."""
        self._hints.clear()
        self._unqueue(None)

    def _unqueue(self, owner: Owner | None) -> None:
        for origin, queue in list(self._queues.items()):
            kept = collections.deque(item for item in queue if item[2] is not owner)
            self._waiting -= len(queue) - len(kept)
            self._queues[origin] = kept
            if not kept:
                del self._queues[origin]
                self._ready.pop(origin, None)

    def withdraw(self, owner: Owner) -> None:
        self._unqueue(owner)
        for seat, (flight, its_owner) in list(self._flying.items()):
            if its_owner is owner:
                del self._flying[seat]
                flight.leave()

    def _limit(self) -> int:
        """Flights that wait for a silent host take no CPU and bring no bytes, so they are extra."""
        most = min(self._window.size - self._demanded(), self._ceiling()) + self._stalled
        return min(most, self._services.gates.total)

    def _demanded(self) -> int:
        """Demand reads fill the window too: each connection beyond it would cost a handshake."""
        return max(0, len(self._flights) - len(self._flying))

    def _ceiling(self) -> int:
        return ceiling(self._services.gates.total, self._services.mean_size)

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
            if self._has_turn(origin):
                self._start(origin)
                started += 1
        if self._waiting and self._timer is None and not self._closed:
            self._timer = self._loop.call_later(TICK, self._look_again, time.monotonic() + TICK)
        self._changed.set()

    def _has_turn(self, origin: str) -> bool:
        active = self._active[origin]
        others = len(self._queues) > 1 or len(self._active) > 1
        if others and active >= self._ceiling() + self._stalled - len(self._flying):
            return False
        gates = self._services.gates
        return active < (gates.background_share(origin) if origin else _OTHER_SOURCES)

    def _look_again(self, due: float) -> None:
        self._timer, now = None, time.monotonic()
        gates, stalled = self._services.gates, self._stalled
        counts = len(self._flying) + self._demanded() - stalled, gates.connecting - stalled
        signs = Signs(*counts, now - due, now - self._last_landing, gates.quickest)
        if not gates.uses_tls:
            self._window.look(signs)
        elif self._waiting:
            self._worth.look(now, gates.answered, self._window.size, signs.connecting > 0)
            self._window.look(signs, self._worth.size)
        else:
            self._worth.pause()
        gates.quickest = math.inf
        if now - self._all_looked_at > 4 * TICK:
            self._all_looked_at, since = now, self._last_landing - SILENCE
            self._stalled = sum(self._active[o] for o, at in self._heard.items() if at < since)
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
        if origin not in self._heard:
            self._heard[origin] = time.monotonic()
        self._flying[seat] = flight, owner
        flight.task.add_done_callback(functools.partial(self._landed, seat, origin, target))

    def _landed(self, seat: object, origin: str, target: Target, _: object) -> None:
        self._active[origin] -= 1
        self._last_landing = self._heard[origin] = time.monotonic()
        if not self._active[origin]:
            del self._active[origin], self._heard[origin]
        if origin in self._queues:
            self._ready[origin] = None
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


def _load() -> float:
    """This thread's seconds of work. Waiting for a core counts twice, since a machine that has none
    to spare would take a handshake's time from the other workers too."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read(128).split()[1]) / 1e9
    except (OSError, LookupError, ValueError):
        queued = 0.0
    return time.thread_time() + 2 * queued


def hint_ticket(tiers: Tiers, target: Target) -> int | None:
    """The ticket to fetch an object with, or None if there is no need. It blocks."""
    return next((ticket for _, ticket in missing(tiers, [target])), None) if target.key else None
