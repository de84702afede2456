"""Reading a whole object at any offset, while it may still be arriving."""

from __future__ import annotations

import functools
import io
import os

from xxhash import xxh3_128

from aiocache._core.download.large import NotKept
from aiocache._core.download.parts import BlobFiller
from aiocache._core.keys import Target
from aiocache._core.operations import MENDS, Operations, unmendable
from aiocache._core.schedule import lookup
from aiocache._core.schedule.engine import Engine
from aiocache._core.schedule.pending import BodyStart, PendingDownload, Priority, Waiter
from aiocache._process import fork
from aiocache._sizes import MIB
from aiocache.errors import CorruptDataError, FetchError
from aiocache.fetchers import local, urls
from aiocache.fetchers.base import Changed, NoRanges, Version
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.log.records import Entry

Content = Entry | Blob | BodyStart

#: A read this far ahead of the download fetches its own bytes rather than wait.
_FAR = 16 * MIB
#: It fetches this much at first, and twice as much each time that it goes straight on.
_JUMP, _LONGEST_JUMP = MIB, 16 * MIB
_SPANS_KEPT = 4096


class Reader(Waiter):
    """Its source can change under it: a download starts over, or damage is mended. It goes on only
    if the new source has the same validator or, lacking one, the same bytes where it has read."""

    def __init__(self, operations: Operations, target: Target) -> None:
        self._runner = operations.runner
        self._handle = operations.handle
        self._target = target
        self._content: Content | None = None
        self._pending: PendingDownload | None = None
        self._local: io.BufferedReader | None = None
        self._joined_in = fork.generation()
        self._seen = -1
        #: The last range that this reader fetched for itself, or None if the source refuses.
        self._jumped: tuple[int, int] | None = (0, 0)
        self._mends = 0
        self._closed = False
        #: The version that has been read from, and what has been read if it has no validator.
        self._version: Version | None = None
        self._size: int | None = None
        self._spans: list[tuple[int, int, xxh3_128]] = []
        self._unproven = False

    async def open(self) -> None:
        """Returns once the source has answered, so a missing object is an error here."""
        if not self._target.key:
            self._local = await self._runner.blocking(local.open_file, self._target.url)
            return
        self._content = await self._runner.blocking(
            lookup.read, self._handle.attach(), self._target
        )
        while self._content is None:
            await self._advance(0)

    @property
    def content(self) -> Content | None:
        """The copy that is being read, which the cache may have replaced since."""
        return self._content

    @property
    def known_size(self) -> int | None:
        if self._local is not None:
            return os.fstat(self._local.fileno()).st_size
        return None if self._content is None else _size_of(self._content)

    @property
    def version(self) -> Version:
        return Version() if self._content is None else _version_of(self._content)

    def is_arriving(self) -> bool:
        """It blocks."""
        source = self._content
        if self._pending is not None and self._pending.is_done:
            return False
        return not source.is_complete() if isinstance(source, Blob) else type(source) is BodyStart

    async def size(self) -> int:
        while (size := self.known_size) is None:
            await self._advance(0)
        self._note(0, b"")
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
            source = self._content
            if isinstance(source, Entry):
                return source.data[start : start + count]
            if isinstance(source, Blob):
                data = await self._runner.blocking(self._from_blob, source, start, count)
                if data is not None:
                    return data
            elif source is not None and (data := _from_chunks(source, start, count)):
                return data
            await self._advance(start)

    def _from_blob(self, blob: Blob, start: int, count: int) -> bytes | None:
        """None if the bytes are still to come, or to be fetched again."""
        try:
            data = blob.read_some(start, start + count)
        except (Damaged, Missing) as error:
            if isinstance(error, Damaged) or (self._pending is None and blob.is_complete()):
                self._mend(blob)
            return None
        # The last byte waits for the seal, so a reader that finishes has cached the object.
        if self._pending is not None and blob.size is not None and start + len(data) >= blob.size:
            return data if 0 in blob.checksums(0, blob.size) else None
        return data

    def _mend(self, blob: Blob) -> None:
        self._mends += 1
        if self._mends > MENDS:
            raise unmendable(self._target) from None
        placement.note_damage(self._handle.attach(), blob)

    async def _advance(self, offset: int) -> None:
        """Wait for more of the object, and take up whatever source now has it."""
        source, blocking = self._content, self._runner.blocking
        if isinstance(source, Blob) and self._jumped and offset >= _FAR:
            if await blocking(_is_far, source, offset):
                await self._runner.on_loop(functools.partial(self._jump, source, offset))
                return
        found = await self._runner.on_loop(self._follow)
        if found is None and self._pending is not None and self._pending.is_elsewhere:
            found = await blocking(self._find_theirs)
        if found is not None:
            self._adopt(found)

    def _find_theirs(self) -> Content | None:
        """What another process is downloading."""
        if isinstance(self._content, Blob) and self._content.is_live():
            return self._content
        return self._handle.attach().peek(self._target.key, self._target.since, partial=True)

    async def _jump(self, blob: Blob, offset: int, engine: Engine) -> None:
        assert blob.size is not None and self._jumped is not None
        self._join(engine)
        start, (low, high) = offset // _JUMP * _JUMP, self._jumped
        length = min(2 * (high - low), _LONGEST_JUMP) if start == high else _JUMP
        self._jumped = start, min(start + length, blob.size)
        try:
            await BlobFiller(engine.services, None, self._target.url, blob).fetch(*self._jumped)
        except (Changed, NoRanges, FetchError, placement.NoRoom):
            self._jumped = None  # The download will meet the same, or get there all the same.

    def _join(self, engine: Engine) -> PendingDownload:
        if self._closed:
            raise ValueError("I/O operation on closed file.")
        if self._pending is None or self._joined_in != fork.generation():
            self._target.ticket, self._seen = None, 0
            self._pending = pending = engine.scheduler.request(self._target, Priority.DEMAND, self)
            pending.is_followed = pending.to_disk = pending.wants_entry = True
            self._joined_in = fork.generation()
        return self._pending

    async def _follow(self, engine: Engine) -> Content | None:
        pending = self._join(engine)
        await pending.news(self._seen, 0.005 if pending.is_elsewhere else 0.25)
        self._seen = pending.progress
        if not pending.is_done:
            return pending.partial
        self._leave(engine)
        outcome = pending.outcome
        if isinstance(outcome, NotKept):
            return None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _adopt(self, found: Content) -> None:
        old, self._content = self._content, found
        if self._version is None or found is old:
            return
        if isinstance(old, Blob) and isinstance(found, Blob) and old.entry.data == found.entry.data:
            return
        version, size = _version_of(found), _size_of(found)
        resized = None not in (size, self._size) and size != self._size
        validator = self._version.validator
        if resized or version.differs(self._version) or validator not in ("", version.validator):
            self._content = None
            raise changed_meanwhile(self._target)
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
                    raise changed_meanwhile(self._target)
            except BaseException:
                self._unproven = True
                raise

    def _note(self, start: int, data: bytes) -> None:
        source = self._content
        if source is None or isinstance(source, Entry):
            return
        if self._version is None:
            self._version, self._size = _version_of(source), source.size
        if data and not self._version.validator and len(self._spans) <= _SPANS_KEPT:
            follows = self._spans and self._spans[-1][1] == start
            first, _, digest = self._spans.pop() if follows else (start, start, xxh3_128())
            digest.update(data)
            self._spans.append((first, start + len(data), digest))

    def _leave(self, engine: Engine) -> None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            if self._joined_in == fork.generation():
                engine.scheduler.leave(pending, self)

    def close(self) -> None:
        """A download that nobody else wants stops here. A large one can be continued later."""
        self._closed, source, self._content = True, self._content, None
        if self._local is not None:
            self._local.close()
        elif self._pending is not None or source is None:
            self._runner.post(self._leave)


def changed_meanwhile(target: Target) -> CorruptDataError:
    return CorruptDataError(
        f"{urls.redact(target.url)} changed while it was being read. Open it again."
    )


def _size_of(source: Content) -> int | None:
    return len(source.data) if isinstance(source, Entry) else source.size


def _version_of(source: Content) -> Version:
    return source.version if isinstance(source, BodyStart) else Version.decode(source.meta)


def _from_chunks(source: BodyStart, start: int, count: int) -> bytes:
    """Never the last byte: whoever has read that may count on the object being cached."""
    if source.size is not None:
        count = min(count, source.size - 1 - start)
    for chunk in list(source.chunks) if count > 0 else ():
        if start < len(chunk):
            return chunk[start : start + count]
        start -= len(chunk)
    return b""


def _is_far(blob: Blob, offset: int) -> bool:
    if blob.size is None or offset >= blob.size or not Version.decode(blob.meta).joinable:
        return False
    # A reader that has itself fetched the bytes just before is still far from the download.
    return 0 in blob.checksums(offset, offset + 1) and 0 in blob.checksums(0, offset - _FAR + 1)
