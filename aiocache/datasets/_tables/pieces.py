"""Unpacked groups at rest.

A *piece* is about a megabyte of records, after an index of 16 bytes for each: its offset (4), its
size (4) and its checksum (8). A row is read with `pread` in either tier, so a worker maps and pins
nothing. A piece may be evicted or damaged at any time, which the checksum shows.

A group's *directory* has the first row of each piece, then the number of rows, at 8 bytes each. It
is stored last. Keys follow from the file's version, so nothing stored is ever stale.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import os
import struct
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as xxh3

from aiocache._core.client import keys, values
from aiocache._process.files import File
from aiocache._sizes import GIB, KIB, MIB, format_size
from aiocache.datasets._tables.layout import Records
from aiocache.errors import FormatError
from aiocache.stores.log.eviction import Arrival
from aiocache.stores.log.records import LARGEST_PACKED, VOLATILE, Entry
from aiocache.stores.since import ANY_TIME
from aiocache.stores.tiers import Tiers

#: From a size and an offset, like `os.pread`. It may give too little, or wrong bytes.
Pread = Callable[[int, int], bytes]

LARGEST_ROW = GIB
_PIECE = MIB
_ENTRY = struct.Struct("<IIQ")
_INDEX = np.dtype([("offset", "<u4"), ("size", "<u4"), ("checksum", "<u8")])
_entry_at = _ENTRY.unpack_from
_INDEX_KEPT = 32 * KIB


class Found(NamedTuple):
    """A piece, which has its group's rows from `first` to `stop`."""

    first: int
    stop: int
    pread: Pread


def index_of(piece: Found) -> bytes:
    """Empty if it is too long to be worth keeping in a worker's own memory."""
    size = 16 * (piece.stop - piece.first)
    return index if size <= _INDEX_KEPT and len(index := piece.pread(size, 0)) == size else b""


def record_in(pread: Pread, number: int, index: bytes = b"") -> bytes | None:
    """None if the piece has gone or is damaged."""
    if index:
        offset, size, checksum = _entry_at(index, 16 * number)
    elif len(entry := pread(16, 16 * number)) == 16:
        offset, size, checksum = _entry_at(entry)
    else:
        return None
    if size <= LARGEST_ROW and xxh3(record := pread(size, offset)) == checksum:
        return record
    return None


def cut(runs: Iterable[Records], shown: str) -> Iterator[tuple[int, bytes]]:
    """Pieces, each with the number of its records."""
    held, size = list[Records](), 0
    for run in runs:
        for part in _halved(run, shown):
            held.append(part)
            if (size := size + part.size + 16 * len(part)) >= _PIECE * 3 // 4:
                yield _piece(held)
                held, size = [], 0
    if held:
        yield _piece(held)


def _halved(run: Records, shown: str) -> Iterator[Records]:
    if len(run) > 1 and run.size > 4 * _PIECE:
        yield from _halved(Records(run.data, run.edges[: len(run) // 2 + 1]), shown)
        yield from _halved(Records(run.data, run.edges[len(run) // 2 :]), shown)
    elif run.size > LARGEST_ROW:
        message = f"a row has {format_size(run.size)}, and the limit is 1 GiB. Split it."
        raise FormatError(message, file=shown)
    elif len(run):
        yield run


def _piece(runs: list[Records]) -> tuple[int, bytes]:
    sizes = np.concatenate([np.diff(run.edges) for run in runs])
    index = np.empty(count := len(sizes), _INDEX)
    index["offset"], index["size"] = index.nbytes + sizes.cumsum() - sizes, sizes
    index["checksum"] = np.fromiter(map(xxh3, itertools.chain(*runs)), np.uint64, count)
    data = (run.data[run.edges[0] : run.edges[-1]] for run in runs)
    return count, b"".join([index.tobytes(), *data])


class CachedGroup:
    """A group's place in the tiers, whether or not it is there."""

    def __init__(self, tiers: Tiers, name: str, label: bytes) -> None:
        self._tiers, self._name, self._label = tiers, name, label
        self.key = keys.of_value(name)

    def _key_of(self, first: int, stop: int) -> bytes:
        return keys.of_value(f"{self._name} {first} {stop}")

    def _span_of(self, row: int) -> tuple[int, int] | None:
        directory = self._tiers.peek(self.key, ANY_TIME)
        if not isinstance(directory, Entry):
            return None
        firsts = memoryview(directory.data).cast("q")
        number = bisect.bisect_right(firsts, row)
        return (firsts[number - 1], firsts[number]) if number < len(firsts) else None

    def find(self, row: int) -> Found | None:
        if (span := self._span_of(row)) and (pread := self._tiers.reader(self._key_of(*span))):
            return Found(*span, pread)
        return None

    def discard(self, row: int) -> None:
        """The piece that has this row."""
        if span := self._span_of(row):
            values.discard(self._tiers, self._key_of(*span))

    def store(self, pieces: Iterable[tuple[int, bytes]], *, is_passing: bool) -> None:
        """What `is_passing` stays out of the disk, since its window fits in shared memory."""
        firsts = array("q", [0])
        for count, piece in pieces:
            firsts.append(firsts[-1] + count)
            self._put(self._key_of(firsts[-2], firsts[-1]), piece, is_passing)
        self._put(self.key, firsts.tobytes(), is_passing)

    def _put(self, key: bytes, data: bytes, is_passing: bool) -> None:
        tiers = self._tiers
        if len(data) > LARGEST_PACKED:
            values.put(tiers, key, data, self._label)
            return
        entry, version = tiers.entry(key, data, self._label), tiers.version(key)
        passing = entry._replace(flags=entry.flags | VOLATILE), version
        if not (is_passing and tiers.mover.move(tiers.shared, [passing], Arrival.NEW)[0]):
            tiers.store_many([(entry, version)], quick=False)


class PrivateGroup:
    """One that the cache cannot hold, in a nameless file."""

    def __init__(self, pieces: Iterable[tuple[int, bytes]]) -> None:
        with tempfile.TemporaryFile() as file:
            self._file = File(os.dup(file.fileno()))
        self._firsts, self._offsets = [0], [0]
        for count, piece in pieces:
            self._file.write(self._offsets[-1], piece)
            self._firsts.append(self._firsts[-1] + count)
            self._offsets.append(self._offsets[-1] + len(piece))

    def find(self, row: int) -> Found:
        number = bisect.bisect_right(self._firsts, row) - 1
        pread = functools.partial(self._read, self._offsets[number])
        return Found(self._firsts[number], self._firsts[number + 1], pread)

    def _read(self, start: int, size: int, offset: int) -> bytes:
        return os.pread(self._file.fd, size, start + offset)
