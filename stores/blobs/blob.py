"""Blobs: objects too large to pack, kept as plain files that can be read while they fill.

A blob's segment holds one record, whose data is a nonce and the declared size. After the record
come a seal (the final size and its checksum, zero until the blob is complete) and one checksum per
64 KiB block, zero until that block is written. A block's bytes are written before its checksum. So
any process can tell what is there, read it, and continue a download whose owner was killed.

An open `Blob` pins its file: eviction passes it by, and `clear` leaves its bytes alone.
"""

from __future__ import annotations

import contextlib
import os
import struct
import time
from array import array
from collections.abc import Iterator

from xxhash import xxh3_64_intdigest as xxh3

from aiocache._process.files import Buffer, File, memory_file
from aiocache._sizes import KIB, MIB
from aiocache.stores.log import media, records
from aiocache.stores.log.index import Slot
from aiocache.stores.log.log import Log
from aiocache.stores.log.records import Entry
from aiocache.stores.log.writer import Writer, pages

BLOCK = 64 * KIB
#: The unit in which whole blobs are copied and checked.
STRIDE = 2 * MIB
#: A blob of undeclared size takes its budget in steps of this.
GROWTH = records.LARGEST_PACKED

_DESCRIPTION = struct.Struct("<8sq")
_SEAL = struct.Struct("<QQ")


class Missing(Exception):
    """Some of the blocks asked for have not been written yet."""


class Damaged(Exception):
    """A block does not match its checksum."""


def describe(key: bytes, size: int | None, meta: bytes, flags: int) -> Entry:
    data = _DESCRIPTION.pack(os.urandom(8), -1 if size is None else size)
    return records.make_entry(key, data, meta, time.time(), flags | records.BLOB)


