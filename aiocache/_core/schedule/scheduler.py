"""The one place where downloads start.

A download waits in its host's queue, and takes a claim only when it starts. So what is merely hoped
for never stands in the way of a demand read, in this process or another, and a slow host holds up
only its own queue.

Work goes by turns of the loop. One turn publishes what has arrived under one hold of the tier's
lock, tells the waiters, and takes the claims of the next downloads under one hold of theirs.

Demand is limited only by the hosts' limits. The other priorities share the congestion window.
"""

from __future__ import annotations

import asyncio
import collections
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any

from aiocache import _trace
from aiocache._core.download.general import Download
from aiocache._core.download.plain import PlainDownloads
from aiocache._core.keys import Target
from aiocache._core.schedule.congestion import SILENCE, TICK, Congestion, ceiling
from aiocache._core.schedule.pending import (
    HostQueue,
    Line,
    Outcome,
    PendingDownload,
    Priority,
    Stored,
    Waiter,
    closed_meanwhile,
)
from aiocache._core.services import Services
from aiocache._sizes import MIB
from aiocache.errors import CacheError
from aiocache.fetchers import urls
from aiocache.fetchers.base import FirstRequest
from aiocache.fetchers.http.dead_links import HostShares
from aiocache.fetchers.http.plain import SMALL
from aiocache.stores.ipc.control_block import Count

#: Hints past this many waiting downloads are dropped, and a prefetch stops reading its list.
MOST_WAITING = 100_000
#: Downloads started in one turn, so that replies are read in between.
_BURST = 64
#: Files and commands that are read at once for nobody.
_OTHER_SOURCES = 16
#: While most replies are still to come, those that have may wait so long, up to so many bytes, to
#: share a turn.
_GATHER, _GATHER_BYTES = 0.003, 4 * MIB
_AHEAD = Priority.AHEAD
_LINES = Line.DEMAND, Line.AHEAD, Line.BACKGROUND


def _shares_of(download: PendingDownload | None) -> HostShares | None:
    """Those of its waiters, if every one of them can do without it."""
    shares = [waiter.shares for waiter in download.waiters] if download else []
    return shares[0] if shares and None not in shares else None


