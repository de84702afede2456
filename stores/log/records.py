"""The record: one entry as it lies in a segment, the same in shared memory and on disk.

    0   magic "AIO1"       4   live (0 once replaced)         5   flags      6   meta length
    8   key (16)          24   data length                   32   checksum  40   checked (Unix time)
    48  meta, padded so that the data starts on a multiple of 64;  data, padded likewise

The checksum covers key, meta, the BLOB flag and data. `live` and `checked` change in place. Meta
may start with a name and a NUL, by which the entry is listed and removed.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from aiocache._process.files import File

HEAD = struct.Struct("<4sBBH16sQQd")
MAGIC = b"AIO1"
LIVE_AT, CHECKED_AT = 4, 40
#: No single flipped bit turns a replaced record into a live one.
LIVE = 0xA5
CHECKED = struct.Struct("<d")
ALIGN = 64
_HEAD_ROUNDED = HEAD.size + ALIGN - 1

#: The record describes a blob: its bytes are in a file of their own.
BLOB = 1
#: Written under the `epoch` policy, which governs what it may displace in any tier.
EPOCH = 2
#: Written by a handle without a disk tier, so it never spills to disk.
VOLATILE = 4

#: Larger objects are stored as blobs.
LARGEST_PACKED = 8 << 20
LARGEST_META = 16 << 10


class Entry(NamedTuple):
    key: bytes
    data: bytes
    meta: bytes
    #: When the source last confirmed these bytes.
    checked: float
    flags: int
    checksum: int


def checksum_of(key: bytes, data: bytes | memoryview, meta: bytes, flags: int) -> int:
    return xxh3(data, xxh3(key + meta, flags & BLOB))


def make_entry(key: bytes, data: bytes, meta: bytes, checked: float, flags: int) -> Entry:
    fields = key, data, meta, checked, flags, checksum_of(key, data, meta, flags)
    return tuple.__new__(Entry, fields)  # Half its constructor's cost.


def name_in(meta: bytes) -> bytes:
    return meta.rpartition(b"\0")[0]


def without_name(meta: bytes) -> bytes:
    return meta.rpartition(b"\0")[2]


def aligned(size: int) -> int:
    return size + ALIGN - 1 & -ALIGN


def head_size(meta_length: int) -> int:
    return meta_length + _HEAD_ROUNDED & -ALIGN


def record_size(entry: Entry) -> int:
    return (len(entry.meta) + _HEAD_ROUNDED & -ALIGN) + (len(entry.data) + ALIGN - 1 & -ALIGN)


def pack_head(entry: Entry) -> bytes:
    key, data, meta, checked, flags, checksum = entry
    head = HEAD.pack(MAGIC, LIVE, flags, len(meta), key, len(data), checksum, checked) + meta
    return head + bytes(-len(head) % ALIGN)


def unpack(raw: bytes) -> Entry | None:
    """The record at the start of `raw`, live or not, if its checksum holds."""
    if len(raw) < HEAD.size:
        return None
    _, _, flags, meta_size, key, length, checksum, checked = HEAD.unpack_from(raw)
    meta, data = raw[HEAD.size : HEAD.size + meta_size], raw[head_size(meta_size) :][:length]
    is_sound = checksum_of(key, data, meta, flags) == checksum
    return Entry(key, data, meta, checked, flags, checksum) if is_sound else None


def filler(size: int) -> bytes:
    """A record that was never live, to take up `size` bytes: a multiple of `ALIGN`."""
    return HEAD.pack(MAGIC, 0, 0, 0, b"\xff" * 16, size - ALIGN, 0, 0.0).ljust(size, b"\0")


class Found(NamedTuple):
    """A record met on a walk through a segment."""

    key: bytes
    offset: int
    head: int
    length: int
    flags: int
    checksum: int
    #: With head and padding.
    size: int


def walk(file: File, *, buried_too: bool = False) -> Iterator[Found]:
    """A segment's live records, up to its first damaged header."""
    offset, end = 0, file.size()
    while len(raw := os.pread(file.fd, HEAD.size, offset)) == HEAD.size:
        magic, live, flags, meta_length, key, length, checksum, _ = HEAD.unpack(raw)
        head = head_size(meta_length)
        if magic != MAGIC or offset + head + length > end or length > LARGEST_PACKED:
            return
        size = head + aligned(length)
        if live == LIVE or buried_too:
            yield tuple.__new__(Found, (key, offset, head, length, flags, checksum, size))
        if flags & BLOB:
            return
        offset += size
