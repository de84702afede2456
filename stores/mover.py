"""Moving entries down the tiers: publishing, writing behind, spilling, and replacing.

The rule that keeps an old value from coming back: a replacement holds the disk tier's lock
throughout, and changes the key's version inside the shared tier's lock. Everything else that writes
a key either checks, under the lock of the tier it writes to, a version that it read before it had
the value, or reads the value from the shared tier while it holds the disk tier's lock.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from aiocache._sizes import MIB
from aiocache.errors import CacheError
from aiocache.stores import records, transaction
from aiocache.stores.backlog import Backlog
from aiocache.stores.eviction import RoomMaker, SpillFirst, WouldBlock
from aiocache.stores.locks import LockTimeout
from aiocache.stores.log import Log
from aiocache.stores.machine import version_at
from aiocache.stores.records import BLOB, VOLATILE, Entry
from aiocache.stores.session import Session
from aiocache.stores.transaction import LOCK_WAIT
from aiocache.stores.writer import Writer

T = TypeVar("T")
Change = Callable[[Writer | None, Writer | None], None]

#: A replacement cannot bypass a tier that holds the old value, so it waits longer.
_REPLACE_WAIT = 10.0
#: What is written to disk in one hold of its lock.
_BATCH, _BATCH_BYTES = 256, 8 * MIB


class Mover:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._words = session.words
        self.backlog = Backlog(session.machine)

    def is_current(self, key: bytes, version: int) -> bool:
        return self._words[version_at(key)] == version

    def in_tier(
        self,
        log: Log,
        action: Callable[[Writer, RoomMaker], T],
        *,
        quick: bool = False,
        urgent: bool = False,
    ) -> T | None:
        """Run `action` under the tier's lock, or return None if the tier must be bypassed.

        With `quick`, raise `WouldBlock` rather than wait for a lock or evict. An `urgent` action
        is one that frees space, so it is tried even on a disk that has just refused a write.
        """
        session = self._session
        on_disk = log is session.disk
        if on_disk and not urgent and session.disk_resting():
            return None
        spilled: set[int] | None = None if on_disk else set()

        def run(writer: Writer) -> T:
            return action(writer, RoomMaker(writer, spilled=spilled, quick=quick))

        while True:
            try:
                return transaction.write(log, run, 0 if quick else LOCK_WAIT)
            except SpillFirst as victim:
                self.spill(victim, spilled)
            except LockTimeout:
                if quick:
                    raise WouldBlock from None
                return None
            except OSError as error:
                (session.disk_failed if on_disk else session.shared_failed)(error)
                return None

    def to_shared(
        self, entry: Entry, version: int, *, owed: bool, stage: bool = True, quick: bool = False
    ) -> bool:
        """With `owed`, the entry is written behind to disk."""
        assert self._session.shared is not None
        if owed and self.backlog.is_full():
            if quick:
                raise WouldBlock
            self.flush()

        def publish(writer: Writer, room: RoomMaker) -> bool:
            if not self.is_current(entry.key, version):
                return False
            return self.append(writer, room, entry, stage=stage, owed=owed)

        return bool(self.in_tier(self._session.shared, publish, quick=quick))

    def to_disk(self, entry: Entry, version: int, *, stage: bool = True) -> bool:
        def store(writer: Writer, room: RoomMaker) -> bool:
            if not self.is_current(entry.key, version):
                return False
            return self.append(writer, room, entry, stage=stage)

        return self._session.disk is not None and bool(self.in_tier(self._session.disk, store))

    def append(
        self, writer: Writer, room: RoomMaker, entry: Entry, *, stage: bool, owed: bool = False
    ) -> bool:
        """Add `entry` unless the tier holds it already."""
        if place := writer.find(entry.key):
            same = place.slot.check == entry.checksum & 0xFFFFFFFF
            if same and writer.log.entry_at(place.slot, entry.key, with_data=False):
                return True
            writer.remove(entry.key)
        size = records.record_size(entry)
        lane = room.lane_for(entry.key, size, entry.flags, stage=stage)
        if lane is None or not writer.append(entry, lane):
            return False
        if owed:
            self.backlog.push(entry.key, size)
        return True

    def flush(self, *, wait: bool = True) -> None:
        """Write what is in the backlog now. Without `wait`, leave it to whoever is at it."""
        disk, backlog = self._session.disk, self.backlog
        goal = backlog.head()

        def some(writer: Writer) -> None:
            self._copy_down(writer, backlog.take(_BATCH, _BATCH_BYTES), stage=True)

        while (before := backlog.tail()) < goal:
            if disk is None or self._session.disk_resting():
                backlog.abandon()
                return
            try:
                transaction.write(disk, some, LOCK_WAIT if wait else 0)
            except LockTimeout:
                if not wait or backlog.tail() == before:
                    return
            except OSError as error:
                self._session.disk_failed(error)
                if not self._session.disk_resting():
                    return
            if not wait and backlog.tail() < goal:
                time.sleep(0.001)  # Locks are not fair: let those who are polling have a turn.

    def spill(self, victim: SpillFirst, spilled: set[int] | None) -> None:
        self.flush()
        disk = self._session.disk
        for first in range(0, len(victim.keys) if disk else 0, _BATCH):
            keys = victim.keys[first : first + _BATCH]
            assert disk is not None
            self.in_tier(disk, lambda writer, _, keys=keys: self._copy_down(writer, keys))  # type: ignore[misc]
        if spilled is not None:
            spilled.add(victim.segment)

    def _copy_down(self, writer: Writer, keys: Iterable[bytes], *, stage: bool = False) -> None:
        shared = self._session.shared
        for key in keys:
            slot = None if shared is None else shared.slot_of(key)
            if shared is None or slot is None or slot[5] & (BLOB | VOLATILE):
                continue
            if (held := writer.find(key)) and held.slot.check == slot[6]:
                if writer.log.entry_at(held.slot, key, with_data=False):
                    continue
            if entry := shared.get(key, touch=False):
                self.append(writer, RoomMaker(writer), entry, stage=stage)

    def exclusively(self, change: Change, holds: Callable[[Log], bool]) -> None:
        """Run `change(disk, shared)` under both locks. It must change the version itself.

        A tier that cannot be locked or written is passed as None, which is safe only if it does
        not hold what is being replaced: `holds` says, and then this raises instead.
        """
        session = self._session
        skipped: set[Log | None] = {None}
        current: list[Log] = []

        def locked(log: Log | None, inner: Callable[[Writer | None], None]) -> None:
            if log is None or log in skipped:
                return inner(None)
            current.append(log)
            transaction.write(log, inner, LOCK_WAIT)
            current.pop()
            return None

        deadline = time.monotonic() + _REPLACE_WAIT
        while True:
            try:
                return locked(
                    session.disk, lambda d: locked(session.shared, lambda s: change(d, s))
                )
            except (LockTimeout, OSError) as error:
                log = current[-1]
                current.clear()
                if not holds(log):
                    skipped.add(log)
                elif isinstance(error, OSError) or time.monotonic() > deadline:
                    cause = (
                        error if isinstance(error, OSError) else "a stopped process has its lock"
                    )
                    raise CacheError(
                        f"The old value cannot be removed from the cache in"
                        f" {session.folder.directory}: {cause}. Put that right and try again."
                    ) from error