class Scheduler:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._tiers = services.tiers
        self._limits = services.limits
        self._claims = services.claims
        self._loop = asyncio.get_running_loop()
        self._plain = PlainDownloads(services, self._arrived, self.finish, self._start_task)
        self._congestion = Congestion(self._limits)
        self.downloads: dict[bytes, PendingDownload] = {}
        self._queues: dict[str, HostQueue] = {}
        #: For each line, the queues that were last seen to have both work and room, in turn.
        self._ready = tuple(collections.OrderedDict[HostQueue, None]() for _ in Line)
        #: Queues that have work, but had no room when last asked.
        self._blocked: set[HostQueue] = set()
        #: Whether what is due cannot count on a connection coming free soon.
        self._is_stuck = False
        #: Downloads in the queues, and those under way, paused ones included.
        self.waiting = 0
        self.started: set[PendingDownload] = set()
        #: Those that were chosen while the claims' lock was busy.
        self._unclaimed: list[PendingDownload] = []
        #: How the last URL began, and its host's name. The next one is most likely the same.
        self._last_host: tuple[str | tuple[()], str] = (), ""
        self._stalled = 0
        self._last_finish = self._all_looked_at = time.monotonic()
        self._turn_is_due = self.closed = False
        self._gathering: asyncio.TimerHandle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._by_task: dict[object, PendingDownload] = {}
        self._limits.dead_links.shares = lambda: _shares_of(
            self._by_task.get(asyncio.current_task())
        )

    def request(
        self,
        target: Target,
        priority: Priority,
        waiter: Waiter,
        job: Callable[[PendingDownload], Coroutine[Any, Any, Stored]] | None = None,
    ) -> PendingDownload:
        """Join the object's download, or queue one. `waiter` stays until it is told that the
        download has finished, or until it `leave`s."""
        if self.closed:
            raise closed_meanwhile()
        name = target.key + (target.since.tag if target.sha256 is None else target.sha256.encode())
        if self._tiers.trace_id and priority is Priority.BACKGROUND:
            _trace.emit(_trace.HINT, 0, self._tiers.trace_id, target.key)
        download = self.downloads.get(name)
        if download is None or (
            download.has_started and download.version != self._tiers.version(target.key)
        ):
            download = self.downloads[name] = PendingDownload(name, target, priority, [waiter], job)
            self._enqueue(download)
            return download
        download.waiters.append(waiter)
        if priority < download.priority and not download.has_started:
            self._dequeue(download)
            # Small look-ahead that is due takes the next connection to come free. Opening one for
            # each would undo the congestion window whenever the reader is the faster.
            is_due = download.priority is _AHEAD and self._services.mean_size <= SMALL
            download.target, download.priority, download.is_parked = target, priority, False
            self._enqueue(download, is_due=is_due)
        else:
            download.priority = min(priority, download.priority)
            self.reconsider(download)
        return download

    def reconsider(self, download: PendingDownload) -> None:
        """One that is waiting for room in a window may have some now."""
        if download.is_parked:
            if download.has_room(None):
                download.is_parked = False
                self._enqueue(download)
        elif download.task is not None:
            download.advance()

    def leave(self, download: PendingDownload, waiter: Waiter) -> None:
        if download.is_done:
            return
        download.waiters.remove(waiter)
        if download.waiters:
            self.reconsider(download)
        else:
            self._cancel(download)

    def _cancel(self, download: PendingDownload) -> None:
        if download.task is not None:
            self._unlist(download)
            download.task.cancel()
        elif download.request is not None:
            self._plain.cancel(download)
            self.finish(download, closed_meanwhile())
        elif not download.is_claimed:  # Else it has arrived, and is about to be published.
            self.finish(download, closed_meanwhile())

    def _enqueue(self, download: PendingDownload, *, is_due: bool = False) -> None:
        url = download.target.url
        if not url.startswith(self._last_host[0]):
            start, rest = urls.split(url)
            self._last_host = (
                start + "/" if start and rest[:1] == "/" else (),
                self._limits.name_of(url),
            )
        if (queue := self._queues.get(name := self._last_host[1])) is None:
            queue = self._queues[name] = HostQueue(name)
        download.queue = queue
        line = download.line = Line.DUE if is_due else _LINES[download.priority]
        if (waiting := queue.waiting.get(line)) is None:
            waiting = queue.waiting[line] = collections.OrderedDict()
        waiting[download] = None
        self._ready[line][queue] = None
        self.waiting += 1
        if not self._turn_is_due:
            self._turn_soon()

    def _dequeue(self, download: PendingDownload) -> None:
        if (line := download.line) is not None:
            queue, download.line = download.queue, None
            self.waiting -= 1
            del queue.waiting[line][download]
            if not queue.waiting[line]:
                del queue.waiting[line]
                self._ready[line].pop(queue, None)
                self._tidy(queue)

    def _turn_soon(self) -> None:
        if not self._turn_is_due:
            self._turn_is_due = True
            self._loop.call_soon(self._turn)

    def _arrived(self) -> None:
        """A body is waiting to be published."""
        publisher = self._services.publisher
        if publisher.size >= _GATHER_BYTES:
            publisher.flush()  # Now, while they are in the processor's cache.
        elif self._turn_is_due:
            pass
        elif 2 * len(publisher.items) >= len(self.started):
            self._turn_soon()
        elif self._gathering is None:
            self._gathering = self._loop.call_later(_GATHER, self._turn_soon)

    def _turn(self) -> None:
        if self._gathering is not None:
            self._gathering.cancel()
            self._gathering = None
        self._services.publisher.flush()
        self._turn_is_due = False
        if self.closed:
            return
        if chosen := self._choose():
            self._start(chosen)
        if not self.waiting:
            self._services.turn_is_needed = False
        if self.waiting and self._timer is None:
            self._timer = self._loop.call_later(TICK, self._look_again, time.monotonic() + TICK)
        self._changed.set()

    def _choose(self) -> list[PendingDownload]:
        chosen = [each for each in self._unclaimed if not each.is_done]
        self._unclaimed = []
        for line, ready in zip(Line, self._ready, strict=True):
            while ready and (room := self._room(line, len(chosen))) > 0:
                queue = ready.popitem(last=False)[0]
                share = max(1, room // (len(ready) + 1))
                if (count := min(share, self._room_at(queue, line, len(chosen)))) > 0:
                    self._take(queue, line, count, chosen)
                else:
                    self._blocked.add(queue)
        if len(chosen) >= _BURST and self.waiting:
            self._turn_soon()
        return chosen

    def _is_urgent(self, line: Line) -> bool:
        return line is Line.DEMAND or (line is Line.DUE and self._is_stuck)

    def _room(self, line: Line, chosen: int) -> int:
        """Downloads from a silent host take no CPU and bring no bytes, so they are extra."""
        room = min(_BURST, self._limits.total - self._limits.active) - chosen
        if self._is_urgent(line):
            return room
        return min(room, self._most() + self._stalled - self._running())

    def _running(self) -> int:
        return len(self.started) - self._services.paused

    def _most(self) -> int:
        return min(self._congestion.size, ceiling(self._limits.total, self._services.mean_size))

    def _room_at(self, queue: HostQueue, line: Line, chosen: int) -> int:
        if not queue.name:
            return _BURST if line <= Line.DUE else _OTHER_SOURCES - queue.running
        host = queue.host = self._limits.host(queue.name)
        if self._is_urgent(line):
            return self._limits.free_turns(host, queue.starting, chosen, background=False)
        elsewhere = max(queue.starting, queue.running - host.active - host.waiting)
        room = self._limits.free_turns(host, elsewhere, chosen, background=True)
        if len(self._queues) == 1 and not self._stalled:
            return room
        others = self._running() - queue.running - (self._stalled - queue.stalled)
        half = (ceiling(self._limits.total, self._services.mean_size) - others + 1) // 2
        return min(room, min(half, self._most() - others) - queue.running)

    def _take(
        self, queue: HostQueue, line: Line, count: int, chosen: list[PendingDownload]
    ) -> None:
        waiting, before, now = queue.waiting[line], len(chosen), time.time()
        while count and waiting:
            download = waiting.popitem(last=False)[0]
            download.line = None
            self.waiting -= 1
            if download.priority is _AHEAD and not download.has_room(None):
                download.is_parked = True
                continue
            download.has_started, download.asked = True, now
            download.version = self._tiers.version(download.target.key)
            chosen.append(download)
            count -= 1
        if not queue.running:
            queue.heard = time.monotonic()
            self._last_finish = self._last_finish if self.started else queue.heard
        queue.running += len(chosen) - before
        queue.starting += len(chosen) - before
        self.started.update(chosen[before:])
        if waiting:
            self._ready[line][queue] = None
        else:
            del queue.waiting[line]
            self._tidy(queue)

    def _start(self, chosen: list[PendingDownload]) -> None:
        for download in chosen:
            download.queue.starting = 0
        if self._limits.dead_links.has_any():
            chosen = [each for each in chosen if not self._fails_again(each)]
        if (won := self._claims.claim_many([each.target.key for each in chosen])) is None:
            self._unclaimed = chosen
            self._gathering = self._loop.call_later(0.001, self._turn_soon)
            return
        for download, is_won in zip(chosen, won, strict=True):
            download.is_claimed = is_won
            try:
                if not (is_won and self._plain.start(download)):
                    self._start_task(download, None)
            except Exception as error:  # Or its waiters would wait for ever.
                self.finish(download, error)

    def _start_task(self, download: PendingDownload, first: FirstRequest | None) -> None:
        if download.job is not None:
            work = self._run_job(download, download.job)
        else:
            work = Download(self._services, download, download.target).whole(first)
        download.task = asyncio.Task(work)  # A factory might run it eagerly, in mid-turn.
        download.task.add_done_callback(functools.partial(self._task_ended, download, first))
        self._by_task[download.task] = download

    def _fails_again(self, download: PendingDownload) -> bool:
        """End it if the job remembers its failure, and save it a claim and a task."""
        dead, target = self._limits.dead_links, download.target
        if download.is_done:  # A waiter of the one before has left it.
            return True
        if target.ticket is None or target.old or (shares := _shares_of(download)) is None:
            return False
        known = dead.failure_of(target.url, download.queue.name, shares)
        if known is None or dead.is_due(known):
            return False
        self.finish(download, known.error(target.url))
        return True

    async def _run_job(
        self,
        download: PendingDownload,
        job: Callable[[PendingDownload], Coroutine[Any, Any, Stored]],
    ) -> Stored:
        if not download.is_claimed:
            await self._claims.claim(download.target.key)
            download.is_claimed = True
        return await job(download)

    def _task_ended(
        self, download: PendingDownload, first: FirstRequest | None, task: asyncio.Task[Stored]
    ) -> None:
        del self._by_task[task]
        if first is not None:
            first.close()
        error = closed_meanwhile() if task.cancelled() else task.exception()
        if isinstance(error, CacheError) and not task.cancelled():
            self._tiers.counts[Count.failures] += 1
        download.task = download.partial = None
        self.finish(download, error or task.result())

    def finish(self, download: PendingDownload, outcome: Outcome) -> None:
        queue = download.queue
        if download.is_claimed:
            self._claims.release(download.target.key)
        if download.has_started:
            self.started.remove(download)
            queue.running -= 1
            queue.heard = self._last_finish = time.monotonic()
        else:
            self._dequeue(download)
        self._unlist(download)
        download.is_done, download.is_parked, download.outcome = True, False, outcome
        waiters, download.waiters = download.waiters, []
        for waiter in waiters:
            try:
                waiter.finished(download)
            except Exception as error:  # The rest of the turn must go on.
                self._loop.call_exception_handler(
                    {"message": "A waiter failed", "exception": error}
                )
        if download.is_followed:
            download.advance()
        if queue in self._blocked:
            self._unblock(queue)
        if not queue.running:
            self._tidy(queue)
        if not self._turn_is_due:
            self._turn_soon()

    def _unlist(self, download: PendingDownload) -> None:
        if self.downloads.get(download.name) is download:
            del self.downloads[download.name]

    def _tidy(self, queue: HostQueue) -> None:
        if not (queue.running or queue.paused or queue.waiting):
            if self._queues.get(queue.name) is queue:
                del self._queues[queue.name]
            self._stalled, queue.stalled = self._stalled - queue.stalled, 0

    def _look_again(self, due: float) -> None:
        self._timer, now = None, time.monotonic()
        self._congestion.look(
            self._running(), self._stalled, now - due, now - self._last_finish, self.waiting > 0
        )
        services = self._services
        self._is_stuck = services.mean_size > SMALL or now - self._last_finish > SILENCE
        services.turn_is_needed = bool(services.paused) and self._is_turn_needed()
        if (self._stalled or len(self._queues) > 1) and now - self._all_looked_at > 4 * TICK:
            self._all_looked_at = now
            self._count_stalled(now)
        for queue in list(self._blocked):
            self._unblock(queue)
        if any(self._ready[line] and self._room(line, 0) > 0 for line in Line):
            self._turn_soon()
        elif self.waiting:
            self._timer = self._loop.call_later(TICK, self._look_again, now + TICK)
        self._changed.set()

    def _is_turn_needed(self) -> bool:
        """Whether paused downloads are in the way of any but further look-ahead."""
        lines = Line.DEMAND, Line.DUE, Line.BACKGROUND
        if self._limits.active >= self._limits.total and any(self._ready[each] for each in lines):
            return True
        return any(
            queue.paused and not queue.waiting.keys().isdisjoint(lines) for queue in self._blocked
        )

    def _count_stalled(self, now: float) -> None:
        for queue in {download.queue for download in self.started}:
            stalled = queue.running if len(self._queues) > 1 and now - queue.heard > SILENCE else 0
            self._stalled, queue.stalled = self._stalled + stalled - queue.stalled, stalled

    def _unblock(self, queue: HostQueue) -> None:
        self._blocked.remove(queue)
        for line in queue.waiting:
            self._ready[line][queue] = None

    def wants_more(self) -> bool:
        """Reading far ahead in a list pays only if it may find work for another host than a slow
        one."""
        far = len(self._queues) > 1 or time.monotonic() - self._last_finish > SILENCE
        idle = self._running() < self._most() + self._stalled
        return self.waiting < (MOST_WAITING if far and idle else 1024)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.closed:
                raise closed_meanwhile()
            self._changed.clear()
            await self._changed.wait()

    def drop_claims(self) -> None:
        """For when the loop has closed under its downloads."""
        for download in self.started:
            if download.is_claimed:
                download.is_claimed = False
                self._claims.release(download.target.key)

    async def close(self) -> None:
        self.closed = True
        for timer in (self._timer, self._gathering):
            if timer is not None:
                timer.cancel()
        for download in {*self.downloads.values(), *self.started}:
            if not download.is_done:
                self._cancel(download)
        self._changed.set()
        if tasks := [download.task for download in self.started if download.task]:
            await asyncio.wait(tasks)
        await self._limits.dead_links.close()
        await self._services.publisher.close()
        # The end of `asyncio.run` cancels the publisher's task too.
        for download in [each for each in self.started if each.task is None]:
            self.finish(download, closed_meanwhile())
