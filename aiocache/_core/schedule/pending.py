"""One download, and everyone in this process who waits for it."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import dataclasses
import enum
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from aiocache._core.keys import Target
from aiocache.errors import CacheError
from aiocache.fetchers.base import Version
from aiocache.fetchers.http.dead_links import HostShares
from aiocache.fetchers.http.host_limits import Host
from aiocache.fetchers.http.plain import PlainRequest
from aiocache.stores.blobs.blob import Blob
from aiocache.stores.log.records import Entry

Stored = Entry | Blob
#: None stands for an entry that is in the shared tier, and was not copied since nobody asked.
Outcome = Stored | BaseException | None


class Priority(enum.IntEnum):
    #: Somebody is waiting for it.
    DEMAND = 0
    #: It is in a window, and will be read soon.
    AHEAD = 1
    #: Hints and prefetching.
    BACKGROUND = 2


class Line(enum.IntEnum):
    """A host's queue has one for each priority, and one for small look-ahead that is now due."""

    DEMAND = 0
    DUE = 1
    AHEAD = 2
    BACKGROUND = 3


class Waiter:
    """Keeps a download alive. This one wants it in the cache, and nothing more."""

    #: Whether it will come for the object later, so that a download with no room may wait for that.
    will_read = False
    #: If it can do without the object: how its dataset's links are spread over hosts.
    shares: HostShares | None = None

    def has_room(self, size: int | None) -> bool:
        """Whether the body may come now. Before the reply, its size is None."""
        return True

    def finished(self, download: PendingDownload) -> None:
        pass


class BodyStart(NamedTuple):
    """The first bytes of a body that is being gathered in memory. `chunks` grows."""

    chunks: list[bytes]
    size: int | None
    version: Version


class HostQueue:
    """The downloads from one host. Files and commands count as one, with no `host`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.host: Host | None = None
        #: The lines that are not empty.
        self.waiting: dict[Line, collections.OrderedDict[PendingDownload, None]] = {}
        #: Those under way and not paused; those of them chosen in this turn; and the paused.
        self.running = self.starting = self.paused = 0
        #: When it last finished one, and how many were running if that is long ago.
        self.heard, self.stalled = 0.0, 0


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class PendingDownload:
    """It is cancelled when the last of its waiters leaves, and not before."""

    name: bytes
    target: Target
    priority: Priority
    waiters: list[Waiter]
    #: For a download that is not of a whole object, what its task runs.
    job: Callable[[PendingDownload], Coroutine[Any, Any, Stored]] | None
    queue: HostQueue = dataclasses.field(init=False)
    #: Where it waits in that queue, if it does.
    line: Line | None = None
    #: Set aside until a window has room for it.
    is_parked: bool = False
    has_started: bool = False
    is_done: bool = False
    #: What does the work: callbacks, or else a task.
    request: PlainRequest | None = None
    task: asyncio.Task[Stored] | None = None
    #: The key's version in the tiers when it started.
    version: int = 0
    #: When it started. A job that began later may not take its reply as current.
    asked: float = 0.0
    #: Whether it has the key's claim, and whether it is waiting for another process that has.
    is_claimed: bool = False
    is_elsewhere: bool = False
    #: What waiters want, which decides where a body goes if no tier has room for it. With neither,
    #: nobody would read it.
    to_memory: bool = False
    to_disk: bool = False
    #: Whether a waiter wants the entry itself, and whether one reads the body as it arrives.
    wants_entry: bool = False
    is_followed: bool = False
    outcome: Outcome = None
    #: Bytes that it fetched, or None if it found the object cached.
    downloaded: int | None = None
    partial: BodyStart | Blob | None = None
    progress: int = 0
    trace_number: int = 0
    _news: asyncio.Event | None = None

    def has_room(self, size: int | None) -> bool:
        """Every waiter is asked, as windows learn sizes from the question."""
        if len(self.waiters) == 1:
            return self.waiters[0].has_room(size)
        return True in [waiter.has_room(size) for waiter in self.waiters]

    def advance(self) -> None:
        self.progress += 1
        if self._news is not None:
            self._news.set()
            self._news = None

    async def news(self, seen: int, timeout: float) -> None:
        """Wait until there is more than at progress `seen`."""
        if self.progress == seen and not self.is_done:
            self._news = news = self._news or asyncio.Event()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await news.wait()


def closed_meanwhile() -> CacheError:
    return CacheError("This cache was closed during the download. Open a new one.")
