"""Changes to a log, made while its lock is held. `eviction` decides where there is room."""

from __future__ import annotations

import bisect
import contextlib
import operator
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from aiocache._process.files import Buffer, File, mappings_keep_pins
from aiocache.stores.log import media, policy, records
from aiocache.stores.log.index import (
    PAGE,
    U32,
    Header,
    IndexDamaged,
    Place,
    Slot,
    SlotFields,
    drop_offset,
)
from aiocache.stores.log.log import Log
from aiocache.stores.log.records import Entry, Found
from aiocache.stores.log.table import MAIN, RETIRED, STAGING, Row

_CLOSED = (0, 0, 0, 0)
_ZEROS = tuple(map(bytes, range(records.ALIGN)))
_pack_head, _HEAD_SIZE, _ALIGN = records.HEAD.pack, records.HEAD.size, records.ALIGN
_MAGIC, _LIVE = records.MAGIC, records.LIVE
_offset = operator.itemgetter(2)
_RUN_BYTES, _RUN_PARTS = 1 << 20, 768
#: A shorter run is not worth waiting for the device.
_LEAST_DIRECT = 256 << 10


class Run(NamedTuple):
    """Neighbouring records of another log, and their slots there. `area` starts at the first."""

    area: memoryview
    slots: Sequence[SlotFields]

    def part(self, first: int, stop: int) -> Run:
        slots, base = self.slots, self.slots[0][2]
        end = slots[stop][2] - base if stop < len(slots) else len(self.area)
        return Run(self.area[slots[first][2] - base : end], slots[first:stop])


def pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


def _slot(entry: Entry, segment: int, offset: int) -> Slot:
    head, check = records.head_size(len(entry.meta)), entry.checksum & 0xFFFFFFFF
    fields = entry.key[:8], segment, offset, len(entry.data), head, entry.flags, check
    return tuple.__new__(Slot, fields)


