"""How many requests may be in flight, in all and to each host.

Once a second host has been seen, a host may hold no more requests than remain free. A dead one can
then take half of the process's allowance at most, and the others keep their speed.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import resource
import time

from aiocache.fetchers.base import HostBoard
from aiocache.fetchers.options import HttpOptions

_TOTAL, _PER_HOST = 1024, 640
#: Seconds between looks at limits that other processes share.
_POLL = 0.002
KEEP_ALIVE = 15.0


def spare_descriptors() -> int:
    """Sockets that we may open and still leave the tiers and the user's code their room."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = len(os.listdir("/proc/self/fd"))
    except OSError:
        used = limit // 4
    return max(4, limit - used - min(limit // 3, 1024))


class Host:
    __slots__ = ("active", "calm", "freed", "idle", "limit", "name", "polite", "turn", "waiting")

    def __init__(self, origin: str, limit: int) -> None:
        self.name = origin.encode()
        self.active = self.waiting = self.idle = 0
        #: Falls to what the host is seen to serve when it throttles, and then creeps back.
        self.limit = float(limit)
        self.calm = 0
        self.polite = False
        self.turn = asyncio.Lock()
        self.freed: asyncio.Future[None] | None = None


class Gates:
    def __init__(self, options: HttpOptions, board: HostBoard) -> None:
        self._options = options
        self._board = board
        self._sockets = spare_descriptors()
        self._most = self.total = min(options.concurrency or _TOTAL, self._sockets)
        self._per_host = min(options.concurrency or _PER_HOST, options.per_host or self.total)
        self.active = self._idle = 0
        self._idle_since = self._short_until = time.monotonic()
        self._hosts: dict[str, Host] = {}
        self._queue: collections.deque[asyncio.Future[None]] = collections.deque()

    def host(self, origin: str) -> Host:
        if (host := self._hosts.get(origin)) is None:
            if len(self._hosts) > 8 * self._most + 4096:
                self._hosts = {o: h for o, h in self._hosts.items() if h.active or h.waiting}
            host = self._hosts[origin] = Host(origin, self._per_host)
        return host

    def background_share(self, origin: str) -> int:
        """How many background fetches a host may have, so that a demand read finds room at once."""
        host = self.host(origin)
        if host.waiting:
            return 0
        most = min(int(host.limit), self.total if len(self._hosts) == 1 else self.total // 2)
        if self._options.concurrency or self._options.per_host or most < 512:
            return max(1, most)
        return 512

    def _is_open(self, host: Host) -> bool:
        free = self.total - self.active
        fair = host.active < free or len(self._hosts) == 1
        return free > 0 and fair and host.active + 1 <= host.limit

    async def enter(self, host: Host) -> int | None:
        """Wait for a turn. The result goes back to `leave`."""
        options = self._options
        simple = not (host.waiting or options.per_host or options.rate)
        slot = None
        if not (simple and self._is_open(host) and not self._board.delay(host.name, None)):
            host.waiting += 1
            try:
                async with host.turn:
                    slot = await self._wait(host)
            finally:
                host.waiting -= 1
        host.active += 1
        self.active += 1
        if self._queue and self.active < self.total:
            self._wake_next()
        return slot

    async def _wait(self, host: Host) -> int | None:
        board, options = self._board, self._options
        while True:
            if not self._is_open(host):
                freed = asyncio.get_running_loop().create_future()
                if host.active:
                    host.freed = freed
                if self.active >= self.total or not host.active:
                    self._queue.append(freed)
                try:
                    await freed
                except asyncio.CancelledError:
                    self._wake_next()
                    raise
                continue
            if host.polite:
                host.polite = False
                await asyncio.sleep(2 * _POLL)
                continue
            slot = board.take_slot(host.name, options.per_host) if options.per_host else None
            if options.per_host and slot is None:
                await asyncio.sleep(_POLL)
                continue
            delay = board.delay(host.name, options.rate)
            if not delay:
                return slot
            if slot is not None:
                board.release_slot(host.name, slot)
            await asyncio.sleep(delay)

    def leave(self, host: Host, slot: int | None) -> None:
        host.active -= 1
        self.active -= 1
        if slot is not None:
            host.polite = self._board.release_slot(host.name, slot)
        if host.freed is not None and not host.freed.done():
            host.freed.set_result(None)
        if self._queue:
            self._wake_next()

    def _wake_next(self) -> None:
        while self._queue:
            with contextlib.suppress(asyncio.InvalidStateError):
                return self._queue.popleft().set_result(None)
        return None

    def may_keep_alive(self, host: Host) -> bool:
        """Idle connections to thousands of hosts would use up the descriptors."""
        if (now := time.monotonic()) - self._idle_since > KEEP_ALIVE:
            self._idle, self._idle_since = 0, now
            for each in self._hosts.values():
                each.idle = 0
        if host.active > host.idle:
            if len(self._hosts) > 1 and self._idle >= self._sockets // 4:
                return False
            host.idle += 1
            self._idle += 1
        return True

    def served(self, host: Host) -> None:
        if host.limit < self._per_host:
            host.calm += 1
            host.limit = min(
                self._per_host, host.limit + min(1, 0.05 + host.calm / host.limit / 50)
            )
        if self.total < self._most and time.monotonic() > self._short_until:
            self.total += 1

    def throttled(self, host: Host, pause: float | None) -> None:
        host.limit = max(1.0, min(host.limit, host.active) - 1.0)
        host.calm = 0
        if pause:
            self._board.pause(host.name, pause)

    def out_of_descriptors(self) -> None:
        self.total = max(1, min(self.total, self.active * 3 // 4))
        self._short_until = time.monotonic() + 60
