"""One version of a video's file, read by ranges through the cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from aiocache._core.client import Client, Target, drive, ranges
from aiocache._process.tasks import each_of
from aiocache._sizes import KIB
from aiocache._sync import SyncCache
from aiocache.errors import CorruptDataError, FormatError
from aiocache.fetchers import urls
from aiocache.fetchers.urls import Url
from aiocache.stores.since import ANY_TIME, Since

#: What is read in search of a header. A short video's whole index fits in it.
BLOCK = 64 * KIB


class HeldVersion(NamedTuple):
    """The version that the cache would serve without asking the source."""

    size: int
    #: Differs between versions of one object, and between its whole copy and its ranges.
    mark: str


class Replaced(CorruptDataError):
    """The file is no longer the version that was being read."""


class VideoFile:
    def __init__(self, cache: SyncCache, url: Url) -> None:
        self._cache = cache
        self._target = target = Client.of(cache).target(url)
        #: Whether what was cached of it has failed to parse, and has been dropped.
        self.was_a_bad_copy = False
        version = self._known(target.since)
        if version is None and target.key and drive(Client.of(cache).check(target)):
            version = self._known(target.since)
        self._was_cached = version is not None and bool(target.key)
        if version is None:
            self.read(0, BLOCK)  # It tells the size and version too, and indexing starts with it.
            version = self._known(target.since)
        if version is None:
            size = cache.size(url)
            version = self._known(ANY_TIME) or HeldVersion(size, "")
        self._version = version
        self.size = version.size
        #: Names these very bytes, for whatever is made from them.
        self.identity = f"{target.key.hex()} {version.size} {version.mark}"

    @property
    def name(self) -> str:
        return urls.redact(self._target.url)

    def _known(self, since: Since) -> HeldVersion | None:
        """The version that the cache would serve, without asking the source."""
        if not self._target.key:
            return _local_version(self._target)
        tiers, target = Client.of(self._cache).tiers, self._target
        if whole := tiers.summary(target.key):
            is_fresh = since.accepts(tiers, whole)
            return HeldVersion(whole.size, f"{whole.checksum:x}") if is_fresh else None
        outline = ranges.find_outline(tiers, target, since)
        return None if outline is None else HeldVersion(outline.size, outline.token.hex())

    def read(self, start: int, stop: int) -> bytes:
        return self._cache.get(self._target.url, start=start, stop=stop)

    def read_many(self, spans: list[tuple[int, int]]) -> list[bytes]:
        async def read_all(client: Client) -> list[bytes]:
            async def read(span: tuple[int, int]) -> bytes:
                if span[1] <= BLOCK:
                    return (await client.get(self._target.url, 0, BLOCK, None))[slice(*span)]
                return await client.get(self._target.url, *span, None)

            return await each_of(read, spans, 64)

        return drive(Client.of(self._cache).on_loop(read_all))

    @contextlib.contextmanager
    def whole(self) -> Iterator[BinaryIO]:
        with self._cache.path(self._target.url) as path, open(path, "rb") as file:
            self._check()  # A whole copy is another version than its ranges.
            yield file

    @property
    def is_offline(self) -> bool:
        return Client.of(self._cache).settings.offline

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises `Replaced` unless all that the block has read is of this version."""
        try:
            yield
        except FormatError:
            self._check()
            if not self.is_offline:  # So that a mended file is seen.
                drive(Client.of(self._cache).forget(self._target.url))
                self.was_a_bad_copy = self._was_cached
            raise
        self._check()

    def _check(self) -> None:
        if not self._version.mark:
            return
        if (version := self._known(ANY_TIME)) is None:
            self.read(0, 1)  # The cache may only have evicted what it knew.
            version = self._known(ANY_TIME)
        if version != self._version:
            raise Replaced(
                f"{self.name} keeps changing while it is being read. Try again later. If its"
                " server sends no ETag and no Last-Modified, every check looks like a change:"
                " raise revalidate_after."
            )


def _local_version(target: Target) -> HeldVersion | None:
    try:
        status = os.stat(urls.local_path(target.url))
    except (OSError, ValueError):
        return None  # Reading it gives the cache's own error.
    mark = f"{status.st_dev} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    return HeldVersion(status.st_size, mark)
