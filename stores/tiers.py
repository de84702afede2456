"""The three tiers as one store: memory, then shared memory, then disk.

Methods named `quick` touch no disk and wait for no lock, so the event loop may call them. The rest
block. All are safe from any thread. `since` is the oldest confirmation by the source that will do.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from aiocache._sizes import MIB
from aiocache.stores import budgets, machine, policy, records, transaction
from aiocache.stores.blobs import Blob
from aiocache.stores.claims import Claims, HostBoard
from aiocache.stores.eviction import RoomMaker, WouldBlock
from aiocache.stores.folder import Folder
from aiocache.stores.index import IndexDamaged, Slot
from aiocache.stores.janitor import Janitor
from aiocache.stores.locks import LockTimeout
from aiocache.stores.log import Log
from aiocache.stores.machine import Count, version_at
from aiocache.stores.memory import MemoryTier
from aiocache.stores.mover import Mover
from aiocache.stores.records import BLOB, VOLATILE, Entry
from aiocache.stores.session import Session, Wishes
from aiocache.stores.writer import Writer

T = TypeVar("T")

ANY_TIME = float("-inf")
_MEMORY_HITS, _SHARED_HITS = int(Count.memory_hits), int(Count.shared_hits)
#: Bytes evicted from memory that may wait for the janitor to spill them.
_SPILLING = 16 * MIB


class Summary(NamedTuple):
    """What is known of a complete entry without reading it."""

    size: int
    meta: bytes
    checked: float
    checksum: int


class Tiers:
    def __init__(self, wishes: Wishes, *, quiet: bool = False) -> None:
        self.session = session = Session(wishes, quiet=quiet)
        self.machine = session.machine
        self.counts = self.machine.counts
        self.claims = Claims(self.machine)
        self.hosts = HostBoard(self.machine, self.claims)
        self.mover = Mover(session)
        #: The logs that this handle reads and fills.
        self.shared = None if wishes.shared == 0 else session.shared
        self.disk = None if wishes.disk == 0 else session.disk
        memory = budgets.default_memory() if wishes.memory is None else wishes.memory
        # Without the control block we would not hear that another process replaced a value.
        self.memory = MemoryTier(0 if self.machine.name is None else memory)
        self.flags = (records.EPOCH if wishes.epoch else 0) | (0 if self.disk else VOLATILE)
        self._words = session.words
        self._spilling: collections.deque[tuple[Entry, int]] = collections.deque()
        self._spilling_bytes = 0
        self.janitor = Janitor(self._chores)
        if self.shared is not None:
            self.shared.on_map = self.janitor.wake

    def version(self, key: bytes) -> int:
        return self._words[version_at(key)]

    def entry(self, key: bytes, data: bytes, meta: bytes = b"") -> Entry:
        return records.make_entry(key, data, meta, time.time(), self.flags)

    def holding_room(self) -> int:
        """Bytes that this process may fetch ahead and expect to find cached soon after."""
        logs = [log for log in (self.shared, self.disk) if log is not None]
        staging = max((policy.staging_share(log.budget()) for log in logs), default=0)
        return max(self.memory.budget // 2, staging // 8)

    def get(self, key: bytes, since: float, *, partial: bool = False) -> Entry | Blob | None:
        """With `partial`, a blob is returned even if it is not complete."""
        return self.get_quick(key, since) or self.get_slow(key, since, partial=partial)

    def get_quick(self, key: bytes, since: float) -> Entry | None:
        if key in self.memory.entries and (entry := self._from_memory(key, since)):
            return entry
        if self.shared is not None:
            entry = self.shared.get(key)
            if entry is not None and entry.checked >= since and not entry.flags & BLOB:
                self.counts[_SHARED_HITS] += 1
                return entry
        return None

    def view_quick(self, key: bytes, since: float) -> memoryview | None:
        if key in self.memory.entries and (entry := self._from_memory(key, since)):
            return memoryview(entry.data)
        if self.shared is not None and (view := self.shared.view(key, since)) is not None:
            self.counts[_SHARED_HITS] += 1
            return view
        return None

    def _from_memory(self, key: bytes, since: float) -> Entry | None:
        entry = self.memory.get(key, self.version(key))
        if entry is None or entry.checked < since:
            return None
        self.counts[_MEMORY_HITS] += 1
        return entry

    def holds_quick(self, key: bytes) -> bool:
        """Whether a packed entry is probably in memory or shared memory. Not a read."""
        if self.shared is not None and (slot := self.shared.slot_of(key)):
            return not slot[5] & BLOB
        held = self.memory.entries.get(key)
        return held is not None and held[1] == self.version(key)

    def get_slow(self, key: bytes, since: float, *, partial: bool = False) -> Entry | Blob | None:
        """What `get_quick` does not find: a blob, or an entry on disk, which is then promoted."""
        version = self.version(key)
        for log in (self.shared, self.disk):
            if log is self.shared and not (log and (slot := log.slot_of(key)) and slot[5] & BLOB):
                continue
            found = None if log is None else self._read(log, key)
            if found is None:
                continue
            if isinstance(found, Blob):
                if not found.is_complete():
                    if partial:
                        return found
                    continue
                if found.entry.checked < since:
                    continue
            elif found.checked < since:
                continue
            elif log is self.disk:
                self._promote(found._replace(flags=self.flags), version)
            self.counts[Count.disk_hits if log is self.disk else Count.shared_hits] += 1
            return found
        return None

    def _read(self, log: Log, key: bytes) -> Entry | Blob | None:
        found = guarded(log, lambda: log.read(key))
        if found is None:
            return None
        if not isinstance(found, Slot):
            entry, found = found
            if not entry.flags & BLOB:
                return entry
            if blob := guarded(log, lambda: Blob.open(log, entry, found)):
                return blob
        self.drop_unreadable(log, key, found)
        return None

    def drop_unreadable(self, log: Log, key: bytes, slot: Slot) -> bool:
        """Remove a slot, unless it only seemed bad because a writer was moving its entry."""

        def drop(writer: Writer, _: RoomMaker) -> bool:
            place = writer.find(key)
            if place is None or place.slot != slot:
                return False
            log.forget_segment(slot.segment)
            with contextlib.suppress(FileNotFoundError):
                log.segment(slot.segment)  # If descriptors have run out, that is no damage.
            entry = log.entry_at(slot, key, verify=True)
            if entry is not None and (not entry.flags & BLOB or Blob.open(log, entry, slot)):
                return False
            self.counts[Count.damaged] += 1
            writer.bury(slot.segment, slot.offset)
            return writer.remove(key)

        return bool(self.mover.in_tier(log, drop, urgent=True))

    def _promote(self, entry: Entry, version: int) -> None:
        if self.shared is None or not self.mover.to_shared(entry, version, owed=False, stage=False):
            self.remember(entry, version)

    def summary(
        self, key: bytes, *, disk_only: bool = False, touch: bool = False
    ) -> Summary | None:
        if not disk_only and (entry := self.memory.get(key, self.version(key))):
            return Summary(len(entry.data), entry.meta, entry.checked, entry.checksum)
        for log in (None if disk_only else self.shared, self.disk):
            if log is not None and (
                found := guarded(log, functools.partial(_summary, log, key, touch))
            ):
                return found
        return None

    def is_listed(self, key: bytes) -> bool:
        """Whether any tier has a slot for `key`, be it only for a part of a blob."""
        logs = (log for log in (self.shared, self.disk) if log is not None)
        return any(guarded(log, functools.partial(log.find, key)) for log in logs)

    def read_ahead(self, key: bytes) -> bool | None:
        """If the disk holds `key`, have the kernel start reading it. None if it holds a part."""
        disk = self.disk
        place = None if disk is None else guarded(disk, lambda: disk.find(key))
        if disk is None or place is None:
            return False
        _, segment, offset, length, head, flags, _ = place.slot
        if flags & BLOB:
            return True if self.summary(key, disk_only=True) else None
        try:
            file = disk.segment(segment)
            os.posix_fadvise(file.fd, offset, head + length, os.POSIX_FADV_WILLNEED)
        except OSError:
            return False
        return True

    def persist(self, key: bytes) -> None:
        """Write to disk a packed entry that is only in memory or shared memory."""
        version = self.version(key)
        entry = self.memory.get(key, version) or (self.shared and self.shared.get(key))
        if entry and self.disk is not None and not entry.flags & BLOB:
            self.mover.to_disk(entry._replace(flags=self.flags), version)

    def store_quick(self, entry: Entry, version: int) -> bool:
        """Keep a download. False if it takes `store`, which may wait."""
        self.remember(entry, version)
        if self.shared is None:
            return self.disk is None
        try:
            return self._publish(entry, version, quick=True) or self.disk is None
        except WouldBlock:
            return False

    def store(self, entry: Entry, version: int) -> None:
        published = self.shared is not None and self._publish(entry, version, quick=False)
        if not published and self.disk is not None:
            self.mover.to_disk(entry, version)

    def _publish(self, entry: Entry, version: int, *, quick: bool) -> bool:
        owed = self.disk is not None
        published = self.mover.to_shared(entry, version, owed=owed, quick=quick)
        if published and owed:
            self.janitor.wake()
        return published

    def remember(self, entry: Entry, version: int) -> None:
        """Put `entry` in memory. What that evicts is spilled, unless the next tier has it."""
        shared = self.shared
        for old, old_version in self.memory.put(entry, version):
            if shared is not None and shared.slot_of(old.key):
                continue
            if (shared or self.disk) and self._spilling_bytes < _SPILLING:
                self._spilling.append((old, old_version))
                self._spilling_bytes += len(old.data) + 512
                self.janitor.wake()

    def confirm(self, key: bytes, checksum: int) -> None:
        """The source says that the value with this checksum is still current."""
        now, version = time.time(), self.version(key)
        if (entry := self.memory.get(key, version)) and entry.checksum == checksum:
            self.memory.put(entry._replace(checked=now), version)
        for log in (self.session.shared, self.session.disk):
            if log is not None:
                guarded(log, functools.partial(log.confirm, key, checksum, now))

    def forget(self, key: bytes) -> int:
        """Remove `key` for every process, for good. Returns its new version."""
        return self.replace(key, None)

    def replace(self, key: bytes, entry: Entry | None) -> int:
        """Make `entry` the value of `key`. If no tier can take it, the key has no value."""
        version, placed = 0, entry is None
        owed = self.disk is not None

        def change(disk: Writer | None, shared: Writer | None) -> None:
            nonlocal version, placed
            if disk is not None:
                disk.remove(key, lasting=True)
                if disk.header.retired:
                    self.janitor.wake()
            if shared is not None:
                shared.remove(key)
            self.machine.bump(key)
            version = self.version(key)
            if entry and shared and self.shared and not (owed and self.mover.backlog.is_full()):
                with contextlib.suppress(WouldBlock):
                    room = RoomMaker(shared, quick=True)
                    placed = self.mover.append(shared, room, entry, stage=True, owed=owed)

        self.mover.exclusively(change, lambda log: guarded(log, lambda: log.find(key)) is not None)
        self.memory.discard(key)
        if entry is not None and not placed:
            return self._place(key, entry, version)
        if entry is not None and owed:
            self.janitor.wake()
        return version

    def _place(self, key: bytes, entry: Entry, version: int) -> int:
        """The rest of a `replace` that has to evict, which is done outside the disk's lock."""
        if self.shared is not None and self._publish(entry, version, quick=False):
            return version
        if self.disk is not None and self.mover.to_disk(entry, version):
            return version
        if self.mover.is_current(key, version):
            self.remember(entry, version)
        elif self.summary(key) is None:
            return self.replace(key, entry)  # It was another key that shares the version word.
        return version

    def _chores(self) -> bool:
        mover, shared = self.mover, self.session.shared
        self._spilling_bytes = 0
        while self._spilling:
            entry, version = self._spilling.popleft()
            if self.shared is None or not mover.to_shared(entry, version, owed=False, stage=False):
                if self.disk is not None:
                    mover.to_disk(entry, version, stage=False)
        mover.flush(wait=False)
        if shared is not None:
            shared.unpin_dropped()
        return self._reclaim() or bool(mover.backlog) or bool(shared and shared.is_mapping())

    def _reclaim(self) -> bool:
        """Free what was dropped while pinned and no longer is. Returns whether there was any."""
        found = False
        for log in (self.session.shared, self.session.disk):
            if log is not None and (header := guarded(log, log.header)) and header.retired:
                self.mover.in_tier(log, lambda writer, _: writer.reclaim(), urgent=True)
                found = True
        return found

    def close(self) -> None:
        self.janitor.stop()
        try:
            self.mover.flush()
            self._reclaim()
        finally:
            self.machine.leave(self.mover.flush)
            self.session.close_logs()
            self.memory.clear()


def guarded(log: Log, action: Callable[[], T]) -> T | None:
    """A read from a tier that cannot be read is a miss."""
    try:
        return transaction.read(log, action)
    except (OSError, LockTimeout, IndexDamaged):
        return None


def _summary(log: Log, key: bytes, touch: bool) -> Summary | None:
    place = log.find(key, touch=touch)
    if place is None:
        return None
    is_blob = bool(place.slot.flags & BLOB)
    entry = log.entry_at(place.slot, key, with_data=is_blob)
    if entry is None:
        return None
    size: int | None = place.slot.length
    if is_blob:
        blob = Blob.open(log, entry, place.slot)
        whole = blob is not None and blob.is_complete() and blob.content.size() == blob.size
        size = blob.size if blob and whole else None
    return None if size is None else Summary(size, entry.meta, entry.checked, entry.checksum)


def reap(directory: str, name: str) -> None:
    """Finish a killed job's writes if its folder is still there, and free its shared memory."""
    with contextlib.suppress(Exception):
        if Folder(directory).exists():
            Tiers(Wishes(directory), quiet=True).close()
    machine.abandoned(name, remove=True)
