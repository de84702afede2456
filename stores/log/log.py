"""A log: append-only segment files, an index and a table. Both shared tier and disk tier are one.

Invariants:

- A record is written whole before a slot points to it, and its bytes never change afterwards.
- Segment numbers are never reused.
- Readers take no lock. They believe a slot only if the record's key, length and checksum word agree
  with it, and on disk or off x86 (no fences in Python) only if the checksum itself holds.
- One writer at a time holds the lock (`transaction`). It marks the header busy, so that the next
  writer knows of a kill and repairs what it left (`audit.repair`).
- A process that holds the disk tier's lock may take the shared tier's, never the other way round.
"""

from __future__ import annotations

import contextlib
import os
import platform
import resource
import struct
import time
from collections.abc import Callable

from aiocache._process.files import File
from aiocache.stores.ipc.locks import LockFile, Mutex
from aiocache.stores.log import media, policy, records
from aiocache.stores.log.index import Header, Index, IndexDamaged, Place, Slot, SlotFields
from aiocache.stores.log.records import HEAD, Entry
from aiocache.stores.log.table import Table

ORDERED_MEMORY = platform.machine() in ("x86_64", "i686")
#: A lookup that races with a writer tries this often, then counts as a miss.
READ_TRIES = 3
#: Seconds by which the clock of another host that shares the folder may be ahead.
_CLOCK_SKEW = 5.0
#: Up to this size, copying the data again costs less than a second system call.
_READ_WITH_HEAD = 16 << 10
# Every hit comes through `entry_at`. A named tuple's own constructor costs twice as much.
_unpack_head, _HEAD_SIZE, _new_tuple = HEAD.unpack_from, HEAD.size, tuple.__new__


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


