"""The three tiers as one store: memory, then shared memory, then disk.

Methods named `quick` touch no disk and wait for no lock, so the event loop may call them. The rest
block. All are safe from any thread.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Sequence

from aiocache import _trace
from aiocache._process import views
from aiocache.stores import budgets
from aiocache.stores.blobs.blob import Blob, size_of
from aiocache.stores.housekeeping import Housekeeper
from aiocache.stores.ipc.claims import Claims, HostBoard
from aiocache.stores.ipc.control_block import WINDOWS, WINDOWS_AT, Count, is_value, version_at
from aiocache.stores.log import policy, records
from aiocache.stores.log.eviction import Arrival, RoomMaker
from aiocache.stores.log.index import Slot, SlotFields
from aiocache.stores.log.log import READ_TRIES, Log
from aiocache.stores.log.records import BLOB, VOLATILE, Entry
from aiocache.stores.log.table import MAIN
from aiocache.stores.log.transaction import guarded
from aiocache.stores.log.writer import Writer
from aiocache.stores.memory import MemoryTier
from aiocache.stores.mover import Item, Mover
from aiocache.stores.overflow import Overflow
from aiocache.stores.replacing import Replacer
from aiocache.stores.session import Session, TierConfig
from aiocache.stores.since import ANY_TIME, Since, Summary

_MEMORY_HITS, _SHARED_HITS = int(Count.memory_hits), int(Count.shared_hits)
#: A put starts again if a key that shares its version word is replaced meanwhile.
PUT_TRIES = 8
#: More bytes held at once would leave the processor's cache, and be fresh pages each time.
_PROMOTED_AT_ONCE = 1 << 20


class Tiers:
    """A user's read goes through `get*` or `view_quick`, and any other look through `peek`,
    or with `is_read=False`. Only reads are traced."""

    def __init__(self, config: TierConfig, *, quiet: bool = False, traced: bool = False) -> None:
        #: What names this handle in a trace. 0 if it does not trace.
        self.trace_id = _trace.serial() if traced else 0
        self.session = session = Session(config, quiet=quiet)
        self.machine = session.machine
        self.counts = self.machine.counts
        self.claims = Claims(self.machine)
        self.hosts = HostBoard(self.machine, self.claims)
        self.mover = Mover(session)
        #: The logs that this handle reads and fills.
        self.shared = None if config.shared == 0 else session.shared
        self.disk = None if config.disk == 0 else session.disk
        memory = budgets.default_memory() if config.memory is None else config.memory
        # Without the control block we would not hear that another process replaced a value.
        self.memory = MemoryTier(0 if self.machine.name is None else memory)
        self.flags = (records.EPOCH if config.epoch else 0) | (0 if self.disk else VOLATILE)
        #: Keys of the blobs that this process has lately streamed, which `epoch` evicts first.
        self.consumed: collections.deque[bytes] = collections.deque(maxlen=32)
        self.overflow = Overflow(self.mover, self.shared, self.disk, epoch=config.epoch)
        self._words = session.words
        self._housekeeper = Housekeeper(session, self.mover, self.shared, self.disk)
        self.janitor = self._housekeeper.janitor
        self._replacer = Replacer(session, self.mover, self.memory, self.janitor.wake)
        if self.shared is not None:
            self.shared.on_map = self.janitor.wake
        if self.disk is not None and self.mover.backlog:
            self.janitor.wake()

    def version(self, key: bytes) -> int:
        return self._words[version_at(key)]

    def entry(self, key: bytes, data: bytes, meta: bytes = b"", checked: float = 0.0) -> Entry:
        return records.make_entry(key, data, meta, checked or time.time(), self.flags)

    def holding_room(self) -> int:
        """Bytes that this process may fetch ahead and expect to find cached soon after."""
        logs = [log for log in (self.shared, self.disk) if log is not None]
        staging = max((policy.staging_share(log.own_budget()) for log in logs), default=0)
        return max(self.memory.budget // 2, staging // 8)

    def reserve_window(self, partitions: range, size: int) -> bool:
        """It lasts until the machine's last handle closes. False if no tier could hold it."""
        words = self._words
        wanted = collections.Counter(WINDOWS_AT + partition % WINDOWS for partition in partitions)
        more = {at: max(0, count * size - words[at]) for at, count in wanted.items()}
        logs = [log for log in (self.shared, self.disk) if log is not None]
        if not any(
            policy.window_share(log.own_budget(), log.windows() + sum(more.values()))
            for log in logs
        ):
            return False
        for at, count in wanted.items():
            words[at] = max(words[at], count * size)
        return True

    def reader(self, key: bytes) -> Callable[[int, int], bytes] | None:
        """A function of a size and an offset, like `os.pread`, that reads parts of an entry.

        It keeps nothing from being evicted and checks nothing, so the caller needs checksums of its
        own. It counts as one hit.
        """
        for log, hits in ((self.shared, Count.shared_hits), (self.disk, Count.disk_hits)):
            place = guarded(log, functools.partial(log.find, key, touch=True)) if log else None
            if log is None or place is None:
                continue
            if not place.slot.flags & BLOB:
                self.counts[hits] += 1
                return log.reader(place.slot)
            if _summary(log, key, False):
                return functools.partial(self._read_blob, key)
        return None

    def _read_blob(self, key: bytes, size: int, offset: int) -> bytes:
        blob = self.get_slow(key, ANY_TIME, is_read=False)
        return blob.content.read(offset, size) if isinstance(blob, Blob) else b""

    def get(self, key: bytes, since: Since, *, partial: bool = False) -> Entry | Blob | None:
        """With `partial`, a blob is returned even if it is not complete."""
        return self.get_quick(key, since) or self.get_slow(key, since, partial=partial)

    def get_quick(self, key: bytes, since: Since, is_read: bool = True) -> Entry | None:
        if key in self.memory.entries and (entry := self._from_memory(key, since, is_read)):
            return entry
        if self.shared is not None:
            entry = self.shared.get(key)
            if entry is None or entry.flags & BLOB:
                return None
            if since is ANY_TIME or since.is_met(key, entry.meta, entry.checked):
                self.counts[_SHARED_HITS] += 1
                if self.trace_id and is_read:
                    self._trace_hit(_trace.SHARED, key, len(entry.data))
                return entry
        return None

    def view_quick(self, key: bytes, since: Since, in_place: bool = False) -> memoryview | None:
        """What is `in_place` is the cache's own memory, and must never reach the user."""
        if (held := self.memory.entries.get(key)) is not None:
            is_dear = not in_place and len(held[0].data) > views.LARGEST_COPY
            if not (is_dear and self.shared is not None and self.shared.slot_of(key)):
                if entry := self._from_memory(key, since, True):
                    return memoryview(entry.data) if in_place else views.copied(entry.data)
        if self.shared is not None and (view := self.shared.view(key, since, in_place)) is not None:
            self.counts[_SHARED_HITS] += 1
            if self.trace_id:
                self._trace_hit(_trace.SHARED, key, len(view))
            return view
        return None

    def _from_memory(self, key: bytes, since: Since, is_read: bool) -> Entry | None:
        entry = self.memory.get(key, self.version(key))
        if entry is None or not since.is_met(key, entry.meta, entry.checked):
            return None
        self.counts[_MEMORY_HITS] += 1
        if self.trace_id and is_read:
            self._trace_hit(_trace.MEMORY, key, len(entry.data))
        return entry

    def _trace_hit(self, tier: int, key: bytes, size: int) -> None:
        if not is_value(key):  # No download stands behind a miss of the user's own value.
            _trace.emit(_trace.HIT, tier, self.trace_id, key, size)

    def holds_quick(self, key: bytes, since: Since = ANY_TIME) -> bool:
        """Whether a packed entry is probably in memory or shared memory. Not a read."""
        if self.shared is not None and (slot := self.shared.slot_of(key)):
            return not slot[5] & BLOB and (since is ANY_TIME or self.shared.meets(slot, since))
        entry, version = self.memory.entries.get(key) or (None, 0)
        if entry is None or version != self.version(key):
            return False
        return since.is_met(key, entry.meta, entry.checked)

    def listed(self, keys: list[bytes]) -> set[bytes]:
        """Those that some tier may have, in any state. The disk's index is read once for all."""
        shared, disk, memory = self.session.shared, self.disk, self.memory.entries

        def on_disk() -> set[bytes] | None:
            assert disk is not None
            buckets = disk.header().buckets
            for _ in range(READ_TRIES):  # A writer may split a bucket meanwhile.
                listed = disk.index.listed(far, before := buckets)
                if (buckets := disk.index.load()[0].buckets) == before:
                    return listed
            return None

        # Entries move from the shared tier to the disk, so that is the order to look in.
        near = {key for key in keys if key in memory} | (shared.listed(keys) if shared else set())
        far = [key for key in keys if key not in near] if near else keys
        found = set() if disk is None or not far else guarded(disk, on_disk)
        return set(keys) if found is None else near | found

    def packed_on_disk(self, keys: list[bytes]) -> set[bytes]:
        """Those whose record is on disk, whole. It may overlook some, and leaves out blobs."""
        slots, disk = self._disk_slots(keys), self.disk
        if disk is None:
            return set()
        packed = (item for item in slots.items() if not item[1][5] & BLOB)
        return {key for key, slot in packed if disk.entry_at(slot, key, with_data=False)}

    def get_slow(
        self, key: bytes, since: Since, *, partial: bool = False, is_read: bool = True
    ) -> Entry | Blob | None:
        """What `get_quick` does not find: a blob, or an entry on disk, which is then promoted."""
        version, part = self.version(key), None
        slot = self.session.shared and self.session.shared.slot_of(key)
        if slot and self.shared is None and self.disk is not None:
            self.mover.flush()  # Another handle may still owe it to the disk.
        if (slot or key in self.memory.entries) and (near := self._near(key)):
            if since.accepts(self, near) and (entry := self.get_quick(key, ANY_TIME, is_read)):
                if entry.checksum == near.checksum:
                    return entry
        for log in (self.shared if slot and slot[5] & BLOB else None, self.disk):
            found = None if log is None else self._read(log, key)
            if not (found and since.accepts(self, head_of(found))):
                continue
            if isinstance(found, Blob) and not found.is_complete():
                part = found  # The disk may have the whole of what is being promoted.
            else:
                if isinstance(found, Entry) and log is self.disk:
                    self._promote(found._replace(flags=self.flags), version)
                self.counts[Count.disk_hits if log is self.disk else Count.shared_hits] += 1
                if self.trace_id and is_read:
                    tier = _trace.DISK if log is self.disk else _trace.SHARED
                    self._trace_hit(tier, key, size_of(found))
                return found
        return part if partial else None

    def peek(self, key: bytes, since: Since, *, partial: bool = False) -> Entry | Blob | None:
        found = self.get_quick(key, since, False)
        return found or self.get_slow(key, since, partial=partial, is_read=False)

    def _read(self, log: Log, key: bytes) -> Entry | Blob | None:
        for _ in range(2):
            found = guarded(log, lambda: log.read(key))
            if found is None:
                return None
            if not isinstance(found, Slot):
                entry, found = found
                if not entry.flags & BLOB:
                    return entry
                if blob := guarded(log, functools.partial(Blob.open, log, entry, found)):
                    return blob
            if self.drop_unreadable(log, key, found) is not False:
                break
        return None

    def drop_unreadable(self, log: Log, key: bytes, slot: Slot) -> bool | None:
        """Remove a slot that is bad under the lock too, and so not just being moved by a writer.

        Returns whether it was damaged, or None if the tier cannot be written.
        """

        def drop(writer: Writer, _: RoomMaker) -> bool:
            place = writer.find(key)
            if place is None or place.slot != slot:
                return False
            log.forget_segment(slot.segment)
            # A buried record is a killed writer's. If descriptors have run out, this raises.
            damaged = writer.liveness(slot) != 0
            entry = log.entry_at(slot, key, verify=True)
            if entry is not None and (not entry.flags & BLOB or Blob.open(log, entry, slot)):
                return False
            self.counts[Count.damaged] += damaged
            writer.remove(key)
            return damaged

        return self.mover.in_tier(log, drop, urgent=True)

    def _promote(self, entry: Entry, version: int) -> None:
        if not self.overflow.promote(entry, version) and not self.overflow.is_due_on_disk():
            self.remember(entry, version)

    def promote(self, wanted: dict[bytes, Since], *, is_read: bool = False) -> set[bytes]:
        """Bring packed entries that will do from the disk into the shared tier, many under one hold
        of its lock. Returns the keys of those that it has taken."""
        taken = set[bytes]()
        if (disk := self.disk) is None or not self.overflow.takes_batches():
            return taken
        versions = {key: self.version(key) for key in wanted if not self.holds_quick(key)}
        slots, items, size = self._disk_slots(list(versions)), list[Item](), 0
        for left, (key, slot) in zip(range(len(slots))[::-1], slots.items(), strict=True):
            entry = None if slot[5] & BLOB else disk.entry_at(slot, key)
            if entry and wanted[key].is_met(key, entry.meta, entry.checked):
                items.append((entry._replace(flags=self.flags), versions[key]))
                size += slot[3]
            if items and (size >= _PROMOTED_AT_ONCE or not left):
                if not self.overflow.promote_many(items):
                    break
                taken.update(entry.key for entry, _ in items)
                items, size = [], 0
        self.counts[Count.disk_hits] += len(taken) * is_read
        for key in taken if self.trace_id and is_read else ():
            self._trace_hit(_trace.DISK, key, slots[key][3])
        return taken

    def _disk_slots(self, keys: list[bytes]) -> dict[bytes, SlotFields]:
        """It may overlook some."""
        if (disk := self.disk) is None or not keys:
            return {}
        return guarded(disk, lambda: disk.index.slots(keys, disk.header().buckets)) or {}

    def _near(self, key: bytes) -> Summary | None:
        """Memory comes second, as it does not hear what other processes have confirmed."""
        if self.shared is not None and self.shared.slot_of(key):
            if found := guarded(self.shared, functools.partial(_summary, self.shared, key, False)):
                return found
        entry = self.memory.get(key, self.version(key))
        return None if entry is None else _summarize(entry, len(entry.data))

    def summary(
        self, key: bytes, *, disk_only: bool = False, touch: bool = False
    ) -> Summary | None:
        if touch and self.shared is not None and not disk_only:
            self.shared.slot_of(key, True)
        near = None if disk_only else self._near(key)
        if self.disk is None or (near and self.shared is not None and self.shared.slot_of(key)):
            return near
        return guarded(self.disk, functools.partial(_summary, self.disk, key, touch)) or near

    def summaries(self, keys: list[bytes], *, read_ahead: bool = False) -> list[Summary]:
        """`summary` with one wait for the disk. It may overlook some. With `read_ahead`, the kernel
        goes on to read the packed entries that are only there."""
        near = {key: found for key in keys if (found := self._near(key))}
        slots, disk = self._disk_slots([key for key in keys if key not in near]), self.disk
        summaries = list(near.values())
        if disk is None:
            return summaries
        for slot in slots.values():
            _advise(disk, slot, slot[4])
        for key, slot in slots.items():
            if slot[5] & BLOB:
                summaries += filter(None, [self.summary(key, disk_only=True)])
            elif entry := disk.head_at(slot, key):
                summaries.append(_summarize(entry, slot[3]))
        for slot in slots.values() if read_ahead else ():
            _advise(disk, slot, slot[4] + slot[3])
        return summaries

    def persist(self, key: bytes) -> None:
        """Write to disk a packed entry that is only in memory or shared memory."""
        version = self.version(key)
        entry = self.memory.get(key, version) or (self.shared and self.shared.get(key))
        if entry and self.disk is not None and not entry.flags & BLOB:
            self.mover.move(self.disk, [(entry._replace(flags=self.flags), version)], Arrival.NEW)

    def store_many(
        self, items: Sequence[Item], *, quick: bool, wait: float = 0
    ) -> list[int | None]:
        """Share downloads with other processes, and return their lanes as `_place` does.

        With `quick`, that is only for those at the front which take no eviction, and it raises
        `LockBusy` after `wait` seconds. Each entry should then go to `remember`, unless it `stays`.
        """
        if not quick:
            return self._place(items)
        if self.shared is None:
            return [] if self.disk else [None] * len(items)
        lanes = self.mover.move_quick(self.shared, items, owed=self.disk is not None, wait=wait)
        if self.disk is not None and lanes:
            self.overflow.note(lanes[-1])
            self.janitor.wake()
            return lanes if all(lanes) else list(itertools.takewhile(bool, lanes))
        return lanes

    def store_on_disk(self, items: Sequence[Item]) -> list[int | None]:
        """`store_many` past the shared tier."""
        return [0 if lane else None for lane in self.mover.move(self.disk, items, Arrival.NEW)]

    def stays(self, lane: int | None) -> bool:
        """What `epoch` keeps in the shared tier is read once per epoch: a copy would only cost."""
        return lane == MAIN and bool(self.flags & records.EPOCH)

    def store(self, entry: Entry, version: int) -> None:
        self.store_all([(entry, version)])

    def store_all(self, items: Sequence[Item]) -> None:
        for item, lane in zip(items, self._place(items), strict=True):
            if not self.stays(lane):
                self.remember(*item)

    def _place(self, items: Sequence[Item]) -> list[int | None]:
        """For each entry, its lane in the shared tier; else 0 if it is on disk; else None."""
        lanes = self.mover.move(self.shared, items, Arrival.NEW, owed=self.disk is not None)
        if self.disk is not None and any(lanes):
            self.overflow.note(lanes[-1])
            self.janitor.wake()
        rest = [item for item, lane in zip(items, lanes, strict=True) if lane is None]
        on_disk = iter(self.store_on_disk(rest))
        return [lane or next(on_disk) for lane in lanes]

    def remember(self, entry: Entry, version: int) -> None:
        """Put `entry` in memory. What that evicts is spilled, unless the next tier has it."""
        for evicted in self.memory.put(entry, version):
            self._housekeeper.spill(*evicted)
            if self.trace_id:
                _trace.emit(_trace.EVICT, _trace.MEMORY, 1, b"", len(evicted[0].data))

    def confirm(self, values: Sequence[tuple[bytes, int]], when: float) -> None:
        """For each key, note when its source last had the value with this checksum."""
        checksums = dict(values)
        for key, checksum in values:
            version = self.version(key)
            if (entry := self.memory.get(key, version)) and entry.checksum == checksum:
                self.memory.put(entry._replace(checked=when), version)
        shared, disk = self.session.shared, self.session.disk
        for log in (shared if shared and shared.listed(list(checksums)) else None, disk):
            if log is not None and checksums:
                self.mover.in_tier(log, lambda writer, _: writer.confirm(checksums, when))

    def forget(self, key: bytes, seen: int | None = None) -> int:
        """Remove `key` for every process, for good. Returns its new version.

        A caller who already has bytes to store under that passes the version `seen` before they
        were fetched. They then stay out if anyone else has removed the key meanwhile.
        """
        return self._replacer.replace(key, None, owed=False, seen=seen)[0]

    def forget_many(self, keys: list[bytes]) -> list[tuple[Log, int]]:
        """`forget` with one wait for the disk. Returns the segments that they were in."""
        return self._replacer.remove(keys)

    def forget_in_memory(self, is_chosen: Callable[[Entry], bool]) -> None:
        """For what only this process has."""
        for key, (entry, _) in list(self.memory.entries.items()):
            if is_chosen(entry):
                self.forget(key)

    def replace(self, key: bytes, entry: Entry) -> None:
        """Make `entry` the value of `key`. If no tier can take it, the key has no value."""
        owed, offered = self.disk is not None, None if self.shared is None else entry
        for _ in range(PUT_TRIES):
            version, added = self._replacer.replace(key, offered, owed=owed)
            if added and owed:
                self.janitor.wake()
            if added or self._place([(entry, version)]) != [None]:  # Evicts, with one lock held.
                return
            if self.version(key) == version:
                self.remember(entry, version)
                return

    def clear(self) -> None:
        self._replacer.clear()

    def close(self, *, hurry: bool = False) -> None:
        """With `hurry`, the backlog is left to the other handles if there are any."""
        try:
            self._housekeeper.finish(hurry=hurry)
        finally:
            self.session.membership.leave(self.mover.flush)
            self.session.close_logs()
            self.memory.clear()
            if self.trace_id:
                _trace.emit(_trace.DETACH, 0, self.trace_id)


def head_of(found: Entry | Blob) -> Entry:
    return found.entry if isinstance(found, Blob) else found


def _summarize(entry: Entry, size: int) -> Summary:
    return Summary(entry.key, size, entry.meta, entry.checked, entry.checksum)


def _advise(log: Log, slot: SlotFields, size: int) -> None:
    with contextlib.suppress(OSError):
        os.posix_fadvise(log.segment(slot[1]).fd, slot[2], size, os.POSIX_FADV_WILLNEED)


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
    return None if size is None else _summarize(entry, size)
