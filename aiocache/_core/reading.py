"""`open`: reading an object at any offset, while it may still be arriving."""

from __future__ import annotations

import contextlib
import functools
import io
import os

from xxhash import xxh3_128

from aiocache._core.download import NotKept
from aiocache._core.engine import Engine
from aiocache._core.flights import LOOK_AGAIN, Beginning, Flight
from aiocache._core.keys import Target
from aiocache._core.lanes import Filler
from aiocache._core.operations import MENDS, Operations, look_up, note_damage, unmendable
from aiocache._sizes import MIB
from aiocache.errors import CorruptDataError
from aiocache.fetchers import local, urls
from aiocache.fetchers.base import Changed, NoRanges, Version
from aiocache.stores import large
from aiocache.stores.blobs import Blob, Damaged, Missing
from aiocache.stores.records import Entry

Source = Entry | Blob | Beginning

#: A read this far ahead of the download fetches its own bytes rather than wait.
_FAR = 16 * MIB
_SPANS_KEPT = 4096


class Reader:
    """Its source can change under it: a download starts over, or damage is mended. It goes on only
    if the new source has the same validator or, lacking one, the same bytes where it has read."""

    def __init__(self, operations: Operations, target: Target) -> None:
        self._runner = operations.runner
        self._tiers = operations.handle.attach()
        self._target = target
        self._source: Source | None = None
        self._flight: Flight | None = None
        self._local: io.BufferedReader | None = None
        self._seen = -1
        self._mends = 0
        self._closed = False
        #: The version that has been read from, and what has been read if it has no validator.
        self._version: Version | None = None
        self._spans: list[tuple[int, int, xxh3_128]] = []
        self._unproven = False

    async def open(self) -> None:
        """Returns once the source has answered, so a missing object is an error here."""
        if not self._target.key:
            self._local = await self._runner.blocking(local.open_file, self._target.url)
            return
        found = await self._runner.blocking(look_up, self._tiers, self._target)
        if isinstance(found, Entry | Blob):
            self._source = found
        while self._source is None:
            await self._advance(0)

    @property
    def known_size(self) -> int | None:
        if self._local is not None:
            return os.fstat(self._local.fileno()).st_size
        source = self._source
        return len(source.data) if isinstance(source, Entry) else source.size if source else None

    async def size(self) -> int:
        while (size := self.known_size) is None:
            await self._advance(0)
        return size

    async def read(self, start: int, count: int) -> bytes:
        """At least one byte, unless `start` is at the end."""
        if self._local is not None:
            return await self._runner.blocking(os.pread, self._local.fileno(), count, start)
        while True:
            data = await self._read(start, count)
            if not self._unproven:
                break
            await self._prove()
        self._note(start, data)
        return data

    async def _read(self, start: int, count: int) -> bytes:
        while True:
            source = self._source
            if isinstance(source, Entry):
                return source.data[start : start + count]
            if isinstance(source, Blob):
                try:
                    data = await self._runner.blocking(source.read_some, start, start + count)
                    # The last byte waits for the seal, so a reader that finishes has cached it.
                    at_end = source.size is not None and start + len(data) >= source.size
                    if not (at_end and self._is_last_part(source)):
                        return data
                except Damaged:
                    await self._mend(source)
                except Missing:
                    if self._flight is None:
                        await self._mend(source)
            elif source is not None and (data := _from_chunks(source, start, count)):
                return data
            await self._advance(start)

    def _is_last_part(self, blob: Blob) -> bool:
        return self._flight is not None and 0 not in blob.checksums(0, blob.size or 0)

    async def _mend(self, blob: Blob) -> None:
        self._mends += 1
        if self._mends > MENDS:
            raise unmendable(self._target)
        await self._runner.blocking(note_damage, self._tiers, blob)

    async def _advance(self, offset: int) -> None:
        """Wait for more of the object, and take up whatever source now has it."""
        source = self._source
        if isinstance(source, Blob) and await self._runner.blocking(_is_far, source, offset):
            fetch = functools.partial(self._fetch_ahead, source, offset)
            if await self._runner.on_loop(fetch):
                return
        found = await self._runner.on_loop(self._follow)
        if found is None and self._flight is not None and self._flight.elsewhere:
            look = functools.partial(self._tiers.get_slow, partial=True)
            theirs = isinstance(source, Blob) and await self._runner.blocking(source.is_live)
            found = (
                source
                if theirs
                else await self._runner.blocking(look, self._target.key, self._target.since)
            )
        if found is not None:
            self._adopt(found)

    async def _fetch_ahead(self, blob: Blob, offset: int, engine: Engine) -> bool:
        assert blob.size is not None
        await self._follow(engine, wait=False)
        start = offset // MIB * MIB
        with contextlib.suppress(Changed, NoRanges, large.NoRoom):
            await Filler(engine, None, self._target.url, blob).fetch(
                start, min(start + MIB, blob.size)
            )
            return True
        return False

    async def _follow(self, engine: Engine, *, wait: bool = True) -> Source | None:
        if self._closed:
            raise ValueError("I/O operation on closed file.")
        if self._flight is None:
            self._flight, self._seen = engine.board(self._target, LOOK_AGAIN), 0
            self._flight.followed = self._flight.to_disk = True
        flight = self._flight
        if not wait:
            return None
        await flight.news(self._seen, 0.005 if flight.elsewhere else 0.25)
        self._seen = flight.progress
        if not flight.task.done():
            return flight.partial
        self._leave(engine)
        outcome = flight.outcome()
        if isinstance(outcome, NotKept):
            return None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _adopt(self, found: Source) -> None:
        old, self._source = self._source, found
        if self._version is None or found is old:
            return
        if isinstance(old, Blob) and isinstance(found, Blob) and old.entry.data == found.entry.data:
            return
        validator = self._version.validator
        if validator and validator != _version_of(found).validator:
            self._source = None
            raise self._changed()
        self._unproven = not validator

    async def _prove(self) -> None:
        while self._unproven:
            self._unproven = False
            try:
                same = len(self._spans) <= _SPANS_KEPT
                for start, stop, digest in self._spans if same else ():
                    again = xxh3_128()
                    while start < stop and (
                        data := await self._read(start, min(MIB, stop - start))
                    ):
                        again.update(data)
                        start += len(data)
                    same &= again.digest() == digest.digest()
                if not same:
                    raise self._changed()
            except BaseException:
                self._unproven = True
                raise

    def _note(self, start: int, data: bytes) -> None:
        source = self._source
        if not data or source is None or isinstance(source, Entry):
            return
        self._version = self._version or _version_of(source)
        if not self._version.validator and len(self._spans) <= _SPANS_KEPT:
            follows = self._spans and self._spans[-1][1] == start
            first, _, digest = self._spans.pop() if follows else (start, start, xxh3_128())
            digest.update(data)
            self._spans.append((first, start + len(data), digest))

    def _changed(self) -> CorruptDataError:
        return CorruptDataError(
            f"{urls.redact(self._target.url)} changed while it was being read. Open it again."
        )

    def _leave(self, _: Engine) -> None:
        if self._flight is not None:
            flight, self._flight = self._flight, None
            flight.leave()

    def close(self) -> None:
        """A download that nobody else wants stops here. A large one can be continued later."""
        self._closed, source, self._source = True, self._source, None
        if self._local is not None:
            self._local.close()
        elif self._flight is not None or source is None:
            self._runner.post(self._leave)


def _version_of(source: Source) -> Version:
    return source.version if isinstance(source, Beginning) else Version.decode(source.meta)


def _from_chunks(source: Beginning, start: int, count: int) -> bytes:
    """Never the last byte: whoever has read that may count on the object being cached."""
    if source.size is not None:
        count = min(count, source.size - 1 - start)
    for chunk in list(source.chunks) if count > 0 else ():
        if start < len(chunk):
            return chunk[start : start + count]
        start -= len(chunk)
    return b""


def _is_far(blob: Blob, offset: int) -> bool:
    version = Version.decode(blob.meta)
    if (
        blob.size is None
        or not _FAR <= offset < blob.size
        or not (version.ranges and version.validator)
    ):
        return False
    # A reader that has itself fetched the bytes just before is still far from the download.
    return 0 in blob.checksums(offset, offset + 1) and not all(blob.checksums(0, offset - _FAR + 1))
