"""A GOP store's bytes: a shared log, as the shared tier has, read as arrays.

The catalog, not the log's own policy, says what stays. So dead records lie between the others, and
`compact` moves the live ones out of the emptiest segments.
"""

from __future__ import annotations

import struct

import numpy as np
from numpy.typing import NDArray

from aiocache._process import views
from aiocache._sizes import KIB, MIB
from aiocache.stores.blobs.blob import Blob, describe
from aiocache.stores.log import records
from aiocache.stores.log.index import IndexDamaged, Slot
from aiocache.stores.log.log import ORDERED_MEMORY
from aiocache.stores.log.shared import SharedLog
from aiocache.stores.log.table import MAIN, RETIRED, Row
from aiocache.stores.log.writer import Writer
from aiocache.stores.since import ANY_TIME
from aiocache.video._catalog import (
    CHANGING,
    FREE,
    RECORD_BYTES,
    SIZE,
    STATE,
    WHERE,
    Catalog,
    GopRef,
)

Array = NDArray[np.uint8]

#: A record's meta: the video's digest, the first frame and the length.
DESCRIPTION = struct.Struct("<16sQQ")
#: What a record takes before its data.
HEAD_SIZE = records.head_size(DESCRIPTION.size)
#: Dropped bytes that arrays may keep alive before new reads become copies, at the least.
_PINNED = 256 * MIB


class GopLog(SharedLog):
    def __init__(self, name: str, grace_bytes: int) -> None:
        # The log lets a quarter of its budget be pinned. Nothing else here goes by that budget.
        budget = 4 * min(max(grace_bytes, _PINNED), 8 * _PINNED)
        super().__init__(name, lambda: budget, 0.0)
        #: The mapped segments, to be sliced where the catalog says without asking the index.
        self.areas: dict[int, memoryview] = {}

    def array(self, key: bytes) -> Array | None:
        """The GOP under `key`, found through the index and checked against its record."""
        view = self.view(key, ANY_TIME)
        if view is None:
            return self._large_array(key)
        slot = self.slot_of(key)
        mapped = slot and self._maps.get(slot[1])
        if ORDERED_MEMORY and slot and mapped:
            self.areas[slot[1]] = mapped[0]
        return np.frombuffer(view, np.uint8)

    def _large_array(self, key: bytes) -> Array | None:
        found = self.read(key)
        if found is None or isinstance(found, Slot):
            return None
        if not found[0].flags & records.BLOB:
            return np.frombuffer(views.adopted(found[0].data), np.uint8)  # It was being moved.
        blob = Blob.open(self, *found)
        return np.frombuffer(blob.view(), np.uint8) if blob and blob.is_complete() else None

    def confirms(self, ref: GopRef, video: bytes) -> bool:
        """Off x86 a reader may see a row's words out of order, so it asks the record."""
        key = bytes.fromhex(ref.shm_name.replace("\0", "0"))
        place = self.find(key)
        entry = place and self.entry_at(place.slot, key, with_data=False)
        return entry is not None and entry.meta == DESCRIPTION.pack(video, *ref[2:])

    def has_retired(self) -> bool:
        try:
            return self.header().retired > 0
        except IndexDamaged:
            return True  # A writer will see to it.

    def unpin_dropped(self) -> None:
        super().unpin_dropped()
        for segment in list(self.areas):
            if segment not in self._maps:
                self.areas.pop(segment, None)

    def is_mapping(self) -> bool:
        return bool(self.areas) or super().is_mapping()

    def forget_segment(self, segment: int) -> None:
        super().forget_segment(segment)
        self.areas.pop(segment, None)

    def let_go(self) -> None:
        super().let_go()
        self.areas.clear()


def segment_size(held: int) -> int:
    return max(256 * KIB, min(held // 32, 32 * MIB))


def store(writer: Writer, key: bytes, meta: bytes, data: bytes | memoryview) -> int:
    """Write a GOP. Returns where its bytes are."""
    if len(data) <= records.LARGEST_PACKED:
        return _append(writer, records.make_entry(key, data, meta, 0.0, 0))  # type: ignore[arg-type]
    blob = Blob.create(writer, describe(key, len(data), meta, 0), len(data), MAIN)
    if blob is None:
        raise _index_full()
    blob.write(0, data)
    blob.finish(len(data))
    return blob.segment << 32 | HEAD_SIZE


def _append(writer: Writer, entry: records.Entry, stamp: int | None = None) -> int:
    if not writer.append(entry, MAIN, stamp):
        raise _index_full()
    segment, _, fill, _ = writer.open_of(MAIN)
    return segment << 32 | fill - records.aligned(len(entry.data))


def _index_full() -> OSError:
    return OSError("its index is full")


def locate(writer: Writer, key: bytes) -> int:
    """Where the log has the bytes of `key`, or 0."""
    place = writer.find(key)
    if place is None or not writer.log.entry_at(place.slot, key, with_data=False):
        return 0
    return place.slot.segment << 32 | place.slot.offset + place.slot.head


def excess(writer: Writer, catalog: Catalog) -> int:
    """Dead bytes beyond what is left alone: a quarter of the rest, and two segments."""
    held = catalog.words[RECORD_BYTES]
    return writer.header.main - held - held // 4 - 2 * writer.segment_size


def compact(writer: Writer, catalog: Catalog, *, carry: bool = True) -> None:
    """Drop the segments that hold nothing, then the emptiest while there is any `excess`."""
    used = _use_by_segment(catalog)
    rows = [row for row in writer.table.rows() if row.lane != RETIRED]
    opened, _, fill, _ = writer.open_of(MAIN)

    def share_in_use(row: Row) -> float:
        return used.get(row.segment, 0) / max(1, fill if row.segment == opened else row.size)

    for row in sorted(rows, key=share_in_use):
        if row.segment in used:
            if not carry or row.is_blob or excess(writer, catalog) + writer.segment_size <= 0:
                break
        if row.segment == writer.open_of(MAIN)[0]:
            writer.seal(MAIN)
        if row.segment in used:
            _move_live_records(writer, catalog, row.segment)
        writer.drop(writer.table.get(row.number) or row)


def _use_by_segment(catalog: Catalog) -> dict[int, int]:
    table = catalog.table()
    held = table[:, STATE] != FREE
    segments, positions = np.unique(table[held, WHERE] >> 32, return_inverse=True)
    sizes = np.bincount(positions, table[held, SIZE] + HEAD_SIZE)
    return dict(zip(segments.tolist(), sizes.tolist(), strict=True))


def _move_live_records(writer: Writer, catalog: Catalog, segment: int) -> None:
    table, words = catalog.table(), catalog.words
    residents = catalog.rows((table[:, WHERE] >> 32 == segment) & (table[:, STATE] != FREE))
    for row in residents.tolist():
        words[CHANGING] = row
        key = catalog.key(row)
        place = writer.find(key)
        if entry := place and writer.log.entry_at(place.slot, key):
            words[row + WHERE] = _append(writer, entry, 0)
