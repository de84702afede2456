"""`prefetch`: fill the cache from a list of any length, in flat memory."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import json
import tempfile
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass

from aiocache._core.download.digests import is_wanted
from aiocache._core.download.large import NotKept
from aiocache._core.keys import Target
from aiocache._core.operations import Operations
from aiocache._core.schedule import lookup
from aiocache._core.schedule.engine import Engine
from aiocache._core.schedule.pending import PendingDownload, Priority, Waiter
from aiocache._sizes import MIB
from aiocache.fetchers import local, urls
from aiocache.fetchers.urls import Url, each_url
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.since import ANY_TIME

#: A URL, and the SHA-256 that its object must have if one is given.
Wanted = tuple[Url, str | None]

_BATCH = 128
_FAILURES_KEPT = 1000
_CHECKERS, _UNCHECKED = 4, 1024


@dataclass(frozen=True, slots=True)
class PrefetchReport:
    """`total` is `downloaded + already_cached + failed`. A local file read in place counts as
    cached. `not_kept` of those that did not fail are no longer cached, as they did not fit."""

    total: int
    downloaded: int
    downloaded_bytes: int
    already_cached: int
    failed: int
    not_kept: int
    #: The first 1,000 failures: the URL without its secrets, and the error.
    failures: tuple[tuple[str, Exception], ...]

    @property
    def ok(self) -> bool:
        """Whether every object is in the cache now."""
        return not self.failed and not self.not_kept


class Prefetch(Waiter):
    """Call `add` any number of times, then `drain`, then `finish`; and `close` whatever happens.

    The counts may be read from any thread. `on_failure` gets the URL as given, its digest and the
    error, for objects that did not fit too. It may run on the event loop, so it must be quick.
    `check` runs in a thread on each object once it is cached. If it raises, the object has failed.
    """

    def __init__(
        self,
        operations: Operations,
        on_failure: Callable[[str, str | None, Exception], None] | None = None,
        check: Callable[[str], object] | None = None,
    ) -> None:
        self._operations = operations
        self._runner = operations.runner
        self._tiers = operations.handle.attach()
        self._on_failure = on_failure
        self._check = check
        self._checkers = concurrent.futures.ThreadPoolExecutor(_CHECKERS, "aiocache-check")
        self._unchecked = 0
        #: Guards the counts. Taken through the condition, Ctrl-C could leave it held.
        self._counting = threading.RLock()
        self._check_ended = threading.Condition(self._counting)
        self._partial: list[Blob] = []
        self.total = self.downloaded = self.downloaded_bytes = 0
        self.already_cached = self.failed = self.not_kept = 0
        self._failures: list[tuple[str, Exception]] = []
        #: What it waits for, and as which of the caller's targets. Only the loop changes it.
        self._outstanding: dict[PendingDownload, list[Target]] = {}
        self._arrived: list[Target] = []
        # What should be cached, to count at the end what still is. It has no name in any folder.
        self._spool = tempfile.SpooledTemporaryFile(4 * MIB)  # noqa: SIM115

    async def run(self, given: Iterable[Url] | AsyncIterable[Url]) -> PrefetchReport:
        with contextlib.closing(self):
            async for batch in _batches(given):
                await self.add([(url, None) for url in batch])
            await self.drain()
            return await self.finish()

    async def add(self, batch: list[Wanted]) -> None:
        """Returns when there is room for more."""
        missing = await self._runner.blocking(self._sort, batch)

        async def enqueue(engine: Engine) -> None:
            for target in missing:
                download = engine.scheduler.request(target, Priority.BACKGROUND, self)
                self._outstanding.setdefault(download, []).append(target)
            await engine.scheduler.until(engine.scheduler.wants_more)

        if missing:
            await self._runner.on_loop(enqueue)
        if self._unchecked > _UNCHECKED:
            await self._runner.blocking(self._await_checks, _UNCHECKED)

    async def drain(self) -> None:
        """Wait until everything added is on disk, or has failed."""
        if self._outstanding:
            await self._runner.on_loop(lambda e: e.scheduler.until(lambda: not self._outstanding))
        if self._unchecked:
            await self._runner.blocking(self._await_checks, 0)
        await self._runner.blocking(self._tiers.mover.flush)

    async def finish(self) -> PrefetchReport:
        await self._runner.blocking(self._count_lost)
        return PrefetchReport(
            self.total,
            self.downloaded,
            self.downloaded_bytes,
            self.already_cached,
            self.failed,
            self.not_kept,
            tuple(self._failures),
        )

    def close(self) -> None:
        if self._outstanding:
            self._runner.post(self._withdraw)
        self._checkers.shutdown(wait=False, cancel_futures=True)
        self._spool.close()

    def _withdraw(self, engine: Engine) -> None:
        while self._outstanding:
            download, targets = self._outstanding.popitem()
            for _ in targets:
                engine.scheduler.leave(download, self)

    @property
    def arriving(self) -> int:
        """Bytes that have come of large objects that are not whole yet. It reads the disk."""
        if not self._outstanding:
            return 0

        def note(engine: Engine) -> None:
            own = (each for each in engine.scheduler.started if each in self._outstanding)
            self._partial = [each.partial for each in own if isinstance(each.partial, Blob)]

        self._runner.post(note)  # For the next call: a progress bar must not wait for the loop.
        total = 0
        for blob in self._partial:
            with contextlib.suppress(OSError, ValueError, Damaged, Missing):
                if blob.size and not blob.is_complete():
                    total += blob.size - sum(stop - start for start, stop in blob.gaps())
        return total

    def _sort(self, batch: list[Wanted]) -> list[Target]:
        """Those that need a download."""
        self.total += len(batch)
        lookup.examine(self._tiers, targets := list(self._targets(batch)))
        missing = []
        for target in targets:
            try:
                is_listed = target.ticket is None or target.old is not None
                is_there = is_listed and self._is_in_place(target)
            except Exception as error:
                self._fail(target.url, target.sha256, error)
                continue
            if is_there:
                self._arrive(target, None)
            else:
                missing.append(target)
        self._write_spool()
        return missing

    def _targets(self, batch: list[Wanted]) -> Iterator[Target]:
        for url, digest in batch:
            try:
                yield self._operations.target(url, digest)
            except Exception as error:
                self._fail(str(url), digest, error)

    def _is_in_place(self, target: Target) -> bool:
        tiers = self._tiers
        if not target.key:
            local.size(target.url) if target.sha256 is None else lookup.read(tiers, target)
            return True
        found = tiers.summary(target.key, disk_only=tiers.disk is not None, touch=True)
        if found is None and tiers.disk is not None:
            self._persist(target)
            found = tiers.summary(target.key, disk_only=True)
        if found is None or not target.since.accepts(tiers, found):
            return False
        if target.sha256 is None:
            return True
        cached = tiers.peek(target.key, target.since)
        return cached is not None and is_wanted(cached, target)

    def _persist(self, target: Target) -> None:
        tiers = self._tiers
        version = tiers.version(target.key)
        tiers.persist(target.key)
        if not tiers.holds_quick(target.key):
            blob = tiers.peek(target.key, ANY_TIME)
            if isinstance(blob, Blob) and blob.log is not tiers.disk:
                with contextlib.suppress(Damaged, Missing):
                    placement.copy(tiers, blob, tiers.disk, version)

    def finished(self, download: PendingDownload) -> None:
        target = (targets := self._outstanding[download]).pop(0)
        if isinstance(download.outcome, Exception):
            self._fail(target.url, target.sha256, download.outcome)
        else:
            # Of two who wait for one download, only the first counts it.
            size, download.downloaded = download.downloaded, None
            self._arrive(target, size)
        if not targets:
            del self._outstanding[download]

    def _arrive(self, target: Target, size: int | None) -> None:
        if self._check is None:
            return self._succeed(target, size)
        with self._counting, contextlib.suppress(RuntimeError):  # After `close`.
            self._checkers.submit(self._run_check, self._check, target, size)
            self._unchecked += 1
        return None

    def _run_check(self, check: Callable[[str], object], target: Target, size: int | None) -> None:
        try:
            check(target.url)
        except Exception as error:
            if not self._spool.closed:  # Else it was our own closing that broke it off.
                self._fail(target.url, target.sha256, error)
        else:
            self._succeed(target, size)
        finally:
            with self._counting:
                self._unchecked -= 1
                self._check_ended.notify_all()

    def _await_checks(self, left: int) -> None:
        with self._counting:
            self._check_ended.wait_for(lambda: self._unchecked <= left)

    def _succeed(self, target: Target, size: int | None) -> None:
        if target.key:
            self._arrived.append(target)
        with self._counting:
            if size is None:
                self.already_cached += 1
            else:
                self.downloaded += 1
                self.downloaded_bytes += size

    def _fail(self, url: str, digest: str | None, error: Exception) -> None:
        with self._counting:
            self.failed += 1
        if len(self._failures) < _FAILURES_KEPT:
            self._failures.append((urls.redact(url), error.with_traceback(None)))
        if self._on_failure is not None:
            self._on_failure(url, digest, error)

    def _write_spool(self) -> None:
        if count := len(self._arrived):
            some = [
                (target.url, target.key.hex(), target.sha256) for target in self._arrived[:count]
            ]
            del self._arrived[:count]
            self._spool.write(json.dumps(some).encode() + b"\n")

    def _count_lost(self) -> None:
        tiers = self._tiers
        self._write_spool()
        self._spool.seek(0)
        for some in map(json.loads, self._spool):
            wanted = [bytes.fromhex(name) for _, name, _ in some]
            kept = tiers.packed_on_disk(wanted)
            for key, (url, _, digest) in zip(wanted, some, strict=True):
                if key not in kept and not tiers.summary(key, disk_only=tiers.disk is not None):
                    self._lose(url, digest)

    def _lose(self, url: str, digest: str | None) -> None:
        self.not_kept += 1
        if self._on_failure is not None:
            problem = "is not kept, most likely for lack of room. Raise disk=, or prefetch less"
            self._on_failure(url, digest, NotKept(f"{urls.redact(url)} {problem}."))


async def _batches(given: Iterable[Url] | AsyncIterable[Url]) -> AsyncIterator[list[Url]]:
    if isinstance(given, AsyncIterable):
        async for url in given:
            yield [url]
    else:
        rest = iter(each_url(given))
        while batch := list(itertools.islice(rest, _BATCH)):
            yield batch