class Writer:
    def __init__(self, log: Log, header: Header) -> None:
        self.log = log
        self.header = header
        self.index = log.index
        self.table = log.table
        self.budget = log.budget()
        self.segment_size = policy.segment_size(self.budget)
        self._durable = log.medium.durable
        self._sound: set[int] = set()
        # Queued records: those not yet listed, by tag, and the bytes that are not yet written.
        self._unlisted: dict[bytes, SlotFields] = {}
        self._run: list[Buffer] = []
        self._run_segment = self._run_start = 0

    def room(self) -> int:
        room, lent = policy.room(self.budget, (self.header.buckets + 2) * PAGE), self.log.lent()
        return room - min(lent, policy.lendable(self.budget)) if lent else room

    def find(self, key: bytes) -> Place | None:
        return self.index.find(key, self.header.buckets)

    def holds(self, key: bytes, checksum: int) -> bool:
        """Whether `key` has this value already. Any other value of it is removed."""
        if key[:8] in self._unlisted:
            self.commit()
        place = self.find(key)
        if place is None:
            return False
        if place.slot.check == checksum & 0xFFFFFFFF:
            if self.log.entry_at(place.slot, key, with_data=False):
                return True
        self.remove(key)
        return False

    def append(self, entry: Entry, lane: int, stamp: int | None = None) -> bool:
        """Write `entry` and list it. Its key is not listed yet, or is moving with its `stamp`."""
        if self._unlisted:
            self.commit()
        head = records.pack_head(entry)
        segment, offset = self._allot(lane, len(head) + records.aligned(len(entry.data)))
        self.log.segment(segment).write(offset, head, entry.data)
        return self.publish(entry, segment, offset, stamp)

    def queue(self, entries: Sequence[Entry], lane: int) -> list[int]:
        """`append` for a batch, which takes a few system calls in all. `commit` ends it. Returns
        the records' sizes."""
        unlisted, sizes, parts = self._unlisted, [], list[Buffer]()
        segment = start = offset = stop = left = 0
        for key, data, meta, checked, flags, checksum in entries:
            length, meta_size = len(data), len(meta)
            head, padding = meta_size + _HEAD_SIZE + _ALIGN - 1 & -_ALIGN, -length % _ALIGN
            size = head + length + padding
            if offset + size > stop or not left:
                self._end_parts(lane, segment, start, offset, parts)
                segment, start = self._allot(lane, size)
                self._grow_open(lane, -size, -1)
                offset, stop, parts = start, min(self.segment_size, start + _RUN_BYTES), []
                left = min(policy.SEGMENT_RECORDS - self.open_of(lane)[3], _RUN_PARTS // 4)
            fixed = _pack_head(_MAGIC, _LIVE, flags, meta_size, key, length, checksum, checked)
            parts += fixed + meta + _ZEROS[head - meta_size - _HEAD_SIZE], data, _ZEROS[padding]
            tag = key[:8]
            unlisted[tag] = tag, segment, offset, length, head, flags, checksum & 0xFFFFFFFF
            sizes.append(size)
            offset, left = offset + size, left - 1
        self._end_parts(lane, segment, start, offset, parts)
        return sizes

    def _end_parts(
        self, lane: int, segment: int, start: int, end: int, parts: list[Buffer]
    ) -> None:
        if parts:
            self._grow_open(lane, end - start, len(parts) // 3)
            self._extend_run(segment, start, *parts)

    def queue_copy(self, run: Run, lane: int, *, direct: bool = False) -> None:
        """`queue` for records as they are. They take up to a page more if they are to be `direct`:
        written to the device, and not to the page cache."""
        while run.slots:
            segment, _, fill, count = self.open_of(lane)
            fill, count = (fill, count) if segment else (0, 0)
            end = run.slots[0][2] + self.segment_size - fill - PAGE
            fitting = min(
                bisect.bisect(run.slots, end, key=_offset) - 1, policy.SEGMENT_RECORDS - count
            )
            if fitting == len(run.slots) - 1 and run.slots[0][2] + len(run.area) <= end:
                return self._copy(run, lane, direct)
            self._copy(run.part(0, fitting := max(1, fitting)), lane, direct and fitting > 1)
            if fitting == len(run.slots):
                break
            run = run.part(fitting, len(run.slots))
        return None

    def _copy(self, run: Run, lane: int, direct: bool) -> None:
        area, source = run.area, run.slots[0][2]
        segment, offset = self._allot(lane, len(area), len(run.slots))
        if direct and len(area) >= _LEAST_DIRECT:
            # The device takes whole pages, so the records must lie in theirs as they do now.
            gap = (source - offset) % PAGE
            self._grow_open(lane, gap, 0)
            self._write_run()
            self._write_direct(segment, offset, gap, area)
            offset += gap
        else:
            self._extend_run(segment, offset, area)
        shift = offset - source
        for tag, _, at, length, head, flags, check in run.slots:
            self._unlisted[tag] = tag, segment, at + shift, length, head, flags, check

    def _write_direct(self, segment: int, offset: int, gap: int, area: memoryview) -> None:
        file, start = self.log.segment(segment), offset + gap
        first, last = -start % PAGE, len(area) - (start + len(area)) % PAGE
        file.write(offset, records.filler(gap) if gap else b"", area[:first])
        try:
            device = File(self.log.medium.open(media.segment_name(segment), os.O_DIRECT))
            device.write(start + first, area[first:last])
        except OSError:
            last = first  # Some file systems refuse. Any other trouble is met again.
        file.write(start + last, area[last:])

    def _extend_run(self, segment: int, offset: int, *parts: Buffer) -> None:
        long = offset - self._run_start >= _RUN_BYTES or len(self._run) + len(parts) > _RUN_PARTS
        if long or segment != self._run_segment:
            self._write_run()
        if not self._run:
            self._run_segment, self._run_start = segment, offset
        self._run += parts

    def commit(self) -> None:
        """Write and list what is queued."""
        if self._unlisted:
            self._write_run()
            slots = list(self._unlisted.values())
            self._unlisted.clear()
            for slot in self.index.insert_many(self.header, slots, self.header.clock):
                self.bury(slot[1], slot[2])

    def _write_run(self) -> None:
        if self._run:
            self.log.segment(self._run_segment).write(self._run_start, *self._run)
            self._run = []

    def _allot(self, lane: int, size: int, how_many: int = 1) -> tuple[int, int]:
        header = self.header
        segment, _, fill, count = header.main_open if lane == MAIN else header.staging_open
        full = (fill and fill + size > self.segment_size) or count >= policy.SEGMENT_RECORDS
        if not segment or full or not (segment in self._sound or self._is_sound(segment, fill)):
            segment, _, fill, _ = self._open_segment(lane)
        self._grow_open(lane, size, how_many)
        return segment, fill

    def _grow_open(self, lane: int, size: int, how_many: int) -> None:
        header = self.header
        if lane == MAIN:
            segment, number, fill, count = header.main_open
            header.main_open = segment, number, fill + size, count + how_many
            header.main += size
        else:
            segment, number, fill, count = header.staging_open
            header.staging_open = segment, number, fill + size, count + how_many
            header.staging += size

    def publish(self, entry: Entry, segment: int, offset: int, stamp: int | None = None) -> bool:
        slot = _slot(entry, segment, offset)
        if stamp is not None and (place := self.find(entry.key)):
            self.index.update(place, slot, stamp)  # Readers never see a gap.
        elif not self.index.insert(self.header, slot, self.header.clock):
            self.bury(segment, offset)
            return False
        return True

    def remove(self, key: bytes, *, lasting: bool = False) -> bool:
        """Forget `key`. With `lasting`, the record's burial is on the disk when this returns."""
        place = self.find(key)
        if place is None:
            return False
        slot = place.slot
        if self.liveness(slot):
            self.bury(slot.segment, slot.offset, lasting=lasting)
        self.unlist(place)
        if slot.flags & records.BLOB and (row := self.table.find(slot.segment)):
            self.drop(row)
        return True

    def liveness(self, slot: Slot) -> int | None:
        """The live byte of the slot's record, or None if there is no such record."""
        try:
            head = self.log.segment(slot.segment).read(slot.offset, 16)
        except FileNotFoundError:
            return None
        return head[records.LIVE_AT] if head[8:] == slot.tag else None

    def confirm(self, checksums: dict[bytes, int], when: float) -> None:
        """Note that the source still has, for each key, the value with this checksum."""
        for key, slot in self.index.slots(list(checksums), self.header.buckets).items():
            if slot[6] == checksums[key] & 0xFFFFFFFF and self.liveness(Slot._make(slot)):
                file = self.log.segment(slot[1])
                file.write(slot[2] + records.CHECKED_AT, records.CHECKED.pack(when))

    def unlist(self, place: Place) -> None:
        self.index.update(place, None)
        self.header.entries = max(0, self.header.entries - 1)

    def bury(self, segment: int, offset: int, *, lasting: bool = False) -> None:
        """Mark a record as replaced, so that no rebuild lists it again."""
        with contextlib.suppress(FileNotFoundError):
            file = self.log.segment(segment)
            write = file.write_through if lasting and self._durable else file.write
            write(offset + records.LIVE_AT, b"\0")

    def residents(self, segment: int) -> list[tuple[Found, Place | None]]:
        """The segment's records, each with its slot if the index still points to it. A kill can
        leave even a buried one listed."""
        self.commit()
        try:
            file = File(self.log.medium.open(media.segment_name(segment)))
        except FileNotFoundError:
            return []
        result, find, buckets = [], self.index.find, self.header.buckets
        for found in records.walk(file, buried_too=True):
            place = find(found.key, buckets)
            current = place and place.slot.offset == found.offset and place.slot.segment == segment
            result.append((found, place if current else None))
        return result

    def new_row(self, lane: int, size: int, *, is_blob: bool) -> Row:
        header = self.header
        header.clock += 1
        segment, header.next_segment = header.next_segment, header.next_segment + 1
        row = Row(self.table.free_number(), segment, lane, is_blob, header.clock, size, time.time())
        if not is_blob:
            self._set_open(lane, (segment, row.number, 0, 0))
        self.account(lane, size)
        self.index.save(header, busy=True)
        self.table.put(row)
        return row

    def create(self, name: str) -> File:
        try:
            return File(self.log.medium.open(name, os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            raise IndexDamaged from None  # The header is older than the folder.

    def resize(self, row: Row, size: int) -> None:
        self.table.put(row._replace(size=size))
        self.account(row.lane, size - row.size)

    def seal(self, lane: int) -> None:
        """Close the lane's open segment, whose size from now on stands in its row."""
        self.commit()
        segment, number, fill, _ = self.open_of(lane)
        if segment:
            row = self.table.get(number)
            if row is None or row.segment != segment:
                raise IndexDamaged
            self._set_open(lane, _CLOSED)
            self.account(lane, -fill)
            self.resize(row, pages(fill))

    def drop(self, row: Row) -> None:
        """Free a sealed segment that no slot points to, or retire it while it is pinned."""
        header = self.header
        if self.delete_files(row.segment, row.is_blob):
            self.table.remove(row)
        else:
            if row.lane == RETIRED:
                return
            if row.is_blob:
                self.bury(row.segment, 0, lasting=True)
            self.table.put(row._replace(lane=RETIRED))
            self.account(RETIRED, row.size)
            self.ask_to_unmap(row.segment)
        self.account(row.lane, -row.size)
        limit = policy.pinned_allowance(self.budget) - self.segment_size
        header.crowded = int(header.retired > max(0, limit))

    def ask_to_unmap(self, segment: int) -> None:
        """Have every process let go of its idle mapping of the segment."""
        self.index.write(drop_offset(self.header.drops), U32.pack(segment))
        self.header.drops = (self.header.drops + 1) & 0xFFFFFFFF

    def reclaim(self) -> None:
        """Free the retired segments that are no longer pinned."""
        if self.header.retired:
            for row in [row for row in self.table.rows() if row.lane == RETIRED]:
                self.drop(row)

    def is_pinned(self, row: Row) -> bool:
        if (file := self._pin_file(row.segment, row.is_blob)) is None:
            return False
        free = file.seize()
        file.unlock()
        return not free

    def _pin_file(self, segment: int, is_blob: int) -> File | None:
        self.log.forget_segment(segment)
        name = media.content_name if is_blob else media.segment_name
        try:
            return File(self.log.medium.open(name(segment)))
        except FileNotFoundError:
            return None

    def delete_files(self, segment: int, is_blob: int) -> bool:
        """False if the segment is pinned."""
        file = self._pin_file(segment, is_blob)
        if file is not None and not file.seize():
            return False
        self.log.medium.unlink(media.segment_name(segment))
        if is_blob:
            self.log.medium.unlink(media.content_name(segment))
        elif file is not None and (self._durable or mappings_keep_pins()):
            os.ftruncate(file.fd, 0)  # Frees the bytes although idle processes have it open.
        return True

    def account(self, lane: int, size: int) -> None:
        header = self.header
        if lane == MAIN:
            header.main = max(0, header.main + size)
        elif lane == STAGING:
            header.staging = max(0, header.staging + size)
        else:
            header.retired = max(0, header.retired + size)

    def open_of(self, lane: int) -> tuple[int, int, int, int]:
        return self.header.main_open if lane == MAIN else self.header.staging_open

    def _set_open(self, lane: int, value: tuple[int, int, int, int]) -> None:
        if lane == MAIN:
            self.header.main_open = value
        else:
            self.header.staging_open = value

    def _open_segment(self, lane: int) -> tuple[int, int, int, int]:
        self.seal(lane)
        segment = self.new_row(lane, 0, is_blob=False).segment
        self.create(media.segment_name(segment))
        self._sound.add(segment)
        return self.open_of(lane)

    def _is_sound(self, segment: int, fill: int) -> bool:
        """Whether the open segment is still there and uncut, so that appending to it is of use."""
        try:
            file = self.log.segment(segment)
        except FileNotFoundError:
            return False
        self._sound.add(segment)
        if not self._durable:
            return True
        status = os.fstat(file.fd)
        return status.st_nlink > 0 and records.aligned(status.st_size) == fill
