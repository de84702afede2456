"""A log's index: a header page, then a linear-hashing table of 4 KiB buckets.

The table grows by splitting one bucket at a time, so no operation ever rehashes it and the file is
only appended to. A bucket is a checksum, 127 slots and their 127 stamps. A slot is a hint that is
believed only if the record it points to agrees, so readers need no lock.

A split writes the new bucket, then the bucket count, then the old bucket. A kill in between leaves
only copies that no lookup reaches and that the next split of that bucket drops.

Stamps (the clock at the last read) are written without the lock and lie outside the checksum. A
lost or misplaced one costs recency and nothing else.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import operator
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from aiocache._process.files import Buffer, File

PAGE = 4096
TAG_SIZE = 8
SLOT = struct.Struct("<8sIIIHHI")
U32, U64 = struct.Struct("<I"), struct.Struct("<Q")
_u32, _SLOT_SIZE = U32.unpack_from, SLOT.size
SLOTS_AT, SLOTS = 8, 127
STAMPS_AT = SLOTS_AT + SLOTS * SLOT.size
#: Buckets not yet split hold twice the mean, and that must stay well below `SLOTS`.
MEAN_LOAD = 40

EMPTY = bytes(SLOT.size)
_SEGMENTS = struct.Struct("<" + "8xI16x" * SLOTS)
_TAG_WORDS = struct.Struct("<" + "Q20x" * SLOTS)
_SLOT_STARTS = range(SLOTS_AT, STAMPS_AT, SLOT.size)
#: Comparing this one byte of every tag rules out most absent keys, at a fifth of a search's cost.
SIEVE = 5
#: Buckets this close together are read in one call, and these also written in one.
_NEAR, _NEAR_TO_WRITE = 6, 2
_MAGIC = b"AIOINDX1"
_HEADER = struct.Struct("<8s4I Q 3Q 2Q 4I 4I4I")
#: The first fields of the header, which readers use without the lock.
GLANCE = struct.Struct("<8x4I")
#: After the header: its checksum, and whether a writer is at work.
_SEAL = struct.Struct("<Q?")
_BUSY_AT = _HEADER.size + 8
#: Then the bytes that this writer may add before it saves the header again.
_COMING_AT = _BUSY_AT + 1
#: The header page also holds a ring of the segments last retired, and the `epoch` policy's ghosts.
_DROPS_AT, DROPS_KEPT = 512, 128
GHOSTS_AT = 1024


class IndexDamaged(Exception):
    pass


class Slot(NamedTuple):
    tag: bytes
    segment: int
    offset: int
    length: int
    head: int
    flags: int
    #: The low half of the record's checksum, which tells two values of one key apart.
    check: int


#: A `Slot`, or the plain tuple that a hot path uses in its place.
SlotFields = tuple[bytes, int, int, int, int, int, int]


class Place(NamedTuple):
    """A slot, and where the index holds it."""

    slot: Slot
    bucket: int
    number: int
    stamp: int


@dataclasses.dataclass(slots=True)
class Header:
    buckets: int = 1
    #: Ticks when a segment is opened, so it measures how much has been written since an event.
    clock: int = 1
    #: Counts retired segments. A process that sees it change lets go of its mappings of them.
    drops: int = 0
    #: 1 while views keep too much dropped memory alive.
    crowded: int = 0
    #: Tells a rebuilt index from the one before it.
    nonce: int = 0
    main: int = 0
    staging: int = 0
    retired: int = 0
    entries: int = 0
    evictions: int = 0
    next_segment: int = 1
    #: No job reads entries any more that have not been read since this tick.
    horizon: int = 0
    #: The segment whose entries are being carried forward, for the repair after a kill.
    victim: int = 0
    #: Bytes turned away since the clock last ticked for that reason.
    refused: int = 0
    #: The open segment of each lane: its number, table row, bytes and records.
    main_open: tuple[int, int, int, int] = (0, 0, 0, 0)
    staging_open: tuple[int, int, int, int] = (0, 0, 0, 0)


_scalars = operator.attrgetter(*[field.name for field in dataclasses.fields(Header)][:-2])


def bucket_of(key: bytes, buckets: int) -> int:
    mask = (1 << buckets.bit_length()) - 1
    bucket: int = _u32(key)[0] & mask
    return bucket if bucket < buckets else bucket & (mask >> 1)


def drop_offset(drop: int) -> int:
    return _DROPS_AT + drop % DROPS_KEPT * 4


def _find(raw: bytes | bytearray, needle: bytes, page: int = 0) -> int:
    """The number of the slot that starts with `needle`, in the page at that offset, or -1."""
    first, stop = page + SLOTS_AT, page + STAMPS_AT
    at = raw.find(needle, first, stop)
    while at >= 0 and (extra := (at - first) % _SLOT_SIZE):
        at = raw.find(needle, at - extra + _SLOT_SIZE, stop)
    return -1 if at < 0 else (at - first) // _SLOT_SIZE


def _place(page: bytes, bucket: int, number: int) -> Place:
    slot = Slot._make(SLOT.unpack_from(page, SLOTS_AT + number * SLOT.size))
    return Place(slot, bucket, number, U32.unpack_from(page, STAMPS_AT + 4 * number)[0])


def _put(page: bytearray, number: int, slot: bytes, stamp: int) -> None:
    at = SLOTS_AT + number * SLOT.size
    page[at : at + SLOT.size] = slot
    U32.pack_into(page, STAMPS_AT + 4 * number, stamp)


def _seal(page: bytearray, bucket: int) -> None:
    U64.pack_into(page, 0, xxh3(page[SLOTS_AT:STAMPS_AT], bucket))


class Index:
    """An index in a file that may be cut or damaged at any time, so it is never mapped."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._may_save = True

    def read(self, offset: int, count: int) -> bytes:
        data = self.file.read(offset, count)
        if len(data) != count:
            raise IndexDamaged
        return data

    def write(self, offset: int, data: Buffer) -> None:
        self.file.write(offset, data)

    def load(self) -> tuple[Header, bool]:
        """The header, and whether its last writer died before finishing."""
        raw = self.read(0, _BUSY_AT + 1)
        values = _HEADER.unpack_from(raw)
        checksum, busy = _SEAL.unpack_from(raw, _HEADER.size)
        if values[0] != _MAGIC or checksum != xxh3(raw[: _HEADER.size]):
            raise IndexDamaged
        fields: tuple[Any, ...] = (*values[1:15], values[15:19], values[19:23])
        return Header(*fields), busy

    def save(self, header: Header, *, busy: bool) -> None:
        raw = _HEADER.pack(_MAGIC, *_scalars(header), *header.main_open, *header.staging_open)
        if self._may_save:
            self.write(0, raw + _SEAL.pack(xxh3(raw), busy))

    @contextlib.contextmanager
    def unsaved(self) -> Iterator[None]:
        """Keep the stored header invalid while a rebuild fills the table."""
        self._may_save = False
        try:
            yield
        finally:
            self._may_save = True

    def mark_busy(self) -> None:
        self.write(_BUSY_AT, b"\1" + bytes(U64.size))

    def announce(self, size: int) -> None:
        self.write(_COMING_AT, U64.pack(size))

    def announced(self) -> int:
        size: int = U64.unpack(self.read(_COMING_AT, U64.size))[0]
        return size

    def reset(self, header: Header) -> None:
        """Empty the table. It keeps its first pages, which a full disk would not give back."""
        header.buckets, header.entries = 1, 0
        self.write(0, bytes(PAGE))
        os.ftruncate(self.file.fd, 2 * PAGE)
        self._write_page(0, bytearray(PAGE))

    def find(self, key: bytes, buckets: int) -> Place | None:
        bucket = bucket_of(key, buckets)
        page = self._page(bucket)
        number = _find(page, key[:TAG_SIZE])
        return None if number < 0 else _place(page, bucket, number)

    def stamp(self, place: Place, clock: int) -> None:
        self.write((place.bucket + 1) * PAGE + STAMPS_AT + 4 * place.number, U32.pack(clock))

    def update(self, place: Place, slot: Slot | None, stamp: int = 0) -> None:
        self._set(place.bucket, place.number, EMPTY if slot is None else SLOT.pack(*slot), stamp)

    def insert(self, header: Header, slot: SlotFields, stamp: int) -> bool:
        """Add a slot whose tag is absent. False if its bucket is full even after growing."""
        if header.entries >= header.buckets * MEAN_LOAD:
            self._split(header)
        for _ in range(256):
            bucket = bucket_of(slot[0], header.buckets)
            number = _find(self.read((bucket + 1) * PAGE, STAMPS_AT), EMPTY)
            if number >= 0:
                self._set(bucket, number, SLOT.pack(*slot), stamp)
                header.entries += 1
                return True
            self._split(header)
        return False

    def listed(self, keys: Sequence[bytes], buckets: int) -> set[bytes]:
        """Those of `keys` that have a slot."""
        return set(self.slots(keys, buckets))

    def slots(self, keys: Sequence[bytes], buckets: int) -> dict[bytes, SlotFields]:
        """`find` with one read for nearby buckets."""
        found: dict[bytes, SlotFields] = {}
        for first, raw, pages in self._spans(keys, buckets, _NEAR):
            for bucket, positions in pages:
                start = (bucket - first) * PAGE
                for position in positions:
                    tag = keys[position][:TAG_SIZE]
                    if tag[SIEVE] in raw[start + SLOTS_AT + SIEVE : start + STAMPS_AT : _SLOT_SIZE]:
                        if (number := _find(raw, tag, start)) >= 0:
                            at = start + SLOTS_AT + number * SLOT.size
                            found[keys[position]] = SLOT.unpack_from(raw, at)
        return found

    def insert_many(
        self, header: Header, slots: Sequence[SlotFields], stamp: int
    ) -> list[SlotFields]:
        """`insert` with one read and one write for nearby buckets. Returns the slots left out."""
        for _ in range((header.entries + len(slots)) // MEAN_LOAD - header.buckets + 1):
            self._split(header)
        crowded = []
        for first, raw, pages in self._spans(
            [slot[0] for slot in slots], header.buckets, _NEAR_TO_WRITE
        ):
            area = bytearray(raw)
            view = memoryview(area)
            for bucket, positions in pages:
                start = (bucket - first) * PAGE
                for position in positions:
                    if (number := _find(area, EMPTY, start)) < 0:
                        crowded.append(slots[position])
                    else:
                        SLOT.pack_into(
                            area, start + SLOTS_AT + number * _SLOT_SIZE, *slots[position]
                        )
                        U32.pack_into(area, start + STAMPS_AT + 4 * number, stamp)
                U64.pack_into(area, start, xxh3(view[start + SLOTS_AT : start + STAMPS_AT], bucket))
            self.write((first + 1) * PAGE, area)
        header.entries += len(slots) - len(crowded)
        return [slot for slot in crowded if not self.insert(header, slot, stamp)]

    def _spans(
        self, keys: Sequence[bytes], buckets: int, near: int
    ) -> Iterator[tuple[int, bytes, list[tuple[int, list[int]]]]]:
        """Runs of pages that cover the keys: the first bucket, the bytes, and the buckets that
        have been checked, each with the positions of its keys."""
        mask, wanted = (1 << buckets.bit_length()) - 1, collections.defaultdict(list)
        for position, key in enumerate(keys):
            bucket = _u32(key)[0] & mask
            wanted[bucket if bucket < buckets else bucket & mask >> 1].append(position)
        spans: list[list[tuple[int, list[int]]]] = []
        last = -near - 1
        for page in sorted(wanted.items()):
            if page[0] - last > near:
                spans.append([])
            spans[-1].append(page)
            last = page[0]
        for pages in spans:
            first = pages[0][0]
            raw = self.read((first + 1) * PAGE, (pages[-1][0] + 1 - first) * PAGE)
            view = memoryview(raw)
            for bucket, _ in pages:
                self._check(view[(bucket - first) * PAGE :], bucket)
            yield first, raw, pages

    def places(self, bucket: int, buckets: int) -> Iterator[Place]:
        page = self._page(bucket)
        for number, (tag, segment, *_) in enumerate(SLOT.iter_unpack(page[SLOTS_AT:STAMPS_AT])):
            if segment and bucket_of(tag, buckets) == bucket:
                yield _place(page, bucket, number)

    def count(self, bucket: int) -> int:
        """The bucket's slots in use, counted without building them."""
        return SLOTS - _SEGMENTS.unpack_from(self._page(bucket), SLOTS_AT).count(0)

    def _split(self, header: Header) -> None:
        new = header.buckets
        old = new - (1 << (new.bit_length() - 1))
        if not self._extend(new):
            return
        stay, move = bytearray(self._page(old)), bytearray(PAGE)
        move[STAMPS_AT:] = stay[STAMPS_AT:]
        # Slots keep their number, so a reader never sees one that stays as missing.
        mask = (1 << new.bit_length()) - 1
        words = _TAG_WORDS.unpack_from(stay, SLOTS_AT)
        for at, word in itertools.compress(zip(_SLOT_STARTS, words, strict=True), words):
            if (bucket := word & mask) != old:
                end = at + _SLOT_SIZE
                if bucket == new:
                    move[at:end] = stay[at:end]
                stay[at:end] = EMPTY
        self._write_page(new, move)
        header.buckets += 1
        self.save(header, busy=True)
        self._write_page(old, stay)

    def _page(self, bucket: int) -> bytes:
        page = self.read((bucket + 1) * PAGE, PAGE)
        self._check(page, bucket)
        return page

    def _write_page(self, bucket: int, page: bytearray) -> None:
        _seal(page, bucket)
        self.write((bucket + 1) * PAGE, bytes(page))

    def _extend(self, bucket: int) -> bool:
        return True

    def _check(self, page: Buffer, bucket: int) -> None:
        if U64.unpack_from(page)[0] != xxh3(page[SLOTS_AT:STAMPS_AT], bucket):
            raise IndexDamaged

    def _set(self, bucket: int, number: int, slot: bytes, stamp: int) -> None:
        page = bytearray(self._page(bucket))
        _put(page, number, slot, stamp)
        self._write_page(bucket, page)