class Log:
    """The reading side. `writer.Writer` is the other."""

    index: Index
    table: Table

    def __init__(self, medium: media.Medium, budget: Callable[[], int], created: float) -> None:
        self.medium = medium
        self.budget = budget
        #: The part of the budget that queues have borrowed, and a call that checks that figure.
        self.lent: Callable[[], int] = int
        self.review_loans: Callable[[], None] = lambda: None
        #: The bytes of the shuffle windows that this machine is reading.
        self.windows: Callable[[], int] = int
        self.mutex = Mutex(None)
        #: For the `epoch` policy: when the handle was made, and what this process has seen since.
        self.created = created
        self.first_clock = self.first_segment = 0
        self.inherited_hit = False
        self.misses = 0
        self.rebuilds = 0
        #: Whether every read checks the checksum.
        self.verifies = medium.durable or not ORDERED_MEMORY
        self._files: dict[int, File] = {}
        self._most_files = max(16, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 12, 1024))
        self._nonce = 0
        self._index_path = medium.path(media.INDEX)
        self._table_path = medium.path(media.TABLE)
        self._index_inode = self._table_inode = 0

    def own_budget(self) -> int:
        """What queues leave of the budget."""
        return policy.left_by_queues(self.budget(), self.lent())

    def attach(self) -> LockFile:
        """Open index, table and lock, making them if need be. Needs the mutex's thread lock."""
        index = File(self.medium.open(media.INDEX, os.O_CREAT))
        self._open_table()
        self.index, self._index_inode = self._make_index(index), os.fstat(index.fd).st_ino
        old, new = self.mutex.file, LockFile(lambda: self.medium.open(media.INDEX))
        self.mutex.file = new
        self.let_go()
        if old is not None:
            old.close()
        return new

    def is_locked(self) -> bool:
        """Whether another handle is writing."""
        return self.mutex.held_by_others()

    def _make_index(self, file: File) -> Index:
        return Index(file)

    def _open_table(self) -> None:
        file = File(self.medium.open(media.TABLE, os.O_CREAT))
        self.table, self._table_inode = Table(file), os.fstat(file.fd).st_ino

    def follow_table(self) -> None:
        """Open the table anew if ours has been deleted. Needs the lock."""
        if _inode(self._table_path) != self._table_inode:
            self._open_table()

    def never_had_segments(self) -> bool:
        try:
            return os.stat(self._table_path).st_size == 0
        except OSError:
            return False

    def replaced(self) -> bool:
        """Whether the index that we have open has been deleted from the folder."""
        return _inode(self._index_path) != self._index_inode

    def surely_lacks(self, key: bytes) -> bool:
        """Whether `key` is absent and no repair is due. Needs the lock."""
        try:
            header, busy = self.index.load()
            return not busy and self.index.find(key, header.buckets) is None
        except IndexDamaged:
            return False

    def header(self) -> Header:
        """The header as a reader sees it. Raises `IndexDamaged`, also if a writer is in it."""
        if self.medium.durable and self.replaced():
            raise IndexDamaged
        header = self.index.load()[0]
        self.observe(header)
        return header

    def observe(self, header: Header) -> None:
        if not self.first_clock:
            self.first_clock = header.clock
            opened = (header.main_open[0], header.staging_open[0], header.next_segment)
            self.first_segment = min(filter(None, opened))
        if header.nonce != self._nonce:
            self.table.forget_order()
            self.let_go()
            self._nonce = header.nonce

    def find(self, key: bytes, *, touch: bool = False) -> Place | None:
        header = self.header()
        place = self.index.find(key, header.buckets)
        if place is None:
            if (buckets := self.index.load()[0].buckets) == header.buckets:
                return None
            place = self.index.find(key, buckets)
        if place is not None and touch:
            self.inherited_hit |= place.slot.segment < self.first_segment
            if place.stamp != header.clock:
                with contextlib.suppress(OSError):  # A read-only folder still serves reads.
                    self.index.stamp(place, header.clock)
        return place

    def read(self, key: bytes, *, touch: bool = True) -> tuple[Entry, Slot] | Slot | None:
        """The entry and its slot; only the slot if the record is damaged or gone; else None."""
        slot = None
        for _ in range(READ_TRIES):
            place = self.find(key, touch=touch)
            if place is None:
                return None
            if place.slot == slot:
                break
            slot = place.slot
            if entry := self.entry_at(slot, key):
                return entry, slot
        return slot

    def entry_at(
        self, slot: SlotFields, key: bytes, *, with_data: bool = True, verify: bool = False
    ) -> Entry | None:
        """The record that `slot` points to, if it is `key`'s. `key` may be just the slot's tag."""
        _, segment, offset, length, head_size, _, check = slot
        try:
            file = self._files.get(segment) or self.segment(segment)
            is_short = with_data and length <= _READ_WITH_HEAD
            head = os.pread(file.fd, head_size + length if is_short else head_size, offset)
            if len(head) < _HEAD_SIZE or length > records.LARGEST_PACKED:
                return None
            _, live, flags, meta_size, found, size, checksum, checked = _unpack_head(head)
            agrees = size == length and checksum & 0xFFFFFFFF == check and found.startswith(key)
            if live != records.LIVE or not agrees:
                return None
            meta = head[_HEAD_SIZE : _HEAD_SIZE + meta_size]
            checked = self._credible(checked) if self.verifies else checked
            if not with_data:
                whole = os.pread(file.fd, 1, offset + head_size + length - 1)
                return Entry(found, b"", meta, checked, flags, checksum) if whole else None
            data = head[head_size:] if is_short else os.pread(file.fd, length, offset + head_size)
        except OSError:
            return None
        if len(data) != length:
            return None
        if (self.verifies or verify) and records.checksum_of(found, data, meta, flags) != checksum:
            return None
        return _new_tuple(Entry, (found, data, meta, checked, flags, checksum))

    def head_at(self, slot: SlotFields, key: bytes) -> Entry | None:
        """`entry_at` without a look at the data, which may turn out to be cut."""
        try:
            head = os.pread(self.segment(slot[1]).fd, slot[4], slot[2])
            _, live, flags, meta_size, found, _, checksum, checked = _unpack_head(head)
        except (OSError, struct.error):
            return None
        if live != records.LIVE or checksum & 0xFFFFFFFF != slot[6] or not found.startswith(key):
            return None
        meta = head[_HEAD_SIZE : _HEAD_SIZE + meta_size]
        return _new_tuple(Entry, (found, b"", meta, self._credible(checked), flags, checksum))

    def reader(self, slot: Slot) -> Callable[[int, int], bytes]:
        """Like `os.pread` over the record's data. It gives nothing once the segment has gone."""
        segment, start = slot.segment, slot.offset + slot.head

        def read(size: int, offset: int) -> bytes:
            try:
                file = self._files.get(segment) or self.segment(segment)
                return os.pread(file.fd, size, start + offset)
            except OSError:
                return b""

        return read

    def _credible(self, checked: float) -> float:
        """No checksum covers the time, and a future one would never grow stale."""
        return checked if 0 <= checked <= time.time() + _CLOCK_SKEW else 0.0

    def segment(self, segment: int) -> File:
        """The segment's file, from a small cache. Never pin through it: others share it."""
        files = self._files
        if (file := files.get(segment)) is None:
            file = File(self.medium.open(media.segment_name(segment)))
            if len(files) >= self._most_files:
                with contextlib.suppress(RuntimeError, StopIteration):  # Another thread did it.
                    files.pop(next(iter(files)), None)
            files[segment] = file
        return file

    def forget_segment(self, segment: int) -> None:
        self._files.pop(segment, None)

    def let_go(self) -> None:
        self._files = {}

    def close(self) -> None:
        self.let_go()
        if self.mutex.file is not None:
            self.mutex.file.close()
