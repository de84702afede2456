"""One version of a table's file, and its bytes."""

from __future__ import annotations

import bisect
import contextlib
import functools
import io
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_64

from aiocache._core.client import Client, Target, drive, ranges
from aiocache._sizes import KIB, MIB
from aiocache.datasets._shards.local import file_stamp
from aiocache.errors import CorruptDataError
from aiocache.fetchers import local, urls
from aiocache.fetchers.base import NoRanges, Version
from aiocache.stores.blobs.blob import size_of
from aiocache.stores.log.records import LARGEST_PACKED
from aiocache.stores.tiers import Tiers, head_of

Span = tuple[int, int]

#: Bytes at a file's start that tell its format.
HEAD = 64
#: Spans this close are fetched by one request.
_GAP = 8 * KIB
#: Starts the version of a file whose server names none.
_BY_CONTENT = "content "


class Source(NamedTuple):
    url: str
    size: int
    version: str

    @classmethod
    async def find(cls, client: Client, url: str) -> Source:
        """The file as this job sees it. One with no validator is downloaded once in each job."""
        target = client.target(url, is_list=True)
        look = functools.partial(client.blocking, _known, client.tiers, target)
        if (known := await look()) is None and await client.check(target):
            known = await look()
        if known is None:
            with contextlib.suppress(NoRanges):
                await client.fetch_range(target, 0, HEAD)
                known = await look()
        if known is None or not known[1]:
            whole = await client.load(client.target(url, is_list=True), to_disk=True)
            known = size_of(whole), _validator(head_of(whole).meta)
        return cls(url, known[0], known[1] or _BY_CONTENT + await _digest(client, url))

    @property
    def shown(self) -> str:
        return urls.redact(self.url)

    def name(self, client: Client) -> str:
        """It differs between files, and between the versions of one."""
        key = client.target(self.url).key
        return f"{key.hex() or urls.identity(self.url)} {self.size} {self.version}"

    async def read(self, client: Client, start: int, stop: int) -> bytes:
        data = await client.get(self.url, start, stop, None)
        await self.check(client)
        if len(data) != max(0, min(stop, self.size) - start):
            raise self.changed()
        return data

    @contextlib.contextmanager
    def stream(self, client: Client) -> Iterator[BinaryIO]:
        """All of it, for a blocking client."""
        with client.read_list(self.url) as file:
            drive(self.check(client))
            yield file
            drive(self.check(client))

    async def check(self, client: Client) -> None:
        known = await client.blocking(_known, client.tiers, client.target(self.url))
        version = "" if self.version.startswith(_BY_CONTENT) else self.version
        if known not in (None, (self.size, version)):
            raise self.changed()

    def changed(self) -> CorruptDataError:
        return CorruptDataError(
            f"{self.shown} has changed since its rows were counted. Make the dataset again, and"
            " any manifest with `aiocache index`."
        )


async def download(client: Client, url: str, span: Span) -> bytes:
    """A group's packed bytes. They go straight to disk, as shared memory is for its pieces."""
    target = client.target(url)
    target.is_read_once = True
    return await client.part(target, *span)


def _known(tiers: Tiers, target: Target) -> tuple[int, str] | None:
    """The size and the validator, if they take no request."""
    if not target.key:
        with local.open_file(target.url) as file:
            status = os.fstat(file.fileno())
        return status.st_size, file_stamp(status)
    if (found := ranges.whole_or_outline(tiers, target)) is None:
        return None
    head = found.entry if isinstance(found, ranges.Outline) else found
    return found.size, _validator(head.meta)


def _validator(meta: bytes) -> str:
    version = Version.decode(meta)
    return version.etag or version.modified


async def _digest(client: Client, url: str) -> str:
    digest, at = xxh3_64(), 0
    with contextlib.closing(client.open(client.target(url, is_list=True))) as reader:
        await reader.open()
        while data := await reader.read(at, MIB):
            digest.update(data)
            at += len(data)
    return digest.hexdigest()


def requests_for(spans: Iterable[Span]) -> list[Span]:
    """Neighbours are joined, and none is too long for the cache to keep as one entry."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start - joined[-1][1] <= _GAP:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif start < stop:
            joined.append((start, stop))
    return [
        (at, min(at + LARGEST_PACKED, stop))
        for start, stop in joined
        for at in range(start, stop, LARGEST_PACKED)
    ]


class RangeFile(io.RawIOBase):
    """A file for a decoder. What it reads inside `requests` comes from those very ranges, which are
    `held` or cached. It needs a blocking client."""

    _MOST_HELD = 8

    def __init__(
        self, client: Client, source: Source, requests: list[Span], held: dict[Span, bytes]
    ) -> None:
        self._client, self._source, self._requests, self._held = client, source, requests, held
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        """Any kind of buffer."""
        end = self._source.size
        stop, parts = end if size < 0 else min(self._position + size, end), []
        while self._position < stop:
            parts.append(self._part(self._position, stop))
            self._position += len(parts[-1])
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _part(self, start: int, stop: int) -> bytes | memoryview:
        number = bisect.bisect_right(self._requests, start, key=lambda span: span[0]) - 1
        if number < 0 or start >= (span := self._requests[number])[1]:
            return drive(self._source.read(self._client, start, stop))
        if (data := self._held.pop(span, None)) is None:
            data = drive(self._source.read(self._client, *span))
            if len(self._held) >= self._MOST_HELD:
                del self._held[next(iter(self._held))]
        if len(data) != span[1] - span[0]:
            raise self._source.changed()
        self._held[span] = data
        return memoryview(data)[start - span[0] : stop - span[0]]

    def close(self) -> None:
        self._held = {}
        super().close()
