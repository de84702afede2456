"""What downloads on one event loop share: sources, threads for the disk, and memory."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from aiocache import _trace
from aiocache._core import tracing
from aiocache._core.download.link_board import LinkBoard
from aiocache._core.download.publishing import Publisher
from aiocache._core.keys import Keys, of_note
from aiocache._core.schedule.claims import LoopClaims
from aiocache._core.settings import Settings
from aiocache._sizes import MIB
from aiocache.errors import FetchError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Body, Request, Source
from aiocache.fetchers.buckets.source import BucketSource
from aiocache.fetchers.custom import CustomSource
from aiocache.fetchers.globs import Lister
from aiocache.fetchers.http.body import HttpSource
from aiocache.fetchers.http.client import Client
from aiocache.fetchers.http.host_limits import Host, Limits
from aiocache.fetchers.http.plain import Listener, PlainRequest
from aiocache.fetchers.local import LocalSource
from aiocache.fetchers.pipe import PipeSource
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.ipc.job_board import JobBoard
from aiocache.stores.log.records import Entry
from aiocache.stores.since import Since
from aiocache.stores.tiers import Tiers

if TYPE_CHECKING:
    from aiocache._core.archives.source import ZipSource

T = TypeVar("T")

_DISK_THREADS = 8
_LARGEST_NOTED = 8 * MIB
_PLAIN_SOURCES = HttpSource, BucketSource


class Services:
    #: Set by the engine, through which it reads its archives.
    members: ZipSource

    def __init__(self, settings: Settings, keys: Keys, tiers: Tiers) -> None:
        self._keys = keys
        self.freshness, self.label = keys.freshness, keys.label
        self.settings = settings
        self.tiers = tiers
        self.counts = tiers.counts
        self.claims = LoopClaims(tiers)
        self.publisher = Publisher(tiers, self.io)
        job = JobBoard(tiers.machine, settings.tier_config.created, lambda: settings.job.name)
        self.limits = Limits(settings.http, tiers.hosts, job, settings.schemes.host, self.open)
        self.threads = concurrent.futures.ThreadPoolExecutor(_DISK_THREADS, "aiocache-disk")
        #: A running mean of the sizes of recent objects, 0 before the first.
        self.mean_size = 0.0
        #: Downloads whose reply waits for room, and whether another needs a turn that they hold.
        self.paused, self.turn_is_needed = 0, False
        #: Each job and host that it has been said of that copies cannot be checked.
        self.warned: set[tuple[str, str]] = set()
        #: What must end before the threads do.
        self.closers: list[Callable[[], Awaitable[None]]] = []
        self._loop = asyncio.get_running_loop()
        self._sources: dict[str, Source] = {}

    async def io(self, function: Callable[..., T], *args: Any) -> T:
        # The thread is left with no reference, or it could keep a blob pinned after we go on.
        box: list[Any] = [functools.partial(function, *args)]
        try:
            done = self._loop.run_in_executor(self.threads, lambda: box.append(box.pop()()))
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            return function(*args)
        try:
            await done
            return cast("T", box.pop())
        finally:
            del done  # Or an error's traceback would keep its blob pinned until a collection.

    async def claim_unless(self, key: bytes, look: Callable[[], T | None]) -> T | None:
        """Take the claim and return None, unless `look`, which blocks, finds the work done."""
        while not self.claims.try_claim(key):
            await self.claims.wait(key)
            if found := await self.io(look):
                return found
        try:
            found = await self.io(look)
        except BaseException:
            self.claims.release(key)
            raise
        if found:
            self.claims.release(key)
        return found or None

    async def once(
        self, name: str, since: float, make: Callable[[], Awaitable[bytes]] | None = None
    ) -> tuple[bytes, bool]:
        """What `make` has given on this machine since that time, and whether that was just now."""
        tiers, key = self.tiers, of_note(name)

        def look() -> Entry | None:
            return found if isinstance(found := tiers.peek(key, Since(since)), Entry) else None

        if found := await self.claim_unless(key, look):
            return found.data, False
        try:
            data = await make() if make else b""
            await self.io(tiers.replace, key, tiers.entry(key, data))
            return data, True
        finally:
            self.claims.release(key)

    async def hook_headers(self, url: str) -> dict[str, str]:
        http = self._source("http")
        assert isinstance(http, HttpSource) and http.client.auth is not None
        return (await http.client.auth.ask(url)).headers

    def send_plain(
        self, url: str, host: Host, listener: Listener, subject: object, conditions: dict[str, str]
    ) -> PlainRequest | None:
        source = self._sources.get("http" if url.startswith(urls.HTTP) else url.partition(":")[0])
        if isinstance(source, _PLAIN_SOURCES):
            return source.send_plain(url, host, listener, subject, conditions)
        return None

    async def open(self, request: Request) -> Body:
        if urls.is_member(request.url):
            return await self.members.open(request)
        if not self.tiers.trace_id:
            return await self._open(request)
        if not (number := request.first and request.first.number):
            try:
                key = self._keys.of_url(request.url)
            except Exception:
                key = b""  # The source will say what is wrong with the URL.
            number = tracing.begin_request(self.tiers, request.url, key, request.is_range)
        return await tracing.opened(number, self._open(request))

    async def _open(self, request: Request) -> Body:
        kind = "http" if request.url.startswith(urls.HTTP) else urls.scheme(request.url)
        if self.settings.offline and kind != "file":
            raise FetchError(
                "The object is not cached, and the cache is offline. Prefetch it first, or pass"
                " offline=False",
                url=urls.redact(request.url),
                attempts=0,
            )
        body = await self._source("http" if kind == "https" else kind).open(request)
        body.version = body.version._replace(owner=self.freshness.owners.of_copy(request.url))
        return body

    def lister(self, root: str) -> Lister:
        source = self._source(urls.scheme(root))
        assert isinstance(source, BucketSource | CustomSource)
        return source

    def _source(self, kind: str) -> Source:
        if (source := self._sources.get(kind)) is None:
            source = self._sources[kind] = self._make_source(kind)
        return source

    def _make_source(self, kind: str) -> Source:
        if kind in ("file", "pipe"):
            return PipeSource(self.settings.http) if kind == "pipe" else LocalSource()
        if kind == "http":
            board = LinkBoard(self.tiers, self._keys, self.claims, self.io)
            return HttpSource(Client(self.settings.http, self.limits, self), board)
        http = self._source("http")  # All share its connections, and it closes them.
        assert isinstance(http, HttpSource)
        if (service := self.settings.schemes.services.get(kind)) is not None:
            return BucketSource(service, http.links)
        return CustomSource(kind, http.client)

    def note_size(self, size: int) -> None:
        size = _LARGEST_NOTED if size > _LARGEST_NOTED else size or 1
        self.mean_size += (size - self.mean_size) / 8 if self.mean_size else size

    def count_download(self, key: bytes, kind: int, size: int) -> None:
        """`kind` is for a trace."""
        tiers = self.tiers
        tiers.counts[Count.downloads] += 1
        tiers.counts[Count.downloaded_bytes] += size
        if tiers.trace_id:
            _trace.emit(_trace.DOWNLOAD, kind, tiers.trace_id, key, size)

    def requested(self) -> None:
        self._count(Count.requests, _trace.SEND)

    def retried(self) -> None:
        self._count(Count.retries, _trace.RETRY)

    def throttled(self) -> None:
        self._count(Count.throttled, _trace.THROTTLE)

    def _count(self, count: Count, event: int) -> None:
        self.counts[count] += 1
        if self.tiers.trace_id:
            tracing.note(event)

    async def close(self) -> None:
        for close in self.closers:
            await close()
        self.members.close()
        self.limits.close()
        self.claims.close()
        for source in self._sources.values():
            await source.close()
        # Work under way in a thread must end before the tiers close under it.
        try:
            await asyncio.to_thread(self.threads.shutdown)
        except RuntimeError:
            self.threads.shutdown()
