"""How many requests may be in flight, in all and to each host.

Once a second host has been seen, a host may hold no more requests than remain free. A dead one can
then take half of the process's allowance at most, and the others keep their speed.

Unless the user sets limits, the processes of a machine also share out its connections to a host.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import resource
import time
from collections.abc import Awaitable, Callable, Iterator

from aiocache.fetchers.base import Body, HostBoard, Request
from aiocache.fetchers.http.body_limits import BodyMemory, LargeDownloads
from aiocache.fetchers.http.dead_links import DeadLinks
from aiocache.fetchers.http.health import Health, Heard, JobBoard
from aiocache.fetchers.http.outages import Outages
from aiocache.fetchers.options import HttpOptions

_TOTAL, _PER_HOST, _BACKGROUND = 1024, 640, 512
#: Seconds between looks at limits that other processes share.
_POLL = 0.002
#: Seconds for which we hold back after descriptors have run out.
_SHORTAGE = 60.0
#: Connections to a host that a process may have before it asks for its share of the machine's.
_UNASKED = 32
#: Seconds after which a process that got less than it wanted asks again, and one that got all.
_ASK_AGAIN, _RENEW = 0.02, 0.1


def _descriptors() -> tuple[int, int]:
    """How many we may use for sockets, and how many that leaves to the tiers and the user."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = len(os.listdir("/proc/self/fd"))
    except OSError:
        used = limit // 4
    left = min(limit // 3, 1024)
    return max(4, limit - used - left), left


class Host(Heard):
    def __init__(self, name: str, limit: int, limits: Limits) -> None:
        super().__init__(name)
        self._limits = limits
        #: Requests in flight, those that wait for a turn, and connections, idle ones included.
        self.active = self.waiting = self.connections = 0
        #: Connections that large objects have beyond their first.
        self.extra_connections = 0
        #: Whether a reader has had to wait for a large object that was left to one connection.
        self.has_held_up = False
        #: This process's part of the machine's connections to it, and when that was last settled.
        self.share: float = _UNASKED if limits.shares_hosts else math.inf
        self.asked_at, self.was_refused = 0.0, False
        #: Falls to what the host is seen to serve when it throttles, and then creeps back.
        self.limit = float(limit)
        #: Requests that it had served when it last throttled.
        self.throttled_at = 0
        #: Until when it need not be asked again whether another process was told to pause.
        self.unpaused_until = 0.0
        self.polite = False
        self.turn = asyncio.Lock()

    @functools.cached_property
    def memory(self) -> BodyMemory:
        return BodyMemory()

    def note_reply(self, seconds: float) -> None:
        if seconds < self._limits.quickest:
            self._limits.quickest = seconds


class Limits:
    def __init__(
        self,
        options: HttpOptions,
        board: HostBoard,
        job: JobBoard,
        name_of: Callable[[str], str],
        open: Callable[[Request], Awaitable[Body]],
    ) -> None:
        self.health = Health(job)
        self.outages = Outages(options, self.health, open)
        self.dead_links = DeadLinks(self.health)
        #: The name of a URL's host, or "" for files and commands.
        self.name_of = name_of
        self._options = options
        self._board = board
        self._is_simple = not (options.per_host or options.rate)
        self.shares_hosts = not (options.per_host or options.concurrency)
        self._sharing: set[Host] = set()
        spare, left = _descriptors()
        # A large download has two files open.
        self.large = LargeDownloads(max(2, left // 5))
        self._most = self.total = min(options.concurrency or _TOTAL, spare)
        self._idle_sockets = min(_TOTAL, spare - self._most)
        # By default the first host leaves something for a second, in case it is dead.
        own = options.concurrency or min(_PER_HOST, self._most - self._most // 8)
        self._per_host = min(own, options.per_host or own)
        #: Requests in flight, and those of them that are still making their connection.
        self.active = self.connecting = 0
        #: Seconds that the quickest reply took, since whoever watches this last reset it.
        self.quickest = float("inf")
        #: Replies so far, and whether any request has gone over TLS.
        self.answered, self.uses_tls = 0, False
        self._short_until = 0.0
        self._hosts: dict[str, Host] = {}
        #: For each host that has no turn free, the request that is first in its line.
        self._shut: dict[Host, asyncio.Future[None]] = {}

    @contextlib.contextmanager
    def handshake(self) -> Iterator[None]:
        self.connecting += 1
        try:
            yield
        finally:
            self.connecting -= 1

    def sockets(self) -> int:
        """How many may be open, counting idle ones."""
        return self.total + (self._idle_sockets if self.total == self._most else 0)

    def host(self, origin: str) -> Host:
        if (host := self._hosts.get(origin)) is None:
            if len(self._hosts) > 8 * self._most + 4096:
                known = self._hosts.items()
                self._hosts = {o: h for o, h in known if h.active or h.waiting or h.connections}
            host = self._hosts[origin] = Host(origin, self._per_host, self)
        return host

    def host_of(self, url: str) -> Host:
        """For a URL that has been opened. Files and commands count as one host."""
        return self.host(name) if (name := self.name_of(url)) else self._local

    @functools.cached_property
    def _local(self) -> Host:
        return Host("", 0, self)

    def free_turns(self, host: Host, coming: int, all_coming: int, *, background: bool) -> int:
        """How many more requests a host may be given, beyond those that are about to ask for a
        turn. Background ones leave room, so that a demand read finds some at once."""
        taken, free = host.active + host.waiting + coming, self.total - self.active - all_coming
        if 2 * taken >= host.share:
            self._ask_for_share(host, taken)
        most = min(host.limit, host.share)
        if background:
            if host.waiting:
                return 0
            most = min(most, _BACKGROUND) if self.shares_hosts else most
        if len(self._hosts) > 1:
            free = (free - taken + 1) // 2
        return min(int(most) - taken, free)

    def _ask_for_share(self, host: Host, taken: int) -> None:
        now = time.monotonic()
        if host.share < self._per_host and now - host.asked_at > _ASK_AGAIN * host.was_refused:
            self._settle_share(host, min(self._per_host, 4 * taken), now)

    def _settle_share(self, host: Host, wanted: int, now: float) -> None:
        host.share = self._board.share(host.tag, host.connections, max(wanted, _UNASKED))
        host.asked_at, host.was_refused = now, host.share < wanted
        self._sharing.add(host)

    def renew_shares(self) -> None:
        """A share lapses unless this is called every second or so."""
        for host in list(self._sharing):
            if host.connections:
                self._renew_share(host, time.monotonic())
            else:
                self._give_up_share(host)
        if self._shut:
            self._wake()

    def _renew_share(self, host: Host, now: float) -> None:
        wanted = max(host.connections, 2 * (host.active + host.waiting))
        self._settle_share(host, min(self._per_host, wanted), now)

    def _give_up_share(self, host: Host) -> None:
        self._board.share(host.tag, 0, 0)
        host.share, host.asked_at = _UNASKED, 0.0
        self._sharing.remove(host)

    def close(self) -> None:
        for host in list(self._sharing):
            self._give_up_share(host)

    def is_wanted(self, host: Host) -> bool:
        """Whether another request may be waiting for a turn that one to `host` holds."""
        return bool(host.waiting or self._shut or self._options.per_host)

    def _is_open(self, host: Host) -> bool:
        active, free = host.active, self.total - self.active
        if active >= host.share:
            self._ask_for_share(host, active)
        fair = active < free or len(self._hosts) == 1
        return free > 0 and fair and active + 1 <= host.limit and active < host.share

    def try_enter(self, host: Host) -> bool:
        """Take a turn if there is no need to wait for it."""
        if host.waiting or not (self._is_simple and self._is_open(host)):
            return False
        if (now := time.monotonic()) > host.unpaused_until:
            if self._board.delay(host.tag, None) or self.health.is_troubled(host):
                return False
            host.unpaused_until = now + _POLL
        if host.asked_at and now - host.asked_at > _RENEW:
            self._renew_share(host, now)
        host.active += 1
        self.active += 1
        return True

    async def enter(self, host: Host) -> int | None:
        """Wait for a turn. The result goes back to `leave`."""
        if self.try_enter(host):
            return None
        host.waiting += 1
        try:
            async with host.turn:
                slot = await self._wait(host)
        finally:
            host.waiting -= 1
        host.active += 1
        self.active += 1
        return slot

    async def _wait(self, host: Host) -> int | None:
        while True:
            if not self._is_open(host):
                await self._until_open(host)
                continue
            slot, delay = self._try_shared_limits(host)
            if not delay:
                return slot
            await asyncio.sleep(delay)

    async def _until_open(self, host: Host) -> None:
        self._shut[host] = opened = asyncio.get_running_loop().create_future()
        try:
            await opened
        finally:
            del self._shut[host]
            # Whether or not this request takes the turn, there may be one for another host.
            if self._shut:
                asyncio.get_running_loop().call_soon(self._wake)

    def _try_shared_limits(self, host: Host) -> tuple[int | None, float]:
        """A slot if they are counted, or the seconds to wait before trying again."""
        board, options, slot = self._board, self._options, None
        if host.polite:
            host.polite = False
            return None, 2 * _POLL
        if options.per_host and (slot := board.take_slot(host.tag, options.per_host)) is None:
            return None, _POLL
        rates = filter(None, (options.rate, self.health.rate(host)))
        delay = board.delay(host.tag, min(rates, default=None))
        if delay and slot is not None:
            board.release_slot(host.tag, slot)
        return slot, delay

    def leave(self, host: Host, slot: int | None) -> None:
        host.active -= 1
        self.active -= 1
        if slot is not None:
            host.polite = self._board.release_slot(host.tag, slot)
        if self._shut:
            self._wake()

    def _wake(self) -> None:
        for host, opened in self._shut.items() if self.active < self.total else ():
            if not opened.done() and self._is_open(host):
                return opened.set_result(None)
        return None

    def served(self, host: Host, sent_at: float = 0.0) -> None:
        host.served += 1
        self.answered += 1
        if host.served >= host.report_at or time.monotonic() > host.report_by:
            self.health.answered(host, sent_at)
        if host.limit < self._per_host:
            calm = host.served - host.throttled_at
            host.limit = min(self._per_host, host.limit + min(1, 0.05 + calm / host.limit / 50))
        if self.total < self._most and time.monotonic() > self._short_until:
            self.total += 1

    def throttled(self, host: Host, pause: float | None) -> None:
        # A stray refusal of the last request of a batch says little, so one can only halve it.
        host.limit = max(1.0, host.limit / 2, min(host.limit, host.active) - 1.0)
        host.throttled_at = host.served
        self.health.throttled(host)
        if pause:
            self._board.pause(host.tag, pause)
            host.unpaused_until = 0.0

    def out_of_descriptors(self) -> None:
        self.total = max(1, min(self.total, self.active * 3 // 4))
        self._short_until = time.monotonic() + _SHORTAGE