def cost(entry: Entry, size: int) -> int:
    """What a blob of `size` bytes takes from a budget."""
    return pages(size) + pages(records.record_size(entry) + _SEAL.size + size // BLOCK * 8 + 8)


def reservation(medium: media.Medium, segment: int, length: int) -> int:
    """The most that a blob's content, now `length` bytes, can reach without asking for room."""
    entry = None
    with contextlib.suppress(FileNotFoundError):
        sums = File(medium.open(media.segment_name(segment)))
        raw = sums.read(0, records.head_size(records.LARGEST_META) + _DESCRIPTION.size)
        entry = records.unpack(raw)
    if entry is not None and entry.flags & records.BLOB:
        blob = Blob(entry, sums, sums)
        blob.is_complete()  # This learns a size that was not declared.
        if blob.size is not None:
            return max(length, blob.size)
    return length + GROWTH


class Blob:
    def __init__(
        self, entry: Entry, sums: File, content: File, log: Log | None = None, segment: int = 0
    ) -> None:
        self.entry = entry
        #: The tier that holds it, or None for a scratch file that only this process knows.
        self.log = log
        self.segment = segment
        self.content = content
        self._sums = sums
        self._seal_at = records.record_size(entry)
        self._sums_at = self._seal_at + _SEAL.size
        self._seed = xxh3(entry.key) >> 1
        declared = _DESCRIPTION.unpack(entry.data)[1]
        #: None until a blob of undeclared size is complete.
        self.size: int | None = None if declared < 0 else declared
        #: The bytes that its tier has set aside for it.
        self.reserved = max(0, declared)
        #: The most that may be written to it.
        self.most = 1 << 62

    @classmethod
    def create(cls, writer: Writer, entry: Entry, reserved: int, lane: int) -> Blob | None:
        row = writer.new_row(lane, cost(entry, reserved), is_blob=True)
        content = writer.create(media.content_name(row.segment))
        content.pin()
        os.ftruncate(content.fd, max(0, _DESCRIPTION.unpack(entry.data)[1]))
        sums = writer.create(media.segment_name(row.segment))
        sums.write(0, records.pack_head(entry), entry.data)
        blob = cls(entry, sums, content, writer.log, row.segment)
        blob.reserved = reserved
        return blob if writer.publish(entry, row.segment, 0) else None

    @classmethod
    def open(cls, log: Log, entry: Entry, slot: Slot) -> Blob | None:
        log.forget_segment(slot.segment)
        try:
            content = File(log.medium.open(media.content_name(slot.segment)))
            sums = File(log.medium.open(media.segment_name(slot.segment)))
        except FileNotFoundError:
            return None
        return cls(entry, sums, content, log, slot.segment) if content.pin() else None

    @classmethod
    def scratch(cls, entry: Entry, content: File) -> Blob:
        sums = memory_file()
        sums.write(0, records.pack_head(entry), entry.data)
        return cls(entry, sums, content)

    @property
    def meta(self) -> bytes:
        return self.entry.meta

    @property
    def path(self) -> str | None:
        """Where its bytes are until it is evicted. No other blob will have that name."""
        return None if self.log is None else self.log.medium.path(media.content_name(self.segment))

    def is_complete(self) -> bool:
        raw = self._sums.read(self._seal_at, _SEAL.size)
        if len(raw) != _SEAL.size or raw != self._seal(size := _SEAL.unpack(raw)[0]):
            return False
        self.size = size
        return True

    def is_live(self) -> bool:
        """False once it has been replaced, invalidated, cleared or deleted."""
        linked = self.log is None or os.fstat(self._sums.fd).st_nlink > 0
        return linked and self._sums.read(records.LIVE_AT, 1) == bytes([records.LIVE])

    def finish(self, size: int) -> None:
        self._sums.write(self._seal_at, self._seal(size))
        self.size = size

    def _seal(self, size: int) -> bytes:
        return _SEAL.pack(size, xxh3(self.entry.data, size))

    def write(self, offset: int, data: Buffer) -> None:
        """`offset` is a multiple of `BLOCK`, and so is the length unless the blob ends here."""
        self.content.write(offset, data)
        self._sums.write(
            self._sums_at + offset // BLOCK * 8, self._checksums(offset, data).tobytes()
        )

    def _checksums(self, offset: int, data: Buffer) -> array[int]:
        view, seed = memoryview(data), self._seed + offset
        starts = range(0, len(view), BLOCK)
        return array("Q", [xxh3(view[at : at + BLOCK], seed + at) or 1 for at in starts])

    def checksums(self, start: int, stop: int) -> array[int]:
        """The stored checksums of the blocks that cover a range, 0 for a missing block."""
        first, count = start // BLOCK, -(-stop // BLOCK) - start // BLOCK
        raw = self._sums.read(self._sums_at + first * 8, count * 8)
        return array("Q", raw.ljust(count * 8, b"\0"))

    def read(self, start: int, stop: int) -> bytes:
        """Checked bytes, fewer than asked for only at the end of the blob."""
        if self.size is None:
            self.is_complete()
        if self.size is not None:
            stop = min(stop, self.size)
        if start >= stop:
            return b""
        low, high = start // BLOCK * BLOCK, -(-stop // BLOCK) * BLOCK
        high = high if self.size is None else min(high, self.size)
        expected = self.checksums(low, high)
        if 0 in expected:
            raise Missing
        data = self._read_exactly(low, high - low)
        if self._checksums(low, data) != expected:
            raise Damaged
        if len(data) != high - low:
            raise Missing  # The last block of a blob that is about to be sealed.
        return data if (low, high) == (start, stop) else data[start - low : stop - low]

    def read_some(self, start: int, stop: int) -> bytes:
        """Like `read`, but stops short at the first missing block after `start`."""
        present = self.checksums(start, stop)
        if 0 in present[1:]:
            stop = min(stop, (start // BLOCK + max(1, present.index(0))) * BLOCK)
        return self.read(start, stop)

    def _read_exactly(self, offset: int, count: int) -> bytes:
        if count < 1 << 30:
            return self.content.read(offset, count)
        # One `read` call stops short of 2 GiB. A buffered reader fills one object with several.
        with open(f"/proc/self/fd/{self.content.fd}", "rb") as file:
            file.seek(offset)
            return file.read(count)

    def chunks(self) -> Iterator[tuple[int, bytes]]:
        """A complete blob from end to end, checked."""
        assert self.size is not None
        for offset in range(0, self.size, STRIDE):
            yield offset, self.read(offset, offset + STRIDE)

    def check(self) -> None:
        """Raise `Damaged` or `Missing` unless the file is, to the byte, what was stored."""
        for _ in self.chunks():
            pass
        if self.content.size() != self.size:
            raise Damaged

    def gaps(self) -> list[tuple[int, int]]:
        """The ranges still to be written in a blob of declared size."""
        assert self.size is not None
        gaps: list[tuple[int, int]] = []
        for number, checksum in enumerate(self.checksums(0, self.size)):
            if not checksum:
                start, stop = number * BLOCK, min((number + 1) * BLOCK, self.size)
                if gaps and gaps[-1][1] == start:
                    start = gaps.pop()[0]
                gaps.append((start, stop))
        return gaps

    def unmark_damage(self) -> None:
        """Turn damaged blocks into missing ones, so that only they are downloaded again."""
        self._sums.write(self._seal_at, bytes(_SEAL.size))
        size = self.content.size() if self.size is None else self.size
        if self.content.size() > size:
            os.ftruncate(self.content.fd, size)
        for offset in range(0, size, BLOCK):
            expected = self.checksums(offset, offset + 1)
            data = self.content.read(offset, min(BLOCK, size - offset))
            if expected[0] and self._checksums(offset, data) != expected:
                self._sums.write(self._sums_at + offset // BLOCK * 8, bytes(8))

    def view(self) -> memoryview:
        """The complete blob, for the user. It keeps the pin."""
        assert self.size
        try:
            return self.content.map_private(0, self.size).toreadonly()
        except OSError:  # Strict overcommit counts all of it as memory. A copy would fail too.
            return memoryview(self.content.map(self.size))


def size_of(found: Entry | Blob) -> int:
    """The object's length, or 0 for a blob that has yet to learn it."""
    return (found.size or 0) if isinstance(found, Blob) else len(found.data)
